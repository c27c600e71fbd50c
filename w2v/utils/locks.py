"""Locks that keep two jobs from one output."""

import contextlib
import errno
import fcntl
import logging
import math
import os
import re
import socket
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from w2v.errors import require
from w2v.utils.files import remove_partial_files, write_error

logger = logging.getLogger(__name__)

_WAIT_SECONDS = 3.0  # a killed job's processes take a moment to go
# NFS 4 holds a dead machine's lock until its lease ends, often in 90 s.
_WAIT_FOR_OTHER_HOST = 180.0


@contextlib.contextmanager
def locked(lock: Path, output: Path, key: str = "out", noun: str = "job") -> Iterator[None]:
    """A POSIX lock: NFS honours it, forked workers do not inherit it, and death releases it.

    `lock` is the file that stands for `output`, which the setting `key` names.
    """
    started = time.monotonic()
    is_announced = False
    while True:
        with _opened(lock, output) as file:
            if _try_lock(file):
                if not _is_at(file, lock):
                    continue  # its holder ended, and removed it, after we opened it
                with contextlib.suppress(OSError):
                    file.truncate(0)
                    file.write(_holder().encode())
                try:
                    yield
                finally:
                    with contextlib.suppress(OSError):
                        lock.unlink()
                return
            file.seek(0)
            holder = file.read().decode(errors="replace").strip()
        if _is_earlier_attempt(holder):
            lock.unlink(missing_ok=True)  # a new file has no lock, whatever the server remembers
            continue
        host = re.search(r" on ([^ ,]+)", holder)
        is_elsewhere = host is not None and host[1] != socket.gethostname()
        if is_elsewhere and not is_announced:
            logger.info(f"{output} is locked by {holder}. Waiting, in case that machine is gone.")
            is_announced = True
        dead = f" If that machine has failed, delete {lock}." if is_elsewhere else ""
        require(
            time.monotonic() - started < (_WAIT_FOR_OTHER_HOST if is_elsewhere else _WAIT_SECONDS),
            f"{output} is in use by another {noun} ({holder}). "
            f"Stop that one, or choose another {key}=.{dead}",
        )
        time.sleep(0.1)


@contextlib.contextmanager
def locked_share(folder: Path, output: Path, shard: int, shards: int) -> Iterator[Path]:
    """Jobs may share `output` if nothing can fall to two of them. Yields this one's own folder."""
    own = folder / f"shard-{shard}-of-{shards}"
    with locked(own / "lock", output):
        for lock in folder.glob("shard-*-of-*/lock"):
            _, other, _, others = lock.parent.name.split("-")
            overlaps = (int(other) - shard) % math.gcd(int(others), shards) == 0
            if overlaps and lock.parent != own:
                with locked(lock, output):
                    pass
        remove_partial_files(own)
        yield own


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
