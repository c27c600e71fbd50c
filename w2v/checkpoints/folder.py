"""A run's checkpoints: finding the newest whole one, and writing more while training goes on."""

import dataclasses
import logging
import re
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from torch import Tensor

from w2v.checkpoints.native import Checkpoint
from w2v.errors import W2VError, require
from w2v.utils.files import atomic_path, link_or_copy
from w2v.utils.settings import map_nested
from w2v.utils.stored import DamagedFile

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


class CheckpointWriter:
    """Only rank 0 calls it."""

    def __init__(self, folder: Path, keep: int) -> None:
        self.folder = folder
        self._keep = keep
        self._thread = ThreadPoolExecutor(1, "w2v-checkpoint")
        self._saving: Future[None] | None = None

    def save(self, checkpoint: Checkpoint, best: bool) -> None:
        """Copy the state now, and write it in the background."""
        self.finish()
        snapshot = dataclasses.replace(
            checkpoint,
            weights=map_nested(_host_copy, checkpoint.weights),
            optimizer=map_nested(_host_copy, checkpoint.optimizer),
        )
        require(
            all(weight.isfinite().all() for weight in snapshot.weights.values()),
            f"The weights are not finite at update {checkpoint.update}, so they are not saved. "
            f"Lower optim.lr, and start a new run with init_from={self.folder.parent}.",
        )
        self._saving = self._thread.submit(self._write, snapshot, best)

    def finish(self, wait: bool = True) -> None:
        """Raises what the background write raised."""
        if self._saving and (wait or self._saving.done()):
            saving, self._saving = self._saving, None
            saving.result()

    def close(self) -> None:
        self._thread.shutdown()

    def continue_from(self, resumed: Path) -> None:
        """Newer checkpoints than the one resumed are damaged. Keep them, out of the way."""
        for path in numbered(self.folder):
            if path == resumed:
                break
            path.replace(path.with_suffix(".damaged"))
        self._tidy(resumed)

    def _write(self, checkpoint: Checkpoint, best: bool) -> None:
        path = self.folder / f"update_{checkpoint.update:08d}.pt"
        # The numbered name appears after best.pt, so a resume never finds best.pt out of date.
        with atomic_path(path) as scratch:
            with scratch.open("wb") as file:
                checkpoint.write(file)
            if best:
                link_or_copy(scratch, self.folder / BEST)
        self._tidy(path)

    def _tidy(self, newest: Path) -> None:
        if newest.name != LAST:
            link_or_copy(newest, self.folder / LAST)
        for old in numbered(self.folder)[self._keep :]:
            old.unlink()


def _host_copy(value: Any) -> Any:
    return value.detach().to("cpu", copy=True) if isinstance(value, Tensor) else value
