"""An n-gram model from sentences, by Chen and Goodman's interpolated modified Kneser-Ney."""

import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from w2v.decoding.ngrams import END, NEVER, NOT_WORDS, START, Level, NgramModel

_PLAIN_DISCOUNTS = (0.5, 1.0, 1.5)  # for text too small or too regular to estimate them from


@dataclass
class _Table:
    """The different n-grams of one order. All arrays are [n-grams]."""

    prefix: np.ndarray  # without the last word: its row in the table of the order below
    suffix: np.ndarray  # without the first word, likewise
    word: np.ndarray  # the last word's number
    count: np.ndarray
    opens: np.ndarray  # whether it starts with <s>


def kneser_ney(sentences: Iterable[list[str]], order: int, least_count: int = 1) -> NgramModel:
    """From order 3 on, n-grams seen under `least_count` times leave their mass to the back-off."""
    numbers = {word: number for number, word in enumerate(NOT_WORDS)}
    text = array.array("i")
    for words in sentences:
        text.extend([START, *(numbers.setdefault(word, len(numbers)) for word in words), END])
    size = len(numbers)
    levels = list(_estimate(_count(np.asarray(text), size, order), size, least_count))
    return NgramModel.of(list(numbers), levels)


def _estimate(tables: list[_Table], size: int, least_count: int) -> Iterator[Level]:
    lower = np.array([1 / (size - 1)])  # the probabilities of the order below; <s> has none
    lower_kept = np.ones(1, bool)
    level = None  # it lacks its back-offs until the next order is estimated
    for order, table in enumerate(tables, 1):
        counts = table.count
        if order < len(tables):  # an n-gram then counts once for each different word before it
            before = np.bincount(tables[order].suffix, minlength=len(counts))
            counts = np.where(table.opens, counts, before)
        counts = np.where(table.word == START, 0, counts)
        kept = table.count >= (least_count if order > 2 else 0)
        discounted = np.where(kept, counts - _discounts(counts)[counts.clip(max=3)], 0.0)
        totals = np.bincount(table.prefix, counts, len(lower)).clip(min=1)
        left = 1 - np.bincount(table.prefix, discounted, len(lower)) / totals
        if level:
            yield level._replace(backoffs=_log10(left[lower_kept]))
        lower = discounted / totals[table.prefix] + left[table.prefix] * lower[table.suffix]
        lower[table.word == START] = 0
        histories = (lower_kept.cumsum() - 1)[table.prefix[kept]]
        keys = histories * size + table.word[kept]
        level = Level(keys, _log10(lower[kept]), np.zeros(len(keys), np.float32))
        lower_kept = kept
    assert level
    yield level


def _count(text: np.ndarray, size: int, order: int) -> list[_Table]:
    words = np.arange(size)
    root = np.zeros(size, np.int64)
    tables = [_Table(root, root, words, np.bincount(text, minlength=size), words == START)]
    ending = text.astype(np.int64)  # the row of the n-gram that ends at each place, or -1
    for _ in range(order - 1):
        places = 1 + np.flatnonzero((ending[:-1] >= 0) & (text[1:] != START))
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


def _log10(values: np.ndarray) -> np.ndarray:
    return np.log10(values.clip(min=10**NEVER)).astype(np.float32)
