"""A few real updates, for the speed of the model and of the loader, and what the run will cost."""

import itertools
import math
import time
from collections.abc import Iterable, Iterator

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

from w2v.data.batch import collate
from w2v.data.batcher import LocalBatch
from w2v.ops.backend import use_backend
from w2v.report.doctor.findings import Finding
from w2v.report.doctor.machine import product_rate
from w2v.training.forecast import FORWARD_SHARE, checkpoint_bytes, samples_an_update
from w2v.training.monitoring.timing import PhaseTimes
from w2v.training.optim import learning_rate
from w2v.training.step import Votes
from w2v.training.trainer import Trainer
from w2v.utils.devices import peak_memory_gib
from w2v.utils.log import counted, duration, size
from w2v.utils.settings import SAMPLE_RATE

_BATCHES = 4  # kept in memory, so that the model is timed without the loader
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


def try_training(trainer: Trainer, seconds: float, free_disk: int) -> Iterator[list[Finding]]:
    """Every rank runs it. Each measurement takes about `seconds`, or one update if that is more."""
    group = trainer.group
    batches, loader_speed = _time_loader(trainer, seconds / 2)
    if not any(group.gather([bool(local.examples) for local in batches])):
        problem = "None of the audio that was tried can be read. `w2v check` names the causes."
        yield [Finding("loader", "no audio", problem=problem)]
        return
    yield [Finding("loader", f"{loader_speed:,.0f} audio s/s", {"audio_s_per_s": loader_speed})]

    speed, updates, applied = _time_model(trainer, batches, seconds)
    model = Finding(
        "model",
        f"{speed:,.1f} audio s/s without the loader, over {counted(updates, 'update')}",
        {"audio_s_per_s": speed, "updates": updates},
    )
    if not applied:
        model.problem = (
            f"No update had a finite loss and gradient in {trainer.step.precision}. Try "
            "trainer.precision=fp32, and look for damaged audio with `w2v check decode=true`."
        )
    memory = max(group.gather([peak_memory_gib(trainer.step.device)]))
    passes = max(group.gather([len(local.batches) for local in batches]))
    room = f"{memory:.2f} GiB at the peak, in {passes} forward pass{'es' * (passes > 1)} an update"
    share = group.on_main(lambda: _share_of_peak(trainer, batches, speed / group.size))
    yield [model, Finding("memory", room, {"gib": memory, "micro_batches": passes}), *share]
    yield _whole_run(trainer, speed, loader_speed, free_disk)


def _time_loader(trainer: Trainer, seconds: float) -> tuple[list[LocalBatch], float]:
    """The first batches, and the audio seconds a second of all ranks, reading at once."""
    group = trainer.group
    group.watchdog.begin("the trial of the loader")
    started = time.monotonic()
    # Reads ahead are counted too, so the plan ends and they are waited for.
    updates = itertools.takewhile(
        lambda update: update == 1 or time.monotonic() - started < seconds, itertools.count(1)
    )
    planned = (trainer.plan.pieces(update, group.rank, group.size) for update in updates)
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
    trainer: Trainer, batches: list[LocalBatch], seconds: float
) -> tuple[float, int, bool]:
    """Audio seconds a second, the updates timed, and whether any update was applied."""
    step = trainer.step
    trainer.group.watchdog.begin("the trial of the model")
    largest = trainer.plan.largest_pieces(trainer.group.size)
    step.try_memory(next(trainer.loader.local_batches([largest])), trainer.last)
    applied = False

    def run(numbers: Iterable[int]) -> list[float]:
        """Until the time is up on any rank. Returns each update's samples."""
        nonlocal applied
        started = time.monotonic()
        samples = []
        took = 0.0
        for number in numbers:
            local = batches[number]
            before = time.monotonic()
            votes = Votes(stop=before + took - started > seconds)
            terms = trainer.plan.terms(number + 1)
            lr = learning_rate(trainer.config.optim, 1, trainer.last)
            outcome = step(trainer.last, local, terms, lr, votes, PhaseTimes(step.device))
            took = time.monotonic() - before
            samples.append(outcome.samples)
            applied |= outcome.applied
            if outcome.votes.stop:
                break
        return samples

    warm = len(run(range(len(batches))))  # cuDNN and the compiler learn these shapes
    peak_memory_gib(step.device)
    started = time.monotonic()
    samples = run(itertools.cycle(range(warm)))
    return sum(samples) / SAMPLE_RATE / (time.monotonic() - started), len(samples), applied


def _share_of_peak(trainer: Trainer, batches: list[LocalBatch], speed: float) -> list[Finding]:
    """For one rank's `speed`. The work is that of the plain model's products, without padding."""
    step = trainer.step
    examples = [example for local in batches for example in local.examples]
    if not examples:
        return []
    example = sorted(examples, key=lambda own: len(own.audio))[len(examples) // 2]
    counter = FlopCounterMode(display=False)
    with counter, use_backend("plain"):
        step.task.forward(collate([example]).to(step.device), trainer.last)
    flops = counter.get_total_flops() / FORWARD_SHARE * speed * SAMPLE_RATE / len(example.audio)

    has_sheet = step.device.type == "cuda" and step.precision != "fp32"
    name = torch.cuda.get_device_name(step.device) if has_sheet else ""
    sheet = next((peak for card, peak in _PEAKS.items() if card in name), None)
    peak = sheet or product_rate(step.device, step.precision)
    of = "the data sheet's peak" if sheet else "its measured peak"
    text = f"{flops / 1e12:.3g} TFLOP/s a device, which is {flops / peak:.0%} of {of}"
    return [Finding("share", text, {"flops": flops, "peak": peak, "share": flops / peak})]


def _whole_run(trainer: Trainer, model: float, loader: float, free_disk: int) -> list[Finding]:
    config = trainer.config
    audio = trainer.last * samples_an_update(config, trainer.plan, trainer.valid_plan) / SAMPLE_RATE
    seconds = audio / min(model, loader) if min(model, loader) else math.inf
    disk = checkpoint_bytes(config, trainer.step.task)
    whole = Finding(
        "whole run",
        f"{trainer.last:,} updates take about {duration(seconds)}, and up to {size(disk)} of disk",
        {"updates": trainer.last, "hours": seconds / 3600, "disk": disk},
    )
    if disk > free_disk:
        whole.problem = (
            f"The checkpoints need {size(disk)}, and {config.run_dir} has {size(free_disk)} free. "
            "Make room, choose another run_dir=, or lower trainer.keep_checkpoints."
        )
    if loader >= model:
        return [whole]
    advice = (
        f"the loader is the limit, at {loader / model:.0%} of the model's speed. Raise "
        "loader.workers and the job's cores, or convert the corpus with `w2v prepare`"
    )
    return [whole, Finding("advice", advice)]
