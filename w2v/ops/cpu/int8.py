"""Linear layers with int8 products, on oneDNN's kernels. For inference only."""

import functools

import torch
from torch import Tensor, nn

_NARROWEST = 256  # below this, rounding the input costs what the product saves
_LEVELS = 127  # 7 bits of input: without VNNI, sums of 8-bit products saturate


class Int8Linear(nn.Linear):
    """Each frame and each output has its own scale, so batch mates still change nothing."""

    @functools.cached_property
    def _packed(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """At first use, so that the weights of blocks that never run stay unread."""
        weight = self.weight.detach()
        scales = weight.abs().amax(1).clamp(min=1e-30) / 127
        rounded = (weight / scales[:, None]).round_()
        packed = torch.ops.onednn.qlinear_prepack(rounded.to(torch.int8), None)
        return packed, scales, torch.zeros(len(scales), dtype=torch.long), rounded.sum(1) * scales

    def forward(self, x: Tensor) -> Tensor:
        if not x.numel():
            return super().forward(x)
        packed, scales, zeros, sums = self._packed
        rows = x.flatten(0, -2)
        low = rows.amin(1, keepdim=True)
        step = (rows.amax(1, keepdim=True) - low).clamp(min=1e-30) / _LEVELS
        levels = (rows - low).div_(step).round_().to(torch.uint8)  # rows = low + step * levels
        y = torch.ops.onednn.qlinear_pointwise(
            levels, 1.0, 0, packed, scales, zeros, None, 1.0, 0, torch.float32, "none", [], ""
        )
        y = y.mul_(step).addcmul_(low, sums)
        return (y if self.bias is None else y.add_(self.bias)).unflatten(0, x.shape[:-1])


def use_int8(model: nn.Module) -> int:
    """Turns the wide linear layers into int8 ones, in place. Returns how many there are."""
    wide = [
        module
        for module in model.modules()
        if type(module) is nn.Linear and min(module.weight.shape) >= _NARROWEST
    ]
    for module in wide:
        module.__class__ = Int8Linear  # its weights keep their names, and so their digest
    return len(wide)
