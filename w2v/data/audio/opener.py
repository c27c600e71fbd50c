"""The bytes of a recording: a file, an object or a shard's member, never unpacked to disk."""

import contextlib
import functools
import io
import lzma
import os
import tarfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import IO, Any, BinaryIO, cast

from w2v.data.audio import row_groups
from w2v.data.audio.recording import AUDIO_SUFFIXES, BadAudio, corrupt
from w2v.data.utterance import DEFLATED, IN_ROW_GROUP, IN_STREAM, Member
from w2v.utils import remote
from w2v.utils.places import ReadAt, Window, in_blocks, is_url, stamp_of, status_of
from w2v.utils.process import heartbeat

LARGEST_UNPACKED = 1 << 30  # bytes of a compressed member, which is held in memory
DAMAGED_STREAM = (tarfile.TarError, EOFError, zlib.error, lzma.LZMAError)
_READ_WHOLE = 1 << 20  # bytes; one read of this many costs less than a decoder's seeks in it


@dataclass
class AudioFile:
    file: BinaryIO  # seekable
    name: str
    size: int
    stamp: str  # differs between any two recordings, and changes when this one does
    is_on_disk: bool = False  # `name` is its path, and `file` has a descriptor
    is_deflated: bool = False  # any crop costs unpacking all of it


@dataclass(frozen=True)
class OpenFile:
    """A shard, or a recording by itself."""

    path: str
    read_at: ReadAt = field(compare=False)
    size: int
    stamp: str

    def as_file(self) -> BinaryIO:
        return cast(BinaryIO, Window(self.read_at, self.size, name=self.path))

    def check_holds(self, member: Member) -> None:
        if (end := member.start + member.size) > self.size:
            raise corrupt(f"its shard ends at byte {self.size}, and it needs {end}")

    @contextlib.contextmanager
    def audio(self, member: Member, data: bytes | None = None) -> Iterator[AudioFile]:
        """A member, which is read in place unless its `data` is at hand."""
        failures: list[Exception] = []  # a decoder's callback cannot raise, so these wait

        def read_at(start: int, size: int) -> bytes:
            try:
                return b"" if failures else self.read_at(start, size)
            except Exception as error:
                failures.append(error)
                return b""

        if data is None:
            self.check_holds(member)
        file: Any = Window(read_at, member.size, member.start) if data is None else io.BytesIO(data)
        size = member.size if data is None else len(data)
        suffix = os.path.splitext(member.name)[1].lower()
        file.name = f"member{suffix if suffix in AUDIO_SUFFIXES else ''}"  # a hint for FFmpeg
        try:
            stamp = f"{self.stamp}\0{member[:5]}"
            yield AudioFile(file, member.name, size, stamp, is_deflated=member.packing == DEFLATED)
        finally:
            if failures:
                raise failures[0]


@contextlib.contextmanager
def open_audio(path: str, member: Member | None = None) -> Iterator[AudioFile]:
    if member is None and not is_url(path):
        with open(path, "rb", buffering=0) as file:
            status = os.fstat(file.fileno())
            yield AudioFile(file, path, status.st_size, _stamp(path, status), is_on_disk=True)
        return
    with open_file(path) as shard:
        member = member or Member(path, 0, shard.size)
        data = None
        if member.packing:
            data = unpack(shard, member)
        elif member.size <= _READ_WHOLE:
            shard.check_holds(member)
            read = functools.partial(remote.read_range, path) if is_url(path) else shard.read_at
            data = read(member.start, member.size)
        with shard.audio(member, data) as audio:
            yield audio


@contextlib.contextmanager
def open_file(path: str, once_through: bool = False) -> Iterator[OpenFile]:
    """An object that is read `once_through` comes in large blocks, which are not cached."""
    if is_url(path):
        status = status_of(path)
        read_at = (
            in_blocks(path, remote.LARGEST_REQUEST, False) if once_through else in_blocks(path)
        )
        yield OpenFile(path, read_at, status.st_size, _stamp(path, status))
        return
    with open(path, "rb", buffering=0) as file:
        status = os.fstat(file.fileno())

        def read_from_disk(start: int, size: int) -> bytes:
            return os.pread(file.fileno(), size, start)

        yield OpenFile(path, read_from_disk, status.st_size, _stamp(path, status))


@functools.lru_cache(maxsize=1)  # a long recording is read part by part
def unpack(shard: OpenFile, member: Member) -> bytes:
    """The bytes of a member that cannot be read in place."""
    if member.packing == IN_ROW_GROUP:
        return row_groups.read_row(shard.as_file(), shard.stamp, member)
    check_unpackable(member.size)
    return {DEFLATED: _inflate, IN_STREAM: _from_stream}[member.packing](shard, member)


def check_unpackable(size: int) -> None:
    if size > LARGEST_UNPACKED:
        raise BadAudio(
            f"unsupported entry: a compressed member may have {LARGEST_UNPACKED >> 30} GiB; unpack "
            "the archive"
        )


def decompressed(shard: OpenFile) -> IO[bytes]:
    """A compressed tar's bytes. Seeking back starts again from the first."""

    def read_at(start: int, size: int) -> bytes:
        heartbeat()  # skipping ahead can take minutes
        return shard.read_at(start, size)

    file = io.BufferedReader(Window(read_at, shard.size), 1 << 20)
    return cast(IO[bytes], tarfile.open(fileobj=file).fileobj)


def forget() -> None:
    """Drop all that this process remembers of shards and stores."""
    unpack.cache_clear()
    _stream.close()
    row_groups.forget()
    remote.forget()


class _OpenStream:
    """The compressed tar that was read last, left where that read ended."""

    def __init__(self) -> None:
        self._resources = contextlib.ExitStack()
        self._open: dict[str, IO[bytes]] = {}

    def of(self, shard: OpenFile) -> IO[bytes]:
        if shard.stamp not in self._open:
            self.close()
            file = self._resources.enter_context(open_file(shard.path, once_through=True))
            self._open[shard.stamp] = decompressed(file)
        return self._open[shard.stamp]

    def close(self) -> None:
        self._open.clear()
        self._resources.close()


_stream = _OpenStream()


def _from_stream(shard: OpenFile, member: Member) -> bytes:
    try:
        stream = _stream.of(shard)
        stream.seek(member.start)
        return stream.read(member.size)
    except (*DAMAGED_STREAM, OSError) as error:
        _stream.close()
        if getattr(error, "errno", None):
            raise
        raise corrupt(f"its archive cannot be decompressed ({error})") from error


def _inflate(shard: OpenFile, member: Member) -> bytes:
    shard.check_holds(member)
    inflater = zlib.decompressobj(-zlib.MAX_WBITS)
    try:
        data = inflater.decompress(shard.read_at(member.start, member.size), LARGEST_UNPACKED + 1)
    except zlib.error as error:
        raise corrupt(f"it cannot be inflated ({error})") from error
    check_unpackable(len(data))
    if not inflater.eof:
        raise corrupt("it cannot be inflated to its end")
    return data


def _stamp(path: str, status: Any) -> str:
    path = path if is_url(path) else os.path.abspath(path)
    return f"{path}\0{stamp_of(status)}"
