"""An open audio file, whichever library decodes it."""

import math
from collections.abc import Iterator
from typing import NamedTuple, Protocol

import numpy as np

from w2v.data.audio.containers import BadAudio
from w2v.data.audio.resample import ratio
from w2v.data.utterance import Utterance
from w2v.utils.settings import SAMPLE_RATE

LOWEST_RATE = 1_000
HIGHEST_RATE = 768_000
OUT_OF_RANGE = "segment out of range"


class Header(NamedTuple):
    frames: int
    rate: int
    channels: int
    seekable: bool
    delay_ms: int = 0  # by which a video's sound starts after its picture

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
                f"and the file ends at {self.seconds:.2f} s"
            )
        first = round(utterance.offset * self.rate)
        if utterance.duration is None:
            return first, self.frames - first
        return first, round(min(utterance.duration * self.rate, self.frames - first))

    def starts_past_the_end(self, utterance: Utterance) -> bool:
        return round(min(utterance.offset * self.rate, self.frames)) == self.frames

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
