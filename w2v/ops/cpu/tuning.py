"""The choice of matrix library, and glibc's heap."""

import ctypes
import functools
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch

from w2v.utils.process import owns_process

# From glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_MMAP_MAX = -4
_DEFAULT_MMAP_MAX = 65536
_NEVER = -1
LARGEST_HEAP_BYTES = 32 << 20  # glibc's limit: a larger tensor gets new pages, which fault in


def onednn_products() -> AbstractContextManager[None]:
    """Use oneDNN for fp32 products. On AMD's CPUs it is twice as fast as MKL, which skips AVX-512.

    torch uses oneDNN only if products may be rounded to bf16. oneDNN rounds them only on CPUs with
    AMX, so this is allowed on all other CPUs, which still get true fp32.
    """
    return _matmul_precision("bf16") if _onednn_keeps_fp32() else nullcontext()


def has_onednn_products() -> bool:
    return torch.backends.mkldnn.matmul.fp32_precision == "bf16"  # type: ignore[attr-defined]


def strided_products() -> AbstractContextManager[None]:
    """Use MKL for batches of small products on views, which oneDNN would copy first."""
    return _matmul_precision("ieee")


def keep_freed_memory() -> None:
    """Stop glibc from returning freed tensors to the kernel, as each step would fault them in."""
    _mallopt(_M_MMAP_THRESHOLD, LARGEST_HEAP_BYTES)
    _mallopt(_M_TRIM_THRESHOLD, _NEVER)


def release_freed_memory() -> None:
    """After training, whose activations would otherwise stay taken from other processes."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


@contextmanager
def recycled_memory() -> Iterator[None]:
    """Even the largest CPU tensors come from the heap, whose pages are already faulted in.

    For inference only: the activations that training keeps would fragment the heap.
    """
    _mallopt(_M_MMAP_MAX, 0)
    try:
        yield
    finally:
        _mallopt(_M_MMAP_MAX, _DEFAULT_MMAP_MAX)


@contextmanager
def _matmul_precision(precision: str) -> Iterator[None]:
    flags: Any = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    before = flags.fp32_precision
    flags.fp32_precision = precision
    try:
        yield
    finally:
        flags.fp32_precision = before


@functools.cache
def _onednn_keeps_fp32() -> bool:
    cpu = Path("/proc/cpuinfo")
    if torch.backends.cpu.get_cpu_capability() != "AVX512" or not cpu.exists():
        return False
    values = torch.full((256, 256), 1 + 2.0**-20)  # which bf16 would round
    with _matmul_precision("bf16"):
        return "amx_tile" not in cpu.read_text() and torch.equal(values @ torch.eye(256), values)


def _mallopt(option: int, value: int) -> None:
    """A library call leaves glibc's options alone, because they cannot be read and put back."""
    if owns_process() and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(option, value)
