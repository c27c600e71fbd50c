"""Running a frozen encoder over the corpus once, instead of once in every epoch."""

import functools
import logging
import shutil
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

from w2v.checkpoints.pretrained import weights_digest
from w2v.data.batch import Batch
from w2v.data.plan import Plan
from w2v.data.stores.readers import ExtractedFeatures, FeatureCache
from w2v.errors import require
from w2v.tasks.asr.finetuning import FinetuningTask
from w2v.tasks.base import Task
from w2v.training.distributed.process_group import ProcessGroup
from w2v.training.step import Stepper
from w2v.utils.devices import autocast
from w2v.utils.files import write_text
from w2v.utils.heartbeat import heartbeat
from w2v.utils.log import bar

logger = logging.getLogger(__name__)

_WORTH_IT_FROM_EPOCHS = 2


class FrozenFeatures:
    """Does nothing for a task without a frozen encoder."""

    def __init__(self, task: Task, run: Path, *plans: Plan | None) -> None:
        self.task, self.root = task, run / "frozen-features"
        self.plans = [plan for plan in plans if plan]
        self.cache: FeatureCache | None = None

    def attach(self, updates: range, group: ProcessGroup) -> None:
        """Tell the task where its features are, or will be."""
        task = self.task
        if not isinstance(task, FinetuningTask) or not task.is_frozen(updates.start - 1):
            return
        if task.config.features:
            task.stored = self._extracted(task, task.config.features)
            return
        # Counted from the run's start, so that a resume decides as the first launch did.
        frozen_updates = min(updates.stop - 1, task.config.unfreeze_after or updates.stop)
        if (
            updates
            and task.config.cache
            and any(True for _ in task.model.parameters())
            and frozen_updates >= _WORTH_IT_FROM_EPOCHS * self.plans[0].updates_per_epoch
        ):
            folder = self.root / f"{weights_digest(task.model)}-{task.config.layer}"
            if group.on_main(functools.partial(self._has_room, task, folder)):
                task.stored = self.cache = FeatureCache(folder)

    def fill(self, stepper: Stepper, stop_requested: Callable[[], bool]) -> bool:
        """False if a signal stopped it. A batch is a plan's, so any split gives the same bits."""
        group, cache = stepper.group, self.cache
        if not cache or group.on_main((cache.folder / "complete").exists):
            return True
        logger.info(
            f"Running the frozen encoder once; {self.root} keeps its features until the end."
        )
        group.watchdog.begin("the frozen encoder's pass")
        work = [(plan, u + 1) for plan in self.plans for u in range(plan.updates_per_epoch)]
        turns = [work[start : start + group.size] for start in range(0, len(work), group.size)]
        mine = (turn[group.rank : group.rank + 1] for turn in turns)
        pieces = ([piece for plan, u in own for piece in plan.pieces(u)] for own in mine)
        with bar("encoding", "batch", len(turns)) as progress:
            for share in stepper.loader.local_batches(pieces):
                stepper.within_memory(share, functools.partial(self._store, stepper, cache))
                if group.sum({"stop": np.array(stop_requested())})["stop"]:
                    return False
                progress.update()
        group.on_main(lambda: write_text(cache.folder / "complete", ""))
        return True

    def discard(self) -> None:
        shutil.rmtree(self.root, ignore_errors=True)

    def _store(self, stepper: Stepper, cache: FeatureCache, batches: list[Batch]) -> None:
        assert isinstance(self.task, FinetuningTask)
        for batch in batches:
            if not all(len(example.extras["features"]) for example in batch.examples):
                with torch.no_grad(), autocast(stepper.device, stepper.precision):
                    rows = self.task.encode(stepper.to_device(batch), frozen=True).float().cpu()
                for example, row in zip(batch.examples, rows.numpy(), strict=False):
                    frames = self.task.readout.input_geometry.frames(len(example.audio))
                    cache.write(example.audio, row[:frames])
            heartbeat()

    def _has_room(self, task: FinetuningTask, folder: Path) -> bool:
        if folder.exists():
            return True
        self.discard()  # another encoder's
        samples = sum(int(plan.selection.lengths.sum()) for plan in self.plans)
        needed = 4 * task.readout.layer_width * samples // task.readout.input_geometry.stride
        if not (fits := 2 * needed < shutil.disk_usage(self.root.parent).free):
            logger.info(
                f"The frozen encoder runs in every epoch: its features would take "
                f"{needed / 2**30:.1f} GiB, over half of the free space in {self.root.parent}."
            )
        return fits

    def _extracted(self, task: FinetuningTask, folder: str) -> ExtractedFeatures:
        stored, layer = ExtractedFeatures(folder), task.config.layer
        require(
            (stored.description["weights"], stored.description["layer"])
            == (weights_digest(task.model), layer),
            f"{folder} does not hold layer {layer} of this encoder. Give the checkpoint= that it "
            "was extracted from, which the recogniser needs to transcribe new audio.",
        )
        rows = [plan.selection.index[row] for plan in self.plans for row in plan.selection.rows]
        missing = [utterance for utterance in rows if not stored.place(utterance)]
        require(len(missing) < len(rows), f"{folder} has no features of this corpus. Extract them.")
        if missing:
            logger.info(f"{folder} lacks {len(missing)} utterances, such as {missing[0].where}.")
            logger.info("The encoder computes those.")
        return stored
