"""The work of `w2v align`: a known transcript's words with their times, and segments of them."""

import contextlib
import functools
import itertools
import logging
import re
from collections import Counter, defaultdict
from collections.abc import Generator, Iterable, Iterator, Sequence

import numpy as np

from w2v.data.index import CorpusIndex
from w2v.data.stores.base import Row
from w2v.data.utterance import Reject, Utterance
from w2v.decoding.spelling import ChainSpeller, CtcSpeller
from w2v.errors import require
from w2v.inference.scoring import FrameScorer
from w2v.inference.timed_text import (
    GUESSED,
    NOT_HEARD,
    NOT_WRITTEN,
    Hypotheses,
    Transcript,
    Word,
    cut_at_pauses,
    text_of,
)
from w2v.inference.word_times import Written, time_words, written_words
from w2v.tasks.asr.ctc import CtcTask
from w2v.tasks.asr.lfmmi import LfmmiTask
from w2v.tasks.asr.recognition import SearchOptions, task_of
from w2v.text.normalise import Normaliser
from w2v.utils.devices import enough_memory
from w2v.utils.files import as_tsv
from w2v.utils.log import counted, duration
from w2v.utils.places import absolute

logger = logging.getLogger(__name__)

_SEGMENT_PAUSE_SECONDS = 2.0  # a pause this long always ends a segment
_SEGMENT_MARGIN_SECONDS = 0.2
_FEWEST_WORDS = 3  # between two disagreements; fewer may have matched by chance
_DOUBTFUL_SHARE = 0.3  # of the words
_PLACES_SHOWN = 5
_CHANNEL_NAMES = {None: "", 0: "A", 1: "B"}  # a reader cannot tell which channel a lone 1 means
_MARKED_UP = {
    # WebVTT, SRT, SBV, ASS and MicroDVD, by a header or by the times of any cue.
    "subtitles": r"\AWEBVTT|^[\d:.,]+ *--?> *\d+:\d|^\d+:[\d:]+\.\d+,\d+:\d|^\[Script Info\]"
    r"|^Dialogue: *\S+,\d+:\d|^\{\d+\}\{\d*\}",
    "a formatted document": r"\A(\{\\rtf|%PDF|<\?xml|<!doctype|<html|<tt\b|<sami)",
    "structured data": r'\A(File type = "ooTextFile|[\[\s]*\{\s*")',
}
_MEANINGS = {
    NOT_HEARD: "text that the audio lacks",
    NOT_WRITTEN: "speech that the text lacks",
    GUESSED: "words that the recogniser cannot spell, timed by their neighbours",
}


def markup_problem(text: str) -> str | None:
    """Why this is no plain transcript, if it is none."""
    for kind, pattern in _MARKED_UP.items():
        if code := re.search(pattern, text.lstrip(), re.MULTILINE | re.IGNORECASE):
            return (
                f"it holds {kind}, whose codes, such as {code[0][:40]!r}, would be taken for "
                "words. Save the words alone as plain text, without any header or times"
            )
    return None


class Aligner:
    def __init__(
        self, scorer: FrameScorer, options: SearchOptions, text: str | None, text_file: str | None
    ) -> None:
        """`text`, which is from `text_file`, stands in for the transcript of the only row."""
        self._scorer = scorer
        self._text = text
        self._text_file = text_file
        vocabulary = scorer.model.vocabulary
        lexicon = options.read_lexicon(Normaliser.of(vocabulary))
        task = task_of(scorer.model)
        require(issubclass(task, CtcTask | LfmmiTask), "Only a CTC or LF-MMI recogniser can align.")
        speller = CtcSpeller if issubclass(task, CtcTask) else ChainSpeller
        self._speller = speller(vocabulary, lexicon)

    def corpus(
        self, index: CorpusIndex, rows: np.ndarray
    ) -> Generator[tuple[int, Hypotheses | Reject], None, None]:
        """Each row's number with its words, in any order. All texts are checked first."""
        spelt = []
        for row in rows.tolist():
            with self._memory_for_text(index[row]):
                words = self._words_of(index, row)
            if problem := markup_problem(self._text or index[row].text or ""):
                yield row, Reject(f"not plain text: {problem}")
            elif any(any(word.units) for word in words):
                spelt.append(row)
            elif words:
                reason = "the recogniser can spell none of its words. Is it for another script?"
                yield row, Reject(f"unknown letters: {reason}")
            else:
                yield row, Reject("no transcript: the list gives no words")
        results = self._scorer.corpus(index, np.array(spelt, np.int64))
        # With one recording, its text may be what left no room for its audio.
        naming = self._memory_for_text(index[0]) if self._text else contextlib.nullcontext()
        with naming, contextlib.closing(results):
            for row, scored in results:
                if isinstance(scored, Reject):
                    yield row, scored
                    continue
                seconds_at = functools.partial(self._scorer.seconds_at, scored=scored)
                with self._memory_for_text(index[row]):
                    words = self._words_of(index, row)
                    timed = time_words(scored.logits, words, self._speller, seconds_at)
                gaps = scored.utterance.gap_times()
                yield row, _mismatch(timed) or [[word.outside(gaps) for word in timed]]

    def _memory_for_text(self, utterance: Utterance) -> contextlib.AbstractContextManager[None]:
        text = self._text_file or "its transcript"
        advice = "Leave out the text that the audio lacks, or align them in parts"
        return enough_memory(lambda: f"{utterance.where} with {text}", advice)

    def _words_of(self, index: CorpusIndex, row: int) -> list[Written]:
        return written_words(self._text or index[row].text or "", self._speller)


def _mismatch(words: list[Word]) -> Reject | None:
    """A text that is mostly not heard may still be right, as a book is for one of its chapters."""
    written = sum(bool(word.text) and not word.is_aside for word in words)
    said = [word.end - word.start for word in words if word.is_said]
    unwritten_seconds = sum(word.end - word.start for word in words if word.flag == NOT_WRITTEN)
    if 2 * len(said) >= written or sum(said) > unwritten_seconds:
        return None
    return Reject(
        f"{NOT_HEARD}: only {len(said)} of its {counted(written, 'word')} are in the audio. Check "
        "that the text belongs to it, and that the recogniser knows its language"
    )


def segment_table(
    index: CorpusIndex,
    aligned: Iterable[tuple[Row, Transcript]],
    longest_seconds: float,
    min_confidence: float,
) -> Iterator[str]:
    """The lines of a corpus for training. No segment crosses a disagreement of text and audio."""
    columns = ["id", "path", "start", "end", "channel", "speaker", "confidence", "text"]
    for name in ("channel", "speaker"):
        if all(getattr(utterance, name) is None for utterance in index):
            columns.remove(name)
    confidences = []
    lengths: list[float] = []
    for row, transcript in aligned:
        utterance = row.utterance
        segments = _cut(transcript.words, row.seconds, longest_seconds)
        for number, (start, end, words) in enumerate(segments, 1):
            confidence = float(np.mean([word.confidence or 0 for word in words]))
            confidences.append(confidence)
            if confidence < min_confidence or end - start > longest_seconds:
                continue
            if not lengths:
                yield as_tsv([columns])
            lengths.append(end - start)
            cells = {
                "id": f"{transcript.id}-{number:04}",
                "path": absolute(utterance.path),
                "start": f"{utterance.offset + start:.3f}",
                "end": f"{utterance.offset + end:.3f}",
                "channel": _CHANNEL_NAMES.get(utterance.channel, utterance.channel),
                "speaker": utterance.speaker or "",
                "confidence": f"{confidence:.3f}",
                "text": text_of(words),
            }
            yield as_tsv([[cells[name] for name in columns]])
    require(confidences, "None of the text was heard. Check that it belongs to this audio.")
    spread = f"Their confidences run from {min(confidences):.2f} to {max(confidences):.2f}."
    require(
        lengths, f"No segment is left. {spread} Lower min_confidence, or raise segment_seconds."
    )
    logger.info(
        f"Cut {duration(sum(lengths))} into {counted(len(lengths), 'segment')}. "
        f"{len(confidences) - len(lengths)} more are left out, by min_confidence or "
        f"segment_seconds. {spread}"
    )


def _cut(
    words: list[Word], seconds: float, longest: float
) -> Iterator[tuple[float, float, Sequence[Word]]]:
    """Each segment's start, end and words. It has a margin of the pause on each side."""
    heard = [word for word in words if word.flag != NOT_HEARD]
    earliest = {id(b): (a.end + b.start) / 2 for a, b in itertools.pairwise(heard)}
    latest = {id(a): (a.end + b.start) / 2 for a, b in itertools.pairwise(heard)}

    def fits(run: Sequence[Word]) -> bool:
        return run[-1].end - run[0].start <= longest - 2 * _SEGMENT_MARGIN_SECONDS

    # An aside that is not read out ends a segment, but casts no doubt on the words around it.
    fewest = min(_FEWEST_WORDS, sum(not word.is_aside for word in words))
    for _, agreed in itertools.groupby(words, lambda word: word.is_said or word.is_aside):
        groups = itertools.groupby(agreed, lambda word: word.is_said)
        stretches = [list(group) for is_said, group in groups if is_said]
        if sum(map(len, stretches)) < fewest:
            continue
        runs = (cut_at_pauses(stretch, fits, _SEGMENT_PAUSE_SECONDS) for stretch in stretches)
        for run in itertools.chain(*runs):
            start = max(run[0].start - _SEGMENT_MARGIN_SECONDS, earliest.get(id(run[0]), 0))
            end = min(run[-1].end + _SEGMENT_MARGIN_SECONDS, latest.get(id(run[-1]), seconds))
            yield start, end, run


def summarise(transcripts: Iterable[Transcript]) -> None:
    """Log where the text and the audio disagree, which most formats have no place for."""
    written = 0
    asides = 0
    said = 0
    confidence = 0.0
    places = Counter[str]()
    examples = defaultdict(list)
    for transcript in transcripts:
        written += sum(bool(word.text) for word in transcript.words)
        asides += sum(word.is_aside for word in transcript.words)
        said += sum(word.is_said for word in transcript.words)
        confidence += sum(word.confidence or 0 for word in transcript.words if word.is_said)
        for flag, run in itertools.groupby(transcript.words, lambda word: word.flag):
            if flag:
                places[flag] += 1
            if flag and places[flag] <= _PLACES_SHOWN:
                examples[flag].append(_describe_place(transcript.id, list(run)))
    logger.info(
        f"{said} of {counted(written, 'word')} have times, with a mean confidence of "
        f"{confidence / max(1, said):.2f}."
    )
    for flag in (flag for flag in _MEANINGS if places[flag]):
        more = ["... (format=jsonl has them all)"] if places[flag] > _PLACES_SHOWN else []
        heading = f"{flag} ({_MEANINGS[flag]}): {counted(places[flag], 'place')}"
        logger.info("\n  ".join([heading, *examples[flag], *more]))
    if said < (1 - _DOUBTFUL_SHARE) * (written - asides):
        logger.warning(
            "Much of the text was not heard. Check that it belongs to this audio, in this order, "
            "and that the recogniser knows its language."
        )


def _describe_place(name: str, words: list[Word]) -> str:
    text = text_of(words)
    text = text if len(text) <= 60 else f"{text[:60]}... ({len(words)} words)"
    what = f": {text}" if text else f", for {words[-1].end - words[0].start:.1f} s"
    return f"{name} at {words[0].start:.1f} s{what}"
