"""Turning rows with named cells into utterances, for tables and JSON manifests alike."""

import contextlib
import functools
import logging
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from w2v.data.audio.containers import BadAudio, check_regular, unreadable
from w2v.data.audio.read import Header, read_header
from w2v.data.sources import columns
from w2v.data.sources.layout import CHANNEL, SIDES, UNIT_NAMES, Layout, Record, apparent_unit
from w2v.data.sources.list_file import ListFile
from w2v.data.sources.paths import with_byte_range
from w2v.data.sources.repeats import SAME_ID, Repeats
from w2v.data.utterance import Utterance
from w2v.utils.heartbeat import heartbeat
from w2v.utils.lines import Line, id_from_path

_SHARED_RECORDING = (
    "shares its recording with line {}, and neither has both a start and an end; name their "
    "columns with columns.start= and columns.end=, or give time_unit=none if each row does mean "
    "the whole file"
)


class RecordReader:
    """Call it with each record, and then `finish`. `again` gives the records from the start."""

    def __init__(
        self, file: ListFile, again: Callable[[], Iterator[Record]], decimal_comma: bool = False
    ) -> None:
        self.file = file
        self.again = again
        self.decimal_comma = decimal_comma
        self.layouts: dict[tuple[str, ...], Layout] = {}
        self.described: set[str] = set()
        self.ids = Repeats(file, f"{SAME_ID}, or leave the ids unread, as in columns.ignore=[id]")
        self.recordings = Repeats(file, _SHARED_RECORDING)
        self.header = functools.lru_cache(maxsize=1 << 16)(self._read_header)

    def __call__(self, record: Record) -> Utterance:
        line = record.line
        layout = self.layouts.get(record.names) or self._new_layout(record)
        row = layout.row(record)
        if not (path := row.get("path")):
            raise line.error("the path is empty; fill it in or delete the row")
        if layout.likely_times:
            layout.refuse_unread_times(record)
        offset = 0.0
        duration = None
        channel = None
        problem = None
        try:
            if layout.units:
                offset, duration = self._segment(line, row, layout)
            if row.get("channel"):
                channel = self._channel(line, row, layout)
        except BadAudio as error:
            problem = str(error)
        if not (name := row.get("id")):
            name = id_from_path(path, offset or None)
            if row.get("channel") and self._channels.shared:
                name += f"-{row['channel']}"
        label = row.get("label") or None
        speaker = row.get("speaker") or None
        utterance = Utterance(
            name, path, row.get("text"), offset, duration, channel, None, label, speaker, problem
        )
        if row.get("id"):
            self.ids.add(line, name, utterance)
        bounded = "start" in layout.units and duration is not None
        if not (bounded or problem or self.file.config.time_unit == "none"):
            # Rows that differ in nothing but their ids only repeat the recording.
            others = [record.cells[i] for i in layout.telling if i < len(record.cells)]
            self.recordings.add(line, (path, channel), (utterance.text, label, speaker, *others))
        return with_byte_range(utterance, named=bool(row.get("id")))

    def finish(self) -> None:
        self.recordings.check()
        self.ids.check()

    def _new_layout(self, record: Record) -> Layout:
        layout = Layout(self.file, record)
        if not self.layouts and layout.unexplained:
            self.recordings.problem += f" (not read: {layout.listed(layout.unexplained)})"
        # The keys of a JSON manifest can differ from row to row. Only new ones are news.
        if not set(record.names) <= self.described:
            layout.describe()
            self._warn_of_unread_channel(layout, record)
            self.described.update(record.names)
        if len(self.layouts) > 1000:
            self.layouts.popitem()
        self.layouts[record.names] = layout
        return layout

    def _warn_of_unread_channel(self, layout: Layout, record: Record) -> None:
        position = layout.likely_channel(record)
        path = layout.row(record).get("path")
        with contextlib.suppress(BadAudio):  # the scan reports it
            if position is not None and path and self.header(path).channels > 1:
                name = layout.name(position)
                self.file.say(
                    f": the channels of {path} are mixed down, and {name} "
                    f"({record.cells[position][:20]!r}) is not read. If it picks one, as a number, "
                    f"A, B, left or right, give columns.channel={name}; if not, give "
                    f"columns.ignore=[{name}].",
                    logging.WARNING,
                )

    def _segment(
        self, line: Line, row: dict[str, str], layout: Layout
    ) -> tuple[float, float | None]:
        def seconds(field: str, name: str) -> float:
            unit = layout.units[field]
            if unit == "s":
                return line.seconds(row[field], name, self.decimal_comma)
            count = line.amount(row[field], name, UNIT_NAMES[unit])
            return count / (1000 if unit == "ms" else self.header(row["path"]).rate)

        offset = seconds("start", "the offset") if row.get("start") else 0.0
        if not row.get("end"):
            return offset, seconds("duration", "the duration") if row.get("duration") else None
        guessed = self.file.config.time_unit == "auto" and layout.units["end"] == "s"
        if guessed and layout.units.get("duration") == "s" and (unit := apparent_unit(row)) != "s":
            raise line.error(
                f"beside its duration, the start and end look like {UNIT_NAMES[unit]}; "
                f"say so with time_unit={unit}, or give time_unit=s"
            )
        return offset, max(0.0, seconds("end", "the end") - offset)

    def _channel(self, line: Line, row: dict[str, str], layout: Layout) -> int | None:
        value = row["channel"].lower()
        available = self.header(row["path"]).channels
        if available == 1:  # the column then says which side the file was taken from
            return None
        name = layout.name(layout.columns["channel"])
        mixing = f"columns.ignore=[{name}] mixes the channels down"
        if not CHANNEL.fullmatch(value):
            raise line.error(f"a channel is a number, A, B, left or right, not {value!r}; {mixing}")
        if value in SIDES:
            return SIDES[value]
        numbers = _channel_numbers(value)
        if not numbers or len(numbers) == available:
            return None
        if len(numbers) > 1:
            raise line.error(f"a row can have one channel or all of them; {mixing}")
        first = 0 if name == "channel_selector" else self.file.config.first_channel
        if first is None and not self._channels.has_zero:
            raise line.error(
                f"channel {value} is ambiguous, as no row has channel 0; give first_channel=0 or "
                f"first_channel=1, or {mixing}"
            )
        if (channel := numbers.pop() - (first or 0)) < 0:
            raise line.error("there is no channel 0 with first_channel=1; give first_channel=0")
        return channel

    @functools.cached_property
    def _channels(self) -> "_ChannelUse":
        """Takes a pass over the list, so only a list with channels pays for it."""
        layout_of = functools.lru_cache(maxsize=1000)(
            lambda names: columns.find_columns(names, self.file.config.columns)
        )
        sides: dict[int, str] = {}
        shared = has_zero = False
        for _, names, cells, _ in self.again():
            row = {field: cells[i] for field, i in layout_of(names).items() if i < len(cells)}
            if value := row.get("channel"):
                shared |= sides.setdefault(hash(row.get("path")), value) != value
                has_zero |= bool(CHANNEL.fullmatch(value)) and _channel_numbers(value) == {0}
        return _ChannelUse(shared, has_zero)

    def _read_header(self, listed: str) -> Header:
        heartbeat()
        try:
            row = with_byte_range(Utterance("", listed))
            path, status = self.file.roots.locate(row.path)
            check_regular(status.st_mode)
            return read_header(path, row.member)
        except OSError as error:
            raise unreadable(error) from error


def _channel_numbers(value: str) -> set[int]:
    return {int(number) for number in re.findall(r"\d{1,9}", value.removesuffix(".0"))}


class _ChannelUse(NamedTuple):
    shared: bool  # a recording is listed with two channels, so ids need the channel too
    has_zero: bool
