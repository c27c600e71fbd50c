"""Cutting timed words into segments at their pauses, and the table of those that `data=` reads."""

import itertools
import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from w2v.data.index import CorpusIndex
from w2v.data.sources.paths import listed_path
from w2v.data.stores.base import Row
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
_MARGIN_SECONDS = 0.2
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


def segment_table(
    index: CorpusIndex,
    transcripts: Iterable[tuple[Row, Transcript]],
    longest_seconds: float,
    min_confidence: float,
) -> Iterator[str]:
    """The lines of a corpus for training."""
    columns = ["id", "path", "start", "end", "channel", "speaker", "confidence", "text"]
    for name in ("channel", "speaker"):
        if all(getattr(utterance, name) is None for utterance in index):
            columns.remove(name)
    confidences = []
    lengths: list[float] = []
    taken = Counter[str]()  # rows that overlap may have segments with one start
    for row, transcript in transcripts:
        utterance = row.utterance
        for start, end, words in segments_of(transcript.words, row.seconds, longest_seconds):
            confidence = confidence_of(words) or 0
            confidences.append(confidence)
            if confidence < min_confidence or end - start > longest_seconds:
                continue
            if not lengths:
                yield as_tsv([columns])
            lengths.append(end - start)
            name = _segment_id(transcript.id, utterance.offset, utterance.offset + start)
            taken[name] += 1
            cells = {
                "id": name + (f"~{taken[name]}" if taken[name] > 1 else ""),
                "path": listed_path(utterance),
                "start": f"{utterance.offset + start:.3f}",
                "end": f"{utterance.offset + end:.3f}",
                "channel": _CHANNEL_NAMES.get(utterance.channel, utterance.channel),
                "speaker": utterance.speaker or "",
                "confidence": f"{confidence:.3f}",
                "text": text_of(words),
            }
            yield as_tsv([[cells[name] for name in columns]])
    require(confidences, "No segment has words. Check that the recogniser and any text suit data=.")
    spread = f"Their confidences run from {min(confidences):.2f} to {max(confidences):.2f}."
    require(
        lengths, f"No segment is left. {spread} Lower min_confidence, or raise segment_seconds."
    )
    logger.info(
        f"Cut {duration(sum(lengths))} into {counted(len(lengths), 'segment')}. "
        f"{len(confidences) - len(lengths)} more are left out, by min_confidence or "
        f"segment_seconds. {spread}"
    )


def _segment_id(row_id: str, row_start: float, start: float) -> str:
    """If the row is a segment itself, the new start takes the place of the one in its id."""
    before, old_suffix, after = row_id.rpartition(start_suffix(row_start))
    if old_suffix and not after[:1].isdigit():
        return before + start_suffix(start) + after
    return row_id + start_suffix(start)
