"""What both decoders share: a recording's header, and the checks that need no decoding."""

import math
import re
import stat
from collections.abc import Iterator
from typing import BinaryIO, Literal, NamedTuple, Protocol

import numpy as np

from w2v.data.audio.resample import ratio
from w2v.data.utterance import Gap, Utterance
from w2v.utils.places import Refused
from w2v.utils.settings import SAMPLE_RATE

_SOUND = """
    aac aif aifc aiff amr ape au avr caf flac htk ircam m4a m4b mka mp2 mp3 mp4 nist oga ogg opus
    paf pvf rf64 sd2 sds sf shn snd sph svx voc w64 wav wave wavex webm wma wv wv1 wv2 wve
"""
_VIDEO_AND_RARE = """
    3g2 3gp 3gpp asf avi flv m2ts m4v mkv mov mpeg mpg mts mxf ogv rm vob wmv
    ac3 dss dts eac3 gsm mpc ra spx tta
"""
# A folder often has these beside the audio that was taken from them, which is then read instead.
FALLBACK_SUFFIXES = frozenset(f".{suffix}" for suffix in _VIDEO_AND_RARE.split())
AUDIO_SUFFIXES = FALLBACK_SUFFIXES | {f".{suffix}" for suffix in _SOUND.split()}
_SIGNATURE = re.compile(
    rb"RIF[FX]|RF64|riff|FORM|caff|....ftyp|NIST_1A|fLaC|OggS|\x1aE\xdf\xa3|#!AMR"
    rb"|\xff[\xe2\xe3\xf0-\xfd]|0&\xb2u|ajkg|wvpk|MAC ",
    re.S,
)
_TAGS = (b"ID3", b"TAG", b"APETAGEX", b"LYRICSBEGIN")
_PLACEHOLDER_SIZE = 0x7F000000  # a program that streams a WAV declares about 2 or 4 GB
_MOST_CHUNKS = 1000  # real files have a few before the audio, and damage may read as millions
_PADDING = 4096  # bytes after the audio that are too few to be missed audio
_LONGEST_OGG_PAGE = 27 + 255 + 255 * 255
LOWEST_RATE = 1_000  # Hz; no recorder works outside these two, so such a header is damaged
HIGHEST_RATE = 768_000
OUT_OF_RANGE = "segment out of range"


class BadAudio(Exception):
    """A file cannot be used. The message is the reason, as "kind: details"."""


def unreadable(error: OSError) -> BadAudio:
    if isinstance(error, Refused | TimeoutError):
        kind = "not fetched" if isinstance(error, Refused) else "timed out"
        return BadAudio(f"{kind}: {error.strerror}")
    missing = isinstance(error, FileNotFoundError | NotADirectoryError)
    return BadAudio("missing: no such file" if missing else f"unreadable: {error.strerror}")


def check_regular(mode: int) -> None:
    if not stat.S_ISREG(mode):
        raise BadAudio("not audio: a folder, pipe or device")


def corrupt(details: str) -> BadAudio:
    return BadAudio(f"truncated or corrupt: {details}")


def joined() -> BadAudio:
    return corrupt("another file's bytes are joined to its end. Split the two again")


class Container(NamedTuple):
    start: bytes  # the first bytes, after any ID3 tag
    size: int
    tag_size: int = 0
    overruns: bool = False  # a WAV whose audio goes on past the size in its header

    @property
    def is_audio(self) -> bool:
        return bool(self.tag_size or _SIGNATURE.match(self.start))


class _Chunks(NamedTuple):
    """How a container lays out its chunks: each is a name, a size, and that many bytes."""

    first: int
    audio: bytes  # the name of the chunk with the samples
    order: Literal["little", "big"]
    name_bytes: int = 4
    size_bytes: int = 4
    alignment: int = 2
    counted: int = 0  # bytes of the name and size that the size includes


_CHUNKS = {
    b"RIFF": _Chunks(12, b"data", "little"),
    b"RF64": _Chunks(12, b"data", "little"),
    b"RIFX": _Chunks(12, b"data", "big"),
    b"FORM": _Chunks(12, b"SSND", "big"),
    b"caff": _Chunks(8, b"data", "big", size_bytes=8, alignment=1),
    b"riff": _Chunks(40, b"data", "little", name_bytes=16, size_bytes=8, alignment=8, counted=24),
}


def inspect(file: BinaryIO, size: int) -> Container:
    """Raises BadAudio for a file that is cut, which decoders would read as a shorter one."""
    start = file.read(1024)
    if not start:
        raise BadAudio("empty: the file has no bytes")
    if start.startswith(b"ID3"):
        tag_size = 10 + sum(byte << (21 - 7 * i) for i, byte in enumerate(start[6:10]))
        return Container(bytes_at(file, tag_size, 1024), size, tag_size)
    if start.startswith(b"OggS"):
        _check_last_ogg_page(file, size)
    if not (extent := _declared_extent(file, start)):
        return Container(start, size)
    offset, declared = extent
    present = size - offset
    is_placeholder = declared >= _PLACEHOLDER_SIZE and (declared < 2**32 or declared >= 2**62)
    if present + 1 < declared and not is_placeholder:
        raise corrupt(f"the header promises {declared} bytes, and {present} are there")
    surplus = present - declared
    if surplus <= _PADDING or not _is_more_audio(bytes_at(file, size - surplus, _PADDING), surplus):
        return Container(start, size)
    is_wav = start.startswith((b"RIFF", b"RIFX", b"RF64"))
    if declared and not is_wav:
        raise corrupt(f"the header declares {declared} bytes, and {present} are there")
    return Container(start, size, overruns=is_wav)


def is_tag(data: bytes) -> bool:
    return data.lstrip(b"\0").startswith(_TAGS)


def bytes_at(file: BinaryIO, offset: int, count: int) -> bytes:
    file.seek(min(offset, 2**40))  # a file system refuses a place far beyond any end
    return file.read(count)


def _declared_extent(file: BinaryIO, start: bytes) -> tuple[int, int] | None:
    """Where the samples begin, and how many bytes the header says that they take."""
    if start.startswith(b".snd"):
        return int.from_bytes(start[4:8], "big"), int.from_bytes(start[8:12], "big")
    if not (chunks := _CHUNKS.get(start[:4])):
        return None
    offset = chunks.first
    width = chunks.name_bytes + chunks.size_bytes
    for _ in range(_MOST_CHUNKS):
        head = start[offset : offset + width]
        if len(head) < width and len(head := bytes_at(file, offset, width)) < width:
            return None
        size = max(0, int.from_bytes(head[chunks.name_bytes :], chunks.order) - chunks.counted)
        offset += width
        if head.startswith(chunks.audio):
            has_wide_size = start.startswith(b"RF64") and start[12:16] == b"ds64"
            return offset, int.from_bytes(start[28:36], "little") if has_wide_size else size
        offset += size + -size % chunks.alignment
    return None


def _is_more_audio(following: bytes, surplus: int) -> bool:
    """Whether the `surplus` bytes after the declared audio are samples, and not metadata."""
    content = following.lstrip(b"\0")
    if re.match(rb"(RIFF|RIFX|RF64)....WAVE|FORM....AIF|riff\.", content, re.S):
        raise joined()
    if not content or is_tag(content):
        return not content and surplus > 16 * _PADDING
    name = content[:4]
    size = content[4:8]
    fits = min(int.from_bytes(size, "little"), int.from_bytes(size, "big")) <= surplus
    return not (fits and re.fullmatch(rb"[\w ]{4}", name))


def _check_last_ogg_page(file: BinaryIO, size: int) -> None:
    tail = bytes_at(file, max(0, size - _LONGEST_OGG_PAGE), _LONGEST_OGG_PAGE)
    if (position := tail.rfind(b"OggS\0")) < 0:
        if not any(tail):
            raise corrupt("it ends in zeros instead of Ogg pages")
        return
    page = tail[position:].ljust(27, b"\xff")
    length = 27 + page[26] + sum(page[27 : 27 + page[26]])
    ends_stream = page[5] & 4  # a recording of a live stream may lack this flag
    if len(page) < length or (len(page) > length and not ends_stream and not is_tag(page[length:])):
        raise corrupt("the last Ogg page is incomplete")


class Header(NamedTuple):
    frames: int
    rate: int
    channels: int
    seekable: bool
    delay_ms: int = 0  # by which a video's sound starts after its picture
    dropouts: tuple[Gap, ...] = ()  # where a recorder paused or lost sound

    @property
    def gaps(self) -> tuple[Gap, ...]:
        return (Gap(0.0, self.delay_ms / 1000), *self.dropouts) if self.delay_ms else self.dropouts

    @property
    def seconds(self) -> float:
        return self.frames / self.rate

    def span(self, utterance: Utterance) -> tuple[int, int]:
        """The utterance's first frame and number of frames in this file."""
        if utterance.channel is not None and utterance.channel >= self.channels:
            wanted = utterance.channel + 1
            raise BadAudio(f"no such channel: the list wants number {wanted} of {self.channels}")
        if not self.frames:
            raise BadAudio("empty: the file has no samples")
        if self.starts_past_the_end(utterance):
            raise BadAudio(
                f"{OUT_OF_RANGE}: it starts at {utterance.offset:.2f} s, "
                f"and the file ends at {utterance.on_clock(self.seconds):.2f} s"
            )
        if utterance.duration and utterance.sound_duration == 0:
            start = utterance.on_clock(utterance.sound_offset)
            raise BadAudio(f"{OUT_OF_RANGE}: the sound starts later, at {start:.2f} s")
        first = round(utterance.sound_offset * self.rate)
        if utterance.sound_duration is None:
            return first, self.frames - first
        return first, round(min(utterance.sound_duration * self.rate, self.frames - first))

    def starts_past_the_end(self, utterance: Utterance) -> bool:
        return round(min(utterance.sound_offset * self.rate, self.frames)) == self.frames

    def samples(self, utterance: Utterance) -> int:
        """The utterance's length at 16 kHz."""
        frames = self.span(utterance)[1]
        return frames if self.rate == SAMPLE_RATE else math.ceil(frames * ratio(self.rate))


class Understated(Exception):
    """The stream goes on past the length in its header, where libsndfile stops."""


class Recording(Protocol):
    header: Header

    def blocks(self, start: int, stop: int) -> Iterator[np.ndarray]:
        """Frames `start` to `stop` as float32 [n, channels] blocks; fewer if the stream ends."""

    def check_end(self) -> None:
        """Raises BadAudio or Understated unless the stream ends where `header` says."""


def check_rate(rate: int) -> None:
    if not LOWEST_RATE <= rate <= HIGHEST_RATE:
        limits = f"{LOWEST_RATE} to {HIGHEST_RATE}"
        raise BadAudio(f"impossible sample rate: {rate} Hz is outside {limits}")
