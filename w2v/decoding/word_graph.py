"""The graph that the beam search walks: a trie of spellings, whose ends lead back to its root."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from w2v.decoding.viterbi import ARC, NONE, ROOT, Graph


class Spelling(NamedTuple):
    text: str  # empty: it is read off the frames
    units: Sequence[int]
    word: int  # the language model's number for it
    unigram: float  # log10; it stands in for the language model's score until the word ends
    correction: float = 0.0  # log10; it is added to that score


class WordGraph:
    """A path gets the best score that it could still reach, so poor words are dropped early."""

    def __init__(self) -> None:
        self._children: dict[tuple[int, int, int, str], int] = {}  # by source, unit, word and text
        # By node: the log10 score and the bonus that a path has been advanced on its way there.
        self._ahead = [(0.0, 0.0)]
        self._arcs: list[tuple[int, int, int, int, float, float, str]] = []

    def add_node(self) -> int:
        self._ahead.append((0.0, 0.0))
        return len(self._ahead) - 1

    def add_arc(
        self, source: int, unit: int, target: int, word: int = NONE, lm: float = 0, bonus: float = 0
    ) -> None:
        self._arcs.append((source, unit, target, word, lm, bonus, ""))

    def add_phrase(self, spellings: Sequence[Spelling], bonus: float = 0.0) -> None:
        """The bonus is paid unit by unit, and taken back from a path that leaves the phrase."""
        node = ROOT
        corrections = 0.0
        total = sum(len(spelling.units) for spelling in spellings)
        done = 0
        for text, units, word, unigram, correction in spellings:
            corrections += correction
            for place, unit in enumerate(units, 1):
                done += 1
                if done == total:
                    self._arcs.append((node, unit, ROOT, word, corrections, bonus, text))
                    return
                ends_word = place == len(units)
                key = (node, unit, word, text) if ends_word else (node, unit, NONE, "")
                lm = corrections if ends_word else corrections + unigram
                earned = bonus * done / total
                if (node := self._children.setdefault(key, len(self._ahead))) == len(self._ahead):
                    self._ahead.append((lm, earned))
                else:
                    before = self._ahead[node]
                    self._ahead[node] = max(lm, before[0]), max(earned, before[1])

    def packed(self) -> tuple[Graph, list[str]]:
        """With the text of any word that each arc ends."""
        inner = [
            (source, unit, target, word, *self._ahead[target], text)
            for (source, unit, word, text), target in self._children.items()
        ]
        listed = sorted(inner + self._arcs, key=lambda arc: arc[0])
        sources = np.array([arc[0] for arc in listed])
        arcs = np.array([arc[1:-1] for arc in listed], ARC)
        advanced_lm, advanced_bonus = np.array(self._ahead)[sources].T
        arcs["lm"] -= advanced_lm
        arcs["bonus"] -= advanced_bonus
        first_arcs = sources.searchsorted(np.arange(len(self._ahead) + 1))
        return Graph(first_arcs, arcs), [arc[-1] for arc in listed]
