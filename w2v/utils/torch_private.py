"""All that w2v reads of torch's private state, with the safe answer should torch rename it."""

from torch import nn
from torch.nn.modules import module as torch_module

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def has_hooks(module: nn.Module) -> bool:
    """Whether calling the module, or one inside it, runs a hook. torch has no public test."""
    if any(getattr(torch_module, f"_global{name}", True) for name in _HOOKS):
        return True
    return any(getattr(part, name, True) for part in module.modules() for name in _HOOKS)
