"""Convolution over time on [B, T, C], and the rule that picks its kernel."""

import torch
import torch.nn.functional as F
from torch import Tensor

from w2v.ops.backend import is_plain, uses_cpu_kernels
from w2v.ops.cpu.products import conv_as_products
from w2v.ops.cpu.tiled_conv import MIN_ROWS, tiled_grouped_conv

_TILED_KERNELS = range(19, 257)  # the tiles' transforms grow with the square of the kernel


def conv(x: Tensor, weight: Tensor, bias: Tensor | None, stride: int) -> Tensor:
    """Convolve x [B, T, C] with weight [C', C, kernel], without padding.

    The result may have extra frames after the last whole window. Their values are finite, and
    the lengths mark them as padding. When T is a multiple of `stride`, no kernel copies x.
    """
    if is_plain("conv"):
        return conv_plain(x, weight, bias, stride)
    if uses_cpu_kernels(x):
        return conv_as_products(x, weight, bias, stride)
    return conv_channels_last(x, weight, bias, stride)


def conv_plain(x: Tensor, weight: Tensor, bias: Tensor | None, stride: int) -> Tensor:
    return F.conv1d(x.mT, weight, bias, stride).mT


def grouped_conv(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """[B, T, C] to [B, T, C'], with a centred weight [C', C / groups, kernel]."""
    padding, groups = weight.shape[2] // 2, x.shape[2] // weight.shape[1]
    if is_plain("conv") or not uses_cpu_kernels(x):
        y = F.conv1d(x.mT, weight, bias, padding=padding, groups=groups).mT
    elif _pays_in_tiles(x, weight):
        y = tiled_grouped_conv(x, weight)
        y = y if bias is None else y + bias
    else:  # oneDNN is up to twice as fast this way
        y = conv_channels_last(x, weight, bias, 1, padding, groups)
    return y[:, : x.shape[1]]  # an even kernel gives one frame too many


def _pays_in_tiles(x: Tensor, weight: Tensor) -> bool:
    """Most of the gain is in backward, and only many frames repay the weight's transform."""
    is_full_precision = x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    is_large = weight.shape[2] in _TILED_KERNELS and x.shape[0] * x.shape[1] >= MIN_ROWS
    keeps_width = len(weight) == x.shape[2]
    return torch.is_grad_enabled() and is_full_precision and is_large and keeps_width


def conv_channels_last(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: int, padding: int = 0, groups: int = 1
) -> Tensor:
    """[B, T, C] is an NHWC image of height 1, the layout that cuDNN's tensor-core kernels want."""
    image = x.unsqueeze(1).permute(0, 3, 1, 2)
    kernel = weight.unsqueeze(2).contiguous(memory_format=torch.channels_last)
    y = F.conv2d(image, kernel, bias, (1, stride), (0, padding), groups=groups)
    return y.permute(0, 2, 3, 1).squeeze(1)
