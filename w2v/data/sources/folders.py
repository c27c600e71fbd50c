"""Folders of audio, with the transcripts of LibriSpeech's files or of a metadata table."""

import functools
import logging
import mimetypes
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from w2v.data.audio.containers import AUDIO_SUFFIXES, FALLBACK_SUFFIXES, unreadable
from w2v.data.source import SourceConfig
from w2v.data.sources.formats import open_list
from w2v.data.sources.kaldi import read_by_id
from w2v.data.sources.list_file import ListFile
from w2v.data.sources.paths import Roots
from w2v.data.sources.shards import INDEX_SUFFIX, is_cuts_name, is_shard_name
from w2v.data.utterance import Utterance
from w2v.errors import W2VError
from w2v.utils import remote
from w2v.utils.heartbeat import heartbeat
from w2v.utils.log import counted
from w2v.utils.places import Place, Url, as_place, is_file

logger = logging.getLogger(__name__)

_TABLE = r"\.(csv|tsv|jsonl|parquet|xlsx)(\.gz)?"
_METADATA = re.compile(rf"metadata({_TABLE}|\.json)", re.I)
_OTHER_TABLE = re.compile(rf".*{_TABLE}|transcripts?\.txt", re.I)
_TRANSCRIPTS = ".trans.txt"
_PREFERRED_SUFFIXES = AUDIO_SUFFIXES - FALLBACK_SUFFIXES


class Table(NamedTuple):
    """A file that may describe the audio beside and below it."""

    path: Place
    prefix: str  # its folder, as the ids of the audio there start

    @property
    def is_read(self) -> bool:
        return is_read_table(self.path.name)


class _Shard(NamedTuple):
    path: str


class _Key(NamedTuple):
    """An object, or a folder of them, as much like `os.DirEntry` as the walk needs."""

    name: str
    path: str
    children: dict[str, "_Key"]

    def is_dir(self, follow_symlinks: bool) -> bool:
        return bool(self.children)

    def is_symlink(self) -> bool:
        return False


class _Skipped(NamedTuple):
    """A file that is not read, though it may hold speech."""

    suffix: str


_Item = Utterance | Table | _Shard | _Skipped


def is_read_table(name: str) -> bool:
    return name.endswith(_TRANSCRIPTS) or bool(_METADATA.fullmatch(name))


def is_audio_name(name: str) -> bool:
    return _suffix(name) in AUDIO_SUFFIXES


def is_fallback_name(name: str) -> bool:
    return _suffix(name) in FALLBACK_SUFFIXES


def _suffix(name: str) -> str:
    return os.path.splitext(name)[1].lower()


def has_audio(root: Place) -> bool:
    return any(isinstance(item, Utterance) and not item.problem for item in _walk_all(root))


def tables_in(root: Place) -> list[Place]:
    return [item.path for item in _walk_all(root) if isinstance(item, Table) and item.is_read]


def shards_in(root: Place, beside_audio: bool) -> list[Place]:
    """None in a folder with audio files, unless `beside_audio`."""
    found = []
    for item in _walk_all(root):
        if isinstance(item, _Shard):
            found.append(as_place(item.path))
        elif isinstance(item, Utterance) and not item.problem and not beside_audio:
            return []
    return found


def names_in(folder: Place) -> list[str]:
    return list(_keys_under(folder).children) if isinstance(folder, Url) else os.listdir(folder)


def read_folder(root: Place, config: SourceConfig) -> Iterator[Utterance]:
    """In name order. No table can make the audio unusable, and none changes an id."""
    notes = Tables(config)
    skipped = Counter[str]()
    shards = 0
    for item in _walk_all(root):
        if isinstance(item, Table):
            notes.read(item)
        elif isinstance(item, _Skipped):
            skipped[item.suffix] += 1
        elif isinstance(item, _Shard):
            shards += is_shard_name(item.path) and not is_read_table(os.path.basename(item.path))
        else:
            yield notes.added_to(item)
    notes.report(root)
    if shards:
        logger.info(
            f"{root}: its audio files are read, and not the {counted(shards, 'archive')} beside "
            "them. For those instead, give list_format=shards."
        )
    if skipped:
        kinds = ", ".join(f"{suffix} ({count})" for suffix, count in skipped.most_common(8))
        logger.info(
            f"{root}: left out files ending in {kinds}, which are not known as audio, or have an "
            "audio file of the same name. To read them, give a list with list_format=paths."
        )


@dataclass
class Tables:
    """What the tables met so far say about the audio that is still to come."""

    config: SourceConfig
    texts: dict[str, str] = field(default_factory=dict)  # by id
    rows: dict[str, tuple[Place, Utterance]] = field(default_factory=dict)  # by _key
    unread: list[Place] = field(default_factory=list)
    transcribed: bool = False

    def read(self, table: Table) -> None:
        try:
            if not table.is_read:
                self.unread.append(table.path)
            elif table.path.name.endswith(_TRANSCRIPTS):
                for name, text in read_by_id(ListFile(table.path, self.config, Roots())).items():
                    self.texts[table.prefix + name] = " ".join(text.split())
            else:
                self.rows |= self._metadata(table)
        except W2VError as error:
            logger.warning(f"the audio is read without the transcripts of {table.path}. {error}")

    def added_to(self, audio: Utterance) -> Utterance:
        if self.rows:
            suffix = os.path.splitext(audio.member.name if audio.member else audio.path)[1]
            found = self.rows.pop(_key(audio.id + suffix), None)
            if found := found or self.rows.pop(_key(audio.id), None):
                row = found[1]
                audio = audio._replace(text=row.text, label=row.label, speaker=row.speaker)
        if audio.id in self.texts:
            audio = audio._replace(text=self.texts[audio.id])
        self.transcribed |= audio.text is not None
        return audio

    def report(self, root: Place) -> None:
        if self.rows:
            table, row = next(iter(self.rows.values()))
            others = f" (one of {len(self.rows)} such rows)" if len(self.rows) > 1 else ""
            logger.warning(
                f"a row of {table} names {row.path}, which is not there{others}. Paths start at "
                "the table's folder. For others, give the table itself, with audio_root=."
            )
        if self.unread and not self.transcribed:
            others = f" and {len(self.unread) - 1} more" if len(self.unread) > 1 else ""
            logger.info(
                f"{root} is read as audio alone, without {self.unread[0]}{others}. For a table's "
                "transcripts, give that table, or call it metadata.csv."
            )

    def _metadata(self, table: Table) -> dict[str, tuple[Place, Utterance]]:
        file, found = open_list(table.path, self.config)
        rows = {}
        for row in found.read(file):
            if row.offset or row.duration is not None or row.channel is not None:
                raise W2VError("Its rows are parts of recordings. To use them, give that file.")
            path = row.path.replace("\\", "/")
            if os.path.isabs(path):
                path = os.path.relpath(path, str(table.path.parent))
            key = _key(table.prefix + path)
            if (earlier := self.rows.get(key)) and earlier[1].text not in (None, row.text):
                raise W2VError(f"It disagrees with {earlier[0]} on {row.path}. Give one of them.")
            rows[key] = (table.path, row)
        return rows


def _key(path: str) -> str:
    return unicodedata.normalize("NFC", os.path.normpath(path))


def _walk_all(root: Place) -> Iterator[_Item]:
    """Hidden files are skipped, and links are followed to each folder once."""
    seen: set[tuple[int, int]] = set()
    linked: list[tuple[str | _Key, str]] = []
    linked.append((_keys_under(root) if isinstance(root, Url) else str(root), ""))
    # Linked folders come last, so a folder with two routes is listed under its real name.
    for folder, prefix in linked:
        yield from _walk(folder, prefix, seen, linked)


def _walk(
    folder: str | _Key,
    prefix: str,
    seen: set[tuple[int, int]],
    linked: list[tuple[str | _Key, str]],
) -> Iterator[_Item]:
    heartbeat()
    try:
        entries = sorted(_entries(folder, seen), key=lambda entry: entry.name)
    except OSError as error:
        yield Utterance(prefix, str(folder), problem=str(unreadable(error)))
        return
    entries = [entry for entry in entries if not entry.name.startswith(".")]
    for entry in entries:
        is_table = is_read_table(entry.name) or _OTHER_TABLE.fullmatch(entry.name)
        if is_table and is_file(as_place(entry.path)):
            yield Table(as_place(entry.path), prefix)
    names = [(entry.name.rpartition(".")[0], _suffix(entry.name)) for entry in entries]
    preferred = {stem for stem, suffix in names if suffix in _PREFERRED_SUFFIXES}
    for entry, (stem, suffix) in zip(entries, names, strict=True):
        if entry.is_dir(follow_symlinks=False):
            inner = entry if isinstance(entry, _Key) else entry.path
            yield from _walk(inner, f"{prefix}{entry.name}/", seen, linked)
        elif entry.is_symlink() and os.path.isdir(entry.path):
            linked.append((entry.path, f"{prefix}{entry.name}/"))
        elif suffix in (_PREFERRED_SUFFIXES if stem in preferred else AUDIO_SUFFIXES):
            yield Utterance(prefix + stem, entry.path)
        elif is_shard_name(entry.name) or is_cuts_name(entry.name):
            yield _Shard(entry.path)
        elif stem and suffix != INDEX_SUFFIX and _may_hold_speech(suffix):
            yield _Skipped(suffix)


def _entries(folder: str | _Key, seen: set[tuple[int, int]]) -> list[os.DirEntry[str] | _Key]:
    if isinstance(folder, _Key):
        return list(folder.children.values())
    status = os.stat(folder)
    if (status.st_dev, status.st_ino) in seen:
        return []
    seen.add((status.st_dev, status.st_ino))
    return list(os.scandir(folder))


def _keys_under(folder: Url) -> _Key:
    root = _Key("", str(folder), {})
    for url in remote.files_under(root.path):
        key = root
        for name in url[len(root.path) + 1 :].split("/"):
            key = key.children.setdefault(name, _Key(name, f"{key.path}/{name}", {}))
    return root


@functools.lru_cache(maxsize=1000)
def _may_hold_speech(suffix: str) -> bool:
    kind = mimetypes.guess_type(f"name{suffix}")[0]
    is_known_otherwise = kind and not kind.startswith(("audio/", "video/"))
    return not (is_known_otherwise or _OTHER_TABLE.fullmatch(suffix))
