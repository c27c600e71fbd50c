"""A layer's output for a recording of any length, from overlapping windows.

Attention's cost grows with the square of the length, so unlike `long_audio` this is not exact: a
frame sees its window alone, with at least the context below on either side.
"""

import itertools
import math

import torch
from torch import Tensor

from w2v.models.base import Encoder
from w2v.utils.heartbeat import heartbeat
from w2v.utils.settings import SAMPLE_RATE

WHOLE_SAMPLES = 40 * SAMPLE_RATE  # up to here a recording is one window
_KEPT_SAMPLES = 20 * SAMPLE_RATE
_CONTEXT_SAMPLES = 4 * SAMPLE_RATE


@torch.no_grad()
def windowed_layer(model: Encoder, name: str, audio: Tensor) -> Tensor:
    """[frames, C] for audio [samples]."""
    geometry = model.layer_geometry(name)
    frames = geometry.frames(len(audio))
    count = math.ceil(len(audio) / _KEPT_SAMPLES)
    context = _CONTEXT_SAMPLES // geometry.stride
    parts = []
    for start, end in itertools.pairwise(frames * i // count for i in range(count + 1)):
        first = max(0, start - context)
        window = audio[first * geometry.stride : geometry.samples(end + context + 1)]
        parts.append(model.layer(name, window[None])[0][0, start - first : end - first])
        heartbeat()
    return torch.cat(parts)
