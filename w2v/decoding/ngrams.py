"""A back-off n-gram model as flat arrays, which a compiled search can read."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

NOT_WORDS = ("<unk>", "<s>", "</s>")  # every model's first three words
UNKNOWN, START, END = range(3)
NEVER = -99.0  # ARPA's log10 of zero


class Level(NamedTuple):
    """The n-grams of one order. Each one's history is in the level below."""

    keys: np.ndarray  # ascending: the history's row there, times the number of words, plus the word
    probabilities: np.ndarray  # log10; NaN for what backing off gives
    backoffs: np.ndarray


class Rows(NamedTuple):
    """A row for each n-gram, shortest first. Row 0 is the empty one, and word n has row n + 1."""

    word: np.ndarray  # the last one
    probability: np.ndarray
    backoff: np.ndarray
    suffix: np.ndarray  # the row to back off to
    longer: np.ndarray  # the n-grams that extend row r are those from longer[r] to longer[r + 1]


@dataclass
class NgramModel:
    words: list[str]
    rows: Rows

    @classmethod
    def of(cls, words: list[str], levels: Sequence[Level]) -> "NgramModel":
        size = len(words)
        starts = np.cumsum([0, 1, *(len(level.keys) for level in levels)])
        empty = Level(np.array([-1]), np.zeros(1), np.zeros(1))
        keys, probability, backoff = (
            np.concatenate(columns, dtype=dtype)
            for columns, dtype in zip(zip(empty, *levels, strict=True), "qff", strict=True)
        )
        backoff[starts[-2] :] = 0  # the longest n-grams are no histories
        suffix = np.zeros(len(keys), np.int32)
        for below, start, end in zip(starts[1:], starts[2:], starts[3:], strict=False):
            keys[start:end] += below * size
            # Each n-gram's history backs off until the model has it with the n-gram's word.
            rows = np.arange(start, end)
            history = keys[rows] // size
            paid = np.zeros(len(rows), np.float32)
            while len(rows):
                paid += backoff[history]
                history = suffix[history].astype(np.int64)
                wanted = history * size + keys[rows] % size
                suffix[rows] = keys[:end].searchsorted(wanted)
                found = keys[suffix[rows]] == wanted
                lacks = found & np.isnan(probability[rows])
                probability[rows[lacks]] = paid[lacks] + probability[suffix[rows[lacks]]]
                rows, history, paid = rows[~found], history[~found], paid[~found]
        longer = keys.searchsorted(np.arange(len(keys) + 1) * size).astype(np.int32)
        return cls(
            words, Rows((keys % size).astype(np.int32), probability, backoff, suffix, longer)
        )

    @classmethod
    def of_unigrams(cls, words: list[str], probabilities: Sequence[float]) -> "NgramModel":
        level = Level(np.arange(len(words)), np.array(probabilities, float), np.zeros(len(words)))
        return cls.of(words, [level])

    @classmethod
    def without_words(cls) -> "NgramModel":
        """Every word is <unk>, and costs nothing."""
        return cls.of_unigrams(list(NOT_WORDS), [0, 0, 0])

    @classmethod
    def load(cls, path: Path) -> "NgramModel":
        with np.load(path) as stored:
            words = stored["words"].tobytes().decode().split("\n")
            return cls(words, Rows(*(stored[name] for name in Rows._fields)))

    def save(self, path: Path) -> None:
        words = np.frombuffer("\n".join(self.words).encode(), np.uint8)
        with path.open("wb") as file:
            np.savez(file, words=words, **self.rows._asdict())

    def unigrams(self) -> list[float]:
        return self.rows.probability[1 : len(self.words) + 1].tolist()
