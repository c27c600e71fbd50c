"""Convolutions on log-mel features, without attention: the encoder for little audio and a CPU."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from w2v.errors import require
from w2v.models.base import Encoder, Recomputable, Request
from w2v.models.geometry import batch_frames
from w2v.models.limits import MOST_CHANNELS, MOST_INNER, MOST_LAYERS, MOST_TAPS
from w2v.models.log_mel import EVERY_10_MS, MOST_BINS, LogMel, standardise_bins
from w2v.ops.lengths import Lengths
from w2v.utils.settings import Settings, check_limit, check_range, setting

_MOST_SUBSAMPLING = 16


@dataclass
class ConvNetConfig(Settings):
    name: str = "convnet"
    bins: int = setting(40, "log-mel bins")
    subsampling: int = setting(4, "10 ms frames in one step")
    width: int = setting(192, "channels of each block")
    layers: int = setting(6, "number of blocks")
    kernel: int = setting(5, "kernel of the depthwise convolution; odd")
    feed_forward: int = setting(512, "width inside a block")
    dropout: float = setting(0.0, "dropout on each block's output", training_only=True)

    def __post_init__(self) -> None:
        check_range("model", self, "bins", at_least=1, below=MOST_BINS + 1)
        check_range("model", self, "subsampling width layers kernel feed_forward", at_least=1)
        check_range("model", self, "dropout", at_least=0, below=1)
        require(self.kernel % 2, f"model.kernel={self.kernel} must be odd: use {self.kernel + 1}.")
        check_limit("model", self, "subsampling", _MOST_SUBSAMPLING)
        check_limit("model", self, "width", MOST_CHANNELS)
        check_limit("model", self, "layers", MOST_LAYERS)
        check_limit("model", self, "kernel", MOST_TAPS)
        check_limit("model", self, "feed_forward", MOST_INNER)


class _Block(nn.Module):
    """A ConvNeXt block in one dimension: it mixes each channel over time, then the channels."""

    def __init__(self, config: ConvNetConfig) -> None:
        super().__init__()
        width = config.width
        self.depthwise = nn.Conv2d(width, width, (1, config.kernel), padding="same", groups=width)
        self.norm = nn.LayerNorm(width)
        self.widen = nn.Linear(width, config.feed_forward)
        self.narrow = nn.Linear(config.feed_forward, width)
        self.drop = nn.Dropout(config.dropout)

    def forward(
        self, x: Tensor, frames: Lengths, with_branch: bool = False
    ) -> Tensor | tuple[Tensor, Tensor]:
        image = frames.zero_padding(x)[:, None].permute(0, 3, 1, 2)  # channels-last, of height 1
        y = self.norm(self.depthwise(image).permute(0, 2, 3, 1).squeeze(1).to(x.dtype))
        branch = self.narrow(F.relu(self.widen(y)))
        x = x + self.drop(branch)
        return (x, branch) if with_branch else x


class ConvNet(Encoder, Recomputable):
    config: ConvNetConfig
    default_task = "best_rq"
    default_preset = "best_rq_small"

    def __init__(self, config: ConvNetConfig) -> None:
        super().__init__()
        self.config = config
        self.geometry = EVERY_10_MS.then(config.subsampling, config.subsampling)
        self.log_mel = LogMel(EVERY_10_MS, config.bins)
        self.projection = nn.Linear(config.bins * config.subsampling, config.width)
        self.blocks = nn.ModuleList(_Block(config) for _ in range(config.layers))
        self.norm = nn.LayerNorm(config.width)

    def layer_widths(self) -> dict[str, int]:
        blocks = [f"block.{number}" for number in range(self.config.layers)]
        return dict.fromkeys(["z", *blocks, "c"], self.config.width)

    def feed_forward_layers(self) -> list[str]:
        return [f"feed_forward.{number}" for number in range(self.config.layers)]

    def encode(
        self, waveforms: Tensor, lengths: Lengths, request: Request
    ) -> Iterator[tuple[str, Any]]:
        joined = self.config.subsampling
        steps = batch_frames(waveforms, self.geometry)
        frames = self.geometry.lengths(lengths)
        x = request.front_end
        if x is None:
            x = standardise_bins(*self.log_mel(waveforms, lengths)).to(waveforms.dtype)
        yield "front_end", x
        mask = request.mask
        if mask and mask.bin_mixing is not None:
            x = x @ mask.bin_mixing.to(x.dtype)
        x = F.pad(x, (0, 0, 0, joined))[:, : joined * steps]
        x = x.unflatten(1, (steps, joined)).flatten(2)  # [B, T, joined * bins]
        z = self.projection(mask.zero(x) if mask else x)
        z = mask.zero_z_channels(z) if mask else z
        yield "z", z
        x = z.to(self.norm.weight.dtype)  # under autocast the residual sum stays in fp32
        x = yield from self.run_blocks(self.blocks, request, x, frames)
        yield "c", self.norm(x)
