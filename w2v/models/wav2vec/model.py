"""wav2vec: convolutions that give z, an optional quantiser, and an aggregator that gives c."""

from collections.abc import Iterator
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from w2v.models.base import Encoder, Request
from w2v.models.geometry import Geometry
from w2v.models.quantizers import GumbelQuantizer, KMeansQuantizer, Quantizer
from w2v.models.wav2vec.blocks import FeatureEncoder, Taps, build_aggregator
from w2v.models.wav2vec.config import Wav2VecConfig
from w2v.models.wav2vec.long_audio import long_layer
from w2v.ops.lengths import Lengths


class Wav2Vec(Encoder):
    config: Wav2VecConfig
    causal = True
    default_preset = "wav2vec_tiny"

    def __init__(self, config: Wav2VecConfig) -> None:
        super().__init__()
        self.config = config
        self.encoder = FeatureEncoder(config)
        self.geometry = self.encoder.geometry()
        self.quantizer: Quantizer | None = None
        if config.vq_type == "gumbel":
            hidden_layers = config.vq_depth - 1
            self.quantizer = GumbelQuantizer(
                self.encoder.width, config, hidden_layers, config.activation
            )
        elif config.vq_type == "kmeans":
            self.quantizer = KMeansQuantizer(self.encoder.width, config, config.vq_gamma)
        self.aggregator = build_aggregator((self.quantizer or self.encoder).width, config)

    def encode(
        self, waveforms: Tensor, lengths: Lengths, request: Request
    ) -> Iterator[tuple[str, Any]]:
        taps, depth = self._taps("encoder", request)
        x = self.encoder(waveforms, lengths, depth, taps)
        yield from ((f"encoder.{number}", output) for number, output in taps.items())
        x = self.compress(x)
        x = request.mask.zero_z_channels(x) if request.mask else x
        yield "z", x

        frames = self.geometry.lengths(lengths)
        if self.quantizer:
            quantized = self.quantizer(x, frames, request.update)
            x = quantized.vectors
            yield "quantized", quantized
            yield "codes", quantized.codes
            yield "q", x

        x = request.mask.zero(x) if request.mask else x
        x = F.dropout(x, self.config.dropout_features, self.training)
        taps, depth = self._taps("aggregator", request)
        x = self.aggregator(x, frames, depth, taps)
        yield from ((f"aggregator.{number}", output) for number, output in taps.items())
        yield "c", F.dropout(x, self.config.dropout_agg, self.training)

    def compress(self, x: Tensor) -> Tensor:
        return x.abs().log1p() if self.config.log_compression else x

    def layer_widths(self) -> dict[str, int]:
        widths = {f"encoder.{i}": width for i, width in enumerate(self.encoder.widths)}
        widths["z"] = self.encoder.width
        if self.quantizer:
            widths |= {"codes": self.quantizer.groups, "q": self.quantizer.width}
        widths |= {f"aggregator.{i}": width for i, width in enumerate(self.aggregator.widths)}
        return widths | {"c": self.aggregator.width}

    def layer_geometry(self, name: str) -> Geometry:
        stack, _, number = name.partition(".")
        return self.encoder.geometry(int(number) + 1) if stack == "encoder" else self.geometry

    def convolutions(self) -> list[nn.Module]:
        return [self.encoder]

    def is_exact_in_chunks(self, name: str) -> bool:
        return True

    def layer_in_chunks(self, name: str, audio: Tensor) -> Tensor:
        return long_layer(self, name, audio)

    def _taps(self, stack: str, request: Request) -> tuple[Taps, int | None]:
        """The wanted blocks of a stack, and how many must run (None: all)."""
        wanted = [name for name in self.layer_names() if name in request.layers]
        numbers = [int(name.partition(".")[2]) for name in wanted if name.startswith(f"{stack}.")]
        ends_here = wanted[-1].startswith(f"{stack}.")
        return dict.fromkeys(numbers), numbers[-1] + 1 if ends_here else None
