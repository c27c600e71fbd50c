"""Masked prediction of fixed labels: what BEST-RQ, HuBERT and their like share."""

import math
from abc import abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from w2v.data.batch import Batch, Example
from w2v.data.utterance import Accept, Reject, Utterance
from w2v.models.base import Encoder, Features
from w2v.tasks.base import Alarm, Display, Loss, Row, Sums, too_short
from w2v.tasks.masks import LAYERDROP_HELP, MaskedTask, block_mask
from w2v.utils.settings import SAMPLE_RATE, Settings, check_choice, check_range, setting

_FEWEST_FRAMES = 2  # one to hide, and one to predict it from
_FEW_TARGETS = 3.0  # a lower perplexity of the targets raises an alarm
_TOO_ACCURATE = 0.97


@dataclass
class PredictionConfig(Settings):
    name: str = ""
    mask_share: float = setting(0.5, "share of each utterance's frames that is hidden")
    mask_ms: float = setting(200.0, "length of a hidden span, rounded to whole frames")
    masking: str = setting("span", "span: blocks that start anywhere; patch: blocks on a grid")
    unmasked_weight: float = setting(0.0, "of the loss on the frames that are not hidden")
    layerdrop: float = setting(0.0, LAYERDROP_HELP)

    def __post_init__(self) -> None:
        check_choice("task", self, "masking", ("span", "patch"))
        check_range("task", self, "mask_share", above=0, below=1)
        check_range("task", self, "mask_ms", above=0, below=1e6)
        check_range("task", self, "unmasked_weight", at_least=0, below=1e3)
        check_range("task", self, "layerdrop", at_least=0, below=1)


class PredictionTask(MaskedTask):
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
        super().__init__()
        self.config = config
        self.model = model
        self.labels = labels
        self.span = max(1, round(config.mask_ms / 1000 * SAMPLE_RATE / model.geometry.stride))

    @abstractmethod
    def targets(self, batch: Batch, frames: int) -> Tensor:
        """[B, frames, codebooks] labels, from `batch.clean` or from what `prepare` looked up."""

    @abstractmethod
    def logits(self, c: Tensor) -> Tensor:
        """[B, K, width] to [B, K, codebooks, labels]."""

    def penalty(self, features: Features) -> Tensor | float:
        """[B]: added to the loss of each hidden frame."""
        return 0.0

    def admit(self, utterance: Utterance, samples: int) -> Accept | Reject:
        geometry = self.model.geometry
        hidden = self._hidden(geometry.frames(samples))
        return Accept(hidden) if hidden else too_short(samples, geometry.samples(_FEWEST_FRAMES))

    def _hidden(self, frames: int) -> int:
        return max(0, min(max(1, round(self.config.mask_share * frames)), frames - 1))

    def prepare(
        self, utterance: Utterance, audio: np.ndarray, rng: np.random.Generator
    ) -> Example | Reject:
        frames = self.model.geometry.frames(len(audio))
        hidden = self._hidden(frames)
        mask = block_mask(rng, frames, hidden, self.span, self.config.masking == "patch")
        # The head is the most expensive layer, so it runs only on the frames with a loss term.
        scored = np.flatnonzero(mask | bool(hidden and self.config.unmasked_weight))
        extras = {"mask": mask, "scored": scored, "is_scored": np.ones(len(scored), bool)}
        return Example(utterance, audio, extras)

    def forward(self, batch: Batch, update: int) -> Loss:
        if not len(batch.waveforms):
            batch = self.dummy_batch(batch)
        features = self.masked_features(batch)
        frames = features.c.shape[1]
        with torch.no_grad():
            targets = self.targets(batch, frames)

        # From here on each row holds its K scored frames, then padding.
        width = max(1, batch.extras["scored"].shape[1])
        scored = batch.extra("scored", width)
        is_scored = batch.extra("is_scored", width)
        is_hidden = batch.extra("mask", frames).gather(1, scored) & is_scored
        c, targets = (
            x.gather(1, scored[..., None].expand(-1, -1, x.shape[2])) for x in (features.c, targets)
        )
        logits = self.logits(c).float()
        terms = F.cross_entropy(logits.flatten(0, 2), targets.flatten(), reduction="none")
        terms = terms.view(targets.shape).mean(2)  # [B, K]
        hidden_sum = terms.where(is_hidden, 0.0).sum()
        unmasked_sum = terms.where(is_scored & ~is_hidden, 0.0).sum()
        penalty = (self.penalty(features) * is_hidden.sum(1)).sum()

        votes = is_hidden[..., None].expand_as(targets).flatten(0, 1).T.float()  # [codebooks, B K]
        uses = votes.new_zeros(len(votes), self.labels)
        metrics = {
            "hidden": hidden_sum.detach(),
            "correct": ((logits.max(3).indices == targets) & is_hidden[..., None]).sum(),
            "uses": uses.scatter_add(1, targets.flatten(0, 1).T, votes),
        }
        total = hidden_sum + self.config.unmasked_weight * unmasked_sum + penalty
        return Loss(total, is_hidden.sum(), metrics)

    def summarise(self, sums: Sums) -> dict[str, float]:
        """In bits. `chance` is the loss of guessing from how common each target is."""
        bits = float(np.mean([entropy(uses) for uses in sums["uses"]])) / math.log(2)
        return {
            "loss": float(sums["hidden"] / sums["count"]) / math.log(2),
            "chance": bits,
            "accuracy": float(sums["correct"] / sums["uses"].sum()),
            "target_perplexity": 2**bits,
        }

    @classmethod
    def symptoms(cls, row: Row, patience: int) -> dict[str, bool]:
        has_few = (row.get("target_perplexity") or math.inf) < _FEW_TARGETS
        is_easy = (row.get("accuracy") or 0) > _TOO_ACCURATE
        return {"few_targets": has_few, "too_easy": is_easy and not has_few}


def entropy(uses: np.ndarray) -> float:
    """In nats, by Chao and Shen (2003): a plain count of few frames would make it far too low."""
    seen = uses[uses > 0]
    total = seen.sum()
    if not total:
        return math.nan
    shares = seen / total * (1 - min((seen == 1).sum(), total - 1) / total)
    estimate = -(shares * np.log(shares) / (1 - (1 - shares) ** total)).sum()
    return min(float(estimate), math.log(len(uses)))
