"""One-group normalisation over an utterance's real frames, fused with its activation."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from w2v.ops.backend import is_plain, uses_cpu_kernels
from w2v.ops.lengths import Lengths

EPSILON = 1e-5
_BLOCK_VALUES = 1 << 20
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {"relu": F.relu, "gelu": F.gelu}


def norm_act(
    x: Tensor, lengths: Lengths, gain: Tensor, bias: Tensor, activation: str, kept: bool = False
) -> Tensor:
    """activation(norm(x)) for x [B, T, C], with statistics in fp32. Padding comes out as zero.

    `kept` says that the next layer stores the result, so backward can read it at no cost.
    """
    if is_plain("norm") or torch.compiler.is_compiling():  # the compiler does its own fusing
        return norm_act_plain(x, lengths, gain, bias, activation)
    return _NormAct.apply(x, gain, bias, lengths, activation, kept)


def norm_act_plain(
    x: Tensor,
    lengths: Lengths,
    gain: Tensor,
    bias: Tensor,
    activation: str,
    per_channel: bool = False,
) -> Tensor:
    y = standardise(x, lengths, per_channel) * gain + bias
    return lengths.zero_padding(ACTIVATIONS[activation](y)).to(x.dtype)


def standardise(
    x: Tensor, lengths: Lengths, per_channel: bool = False, epsilon: float = EPSILON
) -> Tensor:
    """Zero mean and unit variance over each row's real frames, in fp32 or more."""

    def mean(values: Tensor) -> Tensor:  # in two stages, which keeps long sums accurate
        total = (values if per_channel else values.mean(2, keepdim=True)).sum(1, keepdim=True)
        return total / lengths.each.clamp(min=1)[:, None, None]

    x = lengths.zero_padding(x.to(_statistics_dtype(x)))
    centred = lengths.zero_padding(x - mean(x))
    return centred * (mean(centred.square()) + epsilon).rsqrt()


def activation_backward(activation: str, grad: Tensor, x: Tensor, out: Tensor) -> Tensor:
    """`x` is the activation's input. For ReLU its output does as well."""
    if activation == "relu":
        return torch.ops.aten.threshold_backward.grad_input(grad, x, 0, grad_input=out)
    return torch.ops.aten.gelu_backward.grad_input(grad, x, grad_input=out)


def frame_moments(x: Tensor) -> Tensor:
    """[B, T, 2] in float64: each frame's sum and sum of squares."""
    dtype = _statistics_dtype(x)
    total = x.sum(2, dtype=dtype).double()
    squares = torch.linalg.vector_norm(x, dim=2, dtype=dtype).double().square()
    return torch.stack([total, squares], dim=2)


def mean_and_inverse_std(moments: Tensor) -> tuple[Tensor, Tensor]:
    """`moments` is [..., 2]: the mean and the mean square."""
    mean, mean_square = moments.unbind(-1)
    return mean, ((mean_square - mean.square()).clamp(min=0) + EPSILON).rsqrt()


def _statistics_dtype(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)


def _scaled(x: Tensor, scale: Tensor, shift: Tensor, lengths: Lengths) -> Tensor:
    return lengths.zero_padding_(torch.addcmul(shift, x, scale, out=x.new_empty(x.shape)))


class _NormAct(torch.autograd.Function):
    """Folds the norm into one scale and shift per row and channel, so few passes touch x."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        gain: Tensor,
        bias: Tensor,
        lengths: Lengths,
        activation: str,
        kept: bool,
    ) -> Tensor:
        count = (lengths.each * x.shape[2]).clamp(min=1)[:, None, None]  # [B, 1, 1]
        moments = lengths.zero_padding_(frame_moments(x)).sum(1, keepdim=True) / count
        mean, inverse_std = (s[..., None].to(gain.dtype) for s in mean_and_inverse_std(moments))
        scale = inverse_std * gain  # [B, 1, C]
        shift = bias - mean * scale
        y = _scaled(x, scale, shift, lengths)
        y = y.relu_() if activation == "relu" else F.gelu(y)
        ctx.lengths = lengths
        ctx.activation = activation
        out = y if kept and activation == "relu" else None  # GELU's backward needs its input
        ctx.save_for_backward(x, out, gain, mean, inverse_std, count, scale, shift)
        return y

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, out, gain, mean, inverse_std, count, scale, shift = ctx.saved_tensors
        y = _scaled(x, scale, shift, ctx.lengths) if out is None else out
        scratch = y if out is None else y.new_empty(y.shape)  # the next layer still needs `out`
        grad = activation_backward(ctx.activation, grad, y, scratch)
        if ctx.activation != "relu":  # ReLU's gradient is already zero on padding, where y is 0
            ctx.lengths.zero_padding_(grad)
        # Only sums are widened: an fp32 copy of a half gradient would double the traffic.
        grad_bias = grad.sum(1, keepdim=True, dtype=gain.dtype)  # [B, 1, C]
        # On a CPU, fresh memory for the whole product would cost more than computing it.
        rows = max(1, _BLOCK_VALUES // (x.shape[1] * x.shape[2]) if uses_cpu_kernels(x) else len(x))
        pairs = zip(grad.split(rows), x.split(rows), strict=True)
        overlap = torch.cat([(a * b).sum(1, keepdim=True, dtype=gain.dtype) for a, b in pairs])
        grad_gain = (overlap - mean * grad_bias) * inverse_std
        # The gradient through the statistics is linear in x: slope * x + intercept.
        per_value = -inverse_std / count
        slope = (grad_gain * gain).sum(2, keepdim=True) * per_value * inverse_std
        intercept = (grad_bias * gain).sum(2, keepdim=True) * per_value - slope * mean
        # Spread over channels, because two scalar operands take a CPU kernel off its vector path.
        intercept = intercept.expand_as(grad_bias).contiguous()
        if grad.dtype == gain.dtype:
            grad_x = torch.addcmul(intercept, grad, scale, out=grad).addcmul_(x, slope)
        else:  # the small terms come first, or rounding to half precision would swallow them
            grad_x = torch.addcmul(intercept, x, slope, out=x.new_empty(x.shape))
            grad_x.addcmul_(grad, scale)
        ctx.lengths.zero_padding_(grad_x)
        return grad_x, grad_gain.sum((0, 1)), grad_bias.sum((0, 1)), None, None, None
