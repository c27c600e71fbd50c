"""Convolution with fewer multiplications, for wide fp32 layers on a CPU.

Rows are cut into overlapping tiles. A small matrix turns each tile into P points, each point takes
one large product with the transformed weights, and another small matrix turns the points into
outputs. Winograd's points suit short kernels; the DFT's stay accurate for long ones.
"""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from w2v.ops.cpu.tuning import strided_products

MIN_ROWS = 1024
_WINOGRAD_POINTS = (0.0, 1.0, -1.0, 2.0, -2.0, 0.5, -0.5)  # and infinity
_WINOGRAD_MAX_TAPS = 4
_DFT_SIZE = 32
_TILES_PER_BLOCK = 384  # enough for an efficient product; bounds the scratch memory
_GROUPED_TILES = 128  # the points of more would not stay in cache
_MIXED_COLUMNS = 2048


class Transforms(NamedTuple):
    inputs: Tensor  # [P, tile]
    taps: Tensor  # [P, taps]
    outputs: Tensor  # [hop, P], where hop = tile - taps + 1


def pays_off(taps: Tensor, rows: int) -> bool:
    """Transforms cost memory traffic, which only wide layers and long inputs repay."""
    count, width, out_width = taps.shape
    return (
        taps.dtype == torch.float32
        and 2 <= count <= _DFT_SIZE // 2
        and min(width, out_width) * count >= 512
        and rows >= MIN_ROWS
    )


@functools.cache
def _transforms(taps: int, dtype: torch.dtype, dft_size: int = _DFT_SIZE) -> Transforms:
    with torch.inference_mode(False):  # the cache outlives the caller's mode
        exact = _winograd(taps) if taps <= _WINOGRAD_MAX_TAPS else _dft(taps, dft_size)
        return Transforms(*(matrix.to(dtype).contiguous() for matrix in exact))


def _winograd(taps: int) -> Transforms:
    """Multiplying polynomials by evaluation and interpolation, transposed."""
    tile = len(_WINOGRAD_POINTS) + 1

    def evaluate(terms: int) -> Tensor:  # [P, terms]
        finite = torch.tensor(_WINOGRAD_POINTS).double()[:, None] ** torch.arange(terms)
        return torch.cat([finite, torch.eye(terms).double()[-1:]])

    return Transforms(evaluate(tile).inverse().T, evaluate(taps), evaluate(tile - taps + 1).T)


def _dft(taps: int, size: int) -> Transforms:
    """Overlap-save, with each complex product done as three real ones."""
    time = torch.arange(size).double()
    points = [(wave, wave, wave) for wave in (time**0, (-1) ** time)]  # the two real bins
    for frequency in range(1, size // 2):
        angle = 2 * math.pi * frequency * time / size
        cos, sin = angle.cos(), angle.sin()
        points += [
            (cos - sin, cos, 2 * (cos - sin)),
            (cos, sin - cos, -2 * sin),
            (-sin, cos + sin, -2 * cos),
        ]
    inputs, weights, outputs = (torch.stack(part) for part in zip(*points, strict=True))
    return Transforms(inputs, weights[:, :taps], outputs.T[: size - taps + 1] / size)


def _blocks(rows: int, hop: int) -> Iterator[tuple[int, int]]:
    """(first row, tiles) for blocks of about equal size."""
    tiles = math.ceil(rows / hop)
    per_block = math.ceil(tiles / math.ceil(tiles / _TILES_PER_BLOCK))
    for first in range(0, tiles, per_block):
        yield first * hop, min(per_block, tiles - first)


def _to_points(matrix: Tensor, rows: Tensor, start: int, tiles: int, hop: int) -> Tensor:
    """[tiles, P, C]: `matrix` [P, tile] applied to the tiles from row `start` on."""
    size = matrix.shape[1]
    rows = rows[start:]
    points = rows.new_empty(tiles, len(matrix), rows.shape[1])
    whole = min(tiles, max(0, (len(rows) - size) // hop + 1))
    if whole:
        _transform(matrix, rows.unfold(0, size, hop)[:whole].mT, points[:whole])
    if whole < tiles:  # only the tiles that run past the end are copied
        rest = rows[whole * hop :]
        rest = F.pad(rest, (0, 0, 0, (tiles - whole - 1) * hop + size - len(rest)))
        _transform(matrix, rest.unfold(0, size, hop).mT, points[whole:])
    return points


def _transform(matrix: Tensor, tiles: Tensor, out: Tensor | None = None) -> Tensor:
    """[tiles, m, C]: `matrix` [m, n] applied to each of tiles [tiles, n, C]."""
    with strided_products():
        return torch.bmm(matrix.expand(len(tiles), -1, -1), tiles, out=out)


def _per_point(points: Tensor, weights: Tensor) -> Tensor:
    """[tiles, P, C] times [P, C, C']."""
    out = points.new_empty(*points.shape[:2], weights.shape[2])
    for point, weight in enumerate(weights):
        torch.mm(points[:, point], weight, out=out[:, point])
    return out


def _mix(matrix: Tensor, weights: Tensor) -> Tensor:
    """[m, n] times [n, C, C']. One product of that width would take four times as long."""
    mixed = weights.new_empty(len(matrix), *weights.shape[1:])
    sources, targets = (x.flatten(1).split(_MIXED_COLUMNS, dim=1) for x in (weights, mixed))
    with strided_products():
        for source, target in zip(sources, targets, strict=True):
            torch.mm(matrix, source, out=target)
    return mixed


def tiled_grouped_conv(x: Tensor, weight: Tensor) -> Tensor:
    """[B, T, C] to the same shape, with a long centred weight [C, C / groups, kernel]."""
    rows, frames, channels = x.shape
    _, width, kernel = weight.shape
    inputs, taps, outputs = _transforms(kernel, x.dtype, 2 * kernel)
    hop = len(outputs)
    count = math.ceil(frames / hop)
    if rows > 1 and rows * count > _GROUPED_TILES:
        return torch.cat([tiled_grouped_conv(half, weight) for half in x.chunk(2)])
    x = F.pad(x, (0, 0, kernel // 2, (count + 1) * hop - frames - kernel // 2))
    hops = x.reshape(rows, count + 1, hop, -1, width).permute(2, 3, 0, 1, 4)
    # A tile is one hop and the start of the next. `unfold` gives the same, with a slow backward.
    tiles = torch.cat([hops[:, :, :, :-1], hops[: kernel - 1, :, :, 1:]])  # [tile, G, B, N, width]
    points = inputs @ tiles.flatten(1)
    weights = taps @ weight.flatten(0, 1).T
    with strided_products():
        products = points.view(-1, rows * count, width) @ weights.view(-1, width, width).mT
    y = (outputs @ products.view(len(inputs), -1)).view(hop, -1, rows, count, width)
    return y.permute(2, 3, 0, 1, 4).reshape(rows, count * hop, channels)[:, :frames]


class TiledProducts:
    """Computes what `products.ShiftedProducts` does, in tiles.

    Backward transforms its inputs again, which costs less than the memory to keep them.
    """

    def __init__(self, taps: Tensor) -> None:
        self.transforms = _transforms(len(taps), taps.dtype)
        self.hop = len(self.transforms.outputs)
        self.overlap = len(taps) - 1
        self.weights = _mix(self.transforms.taps, taps)  # [P, C, C']

    def forward(self, rows: Tensor, out: Tensor) -> Tensor:
        inputs, _, outputs = self.transforms
        for start, tiles in _blocks(len(out), self.hop):
            points = _per_point(_to_points(inputs, rows, start, tiles, self.hop), self.weights)
            block = out[start : start + tiles * self.hop]
            whole, rest = divmod(len(block), self.hop)
            whole_tiles = block[: whole * self.hop].unflatten(0, (whole, self.hop))
            _transform(outputs, points[:whole], whole_tiles)
            if rest:
                torch.mm(outputs[:rest], points[whole], out=block[-rest:])
        return out

    def backward(self, rows: Tensor, grad: Tensor) -> Tensor:
        inputs, _, outputs = self.transforms
        hop = self.hop
        overlap = self.overlap
        grad_rows = rows.new_empty(len(grad) + hop + overlap, rows.shape[1])
        carried = rows.new_zeros(overlap, rows.shape[1])  # what the tile before adds to this one
        for start, tiles in _blocks(len(grad), hop):
            grad_points = _to_points(outputs.T, grad, start, tiles, hop)
            points = _to_points(inputs, rows, start, tiles, hop)
            for point, total in enumerate(self._grad_weights):
                total.addmm_(points[:, point].T, grad_points[:, point])
            grad_inputs = _per_point(grad_points, self.weights.mT)
            block = grad_rows[start : start + tiles * hop].view(tiles, hop, -1)
            _transform(inputs.T[:hop], grad_inputs, block)
            spill = _transform(inputs.T[hop:], grad_inputs)  # [tiles, overlap, C]
            block[0, :overlap] += carried
            block[1:, :overlap] += spill[:-1]
            carried = spill[-1]
        grad_rows[start + tiles * hop :][:overlap] = carried
        return grad_rows[: len(rows)]

    def grad_taps(self) -> Tensor:
        return _mix(self.transforms.taps.T, self._grad_weights)

    @functools.cached_property
    def _grad_weights(self) -> Tensor:
        return torch.zeros_like(self.weights)
