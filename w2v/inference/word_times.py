"""The times of a transcript's words, as they are written, from a recogniser's logits."""

import itertools
import re
import unicodedata
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from w2v.decoding.alignment import Placed, align
from w2v.decoding.spelling import Speller, Spelt
from w2v.inference.timed_text import GUESSED, NOT_HEARD, NOT_WRITTEN, Word, ends_sentence

_LONGEST_WORD = 100  # characters; the search's band is at least a word wide
# CTC marks a moment within a sound. So a word takes this share of the gap before its first mark
# and the word before takes the rest, each up to a limit, beyond which the gap is a pause.
_START_SHARE = 0.8
_MOST_BEFORE = 0.06  # seconds
_MOST_AFTER = 0.08
# The longest that a number may take to say: seconds, and seconds for each of its characters.
_UNKNOWN_SECONDS = (0.6, 0.5)


class Written(NamedTuple):
    text: str
    units: Spelt
    is_joined: bool  # no space stands before it
    begins_sentence: bool  # or a line


def written_words(text: str, speller: Speller) -> list[Written]:
    """A sign that is not spoken, such as a dash, goes with the word before it, or else after."""
    words: list[Written] = []
    leading = ""
    for line in text.splitlines():
        is_first = True
        for token in line.split():
            for number, part in enumerate(_parts(token)):
                space = "" if number else " "
                if units := speller(part):
                    begins = is_first or ends_sentence(words[-1].text)
                    whole = f"{leading}{space}{part}".lstrip()
                    words.append(Written(whole, units, number > 0 and not leading, begins))
                    leading = ""
                    is_first = False
                elif is_first:
                    leading += space + part
                else:
                    words[-1] = words[-1]._replace(text=words[-1].text + space + part)
    if words and leading:
        words[-1] = words[-1]._replace(text=words[-1].text + leading)
    return words


def _parts(token: str) -> Iterator[str]:
    """Chinese and Japanese have no spaces, so each of their characters is timed. A dash parts two
    words too."""
    for piece in re.split(r"(?<=[\u2014\u2026])(?=\w)|(?<=--)(?=\w)", token):
        for is_wide, letters in itertools.groupby(piece, _stands_alone):
            run = "".join(letters)
            size = 1 if is_wide else _LONGEST_WORD
            yield from (run[at : at + size] for at in range(0, len(run), size))


def _stands_alone(character: str) -> bool:
    name = "" if character.isascii() else unicodedata.name(character, "")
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
    alignment = align(logits, units, [word.begins_sentence for word in firsts], speller)

    timed = []
    for number, extra in enumerate(alignment.extra):
        if extra:
            timed.append(Word("", seconds_at(extra[0]), seconds_at(extra[1]), flag=NOT_WRITTEN))
        if number < len(groups):
            timed += _timed(groups[number], alignment.words[number], seconds_at)
    if speller.is_peaky:
        timed = widened(timed, seconds_at(len(logits)))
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
        yield from (Word(word.text, 0, 0, 0, NOT_HEARD, word.is_joined) for word in group)
        return

    def span(frames: np.ndarray) -> tuple[float, float]:
        return seconds_at(int(frames[0])), seconds_at(int(frames[-1]) + 1)

    before, spoken, after = _without_excess(group, placed.frames, seconds_at)
    if len(before):
        yield Word("", *span(before), flag=NOT_WRITTEN)
    start, end = span(spoken)
    pace = (end - start) / sum(len(word.text) for word in group)
    for word in group:
        end = start + pace * len(word.text)
        flag = None if any(word.units) else GUESSED
        yield Word(word.text, start, end, placed.confidence, flag, word.is_joined)
        start = end
    if len(after):
        yield Word("", *span(after), flag=NOT_WRITTEN)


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


def widened(timed: list[Word], seconds: float) -> list[Word]:
    """From the moments that CTC marks to where the words really start and end."""
    heard = [number for number, word in enumerate(timed) if word.flag != NOT_HEARD]
    wider = list(timed)
    for before, number, after in zip([None, *heard], heard, [*heard[1:], None], strict=False):
        word = timed[number]
        lead = word.start if before is None else _START_SHARE * (word.start - timed[before].end)
        gap = (seconds if after is None else timed[after].start) - word.end
        tail = gap if after is None else gap - min(_MOST_BEFORE, _START_SHARE * gap)
        start = word.start - min(_MOST_BEFORE, lead)
        wider[number] = word._replace(start=start, end=word.end + min(_MOST_AFTER, tail))
    return wider
