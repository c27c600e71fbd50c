"""wav2vec 2.0's objective, and NeMo's: tell each masked step's target from other masked steps'."""

import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from w2v.data.batch import Batch, Example
from w2v.data.utterance import Accept, Reject, Utterance
from w2v.errors import require
from w2v.models.conformer import Conformer
from w2v.models.limits import MOST_CHANNELS, MOST_FRAMES, MOST_NEGATIVES
from w2v.models.masked import MaskedEncoder
from w2v.models.quantizers import GumbelQuantizer
from w2v.ops.lengths import Lengths
from w2v.tasks.base import Loss, Sums, Vocabulary, too_short
from w2v.tasks.contrastive import ContrastiveTask, codebook_summary
from w2v.tasks.masks import LAYERDROP_HELP, MaskedTask, band_mask, block_mask
from w2v.utils.devices import full_precision
from w2v.utils.settings import Settings, check_choice, check_limit, check_range, setting

logger = logging.getLogger(__name__)

_FEWEST_STEPS = 3  # a positive, a negative and some context


@dataclass
class MaskedContrastiveConfig(Settings):
    name: str = "masked_contrastive"
    masking: str = setting("span", "span: blocks that start anywhere; patch: blocks on a grid")
    mask_share: float = setting(0.5, "share of each utterance's steps that is hidden")
    span_size: int = setting(10, "input frames in a span (Conformer: 10 ms; wav2vec 2.0: 20 ms)")
    patch_size: int = setting(48, "input frames in a patch")
    combine_time_steps: int | None = setting(
        None, "input frames a target; only those of one step are possible"
    )
    channel_masks: int = setting(0, "bands of input channels that are hidden too")
    channel_mask_size: int = setting(20, "the widest such band")
    num_negatives: int = setting(100, "negatives from the utterance's other masked steps")
    temperature: float = setting(0.1, "divides the cosine scores")
    diversity_weight: float = setting(0.1, "weight of the unused share of the codebook")
    feature_penalty: float = setting(0.0, "weight of the mean square of a waveform front end")
    dropout_features: float = setting(0.0, "dropout on the frames that become targets")
    layerdrop: float = setting(0.0, LAYERDROP_HELP)

    def __post_init__(self) -> None:
        check_choice("task", self, "masking", ("span", "patch"))
        check_range("task", self, "mask_share", above=0, below=1)
        check_range("task", self, "span_size patch_size num_negatives", at_least=1)
        check_range("task", self, "channel_masks channel_mask_size diversity_weight", at_least=0)
        check_range("task", self, "temperature", above=0)
        check_range("task", self, "feature_penalty", at_least=0)
        check_range("task", self, "dropout_features layerdrop", at_least=0, below=1)
        check_limit("task", self, "num_negatives", MOST_NEGATIVES)
        check_limit("task", self, "span_size patch_size", MOST_FRAMES)
        check_limit("task", self, "channel_masks", MOST_CHANNELS)


class MaskedContrastiveTask(MaskedTask, ContrastiveTask):
    config: MaskedContrastiveConfig
    model: MaskedEncoder

    def __init__(self, config: MaskedContrastiveConfig, model: MaskedEncoder) -> None:
        super().__init__()
        require(
            isinstance(model, MaskedEncoder),
            f"task={config.name} cannot train a {model.config.name} model. Leave task= out, "
            "or choose a preset such as model=conformer_tiny or model=wav2vec2_tiny.",
        )
        self.config = config
        self.model = model
        key = f"{config.masking}_size"
        per_step = model.inputs_per_step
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

        # The heads' sizes are among the model's settings, as in the toolkits that they come from.
        sizes = model.config
        final = sizes.final_dim
        self.predictor: nn.Module = nn.Linear(sizes.width, final)
        if isinstance(model, Conformer):  # NeMo's has a hidden layer
            self.predictor = nn.Sequential(self.predictor, nn.ReLU(), nn.Linear(final, final))
        width = model.input_width * per_step
        self.quantizer = GumbelQuantizer(width, sizes) if sizes.vq_type == "gumbel" else None
        self.target_projection = nn.Linear(self.quantizer.width if self.quantizer else width, final)

    def load_heads(
        self, heads: Mapping[str, Tensor], settings: Mapping[str, Any], vocabulary: Vocabulary
    ) -> list[str]:
        taken = super().load_heads(heads, settings, vocabulary)
        if self.quantizer and "quantizer" not in taken:
            logger.info(
                "A new quantiser can lower the loss by using few codes, and the run then fails. "
                "task=best_rq_spans has fixed targets, which cannot collapse."
            )
        return taken

    def admit(self, utterance: Utterance, samples: int) -> Accept | Reject:
        masked = self._masked_steps(self.model.geometry.frames(samples))
        needed = self.model.geometry.samples(_FEWEST_STEPS)
        return Accept(masked) if masked else too_short(samples, needed)

    def _masked_steps(self, steps: int) -> int:
        wanted = max(2, round(self.config.mask_share * steps))
        return min(wanted, steps - 1) if steps >= _FEWEST_STEPS else 0

    def prepare(self, utterance: Utterance, audio: np.ndarray, rng: np.random.Generator) -> Example:
        config = self.config
        steps = self.model.geometry.frames(len(audio))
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
        features = self.masked_features(batch)
        clean = features.extras["inputs"]
        if batch.is_corrupted:
            clean = self.model.inputs(batch.clean, batch.lengths)
        c = features.c

        # From here on each row holds its K masked steps, then padding.
        masked = Lengths(batch.extras["mask"].sum(1))
        width = max(1, batch.extras["steps"].shape[1])
        where = batch.extra("steps", width)[..., None]
        # Not take_along_dim, which ties a compiled graph to one shape.
        hidden, filled = (x.gather(1, where.expand(-1, -1, x.shape[2])) for x in (clean, c))
        hidden = F.dropout(hidden, self.config.dropout_features, self.training)
        quantized = self.quantizer(hidden, masked, update) if self.quantizer else None
        targets = self.target_projection(quantized.vectors if quantized else hidden)
        predictions = self.predictor(filled)
        negatives = batch.extra("negatives", width)  # [B, K, N]
        positive, negative = self._scores(predictions, targets, negatives)
        if quantized:  # a negative with the positive's codes is the positive
            same = (quantized.chosen[:, :, None] == quantized.chosen[:, None]).all(3)
            negative = negative.masked_fill(same.gather(2, negatives), -math.inf)
        terms = torch.cat([positive[..., None], negative], dim=2).logsumexp(2) - positive
        valid = masked.mask(width)[..., 0]
        total = terms.where(valid, 0.0).sum()
        count = valid.sum()

        metrics = {
            "contrastive": total.detach(),
            "chance": negative.isfinite().sum(2).log1p().where(valid, 0.0).sum(),
            "correct": (valid & (positive > negative.amax(2))).sum(),
        }
        if quantized and self.quantizer:
            unused_share = quantized.penalty / (self.quantizer.groups * self.quantizer.size)
            total = total + self.config.diversity_weight * unused_share * count
            metrics["code_uses"] = quantized.uses(masked)
        penalty = self.feature_penalty(features, self.config.feature_penalty)
        return Loss(total + (penalty * masked.each).sum(), count, metrics)

    def _scores(
        self, predictions: Tensor, targets: Tensor, negatives: Tensor
    ) -> tuple[Tensor, Tensor]:
        """[B, K] and [B, K, N]. All K * K cosines cost less than gathering N vectors a step."""
        with full_precision(targets):
            predictions, targets = (F.normalize(x.float(), dim=2) for x in (predictions, targets))
            scores = predictions / self.config.temperature @ targets.mT
        return scores.diagonal(dim1=1, dim2=2), scores.gather(2, negatives)

    def summarise(self, sums: Sums) -> dict[str, float]:
        bits = 1 / (sums["count"] * math.log(2))
        values: dict[str, Any] = {
            "loss": sums["contrastive"] * bits,
            "chance": sums["chance"] * bits,
            "accuracy": sums["correct"] / sums["count"],
            **codebook_summary(sums),
        }
        return {name: float(value) for name, value in values.items()}


def _other_steps(rng: np.random.Generator, steps: int, count: int) -> np.ndarray:
    """[steps, count]: for each step others, all different if there are that many."""
    if steps > count:
        others = rng.random((steps, steps - 1)).argpartition(count - 1, axis=1)[:, :count]
    else:
        others = rng.integers(0, max(1, steps - 1), (steps, count))
    return others + (others >= np.arange(steps)[:, None])
