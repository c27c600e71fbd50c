"""Token files and lexicons, as wav2letter, fairseq, Kaldi and CMUdict write them."""

import re
import unicodedata
from pathlib import Path

from w2v.data.lists.text import Line, read_lines, unquote
from w2v.errors import require
from w2v.text.normalise import fold

Lexicon = dict[str, list[list[str]]]  # a folded word's spellings, in the file's order
_COMMENT = re.compile(r"\s*(;;;|#\S*\s.*[^\W\d]{3})")  # `#` may be a token, so it needs prose too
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
    """Lines of `word token token ...`. Kaldi's column of probabilities is dropped."""
    rows = _rows(file)
    weighted = all(re.fullmatch(r"[01][.,]\d+(e-\d+)?|1", "".join(row[1:2])) for _, row in rows)
    lexicon: Lexicon = {}
    for line, (word, *spelling) in rows:
        if "#" in spelling[1:-1] and len(spelling[spelling.index("#") + 1]) > 3:
            del spelling[spelling.index("#") :]  # CMUdict's remarks
        if not (spelling := spelling[weighted:]):
            raise line.error("a word needs its tokens or phones after it, with spaces between")
        spellings = lexicon.setdefault(fold(re.sub(r"(?<=.)\(\d+\)$", "", word)), [])
        if spelling not in spellings:
            spellings.append(spelling)
    return lexicon


def _rows(file: str) -> list[tuple[Line, list[str]]]:
    """Fields, without comments or a heading."""
    lines = [line for line in read_lines(Path(file).expanduser()) if not _COMMENT.match(line.text)]
    # A spreadsheet's separator follows the first field of every line.
    cell = r'("(?:[^"]|"")*"|[^\s"]+?)'
    table = next((c for c in ",;" if all(re.match(rf"{cell}{c}.", x.text) for x in lines)), "\t")
    rows = []
    for line in lines:
        cells = unicodedata.normalize("NFC", line.text).split(table)
        if fields := [field for text in cells for field in unquote(text).split()]:
            rows.append((line, fields))
    if rows and _is_heading(rows[0][1]):
        del rows[0]
    require(rows, f"{file} is empty. It needs one token, or one word with its tokens, a line.")
    return rows


def _is_heading(fields: list[str]) -> bool:
    second = r"(pronunciation|spelling|phone|phoneme|token|count|id|index)s?"
    return fields[0].lower() in _HEADINGS and bool(
        re.fullmatch(second, "".join(fields[1:]), re.I) or len(fields) == 1
    )
