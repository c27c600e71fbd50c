"""Which training rows share audio with the utterances that are validated or tested on.

A row is a span of one or two sounds: all of its own audio and, if it is a segment or a channel, a
part of its whole recording. Two rows overlap where their spans of the same sound intersect. Sounds
are compared by their samples, so paths, links, names and containers make no difference. Only
sounds of about equal length can be the same, so most of a corpus is never read.
"""

import contextlib
import functools
import itertools
import math
import os
from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from w2v.data.audio.read import length_of, read_or_reject
from w2v.data.index import CorpusIndex
from w2v.data.utterance import Reject, Utterance
from w2v.data.workers import WorkerPool, available_cores
from w2v.utils.process import heartbeat
from w2v.utils.settings import SAMPLE_RATE

REASON = "held out: its audio is also validated or tested on"
# With more rows to compare than this, only files of equal size in bytes are read.
_MOST_READS = 20_000
_MOST_SLOW_READS = 300  # from an object store, or from Parquet's row groups
_ROWS_PER_JOB = 64  # so that sending a job costs little beside doing it
_WINDOWS = (4 * SAMPLE_RATE, 600 * SAMPLE_RATE)  # the second is for a sound with a silent middle
_SKETCH_SIZE = 64  # unrelated sounds then correlate by about 1/8, far from _SAME_SOUND
_SAME_SOUND = 0.99  # a correlation, which a change of gain, bit depth or rate leaves higher
_ROUNDING_SECONDS = 0.001  # segments that only touch may intersect by this much
_ROUNDING_SAMPLES = 2  # by which a change of sample rate may change a length
_ALL_CHANNELS = -1

_Row = tuple[int, Utterance, int]  # its number, and its length in samples


class _Span(NamedTuple):
    sound: Utterance
    samples: int  # of the whole sound
    start: float = 0.0  # seconds
    end: float = math.inf
    channel: int = _ALL_CHANNELS


def overlapping_rows(
    index: CorpusIndex,
    rows: np.ndarray,
    held_out: Sequence[tuple[CorpusIndex, np.ndarray]],
    timeout: float = 60.0,
) -> list[int]:
    """Those of `rows` that share audio with any of the held-out rows of any index."""
    held = _HeldOut(held_out)
    if not held.spans:
        return []
    suspects = _suspects(index, rows, {near for length in held.spans for near in _about(length)})
    most = _MOST_SLOW_READS if index.has_groups or index.is_remote() else _MOST_READS
    first = list(itertools.islice(suspects, most + 1))
    needs_equal_size = len(first) > most
    suspects = (row for part in (first, suspects) for row in part)

    def compare(job: list[_Row]) -> list[int]:  # runs in a worker
        return [row[0] for row in job if held.overlaps(row, needs_equal_size)]

    jobs = iter(lambda: list(itertools.islice(suspects, _ROWS_PER_JOB)), [])
    workers = min(16, available_cores(), math.ceil(len(first) / _ROWS_PER_JOB))
    overlap = []
    with WorkerPool(compare, workers, timeout) as pool:
        for job, result in pool.map(jobs):
            results = [result]
            if isinstance(result, Reject):  # a file that hangs must not hide the rest of its job
                results = pool.submit_all([[row] for row in job], None).result()
            overlap += [row for one in results if not isinstance(one, Reject) for row in one]
    return overlap


class _HeldOut:
    """The held-out spans, by the length of their sound."""

    def __init__(self, held_out: Sequence[tuple[CorpusIndex, np.ndarray]]) -> None:
        # A recording's segments all ask for its length and its sketch.
        self._length = functools.lru_cache(_MOST_READS)(length_of)
        self._sketch = functools.lru_cache(_MOST_READS)(_sketch)
        self._table = functools.cache(self._table_of_length)
        self.spans: dict[int, list[_Span]] = defaultdict(list)
        self._sizes = set[int]()
        for index, rows in held_out:
            for row in rows:
                heartbeat()
                self._sizes.add(_size(index[row]))
                for span in self._spans_of(index[row], int(index.samples[row])):
                    self.spans[span.samples].append(span)

    def overlaps(self, row: _Row, needs_equal_size: bool) -> bool:
        _, utterance, samples = row
        if needs_equal_size and _size(utterance) not in self._sizes:
            return False
        for span in self._spans_of(utterance, samples):
            lengths = (length for length in _about(span.samples) if length in self.spans)
            if any(self._has(span._replace(samples=length)) for length in lengths):
                return True
        return False

    def _has(self, span: _Span) -> bool:
        sketches, starts, ends, channels = self._table(span.samples)
        same_time = ends.clip(max=span.end) - starts.clip(min=span.start) > _ROUNDING_SECONDS
        same_channel = np.isin(channels, (span.channel, _ALL_CHANNELS))
        sketches = sketches[same_time & (same_channel | (span.channel == _ALL_CHANNELS))]
        return bool(len(sketches) and max(sketches @ self._sketch(*span[:2])) > _SAME_SOUND)

    def _table_of_length(self, samples: int) -> list[np.ndarray]:
        """Of the N spans with this length: sketches [N, C], and starts, ends and channels [N]."""
        rows = [(self._sketch(*span[:2]), *span[2:]) for span in self.spans[samples]]
        return [np.array(column) for column in zip(*rows, strict=True)]

    def _spans_of(self, utterance: Utterance, samples: int) -> Iterator[_Span]:
        yield _Span(utterance, samples)
        if _is_part(utterance):
            recording = Utterance("", utterance.path, member=utterance.member)
            start = utterance.sound_offset
            end = start + samples / SAMPLE_RATE
            channel = _ALL_CHANNELS if utterance.channel is None else utterance.channel
            yield _Span(recording, self._length(recording), start, end, channel)


def _suspects(index: CorpusIndex, rows: np.ndarray, lengths: Container[int]) -> Iterator[_Row]:
    """The rows with one of these lengths, and those whose recording may have one."""
    is_asked = np.zeros(len(index), bool)
    is_asked[rows] = True
    for row in itertools.compress(zip(itertools.count(), index, map(int, index.samples)), is_asked):
        heartbeat()
        _, utterance, samples = row
        if samples in lengths or _is_part(utterance):
            yield row


def _about(samples: int) -> range:
    return range(samples - _ROUNDING_SAMPLES, samples + _ROUNDING_SAMPLES + 1)


def _is_part(utterance: Utterance) -> bool:
    return bool(utterance.is_segment or utterance.channel is not None or utterance.via_rate)


def _size(utterance: Utterance) -> int:
    """The recording's bytes, or 0 for a file that is gone or at a URL."""
    with contextlib.suppress(OSError):
        return utterance.member.size if utterance.member else os.path.getsize(utterance.path)
    return 0


def _sketch(sound: Utterance, samples: int) -> np.ndarray:
    """A random projection of the sound's middle. Two sketches' product is about their correlation.

    A sound that cannot be read gets a sketch of its place, so that it still equals itself.
    """
    heartbeat()
    for window in _WINDOWS:
        audio = read_or_reject(sound, window, max(0, samples - window) // 2)
        if not isinstance(audio, Reject):
            break
    else:
        place = sound._replace(path=os.path.realpath(sound.path)).source
        audio = np.random.default_rng(list(os.fsencode(place))).normal(size=_SKETCH_SIZE)
    weights = np.random.default_rng(0).uniform(-1, 1, len(audio))
    bins = np.arange(len(audio)) % _SKETCH_SIZE
    sketch = np.bincount(bins, weights * (audio - audio.mean()), _SKETCH_SIZE)
    return sketch / (np.linalg.norm(sketch) or 1)
