"""LF-MMI's units and graphs, built from the transcripts alone.

A phone has two pdfs: one for its first frame, and one that loops. The denominator is a phone
n-gram without back-off. It is counted over every path of the transcripts' own graphs, with all
pronunciations and optional silences, so it holds each of those paths, with the same weight.
"""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from w2v.errors import require
from w2v.ops.forward_backward import Graph
from w2v.text.lexicon import Lexicon
from w2v.text.transcripts import TranscriptStats
from w2v.utils.process import heartbeat

# EDGE stands before the first phone and after the last.
SILENCE = 0
EDGE = -1
SILENCE_NAME = "<sil>"
SILENCE_AT_EDGES = 0.8  # the chance of one, as in Kaldi's flat-start recipes
SILENCE_BETWEEN = 0.2
MOST_PHONES = 10_000  # beyond these two, the denominator would not fit in memory
MOST_PHONE_NGRAMS = 1_000_000
_STAY = math.log(0.5)  # in a phone for another frame; leaving it costs the same
_UNSEEN = math.log(1e-4)  # an n-gram that only a validation transcript has

History = tuple[int, ...]
Node = tuple[int, History]  # a place in a transcript, and the phones that led to it


@dataclass
class ChainUnits:
    phones: list[str]  # silence first
    lexicon: Lexicon  # empty: a word's phones are its letters
    words: dict[str, int]  # counts in the training transcripts
    order: int
    ngrams: list[list[float]] = field(default_factory=list)  # history, phone, log probability
    biphones: list[list[int]] = field(default_factory=list)  # (left, phone) with pdfs of their own

    @classmethod
    def build(
        cls,
        stats: TranscriptStats,
        lexicon: Lexicon,
        order: int,
        biphone_min_count: float | None,
        known: "ChainUnits | None" = None,
    ) -> "ChainUnits":
        """`known` keeps its phones, biphones and words, and gains only phones and words."""
        spelt = (lexicon.get(word, []) if lexicon else [list(word)] for word in stats.words)
        phones = sorted({phone for ways in spelt for way in ways for phone in way})
        phones = list(dict.fromkeys([*known.phones[1:], *phones])) if known else phones
        require(
            len(phones) <= MOST_PHONES,
            f"The transcripts have {len(phones):,} different {'phones' if lexicon else 'letters'}, "
            f"and LF-MMI's limit is {MOST_PHONES:,}. Give a lexicon= with fewer, or use task=ctc.",
        )
        units = cls([SILENCE_NAME, *phones], lexicon, dict(stats.words), order)
        ngrams, pairs = units._count(stats)
        least = math.inf if biphone_min_count is None else biphone_min_count
        biphones = [[*p] for p, count in sorted(pairs.items()) if count >= least and p[1] != EDGE]
        if known:
            units.words = known.words | units.words
            biphones = known.biphones
        return replace(units, ngrams=ngrams, biphones=biphones)

    def counted_in(self, stats: TranscriptStats) -> "ChainUnits":
        """The same phones and pdfs, with the word and n-gram counts of other transcripts."""
        return replace(self, words=dict(stats.words), ngrams=self._count(stats)[0])

    def _count(self, stats: TranscriptStats) -> tuple[list[list[float]], dict[History, float]]:
        """The n-grams, and how often each phone follows each other."""
        order = self.order
        counts: dict[History, dict[int, float]] = defaultdict(lambda: defaultdict(float))
        pairs: dict[History, float] = defaultdict(float)
        size = 0
        for words in stats.sentences:
            if all(map(self.pronunciations, words)):
                for (_, history), phone, _, share in self._expand(words):
                    following = counts[history[len(history) - order + 1 :]]
                    size += phone not in following
                    following[phone] += share
                    pairs[history[-1], phone] += share
            require(
                size <= MOST_PHONE_NGRAMS,
                f"The transcripts have over {MOST_PHONE_NGRAMS:,} different {order}-grams of "
                f"their {len(self.phones) - 1:,} units, the limit for LF-MMI's denominator. Lower "
                "task.phone_lm_order, give a lexicon= with fewer phones, or use task=ctc.",
            )
            heartbeat()
        ngrams = [
            [*history, phone, math.log(count / sum(following.values()))]
            for history, following in sorted(counts.items())
            for phone, count in sorted(following.items())
        ]
        return ngrams, pairs

    @property
    def pdf_count(self) -> int:
        return 2 * (len(self.phones) + len(self.biphones))

    def pdf(self, left: int, phone: int) -> int:
        """The pdf of a phone's first frame; the next one loops. Rare pairs share the phone's."""
        return 2 * self._biphone_units.get((left, phone), phone)

    def units(self) -> list[tuple[int | None, int]]:
        """(left, phone) for each two pdfs. None is any left phone without its own."""
        alone = [(None, phone) for phone in range(len(self.phones))]
        return [*alone, *((left, phone) for left, phone in self.biphones)]

    def pdf_names(self) -> list[str]:
        names = dict(enumerate(self.phones)) | {EDGE: "<s>"}
        return [
            f"{'' if left is None else names[left] + '/'}{names[phone]}:{frame}"
            for left, phone in self.units()
            for frame in ("first", "loop")
        ]

    def pronunciations(self, word: str, lexicon: Lexicon | None = None) -> list[History]:
        """A word's pronunciations, without any that has an unknown phone."""
        lexicon = lexicon or self.lexicon
        numbers = self._phone_numbers
        ways = lexicon.get(word, []) if lexicon else [list(word)]
        return [tuple(numbers[p] for p in way) for way in ways if all(p in numbers for p in way)]

    def numerator(self, words: list[str]) -> Graph:
        """The graph of one transcript. Each of its words must have a pronunciation."""
        arcs = [
            (source, target, self._following(source[1]).get(phone, _UNSEEN))
            for source, phone, target, _ in self._expand(words)
        ]
        return self._with_topology(arcs)

    def denominator(self) -> Graph:
        arcs: list[tuple[Node, Node | None, float]] = []
        queue = [self._start]
        seen = {self._start}
        for history in queue:
            for phone, weight in self._following(history).items():
                after = (*history[1:], phone)
                arcs.append(((0, history), None if phone == EDGE else (0, after), weight))
                if phone != EDGE and after not in seen:
                    seen.add(after)
                    queue.append(after)
        return self._with_topology(arcs)

    def _expand(self, words: list[str]) -> Iterator[tuple[Node, int, Node | None, float]]:
        """Arcs in order: source, phone, target (None after the end), and its share of all paths."""
        reached: dict[Node, float] = {(0, self._start): 1.0}  # the nodes before the next word
        places = itertools.count(1)

        def step(
            sources: dict[Node, float], phone: int, place: int, into: dict[Node, float], by: float
        ) -> Iterator[tuple[Node, int, Node | None, float]]:
            for source, share in sources.items():
                target = (place, (*source[1][1:], phone))
                into[target] = into.get(target, 0.0) + share * by
                yield source, phone, target, share * by

        for number in range(len(words) + 1):
            pause = SILENCE_BETWEEN if 0 < number < len(words) else SILENCE_AT_EDGES
            paused: dict[Node, float] = {}
            yield from step(reached, SILENCE, next(places), paused, pause)
            before = {node: share * (1 - pause) for node, share in reached.items()} | paused
            if number == len(words):
                yield from ((node, EDGE, None, share) for node, share in before.items())
                return
            ways = self.pronunciations(words[number])
            end = next(places)
            reached = {}
            for way in ways:
                sources = before
                by = 1 / len(ways)
                for phone in way[:-1]:
                    inside: dict[Node, float] = {}
                    yield from step(sources, phone, next(places), inside, by)
                    sources = inside
                    by = 1.0
                yield from step(sources, way[-1], end, reached, by)

    def _with_topology(self, arcs: list[tuple[Node, Node | None, float]]) -> Graph:
        """Node n becomes state 2n, its phone's first frame, and state 2n + 1, the loop."""
        numbers: dict[Node | None, int] = {(0, self._start): -1, None: -2}
        for _, target, _ in arcs:
            numbers.setdefault(target, len(numbers) - 2)
        pdfs = np.array([self.pdf(*node[1][-2:]) for node in list(numbers)[2:] if node])
        sources, targets = 2 * np.array([(numbers[a], numbers[b]) for a, b, _ in arcs]).T
        weights = np.array([arc[2] for arc in arcs])
        first, last = np.full((2, 2 * len(pdfs)), -np.inf)
        opening = sources < 0
        closing = targets < 0
        starting = opening & ~closing
        ending = closing & ~opening
        inner = ~opening & ~closing
        first[targets[starting]] = weights[starting]
        last[sources[ending]] = last[sources[ending] + 1] = weights[ending] + _STAY
        states = np.arange(len(first))
        return Graph(
            pdfs.repeat(2) + states % 2,
            first,
            last,
            np.concatenate([states, sources[inner], sources[inner] + 1]),
            np.concatenate([states | 1, targets[inner], targets[inner]]),
            np.concatenate([np.zeros(len(states)), weights[inner], weights[inner]]) + _STAY,
        )

    def _following(self, history: History) -> dict[int, float]:
        return self._ngrams.get(history[len(history) - self.order + 1 :], {})

    @property
    def _start(self) -> History:
        """A history is long enough for the n-gram, and for a phone with its left neighbour."""
        return (EDGE,) * max(2, self.order - 1)

    @functools.cached_property
    def _ngrams(self) -> dict[History, dict[int, float]]:
        table: dict[History, dict[int, float]] = defaultdict(dict)
        for *history, phone, weight in self.ngrams:
            table[tuple(map(int, history))][int(phone)] = weight
        return dict(table)

    @functools.cached_property
    def _phone_numbers(self) -> dict[str, int]:
        return {phone: number for number, phone in enumerate(self.phones)}

    @functools.cached_property
    def _biphone_units(self) -> dict[History, int]:
        return {tuple(pair): len(self.phones) + n for n, pair in enumerate(self.biphones)}


def denominator_of(vocabulary: dict[str, Any]) -> Graph:
    """The graph that the run was given, or else the one from its transcripts."""
    if given := vocabulary.get("denominator"):
        return Graph(**{name: np.array(column) for name, column in given.items()})
    return ChainUnits(**vocabulary["units"]).denominator()
