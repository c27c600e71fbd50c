"""The first two layers in blocks, so that the first one's output is never stored."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from w2v.ops.cpu.products import row_kernel
from w2v.ops.norm import ACTIVATIONS, activation_backward

_BLOCK_ROWS = 2688  # of the second layer's output: whole tiles, and few enough to stay in cache


def _blocks(utterances: int, rows: int) -> Iterator[tuple[int, slice]]:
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
    for row, block in _blocks(*y.shape[:2]):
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
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor, Tensor, None]:
        windows, folded, taps = ctx.saved_tensors
        stride = taps.shape[1] // folded.shape[2]
        grad_folded = torch.zeros_like(folded)
        kernel = row_kernel(taps, grad.shape[1])
        grad = grad.contiguous()
        for row, block in _blocks(*grad.shape[:2]):
            inputs = windows[row, block.start * stride : (block.stop + len(taps) - 1) * stride]
            before = inputs @ folded[row]
            x = before.relu_() if ctx.activation == "relu" else ACTIVATIONS[ctx.activation](before)
            grad_x = kernel.backward(x.view(-1, taps.shape[1]), grad[row, block]).view_as(x)
            activation_backward(ctx.activation, grad_x, before, out=grad_x)
            grad_folded[row].addmm_(inputs.T, grad_x)
        return None, grad_folded, kernel.grad_taps(), None
