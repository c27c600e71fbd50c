"""A run's folder: its lock, its corpus snapshot and its checkpoints."""

import contextlib
import errno
import fcntl
import logging
import os
import socket
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from omegaconf import OmegaConf
from torch.utils._pytree import tree_map_only

from w2v.checkpoints import native
from w2v.data.corpus import Indexes, scan_corpora
from w2v.data.index import CorpusIndex
from w2v.errors import W2VError, require
from w2v.tasks.base import Task, Vocabulary
from w2v.training.config import TrainConfig
from w2v.training.resume import ADVICE, check_recipe, check_vocabulary, reconcile
from w2v.utils.files import atomic_path, link_or_copy, remove_partial_files, write_error, write_text
from w2v.utils.stored import DamagedFile

logger = logging.getLogger(__name__)

_LOCK_WAIT_SECONDS = 3.0  # a killed run's ranks take a moment to go


class RunFolder:
    """Only rank 0 writes here."""

    def __init__(self, config: TrainConfig) -> None:
        self.config, self.path = config, Path(config.run_dir).expanduser()
        self.checkpoints = self.path / "checkpoints"
        self._writer = ThreadPoolExecutor(1, "w2v-checkpoint")
        self._saving: Future[None] | None = None

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """A POSIX lock: NFS honours it, forked workers do not inherit it, and death releases it."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = (self.path / ".lock").open("a+")
        except OSError as error:
            raise write_error(self.path, error) from error
        with lock:
            deadline = time.monotonic() + _LOCK_WAIT_SECONDS
            while not _try_lock(lock.fileno()):
                lock.seek(0)
                require(
                    time.monotonic() < deadline,
                    f"{self.path} is in use by another run ({lock.read().strip()}). "
                    "Stop that one, or choose another run_dir.",
                )
                time.sleep(0.1)
            with contextlib.suppress(OSError):
                lock.truncate(0)
                os.write(lock.fileno(), f"process {os.getpid()} on {socket.gethostname()}".encode())
            try:
                yield
            finally:
                self._writer.shutdown()

    def prepare(self, task: Task) -> tuple[Path | None, list[str], Vocabulary]:
        """Check a resume and index the corpus.

        Returns the checkpoint, the indexes' names, and what the task takes from the transcripts.
        """
        for folder in (self.path, self.checkpoints):
            remove_partial_files(folder)
        path, checkpoint = native.newest_whole(self.checkpoints) or (None, None)
        if not checkpoint and not self._index_path("data").exists():
            self._check_is_unused()
        if checkpoint:
            check_recipe(checkpoint["config"], self.config)
        indexes = scan_corpora(self.config)
        if path and checkpoint:
            indexes = self._resumable(indexes, checkpoint["corpus"])
        vocabulary = task.build_vocabulary(indexes["data"])
        if path and checkpoint:
            check_vocabulary(checkpoint.get("vocabulary", {}), vocabulary)
            self._drop_damaged(after=path)
        for name, index in indexes.items():
            index.save(self._index_path(name))
        write_text(self.path / "config.yaml", OmegaConf.to_yaml(_escaped(self.config.to_dict())))
        return path, list(indexes), vocabulary

    def load_indexes(self, names: list[str]) -> Indexes:
        for name in names:
            require(
                self._index_path(name).is_file(),
                f"This machine does not see rank 0's {self.path}. Put run_dir on a file system "
                "that all nodes share.",
            )
        return {name: CorpusIndex.load(self._index_path(name), verify=False) for name in names}

    def save(self, contents: dict[str, Any], best: bool) -> None:
        """Copy the state now, and write it while training goes on."""
        self.finish_saving()
        changing = {name: contents[name] for name in ("weights", "optimizer")}
        snapshot = contents | tree_map_only(torch.Tensor, _host_copy, changing)
        require(
            all(weight.isfinite().all() for weight in snapshot["weights"].values()),
            f"The weights are not finite at update {contents['update']}, so they are not saved. "
            f"Lower optim.lr, and start a new run with init_from={self.path}.",
        )
        self._saving = self._writer.submit(self._write, snapshot, best)

    def finish_saving(self, wait: bool = True) -> None:
        """Raises what the writer raised."""
        if self._saving and (wait or self._saving.done()):
            saving, self._saving = self._saving, None
            saving.result()

    def _check_is_unused(self) -> None:
        for name in ("config.yaml", "metrics.jsonl", "rejected.tsv"):
            require(
                not (self.path / name).exists(),
                f"{self.path} has a {name} that is not a w2v run's. Choose another run_dir.",
            )
        require(
            self.config.init_from or not any(self.path.glob("checkpoint*.pt")),
            f"{self.path} holds another toolkit's checkpoints, which w2v cannot resume. Start from "
            "one's weights with init_from=, or choose another run_dir.",
        )

    def _write(self, contents: dict[str, Any], best: bool) -> None:
        path = self.checkpoints / native.numbered_name(contents["update"])
        # The numbered name appears after best.pt, so a resume never finds best.pt out of date.
        with atomic_path(path) as scratch:
            with scratch.open("wb") as file:
                native.write_checkpoint(file, contents)
            if best:
                link_or_copy(scratch, self.checkpoints / native.BEST)
        self._tidy(path)

    def _tidy(self, newest: Path) -> None:
        if newest.name != native.LAST:
            link_or_copy(newest, self.checkpoints / native.LAST)
        for old in native.numbered(self.checkpoints)[self.config.trainer.keep_checkpoints :]:
            old.unlink()

    def _drop_damaged(self, after: Path) -> None:
        """Newer checkpoints than the one resumed are damaged. Keep them, out of the way."""
        for path in native.numbered(self.checkpoints):
            if path == after:
                break
            path.replace(path.with_suffix(".damaged"))
        self._tidy(after)

    def _resumable(self, indexes: Indexes, digests: dict[str, str]) -> Indexes:
        require(
            set(indexes) == set(digests),
            f"The run in {self.path} began {'with' if 'valid' in digests else 'without'} valid=. "
            + ADVICE,
        )
        for name, index in indexes.items():
            if index.digest() != digests[name]:
                try:
                    before = CorpusIndex.load(self._index_path(name))
                except DamagedFile as error:
                    raise W2VError(f"The corpus in {name}= has changed. {ADVICE}") from error
                indexes[name] = reconcile(name, before, index)
        return indexes

    def _index_path(self, name: str) -> Path:
        return self.path / f"{name}.index"


def _host_copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().to("cpu", copy=True)


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in (errno.EACCES, errno.EAGAIN):
            return False
        logger.info(
            f"This file system has no locks ({error.strerror}): start only one run in a folder."
        )
    return True


def _escaped(config: dict[str, Any]) -> dict[str, Any]:
    """OmegaConf would take ${ in a path for an interpolation."""
    return tree_map_only(str, lambda text: text.replace("${", "\\${"), config)
