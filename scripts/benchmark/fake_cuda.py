"""Backward on the stand-in for a GPU, and a count of the kernels that it would launch."""

import math
from collections import Counter, defaultdict
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from w2v.commands.check.memory import fake

_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm", "convolution", "convolution_backward")
_FREE = ("empty", "unsafe_view", "prim::", "profiler::", "lift_fresh")
# What one launch of torch's multi-tensor kernels holds, for an op on four lists.
_TENSORS_A_LAUNCH = 36
_VALUES_A_LAUNCH = 320 * 65_536


def move(module: nn.Module) -> None:
    """`module.cuda()`, which cannot turn real tensors into fake ones."""
    for part in module.modules():
        for name, weight in part.named_parameters(recurse=False):
            setattr(part, name, nn.Parameter(fake(weight), weight.requires_grad))
        for name, value in [*part.named_buffers(recurse=False), *vars(part).items()]:
            if isinstance(value, Tensor):
                setattr(part, name, fake(value))


@torch.no_grad()
def backward(loss: Tensor) -> None:
    """The autograd engine wants a real device, so this walks the graph as that would."""
    root: Any = loss.grad_fn
    waiting: Counter[Any] = Counter()
    unseen = [root]
    while unseen:
        for child, _ in unseen.pop().next_functions:
            waiting[child] += 1
            if child and waiting[child] == 1:
                unseen.append(child)

    gradients: dict[Any, dict[int, Tensor]] = defaultdict(dict, {root: {0: torch.ones_like(loss)}})
    ready = [root]
    while ready:
        node = ready.pop()
        incoming = gradients.pop(node, {})
        weight = getattr(node, "variable", None)
        if (
            incoming
            and weight is not None
            and weight.grad is None
            and _is_laid_out_as(incoming[0], weight)
        ):
            weight.grad = incoming[0]  # the node would copy it, not knowing that we drop it
            continue
        call = getattr(node, "apply", node)  # which a Function written in Python has
        results = call(*map(incoming.get, range(len(node._input_metadata)))) if incoming else ()
        results = dict(enumerate(results if isinstance(results, tuple) else [results]))
        for number, (child, slot) in enumerate(node.next_functions):
            if child and (result := results.get(number)) is not None:
                wanted = child._input_metadata[slot]
                result = result.sum_to_size(wanted.shape).to(wanted.dtype)
                earlier = gradients[child].get(slot)
                gradients[child][slot] = result if earlier is None else earlier + result
            waiting[child] -= 1
            if child and not waiting[child]:
                ready.append(child)


def _is_laid_out_as(x: Tensor, weight: Tensor) -> bool:
    axes = zip(x.shape, x.stride(), weight.stride(), strict=True)
    return all(size == 1 or ours == theirs for size, ours, theirs in axes)


class Kernels(TorchDispatchMode):
    """Counts launches and bytes, by op. One ATen op is one kernel, which is a floor."""

    def __init__(self, device: str = "cuda") -> None:
        super().__init__()
        self.device = device
        self.launches: Counter[str] = Counter()
        self.traffic: Counter[str] = Counter()  # bytes read and written, outside products

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if op.is_view or any(word in op.name() for word in _FREE):
            return result
        name = op.overloadpacket.__name__
        given = {key: value for key, value in (kwargs or {}).items() if key not in _outputs(op)}
        read = () if name.startswith("new_") or name.endswith("_like") else (args, given)
        tensors = [x for x in tree_leaves((read, result)) if isinstance(x, Tensor)]
        tensors = [x for x in tensors if x.device.type == self.device]
        if tensors:
            self.launches[name] += _launches(args[0]) if name.startswith(("_fo", "_fused")) else 1
            if name not in _PRODUCTS and "attention" not in name:
                self.traffic[name] += sum(map(_distinct_bytes, tensors))
        return result


def _outputs(op: Any) -> list[str]:
    return [argument.name for argument in op._schema.arguments if argument.is_out]


def _launches(tensors: list[Tensor]) -> int:
    values = sum(x.numel() for x in tensors)
    return math.ceil(max(len(tensors) / _TENSORS_A_LAUNCH, values / _VALUES_A_LAUNCH))


def _distinct_bytes(x: Tensor) -> int:
    """An expanded tensor, or one of overlapping windows, is read from less memory."""
    span = 1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return min(x.numel(), span) * x.element_size()
