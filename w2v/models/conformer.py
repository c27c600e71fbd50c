"""NeMo's Conformer on log-mel features, with LayerNorm where it has BatchNorm."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from w2v.errors import require
from w2v.models.base import Mask, Request
from w2v.models.geometry import batch_frames
from w2v.models.layers import Attention, RelativeAttention, relative_positions
from w2v.models.limits import MOST_CHANNELS, MOST_TAPS
from w2v.models.log_mel import EVERY_10_MS, MOST_BINS, LogMel, standardise_bins
from w2v.models.masked import FeedForward, MaskedConfig, MaskedEncoder
from w2v.ops.attention import Padding
from w2v.ops.lengths import Lengths
from w2v.utils.settings import check_limit, check_range, setting


@dataclass
class ConformerConfig(MaskedConfig):
    """The defaults are NeMo's large model."""

    name: str = "conformer"
    bins: int = setting(80, "log-mel bins")
    subsampling: int = setting(4, "10 ms frames in one step: 2, 4 or 8")
    subsampling_channels: int | None = setting(None, "channels of the subsampling; null: the width")
    width: int = 512
    layers: int = 18
    heads: int = 8
    kernel: int = setting(31, "kernel of the depthwise convolution; odd")
    final_dim: int = 128
    vq_vars: int = 300
    vq_dim: int = 128
    combine_groups: bool = True

    def __post_init__(self) -> None:
        self.check_blocks()
        check_range("model", self, "bins", at_least=1, below=MOST_BINS + 1)
        check_range("model", self, "subsampling_channels kernel", at_least=1)
        require(
            self.subsampling in (2, 4, 8),
            f"model.subsampling={self.subsampling} is impossible: use 2, 4 or 8.",
        )
        require(self.kernel % 2, f"model.kernel={self.kernel} must be odd: use {self.kernel + 1}.")
        require(self.width % 2 == 0, f"model.width={self.width} must be even.")
        self.check_codebook(self.bins * self.subsampling)
        check_limit("model", self, "subsampling_channels", MOST_CHANNELS)
        check_limit("model", self, "kernel", MOST_TAPS)


class ConvModule(nn.Module):
    """The Conformer's convolution module. w2v-BERT's is causal, and has no biases."""

    def __init__(self, width: int, kernel: int, causal: bool = False, dropout: float = 0.0) -> None:
        super().__init__()
        self.gate = nn.Linear(width, 2 * width, bias=not causal)
        self.out = nn.Linear(width, width, bias=not causal)
        self.past = kernel - 1 if causal else 0
        padding = "valid" if causal else "same"
        self.depthwise = nn.Conv2d(
            width, width, (1, kernel), padding=padding, groups=width, bias=not causal
        )
        self.norm = nn.LayerNorm(width)
        self.drop = nn.Dropout(dropout)

    def forward(self, x: Tensor, padding: Padding) -> Tensor:
        x = F.glu(self.gate(x))
        # Padding comes last, so it never reaches a real frame of a causal convolution.
        x = F.pad(x, (0, 0, self.past, 0)) if self.past else x * padding.real
        x = self.depthwise(x[:, None].permute(0, 3, 1, 2))  # a channels-last image of height 1
        x = self.norm(x.permute(0, 2, 3, 1).squeeze(1).to(self.norm.weight.dtype))
        return self.drop(self.out(F.silu(x)))


class ConformerBlock(nn.Module):
    def __init__(
        self,
        config: MaskedConfig,
        build_attention: Callable[[], Attention],
        build_conv: Callable[[], ConvModule],
    ) -> None:
        super().__init__()
        self.first, self.last = (FeedForward(config, nn.SiLU(), config.dropout) for _ in range(2))
        self.attention = build_attention()
        self.conv = build_conv()
        self.norms = nn.ModuleList(nn.LayerNorm(config.width) for _ in range(5))
        self.drop = nn.Dropout(config.dropout)

    def forward(self, x: Tensor, padding: Padding, positions: Tensor) -> Tensor:
        x = x.add(self.drop(self.first(self.norms[0](x))), alpha=0.5)
        x = x + self.drop(self.attention(self.norms[1](x), padding, positions))
        x = x + self.drop(self.conv(self.norms[2](x), padding))
        x = x.add(self.drop(self.last(self.norms[3](x))), alpha=0.5)
        return self.norms[4](x)


class Conformer(MaskedEncoder):
    config: ConformerConfig
    default_preset = "conformer_large"

    def __init__(self, config: ConformerConfig) -> None:
        super().__init__()
        self.config = config
        self.geometry = EVERY_10_MS.subsampled(config.subsampling)
        self.input_width = config.bins
        self.inputs_per_step = config.subsampling
        self.log_mel = LogMel(EVERY_10_MS, config.bins)
        channels = config.subsampling_channels or config.width
        self.subsample = nn.ModuleList(
            nn.Conv2d(channels if i else 1, channels, 3, stride=2, padding=1)
            for i in range(config.subsampling.bit_length() - 1)
        )
        bands = math.ceil(config.bins / config.subsampling)
        self.projection = nn.Linear(channels * bands, config.width)
        attention = partial(RelativeAttention, config.width, config.heads, config.dropout_attention)
        conv = partial(ConvModule, config.width, config.kernel)
        self.blocks = nn.ModuleList(
            ConformerBlock(config, attention, conv) for _ in range(config.layers)
        )

    def convolutions(self) -> list[nn.Module]:
        return [self.subsample]

    def front_end(self, waveforms: Tensor, lengths: Lengths) -> tuple[Tensor, Lengths]:
        x, frames = self.log_mel(waveforms, lengths)
        whole_steps = batch_frames(waveforms, self.geometry) * self.inputs_per_step
        x = F.pad(standardise_bins(x, frames), (0, 0, 0, whole_steps - x.shape[1]))
        return x.to(waveforms.dtype), frames

    def embed(self, inputs: Tensor, lengths: Lengths, mask: Mask | None) -> Tensor:
        if mask:
            hidden = mask.over(inputs.shape[1] // self.inputs_per_step)
            hidden = hidden.repeat_interleave(self.inputs_per_step, dim=1)
            inputs = mask.zero_channels(inputs).masked_fill(hidden, 0.0)
        x = inputs[:, None]  # [B, channels, frames, bands]
        for conv in self.subsample:
            x = conv(x.contiguous(memory_format=torch.channels_last))
            lengths = lengths.after(1, 2)
            x = x.where(lengths.mask(x.shape[2])[:, None], 0.0).relu_()
        return lengths.zero_padding(self.projection(x.transpose(1, 2).flatten(2)))

    def contextualise(
        self, z: Tensor, frames: Lengths, request: Request
    ) -> Iterator[tuple[str, Tensor]]:
        # Under autocast the residual sum stays in fp32, where this scale cannot overflow.
        x = self.drop(z.to(self.projection.weight.dtype) * math.sqrt(self.config.width))
        padding = Padding.of(frames, x.shape[1])
        positions = relative_positions(x.shape[1], x)
        x = yield from self.run_blocks(self.blocks, request, x, padding, positions)
        yield "c", x
