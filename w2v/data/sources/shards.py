"""Files that hold many recordings: which kind each is, and which reader gives its rows."""

import contextlib
import functools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from errno import ENOENT

from w2v.data.audio.opener import DAMAGED_STREAM, decompressed, open_file
from w2v.data.audio.recording import BadAudio
from w2v.data.sources import lhotse, nemo, webdataset
from w2v.data.sources.archives import SHAR_CUTS, Archive, ShardFile, is_shard_name
from w2v.data.sources.config import SourceConfig
from w2v.data.sources.list_file import ListFile
from w2v.data.sources.parquet import read_parquet
from w2v.data.sources.prepared import index_path
from w2v.data.utterance import Utterance
from w2v.errors import W2VError
from w2v.utils.lines import Line
from w2v.utils.places import Place, is_file

WEBDATASET = "WebDataset"
ZIP = "zip"
NEMO = "NeMo tarred"
SHAR = "Lhotse Shar"
PARQUET = "Parquet"

_NEMO_TAR = re.compile(r"audio_(\d+)\.tar")
_SHAR_TAR = re.compile(r"recording((?:\.\d+)?)\.tar")
_SHAR_FIELD = re.compile(r"\w+(\.\d+)?\.tar")


@dataclass(frozen=True)
class Shard:
    path: Place
    kind: str
    manifest: Place | None = None
    number: int | None = None  # its rows' shard_id, in a manifest of many shards

    def files(self) -> list[Place]:
        """The files that are opened to read this shard."""
        return [self.path, self.manifest or index_path(self.path)]


def as_shards(files: Iterable[Place]) -> list[Shard]:
    """The shards among the files. A Lhotse Shar cuts file stands for its tar."""
    beside = _Beside()
    shards = {}
    for file in files:
        if cuts := SHAR_CUTS.fullmatch(file.name):
            tar = file.with_name(f"recording{cuts[1]}.tar")
            if beside.has_series("recording", tar):
                shards[tar] = Shard(tar, SHAR, file)
        elif is_shard_name(file.name) and file not in shards:
            shards[file] = _as_shar(file, beside) or _as_nemo(file, beside) or plain_shard(file)
    shar_folders = {shard.path.parent for shard in shards.values() if shard.kind == SHAR}

    def holds_no_audio(shard: Shard) -> bool:
        """Shar keeps features and other fields in tars of their own."""
        is_in_shar = shard.kind == WEBDATASET and shard.path.parent in shar_folders
        return is_in_shar and bool(_SHAR_FIELD.fullmatch(shard.path.name))

    return [shard for shard in shards.values() if not holds_no_audio(shard)]


def plain_shard(file: Place) -> Shard:
    return Shard(file, {".parquet": PARQUET, ".zip": ZIP}.get(file.suffix.lower(), WEBDATASET))


def shards_listed_in(manifest: ListFile) -> list[Shard]:
    tars = nemo.tars_of(manifest)
    return [Shard(tar, NEMO, manifest.path, number) for number, tar in tars.items()]


def has_tar_inside(path: Place) -> bool:
    """Whether the file is a tar, compressed or not, whatever its name."""
    with contextlib.suppress(*DAMAGED_STREAM, OSError), open_file(str(path)) as file:
        stream = decompressed(file)
        stream.seek(257)
        return stream.read(5) == b"ustar"
    return False


def shared_lines(shards: Iterable[Shard], config: SourceConfig) -> Iterator[list[Line] | None]:
    """Each shard's part of a manifest of many shards, so that the manifest is read once."""
    read = functools.lru_cache(maxsize=1)(lambda path: nemo.lines_by_shard(ListFile(path, config)))
    for shard in shards:
        yield None if shard.number is None else read(shard.manifest).get(shard.number, [])


def read_shard(shard: Shard, opened: ShardFile, lines: list[Line] | None) -> list[Utterance]:
    """The shard's rows. `lines` is its item of `shared_lines`."""
    if shard.kind == PARQUET:
        try:
            return read_parquet(opened)
        except BadAudio as error:
            opened.damage.append(str(error))
            return []
    archive = Archive(opened)
    if shard.manifest is None:
        return webdataset.read_samples(archive)
    read = nemo.read_tarred if shard.kind == NEMO else lhotse.read_shar
    manifest = ListFile(shard.manifest, opened.config).content() if lines is None else lines
    rows = []
    try:
        for row in read(archive, manifest):
            rows.append(row)
    except W2VError as error:  # a damaged line costs only the audio that no earlier line describes
        if isinstance(cause := error.__cause__, OSError) and cause.errno not in (None, ENOENT):
            raise cause from None  # the disk or the store fails, and the manifest may be whole
        problem = f"{webdataset.DAMAGED}: {error}"
        described = {row.member for row in rows}
        for item in archive.audio():
            if item.member not in described:
                name = item.member.name.rpartition(".")[0]
                rows.append(item.as_row(Utterance(name, str(shard.path), problem=problem)))
        opened.notes.append(f"{shard.path} cannot be read in full ({problem})")
    return rows


class _Beside:
    """Remembers that a folder has a series of files, as asking a store for each is slow."""

    def __init__(self) -> None:
        self._series: set[tuple[str, Place]] = set()
        self.is_file = functools.cache(is_file)

    def has_series(self, series: str, file: Place) -> bool:
        if (series, file.parent) not in self._series and self.is_file(file):
            self._series.add((series, file.parent))
        return (series, file.parent) in self._series


def _as_shar(tar: Place, beside: _Beside) -> Shard | None:
    if not (match := _SHAR_TAR.fullmatch(tar.name)):
        return None
    for ending in (".jsonl.gz", ".jsonl"):
        if beside.has_series(ending, cuts := tar.with_name(f"cuts{match[1]}{ending}")):
            return Shard(tar, SHAR, cuts)
    return None


def _as_nemo(tar: Place, beside: _Beside) -> Shard | None:
    if not (match := _NEMO_TAR.fullmatch(tar.name)):
        return None
    manifest = tar.parent / f"sharded_manifests/manifest_{match[1]}.json"
    if beside.has_series("manifest", manifest):
        return Shard(tar, NEMO, manifest)
    shared = tar.with_name("tarred_audio_manifest.json")
    return Shard(tar, NEMO, shared, int(match[1])) if beside.is_file(shared) else None
