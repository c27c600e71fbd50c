"""Writing files so that a crash leaves the old version or the new, never a part."""

import contextlib
import csv
import io
import json
import os
import re
import shutil
import uuid
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

from w2v.errors import W2VError
from w2v.utils.log import exact_bytes

_PARTIAL = re.compile(r".*\.[0-9a-f]{32}\.partial")


@contextlib.contextmanager
def atomic_path(path: Path, durable: bool = True, via: Path | None = None) -> Iterator[Path]:
    """Yield a scratch name to write to; it replaces `path` when the block ends well.

    `durable` also waits for the disk, so that the file survives a power cut. `via` is the
    folder for the scratch file, on the same file system.
    """
    scratch = (via or path.parent) / beside(path, f"{uuid.uuid4().hex}.partial").name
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


@contextlib.contextmanager
def scratch_folder(out: Path) -> Iterator[Path]:
    """A folder beside `out`, for what is moved there once it is whole. Hold the lock on `out`."""
    scratch = beside(out.absolute(), "scratch")
    shutil.rmtree(scratch, ignore_errors=True)  # a killed writer may have left it
    try:
        scratch.mkdir(parents=True)
        yield scratch
    except OSError as error:
        raise write_error(out, error) from error
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def write_text(path: Path, text: str) -> None:
    with atomic_file(path) as file:
        file.write(exact_bytes(text))


def append_text(path: Path, text: str) -> None:
    try:
        with path.open("ab") as file:
            file.write(exact_bytes(text))
    except OSError as error:
        raise write_error(path, error) from error


def beside(path: Path, purpose: str) -> Path:
    """A hidden file that belongs to `path`, with a name that fits whatever that one's length."""
    checksum = zlib.crc32(exact_bytes(path.name))
    return path.with_name(f".{path.name[:40]}.{checksum:08x}.{purpose}")


def as_tsv(rows: Iterable[Iterable[object]]) -> str:
    """Cells are exact: one with a tab, a line break or a quote is quoted as in CSV."""
    return "".join("\t".join(tsv_cell(str(cell)) for cell in row) + "\n" for row in rows)


def json_line(row: object) -> str:
    line = json.dumps(row, ensure_ascii=False) + "\n"
    return line.encode("utf-8", "backslashreplace").decode()  # JSON's escape for a stray byte


def tsv_cell(text: str, quoted_for: str = '\t\r\n"') -> str:
    text = text.replace("\0", "\\x00")  # no path has one, and readers of tables stop at it
    return '"' + text.replace('"', '""') + '"' if any(c in text for c in quoted_for) else text


def read_tsv(path: Path) -> list[list[str]]:
    """The rows of `as_tsv`, without one that a kill cut short. An absent file has none."""
    data = path.read_bytes() if path.is_file() else b""
    text = data[: data.rfind(b"\n") + 1].replace(b"\0", b"").decode(errors="surrogateescape")
    try:
        return list(csv.reader(io.StringIO(text, newline=""), delimiter="\t"))
    except csv.Error as error:
        raise W2VError(f"{path} is damaged ({error}). Restore it, or delete it.") from error


def whole_lines(path: Path) -> list[str]:
    """The lines of a log, without one that a kill cut short. An absent file has none."""
    if not path.is_file():
        return []
    return path.read_text(encoding="utf-8", errors="replace").split("\n")[:-1]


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


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
