"""Dynamic time warping: the mean cost along the cheapest path through a table of costs.

A path goes from the first cell to the last by steps right, down and diagonally. Where paths cost
the same, a cell is reached by the diagonal step, or else by the shorter path.
"""

import itertools
import math

import torch
import torch.nn.functional as F
from torch import Tensor

# One integer describes a path, so that one `minimum` chooses between two. From the top, its bits
# hold the path's cost, whether its last step was straight, and its number of cells.
_STRAIGHT = 1 << 16
_COST_SHIFT = 17
_COST_SCALE = 1 << 24
_UNREACHABLE = 1 << 62


def dtw(costs: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """[N] for N tables of costs [T, U, N], from 0 to 1. Table n is rows[n] by columns[n]."""
    height, width, count = costs.shape
    paths = (costs * _COST_SCALE).long().bitwise_left_shift_(_COST_SHIFT).add_(1)
    paths = F.pad(paths, (0, 0, 1, 0, 1, 0), value=_UNREACHABLE)
    paths[0, 0] = 0
    # The cells of an anti-diagonal do not depend on each other, and lie `width` apart.
    cells = paths.flatten(0, 1)
    for diagonal in range(2, height + width + 1):
        start = max(1, diagonal - width) * width + diagonal
        stop = min(height, diagonal - 1) * width + diagonal + 1
        here, left, above, corner = (
            cells[start - back : stop - back : width] for back in (0, 1, width + 1, width + 2)
        )
        best = torch.minimum(left, above).add_(_STRAIGHT).clamp_(max=corner)
        here += best.bitwise_and_(~_STRAIGHT)
    ends = paths[rows, columns, torch.arange(count, device=costs.device)]
    return (ends >> _COST_SHIFT) / (ends % _STRAIGHT) / _COST_SCALE


def dtw_plain(costs: Tensor) -> float:
    """The reference, for one table [T, U]."""
    height, width = costs.shape
    paths = {(-1, -1): (0.0, 0)}  # to each cell, the least total and that path's length
    for i, j in itertools.product(range(height), range(width)):
        corner, left, above = (
            paths.get(cell, (math.inf, 0)) for cell in ((i - 1, j - 1), (i, j - 1), (i - 1, j))
        )
        straight = min(left, above)
        total, length = corner if corner[0] <= straight[0] else straight
        paths[i, j] = total + float(costs[i, j]), length + 1
    return paths[i, j][0] / paths[i, j][1]
