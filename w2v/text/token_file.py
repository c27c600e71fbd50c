"""Token files, as wav2letter, fairseq, Kaldi, SentencePiece and transformers write them."""

import re
import unicodedata
from typing import Any

from w2v.errors import require
from w2v.text.fields import (
    MOST_TITLES,
    Row,
    announce,
    as_json,
    heading_rows,
    is_heading,
    longest_word,
    read_some_lines,
    split_rows,
    without,
)
from w2v.text.normalise import TAG

MOST_TOKENS = 100_000
# A count, an id or SentencePiece's score; fairseq may put a flag after it.
_NUMBER = re.compile(r"-?\d+([.,]\d+| \d{3})*(e[-+]?\d+)?( #\S+)?", re.IGNORECASE | re.ASCII)


def read_tokens(file: str, encoding: str | None = None) -> list[list[str]]:
    """Each token with its aliases. A column of counts, scores or ids is dropped."""
    lines = read_some_lines(file, encoding, MOST_TOKENS, "token file")
    if (vocabulary := as_json(lines)) is not None:
        return [[token] for token in _from_json(file, vocabulary)]
    rows, separator = split_rows(lines)
    rows = _without_prose(rows, separator)
    require(rows, f"{file} is empty. It needs one token a line.")
    listed = _without_numbers(rows)
    first_seen: dict[str, int] = {}
    for (line, _, _), tokens in zip(rows, listed, strict=True):
        for token in tokens:
            if first_seen.setdefault(token, line.number) != line.number:
                raise line.error(f"{token!r} is on line {first_seen[token]} too; delete one")
    return listed


def _from_json(file: str, vocabulary: Any) -> list[str]:
    if isinstance(vocabulary, dict) and all(isinstance(n, int) for n in vocabulary.values()):
        vocabulary = sorted(vocabulary, key=vocabulary.__getitem__)
    require(
        vocabulary
        and isinstance(vocabulary, list)
        and all(isinstance(token, str) and token for token in vocabulary),
        f'{file} is JSON, but no vocabulary. Give one like {{"a": 0, "b": 1}}, for one language.',
    )
    require(
        len(vocabulary) <= MOST_TOKENS,
        f"{file} has over {MOST_TOKENS:,} tokens, the limit for a token file. Cut it.",
    )
    return list(dict.fromkeys(unicodedata.normalize("NFC", token) for token in vocabulary))


def _without_prose(rows: list[Row], separator: str) -> list[Row]:
    def is_comment(row: Row) -> bool:
        fields = row.fields
        return fields[0].startswith("#") and longest_word(fields[1:]) > 2 and not _counted(fields)

    rows = without(rows, is_comment, "taken for a comment")
    titles = heading_rows(rows)
    while titles < min(MOST_TITLES, len(rows) - 1) and _is_title(
        rows[titles], rows[titles + 1 :], separator
    ):
        titles += 1
    announce(rows[:titles], "taken for a heading")
    return rows[titles:]


def _is_title(row: Row, later: list[Row], separator: str) -> bool:
    """Among word pieces, `word` is one of them."""
    fields = row.fields
    if _counted(fields) or TAG.fullmatch(fields[0]):
        return False
    if len(fields) > 1 and separator and len(row.cells) == 1:
        return True
    tokens = [other.fields[0] for other in later if not is_heading(other.fields)]
    pieces = longest_word([token for token in tokens if not TAG.fullmatch(token)]) > 1
    prose = is_heading(fields) or (longest_word(fields[:1]) > 2 and longest_word(fields[1:]) > 3)
    return prose and (not pieces or (len(fields) > 1 and _counted(later[-1].fields)))


def _without_numbers(rows: list[Row]) -> list[list[str]]:
    listed = [row.fields for row in rows]
    if 2 * sum(map(_counted, listed)) <= len(listed):
        ids_first = any(
            all(len(row) == 2 and row[0] == str(n) for n, row in enumerate(listed, start))
            for start in (0, 1)
        )
        return [row[1:] for row in listed] if ids_first else listed
    for line, _, fields in rows:
        if len(fields) == 1 and line.text[0].isspace() and _NUMBER.fullmatch(fields[0]):
            raise line.error("a space cannot be a token here; write | for the gap between words")
        if len(fields) > 1 and not _counted(fields):
            raise line.error("most lines have a token and a number; make this one like them")
    return [fields[:1] for fields in listed]


def _counted(fields: list[str]) -> bool:
    return bool(_NUMBER.fullmatch(" ".join(fields[1:])))
