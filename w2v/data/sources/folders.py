"""Folders of audio, with the transcripts that lie beside each file or in a table."""

import functools
import logging
import mimetypes
import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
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
from w2v.data.sources.splits import folder_of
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


def redundant_videos(audio: Collection[str]) -> set[str]:
    """Those of these files that lie beside the audio which was taken from them."""
    videos = {name for name in audio if _suffix(name) in FALLBACK_SUFFIXES}
    stems = {_stem(name) for name in audio if name not in videos} if videos else ()
    return {name for name in videos if _stem(name) in stems}


def list_in(folder: Place) -> Place | None:
    """The list that a folder stands for, if it is not simply a folder of audio."""
    if is_file(scp := folder / "wav.scp"):
        return scp
    if not is_file(train := folder / "train.tsv"):
        return None
    names = _objects_in(folder) if isinstance(folder, Url) else os.listdir(folder)
    has_audio = any("/" not in name and _suffix(name) in _PREFERRED_SUFFIXES for name in names)
    return None if has_audio else train


class Folder:
    """The files at any depth of a folder. A name here is a file's path in the folder."""

    def __init__(self, root: Place) -> None:
        self.root = root
        self._unreadable: list[Utterance] = []  # a reject for each folder that cannot be listed
        names = _objects_in(root) if isinstance(root, Url) else self._files_on_disk()
        audio = list(filter(is_audio_name, names))
        videos = redundant_videos(audio)
        self._audio = [name for name in audio if name not in videos]
        self._others = [name for name in names if name in videos or not is_audio_name(name)]
        self.prefixes = set(map(folder_of, self._audio))  # as the ids in each folder of audio start
        self.shard_files = [
            self._place(name)
            for name in self._others
            if is_shard_name(name) or is_cuts_name(os.path.basename(name))
        ]
        tables = (name for name in self._others if is_read_table(os.path.basename(name)))
        # A table that lies nearer to the audio is read later, and so wins.
        self._tables = sorted(
            (name for name in tables if is_file(self._place(name))),
            key=lambda name: name.count("/"),
        )
        self._transcripts = {  # by the stem of their audio
            name[: -len(suffix)]: name
            for suffix in reversed(_BESIDE)
            for name in self._others
            if name.lower().endswith(suffix)
        }

    @property
    def files(self) -> list[Place]:
        """The tables and text files that give the transcripts."""
        beside = filter(None, map(self._transcripts.get, map(_stem, self._audio)))
        return [self._place(name) for name in (*self._tables, *beside)]

    def annotation_files(self) -> list[AnnotationFile]:
        names: dict[str, str] = {}
        for name in (name for name in self._others if _suffix(name) in READERS):
            # A TextGrid beside an .eaf file of its name is taken for an export of that.
            if _suffix(name) == ".eaf" or _stem(name) not in names:
                names[_stem(name)] = name
        by_stem = defaultdict(list)
        for name in self._audio if names else ():
            by_stem[_stem(os.path.basename(name))].append(self._path(name))
        return [AnnotationFile(self._place(name), stem, by_stem) for stem, name in names.items()]

    def rows(self, config: SourceConfig) -> Iterator[Listed]:
        """An id is the path in the folder, whatever a table says."""
        tables = Tables(config, remedy="folder")
        for name in self._tables:
            tables.read(self._place(name), folder_of(name))
        has_text = False
        for name in self._audio:
            row = tables.added_to(Utterance(_stem(name), self._path(name)))
            beside = self._transcripts.get(row.id)
            has_text |= row.text is not None or bool(beside)
            if beside and row.text is None:
                is_optional = config.list_format == "folder"
                yield _TranscriptDraft(row, self._place(beside), config.encoding, is_optional)
            else:
                yield row
        yield from self._unreadable
        yield from tables.without_audio()
        self._report_unread(has_text)

    def _path(self, name: str) -> str:
        return f"{str(self.root).rstrip('/')}/{name}"

    def _place(self, name: str) -> Place:
        return as_place(self._path(name))

    def _files_on_disk(self) -> list[str]:
        """In name order, without hidden files."""
        visited = set()
        # Linked folders come last, so a folder with two routes is listed under its real name.
        starts = [""]

        def walk(prefix: str) -> Iterator[str]:
            heartbeat()
            folder = str(self._place(prefix))
            try:
                status = os.stat(folder)
                entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
            except OSError as error:
                self._unreadable.append(Utterance(prefix, folder, problem=str(unreadable(error))))
                return
            if (status.st_dev, status.st_ino) in visited:
                return
            visited.add((status.st_dev, status.st_ino))
            for entry in (entry for entry in entries if not entry.name.startswith(".")):
                if entry.is_dir(follow_symlinks=False):
                    yield from walk(f"{prefix}{entry.name}/")
                elif entry.is_symlink() and os.path.isdir(entry.path):
                    starts.append(f"{prefix}{entry.name}/")
                else:
                    yield prefix + entry.name

        return [name for start in starts for name in walk(start)]

    def _report_unread(self, has_text: bool) -> None:
        tables = [
            name
            for name in self._others
            if _OTHER_TABLE.fullmatch(base := os.path.basename(name)) and not is_read_table(base)
        ]
        if tables and not has_text:
            more = f" and {len(tables) - 1} more" if len(tables) > 1 else ""
            logger.info(
                f"{self.root} is read as audio alone, without {self._path(tables[0])}{more}. For a "
                "table's transcripts, give that table, or save it as metadata.csv."
            )
        names = (file.name for file in self.shard_files)
        if count := sum(is_shard_name(name) and name != "metadata.parquet" for name in names):
            logger.info(
                f"{self.root}: its audio files are read, and not the {counted(count, 'archive')} "
                "beside them. For those instead, give list_format=shards."
            )
        unknown = Counter(filter(_may_hold_speech, map(_suffix, self._others)))
        if commonest := unknown.most_common(8):
            kinds = ", ".join(f"{suffix} ({count})" for suffix, count in commonest)
            logger.info(
                f"{self.root}: left out files ending in {kinds}, which are not known as audio, or "
                "have an audio file of the same name. To read them, give a list with "
                "list_format=paths."
            )


class Tables:
    """What the tables in a folder or an archive say of its audio."""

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


def _key(path: str) -> str:
    return unicodedata.normalize("NFC", os.path.normpath(path))


def _stem(name: str) -> str:
    return name.rpartition(".")[0]


def _suffix(name: str) -> str:
    return os.path.splitext(name)[1].lower()


def _objects_in(folder: Url) -> list[str]:
    """As `Folder._files_on_disk`, for a store, which lists all depths at once."""
    names = (url.removeprefix(f"{folder}/") for url in remote.files_under(str(folder)))
    visible = (name for name in names if "/." not in f"/{name}")
    return sorted(visible, key=lambda name: name.split("/"))


@functools.lru_cache(maxsize=1000)
def _may_hold_speech(suffix: str) -> bool:
    kind = mimetypes.guess_type(f"name{suffix}")[0] or "audio/"
    is_known = suffix in ("", ".gz", INDEX_SUFFIX, *_BESIDE, *READERS) or re.match(_TABLE, suffix)
    return kind.startswith(("audio/", "video/")) and not is_known
