"""Requests to object stores and web servers: each has a deadline, and is retried."""

import calendar
import contextlib
import email.utils
import errno
import functools
import hashlib
import logging
import math
import os
import shutil
import stat
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from w2v.errors import W2VError, import_extra, require
from w2v.utils.cache import CacheEntry, cache_folder
from w2v.utils.process import heartbeat

Reply = TypeVar("Reply")

LARGEST_REQUEST = 4 << 20  # bytes; a slow link must still meet the deadline
_PAUSES = (0.1, 0.3, 0.9, 2.7)  # seconds before each further attempt
# Seconds that one request may spend on the waits that a server asks for. Other ranks wait for this
# one meanwhile, so it is well under the default of trainer.stall_seconds.
_LONGEST_WAIT = 120
_HEARTBEAT_SECONDS = 0.1  # well under any timeout that watches for a stall
_CACHE_KIND = "remote-v1"
_BUCKET_BYTES = 32 << 20  # holds several requests, and is quick to list at each write
_VERSION_KEYS = ("ETag", "etag", "generation", "Last-Modified", "LastModified")

_clients: dict[tuple[int, str], Any] = {}  # by process: a connection does not survive a fork
_statuses: dict[str, "Status"] = {}
_listings: dict[tuple[str, str], list[str]] = {}
# Each scheme's fsspec package, and the extra that installs it.
SCHEMES = {
    "s3": ("s3fs", "s3"),
    "gs": ("gcsfs", "gcs"),
    "http": ("aiohttp", "http"),
    "https": ("aiohttp", "http"),
}

Info = dict[str, Any]  # of an object, with fsspec's keys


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
        _statuses[url] = _as_status(url, _request(url, _info))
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
            list_page = functools.partial(_list_page, prefix=prefix, token=token)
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
        read = functools.partial(_read_range, start=first, end=last)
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
            failure = _diagnose(error, deadline)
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
        _clients[key] = _connect(scheme, deadline)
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


@dataclass
class RequestError(Exception):
    code: int  # an errno
    cause: str  # in our own words, since a server's may repeat the credentials that it was sent
    is_final: bool = False  # another attempt would fail alike
    retry_after: float | None = None  # seconds that the server asked for


def _connect(scheme: str, deadline: float) -> Any:
    """A new fsspec filesystem, with the options that the user's FSSPEC_ variables give."""
    package, extra = SCHEMES[scheme]
    library = import_extra(package, extra)
    uncached = {"skip_instance_cache": True, "use_listings_cache": False}
    if scheme == "s3":
        client = library.S3FileSystem(**uncached)
        events = client.connect(timeout=deadline).meta.events
        events.register("response-received.s3", _check_botocore_reply)
        return client
    # A range counts the object's own bytes, so a server must not compress them.
    session = {"headers": {"Accept-Encoding": "identity"}, "raise_for_status": _check_aiohttp_reply}
    if scheme == "gs":
        # With no handler, Python would print the server's replies that gcsfs logs.
        logging.getLogger("gcsfs").addHandler(logging.NullHandler())
        # gcsfs's default class also speaks gRPC, which hangs or aborts in a forked reader.
        client = library.core.GCSFileSystem(**uncached)
        client.session_kwargs = session | client.session_kwargs
        return client
    session["trust_env"] = True  # makes aiohttp honour ~/.netrc and the proxy variables
    return import_extra("fsspec", extra).filesystem(scheme, client_kwargs=session, **uncached)


def _info(client: Any, url: str, deadline: float) -> Info:
    return client.info(url, timeout=deadline)


def _read_range(client: Any, url: str, deadline: float, start: int, end: int) -> bytes:
    data = client.cat_file(url, start=start, end=end, timeout=deadline)
    size = end - start
    if len(data) == size:
        return data
    cause = f"the server sent {len(data)} bytes for a range of {size}"
    if len(data) > size:
        raise RequestError(errno.EIO, f"{cause}, so it does not take range requests", is_final=True)
    raise RequestError(errno.EIO, cause)


def _list_page(
    client: Any, folder: str, deadline: float, prefix: str, token: str | None
) -> tuple[dict[str, Info], str | None]:
    """Up to 1,000 objects by URL, and the next page's token if there are more.

    fsspec's own `find` takes all pages in one call, so it could only be timed and retried whole.
    """
    scheme, _, path = folder.partition("://")
    bucket, _, inside = path.rstrip("/").partition("/")
    prefix = f"{inside}/{prefix}" if inside else prefix
    if scheme == "s3":
        query = {"Bucket": bucket, "Prefix": prefix, **client.req_kw}
        if token:
            query["ContinuationToken"] = token
        page = client.call_s3("list_objects_v2", timeout=deadline, **query)
        objects = {row["Key"]: row | {"size": row["Size"]} for row in page.get("Contents", [])}
        next_token = page["NextContinuationToken"] if page.get("IsTruncated") else None
    else:
        query = {"prefix": prefix, "pageToken": token}
        page = client.call("GET", "b/{}/o", bucket, json_out=True, timeout=deadline, **query)
        objects = {row["name"]: row for row in page.get("items", [])}
        next_token = page.get("nextPageToken")
    by_url = {f"{scheme}://{bucket}/{key}": row | {"type": "file"} for key, row in objects.items()}
    return by_url, next_token


def _diagnose(error: BaseException, deadline: float) -> RequestError:
    origin = error.__cause__
    is_from_http = isinstance(origin, RequestError) or type(origin).__module__.startswith("aiohttp")
    if isinstance(error, FileNotFoundError) and origin and is_from_http:
        error = origin  # fsspec calls every failure of an HTTP server a missing file
    if isinstance(error, RequestError):
        return error
    kind = type(error).__name__
    answer = getattr(error, "status", None) or getattr(error, "code", None)
    if isinstance(error, OSError) and str(error).startswith("Forbidden"):
        answer = 403  # gcsfs gives it no class or number of its own
    if isinstance(error, FileNotFoundError) or answer in (404, 410):
        return RequestError(errno.ENOENT, "no such object", is_final=True)
    if isinstance(error, PermissionError) or answer in (401, 403) or "Credential" in kind:
        cause = "access is denied; check the credentials in the environment"
        return RequestError(errno.EACCES, cause, is_final=True)
    if "Timeout" in kind:
        return RequestError(errno.ETIMEDOUT, f"the store did not answer within {deadline:g} s")
    if "Connect" in kind:
        return RequestError(errno.EIO, "the store cannot be reached")
    detail = f"HTTP {answer}" if isinstance(answer, int) else kind
    return RequestError(errno.EIO, f"the store fails ({detail})")


async def _check_aiohttp_reply(reply: Any) -> None:
    try:
        _raise_if_asked_to_wait(reply.status, reply.headers)
    except RequestError:
        reply.release()
        raise


def _check_botocore_reply(response_dict: dict[str, Any] | None, **_: Any) -> None:
    if response_dict:
        _raise_if_asked_to_wait(response_dict["status_code"], response_dict["headers"])


def _raise_if_asked_to_wait(status: int, headers: Mapping[str, str]) -> None:
    """Runs as each reply arrives, because s3fs and gcsfs would retry at a pace of their own."""
    if status != 429 and status < 500:
        return
    asked = headers.get("retry-after", "").strip()
    if asked.isdecimal():
        seconds = float(asked)
    elif until := _unix_time(asked):
        # The server's own clock is the better one to count from, as ours may differ.
        seconds = until - (_unix_time(headers.get("date", "")) or time.time())
    else:
        return
    seconds = max(seconds, 1.0)  # so that endless requests to wait 0 s still reach the limit
    cause = f"the store is busy (HTTP {status}) and asks for a wait of {seconds:.0f} s"
    raise RequestError(errno.EBUSY, cause, retry_after=seconds)


def _unix_time(http_date: str) -> int | None:
    try:
        return calendar.timegm(email.utils.parsedate_to_datetime(http_date).utctimetuple())
    except (ValueError, OverflowError):
        return None
