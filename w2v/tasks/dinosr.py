"""DinoSR (Liu et al., 2023) and SpidR: predict the codes of a teacher's clustered frames."""

import math
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from w2v.data.batch import Batch
from w2v.errors import require
from w2v.models.base import Encoder
from w2v.models.convnet import ConvNet
from w2v.ops.norm import standardise
from w2v.tasks.base import Display, Loss, Sums
from w2v.tasks.masks import band_mask, frequency_warp
from w2v.tasks.prediction import UNMASKED_WEIGHT_HELP, ScoredFrames, entropy, prediction_summary
from w2v.tasks.teacher import DistillationConfig, DistillationTask, TeacherConfig
from w2v.utils.devices import full_precision
from w2v.utils.settings import check_choice, check_range, setting

_FRONT_END = "encoder_front_end"  # a group of weights
_WIDEST_BAND = 0.2  # as a share of the bins
_RARE = 0.1  # a code with less than this share of the mean use is restarted
_LIGHT = 0.001  # a first count, so small that one frame outweighs it
_SPLIT = 0.01  # how far from a busy code a restarted one begins, towards its old place


@dataclass
class DinoSrConfig(DistillationConfig):
    """The defaults are DinoSR's."""

    name: str = "dinosr"
    mask_share: float = 0.52
    teacher: TeacherConfig = field(default_factory=lambda: TeacherConfig(stop_share=0.5))
    heads_read: str = setting(
        "last", "last: all read c, as in DinoSR; same: each reads its target's layer, as in SpidR"
    )
    codebook_size: int = setting(256, "codes for each target block")
    codebook_decay: float = setting(0.9, "the share of its sums that a code keeps at each update")
    restart_codes: bool = setting(False, "start codes from the frames, and restart unused ones")
    whiten_above: float | None = setting(
        None, "directions with over this share of the variance weigh alike; null: plain distances"
    )
    unmasked_weight: float = setting(0.0, UNMASKED_WEIGHT_HELP)
    frequency_warp: float = setting(
        0.0, "a convnet student hears frequencies scaled by up to this share, and a band hidden"
    )
    front_end_share: float = setting(0.5, "share of the run in which the front end learns")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("task", self, "heads_read", ("last", "same"))
        check_range("task", self, "codebook_size", at_least=2, below=2**16 + 1)
        check_range("task", self, "codebook_decay whiten_above", above=0, below=1)
        check_range("task", self, "unmasked_weight front_end_share", at_least=0, below=1e3)
        check_range("task", self, "frequency_warp", at_least=0, below=1)
        require(
            self.heads_read == "last" or not self.layerdrop,
            "With task.heads_read=same, a skipped block would leave its head nothing to read. Set "
            "task.layerdrop=0.",
        )


class Codebooks(nn.Module):
    """Online k-means for each target layer, with the heads that predict its codes."""

    sums: Tensor  # [codebooks, size, width]; a code is its sum over its count
    counts: Tensor  # [codebooks, size, 1]

    def __init__(self, config: DinoSrConfig, width: int) -> None:
        super().__init__()
        self.config = config
        books, size = config.target_blocks, config.codebook_size
        sums = torch.randn(books, width, size)
        # With restarts, the codes begin short and light, so each jumps to its first frames' mean.
        count = _LIGHT if config.restart_codes else 1.0
        # Normalising a tensor without values would import torch's compiler, which takes a second.
        sums = sums if sums.is_meta else F.layer_norm(sums, [size]) * count**2
        self.register_buffer("sums", sums.mT.contiguous())
        self.register_buffer("counts", torch.full((books, size, 1), count))
        self.heads = nn.ModuleList(nn.Linear(width, size) for _ in range(books))

    def nearest(self, frames: Tensor) -> Tensor:
        """[codebooks, N, width] to [codebooks, N]. In half precision, rounding would decide."""
        codes = self.sums / self.counts
        with full_precision(frames):
            share = self.config.whiten_above
            weighted = self._whitened(codes, share) if share else codes
            # A frame's own length is the same for every code, so it is left out of the distance.
            half_squares = (codes * weighted).sum(2)[:, None] / 2
            return torch.baddbmm(-half_squares, frames, weighted.mT).max(2).indices

    def _whitened(self, codes: Tensor, floor_share: float) -> Tensor:
        """The codes times the inverse of their covariance, for a Mahalanobis distance.

        A weak teacher varies mostly in a few directions, and the others would get no codes.
        """
        width = codes.shape[2]
        covariance = codes.mT @ (codes * self.counts / self.counts.sum(1, keepdim=True))
        floor = floor_share * width * torch.eye(width, device=codes.device)
        return torch.linalg.solve_ex(covariance + floor, codes.mT).result.mT

    def totals(self, frames: Tensor, codes: Tensor, is_real: Tensor) -> dict[str, Tensor]:
        """The sum and number of each code's frames. `is_real` is [N]."""
        books, size, width = self.sums.shape
        # Padding goes to a spare code after each codebook's last.
        starts = (size + 1) * torch.arange(books, device=codes.device)[:, None]
        places = (starts + codes.where(is_real, size)).flatten()
        with_ones = F.pad(frames, (0, 1), value=1.0).flatten(0, 1)  # whose sum counts the frames
        totals = frames.new_zeros(books * (size + 1), width + 1).index_add_(0, places, with_ones)
        totals = totals.unflatten(0, (books, size + 1))[:, :size]
        return {"code_sums": totals[..., :width], "code_counts": totals[..., width:]}

    def follow(self, totals: Sums) -> None:
        sums = torch.as_tensor(totals["code_sums"]).to(self.sums)
        counts = torch.as_tensor(totals["code_counts"]).to(self.counts)
        # An unused code stays where it is. For restarts its count must still fall, and its sum too.
        moves = (counts > 0) | self.config.restart_codes
        step = (1 - self.config.codebook_decay) * moves.to(sums.dtype)
        self.sums.lerp_(sums, step)
        self.counts.lerp_(counts, step)
        if self.config.restart_codes:
            self._split_busy_codes()

    def _split_busy_codes(self) -> None:
        """The rarest code takes half of the busiest one's frames, the next of the next, and so on.

        It needs no frame and no random number, so every rank does the same.
        """
        counts, order = self.counts.sort(dim=1, stable=True)
        codes = (self.sums / self.counts).take_along_dim(order, dim=1)
        is_rare = counts < _RARE * counts.mean(1, keepdim=True)
        is_rare[:, counts.shape[1] // 2 :] = False
        codes = torch.where(is_rare, codes.flip(1).lerp(codes, _SPLIT), codes)
        counts = torch.where(is_rare | is_rare.flip(1), (counts + counts.flip(1)) / 2, counts)
        self.counts.scatter_(1, order, counts)
        self.sums.scatter_(1, order.expand_as(codes), codes * counts)


class DinoSrTask(DistillationTask):
    config: DinoSrConfig
    # A healthy run has a code_share of 0.6 or more, and a loss of at least a fifth of chance.
    collapse_floors: ClassVar = {
        "target_deviation": 0.1,
        "target_perplexity": 1.5,
        "code_share": 0.05,
        "loss_over_chance": 0.08,
    }
    displays: ClassVar = {
        "accuracy": Display("Accuracy on hidden frames", "accuracy {:.1%}"),
        "target_perplexity": Display("Perplexity of the targets", "perplexity {:.0f}"),
        "prediction_perplexity": Display("Perplexity of the predictions"),
        "code_share": Display("The lowest codebook's perplexity, over its size"),
        "target_deviation": Display(""),
        "loss_over_chance": Display(""),
    }

    def __init__(self, config: DinoSrConfig, model: Encoder) -> None:
        positions = getattr(model, "positions", None)  # of wav2vec 2.0 and its relatives
        super().__init__(config, model, [positions] if isinstance(positions, nn.Module) else [])
        require(
            isinstance(model, ConvNet) or not config.frequency_warp,
            f"A {model.config.name} model's input cannot be warped. Set task.frequency_warp=0.",
        )
        self.codebooks = Codebooks(config, model.layer_widths()["c"])

    def draw_extras(self, rng: np.random.Generator, frames: int) -> dict[str, np.ndarray]:
        mask = super().draw_extras(rng, frames)["mask"]
        extras = ScoredFrames.extras(mask, self.config.unmasked_weight)
        if self.config.frequency_warp:
            bins = self.model.config.bins
            is_heard = ~band_mask(rng, bins, 1, round(_WIDEST_BAND * bins))
            extras["bin_mixing"] = frequency_warp(rng, bins, self.config.frequency_warp) * is_heard
        return extras

    def forward(self, batch: Batch, update: int) -> Loss:
        if not len(batch.waveforms):
            batch = self.dummy_batch(batch)
        reads_last = self.config.heads_read == "last"
        read_layers = ["c"] * len(self.target_layers) if reads_last else self.target_layers
        student = self.masked_features(batch, read_layers)
        teacher = self.teacher(batch, self.target_layers, student)
        length = student.layers[read_layers[0]].shape[1]
        scored = ScoredFrames(batch, length, self.config.unmasked_weight)

        targets = (standardise(x, teacher.frames, True) for x in teacher.layers.values())
        frames = torch.stack([scored.gather(x).flatten(0, 1) for x in targets])
        codes = self.codebooks.nearest(frames)  # [codebooks, B K]
        inputs = {name: scored.gather(x) for name, x in student.layers.items()}
        pairs = zip(self.codebooks.heads, read_layers, strict=True)
        logits = torch.stack([head(inputs[name]) for head, name in pairs], dim=2)
        loss = scored.cross_entropy(logits, codes.T.unflatten(0, logits.shape[:2]))

        guesses = logits.detach().float().softmax(3)
        loss.metrics["guesses"] = guesses.where(scored.is_hidden[..., None, None], 0.0).sum((0, 1))
        squares = frames.square().mean((0, 2))
        loss.metrics["squares"] = squares.where(scored.is_hidden.flatten(), 0.0).sum()
        loss.metrics |= self.codebooks.totals(frames, codes, scored.is_scored.flatten())
        return loss

    def parameter_groups(self) -> dict[str, list[nn.Parameter]]:
        groups = super().parameter_groups()
        front_end = set(nn.ModuleList(self.model.front_end_modules()).parameters())
        groups[_FRONT_END] = [weight for weight in groups["encoder"] if weight in front_end]
        groups["encoder"] = [weight for weight in groups["encoder"] if weight not in front_end]
        return groups

    def group_rate(self, group: str, update: int) -> float:
        is_frozen = group == _FRONT_END and update > self.config.front_end_share * self.last_update
        return 0.0 if is_frozen else 1.0

    def after_update(self, update: int, sums: Sums) -> None:  # type: ignore[override]
        super().after_update(update)
        self.codebooks.follow(sums)

    def summarise(self, sums: Sums) -> dict[str, float]:
        values = prediction_summary(sums)
        shares = sums["guesses"] / sums["count"]
        guess_entropy = -(shares * np.log(shares.clip(min=1e-30))).sum(1).mean()
        lowest_entropy = np.min([entropy(uses) for uses in sums["uses"]])
        return values | {
            "prediction_perplexity": math.exp(guess_entropy),
            "target_deviation": math.sqrt(sums["squares"] / sums["count"]),
            "code_share": math.exp(lowest_entropy) / self.config.codebook_size,
            "loss_over_chance": values["loss"] / max(values["chance"], 1e-9),
        }
