"""How much of each row in a padded batch is real."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Lengths:
    each: Tensor  # [B], on the batch's device
    shortest: int = 0  # a lower bound known to the host: nothing before it needs masking

    @classmethod
    def of(cls, lengths: "Lengths | Tensor | Sequence[int] | None", padded: Tensor) -> "Lengths":
        """Lengths for `padded` [B, T, ...] from whatever a caller has. None means no padding."""
        if isinstance(lengths, Lengths):
            return lengths
        rows, width = padded.shape[:2]
        each = torch.as_tensor([width] * rows if lengths is None else lengths)
        if each.is_floating_point() and rows:  # some toolkits give shares of the longest row
            raise ValueError("lengths must be whole numbers of samples")
        each = each.long()
        if each.shape != (rows,):
            raise ValueError(f"lengths has shape {tuple(each.shape)}, but there are {rows} rows")
        if each.device.type != "cpu" or torch.compiler.is_compiling():
            return cls(each.to(padded.device))
        values = each.tolist()
        if not all(0 <= value <= width for value in values):
            raise ValueError(f"lengths must count samples, from 0 to {width}; got {values}")
        return cls(each.to(padded.device), min(values, default=0))

    def after(self, kernel: int, stride: int) -> "Lengths":
        """The lengths after a convolution without padding."""
        if kernel == stride == 1:
            return self
        each = (self.each + (stride - kernel)).clamp(min=0) // stride
        if torch.compiler.is_compiling():  # each value of `shortest` would need its own graph
            return Lengths(each)
        return Lengths(each, max(0, (self.shortest - kernel) // stride + 1))

    def mask(self, frames: int, start: int = 0) -> Tensor:
        """[B, frames - start, 1]: True on real frames."""
        positions = torch.arange(start, frames, device=self.each.device)
        return (positions < self.each[:, None]).unsqueeze(-1)

    def zero_padding(self, x: Tensor) -> Tensor:
        return x.where(self.mask(x.shape[1]), 0.0)

    def zero_padding_(self, x: Tensor) -> Tensor:
        """In place, touching only the frames past the shortest row."""
        if self.shortest < x.shape[1]:
            x[:, self.shortest :].masked_fill_(~self.mask(x.shape[1], self.shortest), 0.0)
        return x
