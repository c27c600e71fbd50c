"""`w2v prepare`: any corpus to shards of 16 kHz FLAC."""

import contextlib
import functools
import itertools
import json
import logging
import shlex
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from w2v.data.audio import vad
from w2v.data.audio.read import read_or_reject
from w2v.data.index import UNUSABLE, CorpusIndex
from w2v.data.rejects import FILE_NAME as REJECTS
from w2v.data.rejects import check_enough_done, rejects_table
from w2v.data.scan import scan
from w2v.data.source import SourceConfig
from w2v.data.sources.shards import INDEX_SUFFIX
from w2v.data.stores.shards import Clip, encode, write_shard
from w2v.data.utterance import Reject, Utterance, kind_of
from w2v.data.workers import WorkerPool, available_cores
from w2v.errors import W2VError, require, require_extra
from w2v.utils.files import atomic_file, write_text
from w2v.utils.locks import locked_share
from w2v.utils.log import Bar, bar, counted, duration
from w2v.utils.outputs import Output
from w2v.utils.places import as_place
from w2v.utils.settings import (
    MOST_WORKERS,
    SAMPLE_RATE,
    CommandConfig,
    as_paths,
    changes,
    check_limit,
    check_range,
    free_setting,
    setting,
)

logger = logging.getLogger(__name__)

FORMAT = "w2v prepared corpus"
VERSION = 1
DESCRIPTION = "prepared.json"
_JOURNAL = ".journal"
_STRETCH = 3600 * SAMPLE_RATE  # the most of a recording that a worker holds, if it may be cut
_NO_SPEECH = "no speech"


@dataclass
class PrepareConfig(CommandConfig, SourceConfig):
    data: Any = setting(
        None, "a folder, an audio file, a list, shards, or [several]", common=True, role="corpus"
    )
    out: str | None = setting(None, "the folder for the shards", common=True, role="output")
    vad: bool = setting(False, "cut recordings at pauses, and drop what is not speech", common=True)
    piece_seconds: float = setting(30.0, "with vad: the longest piece", common=True)
    pause_seconds: float = setting(1.0, "with vad: a pause this long ends a piece, and is dropped")
    vad_threshold: float = setting(0.5, "with vad: lower keeps more doubtful speech")
    shard_hours: float = setting(5.0, "of the input in each shard; an hour is about 60 MB")
    workers: int | None = free_setting(None, "processes that convert audio; null: one a core")
    shard: int | None = free_setting(None, "this job's part of the corpus, from 0")
    shards: int | None = free_setting(None, "the number of parts, for array jobs")
    timeout_seconds: float = free_setting(
        60.0, "a read that makes no progress this long is retried"
    )
    max_rejected_share: float = free_setting(
        0.9, "the command fails if more utterances are rejected"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.data and self.out, "Say what to do: w2v prepare data=AUDIO out=FOLDER.")
        self.data = as_paths(self.data)
        check_range("", self, "piece_seconds", at_least=2, below=3600)
        check_range("", self, "vad_threshold", above=0, below=1)
        check_range("", self, "pause_seconds max_rejected_share", at_least=0)
        check_range("", self, "shard_hours shards workers timeout_seconds", above=0, below=1e6)
        check_limit("", self, "workers", MOST_WORKERS)
        require((self.shard is None) == (self.shards is None), "Give shard= and shards= together.")
        check_range("", self, "shard", at_least=0, below=self.shards or 1)

    def output(self) -> Output:
        out = Path(str(self.out)).expanduser()
        files = itertools.chain([out / DESCRIPTION, out / REJECTS], out.glob("shard-*.tar*"))
        return Output(out, "a folder of shards", files=files)


class _Stretch(NamedTuple):
    """Of one row: all of it, or an hour."""

    utterance: Utterance
    start: int
    samples: int
    is_whole: bool


@dataclass
class _Tally:
    """Of one shard, as its file in the journal has it. Amounts of audio are in samples."""

    rows: int = 0
    read: int = 0
    written: int = 0
    clips: int = 0
    lost_transcripts: int = 0
    dropped: dict[str, int] = field(default_factory=dict)  # by the kind of reason
    rejects: list[tuple[str, str]] = field(default_factory=list)
    unreadable: list[tuple[str, str]] = field(default_factory=list)  # by their headers

    def drop(self, kind: str, samples: int) -> None:
        self.dropped[kind] = self.dropped.get(kind, 0) + samples


def is_prepared(folder: Path) -> bool:
    return (folder / DESCRIPTION).is_file()


def prepare(config: PrepareConfig) -> Path:
    if config.vad:
        require_extra("silero_vad", "vad")
    out = config.output().path
    for source in config.data:
        require(
            not out.resolve().is_relative_to(str(as_place(source).resolve())),
            f"out={out} lies in {source}, which it would become part of. Choose another out=.",
        )
    index = scan(config.data, config, config.timeout_seconds, in_order=True)
    parts = _plan(out, config, index)
    shard, shards = config.shard or 0, config.shards or 1
    with locked_share(out / _JOURNAL, out, shard, shards) as scratch:
        own = list(parts)[shard::shards]
        todo = [number for number in own if not _finished(out, number)]
        if len(todo) < len(own):
            logger.info(f"Resuming: {len(own) - len(todo)} of {counted(len(own), 'shard')} done.")
        _convert_parts(config, index, {number: parts[number] for number in todo}, scratch)
    _report(config, range(min(parts), max(parts) + 1))
    return out


def _parts(index: CorpusIndex, rows: np.ndarray, config: PrepareConfig) -> list[np.ndarray]:
    """They follow from the corpus alone, so all jobs agree on them."""
    samples = index.samples[rows].clip(min=0)
    numbers = (samples.cumsum() - samples) // max(1, round(config.shard_hours * 3600 * SAMPLE_RATE))
    return np.split(rows, np.flatnonzero(np.diff(numbers)) + 1)


def _convert_parts(
    config: PrepareConfig, index: CorpusIndex, parts: dict[int, np.ndarray], scratch: Path
) -> None:
    out = config.output().path
    minutes = sum(index.hours(rows) for rows in parts.values()) * 60
    work = functools.partial(_convert, config)
    workers = (config.workers or available_cores()) if parts else 0
    with (
        WorkerPool(work, workers, config.timeout_seconds) as pool,
        bar("converting", "min", round(minutes)) as progress,
    ):
        progress.unit_scale = True
        for number, rows in parts.items():
            tally = _Tally(rows=len(rows))
            results = pool.map(_stretches(index, rows, config, tally))
            clips = _counted_clips(results, tally, progress)
            if first := next(clips, None):
                every = itertools.chain([first], clips)
                tally.clips = write_shard(_shard_path(out, number), number, every, scratch)
            write_text(_journal_path(out, number), json.dumps(vars(tally)))


def _stretches(
    index: CorpusIndex, rows: np.ndarray, config: PrepareConfig, tally: _Tally
) -> Iterator[_Stretch]:
    for row in rows:
        utterance = index[row]
        samples = int(index.samples[row])
        if samples == UNUSABLE:
            tally.unreadable.append((utterance.where, str(utterance.problem)))
            continue
        if config.vad and utterance.text and samples > config.piece_seconds * SAMPLE_RATE:
            utterance = utterance._replace(text=None)  # nothing says which piece has which words
            tally.lost_transcripts += 1
        count = 1 if utterance.text else -(-samples // _STRETCH)
        for start, end in itertools.pairwise(samples * n // count for n in range(count + 1)):
            yield _Stretch(utterance, start, end - start, count == 1)


def _convert(config: PrepareConfig, stretch: _Stretch) -> list[Clip] | Reject:
    """In a worker."""
    utterance = stretch.utterance
    audio = read_or_reject(utterance, stretch.samples, stretch.start)
    if isinstance(audio, Reject):
        return audio
    spans = [(0, len(audio))]
    if is_cut := config.vad and not utterance.text:
        speech = vad.speech_probabilities(audio)
        spans = vad.pieces(speech, config.vad_threshold, config.pause_seconds, config.piece_seconds)
    clips = []
    for start, end in spans:
        piece = audio[start:end]
        skipped = stretch.start + start
        suffix = f"-{skipped * 1000 // SAMPLE_RATE:08d}" if is_cut or not stretch.is_whole else ""
        about = {
            "id": utterance.id + suffix,
            "text": None if is_cut else utterance.text,
            "speaker": utterance.speaker,
            "label": utterance.label,
            "source": utterance.path,
            "source_member": utterance.member and utterance.member.name,
            "source_channel": utterance.channel,
            "source_start": utterance.offset + skipped / SAMPLE_RATE,
            "source_end": utterance.offset + (skipped + len(piece)) / SAMPLE_RATE,
        }
        clips.append(encode(piece, {key: v for key, v in about.items() if v is not None}))
    return clips


def _counted_clips(
    results: Iterator[tuple[_Stretch, list[Clip] | Reject]], tally: _Tally, progress: Bar
) -> Iterator[Clip]:
    for stretch, clips in results:
        tally.read += stretch.samples
        if isinstance(clips, Reject):
            tally.rejects.append((stretch.utterance.where, clips.reason))
            tally.drop(kind_of(clips.reason), stretch.samples)
        else:
            written = sum(clip.samples for clip in clips)
            tally.written += written
            tally.drop(_NO_SPEECH, stretch.samples - written)
            yield from clips
        progress.update(stretch.samples / SAMPLE_RATE / 60)


def _plan(out: Path, config: PrepareConfig, index: CorpusIndex) -> dict[int, np.ndarray]:
    """The rows of each shard, by its number.

    If a finished corpus has only gained utterances, as from a shard that was mended, those go to
    further shards. Two corpora, or two ways of cutting, must never mix in one folder.
    """
    cutting = ("piece_seconds", "pause_seconds", "vad_threshold") if config.vad else ()
    settings = {name: getattr(config, name) for name in ("shard_hours", "vad", *cutting)}
    settings = {"format": FORMAT, "version": VERSION, **settings}
    stored = _stored_description(out) or settings | {"corpus": None, "parts": 0}
    changed = changes(stored, settings)
    require(
        not changed,
        f"{out} was prepared otherwise: {''.join(changed[:1])}. Undo that to resume, or choose "
        "another out=.",
    )
    digest = index.digest()
    is_new = stored["corpus"] != digest
    before = stored["corpus"] if is_new else stored.get("corpus_before")
    first = stored["parts"] if is_new else stored.get("first_part", 0)
    rows = np.arange(len(index))
    fingerprints = index.fingerprints(rows) + index.corpus
    if before:
        known = _known_rows(out, before)
        is_unfinished = is_new and not all(_finished(out, number) for number in range(first))
        if known is None or not np.isin(known, fingerprints).all() or is_unfinished:
            raise W2VError(
                f"{out} was prepared otherwise: its utterances had other ids or lengths. Only a "
                "finished folder can gain utterances, and none can lose any. Choose another out=."
            )
        rows = rows[~np.isin(fingerprints, known)]
    parts = dict(enumerate(_parts(index, rows, config), first))
    if is_new:
        with atomic_file(out / _JOURNAL / f"{digest}.rows") as file:
            np.save(file, fingerprints[index.samples != UNUSABLE])
        corpus = {"corpus": digest, "corpus_before": before, "first_part": first}
        described = settings | corpus | {"parts": first + len(parts)}
        write_text(out / DESCRIPTION, json.dumps(described, indent=2) + "\n")
    return parts


def _stored_description(out: Path) -> dict[str, Any] | None:
    others = [path.name for path in out.glob("[!.]*") if path.name != DESCRIPTION]
    if not is_prepared(out):  # asked second, as another job may begin meanwhile
        require(
            not others,
            f"{out} already holds {min(others, default='')}. Choose a new or empty folder as out=.",
        )
        return None
    with contextlib.suppress(ValueError, TypeError, KeyError):
        if (stored := json.loads((out / DESCRIPTION).read_bytes()))["format"] == FORMAT:
            return stored
    raise W2VError(f"{out / DESCRIPTION} is not w2v's. Choose another out=.")


def _known_rows(out: Path, digest: str) -> np.ndarray | None:
    with contextlib.suppress(OSError, ValueError, EOFError):
        return np.load(out / _JOURNAL / f"{digest}.rows")
    return None


def _finished(out: Path, number: int) -> _Tally | None:
    with contextlib.suppress(OSError, TypeError, ValueError):
        tally = _Tally(**json.loads(_journal_path(out, number).read_bytes()))
        shard = _shard_path(out, number)
        files = (shard, shard.with_name(shard.name + INDEX_SUFFIX))
        return tally if not tally.clips or all(file.is_file() for file in files) else None
    return None


def _report(config: PrepareConfig, own: range) -> None:
    """Of all jobs so far. If another finished meanwhile, the rejects are written again."""
    out = config.output().path
    parts = own.stop

    def tally_of(number: int) -> _Tally | None:
        tally = _finished(out, number)
        if tally and number in own:
            tally.rejects += tally.unreadable
        elif tally:  # what was unreadable then has been tried again since
            tally.rows -= len(tally.unreadable)
        return tally

    tallies: list[_Tally] = []
    while len(latest := [t for n in range(parts) if (t := tally_of(n))]) > len(tallies):
        tallies = latest
        write_text(out / REJECTS, rejects_table(r for tally in tallies for r in tally.rejects))
    rejects = list(dict(reject for tally in tallies for reject in tally.rejects).items())

    def total(name: str) -> int:
        return sum(getattr(tally, name) for tally in tallies)

    def length(samples: int) -> str:
        return duration(samples / SAMPLE_RATE)

    dropped = sum((Counter(tally.dropped) for tally in tallies), Counter[str]())
    kinds = Counter(kind_of(reason) for _, reason in rejects)
    shards = counted(sum(tally.clips > 0 for tally in tallies), "shard")
    logger.info(f"in:      {length(total('read'))}, {counted(total('rows'), 'utterance')}")
    logger.info(f"out:     {length(total('written'))}, {counted(total('clips'), 'clip')}, {shards}")
    unknown = ", and more of unknown length" if set(kinds) - set(dropped) else ""
    logger.info(f"dropped: {length(dropped.total())}{unknown}")
    for kind in dict.fromkeys([*dict(dropped.most_common()), *kinds]):
        amount = length(dropped[kind]) if kind in dropped else "of unknown length"
        count = f"{counted(kinds[kind], 'utterance')}, " if kind in kinds else ""
        logger.info(f"  {kind}: {count}{amount}")
    if rejects:
        logger.warning(f"rejected {counted(len(rejects), 'utterance')}; see {out / REJECTS}")
    if lost := total("lost_transcripts"):
        logger.warning(
            f"{counted(lost, 'transcribed utterance')} longer than piece_seconds="
            f"{config.piece_seconds:g} had to be cut, and the pieces have no transcript. Raise it, "
            "or leave vad= out, to keep them."
        )
    if len(tallies) < parts:
        logger.info(f"That is {len(tallies)} of {parts} parts. Other jobs have the rest.")
        return
    check_enough_done(rejects, total("rows"), config.max_rejected_share)
    require(total("clips"), "No speech was found. Lower vad_threshold, or leave vad= out.")
    logger.info(f"Next:\n  w2v train data={shlex.quote(str(out))}")


def _shard_path(out: Path, number: int) -> Path:
    return out / f"shard-{number:06d}.tar"


def _journal_path(out: Path, number: int) -> Path:
    return out / _JOURNAL / f"{number:06d}.json"
