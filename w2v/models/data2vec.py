"""data2vec-audio, version 1: wav2vec 2.0 with a stack of narrow positional convolutions."""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor, nn

from w2v.models.limits import MOST_LAYERS
from w2v.models.wav2vec2 import Wav2Vec2, Wav2Vec2Config, position_conv
from w2v.ops.conv import grouped_conv
from w2v.ops.lengths import Lengths
from w2v.utils.settings import check_limit, check_range, setting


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

    def position_weights(self) -> int:
        return self.position_layers * super().position_weights()


class _StackedPositions(nn.Module):
    def __init__(self, config: Data2VecConfig) -> None:
        super().__init__()
        self.convs = nn.ModuleList(position_conv(config) for _ in range(config.position_layers))

    def forward(self, x: Tensor, frames: Lengths) -> Tensor:
        for conv in self.convs:
            assert isinstance(conv, nn.Conv1d)
            y = grouped_conv(x, conv.weight, conv.bias)
            x = frames.zero_padding(F.gelu(F.layer_norm(y, y.shape[2:])))
        return x


class Data2Vec(Wav2Vec2):
    config: Data2VecConfig
    default_preset = "published/data2vec"

    def build_positions(self) -> nn.Module:
        return _StackedPositions(self.config)
