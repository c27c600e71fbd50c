"""Lexicons, as wav2letter, Kaldi, the Montreal Forced Aligner, HTK and CMUdict write them."""

import logging
import re
from collections import Counter
from typing import NamedTuple

from w2v.errors import require
from w2v.text.fields import (
    MOST_TITLES,
    Row,
    announce,
    as_json,
    heading_rows,
    longest_word,
    read_some_lines,
    split_rows,
    without,
)
from w2v.text.normalise import Normaliser, fold

Lexicon = dict[str, list[list[str]]]  # a normalised word's spellings, in the file's order
MOST_ENTRIES = 3_000_000
_DECIMAL = re.compile(r"-?(\d*[.,]\d+(e[-+]?\d+)?|\d+\.|\de-\d+)", re.IGNORECASE | re.ASCII)
_VARIANT = re.compile(r"(?<=.)\(\d+\)$")  # as in CMUdict's READ(2)
_MOST_PROBABILITIES = 4  # one for the pronunciation, and three for the silences around it


class Entry(NamedTuple):
    word: str  # as the file writes it
    spelling: list[str]


def read_lexicon(file: str, encoding: str | None = None, normalise: Normaliser = fold) -> Lexicon:
    return by_word(read_entries(file, encoding), normalise)


def by_word(entries: list[Entry], normalise: Normaliser) -> Lexicon:
    """An entry that loses punctuation, as `a.` does, counts only if its word has no other."""
    plain: Lexicon = {}
    punctuated: Lexicon = {}
    with_punctuation = normalise.with_punctuation()
    unchanged = with_punctuation == normalise
    for written, spelling in entries:
        word = normalise(written)
        if word and " " not in word:  # or no transcript can have it
            same = unchanged or word == with_punctuation(written)
            spellings = (plain if same else punctuated).setdefault(word, [])
            if spelling not in spellings:
                spellings.append(spelling)
    return plain | {word: ways for word, ways in punctuated.items() if word not in plain}


def read_entries(file: str, encoding: str | None = None) -> list[Entry]:
    """Lines of `word token token ...`. Probabilities before the tokens are dropped."""
    lines = read_some_lines(file, encoding, MOST_ENTRIES, "lexicon")
    require(
        as_json(lines) is None,
        f"{file} is JSON. A lexicon has a word and its tokens on each line, with spaces between.",
    )
    rows, separator = split_rows(lines)
    uses = Counter(token for row in rows for token in set(row.fields[1:]))
    rows = _without_phrases(_without_prose(rows, separator, uses), separator, uses)
    require(rows, f"{file} is empty. It needs one word with its tokens a line.")
    spellings = [_after_word(row, separator) for row in rows]
    _drop_probabilities(rows, spellings)
    for row, spelling in zip(rows, spellings, strict=True):
        if not spelling:
            raise row.line.error("a word needs its tokens or phones after it, with spaces between")
    words = (_VARIANT.sub("", row.cells[0][0]) for row in rows)
    return list(map(Entry, words, spellings))


def _without_prose(rows: list[Row], separator: str, uses: Counter[str]) -> list[Row]:
    """A word may start with #, so prose is known by long words that are no other line's tokens."""

    def strangest(row: Row) -> int:
        word, *tokens = row.fields
        if fold(word).strip("#") in fold("".join(tokens)) and word.strip("#"):
            return 0  # they are its pieces
        return longest_word([token for token in tokens if uses[token] == 1])

    def is_comment(row: Row) -> bool:
        word, *tokens = row.fields
        if not word.startswith("#"):
            return False
        if word.strip("#"):
            return not tokens or strangest(row) > 3
        return not tokens or longest_word([t for t in tokens if uses[t] == in_doubt[t]]) > 2

    def is_title(row: Row) -> bool:
        fields = row.fields
        if len(rows) < 3 or any(uses[token] > 1 for token in fields[1:]):
            return False
        if separator:
            return len(row.cells) == 1
        usual = longest_word([token for token, count in uses.items() if count > 1])
        is_prose = fields[0].isalpha() and fields[0].isascii()
        return is_prose and usual > 0 and strangest(row) > max(4, usual + 1)

    in_doubt = Counter(t for row in rows if row.fields[0][0] == "#" for t in set(row.fields[1:]))
    rows = without(rows, is_comment, "taken for a comment")
    titles = heading_rows(rows)
    while titles < min(MOST_TITLES, len(rows)) and is_title(rows[titles]):
        titles += 1
    announce(rows[:titles], "taken for a heading")
    return rows[titles:]


def _without_phrases(rows: list[Row], separator: str, uses: Counter[str]) -> list[Row]:
    """Transcripts are split at spaces, so an entry such as `new york` could never be used."""

    def is_phrase(row: Row) -> bool:
        after_word = row.cells[0][1:] if len(row.cells) > 1 else []
        more = [field for field in after_word if not _is_probability(field)]
        # Where spaces separate, known tokens before a tab show that it is a stray one.
        return any(separator or uses[field] == 1 for field in more)

    if rows and all(map(is_phrase, rows)):
        raise rows[0].line.error("the first column must be one word; move the word there")
    return without(rows, is_phrase, "left out, as its word has a space in it", logging.WARNING)


def _after_word(row: Row, separator: str) -> list[str]:
    word, *fields = row.fields
    if separator and row.line.text.startswith(separator) and len(row.cells) == 1:
        raise row.line.error("the first column is empty; put the word there")
    if "#" in fields[1:-1] and "#" not in word:
        remark = fields[fields.index("#") + 1]  # as in CMUdict, unless # is a token
        if len(remark) > 3 or (len(remark) == 3 and remark.islower() and fields[0].isupper()):
            return fields[: fields.index("#")]
    if any(len(cell) > 1 and not all(map(_is_probability, cell)) for cell in row.cells[1:-1]):
        raise row.line.error("there is a column after the tokens; delete it")
    if fields and fields[0].lower() in ("[]", f"[{word.lower()}]") and longest_word(fields[1:]):
        return fields[1:]  # what HTK prints for the word
    return fields


def _drop_probabilities(rows: list[Row], spellings: list[list[str]]) -> None:
    """A column at a time. A line may lack them, as in the Montreal Forced Aligner's files."""
    left = list(zip(rows, spellings, strict=True))
    for _ in range(_MOST_PROBABILITIES):
        column = [(row.cells[0][0], "".join(spelling[:1])) for row, spelling in left]
        if not _holds_probabilities(column):
            return
        complete = all(_is_probability(first) for _, first in column)
        for (row, _), (word, first) in zip(left, column, strict=True):
            if not _is_probability(first) and [first] in row.cells[1:-1]:
                raise row.line.error(f"{first!r} stands among probabilities; give a number")
            if _is_probability(first) and word.startswith(first) and not complete:
                raise row.line.error(
                    f"{first} may be a token or a probability; give every line a probability"
                )
        left = [(row, spelling) for row, spelling in left if _is_probability("".join(spelling[:1]))]
        for _, spelling in left:
            del spelling[0]


def _holds_probabilities(column: list[tuple[str, str]]) -> bool:
    """Of (word, field). A 1 may also spell `1st`, or be one of a set of numbered phones."""
    numbers = [f for word, f in column if _is_probability(f) and not word.startswith(f)]
    numbered_phones = any(f.isdigit() and not _is_probability(f) for _, f in column)
    most = 2 * len(numbers) > len(column) and not numbered_phones
    return most or any(map(_DECIMAL.fullmatch, numbers))


def _is_probability(field: str) -> bool:
    return field in ("0", "1") or bool(_DECIMAL.fullmatch(field))
