"""Lists without a header: fairseq's .tsv, wav2letter's .lst, and bare paths."""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path

from w2v.data.audio.containers import AUDIO_SUFFIXES
from w2v.data.utterance import Utterance
from w2v.errors import W2VError
from w2v.utils.lines import Line, content_lines, id_from_path, read_lines, unquote

_SUFFIX = "(?i:" + "|".join(re.escape(suffix) for suffix in sorted(AUDIO_SUFFIXES)) + ")"
_NUMBER = r"\d[\d.,]*(?:[eE][-+]?\d+)?"
FAIRSEQ_ROW = re.compile(rf'([^\t]+?)\s*\t\s*"?{_NUMBER}"?\s*|(.+{_SUFFIX}"?)[;,]"?\d+"?\s*')
WAV2LETTER_ROW = re.compile(rf"\s*(\S+)\s+(.+?{_SUFFIX}\"?|\S*/\S+)\s+{_NUMBER}(?:\s+(.*))?")
PATH_ROW = re.compile(rf'.+{_SUFFIX}"?\s*')
NAMES_AUDIO = re.compile(rf"{_SUFFIX}(?![\w/.-])")


def lines_from(first: Line) -> Iterator[Line]:
    return (line for line in content_lines(first.file) if line.number >= first.number)


def read_fairseq(first: Line) -> Iterator[Utterance]:
    transcripts = _fairseq_transcripts(first)
    for line, text in zip(lines_from(first), transcripts, strict=False):
        row = FAIRSEQ_ROW.fullmatch(line.text)
        if not row:
            raise line.error("expected a path, a tab and a number of samples")
        path = unquote(row[1] or row[2])
        yield Utterance(id_from_path(path), path, text)


def read_wav2letter(first: Line) -> Iterator[Utterance]:
    for line in lines_from(first):
        row = WAV2LETTER_ROW.fullmatch(line.text)
        if not row:
            raise line.error("expected an id, a path, a duration and the words")
        yield Utterance(row[1], unquote(row[2]), " ".join((row[3] or "").split()) or None)


def read_paths(first: Line) -> Iterator[Utterance]:
    for line in lines_from(first):
        path = unquote(line.text)
        yield Utterance(id_from_path(path), path)


def _fairseq_transcripts(first: Line) -> Iterator[str | None]:
    """Line n of the .wrd or .ltr file beside the list belongs to row n."""
    for suffix in (".wrd", ".ltr"):
        file = first.file.with_suffix(suffix)
        if file.is_file():
            lines = _one_line_per_row(file, sum(1 for _ in lines_from(first)))
            if suffix == ".ltr":
                return (" ".join("".join(text.split()).replace("|", " ").split()) for text in lines)
            return (" ".join(text.split()) for text in lines)
    return itertools.repeat(None)


def _one_line_per_row(file: Path, rows: int) -> Iterator[str]:
    filled = total = last_filled = 0
    for total, line in enumerate(read_lines(file, keep_blank=True), 1):
        if line.text.strip():
            filled, last_filled = filled + 1, total
    # Blank lines are spacing if the others match the rows, and otherwise empty transcripts.
    if filled != rows and not last_filled <= rows <= total:
        raise W2VError(
            f"{file} has {last_filled} lines, and the list beside it has {rows} rows. "
            "They are matched line by line, so write the two again together."
        )
    return (line.text for line in read_lines(file, keep_blank=filled != rows))
