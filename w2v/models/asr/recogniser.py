"""An encoder with an acoustic head on it, and the vocabulary that its outputs stand for."""

from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from w2v.errors import require
from w2v.models.asr.heads import Head, HeadConfig
from w2v.models.base import AnyLengths, Encoder, Features
from w2v.models.geometry import Geometry
from w2v.models.log_mel import LogMelConfig, LogMelModel
from w2v.ops.lengths import Lengths
from w2v.utils.settings import SAMPLE_RATE

LOGITS = "logits"


@dataclass
class ReadoutConfig:
    layer: str = "c"  # of the encoder
    log_mel: bool = False  # beside that layer
    standardise: bool = True  # each frame of that layer, as encoders differ widely in scale
    head: HeadConfig = field(default_factory=HeadConfig)


class Readout(nn.Module):
    """All that comes after the encoder."""

    def __init__(self, config: ReadoutConfig, encoder: Encoder, outputs: int) -> None:
        super().__init__()
        require(config.layer != "codes", "Codes are names, not quantities. Use task.layer=q.")
        geometry, learnt = encoder.layer_geometry(config.layer), encoder.config.name != "log_mel"
        self.config, self.standardise = config, config.standardise and learnt
        self.log_mel = LogMelModel(LogMelConfig(), geometry) if config.log_mel and learnt else None
        self.layer_width = encoder.layer_widths()[config.layer]
        self.width = self.layer_width + (self.log_mel.config.bins if self.log_mel else 0)
        self.head = Head(config.head, self.width, 1000 * geometry.stride / SAMPLE_RATE, outputs)
        self.input_geometry, self.geometry = geometry, geometry.subsampled(self.head.stride)

    def inputs(self, x: Tensor, waveforms: Tensor, lengths: Lengths) -> tuple[Tensor, Lengths]:
        """The head's input from the encoder's layer x, and its lengths."""
        x = F.layer_norm(x, x.shape[2:]) if self.standardise else x
        if self.log_mel:
            x = torch.cat([x, self.log_mel(waveforms, lengths).c.to(x.dtype)], dim=2)
        return x, lengths.after(self.input_geometry.receptive_field, self.input_geometry.stride)


class Recogniser(Encoder):
    """Behaves as its encoder does, and has one more layer: `logits`."""

    def __init__(
        self, encoder: Encoder, readout: Readout, task: str, vocabulary: dict[str, Any]
    ) -> None:
        super().__init__()
        self.encoder, self.readout, self.task, self.vocabulary = encoder, readout, task, vocabulary
        self.config, self.geometry = encoder.config, encoder.geometry

    def forward(self, waveforms: Tensor, lengths: AnyLengths = None) -> Features:
        return self.encoder(waveforms, lengths)

    def layer_widths(self) -> dict[str, int]:
        return self.encoder.layer_widths() | {LOGITS: self.readout.head.outputs}

    def layer_geometry(self, layer: str) -> Geometry:
        self.locate(layer)
        return self.readout.geometry if layer == LOGITS else self.encoder.layer_geometry(layer)

    def layer(
        self, name: str, waveforms: Tensor, lengths: AnyLengths = None
    ) -> tuple[Tensor, Tensor]:
        if name != LOGITS:
            self.locate(name)
            return self.encoder.layer(name, waveforms, lengths)
        audio, readout = self.checked(waveforms, lengths), self.readout
        x = self.encoder.layer(readout.config.layer, *audio)[0]
        x, frames = readout.head.hidden(*readout.inputs(x, *audio))
        return frames.zero_padding(readout.head.output(x)), frames.each
