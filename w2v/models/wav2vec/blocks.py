"""The convolutional stacks of wav2vec."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from w2v.models.base import Recomputable
from w2v.models.geometry import Geometry, batch_frames, pad_audio
from w2v.models.layers import Conv, is_observed
from w2v.models.wav2vec.config import Wav2VecConfig
from w2v.ops.lengths import Lengths
from w2v.ops.norm import norm_act
from w2v.ops.waveform_layer import WaveformLayer
from w2v.utils.devices import as_product_input, full_precision

Taps = dict[int, Tensor | None]  # a stack fills in the outputs of these blocks


class Block(nn.Module):
    """A convolution, a norm over the whole utterance and an activation."""

    norm_gain: Tensor
    norm_bias: Tensor
    skips: bool

    def __init__(self, inputs: int, layer: list[int], bias: bool, config: Wav2VecConfig) -> None:
        super().__init__()
        self.width, self.kernel, self.stride = layer
        self.conv = Conv(inputs, self.width, self.kernel, self.stride, bias=bias)
        self.activation = config.activation
        self.skip_scale = math.sqrt(config.residual_scale)
        for name, start in (("norm_gain", torch.ones), ("norm_bias", torch.zeros)):
            if config.non_affine_group_norm:
                # No checkpoint fills this buffer, so it must never be on `meta`.
                self.register_buffer(name, start(self.width, device="cpu"), persistent=False)
            else:
                self.register_parameter(name, nn.Parameter(start(self.width)))

    def normalise(self, x: Tensor, lengths: Lengths, kept: bool = False) -> Tensor:
        return norm_act(x, lengths, self.norm_gain, self.norm_bias, self.activation, kept)


class EncoderBlock(Block):
    def __init__(self, inputs: int, layer: list[int], config: Wav2VecConfig) -> None:
        super().__init__(inputs, layer, False, config)
        nn.init.kaiming_normal_(self.conv.weight)
        self.skips = config.skip_connections_feat and inputs == self.width

    def forward(self, x: Tensor, before: Lengths, trim: bool = True) -> Tensor:
        after = before.after(self.kernel, self.stride)
        y = self.conv(x) if trim else self.conv(x, trim=False)
        y = self.normalise(y, after, kept=not self.skips)
        if not self.skips:
            return y
        step = before.each // after.each.clamp(min=1)  # for each row, so padding cannot move it
        frames = torch.arange(y.shape[1], device=y.device) * step[:, None]
        frames = frames.clamp(max=x.shape[1] - 1)[..., None].expand(-1, -1, self.width)
        return (y + after.zero_padding(x.gather(1, frames))) * self.skip_scale


class AggregatorBlock(Block):
    def __init__(self, inputs: int, layer: list[int], config: Wav2VecConfig) -> None:
        super().__init__(inputs, layer, not config.no_conv_bias, config)
        self.zero_pad = config.agg_zero_pad
        self.dropout = config.dropout
        self.skips = config.skip_connections_agg
        widens = self.skips and inputs != self.width
        self.shortcut = nn.Linear(inputs, self.width, bias=False) if widens else nn.Identity()

    def pad(self, x: Tensor, frames: int) -> Tensor:
        edge = torch.zeros_like(x[:, :1]) if self.zero_pad else x[:, :1]
        return torch.cat([edge.expand(-1, frames, -1), x], dim=1)

    def forward(self, x: Tensor, lengths: Lengths) -> Tensor:
        y = self.conv(self.pad(x, self.kernel - 1))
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
        self.widths = [layer[0] for layer in layers]
        self.width = self.widths[-1]
        sizes = zip([inputs, *self.widths], layers, strict=False)
        self.blocks = nn.ModuleList(make_block(width, layer, config) for width, layer in sizes)

    def first(self, depth: int | None) -> list[Any]:
        return list(self.blocks)[:depth]


class FeatureEncoder(Stack):
    def __init__(self, config: Wav2VecConfig) -> None:
        super().__init__(EncoderBlock, 1, config.conv_feature_layers, config)

    def geometry(self, depth: int | None = None) -> Geometry:
        geometry = Geometry()
        for block in self.first(depth):
            geometry = geometry.then(block.kernel, block.stride)
        return geometry

    def forward(
        self,
        waveforms: Tensor,
        lengths: Lengths,
        depth: int | None = None,
        taps: Taps | None = None,
    ) -> Tensor:
        """[B, samples] to [B, T, C] through the first `depth` blocks. T is at least 1."""
        blocks = self.first(depth)
        taps = {} if taps is None else taps
        observed = is_observed(blocks)
        x = pad_audio(waveforms, lengths, self.geometry(1), self.geometry(depth), not observed)
        needs_first_output = observed or 0 in taps or any(block.skips for block in blocks[:2])
        fused = len(blocks) > 1 and not needs_first_output
        for number in range(1 if fused else 0, len(blocks)):
            if fused and number == 1:
                x = self.run(self._first_two, x, lengths)
            else:
                x = self.run(blocks[number], x, self.geometry(number).lengths(lengths), observed)
            if number in taps:
                taps[number] = x[:, : batch_frames(waveforms, self.geometry(number + 1))]
        return x[:, : batch_frames(waveforms, self.geometry(depth))]

    def _first_two(self, audio: Tensor, lengths: Lengths) -> Tensor:
        """The first two blocks are fused, because the first one's output is the largest tensor."""
        first, second = self.first(2)
        frames = self.geometry(1).lengths(lengths)
        norm = (first.norm_gain, first.norm_bias, first.activation)
        layer = WaveformLayer(audio, frames, first.conv.weight, first.stride, *norm)
        y = layer.convolved(second.conv.weight, second.stride)
        return second.normalise(y, frames.after(second.kernel, second.stride), kept=True)


class ConvAggregator(Stack):
    def __init__(self, inputs: int, config: Wav2VecConfig) -> None:
        super().__init__(AggregatorBlock, inputs, config.conv_aggregator_layers, config)

    def forward(
        self, x: Tensor, lengths: Lengths, depth: int | None = None, taps: Taps | None = None
    ) -> Tensor:
        # CUDA's autocast makes z fp32. Each block scales the residual sum down, so half will do.
        x = as_product_input(x)
        for number, block in enumerate(self.first(depth)):
            x = self.run(block, x, lengths)
            if taps and number in taps:
                taps[number] = x
        return x


class GruAggregator(nn.Module):
    def __init__(self, inputs: int, config: Wav2VecConfig) -> None:
        super().__init__()
        self.gru = nn.GRU(inputs, config.gru_dim, batch_first=True)
        self.width = config.gru_dim
        self.widths = [self.width]

    def forward(
        self, x: Tensor, lengths: Lengths, depth: int | None = None, taps: Taps | None = None
    ) -> Tensor:
        # Padding follows the real frames, so a forward GRU never carries it into them.
        with full_precision(x):  # cuDNN's autocast is fp16 even under bf16, without a loss scale
            x = lengths.zero_padding(self.gru(x.float())[0])
        if taps:
            taps[0] = x
        return x


def build_aggregator(inputs: int, config: Wav2VecConfig) -> ConvAggregator | GruAggregator:
    return (GruAggregator if config.aggregator == "gru" else ConvAggregator)(inputs, config)
