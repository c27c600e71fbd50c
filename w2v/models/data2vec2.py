"""data2vec 2.0's encoder: version 1's with ALiBi, whose blocks can leave out any frames."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from w2v.models.base import Mask, Request
from w2v.models.layers import Attention, distances
from w2v.models.wav2vec2_variants import Data2Vec, Data2VecConfig
from w2v.ops.attention import Padding, SlopedScores, runs_by_head
from w2v.ops.lengths import Lengths
from w2v.utils.devices import as_product_input
from w2v.utils.settings import check_range, setting


@dataclass
class Data2Vec2Config(Data2VecConfig):
    """The defaults are the base model."""

    name: str = "data2vec2"
    normalize_epsilon: float = 1e-5
    dropout_inputs: float = 0.0
    norm_epsilon: float = setting(1e-5, "epsilon of the norms in and before the blocks")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("model", self, "norm_epsilon", at_least=1e-30, below=1)


class Packing:
    """Chosen frames of a padded batch, laid end to end so that no work goes to the others."""

    def __init__(self, is_chosen: Tensor, counts: Sequence[int]) -> None:
        """`is_chosen` is [B, T]. `counts` has its rows' sums, so that no device is waited for."""
        rows, frames = is_chosen.shape
        chosen_first = is_chosen.byte().argsort(dim=1, descending=True, stable=True)
        row_starts = frames * torch.arange(rows, device=is_chosen.device)[:, None]
        places = (row_starts + chosen_first).contiguous()  # attention's bias inherits the layout
        # Neighbouring rows with equal counts form a group, which attention takes in one call.
        self.groups: list[Tensor] = []  # each [rows, count]: places among the B * T frames
        first = 0
        for count, alike in itertools.groupby(counts):
            size = len(list(alike))
            self.groups.append(places[first : first + size, :count])
            first += size
        self.places = torch.cat([group.flatten() for group in self.groups])

    def pack(self, x: Tensor) -> Tensor:
        """[B, T, C] to [1, N, C]."""
        return x.flatten(0, 1).index_select(0, self.places)[None]

    def unpack(self, packed: Tensor, others: Tensor) -> Tensor:
        """[1, N, C] back to its places in `others` [B, T, C]."""
        return others.flatten(0, 1).index_copy(0, self.places, packed[0]).view(others.shape)


class _AlibiAttention(Attention):
    """`positions` is the bias. For packed frames, it and `padding` are lists, by group."""

    def position_scores(self, x: Tensor, query: Tensor, positions: Tensor) -> Tensor:
        return positions

    def attend(self, x: Tensor, parts: Sequence[Tensor], padding: Any, positions: Any) -> Tensor:
        if not isinstance(positions, list):
            return super().attend(x, parts, padding, positions)
        shapes = [group.real.shape[:2] for group in padding]
        split_parts = [part.squeeze(0).split([shape.numel() for shape in shapes]) for part in parts]
        outputs = []
        for group, shape in enumerate(shapes):
            rows = [part[group].unflatten(0, shape) for part in split_parts]
            outputs.append(super().attend(x, rows, padding[group], positions[group]).flatten(0, 1))
        return torch.cat(outputs)[None]


def alibi_slopes(heads: int) -> list[float]:
    """Press et al. (2022). Heads beyond a power of two take slopes between the others'."""
    power = 1 << (heads.bit_length() - 1)
    steps = [*range(2, 2 * power + 1, 2), *range(1, 2 * (heads - power), 2)]
    return [2 ** (-4 * step / power) for step in steps]


class Data2Vec2(Data2Vec):
    config: Data2Vec2Config
    default_task = "data2vec2"
    default_preset = "data2vec2_base"
    attention_class = _AlibiAttention

    def __init__(self, config: Data2Vec2Config) -> None:
        super().__init__(config)
        del self.mask_vector  # a hidden frame is zero
        self.alibi_scale = nn.Parameter(torch.ones(config.heads, 1, 1))  # for all blocks
        for part in (self.norm, *self.blocks.modules()):
            if isinstance(part, nn.LayerNorm):
                part.eps = config.norm_epsilon

    def hide(self, z: Tensor, mask: Mask) -> Tensor:
        return z.masked_fill(mask.over(z.shape[1]), 0.0)

    def attention_positions(self, x: Tensor) -> Tensor:
        return as_product_input(self._slopes() * distances(x).abs())[None]

    def _slopes(self) -> Tensor:
        """[heads, 1, 1]: what each frame of distance adds to a score."""
        scales = self.alibi_scale.clamp(min=0)
        slopes = torch.tensor(alibi_slopes(len(scales)), dtype=scales.dtype, device="cpu")
        return -slopes.to(scales.device, non_blocking=True)[:, None, None] * scales

    def packed_layers(
        self, z: Tensor, frames: Lengths, packing: Packing, request: Request
    ) -> Iterator[Tensor]:
        """The requested layers [1, N, C], from blocks that run on the packed frames alone."""
        slopes = self._slopes()
        dropout = self.config.dropout_attention if self.training else 0.0
        paddings = []
        biases: list[Tensor | SlopedScores] = []
        for places in packing.groups:
            rows, count = places.shape
            paddings.append(Padding.of(Lengths(places.new_full((rows,), count), count), count))
            apart = (places[:, :, None] - places[:, None]).abs().to(slopes.dtype)  # [rows, K, K]
            if runs_by_head(z, count, dropout):
                biases.append(SlopedScores(slopes.flatten(), apart[:, None]))
            else:
                biases.append(as_product_input(slopes * apart[:, None]))
        x = packing.pack(self.with_positions(z, frames))
        layers = self.through_blocks(x, paddings, biases, request)
        return (layer for name, layer in layers if name in request.layers)
