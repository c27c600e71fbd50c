"""CSV and TSV tables, Common Voice's among them."""

import itertools
from collections.abc import Iterator

from w2v.data.source import ColumnsConfig
from w2v.data.sources.columns import find_columns, likely_time, plain_name
from w2v.data.sources.layout import Record
from w2v.data.sources.list_file import NAMES_AUDIO, Comments, ListFile
from w2v.data.sources.quoting import Header, read_quoted, split_line
from w2v.data.sources.records import RecordReader
from w2v.data.utterance import Utterance
from w2v.utils.lines import Line, is_comment

_DELIMITERS = "\t,;|"


def as_header(line: Line, config: ColumnsConfig) -> Header | None:
    """The table's layout, if this line names a path column."""
    for delimiter in sorted(_DELIMITERS, key=line.text.count, reverse=True):
        names = _names(line, delimiter)
        columns = find_columns(names, config)
        # "# audio, cleaned" is a comment; "#path,text" is a header.
        if "path" in columns and (len(columns) > 1 or not is_comment(line)):
            if names[columns["path"]].isdecimal() and NAMES_AUDIO.search(line.text):
                continue  # a row, one of whose cells is the column's number
            if names.count(names[columns["path"]]) > 1:
                raise line.error("two columns give the path; keep one")
            return Header(line, delimiter if len(names) > 1 else "\t", names, columns["path"])
    return None


def numbered_header(first: Line, config: ColumnsConfig) -> Header | None:
    """For a table without a header, if columns.path is a number and this row has that column."""
    delimiter = next((mark for mark in "\t|;," if mark in first.text), "\t")
    width = first.text.count(delimiter) + 1 if delimiter in "\t|" else len(_names(first, delimiter))
    names = tuple(str(number) for number in range(1, width + 1))
    if str(config.path) not in names:
        return None
    return Header(None, delimiter, names, names.index(str(config.path)))


def heads_segments(line: Line, row: Line) -> bool:
    """Whether a line above `row` is a header with times, though no column is known as the path."""
    return any(
        0 < line.text.count(delimiter) <= row.text.count(delimiter)
        and any(likely_time(name) in ("start", "end") for name in _names(line, delimiter))
        for delimiter in _DELIMITERS
    )


def read_table(file: ListFile, header: Header) -> Iterator[Utterance]:
    reader = RecordReader(file, lambda: _records(file, header), header.delimiter == ";")
    yield from map(reader, _records(file, header))
    reader.finish()


def _names(line: Line, delimiter: str) -> tuple[str, ...]:
    return tuple(map(plain_name, split_line(line, delimiter)))


def _records(file: ListFile, header: Header) -> Iterator[Record]:
    width = len(header.names)
    path_title = header.line and split_line(header.line, header.delimiter)[header.path].strip()
    for line, cells in _rows(file, header):
        if not any(cells):
            continue
        if path_title in cells and set(map(plain_name, cells)) | {""} == {*header.names, ""}:
            if tuple(map(plain_name, cells))[:width] != header.names[: len(cells)]:
                raise line.error("this header orders the columns unlike the first; split the file")
            continue  # joined files repeat their header
        if any(cells[width:]):
            raise line.error(
                f"{len(cells)} cells under a header of {width}; put quotes around a cell "
                f"that contains {header.delimiter!r}"
            )
        yield Record(line, header.names, cells)


def _rows(file: ListFile, header: Header) -> Iterator[tuple[Line, list[str]]]:
    comments = Comments(file)
    (lines,) = itertools.tee((line for line in file.lines() if line.number > file.preamble), 1)
    while line := next(lines, None):
        cells = line.text.split(header.delimiter)
        comment = len(cells) < max(2, len(header.names)) and file.is_comment(line)
        if '"' in line.text:
            lines, ahead = itertools.tee(lines)
            cells, further = read_quoted(line, ahead, header, comment)
            del ahead  # or it would hold on to every later line
            for _ in range(further):
                next(lines)
                comment = False
        if comment:
            comments.add(line)
        else:
            yield line, [cell.strip() for cell in cells]
    comments.report()
