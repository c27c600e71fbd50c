"""Which column of a table, or key of a JSON object, gives which field of an utterance."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from w2v.data.sources.config import ColumnsConfig, SourceConfig
from w2v.data.utterance import Utterance
from w2v.utils.settings import as_paths

# Each field's usual names, the preferred one first.
USUAL_NAMES = {
    "path": "path audio_filepath audio_path wav_path file_path filepath wav_filename file_name "
    "filename audio_file audio wav file",
    "id": "id utterance_id utt_id utterance utt",
    "text": "text sentence transcript transcription wrd words",
    "label": "label",
    "speaker": "speaker speaker_id spk_id client_id",
    "start": "offset start start_time",
    "duration": "duration",
    "end": "end end_time stop",
    "channel": "channel channel_selector channel_id channel_index",
}
# NeMo defines no id, start or end, so such keys may describe where a clip was cut from.
NEMO_NAMES = USUAL_NAMES | {
    "path": "audio_filepath audio_file",
    "id": "",
    "text": "text sentence transcript transcription",
    "start": "offset",
    "end": "",
}
# A shard's member is cut already, so the times that describe it are not applied.
LABEL_NAMES = {field: USUAL_NAMES[field] for field in ("id", "text", "speaker", "label")}

UNIT_NAMES = {"s": "seconds", "ms": "milliseconds", "samples": "samples"}
_UNITS = {
    "s": "s|secs?|seconds?|(?:hh_)?(?:mm_)?ss(?:_ms|_msec)?",  # ELAN's ss.msec is seconds
    "ms": "ms|msecs?|millis|milliseconds?",
    "samples": "samples?",
}
# Other names for times and channels. Such a column is never read unasked, but ignoring it
# silently would give the wrong audio.
_TIME_WORDS = {
    "start": "start|begin|beg|onset|offset|from|t0|tmin|xmin",
    "end": "end|stop|finish|to|until|t1|tmax|xmax",
    "duration": "duration|dur|length|len",
}
_QUALIFIER = "|".join([*_UNITS.values(), "time|timestamp|ts?|frames?|in|at|seg|segment|utt|clip"])
_CHANNEL_NAME = re.compile(
    r"(audio_)?(ch|chan|channel|side|track)(_?(id|idx|index|no|num|number))?"
)
_SPEECHBRAIN = {"id", "duration", "wav", "start", "stop"}
_NOT_MILLISECONDS = 2000  # a span per second of duration; speech has at least 8,000 samples


def plain_name(cell: str) -> str:
    """`File Name` as file_name, to compare with the usual names."""
    return re.sub(r"[\s-]+", "_", cell.strip().lstrip("#").strip().lower())


def typeable(name: object) -> str:
    """`Start (s)` as start_s, which needs no quotes on a command line."""
    return re.sub(r"[\W_]+", "_", str(name).lower()).strip("_") or str(name)


def find_columns(
    names: Sequence[str], config: ColumnsConfig, usual: Mapping[str, str] = USUAL_NAMES
) -> dict[str, int]:
    """Each field's position. A setting wins over a usual name, where its column is present."""
    typed = [typeable(name) for name in names]
    positions = {}
    for field in usual:
        if (name := getattr(config, field)) is not None and typeable(name) in typed:
            positions[field] = typed.index(typeable(name))
    taken = _ignored_names(config) | {typed[position] for position in positions.values()}
    for field, known in usual.items():
        present = [name for name in known.split() if name in names and name not in taken]
        if present and field not in positions:
            positions[field] = names.index(present[0])
    return positions


class ColumnFinder:
    """Works out the `Columns` once for each set of names. A table has one set, and JSON many."""

    def __init__(self, config: SourceConfig, say: Callable[[str], object]) -> None:
        self._config = config
        self._say = say
        self._by_names: dict[tuple[str, ...], Columns] = {}
        self._described: set[str] = set()

    def columns(
        self, names: tuple[str, ...], cells: Sequence[Any], usual: Mapping[str, str]
    ) -> "Columns":
        if names not in self._by_names:
            if len(self._by_names) > 1000:  # JSON may have other keys on every line
                self._by_names.popitem()
            self._by_names[names] = Columns(names, cells, self._config, usual)
            if not set(names) <= self._described:
                self._described.update(names)
                self._describe(self._by_names[names], usual)
        return self._by_names[names]

    def labelled(self, row: Utterance, values: Mapping[str, Any]) -> Utterance:
        """A shard's row, with the id, transcript, speaker and label that are among `values`."""
        cells = list(values.values())
        labels: dict[str, Any] = {}
        columns = self.columns(tuple(values), cells, LABEL_NAMES)
        for field, value in columns.fields(cells).items():
            is_given = isinstance(value, str | int | float) and field not in columns.misnamed
            if is_given and (str(value).strip() or field == "text"):
                labels[field] = str(value).strip()
        return row._replace(**labels)

    def _describe(self, columns: "Columns", usual: Mapping[str, str]) -> None:
        if description := columns.describe():
            self._say(description)
        for field in usual:
            name = getattr(self._config.columns, field)
            if name is not None and typeable(name) not in columns.names:
                self._say(f"columns.{field}={name} does not apply where there is no such column")


class Columns:
    """How the records that have one set of names are read.

    `positions` says which cell gives each field, and `fields` picks those cells. The other
    attributes serve to refuse a list whose unread columns may change which audio it means.
    """

    def __init__(
        self,
        names: Sequence[str],
        first_cells: Sequence[Any],
        config: SourceConfig,
        usual: Mapping[str, str],
    ) -> None:
        self.config = config
        self.names = [typeable(name) or f"column {n}" for n, name in enumerate(names, 1)]
        self.positions = find_columns(list(map(plain_name, names)), config.columns, usual)
        # Where a setting names a column that is absent, a usual name must not stand in for it.
        self.misnamed = [
            field
            for field in self.positions
            if (name := getattr(config.columns, field)) is not None
            and typeable(name) not in self.names
        ]
        self._drop_unusable_times()
        self.units = {
            field: self._unit(self.names[position], first_cells)
            for field, position in self.positions.items()
            if field in _TIME_WORDS
        }
        self.unread = [i for i in range(len(names)) if i not in self.positions.values()]
        ignored = _ignored_names(config.columns)
        # Unread columns that the user has not excused. An id differs even between equal rows, and
        # so does the unnamed index that pandas writes.
        self.unexplained = [
            i for i in self.unread if names[i] and self.names[i] not in ("id", *ignored)
        ]
        self.unread_times = self._unread_times()
        may_pick = "channel" in usual and "channel" not in self.positions
        channels = (i for i in self.unexplained if _CHANNEL_NAME.fullmatch(self.names[i]))
        self.unread_channel = next(channels, None) if may_pick else None
        self.has_channels = "channel" in self.positions or self.unread_channel is not None

    def fields(self, cells: Sequence[Any]) -> dict[str, Any]:
        """The cells by field. A short row lacks the fields whose cells it leaves off."""
        return {field: cells[i] for field, i in self.positions.items() if i < len(cells)}

    def listed(self, positions: Sequence[int]) -> str:
        more = f" and {len(positions) - 50} more" if len(positions) > 50 else ""
        return ", ".join(self.names[position][:60] for position in positions[:50]) + more

    def describe(self) -> str | None:
        """What is read and what is ignored, unless the names say it all."""
        read = []
        for field, position in self.positions.items():
            role = f" as the {field}" if self.names[position] != field else ""
            unit = f" in {UNIT_NAMES[self.units[field]]}" if field in self.units else ""
            read.append(self.names[position] + role + unit)
        if not self.unread and read == list(self.positions):
            return None
        ignored = f"; ignoring {self.listed(self.unread)}" if self.unread else ""
        settings = "columns.FIELD= and time_unit= decide" if self.units else "see columns.FIELD="
        return f"reading {', '.join(read) or 'nothing'}{ignored} ({settings})"

    def _drop_unusable_times(self) -> None:
        is_stop = "end" in self.positions and self.names[self.positions["end"]] == "stop"
        if is_stop and "start" not in self.positions and self.config.columns.end is None:
            del self.positions["end"]  # without a start, "stop" may as well be a flag
        # Without a start, a duration only describes the file, and the decoded length is better.
        if self.config.time_unit == "none" or not self.positions.keys() & {"start", "end"}:
            for field in _TIME_WORDS:
                self.positions.pop(field, None)

    def _unit(self, name: str, first_cells: Sequence[str]) -> str:
        """A unit that ends the name, as in start_ms or startMs, wins over time_unit."""
        before = "|".join([*_TIME_WORDS.values(), "time", "_"])
        for unit, words in _UNITS.items():
            if re.search(f"(?:{before})(?:{words})$", name):
                return unit
        if self.config.time_unit != "auto":
            return self.config.time_unit
        # SpeechBrain's start and stop count samples, beside a duration in seconds.
        is_speechbrain = name in ("start", "stop") and set(self.names) >= _SPEECHBRAIN
        if is_speechbrain and span_per_second(self.fields(first_cells)) > _NOT_MILLISECONDS:
            return "samples"
        return "s"

    def _unread_times(self) -> dict[str, int]:
        """By field, the unread columns that may give an edge which no other column gives."""
        if self.config.time_unit == "none":
            return {}
        qualifiers = f"(?:(?:{_QUALIFIER})_?){{0,3}}"
        likely = {
            field: position
            for field, words in _TIME_WORDS.items()
            for position in reversed(self.unexplained)
            if re.fullmatch(f"{qualifiers}(?:{words})_?{qualifiers}", self.names[position])
        }
        lacking = set() if "start" in self.positions else {"start"}
        if not self.positions.keys() & {"end", "duration"}:
            has_start = "start" in self.positions or "start" in likely
            lacking |= {"end", "duration"} if has_start else {"end"}
        return {field: position for field, position in likely.items() if field in lacking}


def span_per_second(fields: Mapping[str, str]) -> float:
    """From start to end, divided by the duration. It is 1 if all three have the same unit."""
    try:
        return (float(fields["end"]) - float(fields.get("start") or 0)) / float(fields["duration"])
    except (KeyError, ValueError, ZeroDivisionError):
        return 1.0


def _ignored_names(config: ColumnsConfig) -> set[str]:
    return set(map(typeable, as_paths(config.ignore) or []))
