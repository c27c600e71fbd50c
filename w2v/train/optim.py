"""Adam as fairseq computes it, and the learning-rate schedules."""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from w2v.errors import require
from w2v.settings import check_choice, check_range


@dataclass
class OptimConfig:
    lr: float = 0.005  # the peak
    schedule: str = "cosine"
    warmup_updates: int = 500
    warmup_init_lr: float = 1e-7
    min_lr: float = 1e-6
    decay_updates: int | None = None  # the update at which min_lr is reached; None: the last
    power: float = 1.0  # of the polynomial schedule
    betas: list[float] = field(default_factory=lambda: [0.9, 0.999])
    eps: float = 1e-8
    weight_decay: float = 0.0
    clip_norm: float = 0.0  # 0: no clipping

    def __post_init__(self) -> None:
        check_choice("optim", self, "schedule", ("cosine", "polynomial", "inverse_sqrt"))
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
    """Fused AdamW over gradients that always exist, so every rank steps the same parameters."""

    def __init__(self, config: OptimConfig, module: nn.Module) -> None:
        self.config, self.steps = config, 0
        self.parameters = [p for p in module.parameters() if p.requires_grad]
        for parameter in self.parameters:
            parameter.grad = torch.zeros_like(parameter)
        betas = (config.betas[0], config.betas[1])
        self.adam = torch.optim.AdamW(
            self.parameters, betas=betas, weight_decay=config.weight_decay, fused=True
        )

    def zero_grad(self) -> None:
        torch._foreach_zero_(self._gradients())

    def grad_norm(self) -> Tensor:
        return torch.stack(torch._foreach_norm(self._gradients())).norm()

    def step(self, lr: float, factor: float) -> Tensor:
        """Multiply the gradients by `factor`, clip and step. Returns the norm before clipping."""
        norm = self.grad_norm() * factor
        clip = self.config.clip_norm
        clipped = factor * (clip / (norm + 1e-6)).clamp(max=1) if clip else factor
        torch._foreach_mul_(self._gradients(), clipped)  # type: ignore[arg-type]
        self.steps += 1
        # fairseq adds epsilon before the bias correction, and torch after. This makes them agree.
        eps = self.config.eps / math.sqrt(1 - self.config.betas[1] ** self.steps)
        self.adam.param_groups[0].update(lr=lr, eps=eps)
        self.adam.step()
        return norm

    def state_dict(self) -> dict[str, Any]:
        """Only the moments: the rest of torch's state varies between its releases."""
        return {"steps": self.steps, "moments": self.adam.state_dict()["state"]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.steps = state["steps"]
        # Copied, because a checkpoint's tensors are mapped from a file that will be deleted.
        moments = {i: {k: v.clone() for k, v in m.items()} for i, m in state["moments"].items()}
        self.adam.load_state_dict(self.adam.state_dict() | {"state": moments})

    def _gradients(self) -> list[Tensor]:
        return [p.grad for p in self.parameters if p.grad is not None]
