"""WavLM: wav2vec 2.0 whose attention has a gated bias for each distance."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from w2v.models.attention import Attention, distances
from w2v.models.limits import MOST_FRAMES, MOST_INNER
from w2v.models.wav2vec2 import Wav2Vec2, Wav2Vec2Config
from w2v.utils.settings import check_limit, check_range, setting


@dataclass
class WavLMConfig(Wav2Vec2Config):
    """The defaults are the base model."""

    name: str = "wavlm"
    vq_type: str = "none"
    buckets: int = setting(320, "groups of distances, each with a bias for each head")
    farthest: int = setting(800, "frames from which all distances share one bucket a side")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("model", self, "buckets", at_least=4)
        check_limit("model", self, "buckets", MOST_INNER)
        check_range("model", self, "farthest", above=self.buckets // 4)
        check_limit("model", self, "farthest", MOST_FRAMES)


class _GatedAttention(Attention):
    """Each frame decides from its own content how much the distances count."""

    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__(width, heads, dropout)
        self.gate = nn.Linear(width // heads, 8)
        self.gate_gain = nn.Parameter(torch.ones(heads, 1, 1))

    def position_scores(self, x: Tensor, query: Tensor, positions: Tensor) -> Tensor:
        gates = self.gate(self.split_heads(x)).unflatten(3, (2, 4)).sum(4).sigmoid()
        first, second = gates.split(1, dim=3)  # each [B, heads, T, 1]
        gate = first * (second * self.gate_gain - 1) + 2
        return gate.to(query.dtype) * positions.to(query.dtype)


class WavLM(Wav2Vec2):
    config: WavLMConfig
    default_preset = "published/wavlm"
    attention_class = _GatedAttention

    def __init__(self, config: WavLMConfig) -> None:
        super().__init__(config)
        self.distance_bias = nn.Embedding(config.buckets, config.heads)  # for all blocks

    def attention_positions(self, x: Tensor) -> Tensor:
        """[heads, T, T]. Near distances have a bucket each, and far ones share by their log."""
        one_side = self.config.buckets // 2
        near = one_side // 2
        signed = distances(x)
        distance = signed.abs()
        share = (distance.clamp(min=1).float() / near).log() / math.log(self.config.farthest / near)
        far = (near + share * (one_side - near)).long().clamp(max=one_side - 1)
        buckets = torch.where(distance < near, distance, far) + one_side * (signed > 0)
        return self.distance_bias(buckets).permute(2, 0, 1).contiguous()
