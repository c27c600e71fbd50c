"""What `data=` points at, recognised by its content."""

import itertools
import logging
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from w2v.data.demo import demo_corpus
from w2v.data.manifests import folders, json_lines, kaldi, plain, tables
from w2v.data.manifests.paths import Roots
from w2v.data.source import SourceConfig
from w2v.data.utterance import Utterance
from w2v.errors import W2VError, require
from w2v.utils.lines import Line, is_comment, read_lines, unquote

logger = logging.getLogger(__name__)

_SNIFFED_LINES = 30
_AUDIO_START = re.compile(rb"RIF[FX]....WAVE|RF64|fLaC\0|OggS\0|NIST_1A|ID3[\2-\4]|....ftyp", re.S)
_SCP_ROW = re.compile(r"\S+\s+\S*(flac|sox|sph2pipe|ffmpeg)\s+[-/].*\||[^\s/\\]+\s+\.{0,2}/\S+")


@dataclass
class Listing:
    format: str
    rows: Iterable[Utterance]  # with paths as listed
    roots: Roots


def open_listing(source: str, config: SourceConfig) -> Listing:
    path = locate(source)
    if audio_root := config.audio_root:
        audio_root = os.path.abspath(os.path.expanduser(audio_root))
        require(os.path.isdir(audio_root), f"audio_root={audio_root} is not a folder. Check it.")
    if path.is_dir():
        if not (listed := _list_in(path)):
            return Listing("folder", folders.read_folder(path), Roots())
        path = listed
    require(path.is_file(), f"{path} is a pipe or a device. Save it as a file, and give that.")
    if _is_audio(path):
        return Listing("audio file", [Utterance(path.stem, str(path))], Roots())
    name, rows, own_roots = _read_list(path)
    places = (*own_roots, path.parent, path.parent / "clips", Path.cwd())
    return Listing(name, rows, Roots(audio_root, tuple(map(str, places))))


def validation_list(source: str) -> str | None:
    """The validation split that comes with a fairseq or Common Voice folder."""
    folder = locate(source)
    if folder.is_dir() and _list_in(folder) == folder / "train.tsv":
        for name in ("valid.tsv", "dev.tsv"):
            # fairseq writes a valid.tsv with only its root line when asked for a share of 0.
            if (folder / name).is_file() and len(_first_lines(folder / name)) > 1:
                return str(folder / name)
    return None


def locate(source: str) -> Path:
    if source == "demo":
        return demo_corpus()
    path = Path(os.path.abspath(os.path.expanduser(source)))
    require(
        source and os.path.exists(path),
        f"{source or 'An empty path'} does not exist (from {Path.cwd()}). "
        "Give a folder of audio, an audio file, a list, or demo.",
    )
    return path


def _list_in(folder: Path) -> Path | None:
    """The list that a folder stands for, if it is not simply a folder of audio."""
    if (folder / "wav.scp").is_file():
        return folder / "wav.scp"
    train = folder / "train.tsv"
    if train.is_file() and not any(map(folders.is_audio_name, os.listdir(folder))):
        return train
    return None


def _is_audio(file: Path) -> bool:
    if folders.is_audio_name(file.name):
        return True
    with file.open("rb") as raw:
        return bool(_AUDIO_START.match(raw.read(16)))


def _first_lines(file: Path) -> list[Line]:
    return list(itertools.islice(read_lines(file), _SNIFFED_LINES))


def _read_list(file: Path) -> tuple[str, Iterable[Utterance], list[Path]]:
    """The format's name, the rows, and any roots that the list itself gives.

    The first line that looks like a header or a row decides. What is above it is a title.
    """
    lines = _first_lines(file)
    require(lines, f"{file} is empty. Give a list with one utterance a line.")
    above: list[Line] = []
    for line in lines:
        if found := _recognise(line):
            name, rows = found
            roots = _fairseq_roots(above.pop()) if name == "fairseq" and above else []
            for title in above:
                logger.info(
                    f"{file}, line {title.number}, is skipped as a title: {title.text[:100]!r}"
                )
            return name, rows, roots
        if is_comment(line):
            continue
        if plain.NAMES_AUDIO.search(line.text):  # a broken row, not a title
            raise _unknown(line)
        above.append(line)
    raise _unknown(lines[0])


def _recognise(line: Line) -> tuple[str, Iterable[Utterance]] | None:
    if json_lines.JSON_START.match(line.text):
        return "JSON manifest", json_lines.read_manifest(line.file)
    if header := tables.as_header(line):
        return "table", tables.read_table(header)
    if is_comment(line):
        return None
    if line.file.suffix.lower() == ".scp" or _SCP_ROW.fullmatch(line.text.strip()):
        return "Kaldi", kaldi.read_kaldi(line.file)
    if _is_fairseq_row(line):
        return "fairseq", plain.read_fairseq(line)
    if plain.WAV2LETTER_ROW.fullmatch(line.text):
        return "wav2letter", plain.read_wav2letter(line)
    if plain.PATH_ROW.fullmatch(line.text) and "\t" not in line.text.strip(" "):
        return "list of paths", plain.read_paths(line)
    return None


def _fairseq_roots(line: Line) -> list[Path]:
    root = unquote(line.text.strip().rstrip(";,")).replace("\\", "/")
    return [line.file.parent / root, Path.cwd() / root]


def _unknown(line: Line) -> W2VError:
    return W2VError(
        f"{line.error('this is not a list that w2v knows')}. It reads fairseq, wav2letter, NeMo, "
        "Lhotse and Kaldi lists, bare paths, and tables with a column named path."
    )


def _is_fairseq_row(line: Line) -> bool:
    row = plain.FAIRSEQ_ROW.fullmatch(line.text)
    return bool(row and plain.PATH_ROW.fullmatch(row[1] or row[2]))
