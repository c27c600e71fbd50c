"""The learning-rate schedules, Adam as fairseq computes it, SGD, and fp16's loss scale."""

import math
from collections.abc import Mapping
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
_LOWEST_SCALE = 1.0
_HIGHEST_SCALE = 2.0**24
_SCHEDULES = ("cosine", "polynomial", "inverse_sqrt", "tri_stage")


@dataclass
class OptimConfig(Settings):
    name: str = setting("adam", "adam or sgd")
    lr: float = setting(0.005, "the peak learning rate", common=True)
    schedule: str = setting("cosine", "cosine, polynomial, inverse_sqrt or tri_stage")
    warmup_updates: int | None = setting(500, "updates of linear warm-up; null: a tenth of the run")
    warmup_init_lr: float = setting(1e-7, "the rate of the first update")
    min_lr: float = setting(1e-6, "the floor of the schedule")
    decay_updates: int | None = setting(None, "the update that reaches the floor; null: the last")
    power: float = setting(1.0, "of the polynomial schedule")
    betas: list[float] = setting([0.9, 0.999], "Adam's two decay rates")
    eps: float = setting(1e-8, "Adam's epsilon")
    momentum: float = setting(0.9, "of SGD")
    weight_decay: float = setting(0.0, "decoupled with Adam; L2 with SGD")
    clip_norm: float = setting(0.0, "the largest gradient norm; 0: no clipping")
    head_updates: int = setting(0, "first updates, in which only the task's heads learn")
    encoder_ratio: float = setting(1.0, "the encoder's rate over the heads', in pre-training")

    def __post_init__(self) -> None:
        check_choice("optim", self, "schedule", _SCHEDULES)
        check_choice("optim", self, "name", ("adam", "sgd"))
        check_range("optim", self, "momentum", at_least=0, below=1)
        check_range("optim", self, "lr eps power decay_updates encoder_ratio", above=0)
        optional = "warmup_updates warmup_init_lr min_lr weight_decay clip_norm head_updates"
        check_range("optim", self, optional, at_least=0)
        require(
            len(self.betas) == 2 and all(0 <= beta < 1 for beta in self.betas),
            f"optim.betas={self.betas} is impossible: give two numbers from 0 to below 1.",
        )
        require(
            self.min_lr <= self.lr,
            f"optim.min_lr={self.min_lr} is above the peak, optim.lr={self.lr}. Lower it.",
        )


def learning_rate(config: OptimConfig, update: int, last_update: int) -> float:
    updates_done = update - 1
    end = config.decay_updates or last_update
    warmup = end // 10 if config.warmup_updates is None else config.warmup_updates
    if config.schedule == "tri_stage":
        return config.lr * _tri_stage(updates_done, warmup, end)
    if updates_done < warmup:
        return config.warmup_init_lr + (config.lr - config.warmup_init_lr) * updates_done / warmup
    if config.schedule == "inverse_sqrt":
        return max(config.min_lr, config.lr * math.sqrt(max(1, warmup) / max(1, updates_done)))
    decayed = min(1, (updates_done - warmup) / max(1, end - warmup))
    cosine = config.schedule == "cosine"
    height = (1 + math.cos(math.pi * decayed)) / 2 if cosine else (1 - decayed) ** config.power
    return config.min_lr + (config.lr - config.min_lr) * height


def encoder_rate(config: OptimConfig, update: int) -> float:
    """The encoder's share of the learning rate: 0 for `head_updates`, then rising for as long."""
    risen = (update - config.head_updates) / config.head_updates if config.head_updates else 1
    return config.encoder_ratio * min(1, max(0, risen))


def _tri_stage(updates_done: int, warmup: int, end: int) -> float:
    """The share of the peak: up from 1%, level until half way, then exponentially down to 5%."""
    if updates_done < warmup:
        return 0.01 + 0.99 * updates_done / warmup
    level_until = max(warmup, end // 2)
    return 0.05 ** min(1, max(0, updates_done - level_until) / max(1, end - level_until))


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

    def __init__(self, config: OptimConfig, task: Task) -> None:
        self.config = config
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
    def step(
        self, lr: float, factor: float, group_rates: Mapping[str, float], norm: Tensor | None = None
    ) -> Tensor:
        """Multiply the gradients by `factor`, clip and step. Returns the norm before clipping.

        `norm` is `grad_norm()`, if the caller has it already.
        """
        norm = (self.grad_norm() if norm is None else norm) * factor
        clip = self.config.clip_norm
        clipping = ((norm + 1e-6) / clip).clamp(min=1) if clip else torch.ones_like(norm)
        self.steps += 1
        for name, group in self.groups.items():
            if group_rates[name]:  # a frozen group's moments and step count stay as they are
                group.steps += 1
                self._step(group, lr * group_rates[name], divisor=clipping / factor)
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
