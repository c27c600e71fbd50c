"""Folders of audio, with the transcripts that lie beside each file or in a table."""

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

from w2v.data.audio.recording import AUDIO_SUFFIXES, FALLBACK_SUFFIXES, unreadable
from w2v.data.sources.annotations import READERS, AnnotationFile
from w2v.data.sources.archives import is_cuts_name, is_shard_name
from w2v.data.sources.config import ColumnsConfig, SourceConfig
from w2v.data.sources.formats import open_list
from w2v.data.sources.kaldi import read_by_id
from w2v.data.sources.list_file import ListFile
from w2v.data.sources.prepared import INDEX_SUFFIX
from w2v.data.sources.records import Listed, RecordDraft, utterance_of
from w2v.data.utterance import Utterance
from w2v.errors import W2VError
from w2v.utils import remote
from w2v.utils.lines import id_from_path, read_lines
from w2v.utils.log import counted
from w2v.utils.places import Place, Url, as_place, is_file, join
from w2v.utils.process import heartbeat

logger = logging.getLogger(__name__)

_TABLE = r"\.(csv|tsv|jsonl|parquet|xlsx)(\.gz)?"
_METADATA = re.compile(r"metadata\.(csv|tsv|jsonl?)(\.gz)?", re.I)
_OTHER_TABLE = re.compile(rf".*{_TABLE}|transcript\.txt", re.I)
_IDS_AND_WORDS = re.compile(r".*\.trans\.txt|transcripts\.txt")  # of LibriSpeech and MLS
_LJSPEECH_ROW = re.compile(r"[\w-]*\d[\w-]*\|[^|]*\|[^|]*")  # a clip, its text, and that spelt out
_BESIDE = (".lab", ".normalized.txt", ".txt")  # a transcript with its audio's name, the best first
# TIMIT, HTK and Audacity start each line with the times of its words.
_TIMES = re.compile(r"^\s*((0|\d{4,})\s+\d{4,}|\d+\.\d+\s+\d+\.\d+)\s")
_PREFERRED_SUFFIXES = AUDIO_SUFFIXES - FALLBACK_SUFFIXES
_FILE, _FOLDER, _LINKED_FOLDER = range(3)


class _Table(NamedTuple):
    """A file that describes the audio beside and below it."""

    path: Place
    prefix: str  # its folder, as the ids of the audio there start


class _AudioFiles(NamedTuple):
    """Audio files of one folder, which follow each other in name order."""

    folder: str
    prefix: str
    names: str  # joined by slashes, since millions of separate strings would take gigabytes
    transcripts: str  # likewise: for each, the text file beside it or an empty name


class _TranscriptDraft(NamedTuple):
    """A row whose transcript is a file beside its audio. The scan's workers read those."""

    utterance: Utterance
    file: Place
    encoding: str | None
    is_optional: bool

    def complete(self, header: object) -> Utterance:
        try:
            lines = read_lines(self.file, encoding=self.encoding)
            text = " ".join(_TIMES.sub("", line.text).strip() for line in lines)
        except W2VError as error:
            _give_up_on(self.file, error, "folder", self.is_optional)
            return self.utterance
        return self.utterance._replace(text=text)


def is_read_table(name: str) -> bool:
    return bool(_IDS_AND_WORDS.fullmatch(name) or _METADATA.fullmatch(name))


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
        self._annotations: dict[str, str] = {}  # the paths of ELAN and Praat files, by id
        self._unread_tables: list[str] = []
        self._unknown_suffixes = Counter[str]()
        self._tree = _tree_of(root) if isinstance(root, Url) else None
        self._visited: set[tuple[int, int]] = set()
        self._linked = [(str(root), "")]
        # Linked folders come last, so a folder with two routes is listed under its real name.
        for folder, prefix in self._linked:
            self._walk(folder, prefix)

    @property
    def prefixes(self) -> set[str]:
        """The folders that hold audio, as the ids there start."""
        return {item.prefix for item in self._contents if isinstance(item, _AudioFiles)}

    @property
    def files(self) -> list[Place]:
        """The tables and text files that give the transcripts."""
        files = [item.path for item in self._contents if isinstance(item, _Table)]
        for item in self._contents:
            if isinstance(item, _AudioFiles):
                folder = as_place(item.folder)
                files += [folder / name for name in item.transcripts.split("/") if name]
        return files

    def annotation_files(self) -> list[AnnotationFile]:
        by_stem = defaultdict(list)
        for item in self._contents if self._annotations else ():
            if isinstance(item, _AudioFiles):
                for name in item.names.split("/"):
                    by_stem[_stem(name)].append(os.path.join(item.folder, name))
        files = self._annotations.items()
        return [AnnotationFile(as_place(path), name, by_stem) for name, path in files]

    def rows(self, config: SourceConfig) -> Iterator[Listed]:
        """An id is the path in the folder, whatever a table says."""
        tables = Tables(config, remedy="folder")
        has_text = False
        for item in self._contents:
            if isinstance(item, _Table):
                tables.read(*item)
            elif isinstance(item, Utterance):
                yield item
            else:
                folder = as_place(item.folder)
                for name, beside in zip(
                    item.names.split("/"), item.transcripts.split("/"), strict=True
                ):
                    path = os.path.join(item.folder, name)
                    row = tables.added_to(Utterance(item.prefix + _stem(name), path))
                    has_text |= row.text is not None or bool(beside)
                    if beside and row.text is None:
                        is_optional = config.list_format == "folder"
                        yield _TranscriptDraft(row, folder / beside, config.encoding, is_optional)
                    else:
                        yield row
        yield from tables.without_audio()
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
        transcripts = _transcripts_by_stem([name for name in names if kinds[name] == _FILE])
        for kind, group in itertools.groupby(names, kinds.get):
            if kind == _FILE:
                self._add_files(folder, prefix, group, preferred, transcripts)
                continue
            for name in group:
                inner = (os.path.join(folder, name), f"{prefix}{name}/")
                if kind == _FOLDER:
                    self._walk(*inner)
                else:
                    self._linked.append(inner)

    def _add_files(
        self,
        folder: str,
        prefix: str,
        names: Iterator[str],
        preferred: set[str],
        transcripts: dict[str, str],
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
            elif suffix in READERS:
                # A TextGrid beside an .eaf file of its name is taken for an export of that.
                if suffix == ".eaf" or prefix + _stem(name) not in self._annotations:
                    self._annotations[prefix + _stem(name)] = path
            elif suffix and _may_hold_speech(suffix):
                self._unknown_suffixes[suffix] += 1
        if audio:
            beside = (transcripts.get(_stem(name), "") for name in audio)
            self._contents.append(_AudioFiles(folder, prefix, "/".join(audio), "/".join(beside)))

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
            if _IDS_AND_WORDS.fullmatch(table.name):
                for name, text in read_by_id(ListFile(table, self._config)).items():
                    self._texts[prefix + name] = " ".join(text.split())
            else:
                self._rows |= self._metadata(table, prefix)
        except W2VError as error:
            _give_up_on(table, error, self._remedy, self._config.list_format == self._remedy)

    def added_to(self, audio: Utterance) -> Utterance:
        if self._rows:
            suffix = os.path.splitext(audio.member.name if audio.member else audio.path)[1]
            listed = self._rows.pop(_key(audio.id + suffix), None)
            if listed := listed or self._rows.pop(_key(audio.id), None):
                _, row = listed
                audio = audio._replace(text=row.text, label=row.label, speaker=row.speaker)
        # An id is a path from its table's folder, or a bare name at any depth below it.
        folder, _, name = audio.id.rpartition("/")
        key = audio.id
        while self._texts and key not in self._texts and folder:
            folder = folder.rpartition("/")[0]
            key = f"{folder}/{name}".lstrip("/")
        return audio._replace(text=self._texts[key]) if key in self._texts else audio

    def without_audio(self) -> Iterator[Utterance]:
        """The rows of metadata tables that no recording has taken, as rejects."""
        if self._config.list_format == self._remedy:
            return
        for key, (table, row) in self._rows.items():
            path = join(str(table.parent), row.path)
            problem = f"missing: {table.name} lists it, but it is not among the audio there"
            yield Utterance(id_from_path(key), path, row.text, problem=problem)

    def _metadata(self, table: Place, prefix: str) -> dict[str, tuple[Place, Utterance]]:
        config = self._config
        first = next(read_lines(table, encoding=config.encoding), None)
        if first and _LJSPEECH_ROW.fullmatch(first.text) and config.columns.path is None:
            columns = ColumnsConfig(path="1", text=config.columns.text or "3")
            config = SourceConfig(encoding=config.encoding, columns=columns)
            prefix += "wavs/"
        file, format = open_list(table, config)
        rows = {}
        for listed in format.read(file):
            row = utterance_of(listed)
            is_part = isinstance(listed, RecordDraft) and listed.is_part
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


def _give_up_on(file: Place, error: W2VError, remedy: str, is_optional: bool) -> None:
    if not is_optional:
        hint = f"To read the audio without this file, give list_format={remedy}."
        raise W2VError(f"{str(error).rstrip('.')}. {hint}") from error
    logger.warning(f"the audio is read without the transcripts of {file}. {error}")


def _transcripts_by_stem(names: list[str]) -> dict[str, str]:
    """For each stem, the best of the text files that could be its audio's transcript."""
    return {
        name[: -len(suffix)]: name
        for suffix in reversed(_BESIDE)
        for name in names
        if name.lower().endswith(suffix)
    }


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
    return not (
        is_known_otherwise or suffix in (INDEX_SUFFIX, *_BESIDE) or _OTHER_TABLE.fullmatch(suffix)
    )
