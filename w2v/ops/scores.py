"""Contrastive scores: each step's prediction of a frame against that frame and its negatives."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from w2v.ops.backend import is_plain, uses_cpu_kernels
from w2v.ops.cpu.tuning import strided_products
from w2v.utils.devices import full_precision

_BLOCK_VALUES = 6 << 20


def step_scores(
    context: Tensor,  # [B, T, C]
    targets: Tensor,  # [B, T, C']
    candidates: Tensor,  # [B, T, 1 + N]: indices into the B * T targets, the positive first
    weight: Tensor,  # [S, C, C']
    bias: Tensor,  # [C']
    offset: int,
    dropout: float = 0.0,
) -> Tensor:
    """[B, T, S, 1 + N] in fp32: at [b, u, i], the scores of context frame u - offset - i.

    Where that frame does not exist the scores are finite, and mean nothing.
    """
    kernel = step_scores_plain if is_plain("scores") else _step_scores_batched
    return kernel(context, targets, candidates, weight, bias, offset, dropout)


def step_scores_plain(
    context: Tensor,
    targets: Tensor,
    candidates: Tensor,
    weight: Tensor,
    bias: Tensor,
    offset: int,
    dropout: float,
) -> Tensor:
    chosen = _at_least_fp32(targets).flatten(0, 1)[candidates]  # [B, T, 1 + N, C']
    scores = []
    for step, matrix in enumerate(weight):
        earlier = F.pad(context, (0, 0, offset + step, 0))[:, : context.shape[1]]
        predicted = F.dropout(earlier @ matrix + bias, dropout)
        scores.append((_at_least_fp32(predicted).unsqueeze(2) * chosen).sum(3))
    return torch.stack(scores, dim=2)


def _step_scores_batched(
    context: Tensor,
    targets: Tensor,
    candidates: Tensor,
    weight: Tensor,
    bias: Tensor,
    offset: int,
    dropout: float,
) -> Tensor:
    """All steps share a frame's negatives, so gather them once and score in one product."""
    batch, frames, copies = candidates.shape
    steps = len(weight)
    rows = batch * frames
    # With the batch as one sequence, step i's inputs are that sequence delayed by offset + i.
    delayed = F.pad(context.flatten(0, 1), (0, 0, offset + steps - 1, 0))
    weight = weight.flip(0).transpose(0, 1).flatten(1)  # last step first
    bias = bias.repeat(steps)
    targets = _at_least_fp32(targets).flatten(0, 1)
    candidates = candidates.flatten(0, 1)

    def score(start: int, stop: int) -> Tensor:
        predicted = F.dropout(torch.addmm(bias, delayed[start : stop + steps - 1], weight), dropout)
        predicted = _at_least_fp32(predicted).unflatten(1, (steps, -1))
        kernel = _score if torch.compiler.is_compiling() else _Score.apply
        with full_precision(context):
            return kernel(predicted, targets, candidates[start:stop])

    # Backward's scratch tensors are the peak of a whole step. Blocks keep them small.
    block = max(1, _BLOCK_VALUES // weight.shape[1])
    if uses_cpu_kernels(context) and rows > block:
        scores = torch.cat([score(s, min(rows, s + block)) for s in range(0, rows, block)])
    else:
        scores = score(0, rows)
    return scores.view(batch, frames, steps, copies).flip(2)


def _aligned(predicted: Tensor, rows: int) -> Tensor:
    """A view [rows, S, C'] of predicted [rows + S - 1, S, C'], whose [u, i] is its [u + i, i]."""
    _, steps, width = predicted.shape
    return predicted.as_strided((rows, steps, width), (steps * width, (steps + 1) * width, 1))


def _gathered(targets: Tensor, candidates: Tensor) -> Tensor:
    return targets.index_select(0, candidates.flatten()).view(*candidates.shape, targets.shape[1])


def _score(predicted: Tensor, targets: Tensor, candidates: Tensor) -> Tensor:
    rows = len(candidates)
    aligned = torch.stack([predicted[i : i + rows, i] for i in range(predicted.shape[1])], dim=1)
    return torch.bmm(aligned, _gathered(targets, candidates).mT)


class _Score(torch.autograd.Function):
    """`_score` without its copy. To save memory, backward gathers the targets again."""

    @staticmethod
    def forward(ctx: Any, predicted: Tensor, targets: Tensor, candidates: Tensor) -> Tensor:
        ctx.save_for_backward(predicted, targets, candidates)
        with strided_products():
            aligned = _aligned(predicted, len(candidates))
            return torch.bmm(aligned, _gathered(targets, candidates).mT)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        predicted, targets, candidates = ctx.saved_tensors
        rows = len(candidates)
        grad = grad.contiguous()
        grad_predicted = torch.empty_like(predicted)
        grad_predicted[: predicted.shape[1] - 1] = 0  # the aligned view covers all other rows
        grad_predicted[rows:] = 0
        with strided_products(), full_precision(grad):
            _aligned(grad_predicted, rows).copy_(torch.bmm(grad, _gathered(targets, candidates)))
            grad_chosen = torch.bmm(grad.mT, _aligned(predicted, rows)).flatten(0, 1)
        grad_targets = targets.new_zeros(targets.shape)
        return grad_predicted, grad_targets.index_add_(0, candidates.flatten(), grad_chosen), None


def _at_least_fp32(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))
