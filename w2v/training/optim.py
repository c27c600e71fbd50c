"""The learning-rate schedules, Adam as fairseq computes it, SGD, and fp16's loss scale."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw
from torch.optim.sgd import sgd

from w2v.errors import require
from w2v.tasks.base import Task
from w2v.utils.settings import Settings, check_choice, check_range, setting

GROWTH_INTERVAL = 2000  # clean updates before the loss scale doubles
_LOWEST_SCALE = 1.0  # a lower one would flush small gradients to zero
_HIGHEST_SCALE = 2.0**24  # which lifts fp16's smallest number to 1
_SCHEDULES = ("cosine", "polynomial", "inverse_sqrt", "tri_stage")


@dataclass
class OptimConfig(Settings):
    """The defaults are wav2vec's. Those of fine-tuning are in configs/recipe/."""

    name: str = setting("adam", "adam or sgd")
    lr: float = setting(
        0.005,
        "the peak learning rate; fine-tuning multiplies it by task.encoder_lr_ratio or "
        "task.head_lr_ratio",
        common=True,
    )
    schedule: str = setting("cosine", "cosine, polynomial, inverse_sqrt or tri_stage")
    warmup_updates: int | None = setting(500, "updates of linear warm-up; null: a tenth of the run")
    warmup_init_lr: float = setting(1e-7, "the first learning rate; tri_stage uses 1% of the peak")
    min_lr: float = setting(1e-6, "the floor of the schedule; tri_stage uses final_share")
    final_share: float = setting(0.05, "share of the peak at which tri_stage ends")
    decay_updates: int | None = setting(None, "the update that reaches the floor; null: the last")
    power: float = setting(1.0, "the polynomial schedule's power")
    betas: list[float] = setting([0.9, 0.999], "Adam's two decay rates")
    eps: float = setting(1e-8, "Adam's epsilon")
    momentum: float = setting(0.9, "SGD's momentum")
    weight_decay: float = setting(0.0, "decoupled with Adam; L2 with SGD")
    clip_norm: float = setting(0.0, "the largest gradient norm; 0: no clipping")
    head_updates: int = setting(0, "first updates, in which only the task's heads learn")
    encoder_ratio: float = setting(1.0, "multiplies the encoder's learning rate, in any task")

    def __post_init__(self) -> None:
        check_choice("optim", self, "schedule", _SCHEDULES)
        check_choice("optim", self, "name", ("adam", "sgd"))
        check_range("optim", self, "momentum", at_least=0, below=1)
        check_range("optim", self, "lr eps power decay_updates encoder_ratio final_share", above=0)
        optional = "warmup_updates warmup_init_lr min_lr weight_decay clip_norm head_updates"
        check_range("optim", self, optional, at_least=0)
        require(
            len(self.betas) == 2 and all(0 <= beta < 1 for beta in self.betas),
            f"optim.betas={self.betas} is impossible: give two numbers from 0 to below 1.",
        )
        require(
            self.min_lr <= self.lr or self.schedule == "tri_stage",
            f"optim.min_lr={self.min_lr} is above the peak, optim.lr={self.lr}. Lower it.",
        )


def learning_rate(config: OptimConfig, update: int, last_update: int) -> float:
    updates_done = update - 1
    end = config.decay_updates or last_update
    warmup = end // 10 if config.warmup_updates is None else config.warmup_updates
    if config.schedule == "tri_stage":
        return config.lr * _tri_stage(updates_done, warmup, end, config.final_share)
    if updates_done < warmup:
        return config.warmup_init_lr + (config.lr - config.warmup_init_lr) * updates_done / warmup
    if config.schedule == "inverse_sqrt":
        return max(config.min_lr, config.lr * math.sqrt(max(1, warmup) / max(1, updates_done)))
    decayed = min(1, (updates_done - warmup) / max(1, end - warmup))
    cosine = config.schedule == "cosine"
    height = (1 + math.cos(math.pi * decayed)) / 2 if cosine else (1 - decayed) ** config.power
    return config.min_lr + (config.lr - config.min_lr) * height


def _tri_stage(updates_done: int, warmup: int, end: int, final_share: float) -> float:
    """The share of the peak: up from 1%, level until half way, then exponentially down."""
    if updates_done < warmup:
        return 0.01 + 0.99 * updates_done / warmup
    level_until = max(warmup, end // 2)
    return final_share ** min(1, max(0, updates_done - level_until) / max(1, end - level_until))


@dataclass
class _Group:
    names: list[str]
    weights: list[Tensor]
    moments: list[list[Tensor]]  # Adam's two or SGD's one, for each weight
    counts: list[Tensor]  # Adam's steps on the device, for each weight
    steps: int = 0  # the host's copy


class Optimizer:
    """torch.optim's fused AdamW or SGD, on each of the task's groups in turn.

    It calls the functional forms, because the classes import the compiler, which would double
    the time of a launch. A weight that backward did not reach steps with a gradient of zero.
    """

    def __init__(self, config: OptimConfig, task: Task, last_update: int) -> None:
        self.config = config
        self.task = task
        self.last_update = last_update  # where the schedule ends
        self.steps = 0
        names = {weight: name for name, weight in task.named_parameters()}
        moments = 2 if config.name == "adam" else 1
        self.groups = {
            name: _Group(
                [names[weight] for weight in weights],
                list(weights),
                [[torch.zeros_like(weight) for weight in weights] for _ in range(moments)],
                [weight.new_zeros((), dtype=torch.float32) for weight in weights],
            )
            for name, weights in task.parameter_groups().items()
            if weights
        }
        self.weights = [weight for group in self.groups.values() for weight in group.weights]
        require(self.weights, "The task has no weights that learn. Check its parameter_groups.")

    def zero_grad(self) -> None:
        """Backward then keeps each gradient as it comes, which saves a kernel for each weight."""
        for weight in self.weights:
            weight.grad = None

    def grad_norm(self) -> Tensor:
        gradients = [weight.grad for weight in self.weights if weight.grad is not None]
        return nn.utils.get_total_norm(gradients).to(self.weights[0].device)

    @torch.no_grad()
    def step(self, update: int, factor: float, norm: Tensor | None = None) -> Tensor:
        """Multiply the gradients by `factor`, clip and step. Returns the norm before clipping.

        `norm` is `grad_norm()`, if the caller has it already.
        """
        norm = (self.grad_norm() if norm is None else norm) * factor
        clip = self.config.clip_norm
        clipping = ((norm + 1e-6) / clip).clamp(min=1) if clip else torch.ones_like(norm)
        self.steps += 1
        lr = learning_rate(self.config, update, self.last_update)
        for name, group in self.groups.items():
            # A frozen group has a ratio of 0, and its moments and step count stay as they are.
            if ratio := self._lr_ratio(name, update):
                group.steps += 1
                self._step(group, lr * ratio, divisor=clipping / factor)
        return norm

    def state_dict(self) -> dict[str, Any]:
        """By the weights' names, so that it does not depend on the groups."""
        state = {
            name: {"steps": group.steps, "moments": moments}
            for group in self.groups.values()
            for name, *moments in zip(group.names, *group.moments, strict=True)
        }
        return {"steps": self.steps, "state": state}

    def load_state_dict(self, stored: dict[str, Any]) -> None:
        self.steps = stored["steps"]
        for group in self.groups.values():
            for name, count, *moments in zip(
                group.names, group.counts, *group.moments, strict=True
            ):
                group.steps = stored["state"][name]["steps"]
                count.fill_(group.steps)
                for moment, values in zip(moments, stored["state"][name]["moments"], strict=True):
                    moment.copy_(values)

    def _lr_ratio(self, group: str, update: int) -> float:
        """A group's learning rate over the schedule's."""
        ratio = self.task.group_rate(group, update)  # in fine-tuning, one of task.*_lr_ratio
        if not group.startswith("encoder"):
            return ratio
        # The encoder waits for `head_updates`, and its rate then rises for as many again.
        waiting = self.config.head_updates
        risen = min(1, max(0, (update - waiting) / waiting)) if waiting else 1
        return ratio * (self.config.encoder_ratio * risen)

    def _step(self, group: _Group, lr: float, divisor: Tensor) -> None:
        config = self.config
        gradients = [torch.zeros_like(w) if w.grad is None else w.grad for w in group.weights]
        tensors: list[Any] = [group.weights, gradients, *group.moments]
        options: dict[str, Any] = {"lr": lr, "weight_decay": config.weight_decay, "maximize": False}
        options |= {"fused": True, "grad_scale": divisor}  # the kernel divides as it steps
        if config.name == "sgd":
            # The fused kernel takes no buffers without momentum.
            tensors[2] = tensors[2] if config.momentum else [None] * len(group.weights)
            sgd(*tensors, momentum=config.momentum, dampening=0, nesterov=False, **options)
            return
        options["beta1"], options["beta2"] = config.betas
        # fairseq adds epsilon before the bias correction, and torch after. This makes them agree.
        options["eps"] = config.eps / math.sqrt(1 - config.betas[1] ** group.steps)
        tensors += [[], group.counts]
        adamw(*tensors, amsgrad=False, **options)


@dataclass
class LossScale:
    """For fp16. GradScaler would wait for the device to report an overflow that is known here."""

    value: float
    clean_updates: int = 0

    @property
    def at_floor(self) -> bool:
        return self.value <= _LOWEST_SCALE

    def update(self, overflowed: bool) -> None:
        self.clean_updates = 0 if overflowed else self.clean_updates + 1
        if overflowed:
            self.value = max(_LOWEST_SCALE, self.value / 2)
        elif self.clean_updates == GROWTH_INTERVAL:
            self.value = min(_HIGHEST_SCALE, self.value * 2)
            self.clean_updates = 0
