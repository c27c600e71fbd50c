"""Building the index: every listed file is checked, but its header is read only when it changed."""

import enum
import itertools
import logging
import os
import stat
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from w2v.data.audio.containers import BadAudio, unreadable
from w2v.data.audio.read import read_header
from w2v.data.audio.recording import OUT_OF_RANGE, Header
from w2v.data.index import UNUSABLE, CorpusIndex, encode_record, stable_hash
from w2v.data.manifests import Listing, open_listing
from w2v.data.manifests.paths import Roots
from w2v.data.source import SourceConfig
from w2v.data.utterance import Reject, Utterance
from w2v.data.workers import WorkerPool, available_cores
from w2v.errors import W2VError, require
from w2v.utils.files import atomic_file, cache_folder
from w2v.utils.heartbeat import heartbeat
from w2v.utils.log import bar, counted

logger = logging.getLogger(__name__)

LONGEST_OVERSHOOT = 0.5  # seconds that a segment may pass the end of its audio
_ROWS_PER_JOB = 256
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
_ROW = np.dtype(
    [("header", _HEADER), ("bytes", "i4"), ("key", "i8"), ("samples", "i8"), ("fit", "i1")]
)
_NO_HEADER = (0, 0, 0, 0, False, 0)


class _Fit(enum.IntEnum):
    """How a row's times lie in its audio."""

    NO_TIMES = 0
    INSIDE = 1
    CLIPPED = 2
    OUTSIDE = 3


class _Row(NamedTuple):
    utterance: Utterance
    header: tuple = _NO_HEADER
    samples: int = UNUSABLE
    fit: _Fit = _Fit.NO_TIMES


def scan(
    data: str | Sequence[str], config: SourceConfig | None = None, timeout: float = 60.0
) -> CorpusIndex:
    """Index one corpus or several. Unusable rows are kept, each with its reason."""
    sources = [data] if isinstance(data, str) else list(data)
    listings = [open_listing(source, config or SourceConfig()) for source in sources]
    records = bytearray()
    packed = bytearray()
    counts = []
    for source, listing in zip(sources, listings, strict=True):
        cache = _HeaderCache(source)
        start = len(packed)
        for part_records, part_rows in _scan_listing(listing, cache, timeout):
            records += part_records
            packed += part_rows
        counts.append((len(packed) - start) // _ROW.itemsize)
        require(
            counts[-1],
            f"{source} holds no audio files. Give a folder that has some, at any depth, or a list.",
        )
        read = cache.replace(np.frombuffer(packed, _ROW, offset=start)["header"])
        found = f"{counted(counts[-1], 'utterance')}, {counted(read, 'new header')} read"
        logger.info(f"{source}: {listing.format}, {found}")
        _report_segments(source, np.frombuffer(packed, _ROW, offset=start)["fit"].copy())
    rows = np.frombuffer(packed, _ROW)
    index = CorpusIndex(
        records=np.frombuffer(records, np.uint8),
        ends=rows["bytes"].cumsum(dtype=np.int64),
        keys=rows["key"].copy(),
        samples=rows["samples"].copy(),
        rates=rows["header"]["rate"].copy(),
        seekable=rows["header"]["seekable"].copy(),
        corpus=np.repeat(np.arange(len(counts), dtype=np.int16), counts),
    )
    _report_delays(index, rows["header"]["delay_ms"])
    return index


def _report_delays(index: CorpusIndex, delays_ms: np.ndarray) -> None:
    late = np.flatnonzero(delays_ms >= _NOTABLE_DELAY_MS)
    if len(late):
        logger.warning(
            f"the sound starts after the picture in the video of {counted(len(late), 'utterance')}"
            f": by {delays_ms[late[0]] / 1000:.2f} s in {index[late[0]].path}. Times of segments "
            "and words count from the start of the sound. For the video's clock, convert it with "
            "ffmpeg -i IN -af aresample=first_pts=0 OUT.flac."
        )


def _report_segments(source: str, fits: np.ndarray) -> None:
    counts = np.bincount(fits, minlength=len(_Fit))
    segments = len(fits) - counts[_Fit.NO_TIMES]
    if clipped := counts[_Fit.CLIPPED]:
        what = "1 segment that passes" if clipped == 1 else f"{clipped} segments that pass"
        logger.info(f"{source}: clipped {what} the end of the audio by under {LONGEST_OVERSHOOT} s")
    outside = counts[_Fit.OUTSIDE]
    if outside and outside >= min(segments, max(3, segments / 10)):
        what = "its only segment does" if segments == 1 else f"{outside} of {segments} segments do"
        logger.warning(
            f"{source}: {what} not fit in the audio, so the times may be in another unit than was "
            "assumed. Name it with time_unit=s, time_unit=ms or time_unit=samples."
        )


class _HeaderCache:
    """Kept in the user's cache folder, so a read-only corpus works. Losing it only costs time."""

    def __init__(self, source: str) -> None:
        name = stable_hash(os.path.abspath(source)) % 2**64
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

    def __call__(self, utterances: list[Utterance]) -> tuple[bytes, bytes]:
        headers: dict[int, Header] = {}  # segments of one recording come together
        return _pack(self._describe(utterance, headers) for utterance in utterances)

    def _describe(self, utterance: Utterance, headers: dict[int, Header]) -> _Row:
        heartbeat()
        if utterance.problem:
            return _Row(utterance)
        try:
            path, status = self.roots.locate(utterance.path)
            utterance = utterance._replace(path=path)
            if not stat.S_ISREG(status.st_mode):
                raise BadAudio("not audio: a folder, pipe or device")
            stamp = stable_hash(f"{path}\0{status.st_size}\0{status.st_mtime_ns}")
            header = headers.get(stamp) or self.cache.get(stamp) or read_header(path)
            headers[stamp] = header
            return _measure(utterance, header, stamp)
        except OSError as error:
            utterance = utterance._replace(path=error.filename, problem=str(unreadable(error)))
        except BadAudio as error:
            utterance = utterance._replace(problem=str(error))
        return _Row(utterance)


def _measure(utterance: Utterance, header: Header, stamp: int) -> _Row:
    fit = _fit(utterance, header)
    row = _Row(utterance, (stamp, *header), fit=fit)
    try:
        samples = header.samples(utterance)
    except BadAudio as error:
        return row._replace(utterance=utterance._replace(problem=str(error)))
    if fit != _Fit.OUTSIDE:
        return row._replace(samples=samples)
    # Only here, and not when reading: a stored index may hold such a row, clipped.
    end = utterance.offset + (utterance.duration or 0)
    reason = f"{OUT_OF_RANGE}: it ends at {end:.2f} s, and the file ends at {header.seconds:.2f} s"
    return row._replace(utterance=utterance._replace(problem=reason))


def _fit(utterance: Utterance, header: Header) -> _Fit:
    if not header.frames or (not utterance.offset and utterance.duration is None):
        return _Fit.NO_TIMES
    overshoot = utterance.offset + (utterance.duration or 0) - header.seconds
    if overshoot >= LONGEST_OVERSHOOT or header.starts_past_the_end(utterance):
        return _Fit.OUTSIDE
    return _Fit.CLIPPED if overshoot * header.rate > 0.5 else _Fit.INSIDE


def _pack(described: Iterable[_Row]) -> tuple[bytes, bytes]:
    records = []
    rows = []
    for utterance, header, samples, fit in described:
        records.append(encode_record(utterance))
        rows.append((header, len(records[-1]), stable_hash(utterance.id), samples, fit))
    return b"".join(records), np.array(rows, _ROW).tobytes()


def _scan_listing(
    listing: Listing, cache: _HeaderCache, timeout: float
) -> Iterator[tuple[bytes, bytes]]:
    rows = iter(listing.rows)
    jobs = iter(lambda: list(itertools.islice(rows, _ROWS_PER_JOB)), [])
    workers = min(16, max(2, available_cores()))
    with (
        WorkerPool(_Scanner(listing.roots, cache), workers, timeout) as pool,
        bar("scanning", "file") as progress,
    ):
        for job, part in pool.map(jobs):
            if isinstance(part, Reject):  # one of these files hangs or crashes its reader
                for (row,), one in pool.map([row] for row in job):
                    if isinstance(one, Reject):
                        one = _pack([_Row(row._replace(problem=one.reason))])
                    yield one
            else:
                yield part
            progress.update(len(job))
