"""Which of a run's validations are its best, their mean, and whether the run has stalled."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from w2v.checkpoints.folder import CheckpointWriter
from w2v.checkpoints.native import Checkpoint
from w2v.tasks.base import Task, is_waiting
from w2v.tasks.downstream import DownstreamTask
from w2v.training.distributed.process_group import ProcessGroup
from w2v.training.evaluators import Evaluation
from w2v.training.verdict import COMPARISONS
from w2v.utils.process import heartbeat


@dataclass
class Standing:
    """How an update's weights compare with the earlier ones. The default is for no validation."""

    is_best: bool = False
    is_top: bool = False  # among those that will be averaged, so they must be saved
    outputs: dict[str, Any] = field(default_factory=dict)  # of their validation


@dataclass
class Ranking:
    best_score: float = math.inf
    best: dict[str, Any] = field(default_factory=dict)  # best.pt's `updates`, and its values
    start: dict[str, float] = field(default_factory=dict)  # the validation before the first update
    top: list[list[Any]] = field(default_factory=list)  # [score, update] to average, best first
    stale: int = 0  # validations since the best
    lowest_loss: float = math.inf

    def add(
        self,
        task: Task,
        update: int,
        evaluation: Evaluation,
        most: int,
        last_update: int,
        best_by: str | None = None,
    ) -> Standing:
        """Rank the weights after this update. Up to `most` are kept for averaging."""
        values = evaluation.scores() | {"update": update}
        if (best_by or "loss") not in values:  # such as when nothing is held out
            return Standing()
        if not update:
            self.start = values
        is_best = self.offer(task, [update], values, best_by)
        loss = values.get("loss", math.inf)
        is_improving = task.is_useless(values) and loss < self.lowest_loss
        self.lowest_loss = min(self.lowest_loss, loss)
        has_hope = is_best or is_improving or is_waiting(task, update, last_update)
        self.stale = 0 if has_hope else self.stale + 1
        score = _score(task, values, best_by)
        if update and most > 1 and math.isfinite(score):
            self.top = sorted([*self.top, [score, update]])[:most]
        return Standing(is_best, [score, update] in self.top, evaluation.outputs)

    def offer(
        self, task: Task, updates: list[int], values: dict[str, float], best_by: str | None
    ) -> bool:
        """Take the mean of the weights after these updates as the best, if it is."""
        score = _score(task, values, best_by)
        is_worse_than_start = isinstance(task, DownstreamTask) and task.is_worse(values, self.start)
        if is_worse_than_start or not score < self.best_score:
            return False
        self.best_score = score
        self.best = {"updates": updates, **values}
        return True

    def has_stalled(self, validations: int | None) -> bool:
        return validations is not None and self.stale >= validations


def _score(task: Task, values: dict[str, float], best_by: str | None) -> float:
    """Lower is better."""
    if not best_by:
        return task.selection_score(values)
    sign = 1 if COMPARISONS[best_by].lower_is_better else -1
    return sign * values.get(best_by, math.nan)


@contextlib.contextmanager
def mean_of_best(
    ranking: Ranking, task: Task, group: ProcessGroup, writer: CheckpointWriter, update: int
) -> Iterator[list[int]]:
    """During the block, the weights that learn are the mean of the top checkpoints'.

    It yields their updates, or an empty list if there are too few to average. `update` is the
    task's own, which has no file yet.
    """

    def still_whole() -> list[int]:
        writer.finish()
        return [member for member in top if member == update or writer.is_whole(member)]

    top = sorted(member for _, member in ranking.top)
    ranking.top = []  # so that the last save may delete their files
    group.watchdog.begin("the averaging of the best checkpoints")
    members = group.on_main(still_whole) if len(top) > 1 else []
    if len(members) < 2:
        yield []
        return
    learning = {name: w.detach() for name, w in task.named_parameters() if w.requires_grad}
    current = {name: weight.to("cpu", copy=True) for name, weight in learning.items()}
    try:
        for weight in learning.values():
            weight.mul_((update in members) / len(members))
        for path in (writer.path_of(member) for member in members if member != update):
            stored = Checkpoint.read_alone(path, verify=False).weights
            for name, weight in learning.items():
                weight.add_(stored[name].to(weight.device), alpha=1 / len(members))
            heartbeat()
        yield members
    finally:
        for name, weight in learning.items():
            weight.copy_(current[name])
