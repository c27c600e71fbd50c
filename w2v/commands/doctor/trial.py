"""A few real updates, for the speed of the model and of the loader, and what the run will cost.

Of a large batch only a part is timed, and the time of a whole update follows from it.
"""

import itertools
import math
import time
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from w2v.commands.doctor.machine import Finding, product_rate
from w2v.data.batch import Batch, LocalBatch, collate
from w2v.data.plan import Piece
from w2v.ops.backend import use_backend
from w2v.tasks.base import Task
from w2v.training.costs import (
    FORWARD_SHARE,
    Forecast,
    checkpoint_bytes,
    mean_update,
    seconds_a_sample,
)
from w2v.training.step import Outcome, PhaseTimes, Votes
from w2v.training.trainer import Trainer
from w2v.utils.devices import peak_memory_gib
from w2v.utils.log import counted, duration, size
from w2v.utils.settings import SAMPLE_RATE

_BATCHES = 4  # kept in memory, so that the model is timed without the loader
_MOST_PASSES = 3  # micro-batches of one rank in a timed update; further ones take as long
_GROWTH = 4  # from one size of a timed update to the next, so that no try takes far too long
# Dense half-precision FLOP/s, from NVIDIA's data sheets. The first name that matches holds.
_PEAKS = {
    "H100 PCIe": 756e12,
    "H100 NVL": 835e12,
    "H200 NVL": 835e12,
    "H100": 989e12,
    "H200": 989e12,
    "A100": 312e12,
    "V100-PCIE": 112e12,
    "V100-SXM": 125e12,
}


def try_training(
    trainer: Trainer, forecast: Forecast, seconds: float, run_dir: str, free_disk: int
) -> Iterator[list[Finding]]:
    """Every rank runs it. Each measurement takes about `seconds`, or one example's time if more.

    `run_dir` is the real run's, as the trainer has a scratch folder.
    """
    group = trainer.group
    step = trainer.step
    parts = _parts_of_an_update(trainer, seconds / _BATCHES)
    batches, loader_speed = _time_loader(trainer, parts, seconds / 2)
    if not any(group.gather([bool(local.examples) for local in batches])):
        problem = "None of the audio that was tried can be read. `w2v check` names the causes."
        yield [Finding("loader", "no audio", problem=problem)]
        return
    yield [Finding("loader", f"{loader_speed:,.0f} audio s/s", {"audio_s_per_s": loader_speed})]

    speed, outcomes = _time_model(trainer, batches, parts, seconds)
    timed = counted(len(outcomes), "update")
    if parts > 1:
        timed += f" with 1/{parts} of the batch, and scaled to all of it"
    model = Finding(
        "model",
        f"{speed:,.1f} audio s/s without the loader, over {timed}",
        {"audio_s_per_s": speed, "updates": len(outcomes), "timed_share": 1 / parts},
    )
    if not step.optimizer.steps:
        model.problem = (
            f"No update had a finite loss and gradient in {step.precision}. Try "
            "trainer.precision=fp32, and look for damaged audio with `w2v check decode=true`."
        )
    memory = max(group.gather([peak_memory_gib(step.device)]))
    passes = max(group.gather([len(local.batches) for local in batches]))
    each = "a timed update" if parts > 1 else "an update"
    room = f"{memory:.2f} GiB at the peak, in {passes} forward pass{'es' * (passes > 1)} {each}"
    share = group.on_main(lambda: _share_of_peak(trainer, batches, speed / group.size))
    yield [model, Finding("memory", room, {"gib": memory, "micro_batches": passes}), *share]
    yield _whole_run(forecast, speed, loader_speed, run_dir, free_disk)


def _parts_of_an_update(trainer: Trainer, seconds: float) -> int:
    """How many parts to cut an update into, so that one takes about `seconds` and few passes.

    Ever more of the longest examples are tried, which also finds the limit of memory.
    """
    step = trainer.step
    group = trainer.group
    plan = trainer.plan
    group.watchdog.begin("the trial of the model's memory")
    largest = plan.largest_pieces(group.size)
    rows = 1
    while True:
        local = next(trainer.loader.local_batches([largest[:rows]]))
        took = 0.0  # if none of the audio could be read
        if local.examples:
            a_sample = seconds_a_sample(step, local, trainer.last_update, repeat_within=seconds)
            took = a_sample * rows * plan.longest
        group.watchdog.feed()
        by_memory = _MOST_PASSES * step.batcher.max_samples // plan.longest
        by_time = rows * seconds / took if took else math.inf
        most = min(group.gather([max(1, int(min(len(largest), by_memory, by_time)))]))
        if most < 2 * rows:
            break
        rows = min(most, _GROWTH * rows)
    if most == len(largest):
        return 1
    return math.ceil(mean_update(plan) / (group.size * most * plan.longest))


def _part_of(pieces: list[Piece], parts: int) -> list[Piece]:
    """A rank's pieces are sorted by length, so even steps through them give a fair sample."""
    return pieces[min(parts - 1, len(pieces)) // 2 :: parts]


def _time_loader(trainer: Trainer, parts: int, seconds: float) -> tuple[list[LocalBatch], float]:
    """The first batches, and the audio seconds a second of all ranks, reading at once."""
    group = trainer.group
    group.watchdog.begin("the trial of the loader")
    started = time.monotonic()
    # Reads ahead are counted too, so the plan ends and they are waited for.
    updates = itertools.takewhile(
        lambda update: update == 1 or time.monotonic() - started < seconds, itertools.count(1)
    )
    planned = (_part_of(trainer.plan.pieces(u, group.rank, group.size), parts) for u in updates)
    batches: list[LocalBatch] = []
    samples = 0
    for local in trainer.loader.local_batches(planned, augments=True):
        samples += sum(len(example.audio) for example in local.examples)
        batches = [*batches, local][:_BATCHES]
        group.watchdog.feed()
    speed = samples / SAMPLE_RATE / (time.monotonic() - started)
    kept = min(group.gather([len(batches)]))
    return batches[:kept], float(group.sum({"speed": np.array(speed)})["speed"])


def _time_model(
    trainer: Trainer, batches: list[LocalBatch], parts: int, seconds: float
) -> tuple[float, list[Outcome]]:
    """Audio seconds a second in whole updates, and the updates that were timed."""
    step = trainer.step
    group = trainer.group
    group.watchdog.begin("the trial of the model")
    # The last update is timed, since all weights learn in it. New ones might diverge at its rate.
    step.optimizer.config = replace(step.optimizer.config, lr=1e-7, min_lr=0.0)
    terms = trainer.plan.terms(1) // parts

    def train_on(some_batches: Iterable[LocalBatch], times: PhaseTimes) -> Iterator[Outcome]:
        deadline = time.monotonic() + seconds
        for local in some_batches:
            yield step(trainer.last_update, local, terms, Votes(), times)
            if group.any(time.monotonic() > deadline):
                return

    # Only the batches that warmed up are timed, as cuDNN and the compiler know their shapes.
    warm = batches[: len(list(train_on(batches, PhaseTimes(step.device))))]
    peak_memory_gib(step.device)
    times = PhaseTimes(step.device)
    started = time.monotonic()
    outcomes = list(train_on(itertools.cycle(warm), times))
    float(step.optimizer.grad_norm())  # reading a value waits for a GPU
    took = time.monotonic() - started

    # A whole update has more passes, but it too sums its gradients and steps only once.
    phases = times.seconds()
    in_passes = max(group.gather([phases["forward"] + phases["backward"]]))
    samples = sum(outcome.samples for outcome in outcomes)
    whole_updates = samples / mean_update(trainer.plan)
    once_an_update = (took - in_passes) / len(outcomes)
    return samples / SAMPLE_RATE / (in_passes + whole_updates * once_an_update), outcomes


def _share_of_peak(trainer: Trainer, batches: list[LocalBatch], speed: float) -> list[Finding]:
    """For one rank's `speed`. The work is that of the plain model's products, without padding."""
    step = trainer.step
    examples = [example for local in batches for example in local.examples]
    if not examples:
        return []
    example = sorted(examples, key=lambda example: len(example.audio))[len(examples) // 2]
    flops = training_flops(step.task, collate([example]).to(step.device), trainer.last_update)
    flops *= speed * SAMPLE_RATE / len(example.audio)

    has_sheet = step.device.type == "cuda" and step.precision != "fp32"
    name = torch.cuda.get_device_name(step.device) if has_sheet else ""
    sheet = next((peak for card, peak in _PEAKS.items() if card in name), None)
    peak = sheet or product_rate(step.device, step.precision)
    of = "the data sheet's peak" if sheet else "its measured peak"
    text = f"{flops / 1e12:.3g} TFLOP/s a device, which is {flops / peak:.0%} of {of}"
    return [Finding("share", text, {"flops": flops, "peak": peak, "share": flops / peak})]


def training_flops(task: Task, batch: Batch, update: int) -> float:
    """Of a forward and a backward pass. A teacher's products have no backward, and count once."""
    from torch.utils.flop_counter import FlopCounterMode  # slow to import

    flops: list[float] = []

    class Weighing(TorchFunctionMode):
        def __torch_function__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            before = counter.get_total_flops()
            result = op(*args, **(kwargs or {}))
            share = FORWARD_SHARE if getattr(result, "requires_grad", True) else 1
            flops.append((counter.get_total_flops() - before) / share)
            return result

    with FlopCounterMode(display=False) as counter, Weighing(), use_backend("plain"):
        task.forward(batch, update)
    return sum(flops)


def _whole_run(
    forecast: Forecast, model: float, loader: float, run_dir: str, free_disk: int
) -> list[Finding]:
    """`model` and `loader` are their speeds, in audio seconds a second."""
    config = forecast.config
    updates = len(forecast.updates)
    audio = updates * forecast.samples_an_update() / SAMPLE_RATE
    seconds = audio / min(model, loader) if min(model, loader) else math.inf
    needed = checkpoint_bytes(config, forecast.step.task)
    whole = Finding(
        "whole run",
        f"{updates:,} updates take about {duration(seconds)}, and up to {size(needed)} of disk",
        {"updates": updates, "hours": seconds / 3600, "disk": needed},
    )
    if needed > free_disk:
        whole.problem = (
            f"The checkpoints need {size(needed)}, and {run_dir} has {size(free_disk)} free. "
            "Make room, choose another run_dir=, or lower trainer.keep_checkpoints."
        )
    findings = [whole]
    an_epoch = forecast.plan.drawn_samples.sum() / SAMPLE_RATE
    if an_epoch < config.trainer.batch_seconds:
        advice = (
            f"these updates hold only the {an_epoch:,.0f} s of data=, and not "
            f"{config.trainer.batch_seconds:g} s. For a true forecast, give the run's own data="
        )
        findings.append(Finding("advice", advice))
    if loader < model:
        advice = (
            f"the loader is the limit, at {loader / model:.0%} of the model's speed. Raise "
            "loader.workers and the job's cores, or convert the corpus with `w2v prepare`"
        )
        findings.append(Finding("advice", advice))
    return findings
