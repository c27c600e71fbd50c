"""Words with times, and the formats in which `transcribe` and `align` write them."""

import html
import itertools
import re
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import regex

from w2v.inference.alignments import ctm_id
from w2v.utils.files import json_line, tsv_cell

NOT_HEARD = "not heard"  # text that the audio lacks
NOT_WRITTEN = "not written"  # speech that the text lacks; it has no text
GUESSED = "guessed"  # the recogniser cannot spell it, so it takes the speech between its neighbours

_LINE_CHARACTERS = 42  # two such lines are the usual limit for subtitles
_CUE_LINES = 2
_CUE_SECONDS = 6.0
_CUE_PAUSE_SECONDS = 0.8  # one this long always ends a cue
_LINGER_SECONDS = 0.4  # after its last word, so that a cue can be read to its end
_LEAST_CUE_SECONDS = 1.0
_ROUNDING_SECONDS = 0.002  # by which rows that only touch may seem to overlap
_ENDS_SENTENCE = re.compile(r"[.!?\u2026\u3002\uff01\uff1f\u061f\u0964\u06d4]\W*$")
_ENDS_CLAUSE = re.compile(r"[,;:\u2014\u3001\uff0c\uff1b\u060c]\W*$")


class Word(NamedTuple):
    text: str
    start: float  # seconds into the utterance
    end: float
    confidence: float | None = None
    flag: str | None = None
    is_joined: bool = False  # no space stands before it
    is_aside: bool = False  # it is not heard, and by its form need not be: a verse's number, say
    voice: str = ""  # in a recording's file: words of different voices may overlap

    @property
    def is_said(self) -> bool:
        """Whether the word is both in the text and in the audio."""
        return self.flag not in (NOT_HEARD, NOT_WRITTEN)

    def shifted(self, seconds: float) -> "Word":
        return self._replace(start=self.start + seconds, end=self.end + seconds)

    def outside(self, gaps: list[tuple[float, float]]) -> "Word":
        """Nothing is said while a recorder pauses, so a word across a gap keeps its longer part."""
        start, end = self.start, self.end
        for before, after in gaps:
            if start < after and before < end:
                start, end = (start, before) if before - start > end - after else (after, end)
        return self._replace(start=start, end=max(start, end))


Hypotheses = list[list[Word]]  # an utterance's words, for each setting of a sweep


@dataclass
class Transcript:
    id: str
    words: list[Word] = field(default_factory=list)
    problem: str | None = None  # why the audio could not be used
    calibrated: bool = False  # a confidence is the chance that its word is right, not only a rank
    is_aligned: bool = False  # the text was given, and not recognised

    @property
    def text(self) -> str:
        return text_of([word for word in self.words if word.text])

    @property
    def confidence(self) -> float | None:
        return confidence_of(self.words)


def confidence_of(words: Iterable[Word]) -> float | None:
    """The mean of the spoken words' confidences."""
    known = [word.confidence for word in words if word.is_said and word.confidence is not None]
    return statistics.fmean(known) if known else None


def ends_sentence(word: str) -> bool:
    return bool(_ENDS_SENTENCE.search(word[-8:]))


def text_of(words: Sequence[Word]) -> str:
    return "".join(word.text if word.is_joined else f" {word.text}" for word in words).strip()


def voices_of(turns: Sequence[tuple[str | None, list[Word]]]) -> dict[int, str]:
    """For each of one recording's rows, given as its speaker and words, in the order of time.

    Each speaker is a voice, and gets a further one for a row that overlaps another of theirs.
    """
    has_speakers = len({speaker for speaker, _ in turns}) > 1
    ends: dict[str, float] = defaultdict(float)

    def start_of(words: list[Word]) -> float:
        return next((word.start for word in words if word.flag != NOT_HEARD), 0.0)

    chosen = {}
    for number, (speaker, words) in sorted(enumerate(turns), key=lambda one: start_of(one[1][1])):
        name = speaker if has_speakers and speaker else ""
        voices = itertools.chain([name], (f"{name} {n}".strip() for n in itertools.count(2)))
        voice = next(one for one in voices if ends[one] <= start_of(words) + _ROUNDING_SECONDS)
        ends[voice] = max([ends[voice], *(word.end for word in words)])
        chosen[number] = voice
    return chosen


def in_voices(turns: Sequence[tuple[str | None, list[Word]]]) -> Iterator[Word]:
    for number, voice in voices_of(turns).items():
        yield from (word._replace(voice=voice) for word in turns[number][1])


def _by_voice(words: Iterable[Word]) -> dict[str, list[Word]]:
    voices = defaultdict(list)
    for word in words:
        voices[word.voice].append(word)
    return voices


def cut_at_pauses(
    words: Sequence[Word], fits: Callable[[Sequence[Word]], bool], longest_pause: float
) -> Iterator[Sequence[Word]]:
    """Runs of words that fit, or single ones. Each ends at the best break that it can reach."""

    def pause(end: int) -> float:
        return words[end].start - words[end - 1].end

    def worth(end: int) -> float:
        last = words[end - 1].text
        # A full stop without any pause after it is an abbreviation's.
        is_stop = ends_sentence(last) and pause(end) > _ROUNDING_SECONDS
        marked = 0.5 * is_stop + 0.2 * bool(_ENDS_CLAUSE.search(last[-8:]))
        return pause(end) + marked + 0.3 * (end - start) / (reach - start)

    start = 0
    while start < len(words):
        reach = start + 1
        while (
            reach < len(words) and pause(reach) < longest_pause and fits(words[start : reach + 1])
        ):
            reach += 1
        is_forced = reach == len(words) or pause(reach) >= longest_pause
        end = reach if is_forced else max(range(start + 1, reach + 1), key=worth)
        yield words[start:end]
        start = end


def graphemes(text: str) -> list[str]:
    """Letters with their marks. Thai and Lao write some vowels first, and those stay on too."""
    return regex.findall(r"\p{Logical_Order_Exception}*\X", text)


def pieces_of(text: str, size: int) -> list[str]:
    """Of up to `size` characters. No grapheme is cut."""
    pieces: list[str] = []
    for grapheme in graphemes(text):
        if pieces and len(pieces[-1] + grapheme) <= size:
            pieces[-1] += grapheme
        else:
            pieces.append(grapheme)
    return pieces


def _wrap(text: str, width: int) -> list[str]:
    """Breaks at spaces, or between the graphemes of a word that no line could hold."""
    lines: list[str] = []
    for word in re.findall(r"\S+", text, re.ASCII):  # a no-break space is part of its word
        gap = " "
        for part in graphemes(word) if len(word) > _LINE_CHARACTERS else [word]:
            if lines and len(lines[-1] + gap + part) <= width:
                lines[-1] += gap + part
            else:
                lines.append(part)
            gap = ""
    return lines


def _lines(text: str) -> list[str]:
    """The text in as few lines as possible, all of about the same length."""
    fewest = _wrap(text, _LINE_CHARACTERS)
    for width in range(len(text) // max(1, len(fewest)) + 1, _LINE_CHARACTERS):
        lines = _wrap(text, width)
        if len(lines) == len(fewest):
            return lines
    return fewest


def _shown(words: Iterable[Word]) -> Iterator[Word]:
    """Those that are said. A word that is left out leaves its space to the next."""
    has_space = False
    for word in words:
        has_space |= bool(word.text) and not word.is_joined
        if word.is_said:
            yield word._replace(is_joined=not has_space)
            has_space = False


def _in_pieces(word: Word) -> Iterator[Word]:
    """A recogniser of a script without spaces gives one long word. Its time is shared evenly."""
    size = _LINE_CHARACTERS // 2 if len(word.text) > _LINE_CHARACTERS else _LINE_CHARACTERS
    pace = (word.end - word.start) / max(1, len(word.text))
    at = 0
    for text in pieces_of(word.text, size):
        start = word.start + pace * at
        yield Word(text, start, start + pace * len(text), is_joined=word.is_joined or at > 0)
        at += len(text)


def _cues(words: Sequence[Word], seconds: float) -> Iterator[tuple[float, float, list[str]]]:
    def fits(run: Sequence[Word]) -> bool:
        lines = _wrap(text_of(run), _LINE_CHARACTERS)
        return len(lines) <= _CUE_LINES and run[-1].end - run[0].start <= _CUE_SECONDS

    runs: list[Sequence[Word]] = []
    for voice in _by_voice(words).values():
        pieces = [piece for word in _shown(voice) for piece in _in_pieces(word)]
        runs += cut_at_pauses(pieces, fits, _CUE_PAUSE_SECONDS)
    runs.sort(key=lambda run: run[0].start)
    for run, following in zip(runs, [*(run[0].start for run in runs[1:]), seconds], strict=False):
        start = run[0].start
        wanted = max(run[-1].end + _LINGER_SECONDS, start + _LEAST_CUE_SECONDS)
        end = max(min(wanted, following), run[-1].end, start + 0.001)
        yield start, end, _lines(text_of(run))


def _clock(seconds: float, point: str) -> str:
    whole, milliseconds = divmod(round(1000 * seconds), 1000)
    return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{point}{milliseconds:03}"


def _srt(words: Sequence[Word], seconds: float) -> str:
    """SRT has no escapes. A word joiner, which is invisible, keeps a player from seeing a tag."""
    return "".join(
        f"{number}\n{_clock(start, ',')} --> {_clock(end, ',')}\n"
        + re.sub(r"[<{\\]|--(?=>)|&(?=#?\w+;)", "\\g<0>\u2060", "\n".join(lines))
        + "\n\n"
        for number, (start, end, lines) in enumerate(_cues(words, seconds), 1)
    )


def _vtt(words: Sequence[Word], seconds: float) -> str:
    return "WEBVTT\n\n" + "".join(
        f"{_clock(start, '.')} --> {_clock(end, '.')}\n"
        + html.escape("\n".join(lines), quote=False)
        + "\n\n"
        for start, end, lines in _cues(words, seconds)
    )


def _text(transcript: Transcript) -> str:
    name = tsv_cell(transcript.id, quoted_for="\t\r\n")
    return f"{name}\t{transcript.text}\n"


def _json(transcript: Transcript) -> str:
    words = []
    not_written = []
    for word in transcript.words:
        about: dict[str, Any] = {"start": round(word.start, 3), "end": round(word.end, 3)}
        if word.flag == NOT_WRITTEN:
            not_written.append(about)
            continue
        if word.confidence is not None:
            about["confidence"] = round(word.confidence, 3)
        if word.flag:
            about["flag"] = word.flag
        words.append({"text": word.text} | about)
    confidence = transcript.confidence
    row = {
        "id": transcript.id,
        "text": transcript.text,
        "confidence": confidence and round(confidence, 3),
        "calibrated": transcript.calibrated,
        "words": words,
    }
    if transcript.is_aligned:
        row["not_written"] = not_written
    if transcript.problem:
        row["problem"] = transcript.problem
    return json_line(row)


def _ctm(transcript: Transcript) -> str:
    lines = []
    for word in (word for word in transcript.words if word.is_said):
        times = f"{word.start:.3f} {word.end - word.start:.3f}"
        confidence = "" if word.confidence is None else f" {word.confidence:.2f}"
        lines.append(
            f"{ctm_id(transcript.id)} 1 {times} {''.join(word.text.split())}{confidence}\n"
        )
    return "".join(lines)


class Format(NamedTuple):
    extensions: tuple[str, ...]
    # A format either has lines for each utterance, or a whole file for each recording.
    of_utterance: Callable[[Transcript], str] | None = None
    of_recording: Callable[[Sequence[Word], float], str] | None = None  # from its length too
    has_tiers: bool = False

    @property
    def is_per_recording(self) -> bool:
        return self.has_tiers or bool(self.of_recording)


SEGMENTS = Format((".tsv",))  # one table of the whole corpus
FORMATS = {
    "text": Format((".txt", ".tsv"), of_utterance=_text),
    "ctm": Format((".ctm",), of_utterance=_ctm),
    "jsonl": Format((".jsonl", ".ndjson"), of_utterance=_json),
    "srt": Format((".srt",), of_recording=_srt),
    "vtt": Format((".vtt",), of_recording=_vtt),
    "textgrid": Format((".TextGrid",), has_tiers=True),
    "eaf": Format((".eaf",), has_tiers=True),
    "segments": SEGMENTS,
    "tsv": SEGMENTS,  # as `align` also calls it
}
