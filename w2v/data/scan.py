"""From sources to the index: each recording is found, and its header is read or taken from a cache.

Workers take jobs, each a few hundred rows of a list or one shard, and give back parts of the index.
Unusable rows are kept, each with its reason. The sections follow a list's row in order, and what
only shards need comes after them.
"""

import contextlib
import functools
import itertools
import logging
import shlex
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np

from w2v.data.audio.opener import open_file
from w2v.data.audio.read import header_of, read_header
from w2v.data.audio.recording import OUT_OF_RANGE, BadAudio, Header, check_regular, unreadable
from w2v.data.index import CACHE_KIND, UNUSABLE, CorpusIndex, IndexBuilder, stable_hash
from w2v.data.sources import Source, open_source, prepared
from w2v.data.sources.archives import LOST, ShardFile, is_compressed_tar
from w2v.data.sources.config import ColumnsConfig, SourceConfig
from w2v.data.sources.paths import Roots, roots_of
from w2v.data.sources.records import Listed, utterance_of
from w2v.data.sources.shards import PARQUET, Shard, read_shard, shared_lines
from w2v.data.utterance import IN_STREAM, Member, Reject, Utterance, kind_of
from w2v.data.workers import TIMED_OUT, WorkerPool, available_cores
from w2v.errors import W2VError, require, require_extra
from w2v.utils import remote
from w2v.utils.cache import CacheEntry, digest_of
from w2v.utils.lines import Line
from w2v.utils.log import bar, counted, without_credentials
from w2v.utils.places import Place, absolute, is_url, stamp_if_there, stamp_of
from w2v.utils.process import heartbeat

logger = logging.getLogger(__name__)

LONGEST_OVERSHOOT = 0.5  # seconds that a segment may pass its audio's end, as rounded times do
_ROWS_PER_JOB = 256  # so that sending a job costs little beside doing it
_REMOTE_ROWS_PER_JOB = 32  # each row waits for a request, so even a short list needs all workers
_REQUESTS_AT_ONCE = 32  # hides a store's latency, and stays below its limits on the rate
# These reasons may pass without the shard changing, so an index that has one is not cached.
_PASSING = ("unreadable", TIMED_OUT, "crashes the reader", "needs PyAV", "not fetched")
_NO_HEADER = Header(0, 0, 0, False)
# A `Header` without dropouts, after a hash of its file's path and stamp.
_CACHED_HEADER = np.dtype(
    list(zip(("key", *Header._fields[:-1]), ("i8", "i8", "i4", "i2", "?", "i4"), strict=True))
)


class _Recording(NamedTuple):
    path: str  # where it was found
    header: Header = _NO_HEADER
    key: int = 0  # in the cache of headers; 0 keeps it out
    problem: str | None = None


class _Row(NamedTuple):
    utterance: Utterance
    recording: _Recording
    samples: int = UNUSABLE
    is_clipped: bool = False  # it passes the end of its audio, but by little


class _RowsJob(NamedTuple):
    rows: list[Listed]
    roots: Roots


class _ShardJob(NamedTuple):
    shard: Shard
    roots: Roots  # for rows that name a file outside the shard
    stamps: list[str | None]  # of the shard and its manifest
    lines: list[Line] | None  # its part of a manifest of many shards


@dataclass
class _Part:
    """What a worker makes of one job."""

    index: CorpusIndex  # a shard's index has a stamp if it may be cached
    headers: bytes = b""  # a _CACHED_HEADER for each of a list's rows
    counts: Counter[str] = field(default_factory=Counter)  # for the log


_Job = TypeVar("_Job", _RowsJob, _ShardJob)
_Inspect = Callable[[str, Member | None], _Recording]  # from a path as listed to what is there


def scan(
    data: Source | str | Sequence[Source | str],
    config: SourceConfig | None = None,
    timeout: float = 60.0,
    in_order: bool = False,
) -> CorpusIndex:
    """Index one corpus or several. One that is given by name is opened with `config`.

    Compressed tars are refused, unless the caller reads the rows `in_order`.
    """
    given = [data] if isinstance(data, Source | str) else data
    sources = [open_source(one, config) if isinstance(one, str) else one for one in given]
    for source in sources:
        remote.remember(source.statuses)
    stamps = [_stamps_of(source.shards) for source in sources]

    # The whole index of unchanged shards comes from the cache. A list is read again at each launch.
    subject = ([(absolute(source.name), source.split) for source in sources], in_order)
    state = digest_of([stamps, [(source.shards, _settings_of(source)) for source in sources]])
    entry = CacheEntry(CACHE_KIND, subject, state)
    is_cacheable = all(source.shards for source in sources)
    if is_cacheable and (index := entry.load(_load_index)):
        for source, rows in zip(sources, np.diff(index.corpus_starts()).tolist(), strict=True):
            _report_shards(source, rows, newly_read=0)
        _report_notes(index)
        return index

    builder = IndexBuilder()
    for corpus, source in enumerate(sources):
        if source.shards:
            parts = _parts_of_shards(source, stamps[corpus], timeout, in_order)
        else:
            parts = _parts_of_list(source, timeout)
        for part in parts:
            builder.add(part, corpus)
            is_cacheable &= part.stamp is not None
    index = builder.finish(digest_of((subject, state)) if is_cacheable else None)
    _report_notes(index)
    if is_cacheable and entry.store(index.save):
        return entry.load(_load_index) or index
    return index


# A list or a folder


def _parts_of_list(source: Source, timeout: float) -> Iterator[CorpusIndex]:
    cache = _HeaderCache(source)

    def scan_rows(job: _RowsJob, is_isolated: bool) -> _Part:  # runs in a worker
        with _inspector(job.roots, cache.get, timeout, is_isolated) as inspect:
            return _part_of([_scan_row(row, inspect) for row in job.rows])

    packed = bytearray()
    counts = Counter[str]()
    with bar("scanning", "file") as progress:
        for job, part in _in_workers(scan_rows, _rows_jobs(source), source, timeout):
            if isinstance(part, Reject):
                part = _part_of([_unusable(utterance_of(row), part.reason) for row in job.rows])
            yield part.index
            packed += part.headers
            counts += part.counts
            progress.update(len(part.index))
    headers = np.frombuffer(packed, _CACHED_HEADER)
    require(packed, f"{source.name} holds no audio files. Give a folder that has some, or a list.")
    logger.info(f"{source.name}: {source.format}, {counted(len(headers), 'utterance')}")
    opened = counted(cache.replace(headers), "file")
    logger.debug(f"The scan opened {opened}, and took the rest from its cache.")
    if clipped := counts["clipped"]:
        what = "1 segment that passes" if clipped == 1 else f"{clipped} segments that pass"
        logger.info(
            f"{source.name}: clipped {what} the end of the audio by under {LONGEST_OVERSHOOT} s"
        )
    # With the wrong unit of time, the few segments that do fit would be cut in the wrong place.
    require(
        source.config.time_unit != "auto" or counts[OUT_OF_RANGE] <= max(2, len(headers) / 2),
        f"{source.name}: {counts[OUT_OF_RANGE]} of its {len(headers)} rows do not fit in their "
        "audio, so the times may be in another unit than was assumed. Name it with time_unit=s, "
        "time_unit=ms or time_unit=samples.",
    )


def _rows_jobs(source: Source) -> Iterator[_RowsJob]:
    """Read the list, in this process. The first files found decide where relative paths start."""
    rows = iter(source.rows())  # the format's reader: for a CSV, `sources.tables.read_table`
    roots = source.roots
    size = _REMOTE_ROWS_PER_JOB if roots.may_fetch else _ROWS_PER_JOB
    while job := list(itertools.islice(rows, size)):
        if len(roots.folders) > 1:
            heartbeat()
            roots = roots.narrowed(utterance_of(row).path for row in job)
            if len(roots.folders) == 1:
                logger.info(f"{source.name}: its paths start at {roots.folders[0]}")
        yield _RowsJob(job, roots)


def _in_workers(
    work: Callable[[_Job, bool], _Part], jobs: Iterator[_Job], source: Source, timeout: float
) -> Iterator[tuple[_Job, _Part | Reject]]:
    """Each job with its part. A job that hangs or crashes its worker is done again, isolated."""
    # A store's readers mostly wait for it, so there may be more of them than cores.
    most_workers = min(16, max(8 if source.roots.may_fetch else 2, available_cores()))
    first_jobs = list(itertools.islice(jobs, most_workers))

    def try_once(attempt: tuple[_Job, bool]) -> _Part:
        return work(*attempt)

    with WorkerPool(try_once, len(first_jobs), timeout) as pool:
        attempts = ((job, False) for job in itertools.chain(first_jobs, jobs))
        for (job, _), part in pool.map(attempts):
            yield job, pool.submit((job, True)).result() if isinstance(part, Reject) else part


@contextlib.contextmanager
def _inspector(
    roots: Roots, cached: Callable[[int], Header | None], timeout: float, is_isolated: bool
) -> Iterator[_Inspect]:
    """For one job. It remembers its answers, as segments share their recording.

    An isolated job opens its recordings in a further process, so that a bad one is lost alone.
    """

    def inspect(listed: str, member: Member | None) -> _Recording:
        heartbeat()
        path = listed
        try:
            path, status = roots.locate(listed)
            check_regular(status.st_mode)
            key = stable_hash(f"{path}\0{stamp_of(status)}\0{member}")
            header = cached(key) or read_header(path, member)
            return _Recording(path, header, 0 if header.dropouts else key)
        except OSError as error:
            return _Recording(error.filename, problem=str(unreadable(error)))
        except BadAudio as error:
            return _Recording(path, problem=str(error))

    def inspect_apart(listed: str, member: Member | None) -> _Recording:
        result = pool.submit((listed, member)).result()
        return _Recording(listed, problem=result.reason) if isinstance(result, Reject) else result

    pool: WorkerPool[tuple[str, Member | None], _Recording]
    with WorkerPool(lambda place: inspect(*place), int(is_isolated), timeout / 4) as pool:
        yield functools.cache(inspect_apart if is_isolated else inspect)


# One row


def _scan_row(listed: Listed, inspect: _Inspect) -> _Row:
    """Find the row's recording, and work out how many samples the row has at 16 kHz."""
    utterance = utterance_of(listed)
    if utterance.problem:
        return _unusable(utterance, utterance.problem)
    recording = inspect(utterance.path, utterance.member)
    if recording.problem:
        return _unusable(utterance._replace(path=recording.path), recording.problem)
    header = recording.header
    if not isinstance(listed, Utterance):  # a draft, which waited for the header
        utterance = listed.complete(header)
    utterance = utterance._replace(path=recording.path, gaps=header.gaps)
    if utterance.problem:
        return _unusable(utterance, utterance.problem)
    try:
        samples = header.samples(utterance)
    except BadAudio as error:
        return _Row(utterance._replace(problem=str(error)), recording)
    overshoot = utterance.sound_offset + (utterance.sound_duration or 0) - header.seconds
    if overshoot < LONGEST_OVERSHOOT:
        return _Row(utterance, recording, samples, is_clipped=overshoot * header.rate > 0.5)
    end = utterance.offset + (utterance.duration or 0)
    file_end = utterance.on_clock(header.seconds)
    reason = f"{OUT_OF_RANGE}: it ends at {end:.2f} s, and the file ends at {file_end:.2f} s"
    return _Row(utterance._replace(problem=reason), recording)


def _unusable(utterance: Utterance, problem: str) -> _Row:
    """A URL with credentials is never fetched, so it ends up here, where they are taken out."""
    name, path, reason = map(without_credentials, (utterance.id, utterance.path, problem))
    return _Row(utterance._replace(id=name, path=path, problem=reason), _Recording(path))


def _part_of(rows: list[_Row]) -> _Part:
    headers = [(row.recording.key, *row.recording.header[:-1]) for row in rows]
    counts = Counter(kind_of(row.utterance.problem) for row in rows if row.utterance.problem)
    counts["clipped"] = sum(row.is_clipped for row in rows)
    return _Part(_index_of(rows), np.array(headers, _CACHED_HEADER).tobytes(), counts)


def _index_of(rows: list[_Row], shard: str | None = None) -> CorpusIndex:
    return CorpusIndex.of(
        utterances=[row.utterance for row in rows],
        samples=[row.samples for row in rows],
        rates=[row.recording.header.rate for row in rows],
        seekable=[row.recording.header.seekable for row in rows],
        shard=shard,
    )


class _HeaderCache:
    """The headers of one source's recordings, sorted by key."""

    def __init__(self, source: Source) -> None:
        def read(path: Path) -> np.ndarray:
            with np.load(path, allow_pickle=False) as stored:
                return stored["headers"].astype(_CACHED_HEADER, copy=False)

        self._entry = CacheEntry("headers-v3", (absolute(source.name), source.split))
        headers = self._entry.load(read)
        self._headers = np.empty(0, _CACHED_HEADER) if headers is None else headers
        self._keys = self._headers["key"].copy()

    def get(self, key: int) -> Header | None:
        position = self._keys.searchsorted(key)
        if position < len(self._keys) and self._keys[position] == key:
            return Header(*self._headers[position].item()[1:])
        return None

    def replace(self, headers: np.ndarray) -> int:
        """Store the headers that are now in use, and return how many are new."""

        def write(path: Path) -> None:
            with path.open("wb") as file:
                np.savez(file, headers=headers[first[keys != 0]])

        keys, first = np.unique(headers["key"], return_index=True)
        readable: np.ndarray = keys[keys != 0]
        if not np.array_equal(readable, self._keys):
            self._entry.store(write)
        return len(np.setdiff1d(readable, self._keys, assume_unique=True))


# Shards


def _parts_of_shards(
    source: Source, stamps: list[list[str | None]], timeout: float, in_order: bool
) -> Iterator[CorpusIndex]:
    """A part has a stamp if it holds for as long as its shard is unchanged."""
    if any(shard.kind == PARQUET for shard in source.shards):
        require_extra("pyarrow", "parquet")

    def scan_shard(job: _ShardJob, is_isolated: bool) -> _Part:  # runs in a worker
        with _inspector(job.roots, lambda _: None, timeout, is_isolated) as inspect:
            read = functools.partial(_read_shard, job, source.config, inspect, is_isolated)
            return _index_shard(job, source, in_order, read)

    roots = (roots_of(shard.path, source.config) for shard in source.shards)
    jobs = map(_ShardJob, source.shards, roots, stamps, shared_lines(source.shards, source.config))
    rows = newly_read = 0
    with bar("indexing", "shard", len(source.shards)) as progress:
        for job, part in _in_workers(scan_shard, jobs, source, timeout):
            if isinstance(part, Reject):
                part = _lost_shard(job.shard, part.reason)
            yield part.index
            rows += len(part.index)
            newly_read += part.counts["read"]
            progress.update()
    require(rows, f"{source.name} holds no audio. Give shards that have some.")
    _report_shards(source, rows, newly_read)


def _index_shard(
    job: _ShardJob,
    source: Source,
    in_order: bool,
    read: Callable[[CorpusIndex | None], CorpusIndex],
) -> _Part:
    """From the cache, from the index beside a prepared shard, or else from the shard itself."""
    path = str(job.shard.path)
    entry = CacheEntry(CACHE_KIND, (job.shard, _settings_of(source)), job.stamps)
    stamp = entry.path.name
    if index := entry.load(_load_index):
        member = index[0].member
        if in_order or not member or member.packing != IN_STREAM:
            return _Part(index)
    try:
        with open_file(path) as file:
            if is_compressed_tar(file) and not in_order:
                raise _needs_preparing(source.name, job.shard)
            has_usual_names = source.config.columns == ColumnsConfig()
            shipped = prepared.read_index(job.shard.path, file) if has_usual_names else None
            if shipped and prepared.is_untouched(file, shipped):
                return _Part(replace(shipped, stamp=stamp))
            if shipped and prepared.is_a_copy(file, shipped):
                index = replace(shipped, stamp=stamp, file=None)
                entry.store(functools.partial(index.save, durable=False))
                return _Part(index)
            index = read(shipped if shipped and prepared.is_shorter(file, shipped) else None)
    except FileNotFoundError as error:
        # `_report_notes` counts missing shards in one warning, so this one needs no note.
        index = _lost_shard(job.shard, str(unreadable(error))).index
        return _Part(replace(index, stamp=stamp, notes=[]))
    except OSError as error:
        return _lost_shard(job.shard, str(unreadable(error)))
    problems = (index[row].problem for row in np.flatnonzero(index.samples == UNUSABLE))
    may_pass = any(kind_of(str(problem)) in _PASSING for problem in problems)
    if not may_pass and set(index.audio_files()) == {path}:  # other files may change
        index = replace(index, stamp=stamp)
        entry.store(functools.partial(index.save, durable=False))
    return _Part(index, counts=Counter(read=1))


def _read_shard(
    job: _ShardJob,
    config: SourceConfig,
    inspect: _Inspect,
    is_isolated: bool,
    uncut: CorpusIndex | None,
) -> CorpusIndex:
    """`uncut` is the index of a prepared shard that has become shorter."""
    path = str(job.shard.path)
    found: dict[Member | None, _Recording] = {}

    def on_audio(member: Member, data: bytes | None) -> None:
        try:
            with file.audio(member, data) as audio:
                found[member] = _Recording(path, header_of(audio))
        except BadAudio as error:
            found[member] = _Recording(path, problem=str(error))

    with open_file(path, once_through=True) as file:
        # An isolated job leaves all decoding to `inspect`.
        opened = ShardFile(file, config, (lambda *_: None) if is_isolated else on_audio)
        listed = read_shard(job.shard, opened, job.lines)
    rows = [
        _scan_row(row, lambda name, member: found.get(member) or inspect(name, member))
        for row in listed
    ]
    if not rows and job.lines is None:
        opened.damage.append("not audio: it holds no audio files")
    if opened.damage and uncut:
        whole = {(row.utterance.id, row.samples): row for row in rows}
        clips = zip(uncut, uncut.samples.tolist(), strict=True)
        rows = [whole.get((clip.id, samples)) or _unusable(clip, LOST) for clip, samples in clips]
        lost = counted(sum(row.samples == UNUSABLE for row in rows), "utterance")
        opened.notes.append(f"{path} is cut off, and has lost {lost}.")
    elif opened.damage:  # a row with the shard's name stands for what cannot be named
        rows.append(_unusable(Utterance(job.shard.path.name, path), opened.damage[0]))
        opened.notes.append(f"{path} cannot be read in full: {opened.damage[0]}. Copy it again.")
    return replace(_index_of(rows, path), notes=opened.notes)


def _lost_shard(shard: Shard, reason: str) -> _Part:
    path = str(shard.path)
    index = _index_of([_unusable(Utterance(shard.path.name, path), reason)], path)
    return _Part(replace(index, notes=[f"{path} is left out ({reason})."]))


def _needs_preparing(name: str, shard: Shard) -> W2VError:
    is_alone = name.endswith(shard.path.name)
    corpus = shard.path.name.partition(".")[0] if is_alone else shard.path.parent.name
    return W2VError(
        f"{shard.path} is a compressed tar, which can only be read from its start. Convert it "
        f"once, and give the new folder: w2v prepare data={shlex.quote(name)} "
        f"out={shlex.quote(f'{corpus}-prepared')}"
    )


def _load_index(path: Path) -> CorpusIndex:
    return CorpusIndex.load(path, verify=None)


def _settings_of(source: Source) -> object:
    """The settings that decide the rows of a shard, and the fields that a row has."""
    config = source.config
    is_lenient = config.list_format == "shards"
    settings = config.encoding, config.audio_root, config.allow_urls, is_lenient
    return asdict(config.columns), settings, Utterance._fields


def _stamps_of(shards: Sequence[Shard]) -> list[list[str | None]]:
    @functools.cache
    def stamp(file: Place) -> str | None:
        heartbeat()
        return stamp_if_there(file)

    def stamps(shard: Shard) -> list[str | None]:
        return [stamp(file) for file in (shard.path, shard.manifest) if file]

    if not shards or not is_url(str(shards[0].path)):
        return list(map(stamps, shards))
    threads = ThreadPoolExecutor(_REQUESTS_AT_ONCE)
    try:
        # The first request goes alone, so that all the threads share the client that it makes.
        return [stamps(shards[0]), *threads.map(stamps, shards[1:])]
    finally:
        threads.shutdown(cancel_futures=True)


def _report_shards(source: Source, rows: int, newly_read: int) -> None:
    shards = f"{counted(len(source.shards), 'shard')} ({newly_read} newly read)"
    logger.info(f"{source.name}: {source.format}, {counted(rows, 'utterance')} in {shards}")


def _report_notes(index: CorpusIndex) -> None:
    damaged = (index[row] for row in index.damaged_shards())
    if missing := [row.path for row in damaged if kind_of(str(row.problem)) == "missing"]:
        logger.warning(
            f"{len(missing)} of {counted(len(index.shards), 'shard')} cannot be found, such as "
            f"{missing[0]}. Check the range, and that all of them were downloaded."
        )
    for note in index.notes[:20]:
        if note.startswith("/") or is_url(note):  # it names a damaged shard
            logger.warning(note)
        else:
            logger.info(f"in the shards: {note}")
