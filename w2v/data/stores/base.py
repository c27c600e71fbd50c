"""What every store has in common: the rows that it is given, its journal and its description."""

import contextlib
import functools
import itertools
import json
import os
import re
import unicodedata
import uuid
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from w2v.data.index import UNUSABLE, CorpusIndex, stable_hash
from w2v.data.utterance import Reject, Utterance
from w2v.errors import require
from w2v.utils.files import append_text, atomic_path, beside
from w2v.utils.places import file_stamp, is_url
from w2v.utils.process import heartbeat
from w2v.utils.settings import SAMPLE_RATE, changes

Result = TypeVar("Result")
Entry = dict[str, Any]
Rejection = tuple[str, str]  # where the audio lies, and the reason

JOURNALS = ".journal"
NOT_WANTED = np.iinfo(np.int64).min  # as a row's group: no job takes it
_LONGEST_NAME = 200  # bytes of one part of a path; file systems allow 255


class Row(NamedTuple):
    """A row of an index, with the state of its file before any of its audio was read."""

    number: int
    utterance: Utterance
    samples: int
    stamp: str | None  # None if the file is gone

    @property
    def is_usable(self) -> bool:
        return self.samples != UNUSABLE

    @property
    def seconds(self) -> float:
        """From its start on the recording's clock to its last sample."""
        return self.utterance.elapsed(self.samples / SAMPLE_RATE)

    @property
    def fingerprint(self) -> int:
        """Changes with the file, the cut, the text, and all else that the corpus says of it."""
        return stable_hash(ascii((*self.utterance, self.samples, self.stamp)))


class Rows:
    """The rows of an index. Each file is stamped once, when a row of it is first asked for."""

    def __init__(self, index: CorpusIndex) -> None:
        self.index = index
        self._stamp_of = functools.cache(file_stamp)

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, number: int | np.integer) -> Row:
        return self._row(int(number), self.index[number])

    def __iter__(self) -> Iterator[Row]:
        """This is quicker than `take`, because the index then parses a block of rows at once."""
        return itertools.starmap(self._row, enumerate(self.index))

    def take(self, numbers: Iterable[int] | np.ndarray) -> Iterator[Row]:
        return map(self.__getitem__, numbers)

    def distinct_id(self, utterance: Utterance) -> str:
        """Its id, with a hash of its source if other audio has the same id."""
        is_shared = self._shared_keys and stable_hash(utterance.id) in self._shared_keys
        return f"{utterance.id}~{_hex(utterance.source)}" if is_shared else utterance.id

    def _row(self, number: int, utterance: Utterance) -> Row:
        heartbeat()
        # The scan may have refused to fetch this URL, and a stamp would be a request too.
        is_off_limits = utterance.problem and is_url(utterance.path)
        stamp = None if is_off_limits else self._stamp_of(utterance.path)
        return Row(number, utterance, int(self.index.samples[number]), stamp)

    @functools.cached_property
    def _shared_keys(self) -> set[int]:
        keys = self.index.keys
        repeats = np.flatnonzero(np.isin(keys, list(_repeated(keys))))
        # Audio that is merely listed twice shares its id with nothing else.
        distinct = {(int(keys[row]), self.index[row].source) for row in repeats}
        return _repeated(np.array([key for key, _ in distinct], np.int64))


class Store(ABC, Generic[Result]):
    """Where `run_pass` keeps its results. It calls these methods in their order here."""

    rows: Rows
    out: Path  # for messages
    lock_folders: list[Path]
    scratch: Path  # for files that are not whole yet; `run_pass` sets it once it holds the locks

    def claim(self) -> None:
        """Refuse a place that holds the results of other settings, or somebody else's files."""

    def groups(self) -> np.ndarray:
        """A number for each row. Rows with the same number go to the same job."""
        return self.rows.index.keys

    @abstractmethod
    def missing(self, share: np.ndarray) -> np.ndarray:
        """Those of these rows whose results are absent or out of date, in the same order."""

    @abstractmethod
    def put(self, row: Row, result: Result | Reject) -> None:
        """A row may have several results, such as one for each layer."""

    def close(self) -> None:
        """Keep what can be kept. This is also called after an error or a signal."""

    @abstractmethod
    def finish(self) -> list[Rejection]:
        """Write what describes the whole corpus. Returns the rejects of all jobs so far."""


class Journal:
    """Lines of JSON. Each job appends to a file of its own, so jobs need no lock to share it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._path = folder / f"{uuid.uuid4().hex}.jsonl"

    def append(self, *entries: Entry) -> None:
        append_text(self._path, "".join(json.dumps(entry) + "\n" for entry in entries))

    def files(self) -> list[Path]:
        """Oldest first."""
        return sorted(self.folder.glob("*.jsonl"), key=_modified_at)

    def entries(self) -> Iterator[tuple[Entry, tuple[Path, int]]]:
        """Each entry, with its place for `read`. A line that a kill cut short is left out."""
        for path in self.files():
            # Another job may have finished meanwhile, and deleted the journal.
            with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
                start = 0
                for line in file:
                    if entry := _parsed(line):
                        yield entry, (path, start)
                    start += len(line)

    def read(self, places: Iterable[tuple[Path, int]]) -> Iterator[Entry]:
        """A file stays open between its entries, because opening it costs more than reading one."""
        for path, in_file in itertools.groupby(places, lambda place: place[0]):
            with path.open("rb") as file:
                for _, start in in_file:
                    file.seek(start)
                    yield json.loads(file.readline())


def _modified_at(path: Path) -> int:
    with contextlib.suppress(FileNotFoundError):
        return path.stat().st_mtime_ns
    return 0


def _parsed(line: bytes) -> Entry | None:
    try:
        return json.loads(line) if line.startswith(b"{") else None
    except ValueError:
        return None


def partial_file(scratch: Path) -> Path:
    """A name for a file that grows over many results. It is deleted if the job ends first."""
    return beside(scratch / "growing", f"{uuid.uuid4().hex}.partial")


def write_description(path: Path, description: Entry, scratch: Path) -> None:
    """The JSON file that says what a folder holds, and which settings made it."""
    with atomic_path(path, via=scratch) as partial:
        partial.write_text(json.dumps(description, indent=2) + "\n")


def require_same(folder: Path, contents: str, stored: Entry, wanted: Entry) -> None:
    """Results that were made in two different ways must never mix in one folder.

    A checkpoint may move, as its weights are compared. A setting that is newer than the folder
    cannot be compared.
    """
    uncompared = ("version", "checkpoint", "settings")
    changed = changes(stored, {key: wanted[key] for key in wanted if key not in uncompared})
    before = stored.get("settings", {})
    now = json.loads(json.dumps(wanted["settings"]))  # tuples are stored as lists
    changed = changed or changes(before, {key: now[key] for key in now if key in before})
    require(
        not changed,
        f"{folder} holds other {contents}: {'; '.join(changed)}. Undo that to resume, or choose "
        "another out=.",
    )


class Names:
    """Utterances' ids as paths that stay inside a folder, and differ where the audio does."""

    def __init__(self, utterances: CorpusIndex | Collection[Utterance], spaces: bool) -> None:
        self._unsafe = re.compile(r"[\0-\x1f\x7f\\\ud800-\udfff]" + ("" if spaces else r"|\s"))
        self._root: str | None = None  # the folder that all absolute ids share
        for utterance in utterances:
            if utterance.id.startswith("/"):
                folder = os.path.dirname(os.path.normpath(utterance.id))
                self._root = os.path.commonpath([self._root or folder, folder])
        keys = (_key(self._plain(utterance)) for utterance in utterances)
        self._shared_keys = _repeated(np.fromiter(keys, np.int64, len(utterances)))

    def __call__(self, utterance: Utterance) -> str:
        name = self._plain(utterance)
        return f"{name}~{_hex(utterance.source)}" if _key(name) in self._shared_keys else name

    def _plain(self, utterance: Utterance) -> str:
        name = utterance.id
        if self._root and name.startswith("/"):
            name = os.path.relpath(name, self._root)
        parts = [part for part in self._unsafe.sub("_", name).split("/") if part not in ("", ".")]
        # Leading dots would make a hidden file, or lead out of the folder.
        parts = [re.sub(r"^\.+", lambda dots: "_" * len(dots[0]), part) for part in parts]
        return "/".join(map(_shortened, parts)) or "_"


def _repeated(keys: np.ndarray) -> set[int]:
    values, counts = np.unique(keys, return_counts=True)
    return set(values[counts > 1].tolist())


def _key(name: str) -> int:
    """Some file systems ignore case and Unicode composition."""
    return stable_hash(unicodedata.normalize("NFC", name).casefold())


def _hex(text: str) -> str:
    return f"{stable_hash(text) % 2**48:012x}"


def _shortened(part: str) -> str:
    if len(part.encode()) <= _LONGEST_NAME:
        return part
    suffix = f"~{_hex(part)}"
    return part.encode()[: _LONGEST_NAME - len(suffix)].decode(errors="ignore") + suffix
