"""What a run's checkpoints hold, and when they are written."""

import time
from dataclasses import asdict, dataclass, replace
from typing import Any

from w2v.checkpoints.folder import CheckpointWriter
from w2v.checkpoints.native import Checkpoint
from w2v.training.best import Ranking, Standing
from w2v.training.config import TrainerConfig
from w2v.training.monitor import Monitor
from w2v.training.optim import LossScale
from w2v.training.step import Outcome, Step


@dataclass
class Saver:
    """Every rank calls it, and waits while rank 0 copies the state."""

    config: TrainerConfig
    step: Step
    monitor: Monitor
    writer: CheckpointWriter
    template: Checkpoint  # what all of the run's checkpoints share

    def __post_init__(self) -> None:
        self.ranking = Ranking()
        self._saved_at = time.monotonic()
        self._is_due = False

    @property
    def is_overdue(self) -> bool:
        return time.monotonic() - self._saved_at > 60 * self.config.save_every_minutes

    def save_if_due(self, update: int, outcome: Outcome, standing: Standing, failures: int) -> None:
        """`failures` counts the updates in a row that were not finite."""
        self.writer.finish(wait=False)  # raises if the last background write has failed
        self._is_due |= outcome.votes.save or update % self.config.save_every == 0
        self._is_due |= self.writer.keeps_for_good(update)
        # While updates are failing, a save waits, so that it cannot push good checkpoints out.
        is_healthy = not (failures or outcome.culprits)
        is_stopping = outcome.votes.stop and failures < 2
        if standing.is_best or standing.is_top or is_stopping or (self._is_due and is_healthy):
            self.save(update, standing, wait=outcome.votes.stop)

    def save(self, update: int, standing: Standing, wait: bool = False) -> None:
        def write() -> None:
            self.monitor.flush()
            self.writer.save(self.checkpoint(update, standing.outputs), standing.is_best)
            self.writer.finish(wait)

        self.step.group.watchdog.begin(f"the save after update {update}")
        self.step.group.on_main(write)
        self._saved_at = time.monotonic()
        self._is_due = False

    def save_last(self, update: int, standing: Standing, mean: Checkpoint | None) -> None:
        def write() -> None:
            self.monitor.flush()
            last = self.checkpoint(update, standing.outputs)
            last.stands_for_best = self.monitor.stands_for_best()
            self.writer.save_last(last, standing.is_best, mean)

        self.step.group.watchdog.begin(f"the save after update {update}")
        self.step.group.on_main(write)

    def checkpoint(self, update: int, outputs: dict[str, Any]) -> Checkpoint:
        ranking = asdict(self.ranking)
        return replace(
            self.template,
            update=update,
            weights=dict(self.step.task.state_dict()),
            optimizer=self.step.optimizer.state_dict(),
            loss_scale=asdict(self.step.scale),
            best_loss=ranking.pop("best_score"),
            ranking=ranking,
            validation=outputs,
            monitor=self.monitor.state_dict(),
            frozen_id=None,
        )

    def restore(self, resumed: Checkpoint) -> None:
        """The reverse of `checkpoint`, but for the weights, which the set-up has loaded."""
        assert resumed.optimizer and resumed.loss_scale and resumed.monitor
        self.step.optimizer.load_state_dict(resumed.optimizer)
        self.step.scale = LossScale(**resumed.loss_scale)
        self.ranking = Ranking(resumed.best_loss, **resumed.ranking)
        self.monitor.load_state_dict(resumed.monitor)
