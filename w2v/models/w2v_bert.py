"""w2v-BERT 2.0: Conformer blocks with causal convolutions, on pairs of filterbank frames."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from w2v.models.base import Request
from w2v.models.conformer import ConformerBlock, ConvModule
from w2v.models.fbank import FBANK, Fbank
from w2v.models.geometry import Geometry, batch_frames
from w2v.models.layers import Attention, Conv, distances
from w2v.models.limits import MOST_TAPS
from w2v.models.masked import FeedForward, MaskedConfig, MaskVectorEncoder
from w2v.ops.attention import Padding
from w2v.ops.lengths import Lengths
from w2v.utils.settings import check_limit, check_range, setting

BINS = 80
JOINED = 2  # filterbank frames in one of z
ADAPTER = "adapter"  # the layer after c that many fine-tuned copies have
_MOST_ADAPTER_LAYERS = 8


@dataclass
class W2vBertConfig(MaskedConfig):
    """The defaults are the published model."""

    name: str = "w2v_bert"
    vq_type: str = "none"
    width: int = 1024
    layers: int = 24
    heads: int = 16
    dropout: float = 0.0
    dropout_attention: float = 0.0
    dropout_inputs: float = setting(0.0, "dropout on z", training_only=True)
    dropout_conv: float = setting(0.1, "dropout after each convolution module", training_only=True)
    kernel: int = setting(31, "kernel of the causal depthwise convolution")
    farthest_back: int = setting(64, "attention tells distances apart up to this many frames back")
    farthest_ahead: int = setting(8, "the same limit, in frames ahead")
    adapter_layers: int = setting(0, "layers after c, each of which halves the frame rate")

    def __post_init__(self) -> None:
        self.check_blocks()
        self.check_codebook(BINS * JOINED)
        check_range("model", self, "dropout_inputs dropout_conv", at_least=0, below=1)
        check_range("model", self, "kernel", at_least=1)
        check_range("model", self, "farthest_back farthest_ahead adapter_layers", at_least=0)
        check_limit("model", self, "kernel farthest_back farthest_ahead", MOST_TAPS)
        check_limit("model", self, "adapter_layers", _MOST_ADAPTER_LAYERS)


class _RelativeKeyAttention(Attention):
    """Shaw et al. (2018): a query also meets a learnt key for each distance, up to a limit."""

    def __init__(self, config: W2vBertConfig) -> None:
        super().__init__(config.width, config.heads, config.dropout_attention)
        count = config.farthest_back + 1 + config.farthest_ahead
        self.distance_keys = nn.Parameter(torch.zeros(count, config.width // config.heads))

    def position_scores(self, x: Tensor, query: Tensor, positions: Tensor) -> Tensor:
        # Score the few distances, then spread those scores: no [T, T, channels] table is made.
        scores = query @ (self.distance_keys.T / math.sqrt(query.shape[3]))
        return scores.gather(3, positions.expand(*query.shape[:2], -1, -1))


class _Halving(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.conv = Conv(width, 2 * width, 3, stride=2)

    def forward(self, x: Tensor, frames: Lengths) -> Tensor:
        return F.glu(self.conv(F.pad(frames.zero_padding(self.norm(x)), (0, 0, 1, 1))))


class _AdapterLayer(nn.Module):
    def __init__(self, config: W2vBertConfig) -> None:
        super().__init__()
        self.residual = _Halving(config.width)
        self.attended = _Halving(config.width)
        self.attention = Attention(config.width, config.heads, config.dropout_attention)
        self.drop = nn.Dropout(config.dropout_conv)
        self.norm = nn.LayerNorm(config.width)
        self.feed_forward = FeedForward(config, nn.ReLU(), config.dropout)

    def forward(self, x: Tensor, frames: Lengths) -> Tensor:
        y = self.attended(x, frames)
        y = self.attention(y, Padding.of(frames.after(1, 2), y.shape[1]))
        x = self.residual(x, frames).to(x.dtype) + self.drop(y)
        return x + self.feed_forward(self.norm(x))


class W2vBert(MaskVectorEncoder):
    config: W2vBertConfig
    default_preset = "published/w2v_bert"

    def __init__(self, config: W2vBertConfig) -> None:
        super().__init__()
        self.config = config
        self.geometry = FBANK.then(JOINED, JOINED)
        self.input_width = BINS * JOINED
        self.fbank = Fbank(BINS)
        self.input_norm = nn.LayerNorm(self.input_width)
        self.projection = nn.Linear(self.input_width, config.width)
        self.mask_vector = nn.Parameter(torch.rand(config.width))
        attention = partial(_RelativeKeyAttention, config)
        conv = partial(ConvModule, config.width, config.kernel, True, config.dropout_conv)
        self.blocks = nn.ModuleList(
            ConformerBlock(config, attention, conv) for _ in range(config.layers)
        )
        self.adapter = nn.ModuleList(_AdapterLayer(config) for _ in range(config.adapter_layers))

    def front_end(self, waveforms: Tensor, lengths: Lengths) -> tuple[Tensor, Lengths]:
        x, _ = self.fbank(waveforms, lengths)
        count = batch_frames(waveforms, self.geometry)
        # An odd last frame counts in each bin's statistics, and is then dropped.
        x = F.pad(x, (0, 0, 0, 1))[:, : JOINED * count]
        x = x.unflatten(1, (count, JOINED)).flatten(2)  # [B, T, JOINED * BINS]
        return x, self.geometry.lengths(lengths)

    def contextualise(
        self, z: Tensor, frames: Lengths, request: Request
    ) -> Iterator[tuple[str, Tensor]]:
        back = self.config.farthest_back
        x = self.drop(z.to(self.mask_vector.dtype))  # fp32 under autocast
        padding = Padding.of(frames, x.shape[1])
        positions = distances(x).clamp(-back, self.config.farthest_ahead) + back
        x = yield from self.run_blocks(self.blocks, request, x, padding, positions)
        yield "c", x
        for layer in self.adapter:
            x = self.run(layer, x, frames)
            frames = frames.after(1, 2)
        if self.adapter:
            yield ADAPTER, x

    def layer_widths(self) -> dict[str, int]:
        return super().layer_widths() | ({ADAPTER: self.config.width} if self.adapter else {})

    def layer_geometry(self, name: str) -> Geometry:
        halvings = self.config.adapter_layers if name == ADAPTER else 0
        return self.geometry.subsampled(2**halvings)
