"""A list that is being read: its lines, its settings, and the check for rows that conflict."""

import logging
import re
from array import array
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from w2v.data.audio.recording import AUDIO_SUFFIXES
from w2v.data.sources.config import SourceConfig
from w2v.data.sources.paths import Roots
from w2v.data.utterance import Utterance
from w2v.errors import W2VError
from w2v.utils.lines import Line, is_comment, read_lines
from w2v.utils.places import Place

logger = logging.getLogger(__name__)

SUFFIX = "(?i:" + "|".join(re.escape(suffix) for suffix in sorted(AUDIO_SUFFIXES)) + ")"
NAMES_AUDIO = re.compile(rf"{SUFFIX}(?![\w/.-])")
SAME_ID = "has the same id as {}, and differs from it; delete one, or give each its own id"
_MOST_MESSAGES = 20  # logged about one list, at each level


@dataclass
class ListFile:
    """What every format's reader is given."""

    path: Place
    config: SourceConfig
    roots: Roots = field(default_factory=Roots)  # where the list's paths may lead
    preamble: int = 0  # how many lines lie above the header or the first row
    _said: dict[int, set[str]] = field(default_factory=dict)  # by level

    def beside(self, name: str) -> "ListFile":
        return replace(self, path=self.path.with_name(name), preamble=0)

    def lines(self, keep_blank: bool = False) -> Iterator[Line]:
        """The lines after the preamble."""
        lines = read_lines(self.path, keep_blank, self.config.encoding)
        return (line for line in lines if line.number > self.preamble)

    def content(self) -> Iterator[Line]:
        """The lines after the preamble, without comments."""
        for line in self.lines():
            if "#" in line.text and is_comment(line):
                self.skip(line)
            else:
                yield line

    def skip(self, line: Line) -> None:
        """Report a title or a comment, with a warning if it may have been meant as a row."""
        kind = "comment" if is_comment(line) else "title"
        level = logging.WARNING if NAMES_AUDIO.search(line.text) else logging.INFO
        self.say(f"line {line.number} is skipped as a {kind}: {line.text[:100]!r}", level)

    def say(self, message: str, level: int = logging.INFO) -> None:
        """Log the message once, however many times the list is read."""
        said = self._said.setdefault(level, set())
        if message not in said and len(said) < _MOST_MESSAGES:
            said.add(message)
            logger.log(level, f"{self.path}: {message}")

    def say_times_are_seconds(self, tool: str) -> None:
        if (unit := self.config.time_unit) not in ("auto", "s"):
            self.say(f"{tool}'s times are seconds, so time_unit={unit} does not apply to it.")


class Repeats:
    """Finds two rows that share a key and differ, at a cost of 24 bytes a row.

    Rows that are equal pass, because repeating a row is a way to give it more weight.
    """

    def __init__(self, problem: str = SAME_ID) -> None:
        self.problem = problem  # {} stands for the earlier line
        self._seen = array("q")  # for each row: its key's hash, its content's hash, its number
        self._next_check = 1 << 12
        self._latest: Line | None = None

    def add(self, line: Line, key: Hashable, content: Hashable) -> None:
        self._latest = line
        self._seen.extend((hash(key), hash(content), line.number))
        if len(self._seen) > self._next_check:  # so that a long list fails early
            self._next_check *= 8
            self.check()

    def check(self) -> None:
        keys, contents, numbers = np.frombuffer(self._seen, np.int64).reshape(-1, 3).T
        order: np.ndarray = keys.argsort(kind="stable")
        same_key: np.ndarray = np.diff(keys[order]) == 0
        other_content: np.ndarray = np.diff(contents[order]) != 0
        clashes = np.flatnonzero(same_key & other_content)
        if len(clashes) and (line := self._latest):
            later_rows: np.ndarray = order[clashes + 1]
            first = int(clashes[later_rows.argmin()])
            earlier, later = numbers[order[first : first + 2]].tolist()
            problem = self.problem.replace("{}", f"{line.unit} {earlier}", 1)
            raise W2VError(f"{line.file}, {line.unit} {later}: this row {problem}.")


def distinct_ids(rows: Iterable[tuple[Line, Utterance]]) -> Iterator[Utterance]:
    repeats = Repeats()
    for line, row in rows:
        repeats.add(line, row.id, row)
        yield row
    repeats.check()
