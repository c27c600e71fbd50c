"""Locks that keep two jobs from one output."""

import contextlib
import errno
import fcntl
import logging
import math
import os
import re
import socket
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

from w2v.errors import require
from w2v.utils.files import remove_partial_files, write_error

logger = logging.getLogger(__name__)

_WAIT_SECONDS = 3.0  # a killed job's processes take a moment to go
# NFS 4 holds a dead machine's lock until its lease ends, often in 90 s.
_WAIT_FOR_OTHER_HOST = 180.0
# NFS 3 holds it for ever. So a run touches its lock, and one that has stopped doing so is dead.
_BEAT_SECONDS = 5.0
_DEAD_AFTER_SECONDS = 120.0  # twice as long as NFS may cache a file's time
_BEATS = "\nwith a heartbeat"


@contextlib.contextmanager
def locked(
    lock: Path,
    output: Path,
    key: str = "out",
    noun: str = "job",
    on_loss: Callable[[], None] | None = None,
    waits: bool = False,
) -> Iterator[None]:
    """A POSIX lock: NFS honours it, forked workers do not inherit it, and death releases it.

    `lock` is the file that stands for `output`, which the setting `key` names. With `on_loss`,
    another machine may take the lock over once this process falls silent, and `on_loss` is called
    from a thread if this one wakes again. A lock that stays held is an error, unless it `waits`.
    """
    started = time.monotonic()
    is_announced = False
    beats: dict[int, float] = {}  # when this process first saw each beat, as clocks may differ
    while True:
        with _opened(lock, output) as file:
            if _try_lock(file):
                if not _is_at(file, lock):
                    continue  # its holder ended, and removed it, after we opened it
                with contextlib.suppress(OSError):
                    file.truncate(0)
                    file.write((_holder() + (_BEATS if on_loss else "")).encode())
                try:
                    with _beating(file, lock, on_loss) if on_loss else contextlib.nullcontext():
                        yield
                finally:
                    with contextlib.suppress(OSError):
                        if _is_at(file, lock):
                            lock.unlink()
                return
            file.seek(0)
            holder, has_beat, _ = file.read().decode(errors="replace").strip().partition(_BEATS)
            last_beat = beats.setdefault(os.fstat(file.fileno()).st_mtime_ns, time.monotonic())
        host = re.search(r" on ([^ ,]+)", holder)
        is_elsewhere = host is not None and host[1] != socket.gethostname()
        is_silent = has_beat and time.monotonic() - last_beat > _DEAD_AFTER_SECONDS
        if _is_earlier_attempt(holder) or (is_elsewhere and is_silent):
            logger.info(f"Taking {output} over from {holder}, which is gone.")
            lock.unlink(missing_ok=True)  # a new file has no lock, whatever the server remembers
            continue
        if is_elsewhere and not is_announced:
            logger.info(f"{output} is locked by {holder}. Waiting, in case that machine is gone.")
            is_announced = True
        dead = f" If that machine has failed, delete {lock}." if is_elsewhere else ""
        patience = _WAIT_FOR_OTHER_HOST if is_elsewhere else _WAIT_SECONDS
        require(
            waits or time.monotonic() - started < patience,
            f"{output} is in use by another {noun} ({holder}). "
            f"Stop that one, or choose another {key}=.{dead}",
        )
        time.sleep(0.1)


def in_turn(lock: Path, output: Path) -> contextlib.AbstractContextManager[None]:
    """For a step that the jobs which share `output` must take one after another."""
    return locked(lock, output, on_loss=lambda: None, waits=True)


@contextlib.contextmanager
def locked_share(folder: Path, output: Path, shard: int, shards: int) -> Iterator[Path]:
    """Jobs may share `output` if no row can fall to two of them. Yields a scratch folder."""
    scratch = folder / f"shard-{shard}-of-{shards}"
    try:
        with locked(scratch / "lock", output):
            for other in folder.glob("shard-*-of-*"):
                _, other_shard, _, other_shards = other.name.split("-")
                overlaps = (int(other_shard) - shard) % math.gcd(int(other_shards), shards) == 0
                if overlaps and other != scratch:
                    with locked(other / "lock", output):
                        remove_partial_files(other)
                    _remove_if_empty(other)
            remove_partial_files(scratch)
            try:
                yield scratch
            finally:
                remove_partial_files(scratch)
    finally:
        _remove_if_empty(scratch)
        _remove_if_empty(folder)


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()


@contextlib.contextmanager
def _beating(file: IO[bytes], lock: Path, on_loss: Callable[[], None]) -> Iterator[None]:
    ended = threading.Event()

    def beat() -> None:
        held = os.fstat(file.fileno())
        while not ended.wait(_BEAT_SECONDS):
            with contextlib.suppress(OSError):  # a file system that stutters has taken nothing
                if not os.path.samestat(held, lock.stat()):
                    on_loss()
                os.utime(file.fileno())

    thread = threading.Thread(target=beat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join(1.0)


def _holder() -> str:
    job = os.environ.get("SLURM_JOB_ID")
    slurm = f", Slurm job {job} attempt {os.environ.get('SLURM_RESTART_COUNT', 0)}" if job else ""
    return f"process {os.getpid()} on {socket.gethostname()}{slurm}"


def _is_earlier_attempt(holder: str) -> bool:
    """Slurm requeues a job only once it has ended, or its node is lost."""
    theirs, ours = (
        re.search(r"Slurm job (\S+) attempt (\d+)$", text) for text in (holder, _holder())
    )
    return bool(theirs and ours and theirs[1] == ours[1] and int(theirs[2]) < int(ours[2]))


def _opened(lock: Path, output: Path) -> IO[bytes]:
    try:
        # A job that is ending may remove the folder between these two steps, so try twice.
        with contextlib.suppress(FileNotFoundError):
            lock.parent.mkdir(parents=True, exist_ok=True)
            return lock.open("a+b", buffering=0)
        lock.parent.mkdir(parents=True, exist_ok=True)
        return lock.open("a+b", buffering=0)
    except OSError as error:
        raise write_error(output, error) from error


def _try_lock(file: IO[bytes]) -> bool:
    try:
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in (errno.EACCES, errno.EAGAIN):
            return False
        logger.info(
            f"This file system has no locks ({error.strerror}): start only one job for an output."
        )
    return True


def _is_at(file: IO[bytes], path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(file.fileno()), path.stat())
    except OSError:
        return False
