"""Telling a list's format from its first lines, unless list_format= names it."""

import functools
import itertools
import os
import re
import stat
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from w2v.data.source import SourceConfig
from w2v.data.sources import json_lines, kaldi, plain, tables
from w2v.data.sources.list_file import NAMES_AUDIO, ListFile
from w2v.data.sources.paths import BYTE_RANGE, Roots
from w2v.data.utterance import Utterance
from w2v.errors import W2VError
from w2v.utils.lines import Line, unquote
from w2v.utils.places import Place, as_place, is_url

_SNIFFED_LINES = 30
_GUESSED = ("auto", "folder", "shards")
_SCP_ROW = re.compile(
    r"\S+\s+\S*(flac|sox|sph2pipe|ffmpeg)\s+[-/].*\||[^\s/\\]+\s+(\.{0,2}|\w+:/)/\S+"
)


class NotAList(W2VError):
    """The file is text, but has no rows in a format that w2v knows."""


@dataclass
class Format:
    name: str
    read: Callable[[ListFile], Iterator[Utterance]]
    companions: Callable[[Place], list[Place]] = field(default=lambda _: [])


_FORMATS = {
    "json": Format("JSON manifest", json_lines.read_manifest, json_lines.companions),
    "kaldi": Format("Kaldi", kaldi.read_kaldi, kaldi.companions),
    "fairseq": Format("fairseq", plain.read_fairseq, plain.fairseq_companions),
    "wav2letter": Format("wav2letter", plain.read_wav2letter),
    "paths": Format("list of paths", plain.read_paths),
}


def open_list(path: Place, config: SourceConfig, quiet: bool = False) -> tuple[ListFile, Format]:
    """The first line that looks like a header or a row decides. What is above it is a title."""
    file = ListFile(path, config, roots_of(path, config), quiet=quiet)
    lines = list(itertools.islice(file.lines(), _SNIFFED_LINES))
    if not lines:
        raise NotAList(f"{path} is empty. Give a list with one utterance a line.")
    above: list[Line] = []
    for line in lines:
        if found := _recognise(file, line):
            _read_preamble(file, found, above, line)
            return file, found
        if file.is_comment(line):
            continue
        if NAMES_AUDIO.search(line.text):  # a broken row, not a title
            raise _unknown(file, above[-1] if above and _is_header(above[-1], line) else line)
        above.append(line)
    if not above:
        raise NotAList(f"{path} has only comments in its first lines. Give a list with rows.")
    if len(lines) < _SNIFFED_LINES and len(above) == 1 and _is_folder(above[0]):
        raise NotAList(
            f"{path} has no rows, only the root line of a fairseq manifest. Write it again, with "
            "the extension that the audio has, or give the audio's folder itself."
        )
    raise _unknown(file, above[0])


def roots_of(path: Place, config: SourceConfig) -> Roots:
    audio_root = config.audio_root and str(as_place(config.audio_root))
    places = (path.parent, path.parent / "clips", Path.cwd())
    return Roots(audio_root, tuple(map(str, places)), config.allow_urls or is_url(str(path)))


def _recognise(file: ListFile, line: Line) -> Format | None:
    named = file.config.list_format
    guess = named in _GUESSED
    if (guess or named == "json") and json_lines.JSON_START.match(line.text):
        return _FORMATS["json"]
    if guess or named == "table":
        header = tables.as_header(line, file.config.columns)
        if not header and not file.is_comment(line):
            header = tables.numbered_header(line, file.config.columns)
        if header:
            file.preamble = line.number if header.line else line.number - 1
            return Format("table", functools.partial(tables.read_table, header=header))
    if file.is_comment(line) or named in ("json", "table"):
        return None
    if guess:
        return _FORMATS.get(_guess(line) or "")
    is_root = named == "fairseq" and not plain.FAIRSEQ_ROW.fullmatch(line.text)
    return None if is_root else _FORMATS[named]


def _guess(line: Line) -> str | None:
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
    return None


def _read_preamble(file: ListFile, found: Format, above: list[Line], first: Line) -> None:
    if found is _FORMATS["paths"]:  # a file is no title, whatever its extension
        above = list(itertools.takewhile(lambda line: not _is_file(file, line), above))
    if not above:
        return
    last = above[-1]
    if found.name != "table" and tables.heads_segments(last, first):
        raise _unknown(file, last)
    file.preamble = max(file.preamble, last.number)
    if found is _FORMATS["fairseq"]:
        above = above[:-1]
        roots = _fairseq_roots(last)
        file.roots = replace(file.roots, folders=(*roots, *file.roots.folders))
        if not any(is_url(root) or os.path.isdir(root) for root in roots):
            shown = repr(last.text[:100])
            file.say(f", line {last.number}, is taken as a root, but is no folder here: {shown}")
    for title in above:
        file.skip_title(title)


def _fairseq_roots(line: Line) -> list[str]:
    root = unquote(line.text.strip().rstrip(";,")).replace("\\", "/")
    return [str(line.file.parent / root), str(Path.cwd() / root)] if not is_url(root) else [root]


def _is_file(file: ListFile, line: Line) -> bool:
    listed = unquote(line.text)
    return file.roots.has(listed) and stat.S_ISREG(file.roots.locate(listed)[1].st_mode)


def _is_folder(line: Line) -> bool:
    absolute = re.match(r"/|[A-Za-z]:[/\\]", unquote(line.text))
    return bool(absolute) or any(map(os.path.isdir, _fairseq_roots(line)))


def _is_header(line: Line, row: Line) -> bool:
    return any(0 < line.text.count(mark) <= row.text.count(mark) for mark in "\t,;|")


def _unknown(file: ListFile, line: Line) -> NotAList:
    named = file.config.list_format
    problem = "this is not a list that w2v knows"
    if named not in _GUESSED:
        problem = f"this is not the start of what list_format={named} reads"
    return NotAList(
        f"{line.error(problem)}. It reads fairseq, wav2letter, NeMo, Lhotse and Kaldi lists, bare "
        "paths, and tables. Name a table's audio column with columns.path=NAME, or by its number "
        "if there is no header, or name the format with list_format=."
    )
