"""Requests to object stores and web servers: each has a deadline, and is retried."""

import contextlib
import errno
import functools
import hashlib
import math
import os
import shutil
import stat
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from w2v.errors import W2VError, import_extra, require
from w2v.utils.files import atomic_file, cache_folder
from w2v.utils.heartbeat import heartbeat

# Each scheme's fsspec package, and the extra that installs it.
SCHEMES = {
    "s3": ("s3fs", "s3"),
    "gs": ("gcsfs", "gcs"),
    "http": ("aiohttp", "http"),
    "https": ("aiohttp", "http"),
}
LARGEST_REQUEST = 4 << 20  # bytes; a slow link must still meet the deadline
_PAUSES = (0.1, 0.3, 0.9, 2.7)  # seconds before each further attempt
_BUCKET_BYTES = 32 << 20
_VERSION_KEYS = ("ETag", "etag", "generation", "Last-Modified", "LastModified")

_filesystems: dict[tuple[int, str], Any] = {}  # by process: a connection does not survive a fork
_statuses: dict[str, "Status"] = {}
_listings: dict[tuple[str, str], list[str]] = {}


class Status(NamedTuple):
    """The fields of `os.stat` that w2v uses. The times are a hash of the object's version."""

    st_mode: int
    st_size: int = 0
    st_mtime_ns: int = 0
    st_ctime_ns: int = 0


def status(url: str) -> Status:
    """Asked once in a process, until `forget`."""
    if url not in _statuses:
        if len(_statuses) > 1 << 20:
            _statuses.clear()
        _statuses[url] = _as_status(url, _request(url, "info"))
    return _statuses[url]


def files_under(folder: str, prefix: str = "") -> list[str]:
    """The objects at any depth whose path in `folder` starts with `prefix`, in order."""
    scheme = folder.partition("://")[0]
    require(
        not scheme.startswith("http"),
        f"{folder} cannot be listed, as HTTP has no folders. Name the files with a brace range, "
        "as in shard-{000..127}.tar, or with a list.",
    )
    if (folder, prefix) not in _listings:
        # The call makes a request for each 1,000 objects, so it gets longer.
        listed = _request(folder, "find", prefix=prefix, detail=True, patience=15)
        found = {f"{scheme}://{path}": info for path, info in listed.items() if path[-1] != "/"}
        _statuses.update({url: _as_status(url, info) for url, info in found.items()})
        _listings[folder, prefix] = sorted(found)
    return _listings[folder, prefix]


def read_range(url: str, start: int, size: int, keep: bool = True) -> bytes:
    """Fewer bytes only where the object ends. With `keep`, they go into the local cache."""
    known = status(url)
    end = min(start + size, known.st_size)
    parts = []
    for first in range(start, end, LARGEST_REQUEST):
        last = min(first + LARGEST_REQUEST, end)
        fetch = functools.partial(_request, url, "cat_file", start=first, end=last)
        parts.append(_cached(f"{url} {known} {first}", last - first, fetch) if keep else fetch())
    return b"".join(parts)


def forget() -> None:
    """So that a later call in this process sees today's objects and credentials."""
    _statuses.clear()
    _listings.clear()
    for key in [key for key in _filesystems if key[0] == os.getpid()]:
        del _filesystems[key]


def _request(url: str, method: str, patience: int = 1, **more: Any) -> Any:
    call = getattr(_filesystem(url.partition("://")[0]), method)
    deadline = patience * _number("W2V_REMOTE_TIMEOUT", 20, least=0.01)
    for pause in (*_PAUSES, 0):
        heartbeat()
        try:
            reply = call(url, timeout=deadline, **more)
        except Exception as error:  # each library has its own kinds
            code, cause = _diagnose(error, deadline)
        else:
            if "end" not in more or len(reply) == (size := more["end"] - more["start"]):
                return reply
            code, cause = errno.EIO, f"the server sent {len(reply)} bytes for a range of {size}"
            if len(reply) > size:
                raise OSError(code, f"{cause}, so it does not take range requests", url)
        if code in (errno.ENOENT, errno.EACCES):
            raise OSError(code, cause, url)
        time.sleep(pause)
    raise OSError(code, f"{cause}, in {len(_PAUSES) + 1} attempts", url)


def _diagnose(error: BaseException, deadline: float) -> tuple[int, str]:
    """In our own words, since a server's may repeat the credentials that it was sent."""
    if isinstance(error, FileNotFoundError) and type(error.__cause__).__module__[:7] == "aiohttp":
        assert error.__cause__
        error = error.__cause__  # fsspec calls every failure of an HTTP server a missing file
    kind = type(error).__name__
    answer = getattr(error, "status", None) or getattr(error, "code", None)
    if isinstance(error, FileNotFoundError) or answer in (404, 410):
        return errno.ENOENT, "no such object"
    if isinstance(error, PermissionError) or answer in (401, 403) or "Credential" in kind:
        return errno.EACCES, "access is denied; check the credentials in the environment"
    if "Timeout" in kind:
        return errno.ETIMEDOUT, f"the store did not answer within {deadline:g} s"
    if "Connect" in kind:
        return errno.EIO, "the store cannot be reached"
    return errno.EIO, f"the store fails ({f'HTTP {answer}' if isinstance(answer, int) else kind})"


def _filesystem(scheme: str) -> Any:
    if (key := (os.getpid(), scheme)) not in _filesystems:
        package, extra = SCHEMES[scheme]
        import_extra(package, extra)
        # trust_env makes aiohttp honour ~/.netrc and the proxy variables.
        options = {"client_kwargs": {"trust_env": True}} if package == "aiohttp" else {}
        _filesystems[key] = import_extra("fsspec", extra).filesystem(
            scheme, skip_instance_cache=True, use_listings_cache=False, **options
        )
    return _filesystems[key]


def _as_status(url: str, info: dict[str, Any]) -> Status:
    if info["type"] == "directory":
        return Status(stat.S_IFDIR)
    if info["size"] is None:
        raise OSError(errno.EIO, "the server does not give its size, which ranges need", url)
    version = next((str(info[key]) for key in _VERSION_KEYS if info.get(key)), "")
    return Status(stat.S_IFREG, int(info["size"]), int(_hex(version)[:15], 16))


def _cached(key: str, size: int, fetch: Callable[[], bytes]) -> bytes:
    """The cache is split into small buckets, so that each write can enforce the limit alone."""
    limit = int(_number("W2V_REMOTE_CACHE_GB", 10) * 1e9)
    buckets = math.ceil(limit / _BUCKET_BYTES)
    folder = cache_folder() / "remote-v1"
    _drop_other_layouts(folder, buckets)
    if not buckets:
        return fetch()
    name = _hex(f"{key} {size}")
    path = folder / str(buckets) / str(int(name, 16) % buckets) / name
    with contextlib.suppress(OSError):
        data = path.read_bytes()
        os.utime(path)
        if len(data) == size:  # a power cut can shorten it
            return data
    data = fetch()
    with contextlib.suppress(W2VError):  # a full disk only costs time
        with atomic_file(path, durable=False) as file:
            file.write(data)
        _evict(path.parent, limit // buckets)
    return data


def _evict(bucket: Path, room: int) -> None:
    """The least recently used. Other processes may be doing the same."""
    entries = []
    with contextlib.suppress(OSError):
        for entry in os.scandir(bucket):
            with contextlib.suppress(OSError):
                entries.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.path))
    for _, size, path in sorted(entries, reverse=True):
        room -= size
        if room < 0:
            with contextlib.suppress(OSError):
                os.unlink(path)


@functools.cache
def _drop_other_layouts(folder: Path, buckets: int) -> None:
    for layout in folder.glob("*"):
        if layout.name != str(buckets):
            shutil.rmtree(layout, ignore_errors=True)


def _number(name: str, default: float, least: float = 0) -> float:
    text = os.environ.get(name) or str(default)
    with contextlib.suppress(ValueError):
        if least <= float(text) < 1e6:
            return float(text)
    raise W2VError(f"{name}={text} is impossible. Set it to a plain number, at least {least:g}.")


def _hex(text: str) -> str:
    return hashlib.blake2b(os.fsencode(text), digest_size=16).hexdigest()
