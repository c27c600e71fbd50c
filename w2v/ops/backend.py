"""Which implementation of each op runs. Nothing is timed, so every launch chooses alike."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

_selected = "auto"


@contextmanager
def use_backend(backend: str) -> Iterator[None]:
    """Run the `plain` references, or on any device the kernels that `cuda` would pick."""
    global _selected
    previous, _selected = _selected, backend
    try:
        yield
    finally:
        _selected = previous


def is_plain() -> bool:
    return _selected == "plain"


def uses_cpu_kernels(x: Tensor) -> bool:
    """The CPU's kernels loop over blocks, which would tie a compiled graph to one shape."""
    return _selected == "auto" and x.device.type == "cpu" and not torch.compiler.is_compiling()
