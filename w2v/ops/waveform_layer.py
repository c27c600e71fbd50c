"""The encoder's first layer, whose output is the largest tensor in the model.

Its convolution is linear in a few samples, so the norm's statistics follow from their small
covariance matrix, and the norm folds into the weights. What is left is so cheap that a CPU makes
the output in blocks for the second layer, makes it again in backward, and never stores it.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from w2v.ops.backend import is_plain, uses_cpu_kernels
from w2v.ops.conv import conv, conv_plain
from w2v.ops.cpu.int8 import int8_kernels
from w2v.ops.cpu.products import TwoLayers, as_taps, two_layers
from w2v.ops.lengths import Lengths
from w2v.ops.norm import ACTIVATIONS, mean_and_inverse_std, norm_act_plain
from w2v.utils.devices import full_precision

_CHUNKS = 64
_BF16_BITS = -(1 << 16)  # a mask for the upper half of an fp32 number, which is a bf16 number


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
        if is_plain("waveform_layer"):
            with full_precision(self.samples):  # loud input overflows fp16
                x = conv_plain(self.samples, self.weight, None, self.stride)
            norm = (self.gain, self.bias, self.activation, self.per_channel)
            return norm_act_plain(x, self.frames, *norm)
        windows, folded = self._folded()
        if _is_bf16_autocast(windows):
            windows, folded = _in_bf16_parts(windows, folded)
        spare = -windows.shape[2] % 8  # tensor cores want a multiple of 8
        if spare and not uses_cpu_kernels(windows):
            windows = F.pad(windows, (0, spare))
            folded = F.pad(folded, (0, 0, 0, spare))
        y = torch.bmm(windows, folded)
        return y.relu_() if self.activation == "relu" else ACTIVATIONS[self.activation](y)

    def convolved(self, weight: Tensor, stride: int) -> Tensor:
        """conv(self.output(), weight, None, stride), which a CPU computes in blocks."""
        if not runs_in_blocks(self.samples):
            return conv(self.output(), weight, None, stride)
        return _in_blocks(*self._folded(), self.activation, weight, stride)

    def _folded(self) -> tuple[Tensor, Tensor]:
        """[B, T, kernel + 1] and [B, kernel + 1, C], whose product is the norm's output."""
        windows = self.samples[..., 0].unfold(1, self.weight.shape[2], self.stride)
        # A column of ones carries the shift. Padded rows are all zero, and so is their output.
        windows = self.frames.zero_padding(F.pad(windows, (0, 1), value=1.0))
        covariance = _gram(windows) / self.frames.each.clamp(min=1)[:, None, None]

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


def runs_in_blocks(samples: Tensor) -> bool:
    fuses = uses_cpu_kernels(samples) and not (is_plain("waveform_layer") or is_plain("conv"))
    return fuses and not (samples.requires_grad or torch.is_autocast_enabled("cpu"))


def frame_normed_layers(
    samples: Tensor, first: nn.Conv1d, norm: nn.LayerNorm, second: nn.Conv1d
) -> Tensor:
    """second(gelu(norm(first(samples)))) without the second's bias, where `runs_in_blocks`.

    A frame's variance follows from the filters' covariance, so the norm only scales its window.
    """
    windows = samples[..., 0].unfold(1, first.kernel_size[0], first.stride[0])
    filters = first.weight[:, 0].T  # [kernel, C]
    if first.bias is not None:
        windows = F.pad(windows, (0, 1), value=1.0)
        filters = torch.cat([filters, first.bias[None]])
    filters = filters - filters.mean(1, keepdim=True)
    covariance = filters.double() @ filters.double().T / filters.shape[1]
    wide = windows.double()
    variance = (wide @ covariance * wide).sum(2, keepdim=True)
    windows = F.pad(windows * (variance + norm.eps).rsqrt().to(windows.dtype), (0, 1), value=1.0)
    folded = torch.cat([filters * norm.weight, norm.bias[None]]).expand(len(windows), -1, -1)
    return _in_blocks(windows, folded, "gelu", second.weight, second.stride[0])


def _in_blocks(
    windows: Tensor, folded: Tensor, activation: str, weight: Tensor, stride: int
) -> Tensor:
    windows = F.pad(windows, (0, 0, 0, -windows.shape[1] % stride))
    if weight in int8_kernels:
        taps = -(-weight.shape[2] // stride), stride * weight.shape[1], len(weight)
        return two_layers(windows, folded, int8_kernels[weight], taps, activation)
    return TwoLayers.apply(windows, folded, as_taps(weight, stride), activation)


def _is_bf16_autocast(x: Tensor) -> bool:
    kind = "cuda" if x.is_cuda else "cpu"
    is_cast = torch.is_autocast_enabled(kind) and x.dtype == torch.float32
    return is_cast and torch.get_autocast_dtype(kind) == torch.bfloat16


def _in_bf16_parts(windows: Tensor, folded: Tensor) -> tuple[Tensor, Tensor]:
    """[B, T, 3 * kernel + 2] and [B, 3 * kernel + 2, C], whose product keeps about 15 bits of each.

    bf16 alone keeps 8 bits, and that noise buries the faint bands of speech. fp16 would need a loss
    scale for its gradients, and a cast of the whole output. So each factor becomes a high part and
    a low part, and one product sums high * high, high * low and low * high in fp32.
    """
    windows_high, windows_low = _high_and_low(windows)
    folded_high, folded_low = _high_and_low(folded)
    # The windows' last column holds ones, which have no low part.
    return (
        torch.cat([windows_high, windows_high, windows_low[:, :, :-1]], dim=2),
        torch.cat([folded_high, folded_low, folded_high[:, :-1]], dim=1),
    )


def _high_and_low(x: Tensor) -> tuple[Tensor, Tensor]:
    """Two bf16 tensors whose sum is nearly x. The first carries the gradient."""
    # The bits are masked, because the compiler would remove a cast to bf16 and back.
    high = (x.detach().view(torch.int32) & _BF16_BITS).view(torch.float32)
    low = x.detach() - high
    return (x - low).bfloat16(), low.bfloat16()


def _gram(windows: Tensor) -> Tensor:
    """[B, T, n] to [B, n, n] in float64."""
    if uses_cpu_kernels(windows) or torch.compiler.is_compiling():
        wide = windows.double()
        return wide.mT @ wide
    # A GPU would give each row's small result to one thread block, so time is cut into chunks.
    wide = F.pad(windows, (0, 0, 0, -windows.shape[1] % _CHUNKS)).double()
    wide = wide.unflatten(1, (_CHUNKS, wide.shape[1] // _CHUNKS))
    return (wide.mT @ wide).sum(1)
