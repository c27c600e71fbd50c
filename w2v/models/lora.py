"""Low-rank adapters (Hu et al., 2021) on an encoder's linear layers, and their merging."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from w2v.errors import require

PREFIX = "adapters."  # starts the names of the adapters' weights in a checkpoint


class _Adapter(nn.Module):
    def __init__(self, linear: nn.Linear, rank: int) -> None:
        super().__init__()
        self.down = nn.Parameter(torch.randn(rank, linear.in_features) * linear.in_features**-0.5)
        self.up = nn.Parameter(torch.zeros(linear.out_features, rank))  # adds nothing at first

    def add_to(self, _linear: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        return output + F.linear(F.linear(inputs[0], self.down), self.up)


def attach_adapters(encoder: nn.Module, rank: int) -> nn.ModuleDict:
    """The adapters are hooks, so the encoder keeps its weights and names. The caller holds them."""
    adapters = nn.ModuleDict()
    for name, module in encoder.named_modules():
        if isinstance(module, nn.Linear):
            adapter = adapters[name.replace(".", "/")] = _Adapter(module, rank)
            module.register_forward_hook(adapter.add_to)
    require(len(adapters), "This encoder has no linear layers to adapt. Use recipe=full.")
    return adapters


def merge_adapters(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A task's weights, with any adapters added into the encoder's under `model.`."""
    merged = {name: weight for name, weight in weights.items() if not name.startswith(PREFIX)}
    for name, up in weights.items():
        if name.startswith(PREFIX) and name.endswith(".up"):
            adapter = name.removesuffix(".up")
            target = f"model.{adapter.removeprefix(PREFIX).replace('/', '.')}.weight"
            merged[target] = torch.addmm(merged[target], up, weights[f"{adapter}.down"])
    return merged
