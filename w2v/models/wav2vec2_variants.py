"""The encoders that change one part of wav2vec 2.0.

HuBERT has two more switches, WavLM's attention has a gated bias for each distance, and
data2vec-audio (version 1) has a stack of narrow positional convolutions.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from w2v.models.layers import Attention, distances
from w2v.models.limits import MOST_FRAMES, MOST_INNER, MOST_LAYERS
from w2v.models.wav2vec2 import Positions, Wav2Vec2, Wav2Vec2Config, position_conv
from w2v.ops.conv import grouped_conv
from w2v.ops.lengths import Lengths
from w2v.utils.settings import check_limit, check_range, setting


@dataclass
class HubertConfig(Wav2Vec2Config):
    """The defaults are the base model."""

    name: str = "hubert"
    vq_type: str = "none"
    input_norm: bool = setting(True, "normalise each frame before its projection to z")
    position_batch_norm: bool = setting(
        False, "a BatchNorm with fixed statistics precedes the positional convolution"
    )


class _FixedBatchNorm(nn.Module):
    """It keeps its stored statistics in training too, or batch mates would matter."""

    running_mean: Tensor
    running_var: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.bias = nn.Parameter(torch.zeros(width))
        self.register_buffer("running_mean", torch.zeros(width))
        self.register_buffer("running_var", torch.ones(width))

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.running_mean) * (self.running_var + 1e-5).rsqrt() * self.weight + self.bias


class _BatchNormPositions(nn.Module):
    def __init__(self, config: HubertConfig) -> None:
        super().__init__()
        self.norm = _FixedBatchNorm(config.width)
        self.conv = position_conv(config)

    def forward(self, x: Tensor, frames: Lengths) -> Tensor:
        x = frames.zero_padding(self.norm(x))
        return F.gelu(grouped_conv(x, self.conv.weight, self.conv.bias))


class Hubert(Wav2Vec2):
    config: HubertConfig
    default_preset = "published/hubert"

    def __init__(self, config: HubertConfig) -> None:
        super().__init__(config)
        if not config.input_norm:
            self.input_norm = nn.Identity()

    def build_positions(self) -> nn.Module:
        config = self.config
        return _BatchNormPositions(config) if config.position_batch_norm else Positions(config)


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


@dataclass
class Data2VecConfig(Wav2Vec2Config):
    """The defaults are the base model."""

    name: str = "data2vec"
    vq_type: str = "none"
    normalize: bool = True
    conv_norm: str = "layer"
    position_kernel: int = 19
    position_layers: int = setting(5, "number of positional convolutions")

    def __post_init__(self) -> None:
        check_range("model", self, "position_layers", at_least=1)
        check_limit("model", self, "position_layers", MOST_LAYERS)
        super().__post_init__()


class NormedConvs(nn.Module):
    """Grouped convolutions, each with a norm and a GELU. Their input must be zero on padding."""

    def __init__(self, convs: Iterable[nn.Conv1d], residual: bool = False) -> None:
        super().__init__()
        self.convs = nn.ModuleList(convs)
        self.residual = residual

    def forward(self, x: Tensor, frames: Lengths) -> Tensor:
        for conv in self.convs:
            assert isinstance(conv, nn.Conv1d)
            y = grouped_conv(x, conv.weight, conv.bias)
            y = F.gelu(F.layer_norm(y, y.shape[2:])) * frames.mask(y.shape[1])
            x = y + x if self.residual and y.shape == x.shape else y
        return x


class Data2Vec(Wav2Vec2):
    config: Data2VecConfig
    default_preset = "published/data2vec"

    def build_positions(self) -> nn.Module:
        return NormedConvs(position_conv(self.config) for _ in range(self.config.position_layers))
