"""Reading an utterance, or a crop of it, as checked mono samples at 16 kHz."""

import math
import sys
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import soundfile as sf

from w2v.data.audio.containers import BadAudio, open_audio, seeks_exactly
from w2v.data.audio.resample import ratio, resample
from w2v.data.utterance import Reject, Utterance
from w2v.utils.heartbeat import heartbeat
from w2v.utils.settings import SAMPLE_RATE

LOWEST_RATE, HIGHEST_RATE = 1_000, 768_000
LARGEST_SAMPLE = 2.0**31
_BLOCK = 1 << 18  # frames per read


class Header(NamedTuple):
    frames: int
    rate: int
    channels: int
    seekable: bool

    def span(self, utterance: Utterance) -> tuple[int, int]:
        """The utterance's first frame and number of frames in this file."""
        if utterance.channel is not None and utterance.channel >= self.channels:
            wanted = utterance.channel + 1
            raise BadAudio(f"no such channel: the list wants number {wanted} of {self.channels}")
        if not self.frames:
            raise BadAudio("empty: the file has no samples")
        first = round(utterance.offset * self.rate)
        if first >= self.frames:
            seconds = self.frames / self.rate
            raise BadAudio(f"segment out of range: the file ends at {seconds:.2f} s")
        if utterance.duration is None:
            return first, self.frames - first
        return first, min(round(utterance.duration * self.rate), self.frames - first)

    def samples(self, utterance: Utterance) -> int:
        """The utterance's length at 16 kHz."""
        frames = self.span(utterance)[1]
        return frames if self.rate == SAMPLE_RATE else math.ceil(frames * ratio(self.rate))


def read_header(path: str) -> Header:
    with open_audio(path) as sound:
        header = _header(sound)
        if header.seekable and header.frames:
            sound.seek(header.frames - 1)  # fails on a cut FLAC, whose header looks whole
        elif not sound.seekable():
            header = header._replace(frames=sum(len(b) for b in _blocks(sound, sys.maxsize)))
    return header


def read_audio(utterance: Utterance, crop: int | None = None, start: int = 0) -> np.ndarray:
    """All of an utterance, or at most `crop` samples from sample `start`, both at 16 kHz.

    Raises BadAudio with the reason for anything that must not reach a model.
    """
    with open_audio(utterance.path) as sound:
        header = _header(sound)
        first, frames = header.span(utterance)
        wanted, slack = frames, 0
        if crop is not None:
            scale = ratio(header.rate)
            wanted = min(frames, math.ceil(crop / scale))
            slack = min(round(start / scale), frames - wanted)
        if header.seekable:
            sound.seek(first + slack)
            audio = _read_mono(sound, wanted, utterance.channel)
        else:
            # Decode from the start. Should the file end before its header's estimate, the crop
            # moves back, so keep what comes just before it too.
            lead = min(slack, wanted)
            for _ in _blocks(sound, first + slack - lead):
                pass
            audio = _read_mono(sound, lead + wanted, utterance.channel)[-wanted or None :]
    if header.seekable and len(audio) < wanted:
        raise BadAudio(f"truncated or corrupt: {len(audio)} of {wanted} samples could be read")
    if slack and not len(audio):
        return read_audio(utterance, crop, start // 2)
    _check_samples(audio, (first + slack) / header.rate, header.rate)
    rate = header.rate
    if utterance.via_rate and utterance.via_rate < min(rate, SAMPLE_RATE):
        audio, rate = resample(audio, rate, utterance.via_rate), utterance.via_rate
    return resample(audio, rate)[:crop]


def read_or_reject(
    utterance: Utterance, crop: int | None = None, start: int = 0
) -> np.ndarray | Reject:
    """`read_audio`, tried twice because network file systems fail now and then."""
    for _ in range(2):
        try:
            return read_audio(utterance, crop, start)
        except BadAudio as error:
            reason = str(error)
    return Reject(reason)


def _header(sound: sf.SoundFile) -> Header:
    if not LOWEST_RATE <= sound.samplerate <= HIGHEST_RATE:
        limits = f"{LOWEST_RATE} to {HIGHEST_RATE}"
        raise BadAudio(f"impossible sample rate: {sound.samplerate} Hz is outside {limits}")
    return Header(sound.frames, sound.samplerate, sound.channels, seeks_exactly(sound))


def _blocks(sound: sf.SoundFile, frames: int) -> Iterator[np.ndarray]:
    """Up to `frames` frames as [n, channels] blocks, so a lying header cannot exhaust memory."""
    while frames > 0:
        block = sound.read(min(frames, _BLOCK), dtype="float32", always_2d=True)
        if not len(block):
            return
        frames -= len(block)
        heartbeat()
        yield block


def _read_mono(sound: sf.SoundFile, frames: int, channel: int | None) -> np.ndarray:
    mono = []
    for block in _blocks(sound, frames):
        if channel is None and sound.channels > 1:
            with np.errstate(all="ignore"):  # NaN and overflow are reported by the check
                mono.append(block @ np.full(sound.channels, 1 / sound.channels, np.float32))
        else:
            mono.append(np.ascontiguousarray(block[:, channel or 0]))
    return mono[0] if len(mono) == 1 else np.concatenate([np.empty(0, np.float32), *mono])


def _check_samples(audio: np.ndarray, start: float, rate: int) -> None:
    if not len(audio):
        raise BadAudio("empty: no samples could be decoded")
    span = f"from {start:.2f} s to {start + len(audio) / rate:.2f} s"
    low, high = float(audio.min()), float(audio.max())
    if not math.isfinite(high - low):
        raise BadAudio(f"not finite: NaN or Inf {span}")
    if max(-low, high) > LARGEST_SAMPLE:
        raise BadAudio(f"absurd scale: samples reach {max(-low, high):.3g} {span}")
    if low == high and len(audio) > 1:
        raise BadAudio(f"constant: every sample is {low:g} {span}")
