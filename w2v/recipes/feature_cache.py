"""Running a frozen encoder over the corpus once, instead of once in every epoch."""

import contextlib
import functools
import logging
import shutil
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch

from w2v.data.batch import Batch, Batcher, Example, LocalBatch, collate
from w2v.data.index import stable_hash
from w2v.data.plan import Piece, Plan
from w2v.data.selection import Selection
from w2v.data.stores.base import JOURNALS, NOT_WANTED, Journal, Rejection, Row, Rows, Store
from w2v.data.stores.features import (
    ExtractedFeatures,
    StoredFeatures,
    audio_digest,
    weights_digest,
    write_npy,
)
from w2v.data.utterance import Reject, Utterance
from w2v.errors import require
from w2v.inference.featurizer import BatchReader
from w2v.inference.passes import Share, Work, run_pass
from w2v.tasks.downstream import DownstreamTask
from w2v.training.distributed.process_group import ProcessGroup
from w2v.utils.devices import autocast
from w2v.utils.files import atomic_file
from w2v.utils.log import counted
from w2v.utils.outputs import is_intact, seal_of
from w2v.utils.process import heartbeat

logger = logging.getLogger(__name__)

Encoded = tuple[np.ndarray, np.ndarray]  # an utterance's audio, and its [frames, channels] features
_WORTH_IT_FROM_EPOCHS = 2


class FeatureCache(StoredFeatures):
    """Its files are named by the audio's samples, so no recording can get another's features."""

    def path_of(self, audio: np.ndarray) -> Path:
        name = audio_digest(audio)
        return self.folder / name[:2] / f"{name[2:]}.npy"

    def _read(self, utterance: Utterance, audio: np.ndarray) -> np.ndarray | None:
        with contextlib.suppress(OSError, ValueError, EOFError):
            return np.load(self.path_of(audio))
        return None


class CacheStore(Store[Encoded]):
    """Fills the cache in whole batches, so the features do not depend on the number of ranks."""

    def __init__(self, cache: FeatureCache, selection: Selection, reader: BatchReader) -> None:
        self.rows = Rows(selection.index)
        self.out = cache.folder
        self.lock_folders = []  # the run's own lock covers its cache
        self._cache = cache
        self._journal = Journal(cache.folder / JOURNALS)
        self._batch_of_row = np.full(len(self.rows), NOT_WANTED)
        is_whole = selection.lengths == selection.index.samples[selection.rows]  # crops vary
        windows = reader.batches(selection.index, np.sort(selection.rows[is_whole]))
        for number, rows in enumerate(batch for window in windows for batch in window):
            self._batch_of_row[rows] = number

    def groups(self) -> np.ndarray:
        return self._batch_of_row

    def missing(self, share: np.ndarray) -> np.ndarray:
        entries = {entry["row"]: entry for entry, _ in self._journal.entries()}
        unfinished = []
        for row in self.rows.take(share):
            entry = entries.get(row.fingerprint)
            if not entry or not is_intact(self.out / entry["file"], entry["seal"]):
                unfinished.append(row.number)
        batches = self._batch_of_row[share]
        return share[np.isin(batches, self._batch_of_row[unfinished])]

    def put(self, row: Row, result: Encoded | Reject) -> None:
        if isinstance(result, Reject):
            return  # training tries this audio again, and lists it if it still fails
        audio, features = result
        path = self._cache.path_of(audio)
        with atomic_file(path, durable=False) as file:
            write_npy(file, features)
        name = str(path.relative_to(self.out))
        self._journal.folder.mkdir(exist_ok=True)
        self._journal.append({"row": row.fingerprint, "file": name, "seal": seal_of(path)})

    def finish(self) -> list[Rejection]:
        return []


class _Stopped(Exception):
    """A rank was signalled."""


class FrozenFeatures:
    """Where a frozen encoder's features come from: a folder of `w2v extract`, or a run's cache."""

    def __init__(self, task: DownstreamTask, run: Path, plans: list[Plan], augments: bool) -> None:
        require(
            not (augments and task.config.features),
            "features= holds no augmented audio, so it cannot stand in for the encoder. Give "
            "checkpoint= alone, or leave out the augment settings.",
        )
        self.augments = augments
        self.task = task
        self.plans = plans  # training's comes first
        self.root = run / "frozen-features"

    def choose_folder(self, updates: range) -> Path | None:
        """On rank 0: where to cache the features, if that pays and there is room."""
        task = self.task
        config = task.config
        # Counted from the run's start, so that a resume decides as the first launch did.
        frozen_updates = min(updates.stop - 1, config.unfreeze_after or updates.stop)
        pays = (
            updates
            and task.is_frozen(updates.start)
            and config.cache
            and not config.features
            and not config.masks_encoder
            and any(True for _ in task.model.parameters())
            and frozen_updates >= _WORTH_IT_FROM_EPOCHS * self.plans[0].updates_per_epoch
        )
        if pays and self.augments:
            logger.info(
                "The frozen encoder runs in every epoch, which is slower: a cache cannot hold "
                "audio that augmentation changes each time."
            )
        if not pays or self.augments:
            return None
        deepest = max(config.layers, key=task.model.layer_names().index)
        weights = weights_digest(task.model.weights_for(deepest))
        layout = stable_hash(f"{config.layer} {task.readout.layer_width}")
        folder = self.root / f"{weights}-{layout % 2**32:08x}"
        return folder if folder.exists() or self._make_room() else None

    def attach(self, folder: Path | None, updates: range) -> None:
        """Tell the task where its features are, or will be."""
        extracted = self.task.config.features
        if extracted and self.task.is_frozen(updates.start):
            self.task.stored = self._extracted(extracted)
        elif folder:
            self.task.stored = FeatureCache(folder)

    def encode_corpus(
        self,
        group: ProcessGroup,
        batcher: Batcher,
        precision: str,
        workers: int,
        stop_requested: Callable[[], bool],
        on_pace: Callable[[list[Piece], float], None],
    ) -> bool:
        """Fill any cache, on every rank. False if a signal stopped that.

        `on_pace` gets a batch that is cached, and the seconds that the rest will take.
        """
        if not isinstance(cache := self.task.stored, FeatureCache):
            return True
        group.watchdog.begin("the filling of the feature cache")
        reader = BatchReader(batcher)
        samples_left = self._samples() / group.size
        batches_done = 0

        def is_any_rank_busy(is_busy: bool) -> bool:
            votes = group.sum({"busy": np.array(is_busy), "stop": np.array(stop_requested())})
            if votes["stop"]:
                raise _Stopped
            return bool(votes["busy"])

        def encode(local: LocalBatch) -> Iterator[tuple[Example, Encoded]]:
            nonlocal samples_left, batches_done
            if not batches_done:
                logger.info(
                    f"Running the frozen encoder once; {self.root} keeps its features till the end."
                )
            started = time.monotonic()
            for attempt in batcher.attempts(local):
                with attempt, autocast(self.task.model.device, precision):
                    features = [x for batch in local.batches for x in self._encode(batch)]
            yield from ((e, (e.audio, x)) for e, x in zip(local.examples, features, strict=True))
            samples = sum(len(example.audio) for example in local.examples)
            samples_left -= samples
            batches_done += 1
            # The first batch is not timed, because it also pays for reading the weights.
            if batches_done == 2 and samples:
                pieces = [Piece(e.utterance, len(e.audio), None, (0,)) for e in local.examples]
                on_pace(pieces, max(0, samples_left) * (time.monotonic() - started) / samples)
            is_any_rank_busy(True)

        try:
            for plan in self.plans:
                store = CacheStore(cache, plan.selection, reader)
                work = Work(
                    functools.partial(reader.map, encode, plan.selection.index, workers=workers),
                    doing="encoding",
                )
                run_pass(work, store, Share(group.rank, group.size), max_rejected_share=1)
                # A rank that is done goes on voting, so that no wait is longer than one batch.
                while is_any_rank_busy(False):
                    pass
        except _Stopped:
            return False
        return True

    def size(self) -> int:
        """In bytes, once the cache is full."""
        return self._size() if isinstance(self.task.stored, FeatureCache) else 0

    def discard(self) -> None:
        shutil.rmtree(self.root, ignore_errors=True)

    def _encode(self, batch: Batch) -> list[np.ndarray]:
        on_device = batch.to(self.task.model.device)
        rows = self.task.encode(on_device, frozen=True).float().cpu().numpy()
        heartbeat()
        frames = self.task.readout.input_geometry.frames
        return [row[: frames(len(e.audio))] for row, e in zip(rows, batch.examples, strict=False)]

    def _samples(self) -> int:
        return sum(int(plan.selection.lengths.sum()) for plan in self.plans)

    def _size(self) -> int:
        readout = self.task.readout
        utterances = sum(len(plan.selection) for plan in self.plans)  # each has a frame at least
        frames = max(utterances, self._samples() // readout.input_geometry.stride)
        return 4 * readout.layer_width * frames

    def _make_room(self) -> bool:
        self.discard()  # what is there is another encoder's
        needed = self._size()
        if not (fits := 2 * needed < shutil.disk_usage(self.root.parent).free):
            logger.info(
                f"The frozen encoder runs in every epoch: its features would take "
                f"{needed / 2**30:.1f} GiB, over half of the free space in {self.root.parent}."
            )
        return fits

    def _extracted(self, folder: str) -> ExtractedFeatures:
        config = self.task.config
        stored = ExtractedFeatures(folder)
        selections = [plan.selection for plan in self.plans]
        corpus = list(dict.fromkeys(s.index[row] for s in selections for row in s.rows))
        weights = weights_digest(self.task.model.weights_for(config.layers[0]))
        with torch.no_grad():
            stored.migrate(weights, corpus, lambda example: self._encode(collate([example]))[0])
        require(
            (stored.description["weights"], stored.description["layer"]) == (weights, config.layer),
            f"{folder} does not hold layer {config.layer} of this encoder. Give the checkpoint= "
            "that it was extracted from, which the recogniser needs to transcribe new audio.",
        )
        lacking = stored.lacking(corpus)
        require(
            len(lacking) < len(corpus), f"{folder} has no features of this corpus. Extract them."
        )
        if lacking:
            logger.info(
                f"{folder} lacks {counted(len(lacking), 'utterance')}, such as "
                f"{lacking[0].where}. The encoder computes those."
            )
        return stored
