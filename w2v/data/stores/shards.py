"""The store of `w2v prepare`: WebDataset shards of FLAC and JSON, each with its index."""

import contextlib
import functools
import io
import json
import tarfile
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import soundfile as sf

from w2v.data.index import UNUSABLE, stable_hash
from w2v.data.rejects import FILE_NAME as REJECTS
from w2v.data.rejects import rejects_table
from w2v.data.sources.prepared import INDEX_SUFFIX, write_index
from w2v.data.stores.base import (
    JOURNALS,
    Entry,
    Rejection,
    Row,
    Rows,
    Store,
    partial_file,
    require_same,
    write_description,
)
from w2v.data.utterance import Member, Reject, Utterance, kind_of
from w2v.data.workers import TIMED_OUT
from w2v.errors import W2VError
from w2v.migrations import migrate_prepared
from w2v.utils.cache import digest_of
from w2v.utils.files import atomic_path, write_text
from w2v.utils.locks import in_turn
from w2v.utils.outputs import check_replaceable, is_intact, output_path, remember, seal_of
from w2v.utils.settings import SAMPLE_RATE
from w2v.utils.stored import read_description

FORMAT = "w2v prepared corpus"
VERSION = 2
DESCRIPTION = "prepared.json"
_NO_SPEECH = "no speech"
_WORTH_RETRYING = (TIMED_OUT, "unreadable")  # these can pass without any change to the file
_FULL_SCALE = 32768
_QUIETEST_PEAK = 0.01  # below this, 16 bits would leave under 10 for the signal


class Clip(NamedTuple):
    flac: bytes
    samples: int
    about: dict[str, Any]  # its JSON


def encode(audio: np.ndarray, about: dict[str, Any]) -> Clip:
    """16-bit audio stays exact. Audio that would clip or be too faint is scaled by a `gain`."""
    scaled = audio * np.float32(_FULL_SCALE)
    peak = max(float(audio.max()), -float(audio.min()))
    if peak > 1 or (peak < _QUIETEST_PEAK and (scaled != np.rint(scaled)).any()):
        about = about | {"gain": 0.99 / peak}
        scaled = audio * np.float32(_FULL_SCALE * about["gain"])
    integers = np.rint(scaled, out=scaled).clip(-_FULL_SCALE, _FULL_SCALE - 1).astype(np.int16)
    sf.write(flac := io.BytesIO(), integers, SAMPLE_RATE, format="FLAC")
    return Clip(flac.getvalue(), len(audio), about | {"duration": len(audio) / SAMPLE_RATE})


@dataclass
class Tally:
    """What became of the rows of one shard. Amounts of audio are in samples.

    People share the whole folder, so a row is named here as in its clips, with no absolute path.
    """

    fingerprint: str  # of those rows
    seals: dict[str, str]  # of the shard and its index, by name
    keys: dict[str, int]  # the index's key for each row that gave clips, by its id
    rows: int
    clips: int
    written: int
    dropped: dict[str, int]  # by the kind of reason
    rejects: list[Rejection]


class ShardStore(Store[list[Clip]]):
    """The rows must be put in their order. Each shard takes a run of them."""

    def __init__(
        self,
        rows: Rows,
        out: Path,
        settings: Entry,
        shard_hours: float,
        origin_of: Callable[[Utterance], Entry],
        overwrite: bool,
    ) -> None:
        """`origin_of` gives the `id` and the `source` that an utterance has in its clips."""
        self.rows = rows
        self.out = out
        self.lock_folders = [out / JOURNALS]
        self._description = {"format": FORMAT, "version": VERSION, "settings": settings}
        self._overwrite = overwrite
        self._origin_of = origin_of
        self._fingerprint = functools.cache(self._fingerprint_of_rows)
        # The shards follow from the corpus alone, so all jobs agree on them.
        samples = rows.index.samples.clip(min=0)
        shard_samples = max(1, round(shard_hours * 3600 * SAMPLE_RATE))
        periods = (samples.cumsum() - samples) // shard_samples
        self._shard_of_row = np.unique(periods, return_inverse=True)[1]
        self.shards = int(self._shard_of_row[-1]) + 1
        self.tallies: list[Tally] = []  # of the shards that are done, once this job has finished
        self._writer: _ShardWriter | None = None

    def claim(self) -> None:
        path = self.out / DESCRIPTION
        with in_turn(self.out / JOURNALS / "claim", self.out):
            if not (stored := read_description(path, FORMAT, VERSION)):
                if other := min(self.out.glob("[!.]*"), default=None):
                    raise W2VError(
                        f"{self.out} already holds {other.name}. Choose a new or empty folder as "
                        "out=."
                    )
                write_description(path, stored := self._description, self.scratch)
            index = self.rows.index
            known = index.fingerprints(np.arange(len(index))) + index.corpus
            if not (migrated := migrate_prepared(stored, self.out / JOURNALS, known)):
                raise self._loss("utterances", "Choose another out=.")
            require_same(self.out, "shards", migrated, self._description)
            if migrated != stored:
                for shard in self.out.glob("shard-*.tar"):
                    remember(shard, seal_of(shard))
                write_description(path, self._description, self.scratch)
        if not self._overwrite:
            self._refuse_loss()

    def groups(self) -> np.ndarray:
        return self._shard_of_row

    def missing(self, share: np.ndarray) -> np.ndarray:
        shards = self._shard_of_row[share]
        todo = []
        for number in np.unique(shards).tolist():
            tally = self._finished(number)
            if not tally or any(kind_of(why) in _WORTH_RETRYING for _, why in tally.rejects):
                todo.append(number)
        surplus = [number for number in self._numbers_on_disk() if number >= self.shards]
        check_replaceable(map(self._shard_path, todo + surplus), self._overwrite)
        for number in surplus:
            self._delete(number)
        return share[np.isin(shards, todo)]

    def put(self, row: Row, result: list[Clip] | Reject) -> None:
        number = int(self._shard_of_row[row.number])
        if self._writer and self._writer.number != number:
            self._end_shard()
        if not self._writer:
            self._writer = _ShardWriter(self._shard_path(number), number, self.scratch)
        self._writer.add(row, result)

    def finish(self) -> list[Rejection]:
        """If another job finishes meanwhile, the table of rejects is written again."""
        self._end_shard()
        while len(done := self._finished_tallies()) > len(self.tallies):
            self.tallies = done
            write_text(self.out / REJECTS, rejects_table(self._rejects()))
        return self._rejects()

    def _rejects(self) -> list[Rejection]:
        return [(where, reason) for tally in self.tallies for where, reason in tally.rejects]

    def _end_shard(self) -> None:
        writer, self._writer = self._writer, None
        if not writer:
            return
        self._delete(writer.number)
        tally = writer.finish(self._fingerprint(writer.number), self._origin_of)
        with atomic_path(self._tally_path(writer.number), via=self.scratch) as partial:
            partial.write_text(json.dumps(asdict(tally)))

    def _refuse_loss(self) -> None:
        """A fresh run would lack the clips whose audio is gone, and they may be the only copy."""
        index = self.rows.index
        usable = set(index.keys[index.samples != UNUSABLE].tolist())
        tallies = filter(None, map(self._read_tally, self._numbers_on_disk()))
        lost = [name for tally in tallies for name, key in tally.keys.items() if key not in usable]
        if lost:
            fix = "Give overwrite=true to drop them, or choose another out=."
            raise self._loss(f"{len(lost)} of its utterances, such as {lost[0]}", fix)

    def _loss(self, what: str, fix: str) -> W2VError:
        return W2VError(f"{self.out} would lose {what}, which data= no longer has. {fix}")

    def _numbers_on_disk(self) -> list[int]:
        return sorted(int(path.stem) for path in (self.out / JOURNALS).glob("[0-9]*.json"))

    def _delete(self, number: int) -> None:
        shard = self._shard_path(number)
        for path in (shard, _index_path(shard), self._tally_path(number)):
            path.unlink(missing_ok=True)

    def _finished_tallies(self) -> list[Tally]:
        return list(filter(None, map(self._finished, range(self.shards))))

    def _finished(self, number: int) -> Tally | None:
        tally = self._read_tally(number)
        if not tally or tally.fingerprint != self._fingerprint(number):
            return None
        is_whole = all(is_intact(self.out / name, seal) for name, seal in tally.seals.items())
        return tally if is_whole else None

    def _read_tally(self, number: int) -> Tally | None:
        with contextlib.suppress(OSError, TypeError, ValueError):
            return Tally(**json.loads(self._tally_path(number).read_bytes()))
        return None

    def _fingerprint_of_rows(self, number: int) -> str:
        first, end = self._shard_of_row.searchsorted([number, number + 1])
        rows = self.rows.take(range(first, end))
        return digest_of([(row.fingerprint, self._origin_of(row.utterance)) for row in rows])

    def _shard_path(self, number: int) -> Path:
        return self.out / f"shard-{number:06d}.tar"

    def _tally_path(self, number: int) -> Path:
        return self.out / JOURNALS / f"{number:06d}.json"


class _ShardWriter:
    """Collects one shard in a scratch file. The same clips always give the same bytes."""

    def __init__(self, path: Path, number: int, scratch: Path) -> None:
        self.number = number
        self._path = path
        self._partial = partial_file(scratch)
        self._rows: dict[int, Row] = {}
        self._reasons: dict[int, str] = {}  # by row
        self._written = Counter[int]()  # samples, by row
        self._clips: list[tuple[Utterance, int]] = []  # as the index has them

    def add(self, row: Row, result: list[Clip] | Reject) -> None:
        self._rows[row.number] = row
        if isinstance(result, Reject):
            self._reasons[row.number] = result.reason
            return
        for clip in result:
            # An id may have dots, at which WebDataset would split it, or be no safe path.
            key = f"{self.number:06d}-{len(self._clips):06d}"
            member = self._append(f"{key}.flac", clip.flac)
            self._append(f"{key}.json", json.dumps(clip.about).encode())
            labels: Entry = {name: clip.about.get(name) for name in ("text", "label", "speaker")}
            utterance = Utterance(clip.about["id"], str(self._path), member=member, **labels)
            self._clips.append((utterance, clip.samples))
            self._written[row.number] += clip.samples

    def finish(self, fingerprint: str, origin_of: Callable[[Utterance], Entry]) -> Tally:
        files = [self._path, _index_path(self._path)] if self._clips else []
        if self._clips:
            with output_path(self._path, self._partial.parent) as whole:
                with self._partial.open("ab") as file:
                    file.write(bytes(2 * tarfile.BLOCKSIZE))  # two empty blocks end a tar
                    file.write(bytes(-file.tell() % tarfile.RECORDSIZE))
                self._partial.rename(whole)
                write_index(self._path, self._clips, whole)
        dropped = Counter[str]()
        for number, row in self._rows.items():
            if row.is_usable:
                kind = kind_of(self._reasons.get(number, _NO_SPEECH))
                dropped[kind] += row.samples - self._written[number]
        converted = [self._rows[number].utterance for number in self._written]
        rejects = []
        for number, reason in self._reasons.items():
            utterance = self._rows[number].utterance
            rejects.append((utterance._replace(path=origin_of(utterance)["source"]).where, reason))
        return Tally(
            fingerprint,
            seals={file.name: seal_of(file) for file in files},
            keys={origin_of(each)["id"]: stable_hash(each.id) for each in converted},
            rows=len(self._rows),
            clips=len(self._clips),
            written=self._written.total(),
            dropped=dict(dropped),
            rejects=rejects,
        )

    def _append(self, name: str, data: bytes) -> Member:
        header = tarfile.TarInfo(name)
        header.size = len(data)
        with self._partial.open("ab") as file:
            file.write(header.tobuf(tarfile.USTAR_FORMAT))
            start = file.tell()
            file.write(data)
            file.write(bytes(-len(data) % tarfile.BLOCKSIZE))
        return Member(name, start, len(data))


def _index_path(shard: Path) -> Path:
    return shard.with_name(shard.name + INDEX_SUFFIX)
