"""One update. Each rank works without waiting, then all agree, and only then does any step."""

from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from w2v.data.batch import Batch, collate
from w2v.data.batcher import Batcher, LocalBatch
from w2v.tasks.base import Metrics, Sums, Task
from w2v.training.distributed.process_group import ProcessGroup, unpack
from w2v.training.distributed.reduction import Reducer
from w2v.training.monitoring.timing import PhaseTimes
from w2v.training.optim import LossScale, Optimizer, encoder_rate
from w2v.utils.devices import autocast
from w2v.utils.heartbeat import heartbeat


@dataclass
class Votes:
    """What one rank asks for. If any does, all do it."""

    stop: bool = False
    save: bool = False


@dataclass
class Outcome:
    """What all ranks know of an update."""

    sums: Sums  # the task's metrics
    votes: Votes
    samples: float  # of audio that was read
    failed_samples: float
    rejects: float
    data_wait: float  # seconds; the mean over ranks
    non_finite: bool
    abandoned: bool = False  # by a rank that ran out of memory after it had sent gradients
    overflowed: bool = False  # non-finite in fp16, which a smaller loss scale should cure
    redone_in_fp32: bool = False
    applied: bool = False
    culprits: list[str] = field(default_factory=list)
    grad_norm: Tensor | None = None  # on the host; ready after the device's next synchronisation

    @property
    def failed(self) -> bool:
        return self.non_finite and not self.overflowed


@dataclass
class Step:
    task: Task
    optimizer: Optimizer
    scale: LossScale
    group: ProcessGroup
    batcher: Batcher
    device: torch.device
    precision: str
    seed: int
    reducer: Reducer | None = None  # None for a lone rank
    overlaps: bool = True  # gradients are sent during the last backward, and not after it

    def __post_init__(self) -> None:
        self._copies = torch.cuda.Stream(self.device) if self.device.type == "cuda" else None
        with torch.no_grad():  # also what a rank without audio contributes
            empty = self.task.forward(collate([]).to(self.device), 1).totals()
        self._zeros = {name: torch.zeros_like(v, dtype=torch.float64) for name, v in empty.items()}

    def __call__(
        self,
        update: int,
        local: LocalBatch,
        planned_terms: int,
        lr: float,
        votes: Votes,
        times: PhaseTimes,
    ) -> Outcome:
        precision = self.precision
        while True:  # again only if a rank abandons it, or fp16 overflows at its lowest scale
            # Dividing by the planned count before backward keeps fp16 gradients in range.
            factor = (self.scale.value if precision == "fp16" else 1) / max(1, planned_terms)

            # 1. This rank's gradients, in micro-batches that fit its memory. It sends every bucket
            # of them whatever happens, so that nobody is left waiting.
            for attempt in self.batcher.attempts(local):
                if abandoned := bool(self.reducer and self.reducer.has_started):
                    metrics = self._zeros
                    break
                with attempt:
                    metrics = self.forward_backward(
                        local.batches, update, precision, factor, times, sends=self.overlaps
                    )
            with times.device("reduce"):
                norm = self.reducer.send_rest() if self.reducer else self.optimizer.grad_norm()
            # The update's only wait for the device.
            own = to_host(metrics | {"_non_finite": ~(metrics["sum"] + norm).isfinite()})

            # 2. Together: one small all-reduce, after which every rank decides the same.
            outcome = self._agree(own | {"_abandoned": np.array(abandoned)}, local, votes, times)
            if self.reducer:
                with times.device("reduce"):
                    self.reducer.wait()
            if outcome.abandoned:
                continue
            outcome.redone_in_fp32 = precision != self.precision
            if precision != "fp16":
                break
            redo = outcome.non_finite and self.scale.at_floor
            self.scale.update(overflowed=outcome.non_finite)
            if not redo:
                outcome.overflowed = outcome.non_finite
                break
            precision = "fp32"

        if outcome.non_finite:
            guilty = self._culprits(local, update, precision, factor) if own["_non_finite"] else []
            outcome.culprits = self.group.gather(guilty)
            return outcome
        count = float(outcome.sums["count"])
        if not count:
            return outcome

        # 3. Divide the gradients by the count of all ranks, and step.
        with times.device("optimizer"), torch.no_grad():
            rates = {name: self.task.group_rate(name, update) for name in self.optimizer.groups}
            if "encoder" in rates:
                rates["encoder"] *= encoder_rate(self.optimizer.config, update)
            norm = self.optimizer.step(
                lr, 1 / (factor * count), rates, None if self.reducer else norm
            )
            self.task.after_update(update)
        outcome.applied = True
        outcome.grad_norm = norm.to("cpu", non_blocking=True)
        return outcome

    def forward_backward(
        self,
        batches: list[Batch],
        update: int,
        precision: str,
        factor: float,
        times: PhaseTimes,
        sends: bool = False,
    ) -> Metrics:
        """Leave the gradients of `factor` times the summed loss, and return the summed metrics."""
        self._seed_dropout(update)
        self.optimizer.zero_grad()
        sums = self._zeros
        for batch in batches:
            with times.device("forward"), autocast(self.device, precision):
                loss = self.task(self.to_device(batch), update)
            sums = {name: sums[name] + value.detach() for name, value in loss.totals().items()}
            if sends and self.reducer and batch is batches[-1]:
                self.reducer.start()
            with times.device("backward"):
                (loss.sum * factor).backward()
            heartbeat()
        return sums

    def try_memory(self, largest: LocalBatch, update: int) -> None:
        """Meet the limit of memory at start-up, and not hours later."""
        for attempt in self.batcher.attempts(largest):
            with attempt:
                first = largest.batches[:2]  # the second runs beside the first's gradients
                self.forward_backward(first, update, self.precision, 0.0, PhaseTimes(self.device))

    def to_device(self, batch: Batch) -> Batch:
        """On a GPU, copy on a second stream, beside the computation that is still queued."""
        if not self._copies:
            return batch.to(self.device)
        computation = torch.cuda.current_stream(self.device)
        with torch.cuda.stream(self._copies):
            batch = batch.to(self.device)
        computation.wait_stream(self._copies)
        for tensor in (batch.waveforms, batch.clean, batch.lengths.each, *batch.extras.values()):
            tensor.record_stream(computation)  # or its memory could be reused too early
        return batch

    def _agree(self, own: Sums, local: LocalBatch, votes: Votes, times: PhaseTimes) -> Outcome:
        facts = {  # the underscores keep these apart from any task's metrics
            "_stop": votes.stop,
            "_save": votes.save,
            "_samples": sum(len(example.audio) for example in local.examples),
            "_failed_samples": local.failed_samples,
            "_rejects": len(local.rejects),
            "_data_wait": times.data_wait / self.group.size,
        }
        with times.host("reduce"):
            total = self.group.sum(own | {name: np.array(value) for name, value in facts.items()})
        return Outcome(
            sums={name: total[name] for name in self._zeros},
            votes=Votes(stop=bool(total["_stop"]), save=bool(total["_save"])),
            samples=float(total["_samples"]),
            failed_samples=float(total["_failed_samples"]),
            rejects=float(total["_rejects"]),
            data_wait=float(total["_data_wait"]),
            non_finite=bool(total["_non_finite"]),
            abandoned=bool(total["_abandoned"]),
        )

    def _culprits(self, local: LocalBatch, update: int, precision: str, factor: float) -> list[str]:
        """This rank's utterances that are non-finite on their own, or else all of them."""
        guilty = []
        if precision != "fp16":  # an overflow is routine, and not worth a replay
            times = PhaseTimes(self.device)
            for example in local.examples:
                alone = [collate([example])]
                sums = self.forward_backward(alone, update, precision, factor, times)
                if not (sums["sum"] + self.optimizer.grad_norm()).isfinite():
                    guilty.append(example)
        return [example.utterance.where for example in guilty or local.examples]

    def _seed_dropout(self, update: int) -> None:
        """From the update's number, so that a checkpoint needs no generator state."""
        entropy = np.random.SeedSequence([self.seed, update, self.group.rank])
        seed = int(entropy.generate_state(1)[0])
        if self.device.type == "cuda":
            torch.cuda.manual_seed(seed)
        torch.default_generator.manual_seed(seed)


def to_host(metrics: Metrics) -> Sums:
    """In one transfer."""
    flat = torch.cat([value.detach().double().flatten() for value in metrics.values()])
    return unpack(flat.cpu(), metrics)
