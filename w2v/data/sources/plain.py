"""Lists without a header: fairseq's .tsv, wav2letter's .lst, and bare paths."""

import itertools
import re
from collections.abc import Iterator

from w2v.data.sources.list_file import SUFFIX, ListFile, distinct_ids
from w2v.data.sources.paths import with_byte_range
from w2v.data.utterance import Utterance
from w2v.errors import W2VError
from w2v.utils.lines import Line, id_from_path, unquote
from w2v.utils.places import Place

_NUMBER = r"\d[\d.,]*(?:[eE][-+]?\d+)?"
FAIRSEQ_ROW = re.compile(rf'([^\t]+?)\s*\t\s*"?{_NUMBER}"?\s*|(.+{SUFFIX}"?)[;,]"?\d+"?\s*')
WAV2LETTER_ROW = re.compile(rf"\s*(\S+)\s+(.+?{SUFFIX}\"?|\S*/\S+)\s+{_NUMBER}(?:\s+(.*))?")
PATH_ROW = re.compile(rf'.+{SUFFIX}"?\s*')


def read_fairseq(file: ListFile) -> Iterator[Utterance]:
    transcripts = _fairseq_transcripts(file)
    for line, text in zip(file.content(), transcripts, strict=False):
        row = FAIRSEQ_ROW.fullmatch(line.text)
        if not row:
            raise line.error("expected a path, a tab and a number of samples")
        path = unquote(row[1] or row[2])
        yield with_byte_range(Utterance(id_from_path(path), path, text))


def fairseq_companions(manifest: Place) -> list[Place]:
    files = (manifest.with_suffix(suffix) for suffix in (".wrd", ".ltr"))
    return [file for file in files if file.is_file()]


def read_wav2letter(file: ListFile) -> Iterator[Utterance]:
    return distinct_ids((line, _wav2letter_row(line)) for line in file.content())


def read_paths(file: ListFile) -> Iterator[Utterance]:
    for line in file.content():
        path = unquote(line.text)
        yield with_byte_range(Utterance(id_from_path(path), path))


def _wav2letter_row(line: Line) -> Utterance:
    row = WAV2LETTER_ROW.fullmatch(line.text)
    if not row:
        raise line.error("expected an id, a path, a duration and the words")
    return Utterance(row[1], unquote(row[2]), " ".join((row[3] or "").split()) or None)


def _fairseq_transcripts(manifest: ListFile) -> Iterator[str | None]:
    """Line n of the .wrd or .ltr file beside the list belongs to row n."""
    files = fairseq_companions(manifest.path)
    if not files:
        return itertools.repeat(None)
    rows = sum(1 for _ in manifest.content())
    lines = _one_line_per_row(manifest.beside(files[0].name), rows)
    if files[0].suffix == ".ltr":
        return (" ".join("".join(text.split()).replace("|", " ").split()) for text in lines)
    return (" ".join(text.split()) for text in lines)


def _one_line_per_row(file: ListFile, rows: int) -> Iterator[str]:
    filled = total = last_filled = 0
    for total, line in enumerate(file.lines(keep_blank=True), 1):
        if line.text.strip():
            filled += 1
            last_filled = total
    # Blank lines are spacing if the others match the rows, and otherwise empty transcripts.
    if filled != rows and not last_filled <= rows <= total:
        raise W2VError(
            f"{file.path} has {last_filled} lines, and the list beside it has {rows} rows. "
            "They are matched line by line, so write the two again together."
        )
    return (line.text for line in file.lines(keep_blank=filled != rows))
