"""What `data=` points at: a folder, an audio file, a list or shards, on a disk or at a URL."""

import itertools
import logging
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from w2v.data.demo import demo_corpus
from w2v.data.source import SourceConfig
from w2v.data.sources import folders, patterns
from w2v.data.sources.formats import NotAList, open_list
from w2v.data.sources.paths import Roots
from w2v.data.sources.shards import Shard, as_shards, has_tar_inside, nemo, plain_shard
from w2v.data.utterance import Utterance
from w2v.errors import W2VError, require
from w2v.utils.lines import id_from_path, read_lines
from w2v.utils.places import (
    Place,
    Url,
    as_place,
    cannot_read,
    is_file,
    is_url,
    require_fetchable,
    status_of,
)

logger = logging.getLogger(__name__)

_AUDIO_START = re.compile(rb"RIF[FX]....WAVE|RF64|fLaC\0|OggS\0|NIST_1A|ID3[\2-\4]|....ftyp", re.S)
_TRIED_ROWS = 1000  # of a folder's train.tsv, to see whether it describes the folder's audio
_SPLIT = re.compile(r"(?<![a-z])(train|dev|valid|test)(?:ation|ing)?(?![a-z])")


@dataclass
class Listing:
    """It has rows or shards."""

    format: str
    rows: Iterable[Utterance] = ()  # with paths as listed
    roots: Roots = field(default_factory=Roots)
    shards: Sequence[Shard] = ()
    config: SourceConfig = field(default_factory=SourceConfig)  # for reading the shards


@dataclass
class Source:
    name: str
    config: SourceConfig
    files: list[Place]

    @property
    def validation(self) -> "Source | None":
        name = validation_list(self.name, self.config)
        return open_source(name, self.config) if name else None


def open_source(name: str, config: SourceConfig | None = None) -> Source:
    config = config or SourceConfig()
    return Source(name, config, list_files(name, config))


def open_listing(source: str, config: SourceConfig) -> Listing:
    path = locate(source)
    config = config.for_source(path)
    if config.audio_root and not is_url(config.audio_root):
        audio_root = as_place(config.audio_root)
        require(audio_root.is_dir(), f"audio_root={audio_root} is not a folder. Check it.")
    if shards := _shards_of(source, path, config):
        _warn_of_splits(source, path, shards)
        kinds = " and ".join(dict.fromkeys(shard.kind for shard in shards))
        return Listing(kinds, shards=shards, config=config)
    roots = Roots(fetches_urls=isinstance(path, Url))
    if patterns.is_pattern(source):
        return Listing("audio files", _matching_audio(source), roots)
    if path.is_dir():
        return _open_folder(path, config, roots)
    require(path.is_file(), f"{path} is a pipe or a device. Save it as a file, and give that.")
    if _is_audio(path):
        return Listing("audio file", [Utterance(path.stem, str(path))], roots)
    file, found = open_list(path, config)
    return Listing(found.name, found.read(file), file.roots)


def list_files(source: str, config: SourceConfig) -> list[Place]:
    """Every file but loose audio that reading `source` opens, with a folder's validation list."""
    path = locate(source)
    own = config.for_source(path)
    if shards := _shards_of(source, path, own):
        return [file for shard in shards for file in shard.files()]
    if path.is_dir():
        listed = _list_in(path, own)
        if not listed or _why_unusable(listed, own):
            return [*([listed] if listed else []), *folders.tables_in(path)]
        valid = _validation_files(path) if listed.name == "train.tsv" else []
        return [file for one in (listed, *valid) for file in _with_companions(one, own)]
    if not path.is_file() or _is_audio(path):
        return []
    return _with_companions(path, own)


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


def locate(source: str) -> Place:
    """For a pattern, its first file that exists."""
    if source == "demo":
        return demo_corpus()
    require(
        not source.lstrip().startswith("pipe:") or os.path.exists(source),
        "A pipe: address is a command, and w2v runs none. Give the shards' own paths or URLs.",
    )
    if is_url(source):
        require_fetchable(source)
    is_pattern = patterns.is_pattern(source)
    try:
        names = patterns.expand(source) if is_pattern else [source] if source else []
        for place in map(as_place, names[:_TRIED_ROWS]):
            if _exists(place) and (not is_pattern or is_file(place)):
                return place
    except OSError as error:
        raise cannot_read(error) from error
    problem = "matches no file" if is_pattern else "does not exist"
    problem += "" if is_url(source) else f" (from {Path.cwd()})"
    advice = "Give a folder of audio, an audio file, a list, shards, or demo."
    if is_url(source):
        advice = "Check the bucket or server, the path, and for S3 any AWS_ENDPOINT_URL."
    if is_pattern and names:
        advice = f"The first is {names[0]}; a range needs the names' own leading zeros. {advice}"
    raise W2VError(f"{source or 'An empty path'} {problem}. {advice}")


def _exists(place: Place) -> bool:
    if isinstance(place, Path):
        return os.path.exists(place)
    try:
        return bool(status_of(place))
    except FileNotFoundError:
        return False


def _shards_of(source: str, path: Place, config: SourceConfig) -> list[Shard]:
    if patterns.is_pattern(source):
        files = list(map(as_place, patterns.expand(source)))
        manifests = (file for file in files if file.suffix == ".json" and is_file(file))
        return as_shards(files) or [shard for file in manifests for shard in _tars_of(file, config)]
    if path.is_dir():
        is_asked = config.list_format == "shards"
        if not is_asked and (config.list_format == "folder" or _list_in(path, config)):
            return []
        shards = as_shards(folders.shards_in(path, beside_audio=is_asked))
        require(shards or not is_asked, f"{path} has no shards. Leave list_format= out.")
        return shards
    if not path.is_file() or _is_audio(path):
        return []
    return as_shards([path]) or (
        [plain_shard(path)] if has_tar_inside(path) else _tars_of(path, config)
    )


def _tars_of(manifest: Place, config: SourceConfig) -> list[Shard]:
    try:
        file, found = open_list(manifest, config, quiet=True)
    except W2VError:  # reading it as a list says why
        return []
    return nemo.shards_of(file) if found.name == "JSON manifest" else []


def _warn_of_splits(source: str, path: Place, shards: list[Shard]) -> None:
    names = (str(shard.path).removeprefix(str(path)).lower() for shard in shards)
    splits = {found[1] for name in names if (found := _SPLIT.search(name))}
    if path.is_dir() and len(splits) > 1:
        logger.warning(
            f"{source} seems to hold several splits ({', '.join(sorted(splits))}), and all are "
            "read. For one, give a glob, as in 'FOLDER/**/train*'."
        )


def _matching_audio(pattern: str) -> list[Utterance]:
    paths = [path for path in patterns.expand(pattern) if folders.is_audio_name(path)]
    require(
        paths,
        f"{pattern} matches neither shards nor audio files. Give lists or folders as [a,b].",
    )
    folder = str(as_place(patterns.fixed_folder(pattern) or "."))
    return [Utterance(id_from_path(path.removeprefix(f"{folder}/")), path) for path in paths]


def _open_folder(folder: Place, config: SourceConfig, roots: Roots) -> Listing:
    if listed := _list_in(folder, config):
        if not (reason := _why_unusable(listed, config)):
            with _offering_the_audio(folder):
                file, found = open_list(listed, config)
            return Listing(found.name, _rows_of(folder, found.read(file)), file.roots)
        logger.warning(f"all the audio in {folder} is read, without its {listed.name}. {reason}")
    return Listing("folder", folders.read_folder(folder, config), roots)


def _rows_of(folder: Place, rows: Iterator[Utterance]) -> Iterator[Utterance]:
    with _offering_the_audio(folder):
        yield from rows


@contextmanager
def _offering_the_audio(folder: Place) -> Iterator[None]:
    try:
        yield
    except W2VError as error:
        if not folders.has_audio(folder):
            raise
        hint = "To read the folder's audio without this list, give list_format=folder."
        raise W2VError(f"{str(error).rstrip('.')}. {hint}") from error


def _list_in(folder: Place, config: SourceConfig) -> Place | None:
    """The list that a folder stands for, if it is not simply a folder of audio."""
    if config.list_format in ("folder", "shards"):
        return None
    if is_file(folder / "wav.scp"):
        return folder / "wav.scp"
    train = folder / "train.tsv"
    if not is_file(train):
        return None
    audio = filter(folders.is_audio_name, folders.names_in(folder))
    return train if all(map(folders.is_fallback_name, audio)) else None


def _why_unusable(listed: Place, config: SourceConfig) -> str | None:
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


def _validation_files(folder: Place) -> list[Place]:
    return [file for name in ("valid.tsv", "dev.tsv") if (file := folder / name).is_file()]


def _with_companions(path: Place, config: SourceConfig) -> list[Place]:
    try:
        _, found = open_list(path, config, quiet=True)
    except W2VError:  # reading it stops there too
        return [path]
    return [path, *found.companions(path)]


def _is_audio(file: Place) -> bool:
    if folders.is_audio_name(file.name):
        return True
    try:
        with file.open("rb") as raw:
            return bool(_AUDIO_START.match(raw.read(16)))
    except OSError:  # reading it as a list says why
        return False
