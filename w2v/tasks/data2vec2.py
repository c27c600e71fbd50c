"""data2vec 2.0 (Baevski et al., 2023): regress a teacher's frames from several masked copies."""

import math
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from w2v.data.batch import Batch
from w2v.errors import require
from w2v.models.base import Features, Mask, Request
from w2v.models.data2vec2 import Data2Vec2, Packing
from w2v.models.limits import MOST_CHANNELS, MOST_LAYERS
from w2v.models.wav2vec2_variants import NormedConvs
from w2v.ops.lengths import Lengths
from w2v.ops.norm import standardise
from w2v.tasks.base import Display, Loss, Sums
from w2v.tasks.teacher import DistillationConfig, DistillationTask, TeacherConfig
from w2v.utils.settings import check_limit, check_range, setting


@dataclass
class Data2Vec2TaskConfig(DistillationConfig):
    """The defaults are the base model's."""

    name: str = "data2vec2"
    mask_ms: float = 100.0
    teacher: TeacherConfig = field(
        default_factory=lambda: TeacherConfig(end_decay=0.99999, ramp_share=0.1875)
    )
    masks: int = setting(8, "masked copies of each utterance, which share the teacher's pass")
    overlap_share: float = setting(0.05, "added to mask_share in drawing spans, which overlap")
    decoder_width: int = setting(384, "channels of the convolutions that fill in the hidden frames")
    decoder_layers: int = setting(4, "the decoder's convolutions")
    decoder_kernel: int = setting(7, "the decoder's kernel")
    decoder_groups: int = setting(16, "the decoder's groups")
    decoder_noise: float = setting(0.01, "deviation of the noise that they get for a hidden frame")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("task", self, "masks decoder_kernel", at_least=1, below=257)
        check_range("task", self, "decoder_width decoder_layers decoder_groups", at_least=1)
        check_range("task", self, "overlap_share decoder_noise", at_least=0, below=10)
        check_limit("task", self, "decoder_width", MOST_CHANNELS)
        check_limit("task", self, "decoder_layers", MOST_LAYERS)


class Decoder(NormedConvs):
    def __init__(self, config: Data2Vec2TaskConfig, width: int) -> None:
        inner, groups = config.decoder_width, config.decoder_groups
        require(
            width % groups == 0 == inner % groups,
            f"task.decoder_groups={groups} must divide both model.width={width} and "
            f"task.decoder_width={inner}.",
        )
        inputs = [width] + [inner] * (config.decoder_layers - 1)
        convs = (nn.Conv1d(size, inner, config.decoder_kernel, groups=groups) for size in inputs)
        super().__init__(convs, residual=True)
        self.projection = nn.Linear(inner, width)  # the task applies it to the hidden frames only


class Data2Vec2Task(DistillationTask):
    config: Data2Vec2TaskConfig
    model: Data2Vec2
    collapse_floors: ClassVar = {"target_deviation": 0.1, "prediction_deviation": 0.01}
    displays: ClassVar = {
        "target_deviation": Display("Deviation of the targets", "deviation {:.2f}"),
        "prediction_deviation": Display("Deviation of the predictions"),
    }

    def __init__(self, config: Data2Vec2TaskConfig, model: Data2Vec2) -> None:
        require(
            isinstance(model, Data2Vec2),
            f"task={config.name} cannot train a {model.config.name} model, whose blocks need every "
            "frame. Use model=data2vec2_base, or task=dinosr.",
        )
        super().__init__(config, model)
        self.decoder = Decoder(config, model.config.width)

    def hidden_count(self, frames: int) -> int:
        """Of one copy. It is rounded down, as in fairseq."""
        return max(1, int(self.config.mask_share * frames)) if frames > 1 else 0

    def terms(self, frames: int) -> int:
        return self.config.masks * self.hidden_count(frames)

    def draw_extras(self, rng: np.random.Generator, frames: int) -> dict[str, np.ndarray]:
        masks = [self._draw_mask(rng, frames) for _ in range(self.config.masks)]
        # The noise is drawn here so that it does not depend on the ranks. The copies share it.
        noise = rng.standard_normal((frames, 1, self.model.config.width), np.float32)
        noise = (self.config.decoder_noise * noise).astype(np.float16)
        return {"mask": np.stack(masks, axis=1), "noise": noise}

    def _draw_mask(self, rng: np.random.Generator, frames: int) -> np.ndarray:
        """Spans that may overlap, and then single frames added or removed to meet the count."""
        config = self.config
        spans = int(frames * (config.mask_share + config.overlap_share) / self.span)
        starts = rng.integers(max(1, frames), size=(spans, 1)) - self.span // 2
        in_span = np.isin(np.arange(frames), starts + np.arange(self.span))
        mask = np.zeros(frames, bool)
        spans_first = np.argsort(rng.random(frames) - in_span)
        mask[spans_first[: self.hidden_count(frames)]] = True
        return mask

    def forward(self, batch: Batch, update: int) -> Loss:
        if not len(batch.waveforms):
            batch = self.dummy_batch(batch)
        front = self.model(batch.waveforms, batch.lengths, layers=["z"])
        predictions, hidden = self.predictions(batch, front, update)
        # Row b * masks + m is copy m of utterance b, and every copy has that utterance's targets.
        frames = front.z.shape[1]
        places = hidden.places // (self.config.masks * frames) * frames + hidden.places % frames
        targets = self.targets(batch, front, update).flatten(0, 1).index_select(0, places)

        total = F.mse_loss(predictions, targets, reduction="sum") / math.sqrt(targets.shape[1])
        metrics = {}
        for name, x in {"target": targets, "prediction": predictions.detach()}.items():
            metrics[f"{name}_moments"] = torch.stack([x.sum(0), x.square().sum(0)])
        return Loss(total, batch.extras["mask"].sum(), metrics)

    def predictions(self, batch: Batch, front: Features, update: int) -> tuple[Tensor, Packing]:
        """[N, C] in fp32 for the hidden frames of all copies, and where those are."""
        copies = self.config.masks
        rows, frames, width = front.z.shape
        is_hidden = batch.extra("mask", frames).mT.flatten(0, 1)  # [B * copies, T]
        lengths = Lengths(front.lengths[:, None].expand(-1, copies).flatten())
        counts = [count for count in self._frame_counts(batch) for _ in range(copies)]
        hidden = Packing(is_hidden, [self.hidden_count(count) for count in counts])
        visible = Packing(~is_hidden, [count - self.hidden_count(count) for count in counts])

        mask = self.with_layerdrop(Mask(is_hidden))
        z = self.model.hide(front.z.repeat_interleave(copies, dim=0), mask)
        [c] = self.model.packed_layers(z, lengths, visible, Request(["c"], mask, update))
        noise = batch.extra("noise", frames).to(c.dtype).transpose(1, 2)
        noise = noise.expand(rows, copies, frames, width).flatten(0, 1)
        filled = visible.unpack(self.model.drop(c), noise)
        decoded = hidden.pack(self.decoder(filled, lengths))[0]
        return self.decoder.projection(decoded).float(), hidden

    @torch.no_grad()
    def targets(self, batch: Batch, front: Features, update: int) -> Tensor:
        """[B, T, C]: the mean of the teacher's normalised layers."""
        teacher = self.teacher.model
        assert isinstance(teacher, Data2Vec2)
        z = self.teacher(batch, ["z"], front).z
        real = Packing(front.frames.mask(z.shape[1])[..., 0], self._frame_counts(batch))
        request = Request(self.target_layers, None, update)
        zeros = torch.zeros_like(z, dtype=torch.float32)
        total = zeros
        for layer in teacher.packed_layers(z, front.frames, real, request):
            total = total + standardise(real.unpack(layer.float(), zeros), front.frames, True)
        return total / len(self.target_layers)

    def _frame_counts(self, batch: Batch) -> list[int]:
        """Attention needs a frame, so audio that is too short for one counts as having one."""
        return [max(1, len(example.extras["mask"])) for example in batch.examples]

    def summarise(self, sums: Sums) -> dict[str, float]:
        """`chance` is the loss of predicting the targets' mean."""
        count = sums["count"]
        values = {"loss": float(sums["sum"] / count)}
        for name in ("prediction", "target"):
            total, squares = sums[f"{name}_moments"]
            variances = (squares - total**2 / count).clip(min=0) / max(1, count - 1)
            values[f"{name}_deviation"] = float(np.sqrt(variances + 1e-6).mean())
        return values | {"chance": float(variances.sum() / math.sqrt(len(variances)))}
