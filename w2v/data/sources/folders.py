"""Folders of audio, with the transcripts of LibriSpeech's files or of a metadata table."""

import functools
import itertools
import logging
import mimetypes
import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from w2v.data.audio.containers import AUDIO_SUFFIXES, FALLBACK_SUFFIXES, unreadable
from w2v.data.source import SourceConfig
from w2v.data.sources.archives import is_cuts_name, is_shard_name
from w2v.data.sources.formats import open_list
from w2v.data.sources.kaldi import read_by_id
from w2v.data.sources.list_file import ListFile
from w2v.data.sources.prepared import INDEX_SUFFIX
from w2v.data.sources.records import Draft
from w2v.data.utterance import Utterance
from w2v.errors import W2VError
from w2v.utils import remote
from w2v.utils.heartbeat import heartbeat
from w2v.utils.log import counted
from w2v.utils.places import Place, Url, as_place, is_file

logger = logging.getLogger(__name__)

_TABLE = r"\.(csv|tsv|jsonl|parquet|xlsx)(\.gz)?"
_METADATA = re.compile(r"metadata\.(csv|tsv|jsonl?)(\.gz)?", re.I)
_OTHER_TABLE = re.compile(rf".*{_TABLE}|transcripts?\.txt", re.I)
_TRANSCRIPTS = ".trans.txt"
_PREFERRED_SUFFIXES = AUDIO_SUFFIXES - FALLBACK_SUFFIXES
_FILE, _FOLDER, _LINKED_FOLDER = range(3)


class _Table(NamedTuple):
    """A file that describes the audio beside and below it."""

    path: Place
    prefix: str  # its folder, as the ids of the audio there start


class _AudioFiles(NamedTuple):
    """Neighbours in one folder."""

    folder: str
    prefix: str
    names: str  # joined by slashes, since millions of separate strings would take gigabytes


def is_read_table(name: str) -> bool:
    return name.endswith(_TRANSCRIPTS) or bool(_METADATA.fullmatch(name))


def is_audio_name(name: str) -> bool:
    return _suffix(name) in AUDIO_SUFFIXES


def is_fallback_name(name: str) -> bool:
    return _suffix(name) in FALLBACK_SUFFIXES


def list_in(folder: Place) -> Place | None:
    """The list that a folder stands for, if it is not simply a folder of audio."""
    if is_file(scp := folder / "wav.scp"):
        return scp
    if not is_file(train := folder / "train.tsv"):
        return None
    names = _tree_of(folder)[str(folder)] if isinstance(folder, Url) else os.listdir(folder)
    return None if any(_suffix(name) in _PREFERRED_SUFFIXES for name in names) else train


class Folder:
    """One walk over a folder, in name order. Hidden files are skipped."""

    def __init__(self, root: Place) -> None:
        self.root = root
        self.shard_files: list[Place] = []
        self._contents: list[_Table | _AudioFiles | Utterance] = []  # an Utterance is a failure
        self._unread_tables: list[str] = []
        self._unknown_suffixes = Counter[str]()
        self._tree = _tree_of(root) if isinstance(root, Url) else None
        self._visited: set[tuple[int, int]] = set()
        self._linked = [(str(root), "")]
        # Linked folders come last, so a folder with two routes is listed under its real name.
        for folder, prefix in self._linked:
            self._walk(folder, prefix)

    @property
    def has_audio(self) -> bool:
        return any(isinstance(item, _AudioFiles) for item in self._contents)

    @property
    def files(self) -> list[Place]:
        """Those that give the transcripts."""
        return [item.path for item in self._contents if isinstance(item, _Table)]

    def rows(self, config: SourceConfig) -> Iterator[Utterance]:
        """An id is the path in the folder, whatever a table says."""
        tables = Tables(config, remedy="folder")
        has_text = False
        for item in self._contents:
            if isinstance(item, _Table):
                tables.read(*item)
            elif isinstance(item, Utterance):
                yield item
            else:
                for name in item.names.split("/"):
                    stem = _stem(name)
                    path = os.path.join(item.folder, name)
                    row = tables.added_to(Utterance(item.prefix + stem, path))
                    has_text |= row.text is not None
                    yield row
        tables.report()
        self._report_unread(has_text)

    def _walk(self, folder: str, prefix: str) -> None:
        heartbeat()
        try:
            kinds = self._list(folder)
        except OSError as error:
            self._contents.append(Utterance(prefix, folder, problem=str(unreadable(error))))
            return
        names = sorted(name for name in kinds if not name.startswith("."))
        for name in names:
            if is_read_table(name) and is_file(path := as_place(os.path.join(folder, name))):
                self._contents.append(_Table(path, prefix))
        preferred = {_stem(name) for name in names if _suffix(name) in _PREFERRED_SUFFIXES}
        for kind, group in itertools.groupby(names, kinds.get):
            if kind == _FILE:
                self._add_files(folder, prefix, group, preferred)
                continue
            for name in group:
                inner = (os.path.join(folder, name), f"{prefix}{name}/")
                if kind == _FOLDER:
                    self._walk(*inner)
                else:
                    self._linked.append(inner)

    def _add_files(
        self, folder: str, prefix: str, names: Iterator[str], preferred: set[str]
    ) -> None:
        """A video is left out if its stem is that of a file in a `preferred` format."""
        audio = []
        for name in names:
            suffix = _suffix(name)
            if suffix in _PREFERRED_SUFFIXES or (
                suffix in FALLBACK_SUFFIXES and _stem(name) not in preferred
            ):
                audio.append(name)
                continue
            path = os.path.join(folder, name)
            if _OTHER_TABLE.fullmatch(name) and not is_read_table(name):
                self._unread_tables.append(path)
            if is_shard_name(name) or is_cuts_name(name):
                self.shard_files.append(as_place(path))
            elif suffix and _may_hold_speech(suffix):
                self._unknown_suffixes[suffix] += 1
        if audio:
            self._contents.append(_AudioFiles(folder, prefix, "/".join(audio)))

    def _list(self, folder: str) -> dict[str, int]:
        """The kind of each name in a folder. One that was visited already counts as empty."""
        if self._tree is not None:
            return self._tree.pop(folder, {})
        status = os.stat(folder)
        if (status.st_dev, status.st_ino) in self._visited:
            return {}
        self._visited.add((status.st_dev, status.st_ino))
        return {entry.name: _kind_of(entry) for entry in os.scandir(folder)}

    def _report_unread(self, has_text: bool) -> None:
        if self._unread_tables and not has_text:
            first, *others = self._unread_tables
            more = f" and {len(others)} more" if others else ""
            logger.info(
                f"{self.root} is read as audio alone, without {first}{more}. For a table's "
                "transcripts, give that table, or save it as metadata.csv."
            )
        names = (file.name for file in self.shard_files)
        if count := sum(is_shard_name(name) and name != "metadata.parquet" for name in names):
            logger.info(
                f"{self.root}: its audio files are read, and not the {counted(count, 'archive')} "
                "beside them. For those instead, give list_format=shards."
            )
        if commonest := self._unknown_suffixes.most_common(8):
            kinds = ", ".join(f"{suffix} ({count})" for suffix, count in commonest)
            logger.info(
                f"{self.root}: left out files ending in {kinds}, which are not known as audio, or "
                "have an audio file of the same name. To read them, give a list with "
                "list_format=paths."
            )


class Tables:
    """What the tables met so far, in a folder or an archive, say of the audio still to come."""

    def __init__(self, config: SourceConfig, remedy: str) -> None:
        """`remedy` is the list_format that reads the audio even if a table cannot be used."""
        self._config = config
        self._remedy = remedy
        self._texts: dict[str, str] = {}  # by id
        self._rows: dict[str, tuple[Place, Utterance]] = {}  # by `_key` of the path

    def read(self, table: Place, prefix: str) -> None:
        try:
            if table.name.endswith(_TRANSCRIPTS):
                for name, text in read_by_id(ListFile(table, self._config)).items():
                    self._texts[prefix + name] = " ".join(text.split())
            else:
                self._rows |= self._metadata(table, prefix)
        except W2VError as error:
            if self._config.list_format != self._remedy:
                hint = f"To read the audio without this file, give list_format={self._remedy}."
                raise W2VError(f"{str(error).rstrip('.')}. {hint}") from error
            logger.warning(f"the audio is read without the transcripts of {table}. {error}")

    def added_to(self, audio: Utterance) -> Utterance:
        if self._rows:
            suffix = os.path.splitext(audio.member.name if audio.member else audio.path)[1]
            listed = self._rows.pop(_key(audio.id + suffix), None)
            if listed := listed or self._rows.pop(_key(audio.id), None):
                _, row = listed
                audio = audio._replace(text=row.text, label=row.label, speaker=row.speaker)
        if audio.id in self._texts:
            audio = audio._replace(text=self._texts[audio.id])
        return audio

    def report(self) -> None:
        if self._rows:
            table, row = next(iter(self._rows.values()))
            others = f" (one of {len(self._rows)} such rows)" if len(self._rows) > 1 else ""
            logger.warning(
                f"a row of {table} names {row.path}, which is not there{others}. Paths start at "
                "the table's folder. For others, give the table itself, with audio_root=."
            )

    def _metadata(self, table: Place, prefix: str) -> dict[str, tuple[Place, Utterance]]:
        file, format = open_list(table, self._config)
        rows = {}
        for listed in format.read(file):
            row = listed.utterance if isinstance(listed, Draft) else listed
            is_part = isinstance(listed, Draft) and listed.is_part
            if is_part or row.offset or row.duration is not None or row.channel is not None:
                raise W2VError(
                    f"The rows of {table} are parts of recordings. Give that file itself"
                )
            path = row.path.replace("\\", "/")
            if os.path.isabs(path):
                path = os.path.relpath(path, str(table.parent))
            key = _key(prefix + path)
            if (earlier := self._rows.get(key)) and earlier[1].text not in (None, row.text):
                raise W2VError(f"{table} and {earlier[0]} disagree on {row.path}. Give one of them")
            rows[key] = (table, row)
        return rows


def _key(path: str) -> str:
    return unicodedata.normalize("NFC", os.path.normpath(path))


def _stem(name: str) -> str:
    return name.rpartition(".")[0]


def _suffix(name: str) -> str:
    return os.path.splitext(name)[1].lower()


def _kind_of(entry: os.DirEntry[str]) -> int:
    if entry.is_dir(follow_symlinks=False):
        return _FOLDER
    return _LINKED_FOLDER if entry.is_symlink() and os.path.isdir(entry.path) else _FILE


def _tree_of(root: Url) -> dict[str, dict[str, int]]:
    """A store has only objects. This gives the kind of each name in each of their folders."""
    tree: dict[str, dict[str, int]] = defaultdict(dict)
    for url in remote.files_under(str(root)):
        kind = _FILE
        while len(url) > len(str(root)):
            url, _, name = url.rpartition("/")
            tree[url][name] = kind
            kind = _FOLDER
    return tree


@functools.lru_cache(maxsize=1000)
def _may_hold_speech(suffix: str) -> bool:
    kind = mimetypes.guess_type(f"name{suffix}")[0]
    is_known_otherwise = kind and not kind.startswith(("audio/", "video/"))
    return not (is_known_otherwise or suffix == INDEX_SUFFIX or _OTHER_TABLE.fullmatch(suffix))
