"""Attention among the real frames of each row, in the form that gets the fastest kernel."""

import itertools
import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from w2v.ops.backend import is_plain, uses_cpu_kernels
from w2v.ops.cpu.dropout_attention import DropoutAttention
from w2v.ops.cpu.tuning import has_onednn_products
from w2v.ops.lengths import Lengths
from w2v.utils.torch_private import flash_attention, has_flash_attention

_ALIGNMENT = 8  # fused kernels in half precision need a head's channels to be a multiple of this
_WIDEST_FLASH_HEAD = 128  # for wider heads, only some cards have flash attention's backward

_PRODUCT_FRAMES = range(32, 900)  # for other lengths, the CPU's fused kernel is as fast
_CACHED_SCORES = 1 << 20  # this many scores stay in a CPU's cache
_FEWEST_DROPOUT_FRAMES = 256  # with fewer frames, a loop over the heads costs more than it saves


class Padding(NamedTuple):
    """A batch's padding in the forms that its blocks need, so that each is computed once."""

    real: Tensor  # [B, T, 1]
    bias: Tensor | None  # [B, 1, 1, T], to add to the scores; None if nothing is padded
    bounds: Tensor  # [2B + 1], int32: where real and padded runs begin among the B * T frames

    @classmethod
    def of(cls, frames: Lengths, width: int) -> "Padding":
        # An empty row keeps one key, because a softmax over no keys is NaN.
        keys = frames.each.clamp(1, width)
        bias = None
        # A compiled graph that read `shortest` would be compiled again for each of its values.
        if is_plain("attention") or torch.compiler.is_compiling() or frames.shortest < width:
            bias = torch.where(Lengths(keys).mask(width)[:, None, None, :, 0], 0.0, -math.inf)
        runs = torch.stack([keys, width - keys], dim=1).flatten()
        return cls(frames.mask(width), bias, F.pad(runs.cumsum(0, dtype=torch.int32), (1, 0)))


class SlopedScores(NamedTuple):
    """Two factors of the scores of unpadded rows, for use where `runs_by_head` holds.

    Their product and its gradient, which are a block's largest tensors, are then never stored.
    """

    slopes: Tensor  # [heads]
    distances: Tensor  # [B, 1, T, T]


def attention(
    query: Tensor,  # [B, heads, T, D], as are key, value and the result
    key: Tensor,
    value: Tensor,
    padding: Padding,
    scores: Tensor | SlopedScores | None,  # [B, heads, T, T], to add to the scaled scores
    dropout: float,
) -> Tensor:
    """The outputs for padded queries are finite, and mean nothing."""
    rows, heads, frames, channels = query.shape
    scale = channels**-0.5
    if isinstance(scores, SlopedScores):
        distances = scores.distances.expand(rows, heads, frames, frames)
        return DropoutAttention.apply(query * scale, key, value, distances, scores.slopes, dropout)
    if is_plain("attention"):
        total = query * scale @ key.mT
        for term in (scores, padding.bias):
            total = total if term is None else total + term
        return F.dropout(total.softmax(3).to(value.dtype), dropout) @ value

    on_cpu = uses_cpu_kernels(query)
    spare = -channels % _ALIGNMENT
    if spare and not on_cpu:  # without a fused kernel, the whole matrix of weights is stored
        query, key, value = (F.pad(x, (0, spare)) for x in (query, key, value))

    bias = padding.bias
    if not on_cpu and scores is None and bias is not None and _fits_flash(query):
        # Flash attention takes no mask. Each row is given as two sequences, its real frames and
        # its padding, so that nothing is copied.
        query, key, value = (x.transpose(1, 2).flatten(0, 1) for x in (query, key, value))
        y = flash_attention(query, key, value, padding.bounds, frames, dropout, scale)
        y = y.unflatten(0, (rows, frames)).transpose(1, 2)
    else:
        if bias is not None:
            bias = bias.to(query.dtype)
            scores = bias if scores is None else bias + scores
        if on_cpu and not dropout and _pays_as_products(query):
            return _as_products(query * scale, key, value, scores)
        if runs_by_head(query, frames, dropout):
            scores = None if scores is None else scores.expand(rows, heads, frames, frames)
            return DropoutAttention.apply(query * scale, key, value, scores, None, dropout)
        y = F.scaled_dot_product_attention(query, key, value, scores, dropout, scale=scale)
    return y if y.shape[3] == channels else y[..., :channels]


def _pays_as_products(query: Tensor) -> bool:
    """The CPU's fused kernel calls MKL, even where oneDNN is twice as fast."""
    is_inference = query.dtype == torch.float32 and not torch.is_grad_enabled()
    return is_inference and query.shape[2] in _PRODUCT_FRAMES and has_onednn_products()


def runs_by_head(x: Tensor, frames: int, dropout: float) -> bool:
    """Whether attention among this many frames takes `DropoutAttention`."""
    is_full_precision = x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    pays = dropout > 0 and is_full_precision and frames >= _FEWEST_DROPOUT_FRAMES
    return pays and uses_cpu_kernels(x) and not is_plain("attention")


def _as_products(query: Tensor, key: Tensor, value: Tensor, scores: Tensor | None) -> Tensor:
    """Takes a few heads of one row at a time, so that their scores stay in cache."""
    rows, heads, frames, _ = query.shape
    count = max(1, _CACHED_SCORES // frames**2)
    y = query.new_empty(query.shape)
    for row, first in itertools.product(range(rows), range(0, heads, count)):
        part = row, slice(first, first + count)
        total = query[part].contiguous() @ key[part].contiguous().mT
        if scores is not None:
            total += scores.expand(rows, heads, -1, -1)[part]
        torch.bmm(total.softmax(2), value[part].contiguous(), out=y[part])
    return y


def _fits_flash(query: Tensor) -> bool:
    rows, _, _, channels = query.shape
    is_half = query.element_size() == 2
    return is_half and rows > 0 and channels <= _WIDEST_FLASH_HEAD and has_flash_attention(query)
