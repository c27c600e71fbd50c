"""HuBERT: wav2vec 2.0's architecture, with two switches of its own."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from w2v.models.wav2vec2 import Positions, Wav2Vec2, Wav2Vec2Config, position_conv
from w2v.ops.conv import grouped_conv
from w2v.ops.lengths import Lengths
from w2v.utils.settings import setting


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
