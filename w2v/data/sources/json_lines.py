"""JSON lines and arrays: NeMo's manifests, Lhotse's, and any whose keys name a path."""

import functools
import io
import itertools
import json
import re
from collections.abc import Iterator

from w2v.data.source import SourceConfig
from w2v.data.sources import columns, lhotse
from w2v.data.sources.layout import Record
from w2v.data.sources.lhotse import Entry
from w2v.data.sources.list_file import ListFile
from w2v.data.sources.paths import Roots
from w2v.data.sources.records import RecordReader
from w2v.data.sources.repeats import Repeats
from w2v.data.utterance import Utterance
from w2v.errors import W2VError
from w2v.utils.lines import Line
from w2v.utils.places import Place

JSON_START = re.compile(r'\s*(\{\s*("|$)|\[\s*(\{|\]\s*$|$))')
LONGEST_ARRAY = 1 << 29  # characters; an array is held in memory, and JSON lines are not
_SPACE = re.compile(r"[ \t\n\r]*")
MALFORMED = (KeyError, IndexError, TypeError, AttributeError)


def read_manifest(file: ListFile) -> Iterator[Utterance]:
    as_record = _AsRecord(file)
    reader = RecordReader(file, lambda: filter(None, (as_record(*pair) for pair in entries(file))))
    recordings = functools.cache(lambda: _recordings_beside(file))
    lhotse_ids = Repeats(file)
    for line, entry in entries(file):
        if record := as_record(line, entry):
            yield reader(record)
            continue
        file.keep_seconds("Lhotse")
        try:
            row = lhotse.read_entry(line, entry, recordings)
        except MALFORMED as error:
            raise line.error(
                f"this is no whole NeMo or Lhotse entry ({type(error).__name__}: {error})"
            ) from error
        lhotse_ids.add(line, row.id, row)
        yield row
    reader.finish()
    lhotse_ids.check()


def companions(manifest: Place) -> list[Place]:
    """The recordings of a Lhotse supervisions file."""
    file = manifest.with_name(manifest.name.replace("supervisions", "recordings"))
    return [file] if file != manifest and file.is_file() else []


class _AsRecord:
    """An entry as a table's row, or None if it is Lhotse's."""

    def __init__(self, file: ListFile) -> None:
        self.config = file.config.columns
        self.find_columns = functools.lru_cache(maxsize=1000)(self._find_columns)

    def __call__(self, line: Line, entry: Entry) -> Record | None:
        is_nemo = "audio_filepath" in entry or "audio_file" in entry
        if not is_nemo and self.config.path is None and lhotse.is_recording_or_cut(entry):
            return None
        given = entry
        if None in entry.values() or (is_nemo and "offset" in entry):
            given = _without_blanks(entry, is_nemo)
        names = tuple(given)
        found = self.find_columns(names, is_nemo)
        if "path" not in found:
            if "recording_id" in entry or lhotse.is_recording_or_cut(entry):
                return None
            raise line.error(
                "expected a path, under a key such as audio_filepath or one named with "
                "columns.path=, or a Lhotse recording, supervision or cut"
            )
        if not isinstance(given[names[found["path"]]], str):
            raise line.error("this is no whole NeMo or Lhotse entry, as its path is not a string")
        if "text" in found and isinstance(given[names[found["text"]]], (list, dict)):
            key = names[found["text"]]
            raise line.error(
                f"{key} is not a string; give columns.text=KEY or columns.ignore=[{key}]"
            )
        usual = columns.NEMO_NAMES if is_nemo else columns.USUAL_NAMES
        return Record(line, names, [str(value).strip() for value in given.values()], usual)

    def _find_columns(self, names: tuple[str, ...], is_nemo: bool) -> dict[str, int]:
        usual = columns.NEMO_NAMES if is_nemo else columns.USUAL_NAMES
        return columns.find_columns(names, self.config, usual)


def _without_blanks(entry: Entry, is_nemo: bool) -> Entry:
    given = {key: value for key, value in entry.items() if value is not None}
    if is_nemo and given.get("offset") == "":
        del given["offset"]
    if is_nemo and given.get("duration") in (0, "0"):  # NeMo's way to say "to the end"
        given["duration"] = ""
    return given


def entries(file: ListFile) -> Iterator[tuple[Line, Entry]]:
    return parsed(file.content())


def plain_file(path: Place, encoding: str | None) -> ListFile:
    """A manifest whose rows name no files."""
    return ListFile(path, SourceConfig(encoding=encoding), Roots())


def parsed(lines: Iterator[Line]) -> Iterator[tuple[Line, Entry]]:
    for first in lines:
        start = first.text.strip()
        spans_lines = start[0] == "[" or start == "{"
        try:
            values = _document(first, lines) if spans_lines else [(first, json.loads(first.text))]
            for line, value in values:
                if not isinstance(value, dict):
                    raise line.error("expected a JSON object for each utterance")
                yield line, {key.lower(): field for key, field in value.items()}
        except (ValueError, RecursionError) as error:
            raise _invalid(first, error) from error


def _document(first: Line, rest: Iterator[Line]) -> Iterator[tuple[Line, object]]:
    """The values of an array that may span lines, one at a time, each with its own line."""
    buffer = io.StringIO()
    number = first.number
    for line in itertools.chain([first], rest):
        buffer.write("\n" * (line.number - number) + line.text)
        number = line.number
        if buffer.tell() > LONGEST_ARRAY:
            raise first.error(
                f"a JSON array may have {LONGEST_ARRAY} characters; write one object a line instead"
            )
    text = buffer.getvalue().lstrip()
    buffer.close()
    if text[0] == "{":
        yield first, json.loads(text)
        return
    number = first.number
    counted = 0
    for start, end, value in _array_items(text):
        number += text.count("\n", counted, start)
        counted = start
        yield Line(first.file, number, " ".join(text[start:end][:400].split())), value


def _array_items(text: str) -> Iterator[tuple[int, int, object]]:
    def after_space(position: int) -> int:
        return _SPACE.match(text, position).end()  # type: ignore[union-attr]

    decoder = json.JSONDecoder()
    position = after_space(1)
    more = not text.startswith("]", position)
    while more:
        value, end = decoder.raw_decode(text, position)
        yield position, end, value
        position = after_space(end)
        if more := text.startswith(",", position):
            position = after_space(position + 1)
    if not text.startswith("]", position):
        raise json.JSONDecodeError("Expecting a comma or ]", text, position)
    if (position := after_space(position + 1)) < len(text):
        raise json.JSONDecodeError("Extra data after the array", text, position)


def _invalid(first: Line, error: ValueError | RecursionError) -> W2VError:
    """For an error in the JSON that starts on the line `first`."""
    if not isinstance(error, json.JSONDecodeError):
        return first.error("the JSON is nested too deeply, or has a number that is too long")
    start = error.doc.rfind("\n", 0, error.pos) + 1
    text = error.doc[start : start + 200].partition("\n")[0]
    line = Line(first.file, first.number + error.lineno - 1, text)
    return line.error(f"not valid JSON ({error.msg})")


def _recordings_beside(supervisions: ListFile) -> dict[str, Entry]:
    files = companions(supervisions.path)
    if not files:
        raise next(supervisions.content()).error(
            "Lhotse supervisions need their recordings beside them, under the same name with "
            "'recordings' in place of 'supervisions'"
        )
    file = supervisions.beside(files[0].name)
    titles = itertools.takewhile(lambda line: not JSON_START.match(line.text), file.lines())
    file.preamble = max((line.number for line in titles), default=0)
    recordings: dict[str, Entry] = {}
    repeats = Repeats(file)
    for line, entry in entries(file):
        if not isinstance(entry.get("id"), str | int):
            raise line.error("a Lhotse recording needs an id")
        repeats.add(line, entry["id"], str(entry.get("sources")))
        recordings[entry["id"]] = entry
    repeats.check()
    return recordings
