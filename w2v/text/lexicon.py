"""Token files and lexicons, as wav2letter, fairseq, Kaldi and CMUdict write them."""

import logging
import re
import unicodedata
from pathlib import Path

from w2v.errors import require
from w2v.text.normalise import fold
from w2v.utils.lines import Line, read_lines, unquote

logger = logging.getLogger(__name__)

Lexicon = dict[str, list[list[str]]]  # a folded word's spellings, in the file's order
_COMMENT = re.compile(r"\s*(;;;|#\S*\s.*[^\W\d]{3})")  # `#` may be a token, so it needs prose too
_PROBABILITY = re.compile(r"\d[.,]\d+(e-\d+)?|1")
_HEADINGS = {"word", "words", "token", "tokens"}


def read_tokens(file: str) -> list[list[str]]:
    """Each token with its aliases. A column of counts or ids, as fairseq has, is dropped."""
    rows = _rows(file)
    counted = all(re.fullmatch(r"\d+( #\S+)?", " ".join(fields[1:])) for _, fields in rows)
    first_seen: dict[str, int] = {}
    for line, fields in rows:
        del fields[1 if counted else len(fields) :]
        for token in fields:
            if first_seen.setdefault(token, line.number) != line.number:
                raise line.error(f"{token!r} is on line {first_seen[token]} too; delete one")
    return [fields for _, fields in rows]


def read_lexicon(file: str) -> Lexicon:
    """Lines of `word token token ...`. Columns of probabilities, as Kaldi has, are dropped."""
    rows, numbers = _rows(file), 0
    while all(_PROBABILITY.fullmatch("".join(row[numbers + 1 :][:1])) for _, row in rows):
        numbers += 1
    lexicon: Lexicon = {}
    for line, (word, *spelling) in rows:
        if "#" in spelling[1:-1] and len(spelling[spelling.index("#") + 1]) > 3:
            del spelling[spelling.index("#") :]  # CMUdict's remarks
        if not (spelling := spelling[numbers:]):
            raise line.error("a word needs its tokens or phones after it, with spaces between")
        spellings = lexicon.setdefault(fold(re.sub(r"(?<=.)\(\d+\)$", "", word)), [])
        if spelling not in spellings:
            spellings.append(spelling)
    return lexicon


def _rows(file: str) -> list[tuple[Line, list[str]]]:
    """Fields, without comments or a heading."""
    lines = [line for line in read_lines(Path(file).expanduser()) if not _COMMENT.match(line.text)]
    # A table's separator follows the first field of every line, but perhaps for a title.
    cell, body = r'("(?:[^"]|"")*"|[^\s"]+?)', lines[1:] if len(lines) > 2 else lines
    table = next((c for c in "\t,;" if all(re.match(rf"{cell}{c}.", x.text) for x in body)), None)
    rows = []
    for line in lines:
        text = unicodedata.normalize("NFC", line.text)
        cells = [unquote(cell).split() for cell in (text.split(table) if table else [text])]
        if len(cells) > 2 and any(len(cell) > 1 for cell in cells[1:-1]) and cells[-1]:
            raise line.error("there is a column after the tokens; delete it")
        if (not table or len(cells) > 1) and (fields := [f for cell in cells for f in cell]):
            rows.append((line, fields))
        elif line is lines[0]:
            logger.info(f"{file}: line {line.number} is taken for a title.")
    if rows and _is_heading(rows[0][1]):
        del rows[0]
    require(rows, f"{file} is empty. It needs one token, or one word with its tokens, a line.")
    return rows


def _is_heading(fields: list[str]) -> bool:
    second = r"(pronunciation|spelling|phone|phoneme|token|count|id|index)s?"
    return fields[0].lower() in _HEADINGS and bool(
        re.fullmatch(second, "".join(fields[1:]), re.I) or len(fields) == 1
    )
