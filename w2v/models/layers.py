"""The layers that several encoders share: convolution over time, and self-attention."""

import contextlib
import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

from w2v.ops.attention import Padding, attention
from w2v.ops.conv import conv
from w2v.utils.devices import as_product_input, full_precision
from w2v.utils.torch_private import has_hooks


class Conv(nn.Conv1d):
    """A convolution of [B, T, C], without padding."""

    def forward(self, x: Tensor, trim: bool = True) -> Tensor:
        """Without `trim`, the result may end in meaningless finite frames, which saves a copy."""
        kernel, stride = self.kernel_size[0], self.stride[0]
        is_audio = self.in_channels == 1  # loud audio overflows half precision
        with full_precision(x) if is_audio else contextlib.nullcontext():
            y = conv(x, self.weight, self.bias, stride)
        return y[:, : (x.shape[1] - kernel) // stride + 1] if trim else y


def is_observed(blocks: Iterable[nn.Module]) -> bool:
    """Whether a hook or an adapter must see each block called, on tensors of the exact size."""
    return any(has_hooks(block) or type(block.conv) is not Conv for block in blocks)


def relative_positions(frames: int, like: Tensor) -> Tensor:
    """[2T, C]: sinusoids of the distances from T - 1 down to -T. The last row is never used."""
    width = like.shape[2]
    device = like.device
    rates = (torch.arange(0, width, 2, device=device) * (-math.log(10_000) / width)).exp()
    angles = torch.arange(frames - 1, -frames - 1, -1, device=device)[:, None] * rates
    waves = torch.stack([angles.sin(), angles.cos()], dim=2).flatten(1)
    return as_product_input(waves.to(like.dtype))


def distances(like: Tensor) -> Tensor:
    """[T, T]: each key's frame less each query's."""
    frames = torch.arange(like.shape[1], device=like.device)
    return frames - frames[:, None]


class Attention(nn.Module):
    """Self-attention over real frames. For relative positions, override `position_scores`."""

    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.dropout = dropout
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))

    def forward(self, x: Tensor, padding: Padding, positions: Tensor | None = None) -> Tensor:
        x = as_product_input(x)
        parts = [part(x) for part in (self.query, self.key, self.value)]
        return self.out(self.attend(x, parts, padding, positions))

    def attend(
        self, x: Tensor, parts: Sequence[Tensor], padding: Padding, positions: Tensor | None
    ) -> Tensor:
        """`parts` has the queries, keys and values, each [B, T, C] as the result is."""
        query, key, value = (self.split_heads(part) for part in parts)
        scores = None if positions is None else self.position_scores(x, query, positions)
        dropout = self.dropout if self.training else 0.0
        y = attention(self.content_query(query), key, value, padding, scores, dropout)
        return y.transpose(1, 2).flatten(2)

    def split_heads(self, x: Tensor) -> Tensor:
        """[B, T, C] to [B, heads, T, C / heads]."""
        return x.unflatten(2, (self.heads, -1)).transpose(1, 2)

    def content_query(self, query: Tensor) -> Tensor:
        """The query that is multiplied by the keys."""
        return query

    def position_scores(self, x: Tensor, query: Tensor, positions: Tensor) -> Tensor:
        """[B, heads, T, T], to add to the scaled scores."""
        raise NotImplementedError


class RelativeAttention(Attention):
    """Transformer-XL's attention. Its `positions` come from `relative_positions`."""

    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__(width, heads, dropout)
        self.position = nn.Linear(width, width, bias=False)
        self.content_bias = nn.Parameter(torch.zeros(heads, width // heads))
        self.position_bias = nn.Parameter(torch.zeros(heads, width // heads))

    def content_query(self, query: Tensor) -> Tensor:
        return query + self.content_bias[:, None].to(query.dtype)

    def position_scores(self, x: Tensor, query: Tensor, positions: Tensor) -> Tensor:
        frames, width = query.shape[2:]
        # The query is scaled before the product, which then stays within fp16's range.
        query = (query + self.position_bias[:, None].to(query.dtype)) / math.sqrt(width)
        keys = self.split_heads(self.position(positions[None]))
        scores = query @ keys.mT  # [B, heads, T, 2T]
        # Query i finds key j in column T - 1 - i + j. Rows that are one shorter line those up.
        shifted = scores.flatten(2)[..., frames - 1 : -1]
        return shifted.unflatten(2, (frames, 2 * frames - 1))[..., :frames]
