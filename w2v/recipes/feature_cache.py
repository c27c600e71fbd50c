"""Running a frozen encoder over the corpus once, instead of once in every epoch."""

import contextlib
import functools
import logging
import shutil
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from w2v.data.batch import Batch, Batcher, Example, LocalBatch, collate
from w2v.data.index import stable_hash
from w2v.data.plan import Piece, Plan
from w2v.data.selection import Selection
from w2v.data.stores.base import JOURNALS, NOT_WANTED, Rejection, Rows
from w2v.data.stores.features import (
    ExtractedFeatures,
    StoredFeatures,
    audio_digest,
    weights_digest,
    write_npy,
)
from w2v.data.utterance import Reject, Utterance
from w2v.errors import require
from w2v.inference.featurizer import BatchReader, Featurizer
from w2v.inference.journal_store import JournalStore
from w2v.inference.passes import Work
from w2v.inference.scoring import FrameScorer, RecognitionConfig, Scored, as_scored
from w2v.models.recogniser import Recogniser
from w2v.recipes.shared_pass import Stopped, run_shared_pass
from w2v.tasks.downstream import DownstreamTask
from w2v.training.distributed.process_group import ProcessGroup
from w2v.utils.devices import autocast
from w2v.utils.files import atomic_file
from w2v.utils.log import counted
from w2v.utils.outputs import is_intact, seal_of
from w2v.utils.process import heartbeat
from w2v.utils.settings import SAMPLE_RATE

logger = logging.getLogger(__name__)

Cached = tuple[str, str]  # a file's name in the cache, and its seal
_WORTH_IT_FROM_EPOCHS = 2  # filling the cache costs one


class FeatureCache(StoredFeatures):
    """Its files are named by the audio's samples, so no recording can get another's features."""

    def path_of(self, audio: np.ndarray) -> Path:
        name = audio_digest(audio)
        return self.folder / name[:2] / f"{name[2:]}.npy"

    def write(self, audio: np.ndarray, features: np.ndarray) -> None:
        with atomic_file(self.path_of(audio), durable=False) as file:
            write_npy(file, features)

    def describe(self, audio: np.ndarray) -> Cached:
        path = self.path_of(audio)
        return str(path.relative_to(self.folder)), seal_of(path)

    def _read(self, utterance: Utterance, audio: np.ndarray) -> np.ndarray | None:
        with contextlib.suppress(OSError, ValueError, EOFError):
            return np.load(self.path_of(audio))
        return None


class CacheStore(JournalStore[Cached]):
    """Fills the cache in whole batches, so the features do not depend on the number of ranks."""

    def __init__(self, cache: FeatureCache, selection: Selection, reader: BatchReader) -> None:
        super().__init__(Rows(selection.index), cache.folder / JOURNALS)
        self.out = cache.folder
        self._batch_of_row = np.full(len(self.rows), NOT_WANTED)
        is_whole = selection.lengths == selection.index.samples[selection.rows]  # crops vary
        windows = reader.batches(selection.index, np.sort(selection.rows[is_whole]))
        for number, rows in enumerate(batch for window in windows for batch in window):
            self._batch_of_row[rows] = number

    def groups(self) -> np.ndarray:
        return self._batch_of_row

    def missing(self, share: np.ndarray) -> np.ndarray:
        unfinished = super().missing(share).tolist()
        for row, (name, seal) in self.results(np.setdiff1d(share, unfinished).tolist()):
            if not is_intact(self.out / name, seal):
                unfinished.append(row.number)
                (self.out / name).unlink(missing_ok=True)
        return share[np.isin(self._batch_of_row[share], self._batch_of_row[unfinished])]

    def finish(self) -> list[Rejection]:
        return []  # training tries that audio again, and lists it if it still fails


class CachingScorer(FrameScorer):
    """For a recogniser with a frozen encoder. It leaves the features for a run to train on."""

    def __init__(self, model: Recogniser, config: RecognitionConfig, cache: FeatureCache) -> None:
        super().__init__(model, config)
        self._cache = cache
        self._encoder = Featurizer(model.encoder, model.readout.config.layers, config.precision)

    def _score(self, local: LocalBatch) -> Iterator[tuple[Example, Scored | Reject]]:
        encoder = self._encoder
        readout = self.model.readout
        features = {id(e): self._cache.read(e.utterance, e.audio) for e in local.examples}
        new = [example for example in local.examples if features[id(example)] is None]
        layers: dict[int, dict[str, Tensor]] = defaultdict(dict)
        batches = LocalBatch(encoder.batcher.micro_batches(new))
        for example, name, x in encoder.of_layers(batches, encoder.layers):
            layers[id(example)][name] = torch.from_numpy(x)[None]
        for example in new:
            features[id(example)] = mixed = readout.mix(layers[id(example)])[0].numpy()
            self._cache.write(example.audio, mixed)

        for example in local.examples:
            batch = collate([example]).to(encoder.device)
            frames = torch.as_tensor(features[id(example)], device=encoder.device)[None]
            with torch.no_grad(), autocast(encoder.device, encoder.precision):
                logits = readout.logits(frames, batch.waveforms, batch.lengths)
            yield example, as_scored(example, logits[0].float().cpu().numpy())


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
        # Counted from the run's start, so that a resume decides as the first launch did.
        frozen_updates = min(updates.stop - 1, self.task.config.unfreeze_after or updates.stop)
        is_long = frozen_updates >= _WORTH_IT_FROM_EPOCHS * self.plans[0].updates_per_epoch
        is_frozen = updates and self.task.is_frozen(updates.start)
        pays = is_frozen and self._can_cache() and (is_long or self.root.exists())
        if pays and self.augments:
            logger.info(
                "The frozen encoder runs in every epoch, which is slower: a cache cannot hold "
                "audio that augmentation changes each time."
            )
        if not pays or self.augments:
            return None
        folder = self._folder()
        if not folder.exists():
            self.discard()  # what is there is another encoder's
        return folder if folder.exists() or self._has_room(self._size()) else None

    def lasting_folder(self, more_seconds: float) -> tuple[Path | None, int]:
        """On rank 0: where to cache this much more audio for a later run, and all the bytes."""
        if self.task.config.unfreeze_after is not None or self.augments or not self._can_cache():
            return None, 0
        needed = self._size(round(more_seconds * SAMPLE_RATE))
        used = sum(file.stat().st_size for file in self.root.rglob("*.npy"))
        return (self._folder(), needed) if self._has_room(needed - used) else (None, 0)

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

        def encode(local: LocalBatch) -> Iterator[tuple[Example, Cached]]:
            nonlocal samples_left, batches_done
            if not batches_done:
                logger.info(
                    f"Running the frozen encoder once; {self.root} keeps its features till the end."
                )
            started = time.monotonic()
            if any(cache.read(e.utterance, e.audio) is None for e in local.examples):
                for attempt in batcher.attempts(local):
                    with attempt, autocast(self.task.model.device, precision):
                        features = [x for batch in local.batches for x in self._encode(batch)]
                for example, x in zip(local.examples, features, strict=True):
                    cache.write(example.audio, x)
            yield from ((example, cache.describe(example.audio)) for example in local.examples)
            samples = sum(len(example.audio) for example in local.examples)
            samples_left -= samples
            batches_done += 1
            # The first batch is not timed, because it also pays for reading the weights.
            if batches_done == 2 and samples:
                pieces = [Piece(e.utterance, len(e.audio), None, (0,)) for e in local.examples]
                on_pace(pieces, max(0, samples_left) * (time.monotonic() - started) / samples)

        try:
            for plan in self.plans:
                compute = functools.partial(
                    reader.map, encode, plan.selection.index, workers=workers
                )
                store = CacheStore(cache, plan.selection, reader)
                run_shared_pass(Work(compute, "encoding"), store, group, stop_requested)
        except Stopped:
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

    def _can_cache(self) -> bool:
        config = self.task.config
        has_weights = any(True for _ in self.task.model.parameters())
        return has_weights and config.cache and not config.features and not config.masks_encoder

    def _folder(self) -> Path:
        task = self.task
        deepest = max(task.config.layers, key=task.model.layer_names().index)
        weights = weights_digest(task.model.weights_for(deepest))
        layout = stable_hash(f"{task.config.layer} {task.readout.layer_width}")
        return self.root / f"{weights}-{layout % 2**32:08x}"

    def _size(self, more_samples: int = 0) -> int:
        readout = self.task.readout
        utterances = sum(len(plan.selection) for plan in self.plans)  # each has a frame at least
        frames = max(utterances, (self._samples() + more_samples) // readout.input_geometry.stride)
        return 4 * readout.layer_width * frames

    def _has_room(self, needed: int) -> bool:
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
