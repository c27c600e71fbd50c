"""Masked prediction of fixed labels: what BEST-RQ, HuBERT and their like share."""

import math
from abc import abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from w2v.data.batch import Batch
from w2v.models.base import Encoder, Features
from w2v.tasks.base import Alarm, Display, Loss, Row, Sums
from w2v.tasks.masks import SpanConfig, SpanTask, block_mask
from w2v.utils.settings import check_choice, check_range, setting

UNMASKED_WEIGHT_HELP = "weight of the loss on unmasked frames"
_FEW_TARGETS = 3.0  # a lower perplexity of the targets raises an alarm
_TOO_ACCURATE = 0.97


@dataclass
class PredictionConfig(SpanConfig):
    masking: str = setting("span", "span: blocks that start anywhere; patch: blocks on a grid")
    unmasked_weight: float = setting(0.0, UNMASKED_WEIGHT_HELP)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("task", self, "masking", ("span", "patch"))
        check_range("task", self, "unmasked_weight", at_least=0, below=1e3)


class PredictionTask(SpanTask):
    """Hides spans of frames, and tells each one's label in every codebook by cross-entropy.

    A subclass builds its head, and writes `targets` and `logits`.
    """

    alarms: ClassVar = {
        "few_targets": Alarm(
            "Nearly all frames have the same two or three targets, so there is little to learn. "
            "Listen to the audio for silence or hum, and check the units' perplexity.",
            lasts=100,
        ),
        "too_easy": Alarm(
            "Nearly every hidden frame is guessed right, so its neighbours give it away. Raise "
            "task.mask_ms, or use more targets.",
            lasts=100,
        ),
    }
    displays: ClassVar = {
        "accuracy": Display("Accuracy on hidden frames", "accuracy {:.1%}"),
        "target_perplexity": Display("Perplexity of the targets"),
    }

    def __init__(self, config: PredictionConfig, model: Encoder, labels: int) -> None:
        """`labels` is the size of a codebook."""
        super().__init__(config, model)
        self.labels = labels

    @abstractmethod
    def targets(self, batch: Batch, frames: int) -> Tensor:
        """[B, frames, codebooks] labels, from `batch.clean` or from what `prepare` looked up."""

    @abstractmethod
    def logits(self, c: Tensor) -> Tensor:
        """[B, K, width] to [B, K, codebooks, labels]."""

    def penalty(self, features: Features) -> Tensor | float:
        """[B]: added to the loss of each hidden frame."""
        return 0.0

    def draw_extras(self, rng: np.random.Generator, frames: int) -> dict[str, np.ndarray]:
        in_patches = self.config.masking == "patch"
        mask = block_mask(rng, frames, self.hidden_count(frames), self.span, in_patches)
        return ScoredFrames.extras(mask, self.config.unmasked_weight)

    def forward(self, batch: Batch, update: int) -> Loss:
        if not len(batch.waveforms):
            batch = self.dummy_batch(batch)
        features = self.masked_features(batch)
        frames = features.c.shape[1]
        scored = ScoredFrames(batch, frames, self.config.unmasked_weight)
        with torch.no_grad():
            targets = scored.gather(self.targets(batch, frames))
        loss = scored.cross_entropy(self.logits(scored.gather(features.c)), targets)
        loss.sum = loss.sum + (self.penalty(features) * scored.is_hidden.sum(1)).sum()
        return loss

    def summarise(self, sums: Sums) -> dict[str, float]:
        return prediction_summary(sums)

    @classmethod
    def symptoms(cls, row: Row, patience: int) -> dict[str, bool]:
        has_few = (row.get("target_perplexity") or math.inf) < _FEW_TARGETS
        is_easy = (row.get("accuracy") or 0) > _TOO_ACCURATE
        return {"few_targets": has_few, "too_easy": is_easy and not has_few}


class ScoredFrames:
    """The K frames of each row that have a loss term, then padding.

    The head is the most expensive layer, so it runs only on these.
    """

    def __init__(self, batch: Batch, frames: int, unmasked_weight: float) -> None:
        width = max(1, batch.extras["scored"].shape[1])
        self.places = batch.extra("scored", width)  # [B, K], as are the next two
        self.is_scored = batch.extra("is_scored", width)
        self.is_hidden = batch.extra("mask", frames).gather(1, self.places) & self.is_scored
        self.unmasked_weight = unmasked_weight

    @staticmethod
    def extras(mask: np.ndarray, unmasked_weight: float) -> dict[str, np.ndarray]:
        """What an example with this mask must carry."""
        scored = np.flatnonzero(mask | bool(mask.any() and unmasked_weight))
        return {"mask": mask, "scored": scored, "is_scored": np.ones(len(scored), bool)}

    def gather(self, x: Tensor) -> Tensor:
        """[B, T, C] to [B, K, C]."""
        return x.gather(1, self.places[..., None].expand(-1, -1, x.shape[2]))

    def cross_entropy(self, logits: Tensor, targets: Tensor) -> Loss:
        """`logits` is [B, K, codebooks, labels], and `targets` is [B, K, codebooks]."""
        logits = logits.float()
        is_hidden = self.is_hidden
        terms = F.cross_entropy(logits.flatten(0, 2), targets.flatten(), reduction="none")
        terms = terms.view(targets.shape).mean(2)  # [B, K]
        hidden_sum = terms.where(is_hidden, 0.0).sum()
        unmasked_sum = terms.where(self.is_scored & ~is_hidden, 0.0).sum()

        votes = is_hidden[..., None].expand_as(targets).flatten(0, 1).T.float()  # [codebooks, B K]
        uses = votes.new_zeros(logits.shape[2:])
        metrics = {
            "hidden": hidden_sum.detach(),
            "correct": ((logits.max(3).indices == targets) & is_hidden[..., None]).sum(),
            "uses": uses.scatter_add(1, targets.flatten(0, 1).T, votes),
        }
        return Loss(hidden_sum + self.unmasked_weight * unmasked_sum, is_hidden.sum(), metrics)


def prediction_summary(sums: Sums) -> dict[str, float]:
    """In bits. `chance` is the loss of guessing from how common each target is."""
    bits = float(np.mean([entropy(uses) for uses in sums["uses"]])) / math.log(2)
    return {
        "loss": float(sums["hidden"] / sums["count"]) / math.log(2),
        "chance": bits,
        "accuracy": float(sums["correct"] / sums["uses"].sum()),
        "target_perplexity": 2**bits,
    }


def entropy(uses: np.ndarray) -> float:
    """In nats, by Chao and Shen (2003): a plain count of few frames would make it far too low."""
    seen = uses[uses > 0]
    total = seen.sum()
    if not total:
        return math.nan
    shares = seen / total * (1 - min((seen == 1).sum(), total - 1) / total)
    estimate = -(shares * np.log(shares) / (1 - (1 - shares) ** total)).sum()
    return min(float(estimate), math.log(len(uses)))
