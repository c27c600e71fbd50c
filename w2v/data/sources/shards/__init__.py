"""Files that hold many recordings: which kind each is, and which manifest describes it."""

import contextlib
import functools
import re
from collections.abc import Iterable
from dataclasses import dataclass

from w2v.data.audio.opener import DAMAGED_STREAM, decompressed, open_file
from w2v.utils.places import Place, is_file

WEBDATASET = "WebDataset"
ZIP = "zip"
NEMO = "NeMo tarred"
SHAR = "Lhotse Shar"
PARQUET = "Parquet"
INDEX_SUFFIX = ".index"  # of the file that `w2v prepare` writes beside a shard

_SHARD = re.compile(r".+\.(tar|zip|parquet|tgz|tbz2?|txz|tar\.(gz|bz2|xz))", re.I)
_NEMO_TAR = re.compile(r"audio_(\d+)\.tar")
_SHAR_TAR = re.compile(r"recording((?:\.\d+)?)\.tar")
_SHAR_CUTS = re.compile(r"cuts((?:\.\d+)?)\.jsonl(?:\.gz)?")
_SHAR_FIELD = re.compile(r"\w+(\.\d+)?\.tar")


@dataclass(frozen=True)
class Shard:
    path: Place
    kind: str
    manifest: Place | None = None
    number: int | None = None  # its rows' shard_id, in a manifest of many shards

    def files(self) -> list[Place]:
        """All that reading it opens."""
        own_index = self.path.with_name(self.path.name + INDEX_SUFFIX)
        return [self.path, self.manifest or own_index]


def is_shard_name(name: str) -> bool:
    return bool(_SHARD.fullmatch(name))


def is_cuts_name(name: str) -> bool:
    return bool(_SHAR_CUTS.fullmatch(name))


def has_tar_inside(path: Place) -> bool:
    """Whatever its name, and compressed or not."""
    with contextlib.suppress(*DAMAGED_STREAM, OSError), open_file(str(path)) as file:
        stream = decompressed(file)
        stream.seek(257)
        return stream.read(5) == b"ustar"
    return False


def as_shards(files: Iterable[Place]) -> list[Shard]:
    """Those that are shards, or the cuts of one. What lies beside them is asked once a folder."""
    beside = _Beside()
    shards = {}
    for file in files:
        if cuts := _SHAR_CUTS.fullmatch(file.name):
            tar = file.with_name(f"recording{cuts[1]}.tar")
            if beside.first_of("recording", tar):
                shards[tar] = Shard(tar, SHAR, file)
        elif is_shard_name(file.name) and file not in shards:
            shards[file] = _shar(file, beside) or _nemo(file, beside) or plain_shard(file)
    shar_folders = {shard.path.parent for shard in shards.values() if shard.kind == SHAR}
    return [
        shard
        for shard in shards.values()
        if shard.kind != WEBDATASET
        or not (shard.path.parent in shar_folders and _SHAR_FIELD.fullmatch(shard.path.name))
    ]


def plain_shard(file: Place) -> Shard:
    return Shard(file, {".parquet": PARQUET, ".zip": ZIP}.get(file.suffix.lower(), WEBDATASET))


class _Beside:
    """Remembers that a folder has a series of files, as asking a store for each is slow."""

    def __init__(self) -> None:
        self._found: set[tuple[str, Place]] = set()
        self.is_file = functools.cache(is_file)

    def first_of(self, series: str, file: Place) -> bool:
        if (series, file.parent) not in self._found and self.is_file(file):
            self._found.add((series, file.parent))
        return (series, file.parent) in self._found


def _shar(tar: Place, beside: _Beside) -> Shard | None:
    if not (found := _SHAR_TAR.fullmatch(tar.name)):
        return None
    for ending in (".jsonl.gz", ".jsonl"):
        if beside.first_of(ending, cuts := tar.with_name(f"cuts{found[1]}{ending}")):
            return Shard(tar, SHAR, cuts)
    return None


def _nemo(tar: Place, beside: _Beside) -> Shard | None:
    if not (found := _NEMO_TAR.fullmatch(tar.name)):
        return None
    own = tar.parent / f"sharded_manifests/manifest_{found[1]}.json"
    if beside.first_of("manifest", own):
        return Shard(tar, NEMO, own)
    shared = tar.with_name("tarred_audio_manifest.json")
    return Shard(tar, NEMO, shared, int(found[1])) if beside.is_file(shared) else None
