"""An encoder with a head that gives one answer for a whole utterance."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from w2v.errors import require
from w2v.models.base import BLOCKS_INPUT, Encoder, Features, Request
from w2v.models.geometry import ENDLESS, Geometry
from w2v.models.heads import Head
from w2v.models.masked import MaskedEncoder
from w2v.models.recogniser import AUTO, LOGITS, FineTuned, Readout, ReadoutConfig, layers_like_c
from w2v.ops.lengths import Lengths
from w2v.utils.settings import SAMPLE_RATE, check_range, setting

MIX_GAIN = 10.0  # at the head's learning rate, the layers' shares would hardly move in a short run


@dataclass
class PooledConfig(ReadoutConfig):
    layer: str = setting(AUTO, "the layers that the head mixes, as A+B; auto: all", common=True)
    standardise: bool = setting(False, "standardise the mix")
    standardise_channels: bool = setting(True, "standardise each layer's channels before the mix")
    spans: int = setting(1, "the layers are averaged over this many equal parts of an utterance")
    silence_ms: int = setting(0, "silence that the encoder hears before and after each utterance")

    def check_layers(self, encoder: Encoder) -> None:
        super().check_layers(encoder)
        check_range("task", self, "spans", at_least=1, below=100)
        check_range("task", self, "silence_ms", at_least=0, below=10_000)
        require(not self.log_mel, "A classifier reads only layers. Leave task.log_mel out.")


class PooledReadout(Readout):
    """Each layer's mean over time, a learnt mix of those, and a head. An utterance is one frame."""

    config: PooledConfig
    temperature: Tensor
    needs_survey = False

    def __init__(self, config: PooledConfig, encoder: Encoder, outputs: int) -> None:
        super().__init__(config, encoder, outputs)
        self.mixed = self.layers = layers_like_c(encoder) if config.layer == AUTO else config.layers
        if config.layer == AUTO and isinstance(encoder, MaskedEncoder):  # as transformers mixes
            self.layers = self.layers[1:-1]  # the blocks, without z and c
            self.mixed = [BLOCKS_INPUT, *self.layers]
        self.frame_geometry = self.input_geometry
        self.geometry = self.input_geometry = Geometry(self.frame_geometry.receptive_field, ENDLESS)
        self.width = config.spans * encoder.layer_widths()[self.layers[0]]
        self.layer_width = len(self.mixed) * self.width
        self.register_buffer("channel_mean", torch.zeros(self.layer_width))
        self.register_buffer("channel_deviation", torch.ones(self.layer_width))
        self.register_buffer("temperature", torch.ones(()))
        self.mixing = nn.Parameter(torch.zeros(len(self.mixed)))
        self.head = Head(config.head, self.width, config.head.frame_ms, outputs)
        nn.init.zeros_(self.head.output.weight)  # random ones would be noise to unlearn

    def with_silence(self, waveforms: Tensor, lengths: Lengths) -> tuple[Tensor, Lengths]:
        """What the encoder hears. `gather` takes these lengths, and so averages the silence too."""
        if not (side := self.config.silence_ms * SAMPLE_RATE // 1000):
            return waveforms, lengths
        real = lengths.zero_padding(waveforms[..., None])[..., 0]
        longer = Lengths(lengths.each + 2 * side, lengths.shortest + 2 * side)
        return F.pad(real, (side, side)), longer

    def gather(self, features: Features, lengths: Lengths) -> Tensor:
        """[B, 1, layers * spans * C]. A frame on the edge of two spans is shared between them."""
        layers = features.extras | features.layers
        frames = self.frame_geometry.lengths(lengths)
        spans = self.config.spans
        device = frames.each.device
        step = spans / frames.each.clamp(min=1)[:, None, None]  # a frame's length, in spans
        numbers = torch.arange(layers[self.layers[0]].shape[1], device=device)
        starts = step * numbers - torch.arange(spans, device=device)[:, None]
        shares = (starts + step).clamp(0, 1) - starts.clamp(0, 1)  # [B, spans, T]
        means = [
            (shares[..., None] * frames.zero_padding(layers[name])[:, None]).sum(2)
            for name in self.mixed
        ]
        return torch.cat(means, dim=1).flatten(1)[:, None]

    def head_input(self, x: Tensor, waveforms: Tensor, lengths: Lengths) -> tuple[Tensor, Lengths]:
        x = ((x - self.channel_mean) / self.channel_deviation).unflatten(2, (-1, self.width))
        x = (self.shares()[:, None] * x).sum(2)
        x = F.layer_norm(x, x.shape[2:]) if self.standardise else x
        return x, self.geometry.lengths(lengths)

    def logits(self, x: Tensor, waveforms: Tensor, lengths: Lengths) -> Tensor:
        return super().logits(x, waveforms, lengths).float() / self.temperature

    def shares(self) -> Tensor:
        """Of each layer in the mix."""
        return (MIX_GAIN * self.mixing).softmax(0)

    def set_statistics(self, mean: Tensor, variance: Tensor) -> None:
        """Each deviation is a layer's times a channel's, so that `as_linear` can absorb both."""
        variance = variance.view(-1, self.width) + 1e-12
        of_layers = variance.mean(1, keepdim=True)
        of_channels = (variance / of_layers).mean(0).clamp(min=1e-3)
        self.channel_mean.copy_(mean)
        self.channel_deviation.copy_((of_layers * of_channels).sqrt().flatten())

    @torch.no_grad()
    def as_linear(self) -> tuple[Tensor, Tensor, Tensor]:
        """The shares, weight and bias that give a linear head's logits from the raw layers."""
        output = self.head.output
        scales = self.shares()[:, None] / self.channel_deviation.view(-1, self.width)
        offset = (scales * self.channel_mean.view(-1, self.width)).sum(0)
        weight = output.weight * scales.sum(0) / self.temperature
        bias = (output.bias - output.weight @ offset) / self.temperature
        return scales[:, 0] / scales[:, 0].sum(), weight, bias


class Classifier(FineTuned):
    """Its layer `logits` is [B, 1, labels], and their softmax is calibrated."""

    readout: PooledReadout
    confusions: Counter[tuple[str, str]] | None = None  # in validation, by (label, answer)

    def encode(
        self, waveforms: Tensor, lengths: Lengths, request: Request
    ) -> Iterator[tuple[str, Any]]:
        if list(request.layers) != [LOGITS]:  # the encoder's own layers have no added silence
            yield from self.encoder.encode(waveforms, lengths, request)
        heard, heard_lengths = self.readout.with_silence(waveforms, lengths)
        features = self.encoder(heard, heard_lengths, request.mask, self.readout.layers)
        pooled = self.readout.gather(features, heard_lengths)
        yield LOGITS, self.readout.logits(pooled, waveforms, lengths)

    @property
    def labels(self) -> list[str]:
        return self.vocabulary["outputs"]
