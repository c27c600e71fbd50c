"""Telling a list's format from its first lines, unless list_format= names it."""

import itertools
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from w2v.data.sources import json_lines, kaldi, lhotse, plain, tables
from w2v.data.sources.config import SourceConfig
from w2v.data.sources.list_file import NAMES_AUDIO, ListFile
from w2v.data.sources.paths import BYTE_RANGE, roots_of
from w2v.data.sources.records import Listed
from w2v.errors import W2VError, require
from w2v.utils.lines import Line, is_comment, unquote
from w2v.utils.places import Place, is_url

_SNIFFED_LINES = 30  # enough for any title and comments, and a wrong file is soon refused
_GUESSED = ("auto", "folder", "shards")  # the values of list_format that name no kind of list
_SCP_ROW = re.compile(
    r"\S+\s+\S*(flac|sox|sph2pipe|ffmpeg)\s+[-/].*\||[^\s/\\]+\s+(\.{0,2}|\w+:/)/\S+"
)


@dataclass
class Format:
    name: str
    read: Callable[[ListFile], Iterator[Listed]]  # the scan calls this for the rows
    # The files that are read with the list, such as Kaldi's `text`.
    companions: Callable[[Place], list[Place]] = field(default=lambda _: [])


def _read_json(file: ListFile) -> Iterator[Listed]:
    """The first entry says whether the manifest is Lhotse's."""
    entries = json_lines.entries(file.content())
    for line, first in entries:
        is_lhotse = file.config.columns.path is None and lhotse.is_entry(first)
        read = lhotse.read_manifest if is_lhotse else json_lines.read_manifest
        yield from read(file, itertools.chain([(line, first)], entries))


FORMATS = {
    "table": Format("table", tables.read_table),
    "json": Format("JSON manifest", _read_json, lhotse.companions),
    "kaldi": Format("Kaldi", kaldi.read_kaldi, kaldi.companions),
    "fairseq": Format("fairseq", plain.read_fairseq, plain.fairseq_companions),
    "wav2letter": Format("wav2letter", plain.read_wav2letter),
    "paths": Format("list of paths", plain.read_paths),
}


def open_list(path: Place, config: SourceConfig) -> tuple[ListFile, Format]:
    """The first line that is a header or a row decides the format."""
    file = ListFile(path, config, roots_of(path, config))
    above: list[Line] = []  # titles, or the root line of a fairseq list
    for line in itertools.islice(file.lines(), _SNIFFED_LINES):
        if format := _recognise(file, line):
            file.preamble = line.number - 1
            _read_preamble(file, format, above)
            return file, format
        if is_comment(line):
            file.skip(line)
        elif NAMES_AUDIO.search(line.text):  # a row in no known format, perhaps under its header
            raise _unknown(file, above[-1] if above and _has_cells(above[-1]) else line)
        else:
            above.append(line)
    require(above, f"{path} is empty, or starts with only comments. Give a list with rows.")
    if len(above) == 1 and unquote(above[0].text).startswith("/"):
        raise W2VError(
            f"{path} has no rows, only the root line of a fairseq manifest. Write it again, with "
            "the extension that the audio has, or give the audio's folder itself."
        )
    raise _unknown(file, above[0])


def _recognise(file: ListFile, line: Line) -> Format | None:
    """The format that has this line as its header or its first row."""
    named = file.config.list_format
    is_guessed = named in _GUESSED
    if (is_guessed or named == "json") and json_lines.JSON_START.match(line.text):
        return FORMATS["json"]
    if (is_guessed or named == "table") and tables.header_in(line, file.config):
        return FORMATS["table"]
    if is_comment(line) or named in ("json", "table"):
        return None
    name = _guess(line) if is_guessed else named
    is_root = name == "fairseq" and not plain.FAIRSEQ_ROW.fullmatch(line.text)
    is_title = name == "kaldi" and _is_title(line) and len(line.text.split()) > 2
    return None if is_root or is_title else FORMATS.get(name)


def _guess(line: Line) -> str:
    if line.file.suffix.lower() == ".scp" or _SCP_ROW.fullmatch(line.text.strip()):
        return "kaldi"
    if row := plain.FAIRSEQ_ROW.fullmatch(line.text):
        path = row[1] or row[2]
        if plain.PATH_ROW.fullmatch(path) or BYTE_RANGE.fullmatch(unquote(path)):
            return "fairseq"
    if plain.WAV2LETTER_ROW.fullmatch(line.text):
        return "wav2letter"
    if plain.PATH_ROW.fullmatch(line.text) and "\t" not in line.text.strip(" "):
        return "paths"
    return ""


def _read_preamble(file: ListFile, format: Format, above: list[Line]) -> None:
    if above and format is FORMATS["fairseq"]:
        _read_fairseq_root(file, above.pop())
    for line in above:
        # Where rows are bare words, any other line may be a row or a header that would be lost.
        if format not in (FORMATS["table"], FORMATS["json"]) and not _is_title(line):
            raise _unknown(file, line)
        file.skip(line)


def _read_fairseq_root(file: ListFile, line: Line) -> None:
    root = unquote(line.text.strip().rstrip(";,")).replace("\\", "/")
    if _has_cells(line) and "/" not in root:
        raise _unknown(file, line)
    folders = [root] if is_url(root) else [str(file.path.parent / root), str(Path.cwd() / root)]
    in_order = filter(None, (file.roots.audio_root, *folders, *file.roots.folders))
    file.roots = replace(file.roots, folders=tuple(dict.fromkeys(in_order)))
    if not any(is_url(folder) or os.path.isdir(folder) for folder in folders):
        file.say(f"line {line.number} is taken as a root, but is no folder here: {root[:100]!r}")


def _is_title(line: Line) -> bool:
    """Several words, with no sign of a path or of a table's cells."""
    text = line.text.strip().rstrip(";,")
    return " " in text and not re.search(r"[\t;|/\\]|[.,][A-Za-z]", text)


def _has_cells(line: Line) -> bool:
    return bool(re.search(r"[\t,;|]", line.text.strip().rstrip(";,")))


def _unknown(file: ListFile, line: Line) -> W2VError:
    named = file.config.list_format
    problem = "this is not a list that w2v knows"
    if named not in _GUESSED:
        problem = f"this is not the start of what list_format={named} reads"
    return W2VError(
        f"{line.error(problem)}. It reads fairseq, wav2letter, NeMo, Lhotse and Kaldi lists, bare "
        "paths, and tables. Name a table's audio column with columns.path=NAME, or by its number "
        "if there is no header, or name the format with list_format=. If the line is a title, "
        "start it with '# '."
    )
