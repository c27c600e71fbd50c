"""An encoder with an acoustic head on it, and the vocabulary that its outputs stand for."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from w2v.errors import require
from w2v.models.asr.heads import Head, HeadConfig
from w2v.models.base import Encoder, Mask, Request
from w2v.models.geometry import Geometry
from w2v.models.log_mel import LogMelConfig, LogMelModel
from w2v.ops.lengths import Lengths
from w2v.utils.settings import SAMPLE_RATE, setting

LOGITS = "logits"


@dataclass
class ReadoutConfig:
    layer: str = setting("c", "the encoder's layer that the head reads", common=True)
    log_mel: bool = setting(False, "give the head log-mel beside that layer")
    standardise: bool = setting(True, "standardise each frame of that layer")
    head: HeadConfig = field(default_factory=HeadConfig)


class Readout(nn.Module):
    """All that comes after the encoder."""

    def __init__(self, config: ReadoutConfig, encoder: Encoder, outputs: int) -> None:
        super().__init__()
        require(config.layer != "codes", "Codes are names, not quantities. Use task.layer=q.")
        self.config = config
        self.input_geometry = encoder.layer_geometry(config.layer)
        is_learnt = any(True for _ in encoder.parameters())  # otherwise it is log-mel already
        self.standardise = config.standardise and is_learnt
        self.log_mel = None
        self.width = self.layer_width = encoder.layer_widths()[config.layer]
        if config.log_mel and is_learnt:
            self.log_mel = LogMelModel(LogMelConfig(), self.input_geometry)
            self.width += self.log_mel.config.bins
        frame_ms = 1000 * self.input_geometry.stride / SAMPLE_RATE
        self.head = Head(config.head, self.width, frame_ms, outputs)
        self.geometry = self.input_geometry.subsampled(self.head.stride)

    def forward(
        self, x: Tensor, waveforms: Tensor, lengths: Lengths, mask: Mask | None = None
    ) -> tuple[Tensor, Lengths]:
        """From the encoder's layer x to what `head.output` takes, and its lengths."""
        x = F.layer_norm(x, x.shape[2:]) if self.standardise else x
        if self.log_mel:
            x = torch.cat([x, self.log_mel(waveforms, lengths).c.to(x.dtype)], dim=2)
        return self.head(mask.zero(x) if mask else x, self.input_geometry.lengths(lengths))


class Recogniser(Encoder):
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

    def encode(
        self, waveforms: Tensor, lengths: Lengths, request: Request
    ) -> Iterator[tuple[str, Any]]:
        under_head = self.readout.config.layer
        wanted = [under_head if name == LOGITS else name for name in request.layers]
        features = self.encoder(waveforms, lengths, request.mask, wanted, request.update)
        yield from features.extras.items()
        yield from features.layers.items()
        hidden, _ = self.readout(features.layers[under_head], waveforms, lengths)
        yield LOGITS, self.readout.head.output(hidden)

    def layer_widths(self) -> dict[str, int]:
        return self.encoder.layer_widths() | {LOGITS: self.readout.head.outputs}

    def layer_geometry(self, name: str) -> Geometry:
        return self.readout.geometry if name == LOGITS else self.encoder.layer_geometry(name)

    def part_with(self, name: str) -> Encoder:
        return self if name == LOGITS else self.encoder
