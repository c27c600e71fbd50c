"""Which implementation of each op runs. Nothing is timed, so every launch chooses alike."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from w2v.ops.cpu.tuning import keep_freed_memory, onednn_products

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


@contextmanager
def tuned_for(device: torch.device, training: bool = False) -> Iterator[None]:
    """Set torch's flags for work on this device, and put them back afterwards."""
    if device.type != "cuda":
        keep_freed_memory()
        with onednn_products():
            yield
        return
    # Training's shapes come from a small set, so cuDNN's search for each is paid once. TF32 is
    # for its convolutions only: scores stay in true fp32, and features equal the CPU's.
    cudnn = torch.backends.cudnn
    before = cudnn.allow_tf32, cudnn.benchmark
    cudnn.allow_tf32 = cudnn.benchmark = training
    # An H100 would prefer cuDNN's attention, which plans each new length anew, and in some
    # versions is wrong for lengths that 128 does not divide.
    had_attention = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        with torch.cuda.device(device):
            yield
    finally:
        cudnn.allow_tf32, cudnn.benchmark = before
        torch.backends.cuda.enable_cudnn_sdp(had_attention)


def is_plain() -> bool:
    return _selected == "plain"


def uses_cpu_kernels(x: Tensor) -> bool:
    """The CPU's kernels loop over blocks, which would tie a compiled graph to one shape."""
    return _selected == "auto" and x.device.type == "cpu" and not torch.compiler.is_compiling()
