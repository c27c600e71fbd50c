"""torch's private names that training and inference use, each with a fallback."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
# What `flash_attention` passes by position, with the types that torch's schemas report.
_FLASH_ARGUMENTS = [
    ("query", "Tensor"),
    ("key", "Tensor"),
    ("value", "Tensor"),
    ("cum_seq_q", "Optional[Tensor]"),
    ("cum_seq_k", "Optional[Tensor]"),
    ("max_q", "int"),
    ("max_k", "int"),
    ("dropout_p", "float"),
    ("is_causal", "bool"),
    ("return_debug_mask", "bool"),
]


def _fits_flash_call(schema: Any) -> bool:
    """Whether an op takes what `flash_attention` passes, needs no more, and gives output first."""
    arguments = [(argument.name, str(argument.type)) for argument in schema.arguments]
    count = len(_FLASH_ARGUMENTS)
    return (
        arguments[:count] == _FLASH_ARGUMENTS
        and not any(argument.kwarg_only for argument in schema.arguments[:count])
        and ("scale", "Optional[float]") in arguments[count:]
        and all(argument.has_default_value() for argument in schema.arguments[count:])
        and len(schema.returns) > 1
        and schema.returns[0].name == "output"
    )


def _has_flash_op() -> bool:
    try:
        return _fits_flash_call(torch.ops.aten._flash_attention_forward.default._schema)
    except AttributeError:
        return False


_IS_BUILT_WITH_FLASH = (
    bool(torch.version.cuda)
    and torch.backends.cuda.is_flash_attention_available()
    and _has_flash_op()
)


def has_hooks(module: nn.Module) -> bool:
    """Whether calling the module, or one inside it, runs a hook. torch has no public test."""
    if any(getattr(torch_module, f"_global{name}", True) for name in _HOOKS):
        return True
    return any(getattr(part, name, True) for part in module.modules() for name in _HOOKS)


def cpu_has_bf16() -> bool:
    """oneDNN's check would also pass a CPU that only emulates bf16, which is slower than fp32."""
    return getattr(torch.cpu, "_is_avx512_bf16_supported", bool)()


def has_flash_attention(x: Tensor) -> bool:
    return (
        x.is_cuda
        and _IS_BUILT_WITH_FLASH
        and torch.cuda.get_device_properties(x.device).major >= 8  # a constant to the compiler
        # The compiler cannot trace `flash_sdp_enabled`.
        and (torch.compiler.is_compiling() or torch.backends.cuda.flash_sdp_enabled())
    )


def flash_attention(
    query: Tensor,  # [frames, heads, D], as are key, value and the result
    key: Tensor,
    value: Tensor,
    bounds: Tensor,
    longest: int,
    dropout: float,
    scale: float,
) -> Tensor:
    """Attention within sequences laid end to end. The public `varlen_attn` offers no dropout."""
    sequences = bounds, bounds, longest, longest
    return torch.ops.aten._flash_attention_forward(
        query, key, value, *sequences, dropout, False, False, scale=scale
    )[0]
