"""The mean of a run's best checkpoints."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import torch

from w2v.checkpoints.native import Checkpoint
from w2v.tasks.base import Task
from w2v.utils.heartbeat import heartbeat


@contextlib.contextmanager
def averaged(task: Task, paths: list[Path], with_current: bool) -> Iterator[None]:
    """Meanwhile, the weights that learn are the mean of those files', and perhaps the task's."""
    learning = {name: weight for name, weight in task.named_parameters() if weight.requires_grad}
    own = {name: weight.detach().to("cpu", copy=True) for name, weight in learning.items()}
    count = len(paths) + with_current
    try:
        with torch.no_grad():
            for weight in learning.values():
                weight.mul_(with_current / count)
            for path in paths:
                stored = Checkpoint.read_alone(path, verify=False).weights
                for name, weight in learning.items():
                    weight.add_(stored[name].to(weight.device), alpha=1 / count)
                heartbeat()
        yield
    finally:
        with torch.no_grad():
            for name, weight in learning.items():
                weight.copy_(own[name])
