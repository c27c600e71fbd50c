"""The audio stream of a lossy or unusual file, through PyAV: packets in, samples out."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from typing import Any

import av
import numpy as np

from w2v.data.audio.opener import AudioFile
from w2v.data.audio.recording import BadAudio, Container, corrupt, is_tag
from w2v.utils.process import heartbeat

# Containers that hold their own audio. Playlists name other files or hosts, so none is here.
_FORMATS = (
    "aac,ac3,aiff,amr,amrnb,amrwb,ape,asf,au,avi,caf,dsf,dss,dts,eac3,flac,flv,g722,g729,gsm,ilbc,"
    "loas,matroska,mov,mp3,mpc,mpc8,mpeg,mpegts,mxf,nistsphere,ogg,oma,qcp,rm,shn,sox,tak,truehd,"
    "tta,voc,w64,wav,wv,xwma"
)
UNKNOWN_FORMAT = "not audio: neither libsndfile nor FFmpeg knows its format"
_LONGEST_PADDING = 64  # zero bytes between MP3 frames; a longer run has replaced audio
_PYAV_MAJOR = int(av.__version__.split(".")[0])
# A tag that is not UTF-8 stops PyAV 18 unless it is ignored. PyAV 19 takes no such argument.
_LENIENT_TAGS: dict[str, Any] = {"metadata_errors": "ignore"} if _PYAV_MAJOR < 19 else {}


class Stream:
    """One pass over a file's first audio stream. A bare MP3 or AAC may start at byte `skip`."""

    def __init__(
        self, audio: AudioFile, container: Container, skip: int = 0, name: str = ""
    ) -> None:
        options = {"protocol_whitelist": "file", "format_whitelist": _FORMATS}
        if container.overruns:
            options["ignore_length"] = "1"
        if skip:
            options["skip_initial_bytes"] = str(skip)
        audio.file.seek(0)
        try:
            self.file = av.open(
                f"file:{os.path.abspath(audio.name)}" if audio.is_on_disk else audio.file,
                mode="r",
                format=name or None,
                container_options=options,
                **_LENIENT_TAGS,
            )
        except av.FFmpegError as error:
            if container.is_audio:
                raise corrupt(f"FFmpeg cannot open it ({error.strerror})") from error
            raise BadAudio(UNKNOWN_FORMAT) from error
        self.format = self.file.format.name.split(",")[0]
        self.container = container
        decodable = [track for track in self.file.streams.audio if track.codec_context]
        if not decodable:
            self.file.close()
            raise BadAudio("not audio: it has no sound track that FFmpeg decodes")
        self.audio = decodable[0]
        self.audio.codec_context.thread_count = 1
        self.codec = self.audio.codec_context.codec.canonical_name
        if self.codec in ("wavpack", "tta", "ape"):  # only a checksum shows damage in these
            self.audio.codec_context.options = {"err_detect": "crccheck+explode"}

    def __enter__(self) -> "Stream":
        return self

    def __exit__(self, *_: object) -> None:
        self.file.close()

    def packets(self) -> Iterator[av.Packet]:
        """Every packet that holds audio."""
        packets = (packet for packet in self._demux() if packet.size)
        if self.format == "mp3":
            return _without_tags(packets)
        if self.format == "mov" and _PYAV_MAJOR >= 19:
            return map(_with_end_padding, packets)
        return packets

    def decode(self, packet: av.Packet | None) -> list[av.AudioFrame]:
        """None stands for the end of the stream, and gives what the decoder held back."""
        try:
            return self.audio.codec_context.decode(packet)
        except av.FFmpegError as error:
            raise corrupt(f"the decoder fails{_at(packet)} ({error.strerror})") from error

    def seek(self, timestamp: int) -> None:
        """Go to a packet at or before `timestamp`. The caller checks which one that is."""
        with contextlib.suppress(av.FFmpegError):
            self.file.seek(timestamp, stream=self.audio)

    def _demux(self) -> Iterator[av.Packet]:
        try:
            for number, packet in enumerate(self.file.demux(self.audio)):
                if not number % 1024:
                    heartbeat()
                yield packet
        except av.FFmpegError as error:
            raise corrupt(f"FFmpeg cannot read on ({error.strerror})") from error


class Converter:
    """Decoded frames to float32 [channels, n], at the rate and channels that the stream began with.

    Either may change in files that were joined.
    """

    def __init__(self, rate: int, channels: int) -> None:
        self._rate = rate
        self._channels = channels
        self._source = (rate, channels)
        self._resampler: av.AudioResampler | None = None
        self.has_resampled = False

    def __call__(self, frames: list[av.AudioFrame]) -> Iterator[np.ndarray]:
        for frame in frames:
            source = (frame.sample_rate, frame.layout.nb_channels)
            if source != self._source:
                yield from self.flush()
                self._source = source
                if frame.sample_rate != self._rate:
                    self._resampler = av.AudioResampler("flt", rate=self._rate)
                    self.has_resampled = True
            if self._resampler:
                frame.pts = None
                yield from map(self._samples, self._resampler.resample(frame))
            else:
                yield self._samples(frame)

    def flush(self) -> Iterator[np.ndarray]:
        if self._resampler:
            yield from map(self._samples, self._resampler.resample(None))
            self._resampler = None

    def _samples(self, frame: av.AudioFrame) -> np.ndarray:
        samples = _as_floats(frame)
        if len(samples) == self._channels:
            return samples
        return samples.mean(axis=0, keepdims=True).repeat(self._channels, axis=0)


def _as_floats(frame: av.AudioFrame) -> np.ndarray:
    if frame.format.name == "fltp":  # nearly every lossy codec; faster than to_ndarray
        planes: Sequence[Any] = frame.planes
        return np.array([np.frombuffer(plane, np.float32, frame.samples) for plane in planes])
    samples = frame.to_ndarray()
    if not frame.format.is_planar:
        samples = samples.reshape(frame.samples, -1).T
    if samples.dtype.kind == "f":
        return samples.astype(np.float32)
    full_scale = np.float32(2 ** (8 * samples.itemsize - 1))
    return samples.astype(np.float32) / full_scale - np.float32(samples.dtype.kind == "u")


def _without_tags(packets: Iterator[av.Packet]) -> Iterator[av.Packet]:
    """FFmpeg hands out whatever lies between an MP3's frames as packets too.

    That is harmless at either end, and as the tags between joined files. Elsewhere audio is lost,
    and all that follows would come too early.
    """
    has_begun = in_junk = False
    damaged = None
    for packet in packets:
        start = bytes(packet)[:_LONGEST_PADDING].lstrip(b"\0")
        if len(start) >= 4 and start[:2] >= b"\xff\xe0":  # a frame's sync word
            if damaged:
                raise corrupt(f"there is something other than audio{_at(damaged)}")
            has_begun = True
            in_junk = False
            yield packet
        elif not in_junk:
            in_junk = True
            if has_begun and not is_tag(start):
                damaged = packet


def _with_end_padding(packet: av.Packet) -> av.Packet:
    """Keep the encoder's padding at the end of an MP4, which only PyAV 19 and later would trim.

    Runs, units and features store lengths, so a file has one length whichever PyAV reads it.
    """
    if packet.has_sidedata("skip_samples"):
        trims = packet.get_sidedata("skip_samples")  # samples off the start, then off the end
        trims.update(bytes(trims)[:4].ljust(trims.data_size, b"\0"))
        packet.set_sidedata(trims)
    return packet


def _at(packet: av.Packet | None) -> str:
    if packet is None or packet.pts is None or not packet.time_base:
        return ""
    return f" at {float(packet.pts * packet.time_base):.2f} s"
