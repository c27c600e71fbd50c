"""Which form of each op runs. Nothing is timed, so the choice is the same on every launch."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

_selected = "auto"


@contextmanager
def use_forms(forms: str) -> Iterator[None]:
    """Run the `plain` references, or on any device the forms that `cuda` would pick."""
    global _selected
    previous, _selected = _selected, forms
    try:
        yield
    finally:
        _selected = previous


def is_plain() -> bool:
    return _selected == "plain"


def is_cpu_form(x: Tensor) -> bool:
    """The CPU's forms loop over blocks, which would tie a compiled graph to one shape."""
    return _selected == "auto" and x.device.type == "cpu" and not torch.compiler.is_compiling()
