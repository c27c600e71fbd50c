"""Running a frozen encoder over the corpus once, instead of once in every epoch."""

import logging
import shutil
from pathlib import Path

import numpy as np
import torch

from w2v.data.batch import Batch, Example, collate
from w2v.data.index import stable_hash
from w2v.data.plan import Plan
from w2v.data.stores.identity import reproduces, weights_digest
from w2v.data.stores.matching import candidates_by_name, confirmed, match_by_audio
from w2v.data.stores.readers import ExtractedFeatures, FeatureCache
from w2v.errors import require
from w2v.tasks.asr.finetuning import FinetuningTask
from w2v.tasks.base import Task
from w2v.utils.files import write_text
from w2v.utils.log import counted

logger = logging.getLogger(__name__)

_WORTH_IT_FROM_EPOCHS = 2


class FrozenFeatures:
    """The feature cache that `w2v finetune` hands the trainer."""

    def __init__(self, task: Task, run: Path, plans: list[Plan], augments: bool) -> None:
        assert isinstance(task, FinetuningTask)
        require(
            not (augments and task.config.features),
            "features= holds no augmented audio, so it cannot stand in for the encoder. Give "
            "checkpoint= alone, or leave out the augment settings.",
        )
        self.augments = augments
        self.task = task
        self.plans = plans  # training's first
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
        folder = self.root / f"{weights}-{stable_hash(config.layer) % 2**32:08x}"
        return folder if folder.exists() or self._make_room() else None

    def attach(self, folder: Path | None, updates: range) -> None:
        """Tell the task where its features are, or will be."""
        extracted = self.task.config.features
        if extracted and self.task.is_frozen(updates.start):
            self.task.stored = self._extracted(extracted)
        elif folder:
            self.task.stored = FeatureCache(folder)

    def needs_filling(self) -> bool:
        cache = self.task.stored
        if not isinstance(cache, FeatureCache) or (cache.folder / "complete").exists():
            return False
        logger.info(
            f"Running the frozen encoder once; {self.root} keeps its features till the end."
        )
        return True

    def fill(self, batch: Batch) -> bool:
        """False if the cache had them all."""
        assert isinstance(self.task.stored, FeatureCache)
        if all(len(example.extras["features"]) for example in batch.examples):
            return False
        for example, features in zip(batch.examples, self._encode(batch), strict=True):
            self.task.stored.write(example.audio, features)
        return True

    def size(self) -> int:
        """In bytes, once it is full."""
        return self._size() if isinstance(self.task.stored, FeatureCache) else 0

    def mark_full(self) -> None:
        assert isinstance(self.task.stored, FeatureCache)
        write_text(self.task.stored.folder / "complete", "")

    def discard(self) -> None:
        shutil.rmtree(self.root, ignore_errors=True)

    def _encode(self, batch: Batch) -> list[np.ndarray]:
        rows = self.task.encode(batch, frozen=True).float().cpu().numpy()
        frames = self.task.readout.input_geometry.frames
        return [row[: frames(len(e.audio))] for row, e in zip(rows, batch.examples, strict=False)]

    def _size(self) -> int:
        readout = self.task.readout
        samples = sum(int(plan.selection.lengths.sum()) for plan in self.plans)
        return 4 * readout.layer_width * samples // readout.input_geometry.stride

    def _make_room(self) -> bool:
        self.discard()  # another encoder's
        needed = self._size()
        if not (fits := 2 * needed < shutil.disk_usage(self.root.parent).free):
            logger.info(
                f"The frozen encoder runs in every epoch: its features would take "
                f"{needed / 2**30:.1f} GiB, over half of the free space in {self.root.parent}."
            )
        return fits

    def _extracted(self, folder: str) -> ExtractedFeatures:
        stored = ExtractedFeatures(folder)
        lengths = {
            plan.selection.index[row]: int(plan.selection.index.samples[row])
            for plan in self.plans
            for row in plan.selection.rows
        }
        rows = list(lengths)
        by_audio = match_by_audio(stored, rows)
        by_name = candidates_by_name(stored, [row for row in rows if row.source not in by_audio])
        require(by_audio or by_name, f"{folder} has no features of this corpus. Extract them.")

        def compute(example: Example) -> np.ndarray:
            with torch.no_grad():
                return self._encode(collate([example]).to(self.task.model.device))[0]

        description = stored.description
        layer = self.task.config.layer
        if description["version"] == 1:
            known = [(row, by_audio[row.source]) for row in rows if row.source in by_audio]
            samples = ((row, stored.load(entry)) for row, entry in known + by_name)
            same_weights = reproduces(compute, samples, description["precision"])
        else:
            weights = self.task.model.weights_for(self.task.config.layers[0])
            same_weights = description["weights"] == weights_digest(weights)
        require(
            same_weights and description["layer"] == layer,
            f"{folder} does not hold layer {layer} of this encoder. Give the checkpoint= that it "
            "was extracted from, which the recogniser needs to transcribe new audio.",
        )
        frames = self.task.readout.input_geometry.frames
        fitting = [(row, e) for row, e in by_name if e["frames"] == str(frames(lengths[row]))]
        stored.expected = by_audio | confirmed(stored, fitting, compute)
        if missing := [row for row in rows if row.source not in stored.expected]:
            logger.info(
                f"{folder} lacks {counted(len(missing), 'utterance')}, such as "
                f"{missing[0].where}. The encoder computes those."
            )
        return stored
