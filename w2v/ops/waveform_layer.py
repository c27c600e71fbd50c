"""The encoder's first layer, whose output is the largest tensor in the model.

Its convolution is linear in a few samples, so the norm's statistics follow from their small
covariance matrix. The norm then folds into the weights, and only the final output is ever written.
"""

from typing import Any

import torch
from torch import Tensor

from w2v.ops.conv import conv_plain
from w2v.ops.forms import is_cpu_form, is_plain
from w2v.ops.lengths import Lengths
from w2v.ops.norm import ACTIVATIONS, mean_and_inverse_std, norm_act_plain

_BLOCK_VALUES = 1 << 20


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
    windows, folded = windows / divisor.to(windows.dtype), folded.to(windows.dtype)
    if activation == "relu" and is_cpu_form(windows) and not windows.requires_grad:
        return _ReluProduct.apply(windows, folded)
    y = torch.bmm(windows, folded)
    return y.relu_() if activation == "relu" else ACTIVATIONS[activation](y)


class _ReluProduct(torch.autograd.Function):
    """Backward works in blocks that stay in cache, instead of on a third copy of the output."""

    @staticmethod
    def forward(ctx: Any, windows: Tensor, weights: Tensor) -> Tensor:
        y = torch.bmm(windows, weights).relu_()
        ctx.save_for_backward(windows, y)
        return y

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        windows, y = ctx.saved_tensors
        grad_weights = windows.new_zeros(len(y), windows.shape[2], y.shape[2])
        frames = max(1, _BLOCK_VALUES // y.shape[2])
        for row, total in enumerate(grad_weights):
            blocks = (x[row].split(frames) for x in (windows, y, grad))
            for inputs, outputs, upstream in zip(*blocks, strict=True):
                passed = torch.ops.aten.threshold_backward(upstream, outputs, 0)
                total.addmm_(inputs.T, passed.to(total.dtype))
        return None, grad_weights
