"""wav2vec 2.0: convolutions on the waveform, then a Transformer."""

import contextlib
import math
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from w2v.errors import require
from w2v.models.attention import Attention, padding_bias
from w2v.models.geometry import Geometry
from w2v.models.masked import MaskedConfig, MaskedModel, Masks, feed_forward
from w2v.models.wav2vec.blocks import whole_strides
from w2v.ops.conv import conv
from w2v.ops.lengths import Lengths
from w2v.ops.norm import standardise
from w2v.ops.waveform_layer import WaveformLayer
from w2v.utils.devices import full_precision
from w2v.utils.settings import check_choice, check_layers, check_range


@dataclass
class Wav2Vec2Config(MaskedConfig):
    """The defaults are the base model."""

    name: str = "wav2vec2"
    normalize: bool = False  # standardise each waveform first
    conv_feature_layers: list[list[int]] = field(
        default_factory=lambda: [[512, k, s] for k, s in [(10, 5), *[(3, 2)] * 4, (2, 2), (2, 2)]]
    )
    conv_norm: str = "group"  # the first layer's channels over time; or `layer`, every frame
    conv_bias: bool = False
    conv_gradient: float = 1.0  # scales the gradient that reaches the convolutions
    position_kernel: int = 128
    position_groups: int = 16
    norm_first: bool = False
    dropout_inputs: float = 0.1
    dropout_activation: float = 0.0
    vq_dim: int = 256

    def __post_init__(self) -> None:
        self.check_blocks()
        check_layers("model", self, "conv_feature_layers")
        check_choice("model", self, "conv_norm", ("group", "layer"))
        check_range("model", self, "position_kernel position_groups", at_least=1)
        check_range("model", self, "conv_gradient", at_least=0)
        check_range("model", self, "dropout_inputs dropout_activation", at_least=0, below=1)
        require(
            self.width % self.position_groups == 0,
            f"model.position_groups={self.position_groups} must divide model.width={self.width}.",
        )
        self.check_codebook(self.conv_feature_layers[-1][0])


class _ConvLayer(nn.Module):
    def __init__(self, inputs: int, layer: list[int], config: Wav2Vec2Config) -> None:
        super().__init__()
        width, self.kernel, self.stride = layer
        self.conv = nn.Conv1d(inputs, width, self.kernel, self.stride, bias=config.conv_bias)
        nn.init.kaiming_normal_(self.conv.weight)
        self.over_time = config.conv_norm == "group"
        self.norm = nn.LayerNorm(width) if inputs == 1 or not self.over_time else None

    def forward(self, x: Tensor | WaveformLayer, after: Lengths) -> Tensor | WaveformLayer:
        weight, bias = self.conv.weight, self.conv.bias
        if isinstance(x, WaveformLayer):
            y = x.convolved(weight, self.stride)
            y = y if bias is None else y + bias.to(y.dtype)
        elif self.norm and self.over_time:  # which takes any bias out again
            norm = (self.norm.weight, self.norm.bias, "gelu")
            return WaveformLayer(x, after, weight, self.stride, *norm, per_channel=True)
        else:
            loud = self.conv.in_channels == 1  # raw audio can overflow half precision
            with full_precision(x) if loud else contextlib.nullcontext():
                y = conv(x, weight, bias, self.stride)
        return F.gelu(self.norm(y.to(weight.dtype)) if self.norm else y)


class _Positions(nn.Module):
    """A wide grouped convolution, whose weights have one learnt length for each tap."""

    def __init__(self, config: Wav2Vec2Config) -> None:
        super().__init__()
        width, self.kernel, self.groups = (
            config.width,
            config.position_kernel,
            config.position_groups,
        )
        direction = torch.randn(width, width // self.groups, self.kernel)
        self.direction = nn.Parameter(direction * math.sqrt(4 / (self.kernel * width)))
        self.gain = nn.Parameter(self._lengths().detach())
        self.bias = nn.Parameter(torch.zeros(width))

    def _lengths(self) -> Tensor:
        return self.direction.square().sum((0, 1), keepdim=True).sqrt()

    def forward(self, x: Tensor) -> Tensor:
        weight = self.direction * (self.gain / self._lengths())
        y = F.conv1d(x.mT, weight, self.bias, padding=self.kernel // 2, groups=self.groups)
        return F.gelu(y.mT[:, : x.shape[1]])


class _Block(nn.Module):
    def __init__(self, config: Wav2Vec2Config) -> None:
        super().__init__()
        self.attention = Attention(config.width, config.heads, config.dropout_attention)
        self.feed_forward = feed_forward(config, nn.GELU(), config.dropout_activation)
        self.norms = nn.ModuleList(nn.LayerNorm(config.width) for _ in range(2))
        self.drop, self.norm_first = nn.Dropout(config.dropout), config.norm_first
        for module in self.modules():
            if isinstance(module, nn.Linear):  # as BERT starts
                nn.init.normal_(module.weight, std=0.02)
                nn.init.zeros_(module.bias)

    def forward(self, x: Tensor, bias: Tensor) -> Tensor:
        if self.norm_first:
            x = x + self.drop(self.attention(self.norms[0](x), bias))
            return x + self.drop(self.feed_forward(self.norms[1](x)))
        x = self.norms[0](x + self.drop(self.attention(x, bias)))
        return self.norms[1](x + self.drop(self.feed_forward(x)))


class Wav2Vec2(MaskedModel):
    config: Wav2Vec2Config

    def __init__(self, config: Wav2Vec2Config) -> None:
        super().__init__()
        self.config, self.geometry, self.input_width = config, Geometry(), 1
        self.convs = nn.ModuleList()
        for layer in config.conv_feature_layers:
            self.convs.append(_ConvLayer(self.input_width, layer, config))
            self.input_width, self.geometry = layer[0], self.geometry.then(*layer[1:])
        self.input_norm = nn.LayerNorm(self.input_width)
        self.projection = nn.Linear(self.input_width, config.width)
        self.mask_vector = nn.Parameter(torch.rand(config.width))
        self.positions, self.norm = _Positions(config), nn.LayerNorm(config.width)
        self.blocks = nn.ModuleList(_Block(config) for _ in range(config.layers))
        self.predictor = nn.Linear(config.width, config.final_dim)
        self.add_targets(config)

    def inputs(self, waveforms: Tensor, lengths: Lengths) -> tuple[Tensor, Lengths]:
        config = self.config
        if config.normalize:
            standard = standardise(waveforms[..., None], lengths, epsilon=1e-7)
            waveforms = standard[..., 0].to(waveforms.dtype)
        first = Geometry(*config.conv_feature_layers[0][1:])
        x, frames = whole_strides(waveforms, lengths, first, self.geometry)
        for layer, (_, kernel, stride) in zip(self.convs, config.conv_feature_layers, strict=True):
            lengths = lengths.after(kernel, stride)
            x = self.run(layer, x, lengths)
        x = (x.output() if isinstance(x, WaveformLayer) else x)[:, :frames].to(waveforms.dtype)
        if config.conv_gradient != 1:
            x = x.detach() + config.conv_gradient * (x - x.detach())
        return lengths.zero_padding(self.input_norm(x)), lengths

    def embed(self, inputs: Tensor, lengths: Lengths, masks: Masks | None) -> Tensor:
        inputs = inputs.masked_fill(masks.channels, 0.0) if masks else inputs
        z = F.dropout(self.projection(inputs), self.config.dropout_inputs, self.training)
        return lengths.zero_padding(torch.where(masks.steps, self.mask_vector, z) if masks else z)

    def contextualise(self, z: Tensor, steps: Lengths, depth: int | None = None) -> Tensor:
        x = z.to(self.mask_vector.dtype) + self.positions(z)  # fp32 under autocast
        x = self.drop(x if self.config.norm_first else self.norm(x))
        bias = padding_bias(steps, x.shape[1])
        for block in list(self.blocks)[:depth]:
            x = self.run(block, x, bias)
        return steps.zero_padding(self.norm(x) if self.config.norm_first and not depth else x)
