"""A folder of units: a label for every frame of a corpus, and the codebook that gave them.

Labels are found by an utterance's name and length, wherever it lies. Its loudness over time is
stored beside them, so that any crop shows whether it is of the audio that was labelled.
"""

import itertools
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from w2v.data.index import stable_hash
from w2v.data.rejects import FILE_NAME as REJECTS
from w2v.data.rejects import rejects_table
from w2v.data.stores.base import Entry, Rejection, Row, Rows, Store, require_same, write_description
from w2v.data.utterance import Reject, Utterance
from w2v.errors import W2VError, require
from w2v.migrations import earlier_id, migrate_units
from w2v.utils.files import atomic_path, read_tsv, write_text
from w2v.utils.locks import in_turn
from w2v.utils.outputs import check_replaceable
from w2v.utils.settings import SAMPLE_RATE
from w2v.utils.stored import DamagedFile, read_description, read_stored, verify_stored, write_stored

FORMAT = "w2v units"
VERSION = 1
DESCRIPTION = "units.json"
CODEBOOK = "codebook.pt"
MOST_CLUSTERS = 2**15  # labels are int16
_PART = "w2v units part"
_BLOCK = SAMPLE_RATE // 4  # samples in one level
_QUIETEST = 1e-7  # -70 dB
_SAME_WITHIN_DB = 1.0  # on average; lossy coding moves a level by less
_SAME_AT_SPEED_DB = 3.0  # a higher speed takes the top off loud sibilants
_PART_SECONDS = 60.0  # of work, which is the most that a kill loses
_NOTHING = np.empty(0, np.int16)


class Labelled(NamedTuple):
    labels: np.ndarray  # [frames]; empty if the audio could not be labelled
    levels: np.ndarray  # [samples // _BLOCK], in half decibels
    version: int = 0  # changes with the utterance's file; 0 until the store sets it


class Units:
    """Reads such a folder. Labels are mapped, so ranks and workers share them."""

    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder).expanduser()
        self.description = describe_units(self.folder)
        self.clusters: int = self.description["clusters"]
        self.identity: int = self.description["identity"]  # equal where labels mean the same
        self._shift = self.description["frame_shift_seconds"] * SAMPLE_RATE
        self._centre = self.description["first_frame_centre_seconds"] * SAMPLE_RATE
        self._parts = [_read_part(path) for path in part_files(self.folder)[::-1]]  # newest first
        self._starts = np.cumsum([0, *(len(part["keys"]) for part in self._parts)])
        keys = self._column("keys")
        self._order = np.argsort(keys, kind="stable")
        self._keys = keys[self._order]

    def __deepcopy__(self, memo: object) -> "Units":
        return self  # nothing in it changes

    def versions(self) -> np.ndarray:
        """The `version` of each utterance that has labels."""
        has_labels = [np.diff(part["label_ends"], prepend=0) > 0 for part in self._parts]
        return self._column("versions")[np.concatenate([np.empty(0, bool), *has_labels])]

    def candidates(self, utterance: Utterance, samples: int) -> Iterator[Labelled]:
        """What is stored under this name and length: more than one if folders repeat a name."""
        for name in dict.fromkeys([utterance.id, earlier_id(utterance.id)]):
            yield from self._stored_under(_key(utterance._replace(id=name), samples))

    def _stored_under(self, key: int) -> Iterator[Labelled]:
        first = self._keys.searchsorted(key)
        end = self._keys.searchsorted(key, "right")
        for position in self._order[first:end].tolist():
            number = int(self._starts.searchsorted(position, "right")) - 1
            part = self._parts[number]
            row = position - int(self._starts[number])
            labels = _values_of(part, "label", row)
            yield Labelled(labels, _values_of(part, "level", row), part["versions"][row])

    def labels_of(self, row: Row) -> np.ndarray:
        """Empty unless the row's file was labelled as it is now."""
        for candidate in self.candidates(row.utterance, row.samples):
            if candidate.version == _version(row) and len(candidate.labels):
                return candidate.labels
        return _NOTHING

    def check_corpus(self, sample: Iterable[tuple[Utterance, int]]) -> None:
        tried = list(sample)
        unknown = [row for row, samples in tried if not any(self.candidates(row, samples))]
        if unknown:
            raise W2VError(
                f"{self.folder} has no labels for {len(unknown)} of {len(tried)} utterances that "
                f"were tried, such as {unknown[0].where}: it has none of that name and length. If "
                "it is of another corpus, give this one's units=. Otherwise, run `w2v units` to "
                f"its end on all of data= and valid=, with out={self.folder}."
            )

    def at(self, utterance: Utterance, audio: np.ndarray, times: np.ndarray) -> np.ndarray | Reject:
        """The label nearest to each of `times`, in samples of the crop that `prepare` was given."""
        samples = utterance.whole_samples or len(audio)
        candidates = [c for c in self.candidates(utterance, samples) if len(c.labels)]
        if not candidates:
            return Reject(f"no units: {self.folder} has none for it. Run `w2v units` on it")
        first, levels = _levels(audio, utterance.crop_start, utterance.speed)

        def distance(candidate: Labelled) -> float:
            stored: np.ndarray = candidate.levels[first : first + len(levels)].astype(int)
            gaps: np.ndarray = stored - levels[: len(stored)]
            half_decibels = int(np.abs(gaps).sum())
            return half_decibels / 2 / max(1, len(stored))

        nearest = min(candidates, key=distance)
        if distance(nearest) > (_SAME_WITHIN_DB if utterance.speed == 1 else _SAME_AT_SPEED_DB):
            return Reject(
                f"units of other audio: {self.folder} labels a recording of this name and length "
                "that sounds different. Run `w2v units` on it again"
            )
        places = (utterance.crop_start + utterance.speed * times - self._centre) / self._shift
        frames = np.ceil(places - 0.5).astype(int)  # of two equally near, this takes the earlier
        return nearest.labels.take(frames, mode="clip").astype(np.int64)

    def _column(self, name: str) -> np.ndarray:
        return np.concatenate([np.empty(0, np.int64), *(part[name] for part in self._parts)])


class UnitsStore(Store[Labelled]):
    """Adds parts to such a folder. Each is whole or absent, and no two jobs write the same one.

    `begin` runs once for a new folder, however many jobs share it. It writes any codebook, and
    returns what it adds to the description.
    """

    def __init__(
        self,
        rows: Rows,
        out: Path,
        description: Entry,
        begin: Callable[[Path], Entry],
        share: tuple[int, int],
        overwrite: bool,
    ) -> None:
        self.rows = rows
        self.out = out
        self.lock_folders = [out / ".locks"]
        self._description = {"format": FORMAT, "version": VERSION} | description
        self._begin = begin
        self._shard, self._shards = share
        self._overwrite = overwrite
        self._rejects: list[Rejection] = []
        self._unwritten: list[tuple[int, Labelled]] = []
        self._written_at = time.monotonic()

    def claim(self) -> None:
        out = self.out
        with in_turn(out / ".locks" / "codebook", out):
            if not is_units_folder(out):
                require(
                    not part_files(out), f"{out} has another job's labels. Choose another out=."
                )
                files = [out / DESCRIPTION, out / CODEBOOK, *out.glob("rejected*.tsv")]
                check_replaceable(files, self._overwrite)
                description = self._description | self._begin(self.scratch)
                write_description(out / DESCRIPTION, description, self.scratch)
            for part in part_files(out):
                try:
                    verify_stored(part)
                except DamagedFile:  # its utterances are labelled again
                    part.unlink()
        require_same(out, "units", describe_units(out), self._description)

    def missing(self, share: np.ndarray) -> np.ndarray:
        versions = np.fromiter(map(_version, self.rows.take(share)), np.int64, len(share))
        is_labelled = np.isin(versions, Units(self.out).versions())
        return share[~is_labelled]

    def put(self, row: Row, result: Labelled | Reject) -> None:
        if isinstance(result, Reject):
            self._rejects.append((row.utterance.where, result.reason))
            result = Labelled(_NOTHING, _NOTHING)  # so that training knows that it was tried
        if row.is_usable:
            key = _key(row.utterance, row.samples)
            self._unwritten.append((key, result._replace(version=_version(row))))
        if time.monotonic() - self._written_at > _PART_SECONDS:
            self.close()

    def close(self) -> None:
        """Ends a part. More may be added afterwards."""
        unwritten, self._unwritten = self._unwritten, []
        self._written_at = time.monotonic()
        if not unwritten:
            return
        keys, labelled = zip(*unwritten, strict=True)
        labels, levels, versions = zip(*labelled, strict=True)
        columns: dict[str, np.ndarray] = {
            "keys": np.array(keys, np.int64),
            "versions": np.array(versions, np.int64),
            "labels": np.concatenate(labels).astype(np.int16),
            "label_ends": np.cumsum(list(map(len, labels))),
            "levels": np.concatenate(levels).astype(np.int16),
            "level_ends": np.cumsum(list(map(len, levels))),
        }
        tensors = {name: torch.from_numpy(column) for name, column in columns.items()}
        path = self.out / "labels" / f"{time.time_ns()}-{uuid.uuid4().hex[:8]}.part"
        with atomic_path(path, via=self.scratch) as partial, partial.open("wb") as file:
            write_stored(file, _PART, VERSION, tensors)

    def finish(self) -> list[Rejection]:
        if self._shards == 1:
            write_text(self.out / REJECTS, rejects_table(self._rejects))
            return self._rejects
        table = self.out / f"rejected-{self._shard}-of-{self._shards}.tsv"
        write_text(table, rejects_table(self._rejects))
        tables = self.out.glob(f"rejected-*-of-{self._shards}.tsv")
        return [(where, reason) for table in tables for where, reason in read_tsv(table)[1:]]


def levels_of(audio: np.ndarray) -> np.ndarray:
    return _levels(audio, 0, 1.0)[1]


def part_files(folder: Path) -> list[Path]:
    """Oldest first."""
    return sorted(folder.glob("labels/[0-9]*.part"))


def is_units_folder(folder: Path) -> bool:
    return read_description(folder / DESCRIPTION, FORMAT, VERSION) is not None


def describe_units(folder: Path) -> dict[str, Any]:
    description = read_description(folder / DESCRIPTION, FORMAT, VERSION)
    if not description:
        raise W2VError(
            f"{folder} has no {DESCRIPTION} of w2v's. Give the out= of `w2v units`, which also "
            "converts fairseq's .km files."
        )
    return migrate_units(description)


def _version(row: Row) -> int:
    """Changes with the audio. It leaves out the path, because a corpus may move."""
    utterance = row.utterance
    cut = f"{utterance.sound_offset} {utterance.channel} {row.samples}"
    return stable_hash(f"{utterance.id} {cut} {row.stamp}")


def _key(utterance: Utterance, samples: int) -> int:
    """Without the id's folders, which depend on how the corpus was listed."""
    return stable_hash(f"{utterance.id.rpartition('/')[2]} {samples}")


def _levels(crop: np.ndarray, start: int, speed: float) -> tuple[int, np.ndarray]:
    """The number of the first whole block in a crop, and the levels from there on."""
    first = -(-start // _BLOCK)
    last = int(start + speed * len(crop)) // _BLOCK
    edges = np.rint((np.arange(first, last + 1) * _BLOCK - start) / speed).astype(int)
    powers = [crop[a:b].var(dtype=np.float64) for a, b in itertools.pairwise(edges)]
    return first, np.rint(20 * np.log10(np.array(powers) + _QUIETEST)).astype(np.int16)


def _read_part(path: Path) -> dict[str, np.ndarray]:
    contents = read_stored(path, _PART, VERSION, verify=False)
    return {name: value.numpy() for name, value in contents.items() if torch.is_tensor(value)}


def _values_of(part: dict[str, np.ndarray], kind: str, row: int) -> np.ndarray:
    """One row's labels or levels."""
    ends = part[f"{kind}_ends"]
    start = int(ends[row - 1]) if row else 0
    end = int(ends[row])
    return part[f"{kind}s"][start:end]
