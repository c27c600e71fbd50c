"""Reading any part of a lossy or unusual file, with the samples that a whole decode gives."""

import itertools
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np

from w2v.data.audio.opener import AudioFile
from w2v.data.audio.recording import BadAudio, Container, Header, check_rate, corrupt, joined
from w2v.data.audio.stream import UNKNOWN_FORMAT, Converter, Stream
from w2v.data.utterance import Gap
from w2v.utils.cache import CacheEntry

_BLOCK = 1 << 16  # frames handed on at once
BARE_FORMATS = ("mp3", "aac")  # no container, so a reader can start at any packet's byte
_SEEK_POINT_SECONDS = 1  # also how long a decoder gets to catch up after a seek
_STORED_FROM_SECONDS = 60  # a shorter file is surveyed again in milliseconds
_EDGE_PACKETS = 4  # at the end, which are decoded because padding may span several
_REMEMBERED = 64  # surveys in memory, as a long recording's segments come in turn
# Codecs whose decoder catches up soon after a seek.
_SEEKABLE = ("mp3", "mp2", "aac", "ac3", "eac3", "opus", "vorbis", "flac", "alac", "wavpack", "pcm")
# The containers and codecs whose timestamps count samples.
_COUNTABLE = {("mp3", "mp3"), ("mp3", "mp2"), ("ogg", "opus"), ("ogg", "vorbis"), ("mov", "aac")}
# The formats whose duration is stated by the file's writer, and not estimated by FFmpeg.
_STATES_DURATION = ("mp3", "mov", "matroska", "asf", "flac", "nistsphere", "ape", "tta", "wv")
# The formats with a clock of their own, which goes on while no sound is recorded.
_CLOCKED = ("matroska", "mov", "ogg", "flv", "avi", "mpeg", "mpegts")
_SPLICE_SECONDS = 10  # a longer jump of an MPEG stream's clock is a splice, which players skip
_SLACK_SECONDS = 0.2  # encoders' delay and padding
_LONGEST_VORBIS_DELAY = 2048  # samples: a quarter of the longest block that Vorbis allows
_GAP_SECONDS = 0.1  # a smaller jump of the clock is jitter, or rounding by the container
_FRAMING_BYTES = 300  # the most that a container puts before a page of packets


class FFmpegRecording:
    def __init__(self, audio: AudioFile, container: Container) -> None:
        self._audio = audio
        self._container = container
        self.header, self._format, self._points = survey(audio, container)

    def blocks(self, start: int, stop: int) -> Iterator[np.ndarray]:
        point = int(self._points[:, 0].searchsorted(start, side="right")) - 1
        if point > 0:
            origin = int(self._points[point - 1, 1])
            position, target = self._points[point].tolist()
            with self._open_at(origin) as stream:
                if packets := self._warm_up(stream, origin, target):
                    yield from self._decode(stream, packets, start - position, stop - position)
                    return
        with Stream(self._audio, self._container) as stream:
            yield from self._decode(stream, stream.packets(), start, stop)

    def check_end(self) -> None:
        """The survey has checked the end already."""

    def _open_at(self, place: int) -> Stream:
        if self._format in BARE_FORMATS:
            return Stream(self._audio, self._container, skip=place, name=self._format)
        stream = Stream(self._audio, self._container)
        stream.seek(place)
        return stream

    def _warm_up(self, stream: Stream, origin: int, target: int) -> Iterator[av.Packet] | None:
        """Decode up to `target` to restore the decoder's state, and return the packets from there.

        None if the seek went astray.
        """
        packets = stream.packets()
        for number, packet in enumerate(packets):
            place = address(packet, self._format)
            if not number and (place is None or place > origin):
                return None
            if place is not None and place >= target:
                return itertools.chain([packet], packets) if place == target else None
            stream.decode(packet)
        return None

    def _decode(
        self, stream: Stream, packets: Iterator[av.Packet], start: int, stop: int
    ) -> Iterator[np.ndarray]:
        position = 0
        pending: list[np.ndarray] = []
        pending_frames = 0
        for samples in self._samples(stream, packets):  # [channels, n]
            if position + samples.shape[1] > start:
                pending.append(samples[:, max(0, start - position) : stop - position])
                pending_frames += pending[-1].shape[1]
            position += samples.shape[1]
            if pending and (pending_frames >= _BLOCK or position >= stop):
                yield np.concatenate(pending, axis=1).T
                pending = []
                pending_frames = 0
            if position >= stop:
                return
        raise corrupt(f"the stream ends {(stop - position) / self.header.rate:.2f} s early")

    def _samples(self, stream: Stream, packets: Iterator[av.Packet]) -> Iterator[np.ndarray]:
        convert = Converter(self.header.rate, self.header.channels)
        for packet in itertools.chain(packets, [None]):
            yield from convert(stream.decode(packet))
        yield from convert.flush()


class Survey(NamedTuple):
    header: Header
    format: str
    points: np.ndarray  # int64 [n, 2]: the frame that a packet begins with, and its `address`


def address(packet: av.Packet, format: str) -> int | None:
    """What a reader seeks to, to reach this packet: a byte or a timestamp."""
    return packet.pos if format in BARE_FORMATS else packet.pts


def survey(audio: AudioFile, container: Container) -> Survey:
    """One pass over a stream, for its true length and the points that a reader may seek to."""
    key = (audio.stamp, container)
    _recent[key] = _recent.pop(key) if key in _recent else _stored_or_measured(audio, container)
    if len(_recent) > _REMEMBERED:
        del _recent[next(iter(_recent))]
    return _recent[key]


_recent: dict[tuple[str, Container], Survey] = {}  # the least recently used comes first


def _stored_or_measured(audio: AudioFile, container: Container) -> Survey:
    def read(path: Path) -> Survey:
        with np.load(path, allow_pickle=False) as arrays:
            frames, rate, channels, seekable, delay_ms = arrays["header"].tolist()
            dropouts = tuple(itertools.starmap(Gap, arrays["dropouts"].tolist()))
            header = Header(frames, rate, channels, bool(seekable), delay_ms, dropouts)
            return Survey(header, str(arrays["format"]), arrays["points"])

    def write(path: Path) -> None:
        with path.open("wb") as file:
            (*header, dropouts), format, points = measured
            np.savez(file, header=header, dropouts=np.array(dropouts), format=format, points=points)

    entry = CacheEntry("seek-points-v2", audio.stamp, av.__version__)
    if stored := entry.load(read):
        return stored
    measured = _measure(audio, container)
    if measured.header.seconds >= _STORED_FROM_SECONDS:
        entry.store(write)
    return measured


def _measure(audio: AudioFile, container: Container) -> Survey:
    with Stream(audio, container) as stream:
        walk = _Pass(stream)
        is_countable = (stream.format, stream.codec) in _COUNTABLE
        try:
            if measured := walk.count() if is_countable else walk.decode():
                return measured
        except BadAudio as error:
            if walk.frames or container.is_audio:
                raise
            raise BadAudio(UNKNOWN_FORMAT) from error  # FFmpeg went by the file's name
    with Stream(audio, container) as stream:  # its packets are too irregular to count
        return _Pass(stream).decode()


class _Pass:
    """Counts a stream's frames and notes its seek points. `decode` and `count` are two ways."""

    def __init__(self, stream: Stream) -> None:
        self.stream = stream
        self.bit_rate = stream.audio.codec_context.bit_rate or 0  # before the decoder changes it
        self.tick = float(stream.audio.time_base or 0)  # seconds
        self.origin = stream.audio.start_time or 0  # ticks
        self.is_only_stream = len(stream.file.streams) == 1
        self.frames = self.rate = self.channels = 0
        self.convert: Converter | None = None
        self.points: list[tuple[int, int]] = []
        self.next_point = 1
        self.seekable = stream.codec.startswith(_SEEKABLE)
        self.last: av.Packet | None = None
        self.sizes: set[int] = set()  # of the packets before the last
        self.first_byte = 0
        self.has_stray_bytes = False
        self.dropouts: list[Gap] = []
        self.clock_lead = 0.0  # seconds by which the packets' clock has jumped so far
        self.page_bytes = 0  # of the packets that share the last one's position

    def decode(self) -> Survey:
        trims = 0
        for packet in self.stream.packets():
            # A reader that starts at a byte would not know of samples trimmed in mid-stream.
            is_trimmed = self.frames > 0 and packet.has_sidedata("skip_samples")
            if trims and not is_trimmed and self.stream.format in BARE_FORMATS:
                self.seekable = False
            trims += is_trimmed
            self._visit(packet)
            self._decode(packet)
        return self._finish()

    def count(self) -> Survey | None:
        """Decode only the two ends, where samples are trimmed. None if the middle is irregular."""
        packets = self.stream.packets()
        for packet in packets:
            self._visit(packet)
            self._decode(packet)
            if self.frames:
                break
        tail = deque(itertools.islice(packets, _EDGE_PACKETS))
        if tail and not self._count_middle(packets, tail):
            return None
        for packet in tail:
            self._visit(packet)
            self._decode(packet)
        return None if self.convert and self.convert.has_resampled else self._finish()

    def _count_middle(self, packets: Iterator[av.Packet], tail: deque[av.Packet]) -> bool:
        """Pass over all but the last few packets, which are left in `tail`."""
        assert self.last
        frames_per_tick = self.tick * self.rate
        if self.last.pts is None or frames_per_tick > 1.001:
            return False
        origin = end = self.last.pts + (self.last.duration or 0)
        head_frames = self.frames
        step = None if self.stream.codec in ("opus", "vorbis") else tail[0].duration
        # A Vorbis packet that shortens the block is stamped late, always by the same amount.
        most_delays = 2 if self.stream.codec == "vorbis" else 1
        delays = {0}
        packet = None
        for following in packets:
            tail.append(following)
            packet = tail.popleft()
            start, duration = packet.pts, packet.duration
            if start is None or not duration or (step and duration != step) or packet.is_discard:
                return False
            if start != end:
                delays.add(start - end)
                if len(delays) > most_delays or not 0 < start - end < _LONGEST_VORBIS_DELAY:
                    return False
            if packet.has_sidedata("skip_samples"):
                return False
            if self.frames >= self.next_point:
                self._add_point(packet)
                self.sizes.add(packet.size)
            end = start + duration
            self.frames = head_frames + round((end - origin) * frames_per_tick)
        if packet:
            self.stream.decode(packet)  # the next one's length may depend on it
            self.last = None
        return True

    def _visit(self, packet: av.Packet) -> None:
        """Note a packet, which begins at `self.frames`."""
        if self.last:
            self.sizes.add(self.last.size)
            self._check_continuity(self.last, packet)
        elif not self.frames:
            self.first_byte = packet.pos or 0
        self._note_dropout(packet)
        self.last = packet
        self.page_bytes += packet.size
        if self.frames >= self.next_point:
            self._add_point(packet)

    def _note_dropout(self, packet: av.Packet) -> None:
        if not self.frames or packet.pts is None or self.stream.format not in _CLOCKED:
            return
        sound = self.frames / self.rate
        jump = (packet.pts - self.origin) * self.tick - sound - self.clock_lead
        if jump > _GAP_SECONDS:
            self.clock_lead += jump
            if jump < _SPLICE_SECONDS or not self.stream.format.startswith("mpeg"):
                self.dropouts.append(Gap(sound, round(jump, 3)))

    def _add_point(self, packet: av.Packet) -> None:
        place = address(packet, self.stream.format)
        if place is not None:
            self.points.append((self.frames, place))
            self.next_point = self.frames + _SEEK_POINT_SECONDS * self.rate

    def _check_continuity(self, before: av.Packet, packet: av.Packet) -> None:
        """Demuxers step over damage without an error, and all that follows then comes early."""
        if packet.pos != before.pos:
            stray_bytes = (packet.pos or 0) - (before.pos or 0) - self.page_bytes
            self.has_stray_bytes |= stray_bytes > _FRAMING_BYTES
            self.page_bytes = 0
        if packet.pts is None:
            return
        if self.stream.format == "flac" and packet.pts == 0:
            raise joined()  # libsndfile, which reads FLAC, would take crops from either file
        if before.pts is not None and packet.pts <= before.pts:
            self.seekable = False  # joined files, or a clock too coarse to tell packets apart
        if self.stream.format in ("flac", "asf"):
            missing = (packet.pts - self.origin) * self.tick - self.frames / (self.rate or 1)
            slack = _SLACK_SECONDS if self.stream.format == "asf" else 1e-6
            is_damaged = self.frames and missing > slack
        else:
            # A recorder that pauses leaves a gap in time too, but no stray bytes.
            missing = (packet.pts - (before.pts or 0) - (before.duration or 0)) * self.tick
            is_alone = self.stream.format in ("ogg", "matroska") and self.is_only_stream
            is_damaged = is_alone and self.has_stray_bytes and missing > _GAP_SECONDS
        if is_damaged:
            raise corrupt(f"{missing:.2f} s are missing before {packet.pts * self.tick:.2f} s")

    def _decode(self, packet: av.Packet | None) -> None:
        frames = self.stream.decode(packet)
        if frames and not self.convert:
            self.rate = frames[0].sample_rate
            self.channels = frames[0].layout.nb_channels
            check_rate(self.rate)
            self.convert = Converter(self.rate, self.channels)
        if self.convert:
            self.frames += sum(block.shape[1] for block in self.convert(frames))

    def _finish(self) -> Survey:
        self._decode(None)
        if not self.convert:
            raise BadAudio("empty: no samples could be decoded")
        self.frames += sum(block.shape[1] for block in self.convert.flush())
        self._check_is_whole()
        seekable = self.seekable and not self.convert.has_resampled
        points = np.array(self.points if seekable else [], np.int64).reshape(-1, 2)
        gaps = self._delay_ms(), tuple(self.dropouts)
        header = Header(self.frames, self.rate, self.channels, seekable, *gaps)
        return Survey(header, self.stream.format, points)

    def _delay_ms(self) -> int:
        file = self.stream.file
        if self.is_only_stream or self.stream.format in BARE_FORMATS:  # or beside only cover art
            return 0
        delay = self.origin * self.tick - (file.start_time or 0) / av.time_base
        return round(1000 * min(max(delay, 0), 1e6))

    def _check_is_whole(self) -> None:
        """The stated duration never sets the length, but it gives away a file that was cut."""
        assert self.last
        file = self.stream.file
        audio = self.stream.audio
        container = self.stream.container
        if self.last.is_corrupt and self.stream.format == "mov":
            raise corrupt("the last packet is incomplete")
        promised = (audio.duration or 0) * self.tick
        if not promised and self.is_only_stream:
            promised = (file.duration or 0) / av.time_base
        seconds = self.frames / self.rate
        clock = ((self.last.pts or 0) + (self.last.duration or 0)) * self.tick
        is_short = max(seconds, clock) + _SLACK_SECONDS < promised
        if not is_short or self.stream.format not in _STATES_DURATION:
            return
        if self.stream.format == "mp3":
            # Without an encoder's header, FFmpeg divides the file's size by a bit rate.
            promised_bytes = promised * self.bit_rate / 8
            is_estimate = abs(promised_bytes - (container.size - self.first_byte)) < 2
            # A false count of frames leaves the count of bytes right, or is far out.
            present = (self.last.pos or 0) + self.last.size - container.tag_size
            has_all_bytes = promised * (self.bit_rate - 1) / 8 <= present
            is_absurd = promised > 10 * seconds and self.last.size in self.sizes
            if is_estimate or has_all_bytes or is_absurd:
                return
        raise corrupt(f"the header promises {promised:.2f} s, and {seconds:.2f} s are there")
