"""From an utterance and its recording's header to a row of the index."""

import enum
from collections.abc import Sequence
from typing import NamedTuple

from w2v.data.audio.containers import BadAudio
from w2v.data.audio.recording import OUT_OF_RANGE, Header
from w2v.data.index import UNUSABLE, CorpusIndex
from w2v.data.utterance import Utterance
from w2v.utils.log import without_credentials

LONGEST_OVERSHOOT = 0.5  # seconds that a segment may pass the end of its audio
_NO_HEADER = Header(0, 0, 0, False)


class Fit(enum.IntEnum):
    """How a row's times lie in its audio."""

    NO_TIMES = 0
    INSIDE = 1
    CLIPPED = 2
    OUTSIDE = 3


class Row(NamedTuple):
    utterance: Utterance
    header: Header = _NO_HEADER
    samples: int = UNUSABLE
    fit: Fit = Fit.NO_TIMES


def measure(utterance: Utterance, header: Header) -> Row:
    fit = _fit(utterance, header)
    try:
        samples = header.samples(utterance)
    except BadAudio as error:
        return Row(utterance._replace(problem=str(error)), header, fit=fit)
    if fit != Fit.OUTSIDE:
        return Row(utterance, header, samples, fit)
    # Only here, and not when reading: a stored index may hold such a row, clipped.
    end = utterance.offset + (utterance.duration or 0)
    reason = f"{OUT_OF_RANGE}: it ends at {end:.2f} s, and the file ends at {header.seconds:.2f} s"
    return Row(utterance._replace(problem=reason), header, fit=fit)


def unusable(utterance: Utterance, problem: object) -> Row:
    """Only such a row can name a URL with credentials, as none is fetched."""
    name, path, reason = map(without_credentials, (utterance.id, utterance.path, str(problem)))
    return Row(utterance._replace(id=name, path=path, problem=reason))


def index_of(rows: Sequence[Row], shard: str | None = None) -> CorpusIndex:
    return CorpusIndex.of(
        [row.utterance for row in rows],
        [row.samples for row in rows],
        [row.header.rate for row in rows],
        [row.header.seekable for row in rows],
        shard,
    )


def _fit(utterance: Utterance, header: Header) -> Fit:
    if not header.frames or (not utterance.offset and utterance.duration is None):
        return Fit.NO_TIMES
    overshoot = utterance.offset + (utterance.duration or 0) - header.seconds
    if overshoot >= LONGEST_OVERSHOOT or header.starts_past_the_end(utterance):
        return Fit.OUTSIDE
    return Fit.CLIPPED if overshoot * header.rate > 0.5 else Fit.INSIDE
