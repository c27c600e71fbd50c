"""wav2vec's objective: from the context, tell future frames from negatives."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from w2v.data.batch import Batch, Example
from w2v.data.utterance import Accept, Reject, Utterance
from w2v.errors import require
from w2v.models.base import Encoder, Features
from w2v.models.limits import MOST_FRAMES, MOST_NEGATIVES
from w2v.models.wav2vec import Wav2VecConfig, build_aggregator
from w2v.ops.lengths import Lengths
from w2v.ops.scores import step_scores
from w2v.tasks.base import Loss, Sums, too_short
from w2v.tasks.contrastive import ContrastiveTask, codebook_summary
from w2v.utils.settings import Settings, check_choice, check_limit, check_range, setting


@dataclass
class Wav2VecTaskConfig(Settings):
    name: str = "wav2vec"
    loss: str = setting("bce", "bce or infonce")
    num_negatives: int = setting(10, "negatives from the same utterance")
    cross_sample_negatives: int = setting(0, "negatives from anywhere in the micro-batch")
    sample_distance: int | None = setting(
        None, "most frames between a target and its own negatives"
    )
    balanced_classes: bool = setting(False, "weigh the negatives down to one positive")
    offset: int | None = setting(
        None, "frames skipped before step 1; null: past the receptive field"
    )
    quantizer_weight: float = setting(1.0, "weight of a quantiser's loss term")

    def __post_init__(self) -> None:
        check_choice("task", self, "loss", ("bce", "infonce"))
        check_range("task", self, "num_negatives cross_sample_negatives", at_least=0)
        check_range("task", self, "quantizer_weight", at_least=0)
        check_range("task", self, "sample_distance offset", at_least=1)
        check_limit("task", self, "num_negatives cross_sample_negatives", MOST_NEGATIVES)
        check_limit("task", self, "sample_distance offset", MOST_FRAMES)
        require(
            self.num_negatives + self.cross_sample_negatives > 0,
            "The loss needs negatives: raise task.num_negatives or task.cross_sample_negatives.",
        )


class Wav2VecTask(ContrastiveTask):
    """For any causal encoder. Its config may have `prediction_steps` and `dropout`."""

    config: Wav2VecTaskConfig

    def __init__(self, config: Wav2VecTaskConfig, model: Encoder) -> None:
        super().__init__()
        require(
            model.causal,
            f"task={config.name} cannot train a {model.config.name} model, whose c sees the frames "
            "to be predicted. Choose another task=, or a preset such as model=wav2vec_small.",
        )
        self.config = config
        self.model = model
        geometry = model.geometry
        self.offset = config.offset or math.ceil(geometry.receptive_field / geometry.stride)

        # fairseq counts these among the model's settings, and so does the command line.
        self.steps = getattr(model.config, "prediction_steps", Wav2VecConfig.prediction_steps)
        self.dropout = getattr(model.config, "dropout", 0.0)
        self.projection = getattr(model.config, "project_features", "none")
        widths = model.layer_widths()
        target_width = widths.get("q", widths["z"])
        self.target_aggregator = None
        if self.projection == "new":
            self.target_aggregator = build_aggregator(target_width, model.config)
        if self.projection != "none":
            target_width = widths["c"]
        bound = (target_width * self.steps) ** -0.5  # as fairseq's transposed convolution starts
        weight = torch.empty(self.steps, widths["c"], target_width)
        self.step_weight = nn.Parameter(weight.uniform_(-bound, bound))
        self.step_bias = nn.Parameter(torch.empty(target_width).uniform_(-bound, bound))

        self.negatives = config.num_negatives + config.cross_sample_negatives
        balanced = config.balanced_classes and config.loss == "bce"
        self.negative_weight = 1 / (config.num_negatives or self.negatives) if balanced else 1.0

    def admit(self, utterance: Utterance, samples: int) -> Accept | Reject:
        reach = self.model.geometry.frames(samples) - self.offset
        if reach < 1:
            return too_short(samples, self.model.geometry.samples(self.offset + 1))
        steps = min(self.steps, reach)
        return Accept(terms=steps * reach - steps * (steps - 1) // 2)

    def prepare(self, utterance: Utterance, audio: np.ndarray, rng: np.random.Generator) -> Example:
        frames = self.model.geometry.frames(len(audio))
        target = np.arange(frames)[:, None]
        reach = self.config.sample_distance or frames
        first = np.maximum(target - reach, 0)
        last = np.minimum(target + reach, frames - 1)
        # Draw among one frame fewer, then step over the positive.
        draws = rng.random((frames, self.config.num_negatives))
        negatives: np.ndarray = first + (draws * (last - first)).astype(np.int64)
        negatives += negatives >= target
        negatives = negatives.clip(max=last)
        cross = rng.random((frames, self.config.cross_sample_negatives))
        return Example(utterance, audio, {"negatives": negatives, "cross_draws": cross})

    def forward(self, batch: Batch, update: int) -> Loss:
        features = self.model(batch.waveforms, batch.lengths, update=update)
        if batch.is_corrupted:  # the context comes from augmented audio, the targets from clean
            wanted = [name for name in features.layers if name != "c"]
            clean = self.model(batch.clean, batch.lengths, layers=wanted, update=update)
            features = Features(features.layers | clean.layers, features.frames, clean.extras)
        return self.loss(features, self.candidates(batch, features))

    def candidates(self, batch: Batch, features: Features) -> Tensor:
        """[B, T, 1 + N]: each frame, then its negatives, as indices into the B * T frames."""
        rows, frames = features.z.shape[:2]
        positive = torch.arange(rows * frames, device=features.z.device).view(rows, frames, 1)
        if not batch.extras:  # no examples
            return positive.expand(-1, -1, 1 + self.negatives)

        parts = [positive, positive[:, :1] + batch.extra("negatives", frames)]
        if self.config.cross_sample_negatives:
            parts.append(_across_utterances(batch.extra("cross_draws", frames), features.frames))
        return torch.cat(parts, dim=2)

    def scores(self, features: Features, candidates: Tensor) -> Tensor:
        """[B, T, S, 1 + N]; see `step_scores`."""
        quantized = features.extras.get("quantized")
        targets = quantized.vectors if quantized else features.z
        if self.projection != "none":
            aggregator: Any = self.target_aggregator or self.model.aggregator
            targets = aggregator(targets, features.frames)
        dropout = self.dropout if self.training else 0.0
        head = (self.step_weight, self.step_bias)
        return step_scores(features.c, targets, candidates, *head, self.offset, dropout)

    def loss(self, features: Features, candidates: Tensor) -> Loss:
        scores = self.scores(features, candidates)
        frames = scores.shape[1]
        delay = torch.arange(self.steps, device=scores.device) + self.offset
        has_context = torch.arange(frames, device=scores.device)[:, None] >= delay
        valid = features.frames.mask(frames) & has_context  # [B, T, S]
        positive, negative = scores.split([1, self.negatives], dim=3)
        if self.config.loss == "infonce":
            terms = scores.logsumexp(3) - positive[..., 0]
        else:
            against = F.softplus(negative.contiguous()).sum(3)
            terms = F.softplus(-positive[..., 0]) + self.negative_weight * against
        total = terms.where(valid, 0.0).sum()
        count = valid.sum()

        correct = valid & (positive[..., 0].detach() > negative.detach().amax(3))
        metrics = {
            "contrastive": total.detach(),
            "correct": correct.sum((0, 1)),
            "predictions": valid.sum((0, 1)),
        }
        if quantized := features.extras.get("quantized"):
            total = total + self.config.quantizer_weight * quantized.penalty * count
            metrics["code_uses"] = quantized.uses(features.frames)
        return Loss(total, count, metrics)

    def summarise(self, sums: Sums) -> dict[str, float]:
        bits = 1 / (sums["count"] * math.log(2))
        values = {
            "loss": sums["contrastive"] * bits / (1 + self.negatives),
            "chance": self.chance(),
            "loss_fairseq": sums["sum"] * bits,
            "accuracy": sums["correct"].sum() / sums["count"],
            **codebook_summary(sums),
        }
        for step, accuracy in enumerate(sums["correct"] / sums["predictions"], start=1):
            values[f"accuracy_step_{step}"] = accuracy
        return {name: float(value) for name, value in values.items()}

    def chance(self) -> float:
        """Bits per score for the best answer that ignores the audio."""
        mass = self.negative_weight * self.negatives
        bits = math.log2(1 + mass)
        if self.config.loss == "bce":
            bits += mass * math.log2(1 + 1 / mass)
        return bits / (1 + self.negatives)


def _across_utterances(draws: Tensor, lengths: Lengths) -> Tensor:
    """Turn uniform draws [B, T, N] into real frames of any row, other than the positive."""
    rows, frames, _ = draws.shape
    ends = lengths.each.cumsum(0)
    starts = ends - lengths.each
    # Frames are numbered with the padding squeezed out.
    positive = starts[:, None, None] + torch.arange(frames, device=draws.device)[:, None]
    number = (draws * (ends[-1] - 1).clamp(min=0)).long()
    number = (number + (number >= positive)).minimum(ends[-1] - 1).clamp(min=0)
    row = torch.searchsorted(ends, number, right=True).clamp(max=rows - 1)
    return row * frames + number - starts[row]
