"""A run's checkpoints: finding the right one, and writing more while training goes on."""

import contextlib
import dataclasses
import logging
import os
import re
import uuid
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from torch import Tensor

from w2v.checkpoints.native import FROZEN_FILE, FROZEN_FORMAT, PRIVATE_FOLDER, Checkpoint
from w2v.errors import W2VError, require
from w2v.utils.files import atomic_file, atomic_path, link_or_copy
from w2v.utils.settings import map_nested
from w2v.utils.stored import DamagedFile, verify_stored, write_stored

logger = logging.getLogger(__name__)

LAST = "last.pt"
BEST = "best.pt"
SELF_TRAINED = "self-trained.pt"  # the student of a run, if validation prefers it
SELF_TRAINING = "self-training"  # the folder in a run that has that student's own run
_KEPT = "kept"  # begins the names of the checkpoints that are never deleted
_RUN_FILES = """
    config.yaml metrics.jsonl rejected.tsv train.log data.index valid.index trace-rank*.json
    tracker.log wandb.json mlflow.json tensorboard/events.* augment.*.index frozen-features/**/*
    private/*.pt overlap.json self-training/**/*
"""


def numbered(folder: Path, kind: str = "update") -> list[Path]:
    """The checkpoints that are named by their update, newest first."""
    paths = (path for path in folder.glob("*.pt") if re.fullmatch(rf"{kind}_\d+", path.stem))
    return sorted(paths, key=_update_of, reverse=True)


def _update_of(path: Path) -> int:
    return int(path.stem.rpartition("_")[2])


def newest_whole(folder: Path, verify: bool = True) -> tuple[Path, Checkpoint] | None:
    """The latest checkpoint that is not damaged, or None if the folder has never had one."""
    damage = None
    named = [folder / name for name in (LAST, BEST) if (folder / name).is_file()]
    for path in numbered(folder) + named:
        try:
            return path, Checkpoint.read(path, verify)
        except DamagedFile as error:
            if verify:
                logger.info(f"{path} is damaged, so the checkpoint before it is used.")
            damage = damage or error
    if damage:
        raise W2VError(f"No checkpoint in {folder} is whole. {damage}")
    return None


def latest_checkpoint(run: Path) -> Checkpoint | None:
    """A quick look at where a run stands, for its settings. It reads no tensor and logs nothing."""
    newest = newest_whole(run / "checkpoints", verify=False)
    return newest[1] if newest else None


def chosen_checkpoint(folder: Path) -> tuple[Path, Checkpoint] | None:
    """What a run's folder stands for: its student, best.pt if it ended so, or else the newest."""
    if (folder / SELF_TRAINED).is_file():
        return folder / SELF_TRAINED, Checkpoint.read(folder / SELF_TRAINED)
    newest = newest_whole(folder, verify=False)
    if not newest:
        return None
    path, checkpoint = newest
    if checkpoint.finished and checkpoint.stands_for_best and (folder / BEST).is_file():
        return folder / BEST, Checkpoint.read(folder / BEST)
    try:
        verify_stored(path)
        if checkpoint.frozen_id:
            verify_stored(path.resolve().with_name(FROZEN_FILE))
    except DamagedFile:
        return newest_whole(folder)
    return newest


def adopt(run: Path, student: Path) -> Path:
    """Make a run's folder stand for what another run's does, until the first is launched again."""
    chosen = chosen_checkpoint(student / "checkpoints")
    assert chosen
    for file in (student / PRIVATE_FOLDER).glob("*.pt"):
        link_or_copy(file, run / PRIVATE_FOLDER / file.name)
    link_or_copy(chosen[0], run / "checkpoints" / SELF_TRAINED)
    return run / "checkpoints" / SELF_TRAINED


def is_run(folder: Path) -> bool:
    return os.path.isfile(folder / "data.index")


def run_files(run: Path) -> list[Path]:
    """All that training writes, replaces or deletes in its folder."""
    files = [file for pattern in _RUN_FILES.split() for file in run.glob(pattern)]
    return files + _checkpoints_in(run / "checkpoints")


def files_of(path: Path) -> list[Path]:
    """What a w2v checkpoint, or a folder of them, stands for on disk."""
    inside = [*_checkpoints_in(path), *run_files(path)] if path.is_dir() else []
    return [path, *inside, *files_of_run_around(path)]


def files_of_run_around(path: Path) -> list[Path]:
    """Empty, unless `path` is the checkpoints/ of a run, or lies in it."""
    path = Path(os.path.realpath(path))
    for folder in (path, path.parent):
        if folder.name == "checkpoints" and is_run(folder.parent):
            return run_files(folder.parent)
    return []


def _checkpoints_in(folder: Path) -> list[Path]:
    named = [folder / LAST, folder / BEST, folder / SELF_TRAINED, folder / FROZEN_FILE]
    return [*numbered(folder), *numbered(folder, _KEPT), *named]


class CheckpointWriter:
    """Saves a run's checkpoints, and deletes the old ones. Only rank 0 calls it."""

    def __init__(self, folder: Path, keep: int, keep_every: int | None = None) -> None:
        self.folder = folder
        self.shared: set[str] = set()  # the names of weights that go in FROZEN_FILE
        self._frozen_id: str | None = None  # set once FROZEN_FILE is written
        self._private = folder.parent / PRIVATE_FOLDER
        self._keep = keep
        self._keep_every = keep_every
        self._thread = ThreadPoolExecutor(1, "w2v-checkpoint")
        self._saving: Future[None] | None = None

    def path_of(self, update: int) -> Path:
        return self.folder / f"update_{update:08d}.pt"

    def keeps_for_good(self, update: int) -> bool:
        return self._keep_every is not None and update % self._keep_every == 0

    def is_whole(self, update: int) -> bool:
        try:
            return bool(Checkpoint.read_alone(self.path_of(update)))
        except DamagedFile:  # also raised if the file is gone
            return False

    def snapshot(self, checkpoint: Checkpoint) -> Checkpoint:
        """The checkpoint with a copy of the weights that change, and without the shared ones."""
        changing = {name: w for name, w in checkpoint.weights.items() if name not in self.shared}
        return dataclasses.replace(checkpoint, weights=map_nested(_host_copy, changing))

    def save(self, checkpoint: Checkpoint, best: bool) -> None:
        """Copy the state now, and write it in the background."""
        self.finish()
        if self.shared and not self._frozen_id:
            self._write_frozen(checkpoint.weights)
        snapshot = self.snapshot(checkpoint)
        snapshot.optimizer = map_nested(_host_copy, checkpoint.optimizer)
        snapshot.frozen_id = self._frozen_id if self.shared else None
        self._check_finite(snapshot)
        self._saving = self._thread.submit(self._write, snapshot, best)

    def save_last(self, checkpoint: Checkpoint, best: bool, mean: Checkpoint | None = None) -> None:
        """End the run, leaving checkpoints that need no other file. `mean` becomes best.pt."""
        self.finish()
        checkpoint = _on_host(dataclasses.replace(checkpoint, finished=True))
        self._check_finite(checkpoint)
        kept = mean
        if not mean and not best and (self.folder / BEST).is_file():
            earlier = Checkpoint.read_alone(self.folder / BEST, verify=False)
            kept = earlier if earlier.frozen_id else None
        if kept:
            whole = checkpoint.weights | kept.weights
            kept = _on_host(dataclasses.replace(kept, weights=whole, frozen_id=None))
            with atomic_file(self.folder / BEST) as file:
                self._set_private_aside(kept).write(file)
        self._write(checkpoint, best and not mean)

    def finish(self, wait: bool = True) -> None:
        """Wait for the background write, and raise any error that it met."""
        if self._saving and (wait or self._saving.done()):
            saving = self._saving
            self._saving = None
            saving.result()

    def close(self) -> None:
        self._thread.shutdown()

    def continue_from(self, resumed: Path, checkpoint: Checkpoint) -> None:
        """Newer checkpoints than the one resumed are damaged. Keep them, out of the way."""
        for path in numbered(self.folder):
            if path == resumed:
                break
            path.replace(path.with_suffix(".damaged"))
        self._frozen_id = checkpoint.frozen_id
        if (self.folder / SELF_TRAINED).exists():
            (self.folder / SELF_TRAINED).unlink()
            logger.info(
                f"{self.folder.parent} stands for its own recogniser again, until self-training "
                f"ends. The last student stays in its {SELF_TRAINING}/ folder."
            )
        self._tidy(resumed, checkpoint)

    def _check_finite(self, checkpoint: Checkpoint) -> None:
        require(
            all(w.isfinite().all() for n, w in checkpoint.weights.items() if n not in self.shared),
            f"The weights are not finite at update {checkpoint.update}, so they are not saved. "
            f"Lower optim.lr, and start a new run with init_from={self.folder.parent}.",
        )

    def _write_frozen(self, weights: dict[str, Tensor]) -> None:
        frozen_id = uuid.uuid4().hex
        frozen = {name: weight.cpu() for name, weight in weights.items() if name in self.shared}
        with atomic_file(self.folder / FROZEN_FILE) as file:
            write_stored(file, FROZEN_FORMAT, 1, {"id": frozen_id, "weights": frozen})
        self._frozen_id = frozen_id

    def _write(self, checkpoint: Checkpoint, best: bool) -> None:
        path = self.path_of(checkpoint.update)
        # The numbered name appears after best.pt, so a resume never finds best.pt out of date.
        with atomic_path(path) as scratch:
            with scratch.open("wb") as file:
                self._set_private_aside(checkpoint).write(file)
            if best:
                link_or_copy(scratch, self.folder / BEST)
            if self.keeps_for_good(checkpoint.update):
                link_or_copy(scratch, self.folder / f"{_KEPT}_{checkpoint.update:08d}.pt")
        self._tidy(path, checkpoint)

    def _set_private_aside(self, checkpoint: Checkpoint) -> Checkpoint:
        """People pass checkpoints on, so transcripts and paths go in a file of their own."""
        shared = checkpoint.shareable()
        if checkpoint.validation or shared.config != checkpoint.config:
            shared.private_file = f"{checkpoint.update}-{uuid.uuid4().hex}.pt"
            with atomic_file(self._private / shared.private_file) as file:
                checkpoint.write_private(file)
        return shared

    def _tidy(self, path: Path, newest: Checkpoint) -> None:
        if path.name != LAST:
            link_or_copy(path, self.folder / LAST)
        frozen = self.folder / FROZEN_FILE
        stops_sharing = newest.finished and frozen.exists()
        to_average = {self.path_of(update) for _, update in newest.ranking.get("top", [])}
        for old in numbered(self.folder)[1 if stops_sharing else self._keep :]:
            if old not in to_average:
                old.unlink()
        if stops_sharing:
            frozen.unlink()
        self._tidy_private()

    def _tidy_private(self) -> None:
        updates = {
            _update_of(path) for path in numbered(self.folder) + numbered(self.folder, _KEPT)
        }
        with contextlib.suppress(W2VError):  # there is no best.pt, or it is damaged
            updates.add(Checkpoint.read_alone(self.folder / BEST, verify=False).update)
        for file in self._private.glob("*.pt"):
            name = re.fullmatch(r"(\d+)-[0-9a-f]{32}", file.stem)
            if name and int(name[1]) not in updates:
                file.unlink()


def _on_host(checkpoint: Checkpoint) -> Checkpoint:
    """With its tensors on the CPU. Those that are there already are not copied."""

    def move(value: Any) -> Any:
        return value.detach().cpu() if isinstance(value, Tensor) else value

    moved = {key: map_nested(move, getattr(checkpoint, key)) for key in ("weights", "optimizer")}
    return dataclasses.replace(checkpoint, **moved)


def _host_copy(value: Any) -> Any:
    return value.detach().to("cpu", copy=True) if isinstance(value, Tensor) else value
