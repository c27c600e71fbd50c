"""Quotes in tables: those that a CSV writer put there, and those that are part of a sentence."""

import csv
import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from w2v.data.sources.list_file import SUFFIX
from w2v.utils.lines import Line, unquote

_AUDIO_CELL = re.compile(rf"{SUFFIX}\s*$")


@dataclass
class Header:
    line: Line | None  # None where columns are given by number
    delimiter: str
    names: tuple[str, ...]
    path: int  # the position of that column

    @property
    def has_stray_quotes(self) -> bool:
        """Common Voice and LJSpeech quote nothing, and their sentences have quotes of their own."""
        return self.delimiter == "\t" or (self.delimiter == "|" and not self.line)


def split_line(line: Line, delimiter: str) -> list[str]:
    """The cells of a line that stands alone, as a header does."""
    try:
        return _parse([line], delimiter)[0]
    except csv.Error:
        return [unquote(cell) for cell in line.text.split(delimiter)]


def read_quoted(
    line: Line, ahead: Iterator[Line], header: Header, may_be_comment: bool
) -> tuple[list[str], int]:
    """The row's cells, with a space for each line break, and how many lines of `ahead` it takes."""
    width = len(header.names)
    as_text = [unquote(cell) for cell in line.text.split(header.delimiter)]
    try:
        cells, lines = _parse(itertools.chain([line], ahead), header.delimiter)
    except csv.Error as error:
        if header.has_stray_quotes or may_be_comment:
            return as_text, 0
        raise line.error(f"its quotes do not match ({error}); double inner quotes") from error
    if header.has_stray_quotes and all(_is_row(one, header, cells) for one in lines):
        return as_text, 0
    if may_be_comment and len(cells) != width:
        return as_text, 0
    if len(lines) > 1 and _swallows_rows(cells, header):
        raise line.error(
            "a quote opens here and closes on a later line, so it would swallow the rows between; "
            "close it, or double it if it is part of the text"
        )
    return [cell.replace("\n", " ") for cell in cells], len(lines) - 1


def _parse(lines: Iterable[Line], delimiter: str) -> tuple[list[str], list[Line]]:
    """One row, and the lines that it spans."""
    taken = []

    def texts() -> Iterator[str]:
        # The reader takes a further line only while it is inside a quoted cell.
        for line in lines:
            taken.append(line)
            yield line.text.rstrip(" " if delimiter == "\t" else None) + "\n"

    reader = csv.reader(texts(), delimiter=delimiter, strict=True, skipinitialspace=True)
    return next(reader), taken


def _is_row(line: Line, header: Header, quoted: list[str]) -> bool:
    """Whether a line is a row by itself. `quoted` is the other reading of it and its neighbours."""
    cells = line.text.split(header.delimiter)
    if not header.path < len(cells) <= len(header.names):
        return False
    if _names_audio(quoted, header):
        return len(cells) >= len(quoted) and _names_audio(list(map(unquote, cells)), header)
    return len(cells) == len(header.names)


def _swallows_rows(cells: list[str], header: Header) -> bool:
    spanning = [cell for cell in cells if "\n" in cell]
    ends_a_cell = rf'{SUFFIX}"? *([{re.escape(header.delimiter)}\n]|$)'
    if any(re.search(ends_a_cell, cell) for cell in spanning):
        return True
    if _names_audio(cells, header):
        return False
    # These paths have no extension, so only the number of delimiters tells.
    return any(cell.count(header.delimiter) >= len(header.names) - 1 for cell in spanning)


def _names_audio(cells: list[str], header: Header) -> bool:
    return header.path < len(cells) and bool(_AUDIO_CELL.search(cells[header.path]))
