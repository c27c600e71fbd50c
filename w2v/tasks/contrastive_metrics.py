"""The signs of collapse that both contrastive tasks log."""

import numpy as np
import torch
from torch import Tensor

from w2v.ops.lengths import Lengths
from w2v.ops.rank import effective_rank
from w2v.tasks.base import Metrics


def rank_sums(c: Tensor, z: Tensor, frames: Lengths) -> Metrics:
    ranks = torch.stack([effective_rank(x, frames) for x in (c, z)])
    return {"ranks": (ranks * frames.each).sum(1), "frames": frames.each.sum()}


def collapse_summary(sums: dict[str, np.ndarray]) -> dict[str, float]:
    """From `rank_sums`, and a quantiser's uses under `code_uses`."""
    rank, rank_z = sums["ranks"] / sums["frames"]
    values = {"effective_rank": rank, "effective_rank_z": rank_z}
    if "code_uses" in sums:
        shares = sums["code_uses"] / sums["code_uses"].sum(1, keepdims=True)  # [G, V]
        entropy = -(shares * np.log(shares + 1e-12)).sum(1)
        values |= {"code_perplexity": np.exp(entropy).mean(), "codes_used": (shares > 0).mean()}
    return values
