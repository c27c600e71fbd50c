"""A stand-in for a GPU: tensors with shapes but no values, under CUDA's real autocast rules."""

import contextlib
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode

V100, A100 = (7, 0), (8, 0)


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


def fake(x: Tensor, device: str = "cuda:0") -> Tensor:
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=device)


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
