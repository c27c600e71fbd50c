"""What the stacks of convolutions over time share."""

import contextlib
import math
from collections.abc import Iterable
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from w2v.models.geometry import Geometry
from w2v.ops.conv import conv
from w2v.ops.lengths import Lengths
from w2v.utils.devices import full_precision
from w2v.utils.torch_private import has_hooks


class Conv(nn.Conv1d):
    """A convolution of [B, T, C], without padding."""

    def forward(self, x: Tensor, trim: bool = True) -> Tensor:
        """Untrimmed, the result may end in frames of finite junk, which saves a copy."""
        kernel, stride = self.kernel_size[0], self.stride[0]
        is_audio = self.in_channels == 1  # which can be too loud for half precision
        with full_precision(x) if is_audio else contextlib.nullcontext():
            y = conv(x, self.weight, self.bias, stride)
        return y[:, : (x.shape[1] - kernel) // stride + 1] if trim else y


def is_observed(blocks: Iterable[nn.Module]) -> bool:
    """Whether a hook or an adapter must see each block called, on tensors of the exact size."""
    return any(has_hooks(block) or type(block.conv) is not Conv for block in blocks)


def batch_frames(waveforms: Tensor, geometry: Geometry) -> int:
    """The frames of a padded batch, at least 1, in a form that the compiler knows is positive."""
    spare = cast(int, torch.sym_max(0, waveforms.shape[1] - geometry.receptive_field))
    return spare // geometry.stride + 1


def centred_windows(audio: Tensor, geometry: Geometry, size: int) -> Tensor:
    """[B, samples] to [B, T, size]: a window on the centre of each frame, zero beyond the audio."""
    frames = batch_frames(audio, geometry)
    # The padded length is written in frames, because an export with a simple formula for each
    # size traces several times as fast. The spare frames keep the padding from being negative.
    spare_frames = geometry.receptive_field // geometry.stride + 2
    padded_samples = (frames + spare_frames - 1) * geometry.stride + size
    before = size // 2 - geometry.receptive_field // 2  # a negative number trims
    audio = F.pad(audio, (0, padded_samples - before - audio.shape[1]))
    return F.pad(audio, (before, 0)).unfold(1, size, geometry.stride)[:, :frames]


def pad_audio(
    waveforms: Tensor, lengths: Lengths, first: Geometry, last: Geometry, whole_strides: bool
) -> Tensor:
    """[B, samples, 1] for a stack whose first and last layers have these geometries.

    With `whole_strides`, each layer's frames are a multiple of the next one's stride, so that no
    convolution has to copy its input.
    """
    if whole_strides:
        frames = batch_frames(waveforms, last) + math.ceil((last.receptive_field - 1) / last.stride)
        samples = first.samples(frames * (last.stride // first.stride))
        samples += max(0, first.stride - first.receptive_field)
    else:
        samples = max(waveforms.shape[1], last.receptive_field)
    x = lengths.zero_padding(waveforms[..., None])
    return F.pad(x, (0, 0, 0, samples - waveforms.shape[1]))
