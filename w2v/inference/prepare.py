"""The work of `w2v prepare`: any recording to clips of 16 kHz FLAC, cut at its pauses if wanted."""

import functools
import itertools
import os
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from w2v.data.audio import vad
from w2v.data.audio.read import read_or_reject
from w2v.data.stores.base import Entry, Names, Row, Rows
from w2v.data.stores.shards import Clip, encode
from w2v.data.utterance import Reject, Utterance
from w2v.data.workers import WorkerPool, available_cores
from w2v.inference.passes import PassConfig
from w2v.inference.segments import segment_id
from w2v.utils.places import absolute, is_url
from w2v.utils.settings import (
    MOST_WORKERS,
    SAMPLE_RATE,
    check_limit,
    check_range,
    free_setting,
    setting,
)

_STRETCH = 3600 * SAMPLE_RATE  # the most of a recording that a worker holds, if it may be cut


@dataclass
class ConversionConfig(PassConfig):
    vad: bool = setting(
        False, "cut untranscribed audio at pauses, and drop what is not speech", common=True
    )
    piece_seconds: float = setting(30.0, "with vad: the longest piece", common=True)
    pause_seconds: float = setting(1.0, "with vad: a pause this long ends a piece, and is dropped")
    vad_threshold: float = setting(0.5, "with vad: lower keeps more doubtful speech")
    workers: int | None = free_setting(None, "processes that convert audio; null: one a core")
    timeout_seconds: float = free_setting(
        60.0, "a read that makes no progress this long is retried"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("", self, "piece_seconds", at_least=2, below=3600)
        check_range("", self, "vad_threshold", above=0, below=1)
        check_range("", self, "pause_seconds", at_least=0)
        check_range("", self, "workers timeout_seconds", above=0, below=1e6)
        check_limit("", self, "workers", MOST_WORKERS)


class _Stretch(NamedTuple):
    """All of a row, or an hour of it."""

    row: int
    utterance: Utterance
    origin: Entry
    start: int
    samples: int
    is_whole: bool


class Converter:
    def __init__(self, config: ConversionConfig, rows: Rows) -> None:
        self._config = config
        self._rows = rows
        given = [absolute(name) for name in (*config.sources(), config.audio_root) if name]
        self._folders = [name if os.path.isdir(name) else os.path.dirname(name) for name in given]

    def corpus(self, rows: np.ndarray) -> Generator[tuple[int, list[Clip] | Reject], None, None]:
        """Each row's number with its clips, in order. A long recording comes in several parts."""
        config = self._config
        stretches = (one for row in self._rows.take(rows) for one in self._stretches(row))
        convert = functools.partial(_convert, config)
        with WorkerPool(
            convert, config.workers or available_cores(), config.timeout_seconds
        ) as pool:
            yield from ((stretch.row, clips) for stretch, clips in pool.map(stretches))

    def origin_of(self, utterance: Utterance) -> Entry:
        """Its id and its source. People share shards, so neither is an absolute path."""
        name = self._names(utterance) if os.path.isabs(utterance.id) else None
        path = utterance.path
        if not is_url(path):
            folder = next((f for f in self._folders if path.startswith(f"{f}/")), None)
            path = os.path.relpath(path, folder or os.path.dirname(path) or ".")
        return {"id": name or self._rows.distinct_id(utterance), "source": path}

    @functools.cached_property
    def _names(self) -> Names:
        return Names(self._rows.index, spaces=True)

    def _stretches(self, row: Row) -> Iterator[_Stretch]:
        utterance = row.utterance
        stays_whole = utterance.text or not row.is_usable
        stretches = [(0, row.samples)] if stays_whole else stretches_of(row.samples)
        origin = self.origin_of(utterance)
        for start, samples in stretches:
            yield _Stretch(row.number, utterance, origin, start, samples, len(stretches) == 1)


def stretches_of(samples: int) -> list[tuple[int, int]]:
    """The start and the length of equal parts, each of which a worker can hold."""
    count = max(1, -(-samples // _STRETCH))
    edges = (samples * part // count for part in range(count + 1))
    return [(start, end - start) for start, end in itertools.pairwise(edges)]


def _convert(config: ConversionConfig, stretch: _Stretch) -> list[Clip] | Reject:
    """This runs in a worker."""
    utterance = stretch.utterance
    if utterance.problem:
        return Reject(utterance.problem)
    audio = read_or_reject(utterance, stretch.samples, stretch.start)
    if isinstance(audio, Reject):
        return audio
    spans = [(0, len(audio))]
    # Transcribed audio stays whole, because nothing says which piece would have which words.
    if is_cut := config.vad and not utterance.text:
        speech = vad.speech_probabilities(audio)
        spans = vad.pieces(speech, config.vad_threshold, config.pause_seconds, config.piece_seconds)
    clips = []
    for start, end in spans:
        piece = audio[start:end]
        sound_before = utterance.sound_offset + (stretch.start + start) / SAMPLE_RATE
        source_start = utterance.on_clock(sound_before)
        name = stretch.origin["id"]
        if is_cut or not stretch.is_whole:
            name = segment_id(name, utterance.offset, source_start)
        about = {
            "id": name,
            "text": None if is_cut else utterance.text,
            "speaker": utterance.speaker,
            "label": utterance.label,
            "source": stretch.origin["source"],
            "source_member": utterance.member and utterance.member.name,
            "source_channel": utterance.channel,
            "source_start": source_start,
            "source_end": utterance.on_clock(sound_before + len(piece) / SAMPLE_RATE),
        }
        clips.append(encode(piece, {key: v for key, v in about.items() if v is not None}))
    return clips
