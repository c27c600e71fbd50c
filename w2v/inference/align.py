"""The work of `w2v align`: a known transcript's words with their times."""

import contextlib
import functools
import itertools
import logging
import re
from collections import Counter, defaultdict
from collections.abc import Generator, Iterable

import numpy as np

from w2v.data.index import CorpusIndex
from w2v.data.utterance import Reject, Utterance
from w2v.decoding.search import SearchOptions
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
    text_of,
)
from w2v.inference.word_times import Written, time_words, written_words
from w2v.tasks.asr.ctc import CtcTask
from w2v.tasks.asr.lfmmi import LfmmiTask
from w2v.tasks.asr.recognition import task_of
from w2v.text.normalise import Normaliser
from w2v.utils.devices import enough_memory
from w2v.utils.log import counted

logger = logging.getLogger(__name__)

_DOUBTFUL_SHARE = 0.3  # of the words
_PLACES_SHOWN = 5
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
