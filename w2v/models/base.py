"""What every model offers, whatever its architecture."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from w2v.errors import require, suggest
from w2v.models.geometry import Geometry
from w2v.models.quantizers import Quantized
from w2v.ops.lengths import Lengths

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


class Encoder(nn.Module, ABC):
    """Turns 16 kHz waveforms [B, samples] into frames. Every output has at least one frame."""

    config: Any
    geometry: Geometry

    @abstractmethod
    def forward(self, waveforms: Tensor, lengths: AnyLengths = None) -> Features: ...

    @abstractmethod
    def layer_widths(self) -> dict[str, int]:
        """The channels of what `layer` can return, from input to output."""

    @abstractmethod
    def layer(
        self, name: str, waveforms: Tensor, lengths: AnyLengths = None
    ) -> tuple[Tensor, Tensor]:
        """One layer's output [B, T, C] and its lengths, computing no more than it needs."""

    def layer_names(self) -> list[str]:
        return list(self.layer_widths())

    def layer_geometry(self, layer: str) -> Geometry:
        self.locate(layer)
        return self.geometry

    def locate(self, layer: str) -> tuple[str, int | None]:
        """A layer's part, and how many of that part's blocks lead to it (None: all)."""
        names = self.layer_names()
        require(layer in names, f"This model has no layer {layer}. {suggest(layer, names)}")
        part, _, index = layer.partition(".")
        return part, int(index) + 1 if index else None

    @property
    def device(self) -> torch.device:
        return next(iter([*self.parameters(), *self.buffers()])).device

    def checked(self, waveforms: Tensor, lengths: AnyLengths) -> tuple[Tensor, Lengths]:
        """A caller's input, in the model's own types."""
        if waveforms.ndim != 2 or not waveforms.is_floating_point():
            found = f"{waveforms.dtype} {tuple(waveforms.shape)}"
            raise ValueError(f"waveforms must be floats of shape [batch, samples], not {found}")
        weight = next(self.parameters(), None)
        dtype = torch.float32 if weight is None else weight.dtype
        return waveforms.to(dtype), Lengths.of(lengths, waveforms)


class Recomputable(nn.Module):
    """With `recompute`, backward reruns each block instead of storing its insides."""

    recompute = False

    def run(self, block: nn.Module, *inputs: Any) -> Any:
        if self.recompute and torch.is_grad_enabled():
            return checkpoint(block, *inputs, use_reentrant=False)
        return block(*inputs)
