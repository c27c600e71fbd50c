"""wav2vec: an encoder that gives z, an optional quantiser, and an aggregator that gives c."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from w2v.errors import require, suggest
from w2v.models.blocks import ConvAggregator, Encoder, GruAggregator
from w2v.models.geometry import Geometry
from w2v.models.quantizers import QUANTIZERS, Quantized
from w2v.models.wav2vec_config import Wav2VecConfig
from w2v.ops.lengths import Lengths
from w2v.ops.scores import step_scores

AnyLengths = Lengths | Tensor | Sequence[int] | None  # in samples; None means no padding


@dataclass
class Features:
    z: Tensor  # [B, T, C], before quantisation; zero on padding
    c: Tensor  # [B, T, C']; zero on padding
    frames: Lengths
    quantized: Quantized | None = None

    @property
    def lengths(self) -> Tensor:
        """[B]: the real frames in each row."""
        return self.frames.each

    @property
    def codes(self) -> Tensor | None:
        """[B, T, groups], for a model with a quantiser."""
        return self.quantized.codes if self.quantized else None


class Wav2Vec(nn.Module):
    def __init__(self, config: Wav2VecConfig) -> None:
        super().__init__()
        self.config = config
        self.encoder = Encoder(config)
        self.geometry = self.encoder.geometry()
        quantizer = QUANTIZERS.get(config.vq_type)
        self.quantizer = quantizer(self.encoder.width, config) if quantizer else None
        width = (self.quantizer or self.encoder).width
        aggregator = GruAggregator if config.aggregator == "gru" else ConvAggregator
        self.aggregator = aggregator(width, config)
        separate = config.project_features == "new"
        self.target_aggregator = aggregator(width, config) if separate else None

        target_width = width if config.project_features == "none" else self.aggregator.width
        steps = config.prediction_steps
        bound = (target_width * steps) ** -0.5  # as fairseq's transposed convolution starts
        weight = torch.empty(steps, self.aggregator.width, target_width)
        self.step_weight = nn.Parameter(weight.uniform_(-bound, bound))
        self.step_bias = nn.Parameter(torch.empty(target_width).uniform_(-bound, bound))

    def forward(
        self,
        waveforms: Tensor,
        lengths: AnyLengths = None,
        update: int = 0,
    ) -> Features:
        """Features of 16 kHz waveforms [B, samples]. `update` sets the Gumbel temperature."""
        z, frames = self._encode(waveforms, lengths)
        quantized = self.quantizer(z, frames, update) if self.quantizer else None
        x = quantized.vectors if quantized else z
        c = self.aggregator(F.dropout(x, self.config.dropout_features, self.training), frames)
        return Features(z, F.dropout(c, self.config.dropout_agg, self.training), frames, quantized)

    def scores(self, features: Features, candidates: Tensor, offset: int) -> Tensor:
        """The prediction head; see `step_scores` for the shapes."""
        targets = features.quantized.vectors if features.quantized else features.z
        if self.config.project_features != "none":
            targets = (self.target_aggregator or self.aggregator)(targets, features.frames)
        dropout = self.config.dropout if self.training else 0.0
        head = (self.step_weight, self.step_bias)
        return step_scores(features.c, targets, candidates, *head, offset, dropout)

    def layer_names(self) -> list[str]:
        """What `layer` can return, from input to output."""
        encoder = [f"encoder.{i}" for i in range(self.encoder.depth)]
        aggregator = [f"aggregator.{i}" for i in range(self.aggregator.depth)]
        return [*encoder, "z", *(["codes", "q"] if self.quantizer else []), *aggregator, "c"]

    def locate(self, layer: str) -> tuple[str, int | None]:
        """A layer's part, and how many of that part's blocks lead to it (None: all)."""
        names = self.layer_names()
        require(layer in names, f"This model has no layer {layer}. {suggest(layer, names)}")
        part, _, index = layer.partition(".")
        return part, int(index) + 1 if index else None

    def layer_geometry(self, layer: str) -> Geometry:
        part, depth = self.locate(layer)
        return self.encoder.geometry(depth if part == "encoder" else None)

    def layer(
        self, name: str, waveforms: Tensor, lengths: AnyLengths = None
    ) -> tuple[Tensor, Tensor]:
        """One layer's output [B, T, C] and its lengths, computing no more than it needs."""
        part, depth = self.locate(name)
        if part == "encoder":
            x, frames = self.encoder(waveforms, Lengths.of(lengths, waveforms), depth)
            return x, frames.each
        x, frames = self._encode(waveforms, lengths)
        if part != "z" and self.quantizer:
            quantized = self.quantizer(x, frames)
            x = quantized.codes if part == "codes" else quantized.vectors
        if part in ("aggregator", "c"):
            x = self.aggregator(x, frames, depth)
        return x, frames.each

    def compress(self, x: Tensor) -> Tensor:
        return x.abs().log1p() if self.config.log_compression else x

    def _encode(self, waveforms: Tensor, lengths: AnyLengths) -> tuple[Tensor, Lengths]:
        if waveforms.ndim != 2 or not waveforms.is_floating_point():
            found = f"{waveforms.dtype} {tuple(waveforms.shape)}"
            raise ValueError(f"waveforms must be floats of shape [batch, samples], not {found}")
        x, frames = self.encoder(waveforms.to(self.step_bias.dtype), Lengths.of(lengths, waveforms))
        return self.compress(x), frames
