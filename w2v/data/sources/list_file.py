"""A list being read: its lines, its settings, where its audio lies, and what was said about it."""

import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from w2v.data.audio.containers import AUDIO_SUFFIXES
from w2v.data.source import SourceConfig
from w2v.data.sources.paths import Roots
from w2v.utils.lines import Line, is_comment, read_lines
from w2v.utils.places import Place

logger = logging.getLogger(__name__)

SUFFIX = "(?i:" + "|".join(re.escape(suffix) for suffix in sorted(AUDIO_SUFFIXES)) + ")"
NAMES_AUDIO = re.compile(rf"{SUFFIX}(?![\w/.-])")


@dataclass
class ListFile:
    path: Place
    config: SourceConfig
    roots: Roots
    preamble: int = 0  # the number of the last line of the title, root or header
    quiet: bool = False
    _said: set[str] = field(default_factory=set)

    def beside(self, name: str) -> "ListFile":
        return replace(self, path=self.path.with_name(name), preamble=0)

    def lines(self, keep_blank: bool = False) -> Iterator[Line]:
        return read_lines(self.path, keep_blank, self.config.encoding)

    def content(self) -> Iterator[Line]:
        """The lines after the preamble, without comments."""
        comments = Comments(self)
        for line in self.lines():
            if "#" in line.text and self.is_comment(line):
                comments.add(line)
            elif line.number > self.preamble:
                yield line
        comments.report()

    def is_comment(self, line: Line) -> bool:
        """A line that starts with the name of an audio file that exists is a row, # or not."""
        if not is_comment(line):
            return False
        named = NAMES_AUDIO.search(line.text)
        return not (named and self.roots.has(line.text[: named.end()].strip()))

    def say(self, message: str, level: int = logging.INFO) -> None:
        """Once, however many times the list is read."""
        message = f"{self.path}{message}"
        if not self.quiet and message not in self._said:
            self._said.add(message)
            logger.log(level, message)

    def skip_title(self, line: Line) -> None:
        self.say(f", line {line.number}, is skipped as a title: {line.text[:100]!r}")

    def keep_seconds(self, tool: str) -> None:
        if self.config.time_unit not in ("auto", "s"):
            unit = self.config.time_unit
            self.say(f": {tool}'s times are seconds, so time_unit={unit} does not apply to it.")


class Comments:
    """Skipped lines, reported with the one that looks most like a row."""

    def __init__(self, file: ListFile) -> None:
        self.file = file
        self.count = 0
        self.first: Line | None = None
        self.naming_audio: Line | None = None

    def add(self, line: Line) -> None:
        self.count += 1
        self.first = self.first or line
        if not self.naming_audio and NAMES_AUDIO.search(line.text):
            self.naming_audio = line

    def report(self) -> None:
        if line := self.naming_audio or self.first:
            which = "is skipped as a comment"
            if self.count > 1:
                which = f"is one of {self.count} that are skipped as comments"
            level = logging.WARNING if self.naming_audio else logging.INFO
            self.file.say(f", line {line.number}, {which}: {line.text[:100]!r}", level)
