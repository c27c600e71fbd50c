"""Language models in ARPA's text format."""

import array
import itertools
import logging
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from w2v.decoding.ngrams import NEVER, NOT_WORDS, Level, NgramModel
from w2v.errors import W2VError, require
from w2v.utils.lines import Line, read_lines

logger = logging.getLogger(__name__)

_HIGHEST_ORDER = 20  # far above any real model's
_PREAMBLE_LINES = 100  # that may come before \data\, as some toolkits write a comment
_SECTION = re.compile(r"\\([1-9]\d?)-grams:", re.ASCII)
_COUNT = re.compile(r"ngram\s+\d+\s*=\s*(\d{1,18})", re.ASCII)
_FIELD = re.compile(r"[^ \t]+")  # any other space may be part of a word


class Ngram(NamedTuple):
    words: tuple[str, ...]
    probability: float  # log10
    backoff: float


def looks_like_arpa(path: Path, encoding: str | None = None) -> bool:
    """True for a damaged ARPA file too, so that it is not taken for sentences."""
    texts = (line.text.strip() for line in _first_lines(path, encoding))
    return ".arpa" in path.suffixes or any(
        text == "\\data\\" or _SECTION.fullmatch(text) for text in texts
    )


def read_arpa(path: Path, encoding: str | None = None) -> NgramModel:
    """Of an n-gram that is listed twice, the likelier stays."""
    numbers = {word: number for number, word in enumerate(NOT_WORDS)}
    # By order: the words of all its n-grams, and each n-gram's probability and back-off.
    spelt = [array.array("i", numbers.values())]
    scores = [array.array("f", [NEVER, 0] * len(numbers))]
    for line, (words, probability, backoff) in _ngrams(path, encoding):
        while len(spelt) < len(words):
            spelt.append(array.array("i"))
            scores.append(array.array("f"))
        if len(words) == 1:
            word = words[0].lower() if words[0].lower() in NOT_WORDS else words[0]
            numbers.setdefault(word, len(numbers))
        for word in words:
            if word not in numbers and word.lower() not in NOT_WORDS:
                raise line.error(f"{word!r} has no 1-gram. Mend the line, or build the model again")
            spelt[-1].append(numbers[word if word in numbers else word.lower()])
        scores[-1].extend((probability, backoff))
    require(len(numbers) > len(NOT_WORDS), f"{path} has no words. Give a whole language model.")
    count = sum(map(len, scores)) // 2 - len(NOT_WORDS)
    header = (_COUNT.fullmatch(line.text.strip()) for line in _first_lines(path, encoding))
    if count < (declared := sum(int(match[1]) for match in header if match)):
        logger.warning(f"{path} has {count:,} of the {declared:,} n-grams that its header counts.")
    tables = [np.asarray(words).reshape(-1, order) for order, words in enumerate(spelt, 1)]
    return NgramModel.of(list(numbers), list(_levels(tables, scores, len(numbers))))


def _levels(tables: list[np.ndarray], scores: list[array.array], size: int) -> Iterator[Level]:
    """Pruning may have dropped an n-gram that begins a longer one. It gets a row all the same."""
    histories = [np.zeros(len(table), np.int64) for table in tables]
    for level, values in enumerate(scores):
        pairs = zip(histories, tables[level:], strict=True)
        begun = [history * size + table[:, level] for history, table in pairs]
        keys = np.unique(np.concatenate(begun))
        rows, *histories = (np.searchsorted(keys, wanted) for wanted in begun)
        listed = np.asarray(values).reshape(-1, 2)
        likeliest_last = listed[:, 0].argsort(kind="stable")
        filled = np.tile(np.array([math.nan, 0], np.float32), (len(keys), 1))
        filled[rows[likeliest_last]] = listed[likeliest_last]
        yield Level(keys, *filled.T)


def _ngrams(path: Path, encoding: str | None) -> Iterator[tuple[Line, Ngram]]:
    order = 0
    started = False
    unread = None  # a line waits for the next, because the last one of a cut file is no n-gram
    for line in read_lines(path, encoding=encoding):
        if unread:
            yield unread, _ngram(unread, order)
            unread = None
        text = line.text.strip(" \t")
        if text == "\\end\\" and order:
            return
        if section := _SECTION.fullmatch(text):
            if not order < int(section[1]) <= _HIGHEST_ORDER:
                raise line.error(
                    f"the sections must rise from 1-grams, to {_HIGHEST_ORDER} at most"
                )
            order = int(section[1])
        elif order:
            unread = line
        started |= text == "\\data\\"
        if not started and line.number >= _PREAMBLE_LINES:
            raise W2VError(f"{path} is no ARPA or KenLM language model: it has no \\data\\ line.")
    problem = "is cut short: it has no \\end\\" if order else "is no ARPA or KenLM language model"
    raise W2VError(f"{path} {problem}. Give a whole one.")


def _ngram(line: Line, order: int) -> Ngram:
    """A log probability just above 0, which IRSTLM's rounding gives, becomes 0."""
    fields = _FIELD.findall(line.text)
    try:
        probability, backoff, *more = map(float, (fields[0], *fields[order + 1 :], "0"))
        valid = len(more) < 2 and len(fields) > order and not math.isnan(probability + backoff)
    except ValueError:
        valid = False
    if not valid or probability > 0.01 or backoff > -NEVER:
        raise line.error(f"expected a log probability, a {order}-gram and perhaps a back-off")
    words = tuple(fields[1 : order + 1])
    return Ngram(words, min(0.0, max(NEVER, probability)), max(NEVER, backoff))


def _first_lines(path: Path, encoding: str | None) -> Iterator[Line]:
    return itertools.islice(read_lines(path, encoding=encoding), _PREAMBLE_LINES)
