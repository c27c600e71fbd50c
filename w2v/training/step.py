"""One update. Each rank works alone, then all agree, and only then are gradients reduced."""

import gc
import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from w2v.data.batch import Batch, collate
from w2v.data.loader import Loader, LocalBatch
from w2v.errors import W2VError
from w2v.tasks.base import Metrics, Task
from w2v.training.distributed.process_group import ProcessGroup, unpack
from w2v.training.loss_scale import LossScale
from w2v.training.monitoring.timing import PhaseTimes
from w2v.training.optim import Optimizer
from w2v.utils.devices import autocast, is_out_of_memory
from w2v.utils.heartbeat import heartbeat
from w2v.utils.log import EVERY_RANK
from w2v.utils.settings import SAMPLE_RATE

logger = logging.getLogger(__name__)

Result = TypeVar("Result")
Sums = dict[str, np.ndarray]


@dataclass
class Outcome:
    """What all ranks know of an update."""

    sums: Sums  # the task's metrics
    facts: dict[str, float]  # audio, rejects, and the votes to stop or save
    applied: bool = False
    failed: bool = False  # non-finite, and a smaller loss scale is not the cure
    redone_in_fp32: bool = False
    culprits: list[str] = field(default_factory=list)
    grad_norm: Tensor | None = None  # on the host; ready after the device's next synchronisation


@dataclass
class Stepper:
    task: Task
    optimizer: Optimizer
    group: ProcessGroup
    loader: Loader
    device: torch.device
    precision: str
    scale: LossScale
    seed: int

    def __post_init__(self) -> None:
        self._copies = torch.cuda.Stream(self.device) if self.device.type == "cuda" else None
        with torch.no_grad():  # also what a rank without audio contributes
            empty = self.task.forward(collate([]).to(self.device), 0)
        metrics = {"sum": empty.sum, "count": empty.count, **empty.metrics}
        self._zeros = {
            name: torch.zeros_like(v, dtype=torch.float64) for name, v in metrics.items()
        }

    def update(
        self,
        number: int,
        share: LocalBatch,
        planned_terms: int,
        lr: float,
        votes: dict[str, bool],
        times: PhaseTimes,
    ) -> Outcome:
        def attempt(precision: str, factor: float) -> Outcome:
            sums = self.within_memory(
                share, lambda batches: self._accumulate(batches, number, precision, factor, times)
            )
            return self._agree(sums, share, votes, times)

        # Dividing by the planned count before backward keeps fp16 gradients in range.
        per_term, fp16 = 1 / max(1, planned_terms), self.precision == "fp16"
        precision, factor = self.precision, per_term * (self.scale.value if fp16 else 1)
        outcome = attempt(precision, factor)
        if fp16:
            overflowed, at_floor = outcome.failed, self.scale.at_floor
            self.scale.update(overflowed)
            if overflowed and at_floor:
                precision, factor = "fp32", per_term
                outcome = attempt(precision, factor)
                outcome.redone_in_fp32 = True

        if outcome.failed:
            outcome.culprits = self.group.gather(self._culprits(share, number, precision, factor))
            outcome.failed = precision != "fp16"
        elif count := float(outcome.sums["count"]):
            with times.device("reduce"):
                self.group.average_gradients()
            with times.device("optimizer"):
                norm = self.optimizer.step(
                    lr, self.group.size / (factor * count), self.task.model_rate(number - 1)
                )
                self.task.after_update()
            outcome.applied, outcome.grad_norm = True, norm.to("cpu", non_blocking=True)
        return outcome

    def try_largest(self, share: LocalBatch) -> None:
        """Meet the limit of memory at start-up."""
        times, factor = PhaseTimes(self.device), 0.0
        self.within_memory(
            share, lambda batches: self._accumulate(batches[:1], 0, self.precision, factor, times)
        )

    def within_memory(self, share: LocalBatch, work: Callable[[list[Batch]], Result]) -> Result:
        """Run `work` on the share, in ever smaller micro-batches until they fit."""
        while True:
            several = [b.waveforms for b in share.batches if len(b.examples) > 1]
            largest = max((waveforms.numel() for waveforms in several), default=0)
            try:
                return work(share.batches)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                if not largest:
                    longest = max(share.examples, key=lambda example: len(example.audio))
                    raise W2VError(
                        f"Rank {self.group.rank} is out of memory even for one utterance, "
                        f"such as {len(longest.audio) / SAMPLE_RATE:.1f} s of "
                        f"{longest.utterance.where}. Lower {self._length_setting}, or set "
                        "trainer.recompute=true."
                    ) from error
            gc.collect()  # outside the handler, whose traceback holds the activations
            torch.cuda.empty_cache()
            self.loader.micro_batch_samples = min(self.loader.micro_batch_samples, largest // 2)
            seconds = self.loader.micro_batch_samples / SAMPLE_RATE
            message = f"Out of memory: rank {self.group.rank} retries, {seconds:.1f} s at a time."
            logger.info(message, extra=EVERY_RANK)
            share.batches = self.loader.micro_batches(share.examples)

    @property
    def _length_setting(self) -> str:
        return "task.longest_seconds" if self.task.reads_text else "loader.crop_seconds"

    def to_device(self, batch: Batch) -> Batch:
        """On a GPU, copy on a second stream, beside the computation that is still queued."""
        if not self._copies:
            return batch.to(self.device)
        computation = torch.cuda.current_stream(self.device)
        with torch.cuda.stream(self._copies):
            batch = batch.to(self.device)
        computation.wait_stream(self._copies)
        for tensor in (batch.waveforms, batch.lengths.each, *batch.extras.values()):
            tensor.record_stream(computation)  # or its memory could be reused too early
        return batch

    def _accumulate(
        self, batches: list[Batch], number: int, precision: str, factor: float, times: PhaseTimes
    ) -> Metrics:
        self._seed_dropout(number)
        self.optimizer.zero_grad()
        sums = self._zeros
        for batch in batches:
            with times.device("forward"), autocast(self.device, precision):
                loss = self.task(self.to_device(batch), number - 1)
            with times.device("backward"):
                (loss.sum * factor).backward()
            found = {"sum": loss.sum, "count": loss.count, **loss.metrics}
            sums = {name: total + found[name].detach() for name, total in sums.items()}
            heartbeat()
        return sums | {"non_finite": ~(sums["sum"] + self.optimizer.grad_norm()).isfinite()}

    def _agree(
        self, metrics: Metrics, share: LocalBatch, votes: dict[str, bool], times: PhaseTimes
    ) -> Outcome:
        sums = to_host(metrics)  # the update's only wait for the device
        self._non_finite_here = bool(sums["non_finite"])
        facts = votes | {
            "samples": sum(len(example.audio) for example in share.examples),
            "failed_samples": share.failed_samples,
            "rejects": len(share.rejects),
            "data_wait": times.data_wait / self.group.size,
        }
        with times.host("reduce"):
            sums = self.group.sum(sums | {name: np.array(value) for name, value in facts.items()})
        failed = bool(sums.pop("non_finite"))
        return Outcome(sums, {name: float(sums.pop(name)) for name in facts}, failed=failed)

    def _culprits(self, share: LocalBatch, number: int, precision: str, factor: float) -> list[str]:
        """This rank's utterances that are non-finite on their own, or else all of them."""
        if not self._non_finite_here:
            return []
        times = PhaseTimes(self.device)
        guilty = [
            example
            for example in share.examples
            if precision != "fp16"  # an overflow is routine, and not worth a replay
            and self._accumulate([collate([example])], number, precision, factor, times)[
                "non_finite"
            ]
        ]
        return [example.utterance.where for example in guilty or share.examples]

    def _seed_dropout(self, number: int) -> None:
        """From the update's number, so that a checkpoint needs no generator state."""
        seed = int(
            np.random.SeedSequence([self.seed, number, self.group.rank]).generate_state(1)[0]
        )
        if self.device.type == "cuda":
            torch.cuda.manual_seed(seed)
        torch.default_generator.manual_seed(seed)


def to_host(metrics: Metrics) -> Sums:
    """In one transfer."""
    return unpack(
        torch.cat([value.detach().double().flatten() for value in metrics.values()]).cpu(), metrics
    )
