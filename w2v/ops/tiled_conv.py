"""Convolution with fewer multiplications, for wide fp32 layers on a CPU.

Rows are cut into overlapping tiles. A small matrix turns each tile into P points, each point takes
one large product with the transformed weights, and another small matrix turns the points into
outputs. Winograd's points suit short kernels; the DFT's stay accurate for long ones.
"""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

_WINOGRAD_POINTS = (0.0, 1.0, -1.0, 2.0, -2.0, 0.5, -0.5)  # and infinity
_WINOGRAD_MAX_TAPS = 4
_DFT_SIZE = 32
_TILES_PER_BLOCK = 768  # enough for an efficient product; bounds the scratch memory


class Transforms(NamedTuple):
    inputs: Tensor  # [P, tile]
    taps: Tensor  # [P, taps]
    outputs: Tensor  # [hop, P], where hop = tile - taps + 1


def pays_off(rows: Tensor, taps: Tensor) -> bool:
    """Transforms cost memory traffic, which only wide layers and long inputs repay."""
    count, width, out_width = taps.shape
    return (
        rows.dtype == torch.float32
        and 2 <= count <= _DFT_SIZE // 2
        and min(width, out_width) * count >= 512
        and len(rows) >= 1024
    )


def tiled_conv(rows: Tensor, taps: Tensor) -> Tensor:
    """y[r] = sum over j of rows[r + j] @ taps[j], for rows [R, C] and taps [taps, C, C']."""
    return _TiledConv.apply(rows.contiguous(), taps)


@functools.cache
def _transforms(taps: int, dtype: torch.dtype) -> Transforms:
    with torch.inference_mode(False):  # the cache outlives the caller's mode
        exact = _winograd(taps) if taps <= _WINOGRAD_MAX_TAPS else _dft(taps)
        return Transforms(*(matrix.to(dtype).contiguous() for matrix in exact))


def _winograd(taps: int) -> Transforms:
    """Multiplying polynomials by evaluation and interpolation, transposed."""
    tile = len(_WINOGRAD_POINTS) + 1

    def evaluate(terms: int) -> Tensor:  # [P, terms]
        finite = torch.tensor(_WINOGRAD_POINTS).double()[:, None] ** torch.arange(terms)
        return torch.cat([finite, torch.eye(terms).double()[-1:]])

    return Transforms(evaluate(tile).inverse().T, evaluate(taps), evaluate(tile - taps + 1).T)


def _dft(taps: int) -> Transforms:
    """Overlap-save, with each complex product done as three real ones."""
    time = torch.arange(_DFT_SIZE).double()
    points = [(wave, wave, wave) for wave in (time**0, (-1) ** time)]  # the two real bins
    for frequency in range(1, _DFT_SIZE // 2):
        angle = 2 * math.pi * frequency * time / _DFT_SIZE
        cos, sin = angle.cos(), angle.sin()
        points += [
            (cos - sin, cos, 2 * (cos - sin)),
            (cos, sin - cos, -2 * sin),
            (-sin, cos + sin, -2 * cos),
        ]
    inputs, weights, outputs = (torch.stack(part) for part in zip(*points, strict=True))
    return Transforms(inputs, weights[:, :taps], outputs.T[: _DFT_SIZE - taps + 1] / _DFT_SIZE)


def _blocks(rows: int, hop: int) -> Iterator[tuple[int, int]]:
    """(first row, tiles) for blocks of about equal size."""
    tiles = math.ceil(rows / hop)
    per_block = math.ceil(tiles / math.ceil(tiles / _TILES_PER_BLOCK))
    for first in range(0, tiles, per_block):
        yield first * hop, min(per_block, tiles - first)


def _to_points(matrix: Tensor, rows: Tensor, start: int, tiles: int, hop: int) -> Tensor:
    """[P, tiles, C]: `matrix` [P, tile] applied to the tiles from row `start` on."""
    needed = (tiles - 1) * hop + matrix.shape[1]
    block = rows[start : start + needed]
    if len(block) < needed:
        block = F.pad(block, (0, 0, 0, needed - len(block)))
    windows = block.unfold(0, matrix.shape[1], hop).mT  # [tiles, tile, C]
    return torch.bmm(matrix.expand(tiles, -1, -1), windows).transpose(0, 1)


def _from_points(matrix: Tensor, points: Tensor, out: Tensor | None = None) -> Tensor:
    """[tiles, n, C]: `matrix` [n, P] applied to points [P, tiles, C]."""
    return torch.bmm(matrix.expand(points.shape[1], -1, -1), points.transpose(0, 1), out=out)


def _mix(matrix: Tensor, weights: Tensor) -> Tensor:
    return (matrix @ weights.flatten(1)).unflatten(1, weights.shape[1:])


class _TiledConv(torch.autograd.Function):
    """Backward transforms its inputs again, which costs less than the memory to keep them."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, taps: Tensor) -> Tensor:
        ctx.save_for_backward(rows, taps)
        transforms = _transforms(len(taps), rows.dtype)
        hop = len(transforms.outputs)
        weights = _mix(transforms.taps, taps)  # [P, C, C']
        y = rows.new_empty(len(rows) + hop, taps.shape[2])
        for start, tiles in _blocks(len(rows), hop):
            points = torch.bmm(_to_points(transforms.inputs, rows, start, tiles, hop), weights)
            block = y[start : start + tiles * hop].view(tiles, hop, -1)
            _from_points(transforms.outputs, points, out=block)
        return y.resize_(len(rows), taps.shape[2])

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        rows, taps = ctx.saved_tensors
        transforms = _transforms(len(taps), rows.dtype)
        hop, overlap = len(transforms.outputs), len(taps) - 1
        weights = _mix(transforms.taps, taps)
        grad, grad_weights = grad.contiguous(), torch.zeros_like(weights)
        grad_rows = rows.new_empty(len(rows) + hop, rows.shape[1])
        carried = rows.new_zeros(overlap, rows.shape[1])  # what the tile before adds to this one
        for start, tiles in _blocks(len(rows), hop):
            grad_points = _to_points(transforms.outputs.T, grad, start, tiles, hop)
            points = _to_points(transforms.inputs, rows, start, tiles, hop)
            grad_weights.baddbmm_(points.mT, grad_points)
            grad_inputs = torch.bmm(grad_points, weights.mT)
            block = grad_rows[start : start + tiles * hop].view(tiles, hop, -1)
            _from_points(transforms.inputs.T[:hop], grad_inputs, out=block)
            spill = _from_points(transforms.inputs.T[hop:], grad_inputs)  # [tiles, overlap, C]
            block[0, :overlap] += carried
            block[1:, :overlap] += spill[:-1]
            carried = spill[-1]
        return grad_rows[: len(rows)], _mix(transforms.taps.T, grad_weights)
