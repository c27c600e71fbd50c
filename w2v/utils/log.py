"""Where results and the lines of the `w2v` logger go, and progress bars."""

import contextlib
import errno
import logging
import math
import re
import sys
import threading
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

from tqdm import tqdm

from w2v.errors import W2VError

EVERY_RANK = {"every_rank": True}  # `extra=` for a line that only one rank can know

_FILES_SHOWN = 20  # so that a message stays readable
_CONTROL = re.compile(r"[\0-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_NOT_A_BYTE = re.compile(r"[\ud800-\udc7f\udd00-\udfff]")
_CREDENTIALS = re.compile(r"(?<=://)[^/\s]*@|(?<=[^\s?*])\?\w[\w-]*=[^\s'\"]*")
_logger = logging.getLogger("w2v")
_muted = ContextVar("muted", default=False)


@dataclass
class _StandardOutput:
    """Shared by all threads, and by forked workers."""

    takes_log: bool = True
    failure: OSError | None = None


_stdout = _StandardOutput()


def printable(text: str) -> str:
    """For log lines: escape control codes, which could drive a terminal, and stray bytes."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], without_credentials(text))


def without_credentials(text: str) -> str:
    """Without the user, the password and the query of any URL in it."""
    return _CREDENTIALS.sub("", text) if "://" in text else text


def exact_bytes(text: str) -> bytes:
    """UTF-8, in which a file name that is not UTF-8 has its own bytes again."""
    text = _NOT_A_BYTE.sub(lambda match: ascii(match[0])[1:-1], text)
    return text.encode("utf-8", "surrogateescape")


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}" + ("" if number == 1 else "s")


def list_files(files: list[str]) -> str:
    files = list(dict.fromkeys(files))
    more = f" and {len(files) - _FILES_SHOWN} more" if len(files) > _FILES_SHOWN else ""
    return ", ".join(files[:_FILES_SHOWN]) + more


def duration(seconds: float) -> str:
    """In seconds, minutes or hours, whichever is the largest that fits."""
    if seconds >= 3600:
        return f"{seconds / 3600:.2f} hours"
    return f"{seconds / 60:.1f} minutes" if seconds >= 60 else f"{seconds:.1f} seconds"


def size(count: float) -> str:
    """A number of bytes, in MB or GB."""
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{math.ceil(count / 1e6)} MB"


class _Lines(logging.Handler):
    """A closed terminal or a full disk is no reason to lose a run over a line of its log."""

    def __init__(self, level: int, path: Path | None = None) -> None:
        super().__init__(level)
        self.addFilter(_is_heard)
        self.path = path  # None: the terminal

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "WARNING: " if record.levelno == logging.WARNING else ""
        line = prefix + printable(record.getMessage())
        to_stdout = not self.path and record.levelno < logging.ERROR and _stdout.takes_log
        try:
            if self.path:
                with self.path.open("a", encoding="utf-8") as file:
                    file.write(line + "\n")
            else:
                stream = _if_open(sys.stdout if to_stdout else sys.stderr)
                Bar.write(line, file=stream)
                stream.flush()
        except OSError as error:
            if to_stdout:
                _stdout.failure = error


def _if_open(stream: TextIO | None) -> TextIO:
    if stream is None:
        raise OSError(errno.EBADF, "it is closed")
    return stream


@contextlib.contextmanager
def results_on_stdout(alone: bool = False) -> Iterator[None]:
    """For a command whose result is what it prints: it fails if any of that is lost.

    With `alone`, the log goes to standard error meanwhile.
    """
    _stdout.takes_log = not alone
    _stdout.failure = None
    try:
        yield
    finally:
        _stdout.takes_log = True
    if _stdout.failure:
        raise _lost_results(_stdout.failure)


def print_result(text: str) -> None:
    """Unescaped, and in UTF-8 whatever the locale, as the same result in a file would be."""
    try:
        stream = _if_open(sys.stdout)
        stream.flush()
        data = memoryview(exact_bytes(text))
        while data:  # under python -u, a write may take only a part
            data = data[stream.buffer.write(data) :]
        stream.flush()
    except OSError as error:
        raise _lost_results(error) from error


def _lost_results(error: OSError) -> W2VError:
    fix = "Free some space or send them elsewhere, then run the same command again."
    if error.errno == errno.EPIPE:
        fix = "The program that was reading them has stopped. To keep them all, give out=."
    reason = error.strerror or error
    return W2VError(f"Cannot write the results to standard output: {reason}. {fix}")


class _Forward(logging.Handler):
    """Hands records to the caller's own handlers, at the level that the caller chose."""

    def __init__(self) -> None:
        super().__init__(_logger.getEffectiveLevel())
        self.addFilter(_is_heard)
        self.caller = logging.Logger("w2v")
        self.caller.handlers = _logger.handlers
        self.caller.parent = _logger.parent if _logger.propagate else None

    def emit(self, record: logging.LogRecord) -> None:
        self.caller.callHandlers(record)


@contextlib.contextmanager
def console_log(always: bool = False) -> Iterator[None]:
    """Print the log during a call, if `always` is true or the caller has not set up logging.

    Either way the logger passes every record meanwhile, so that a run's log file is whole.
    """
    handlers = _logger.handlers
    level = _logger.level
    propagate = _logger.propagate
    printing = always or not _logger.hasHandlers()
    shown = logging.INFO if always else level or logging.INFO  # nested calls find it at DEBUG
    _logger.handlers = [_Lines(shown) if printing else _Forward()]
    _logger.propagate = False
    _logger.setLevel(logging.DEBUG)
    try:
        yield
    finally:
        _logger.handlers = handlers
        _logger.propagate = propagate
        _logger.setLevel(level)


def start_file_log(path: Path) -> None:
    """Append the log to a file too, with its debug lines, until `console_log` ends."""
    _logger.addHandler(_Lines(logging.DEBUG, path))


@contextlib.contextmanager
def muted() -> Iterator[None]:
    """For the ranks after the first, which would repeat its lines. Errors still pass."""
    token = _muted.set(True)
    try:
        yield
    finally:
        _muted.reset(token)


def _is_heard(record: logging.LogRecord) -> bool:
    return not _muted.get() or record.levelno >= logging.ERROR or hasattr(record, "every_rank")


class Bar(tqdm):
    monitor_interval = 0  # its thread would hold a lock across the loader's forks


# tqdm's own lock is a semaphore. From Python 3.14 on, a process then warns of it after a kill.
Bar.set_lock(threading.RLock())


def bar(description: str, unit: str, total: int | None = None, initial: int = 0) -> Bar:
    """A progress bar with an ETA, drawn on a terminal only."""
    shown = not _muted.get() and sys.stderr.isatty()
    return Bar(
        desc=description, unit=unit, total=total, initial=initial, disable=not shown, leave=False
    )
