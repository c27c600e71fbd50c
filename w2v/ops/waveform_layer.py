"""The encoder's first layer, whose output is the largest tensor in the model.

Its convolution is linear in a few samples, so the norm's statistics follow from their small
covariance matrix, and the norm folds into the weights. What is left is so cheap that a CPU makes
the output in blocks for the second layer, makes it again in backward, and never stores it.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from w2v.ops.backend import is_plain, uses_cpu_kernels
from w2v.ops.conv import as_taps, conv, conv_plain, row_kernel
from w2v.ops.lengths import Lengths
from w2v.ops.norm import ACTIVATIONS, activation_backward, mean_and_inverse_std, norm_act_plain
from w2v.utils.devices import full_precision

_BLOCK_ROWS = 2688  # of the second layer's output: whole tiles, and few enough to stay in cache


@dataclass
class WaveformLayer:
    """activation(norm(conv(samples))): [B, T, C], zero on padding."""

    samples: Tensor  # [B, samples, 1]
    frames: Lengths  # of the output
    weight: Tensor  # [C, 1, kernel]
    stride: int
    gain: Tensor
    bias: Tensor
    activation: str
    per_channel: bool = False  # each channel has its own statistics, as in wav2vec 2.0

    def output(self) -> Tensor:
        if is_plain():
            with full_precision(self.samples):  # loud input overflows fp16
                x = conv_plain(self.samples, self.weight, None, self.stride)
            norm = (self.gain, self.bias, self.activation, self.per_channel)
            return norm_act_plain(x, self.frames, *norm)
        y = torch.bmm(*self._folded())
        return y.relu_() if self.activation == "relu" else ACTIVATIONS[self.activation](y)

    def convolved(self, weight: Tensor, stride: int) -> Tensor:
        """conv(output, weight, None, stride)."""
        x = self.samples
        if not uses_cpu_kernels(x) or x.requires_grad or torch.is_autocast_enabled("cpu"):
            return conv(self.output(), weight, None, stride)
        windows, folded = self._folded()
        windows = F.pad(windows, (0, 0, 0, -windows.shape[1] % stride))
        return _TwoLayers.apply(windows, folded, as_taps(weight, stride), self.activation)

    def _folded(self) -> tuple[Tensor, Tensor]:
        """[B, T, kernel + 1] and [B, kernel + 1, C], whose product is the norm's output."""
        windows = self.samples[..., 0].unfold(1, self.weight.shape[2], self.stride)
        # A column of ones carries the shift. Padded rows are all zero, and so is their output.
        windows = self.frames.zero_padding(F.pad(windows, (0, 1), value=1.0))
        wide = windows.double()
        covariance = wide.mT @ wide / self.frames.each.clamp(min=1)[:, None, None]

        filters = self.weight[:, 0].T.double()  # [kernel, C]
        projected = covariance[:, :, :-1] @ filters
        moments = torch.stack([projected[:, -1], (projected[:, :-1] * filters).sum(1)], dim=2)
        moments = moments if self.per_channel else moments.mean(1, keepdim=True)
        mean, inverse_std = mean_and_inverse_std(moments[:, None])  # [B, 1, C or 1]

        # Windows are brought to unit level first, so audio at any scale survives a cast to fp16.
        power = covariance.detach().diagonal(dim1=1, dim2=2)[:, :-1].mean(1)
        level = power.sqrt()[:, None, None] + 1e-4  # [B, 1, 1]
        scale = inverse_std * self.gain
        folded = torch.cat([filters * scale * level, self.bias - mean * scale], dim=1)
        divisor = torch.cat([level.expand(-1, 1, len(filters)), torch.ones_like(level)], dim=2)
        return windows / divisor.to(windows.dtype), folded.to(windows.dtype)


def _blocks(utterances: int, rows: int) -> Iterator[tuple[int, slice]]:
    for utterance in range(utterances):
        for start in range(0, rows, _BLOCK_ROWS):
            yield utterance, slice(start, min(rows, start + _BLOCK_ROWS))


class _TwoLayers(torch.autograd.Function):
    """The convolution of activation(windows @ folded) with taps."""

    @staticmethod
    def forward(ctx: Any, windows: Tensor, folded: Tensor, taps: Tensor, activation: str) -> Tensor:
        ctx.save_for_backward(windows, folded, taps)
        ctx.activation, stride = activation, taps.shape[1] // folded.shape[2]
        y = windows.new_empty(len(windows), windows.shape[1] // stride, taps.shape[2])
        kernel = row_kernel(taps, y.shape[1])
        for row, block in _blocks(*y.shape[:2]):
            inputs = windows[row, block.start * stride : (block.stop + len(taps) - 1) * stride]
            x = inputs @ folded[row]
            x = x.relu_() if activation == "relu" else ACTIVATIONS[activation](x)
            kernel.forward(x.view(-1, taps.shape[1]), out=y[row, block])
        return y

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor, Tensor, None]:
        windows, folded, taps = ctx.saved_tensors
        stride, grad_folded = taps.shape[1] // folded.shape[2], torch.zeros_like(folded)
        kernel, grad = row_kernel(taps, grad.shape[1]), grad.contiguous()
        for row, block in _blocks(*grad.shape[:2]):
            inputs = windows[row, block.start * stride : (block.stop + len(taps) - 1) * stride]
            before = inputs @ folded[row]
            x = before.relu_() if ctx.activation == "relu" else ACTIVATIONS[ctx.activation](before)
            grad_x = kernel.backward(x.view(-1, taps.shape[1]), grad[row, block]).view_as(x)
            activation_backward(ctx.activation, grad_x, before, out=grad_x)
            grad_folded[row].addmm_(inputs.T, grad_x)
        return None, grad_folded, kernel.grad_taps(), None
