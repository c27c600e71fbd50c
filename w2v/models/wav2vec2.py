"""wav2vec 2.0: convolutions on the waveform, then a Transformer."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from w2v.errors import require
from w2v.models.base import Request
from w2v.models.geometry import Geometry, batch_frames, pad_audio
from w2v.models.layers import Attention, Conv, is_observed
from w2v.models.limits import MOST_CHANNELS, MOST_TAPS, check_waveform_layers
from w2v.models.masked import FeedForward, MaskedConfig, MaskVectorEncoder
from w2v.ops.attention import Padding
from w2v.ops.conv import grouped_conv
from w2v.ops.lengths import Lengths
from w2v.ops.norm import norm_act_plain, standardise
from w2v.ops.waveform_layer import WaveformLayer, frame_normed_layers, runs_in_blocks
from w2v.utils.settings import check_choice, check_layers, check_limit, check_range, setting


@dataclass
class Wav2Vec2Config(MaskedConfig):
    """The defaults are the base model."""

    name: str = "wav2vec2"
    normalize: bool = setting(False, "standardise each waveform first")
    normalize_epsilon: float = setting(1e-7, "added to its variance; fairseq's is 1e-5")
    conv_feature_layers: list[list[int]] = setting(
        [[512, k, s] for k, s in [(10, 5), *[(3, 2)] * 4, (2, 2), (2, 2)]],
        "[channels, kernel, stride] of each layer on the waveform",
    )
    conv_norm: str = setting(
        "group", "group: the first layer's channels over time; layer: every frame"
    )
    conv_bias: bool = setting(False, "the convolutions have a bias")
    conv_gradient: float = setting(
        1.0, "scales the gradient that reaches the convolutions; 0 stops it", training_only=True
    )
    position_kernel: int = setting(128, "kernel of the positional convolution")
    position_groups: int = setting(16, "groups of the positional convolution")
    norm_first: bool = setting(False, "normalise before each part of a block, not after")
    dropout_inputs: float = setting(0.1, "dropout on z", training_only=True)
    dropout_activation: float = setting(
        0.0, "dropout inside the feed-forward layers", training_only=True
    )
    adapter_width: int | None = setting(None, "width of MMS's adapters; null: none")
    vq_dim: int = 256

    def __post_init__(self) -> None:
        self.check_blocks()
        check_layers("model", self, "conv_feature_layers")
        check_choice("model", self, "conv_norm", ("group", "layer"))
        check_range("model", self, "position_kernel position_groups adapter_width", at_least=1)
        check_range("model", self, "normalize_epsilon", at_least=1e-30, below=1)
        check_range("model", self, "conv_gradient", at_least=0)
        check_range("model", self, "dropout_inputs dropout_activation", at_least=0, below=1)
        require(
            self.width % self.position_groups == 0,
            f"model.position_groups={self.position_groups} must divide model.width={self.width}.",
        )
        require(
            self.norm_first or not self.adapter_width,
            "model.adapter_width is for MMS's blocks, which have model.norm_first=true. Set both.",
        )
        self.check_codebook(self.conv_feature_layers[-1][0])
        check_limit("model", self, "position_kernel", MOST_TAPS)
        check_limit("model", self, "adapter_width", MOST_CHANNELS)
        check_waveform_layers("model.conv_feature_layers", self.conv_feature_layers)


class _ConvLayer(nn.Module):
    def __init__(self, inputs: int, layer: list[int], config: Wav2Vec2Config) -> None:
        super().__init__()
        width, self.kernel, self.stride = layer
        self.conv = Conv(inputs, width, self.kernel, self.stride, bias=config.conv_bias)
        nn.init.kaiming_normal_(self.conv.weight)
        self.over_time = config.conv_norm == "group"
        self.norm = nn.LayerNorm(width) if inputs == 1 or not self.over_time else None

    def forward(self, x: Tensor, after: Lengths, trim: bool = True) -> Tensor:
        y = self.conv(x) if trim else self.conv(x, trim=False)
        if not self.norm:
            return F.gelu(y)
        if self.over_time:
            return norm_act_plain(y, after, self.norm.weight, self.norm.bias, "gelu", True)
        return F.gelu(self.norm(y.to(self.norm.weight.dtype)))


def position_conv(config: Wav2Vec2Config) -> nn.Conv1d:
    """The weights for `grouped_conv`, without a weight norm."""
    width = config.width
    kernel = config.position_kernel
    return nn.Conv1d(width, width, kernel, padding=kernel // 2, groups=config.position_groups)


class Positions(nn.Module):
    """A wide grouped convolution with weight normalisation: each tap has a learnt norm."""

    def __init__(self, config: Wav2Vec2Config) -> None:
        super().__init__()
        width = config.width
        kernel = config.position_kernel
        self.direction = nn.Parameter(torch.empty(width, width // config.position_groups, kernel))
        self.gain = nn.Parameter(torch.empty(1, 1, kernel))
        self.bias = nn.Parameter(torch.zeros(width))
        if not self.direction.is_meta:  # arithmetic on `meta` makes torch import for seconds
            with torch.no_grad():
                self.direction.normal_().mul_(math.sqrt(4 / (kernel * width)))
                self.gain.copy_(self._norms())

    def _norms(self) -> Tensor:
        return self.direction.square().sum((0, 1), keepdim=True).sqrt()

    def forward(self, x: Tensor, frames: Lengths) -> Tensor:
        weight = self.direction * (self.gain / self._norms())
        return F.gelu(grouped_conv(x, weight, self.bias))


class _Block(nn.Module):
    def __init__(self, config: Wav2Vec2Config, attention: type[Attention]) -> None:
        super().__init__()
        self.attention = attention(config.width, config.heads, config.dropout_attention)
        self.feed_forward = FeedForward(config, nn.GELU(), config.dropout_activation)
        self.norms = nn.ModuleList(nn.LayerNorm(config.width) for _ in range(2))
        self.drop = nn.Dropout(config.dropout)
        self.norm_first = config.norm_first
        self.adapter = None
        if config.adapter_width:
            narrow = nn.Linear(config.width, config.adapter_width)
            widen = nn.Linear(config.adapter_width, config.width)
            self.adapter = nn.Sequential(nn.LayerNorm(config.width), narrow, nn.ReLU(), widen)
        for module in self.modules():
            if isinstance(module, nn.Linear):  # BERT's initialisation
                nn.init.normal_(module.weight, std=0.02)
                nn.init.zeros_(module.bias)

    def forward(
        self, x: Tensor, padding: Any, positions: Any, with_branch: bool = False
    ) -> Tensor | tuple[Tensor, Tensor]:
        if self.norm_first:
            x = x + self.drop(self.attention(self.norms[0](x), padding, positions))
            branch = self.feed_forward(self.norms[1](x))
            x = x + self.drop(branch)
        else:
            x = self.norms[0](x + self.drop(self.attention(x, padding, positions)))
            branch = self.feed_forward(x)
            x = self.norms[1](x + self.drop(branch))
        x = x + self.adapter(x) if self.adapter else x
        return (x, branch) if with_branch else x


class Wav2Vec2(MaskVectorEncoder):
    config: Wav2Vec2Config
    default_preset: ClassVar[str | None] = "wav2vec2_base"
    convolves_waveform = True
    attention_class: ClassVar[type[Attention]] = Attention

    def __init__(self, config: Wav2Vec2Config) -> None:
        super().__init__()
        self.config = config
        self.geometry = Geometry()
        self.input_width = 1
        self.convs = nn.ModuleList()
        for layer in config.conv_feature_layers:
            self.convs.append(_ConvLayer(self.input_width, layer, config))
            self.input_width = layer[0]
            self.geometry = self.geometry.then(*layer[1:])
        self.input_norm = nn.LayerNorm(self.input_width)
        self.projection = nn.Linear(self.input_width, config.width)
        self.mask_vector = nn.Parameter(torch.rand(config.width))
        self.positions = self.build_positions()
        self.norm = nn.LayerNorm(config.width)
        self.blocks = nn.ModuleList(
            _Block(config, self.attention_class) for _ in range(config.layers)
        )

    def build_positions(self) -> nn.Module:
        """A module that takes z (zero on padding) and its lengths, and gives what is added to z."""
        return Positions(self.config)

    def convolutions(self) -> list[nn.Module]:
        return [self.convs]

    def feed_forward_layers(self) -> list[str]:
        return [f"feed_forward.{number}" for number in range(self.config.layers)]

    def attention_positions(self, x: Tensor) -> Tensor | None:
        """What each block's `attention_class` takes besides x."""
        return None

    def front_end(self, waveforms: Tensor, lengths: Lengths) -> tuple[Tensor, Lengths]:
        config = self.config
        if config.normalize:
            standard = standardise(waveforms[..., None], lengths, epsilon=config.normalize_epsilon)
            waveforms = standard[..., 0].to(waveforms.dtype)

        layers: list[Any] = list(self.convs)
        observed = is_observed(layers)
        first = Geometry(layers[0].kernel, layers[0].stride)
        x = pad_audio(waveforms, lengths, first, self.geometry, whole_strides=not observed)
        can_fuse = config.conv_norm == "group" or runs_in_blocks(x)
        if can_fuse and len(layers) > 1 and not observed:
            x = self.run(self._first_two, x, first.lengths(lengths))
            lengths = first.then(layers[1].kernel, layers[1].stride).lengths(lengths)
            layers = layers[2:]
        for layer in layers:
            lengths = lengths.after(layer.kernel, layer.stride)
            x = self.run(layer, x, lengths, observed)

        x = x[:, : batch_frames(waveforms, self.geometry)].to(waveforms.dtype)
        if config.conv_gradient != 1:
            x = x.detach() + config.conv_gradient * (x - x.detach())
        return x, lengths

    def contextualise(
        self, z: Tensor, frames: Lengths, request: Request
    ) -> Iterator[tuple[str, Tensor]]:
        x = self.with_positions(z, frames)
        padding = Padding.of(frames, x.shape[1])
        return self.through_blocks(x, padding, self.attention_positions(x), request)

    def with_positions(self, z: Tensor, frames: Lengths) -> Tensor:
        return z.to(self.norm.weight.dtype) + self.positions(z, frames)  # fp32 under autocast

    def through_blocks(
        self, x: Tensor, padding: Any, positions: Any, request: Request
    ) -> Iterator[tuple[str, Tensor]]:
        """`padding` and `positions` are for the `attention_class`."""
        x = self.drop(x if self.config.norm_first else self.norm(x))
        x = yield from self.run_blocks(self.blocks, request, x, padding, positions)
        yield "c", self.norm(x) if self.config.norm_first else x

    def _first_two(self, audio: Tensor, frames: Lengths) -> Tensor:
        """The first two layers are fused, because the first one's output is the largest tensor."""
        first: Any = self.convs[0]
        second: Any = self.convs[1]
        if first.over_time:
            norm = (first.norm.weight, first.norm.bias, "gelu")  # it cancels the convolution's bias
            layer = WaveformLayer(audio, frames, first.conv.weight, first.stride, *norm, True)
            y = layer.convolved(second.conv.weight, second.stride)
        else:
            y = frame_normed_layers(audio, first.conv, first.norm, second.conv)
        y = y if second.conv.bias is None else y + second.conv.bias.to(y.dtype)
        return F.gelu(second.norm(y) if second.norm else y)
