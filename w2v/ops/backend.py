"""Which implementation of each op runs. Nothing is timed, so every launch chooses alike."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from w2v.ops.cpu.tuning import keep_freed_memory, onednn_products

OPS = ("attention", "conv", "norm", "scores", "waveform_layer")
_selected = "auto"
_plain_ops: tuple[str, ...] = ()


@contextmanager
def use_backend(backend: str, plain_ops: Collection[str] = ()) -> Iterator[None]:
    """Run the `plain` references, or on any device the kernels that `cuda` would pick."""
    global _selected, _plain_ops
    previous = _selected, _plain_ops
    _selected = backend
    _plain_ops = OPS if backend == "plain" else tuple(plain_ops)
    try:
        yield
    finally:
        _selected, _plain_ops = previous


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


def is_plain(op: str) -> bool:
    return op in _plain_ops


def uses_cpu_kernels(x: Tensor) -> bool:
    """The CPU's kernels loop over blocks, which would tie a compiled graph to one shape."""
    return _selected == "auto" and x.device.type == "cpu" and not torch.compiler.is_compiling()
