"""What is read from each column of a table, in which unit, and what is left unread."""

import logging
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from w2v.data.sources import columns
from w2v.data.sources.list_file import ListFile
from w2v.utils.lines import Line

_TIME_FIELDS = ("start", "end", "duration")
_TIME = re.compile(r"[\d.,:]*[1-9][\d.,:]*(e[-+]?\d+)? ?[a-z]{0,4}", re.I)
SIDES = {"a": 0, "b": 1, "l": 0, "r": 1, "left": 0, "right": 1}
_NUMBERED = r"(?:(?:ch|chan|channel)[ _-]?)?[0-9]{1,3}(?:\.0)?"  # pandas writes 1.0
CHANNEL = re.compile(rf"{'|'.join(SIDES)}|average|{_NUMBERED}|\[[0-9, ]{{1,999}}\]|", re.I)
_CHANNEL_NAME = re.compile(
    r"(audio_)?(ch|chan|channel|side|track)(_?(id|idx|index|no|num|number))?"
)
_SPEECHBRAIN = {"id", "duration", "wav", "start", "stop"}
UNIT_NAMES = {"s": "seconds", "ms": "milliseconds", "samples": "samples"}


class Record(NamedTuple):
    line: Line
    names: tuple[str, ...]
    cells: list[str]  # a table's row may have fewer than there are names
    usual: Mapping[str, str] = columns.USUAL_NAMES


class Layout:
    """How records with one set of names are read. Says what it uses and what it ignores."""

    def __init__(self, file: ListFile, first: Record) -> None:
        self.file = file
        self.names = first.names
        self.columns = columns.find_columns(first.names, file.config.columns, first.usual)
        self._drop_unusable(self.row(first))
        self.units = {
            field: self._unit(self.names[position], self.row(first))
            for field, position in self.columns.items()
            if field in _TIME_FIELDS
        }
        self.unused = [i for i in range(len(self.names)) if i not in self.columns.values()]
        ignored = columns.ignored_names(file.config.columns)
        self.unexplained = [i for i in self.unused if self.name(i) not in ignored]
        # An id, or the unnamed index that pandas writes, differs even between equal rows.
        self.telling = [i for i in self.unexplained if self.names[i] not in ("", "id")]
        self.likely_times = self._likely_times()

    def row(self, record: Record) -> dict[str, str]:
        cells = record.cells
        return {field: cells[i] for field, i in self.columns.items() if i < len(cells)}

    def likely_channel(self, record: Record) -> int | None:
        """An unused column that may pick a channel. It is never acted on."""
        if "channel" in self.columns:
            return None
        named = (i for i in self.unexplained if _CHANNEL_NAME.fullmatch(self.name(i)))
        return next((i for i in named if i < len(record.cells) and record.cells[i]), None)

    def name(self, position: int) -> str:
        return columns.typeable(self.names[position]) or f"column {position + 1}"

    def describe(self) -> None:
        used = [
            self.name(position)
            + (f" as the {field}" if self.name(position) != field else "")
            + (f" in {UNIT_NAMES[self.units[field]]}" if field in self.units else "")
            for field, position in self.columns.items()
        ]
        if self.unused or self.units:
            ignored = f"; ignoring {self.listed(self.unused)}" if self.unused else ""
            settings = (
                "columns.FIELD= and time_unit= decide" if self.units else "see columns.FIELD="
            )
            self.file.say(f": reading {', '.join(used)}{ignored} ({settings})")
        present = {self.name(position) for position in range(len(self.names))}
        for field in columns.USUAL_NAMES:
            name = getattr(self.file.config.columns, field)
            if name is not None and columns.typeable(name) not in present:
                problem = f": columns.{field}={name} does not apply where there is no such column"
                self.file.say(problem, logging.WARNING)

    def listed(self, positions: Sequence[int]) -> str:
        more = f" and {len(positions) - 50} more" if len(positions) > 50 else ""
        return ", ".join(self.name(position)[:60] for position in positions[:50]) + more

    def refuse_unread_times(self, record: Record) -> None:
        cells = record.cells
        # A duration alone is no sign of segments.
        signs = (i for i, field in self.likely_times.items() if field != "duration" or self.units)
        if any(i < len(cells) and _TIME.fullmatch(cells[i]) for i in signs):
            by_field = {field: i for i, field in reversed(self.likely_times.items())}
            settings = [
                f"columns.{f}={self.name(by_field[f])}" for f in _TIME_FIELDS if f in by_field
            ]
            names = self.listed(list(self.likely_times))
            raise record.line.error(
                f"what is under {names} looks like a segment's times, and would be ignored; give "
                f"{' '.join(settings)} to read it, with time_unit=ms or time_unit=samples if need "
                f"be, or columns.ignore=[{names.replace(', ', ',')}] to leave it out"
            )

    def _drop_unusable(self, first: dict[str, str]) -> None:
        config = self.file.config
        is_stop = "end" in self.columns and self.names[self.columns["end"]] == "stop"
        if is_stop and "start" not in self.columns and config.columns.end is None:
            del self.columns["end"]  # alone, it may as well be a flag
        # Without a start, a duration only describes the file, and the decoded length is better.
        if config.time_unit == "none" or not self.columns.keys() & {"start", "end"}:
            for field in _TIME_FIELDS:
                self.columns.pop(field, None)
        # Under this name, tables also keep a broadcaster, or "stereo".
        if config.columns.channel is None and not CHANNEL.fullmatch(first.get("channel", "")):
            del self.columns["channel"]

    def _unit(self, name: str, first: dict[str, str]) -> str:
        if stated := columns.stated_unit(name):
            return stated
        if self.file.config.time_unit != "auto":
            return self.file.config.time_unit
        # SpeechBrain's start and stop count samples, beside a duration in seconds.
        if name in ("start", "stop") and set(self.names) >= _SPEECHBRAIN:
            return "samples" if apparent_unit(first) == "samples" else "s"
        return "s"

    def _likely_times(self) -> dict[int, str]:
        """Unused columns that may give an edge of the segment which no used column gives."""
        if self.file.config.time_unit == "none":
            return {}
        likely = {
            i: field for i in self.unexplained if (field := columns.likely_time(self.names[i]))
        }
        lacking = set() if "start" in self.columns else {"start"}
        if not self.columns.keys() & {"end", "duration"}:
            lacking.add("end")
            if "start" in self.columns or "start" in likely.values():
                lacking.add("duration")
        return {i: field for i, field in likely.items() if field in lacking}


def apparent_unit(row: Mapping[str, str]) -> str:
    """The unit of start and end, if the duration beside them is in seconds."""
    try:
        ratio = (float(row["end"]) - float(row.get("start") or 0)) / float(row["duration"])
    except (KeyError, ValueError, ZeroDivisionError):
        return "s"
    return "ms" if 950 < ratio < 1050 else "samples" if ratio > 200 else "s"
