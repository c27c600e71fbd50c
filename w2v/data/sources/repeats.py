"""Finding two rows that share a key and disagree, at 24 bytes a row."""

from array import array
from collections.abc import Hashable, Iterable, Iterator

import numpy as np

from w2v.data.sources.list_file import ListFile
from w2v.data.utterance import Utterance
from w2v.utils.lines import Line

SAME_ID = "has the same id as line {}, and differs from it; delete one, or give each its own id"


class Repeats:
    """Rows that are equal pass, because repeating a row is a way to weight it."""

    def __init__(self, file: ListFile, problem: str = SAME_ID) -> None:
        self.file = file
        self.problem = problem  # {} stands for the earlier line's number
        self.seen = array("q")  # for each row: its key's hash, its content's hash, its line
        self.next_check = 1 << 12

    def add(self, line: Line, key: Hashable, content: Hashable) -> None:
        self.seen.extend((hash(key), hash(content), line.number))
        if len(self.seen) > self.next_check:  # so that a long list fails early
            self.next_check *= 8
            self.check()

    def check(self) -> None:
        keys, contents, numbers = np.frombuffer(self.seen, np.int64).reshape(-1, 3).T
        order = keys.argsort(kind="stable")
        clashes = np.flatnonzero((np.diff(keys[order]) == 0) & (np.diff(contents[order]) != 0))
        if len(clashes):
            first = clashes[order[clashes + 1].argmin()]
            earlier, later = numbers[order[first : first + 2]].tolist()
            line = next(line for line in self.file.lines() if line.number >= later)
            raise line.error("this row " + self.problem.replace("{}", str(earlier), 1))


def distinct_ids(file: ListFile, rows: Iterable[tuple[Line, Utterance]]) -> Iterator[Utterance]:
    repeats = Repeats(file)
    for line, row in rows:
        repeats.add(line, row.id, row)
        yield row
    repeats.check()
