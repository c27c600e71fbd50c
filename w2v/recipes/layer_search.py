"""Trying the starting model on a little of the corpus: its best layers, and its error rate.

The layers are compared by a linear CTC probe on each, and all the probes are trained at once.
"""

import contextlib
import logging
import time
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from w2v.data.batch import Batch, Batcher
from w2v.data.loader import Loader, LoaderConfig
from w2v.data.plan import Piece, Plan
from w2v.errors import require
from w2v.evaluation.ctc_probe import PROBE_STRIDE, Spoken, moments, probe_losses
from w2v.models.base import evaluating
from w2v.models.recogniser import AUTO, layers_like_c
from w2v.tasks.downstream import DownstreamTask
from w2v.utils.devices import autocast
from w2v.utils.log import bar, counted, duration
from w2v.utils.process import heartbeat
from w2v.utils.settings import SAMPLE_RATE

logger = logging.getLogger(__name__)

_SURVEY_SECONDS = 150  # every layer's features of it are held in memory
_CER_SECONDS = 60  # a rough CER is enough to choose a learning rate
_BATCH_SECONDS = 20


class Machine(NamedTuple):
    """Where a model is tried."""

    device: torch.device
    precision: str
    on_main: Callable[[Callable[[], Any]], Any]  # runs work on rank 0, and shares its result


class Survey(NamedTuple):
    """The layers that a new head reads, and the statistics of their channels, side by side."""

    layers: list[str]
    mean: np.ndarray
    deviation: np.ndarray

    def channel_statistics(self) -> dict[str, Tensor]:
        """Under the names that a task has for them if it standardises its channels."""
        return {
            "readout.channel_mean": torch.from_numpy(self.mean),
            "readout.channel_deviation": torch.from_numpy(self.deviation),
        }


def starting_counts(
    task: DownstreamTask, plan: Plan, loader: LoaderConfig, machine: Machine
) -> Counter[str]:
    """Validation's counts, such as its errors, on a little of the training audio."""
    sums: Counter[str] = Counter()
    batches = _batches(task, plan.first_pieces(_CER_SECONDS * SAMPLE_RATE), loader)
    task.to(machine.device)
    for batch in batches:
        with torch.no_grad(), evaluating(task), autocast(machine.device, machine.precision):
            counts = task.evaluate(batch.to(machine.device))
        sums.update({name: int(n) for name, n in counts.items() if not n.is_floating_point()})
        heartbeat()
    task.cpu()  # the run's workers are forked later, and must not inherit a GPU's tensors
    return sums


def survey_encoder(
    task: DownstreamTask, plan: Plan, loader: LoaderConfig, machine: Machine
) -> Survey:
    """Choose the layers for `task.layer=auto`, and measure the channels of the layers."""
    device, precision, _ = machine
    is_auto = task.config.layer == AUTO
    names = layers_like_c(task.model) if is_auto else task.config.layers
    pieces = plan.first_pieces(_SURVEY_SECONDS * SAMPLE_RATE)
    if is_auto and not task.label_text(pieces[0].utterance):  # the middle layers suit most tasks
        names = names[max(0, len(names) // 2 - 1) :][:2]
    searches = is_auto and len(names) > 2
    started = time.monotonic()
    if searches:
        seconds = sum(piece.samples for piece in pieces) / SAMPLE_RATE
        logger.info(f"Trying {counted(len(names), 'layer')} on {duration(seconds)} of the audio.")
    sample = list(_encoded(task, names, pieces, loader, device, precision))
    require(sample, f"No audio could be read, such as {pieces[0].utterance.where}. Run w2v check.")
    mean, deviation = moments([x for x, _ in sample])
    chosen = list(range(len(names)))
    if searches:
        dtype = torch.bfloat16 if precision == "bf16" else torch.float32
        for i, (x, text) in enumerate(sample):
            sample[i] = ((x - mean) / deviation).to(dtype), text
        with torch.random.fork_rng(devices=[]):
            losses = probe_losses(sample)
        chosen = best_layers(losses)
        scores = (f"{name} {loss:.2f}" for name, loss in zip(names, losses.tolist(), strict=True))
        logger.info(f"Their probes' losses: {', '.join(scores)}")
    if is_auto:
        took = f" Give that to skip this search, which took {duration(time.monotonic() - started)}."
        layers = "+".join(names[i] for i in chosen)
        logger.info(f"The head reads task.layer={layers}.{took if searches else ''}")
    mean, deviation = (values[chosen].flatten().cpu() for values in (mean, deviation))
    return Survey([names[i] for i in chosen], mean.numpy(), deviation.numpy())


def _batches(task: DownstreamTask, pieces: list[Piece], config: LoaderConfig) -> list[Batch]:
    batcher = Batcher(_BATCH_SECONDS * SAMPLE_RATE)
    with contextlib.closing(Loader(task, config, 1, batcher)) as loader:
        return next(loader.local_batches([pieces])).batches


def _encoded(
    task: DownstreamTask,
    names: list[str],
    pieces: list[Piece],
    config: LoaderConfig,
    device: torch.device,
    precision: str,
) -> Iterator[Spoken]:
    model = task.model
    geometry = model.layer_geometry(names[0])
    skip = max(1, PROBE_STRIDE // geometry.stride)
    batches = _batches(task, pieces, config)
    model.to(device)
    with bar("trying the encoder", "batch", len(batches)) as progress:
        for batch in batches:
            moved = batch.to(device)
            with torch.no_grad(), evaluating(model), autocast(device, precision):
                layers = model.layers(names, moved.waveforms, moved.lengths)
            for row, example in enumerate(batch.examples):
                frames = geometry.frames(len(example.audio))
                x = torch.stack([layer[row, :frames:skip].float() for layer in layers.values()])
                yield x, task.label_text(example.utterance)
            heartbeat()
            progress.update()
    model.cpu()  # the run's workers are forked later, and must not inherit a GPU's tensors


def best_layers(losses: Tensor) -> list[int]:
    """The best two neighbours: a pair's loss is steadier than one layer's."""
    first = int((losses[:-1] + losses[1:]).nan_to_num(torch.inf).argmin())
    return [first, first + 1]
