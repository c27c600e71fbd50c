"""What `data=` points at: a folder, an audio file, a list or shards, on a disk or at a URL.

`open_source` works out which it is, and chooses a reader: `formats` does so for a list, and
`shards` for a shard. The rows are read later, when `data.scan` calls `Source.rows`. For a CSV that
is `tables.read_table`, which hands each row to `records` to become an `Utterance`.
"""

import contextlib
import functools
import itertools
import logging
import os
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from w2v.data.audio import opener
from w2v.data.demo import demo_corpus
from w2v.data.sources import folders, patterns, plain
from w2v.data.sources.annotations import READERS, AnnotationFile, read_annotations
from w2v.data.sources.config import SourceConfig
from w2v.data.sources.formats import FORMATS, open_list
from w2v.data.sources.paths import Roots, roots_of
from w2v.data.sources.records import Listed, utterance_of
from w2v.data.sources.shards import Shard, as_shards, has_tar_inside, plain_shard, shards_listed_in
from w2v.data.sources.splits import SPLITS, TRAIN, folder_of, splits_of
from w2v.data.utterance import Utterance
from w2v.errors import W2VError, require
from w2v.utils import remote
from w2v.utils.lines import id_from_path, read_lines
from w2v.utils.places import (
    Place,
    Url,
    as_place,
    cannot_read,
    is_file,
    is_url,
    require_fetchable,
    stamp_if_there,
)

logger = logging.getLogger(__name__)

_AUDIO_START = re.compile(rb"RIF[FX]....WAVE|RF64|fLaC\0|OggS\0|NIST_1A|ID3[\2-\4]|....ftyp", re.S)
_TRIED_FILES = 1000  # a pattern matches nothing if none of its first files exists


@dataclass
class Source:
    """One corpus. It has either rows or shards."""

    name: str  # as the user gave it
    given_config: SourceConfig
    config: SourceConfig  # the same, without the settings that describe other lists
    format: str = ""  # for the log
    files: list[Place] = field(default_factory=list)  # all that it reads, except audio files
    rows: Callable[[], Iterable[Listed]] = tuple  # reads the list; paths are as written there
    roots: Roots = field(default_factory=Roots)  # where those paths lead
    shards: Sequence[Shard] = ()
    annotation_files: Sequence[AnnotationFile] = ()
    validation_files: Sequence[Place] = ()
    splits: dict[str, str] = field(default_factory=dict)  # by shard, or by the folder in an id
    split: str = ""  # the only one that is read, if the corpus has several
    statuses: dict[str, remote.Status] = field(default_factory=dict)  # by URL

    @functools.cached_property
    def validation(self) -> "Source | None":
        """The validation list that comes with a fairseq or Common Voice folder."""
        for file in self.validation_files:
            # fairseq writes a valid.tsv with only its root line when asked for a share of 0.
            lines = read_lines(file, encoding=self.config.encoding)
            if len(list(itertools.islice(lines, 2))) > 1:
                return open_source(str(file), self.given_config)
        return None

    def only(self, split: str) -> "Source":
        """One split of the corpus, with the same ids. A corpus without splits is for training."""
        names = sorted(set(self.splits.values())) or [TRAIN]
        require(
            split in names,
            f"{self.name} has no folder or shard that is named as a {split} split. Give "
            f"{' or '.join(f'split={name}' for name in names)}, or split=all for everything.",
        )
        if not self.splits:
            return self

        def is_in_split(row: Listed) -> bool:
            return self.splits.get(folder_of(utterance_of(row).id), TRAIN) == split

        return replace(
            self,
            format=f"{self.format}, {split} split",
            rows=lambda: filter(is_in_split, self.rows()),
            shards=[shard for shard in self.shards if self.splits[str(shard.path)] == split],
            splits={},
            split=split,
        )


def open_source(name: str, config: SourceConfig | None = None) -> Source:
    opener.forget()
    places = _expand(name)
    place = _first_that_exists(name, places)
    given_config = config or SourceConfig()
    config = given_config.for_source(place)
    if config.audio_root and not is_url(config.audio_root):
        audio_root = as_place(config.audio_root)
        require(audio_root.is_dir(), f"audio_root={audio_root} is not a folder. Check it.")
    source = Source(name, given_config, config, roots=Roots(fetches_urls=isinstance(place, Url)))
    if patterns.is_pattern(name):
        source = _open_pattern(source, places)
    elif place.is_dir():
        source = _open_folder(source, place)
    else:
        source = _open_file(source, place)
    source = replace(source, statuses=remote.known_statuses())
    return source.only(given_config.split) if given_config.split in SPLITS else source


def _open_file(source: Source, file: Place) -> Source:
    require(file.is_file(), f"{file} is a pipe or a device. Save it as a file, and give that.")
    if _is_audio(file):
        return replace(source, format="audio file", rows=lambda: [Utterance(file.stem, str(file))])
    if file.suffix.lower() in READERS:
        return _with_annotations(source, [AnnotationFile(file, file.stem)])
    if shards := as_shards([file]):
        return _with_shards(source, shards)
    if has_tar_inside(file):
        return _with_shards(source, [plain_shard(file)])
    return _open_list(source, file)


def _open_list(source: Source, path: Place) -> Source:
    file, format = open_list(path, source.config)
    if format is FORMATS["json"] and (shards := shards_listed_in(file)):
        return _with_shards(source, shards)
    return replace(
        source,
        format=format.name,
        files=[path, *format.companions(path)],
        rows=functools.partial(format.read, file),
        roots=file.roots,
    )


def _open_folder(source: Source, path: Place) -> Source:
    list_format = source.config.list_format
    if list_format not in ("folder", "shards") and (listed := folders.list_in(path)):
        return _open_folders_list(source, listed)
    folder = folders.Folder(path)
    if list_format == "shards" or (list_format != "folder" and not folder.prefixes):
        if shards := as_shards(folder.shard_files):
            return _with_shards(source, shards)
        require(list_format != "shards", f"{path} has no shards. Leave list_format= out.")
    rows = functools.partial(folder.rows, source.config)
    splits = splits_of(folder.prefixes)
    source = replace(source, format="folder", files=folder.files, rows=rows, splits=splits)
    is_wanted = list_format != "folder" and source.config.tier != "none"
    if not is_wanted or not (annotations := folder.annotation_files()):
        return source
    if source.files and source.config.tier is None:
        logger.info(
            f"{path}: its transcripts come from files such as {source.files[0].name}. To read "
            f"those such as {annotations[0].path.name} instead, give tier=."
        )
        return source
    splits = splits_of(folder.prefixes | {folder_of(file.id) for file in annotations})
    return _with_annotations(replace(source, splits=splits), annotations)


def _with_annotations(source: Source, files: list[AnnotationFile]) -> Source:
    """The rows that the source has so far stay, where no file describes their recordings."""
    return replace(
        source,
        format="annotations",
        files=[*source.files, *(file.path for file in files)],
        rows=lambda: read_annotations(files, source.config, source.rows()),
        roots=replace(roots_of(files[0].path, source.config), folders=()),
        annotation_files=files,
    )


def _open_folders_list(source: Source, path: Place) -> Source:
    try:
        source = _open_list(source, path)
    except W2VError as error:
        hint = "To read the folder's audio without this list, give list_format=folder."
        raise W2VError(f"{str(error).rstrip('.')}. {hint}") from error
    names = ["valid.tsv", "dev.tsv"] if path.name == "train.tsv" else []
    lists: list[Place] = [path.with_name(name) for name in names if path.with_name(name).is_file()]
    transcripts = [file for one in lists for file in plain.fairseq_companions(one)]
    return replace(source, files=[*source.files, *lists, *transcripts], validation_files=lists)


def _open_pattern(source: Source, files: list[Place]) -> Source:
    shards = as_shards(files)
    if not shards:
        for manifest in (file for file in files if file.suffix == ".json" and is_file(file)):
            with contextlib.suppress(W2VError):  # other JSON may lie among the audio
                shards += shards_listed_in(open_list(manifest, source.config)[0])
    if shards:
        return _with_shards(source, shards)
    folder = as_place(patterns.fixed_folder(source.name) or ".")

    def id_of(path: Place | str) -> str:
        return id_from_path(str(path).removeprefix(f"{folder}/"))

    paths = [str(file) for file in files if folders.is_audio_name(file.name)]
    annotations = [
        AnnotationFile(one, id_of(one)) for one in files if one.suffix.lower() in READERS
    ]
    if annotations and not paths:
        splits = splits_of({folder_of(file.id) for file in annotations})
        return _with_annotations(replace(source, splits=splits), annotations)
    require(
        paths,
        f"{source.name} matches neither shards nor audio files. Give lists or folders as [a,b].",
    )
    rows = [Utterance(id_of(path), path) for path in paths]
    splits = splits_of({folder_of(row.id) for row in rows})
    return replace(source, format="audio files", rows=lambda: rows, splits=splits)


def _with_shards(source: Source, shards: list[Shard]) -> Source:
    kinds = " and ".join(dict.fromkeys(shard.kind for shard in shards))
    files = [file for shard in shards for file in shard.files()]
    splits = splits_of([str(shard.path) for shard in shards])
    return replace(source, format=kinds, files=files, shards=shards, splits=splits)


def _is_audio(file: Place) -> bool:
    if folders.is_audio_name(file.name):
        return True
    try:
        with file.open("rb") as raw:
            return bool(_AUDIO_START.match(raw.read(16)))
    except OSError:  # reading it as a list says why
        return False


# From a name to its files


def locate(name: str) -> Place:
    """Where a source lies, without opening it. For a pattern, its first file that exists."""
    return _first_that_exists(name, _expand(name))


def _expand(name: str) -> list[Place]:
    if name == "demo":
        return [demo_corpus()]
    require(
        not name.lstrip().startswith("pipe:") or os.path.exists(name),
        "A pipe: address is a command, and w2v runs none. Give the shards' own paths or URLs.",
    )
    if is_url(name):
        require_fetchable(name)
    if not patterns.is_pattern(name):
        return [as_place(name)] if name else []
    try:
        return list(map(as_place, patterns.expand(name)))
    except OSError as error:
        raise cannot_read(error) from error


def _first_that_exists(name: str, places: list[Place]) -> Place:
    is_pattern = patterns.is_pattern(name)
    for place in places[:_TRIED_FILES]:
        if stamp_if_there(place) and (not is_pattern or is_file(place)):
            return place
    problem = "matches no file" if is_pattern else "does not exist"
    advice = "Check the bucket or server, the path, and for S3 any AWS_ENDPOINT_URL."
    if not is_url(name):
        problem += f" (from {Path.cwd()})"
        advice = "Give a folder of audio, an audio file, a list, shards, or demo."
    if is_pattern and places:
        advice = f"The first is {places[0]}; a range needs the names' own leading zeros. {advice}"
    raise W2VError(f"{name or 'An empty path'} {problem}. {advice}")
