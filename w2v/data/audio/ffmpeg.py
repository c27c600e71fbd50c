"""Reading any part of a lossy or unusual file, with the samples that a whole decode gives."""

import itertools
from collections.abc import Iterator

import av
import numpy as np

from w2v.data.audio.containers import Container, corrupt
from w2v.data.audio.opener import AudioFile
from w2v.data.audio.stream import Converter, Stream
from w2v.data.audio.survey import BARE_FORMATS, address, survey

_BLOCK = 1 << 16  # frames handed on at once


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
