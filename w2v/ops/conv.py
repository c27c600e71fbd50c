"""Convolution over time on [B, T, C], and the rule that picks its kernel."""

import torch
import torch.nn.functional as F
from torch import Tensor

from w2v.ops.backend import is_plain, uses_cpu_kernels
from w2v.ops.cpu.products import conv_as_products


def conv(x: Tensor, weight: Tensor, bias: Tensor | None, stride: int) -> Tensor:
    """Convolve x [B, T, C] with weight [C', C, kernel], without padding.

    The result may have extra frames after the last whole window. They hold finite junk, which
    lengths mark as padding. When T is a multiple of `stride`, no kernel copies x.
    """
    if is_plain("conv"):
        return conv_plain(x, weight, bias, stride)
    if uses_cpu_kernels(x):
        return conv_as_products(x, weight, bias, stride)
    return conv_channels_last(x, weight, bias, stride)


def conv_plain(x: Tensor, weight: Tensor, bias: Tensor | None, stride: int) -> Tensor:
    return F.conv1d(x.mT, weight, bias, stride).mT


def conv_channels_last(x: Tensor, weight: Tensor, bias: Tensor | None, stride: int) -> Tensor:
    """[B, T, C] is an NHWC image of height 1, the layout that cuDNN's tensor-core kernels want."""
    image = x.unsqueeze(1).permute(0, 3, 1, 2)
    kernel = weight.unsqueeze(2).contiguous(memory_format=torch.channels_last)
    return F.conv2d(image, kernel, bias, (1, stride)).permute(0, 2, 3, 1).squeeze(1)
