"""A run's checkpoints: finding the newest whole one, and writing more while training goes on."""

import dataclasses
import logging
import re
import uuid
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from torch import Tensor

from w2v.checkpoints.native import FROZEN_FILE, FROZEN_FORMAT, Checkpoint
from w2v.errors import W2VError, require
from w2v.utils.files import atomic_file, atomic_path, link_or_copy
from w2v.utils.settings import map_nested
from w2v.utils.stored import DamagedFile, write_stored

logger = logging.getLogger(__name__)

LAST = "last.pt"
BEST = "best.pt"


def numbered(folder: Path) -> list[Path]:
    """Newest first."""
    found = (path for path in folder.glob("update_*.pt") if re.fullmatch(r"update_\d+", path.stem))
    return sorted(found, key=lambda path: int(path.stem.removeprefix("update_")), reverse=True)


def newest_whole(folder: Path, verify: bool = True) -> tuple[Path, Checkpoint] | None:
    """The latest checkpoint that is not damaged. None if the folder has never had one.

    Without `verify` this is a quick and quiet look, for its settings.
    """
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


def chosen_checkpoint(folder: Path, verify: bool = True) -> tuple[Path, Checkpoint] | None:
    """What a run's folder stands for: a finished recogniser's best, and otherwise the newest."""
    newest = newest_whole(folder, verify=False)
    if newest and newest[1].finished and newest[1].stands_for_best and (folder / BEST).is_file():
        return folder / BEST, Checkpoint.read(folder / BEST, verify)
    return newest_whole(folder) if newest and verify else newest


class CheckpointWriter:
    """Only rank 0 calls it."""

    def __init__(self, folder: Path, keep: int) -> None:
        self.folder = folder
        self.shared: set[str] = set()  # the names of weights that go in FROZEN_FILE
        self._frozen_id: str | None = None  # once that is written
        self._keep = keep
        self._thread = ThreadPoolExecutor(1, "w2v-checkpoint")
        self._saving: Future[None] | None = None

    def path_of(self, update: int) -> Path:
        return self.folder / f"update_{update:08d}.pt"

    def is_whole(self, update: int) -> bool:
        try:
            return bool(Checkpoint.read_alone(self.path_of(update)))
        except DamagedFile:  # or gone
            return False

    def snapshot(self, checkpoint: Checkpoint) -> Checkpoint:
        """With a copy of the weights that change, and without those that are shared."""
        own = {name: w for name, w in checkpoint.weights.items() if name not in self.shared}
        return dataclasses.replace(checkpoint, weights=map_nested(_host_copy, own))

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
            with atomic_file(self.folder / BEST) as file:
                _on_host(dataclasses.replace(kept, weights=whole, frozen_id=None)).write(file)
        self._write(checkpoint, best and not mean)

    def finish(self, wait: bool = True) -> None:
        """Raises what the background write raised."""
        if self._saving and (wait or self._saving.done()):
            saving, self._saving = self._saving, None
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
                checkpoint.write(file)
            if best:
                link_or_copy(scratch, self.folder / BEST)
        self._tidy(path, checkpoint)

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


def _on_host(checkpoint: Checkpoint) -> Checkpoint:
    """Without a copy where it is there already."""

    def move(value: Any) -> Any:
        return value.detach().cpu() if isinstance(value, Tensor) else value

    moved = {key: map_nested(move, getattr(checkpoint, key)) for key in ("weights", "optimizer")}
    return dataclasses.replace(checkpoint, **moved)


def _host_copy(value: Any) -> Any:
    return value.detach().to("cpu", copy=True) if isinstance(value, Tensor) else value
