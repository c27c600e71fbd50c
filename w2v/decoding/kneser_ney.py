"""An n-gram model from sentences, by Chen and Goodman's interpolated modified Kneser-Ney."""

import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from w2v.decoding.arpa import END, NEVER, START, UNKNOWN, Ngram

_UNKNOWN, _START, _END = range(3)  # the first words' numbers
_PLAIN_DISCOUNTS = (0.5, 1.0, 1.5)  # for text too small or too regular to estimate them from
_BLOCK = 100_000  # n-grams turned into Python's objects at once


@dataclass
class _Table:
    """The different n-grams of one order. All arrays are [n-grams]."""

    prefix: np.ndarray  # without the last word: its row in the table of the order below
    suffix: np.ndarray  # without the first word, likewise
    word: np.ndarray  # the last word's number
    count: np.ndarray
    opens: np.ndarray  # whether it starts with <s>


class KneserNey:
    """From order 3 on, n-grams seen under `least_count` times leave their mass to the back-off."""

    def __init__(self, sentences: Iterable[list[str]], order: int, least_count: int = 1) -> None:
        numbers = {UNKNOWN: _UNKNOWN, START: _START, END: _END}
        text = array.array("i")
        for words in sentences:
            text.extend([_START, *(numbers.setdefault(w, len(numbers)) for w in words), _END])
        self._names = np.array(list(numbers), dtype=object)
        self._tables = _count(np.frombuffer(text, np.intc), len(numbers), order)
        self._kept = [
            table.count >= (least_count if n > 2 else 0) for n, table in enumerate(self._tables, 1)
        ]
        self._probabilities, self._backoffs = self._estimate()

    @property
    def counts(self) -> list[int]:
        return [int(kept.sum()) for kept in self._kept]

    def ngrams(self) -> Iterator[Ngram]:
        """Shortest first."""
        for level, kept in enumerate(self._kept):
            all_rows = np.flatnonzero(kept)
            for start in range(0, len(all_rows), _BLOCK):
                rows = all_rows[start : start + _BLOCK]
                probabilities = _log10(self._probabilities[level][rows])
                backoffs = _log10(self._backoffs[level][rows])
                columns = []
                for table in self._tables[level::-1]:
                    columns.append(self._names[table.word[rows]].tolist())
                    rows = table.prefix[rows]
                yield from map(Ngram, zip(*columns[::-1], strict=True), probabilities, backoffs)

    def _estimate(self) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """For each order, each n-gram's probability, and its back-off weight as a history."""
        lower = np.array([1 / (len(self._names) - 1)])  # uniform over all words but <s>
        probabilities = []
        backoffs = []
        for level, (table, kept) in enumerate(zip(self._tables, self._kept, strict=True)):
            counts = self._adjusted_counts(level)
            discounts: np.ndarray = _discounts(counts)[counts.clip(max=3)]
            discounted = np.where(kept, counts - discounts, 0.0)
            totals = np.bincount(table.prefix, counts, len(lower)).clip(min=1)
            left = 1 - np.bincount(table.prefix, discounted, len(lower)) / totals
            lower = discounted / totals[table.prefix] + left[table.prefix] * lower[table.suffix]
            probabilities.append(lower)
            backoffs.append(left)
        probabilities[0][_START] = 0
        return probabilities, [*backoffs[1:], np.ones_like(lower)]

    def _adjusted_counts(self, level: int) -> np.ndarray:
        """Below the highest order, an n-gram counts once for each different word before it."""
        table = self._tables[level]
        counts = table.count
        if level + 1 < len(self._tables):
            before = np.bincount(self._tables[level + 1].suffix, minlength=len(counts))
            counts = np.where(table.opens, counts, before)
        return np.where(table.word == _START, 0, counts)


def _count(text: np.ndarray, size: int, order: int) -> list[_Table]:
    words = np.arange(size)
    root = np.zeros(size, np.int64)
    tables = [_Table(root, root, words, np.bincount(text, minlength=size), words == _START)]
    ending = text.astype(np.int64)  # the row of the n-gram that ends at each place, or -1
    for _ in range(order - 1):
        places = 1 + np.flatnonzero((ending[:-1] >= 0) & (text[1:] != _START))
        grown: np.ndarray = ending[places - 1] * size + text[places]  # a prefix's row and a word
        keys, first, rows, counts = np.unique(
            grown, return_index=True, return_inverse=True, return_counts=True
        )
        prefix, word = np.divmod(keys, size)
        first_places: np.ndarray = places[first]
        tables.append(_Table(prefix, ending[first_places], word, counts, tables[-1].opens[prefix]))
        ending = np.full(len(text), -1)
        ending[places] = rows
    return tables


def _discounts(counts: np.ndarray) -> np.ndarray:
    """For counts of 0, 1, 2, and 3 or more."""
    seen = np.bincount(counts.clip(max=5), minlength=5)[1:5]  # n-grams seen 1 to 4 times
    if seen.all():
        times = np.arange(1, 4)
        discounts = times - (times + 1) * seen[0] / (seen[0] + 2 * seen[1]) * seen[1:] / seen[:3]
        if (discounts > 0).all():
            return np.array([0, *discounts])
    return np.array([0, *_PLAIN_DISCOUNTS])


def _log10(values: np.ndarray) -> list[float]:
    return np.log10(values.clip(min=10**NEVER)).tolist()
