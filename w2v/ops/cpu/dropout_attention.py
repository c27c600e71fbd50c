"""Attention with dropout, for which torch has no fused kernel on a CPU.

It takes one head at a time, whose weights then stay in cache, and draws four of dropout's choices
from each random number.
"""

import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

_LEVELS = 1 << 16  # a draw has this many values, so dropout's rate is met to 1e-5
_KEY_ALIGNMENT = 16  # a product is a quarter faster when each row of scores starts a cache line


def _draw_kept(shape: torch.Size, kept_levels: int) -> Tensor:
    """Ones and zeros as bytes, which multiply faster than booleans."""
    words = torch.empty(shape.numel() // 4, dtype=torch.int64).random_(-(2**63), None)
    draws = words.view(torch.int16).view(shape)
    # numpy compares integers several times as fast as torch.
    return torch.from_numpy(draws.numpy() < kept_levels - _LEVELS // 2).view(torch.uint8)


class DropoutAttention(torch.autograd.Function):
    """dropout(softmax(query @ key.mT + slopes * scores)) @ value."""

    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,  # [B, heads, T, D], as are key and value
        key: Tensor,
        value: Tensor,
        scores: Tensor | None,  # [B, heads, T, T]
        slopes: Tensor | None,  # [heads]. If they are given, the scores get no gradient.
        dropout: float,
    ) -> Tensor:
        rows, heads, frames, _ = query.shape
        factors = [1.0] * heads if slopes is None else slopes.tolist()
        kept_levels = max(1, round((1 - dropout) * _LEVELS))
        ctx.gain = _LEVELS / kept_levels
        spare = -frames % _KEY_ALIGNMENT
        query = query.contiguous()
        key, value = (F.pad(x, (0, 0, 0, spare)).contiguous() for x in (key, value))
        y = torch.empty_like(query)
        total = query.new_empty(frames, frames + spare)
        stored = []
        for head in np.ndindex(rows, heads):
            torch.mm(query[head], key[head].T, out=total)
            total[:, frames:] = -math.inf
            if scores is not None:
                total[:, :frames].add_(scores[head], alpha=factors[head[1]])
            weights = total.softmax(1)
            kept = _draw_kept(weights.shape, kept_levels)
            torch.mm(torch.mul(weights, kept, out=total), value[head], out=y[head])
            stored += [weights, kept]
        y *= ctx.gain
        ctx.save_for_backward(query, key, value, None if slopes is None else scores, y, *stored)
        return y

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, scores, y, *stored = ctx.saved_tensors
        rows, heads, frames, _ = query.shape
        # Softmax's gradient subtracts each query's weighted mean, which the output gives cheaply.
        means = (grad * y).sum(3, keepdim=True)  # [B, heads, T, 1]
        grad = (grad * ctx.gain).contiguous()
        grad_query, grad_key, grad_value = (torch.empty_like(x) for x in (query, key, value))
        grad_scores = None
        if ctx.needs_input_grad[3]:
            grad_scores = query.new_empty(rows, heads, frames, key.shape[2])
        grad_slopes = query.new_zeros(heads) if ctx.needs_input_grad[4] else None
        dropped = query.new_empty(frames, key.shape[2])
        grad_total = torch.empty_like(dropped)
        each_head = zip(np.ndindex(rows, heads), stored[::2], stored[1::2], strict=True)
        for head, weights, kept in each_head:
            grad_total = grad_total if grad_scores is None else grad_scores[head]
            torch.mul(weights, kept, out=dropped)
            torch.mm(dropped.T, grad[head], out=grad_value[head])
            torch.mm(grad[head], value[head].T, out=grad_total)
            grad_total.mul_(dropped).addcmul_(weights, means[head], value=-1)
            torch.mm(grad_total, key[head], out=grad_query[head])
            torch.mm(grad_total.T, query[head], out=grad_key[head])
            if grad_slopes is not None:
                grad_slopes[head[1]] += grad_total[:, :frames].mul_(scores[head]).sum()
        grad_scores = None if grad_scores is None else grad_scores[..., :frames]
        grad_key, grad_value = grad_key[:, :, :frames], grad_value[:, :, :frames]
        return grad_query, grad_key, grad_value, grad_scores, grad_slopes, None
