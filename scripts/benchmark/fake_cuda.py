"""A stand-in for a GPU: tensors with shapes but no values, under CUDA's real autocast rules."""

import contextlib
import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

V100, A100 = (7, 0), (8, 0)
_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm", "convolution", "convolution_backward")
_FREE = ("empty", "unsafe_view", "prim::", "profiler::", "lift_fresh")
# What one launch of torch's multi-tensor kernels holds, for an op on four lists.
_TENSORS_A_LAUNCH = 36
_VALUES_A_LAUNCH = 320 * 65_536


@contextlib.contextmanager
def fake_cuda(capability: tuple[int, int] = A100) -> Iterator[None]:
    """Inside it, `device="cuda"` works, but for reading a value and for `Tensor.backward`."""
    properties = SimpleNamespace(major=capability[0], minor=capability[1])
    card: dict[str, Any] = {
        "is_available": lambda: True,
        "is_bf16_supported": lambda *_: capability >= A100,
        "get_device_capability": lambda *_: capability,
        "get_device_properties": lambda *_: properties,
    }
    with (
        FakeTensorMode(allow_non_fake_inputs=True),
        mock.patch("torch._subclasses.fake_tensor.init_gpu_context"),
        # It would compute small constants for real, on the device.
        mock.patch.object(FakeTensorMode, "may_turn_const", lambda *_: False),
        mock.patch.multiple(torch.cuda, **card),
        mock.patch.object(F, "scaled_dot_product_attention", _attention),
    ):
        yield


def move(module: nn.Module) -> None:
    """`module.cuda()`, which cannot turn real tensors into fake ones."""
    for part in module.modules():
        for name, weight in part.named_parameters(recurse=False):
            setattr(part, name, nn.Parameter(fake(weight), weight.requires_grad))
        for name, value in [*part.named_buffers(recurse=False), *vars(part).items()]:
            if isinstance(value, Tensor):
                setattr(part, name, fake(value))


def fake(x: Tensor) -> Tensor:
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="cuda:0")


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    scale: float | None = None,
) -> Tensor:
    """torch's own choice of kernel asks the driver. This follows its rules, in sdp_utils.cpp."""
    ops = torch.ops.aten
    inputs = query, key, value
    is_half = query.element_size() == 2
    if not query.numel() or query.shape[3] % (8 if is_half else 4):
        return ops._scaled_dot_product_attention_math(*inputs, attn_mask, dropout_p, scale=scale)[0]
    if attn_mask is None and is_half and torch.cuda.get_device_capability() >= A100:
        return ops._scaled_dot_product_flash_attention(*inputs, dropout_p, scale=scale)[0]
    if attn_mask is not None:
        frames = attn_mask.shape[3]
        if any(stride % 8 for stride in attn_mask.stride()[:3]):  # it copies such a bias
            attn_mask = F.pad(attn_mask, (0, 8 - frames % 8))[..., :frames]
        attn_mask = attn_mask.expand(*query.shape[:3], frames)
    efficient = ops._scaled_dot_product_efficient_attention
    return efficient(*inputs, attn_mask, True, dropout_p, scale=scale)[0]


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
        own = gradients.pop(node, {})
        weight = getattr(node, "variable", None)
        if own and weight is not None and weight.grad is None and _is_laid_out_as(own[0], weight):
            weight.grad = own[0]  # the node would copy it, as it cannot know that we drop it
            continue
        call = getattr(node, "apply", node)  # which a Function written in Python has
        results = call(*map(own.get, range(len(node._input_metadata)))) if own else ()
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
