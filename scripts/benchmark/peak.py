"""How much of one core's peak an update of each Base preset reaches. All times are CPU seconds."""

import time
from collections.abc import Callable, Iterator

import numpy as np
import torch

from scripts.benchmark.bench import Bench
from scripts.benchmark.kernels import preset_task
from scripts.benchmark.scaling import Row, row_of
from w2v.commands.doctor.trial import training_flops
from w2v.data.audio.read import read_audio
from w2v.data.batch import Batch, Example, collate
from w2v.data.utterance import Utterance
from w2v.models.limits import shapes_only
from w2v.ops.backend import tuned_for
from w2v.tasks import build_task
from w2v.tasks.base import Task, call_after_update
from w2v.training.optim import Optimizer
from w2v.training.step import to_host
from w2v.utils.process import own_process

PRESETS = ("wav2vec2_base", "dinosr_base", "data2vec2_base")
_SAMPLES = 250_000  # wav2vec2_base's crop
_CROPS = {"wav2vec2_base": 2, "dinosr_base": 2, "data2vec2_base": 1}  # it makes 8 copies of one
_PRODUCT_SIDE = 1024
_WARM_UP = 3  # rounds, in which the heap still grows and new pages fault in


def peak(bench: Bench) -> Iterator[Row]:
    """The presets take turns, so that they meet the same drift in the machine's speed."""
    if bench.device != "cpu":
        return
    audio = read_audio(Utterance("", str(bench.long_recording())))
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with own_process(), tuned_for(torch.device("cpu"), training=True):
            square = torch.randn(_PRODUCT_SIDE, _PRODUCT_SIDE)
            fastest = min(_cpu_seconds(lambda: square @ square) for _ in range(50))
            flops, updates = zip(*(_update_of(preset, audio) for preset in PRESETS), strict=True)
            count = _WARM_UP + bench.rounds
            rounds = np.array([[_cpu_seconds(update) for update in updates] for _ in range(count)])
    finally:
        torch.set_num_threads(threads)
    seconds = rounds[_WARM_UP:].mean(0)
    rate = 2 * _PRODUCT_SIDE**3 / fastest
    shares = 100 * np.array(flops) / seconds / rate
    for preset, share in zip(PRESETS[1:], shares[1:], strict=True):
        what = f"per cent of {rate / 1e9:.0f} GFLOP/s in an update: `{PRESETS[0]}`, then `{preset}`"
        yield row_of(what, shares[0], share)
    for preset, spent in zip(PRESETS, rounds[_WARM_UP:].T, strict=True):
        yield row_of(f"CPU seconds for `{preset}`: fastest, then slowest", min(spent), max(spent))


def _update_of(preset: str, audio: np.ndarray) -> tuple[float, Callable[[], None]]:
    """An update's FLOP, and a function that makes it."""
    with shapes_only():  # counting needs no values
        config, outline = preset_task(preset)
    task = build_task(config.task, config.model)
    # With LayerDrop, the timed updates would run other blocks than the counted one.
    outline.config.layerdrop = task.config.layerdrop = 0.0
    task.last_update = config.trainer.max_updates or 1
    optimizer = Optimizer(config.optim, task, task.last_update)
    batch = _batch(task, audio[: _CROPS[preset] * _SAMPLES].reshape(-1, _SAMPLES))

    def update() -> None:
        optimizer.zero_grad()
        loss = task(batch, 1)
        (loss.sum / loss.count).backward()
        sums = to_host(loss.totals())
        with torch.no_grad():
            optimizer.step(update=1, factor=1.0)
            call_after_update(task, 1, sums)

    return training_flops(outline, batch.to("meta"), 1), update


def _batch(task: Task, crops: np.ndarray) -> Batch:
    examples = [task.prepare(Utterance("", ""), crop, np.random.default_rng(0)) for crop in crops]
    return collate([example for example in examples if isinstance(example, Example)])


def _cpu_seconds(work: Callable[[], object]) -> float:
    started = time.process_time()
    work()
    return time.process_time() - started
