"""The times of a transcript's words, as they are written, from a recogniser's logits."""

import enum
import itertools
import re
import unicodedata
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import regex

from w2v.decoding.alignment import Placed, align
from w2v.decoding.spelling import Speller, Spelt
from w2v.inference.timed_text import (
    GUESSED,
    NOT_HEARD,
    NOT_WRITTEN,
    Word,
    ends_sentence,
    graphemes,
    pieces_of,
)
from w2v.text.normalise import UNSPACED, is_removable

_LONGEST_WORD = 100  # characters; the search's band is at least a word wide
# CTC marks a moment within a sound. So a word takes this share of the gap before its first mark
# and the word before takes the rest, each up to a limit, beyond which the gap is a pause.
_START_SHARE = 0.8
_MOST_BEFORE = 0.06  # seconds
_MOST_AFTER = 0.08
# The longest that a number may take to say: seconds, and seconds for each of its characters.
_UNKNOWN_SECONDS = (0.6, 0.5)
_PAUSE_SECONDS = 0.3  # between two letters; it parts text that has no spaces
_CLOCK = r"\d+(?::\d\d)+(?:[.,]\d+)?"
_NEVER_SAID = regex.compile(rf"\[[^\p{{L}}\[\]]*\]|^[\s(]*{_CLOCK}[\s)]*$|>>+|[\u2669-\u266c]+")
_ASIDE = regex.compile(
    rf"""( {_NEVER_SAID.pattern}
    | \[[^\[\]]*\] | <[^<>]*> | \{{[^{{}}]*\}} | (?<!\w)\([^()]*\) | (?<!\S)\*[^*]+\*
    | (?<=^[\W\d]{{0,20}}) \p{{Lu}}[\w.]* (?:\ [\p{{Lu}}\d]\w*)? :(?!\S)  # who speaks
    | [\u2070\u00b9\u00b2\u00b3\u2074-\u2079]+ | (?<!\S)\d+(?=\p{{Lu}}\p{{Ll}})  # a verse or note
    )""",
    regex.VERBOSE,
)
_COUNTER = re.compile(r"\W*(\d{1,4})\W*")


class Kind(enum.IntEnum):
    """What a word's form says of whether it is read out, from the likeliest to the least likely."""

    TEXT = 0
    ASIDE = 1  # the audio decides
    LABEL = 2  # a verse's number or a line's time: any speech that may be another word's is so
    NEVER_SAID = 3


class Written(NamedTuple):
    text: str
    units: Spelt
    is_joined: bool  # no space stands before it
    begins_sentence: bool  # or a line
    kind: Kind
    continues_aside: bool


class Mark(NamedTuple):
    """Where a recogniser hears some letters of a word."""

    letters: int
    start: float
    end: float


def written_words(text: str, speller: Speller) -> list[Written]:
    """A sign that is not spoken, such as a dash, goes with the word before it, or else after."""
    words: list[Written] = []
    leading = ""
    for line in text.splitlines():
        is_first = True
        for space, part, kind, continues_aside in _tokens(line):
            # With its brackets, a word would be taken for a tag, which has no spelling.
            units = speller(part.strip("[]<>") if kind else part)
            if units or kind == Kind.NEVER_SAID:
                begins = is_first or ends_sentence(words[-1].text)
                whole = f"{leading}{space}{part}".lstrip()
                is_joined = not space and not leading
                words.append(
                    Written(whole, units or [None], is_joined, begins, kind, continues_aside)
                )
                leading = ""
                is_first = False
            elif is_first:
                leading += space + part
            else:
                words[-1] = words[-1]._replace(text=words[-1].text + space + part)
    if words and leading:
        words[-1] = words[-1]._replace(text=words[-1].text + leading)
    return _with_doubted_numbers(words)


def _tokens(line: str) -> Iterator[tuple[str, str, Kind, bool]]:
    """For each: any space before it, its text, its kind, and whether it continues an aside."""
    space = " "
    for number, stretch in enumerate(_ASIDE.split(line)):  # every second one is an aside
        kind = Kind.ASIDE if number % 2 else Kind.TEXT
        if kind and _NEVER_SAID.fullmatch(stretch):
            kind = Kind.NEVER_SAID
        continues_aside = False
        for token in re.findall(r"\s+|\S+", stretch):
            if token.isspace():
                space = " "
                continue
            for part in _parts(token):
                yield space, part, kind, continues_aside
                space = ""
                continues_aside = bool(kind)


def _with_doubted_numbers(words: list[Written]) -> list[Written]:
    """Numbers that begin sentences are labels if they count up, as those of verses do."""
    starts = [_COUNTER.fullmatch(word.text) if word.begins_sentence else None for word in words]
    counters = {int(start[1]) for start in starts if start}
    doubted = []
    for word, start in zip(words, starts, strict=True):
        is_time = word.begins_sentence and re.fullmatch(rf"\W*{_CLOCK}\W*", word.text)
        kind = Kind.TEXT
        if is_time or (start and counters & {int(start[1]) - 1, int(start[1]) + 1}):
            kind = Kind.LABEL
        elif start or not (any(word.units) or word.text[0].isalpha()):
            kind = Kind.ASIDE
        doubted.append(word._replace(kind=max(word.kind, kind)))
    return doubted


def _parts(token: str) -> Iterator[str]:
    """Chinese and Japanese have no spaces, so each of their characters is timed. A dash parts two
    words too."""
    for piece in re.split(r"(?<=[\u2014\u2026])(?=\w)|(?<=--)(?=\w)", token):
        for is_wide, letters in itertools.groupby(graphemes(piece), _stands_alone):
            run = "".join(letters)
            yield from graphemes(run) if is_wide else pieces_of(run, _LONGEST_WORD)


def _stands_alone(grapheme: str) -> bool:
    name = unicodedata.name(grapheme[0], "")
    return name.startswith(("CJK UNIFIED", "HIRAGANA LETTER", "KATAKANA LETTER"))


def time_words(
    logits: Any, words: list[Written], speller: Speller, seconds_at: Callable[[int], float]
) -> list[Word]:
    """The words in order, with an empty one for each stretch of speech that the text lacks."""
    # Nothing tells where one unknown word ends and the next begins, so they are sought as one.
    groups: list[list[Written]] = []
    for word in words:
        if groups and not any(word.units) and not any(groups[-1][0].units):
            groups[-1].append(word)
        else:
            groups.append([word])
    firsts = [group[0] for group in groups]
    units = [word.units for word in firsts]
    breaks = [word.begins_sentence for word in firsts]
    counts = itertools.accumulate(not word.continues_aside for word in firsts)
    asides = [count if word.kind else 0 for word, count in zip(firsts, counts, strict=True)]
    alignment = align(logits, units, breaks, speller, asides)

    timed = []
    for number, extra in enumerate(alignment.extra):
        if extra:
            timed.append(Word("", seconds_at(extra[0]), seconds_at(extra[1]), flag=NOT_WRITTEN))
        if number < len(groups):
            timed += _timed(groups[number], alignment.words[number], seconds_at)
    if speller.is_peaky:
        timed = widened(timed, seconds_at(0), seconds_at(len(logits)))
    reached = 0.0
    for number, placed in enumerate(timed):
        if placed.flag == NOT_HEARD:  # it stands where it would have been said
            timed[number] = placed._replace(start=reached, end=reached)
        reached = timed[number].end
    return timed


def _timed(
    group: list[Written], placed: Placed | None, seconds_at: Callable[[int], float]
) -> Iterator[Word]:
    if placed is None:
        yield from map(_not_heard, group)
        return

    def span(frames: np.ndarray) -> tuple[float, float]:
        return seconds_at(int(frames[0])), seconds_at(int(frames[-1]) + 1)

    # The speech goes to the words that are likeliest to be read out.
    most_doubted = max(Kind.ASIDE, min(word.kind for word in group))
    said = [word for word in group if word.kind <= most_doubted]
    before, spoken, after = _without_excess(said, placed.frames, seconds_at)
    has_excess = len(spoken) < len(placed.frames)
    if most_doubted == Kind.NEVER_SAID or (most_doubted == Kind.LABEL and has_excess):
        yield from map(_not_heard, group)
        yield Word("", *span(placed.frames), flag=NOT_WRITTEN)
        return

    if len(before):
        yield Word("", *span(before), flag=NOT_WRITTEN)
    start, end = span(spoken)
    pace = (end - start) / sum(len(word.text) for word in said)
    for word in group:
        if word.kind > most_doubted:
            yield _not_heard(word)
            continue
        end = start + pace * len(word.text)
        flag = None if any(word.units) else GUESSED
        timed = Word(word.text, start, end, placed.confidence, flag, word.is_joined)
        if len(word.units) > 1 and all(word.units) and UNSPACED.search(word.text):
            units = np.split(placed.frames, np.flatnonzero(np.diff(placed.states)) + 1)
            yield from parted(timed, [Mark(1, *span(frames)) for frames in units])
        else:
            yield timed
        start = end
    if len(after):
        yield Word("", *span(after), flag=NOT_WRITTEN)


def _not_heard(word: Written) -> Word:
    return Word(word.text, 0, 0, 0, NOT_HEARD, word.is_joined, is_aside=bool(word.kind))


def letters_in(text: str) -> int:
    """The same count whether or not the text is composed. Punctuation has no sound."""
    return sum(not is_removable(letter) for letter in unicodedata.normalize("NFD", text))


def parted(word: Word, marks: list[Mark]) -> Iterator[Word]:
    """Text without spaces, cut at its pauses and around each character that is a word itself."""
    text = word.text
    places = {}  # in the text, of each grapheme that has a sound, by the letters before it
    letters = 0
    place = 0
    for grapheme in graphemes(text):
        if count := letters_in(grapheme):
            places[letters] = place
        letters += count
        place += len(grapheme)
    if letters != sum(mark.letters for mark in marks):  # a lexicon spelt it otherwise
        marks = []

    rest = word  # from `first` on
    first = 0
    letters = 0
    for mark, following in itertools.pairwise(marks):
        letters += mark.letters
        place = places.get(letters, 0)
        is_pause = following.start - mark.end >= _PAUSE_SECONDS
        if place and (is_pause or _stands_alone(text[first]) or _stands_alone(text[place])):
            yield rest._replace(text=text[first:place], end=mark.end)
            rest = word._replace(start=following.start, is_joined=True)
            first = place
    yield rest._replace(text=text[first:])


def _without_excess(
    group: list[Written], frames: np.ndarray, seconds_at: Callable[[int], float]
) -> list[np.ndarray]:
    """The frames before these words, the words' frames, and the frames after them.

    What cannot be spelt takes any speech, also a sentence beside it that the text lacks. It keeps
    what is next to the rest of its own sentence, up to the longest pause within its reach.
    """
    units = group[0].units
    reach = _UNKNOWN_SECONDS[0] + _UNKNOWN_SECONDS[1] * sum(len(word.text) for word in group)
    times = np.array([] if all(units) else [seconds_at(int(frame)) for frame in frames])
    if not len(times) or times[-1] - times[0] <= reach:
        return np.split(frames, [0, len(frames)])
    keeps_end = bool(units[-1]) if any(units) else group[0].begins_sentence
    is_near = times[-1] - times[1:] <= reach if keeps_end else times[:-1] - times[0] <= reach
    cut = 1 + int((np.diff(times) * is_near).argmax())
    return np.split(frames, [cut, len(frames)] if keeps_end else [0, cut])


def widened(timed: list[Word], earliest: float, latest: float) -> list[Word]:
    """From the moments that CTC marks to where the words really start and end."""
    heard = [number for number, word in enumerate(timed) if word.flag != NOT_HEARD]
    wider = list(timed)
    for before, number, after in zip([None, *heard], heard, [*heard[1:], None], strict=False):
        word = timed[number]
        lead = word.start - earliest
        if before is not None:
            lead = _START_SHARE * (word.start - timed[before].end)
        gap = (latest if after is None else timed[after].start) - word.end
        tail = gap if after is None else gap - min(_MOST_BEFORE, _START_SHARE * gap)
        start = word.start - min(_MOST_BEFORE, lead)
        wider[number] = word._replace(start=start, end=word.end + min(_MOST_AFTER, tail))
    return wider
