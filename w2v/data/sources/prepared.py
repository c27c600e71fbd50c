"""The index that `w2v prepare` writes beside each shard, so that a scan need not read the shard.

The index carries a mark of its shard. A shard that was edited since no longer fits that mark, and
is then read like any other tar.
"""

import os
import re
import tarfile
import zlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import NamedTuple

import numpy as np

from w2v.data.audio.opener import OpenFile, open_file
from w2v.data.index import CorpusIndex
from w2v.data.utterance import Utterance
from w2v.errors import W2VError
from w2v.utils.places import Place, is_file, is_url
from w2v.utils.settings import SAMPLE_RATE

INDEX_SUFFIX = ".index"
_HEAD_BYTES = 4096  # the first clip's header and start, which tell this shard from others
_MARK = re.compile(r"(-?\d{1,20}:){3}\d{1,20}")


class _Mark(NamedTuple):
    """What a shard was like when its index was written. The index stores it as its stamp."""

    size: int
    head_checksum: int
    modified_ns: int
    checksum: int


def index_path(shard: Place) -> Place:
    return shard.with_name(shard.name + INDEX_SUFFIX)


def write_index(shard: Path, clips: Sequence[tuple[Utterance, int]], written: Path) -> None:
    """Index the clips of `shard`, each given with its length. Its closed tar is still `written`."""
    # Tar programs round a file up to whole records. With one more empty block, a shard that any
    # of them has written again has another size, which even an object store can tell at no cost.
    with written.open("ab") as tar:
        tar.write(bytes(tarfile.BLOCKSIZE))
    index = CorpusIndex.of(
        utterances=[utterance for utterance, _ in clips],
        samples=[samples for _, samples in clips],
        rates=[SAMPLE_RATE] * len(clips),
        seekable=[True] * len(clips),
        shard=str(shard),
    )
    with open_file(str(written)) as file:
        modified_ns = written.stat().st_mtime_ns
        mark = _Mark(file.size, _head_checksum(file), modified_ns, _checksum(file, index))
    index = replace(index, shards=[""], stamp=":".join(map(str, mark)))
    index.save(shard.with_name(shard.name + INDEX_SUFFIX))


def read_index(shard: Place, file: OpenFile) -> CorpusIndex | None:
    """The index beside `shard`, if it was made for a shard that starts as this one does."""
    index = _load(index_path(shard))
    if not index or not _MARK.fullmatch(str(index.stamp)):
        return None
    if _mark_of(index).head_checksum != _head_checksum(file):
        return None
    # Whatever the index says, its rows lie in this shard.
    return replace(index, shards=[file.path], block_shards=np.zeros_like(index.block_shards))


def is_untouched(file: OpenFile, index: CorpusIndex) -> bool:
    """A quick proof that the index holds. An object in a store cannot be edited in place."""
    mark = _mark_of(index)
    has_same_time = is_url(file.path) or mark.modified_ns == os.stat(file.path).st_mtime_ns
    return mark.size == file.size and has_same_time


def is_a_copy(file: OpenFile, index: CorpusIndex) -> bool:
    """A slower proof, for a shard that was copied without its time."""
    mark = _mark_of(index)
    return mark.size == file.size and mark.checksum == _checksum(file, index)


def is_shorter(file: OpenFile, index: CorpusIndex) -> bool:
    return file.size < _mark_of(index).size


def _mark_of(index: CorpusIndex) -> _Mark:
    return _Mark(*map(int, str(index.stamp).split(":")))


def _head_checksum(file: OpenFile) -> int:
    return zlib.crc32(file.read_at(0, _HEAD_BYTES))


def _checksum(file: OpenFile, index: CorpusIndex) -> int:
    """The checksum of all that lies between the clips' audio: the tar's headers, and the JSON."""
    checksum = 0
    position = 0
    for member in (row.member for row in index if row.member):
        checksum = zlib.crc32(file.read_at(position, max(0, member.start - position)), checksum)
        position = min(member.start + member.size, file.size)
    return zlib.crc32(file.read_at(position, file.size - position), checksum)


def _load(path: Place) -> CorpusIndex | None:
    if not is_file(path):
        return None
    try:
        if isinstance(path, Path):
            return CorpusIndex.load(path, verify=None)
        with path.open() as remote, NamedTemporaryFile(prefix="w2v-") as copy:
            copy.write(remote.read())
            copy.flush()
            return replace(CorpusIndex.load(Path(copy.name)), file=None)
    except (W2VError, OSError):  # the shard itself is then read
        return None
