"""The encoder's first layer, whose output is the largest tensor in the model.

Its convolution is linear in a few samples, so the norm's statistics follow from their small
covariance matrix. The norm then folds into the weights, and only the final output is ever written.
"""

import torch
from torch import Tensor

from w2v.ops.conv import conv_plain
from w2v.ops.forms import is_plain
from w2v.ops.lengths import Lengths
from w2v.ops.norm import ACTIVATIONS, mean_and_inverse_std, norm_act_plain


def waveform_layer(
    samples: Tensor,  # [B, samples, 1]
    frames: Lengths,  # of the output
    weight: Tensor,  # [C, 1, kernel]
    stride: int,
    gain: Tensor,
    bias: Tensor,
    activation: str,
) -> Tensor:
    """activation(norm(conv(samples))): [B, T, C], zero on padding."""
    if is_plain():
        with torch.autocast("cuda" if samples.is_cuda else "cpu", enabled=False):
            convolved = conv_plain(samples, weight, None, stride)  # loud input overflows fp16
        return norm_act_plain(convolved, frames, gain, bias, activation)

    windows = samples[..., 0].unfold(1, weight.shape[2], stride)  # [B, T, kernel]
    # A column of ones carries the shift. Padded rows are all zero, and so is their output.
    windows = frames.zero_padding(torch.cat([windows, torch.ones_like(windows[..., :1])], dim=2))
    wide = windows.double()
    covariance = wide.mT @ wide / frames.each.clamp(min=1)[:, None, None]

    filters = weight[:, 0].T.double()  # [kernel, C]
    mean = (covariance[:, -1, :-1] @ filters).mean(1)
    mean_square = (covariance[:, :-1, :-1] * (filters @ filters.T)).sum((1, 2)) / len(weight)
    mean, inverse_std = mean_and_inverse_std(torch.stack([mean, mean_square], dim=1))  # [B]

    # Windows are brought to unit level first, so audio at any scale survives a cast to fp16.
    power = covariance.detach().diagonal(dim1=1, dim2=2)[:, :-1].mean(1)
    level = power.sqrt()[:, None, None] + 1e-4  # [B, 1, 1]
    scale = inverse_std[:, None, None] * gain  # [B, 1, C]
    folded = torch.cat([filters * scale * level, bias - mean[:, None, None] * scale], dim=1)
    divisor = torch.cat([level.expand(-1, 1, len(filters)), torch.ones_like(level)], dim=2)
    y = torch.bmm(windows / divisor.to(windows.dtype), folded.to(windows.dtype))
    return y.relu_() if activation == "relu" else ACTIVATIONS[activation](y)
