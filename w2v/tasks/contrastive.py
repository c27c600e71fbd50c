"""What the contrastive tasks share: they can collapse, and log the signs of it."""

import math
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from w2v.ops.lengths import Lengths
from w2v.ops.rank import effective_rank
from w2v.tasks.base import Alarm, Display, Metrics, Row, Sums, Task

_COLLAPSED_RANK = 1.05
_COLLAPSED_PERPLEXITY = 1.5


class ContrastiveTask(Task):
    alarms: ClassVar = {
        # A healthy run dips to a rank near 1.3 while it leaves chance, so the symptom must last.
        "collapse": Alarm(
            "The features have collapsed: they hardly differ from frame to frame, or use one code. "
            "Lower optim.lr or lengthen optim.warmup_updates, and start from an earlier "
            "checkpoint.",
            lasts=100,
            is_fatal=True,
        )
    }
    displays: ClassVar = {
        "accuracy": Display("Accuracy", "accuracy {:.1%}"),
        "effective_rank": Display("Effective rank of c"),
        "effective_rank_z": Display("Effective rank of z"),
        "code_perplexity": Display("Code perplexity", "perplexity {:.1f}"),
        "codes_used": Display("Share of codes used"),
        "loss_fairseq": Display("Loss in fairseq's unit"),
    }

    def selection_score(self, values: Row) -> float:
        """A collapsed model can have the lowest loss."""
        return math.inf if _is_collapsed(values) else values["loss"]

    @classmethod
    def symptoms(cls, row: Row, patience: int) -> dict[str, bool]:
        return {"collapse": _is_collapsed(row)}


def rank_sums(c: Tensor, z: Tensor, frames: Lengths) -> Metrics:
    ranks = torch.stack([effective_rank(x, frames) for x in (c, z)])
    return {"ranks": (ranks * frames.each).sum(1), "frames": frames.each.sum()}


def collapse_summary(sums: Sums) -> dict[str, float]:
    """From `rank_sums`, and a quantiser's uses under `code_uses`."""
    rank, rank_z = sums["ranks"] / sums["frames"]
    values = {"effective_rank": rank, "effective_rank_z": rank_z}
    if "code_uses" in sums:
        shares = sums["code_uses"] / sums["code_uses"].sum(1, keepdims=True)  # [G, V]
        entropy = -(shares * np.log(shares + 1e-12)).sum(1)
        values |= {"code_perplexity": np.exp(entropy).mean(), "codes_used": (shares > 0).mean()}
    return values


def _is_collapsed(values: Row) -> bool:
    floors = {
        "effective_rank": _COLLAPSED_RANK,
        "effective_rank_z": _COLLAPSED_RANK,
        "code_perplexity": _COLLAPSED_PERPLEXITY,
    }
    return any(values.get(name) is not None and values[name] < floors[name] for name in floors)
