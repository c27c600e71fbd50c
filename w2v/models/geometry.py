"""How samples become frames. Every length limit in w2v is derived from here."""

import math
from dataclasses import dataclass
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor

from w2v.ops.lengths import Lengths

ENDLESS = 1 << 40  # as a stride: an utterance of any length is one frame


@dataclass(frozen=True)
class Geometry:
    """Frame t needs the samples from t * stride up to t * stride + receptive_field.

    A layer that pads its input sees more than it needs, equally on both sides.
    """

    receptive_field: int = 1
    stride: int = 1

    def then(self, kernel: int, stride: int) -> "Geometry":
        """The geometry after one more convolution without padding."""
        return Geometry(self.receptive_field + (kernel - 1) * self.stride, self.stride * stride)

    def subsampled(self, factor: int) -> "Geometry":
        """The geometry after a padded convolution with this stride."""
        return self.then(1, factor)

    def centre(self, frame: float) -> float:
        """In samples."""
        return frame * self.stride + self.receptive_field / 2

    def frames(self, samples: int) -> int:
        return max(0, (samples - self.receptive_field) // self.stride + 1)

    def lengths(self, samples: Lengths) -> Lengths:
        """`frames` for each row of a batch."""
        return samples.after(self.receptive_field, self.stride)

    def samples(self, frames: int) -> int:
        """The fewest samples that give this many frames."""
        return self.receptive_field + (frames - 1) * self.stride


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
