"""What `data=` points at: a folder, an audio file or a list."""

import itertools
import logging
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from w2v.data.demo import demo_corpus
from w2v.data.manifests import folders
from w2v.data.manifests.formats import NotAList, open_list
from w2v.data.manifests.paths import Roots
from w2v.data.source import SourceConfig
from w2v.data.utterance import Utterance
from w2v.errors import W2VError, require
from w2v.utils.lines import read_lines

logger = logging.getLogger(__name__)

_AUDIO_START = re.compile(rb"RIF[FX]....WAVE|RF64|fLaC\0|OggS\0|NIST_1A|ID3[\2-\4]|....ftyp", re.S)
_TRIED_ROWS = 1000  # of a folder's train.tsv, to see whether it describes the folder's audio


@dataclass
class Listing:
    format: str
    rows: Iterable[Utterance]  # with paths as listed
    roots: Roots


def open_listing(source: str, config: SourceConfig) -> Listing:
    path = locate(source)
    config = config.for_source(path)
    if config.audio_root:
        audio_root = os.path.abspath(os.path.expanduser(config.audio_root))
        require(os.path.isdir(audio_root), f"audio_root={audio_root} is not a folder. Check it.")
    if path.is_dir():
        return _open_folder(path, config)
    require(path.is_file(), f"{path} is a pipe or a device. Save it as a file, and give that.")
    if _is_audio(path):
        return Listing("audio file", [Utterance(path.stem, str(path))], Roots())
    file, found = open_list(path, config)
    return Listing(found.name, found.read(file), file.roots)


def list_files(source: str, config: SourceConfig) -> list[Path]:
    """Every file but the audio that reading `source` opens, with a folder's validation list."""
    path = locate(source)
    if path.is_dir():
        own = config.for_source(path)
        listed = _list_in(path, own)
        if not listed or _why_unusable(listed, own):
            return [*([listed] if listed else []), *folders.tables_in(path)]
        valid = _validation_files(path) if listed.name == "train.tsv" else []
        return [file for one in (listed, *valid) for file in _with_companions(one, own)]
    if not path.is_file() or _is_audio(path):
        return []
    return _with_companions(path, config.for_source(path))


def validation_list(source: str, config: SourceConfig | None = None) -> str | None:
    """The validation split that comes with a fairseq or Common Voice folder."""
    folder = locate(source)
    config = (config or SourceConfig()).for_source(folder)
    train = folder / "train.tsv"
    if not folder.is_dir() or _list_in(folder, config) != train or _why_unusable(train, config):
        return None
    for file in _validation_files(folder):
        # fairseq writes a valid.tsv with only its root line when asked for a share of 0.
        lines = read_lines(file, encoding=config.encoding or "latin-1")  # to count, any will do
        if len(list(itertools.islice(lines, 2))) > 1:
            return str(file)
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


def _open_folder(folder: Path, config: SourceConfig) -> Listing:
    if listed := _list_in(folder, config):
        if not (reason := _why_unusable(listed, config)):
            with _offering_the_audio(folder):
                file, found = open_list(listed, config)
            return Listing(found.name, _rows_of(folder, found.read(file)), file.roots)
        logger.warning(f"all the audio in {folder} is read, without its {listed.name}. {reason}")
    return Listing("folder", folders.read_folder(folder, config), Roots())


def _rows_of(folder: Path, rows: Iterator[Utterance]) -> Iterator[Utterance]:
    with _offering_the_audio(folder):
        yield from rows


@contextmanager
def _offering_the_audio(folder: Path) -> Iterator[None]:
    try:
        yield
    except W2VError as error:
        if not folders.has_audio(folder):
            raise
        hint = "To read the folder's audio without this list, give list_format=folder."
        raise W2VError(f"{str(error).rstrip('.')}. {hint}") from error


def _list_in(folder: Path, config: SourceConfig) -> Path | None:
    """The list that a folder stands for, if it is not simply a folder of audio."""
    if config.list_format == "folder":
        return None
    if os.path.isfile(folder / "wav.scp"):
        return folder / "wav.scp"
    train = folder / "train.tsv"
    if not os.path.isfile(train):
        return None
    audio = filter(folders.is_audio_name, os.listdir(folder))
    return train if all(map(folders.is_fallback_name, audio)) else None


def _why_unusable(listed: Path, config: SourceConfig) -> str | None:
    """Publishers call many things train.tsv. Says why this one gives way to the folder's audio."""
    if listed.name != "train.tsv" or config.audio_root or config.list_format != "auto":
        return None
    try:
        file, found = open_list(listed, config, quiet=True)
        rows = itertools.islice(found.read(file), _TRIED_ROWS)
        if any(row.problem or file.roots.has(row.path) for row in rows):
            return None
        reason = "The paths in it lead to no file. To use it, give their folder as audio_root=."
    except NotAList as error:
        reason = str(error)
    except W2VError:  # a list with a fault, which reading it reports
        return None
    return reason if folders.has_audio(listed.parent) else None


def _validation_files(folder: Path) -> list[Path]:
    return [file for name in ("valid.tsv", "dev.tsv") if (file := folder / name).is_file()]


def _with_companions(path: Path, config: SourceConfig) -> list[Path]:
    try:
        _, found = open_list(path, config, quiet=True)
    except W2VError:  # reading it stops there too
        return [path]
    return [path, *found.companions(path)]


def _is_audio(file: Path) -> bool:
    if folders.is_audio_name(file.name):
        return True
    try:
        with file.open("rb") as raw:
            return bool(_AUDIO_START.match(raw.read(16)))
    except OSError:  # reading it as a list says why
        return False
