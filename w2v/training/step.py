"""One update: each rank computes its gradients, all agree on the result, and then all step."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from w2v.data.batch import Batch, Batcher, LocalBatch, collate
from w2v.tasks.base import Metrics, Sums, Task, call_after_update
from w2v.training.distributed.process_group import ProcessGroup, unpack
from w2v.training.distributed.reduction import Reducer
from w2v.training.metrics import PHASES
from w2v.training.optim import LossScale, Optimizer
from w2v.utils.devices import autocast
from w2v.utils.process import heartbeat

logger = logging.getLogger(__name__)


@dataclass
class Votes:
    """What one rank asks for. If any rank asks, all of them do it."""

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


class PhaseTimes:
    """The time of each phase of an update, measured without waiting for the device."""

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self._seconds = dict.fromkeys(PHASES, 0.0)
        self._events: list[tuple[str, Any, Any]] = []

    @property
    def data_wait(self) -> float:
        return self._seconds["data_wait"]

    @contextlib.contextmanager
    def host(self, phase: str) -> Iterator[None]:
        start = time.perf_counter()
        with torch.profiler.record_function(phase):
            yield
        self._seconds[phase] += time.perf_counter() - start

    @contextlib.contextmanager
    def device(self, phase: str) -> Iterator[None]:
        if not self._on_gpu:
            with self.host(phase):
                yield
            return
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        with torch.profiler.record_function(phase):
            yield
        end.record()
        self._events.append((phase, start, end))

    def seconds(self) -> dict[str, float]:
        """Call it only once the device has finished the update."""
        for phase, start, end in self._events:
            self._seconds[phase] += start.elapsed_time(end) / 1000
        self._events.clear()
        return self._seconds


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
        # An empty batch shows the metrics' shapes. A rank without audio contributes these zeros.
        with torch.no_grad():
            empty = self.task.forward(collate([]).to(self.device), 1).totals()
        self._zeros = {name: torch.zeros_like(v, dtype=torch.float64) for name, v in empty.items()}

    def __call__(
        self, update: int, local: LocalBatch, planned_terms: int, votes: Votes, times: PhaseTimes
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
            rank_sums = to_host(metrics | {"_non_finite": ~(metrics["sum"] + norm).isfinite()})
            rank_sums["_abandoned"] = np.array(abandoned)

            # 2. Together: one small all-reduce, after which every rank decides the same.
            outcome = self._agree(rank_sums, local, votes, times)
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
            is_this_rank = rank_sums["_non_finite"]
            guilty = self._culprits(local, update, precision, factor) if is_this_rank else []
            outcome.culprits = self.group.gather(guilty)
            return outcome
        count = float(outcome.sums["count"])
        if not count:
            return outcome

        # 3. Divide the gradients by the count of all ranks, and step at the schedule's rate.
        with times.device("optimizer"), torch.no_grad():
            # With several ranks, `norm` is only that of this rank's gradients.
            norm = self.optimizer.step(update, 1 / (factor * count), None if self.reducer else norm)
            call_after_update(self.task, update, outcome.sums)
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
        """Find the size of micro-batch that fits in memory now, and not hours into the run."""
        for attempt in self.batcher.attempts(largest):
            with attempt:
                # Two passes, because the second also holds the first one's gradients.
                first = largest.batches[:2]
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
            tensor.record_stream(computation)  # otherwise its memory could be reused too early
        return batch

    def _agree(self, sums: Sums, local: LocalBatch, votes: Votes, times: PhaseTimes) -> Outcome:
        facts = {  # the underscores keep these apart from any task's metrics
            "_stop": votes.stop,
            "_save": votes.save,
            "_samples": sum(len(example.audio) for example in local.examples),
            "_failed_samples": local.failed_samples,
            "_rejects": len(local.rejects),
            "_data_wait": times.data_wait / self.group.size,
        }
        with times.host("reduce"):
            total = self.group.sum(sums | {name: np.array(value) for name, value in facts.items()})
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
        """This rank's utterances that are non-finite alone, or else all of them."""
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
        """The seed follows from the update's number, so a checkpoint needs no generator state."""
        entropy = np.random.SeedSequence([self.seed, update, self.group.rank])
        seed = int(entropy.generate_state(1)[0])
        if self.device.type == "cuda":
            torch.cuda.manual_seed(seed)
        torch.default_generator.manual_seed(seed)


def to_host(metrics: Metrics) -> Sums:
    """Copies all of them in one transfer, because each transfer waits for the device."""
    flat = torch.cat([value.detach().double().flatten() for value in metrics.values()])
    return unpack(flat.cpu(), metrics)


@contextlib.contextmanager
def profiler(path: Path | None) -> Iterator[Callable[[], None]]:
    """Yields what to call after each update. With a path, the third to fifth are traced."""
    if not path:
        yield lambda: None
        return

    def write(trace: torch.profiler.profile) -> None:
        trace.export_chrome_trace(str(path))
        logger.info(f"Wrote {path}; open it in Perfetto or chrome://tracing.")

    schedule = torch.profiler.schedule(wait=1, warmup=1, active=3, repeat=1)
    with torch.profiler.profile(schedule=schedule, on_trace_ready=write) as trace:
        yield trace.step
