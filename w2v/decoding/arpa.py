"""Language models in ARPA's text format."""

import itertools
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from w2v.errors import W2VError
from w2v.utils.lines import Line, read_lines

START, END, UNKNOWN = NOT_WORDS = ("<s>", "</s>", "<unk>")
NEVER = -99.0  # ARPA's log10 of zero
HIGHEST_ORDER = 20
_PREAMBLE_LINES = 100
_SECTION = re.compile(r"\\([1-9]\d?)-grams:", re.ASCII)
_COUNT = re.compile(r"ngram\s+\d+\s*=\s*(\d{1,18})", re.ASCII)


class Ngram(NamedTuple):
    words: tuple[str, ...]  # as the file spells them
    probability: float  # log10
    backoff: float


def looks_like_arpa(path: Path, encoding: str | None = None) -> bool:
    """True for a damaged ARPA file too, so that it is not taken for sentences."""
    texts = (line.text.strip() for line in _first_lines(path, encoding))
    return ".arpa" in path.suffixes or any(
        text == "\\data\\" or _SECTION.fullmatch(text) for text in texts
    )


def declared_size(path: Path, encoding: str | None = None) -> int:
    """The number of n-grams that the header promises."""
    counts = (_COUNT.fullmatch(line.text.strip()) for line in _first_lines(path, encoding))
    return sum(int(count[1]) for count in counts if count)


def read_arpa(file: str | Path, encoding: str | None = None) -> Iterator[Ngram]:
    """Shortest first. A log probability above 0, which IRSTLM's rounding gives, becomes 0."""
    order = 0
    started = False
    for line in read_lines(Path(file).expanduser(), encoding=encoding):
        text = line.text.strip(" \t")
        if text == "\\end\\" and order:
            return
        if section := _SECTION.fullmatch(text):
            if not order < int(section[1]) <= HIGHEST_ORDER:
                raise line.error(f"the sections must rise from 1-grams, to {HIGHEST_ORDER} at most")
            order = int(section[1])
        elif order:
            yield _ngram(line, re.split(r"[ \t]+", text), order)
        started |= text == "\\data\\"
        if not started and line.number >= _PREAMBLE_LINES:
            raise W2VError(f"{file} is no ARPA or KenLM language model: it has no \\data\\ line.")
    problem = "is cut short: it has no \\end\\" if order else "is no ARPA or KenLM language model"
    raise W2VError(f"{file} {problem}. Give a whole one.")


def read_unigrams(path: Path, encoding: str | None = None) -> list[str]:
    unigrams = itertools.takewhile(lambda ngram: len(ngram.words) == 1, read_arpa(path, encoding))
    return [ngram.words[0] for ngram in unigrams]


def write_arpa(path: Path, counts: Sequence[int], ngrams: Iterable[Ngram]) -> None:
    """In the one layout that KenLM takes. The n-grams come shortest first."""
    ngrams = iter(ngrams)
    with path.open("w", encoding="utf-8", newline="\n") as out:
        out.write("\\data\\\n")
        out.writelines(f"ngram {order}={count}\n" for order, count in enumerate(counts, 1))
        for order, count in enumerate(counts, 1):
            out.write(f"\n\\{order}-grams:\n")
            for words, probability, backoff in itertools.islice(ngrams, count):
                ending = f"\t{backoff:.7g}\n" if backoff and order < len(counts) else "\n"
                out.write(f"{probability:.7g}\t{' '.join(words)}{ending}")
        out.write("\n\\end\\\n")


def _ngram(line: Line, fields: list[str], order: int) -> Ngram:
    try:
        probability, backoff, *more = map(float, (fields[0], *fields[order + 1 :], "0"))
        valid = len(more) < 2 and len(fields) > order and not math.isnan(probability + backoff)
    except ValueError:
        valid = False
    if not valid or max(probability, backoff) > -NEVER:
        raise line.error(f"expected a log probability, a {order}-gram and perhaps a back-off")
    words = tuple(fields[1 : order + 1])
    return Ngram(words, min(0.0, max(NEVER, probability)), max(NEVER, backoff))


def _first_lines(path: Path, encoding: str | None) -> Iterator[Line]:
    return itertools.islice(read_lines(path, encoding=encoding), _PREAMBLE_LINES)
