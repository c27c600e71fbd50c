"""Adam as fairseq computes it, SGD, and the learning-rate schedules."""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from w2v.errors import require
from w2v.utils.settings import check_choice, check_range


@dataclass
class OptimConfig:
    name: str = "adam"  # or sgd
    lr: float = 0.005  # the peak
    schedule: str = "cosine"
    warmup_updates: int = 500
    warmup_init_lr: float = 1e-7
    min_lr: float = 1e-6
    decay_updates: int | None = None  # the update at which min_lr is reached; None: the last
    power: float = 1.0  # of the polynomial schedule
    betas: list[float] = field(default_factory=lambda: [0.9, 0.999])
    eps: float = 1e-8
    momentum: float = 0.9  # of SGD
    weight_decay: float = 0.0
    clip_norm: float = 0.0  # 0: no clipping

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


def learning_rate(config: OptimConfig, updates_done: int, last_update: int) -> float:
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
    """AdamW or SGD over gradients that always exist, so every rank steps the same parameters.

    It calls torch's fused kernels itself: torch.optim would import the compiler, which takes a
    quarter of a launch. The weights under `model` are a group of their own, with their own rate.
    """

    def __init__(self, config: OptimConfig, task: nn.Module) -> None:
        self.config, self.steps = config, 0
        self._groups: dict[str, list[nn.Parameter]] = {"model": [], "rest": []}
        for name, parameter in task.named_parameters():
            if parameter.requires_grad:
                parameter.grad = torch.zeros_like(parameter)
                self._groups["model" if name.startswith("model.") else "rest"].append(parameter)
        self.parameters = [p for group in self._groups.values() for p in group]
        moments = 2 if config.name == "adam" else 1
        self._state: dict[str, dict[str, Any]] = {
            name: {
                "steps": 0,
                "moments": [[torch.zeros_like(p) for p in group] for _ in range(moments)],
            }
            for name, group in self._groups.items()
        }

    def zero_grad(self) -> None:
        torch._foreach_zero_(_gradients(self.parameters))

    def grad_norm(self) -> Tensor:
        return torch.stack(torch._foreach_norm(_gradients(self.parameters))).norm()

    @torch.no_grad()
    def step(self, lr: float, factor: float, model_rate: float = 1.0) -> Tensor:
        """Multiply the gradients by `factor`, clip and step. Returns the norm before clipping."""
        norm = self.grad_norm() * factor
        clip = self.config.clip_norm
        clipped = factor * (clip / (norm + 1e-6)).clamp(max=1) if clip else factor
        torch._foreach_mul_(_gradients(self.parameters), clipped)  # type: ignore[arg-type]
        self.steps += 1
        step = self._adam if self.config.name == "adam" else self._sgd
        for name, rate in (("model", model_rate), ("rest", 1.0)):
            if rate and self._groups[name]:  # a frozen group's moments wait for it
                self._state[name]["steps"] += 1
                step(self._groups[name], lr * rate, **self._state[name])
        return norm

    def state_dict(self) -> dict[str, Any]:
        return {"steps": self.steps, "groups": self._state}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.steps = state["steps"]
        for name, group in self._state.items():
            group["steps"] = state["groups"][name]["steps"]
            for ours, stored in zip(
                group["moments"], state["groups"][name]["moments"], strict=True
            ):
                for moment, values in zip(ours, stored, strict=True):
                    moment.copy_(values)

    def _adam(self, weights: list[Any], lr: float, steps: int, moments: list[list[Tensor]]) -> None:
        beta1, beta2 = self.config.betas
        # fairseq adds epsilon before the bias correction, and torch after. This makes them agree.
        eps = self.config.eps / math.sqrt(1 - beta2**steps)
        counts = [torch.full((), float(steps), device=weights[0].device)] * len(weights)
        torch._fused_adamw_(
            weights, _gradients(weights), moments[0], moments[1], [], counts,
            lr=lr, beta1=beta1, beta2=beta2, weight_decay=self.config.weight_decay, eps=eps,
            amsgrad=False, maximize=False,
        )  # fmt: skip

    def _sgd(self, weights: list[Any], lr: float, steps: int, moments: list[list[Tensor]]) -> None:
        torch._foreach_mul_(moments[0], self.config.momentum)
        torch._foreach_add_(moments[0], _gradients(weights))
        torch._foreach_add_(moments[0], weights, alpha=self.config.weight_decay)
        torch._foreach_add_(weights, moments[0], alpha=-lr)


def _gradients(parameters: list[nn.Parameter]) -> list[Tensor]:
    return [p.grad for p in parameters if p.grad is not None]
