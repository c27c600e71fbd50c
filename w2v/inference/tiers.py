"""From the transcripts of one recording to the tiers of an ELAN or Praat file."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from w2v.data.sources.tiers import UTTERANCES, Annotation, Tier
from w2v.data.stores.base import Row
from w2v.inference.segments import Segment, segments_of
from w2v.inference.timed_text import (
    GUESSED,
    NOT_HEARD,
    NOT_WRITTEN,
    Word,
    confidence_of,
    text_of,
    voices_of,
)


def tiers_of(
    turns: Sequence[tuple[Row, list[Word]]], longest: float, with_flags: bool
) -> Iterator[Tier]:
    """Each row comes with its words, on the recording's clock."""
    by_voice = defaultdict(list)
    voices = voices_of([(row.utterance.speaker, words) for row, words in turns])
    for number, voice in voices.items():
        by_voice[voice].append(turns[number])
    for voice, its_turns in by_voice.items():
        prefix = f"{voice} - " if voice else ""
        speaker = its_turns[0][0].utterance.speaker
        words = [word for _, row_words in its_turns for word in row_words]
        said = _apart([Segment(word.start, word.end, [word]) for word in words if word.is_said])
        cut = [one for turn in its_turns for one in _utterances(*turn, longest)]
        utterances = _apart(_sharing_overlaps(cut))
        top = prefix + UTTERANCES
        yield Tier(top, _texts(utterances), speaker)
        yield Tier(f"{prefix}words", _texts(said), speaker, parent=top)
        # These have times of their own, as pympi cannot read a label that hangs on a child tier.
        yield Tier(f"{prefix}confidence", _confidences(said), speaker, parent=top)
        means = _confidences(utterances)
        yield Tier(f"{prefix}utterance confidence", means, speaker, parent=top, is_symbolic=True)
        if with_flags:
            flagged = (word for word in words if word.flag in (NOT_WRITTEN, GUESSED))
            runs = _apart([Segment(word.start, word.end, [word]) for word in flagged])
            flags = [Annotation(start, end, str(word.flag)) for start, end, (word,) in runs]
            yield Tier(f"{prefix}flags", flags, speaker)
            yield Tier(prefix + NOT_HEARD, _not_heard(words), speaker, has_points=True)


def _utterances(row: Row, words: list[Word], longest: float) -> Iterator[Segment]:
    """A segment that the corpus gave keeps its bounds, unless it is too long."""
    start = row.utterance.offset
    end = start + row.seconds
    if not (row.utterance.is_segment and row.seconds <= longest):
        for segment in segments_of(words, end, longest, fewest_words=1):
            yield segment._replace(start=max(start, segment.start))
    elif any(word.is_said for word in words):
        yield Segment(start, end, [word for word in words if word.text])


def _sharing_overlaps(segments: list[Segment]) -> list[Segment]:
    """Rows of one voice may overlap in their pauses. Each segment still holds all its words."""
    shared: list[Segment] = []
    spoken_until = 0.0
    for start, end, words in segments:
        said = [word for word in words if word.is_said]
        if shared and start < shared[-1].end:
            start = max(spoken_until, min((start + shared[-1].end) / 2, said[0].start))
            shared[-1] = shared[-1]._replace(end=start)
        spoken_until = said[-1].end
        shared.append(Segment(start, max(end, spoken_until), words))
    return shared


def _apart(segments: Iterable[Segment]) -> list[Segment]:
    """In whole milliseconds. Neither program takes an overlap, or an interval of no length."""
    kept: list[Segment] = []
    for start, end, words in segments:
        start = max(round(start, 3), kept[-1].end if kept else 0.0)
        if start < round(end, 3):
            kept.append(Segment(start, round(end, 3), words))
    return kept


def _texts(segments: list[Segment]) -> list[Annotation]:
    return [Annotation(start, end, text_of(words)) for start, end, words in segments]


def _confidences(segments: list[Segment]) -> list[Annotation]:
    means = ((start, end, confidence_of(words)) for start, end, words in segments)
    return [Annotation(start, end, f"{mean:.2f}") for start, end, mean in means if mean is not None]


def _not_heard(words: list[Word]) -> list[Annotation]:
    """A point for each such stretch of text."""

    def time_of(word: Word) -> float:
        return round(word.start, 3)

    absent = sorted((word for word in words if word.flag == NOT_HEARD), key=time_of)
    stretches = itertools.groupby(absent, time_of)
    return [Annotation(time, time, text_of(list(stretch))) for time, stretch in stretches]
