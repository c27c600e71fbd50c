"""Lexicons and token files, as speech toolkits write them and as people save them.

Lexicons come from wav2letter, Kaldi, the Montreal Forced Aligner, HTK and CMUdict. Token files come
from wav2letter, fairseq, Kaldi, SentencePiece and transformers. Comments, a header and a title
above the header are left out. Every other line must be an entry.
"""

import csv
import itertools
import json
import logging
import re
import unicodedata
from pathlib import Path
from typing import Any, NamedTuple

from w2v.errors import W2VError, require
from w2v.text.normalise import Normaliser, fold
from w2v.utils.lines import Line, read_lines, unquote

logger = logging.getLogger(__name__)

Lexicon = dict[str, list[list[str]]]  # a normalised word's spellings, in the file's order

MOST_ENTRIES = 3_000_000  # far above any real lexicon; it keeps a wrong file from filling memory
MOST_TOKENS = 100_000  # above any vocabulary of word pieces that CTC is trained with
LONGEST_LINE = 2000  # characters; a longer line holds many entries, or is no entry
_HEADER_ROWS = 5  # a header is among this many first rows
_MOST_PROBABILITIES = 4  # one for the pronunciation, and three for the silences around it

_DECIMAL = re.compile(r"-?(\d*[.,]\d+(e[-+]?\d+)?|\d+\.|\de-\d+)", re.IGNORECASE | re.ASCII)
# A count, an id or SentencePiece's score. fairseq may put a flag after it.
_NUMBER = re.compile(r"-?\d+([.,]\d+| \d{3})*(e[-+]?\d+)?( #\S+)?", re.IGNORECASE | re.ASCII)
_VARIANT = re.compile(r"(?<=.)\(\d+\)$")  # as in CMUdict's READ(2)
_TOKEN_HEADING = re.compile(r"(token|symbol|phone|phoneme)s?", re.IGNORECASE)
_HEADING = re.compile(
    rf"{_TOKEN_HEADING.pattern}|(word|pronunciation|spelling|count|id|index|prob|probability)s?",
    re.IGNORECASE,
)


class Entry(NamedTuple):
    word: str  # as the file writes it
    spelling: list[str]


class _Row(NamedTuple):
    line: Line
    cells: list[list[str]]  # the fields of each column that has any
    fields: list[str]  # of all columns


# Lexicons


def read_lexicon(file: str, encoding: str | None = None, normalise: Normaliser = fold) -> Lexicon:
    return by_word(read_entries(file, encoding), normalise)


def by_word(entries: list[Entry], normalise: Normaliser) -> Lexicon:
    """An entry that loses punctuation, as `a.` does, counts only if its word has no other."""
    plain: Lexicon = {}
    punctuated: Lexicon = {}
    with_punctuation = normalise.with_punctuation()
    keeps_punctuation = with_punctuation == normalise
    for written, spelling in entries:
        word = normalise(written)
        if not word or " " in word:  # no transcript can have such a word
            continue
        is_plain = keeps_punctuation or word == with_punctuation(written)
        spellings = (plain if is_plain else punctuated).setdefault(word, [])
        if spelling not in spellings:
            spellings.append(spelling)
    return plain | {word: ways for word, ways in punctuated.items() if word not in plain}


def read_entries(file: str, encoding: str | None = None) -> list[Entry]:
    """Lines of `word token token ...`. Probabilities before the tokens are dropped."""
    lines = _read_lines(file, encoding, MOST_ENTRIES, "lexicon")
    require(
        _as_json(lines) is None,
        f"{file} is JSON. A lexicon has a word and its tokens on each line, with spaces between.",
    )
    rows, separator = _split_rows(lines)
    require(rows, f"{file} is empty. It needs one word with its tokens a line.")
    rows = _without_phrases(rows, separator)
    spellings = [_after_word(row, separator) for row in rows]
    _drop_probabilities(rows, spellings)
    for row, spelling in zip(rows, spellings, strict=True):
        if not spelling:
            raise row.line.error("a word needs its tokens or phones after it, with spaces between")
    _refuse_prose(rows, spellings)
    words = (_VARIANT.sub("", row.fields[0]) for row in rows)
    return list(map(Entry, words, spellings))


def _without_phrases(rows: list[_Row], separator: str) -> list[_Row]:
    """Transcripts are split at spaces, so an entry such as `new york` could never be used."""

    def is_phrase(row: _Row) -> bool:
        return len(row.cells) > 1 and not all(map(_is_probability, row.cells[0][1:]))

    phrases = list(filter(is_phrase, rows))
    # In a file that has no columns, the tab may be a stray one between two tokens.
    if phrases and (not separator or len(phrases) == len(rows)):
        raise phrases[0].line.error("the first column must be one word; put a tab after the word")
    _announce([row.line for row in phrases], "left out, as its word has a space in it")
    return list(itertools.filterfalse(is_phrase, rows))


def _after_word(row: _Row, separator: str) -> list[str]:
    word, *fields = row.fields
    if separator and row.line.text.startswith(separator) and len(row.cells) == 1:
        raise row.line.error("the first column is empty; put the word there")
    if "#" in fields[1:-1] and "#" not in word:
        at = fields.index("#")
        if re.match(r"[^\W\d_]{3}", fields[at + 1]):  # a remark, as in CMUdict
            return fields[:at]
    if any(len(cell) > 1 and not all(map(_is_probability, cell)) for cell in row.cells[1:-1]):
        raise row.line.error("there is a column after the tokens; delete it")
    if len(fields) > 1 and fields[0].lower() in ("[]", f"[{word.lower()}]"):
        return fields[1:] if fields[1:] != ["|"] else fields  # HTK's text to print, or a tag
    return fields


def _drop_probabilities(rows: list[_Row], spellings: list[list[str]]) -> None:
    """A column at a time. A line may lack them, as in the Montreal Forced Aligner's files."""
    left = list(zip(rows, spellings, strict=True))
    for _ in range(_MOST_PROBABILITIES):
        column = [(row, spelling[0]) for row, spelling in left if spelling]
        if not _holds_probabilities(column):
            return
        is_complete = all(_is_probability(field) for _, field in column)
        for row, field in column:
            if not _is_probability(field) and [field] in row.cells[1:-1]:
                raise row.line.error(f"{field!r} stands among probabilities; give a number")
            if _is_probability(field) and row.fields[0].startswith(field) and not is_complete:
                raise row.line.error(
                    f"{field} may be a token or a probability; give every line a probability"
                )
        left = [
            (row, spelling) for row, spelling in left if spelling and _is_probability(spelling[0])
        ]
        for _, spelling in left:
            del spelling[0]


def _holds_probabilities(column: list[tuple[_Row, str]]) -> bool:
    """A 1 need not be a probability: it may spell `1st`, or be one of a set of numbered phones."""
    numbers = [
        field
        for row, field in column
        if _is_probability(field) and not row.fields[0].startswith(field)
    ]
    has_numbered_phones = any(field.isdigit() and not _is_probability(field) for _, field in column)
    are_most = 2 * len(numbers) > len(column) and not has_numbered_phones
    return are_most or any(map(_DECIMAL.fullmatch, numbers))


def _is_probability(field: str) -> bool:
    return field in ("0", "1") or bool(_DECIMAL.fullmatch(field))


# Token files


def read_tokens(file: str, encoding: str | None = None) -> list[list[str]]:
    """Each token with its aliases. A column of counts, scores or ids is dropped."""
    lines = _read_lines(file, encoding, MOST_TOKENS, "token file")
    if (vocabulary := _as_json(lines)) is not None:
        return [[token] for token in _tokens_in_json(file, vocabulary)]
    rows, _ = _split_rows(lines)
    require(rows, f"{file} is empty. It needs one token a line.")
    _refuse_prose(rows, [row.fields[1:] for row in rows])
    listed = _without_numbers(rows)
    first_seen: dict[str, int] = {}
    for (line, _, _), tokens in zip(rows, listed, strict=True):
        for token in tokens:
            if first_seen.setdefault(token, line.number) != line.number:
                raise line.error(f"{token!r} is on line {first_seen[token]} too; delete one")
    return listed


def _tokens_in_json(file: str, vocabulary: Any) -> list[str]:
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


def _without_numbers(rows: list[_Row]) -> list[list[str]]:
    listed = [row.fields for row in rows]
    if 2 * sum(map(_is_counted, listed)) <= len(listed):
        has_ids_first = any(
            all(len(fields) == 2 and fields[0] == str(n) for n, fields in enumerate(listed, start))
            for start in (0, 1)
        )
        return [fields[1:] for fields in listed] if has_ids_first else listed
    for line, _, fields in rows:
        if len(fields) == 1 and line.text[0].isspace() and _NUMBER.fullmatch(fields[0]):
            raise line.error("a space cannot be a token here; write | for the gap between words")
        if len(fields) > 1 and not _is_counted(fields):
            raise line.error("most lines have a token and a number; make this one like them")
    return [fields[:1] for fields in listed]


def _is_counted(fields: list[str]) -> bool:
    return bool(_NUMBER.fullmatch(" ".join(fields[1:])))


# The rows of either kind of file


def _read_lines(file: str, encoding: str | None, most: int, kind: str) -> list[Line]:
    lines = list(itertools.islice(read_lines(Path(file).expanduser(), encoding=encoding), most + 1))
    require(len(lines) <= most, f"{file} has over {most:,} lines, the limit for a {kind}. Cut it.")
    return lines


def _as_json(lines: list[Line]) -> Any:
    """The object or array that the lines hold, or None, since `{` and `[` are also tokens."""
    is_named_json = bool(lines) and ".json" in Path(lines[0].file.name).suffixes
    if not is_named_json and not (lines and lines[0].text.lstrip().startswith(("{", "["))):
        return None
    try:
        return json.loads("\n".join(line.text for line in lines))
    except (ValueError, RecursionError) as error:
        if is_named_json:
            raise W2VError(f"{lines[0].file} is not valid JSON ({error}). Mend it.") from error
        return None


def _split_rows(lines: list[Line]) -> tuple[list[_Row], str]:
    """The entries, and the separator of their columns, which is empty if there are only spaces."""
    for line in lines:
        if len(line.text) > LONGEST_LINE:
            raise line.error(f"a line may have {LONGEST_LINE} characters; give one entry a line")
    _announce(list(filter(_is_comment, lines)), "a comment")
    lines = list(itertools.filterfalse(_is_comment, lines))
    separator = _separator([line.text.strip(" ") for line in lines])
    rows = []
    for line in lines:
        if cells := _cells(line, separator):
            fields = cells[0] if len(cells) == 1 else [*itertools.chain(*cells)]
            rows.append(_Row(line, cells, fields))
    for count, row in enumerate(rows[:_HEADER_ROWS], 1):
        if _is_header(row.fields, rows[: count - 1]):
            first, *others = (heading.lower().removesuffix("s") for heading in row.fields)
            if "word" in others or not (first == "word" or _TOKEN_HEADING.fullmatch(first)):
                raise row.line.error("the first column must be the word or token; move it there")
            _announce([row.line for row in rows[:count]], "a heading")
            return rows[count:], separator
    return rows, separator


def _is_comment(line: Line) -> bool:
    """`# 12` is no comment: it is how fairseq lists the token #. Excel's `sep=;` counts as one."""
    text = line.text.strip()
    is_remark = text.startswith("# ") and not _is_counted(text.split())
    return is_remark or text.startswith(";;;") or bool(re.fullmatch("sep=.?", text))


def _is_header(fields: list[str], above: list[_Row]) -> bool:
    """`word` alone is a word piece, and `word word` is a word that is its own token."""
    if len(fields) == 1:
        follows_tokens = any(len(row.fields) == 1 for row in above)
        return bool(_TOKEN_HEADING.fullmatch(fields[0])) and not follows_tokens
    return all(map(_HEADING.fullmatch, fields)) and len(set(map(str.lower, fields))) == len(fields)


def _refuse_prose(rows: list[_Row], tokens: list[list[str]]) -> None:
    """A title without a header, or a comment without its space, must not become an entry.

    The sign is a token of four letters that is no part of its word, and is in no other such line.
    A line with columns is always an entry.
    """
    suspects = [n for n, row in enumerate(rows) if n == 0 or row.fields[0].startswith("#")]
    others = set(range(len(rows))) - set(suspects)
    known = {token for n in others for token in tokens[n]}
    for n in suspects:
        line, cells, (word, *_) = rows[n]
        if len(cells) > 1 or not re.match("[A-Za-z#]", word):
            continue
        for token in tokens[n]:
            if (
                re.match(r"[^\W\d_]{4}", token)
                and token not in known
                and fold(token) not in fold(word)
            ):
                raise line.error(
                    "this looks like a title or a comment. If it is, start it with '# '. If it is "
                    f"an entry, put a tab after {word!r}"
                )


def _separator(texts: list[str]) -> str:
    """The sign after most lines' first cell. Semicolons come first, as commas may be decimal."""
    texts = [text for text in texts if text.strip(",;\t")]
    if 2 * sum("\t" in text.strip() for text in texts) > len(texts):
        return "\t"
    for separator in ";,":
        first_cell = re.compile(rf'("(?:[^"]|"")*"|[^\s"]+?){separator}.')
        if 2 * sum(bool(first_cell.match(text)) for text in texts) > len(texts):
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


def _announce(lines: list[Line], outcome: str) -> None:
    """One message for all the lines that were treated alike."""
    if lines:
        first, *others = lines
        more = f" The same goes for {len(others)} more." if others else ""
        logger.info(f"{first.file}: line {first.number} ({first.text[:40]!r}) is {outcome}.{more}")
