"""This process: its rank in a run, and what it may change when it belongs to w2v.

The command and the ranks that it starts belong to w2v. A program that calls the library does not.
"""

import contextlib
import faulthandler
import io
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass

from w2v.utils.log import console_log, printable

_owned = ContextVar("owned", default=False)
_listeners: list[Callable[[], None]] = []


@dataclass(frozen=True)
class RankInfo:
    """A process's place in the run."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    meeting_file: str | None = None  # how local ranks find each other; None: torchrun's way

    @classmethod
    def current(cls) -> "RankInfo":
        """The rank that a launcher gave this process, or else the only one."""
        return cls.from_environment() or cls()

    @classmethod
    def from_environment(cls) -> "RankInfo | None":
        if "RANK" not in os.environ or "WORLD_SIZE" not in os.environ:
            return None
        rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        local_rank = int(os.environ.get("LOCAL_RANK", 0))
        return cls(rank, size, local_rank, int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


def owns_process() -> bool:
    """False in a library call, which must leave the process as it found it."""
    return _owned.get()


def tuned_environment() -> dict[str, str]:
    """Variables that torch reads once, as it starts. The user's own choices stand."""
    wanted = {"THP_MEM_ALLOC_ENABLE": "1"}  # large CPU tensors as huge pages fault in far faster
    if "OMP_WAIT_POLICY" not in os.environ:
        # Idle threads spin 100 times as long by default. With a core busy, that is 9 times slower.
        wanted["GOMP_SPINCOUNT"] = "3000"
    if "PYTORCH_ALLOC_CONF" not in os.environ:  # batches of many shapes fragment a GPU's memory
        wanted["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
    return {name: value for name, value in wanted.items() if name not in os.environ}


@contextlib.contextmanager
def own_process() -> Iterator[None]:
    os.environ.update(tuned_environment())
    if isinstance(sys.stdout, io.TextIOWrapper):  # an ASCII locale must not choke on a file name
        sys.stdout.reconfigure(errors="backslashreplace")
    if not faulthandler.is_enabled():  # whoever enabled it has chosen where a crash is reported
        with contextlib.suppress(OSError, ValueError, RuntimeError):  # stderr may be no real file
            faulthandler.enable()
    warnings.formatwarning = lambda message, *_, **__: f"warning: {printable(str(message))}\n"
    token = _owned.set(True)
    try:
        with console_log(always=True):
            yield
    finally:
        _owned.reset(token)


def heartbeat() -> None:
    """Long work calls this now and then, so that slow is not taken for stuck."""
    if _listeners:
        _listeners[-1]()


@contextlib.contextmanager
def on_heartbeat(listener: Callable[[], None]) -> Iterator[None]:
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)
