"""A teacher that is a moving average of its student, and what the tasks that have one share."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch import nn

from w2v.data.batch import Batch
from w2v.errors import require
from w2v.models.base import Encoder, Features
from w2v.tasks.masks import SpanConfig, SpanTask
from w2v.utils.settings import Settings, check_choice, check_range, setting


@dataclass
class TeacherConfig(Settings):
    decay: float = setting(0.999, "the share of itself that the teacher keeps, at the first update")
    end_decay: float = setting(0.9999, "the decay after its ramp")
    ramp: str = setting("linear", "linear or exponential")
    ramp_share: float = setting(
        0.075, "share of the run that a linear ramp takes, or an exponential one's time constant"
    )
    stop_share: float | None = setting(
        None, "share of the run after which the teacher stays as it is; null: never"
    )

    def __post_init__(self) -> None:
        check_choice("task.teacher", self, "ramp", ("linear", "exponential"))
        check_range("task.teacher", self, "decay end_decay stop_share", at_least=0)
        check_range("task.teacher", self, "ramp_share", above=0)
        require(
            max(self.decay, self.end_decay) <= 1,
            f"task.teacher.decay={self.decay} and end_decay={self.end_decay} must be at most 1.",
        )

    def decay_at(self, progress: float) -> float:
        """`progress` is the share of the run that is done."""
        if self.stop_share is not None and progress >= self.stop_share:
            return 1.0
        ramps = progress / self.ramp_share
        risen = min(1, ramps) if self.ramp == "linear" else 1 - math.exp(-ramps)
        return self.decay + risen * (self.end_decay - self.decay)


class Teacher(nn.Module):
    """A copy of an encoder that follows it slowly, in fp32, and runs without dropout or gradients.

    Its front end is not averaged but kept equal to the student's, so one pass of it serves both.
    The same goes for the student's modules in `copied`.
    """

    def __init__(
        self, student: Encoder, config: TeacherConfig, copied: Sequence[nn.Module] = ()
    ) -> None:
        super().__init__()
        self.config = config
        self.model = copy.deepcopy(student).float().requires_grad_(False).eval()
        equal = set(nn.ModuleList([*student.front_end_modules(), *copied]).parameters())
        self._is_averaged = [weight not in equal for weight in student.parameters()]

    def train(self, mode: bool = True) -> "Teacher":
        return super().train(False)

    @torch.no_grad()
    def forward(
        self, batch: Batch, layers: Sequence[str], student: Features | None = None
    ) -> Features:
        """These layers for the clean audio. `student` is the student's pass over the same batch."""
        shared = student.extras.get("front_end") if student and not batch.is_corrupted else None
        return self.model(batch.clean, batch.lengths, layers=layers, front_end=shared)

    @torch.no_grad()
    def follow(self, student: Encoder, progress: float) -> None:
        """Call it after each update, with the share of the run that is done."""
        step = 1 - self.config.decay_at(progress)
        weights = zip(self.model.parameters(), student.parameters(), self._is_averaged, strict=True)
        for weight, latest, is_averaged in weights:
            weight.lerp_(latest.to(weight.dtype), step if is_averaged else 1.0)
        for buffer, students in zip(self.model.buffers(), student.buffers(), strict=True):
            buffer.copy_(students)

    def start_from(self, student: Encoder) -> None:
        self.model.load_state_dict(student.state_dict())


@dataclass
class DistillationConfig(SpanConfig):
    target_blocks: int = setting(8, "how many of the teacher's last blocks give targets")
    teacher_blocks: int | None = setting(None, "run the teacher only this deep; null: to its end")
    targets: str = setting(
        "feed_forward", "feed_forward: that output of a block, before its sum; block: its output"
    )
    teacher: TeacherConfig = field(default_factory=TeacherConfig)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("task", self, "target_blocks teacher_blocks", at_least=1)
        check_choice("task", self, "targets", ("feed_forward", "block"))


class DistillationTask(SpanTask):
    """The student fills in hidden frames with what the teacher's last blocks make of them.

    Each target's channels are standardised over time, so the teacher cannot gain by shrinking them.
    """

    has_moving_targets: ClassVar = True

    def __init__(
        self, config: DistillationConfig, model: Encoder, copied: Sequence[nn.Module] = ()
    ) -> None:
        super().__init__(config, model)
        blocks = [name for name in model.layer_names() if name.startswith("block.")]
        depth = min(len(blocks), config.teacher_blocks or len(blocks))
        require(
            config.target_blocks <= depth,
            f"task.target_blocks={config.target_blocks} is more than the {depth} blocks of this "
            f"{model.config.name} model's teacher. Lower it, or choose a model with more.",
        )
        layers = blocks if config.targets == "block" else model.feed_forward_layers()
        require(
            layers,
            f"A {model.config.name} model gives no feed-forward outputs. Set task.targets=block.",
        )
        self.target_layers = layers[depth - config.target_blocks : depth]
        self.teacher = Teacher(model, config.teacher, copied)

    def after_update(self, update: int) -> None:
        self.teacher.follow(self.model, update / self.last_update)

    def compile(self, **options: Any) -> None:  # type: ignore[override]
        self.model.compile_blocks(**options)
        self.teacher.model.compile_blocks(**options)
