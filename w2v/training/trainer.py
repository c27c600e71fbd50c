"""The training loop, on one rank. recipes/set_up.py builds all that it is given."""

import logging
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from w2v.checkpoints.native import Checkpoint
from w2v.data.batch import LocalBatch
from w2v.data.loader import Loader
from w2v.data.plan import Piece, Plan
from w2v.data.rejects import FailedReads
from w2v.errors import W2VError
from w2v.training.best import Ranking, Standing, mean_of_best
from w2v.training.config import TrainConfig
from w2v.training.evaluators import Evaluator, evaluate
from w2v.training.monitor import Monitor, Report
from w2v.training.optim import learning_rate
from w2v.training.saving import Saver
from w2v.training.step import Outcome, PhaseTimes, Step, Votes, profiler
from w2v.utils.log import counted, list_files

logger = logging.getLogger(__name__)


@dataclass
class Trainer:
    config: TrainConfig
    plan: Plan
    updates: range  # those still to do
    loader: Loader
    step: Step  # holds the task and its optimiser
    evaluators: list[Evaluator]
    validates_start: bool
    monitor: Monitor  # does nothing except on rank 0
    saver: Saver

    def __post_init__(self) -> None:
        self.task = self.step.task
        self.group = self.step.group
        self.last_update = self.updates.stop - 1
        self.stop_requested = False  # by a signal to this rank
        self._failed_reads = FailedReads(self.config.loader.max_rejected_share)
        self._failures = 0  # updates in a row that were not finite

    @property
    def ranking(self) -> Ranking:
        return self.saver.ranking

    @property
    def has_work(self) -> bool:
        return bool(self.updates) and not self.ranking.has_stalled(self.config.trainer.early_stop)

    def request_stop(self) -> None:
        self.stop_requested = True

    def train(self) -> bool:
        """True when the run is finished, and False when a signal stopped it."""
        settings = self.config.trainer
        if not self.has_work:
            # If the end was moved back to this checkpoint, it must take in its frozen weights.
            if self.saver.template.frozen_id:
                done = self.updates.start - 1
                self._finish(done, Standing(), self._average(done))
            limit = "early_stop" if self.updates else "max_updates"
            logger.info(f"The run is finished. To train on, raise trainer.{limit}.")
            return True

        batches = self.loader.local_batches(self._pieces_to_read(), augments=True)
        # Try the last update: the encoder is unfrozen by then, so it needs the most memory.
        self.step.try_memory(next(batches), self.last_update)
        self.monitor.start(self.last_update)
        if self.validates_start:
            row: dict[str, Any] = {"update": 0}
            standing = self._validate(0, row)
            self.monitor.record_start(row)
            self.saver.save(0, standing)

        trace = self.config.run_path / f"trace-rank{self.group.rank}.json"
        with profiler(trace if settings.profile else None) as profiler_step:
            for update in self.updates:
                report = self._update(update, batches)
                profiler_step()
                validates = update == self.last_update or update % settings.validate_every == 0
                standing = self._validate(update, report.row) if validates else Standing()
                is_final = update == self.last_update or not self.has_work
                mean = self._average(update) if is_final else None
                if is_final:
                    report.row["best"] = self.ranking.best
                self.monitor.record(report, always_log=validates)
                self._stop_if_failing(update, report.outcome)
                if is_final:
                    self._finish(update, standing, mean)
                    return True
                self.saver.save_if_due(update, report.outcome, standing, self._failures)
                if report.outcome.votes.stop:
                    break
        logger.info(f"Stopped by a signal at update {update}. Run the same command to resume.")
        return False

    def give_verdict(self) -> None:
        """For a finished run. One that has collapsed, diverged or learnt nothing is an error."""
        if failure := self.group.on_main(self.monitor.announce_verdict):
            raise W2VError(f"The run in {self.config.run_dir} has failed. {failure}")

    def _pieces_to_read(self) -> Iterator[list[Piece]]:
        """This rank's part of the largest possible batch, and then of each update."""
        yield self.plan.largest_pieces(self.group.size)
        for update in self.updates:
            yield self.plan.pieces(update, self.group.rank, self.group.size)

    def _update(self, update: int, batches: Iterator[LocalBatch]) -> Report:
        def files_of(rank: int) -> list[str]:
            return [p.utterance.where for p in self.plan.pieces(update, rank, self.group.size)]

        started = time.monotonic()
        times = PhaseTimes(self.step.device)
        self.group.watchdog.begin(f"update {update}", files_of)
        with times.host("data_wait"):
            local = next(batches)

        votes = Votes(stop=self.stop_requested, save=self.saver.is_overdue)
        outcome = self.step(update, local, self.plan.terms(update), votes, times)
        self._failures = 0 if outcome.applied else self._failures + outcome.failed

        rejects = self.group.gather(local.named_rejects()) if outcome.rejects else []
        self.monitor.reject(rejects)
        failed_share = outcome.failed_samples / max(1, outcome.failed_samples + outcome.samples)
        self._failed_reads.record(len(self.plan.members(update)), failed_share, rejects)

        lr = learning_rate(self.config.optim, update, self.last_update)  # only for the log
        row = {"update": update, "epoch": self.plan.epoch_of(update), "lr": lr}
        if self.step.precision == "fp16":
            row["loss_scale"] = self.step.scale.value
        return Report(outcome, times, time.monotonic() - started, row)

    def _validate(self, update: int, row: dict[str, Any]) -> Standing:
        """Add the evaluators' values to the row, and rank these weights by them."""
        self.group.watchdog.begin(f"the validation after update {update}")
        evaluation = evaluate(self.evaluators, update)
        row |= evaluation.row()
        self.monitor.reject(evaluation.rejects)
        # Collapsed weights can have the lowest loss, and failing ones cannot be trained on.
        if self.group.on_main(lambda: self.monitor.shows_collapse(row)) or self._failures:
            return Standing(outputs=evaluation.outputs)
        settings = self.config.trainer
        return self.ranking.add(
            self.task, update, evaluation, settings.average_best, self.last_update, settings.best_by
        )

    def _average(self, update: int) -> Checkpoint | None:
        """The mean of the best checkpoints, if it validates better than any of them."""
        writer = self.saver.writer
        with mean_of_best(self.ranking, self.task, self.group, writer, update) as members:
            if not members:
                return None
            evaluation = evaluate(self.evaluators, update)
            values = evaluation.scores() | {"update": update}
            if not self.ranking.offer(self.task, members, values, self.config.trainer.best_by):
                return None
            return writer.snapshot(self.saver.checkpoint(update, evaluation.outputs))

    def _stop_if_failing(self, update: int, outcome: Outcome) -> None:
        """Stop a run whose updates keep failing, or that would end without having made one."""
        is_last = update == self.last_update
        never_stepped = not self.step.optimizer.steps
        ends_badly = is_last and self._failures >= (1 if never_stepped else 2)
        if ends_badly or self._failures >= self.config.trainer.max_failed_updates:
            raise W2VError(
                f"The loss or gradient was not finite in {self._failures} updates in a row, up to "
                f"update {update}, last for {list_files(outcome.culprits)}. Their samples are "
                "finite, so the weights have most likely diverged. No checkpoint was written "
                "since. Lower optim.lr or set optim.clip_norm, and start a new run with init_from= "
                "an earlier checkpoint."
            )
        if is_last and never_stepped and not outcome.samples:
            raise self._failed_reads.error("All of the audio read")

    def _finish(self, update: int, standing: Standing, mean: Checkpoint | None) -> None:
        self.saver.save_last(update, standing, mean)
        if update < self.last_update:
            since = counted(self.ranking.stale, "validation")
            logger.info(f"Stopped early, after {since} without a better one (trainer.early_stop).")
        logger.info(f"Finished. The checkpoints are in {self.saver.writer.folder}")
