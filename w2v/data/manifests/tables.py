"""CSV and TSV tables with a header, Common Voice's among them."""

import csv
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass

from w2v.data.utterance import Utterance
from w2v.utils.lines import Line, id_from_path, is_comment, read_lines, unquote

# Each field's column names, the preferred one first.
COLUMNS = {
    "path": "path audio_filepath audio_path wav_path file_path filepath wav_filename file_name "
    "filename audio_file audio wav file",
    "id": "id utterance_id utt_id utterance utt",
    "text": "text sentence transcript transcription wrd words",
    "label": "label",
    "speaker": "speaker speaker_id spk_id client_id",
    "offset": "offset start start_time",
    "duration": "duration",
    "end": "end end_time stop",
}


@dataclass
class Header:
    line: Line
    delimiter: str
    width: int
    columns: dict[str, int]


def as_header(line: Line) -> Header | None:
    """The table's layout, if this line names a path column."""
    for delimiter in sorted("\t,;|", key=line.text.count, reverse=True):
        names = [_column_name(cell) for cell in line.text.split(delimiter)]
        columns = {
            field: names.index(name)
            for field, known in COLUMNS.items()
            if (name := next((name for name in known.split() if name in names), None))
        }
        # "# audio, cleaned" is a comment; "#path,text" is a header.
        if "path" in columns and (len(columns) > 1 or not is_comment(line)):
            if names.count(names[columns["path"]]) > 1:
                raise line.error("two columns give the path; keep one")
            return Header(line, delimiter if len(names) > 1 else "\t", len(names), columns)
    return None


def read_table(header: Header) -> Iterator[Utterance]:
    for line, cells in _rows(header):
        if not any(cells) or line.text == header.line.text:  # joined files repeat their header
            continue
        if any(cells[header.width :]):
            raise line.error(
                f"{len(cells)} cells under a header of {header.width}; put quotes around a cell "
                f"that contains {header.delimiter!r}"
            )
        row = {field: cells[i] for field, i in header.columns.items() if i < len(cells)}
        if not row.get("path"):
            raise line.error("the path is empty; fill it in or delete the row")
        offset, duration = _segment(line, row, decimal_comma=header.delimiter == ";")
        yield Utterance(
            row.get("id") or id_from_path(row["path"], offset or None),
            row["path"],
            row.get("text"),
            offset or 0.0,
            duration,
            label=row.get("label") or None,
            speaker=row.get("speaker") or None,
        )


def _column_name(cell: str) -> str:
    return re.sub(r"[\s-]+", "_", unquote(cell).strip().lstrip("#").strip().lower())


def _rows(header: Header) -> Iterator[tuple[Line, list[str]]]:
    lines = (line for line in read_lines(header.line.file) if line.number > header.line.number)
    for line in lines:
        if is_comment(line) and line.text.count(header.delimiter) < max(1, header.width - 1):
            continue
        if header.delimiter == "\t":  # Common Voice leaves quotes unbalanced, so none spans cells
            yield line, [unquote(cell).strip() for cell in line.text.split("\t")]
            continue
        # The reader takes a further line only while it is inside a quoted cell.
        text = itertools.chain([line.text.rstrip()], (f" {more.text.rstrip()}" for more in lines))
        reader = csv.reader(text, delimiter=header.delimiter, strict=True, skipinitialspace=True)
        try:
            cells = next(reader)
        except csv.Error as error:
            raise line.error(f"its quotes do not match ({error}); double inner quotes") from error
        yield line, [cell.strip() for cell in cells]


def _segment(
    line: Line, row: dict[str, str], decimal_comma: bool
) -> tuple[float | None, float | None]:
    """Without an offset, a duration only describes the file, and the decoded length is better."""
    if "offset" not in row and "end" not in row:
        return None, None
    offset = line.seconds(row.get("offset") or 0, "the offset", decimal_comma)
    if row.get("end"):
        return offset, max(0.0, line.seconds(row["end"], "the end", decimal_comma) - offset)
    if row.get("duration"):
        return offset, line.seconds(row["duration"], "the duration", decimal_comma)
    return offset, None
