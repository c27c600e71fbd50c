"""Contrastive scores: each step's prediction of a frame against that frame and its negatives."""

import torch
import torch.nn.functional as F
from torch import Tensor

from w2v.ops.forms import is_cpu_form, is_plain

_BLOCK_ROWS = 2048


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

    Where that frame does not exist the scores are finite junk.
    """
    form = step_scores_plain if is_plain() else _step_scores_batched
    return form(context, targets, candidates, weight, bias, offset, dropout)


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
    steps, rows = len(weight), batch * frames
    # With the batch as one sequence, step i's inputs are that sequence delayed by offset + i:
    # overlapping views of it, in the order of the last step first.
    delayed = F.pad(context.flatten(0, 1), (0, 0, offset + steps - 1, 0))
    weight = weight.flip(0)
    targets, candidates = _at_least_fp32(targets).flatten(0, 1), candidates.flatten(0, 1)

    def score(start: int, stop: int) -> Tensor:
        earlier = delayed[start : stop + steps].unfold(0, steps, 1)[:-1].permute(2, 0, 1)
        predicted = F.dropout(torch.baddbmm(bias, earlier, weight), dropout)  # [S, rows, C']
        chosen = targets.index_select(0, candidates[start:stop].flatten())
        chosen = chosen.view(stop - start, copies, targets.shape[1])
        with torch.autocast("cuda" if context.is_cuda else "cpu", enabled=False):
            return torch.bmm(_at_least_fp32(predicted).transpose(0, 1), chosen.mT)

    # Backward's scratch tensors are the peak of a whole step. Blocks keep them small.
    if is_cpu_form(context) and rows > _BLOCK_ROWS:
        scores = torch.cat(
            [score(s, min(rows, s + _BLOCK_ROWS)) for s in range(0, rows, _BLOCK_ROWS)]
        )
    else:
        scores = score(0, rows)
    return scores.view(batch, frames, steps, copies).flip(2)


def _at_least_fp32(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))
