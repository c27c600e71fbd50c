"""Convolution over time on [B, T, C], and the rule that picks its form."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from w2v.ops.forms import is_cpu_form, is_plain
from w2v.ops.tiled_conv import pays_off, tiled_conv


def conv(x: Tensor, weight: Tensor, bias: Tensor | None, stride: int) -> Tensor:
    """Convolve x [B, T, C] with weight [C', C, kernel], without padding.

    The result may have extra frames after the last whole window. They hold finite junk, which
    lengths mark as padding. When T is a multiple of `stride`, no form copies x.
    """
    if is_plain():
        return conv_plain(x, weight, bias, stride)
    if is_cpu_form(x):
        return conv_as_products(x, weight, bias, stride)
    return conv_channels_last(x, weight, bias, stride)


def conv_plain(x: Tensor, weight: Tensor, bias: Tensor | None, stride: int) -> Tensor:
    return F.conv1d(x.mT, weight, bias, stride).mT


def conv_channels_last(x: Tensor, weight: Tensor, bias: Tensor | None, stride: int) -> Tensor:
    """[B, T, C] is an NHWC image of height 1, the layout that cuDNN's tensor-core kernels want."""
    image = x.unsqueeze(1).permute(0, 3, 1, 2)
    kernel = weight.unsqueeze(2).contiguous(memory_format=torch.channels_last)
    return F.conv2d(image, kernel, bias, (1, stride)).permute(0, 2, 3, 1).squeeze(1)


def conv_as_products(x: Tensor, weight: Tensor, bias: Tensor | None, stride: int) -> Tensor:
    """Join every `stride` frames into one row, and the whole batch into one sequence of rows.

    What is left is a stride-1 convolution of a matrix with few taps: two if kernel = 2 * stride.
    """
    if torch.is_autocast_enabled("cpu"):
        dtype = torch.get_autocast_dtype("cpu")
        x, weight = x.to(dtype), weight.to(dtype)
    if x.shape[1] % stride:
        x = F.pad(x, (0, 0, 0, -x.shape[1] % stride))
    if weight.shape[2] % stride:
        weight = F.pad(weight, (0, -weight.shape[2] % stride))
    batch, frames, width = len(x), x.shape[1] // stride, stride * x.shape[2]
    rows = x.reshape(batch * frames, width)
    taps = weight.permute(2, 1, 0).reshape(-1, width, len(weight)).contiguous()
    y = tiled_conv(rows, taps) if pays_off(rows, taps) else _ShiftedProducts.apply(rows, taps)
    y = y if bias is None else y.add_(bias)
    return y.view(batch, frames, len(weight))


class _ShiftedProducts(torch.autograd.Function):
    """y[r] = sum over j of rows[r + j] @ taps[j], accumulated in place."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, taps: Tensor) -> Tensor:
        ctx.save_for_backward(rows, taps)
        y = rows @ taps[0]
        for shift in range(1, len(taps)):
            y[:-shift].addmm_(rows[shift:], taps[shift])
        return y

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        rows, taps = ctx.saved_tensors
        grad = grad.contiguous()
        grad_rows, grad_taps = grad @ taps[0].T, [rows.T @ grad]
        for shift in range(1, len(taps)):
            grad_rows[shift:].addmm_(grad[:-shift], taps[shift].T)
            grad_taps.append(rows[shift:].T @ grad[:-shift])
        return grad_rows, torch.stack(grad_taps)
