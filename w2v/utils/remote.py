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
from typing import Any, NamedTuple, TypeVar

from w2v.errors import W2VError, require
from w2v.utils import store_clients
from w2v.utils.cache import CacheEntry, cache_folder
from w2v.utils.heartbeat import heartbeat

Reply = TypeVar("Reply")

LARGEST_REQUEST = 4 << 20  # bytes; a slow link must still meet the deadline
_PAUSES = (0.1, 0.3, 0.9, 2.7)  # seconds before each further attempt
# Seconds that one request may spend on the waits that a server asks for. Other ranks wait for this
# one meanwhile, so it is well under the default of trainer.stall_seconds.
_LONGEST_WAIT = 120
_HEARTBEAT_SECONDS = 0.1
_CACHE_KIND = "remote-v1"
_BUCKET_BYTES = 32 << 20
_VERSION_KEYS = ("ETag", "etag", "generation", "Last-Modified", "LastModified")

_clients: dict[tuple[int, str], Any] = {}  # by process: a connection does not survive a fork
_statuses: dict[str, "Status"] = {}
_listings: dict[tuple[str, str], list[str]] = {}


class Status(NamedTuple):
    """The fields of `os.stat` that w2v uses. The times are a hash of the object's version."""

    st_mode: int
    st_size: int = 0
    st_mtime_ns: int = 0
    st_ctime_ns: int = 0


def status(url: str) -> Status:
    """The store is asked only once in a process, until `forget` is called."""
    if url not in _statuses:
        if len(_statuses) > 1 << 20:
            _statuses.clear()
        _statuses[url] = _as_status(url, _request(url, store_clients.info))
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
        urls = []
        token = None
        while True:
            list_page = functools.partial(store_clients.list_page, prefix=prefix, token=token)
            objects, token = _request(folder, list_page)
            for url, info in objects.items():
                if not url.endswith("/"):  # such an object only marks a folder
                    _statuses[url] = _as_status(url, info)
                    urls.append(url)
            if not token:
                break
        _listings[folder, prefix] = sorted(urls)
    return _listings[folder, prefix]


def read_range(url: str, start: int, size: int, keep: bool = True) -> bytes:
    """Fewer bytes only where the object ends. With `keep`, they go into the local cache."""
    end = min(start + size, status(url).st_size)
    parts = []
    for first in range(start, end, LARGEST_REQUEST):
        last = min(first + LARGEST_REQUEST, end)
        read = functools.partial(store_clients.read_range, start=first, end=last)
        fetch = functools.partial(_request, url, read)
        parts.append(_cached(url, range(first, last), fetch) if keep else fetch())
    return b"".join(parts)


def known_statuses() -> dict[str, Status]:
    return dict(_statuses)


def remember(statuses: dict[str, Status]) -> None:
    """Take back `known_statuses`, so that the objects of a listing need no request each."""
    _statuses.update(statuses)


def forget() -> None:
    """Drop what the stores said, so that later calls see today's objects and credentials."""
    _statuses.clear()
    _listings.clear()
    for key in [key for key in _clients if key[0] == os.getpid()]:
        del _clients[key]


def _request(url: str, send: Callable[[Any, str, float], Reply]) -> Reply:
    """`send` takes the store's client, the URL and a deadline in seconds."""
    deadline = _number("W2V_REMOTE_TIMEOUT", 20, least=0.01)
    pauses = list(_PAUSES)
    waited = 0.0
    while True:
        heartbeat()
        try:
            return send(_client(url, deadline), url, deadline)
        except W2VError:
            raise
        except Exception as error:  # each library has its own kinds
            failure = store_clients.diagnose(error, deadline)
        if failure.is_final:
            raise OSError(failure.code, failure.cause, url)
        if failure.retry_after:
            waited += failure.retry_after
            if waited > _LONGEST_WAIT:
                cause = f"{failure.cause}, and w2v waits {_LONGEST_WAIT} s in all for one request"
                raise OSError(failure.code, f"{cause}; use fewer workers, or try later", url)
            _wait(failure.retry_after)
        elif pauses:
            _wait(pauses.pop(0))
        else:
            raise OSError(failure.code, f"{failure.cause}, in {len(_PAUSES) + 1} attempts", url)


def _wait(seconds: float) -> None:
    """With heartbeats, so that neither the loader nor the watchdog takes it for a stall."""
    steps = math.ceil(seconds / _HEARTBEAT_SECONDS)
    for _ in range(steps):
        heartbeat()
        time.sleep(seconds / steps)


def _client(url: str, deadline: float) -> Any:
    scheme = url.partition("://")[0]
    if (key := (os.getpid(), scheme)) not in _clients:
        _clients[key] = store_clients.connect(scheme, deadline)
    return _clients[key]


def _as_status(url: str, info: dict[str, Any]) -> Status:
    if info["type"] == "directory":
        return Status(stat.S_IFDIR)
    if info["size"] is None:
        raise OSError(errno.EIO, "the server does not give its size, which ranges need", url)
    version = next((str(info[key]) for key in _VERSION_KEYS if info.get(key)), "")
    digest = hashlib.blake2b(os.fsencode(version), digest_size=16).hexdigest()
    return Status(stat.S_IFREG, int(info["size"]), int(digest[:15], 16))


def _cached(url: str, span: range, fetch: Callable[[], bytes]) -> bytes:
    """The cache is split into small buckets, so that each write can enforce the limit alone."""
    limit = int(_number("W2V_REMOTE_CACHE_GB", 10) * 1e9)
    buckets = math.ceil(limit / _BUCKET_BYTES)
    _drop_other_layouts(cache_folder() / _CACHE_KIND, buckets)
    if not buckets:
        return fetch()
    entry = CacheEntry(f"{_CACHE_KIND}/{buckets}", (url, span), status(url), subfolders=buckets)
    data = entry.load(Path.read_bytes)
    if data and len(data) == len(span):  # a power cut can shorten the file
        with contextlib.suppress(OSError):
            os.utime(entry.path)
        return data
    fetched = fetch()
    if entry.store(lambda path: path.write_bytes(fetched)):
        _evict(entry.path.parent, limit // buckets)
    return fetched


def _evict(bucket: Path, room: int) -> None:
    """Delete the least recently used files. Other processes may be doing the same."""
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
    """Another limit gave another number of buckets, whose files would never be evicted."""
    for layout in folder.glob("*"):
        if layout.name != str(buckets):
            shutil.rmtree(layout, ignore_errors=True)


def _number(name: str, default: float, least: float = 0) -> float:
    text = os.environ.get(name) or str(default)
    with contextlib.suppress(ValueError):
        if least <= float(text) < 1e6:
            return float(text)
    raise W2VError(f"{name}={text} is impossible. Set it to a plain number, at least {least:g}.")
