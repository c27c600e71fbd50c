"""Which of a run's validations are its best, and whether it has stopped improving."""

import math
from dataclasses import dataclass, field
from typing import Any

from w2v.tasks.base import Task

Values = dict[str, float]  # a validation's summary


@dataclass
class Ranking:
    best_score: float = math.inf
    best: dict[str, Any] = field(default_factory=dict)  # best.pt's `updates`, and its values
    start: Values = field(default_factory=dict)  # the validation before the first update
    top: list[list[Any]] = field(default_factory=list)  # [score, update] to average, best first
    stale: int = 0  # validations since the best
    lowest_loss: float = math.inf

    def add(self, task: Task, update: int, values: Values, most: int) -> tuple[bool, bool]:
        """Whether these weights are the best so far, and whether they are among the `most` best."""
        if not update:
            self.start = values
        is_best = self.offer(task, [update], values)
        is_getting_there = task.is_useless(values) and values["loss"] < self.lowest_loss
        self.lowest_loss = min(self.lowest_loss, values["loss"])
        self.stale = 0 if is_best or is_getting_there or task.is_waiting(update) else self.stale + 1
        score = task.selection_score(values)
        if update and most > 1 and math.isfinite(score):
            self.top = sorted([*self.top, [score, update]])[:most]
        return is_best, [score, update] in self.top

    def offer(self, task: Task, updates: list[int], values: Values) -> bool:
        """For the mean of the weights after these updates. True if that is the best so far."""
        score = task.selection_score(values)
        if not score < self.best_score or task.is_worse(values, self.start):
            return False
        self.best_score = score
        self.best = {"updates": updates, **values}
        return True

    def has_stalled(self, validations: int | None) -> bool:
        return validations is not None and self.stale >= validations
