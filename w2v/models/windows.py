"""A layer's output for a recording of any length, from overlapping windows.

Attention's cost grows with the square of the length, so each frame sees only its window, with at
least the context below on either side. Unlike `Encoder.layer_in_chunks`, this is not exact.
"""

import itertools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from w2v.models.base import Encoder
from w2v.models.geometry import ENDLESS, Geometry
from w2v.utils.process import heartbeat
from w2v.utils.settings import SAMPLE_RATE

WHOLE_SAMPLES = 40 * SAMPLE_RATE  # up to here a recording is one window
KEPT_SAMPLES = 20 * SAMPLE_RATE
CONTEXT_SAMPLES = 4 * SAMPLE_RATE


def windowed_layers(model: Encoder, names: list[str], audio: Tensor) -> dict[str, Tensor]:
    """Each [frames, C] for audio [samples]. The layers have one geometry."""

    def side_by_side(window: Tensor) -> Tensor:
        return torch.cat(list(model.layers(names, window[None]).values()), dim=2)[0]

    joined = in_windows(side_by_side, model.layer_geometry(names[0]), audio)
    parts = joined.split([model.layer_widths()[name] for name in names], dim=1)
    return dict(zip(names, parts, strict=True))


@torch.no_grad()
def in_windows(compute: Callable[[Tensor], Tensor], geometry: Geometry, audio: Tensor) -> Tensor:
    """`compute` turns a window [samples] into its [frames, C]."""
    frames = geometry.frames(len(audio))
    count = math.ceil(len(audio) / KEPT_SAMPLES)
    if geometry.stride == ENDLESS:  # each window gives the one frame, so they are averaged
        total = torch.zeros(())
        for window in audio.tensor_split(count):
            total = total + compute(window)
            heartbeat()
        return total / count
    context = CONTEXT_SAMPLES // geometry.stride
    whole = torch.empty(0)
    for start, end in itertools.pairwise(frames * i // count for i in range(count + 1)):
        first = max(0, start - context)
        part = compute(audio[first * geometry.stride : geometry.samples(end + context + 1)])
        if not start:  # the result is filled in place, because joining would double the memory
            whole = part.new_empty(frames, *part.shape[1:])
        whole[start:end] = part[start - first : end - first]
        heartbeat()
    return whole
