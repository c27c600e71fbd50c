"""Giving a model a file's tensors as its weights, with no copy and no random draw."""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from w2v.errors import require


class SkipRandomWeights(TorchFunctionMode):
    """For building a model whose weights will all be loaded. Drawing them takes seconds."""

    _DRAWS = (
        Tensor.normal_,
        Tensor.uniform_,
        nn.init.kaiming_uniform_,
        nn.init.normal_,
        nn.init.uniform_,
    )

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in self._DRAWS:
            return args[0] if args else kwargs["tensor"]
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def shapes_only() -> Iterator[None]:
    """Modules that are built here take no memory, until `assign` gives them their weights."""
    with torch.device("meta"), SkipRandomWeights():
        yield


def assign(module: nn.Module, weights: Mapping[str, Tensor]) -> None:
    """The tensors themselves become the weights. Only those of another type are copied."""
    own = module.state_dict()
    fitted = {
        name: weight.to(own.get(name, weight).dtype).contiguous()
        for name, weight in weights.items()
    }
    module.load_state_dict(fitted, assign=True)


def check_tensors(stored: Any, path: Path) -> dict[str, Tensor]:
    """The named tensors among a file's weights."""
    require(isinstance(stored, dict), f"{path} holds no weights by name. Use another copy of it.")
    tensors = {name: value for name, value in stored.items() if isinstance(value, Tensor)}
    for name, tensor in tensors.items():
        is_dense = tensor.layout == torch.strided and not tensor.is_meta
        # With strides of zero, a few bytes can claim any size.
        require(
            is_dense and tensor.nbytes <= tensor.untyped_storage().nbytes(),
            f"{path} is damaged: it does not hold the values of {name!r}. Use another copy of it.",
        )
    return tensors
