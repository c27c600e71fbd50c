"""From records with named cells to utterances, for tables and JSON manifests alike.

`columns` says which cell gives which field. No audio is opened here: `data.scan` does that next.
"""

import functools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from w2v.data.audio.recording import Header
from w2v.data.sources.columns import UNIT_NAMES, USUAL_NAMES, ColumnFinder, Columns, span_per_second
from w2v.data.sources.config import SourceConfig
from w2v.data.sources.list_file import SAME_ID, ListFile, Repeats
from w2v.data.sources.paths import with_byte_range
from w2v.data.utterance import Utterance
from w2v.errors import suggest
from w2v.utils.lines import Line, id_from_path, start_suffix

_TIME = re.compile(r"[\d.,:]*[1-9][\d.,:]*(e[-+]?\d+)? ?[a-z]{0,4}", re.I)
_TIME_NAMES = {"start": "the offset", "end": "the end", "duration": "the duration"}
_SIDES = {"a": 0, "b": 1, "l": 0, "r": 1, "left": 0, "right": 1}
_NUMBERED = r"(?:(?:ch|chan|channel)[ _-]?)?[0-9]{1,3}(?:\.0)?"  # pandas writes 1.0
_CHANNEL = re.compile(rf"{'|'.join(_SIDES)}|average|{_NUMBERED}|\[[0-9, ]{{1,999}}\]", re.I)
_NOT_SECONDS = 200  # a span per second of duration; milliseconds give 1,000, and samples more
_SHARED_RECORDING = (
    "shares its recording with {}, and neither has both a start and an end; name their columns "
    "with columns.start= and columns.end=, or give time_unit=none if each row does mean the whole "
    "file"
)


class Record(NamedTuple):
    """One row of a table or one JSON object, with a name for each cell."""

    line: Line
    names: tuple[str, ...]
    cells: list[str]
    usual: Mapping[str, str] = USUAL_NAMES  # the names that each field has in this kind of list
    values: Sequence[object] = ()  # in JSON, what the cells were before they became text
    decimal_comma: bool = False  # 1,234 is known to be a fraction, and not over a thousand


class Draft(Protocol):
    """A row that the scan's workers complete, once they have found its recording."""

    @property
    def utterance(self) -> Utterance: ...

    def complete(self, header: Header) -> Utterance: ...


Listed = Utterance | Draft  # what the reader of a list or a folder yields
_Times = dict[str, tuple[float, str]]  # an amount and its unit, for "start", "end" or "duration"


def utterance_of(listed: Listed) -> Utterance:
    return listed if isinstance(listed, Utterance) else listed.utterance


def read_records(
    file: ListFile, records: Iterable[Record], read_again: Callable[[], Iterable[Record]]
) -> Iterator[Listed]:
    """The rows of a list. The list is refused if it could mean other audio than would be read.

    `read_again` gives the records from the start. Only a list with channels needs that.
    """
    finder = ColumnFinder(file.config, file.say)

    def all_fields() -> Iterator[dict[str, str]]:
        for record in read_again():
            yield finder.columns(record.names, record.cells, record.usual).fields(record.cells)

    channels = _ChannelReader(file.config, all_fields)
    ids = Repeats(f"{SAME_ID}, or leave the ids unread, as in columns.ignore=[id]")
    recordings = Repeats(_SHARED_RECORDING)
    for number, record in enumerate(records):
        cells = record.cells
        columns = finder.columns(record.names, cells, record.usual)
        fields = columns.fields(cells)  # such as {"path": "a.wav", "text": "hello"}
        if columns.unread_times:
            _refuse_unread_times(record, columns)
        channel = channels.read(record, columns, fields) if columns.has_channels else None
        row = row_of(record, columns, fields, channel)

        # Two rows that differ may share neither an id nor a whole recording.
        if not number and columns.unexplained:
            recordings.problem += f" (not read: {columns.listed(columns.unexplained)})"
        if fields.get("id"):
            ids.add(record.line, fields["id"], tuple(fields.values()))
        if not _is_bounded(fields) and file.config.time_unit != "none":
            # Rows that differ in nothing but their ids only repeat the recording.
            labels = (fields.get("text"), fields.get("label"), fields.get("speaker"))
            others = [cells[i] for i in columns.unexplained if i < len(cells)]
            side = _channel_in(fields).lower() if channel else ""
            recordings.add(record.line, (fields["path"], side), (*labels, *others))
        yield row
    recordings.check()
    ids.check()


def row_of(
    record: Record, columns: Columns, fields: dict[str, str], channel: "_Channel | None" = None
) -> Listed:
    """The record's utterance. It is a draft if it picks a channel or counts time in samples."""
    if columns.misnamed:
        field = columns.misnamed[0]
        name = str(getattr(columns.config.columns, field))
        raise record.line.error(
            f"columns.{field}={name} names no column here. {suggest(name, columns.names)} "
            "If it describes another list, name that one with list_settings_for="
        )
    if record.values:
        _check_json_types(record, columns)
    if not (path := fields.get("path")):
        raise record.line.error("the path is empty; fill it in or delete the row")
    has_id = bool(fields.get("id"))
    name = fields["id"] if has_id else id_from_path(path)
    label = fields.get("label") or None
    speaker = fields.get("speaker") or None
    utterance = Utterance(name, path, fields.get("text"), label=label, speaker=speaker)
    utterance = with_byte_range(utterance, has_id)

    times = _times(record, columns, fields) if columns.units else {}
    if times and "samples" not in columns.units.values():
        utterance = _timed(utterance, times, has_id)
        times = {}
    if not channel and not times:
        return utterance
    channel = channel or _Channel()
    if not has_id:
        utterance = utterance._replace(id=utterance.id + channel.id_suffix)
    return RecordDraft(utterance, record.line, has_id, times, channel)


def _check_json_types(record: Record, columns: Columns) -> None:
    path = columns.positions.get("path")
    text = columns.positions.get("text")
    if path is None or not isinstance(record.values[path], str):
        raise record.line.error(
            "expected a path, under a key such as audio_filepath or one named with columns.path=, "
            "or a manifest of Lhotse's recordings, supervisions or cuts"
        )
    if text is not None and isinstance(record.values[text], (list, dict)):
        key = columns.names[text]
        raise record.line.error(
            f"{key} is not a string; give columns.text=KEY or columns.ignore=[{key}]"
        )


# Segments


def _times(record: Record, columns: Columns, fields: dict[str, str]) -> _Times:
    line = record.line
    if lacking := [field for field in columns.units if field not in fields]:
        name = columns.names[columns.positions[lacking[0]]]
        raise line.error(
            f"the row stops before its {name} column, so it may be cut off; complete it, or leave "
            "that cell empty, with its delimiter"
        )
    is_assumed = columns.config.time_unit == "auto" and set(columns.units.values()) == {"s"}
    if is_assumed and "duration" in fields and span_per_second(fields) > _NOT_SECONDS:
        raise line.error(
            "beside its duration, the start and end are too large for seconds; give "
            "time_unit=ms or time_unit=samples, or insist with time_unit=s"
        )
    times = {}
    for field in ("start", "end" if fields.get("end") else "duration"):
        if text := fields.get(field):
            unit = columns.units[field]
            if unit == "s":
                amount = line.seconds(text, _TIME_NAMES[field], record.decimal_comma)
            else:
                amount = line.amount(text, _TIME_NAMES[field], UNIT_NAMES[unit])
            times[field] = (amount, unit)
    return times


def _timed(row: Utterance, times: _Times, has_id: bool, rate: int = 0) -> Utterance:
    per_second = {"s": 1, "ms": 1000, "samples": rate}
    seconds = {field: amount / per_second[unit] for field, (amount, unit) in times.items()}
    offset = seconds.get("start", 0.0)
    duration = max(0.0, seconds["end"] - offset) if "end" in seconds else seconds.get("duration")
    name = row.id if has_id else row.id + start_suffix(offset)
    return row._replace(id=name, offset=offset, duration=duration)


def _is_bounded(fields: dict[str, str]) -> bool:
    """Whether the row says both where it starts and where it ends."""
    return "start" in fields and bool(fields.get("end") or fields.get("duration"))


def _refuse_unread_times(record: Record, columns: Columns) -> None:
    times = columns.unread_times
    # A duration alone is no sign of segments.
    signs = (i for field, i in times.items() if field != "duration" or columns.units)
    if any(i < len(record.cells) and _TIME.fullmatch(record.cells[i]) for i in signs):
        settings = " ".join(f"columns.{field}={columns.names[i]}" for field, i in times.items())
        names = columns.listed(list(times.values()))
        raise record.line.error(
            f"what is under {names} looks like a segment's times, and would be ignored; give "
            f"{settings} to read it, with time_unit=ms or time_unit=samples if need be, or "
            f"columns.ignore=[{names.replace(', ', ',')}] to leave it out"
        )


# Channels, and times in samples. Both need the recording's header.


class _Channel(NamedTuple):
    """What a row says of channels. It matters only if the recording has several."""

    number: int | None = None  # from 0
    how_many: int = 0  # how many channels the row names
    objection: str | None = None  # why the row cannot be read from such a recording
    id_suffix: str = ""
    has_rival: bool = False  # another row takes another channel of the same whole recording


class RecordDraft(NamedTuple):
    """A row that needs its recording's header: it picks a channel, or counts time in samples."""

    utterance: Utterance
    line: Line
    has_id: bool
    times: _Times  # empty unless a time is in samples
    channel: _Channel

    @property
    def is_part(self) -> bool:
        """Whether it may mean less than all of its recording."""
        return bool(self.times) or self.channel.has_rival

    def complete(self, header: Header) -> Utterance:
        row = self.utterance
        channel = self.channel
        if self.times and self.has_id:
            row = _timed(row, self.times, True, header.rate)
        elif self.times:  # the start goes into the id before the channel
            row = row._replace(id=row.id.removesuffix(channel.id_suffix))
            row = _timed(row, self.times, False, header.rate)
            row = row._replace(id=row.id + channel.id_suffix)
        if header.channels == 1 and channel.has_rival:
            return row._replace(problem="no such channel: the list gives this mono file several")
        # Beside a mono file, the column only says which side that file was taken from.
        if header.channels in (1, channel.how_many):
            return row
        if channel.objection:
            raise self.line.error(channel.objection)
        return row._replace(channel=channel.number)


@dataclass
class _ChannelReader:
    config: SourceConfig
    all_fields: Callable[[], Iterable[dict[str, str]]]  # reads the whole list again

    def read(self, record: Record, columns: Columns, fields: dict[str, str]) -> _Channel | None:
        unread = columns.unread_channel
        if unread is not None and unread < len(record.cells) and record.cells[unread]:
            name = columns.names[unread]
            objection = (
                f"its recording has several channels, and {name} may pick one; give "
                f"columns.channel={name} to read it, or columns.ignore=[{name}] to mix them down"
            )
            return _Channel(objection=objection)
        if not (value := fields.get("channel")):
            return None
        name = columns.names[columns.positions["channel"]]
        mixing = f"columns.ignore=[{name}] mixes the channels down"
        if not _CHANNEL.fullmatch(value):
            objection = f"a channel is a number, A, B, left or right, not {value!r}; {mixing}"
            return _Channel(objection=objection)

        shared, has_zero = self._channel_use
        may_clash = not _is_bounded(fields) and self.config.time_unit != "none"
        channel = _Channel(
            id_suffix=f"-{value}" if shared else "",
            has_rival=may_clash and hash(fields.get("path")) in shared,
        )
        numbers = _channel_numbers(value)
        first = 0 if name == "channel_selector" else self.config.first_channel
        if not numbers:
            return channel._replace(number=_SIDES.get(value.lower()))
        if len(numbers) > 1:
            objection = f"a row can have one channel or all of them; {mixing}"
        elif first is None and not has_zero:
            objection = (
                f"channel {value} is ambiguous, as no row has channel 0; give first_channel=0 or "
                f"first_channel=1, or {mixing}"
            )
        elif numbers == {0} and first == 1:
            objection = "there is no channel 0 with first_channel=1; give first_channel=0"
        else:
            return channel._replace(number=numbers.pop() - (first or 0))
        return channel._replace(how_many=len(numbers), objection=objection)

    @functools.cached_property
    def _channel_use(self) -> tuple[set[int], bool]:
        """The hashes of the paths listed with two channels, and whether a row has channel 0."""
        first_channels: dict[int, str] = {}
        shared = set()
        has_zero = False
        for fields in self.all_fields():
            if value := _channel_in(fields):
                path = hash(fields.get("path"))
                if first_channels.setdefault(path, value) != value:
                    shared.add(path)
                has_zero |= _channel_numbers(value) == {0}
        return shared, has_zero


def _channel_in(fields: dict[str, str]) -> str:
    value = fields.get("channel", "")
    return value if value and _CHANNEL.fullmatch(value) else ""


def _channel_numbers(value: str) -> set[int]:
    return {int(number) for number in re.findall(r"\d{1,9}", value.removesuffix(".0"))}
