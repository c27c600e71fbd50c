"""Bringing audio to 16 kHz."""

import functools
import math
from collections.abc import Callable
from fractions import Fraction

import numpy as np
import torch

from w2v.errors import import_torchaudio
from w2v.utils.settings import SAMPLE_RATE

_FILTER_WIDTH = 16  # zero crossings a side; torchaudio's default of 6 lets more alias
_BLOCK = 1 << 20  # input samples filtered at once; bounds the memory for long recordings


@functools.lru_cache(maxsize=64)
def ratio(rate: int, target: int = SAMPLE_RATE) -> Fraction:
    """Exact for every usual rate. An odd one such as 44,101 Hz would need a filter of gigabytes."""
    return Fraction(target, rate).limit_denominator(1000)


def resample(audio: np.ndarray, rate: int, target: int = SAMPLE_RATE) -> np.ndarray:
    up, down = ratio(rate, target).as_integer_ratio()
    if up == down or not len(audio):
        return audio
    # Blocks start on multiples of `down`, where the filter's phases repeat, so they join exactly.
    margin = _margin(up, down)
    block = _BLOCK // down * down
    out = np.empty(-(-len(audio) * up // down), np.float32)
    for start in range(0, len(audio), block):
        lead = min(start, margin)
        source = np.pad(audio[start - lead : start + block + margin], (0, down))
        filtered = _resampler(down, up)(torch.from_numpy(source)).numpy()[lead * up // down :]
        part = out[start * up // down : (start + block) * up // down]
        part[:] = filtered[: len(part)]
    return out


def resample_span(
    read: Callable[[int, int], np.ndarray], rate: int, target: int, start: int, stop: int
) -> np.ndarray:
    """`resample(signal, rate, target)[start:stop]`, where `read(a, b)` gives `signal[a:b]`."""
    up, down = ratio(rate, target).as_integer_ratio()
    if up == down:
        return read(start, stop)
    margin = _margin(up, down)
    first = max(0, start // up * down - margin)
    source = read(first, -(-stop // up) * down + margin)
    skipped = first // down * up
    return resample(source, rate, target)[start - skipped : stop - skipped]


def _margin(up: int, down: int) -> int:
    """Input samples that cover the filter's reach, as a multiple of `down`."""
    return down * math.ceil(2 * _FILTER_WIDTH / min(up, down))


@functools.lru_cache(maxsize=64)
def _resampler(down: int, up: int) -> torch.nn.Module:
    transforms = import_torchaudio().transforms
    return transforms.Resample(down, up, lowpass_filter_width=_FILTER_WIDTH, rolloff=0.95)
