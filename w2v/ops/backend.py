"""Which implementation of each op runs. Nothing is timed, so every launch chooses alike."""

from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from w2v.ops.cpu.tuning import keep_freed_memory, onednn_products, release_freed_memory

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
        if training:
            release_freed_memory()
        return
    # Training's shapes come from a small set, so cuDNN's search for each is paid once.
    had_search = torch.backends.cudnn.benchmark
    torch.backends.cudnn.benchmark = training
    # On an H100, torch would choose cuDNN's attention. That plans each new length again, and some
    # of its versions are wrong for lengths that 128 does not divide.
    had_attention = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        # Training keeps the caller's choice of TF32, which torch's default gives to cuDNN alone.
        # All other work does without, so that features equal the CPU's.
        with nullcontext() if training else _cudnn_without_tf32(), torch.cuda.device(device):
            yield
    finally:
        torch.backends.cudnn.benchmark = had_search
        torch.backends.cuda.enable_cudnn_sdp(had_attention)


@contextmanager
def _cudnn_without_tf32() -> Iterator[None]:
    """Sets `fp32_precision`, because reading `allow_tf32` raises once a caller has set the former.

    The flags form levels. A level that was never set inherits from the level above, and writing
    its value back would end that. So this goes from the top down, and writes only the levels that
    did not inherit the change.
    """
    backends: Any = torch.backends
    levels = [backends.cudnn, backends.cudnn.conv, backends.cudnn.rnn]
    if backends.fp32_precision == "tf32":  # the top level also governs the CPU
        levels.insert(0, backends)
    with ExitStack() as restore:
        for level in levels:
            if level.fp32_precision != "ieee":
                restore.callback(setattr, level, "fp32_precision", level.fp32_precision)
                level.fp32_precision = "ieee"
        yield


def is_plain(op: str) -> bool:
    return op in _plain_ops


def uses_cpu_kernels(x: Tensor) -> bool:
    """The CPU's kernels loop over blocks, which would tie a compiled graph to one shape."""
    return _selected == "auto" and x.device.type == "cpu" and not torch.compiler.is_compiling()
