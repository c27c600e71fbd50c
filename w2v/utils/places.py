"""Where a file lies: on a disk or at a URL. Either opens as a seekable file."""

import errno
import functools
import io
import os
import posixpath
import re
import stat
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import IO, Any

from w2v.errors import W2VError
from w2v.utils import remote
from w2v.utils.log import without_credentials
from w2v.utils.remote import SCHEMES

ReadAt = Callable[[int, int], bytes]  # (start, size) to bytes; fewer only at the end
_URL = re.compile(r"[A-Za-z][\w+.:-]*://")


class Window(io.RawIOBase):
    """`size` bytes from `start` of whatever `read_at` reads, as a file of their own."""

    def __init__(self, read_at: ReadAt, size: int, start: int = 0, name: str = "") -> None:
        self.name = name
        self._read_at = read_at
        self._size = size
        self._start = start
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._size)[whence])
        return self._position

    def read(self, size: int | None = -1) -> bytes:
        left = self._size - self._position
        size = left if size is None or size < 0 else min(size, left)
        data = self._read_at(self._start + self._position, size) if size > 0 else b""
        self._position += len(data)
        return data

    def readinto(self, buffer: Any) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)


@dataclass(frozen=True)
class Url:
    """As much of `Path` as the readers use. Every request has the deadline of `remote`."""

    text: str

    def __str__(self) -> str:
        return self.text

    def __truediv__(self, name: str) -> "Url":
        return Url(join(self.text, name))

    @property
    def name(self) -> str:
        return self.text.rpartition("/")[2]

    @property
    def stem(self) -> str:
        return PurePosixPath(self.name).stem

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix

    @property
    def parent(self) -> "Url":
        return self / ".."

    def with_name(self, name: str) -> "Url":
        return Url(self.text.removesuffix(self.name) + name)

    def with_suffix(self, suffix: str) -> "Url":
        return self.with_name(self.stem + suffix)

    def resolve(self) -> "Url":
        return self

    def is_file(self) -> bool:
        return stat.S_ISREG(self._mode())

    def is_dir(self) -> bool:
        return stat.S_ISDIR(self._mode())

    def open(self, mode: str = "rb") -> IO[bytes]:
        size = remote.status(self.text).st_size
        return io.BufferedReader(Window(in_blocks(self.text), size, name=self.text))

    def _mode(self) -> int:
        try:
            return status_of(self.text).st_mode
        except (FileNotFoundError, PermissionError):  # S3 denies what is absent, unless it may list
            return 0
        except OSError as error:
            raise cannot_read(error) from error


@dataclass(frozen=True)
class InMemory(Url):
    """A small file from inside an archive. Nothing lies beside it."""

    data: bytes = field(default=b"", repr=False)

    def __truediv__(self, name: str) -> "Url":
        return InMemory(posixpath.normpath(posixpath.join(self.text, name)))

    def with_name(self, name: str) -> "Url":
        return self.parent / name

    def _mode(self) -> int:
        return 0

    def open(self, mode: str = "rb") -> IO[bytes]:
        return io.BytesIO(self.data)


Place = Path | Url


class Refused(OSError):
    """An address that w2v will not fetch."""


def is_url(path: str) -> bool:
    return "://" in path and bool(_URL.match(path))


def as_place(path: str) -> Place:
    return Url(path.rstrip("/")) if is_url(path) else Path(absolute(path))


def absolute(path: str) -> str:
    return path if is_url(path) else os.path.abspath(os.path.expanduser(path))


def join(folder: str, path: str) -> str:
    """A store knows no "..", so in a URL that is resolved here."""
    if is_url(path) or os.path.isabs(path):
        return path
    if not is_url(folder):
        return os.path.join(folder, path)
    scheme, _, rest = folder.partition("://")
    host, _, inside = rest.partition("/")
    return f"{scheme}://{host}{posixpath.normpath(posixpath.join('/', inside, path))}".rstrip("/")


def check_url(url: str) -> None:
    shown = without_credentials(url)
    if shown != url:
        problem = "it has a password or a query, which would be stored with the run. Give "
        problem += "credentials through the environment or ~/.netrc"
        raise Refused(errno.EPERM, problem, shown)
    if url.partition("://")[0] not in SCHEMES:
        known = ", ".join(f"{scheme}://" for scheme in SCHEMES)
        raise Refused(errno.EPERM, f"w2v reads only {known}. Mount it, or copy it", shown)


def require_fetchable(url: str) -> None:
    try:
        check_url(url)
    except Refused as error:
        raise cannot_read(error) from None  # the cause's frames hold the credentials


def cannot_read(error: OSError) -> W2VError:
    return W2VError(f"Cannot read {error.filename}: {error.strerror}.")


def status_of(path: str | Place) -> os.stat_result | remote.Status:
    if not is_url(path := str(path)):
        return os.stat(path)
    check_url(path)
    return remote.status(path)


def stamp_if_there(place: Place) -> str | None:
    """As `file_stamp`, but a store that fails is an error, because the object may well be there."""
    try:
        return stamp_of(status_of(place))
    except (OSError, ValueError) as error:
        if isinstance(place, Url) and isinstance(error, OSError) and error.errno != errno.ENOENT:
            raise cannot_read(error) from error
        return None


def is_file(place: Place) -> bool:
    """Unlike `Path.is_file`, this never raises where the user may not look."""
    return place.is_file() if isinstance(place, Url) else os.path.isfile(place)


def exists(path: str) -> bool:
    return file_stamp(path) is not None


def file_stamp(path: str | Place) -> str | None:
    """The file's `stamp_of`, or None if it is gone."""
    try:
        return stamp_of(status_of(path))
    except (OSError, ValueError):
        return None


def stamp_of(status: os.stat_result | remote.Status) -> str:
    """Changes whenever the file does, even if another with the same times is copied over it.

    Extracted features store this text, so its form must stay.
    """
    return f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"


def in_blocks(url: str, block: int = 1 << 20, keep: bool = True) -> ReadAt:
    """Reads an object block by block, so that small reads share a request."""

    @functools.lru_cache(maxsize=4)
    def fetch(number: int) -> bytes:
        return remote.read_range(url, number * block, block, keep)

    def read_at(start: int, size: int) -> bytes:
        if size > block:
            return remote.read_range(url, start, size, keep)
        number, offset = divmod(start, block)
        data = fetch(number)[offset : offset + size]
        return data + fetch(number + 1)[: size - len(data)] if offset + size > block else data

    return read_at
