"""Convolution as a few shifted matrix products, without im2col.

An encoder's first two layers also run here together, in blocks, so that the first layer's large
output is never stored.
"""

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from w2v.ops.cpu.int8 import int8_kernels
from w2v.ops.cpu.tiled_conv import MIN_ROWS, TiledProducts, pays_off
from w2v.ops.norm import ACTIVATIONS, activation_backward

Kernels = dict[Tensor, "ShiftedProducts | TiledProducts"]  # by weight
_kernels: ContextVar[Kernels | None] = ContextVar("kernels", default=None)
_BLOCK_ROWS = 2688  # this many outputs of the second layer are whole tiles, and stay in cache


@contextmanager
def reusing(kernels: Kernels) -> Iterator[None]:
    """For inference with fixed weights: their rearranged copies are kept in `kernels`."""
    token = _kernels.set(kernels)
    try:
        yield
    finally:
        _kernels.reset(token)


def conv_as_products(x: Tensor, weight: Tensor, bias: Tensor | None, stride: int) -> Tensor:
    """Join every `stride` frames into one row, and the whole batch into one sequence of rows.

    What is left is a stride-1 convolution of a matrix with few taps: two if kernel = 2 * stride.
    """
    if torch.is_autocast_enabled("cpu"):
        x = x.to(torch.get_autocast_dtype("cpu"))
    if x.shape[1] % stride:
        x = F.pad(x, (0, 0, 0, -x.shape[1] % stride))
    batch = len(x)
    frames = x.shape[1] // stride
    width = stride * x.shape[2]
    rows = x.reshape(batch * frames, width)
    kernels = _kernels.get()
    if weight in int8_kernels:
        y = int8_kernels[weight].forward(rows.contiguous(), rows.new_empty(len(rows), len(weight)))
    elif kernels is None or len(rows) < MIN_ROWS:  # short input does not suit a kept kernel
        y = _RowConv.apply(rows, as_taps(weight.to(x.dtype), stride))
    else:
        if weight not in kernels:
            kernels[weight] = row_kernel(as_taps(weight.to(x.dtype), stride), len(rows))
        y = kernels[weight].forward(rows.contiguous(), rows.new_empty(len(rows), len(weight)))
    y = y if bias is None else y.add_(bias)
    return y.view(batch, frames, len(weight))


def as_taps(weight: Tensor, stride: int) -> Tensor:
    """[C', C, kernel] as [taps, stride * C, C']."""
    if weight.shape[2] % stride:
        weight = F.pad(weight, (0, -weight.shape[2] % stride))
    # A matrix is transposed far faster than three axes are permuted.
    flat = weight.flatten(1).T.contiguous().view(weight.shape[1], -1, len(weight))
    return flat.transpose(0, 1).reshape(-1, stride * weight.shape[1], len(weight)).contiguous()


class ShiftedProducts:
    """y[r] = sum over j of rows[r + j] @ taps[j]. Rows past the end count as zero."""

    def __init__(self, taps: Tensor) -> None:
        self.taps = taps

    def forward(self, rows: Tensor, out: Tensor) -> Tensor:
        """`out` may have fewer rows than `rows`."""
        torch.mm(rows[: len(out)], self.taps[0], out=out)
        for shift in range(1, len(self.taps)):
            shifted = rows[shift : shift + len(out)]
            out[: len(shifted)].addmm_(shifted, self.taps[shift])
        return out

    def backward(self, rows: Tensor, grad: Tensor) -> Tensor:
        """Returns the gradient of `rows`, and adds to the gradient that `grad_taps` returns."""
        grad_rows = rows.new_empty(rows.shape)
        torch.mm(grad, self.taps[0].T, out=grad_rows[: len(grad)])
        grad_rows[len(grad) :] = 0
        for shift, total in enumerate(self._grad_taps):
            shifted = rows[shift : shift + len(grad)]
            total.addmm_(shifted.T, grad[: len(shifted)])
            if shift:
                target = grad_rows[shift : shift + len(grad)]
                target.addmm_(grad[: len(shifted)], self.taps[shift].T)
        return grad_rows

    def grad_taps(self) -> Tensor:
        return self._grad_taps

    @functools.cached_property
    def _grad_taps(self) -> Tensor:
        return torch.zeros_like(self.taps)


def row_kernel(taps: Tensor, rows: int) -> ShiftedProducts | TiledProducts:
    return TiledProducts(taps) if pays_off(taps, rows) else ShiftedProducts(taps)


class _RowConv(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, taps: Tensor) -> Tensor:
        ctx.save_for_backward(rows, taps)
        y = rows.new_empty(len(rows), taps.shape[2])
        return row_kernel(taps, len(rows)).forward(rows.contiguous(), y)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        rows, taps = ctx.saved_tensors
        kernel = row_kernel(taps, len(rows))
        return kernel.backward(rows.contiguous(), grad.contiguous()), kernel.grad_taps()


def _row_blocks(utterances: int, rows: int) -> Iterator[tuple[int, slice]]:
    for utterance in range(utterances):
        for start in range(0, rows, _BLOCK_ROWS):
            yield utterance, slice(start, min(rows, start + _BLOCK_ROWS))


def two_layers(
    windows: Tensor, folded: Tensor, kernel: Any, taps: Sequence[int], activation: str
) -> Tensor:
    """`taps` is the shape that `as_taps` gives the second layer's weight."""
    count, width, outputs = taps
    stride = width // folded.shape[2]
    y = windows.new_empty(len(windows), windows.shape[1] // stride, outputs)
    for row, block in _row_blocks(*y.shape[:2]):
        x = windows[row, block.start * stride : (block.stop + count - 1) * stride] @ folded[row]
        x = x.relu_() if activation == "relu" else ACTIVATIONS[activation](x)
        kernel.forward(x.view(-1, width), out=y[row, block])
    return y


class TwoLayers(torch.autograd.Function):
    """The convolution of activation(windows @ folded) with taps."""

    @staticmethod
    def forward(ctx: Any, windows: Tensor, folded: Tensor, taps: Tensor, activation: str) -> Tensor:
        ctx.save_for_backward(windows, folded, taps)
        ctx.activation = activation
        kernel = row_kernel(taps, windows.shape[1] * folded.shape[2] // taps.shape[1])
        return two_layers(windows, folded, kernel, taps.shape, activation)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor, Tensor, None]:
        windows, folded, taps = ctx.saved_tensors
        stride = taps.shape[1] // folded.shape[2]
        grad_folded = torch.zeros_like(folded)
        grad_windows = torch.zeros_like(windows) if ctx.needs_input_grad[0] else None
        kernel = row_kernel(taps, grad.shape[1])
        grad = grad.contiguous()
        for row, block in _row_blocks(*grad.shape[:2]):
            span = slice(block.start * stride, (block.stop + len(taps) - 1) * stride)
            inputs = windows[row, span]
            before = inputs @ folded[row]
            x = before.relu_() if ctx.activation == "relu" else ACTIVATIONS[ctx.activation](before)
            grad_x = kernel.backward(x.view(-1, taps.shape[1]), grad[row, block]).view_as(x)
            activation_backward(ctx.activation, grad_x, before, out=grad_x)
            grad_folded[row].addmm_(inputs.T, grad_x)
            if grad_windows is not None:
                grad_windows[row, span].addmm_(grad_x, folded[row].T)
        return grad_windows, grad_folded, kernel.grad_taps(), None
