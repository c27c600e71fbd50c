"""Language models in ARPA's text format."""

import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from w2v.errors import require
from w2v.utils.lines import read_lines

NOT_WORDS = ("<s>", "</s>", "<unk>")


class Ngram(NamedTuple):
    words: tuple[str, ...]  # as the file spells them
    probability: float  # log10
    backoff: float


def is_kenlm_binary(file: str) -> bool:
    path = Path(file).expanduser()
    require(path.is_file(), f"lm={file} is not a file. Give an ARPA or KenLM language model.")
    with path.open("rb") as stream:
        return stream.read(8) == b"mmap lm "


def read_arpa(file: str) -> Iterator[Ngram]:
    """Shortest first."""
    require(not is_kenlm_binary(file), f"{file} is a KenLM binary. Give the ARPA file instead.")
    order, started = 0, False
    for line in read_lines(Path(file).expanduser()):
        text = line.text.strip()
        if text == "\\end\\" and order:
            return
        if section := re.fullmatch(r"\\(\d+)-grams:", text):
            order = int(section[1])
        elif order:
            fields = re.split(r"[ \t]+", text)
            try:
                numbers = [float(field) for field in (fields[0], *fields[order + 1 :], 0)]
            except ValueError:
                numbers = []
            if len(numbers) not in (2, 3) or len(fields) <= order or math.isnan(sum(numbers)):
                raise line.error(
                    f"expected a log probability, {order} words and perhaps a back-off"
                )
            yield Ngram(tuple(fields[1 : order + 1]), *(max(-99.0, n) for n in numbers[:2]))
        started |= text == "\\data\\"
        require(
            started or line.number < 100,
            f"{file} is no ARPA or KenLM language model: it has no \\data\\ line.",
        )
    problem = "is cut short: it has no \\end\\" if order else "is no ARPA or KenLM language model"
    require(False, f"{file} {problem}. Give a whole one.")
