"""Writing files so that a crash leaves the old version or the new, never a part."""

import contextlib
import csv
import io
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

from w2v.errors import W2VError, require
from w2v.utils.log import printable

_PARTIAL = re.compile(r"\.[0-9a-f]{32}\.partial")


@contextlib.contextmanager
def atomic_path(path: Path, durable: bool = True, via: Path | None = None) -> Iterator[Path]:
    """Yield a scratch name to write to; it replaces `path` when the block ends well.

    `durable` also waits for the disk, so that the file survives a power cut. `via` is the
    folder for the scratch file, on the same file system.
    """
    scratch = (via or path.parent) / f".{uuid.uuid4().hex}.partial"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield scratch
        if durable:
            _sync(scratch)
        scratch.replace(path)
        if durable:
            with contextlib.suppress(OSError):  # not every file system can sync a folder
                _sync(path.parent)
    except OSError as error:
        raise write_error(path, error) from error
    finally:
        with contextlib.suppress(OSError):
            scratch.unlink()


@contextlib.contextmanager
def atomic_file(path: Path, durable: bool = True) -> Iterator[IO[bytes]]:
    with atomic_path(path, durable) as scratch, scratch.open("wb") as file:
        yield file


def write_text(path: Path, text: str) -> None:
    with atomic_file(path) as file:
        file.write(text.encode("utf-8", "backslashreplace"))


def check_writable(out: Path, inputs: Iterable[str | None]) -> None:
    """Refuse now what would fail, or destroy an input, only after the work."""
    require(not out.is_dir(), f"out={out} is a folder. Give the name of a file.")
    for path in (Path(name).expanduser() for name in inputs if name):
        same = out.exists() and path.exists() and out.samefile(path)
        require(not same, f"out={out} is also an input, which would be lost. Choose another.")
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=out.parent).close()
    except OSError as error:
        raise write_error(out, error) from error


def as_tsv(rows: Iterable[Iterable[object]]) -> str:
    """One line a row, whatever the cells hold."""
    text = io.StringIO()
    csv.writer(text, delimiter="\t", lineterminator="\n").writerows(map(one_line, r) for r in rows)
    return text.getvalue()


def one_line(value: object) -> str:
    return printable(str(value)).replace("\n", "\\n").replace("\t", "\\t")


def whole_lines(path: Path) -> list[str]:
    """The lines of a log, without one that a kill cut short. An absent file has none."""
    if not path.is_file():
        return []
    return path.read_text(encoding="utf-8", errors="replace").split("\n")[:-1]


def append_text(path: Path, text: str) -> None:
    try:
        with path.open("a", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise write_error(path, error) from error


def write_error(path: Path, error: OSError) -> W2VError:
    return W2VError(
        f"Cannot write {path}: {error.strerror or error}. What was saved before is intact. "
        "Free some space or choose a folder you can write to, then run the same command again."
    )


def link_or_copy(source: Path, target: Path) -> None:
    """Give a file a second name that stays whole when the first is deleted."""
    with atomic_path(target) as scratch:
        try:
            os.link(source, scratch)
        except OSError:
            shutil.copyfile(source, scratch)


def remove_partial_files(folder: Path) -> None:
    """Clear what killed writers left in `folder`. Call it only when no writer is at work there."""
    for path in folder.glob(".*.partial"):
        if _PARTIAL.fullmatch(path.name):
            path.unlink(missing_ok=True)


def cache_folder() -> Path:
    base = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("W2V_CACHE") or Path(base, "w2v"))


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
