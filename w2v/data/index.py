"""The corpus index: flat arrays, so that forked workers and mapped ranks share one copy."""

import contextlib
import functools
import hashlib
import itertools
import json
import tempfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch

from w2v.data.utterance import IN_ROW_GROUP, Gap, Member, Utterance
from w2v.errors import W2VError
from w2v.migrations import migrate_index
from w2v.utils.cache import cache_folder
from w2v.utils.files import atomic_file, link_or_copy, write_error
from w2v.utils.places import is_url
from w2v.utils.settings import SAMPLE_RATE
from w2v.utils.stored import DamagedFile, read_stored, write_stored

FORMAT = "w2v corpus index"
VERSION = 2
CACHE_KIND = "shards-v1"
UNUSABLE = -1  # in `samples`; the utterance's `problem` says why
NONE = -1  # in `block_shards` and `block_groups`
LARGE_BYTES = 1 << 28  # beyond this, records are collected on disk and not checked on loading
_BLOCK_ROWS = 32  # enough to compress well, and few to inflate for one row
_BLANK = Utterance("", "")
_MEMBER = Utterance._fields.index("member")
_GAPS = Utterance._fields.index("gaps")
_ROW_COLUMNS = {"keys": "i8", "samples": "i8", "rates": "i4", "seekable": "?", "corpus": "i2"}
_BLOCK_COLUMNS = {"ends": "i8", "block_starts": "i8", "block_shards": "i4", "block_groups": "i4"}
_COLUMNS = _ROW_COLUMNS | _BLOCK_COLUMNS
_ABOUT = ("shards", "notes", "stamp", "has_delayed_segments")


@dataclass
class CorpusIndex:
    # For each row:
    keys: np.ndarray  # a hash of the id, the same wherever the corpus lies
    samples: np.ndarray  # the length at 16 kHz, or UNUSABLE
    rates: np.ndarray  # the file's own rate
    seekable: np.ndarray  # whether a crop can be read without decoding up to it
    corpus: np.ndarray  # which of the corpora the row came from
    # For each block of a few rows:
    records: np.ndarray  # uint8: their Utterances as lines of JSON, deflated, end to end
    ends: np.ndarray  # where its records end
    block_starts: np.ndarray  # its first row
    block_shards: np.ndarray  # its rows' place in `shards`; their records leave the path out
    block_groups: np.ndarray  # its Parquet row group, counted over the whole index
    shards: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # what its readers assumed, for the log
    stamp: str | None = None  # of the shards and the settings that it was made from
    has_delayed_segments: bool = False  # whether a gap decides which sound a row has
    file: Path | None = None  # where it is mapped from

    def __post_init__(self) -> None:
        self._latest: tuple[int, list[bytes]] = (NONE, [])  # the last block read

    @classmethod
    def of(
        cls,
        utterances: Sequence[Utterance],
        samples: Sequence[int],
        rates: Sequence[int],
        seekable: Sequence[bool],
        shard: str | None = None,
    ) -> "CorpusIndex":
        """An index of one corpus. Rows in `shard` store no path, so that the shard can move."""
        keys = [stable_hash(utterance.id) for utterance in utterances]
        values = (keys, samples, rates, seekable, [0] * len(keys))
        rows: dict[str, Any] = {
            name: np.array(column, kind)
            for (name, kind), column in zip(_ROW_COLUMNS.items(), values, strict=True)
        }
        return cls(
            **rows,
            **_blocks(utterances, shard),
            shards=[shard] if shard else [],
            has_delayed_segments=any(one.gaps and one.is_segment for one in utterances),
        )

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, row: int | np.integer) -> Utterance:
        row = range(len(self))[row]
        block = int(self.block_starts.searchsorted(row, "right")) - 1
        latest = self._latest
        if latest[0] != block:
            latest = self._latest = block, self._lines(block)
        return self._decode(json.loads(latest[1][row - self.block_starts[block]]), block)

    def __iter__(self) -> Iterator[Utterance]:
        for block in range(len(self.ends)):
            for fields in json.loads(b"[%s]" % b",".join(self._lines(block))):
                yield self._decode(fields, block)

    @functools.cached_property
    def has_groups(self) -> bool:
        return bool((self.block_groups != NONE).any())

    def is_remote(self) -> bool:
        """Whether any corpus lies at a URL, to judge by its first row."""
        return any(is_url(self[row].path) for row in self.corpus_starts()[:-1])

    def corpus_starts(self) -> np.ndarray:
        """Each corpus's first row, and the end."""
        return self.corpus.searchsorted(np.arange(self.corpus[-1] + 2, dtype=self.corpus.dtype))

    def groups(self, rows: Any) -> np.ndarray:
        """Each row's Parquet row group, or NONE if it can be read alone."""
        return self.block_groups[self.block_starts.searchsorted(rows, "right") - 1]

    def fingerprints(self, rows: np.ndarray) -> np.ndarray:
        """A hash of each row's id and length."""
        return self.keys[rows] + 1_000_003 * self.samples[rows]

    def damaged_shards(self) -> list[int]:
        """The rows that stand for a whole shard, or for its lost part."""
        shards = set(self.shards)
        unusable = np.flatnonzero(self.samples == UNUSABLE).tolist() if shards else []
        return [row for row in unusable if (one := self[row]).path in shards and not one.member]

    def audio_files(self) -> Iterator[str]:
        """The paths that the rows are read from. Rows in shards are not unpacked for this."""
        yield from self.shards
        for block in np.flatnonzero(self.block_shards == NONE).tolist():
            yield from dict.fromkeys(json.loads(line)[1] for line in self._lines(block))

    def hours(self, rows: np.ndarray | None = None) -> float:
        parts = in_parts(self.samples) if rows is None else map(self.samples.take, in_parts(rows))
        return sum(int(part.clip(min=0).sum()) for part in parts) / SAMPLE_RATE / 3600

    def digest(self) -> str:
        """Changes when anything that a plan depends on does."""
        digest = hashlib.blake2b(b"delayed" if self.has_delayed_segments else b"", digest_size=16)
        groups = (self.block_starts, self.block_groups) if self.has_groups else ()
        for column in (self.keys, self.samples, self.corpus, *groups):
            digest.update(np.ascontiguousarray(column).data)
        return digest.hexdigest()

    def with_utterances(self, utterances: Iterable[Utterance]) -> "CorpusIndex":
        """The same rows, lengths and row groups, described anew."""
        counts = np.diff(self.block_starts, append=len(self))
        rows = iter(utterances)
        records = _Records()
        sizes = []
        numbers = []
        shards: dict[str, int] = {}
        for count, shard in zip(counts, self.block_shards, strict=True):
            block = list(itertools.islice(rows, count))
            sizes.append(records.add(_deflate(block)))
            in_shard = shard != NONE and len({utterance.path for utterance in block}) == 1
            numbers.append(shards.setdefault(block[0].path, len(shards)) if in_shard else NONE)
        return replace(
            self,
            records=records.finish(),
            ends=np.cumsum(sizes, dtype=np.int64),
            block_shards=np.array(numbers, np.int32),
            shards=list(shards),
            stamp=None,
            file=None,
        )

    def save(self, path: Path, durable: bool = True) -> None:
        """An index that is in the cache is linked and not copied, as it may take gigabytes."""
        if self.file and self.stamp:
            with contextlib.suppress(W2VError):
                if CorpusIndex.load(path, verify=None).stamp == self.stamp:
                    return
            if self.file.is_file():
                return link_or_copy(self.file, path)
        columns = {name: torch.from_numpy(getattr(self, name)) for name in (*_COLUMNS, "records")}
        # JSON can hold the stray bytes of a file's name, and torch's strings cannot.
        about = json.dumps({name: getattr(self, name) for name in _ABOUT})
        with atomic_file(path, durable) as file:
            write_stored(file, FORMAT, VERSION, {"columns": columns, "about": about})

    @classmethod
    def load(cls, path: Path, verify: bool | None = True) -> "CorpusIndex":
        """With `verify=None`, only a small file's checksums are checked."""
        if verify is None:
            verify = path.is_file() and path.stat().st_size < LARGE_BYTES
        stored = read_stored(path, FORMAT, VERSION, verify)
        try:
            columns = {name: column.numpy() for name, column in stored["columns"].items()}
            stored = migrate_index(stored | {"columns": columns})
            return cls(**stored["columns"], **json.loads(stored["about"]), file=path)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise DamagedFile(f"{path} is damaged ({error!r}). Use another copy of it.") from error

    def _lines(self, block: int) -> list[bytes]:
        start = self.ends[block - 1] if block else 0
        try:
            return zlib.decompress(self.records[start : self.ends[block]].data).split(b"\n")
        except zlib.error as error:
            raise DamagedFile(
                f"{self.file} is damaged. Delete it, and {cache_folder() / CACHE_KIND}."
            ) from error

    def _decode(self, fields: list[Any], block: int) -> Utterance:
        if (shard := self.block_shards[block]) != NONE:
            fields[1] = self.shards[shard]
        if len(fields) > _MEMBER and fields[_MEMBER]:
            fields[_MEMBER] = Member(*fields[_MEMBER])
        if len(fields) > _GAPS:
            fields[_GAPS] = tuple(itertools.starmap(Gap, fields[_GAPS]))
        return Utterance(*fields)


class IndexBuilder:
    """Joins indexes end to end, without holding all their records in memory."""

    def __init__(self) -> None:
        self.rows = 0
        self._records = _Records()
        self._columns = {name: bytearray() for name in _COLUMNS}
        self._shards: list[str] = []
        self._notes: dict[str, None] = {}
        self._groups = 0
        self._has_delayed_segments = False

    def add(self, part: CorpusIndex, corpus: int) -> None:
        moved = {
            "corpus": np.full(len(part), corpus),
            "ends": part.ends + self._records.size,
            "block_starts": part.block_starts + self.rows,
            "block_shards": _shifted(part.block_shards, len(self._shards)),
            "block_groups": _shifted(part.block_groups, self._groups),
        }
        for name, kind in _COLUMNS.items():
            self._columns[name] += np.asarray(moved.get(name, getattr(part, name)), kind).tobytes()
        self._records.add(part.records.data)
        self.rows += len(part)
        self._shards += part.shards
        self._has_delayed_segments |= part.has_delayed_segments
        self._notes |= dict.fromkeys(part.notes)
        self._groups += int(part.block_groups.max(initial=NONE)) + 1

    def finish(self, stamp: str | None = None) -> CorpusIndex:
        columns: dict[str, Any] = {
            name: np.frombuffer(self._columns[name], kind) for name, kind in _COLUMNS.items()
        }
        records = self._records.finish()
        notes = list(self._notes)
        index = CorpusIndex(**columns, records=records, shards=self._shards, notes=notes)
        return replace(index, stamp=stamp, has_delayed_segments=self._has_delayed_segments)


class _Records:
    """Bytes that move to a nameless file when they grow large."""

    def __init__(self) -> None:
        self.size = 0
        self._held = bytearray()
        self._file: IO[bytes] | None = None

    def add(self, data: bytes | memoryview) -> int:
        self._held += data
        self.size += len(data)
        if len(self._held) > LARGE_BYTES:
            self._spill()
        return len(data)

    def finish(self) -> np.ndarray:
        if not self._file:
            return np.frombuffer(self._held, np.uint8)
        self._spill()
        with self._file:
            return np.memmap(self._file, np.uint8, "c")

    def _spill(self) -> None:
        try:
            cache_folder().mkdir(parents=True, exist_ok=True)
            self._file = self._file or tempfile.TemporaryFile(dir=cache_folder())  # noqa: SIM115
            self._file.write(self._held)
            self._file.flush()
        except OSError as error:
            raise write_error(cache_folder(), error) from error
        self._held.clear()


def in_parts(values: np.ndarray) -> list[np.ndarray]:
    """Views, so that work on tens of millions of rows needs no temporaries of that size."""
    return [values[start : start + (1 << 20)] for start in range(0, max(1, len(values)), 1 << 20)]


def encode_record(utterance: Utterance) -> bytes:
    """Fields at the end that have their defaults are left off, which is most of them."""
    fields = len(utterance)
    while fields > 2 and utterance[fields - 1] == _BLANK[fields - 1]:
        fields -= 1
    member = utterance.member
    if member and not member.packing and not utterance.gaps:
        return json.dumps([*utterance[:_MEMBER], member[:3]], separators=(",", ":")).encode()
    return json.dumps(utterance[:fields]).encode()


def stable_hash(text: str) -> int:
    digest = hashlib.blake2b(text.encode("utf-8", "surrogatepass"), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)


def _deflate(utterances: Iterable[Utterance]) -> bytes:
    return zlib.compress(b"\n".join(map(encode_record, utterances)), 3)


def _blocks(utterances: Sequence[Utterance], shard: str | None) -> dict[str, Any]:
    def kind(utterance: Utterance) -> tuple[bool, int]:
        member = utterance.member
        group = member.group if member and member.packing == IN_ROW_GROUP else NONE
        return utterance.path == shard, group

    records = bytearray()
    table = []
    row = 0
    for (in_shard, group), run in itertools.groupby(utterances, kind):
        while block := list(itertools.islice(run, _BLOCK_ROWS)):
            records += _deflate([one._replace(path="") for one in block] if in_shard else block)
            table.append((len(records), row, 0 if in_shard else NONE, group))
            row += len(block)
    columns = np.array(table, list(_BLOCK_COLUMNS.items()))
    blocks = {name: columns[name].copy() for name in _BLOCK_COLUMNS}
    return blocks | {"records": np.frombuffer(records, np.uint8)}


def _shifted(numbers: np.ndarray, by: int) -> np.ndarray:
    return np.where(numbers == NONE, NONE, numbers + by)
