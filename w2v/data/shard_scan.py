"""Indexing shards. Each is read once, and a set that has not changed is only mapped again."""

import contextlib
import functools
import hashlib
import logging
import os
import shlex
import zlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np

from w2v.data.audio.containers import BadAudio, unreadable
from w2v.data.audio.opener import OpenFile, open_file
from w2v.data.audio.read import header_of, read_header
from w2v.data.audio.recording import Header
from w2v.data.index import UNUSABLE, CorpusIndex, IndexBuilder
from w2v.data.measure import Row, index_of, measure, unusable
from w2v.data.source import ColumnsConfig, SourceConfig
from w2v.data.sources import Listing
from w2v.data.sources.shards import INDEX_SUFFIX, NEMO, PARQUET, Shard, nemo
from w2v.data.sources.shards.archives import ReadHeader, is_compressed_tar
from w2v.data.sources.shards.reader import read_shard
from w2v.data.utterance import IN_STREAM, Member, Reject, Utterance, kind_of
from w2v.data.workers import TIMED_OUT, WorkerPool, scanning_workers
from w2v.errors import W2VError, require, require_extra
from w2v.utils.files import atomic_file, cache_folder
from w2v.utils.heartbeat import heartbeat
from w2v.utils.lines import Line
from w2v.utils.log import bar, counted
from w2v.utils.places import Place, absolute, cannot_read, is_file, is_url, status_of

logger = logging.getLogger(__name__)

# Reasons that may pass without the shard changing. An index with one is not kept.
_PASSING = ("unreadable", TIMED_OUT, "crashes the reader", "needs PyAV", "not fetched")
_MARKED_BYTES = 4096
_REQUESTS_AT_ONCE = 32


@dataclass(frozen=True)
class _Job:
    shard: Shard
    stamp: str
    config: SourceConfig
    source: str
    in_order: bool
    lines: list[Line] | None = None  # its part of a manifest of many shards
    timeout: float | None = None  # read each header in another process, and give it this long


class ShardScan:
    """The part of one scan that concerns shards."""

    def __init__(
        self, sources: Sequence[str], listings: Sequence[Listing], timeout: float, in_order: bool
    ) -> None:
        self._corpora = list(zip(sources, listings, strict=True))
        self._timeout = timeout
        self._in_order = in_order
        self._stamps = [_stamps(listing) for listing in listings]
        self._is_lasting = all(listing.shards for listing in listings)
        self._stamp = _hex([self._stamps, in_order])
        self._name = _hex([list(map(absolute, sources)), in_order])
        self._path = _folder() / "sets" / f"{self._name}-{self._stamp}{INDEX_SUFFIX}"

    def stored_index(self) -> CorpusIndex | None:
        if not self._is_lasting or not (index := _load(self._path)):
            return None
        for corpus, rows in enumerate(np.diff(index.corpus_starts())):
            self._report(corpus, int(rows), 0)
        _report_notes(index)
        return index

    def add(self, builder: IndexBuilder, corpus: int) -> None:
        source, listing = self._corpora[corpus]
        if any(shard.kind == PARQUET for shard in listing.shards):
            require_extra("pyarrow", "parquet")
        first = builder.rows
        read = 0
        workers = min(len(listing.shards), scanning_workers(is_url(str(listing.shards[0].path))))
        with (
            WorkerPool(_index_shard, workers, self._timeout) as pool,
            bar("indexing", "shard", len(listing.shards)) as progress,
        ):
            try:
                for job, found in pool.map(self._jobs(source, listing, self._stamps[corpus])):
                    if isinstance(found, Reject):  # one of its members hangs or crashes a decoder
                        found = pool.submit(replace(job, timeout=self._timeout / 4)).result()
                    if isinstance(found, Reject):
                        found = _lost(job.shard, found.reason), True
                    part, is_new = found
                    builder.add(part, corpus)
                    read += is_new
                    self._is_lasting &= part.stamp is not None
                    progress.update()
            finally:
                nemo.lines_by_shard.cache_clear()
        require(builder.rows > first, f"{source} holds no audio. Give shards that have some.")
        self._report(corpus, builder.rows - first, read)

    def finish(self, builder: IndexBuilder) -> CorpusIndex:
        index = builder.finish(self._stamp if self._is_lasting else None)
        _report_notes(index)
        if not self._is_lasting:
            return index
        for older in self._path.parent.glob(f"{self._name}-*"):
            with contextlib.suppress(OSError):
                older.unlink()
        try:
            index.save(self._path)
        except W2VError:
            logger.info(f"Cannot write to {_folder()}; set W2V_CACHE to keep the shards' index.")
            return index
        return _load(self._path) or index

    def _jobs(self, source: str, listing: Listing, stamps: list[str]) -> Iterator[_Job]:
        for shard, stamp in zip(listing.shards, stamps, strict=True):
            lines = None
            if shard.kind == NEMO and shard.number is not None:
                by_shard = nemo.lines_by_shard(shard.manifest, listing.config.encoding)
                lines = by_shard.get(shard.number, [])
            yield _Job(shard, stamp, listing.config, source, self._in_order, lines)

    def _report(self, corpus: int, rows: int, read: int) -> None:
        source, listing = self._corpora[corpus]
        shards = f"{counted(len(listing.shards), 'shard')} ({read} newly read)"
        logger.info(f"{source}: {listing.format}, {counted(rows, 'utterance')} in {shards}")


def write_own_index(shard: Path, rows: list[Row], written: Path) -> None:
    """The index that travels with `shard`, whose bytes are in `written` until it is complete."""
    with open_file(str(written)) as file:
        index = replace(index_of(rows, str(shard)), shards=[""], stamp=_mark(file))
    index.save(shard.with_name(shard.name + INDEX_SUFFIX))


def _report_notes(index: CorpusIndex) -> None:
    lost = (index[row] for row in index.damaged_shards())
    missing = {_left_out(row): row.path for row in lost if kind_of(str(row.problem)) == "missing"}
    if missing:
        logger.warning(
            f"{len(missing)} of {counted(len(index.shards), 'shard')} cannot be found, such as "
            f"{next(iter(missing.values()))}. Check the range, and that all of them were "
            "downloaded."
        )
    for note in [note for note in index.notes if note not in missing][:20]:
        if note.startswith("/") or is_url(note):  # it names a damaged shard
            logger.warning(note)
        else:
            logger.info(f"in the shards: {note}")


def _stamps(listing: Listing) -> list[str]:
    """Each changes with a shard, its manifest, or a setting that decides its rows."""
    config = listing.config
    settings = [asdict(config.columns), config.encoding, config.audio_root, config.allow_urls]

    @functools.cache
    def state(file: Place | None) -> object:
        heartbeat()
        try:
            status = status_of(file) if file else None
        except OSError as error:
            if is_url(str(file)) and not isinstance(error, FileNotFoundError):
                raise cannot_read(error) from error
            return str(file)
        return status and (str(file), status.st_size, status.st_mtime_ns)

    def stamp(shard: Shard) -> str:
        return _hex([state(shard.path), state(shard.manifest), shard.kind, shard.number, settings])

    if not listing.shards or not is_url(str(listing.shards[0].path)):
        return list(map(stamp, listing.shards))
    threads = ThreadPoolExecutor(_REQUESTS_AT_ONCE)
    try:
        return [stamp(listing.shards[0]), *threads.map(stamp, listing.shards[1:])]
    finally:
        threads.shutdown(cancel_futures=True)


def _index_shard(job: _Job) -> tuple[CorpusIndex, bool]:
    """In a worker. Also says whether the shard had to be read."""
    kept = _folder() / job.stamp[:2] / f"{job.stamp}{INDEX_SUFFIX}"
    path = str(job.shard.path)
    index = _load(kept)
    member = index[0].member if index else None
    if index and (job.in_order or not member or member.packing != IN_STREAM):
        return index, False
    try:
        with open_file(path) as file:
            if index := _own_index(job, file, kept):
                return index, False
            if is_compressed_tar(file) and not job.in_order:
                raise _needs_preparing(job)
        with open_file(path, once_through=True) as file, _header_reader(job.timeout) as read:
            rows, notes = read_shard(job.shard, file, job.config, job.lines, read)
    except OSError as error:
        index = _lost(job.shard, str(unreadable(error)))
        return replace(
            index, stamp=job.stamp if isinstance(error, FileNotFoundError) else None
        ), False
    problems = (row.utterance.problem for row in rows if row.utterance.problem)
    is_lasting = not any(kind_of(problem) in _PASSING for problem in problems)
    is_lasting &= all(row.utterance.path == path for row in rows)  # other files may change
    index = replace(index_of(rows, path), notes=notes, stamp=job.stamp if is_lasting else None)
    if is_lasting:
        with contextlib.suppress(W2VError):
            index.save(kept, durable=False)
    return index, True


def _own_index(job: _Job, file: OpenFile, scratch: Path) -> CorpusIndex | None:
    """The one beside a prepared shard, if it was made for these bytes."""
    beside = job.shard.path.with_name(job.shard.path.name + INDEX_SUFFIX)
    if job.config.columns != ColumnsConfig() or not is_file(beside):
        return None
    if not isinstance(beside, Path):
        scratch = scratch.with_suffix(".fetched")
        with contextlib.suppress(W2VError), beside.open() as own, atomic_file(scratch) as copy:
            copy.write(own.read())
    index = _load(beside if isinstance(beside, Path) else scratch)
    with contextlib.suppress(OSError):
        scratch.with_suffix(".fetched").unlink()
    if not index or not index.stamp:
        return None
    size, _, checksum = index.stamp.partition(":")
    if checksum != _mark(file).partition(":")[2] or not size.isdigit() or int(size) < file.size:
        return None
    # Whatever it says, its rows lie in this shard.
    index = replace(index, shards=[file.path], block_shards=np.zeros_like(index.block_shards))
    return replace(index if int(size) == file.size else _cut(index, file), stamp=job.stamp)


def _cut(index: CorpusIndex, file: OpenFile) -> CorpusIndex:
    """Of a truncated shard, whose index still knows the names of what is lost."""
    rows = []
    for number, utterance in enumerate(index):
        header = Header(int(index.samples[number]), int(index.rates[number]), 1, True)
        try:
            file.check_holds(utterance.member or Member("", file.size, 1))
            rows.append(measure(utterance, header))
        except BadAudio as error:
            rows.append(unusable(utterance, error))
    cut = index_of(rows, file.path)
    lost = counted(int((cut.samples == UNUSABLE).sum()), "utterance")
    return replace(cut, notes=[f"{file.path} is cut off, and has lost {lost}."])


@contextlib.contextmanager
def _header_reader(timeout: float | None) -> Iterator[ReadHeader]:
    def directly(shard: OpenFile, member: Member, data: bytes | None) -> Header:
        if data is not None:
            return header_of(shard.in_memory(member, data))
        with shard.window(member) as audio:
            return header_of(audio)

    def or_reject(place: tuple[str, Member]) -> Header | Reject:
        try:
            return read_header(*place)
        except BadAudio as error:
            return Reject(str(error))

    def apart(shard: OpenFile, member: Member, data: bytes | None) -> Header:
        if isinstance(header := pool.submit((shard.path, member)).result(), Reject):
            raise BadAudio(header.reason)
        return header

    with WorkerPool(or_reject, 1 if timeout else 0, timeout or 0) as pool:
        yield apart if timeout else directly


def _lost(shard: Shard, reason: str) -> CorpusIndex:
    path = str(shard.path)
    row = unusable(Utterance(shard.path.name, path), reason)
    return replace(index_of([row], path), notes=[_left_out(row.utterance)])


def _left_out(shard: Utterance) -> str:
    return f"{shard.path} is left out ({shard.problem})."


def _needs_preparing(job: _Job) -> W2VError:
    is_alone = job.source.endswith(job.shard.path.name)
    name = job.shard.path.name.partition(".")[0] if is_alone else job.shard.path.parent.name
    return W2VError(
        f"{job.shard.path} is a compressed tar, which can only be read from its start. Convert it "
        f"once, and give the new folder: w2v prepare data={shlex.quote(job.source)} "
        f"out={shlex.quote(f'{name}-prepared')}"
    )


def _mark(file: OpenFile) -> str:
    """It survives a copy, as a time would not."""
    return f"{file.size}:{zlib.crc32(file.read_at(0, _MARKED_BYTES))}"


def _load(path: Path) -> CorpusIndex | None:
    with contextlib.suppress(W2VError, OSError):
        return CorpusIndex.load(path, verify=None) if os.path.isfile(path) else None
    return None


def _folder() -> Path:
    return cache_folder() / "shards-v1"


def _hex(value: object) -> str:
    return hashlib.blake2b(ascii(value).encode(), digest_size=12).hexdigest()
