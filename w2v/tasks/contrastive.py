"""What the contrastive tasks share: how their values are shown, and their codebook's use."""

from typing import ClassVar

import numpy as np

from w2v.tasks.base import Display, Sums, Task


class ContrastiveTask(Task):
    collapse_floors: ClassVar = {"code_perplexity": 1.5}
    displays: ClassVar = {
        "accuracy": Display("Accuracy", "accuracy {:.1%}"),
        "code_perplexity": Display("Code perplexity", "perplexity {:.1f}"),
        "codes_used": Display("Share of codes used"),
        "loss_fairseq": Display("Loss in fairseq's unit"),
    }


def codebook_summary(sums: Sums) -> dict[str, float]:
    """From a quantiser's `code_uses`. Empty without one."""
    if "code_uses" not in sums:
        return {}
    shares = sums["code_uses"] / sums["code_uses"].sum(1, keepdims=True)  # [G, V]
    entropy = -(shares * np.log(shares + 1e-12)).sum(1)
    return {"code_perplexity": np.exp(entropy).mean(), "codes_used": (shares > 0).mean()}
