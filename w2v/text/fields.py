"""The fields of a token file's or a lexicon's lines, however they are separated."""

import csv
import itertools
import json
import logging
import re
import unicodedata
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from w2v.errors import W2VError, require
from w2v.utils.lines import Line, read_lines, unquote

logger = logging.getLogger(__name__)

LONGEST_LINE = 2000  # characters
MOST_TITLES = 4  # lines before the entries
_FIRST_CELL = r'("(?:[^"]|"")*"|[^\s"]+?)'
_HEADINGS = re.compile(
    r"(word|token|symbol|pronunciation|spelling|phone|phoneme|count|id|index|prob|probability)s?",
    re.IGNORECASE,
)


class Row(NamedTuple):
    line: Line
    cells: list[list[str]]  # the fields of each column that has any
    fields: list[str]  # of all columns


def read_some_lines(file: str, encoding: str | None, most: int, kind: str) -> list[Line]:
    lines = read_lines(Path(file).expanduser(), encoding=encoding)
    found = list(itertools.islice(lines, most + 1))
    require(len(found) <= most, f"{file} has over {most:,} lines, the limit for a {kind}. Cut it.")
    return found


def as_json(lines: list[Line]) -> Any:
    """The object or array that the lines hold, or None. `{` and `[` are also tokens."""
    named = bool(lines) and ".json" in lines[0].file.suffixes
    if not named and not (lines and lines[0].text.lstrip().startswith(("{", "["))):
        return None
    try:
        return json.loads("\n".join(line.text for line in lines))
    except (ValueError, RecursionError) as error:
        if named:
            raise W2VError(f"{lines[0].file} is not valid JSON ({error}). Mend it.") from error
        return None


def split_rows(lines: list[Line]) -> tuple[list[Row], str]:
    """With the separator of the table's columns, which is empty if it has only spaces."""
    for line in lines:
        if len(line.text) > LONGEST_LINE:
            raise line.error(f"a line may have {LONGEST_LINE} characters; give one entry a line")
    lines = [line for line in lines if not line.text.lstrip().startswith(";;;")]  # CMUdict's
    separator = _separator([line.text.strip(" ") for line in lines])
    rows = []
    for line in lines:
        if cells := _cells(line, separator):
            rows.append(
                Row(line, cells, cells[0] if len(cells) == 1 else [*itertools.chain(*cells)])
            )
    return rows, separator


def heading_rows(rows: list[Row]) -> int:
    """How many rows there are up to the one that names the columns, if one does."""
    for number, row in enumerate(rows[:MOST_TITLES], 1):
        if len(row.fields) > 1 and is_heading(row.fields):
            if not row.fields[0].lower().startswith(("word", "token", "symbol", "phone")):
                raise row.line.error("the first column must be the word or token; move it there")
            return number
    return 0


def is_heading(fields: Sequence[str]) -> bool:
    """`word word` is a word that is its own token."""
    distinct = len({field.lower() for field in fields}) == len(fields)
    return distinct and all(map(_HEADINGS.fullmatch, fields))


def longest_word(fields: Sequence[str]) -> int:
    """The most letters in a row. Prose has more than most tokens do."""
    return max(map(len, re.findall(r"[^\W\d_]+", " ".join(fields))), default=0)


def without(
    rows: list[Row], unwanted: Callable[[Row], bool], outcome: str, level: int = logging.INFO
) -> list[Row]:
    verdicts = list(map(unwanted, rows))
    announce(list(itertools.compress(rows, verdicts)), outcome, level)
    return [row for row, verdict in zip(rows, verdicts, strict=True) if not verdict]


def announce(rows: Sequence[Row], outcome: str, level: int = logging.INFO) -> None:
    """One line for all the rows that were treated alike."""
    if rows:
        first = rows[0].line
        others = len(rows) - 1
        more = f", and so {'is' if others == 1 else 'are'} {others} more" if others else ""
        place = f"{first.file}: line {first.number} ({first.text[:40]!r})"
        logger.log(level, f"{place} is {outcome}{more}.")


def _separator(texts: list[str]) -> str:
    """It follows the first cell of most lines. Where there are semicolons, commas are decimal."""
    texts = [text for text in texts if text.strip(",;\t") and not text.startswith("#")]
    if 2 * sum("\t" in text.strip() for text in texts) > len(texts):
        return "\t"
    for separator in ";,":
        start = re.compile(rf"{_FIRST_CELL}{separator}.")
        if 2 * sum(bool(start.match(text)) for text in texts) > len(texts):
            return separator
    return ""


def _cells(line: Line, separator: str) -> list[list[str]]:
    text = unicodedata.normalize("NFC", line.text)
    if separator in ("", "\t"):
        cells = [unquote(cell) if cell.strip() != '" "' else cell for cell in text.split("\t")]
    else:
        try:
            text = re.sub(rf'" +(?={separator}|$)', '"', text)  # padding after a quoted cell
            reader = csv.reader([text], delimiter=separator, skipinitialspace=True, strict=True)
            cells = next(reader, [])
        except csv.Error as error:
            raise line.error(f"its quotes do not pair up ({error}); mend them") from error
    return [fields for cell in cells if (fields := cell.split())]
