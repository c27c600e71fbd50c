"""The convolutional stacks of wav2vec."""

import math
from collections.abc import Callable, Iterator
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from w2v.models.base import Recomputable
from w2v.models.geometry import Geometry
from w2v.models.wav2vec.config import Wav2VecConfig
from w2v.ops.conv import conv
from w2v.ops.lengths import Lengths
from w2v.ops.norm import norm_act
from w2v.ops.waveform_layer import WaveformLayer


class Block(nn.Module):
    """A convolution, a norm over the whole utterance and an activation."""

    norm_gain: Tensor
    norm_bias: Tensor
    skips: bool

    def __init__(self, inputs: int, layer: list[int], bias: bool, config: Wav2VecConfig) -> None:
        super().__init__()
        self.width, self.kernel, self.stride = layer
        self.conv = nn.Conv1d(inputs, self.width, self.kernel, self.stride, bias=bias)
        self.activation = config.activation
        self.skip_scale = math.sqrt(config.residual_scale)
        for name, start in (("norm_gain", torch.ones), ("norm_bias", torch.zeros)):
            if config.non_affine_group_norm:
                self.register_buffer(name, start(self.width), persistent=False)
            else:
                self.register_parameter(name, nn.Parameter(start(self.width)))

    def convolve(self, x: Tensor) -> Tensor:
        return conv(x, self.conv.weight, self.conv.bias, self.stride)

    def normalise(self, x: Tensor, lengths: Lengths, kept: bool = False) -> Tensor:
        return norm_act(x, lengths, self.norm_gain, self.norm_bias, self.activation, kept)


class EncoderBlock(Block):
    def __init__(self, inputs: int, layer: list[int], config: Wav2VecConfig) -> None:
        super().__init__(inputs, layer, False, config)
        nn.init.kaiming_normal_(self.conv.weight)
        self.skips = config.skip_connections_feat and inputs == self.width

    def forward(
        self, x: Tensor | WaveformLayer, before: Lengths, after: Lengths
    ) -> Tensor | WaveformLayer:
        """The first block puts off its work, which the second can then do together with its own."""
        if isinstance(x, WaveformLayer):
            if not self.skips:
                return self.normalise(x.convolved(self.conv.weight, self.stride), after, kept=True)
            x = x.output()
        if self.conv.in_channels == 1 and not self.skips:
            weights = (self.conv.weight, self.stride, self.norm_gain, self.norm_bias)
            return WaveformLayer(x, after, *weights, self.activation)
        y = self.normalise(self.convolve(x), after, kept=not self.skips)
        if not self.skips:
            return y
        step = before.each // after.each.clamp(min=1)  # each row's own, so padding has no say
        frames = torch.arange(y.shape[1], device=y.device) * step[:, None]
        frames = frames.clamp(max=x.shape[1] - 1)[..., None].expand(-1, -1, self.width)
        return (y + after.zero_padding(x.gather(1, frames))) * self.skip_scale


class AggregatorBlock(Block):
    def __init__(self, inputs: int, layer: list[int], config: Wav2VecConfig) -> None:
        super().__init__(inputs, layer, not config.no_conv_bias, config)
        self.zero_pad, self.dropout = config.agg_zero_pad, config.dropout
        self.skips = config.skip_connections_agg
        widens = self.skips and inputs != self.width
        self.shortcut = nn.Linear(inputs, self.width, bias=False) if widens else nn.Identity()

    def pad(self, x: Tensor, frames: int) -> Tensor:
        edge = torch.zeros_like(x[:, :1]) if self.zero_pad else x[:, :1]
        return torch.cat([edge.expand(-1, frames, -1), x], dim=1)

    def forward(self, x: Tensor, lengths: Lengths) -> Tensor:
        y = self.convolve(self.pad(x, self.kernel - 1))[:, : x.shape[1]]
        y = self.normalise(F.dropout(y, self.dropout, self.training), lengths)
        return (y + self.shortcut(x)) * self.skip_scale if self.skips else y


class Stack(Recomputable):
    def __init__(
        self,
        make_block: Callable[[int, list[int], Wav2VecConfig], Block],
        inputs: int,
        layers: list[list[int]],
        config: Wav2VecConfig,
    ) -> None:
        super().__init__()
        widths = [inputs] + [layer[0] for layer in layers]
        blocks = (make_block(widths[i], layer, config) for i, layer in enumerate(layers))
        self.blocks = nn.ModuleList(blocks)
        self.width, self.widths = widths[-1], widths[1:]

    def first(self, depth: int | None) -> Iterator[Block]:
        return iter(list(self.blocks)[:depth])  # type: ignore[arg-type]


class FeatureEncoder(Stack):
    def __init__(self, config: Wav2VecConfig) -> None:
        super().__init__(EncoderBlock, 1, config.conv_feature_layers, config)

    def geometry(self, depth: int | None = None) -> Geometry:
        geometry = Geometry()
        for block in self.first(depth):
            geometry = geometry.then(block.kernel, block.stride)
        return geometry

    def forward(
        self, waveforms: Tensor, lengths: Lengths, depth: int | None = None
    ) -> tuple[Tensor, Lengths]:
        """[B, samples] to [B, T, C] through the first `depth` blocks. T is at least 1."""
        x: Any
        x, frames = whole_strides(waveforms, lengths, self.geometry(1), self.geometry(depth))
        for block in self.first(depth):
            before, lengths = lengths, lengths.after(block.kernel, block.stride)
            x = self.run(block, x, before, lengths)
        return (x.output() if isinstance(x, WaveformLayer) else x)[:, :frames], lengths


def whole_strides(
    waveforms: Tensor, lengths: Lengths, first: Geometry, last: Geometry
) -> tuple[Tensor, int]:
    """[B, samples, 1], padded so that each layer's frames are a multiple of the next one's stride.

    Also the frames that the last layer has for the unpadded batch, at least 1.
    """
    # In this form the compiler can tell that every size is positive.
    spare = cast(int, torch.sym_max(0, waveforms.shape[1] - last.receptive_field))
    frames = spare // last.stride + 1
    strides = frames + math.ceil((last.receptive_field - 1) / last.stride)
    padded = first.samples(strides * (last.stride // first.stride))
    padded += max(0, first.stride - first.receptive_field)
    x = lengths.zero_padding(waveforms[..., None])
    return F.pad(x, (0, 0, 0, padded - waveforms.shape[1])), frames


class ConvAggregator(Stack):
    def __init__(self, inputs: int, config: Wav2VecConfig) -> None:
        super().__init__(AggregatorBlock, inputs, config.conv_aggregator_layers, config)

    def forward(self, x: Tensor, lengths: Lengths, depth: int | None = None) -> Tensor:
        for block in self.first(depth):
            x = self.run(block, x, lengths)
        return x


class GruAggregator(nn.Module):
    def __init__(self, inputs: int, config: Wav2VecConfig) -> None:
        super().__init__()
        self.gru = nn.GRU(inputs, config.gru_dim, batch_first=True)
        self.width, self.widths = config.gru_dim, [config.gru_dim]

    def forward(self, x: Tensor, lengths: Lengths, depth: int | None = None) -> Tensor:
        # Padding follows the real frames, so a forward GRU never carries it into them.
        return lengths.zero_padding(self.gru(x.float())[0])
