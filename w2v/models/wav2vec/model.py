"""wav2vec: an encoder that gives z, an optional quantiser, and an aggregator that gives c."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from w2v.models.base import AnyLengths, Encoder, Features
from w2v.models.geometry import Geometry
from w2v.models.quantizers import GumbelQuantizer, KMeansQuantizer, Quantizer
from w2v.models.wav2vec.blocks import ConvAggregator, FeatureEncoder, GruAggregator
from w2v.models.wav2vec.config import Wav2VecConfig
from w2v.ops.lengths import Lengths
from w2v.ops.scores import step_scores


class Wav2Vec(Encoder):
    def __init__(self, config: Wav2VecConfig) -> None:
        super().__init__()
        self.config = config
        self.encoder = FeatureEncoder(config)
        self.geometry = self.encoder.geometry()
        self.quantizer: Quantizer | None = None
        if config.vq_type == "gumbel":
            hidden = (config.vq_depth - 1, config.activation)
            self.quantizer = GumbelQuantizer(self.encoder.width, config, *hidden)
        elif config.vq_type == "kmeans":
            self.quantizer = KMeansQuantizer(self.encoder.width, config, config.vq_gamma)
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

    def layer_widths(self) -> dict[str, int]:
        widths = {f"encoder.{i}": width for i, width in enumerate(self.encoder.widths)}
        widths["z"] = self.encoder.width
        if self.quantizer:
            widths |= {"codes": self.quantizer.groups, "q": self.quantizer.width}
        widths |= {f"aggregator.{i}": width for i, width in enumerate(self.aggregator.widths)}
        return widths | {"c": self.aggregator.width}

    def layer_geometry(self, layer: str) -> Geometry:
        part, depth = self.locate(layer)
        return self.encoder.geometry(depth if part == "encoder" else None)

    def layer(
        self, name: str, waveforms: Tensor, lengths: AnyLengths = None
    ) -> tuple[Tensor, Tensor]:
        part, depth = self.locate(name)
        if part == "encoder":
            x, frames = self.encoder(*self.checked(waveforms, lengths), depth)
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
        x, frames = self.encoder(*self.checked(waveforms, lengths))
        return self.compress(x), frames
