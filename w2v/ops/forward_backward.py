"""Sums over all paths through a graph, whose gradient is the occupancy of each pdf.

Scores are [B, T, pdfs]. Both recursions run without autograd and in fp32 or more. The backward
one is the forward one on the reversed graph and each row's reversed frames, so no frame is masked.
"""

import functools
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from w2v.utils.devices import full_precision

_NEVER = -1e30  # stands for log(0), because a difference of two infinities is NaN
_DENSE_UP_TO = 64  # for graphs with this many states, a dense matrix beats a sparse one
_RESCALE_EVERY = 8  # frames


@dataclass
class Graph:
    """A path visits one state a frame, which emits its pdf. Weights are natural logs."""

    pdfs: np.ndarray  # [S]
    first: np.ndarray  # [S]: the weight of starting there, or -inf
    last: np.ndarray  # [S]: the weight of ending there, or -inf
    sources: np.ndarray  # [arcs]
    targets: np.ndarray
    weights: np.ndarray


def each_log_total(
    scores: Tensor, lengths: Tensor, graphs: Sequence[Graph]
) -> tuple[Tensor, Tensor]:
    """The log totals [B] and the occupancies [B, T, pdfs], with a small graph for each row.

    It works in logs, because a transcript's graph can force a path far below the likeliest states.
    A row with no path of its length has a total of -inf and no gradient.
    """
    states = max(len(graph.pdfs) for graph in graphs)
    pdfs = np.stack([np.resize(graph.pdfs, states) for graph in graphs])
    on_device = [_to(scores, table) for table in (pdfs, *_tables(graphs, states))]
    return _PathSum.apply(scores, lambda x: _in_logs(x, lengths, *on_device))


class SharedGraph:
    """One large graph for every row, in probability space, where a frame is one matrix product.

    With a `leak`, between any two frames that share of the mass may also jump to wherever paths
    usually are. That keeps every state reachable, so nothing underflows.
    """

    def __init__(self, graph: Graph, leak: float = 0.0) -> None:
        self.graph = graph
        self.leak = leak
        self._constants: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}

    def log_total(self, scores: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """Like `each_log_total`. The scores of a frame should span less than about 60."""
        return _PathSum.apply(scores, lambda x: self._in_probabilities(x, lengths))

    def usual_states(self) -> np.ndarray:
        """[S]: where a path is, on average over its first 100 frames."""
        graph = self.graph
        states = len(graph.pdfs)
        mass = np.exp(graph.first)
        total = np.zeros(states)
        weights = np.exp(graph.weights)
        for _ in range(100):
            mass = mass / max(mass.sum(), 1e-300)
            total += mass
            along_arcs = mass[graph.sources] * weights
            mass = np.bincount(graph.targets, along_arcs, states)
        return total / total.sum()

    def _constants_for(self, x: Tensor) -> list[Tensor]:
        if (x.device, x.dtype) not in self._constants:
            graph = self.graph
            jump = self.leak * self.usual_states()
            ones = np.ones_like(jump)
            starts = np.exp([graph.first, graph.last])
            self._constants[x.device, x.dtype] = [
                _both_ways(graph, leaks_from=(ones, jump), dtype=x.dtype).to(x.device),
                _to(x, np.stack([jump, ones])[..., None]),  # where the leak goes, each way
                _to(x, starts[..., None]),
                _to(x, graph.pdfs),
            ]
        return self._constants[x.device, x.dtype]

    def _in_probabilities(self, x: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        matrix, leaks_to, starts, pdfs = self._constants_for(x)
        rows, frames, _ = x.shape
        states = len(pdfs)
        tiny = torch.finfo(x.dtype).tiny
        peak = x.amax(2, keepdim=True)
        emitted = (x - peak).exp()
        both = torch.stack([emitted, _reversed(emitted, lengths)]).permute(2, 0, 3, 1)
        both = both.contiguous().index_select(2, pdfs)  # [T, 2, S, B]
        arriving = x.new_empty(frames + 1, 2, states, rows)
        sums = x.new_empty(frames, 2, 1, rows)
        arriving[0] = starts
        product = x.new_zeros(len(matrix), rows)
        moved, mass, leaked = product.view(2, -1, rows).split([states, 1, 1], dim=1)
        # Calls cost more than arithmetic here, so the loop makes few, and allocates nothing.
        for now, (before, after), total in zip(both, pairwise(arriving), sums, strict=True):
            torch.addmm(product, matrix, now.mul_(before).view(-1, rows), beta=0, out=product)
            torch.clamp(mass, min=tiny, out=total)
            torch.addcmul(moved, leaks_to, leaked, out=after).div_(total)

        alphas, betas = arriving[:-1].permute(1, 3, 0, 2)  # [B, T, S], without the frame's own pdf
        sums = sums[:, 0].permute(2, 0, 1)
        real = _real(lengths, frames)
        emitted = emitted / sums
        ending = _last_frame(alphas, lengths) * _last_frame(emitted, lengths)[:, pdfs] @ starts[1]
        totals = (sums.log() + peak).where(real, 0.0).sum((1, 2)) + ending[:, 0].log()
        visits = _reversed(betas, lengths).mul_(alphas)
        visits = torch.zeros_like(x).index_add_(2, pdfs, visits) * emitted
        return _results(totals, visits / visits.sum(2, keepdim=True).clamp(min=tiny), lengths)


def _both_ways(graph: Graph, leaks_from: tuple[np.ndarray, ...], dtype: torch.dtype) -> Tensor:
    """[2 * (S + 2), 2 * S]: a step along the arcs, and one against them.

    Each half has two more rows, which sum all of the mass and the mass that leaks.
    """
    states = len(graph.pdfs)
    ends = (graph.targets, graph.sources)
    every = np.arange(states)
    totals = np.repeat([states, states + 1], states)
    rows = [np.r_[ends[way], totals] + way * (states + 2) for way in (0, 1)]
    columns = [np.r_[ends[1 - way], every, every] + way * states for way in (0, 1)]
    weights = [np.r_[np.exp(graph.weights), np.ones(states), leaks] for leaks in leaks_from]
    places, values = map(torch.from_numpy, (np.block([rows, columns]), np.concatenate(weights)))
    shape = 2 * (states + 2), 2 * states
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that sparse tensors are in beta
        matrix = torch.sparse_coo_tensor(places, values, shape).to(dtype)
        if states <= _DENSE_UP_TO:
            return matrix.to_dense()
        # Its indices have 64 bits, which each product would convert to 32 again.
        matrix = matrix.to_sparse_csr()
        indices = matrix.crow_indices().int(), matrix.col_indices().int()
        return torch.sparse_csr_tensor(*indices, matrix.values(), shape)


def _tables(graphs: Sequence[Graph], states: int) -> tuple[np.ndarray, ...]:
    """For the graphs and then their reverses: each state's K neighbours, weights and start."""
    sides = [(g.targets, g.sources, g.weights, g.first) for g in graphs]
    sides += [(g.sources, g.targets, g.weights, g.last) for g in graphs]
    most = max(int(np.bincount(into, minlength=1).max()) for into, *_ in sides)
    neighbours = np.zeros((len(sides), max(1, most), states), np.int64)
    weights = np.full(neighbours.shape, _NEVER)
    starts = np.full((len(sides), states), _NEVER)
    for row, (into, out_of, arc_weights, start) in enumerate(sides):
        order = np.argsort(into, kind="stable")
        targets = into[order]
        slots = np.arange(len(targets)) - np.searchsorted(targets, targets)
        neighbours[row, slots, targets] = out_of[order]
        weights[row, slots, targets] = arc_weights[order].clip(min=_NEVER)
        starts[row, : len(start)] = start.clip(min=_NEVER)
    return neighbours, weights, starts


def _in_logs(
    x: Tensor, lengths: Tensor, pdfs: Tensor, neighbours: Tensor, weights: Tensor, starts: Tensor
) -> tuple[Tensor, Tensor]:
    rows, frames, _ = x.shape
    pdfs = pdfs[:, None].expand(-1, frames, -1)
    emitted = x.gather(2, pdfs)  # [B, T, S]
    both = torch.cat([emitted, _reversed(emitted, lengths)]).transpose(0, 1).contiguous()
    removed = x.new_zeros(frames, 2 * rows, 1)
    arriving = starts
    flat = neighbours.flatten(1)
    options = torch.empty_like(weights)  # [2B, K, S]
    flat_options = options.flatten(1)
    slots = options.unbind(1)
    for frame, values in enumerate(both):
        values += arriving
        if frame % _RESCALE_EVERY == 0:  # large logs would lose their small differences
            values -= torch.amax(values, 1, keepdim=True, out=removed[frame]).clamp_(min=-1e9)
        torch.gather(values, 1, flat, out=flat_options)
        options += weights
        arriving = functools.reduce(torch.logaddexp, slots)

    alphas, betas = both.transpose(0, 1).split(rows)
    totals = (_last_frame(alphas, lengths) + starts[rows:]).logsumexp(1)
    totals += removed.transpose(0, 1)[:rows].where(_real(lengths, frames), 0.0).sum((1, 2))
    visits = alphas + _reversed(betas, lengths) - emitted
    visits = (visits - visits.amax(2, keepdim=True)).clamp_(min=-60).softmax(2)
    totals = totals.where(totals > _NEVER / 2, -torch.inf)
    return _results(totals, torch.zeros_like(x).scatter_add_(2, pdfs, visits), lengths)


def _results(totals: Tensor, visits: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
    totals = totals.where(lengths > 0, -torch.inf)
    counted = _real(lengths, visits.shape[1]) & ~totals.isneginf()[:, None, None]
    return totals, visits.where(counted, 0.0)


def _real(lengths: Tensor, frames: int) -> Tensor:
    return (torch.arange(frames, device=lengths.device) < lengths[:, None])[..., None]


def _reversed(x: Tensor, lengths: Tensor) -> Tensor:
    """Each row's real frames, last first."""
    frames = (lengths[:, None] - 1 - torch.arange(x.shape[1], device=x.device)).clamp(min=0)
    return x[torch.arange(len(x), device=x.device)[:, None], frames]


def _last_frame(x: Tensor, lengths: Tensor) -> Tensor:
    return x[torch.arange(len(x), device=x.device), (lengths - 1).clamp(min=0)]


def _to(like: Tensor, values: np.ndarray) -> Tensor:
    tensor = torch.from_numpy(values)
    dtype = torch.promote_types(like.dtype, torch.float32) if tensor.is_floating_point() else None
    return tensor.to(dtype or torch.long).to(like.device, non_blocking=True)


class _PathSum(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, scores: Tensor, recursions: Callable[[Tensor], tuple[Tensor, Tensor]]
    ) -> tuple[Tensor, Tensor]:
        with full_precision(scores), torch.inference_mode():  # which makes each call cheaper
            results = recursions(scores.to(torch.promote_types(scores.dtype, torch.float32)))
        totals, visits = (result.clone() for result in results)  # to leave inference mode
        ctx.save_for_backward(visits)
        ctx.mark_non_differentiable(visits)
        return totals, visits

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor, None]:
        return grad[:, None, None] * ctx.saved_tensors[0], None
