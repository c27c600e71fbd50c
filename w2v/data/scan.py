"""Building the index: every listed file is checked, but its header is read only when it changed."""

import itertools
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from w2v.data.audio import opener
from w2v.data.audio.containers import BadAudio, check_regular, unreadable
from w2v.data.audio.read import read_header
from w2v.data.audio.recording import Header
from w2v.data.index import CorpusIndex, IndexBuilder, stable_hash
from w2v.data.measure import LONGEST_OVERSHOOT, Fit, Row, index_of, measure, unusable
from w2v.data.shard_scan import ShardScan
from w2v.data.source import SourceConfig
from w2v.data.sources import Listing, Source, open_listing
from w2v.data.sources.paths import Roots
from w2v.data.utterance import Reject, Utterance
from w2v.data.workers import WorkerPool, scanning_workers
from w2v.errors import W2VError, require
from w2v.utils.files import atomic_file, cache_folder
from w2v.utils.heartbeat import heartbeat
from w2v.utils.log import bar, counted
from w2v.utils.places import absolute

logger = logging.getLogger(__name__)

_ROWS_PER_JOB = 256
_REMOTE_ROWS_PER_JOB = 32
_NOTABLE_DELAY_MS = 100
# `stamp` hashes a file's path, size and modification time.
_HEADER = np.dtype(
    [
        ("stamp", "i8"),
        ("frames", "i8"),
        ("rate", "i4"),
        ("channels", "i2"),
        ("seekable", "?"),
        ("delay_ms", "i4"),
    ]
)
_DETAILS = np.dtype([("header", _HEADER), ("fit", "i1")])
_Part = tuple[CorpusIndex, bytes]  # with the _DETAILS of its rows


def scan(
    data: str | Source | Sequence[str | Source],
    config: SourceConfig | None = None,
    timeout: float = 60.0,
    in_order: bool = False,
) -> CorpusIndex:
    """Index one corpus or several. Unusable rows are kept, each with its reason.

    Compressed tars are refused, unless the caller reads the rows `in_order`.
    """
    opener.forget()
    given = [data] if isinstance(data, str | Source) else list(data)
    opened = [
        one if isinstance(one, Source) else Source(one, config or SourceConfig(), [])
        for one in given
    ]
    sources = [source.name for source in opened]
    listings = [open_listing(source.name, source.config) for source in opened]
    shards = ShardScan(sources, listings, timeout, in_order)
    if stored := shards.stored_index():
        return stored
    builder = IndexBuilder()
    late: list[tuple[int, int]] = []
    for corpus, (source, listing) in enumerate(zip(sources, listings, strict=True)):
        if listing.shards:
            shards.add(builder, corpus)
        else:
            late += _add_files(builder, corpus, source, listing, timeout)
    index = shards.finish(builder)
    _report_delays(index, late)
    return index


def _add_files(
    builder: IndexBuilder, corpus: int, source: str, listing: Listing, timeout: float
) -> list[tuple[int, int]]:
    """Returns the rows whose sound starts late, each with its delay."""
    cache = _HeaderCache(source)
    first = builder.rows
    packed = bytearray()
    for part, part_details in _scan_listing(listing, cache, timeout):
        builder.add(part, corpus)
        packed += part_details
    details = np.frombuffer(packed, _DETAILS)
    require(
        len(details),
        f"{source} holds no audio files. Give a folder that has some, at any depth, or a list.",
    )
    read = cache.replace(details["header"])
    found = f"{counted(len(details), 'utterance')}, {counted(read, 'new header')} read"
    logger.info(f"{source}: {listing.format}, {found}")
    _report_segments(source, details["fit"])
    delays = details["header"]["delay_ms"]
    return [(first + int(row), delays[row]) for row in np.flatnonzero(delays >= _NOTABLE_DELAY_MS)]


def _report_delays(index: CorpusIndex, late: list[tuple[int, int]]) -> None:
    if late:
        row, delay_ms = late[0]
        logger.warning(
            f"the sound starts after the picture in the video of {counted(len(late), 'utterance')}"
            f": by {delay_ms / 1000:.2f} s in {index[row].path}. Times of segments "
            "and words count from the start of the sound. For the video's clock, convert it with "
            "ffmpeg -i IN -af aresample=first_pts=0 OUT.flac."
        )


def _report_segments(source: str, fits: np.ndarray) -> None:
    counts = np.bincount(fits, minlength=len(Fit)).tolist()
    segments = len(fits) - counts[Fit.NO_TIMES]
    if clipped := counts[Fit.CLIPPED]:
        what = "1 segment that passes" if clipped == 1 else f"{clipped} segments that pass"
        logger.info(f"{source}: clipped {what} the end of the audio by under {LONGEST_OVERSHOOT} s")
    outside = counts[Fit.OUTSIDE]
    if outside and outside >= min(segments, max(3, segments / 10)):
        what = "its only segment does" if segments == 1 else f"{outside} of {segments} segments do"
        logger.warning(
            f"{source}: {what} not fit in the audio, so the times may be in another unit than was "
            "assumed. Name it with time_unit=s, time_unit=ms or time_unit=samples."
        )


class _HeaderCache:
    """Kept in the user's cache folder, so a read-only corpus works. Losing it only costs time."""

    def __init__(self, source: str) -> None:
        name = stable_hash(absolute(source)) % 2**64
        self.path = cache_folder() / "headers-v2" / f"{name:016x}.npz"
        try:
            with np.load(self.path, allow_pickle=False) as stored:
                self.headers = stored["headers"].astype(_HEADER, copy=False)
        except Exception:  # absent, or damaged in any way
            self.headers = np.empty(0, _HEADER)
        self.stamps = self.headers["stamp"].copy()

    def get(self, stamp: int) -> Header | None:
        position = self.stamps.searchsorted(stamp)
        if position < len(self.stamps) and self.stamps[position] == stamp:
            return Header(*self.headers[position].item()[1:])
        return None

    def replace(self, headers: np.ndarray) -> int:
        """Store the headers now in use, and return how many are new."""
        stamps, first = np.unique(headers["stamp"], return_index=True)
        stamps, first = stamps[stamps != 0], first[stamps != 0]
        if np.array_equal(stamps, self.stamps):
            return 0
        try:
            with atomic_file(self.path, durable=False) as file:
                np.savez(file, headers=headers[first])
        except W2VError:
            logger.info(
                f"Cannot write to {self.path.parent}; set W2V_CACHE to keep headers between runs."
            )
        return len(np.setdiff1d(stamps, self.stamps, assume_unique=True))


@dataclass
class _Scanner:
    roots: Roots
    cache: _HeaderCache

    def __call__(self, utterances: list[Utterance]) -> _Part:
        headers: dict[int, Header] = {}  # segments of one recording come together
        return _pack([self._describe(utterance, headers) for utterance in utterances])

    def _describe(self, utterance: Utterance, headers: dict[int, Header]) -> tuple[Row, int]:
        """With its file's stamp."""
        heartbeat()
        if utterance.problem:
            return unusable(utterance, utterance.problem), 0
        try:
            path, status = self.roots.locate(utterance.path)
            utterance = utterance._replace(path=path)
            check_regular(status.st_mode)
            member = utterance.member
            inside = f"\0{member.start}\0{member.size}" if member else ""
            stamp = stable_hash(f"{path}\0{status.st_size}\0{status.st_mtime_ns}{inside}")
            header = headers.get(stamp) or self.cache.get(stamp) or read_header(path, member)
            headers[stamp] = header
            return measure(utterance, header), stamp
        except OSError as error:
            return unusable(utterance._replace(path=error.filename), unreadable(error)), 0
        except BadAudio as error:
            return unusable(utterance, error), 0


def _pack(described: list[tuple[Row, int]]) -> _Part:
    details = np.array([((stamp, *row.header), row.fit) for row, stamp in described], _DETAILS)
    return index_of([row for row, _ in described]), details.tobytes()


def _scan_listing(listing: Listing, cache: _HeaderCache, timeout: float) -> Iterator[_Part]:
    rows = iter(listing.rows)
    is_remote = listing.roots.may_fetch
    size = _REMOTE_ROWS_PER_JOB if is_remote else _ROWS_PER_JOB
    jobs = iter(lambda: list(itertools.islice(rows, size)), [])
    with (
        WorkerPool(_Scanner(listing.roots, cache), scanning_workers(is_remote), timeout) as pool,
        bar("scanning", "file") as progress,
    ):
        for job, part in pool.map(jobs):
            if isinstance(part, Reject):  # one of these files hangs or crashes its reader
                for (row,), one in pool.map([row] for row in job):
                    yield (
                        _pack([(unusable(row, one.reason), 0)]) if isinstance(one, Reject) else one
                    )
            else:
                yield part
            progress.update(len(job))
