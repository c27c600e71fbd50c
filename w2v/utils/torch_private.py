"""All that w2v uses of torch's private names, each with a fallback should torch drop it."""

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def has_hooks(module: nn.Module) -> bool:
    """Whether calling the module, or one inside it, runs a hook. torch has no public test."""
    if any(getattr(torch_module, f"_global{name}", True) for name in _HOOKS):
        return True
    return any(getattr(part, name, True) for part in module.modules() for name in _HOOKS)


def cpu_has_bf16() -> bool:
    """In hardware. oneDNN's own check also passes a CPU that emulates it, slower than fp32."""
    return getattr(torch.cpu, "_is_avx512_bf16_supported", bool)()


def zero_all(tensors: list[Tensor]) -> None:
    """On a GPU, in a few kernels instead of one a tensor."""
    if at_once := getattr(torch, "_foreach_zero_", None):
        at_once(tensors)
        return
    for tensor in tensors:
        tensor.zero_()
