"""Moved to w2v.checkpoints.folder and `open_checkpoint`."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from w2v.checkpoints import open_checkpoint
from w2v.checkpoints.folder import is_run, run_files
from w2v.errors import W2VError
from w2v.utils.log import muted

__all__ = ["checkpoint_files", "is_run", "run_files"]


def checkpoint_files(checkpoint: str) -> Iterator[Path]:
    files = [Path(checkpoint)]
    with contextlib.suppress(W2VError), muted():
        files = open_checkpoint(checkpoint).files
    yield from files
