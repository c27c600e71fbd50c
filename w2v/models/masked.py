"""What wav2vec 2.0 and the Conformer share: they fill in masked steps, and name their targets."""

from abc import abstractmethod
from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor, nn

from w2v.errors import require
from w2v.models.base import AnyLengths, Encoder, Features, Recomputable
from w2v.models.quantizers import CodebookConfig, GumbelQuantizer, Quantized
from w2v.ops.lengths import Lengths
from w2v.utils.settings import check_choice, check_range


@dataclass
class MaskedConfig(CodebookConfig):
    name: str = ""
    vq_type: str = "gumbel"  # or none, for targets that are only projected
    width: int = 768
    layers: int = 12
    heads: int = 12
    feed_forward: int | None = None  # None: four times the width
    dropout: float = 0.1
    dropout_attention: float = 0.1
    final_dim: int = 256  # predictions and targets are compared at this width

    def check_blocks(self) -> None:
        check_choice("model", self, "vq_type", ("gumbel", "none"))
        check_range("model", self, "width layers heads feed_forward final_dim", at_least=1)
        check_range("model", self, "dropout dropout_attention", at_least=0, below=1)
        fitting = [n for n in range(1, 33) if self.width % n == 0]
        require(
            self.width % self.heads == 0,
            f"model.heads={self.heads} must divide model.width={self.width}, as {fitting} do.",
        )


@dataclass
class Masks:
    steps: Tensor  # [B, T, 1], True where hidden
    channels: Tensor  # [B, 1, input_width]


class MaskedModel(Encoder, Recomputable):
    """Audio becomes inputs, `inputs_per_step` of them to a step, and masks hide some of those."""

    config: MaskedConfig
    input_width: int
    inputs_per_step = 1
    predictor: nn.Module

    @abstractmethod
    def inputs(self, waveforms: Tensor, lengths: Lengths) -> tuple[Tensor, Lengths]:
        """[B, T * inputs_per_step, input_width], zero on padding, and their lengths."""

    @abstractmethod
    def embed(self, inputs: Tensor, lengths: Lengths, masks: Masks | None) -> Tensor:
        """z: [B, T, width], zero on padding."""

    @abstractmethod
    def contextualise(self, z: Tensor, steps: Lengths, depth: int | None = None) -> Tensor:
        """c, or the output of the first `depth` blocks; zero on padding."""

    def add_targets(self, config: MaskedConfig) -> None:
        width = self.input_width * self.inputs_per_step
        self.quantizer = GumbelQuantizer(width, config) if config.vq_type == "gumbel" else None
        width = self.quantizer.width if self.quantizer else width
        self.target_projection = nn.Linear(width, config.final_dim)

    def targets(
        self, clean: Tensor, lengths: Lengths, update: int
    ) -> tuple[Tensor, Quantized | None]:
        """[B, K, final_dim] for the joined inputs of K steps."""
        quantized = self.quantizer(clean, lengths, update) if self.quantizer else None
        return self.target_projection(quantized.vectors if quantized else clean), quantized

    def joined(self, inputs: Tensor, lengths: Lengths) -> tuple[Tensor, Lengths]:
        """[B, T, inputs_per_step * input_width], and the lengths in steps."""
        steps = inputs.unflatten(1, (inputs.shape[1] // self.inputs_per_step, self.inputs_per_step))
        return steps.flatten(2), lengths.after(1, self.inputs_per_step)

    def forward(self, waveforms: Tensor, lengths: AnyLengths = None) -> Features:
        z, steps = self._z(waveforms, lengths)
        return Features(z, self.contextualise(z, steps), steps)

    def layer_widths(self) -> dict[str, int]:
        blocks = (f"block.{i}" for i in range(self.config.layers))
        return dict.fromkeys(["z", *blocks, "c"], self.config.width)

    def layer(
        self, name: str, waveforms: Tensor, lengths: AnyLengths = None
    ) -> tuple[Tensor, Tensor]:
        part, depth = self.locate(name)
        z, steps = self._z(waveforms, lengths)
        return z if part == "z" else self.contextualise(z, steps, depth), steps.each

    def drop(self, x: Tensor) -> Tensor:
        return F.dropout(x, self.config.dropout, self.training)

    def _z(self, waveforms: Tensor, lengths: AnyLengths) -> tuple[Tensor, Lengths]:
        inputs, counts = self.inputs(*self.checked(waveforms, lengths))
        return self.embed(inputs, counts, None), counts.after(1, self.inputs_per_step)


def feed_forward(config: MaskedConfig, activation: nn.Module, dropout: float) -> nn.Sequential:
    inner = config.feed_forward or 4 * config.width
    widen, narrow = nn.Linear(config.width, inner), nn.Linear(inner, config.width)
    return nn.Sequential(widen, activation, nn.Dropout(dropout), narrow)
