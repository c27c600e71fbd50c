"""One pass over a tar or a zip, for where each member lies and for its text."""

import os
import re
import struct
import tarfile
import zipfile
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from w2v.data.audio.opener import DAMAGED_STREAM, OpenFile, check_unpackable, unpack
from w2v.data.audio.recording import AUDIO_SUFFIXES, BadAudio, corrupt
from w2v.data.sources.columns import LABEL_NAMES
from w2v.data.sources.config import SourceConfig
from w2v.data.utterance import DEFLATED, IN_STREAM, Member, Utterance
from w2v.utils.process import heartbeat

LOST = str(corrupt("it is in the part of its shard that is lost"))
SHAR_CUTS = re.compile(r"cuts((?:\.\d+)?)\.jsonl(?:\.gz)?")
_SHARD = re.compile(r".+\.(tar|zip|parquet|tgz|tbz2?|txz|tar\.(gz|bz2|xz))", re.I)
MOST_TEXT_BYTES = 1 << 30  # in one archive, whose texts are all held in memory
_AUDIO = AUDIO_SUFFIXES | {".audio", ".original"}  # fields that do not name the format
_TEXT = {".txt", ".text", ".lab", ".cls", ".json", ".jsonl", ".csv", ".tsv"}
_COMPRESSED = re.compile(rb"\x1f\x8b|BZh\d1AY&SY|\xfd7zXZ")
_LOCAL_HEADER = struct.Struct("<4s22xHH")  # of a zip's member: a signature, and two lengths


@dataclass
class ShardFile:
    """What every kind of shard's reader is given, and where it says what it has met."""

    file: OpenFile
    config: SourceConfig
    # Gets each recording as the reader passes it, with its bytes if they had to be unpacked. So
    # the scan can read all the headers without fetching or unpacking the shard again.
    on_audio: Callable[[Member, bytes | None], None]
    notes: list[str] = field(default_factory=list)  # for the log
    damage: list[str] = field(default_factory=list)  # that belongs to no row


class Item(NamedTuple):
    """A member, with what was read of it."""

    member: Member
    is_audio: bool
    data: bytes = b""  # of a text
    problem: str | None = None

    def as_row(self, row: Utterance) -> Utterance:
        return row._replace(member=self.member, problem=self.problem or row.problem)


def is_shard_name(name: str) -> bool:
    return bool(_SHARD.fullmatch(name))


def is_cuts_name(name: str) -> bool:
    """Whether the file would describe a Lhotse Shar tar."""
    return bool(SHAR_CUTS.fullmatch(name))


class Archive:
    """The members of a shard that are audio or text."""

    def __init__(self, shard: ShardFile) -> None:
        self.shard = shard
        self.items: list[Item] = []
        self.other_suffixes: set[str] = set()
        self._file = shard.file
        self._text_bytes = 0
        # columns.text=normalized.txt names a member of each sample.
        named = filter(None, (getattr(shard.config.columns, field) for field in LABEL_NAMES))
        self._text_suffixes = _TEXT | {f".{str(name).lower().rpartition('.')[2]}" for name in named}
        start = shard.file.read_at(0, 16)
        try:
            if not start:
                self.shard.damage.append("empty: the file has no bytes")
            elif start.startswith((b"PK\3\4", b"PK\5\6")):
                self._read_zip()
            else:
                self._read_tar(IN_STREAM if _COMPRESSED.match(start) else "")
        except (*DAMAGED_STREAM, zipfile.BadZipFile, OSError, ValueError, NotImplementedError) as e:
            if getattr(e, "errno", None):  # the disk or the store fails, and not the archive
                raise
            self._note(f"it cannot be read {self._after()} ({e})")

    def audio(self) -> list[Item]:
        return [item for item in self.items if item.is_audio]

    def locate(self, row: Utterance, name: str, item: Item | None) -> Utterance:
        """A manifest's row with its member, or with the reason that it has none."""
        if item:
            return item.as_row(row)
        problem = LOST if self.shard.damage else "missing: its shard has no such audio"
        return row._replace(member=Member(name, 0, 0), problem=problem)

    def _read_tar(self, packing: str) -> None:
        faults: set[str] = set()  # the names of tarfile's errors since the last member

        class Watched(tarfile.TarInfo):
            @classmethod
            def fromtarfile(cls, tar: tarfile.TarFile) -> Any:
                heartbeat()
                try:
                    return super().fromtarfile(tar)
                except tarfile.HeaderError as error:
                    # tarfile stops at this error, and goes on after an invalid header.
                    if type(error).__name__ == "SubsequentHeaderError":
                        error = tarfile.InvalidHeaderError()  # type: ignore[attr-defined]
                    faults.add(type(error).__name__)
                    raise error from None

        # With ignore_zeros it goes on past a damaged header, and through tars that were joined.
        file = self._file.as_file()
        with tarfile.open(fileobj=file, ignore_zeros=True, tarinfo=Watched) as tar:
            while info := tar.next():
                if "InvalidHeaderError" in faults:
                    self._note(f"a member's header is damaged, {self._after()}")
                faults.clear()
                if info.size < 0:
                    raise tarfile.ReadError("a negative size")
                if not info.isdir():
                    self._add_from_tar(tar, info, packing)
        if "InvalidHeaderError" in faults and not self.items:
            self.shard.damage.append("not audio: it is neither a tar nor a zip archive")
        elif "InvalidHeaderError" in faults:
            self._note(f"a member's header is damaged, {self._after()}")
        elif "EOFHeaderError" not in faults:
            self._note(f"it is cut off {self._after()}")

    def _add_from_tar(self, tar: tarfile.TarFile, info: tarfile.TarInfo, packing: str) -> None:
        member = Member(_clean(info.name), info.offset_data, info.size, packing)

        def contents() -> bytes | None:
            if not info.isreg() or info.issparse():
                raise BadAudio(
                    "unsupported entry: a link or a sparse file; pack it with tar "
                    "--dereference --hard-dereference"
                )
            if not packing:
                return None
            check_unpackable(info.size)
            stream = tar.extractfile(info)
            assert stream
            return stream.read()

        self._add(member, info.size, contents)

    def _read_zip(self) -> None:
        with zipfile.ZipFile(self._file.as_file()) as archive:
            infos = sorted(archive.infolist(), key=lambda info: info.header_offset)
        for info in infos:
            if not info.is_dir():
                self._add_from_zip(info)

    def _add_from_zip(self, info: zipfile.ZipInfo) -> None:
        head = self._file.read_at(max(0, min(info.header_offset, self._file.size)), 30)
        signature, *lengths = _LOCAL_HEADER.unpack(head.ljust(30, b"\0"))
        start = info.header_offset + 30 + sum(lengths)
        packing = DEFLATED if info.compress_type == zipfile.ZIP_DEFLATED else ""
        name = info.filename
        if not info.flag_bits & 0x800:  # macOS and Linux write UTF-8 without saying so
            name = os.fsdecode(name.encode("cp437", "replace"))
        member = Member(_clean(name.replace("\\", "/")), start, info.compress_size, packing)

        def contents() -> bytes | None:
            if signature != b"PK\3\4":
                raise corrupt("its header in the zip is damaged")
            if info.flag_bits & 1 or (info.compress_type and not packing):
                raise BadAudio(
                    "unsupported entry: encrypted, or compressed otherwise than with deflate; "
                    "unzip it"
                )
            if not packing:
                return None
            check_unpackable(info.file_size)
            if zlib.crc32(data := unpack(self._file, member)) != info.CRC:
                raise corrupt("its checksum in the zip is wrong")
            return data

        self._add(member, info.file_size, contents)

    def _add(self, member: Member, size: int, contents: Callable[[], bytes | None]) -> None:
        """`contents` gives None for a member that can be read in place."""
        heartbeat()
        suffix = os.path.splitext(member.name)[1].lower()
        if re.search(r"(^|/)(\.[^/]*$|__MACOSX/|\.[^./])", member.name):  # hidden, as in a folder
            return
        item = Item(member, suffix in _AUDIO)
        try:
            if item.is_audio:
                self.shard.on_audio(member, contents())
            elif suffix in self._text_suffixes:
                item = item._replace(data=self._text(member, size, contents))
            else:
                self.other_suffixes.add(suffix)
                return
        except BadAudio as error:
            item = item._replace(problem=str(error))
        self.items.append(item)

    def _text(self, member: Member, size: int, contents: Callable[[], bytes | None]) -> bytes:
        if self._text_bytes + size > MOST_TEXT_BYTES:
            limit = MOST_TEXT_BYTES >> 30
            raise BadAudio(f"unsupported entry: an archive may hold {limit} GiB of text")
        self._text_bytes += size
        if (data := contents()) is not None:
            return data
        self._file.check_holds(member)
        return self._file.read_at(member.start, member.size)

    def _after(self) -> str:
        return f"after {self.items[-1].member.name}" if self.items else "at its start"

    def _note(self, damage: str) -> None:
        self.shard.damage.append(str(corrupt(damage)))


def is_compressed_tar(shard: OpenFile) -> bool:
    return bool(_COMPRESSED.match(shard.read_at(0, 16)))


def _clean(name: str) -> str:
    """A member's name is only a label. No path to read or write is made from it."""
    return re.sub(r"^(\.?/)+", "", name)
