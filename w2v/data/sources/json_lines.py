"""JSON lines and arrays whose keys name a path, such as NeMo's manifests."""

import io
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from w2v.data.sources.columns import NEMO_NAMES, USUAL_NAMES
from w2v.data.sources.list_file import ListFile
from w2v.data.sources.records import Listed, Record, read_records
from w2v.utils.lines import Line

JSON_START = re.compile(r'\s*(\{\s*("|$)|\[\s*(\{|\]\s*$|$))')
LONGEST_ARRAY = 1 << 29  # characters; an array is held in memory, and JSON lines are not

Entry = dict[str, Any]
Entries = Iterator[tuple[Line, Entry]]


def read_manifest(file: ListFile, objects: Entries) -> Iterator[Listed]:
    def read_again() -> Iterator[Record]:
        return itertools.starmap(as_record, entries(file.content()))

    return read_records(file, itertools.starmap(as_record, objects), read_again)


def as_record(line: Line, entry: Entry) -> Record:
    is_nemo = "audio_filepath" in entry or "audio_file" in entry
    given = entry
    if None in entry.values():
        given = {key: value for key, value in entry.items() if value is not None}
    if is_nemo and given.get("offset") == "":
        del given["offset"]
    if is_nemo and given.get("duration") in (0, "0"):  # NeMo's way to say "to the end"
        given["duration"] = ""
    cells = [str(value).strip() for value in given.values()]
    usual = NEMO_NAMES if is_nemo else USUAL_NAMES
    return Record(line, tuple(given), cells, usual, list(given.values()))


def entries(lines: Iterable[Line]) -> Entries:
    """Each object with its line, or with its place in an array. Keys are in lower case."""
    remaining = iter(lines)
    for first in remaining:
        start = first.text.strip()
        spans_lines = start[0] == "[" or start == "{"
        value = _parse(first, _joined(first, remaining) if spans_lines else first.text)
        values: Iterable[tuple[Line, object]] = [(first, value)]
        if isinstance(value, list):
            values = (
                (Line(first.file, number, str(item)[:200], "item"), item)
                for number, item in enumerate(value, 1)
            )
        for line, entry in values:
            if not isinstance(entry, dict):
                raise line.error("expected a JSON object for each utterance")
            yield line, {key.lower(): field for key, field in entry.items()}


def _joined(first: Line, rest: Iterator[Line]) -> str:
    """With the blank lines put back, so that an error has its line's number."""
    text = io.StringIO()
    number = first.number
    for line in itertools.chain([first], rest):
        text.write("\n" * (line.number - number) + line.text)
        number = line.number
        if text.tell() > LONGEST_ARRAY:
            raise first.error(
                f"a JSON array may have {LONGEST_ARRAY} characters; write one object a line instead"
            )
    return text.getvalue()


def _parse(first: Line, text: str) -> object:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        start = error.pos - error.colno + 1
        shown = text[start : start + 200].partition("\n")[0]
        line = Line(first.file, first.number + error.lineno - 1, shown)
        raise line.error(f"not valid JSON ({error.msg})") from error
    except (ValueError, RecursionError) as error:
        problem = "the JSON is nested too deeply, or has a number that is too long"
        raise first.error(problem) from error
