"""CSV and TSV tables, Common Voice's among them: from lines to records with named cells."""

import csv
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass

from w2v.data.sources.columns import find_columns, plain_name
from w2v.data.sources.config import SourceConfig
from w2v.data.sources.list_file import NAMES_AUDIO, SUFFIX, ListFile
from w2v.data.sources.records import Listed, Record, read_records
from w2v.errors import W2VError
from w2v.utils.lines import Line, is_comment, unquote

_DELIMITERS = "\t,;|"

_Rows = Iterator[tuple[Line, list[str]]]


@dataclass
class TableHeader:
    line: Line | None  # None where the columns are given by number
    delimiter: str
    names: tuple[str, ...]
    path: int  # the position of the audio's column


def header_in(line: Line, config: SourceConfig) -> TableHeader | None:
    """The table's header, if this line names the audio's column or has it by number."""
    for delimiter in sorted(_DELIMITERS, key=line.text.count, reverse=True):
        names = tuple(map(plain_name, _split(line, delimiter)))
        columns = find_columns(names, config.columns)
        # "# audio, cleaned" is a comment, and "#path,text" is a header.
        if "path" not in columns or (len(columns) == 1 and is_comment(line)):
            continue
        path_name = names[columns["path"]]
        if path_name.isdecimal() and NAMES_AUDIO.search(line.text):
            continue  # this is a row, one of whose cells is the number in columns.path
        if names.count(path_name) > 1:
            raise line.error("two columns give the path; keep one")
        return TableHeader(line, delimiter if len(names) > 1 else "\t", names, columns["path"])

    # The line names no audio column. It is a first row if columns.path= numbers one of its cells.
    delimiter = next((mark for mark in "\t|;," if mark in line.text), "\t")
    cells = line.text.split(delimiter) if delimiter in "\t|" else _split(line, delimiter)
    numbers = tuple(str(number) for number in range(1, len(cells) + 1))
    if str(config.columns.path) not in numbers or is_comment(line):
        return None
    return TableHeader(None, delimiter, numbers, numbers.index(str(config.columns.path)))


def read_table(file: ListFile) -> Iterator[Listed]:
    """`_records` cuts the lines into named cells, and `read_records` makes utterances of them."""
    return read_records(file, _records(file), read_again=lambda: _records(file))


def _records(file: ListFile) -> Iterator[Record]:
    lines = file.lines()
    first = next(lines, None)
    if not first or not (header := header_in(first, file.config)):
        raise W2VError(f"{file.path} changed while it was being read. Run the command again.")
    if not header.line:
        lines = itertools.chain([first], lines)
    width = len(header.names)
    path_title = header.line and _split(header.line, header.delimiter)[header.path].strip()
    # Common Voice and LJSpeech quote nothing, and their sentences have quotes of their own.
    has_stray_quotes = header.delimiter == "\t" or (header.delimiter == "|" and not header.line)
    split_rows = _rows_by_line if has_stray_quotes else _csv_rows
    for line, row in split_rows(lines, header):
        cells = [cell.strip() for cell in row]
        if len(cells) < max(2, width) and is_comment(line):
            file.skip(line)
        elif path_title in cells and set(map(plain_name, cells)) | {""} == {*header.names, ""}:
            # Files that were joined repeat their header.
            if tuple(map(plain_name, cells))[:width] != header.names[: len(cells)]:
                raise line.error("this header orders the columns unlike the first; split the file")
        elif any(cells[width:]):
            raise line.error(
                f"{len(cells)} cells under a header of {width}; put quotes around a cell "
                f"that contains {header.delimiter!r}"
            )
        elif any(cells):
            yield Record(line, header.names, cells, decimal_comma=header.delimiter == ";")


def _csv_rows(lines: Iterator[Line], header: TableHeader) -> _Rows:
    """Each row with its first line. A line break in a quoted cell becomes a space."""
    taken: list[Line] = []

    def texts() -> Iterator[str]:
        for line in lines:
            taken.append(line)
            yield line.text.rstrip() + "\n"

    reader = csv.reader(texts(), delimiter=header.delimiter, strict=True, skipinitialspace=True)
    try:
        for cells in reader:
            if len(taken) > 1:
                _check_swallows_no_rows(taken[0], cells, header)
                cells = [cell.replace("\n", " ") for cell in cells]
            yield taken[0], cells
            taken.clear()
    except csv.Error as error:
        raise taken[0].error(f"its quotes do not match ({error}); double inner quotes") from error


def _check_swallows_no_rows(line: Line, cells: list[str], header: TableHeader) -> None:
    ends_in_audio = rf'{SUFFIX}"? *([{re.escape(header.delimiter)}\n]|$)'
    for cell in (cell for cell in cells if "\n" in cell):
        # Where paths have no extension, only the number of delimiters tells.
        is_as_wide_as_a_row = cell.count(header.delimiter) >= len(header.names) - 1
        if re.search(ends_in_audio, cell) or (
            is_as_wide_as_a_row and not _has_audio(cells, header)
        ):
            raise line.error(
                "a quote opens here and closes on a later line, so it would swallow the rows "
                "between; close it, or double it if it is part of the text"
            )


def _rows_by_line(lines: Iterator[Line], header: TableHeader) -> _Rows:
    """A line is a row, and a quote is text unless it encloses a whole cell."""
    for line in lines:
        cells = line.text.split(header.delimiter)
        if '"' in line.text and not is_comment(line):
            has_too_many = len(cells) > len(header.names)
            is_whole = len(cells) == len(header.names) > 1 or _has_audio(cells, header)
            if line.text.count('"') % 2 and not is_whole:
                raise line.error(
                    "this looks like a part of a quoted cell, but in this kind of table a line is "
                    "a row; remove the cell's line break, or save the table as CSV"
                )
            cells = _split(line, header.delimiter) if has_too_many else list(map(unquote, cells))
        yield line, cells


def _split(line: Line, delimiter: str) -> list[str]:
    """The cells of a line that stands alone, as a header does."""
    texts = [line.text.rstrip(" ")]
    try:
        return next(csv.reader(texts, delimiter=delimiter, strict=True, skipinitialspace=True))
    except csv.Error:
        return [unquote(cell) for cell in line.text.split(delimiter)]


def _has_audio(cells: list[str], header: TableHeader) -> bool:
    return header.path < len(cells) and bool(NAMES_AUDIO.search(cells[header.path]))
