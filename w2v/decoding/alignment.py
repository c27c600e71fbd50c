"""Forced alignment that allows for speech without text, and for text without speech.

The states lie in a line. Before each word, and after the last, come a pause and a state for speech
that the text lacks. Each unit has two: its first frames, and the rest. From a pause the path may
jump over words to a later pause. It is sought only near the places where the recogniser's own
guess matches the text, so time and memory grow with the length alone.
"""

import bisect
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from rapidfuzz.distance import Levenshtein

from w2v.decoding.confidence import token_probability
from w2v.decoding.spelling import Outputs, Speller, Spelt
from w2v.utils.process import heartbeat

PAUSE, EXTRA, FIRST, REST, UNKNOWN = range(5)  # the kinds of state
_LONGEST_STEP = 4  # from a word's last unit to the next word's first
# Two bits that are stored beside each step.
_JUMPED = 8  # this pause was reached by a jump
_LEADS = 16  # no earlier pause is a better start for a jump
_BLOCK_FRAMES = 100  # that share one band of states
# An anchor is a run of units that the guess and the text share: the shortest of these that is rare.
_ANCHOR_UNITS = (6, 12, 24)
_RARE = 8  # times in the text
_NEAR_UNITS = 300  # anchors that are further apart have a mismatch between them
_MARGIN_STATES = 300  # the band is this much wider than its anchors, which may be false
_MARGIN_FRAMES = 200
_WIDEST = 4_000  # states a frame, where nothing matches for long

# Costs are in units of what a wrong unit costs this recogniser, so they suit good and poor ones.
_EXTRA_UNIT = 0.3  # of speech without text
_SKIPPED_UNIT = 0.25  # of text without speech
_OPENING = 2.2  # for each stretch of either
_OPENING_AT_BREAK = 1.2  # where it begins between sentences
_OPENING_AT_ASIDE = 0.01  # of a jump; at 0, rounding could make staying in place look like one
_SILENCE_IN_WORD = 0.03  # a frame, or a word could stretch over any pause
_WORST_FRAME = 1.5  # so that one badly heard frame cannot throw a word out
_LEAST_AGREEMENT = 0.55  # or a very poor recogniser could never doubt the text
_LEAST_LETTERS = 2  # one alone may be a neighbour's, misspelt


class Placed(NamedTuple):
    frames: np.ndarray  # at which it is heard
    states: np.ndarray  # of those frames; each unit has its own
    confidence: float  # the mean probability of its units; 0 if it has no known ones


class Alignment(NamedTuple):
    words: list[Placed | None]  # None: not spoken
    # Before each word and after the last: the frames of any speech that the text lacks.
    extra: list[tuple[int, int] | None]


def align(
    scores: Any,  # [T, outputs]: an array, or whatever gives one for a slice of frames
    words: Sequence[Spelt],  # none of them empty
    breaks: Sequence[bool],  # whether each begins a sentence
    speller: Speller,
    asides: Sequence[int] | None = None,  # the aside that each belongs to, or 0
) -> Alignment:
    """An aside, such as a note in brackets, is often not read out. So it is cheap to skip."""
    asides = asides or [0] * len(words)
    line = _Line(words, breaks, asides, speller)
    heard = _Heard(scores, line, speller)
    states = _viterbi(scores, line, heard)
    classes: np.ndarray = line.classes[states]
    probabilities = np.empty(len(states))
    for block, relative in _blocks(scores):
        chosen: np.ndarray = line.of_classes(relative)[np.arange(len(relative)), classes[block]]
        probabilities[block] = np.exp(chosen) / np.exp(relative).sum(1)

    kinds = line.kinds[states]
    owners = _in_whole_words(line.owners[states], kinds, heard)  # ascending
    edges = owners.searchsorted(np.arange(2 * len(words) + 2))
    placed: list[Placed | None] = []
    extra: list[tuple[int, int] | None] = []
    for number, frames in enumerate(map(np.arange, edges[:-1], edges[1:])):
        if number % 2 == 0:  # between words
            spoken = frames[(kinds[frames] == EXTRA) & heard.is_speech[frames]]
            extra.append((int(spoken[0]), int(spoken[-1]) + 1) if len(spoken) else None)
        elif len(frames) and heard.units_in(frames) >= line.least_speech[number // 2]:
            placed.append(_place(frames, states, kinds, probabilities, heard, speller.is_peaky))
        else:
            placed.append(None)
    return Alignment(placed, extra)


def _in_whole_words(owners: np.ndarray, kinds: np.ndarray, heard: "_Heard") -> np.ndarray:
    """A written word that lies within one heard word gets all of it, as `Mr.` does of `mister`."""
    is_unit = kinds == FIRST
    unit_frames = np.bincount(owners[is_unit])
    for word in heard.words:
        span = slice(word.start, word.end)
        written = np.unique(owners[span][owners[span] % 2 == 1])
        if len(written) == 1 and (kinds[span] == EXTRA).any():
            inside = is_unit[span].sum()
            if inside and inside == unit_frames[written[0]]:
                owners[span] = written[0]
    return owners


class _Line:
    """The states. Each emits a class of outputs; class 0 is the pause."""

    def __init__(
        self,
        words: Sequence[Spelt],
        breaks: Sequence[bool],
        asides: Sequence[int],
        speller: Speller,
    ) -> None:
        numbers: dict[Outputs, int] = {speller.pause: 0}
        rows = []  # kind, class, and owner: 2n + 1 for word n, and 2n for the gap before it
        for number in range(len(words) + 1):
            rows += [(PAUSE, 0, 2 * number), (EXTRA, 0, 2 * number)]
            for unit in words[number] if number < len(words) else ():
                first = numbers.setdefault(unit.first, len(numbers)) if unit else 0
                rest = numbers.setdefault(unit.rest, len(numbers)) if unit else 0
                rows.append((FIRST if unit else UNKNOWN, first, 2 * number + 1))
                rows.append((REST, rest, 2 * number + 1))
        self.kinds, self.classes, self.owners = np.array(rows).T
        self.outputs = list(numbers)
        self._flat = np.concatenate(self.outputs)
        self._starts = np.cumsum([0, *map(len, self.outputs[:-1])])
        self.units = np.flatnonzero(self.kinds == FIRST)
        self.pauses = np.flatnonzero(self.kinds == PAUSE)

        at_break = np.array([True, *breaks[1:], True][: len(words) + 1])
        self.openings = np.where(at_break, _OPENING_AT_BREAK, _OPENING)
        self.is_edge_of_aside = np.diff([0, *asides, 0]) != 0
        # A word that has no spelling matches silence too, so it counts only if it takes some units.
        # Where a unit is a whole character, the recogniser may give none for one that it lacks.
        has_letters = len(self.units) >= 2 * sum(map(any, words))
        self.least_speech = [
            0 if any(word) else _LEAST_LETTERS if has_letters else min(1, aside)
            for word, aside in zip(words, asides, strict=True)
        ]
        self.skipped = _SKIPPED_UNIT * np.cumsum([0, *map(len, words)])  # up to each pause
        # [states, 5]: the score of coming from each of the four states before, and of staying.
        self.steps = np.full((len(rows), _LONGEST_STEP + 1), -np.inf, np.float32)
        self.steps[:, -2:] = 0
        self.steps[self.pauses, -3] = 0
        begins = np.flatnonzero(np.isin(self.kinds, (FIRST, UNKNOWN)))
        begins_word = self.kinds[begins - 1] == EXTRA
        self.steps[begins[begins_word], -4:] = 0
        # A repeated unit needs a frame between, or it would be one long one.
        distance = np.where(begins_word, _LONGEST_STEP, 2)
        differs = self.classes[begins] != self.classes[np.maximum(0, begins - distance)]
        self.steps[begins[differs], -1 - distance[differs]] = 0

    def of_classes(self, scores: np.ndarray) -> np.ndarray:
        """[frames, outputs] to [frames, classes]."""
        return np.maximum.reduceat(scores[:, self._flat], self._starts, axis=1)


class _Heard:
    """What the recogniser makes of the audio by itself."""

    def __init__(self, scores: Any, line: _Line, speller: Speller) -> None:
        first_classes: np.ndarray = line.classes[line.units]
        rest_classes: np.ndarray = line.classes[line.units + 1]
        counts = np.bincount(first_classes, minlength=len(line.outputs))
        shares = counts / max(1, int(counts.sum()))
        best = np.empty(len(scores), np.int64)
        wrong = np.empty(len(scores))
        for block, relative in _blocks(scores):
            best[block] = relative.argmax(1)
            wrong[block] = -line.of_classes(relative) @ shares
        self.is_speech = ~np.isin(best, speller.pause)
        self.words = speller.heard_words(best.tolist())
        # The cost of a wrong unit: the mean cost of the text's units over all frames of speech.
        self.scale = max(1.0, float(wrong[self.is_speech].mean())) if self.is_speech.any() else 1.0

        class_of = np.full(scores.shape[1], -1)
        for number in np.unique(first_classes):
            class_of[list(line.outputs[number])] = number
        is_rest = np.zeros(scores.shape[1], bool)
        for number in np.unique(rest_classes):
            is_rest[list(line.outputs[number])] = True
        is_new = np.diff(best, prepend=-1) != 0
        self.frames = np.flatnonzero(self.is_speech & is_new & ~is_rest[best])  # of each unit
        guessed_outputs: np.ndarray = best[self.frames]
        guess = tuple(class_of[guessed_outputs].tolist())
        text = tuple(first_classes.tolist())
        self.anchors = _anchors(guess, text)
        self.agreement = max(_LEAST_AGREEMENT, _agreement(guess, text, self.anchors))
        self.frames_a_unit = max(1.0, self.is_speech.sum() / max(1, len(self.frames)))

    def units_in(self, frames: np.ndarray) -> int:
        first, end = self.frames.searchsorted([frames[0], frames[-1] + 1])
        return int(end - first)


def _anchors(guess: tuple[int, ...], text: tuple[int, ...]) -> list[tuple[int, int]]:
    """The longest chain of places in both, in order, at which they share a rare run of units."""
    places = defaultdict(list)  # by the hash of a run; a clash is only one more false match
    for size in _ANCHOR_UNITS:
        for at in range(len(text) - size + 1):
            places[hash(text[at : at + size])].append(at)
    ends: list[int] = []  # of the best chain of each length, in the text
    chains: list[Any] = [None]  # those chains, linked backwards, after the empty one
    for guessed in range(len(guess)):
        runs = (places.get(hash(guess[guessed : guessed + size]), []) for size in _ANCHOR_UNITS)
        rare_matches = next((matches for matches in runs if len(matches) <= _RARE), [])
        for written in reversed(rare_matches):
            length = bisect.bisect_left(ends, written)
            if ends[length : length + 1] != [written]:
                ends[length : length + 1] = [written]
                chains[length + 1 : length + 2] = [(guessed, written, chains[length])]
    anchors = []
    link = chains[-1]
    while link:
        anchors.append(link[:2])
        link = link[2]
    return anchors[::-1]


def _agreement(
    guess: tuple[int, ...], text: tuple[int, ...], anchors: list[tuple[int, int]]
) -> float:
    """The share of units that the recogniser gets right, where it is on the text's track."""
    right = 0
    total = 0
    for (a, b), (c, d) in itertools.pairwise([(0, 0), *anchors, (len(guess), len(text))]):
        if max(c - a, d - b) <= _NEAR_UNITS:
            right += Levenshtein.similarity(guess[a:c], text[b:d])
            total += min(c - a, d - b)
    return right / max(1, total)


def _blocks(scores: Any) -> Iterator[tuple[slice, np.ndarray]]:
    """Each block of frames, with its scores relative to each frame's best."""
    for start in range(0, len(scores), _BLOCK_FRAMES):
        block = slice(start, min(len(scores), start + _BLOCK_FRAMES))
        values = np.asarray(scores[block], np.float32)
        yield block, values - values.max(1, keepdims=True)
        heartbeat()


def _bands(line: _Line, heard: _Heard, frames: int) -> np.ndarray:
    """[blocks, 2]: the states that each block of frames may be in."""
    states = len(line.kinds)
    anchors = ((heard.frames[guessed], line.units[written]) for guessed, written in heard.anchors)
    times, places = np.array([(0, 0), *anchors, (frames, states)]).T

    starts = np.arange(0, frames, _BLOCK_FRAMES)
    ends = starts + _BLOCK_FRAMES
    before = np.maximum(0, times.searchsorted(starts - _MARGIN_FRAMES, "right") - 1)
    after = np.minimum(len(times) - 1, times.searchsorted(ends + _MARGIN_FRAMES))
    low = np.maximum(
        places[before], np.interp(starts - _MARGIN_FRAMES, times, places) - _WIDEST / 2
    )
    high = np.minimum(places[after], np.interp(ends + _MARGIN_FRAMES, times, places) + _WIDEST / 2)
    # From a pause to the end of a gap, so that neighbouring bands always have a path.
    first = line.pauses.searchsorted(np.maximum(0, low - _MARGIN_STATES), "right") - 1
    last = np.minimum(len(line.pauses) - 1, line.pauses.searchsorted(high + _MARGIN_STATES))
    return np.stack([line.pauses[first], line.pauses[last] + 2], axis=1)


def _viterbi(scores: Any, line: _Line, heard: _Heard) -> np.ndarray:
    """[T]: each frame's state."""
    bands = _bands(line, heard, len(scores))
    extra_frame = -_EXTRA_UNIT / heard.frames_a_unit
    openings = line.openings / heard.agreement**2  # a poor recogniser needs more to doubt the text
    # A jump pays half at each of its ends.
    half_openings = np.where(line.is_edge_of_aside, _OPENING_AT_ASIDE, openings) / 2
    totals = np.full(_LONGEST_STEP + len(line.kinds), -np.inf)  # with room to step from
    totals[_LONGEST_STEP] = 0
    trail = []  # for each block [frames, states]: the step taken, and the two bits
    for (low, high), (_, relative) in zip(bands, _blocks(scores), strict=True):
        emitted = np.maximum(line.of_classes(relative) / heard.scale, -_WORST_FRAME)
        emitted = emitted[:, line.classes[low:high]]
        kinds = line.kinds[low:high]
        takes_any = (kinds == EXTRA) | (kinds == UNKNOWN)
        emitted = np.where(takes_any, np.maximum(emitted, extra_frame), emitted)
        emitted -= _SILENCE_IN_WORD * ((kinds == REST) & (line.classes[low:high] == 0))
        in_band = totals[_LONGEST_STEP + low : _LONGEST_STEP + high]
        sources = sliding_window_view(totals[low : _LONGEST_STEP + high], _LONGEST_STEP + 1)
        gaps = slice(*line.pauses.searchsorted([low, high]))
        pauses = line.pauses[gaps] - low
        steps = line.steps[low:high].copy()
        steps[pauses + 1, -2] = -openings[gaps]
        skipped = line.skipped[gaps]
        half_opening = half_openings[gaps]
        everywhere = np.arange(high - low)
        trail.append(np.empty(emitted.shape, np.uint8))
        for frame, row in enumerate(emitted):
            # A jump takes no time, and comes before the frame's step.
            leaving = in_band[pauses] + skipped - half_opening
            lead = np.maximum.accumulate(leaving)
            arriving = lead - skipped - half_opening
            jumps = arriving > in_band[pauses]
            in_band[pauses[jumps]] = arriving[jumps]
            candidates = sources + steps
            best = candidates.argmax(1)
            in_band[:] = candidates[everywhere, best] + row
            best[pauses] += _JUMPED * jumps + _LEADS * (leaving == lead)
            trail[-1][frame] = best
            if not frame:
                totals[: _LONGEST_STEP + low] = -np.inf  # what the band has left behind

    # It ends in the last word or after it, or else jumps there from the best pause.
    finals = totals[_LONGEST_STEP:].copy()
    leaving = finals[line.pauses] + line.skipped - line.skipped[-1]
    finals[:-4] = -np.inf
    finals[line.pauses[:-1]] = (leaving - half_openings - half_openings[-1])[:-1]
    state = int(finals.argmax())
    states = np.empty(len(scores), np.int64)
    for frame in reversed(range(len(scores))):
        states[frame] = state
        low = bands[frame // _BLOCK_FRAMES, 0]
        row = trail[frame // _BLOCK_FRAMES][frame % _BLOCK_FRAMES]
        state -= _LONGEST_STEP - int(row[state - low]) % _JUMPED
        if state >= low and row[state - low] & _JUMPED:
            state = low + int(np.flatnonzero(row[: state - low] & _LEADS)[-1])
    return states


def _place(
    frames: np.ndarray,
    states: np.ndarray,
    kinds: np.ndarray,
    probabilities: np.ndarray,
    heard: _Heard,
    is_peaky: bool,
) -> Placed:
    is_known = kinds[frames] == FIRST
    is_spoken = is_known | (np.isin(kinds[frames], (UNKNOWN, EXTRA)) & heard.is_speech[frames])
    if not is_peaky:
        is_spoken |= (kinds[frames] == REST) & heard.is_speech[frames]
    spoken = frames[is_spoken] if is_spoken.any() else frames[:1]
    known = frames[is_known]
    return Placed(spoken, states[spoken], token_probability(probabilities[known], states[known]))
