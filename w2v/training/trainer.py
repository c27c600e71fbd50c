"""A run on one rank: set up, then update, validate, log and save until the end."""

import contextlib
import functools
import logging
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict
from typing import Any

from w2v.checkpoints.native import read_checkpoint
from w2v.data.corpus import Corpus, describe_plans, last_update, length_limits
from w2v.data.loader import LocalBatch
from w2v.data.plan import Piece
from w2v.data.rejects import FailedReads
from w2v.errors import W2VError
from w2v.ops.backend import use_backend
from w2v.tasks.asr.feature_cache import FrozenFeatures
from w2v.training.build import init_from, initial_task, make_stepper, profiler
from w2v.training.config import TrainConfig
from w2v.training.distributed.process_group import ProcessGroup
from w2v.training.distributed.signals import on_stop_signals
from w2v.training.distributed.watchdog import list_files
from w2v.training.loss_scale import LossScale
from w2v.training.monitoring.alarms import is_collapsed
from w2v.training.monitoring.monitor import Monitor, Report
from w2v.training.monitoring.timing import PhaseTimes
from w2v.training.optim import learning_rate
from w2v.training.run_folder import RunFolder
from w2v.training.step import Outcome
from w2v.training.validation import validate
from w2v.utils.log import file_log

logger = logging.getLogger(__name__)

ExtraValidation = Callable[[Any], dict[str, float]]  # given the model, on rank 0


def run_training(
    config: TrainConfig, group: ProcessGroup, extra_validation: ExtraValidation | None
) -> bool:
    with contextlib.ExitStack() as resources:
        resources.enter_context(use_backend(config.trainer.ops))
        return Run(config, group, extra_validation, resources).train()


class Run:
    def __init__(
        self,
        config: TrainConfig,
        group: ProcessGroup,
        extra_validation: ExtraValidation | None,
        resources: contextlib.ExitStack,
    ) -> None:
        self.config, self.group, self.extra_validation = config, group, extra_validation
        self.folder = RunFolder(config)
        self.task, device, precision = initial_task(config, group.info)
        length_limits(config, self.task)  # refuse an impossible crop before any work
        if group.is_main:
            resources.enter_context(self.folder.locked())
        resources.enter_context(file_log(self.folder.path / "train.log"))

        resume_from, names, self.vocabulary = group.on_main(lambda: self.folder.prepare(self.task))
        self.task.set_vocabulary(self.vocabulary)
        corpus = Corpus(config, self.task, self.folder.load_indexes(names))
        self.digests = {name: index.digest() for name, index in corpus.indexes.items()}
        checkpoint = read_checkpoint(resume_from) if resume_from else None
        done = checkpoint["update"] if checkpoint else 0
        self.monitor = None
        if group.is_main:  # first, so that rejected.tsv explains a refusal
            self.monitor = Monitor(
                self.folder.path, config.trainer, self.task, device, done, corpus.rejections()
            )
            resources.callback(self.monitor.close)
        self.plan, self.valid_plan = corpus.plans()
        self.last = last_update(config, self.plan)
        self.updates = range(done + 1, self.last + 1)
        for line in describe_plans(config, self.plan, self.valid_plan):
            logger.info(line)

        if checkpoint:
            self.task.load_state_dict(checkpoint["weights"])
        elif config.init_from:
            init_from(config.init_from, self.task, self.vocabulary)
        # Before the loader's workers are forked, as they read the stored features.
        self.frozen = FrozenFeatures(self.task, self.folder.path, self.plan, self.valid_plan)
        self.frozen.attach(self.updates, group)
        self.stepper = make_stepper(config, self.task, group, device, precision, self.plan)
        resources.callback(self.stepper.loader.close)
        self.failed_reads = FailedReads(config.loader.max_rejected_share)
        self.best_loss, self.stop_requested = math.inf, False
        self.failures = 0  # updates in a row that were not finite
        if checkpoint:
            self._restore(checkpoint)
        group.share_parameters(self.task, device, config.trainer.half_precision_reduction)
        resources.enter_context(on_stop_signals(self._request_stop))

    def train(self) -> bool:
        """True when the run is finished, and False when a signal stopped it."""
        if not self.updates:
            logger.info("The run is finished. To train on, raise trainer.max_updates.")
            return True
        if not self.frozen.fill(self.stepper, lambda: self.stop_requested):
            logger.info("Stopped by a signal. Run the same command to resume.")
            return False
        shares = self.stepper.loader.local_batches(self._planned())
        self.stepper.try_largest(next(shares))
        if self.monitor:
            self.monitor.start(self.last)
        self.saved_at, self.save_due = time.monotonic(), False
        with profiler(self.config, self.group) as profiler_step:
            for update in self.updates:
                report = self._update(update, shares)
                profiler_step()
                final = update == self.last
                stopping = bool(report.outcome.facts["stop"]) and not final
                validating = final or update % self.config.trainer.validate_every == 0
                best = validating and self._validate(update, report.row)
                if self.monitor:
                    self.monitor.record(report, always_log=validating)
                self._stop_if_failing(update, report.outcome)
                self._save_if_due(update, report.outcome, best, ending=final or stopping)
                if stopping:
                    logger.info(
                        f"Stopped by a signal at update {update}. Run the same command to resume."
                    )
                    return False
        self.group.on_main(self.frozen.discard)
        logger.info(f"Finished. The checkpoints are in {self.folder.checkpoints}")
        return True

    def _planned(self) -> Iterator[list[Piece]]:
        """This rank's reads: for the largest batch there can be, then for each update."""
        yield self.plan.largest_pieces(self.group.size)
        for update in self.updates:
            yield self.plan.pieces(update, self.group.rank, self.group.size)

    def _update(self, update: int, shares: Iterator[LocalBatch]) -> Report:
        def files_of(rank: int) -> list[str]:
            return [p.utterance.where for p in self.plan.pieces(update, rank, self.group.size)]

        started, times = time.monotonic(), PhaseTimes(self.stepper.device)
        self.group.watchdog.begin(f"update {update}", files_of)
        with times.host("data_wait"):
            share = next(shares)
        lr = learning_rate(self.config.optim, update - 1, self.last)
        overdue = started - self.saved_at > 60 * self.config.trainer.save_every_minutes
        votes = {"stop": self.stop_requested, "save": overdue}
        outcome = self.stepper.update(update, share, self.plan.terms(update), lr, votes, times)
        self.failures = 0 if outcome.applied else self.failures + outcome.failed
        self._note_rejects(update, share, outcome)
        row = {"update": update, "epoch": self.plan.epoch_of(update), "lr": lr}
        if self.stepper.precision == "fp16":
            row["loss_scale"] = self.stepper.scale.value
        return Report(outcome, times, time.monotonic() - started, row)

    def _request_stop(self, _signal: int) -> None:
        self.stop_requested = True

    def _note_rejects(self, update: int, share: LocalBatch, outcome: Outcome) -> None:
        facts = outcome.facts
        rejects = self.group.gather(share.rejects) if facts["rejects"] else []
        if self.monitor:
            self.monitor.reject(rejects)
        failed = facts["failed_samples"] / max(1, facts["failed_samples"] + facts["samples"])
        self.failed_reads.record(len(self.plan.members(update)), failed, rejects)

    def _stop_if_failing(self, update: int, outcome: Outcome) -> None:
        """Stop a run whose updates keep failing, or that would end without having made one."""
        limit, final = self.config.trainer.max_failed_updates, update == self.last
        never_stepped = not self.stepper.optimizer.steps
        if self.failures >= limit or (final and self.failures >= (1 if never_stepped else 2)):
            raise W2VError(
                f"The loss or gradient was not finite in {self.failures} updates in a row, up to "
                f"update {update}, last for {list_files(outcome.culprits)}. Their samples are "
                "finite, so the weights have most likely diverged. No checkpoint was written "
                "since. Lower optim.lr or set optim.clip_norm, and start a new run with init_from= "
                "an earlier checkpoint."
            )
        if final and never_stepped and not outcome.facts["samples"]:
            raise self.failed_reads.error("All of the audio read")

    def _validate(self, update: int, row: dict[str, Any]) -> bool:
        """Add validation's values to the row. True if this is the best model so far."""
        self.group.watchdog.begin(f"the validation after update {update}")
        if self.extra_validation:
            row |= self.group.on_main(functools.partial(self.extra_validation, self.task.model))
        if not self.valid_plan:
            return False
        values, rejects = validate(self.stepper, self.valid_plan, update)
        row |= {f"valid_{name}": value for name, value in values.items()}
        if samples := self.task.take_samples():
            row["samples"] = samples
        if self.monitor:
            self.monitor.reject(rejects)
        # A recogniser is judged by its words, and by its loss only among equals.
        loss = values["wer"] + 1e-3 * values["loss"] if "wer" in values else values["loss"]
        best = loss < self.best_loss and not is_collapsed(values) and not self.failures
        self.best_loss = loss if best else self.best_loss
        return best

    def _save_if_due(self, update: int, outcome: Outcome, best: bool, ending: bool) -> None:
        self.folder.finish_saving(wait=False)  # a failed write ends the run now
        self.save_due |= bool(outcome.facts["save"]) or update % self.config.trainer.save_every == 0
        # Weights whose updates are failing must not push good checkpoints out, so a save waits.
        healthy = not (self.failures or outcome.culprits)
        if best or (self.save_due and healthy) or (ending and self.failures < 2):
            self.group.on_main(functools.partial(self._save, update, best, wait=ending))
            self.saved_at, self.save_due = time.monotonic(), False

    def _save(self, update: int, best: bool, wait: bool) -> None:
        assert self.monitor
        self.group.watchdog.begin(f"the save after update {update}")
        self.monitor.flush()
        contents = {
            "update": update,
            "config": self.config.to_dict(),
            "corpus": self.digests,
            "vocabulary": self.vocabulary,
            "weights": dict(self.task.state_dict()),
            "optimizer": self.stepper.optimizer.state_dict(),
            "loss_scale": asdict(self.stepper.scale),
            "best_loss": self.best_loss,
            "monitor": self.monitor.state_dict(),
        }
        self.folder.save(contents, best)
        self.folder.finish_saving(wait)

    def _restore(self, checkpoint: dict[str, Any]) -> None:
        self.stepper.optimizer.load_state_dict(checkpoint["optimizer"])
        self.stepper.scale = LossScale(**checkpoint["loss_scale"])
        self.best_loss = checkpoint["best_loss"]
        if self.monitor:
            self.monitor.load_state_dict(checkpoint["monitor"])
        logger.info(f"Resuming after update {checkpoint['update']}.")
        old_end = last_update(TrainConfig.from_dict(checkpoint["config"]), self.plan)
        rate = functools.partial(learning_rate, self.config.optim, checkpoint["update"])
        if self.updates and rate(old_end) != rate(self.last):
            change = f"the rate goes from {rate(old_end):.2e} to {rate(self.last):.2e}"
            logger.info(f"The schedule now ends at update {self.last}: {change}.")
