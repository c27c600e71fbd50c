"""The store of `w2v extract`: a folder of features for each layer, with its journal and tables."""

import functools
import logging
import os
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from w2v.data.batch import Example
from w2v.data.index import stable_hash
from w2v.data.rejects import FILE_NAME as REJECTS
from w2v.data.rejects import rejects_table
from w2v.data.stores import features
from w2v.data.stores.base import (
    JOURNALS,
    Entry,
    Journal,
    Names,
    Rejection,
    Row,
    Rows,
    Store,
    partial_file,
    require_same,
    write_description,
)
from w2v.data.stores.features import DESCRIPTION, EXTENSIONS, FORMAT, TABLE, VERSION, FeatureFiles
from w2v.data.utterance import Reject
from w2v.errors import W2VError, require
from w2v.migrations import migrate_feature_entry, migrate_features
from w2v.utils.cache import digest_of
from w2v.utils.files import as_tsv, atomic_path, write_text
from w2v.utils.locks import in_turn
from w2v.utils.log import counted
from w2v.utils.outputs import check_replaceable, has_contents, is_intact, not_replaceable, seal_of
from w2v.utils.places import absolute
from w2v.utils.settings import SAMPLE_RATE
from w2v.utils.stored import read_description

logger = logging.getLogger(__name__)

TABLES = (REJECTS, TABLE, "feats.scp", "utt2num_frames")
_PADDED = "padded to one frame"
_COLUMNS = ("name", "id", "source", "place", "frames", "note", "audio", "stamp")
# A Kaldi archive is closed at either limit, because a kill loses the one that is open.
_ARK_BYTES = 1 << 30
_ARK_SECONDS = 120


class Features(NamedTuple):
    layer: str
    values: np.ndarray  # [frames, channels], or one vector [channels]
    audio: str  # the digest of the samples


class Layer(NamedTuple):
    """What one folder is to hold."""

    folder: Path
    description: Entry
    encode: Callable[[Example], np.ndarray]


class FeatureStore(Store[Features]):
    def __init__(
        self,
        rows: Rows,
        out: Path,
        layers: dict[str, Layer],
        data: list[str],
        fewest_samples: int,
        overwrite: bool,
    ) -> None:
        """A row with under `fewest_samples` is padded before it is encoded."""
        self.rows = rows
        self.out = out
        self.lock_folders = [layer.folder / JOURNALS for layer in layers.values()]
        self.fewest_samples = fewest_samples
        self.overwrite = overwrite
        self.corpus = digest_of([absolute(source) for source in data])  # a folder may hold several
        self.folders = {name: _Folder(self, layer) for name, layer in layers.items()}
        is_kaldi = any(layer.description["files"] == "kaldi" for layer in layers.values())
        self.names = list(map(Names(rows.index, spaces=not is_kaldi), rows.index))
        self.padded_rows: set[int] = set()

    def claim(self) -> None:
        for folder in self.folders.values():
            folder.claim()

    def groups(self) -> np.ndarray:
        return np.fromiter(map(stable_hash, self.names), np.int64, len(self.names))

    def missing(self, share: np.ndarray) -> np.ndarray:
        # A row that is listed twice has one name, and is done once.
        numbers = sorted({self.names[number]: number for number in share.tolist()}.values())
        for folder in self.folders.values():
            folder.find_missing(numbers)
        wanted = set().union(*(folder.wanted for folder in self.folders.values()))
        return np.array(sorted(wanted), np.int64)

    def wanted_layers(self) -> list[str]:
        return [name for name, folder in self.folders.items() if folder.wanted]

    def put(self, row: Row, result: Features | Reject) -> None:
        for name, folder in self.folders.items():
            if row.number in folder.wanted and (isinstance(result, Reject) or result.layer == name):
                folder.put(row, result)

    def close(self) -> None:
        for folder in self.folders.values():
            folder.close_archive()

    def finish(self) -> list[Rejection]:
        listed = set(self.names)
        rejects = {}
        for folder in self.folders.values():
            for name, entry in folder.write_tables().items():
                if "reason" in entry and name in listed:
                    rejects[name] = entry["source"], entry["reason"]
        return list(rejects.values())


@dataclass
class _Archive:
    """A Kaldi archive that is being written."""

    partial: Path
    opened_at: float
    entries: list[tuple[Entry, int]] = field(default_factory=list)  # with their first bytes
    whole_bytes: int = 0  # what follows them is half a matrix, left by an error or a signal


class _Folder:
    """One layer's folder.

    An entry of its journal has a name, an id, a source and the `corpus` that listed it. Then it has
    a `reason` if it was rejected, or the table's other columns and a `seal` if it has features.
    An entry with neither is withdrawn.
    """

    def __init__(self, store: FeatureStore, layer: Layer) -> None:
        self.wanted: set[int] = set()  # the rows that it still lacks
        self._store = store
        self._layer = layer
        self._path = layer.folder
        self._files = FeatureFiles(layer.folder, layer.description["files"])
        self._journal = Journal(layer.folder / JOURNALS)
        self._entries: dict[str, Entry] = {}
        self._archive: _Archive | None = None

    def claim(self) -> None:
        path = self._path / DESCRIPTION
        wanted = {"format": FORMAT, "version": VERSION} | self._layer.description
        with in_turn(self._journal.folder / "claim", self._path):
            if not (stored := read_description(path, FORMAT, VERSION)):
                tables = [self._path / name for name in TABLES]
                check_replaceable([path, *tables], self._store.overwrite)
                write_description(path, stored := wanted, self._store.scratch)
        self._entries = self._latest_entries()
        held = list(filter(self._files.holds, self._entries.values()))
        corpus = self._store.rows.index
        tools = self._files.migration_tools(str(wanted["weights"]), corpus, self._layer.encode)
        stored, held = migrate_features(stored, held, tools)
        require_same(self._path, "features", stored, wanted)
        self._entries |= {entry["name"]: entry for entry in held}
        self._drop_unlisted()

    def find_missing(self, numbers: list[int]) -> None:
        is_whole = functools.cache(is_intact)  # many entries share an archive
        unsure = []
        for row in self._store.rows.take(numbers):
            entry = self._entry_of(row)
            is_held = self._files.holds(entry)
            if is_held and "seal" in entry:
                is_held = is_whole(self._files.file_of(entry), entry["seal"])
            if not is_held:
                self._check_room(row, was_written="place" in entry)
                self.wanted.add(row.number)
            elif entry["source"] != row.utterance.source or row.stamp not in (None, entry["stamp"]):
                unsure.append(row)
            elif entry.get("corpus") != self._store.corpus:
                self._record(entry)
        if stale := self._with_other_audio(unsure):
            count = counted(len(stale), "utterance")
            logger.info(f"The audio of {count} has changed since it was extracted.")
            self._withdraw([self._entry_of(row) for row in stale])
            self.wanted.update(row.number for row in stale)

    def put(self, row: Row, result: Features | Reject) -> None:
        self.wanted.remove(row.number)
        utterance = row.utterance
        name = self._store.names[row.number]
        entry: Entry = {"name": name, "id": utterance.id, "source": utterance.source}
        if isinstance(result, Reject):
            self._record(entry | {"reason": result.reason})
            return
        if is_padded := row.samples < self._store.fewest_samples:
            self._store.padded_rows.add(row.number)
        entry |= {
            "frames": len(np.atleast_2d(result.values)),
            "note": _PADDED if is_padded else "",
            "audio": result.audio,
            "stamp": row.stamp,
        }
        if self._files.format == "kaldi":
            self._add_to_archive(entry, result.values)
        else:
            self._write_file(entry, result.values)

    def close_archive(self) -> None:
        archive, self._archive = self._archive, None
        if not archive or not archive.entries:
            return
        name = f"feats.{uuid.uuid4().hex[:12]}.ark"
        with atomic_path(self._path / name, via=self._store.scratch) as whole:
            os.truncate(archive.partial, archive.whole_bytes)
            seal = seal_of(archive.partial)
            archive.partial.rename(whole)
        for entry, start in archive.entries:
            self._record(entry | {"place": f"{name}:{start}", "seal": seal})

    def write_tables(self) -> dict[str, Entry]:
        """List the work of all jobs so far. If another job adds more meanwhile, do it again."""
        written = None
        while written != (entries := self._latest_entries()):
            done = [entries[name] for name in sorted(entries) if self._files.holds(entries[name])]
            cells = ([entry.get(column, "") for column in _COLUMNS] for entry in done)
            write_text(self._path / TABLE, as_tsv([_COLUMNS, *cells]))
            rejects = [(e["source"], e["reason"]) for e in entries.values() if "reason" in e]
            write_text(self._path / REJECTS, rejects_table(sorted(rejects)))
            if self._files.format == "kaldi":
                folder = os.path.abspath(self._path)
                places = (f"{entry['name']} {folder}/{entry['place']}\n" for entry in done)
                write_text(self._path / "feats.scp", "".join(places))
                counts = (f"{entry['name']} {entry['frames']}\n" for entry in done)
                write_text(self._path / "utt2num_frames", "".join(counts))
            written = entries
        return entries

    def _drop_unlisted(self) -> None:
        """A fresh run would lack the rows that were taken out, but their audio may be gone too."""
        listed = set(self._store.names)
        unlisted = [entry for name, entry in self._entries.items() if name not in listed]
        removed = [entry for entry in unlisted if entry.get("corpus") == self._store.corpus]
        lost = list(filter(self._files.holds, removed))
        if lost and not self._store.overwrite:
            raise W2VError(
                f"{self._path} has the features of {counted(len(lost), 'utterance')} that data= "
                f"no longer lists, such as {lost[0]['source']}. Give overwrite=true to delete "
                "them, or choose another out=."
            )
        if others := sum(map(self._files.holds, unlisted)) - len(lost):
            count = counted(others, "utterance")
            logger.info(f"{self._path} also keeps and lists {count} that this data= does not have.")
        self._withdraw([entry for entry in removed if "place" in entry or "reason" in entry])

    def _check_room(self, row: Row, was_written: bool) -> None:
        """An archive needs no room, because each one gets a new name."""
        path = self._path / (self._store.names[row.number] + EXTENSIONS[self._files.format])
        if self._files.format != "kaldi" and not self._store.overwrite and has_contents(path):
            raise not_replaceable(path, was_written)

    def _with_other_audio(self, unsure: list[Row]) -> list[Row]:
        """Audio that only moved, or was copied, keeps its features."""
        stale = []
        identities = list(features.identify([row.utterance for row in unsure]))
        for row, identity in zip(unsure, identities, strict=True):
            entry = self._entry_of(row)
            if identity["audio"] and identity["audio"] == entry["audio"]:
                self._record(entry | identity)
                continue
            is_same_row = entry["source"] == identity["source"]
            is_same_row |= entry.get("corpus") == self._store.corpus
            require(
                is_same_row or entry["note"] == _PADDED,  # whose digest is of the padded samples
                f"{self._path} already has {entry['name']}, made from {entry['source']}, and "
                f"{identity['source']} would get the same name. Choose another out=.",
            )
            stale.append(row)
        return stale

    def _withdraw(self, entries: list[Entry]) -> None:
        """The tables are written at once, so that a kill leaves none that lists these."""
        for entry in entries:
            if "place" in entry and self._files.format != "kaldi":  # an archive holds others too
                self._files.file_of(entry).unlink(missing_ok=True)
            self._record({key: entry[key] for key in ("name", "id", "source")})
        if entries:
            self.write_tables()

    def _write_file(self, entry: Entry, values: np.ndarray) -> None:
        place = entry["name"] + EXTENSIONS[self._files.format]
        with atomic_path(self._path / place, durable=False, via=self._store.scratch) as partial:
            with partial.open("wb") as file:
                if self._files.format == "npy":
                    features.write_npy(file, values)
                else:
                    stride = round(SAMPLE_RATE * self._layer.description["frame_shift_seconds"])
                    features.write_h5(file, values, SAMPLE_RATE / stride)
            # The journal comes first, so that a kill leaves no file that it does not know.
            self._record(entry | {"place": place, "seal": seal_of(partial)})

    def _add_to_archive(self, entry: Entry, values: np.ndarray) -> None:
        if not self._archive:
            self._archive = _Archive(partial_file(self._store.scratch), time.monotonic())
        archive = self._archive
        with archive.partial.open("ab") as file:
            file.write(entry["name"].encode() + b" ")
            start = file.tell()
            features.write_kaldi(file, values)
            end = file.tell()
        archive.whole_bytes = end
        archive.entries.append((entry, start))
        if end > _ARK_BYTES or time.monotonic() - archive.opened_at > _ARK_SECONDS:
            self.close_archive()

    def _entry_of(self, row: Row) -> Entry:
        return self._entries.get(self._store.names[row.number], {})

    def _record(self, entry: Entry) -> None:
        """The entry replaces all earlier ones of its name."""
        revision = self._entries.get(entry["name"], {}).get("revision", 0) + 1
        entry = entry | {"corpus": self._store.corpus, "revision": revision}
        self._journal.append(entry)
        self._entries[entry["name"]] = entry

    def _latest_entries(self) -> dict[str, Entry]:
        latest: dict[str, Entry] = {}
        for stored, _ in self._journal.entries():
            entry = migrate_feature_entry(stored)
            if entry["revision"] >= latest.get(entry["name"], entry)["revision"]:
                latest[entry["name"]] = entry
        return latest
