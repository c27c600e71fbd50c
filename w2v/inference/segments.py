"""Cutting timed words into segments at their pauses, and the table of those that `data=` reads."""

import itertools
import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from w2v.data.index import CorpusIndex
from w2v.data.sources.paths import listed_path
from w2v.data.stores.base import Row
from w2v.data.utterance import Utterance
from w2v.errors import require
from w2v.inference.timed_text import (
    NOT_HEARD,
    Transcript,
    Word,
    confidence_of,
    cut_at_pauses,
    text_of,
)
from w2v.utils.files import as_tsv
from w2v.utils.lines import start_suffix
from w2v.utils.log import counted, duration

logger = logging.getLogger(__name__)

_PAUSE_SECONDS = 2.0  # a pause this long always ends a segment
_MARGIN_SECONDS = 0.2  # of the pause, as a word's times may miss its weak edges
_FEWEST_WORDS = 3  # between two disagreements; fewer may have matched by chance
_CHANNEL_NAMES = {None: "", 0: "A", 1: "B"}  # a reader cannot tell which channel a lone 1 means


class Segment(NamedTuple):
    start: float  # seconds into the utterance
    end: float
    words: Sequence[Word]


def segments_of(
    words: list[Word], seconds: float, longest: float, fewest_words: int = _FEWEST_WORDS
) -> Iterator[Segment]:
    """Each has a margin of the pause on each side. None crosses a disagreement with the audio."""
    heard = [word for word in words if word.flag != NOT_HEARD]
    earliest = {id(b): (a.end + b.start) / 2 for a, b in itertools.pairwise(heard)}
    latest = {id(a): (a.end + b.start) / 2 for a, b in itertools.pairwise(heard)}

    def fits(run: Sequence[Word]) -> bool:
        return run[-1].end - run[0].start <= longest - 2 * _MARGIN_SECONDS

    # An aside that is not read out ends a segment, but casts no doubt on the words around it.
    fewest = min(fewest_words, sum(not word.is_aside for word in words))
    for _, agreed in itertools.groupby(words, lambda word: word.is_said or word.is_aside):
        groups = itertools.groupby(agreed, lambda word: word.is_said)
        stretches = [list(group) for is_said, group in groups if is_said]
        if sum(map(len, stretches)) < fewest:
            continue
        runs = (cut_at_pauses(stretch, fits, _PAUSE_SECONDS) for stretch in stretches)
        for run in itertools.chain(*runs):
            start = max(run[0].start - _MARGIN_SECONDS, earliest.get(id(run[0]), 0))
            end = min(run[-1].end + _MARGIN_SECONDS, latest.get(id(run[-1]), seconds))
            yield Segment(start, end, run)


class Listed(NamedTuple):
    utterance: Utterance
    confidence: float | None = None


def segment_table(
    index: CorpusIndex,
    transcripts: Iterable[tuple[Row, Transcript]],
    longest_seconds: float,
    min_confidence: float,
) -> Iterator[str]:
    """The lines of a corpus for training."""
    confidences = []
    lengths: list[float] = []

    def kept() -> Iterator[Listed]:
        for row, transcript in transcripts:
            utterance = row.utterance._replace(id=transcript.id)
            for start, end, words in segments_of(transcript.words, row.seconds, longest_seconds):
                confidences.append(confidence_of(words) or 0)
                if confidences[-1] >= min_confidence and end - start <= longest_seconds:
                    lengths.append(end - start)
                    segment = segment_of(utterance, start, end)._replace(text=text_of(words))
                    yield Listed(segment, confidences[-1])

    fields = ("channel", "speaker")
    yield from as_table(kept(), [f for f in fields if all(getattr(u, f) is None for u in index)])
    require(confidences, "No segment has words. Check that the recogniser and any text suit data=.")
    spread = f"The confidences run from {min(confidences):.2f} to {max(confidences):.2f}."
    require(
        lengths, f"No segment is left. {spread} Lower min_confidence, or raise segment_seconds."
    )
    if left_out := len(confidences) - len(lengths):
        spread += f" min_confidence and segment_seconds leave out {left_out} more."
    logger.info(f"Cut {duration(sum(lengths))} into {counted(len(lengths), 'segment')}. {spread}")


def segment_of(utterance: Utterance, start: float, end: float) -> Utterance:
    """The part between these seconds of it."""
    offset = utterance.offset + start
    name = segment_id(utterance.id, utterance.offset, offset)
    return utterance._replace(id=name, offset=offset, duration=end - start)


def segment_id(row_id: str, row_offset: float, offset: float) -> str:
    """The row's id, with the segment's start in the recording in place of the row's own."""
    before, old_suffix, after = row_id.rpartition(start_suffix(row_offset))
    if not old_suffix or after[:1].isdigit():
        return row_id + start_suffix(offset)
    return before + start_suffix(offset) + after


def as_table(rows: Iterable[Listed], without: Sequence[str] = ()) -> Iterator[str]:
    """The lines of a table that `data=` reads from any folder. Without rows, it has none."""
    taken = Counter[str]()  # rows that overlap may have segments with one start
    for utterance, confidence in rows:
        end = utterance.offset + (utterance.duration or 0)
        taken[utterance.id] += 1
        cells = {
            "id": utterance.id + (f"~{taken[utterance.id]}" if taken[utterance.id] > 1 else ""),
            "path": listed_path(utterance),
            "start": f"{utterance.offset:.3f}" if utterance.is_segment else "",
            "end": f"{end:.3f}" if utterance.duration else "",
            "channel": _CHANNEL_NAMES.get(utterance.channel, utterance.channel),
            "speaker": utterance.speaker or "",
            "confidence": "" if confidence is None else f"{confidence:.3f}",
            "text": utterance.text or "",
        }
        columns = [name for name in cells if name not in without]
        if len(taken) == taken[utterance.id] == 1:
            yield as_tsv([columns])
        yield as_tsv([[cells[name] for name in columns]])
