"""The learning-rate schedules, Adam as fairseq computes it, SGD, and fp16's loss scale."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from w2v.errors import require
from w2v.tasks.base import Task
from w2v.utils.settings import check_choice, check_range, setting

GROWTH_INTERVAL = 2000  # clean updates before the loss scale doubles
_LOWEST_SCALE = 1.0
_HIGHEST_SCALE = 2.0**24


@dataclass
class OptimConfig:
    name: str = setting("adam", "adam or sgd")
    lr: float = setting(0.005, "the peak learning rate", common=True)
    schedule: str = setting("cosine", "cosine, polynomial or inverse_sqrt")
    warmup_updates: int = setting(500, "updates of linear warm-up")
    warmup_init_lr: float = setting(1e-7, "the rate of the first update")
    min_lr: float = setting(1e-6, "the floor of the schedule")
    decay_updates: int | None = setting(None, "the update that reaches the floor; null: the last")
    power: float = setting(1.0, "of the polynomial schedule")
    betas: list[float] = setting([0.9, 0.999], "Adam's two decay rates")
    eps: float = setting(1e-8, "Adam's epsilon")
    momentum: float = setting(0.9, "of SGD")
    weight_decay: float = setting(0.0, "decoupled with Adam; L2 with SGD")
    clip_norm: float = setting(0.0, "the largest gradient norm; 0: no clipping")

    def __post_init__(self) -> None:
        check_choice("optim", self, "schedule", ("cosine", "polynomial", "inverse_sqrt"))
        check_choice("optim", self, "name", ("adam", "sgd"))
        check_range("optim", self, "momentum", at_least=0, below=1)
        check_range("optim", self, "lr eps power decay_updates", above=0)
        optional = "warmup_updates warmup_init_lr min_lr weight_decay clip_norm"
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
    warmup = config.warmup_updates
    if updates_done < warmup:
        return config.warmup_init_lr + (config.lr - config.warmup_init_lr) * updates_done / warmup
    if config.schedule == "inverse_sqrt":
        return max(config.min_lr, config.lr * math.sqrt(max(1, warmup) / max(1, updates_done)))
    decayed = min(
        1, (updates_done - warmup) / max(1, (config.decay_updates or last_update) - warmup)
    )
    cosine = config.schedule == "cosine"
    height = (1 + math.cos(math.pi * decayed)) / 2 if cosine else (1 - decayed) ** config.power
    return config.min_lr + (config.lr - config.min_lr) * height


class Optimizer:
    """torch's fused AdamW or SGD, one for each of the task's groups so that a group can wait.

    Gradients always exist, so every rank steps the same parameters.
    """

    def __init__(self, config: OptimConfig, task: Task) -> None:
        self.config = config
        self.steps = 0
        self._names: dict[Tensor, str] = {
            parameter: name for name, parameter in task.named_parameters()
        }
        self.groups = {name: group for name, group in task.parameter_groups().items() if group}
        self._parameters = [parameter for group in self.groups.values() for parameter in group]
        require(self._parameters, "The task has no weights that learn. Check its parameter_groups.")
        for parameter in self._parameters:
            parameter.grad = torch.zeros_like(parameter)
        self._optimizers = {name: self._build(group) for name, group in self.groups.items()}
        self._group_steps = dict.fromkeys(self.groups, 0)  # the host's copy of torch's counts

        # torch would make the moments in the first step, after the trial of memory.
        self._moments = ("exp_avg", "exp_avg_sq") if config.name == "adam" else ("momentum_buffer",)
        for name, optimizer in self._optimizers.items():
            for parameter in self.groups[name]:
                moments = {key: torch.zeros_like(parameter) for key in self._moments}
                count = torch.zeros((), dtype=torch.float32, device=parameter.device)
                optimizer.state[parameter] = moments | {"step": count}

    def zero_grad(self) -> None:
        for optimizer in self._optimizers.values():
            optimizer.zero_grad(set_to_none=False)

    def grad_norm(self) -> Tensor:
        return nn.utils.get_total_norm([p.grad for p in self._parameters if p.grad is not None])

    def step(self, lr: float, factor: float, group_rates: Mapping[str, float]) -> Tensor:
        """Multiply the gradients by `factor`, clip and step. Returns the norm before clipping."""
        norm = self.grad_norm() * factor
        clip = self.config.clip_norm
        clipping = ((norm + 1e-6) / clip).clamp(min=1) if clip else torch.ones_like(norm)
        self.steps += 1
        for name, optimizer in self._optimizers.items():
            if not group_rates[name]:  # a frozen group's moments wait for it
                continue
            self._group_steps[name] += 1
            options = optimizer.param_groups[0]
            options["lr"] = lr * group_rates[name]
            if self.config.name == "adam":
                # fairseq adds epsilon before the bias correction and torch after. Now they agree.
                correction = 1 - self.config.betas[1] ** self._group_steps[name]
                options["eps"] = self.config.eps / math.sqrt(correction)
            # As for GradScaler, the fused kernel divides the gradients by this while it steps.
            optimizer.grad_scale = clipping / factor  # type: ignore[attr-defined]
            optimizer.step()
        return norm

    def state_dict(self) -> dict[str, Any]:
        """By the weights' names, so that it depends neither on the groups nor on torch."""
        state = {}
        for name, optimizer in self._optimizers.items():
            for parameter, own in optimizer.state.items():
                moments = [own[key] for key in self._moments]
                state[self._names[parameter]] = {
                    "steps": self._group_steps[name],
                    "moments": moments,
                }
        return {"steps": self.steps, "state": state}

    def load_state_dict(self, stored: dict[str, Any]) -> None:
        self.steps = stored["steps"]
        for name, optimizer in self._optimizers.items():
            for parameter, own in optimizer.state.items():
                found = stored["state"][self._names[parameter]]
                self._group_steps[name] = found["steps"]
                own["step"].fill_(found["steps"])
                for key, moment in zip(self._moments, found["moments"], strict=True):
                    own[key].copy_(moment)

    def _build(self, parameters: list[nn.Parameter]) -> torch.optim.Optimizer:
        config = self.config
        shared: dict[str, Any] = {"weight_decay": config.weight_decay, "fused": True}
        if config.name == "sgd":
            return torch.optim.SGD(parameters, momentum=config.momentum, **shared)
        return torch.optim.AdamW(parameters, betas=(config.betas[0], config.betas[1]), **shared)


@dataclass
class LossScale:
    """For fp16. A plain number, unlike GradScaler's, as the ranks already share any overflow."""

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
