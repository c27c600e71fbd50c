"""Each fast op against its plain form, with gradients, on the device that will run it."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from w2v.commands.doctor.machine import Finding
from w2v.errors import cause_of
from w2v.ops.attention import Padding, attention
from w2v.ops.backend import use_backend
from w2v.ops.conv import conv
from w2v.ops.lengths import Lengths
from w2v.ops.norm import norm_act
from w2v.ops.scores import step_scores
from w2v.ops.waveform_layer import WaveformLayer
from w2v.utils.devices import DTYPES, autocast

# Of a result's norm. A GPU's fp32 convolutions are TF32, which has fp16's precision.
_ROUNDING = {"fp32": 3e-3, "fp16": 5e-3, "bf16": 3e-2}
_NOT_FINITE = 1e30  # as an error; JSON has no infinity
_FRAMES = 389  # no kernel's block divides it


class _Case(NamedTuple):
    op: str
    run: Callable[..., Tensor]
    activations: list[tuple[int, ...]]  # the shapes of its first arguments, in the precision
    weights: list[tuple[int, ...]]  # and of the rest, which stay in fp32


def _padded(x: Tensor, frames: int = _FRAMES) -> Lengths:
    return Lengths.of([frames, frames // 3, 0], x.new_empty(3, frames))


def _attention(query: Tensor, key: Tensor, value: Tensor, scores: Tensor | None = None) -> Tensor:
    """Of [B, T, heads, D], as a block's projections lie."""
    padding = Padding.of(_padded(query), _FRAMES)
    query, key, value = (x.transpose(1, 2) for x in (query, key, value))
    y = attention(query, key, value, padding, scores, 0.0)
    return y.transpose(1, 2).flatten(2) * padding.real


def _unpadded_attention(*inputs: Tensor) -> Tensor:
    query, key, value = (x.transpose(1, 2) for x in inputs)
    padding = Padding.of(Lengths.of(None, inputs[0]), _FRAMES)
    return attention(query, key, value, padding, None, 0.0)


def _conv(stride: int) -> Callable[..., Tensor]:
    def run(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        whole = (x.shape[1] - weight.shape[2]) // stride + 1
        return conv(x, weight / 32, bias, stride)[:, :whole]

    return run


def _scores(context: Tensor, targets: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    drawn = torch.randint(3 * _FRAMES, (3, _FRAMES, 11), generator=torch.Generator().manual_seed(0))
    scores = step_scores(context, targets, drawn.to(context.device), weight / 8, bias, 1)
    return scores[:, len(weight) :]  # the first frames lack a context


def _waveform_layer(
    samples: Tensor, weight: Tensor, gain: Tensor, bias: Tensor, second: Tensor
) -> Tensor:
    frames = _padded(samples, samples.shape[1]).after(10, 5)
    layer = WaveformLayer(samples.detach(), frames, weight, 5, gain, bias, "gelu")
    return layer.convolved(second / 16, 4)[:, :_FRAMES]


_CASES = [
    _Case("attention", _attention, [(3, _FRAMES, 4, 64)] * 3, []),
    _Case("attention", _attention, [*[(3, _FRAMES, 4, 44)] * 3, (3, 4, _FRAMES, _FRAMES)], []),
    _Case("attention", _unpadded_attention, [(2, _FRAMES, 4, 64)] * 3, []),
    _Case("conv", _conv(1), [(3, _FRAMES, 256)], [(256, 256, 7), (256,)]),
    _Case("conv", _conv(2), [(3, 2 * _FRAMES, 256)], [(256, 256, 4), (256,)]),
    _Case(
        "norm",
        lambda x, *weights: norm_act(x, _padded(x), weights[0], weights[1], "relu", kept=True),
        [(3, _FRAMES, 256)],
        [(256,), (256,)],
    ),
    _Case("scores", _scores, [(3, _FRAMES, 64)] * 2, [(12, 64, 64), (64,)]),
    _Case(
        "waveform_layer",
        _waveform_layer,
        [],
        [(3, 8000, 1), (64, 1, 10), (64,), (64,), (64, 64, 8)],
    ),
]


def compare_ops(device: torch.device, precisions: list[str], avoided: list[str]) -> list[Finding]:
    """`avoided` are the ops whose fast forms the run will not use."""
    findings = []
    for op in dict.fromkeys(case.op for case in _CASES):
        if op in avoided:
            findings.append(Finding("op", f"{op} is set to its plain form"))
            continue
        cases = [case for case in _CASES if case.op == op]
        try:
            errors = {p: max(_error(case, device, p) for case in cases) for p in precisions}
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, TypeError) as error:
            fault = f"fails ({cause_of(error)})"
            findings.append(Finding("op", f"{op} {fault}", {"op": op}, fault))
            continue
        listed = ", ".join(f"{error:.1g} in {precision}" for precision, error in errors.items())
        finding = Finding("op", f"{op} is within {listed}", {"op": op, "errors": errors})
        if wrong := [p for p, error in errors.items() if error > _ROUNDING[p]]:
            finding.text = f"{op} is off by {listed}"
            finding.problem = f"differs from its plain form in {' and '.join(wrong)}"
        findings.append(finding)

    faulty = [finding for finding in findings if finding.problem]
    setting = ",".join([*avoided, *(finding.figures["op"] for finding in faulty)])
    for finding in faulty:
        finding.problem = (
            f"The op {finding.figures['op']} {finding.problem} on this device. To avoid it, set "
            f"trainer.plain_ops=[{setting}]."
        )
    return findings


def _error(case: _Case, device: torch.device, precision: str) -> float:
    """The worst of the output and the gradients, against the plain form in fp32."""
    generator = torch.Generator().manual_seed(0)
    activations, weights = (
        [torch.randn(shape, generator=generator).to(device) for shape in shapes]
        for shapes in (case.activations, case.weights)
    )
    activations = [x.to(DTYPES[precision]) for x in activations]

    def results(inputs: list[Tensor], precision: str) -> list[Tensor]:
        inputs = [x.detach().requires_grad_() for x in inputs]
        with autocast(device, precision):
            y = case.run(*inputs)
        upstream = torch.randn(y.shape, generator=generator.manual_seed(1)).to(y)
        return [y.detach(), *torch.autograd.grad(y, inputs, upstream, materialize_grads=True)]

    fast = results([*activations, *weights], precision)
    with use_backend("plain"):
        plain = results([*(x.float() for x in activations), *weights], "fp32")
    errors = [(a - b).norm() / (b.norm() + 1e-12) for a, b in zip(fast, plain, strict=True)]
    return float(torch.stack(errors).max().nan_to_num(_NOT_FINITE, _NOT_FINITE))
