"""wav2vec 2.0's objective, and NeMo's: tell each masked step's target from other masked steps'."""

import math
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from w2v.data.batch import Batch, Example
from w2v.data.utterance import Accept, Reject, Utterance
from w2v.errors import require
from w2v.models.masked import MaskedModel, Masks
from w2v.ops.lengths import Lengths
from w2v.tasks.base import Loss, Task, too_short
from w2v.tasks.contrastive_metrics import collapse_summary, rank_sums
from w2v.tasks.masks import band_mask, block_mask
from w2v.utils.devices import full_precision
from w2v.utils.settings import check_choice, check_range

_FEWEST_STEPS = 3  # a positive, a negative and some context


@dataclass
class MaskedContrastiveConfig:
    name: str = "masked_contrastive"
    masking: str = "span"  # or patch
    mask_share: float = 0.5  # of each utterance's steps
    # Both count the model's input frames: 10 ms for the Conformer, 20 ms for wav2vec 2.0.
    span_size: int = 10
    patch_size: int = 48
    combine_time_steps: int | None = None  # input frames per target; None: those of one step
    channel_masks: int = 0
    channel_mask_size: int = 20  # at most
    num_negatives: int = 100
    temperature: float = 0.1
    diversity_weight: float = 0.1

    def __post_init__(self) -> None:
        check_choice("task", self, "masking", ("span", "patch"))
        check_range("task", self, "mask_share", above=0, below=1)
        check_range("task", self, "span_size patch_size num_negatives", at_least=1)
        check_range("task", self, "channel_masks channel_mask_size diversity_weight", at_least=0)
        check_range("task", self, "temperature", above=0)


class MaskedContrastiveTask(Task):
    model: MaskedModel

    def __init__(self, config: MaskedContrastiveConfig, model: MaskedModel) -> None:
        super().__init__()
        require(
            isinstance(model, MaskedModel),
            f"task=masked_contrastive cannot train a {model.config.name} model. Leave task= out, "
            "or choose a preset such as model=conformer_tiny or model=wav2vec2_tiny.",
        )
        self.config, self.model = config, model
        key, per_step = f"{config.masking}_size", model.inputs_per_step
        self.block_steps, rest = divmod(getattr(config, key), per_step)
        nearest = [n * per_step for n in (self.block_steps, self.block_steps + 1) if n]
        require(
            not rest,
            f"task.{key}={getattr(config, key)} would mask parts of steps, which have {per_step} "
            f"frames (model.subsampling). Use {' or '.join(map(str, nearest))}.",
        )
        require(
            config.combine_time_steps in (None, per_step),
            f"task.combine_time_steps={config.combine_time_steps} does not match the model, which "
            f"makes one step of {per_step} frames. Use {per_step}, or leave it out.",
        )

    def admit(self, utterance: Utterance, samples: int) -> Accept | Reject:
        masked = self._masked_steps(self.model.geometry.frames(samples))
        needed = self.model.geometry.samples(_FEWEST_STEPS)
        return Accept(masked) if masked else too_short(samples, needed)

    def _masked_steps(self, steps: int) -> int:
        wanted = max(2, round(self.config.mask_share * steps))
        return min(wanted, steps - 1) if steps >= _FEWEST_STEPS else 0

    def prepare(self, utterance: Utterance, audio: np.ndarray, rng: np.random.Generator) -> Example:
        config, steps = self.config, self.model.geometry.frames(len(audio))
        masked = self._masked_steps(steps)
        mask = block_mask(rng, steps, masked, self.block_steps, config.masking == "patch")
        bands = (config.channel_masks, config.channel_mask_size)
        extras = {
            "mask": mask,
            "channel_mask": band_mask(rng, self.model.input_width, *bands),
            "steps": np.flatnonzero(mask),
            "negatives": _other_steps(rng, masked, config.num_negatives),
        }
        return Example(utterance, audio, extras)

    def forward(self, batch: Batch, update: int) -> Loss:
        if not len(batch.waveforms):  # the compiler would specialise on the number of examples
            batch = self.dummy_batch(batch)
        model = self.model
        inputs, lengths = model.inputs(batch.waveforms, batch.lengths)
        clean, steps = model.joined(inputs, lengths)
        mask = batch.extra("mask", clean.shape[1])
        masks = Masks(mask[..., None], batch.extras["channel_mask"][:, None])
        c = model.contextualise(model.embed(inputs, lengths, masks), steps)

        # From here on each row holds its K masked steps, then padding.
        masked, width = Lengths(mask.sum(1)), max(1, batch.extras["steps"].shape[1])
        where = batch.extra("steps", width)[..., None]
        # Not take_along_dim, which ties a compiled graph to one shape.
        hidden, filled = (x.gather(1, where.expand(-1, -1, x.shape[2])) for x in (clean, c))
        targets, quantized = model.targets(hidden, masked, update)
        predictions = model.predictor(filled)
        negatives = batch.extra("negatives", width)  # [B, K, N]
        positive, negative = self._scores(predictions, targets, negatives)
        if quantized:  # a negative with the positive's codes is the positive
            same = (quantized.chosen[:, :, None] == quantized.chosen[:, None]).all(3)
            negative = negative.masked_fill(same.gather(2, negatives), -math.inf)
        terms = torch.cat([positive[..., None], negative], dim=2).logsumexp(2) - positive
        valid = masked.mask(width)[..., 0]
        total, count = terms.where(valid, 0.0).sum(), valid.sum()

        metrics = {
            "contrastive": total.detach(),
            "chance": negative.isfinite().sum(2).log1p().where(valid, 0.0).sum(),
            "correct": (valid & (positive > negative.amax(2))).sum(),
            **rank_sums(c, clean, steps),
        }
        if quantized and model.quantizer:
            unused_share = quantized.penalty / (model.quantizer.groups * model.quantizer.size)
            total = total + self.config.diversity_weight * unused_share * count
            metrics["code_uses"] = model.quantizer.uses(quantized.codes, masked)
        return Loss(total, count, metrics)

    def _scores(
        self, predictions: Tensor, targets: Tensor, negatives: Tensor
    ) -> tuple[Tensor, Tensor]:
        """[B, K] and [B, K, N]. All K * K cosines cost less than gathering N vectors a step."""
        with full_precision(targets):
            predictions, targets = (F.normalize(x.float(), dim=2) for x in (predictions, targets))
            scores = predictions / self.config.temperature @ targets.mT
        return scores.diagonal(dim1=1, dim2=2), scores.gather(2, negatives)

    def summarise(self, sums: dict[str, np.ndarray]) -> dict[str, float]:
        bits = 1 / (sums["count"] * math.log(2))
        values = {
            "loss": sums["contrastive"] * bits,
            "chance": sums["chance"] * bits,
            "accuracy": sums["correct"] / sums["count"],
            **collapse_summary(sums),
        }
        return {name: float(value) for name, value in values.items()}


def _other_steps(rng: np.random.Generator, steps: int, count: int) -> np.ndarray:
    """[steps, count]: for each step others, all different if there are that many."""
    if steps > count:
        others = rng.random((steps, steps - 1)).argpartition(count - 1, axis=1)[:, :count]
    else:
        others = rng.integers(0, max(1, steps - 1), (steps, count))
    return others + (others >= np.arange(steps)[:, None])
