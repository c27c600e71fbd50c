"""An encoder with an acoustic head on it, and the vocabulary that its outputs stand for."""

import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from w2v.errors import require
from w2v.models.base import Encoder, Features, Request
from w2v.models.geometry import Geometry
from w2v.models.heads import Head, HeadConfig
from w2v.models.limits import build_within_limits
from w2v.models.log_mel import LogMelConfig, LogMelModel
from w2v.ops.lengths import Lengths
from w2v.utils.settings import SAMPLE_RATE, Settings, setting

LOGITS = "logits"
AUTO = "auto"  # as `task.layer`, until the run has searched
_LEAST_PRIOR = 1e-4  # dividing by a smaller prior would make an unused token win


@dataclass
class ReadoutConfig(Settings):
    layer: str = setting(
        "c", "the encoder's layer that the head reads, A+B for both, or auto", common=True
    )
    log_mel: bool = setting(False, "give the head log-mel beside that layer")
    standardise: bool = setting(True, "standardise each frame of that layer")
    standardise_channels: bool = setting(
        False, "before that, each channel, by its mean and deviation in the training data"
    )
    head: HeadConfig = field(default_factory=HeadConfig)

    @property
    def layers(self) -> list[str]:
        """A search chooses among layers of c's shape, so c stands in for its result."""
        return ["c"] if self.layer == AUTO else self.layer.split("+")

    def check_layers(self, encoder: Encoder) -> None:
        names = encoder.check_layers(self.layers)
        require("codes" not in names, "Codes are names, not quantities. Use task.layer=q.")
        require(
            len({shape_of(encoder, name) for name in names}) == 1,
            f"task.layer={self.layer} has layers of different widths or frame rates. Choose "
            "ones that are alike.",
        )


def shape_of(encoder: Encoder, layer: str) -> tuple[int, int, int]:
    geometry = encoder.layer_geometry(layer)
    return encoder.layer_widths()[layer], geometry.stride, geometry.receptive_field


def layers_like_c(model: Encoder) -> list[str]:
    names = [name for name in model.layer_names() if name != "codes"]
    return [name for name in names if shape_of(model, name) == shape_of(model, "c")]


@dataclass
class ValidationScores:
    """A recogniser's logits on some of its validation set, for tuning a decoder without audio."""

    logits: Tensor  # [all frames, outputs], in half precision
    frames: list[int]  # of each utterance
    texts: list[str]

    @classmethod
    def of(cls, stored: dict[str, Any], outputs: int) -> "ValidationScores | None":
        if not stored:
            return None
        scores = cls(**stored)
        first_logits, _ = scores.pairs()[0]
        if len(first_logits[0]) != outputs:
            raise ValueError("the validation scores are not this head's")
        return scores

    def log_prior(self) -> Tensor:
        """[outputs]: the log of each output's mean probability."""
        return self.logits.float().softmax(1).mean(0).clamp(min=_LEAST_PRIOR).log()

    def pairs(self) -> list[tuple[Tensor, str]]:
        return list(zip(self.logits.split(self.frames), map(str, self.texts), strict=True))


class Readout(nn.Module):
    """All that comes after the encoder."""

    channel_mean: Tensor
    channel_deviation: Tensor
    needs_survey = True  # to choose its layers, or to measure their channels, before a run

    def __init__(self, config: ReadoutConfig, encoder: Encoder, outputs: int) -> None:
        super().__init__()
        config.check_layers(encoder)
        self.config = config
        self.layers = config.layers
        self.input_geometry = encoder.layer_geometry(config.layers[0])
        is_learnt = any(True for _ in encoder.parameters())  # otherwise it is log-mel already
        self.standardise = config.standardise and is_learnt
        self.log_mel = None
        widths = encoder.layer_widths()
        self.layer_width = sum(widths[name] for name in config.layers)
        self.width = self.layer_width
        if config.standardise_channels:  # a run measures them before its first update
            self.register_buffer("channel_mean", torch.zeros(self.width))
            self.register_buffer("channel_deviation", torch.ones(self.width))
        if config.log_mel and is_learnt:
            self.log_mel = LogMelModel(LogMelConfig(), self.input_geometry)
            self.width += self.log_mel.config.bins
        frame_ms = 1000 * self.input_geometry.stride / SAMPLE_RATE
        build_head = functools.partial(Head, config.head, self.width, frame_ms, outputs)
        self.head = build_within_limits("The head", build_head)
        self.geometry = self.input_geometry.subsampled(self.head.stride)

    def mix(self, layers: Mapping[str, Tensor]) -> Tensor:
        """[B, T, C]: the chosen layers side by side, because a mean would blur them."""
        chosen = [layers[name] for name in self.config.layers]
        return torch.cat(chosen, dim=2) if len(chosen) > 1 else chosen[0]

    def gather(self, features: Features, lengths: Lengths) -> Tensor:
        """[B, T, layer_width]: all that it needs of the encoder, which a cache can hold."""
        return self.mix(features.layers)

    def forward(self, x: Tensor, waveforms: Tensor, lengths: Lengths) -> tuple[Tensor, Lengths]:
        """From the result of `gather` to what `head.output` takes, and its lengths."""
        return self.head(*self.head_input(x, waveforms, lengths))

    def logits(self, x: Tensor, waveforms: Tensor, lengths: Lengths) -> Tensor:
        hidden, _ = self(x, waveforms, lengths)
        return self.head.output(hidden)

    def head_input(self, x: Tensor, waveforms: Tensor, lengths: Lengths) -> tuple[Tensor, Lengths]:
        frames = self.input_geometry.lengths(lengths)
        if self.config.standardise_channels:
            x = frames.zero_padding((x - self.channel_mean) / self.channel_deviation)
        x = F.layer_norm(x, x.shape[2:]) if self.standardise else x
        if self.log_mel:
            x = torch.cat([x, self.log_mel(waveforms, lengths).c.to(x.dtype)], dim=2)
        return x, frames


class FineTuned(Encoder):
    """Behaves as its encoder does, and has one more layer: `logits`."""

    def __init__(
        self, encoder: Encoder, readout: Readout, task: dict[str, Any], vocabulary: dict[str, Any]
    ) -> None:
        super().__init__()
        self.config = encoder.config
        self.geometry = encoder.geometry
        self.encoder = encoder
        self.readout = readout
        self.task_settings = task  # its `name` is that of the task that decodes the logits
        self.vocabulary = vocabulary
        self.log_prior: Tensor | None = None  # of the outputs, where a decoder needs it

    def encode(
        self, waveforms: Tensor, lengths: Lengths, request: Request
    ) -> Iterator[tuple[str, Any]]:
        wanted = [name for name in request.layers if name != LOGITS]
        wanted += self.readout.layers if LOGITS in request.layers else []
        features = self.encoder(waveforms, lengths, request.mask, wanted, request.update)
        yield from features.extras.items()
        yield from features.layers.items()
        yield (
            LOGITS,
            self.readout.logits(self.readout.gather(features, lengths), waveforms, lengths),
        )

    def layer_widths(self) -> dict[str, int]:
        return self.encoder.layer_widths() | {LOGITS: self.readout.head.outputs}

    def layer_geometry(self, name: str) -> Geometry:
        return self.readout.geometry if name == LOGITS else self.encoder.layer_geometry(name)

    def part_with(self, name: str) -> Encoder:
        return self if name == LOGITS else self.encoder


class Recogniser(FineTuned):
    """Its logits are for tokens or pdfs, which its task decodes into words."""

    def __init__(
        self,
        encoder: Encoder,
        readout: Readout,
        task: dict[str, Any],
        vocabulary: dict[str, Any],
        validation: ValidationScores | None = None,
    ) -> None:
        super().__init__(encoder, readout, task, vocabulary)
        self.validation = validation
        self.log_prior = validation.log_prior() if validation else None
