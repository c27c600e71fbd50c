"""Linear layers and convolutions with int8 products, on oneDNN's kernels. For inference only."""

import functools

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

NARROWEST = 256  # in a narrower layer, rounding the input costs as much as the product saves
# Inputs get 7 bits, because 8 would saturate on a CPU without VNNI. One step is left over, so that
# the grid can move to put a level on zero.
_STEPS = 126
_BLOCK_VALUES = 1 << 19  # this many inputs stay in cache while they are rounded


class Int8Product:
    """Each row and each output has its own scale, so batch mates still change nothing."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        """`weight` is [outputs, inputs]."""
        weight = weight.detach()
        self._scales = weight.abs().amax(1).clamp(min=1e-30) / 127
        rounded = (weight / self._scales[:, None]).round_()
        self._packed = torch.ops.onednn.qlinear_prepack(rounded.to(torch.int8).contiguous(), None)
        self._zeros = torch.zeros(len(weight), dtype=torch.long)
        self._sums = rounded.sum(1) * self._scales
        self._bias = weight.new_zeros(len(weight)) if bias is None else bias.detach()

    def __call__(self, rows: Tensor, out: Tensor | None = None) -> Tensor:
        """[R, inputs] to [R, outputs]. The rows may overlap in memory."""
        out = rows.new_empty(len(rows), len(self._bias)) if out is None else out
        count = max(1, rows.numel() // max(_BLOCK_VALUES, 512 * rows.shape[1]))
        for x, y in zip(rows.tensor_split(count), out.tensor_split(count), strict=True):
            low = x.amin(1, keepdim=True).clamp_(max=0)
            high = x.amax(1, keepdim=True).clamp_(min=0)
            step = (high - low).clamp_(min=1e-30) / _STEPS
            # Zero must be a level: a GELU gives mostly zeros, whose equal errors would add up.
            low = (low / step).round_().mul_(step)
            # x = low + step * levels. Adding half a step makes the cast round to the nearest level.
            # The cast is to int8, which is faster than one to uint8.
            levels = (x - (low - step / 2)).mul_(1 / step).to(torch.int8).view(torch.uint8)
            weights = self._packed, self._scales, self._zeros, None
            product = torch.ops.onednn.qlinear_pointwise(
                levels, 1.0, 0, *weights, 1.0, 0, torch.float32, "none", [], ""
            )
            torch.addcmul(self._bias, product, step, out=y).addcmul_(low, self._sums)
        return out


class Int8Linear(nn.Linear):
    @functools.cached_property
    def _product(self) -> Int8Product:
        """It is made at first use, so that the weights of blocks that never run stay unread."""
        return Int8Product(self.weight, self.bias)

    def forward(self, x: Tensor) -> Tensor:
        if not x.numel():
            return super().forward(x)
        return self._product(x.flatten(0, -2)).unflatten(0, x.shape[:-1])


class Int8Windows:
    """A kernel for `conv_as_products`: each window of frames is one row of a product."""

    def __init__(self, weight: Tensor) -> None:
        """`weight` is [C', C, kernel]."""
        self._width = weight[0].numel()
        self._product = Int8Product(weight.mT.flatten(1), None)

    def forward(self, rows: Tensor, out: Tensor) -> Tensor:
        """The last rows of `out`, which have no whole window, are zero."""
        whole = max(0, min(len(out), (rows.numel() - self._width) // rows.shape[1] + 1))
        if whole:
            self._product(rows.as_strided((whole, self._width), (rows.shape[1], 1)), out[:whole])
        out[whole:] = 0
        return out


int8_kernels = WeakIdKeyDictionary()  # maps the weight of each int8 convolution to its kernel


def use_int8(model: nn.Module) -> int:
    """Gives the wide layers int8 products, in place. Returns how many there are."""
    count = 0
    for module in model.modules():
        if type(module) is nn.Linear and min(module.weight.shape) >= NARROWEST:
            module.__class__ = Int8Linear  # its weights keep their names, and so their digest
            count += 1
        # Windows that overlap further are cheaper as tiles in fp32.
        elif (
            isinstance(module, nn.Conv1d)
            and module.kernel_size[0] <= 2 * module.stride[0]
            and min(module.weight.shape[:2]) >= NARROWEST
        ):
            int8_kernels[module.weight] = Int8Windows(module.weight)
            count += 1
    return count
