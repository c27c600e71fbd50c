"""A look at the encoder or recogniser on a little of the corpus, before training starts."""

import contextlib
import itertools
import logging
import time
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from w2v.data.batch import Batch
from w2v.data.batcher import Batcher
from w2v.data.loader import Loader, LoaderConfig
from w2v.data.piece import Piece
from w2v.data.plan import Plan
from w2v.errors import require
from w2v.models.asr.recogniser import AUTO, layers_like_c
from w2v.models.base import evaluating
from w2v.recipes.layer_search import Spoken, best_layers, probe_losses
from w2v.tasks.asr.finetuning import FinetuningTask
from w2v.tasks.asr.inheritance import KNOWN_SHARE
from w2v.utils.devices import autocast
from w2v.utils.heartbeat import heartbeat
from w2v.utils.log import bar, counted, duration
from w2v.utils.settings import SAMPLE_RATE

logger = logging.getLogger(__name__)

_SECONDS = 150
_CER_SECONDS = 60
_BATCH_SECONDS = 20
_PROBE_STRIDE = SAMPLE_RATE // 50  # finer frames are skipped
_LEAST_DEVIATION = 1e-2  # of the layer's mean one, so that a nearly dead channel stays quiet


def survey_encoder(
    task: FinetuningTask,
    plan: Plan,
    loader: LoaderConfig,
    device: torch.device,
    precision: str,
    on_main: Callable[[Callable[[], Any]], Any],
) -> None:
    """Settles `task.layer=auto`, and measures the channels for `task.standardise_channels`."""
    config = task.config
    if KNOWN_SHARE in task.vocabulary or not (config.layer == AUTO or config.standardise_channels):
        return
    layers, mean, deviation = on_main(lambda: _survey(task, plan, loader, device, precision))
    config.layer = "+".join(layers)
    task.set_vocabulary(task.vocabulary)  # the head's input may be wider now
    if config.standardise_channels:
        task.readout.channel_mean.copy_(torch.from_numpy(mean))
        task.readout.channel_deviation.copy_(torch.from_numpy(deviation))


def starting_cer(
    task: FinetuningTask, plan: Plan, loader: LoaderConfig, device: torch.device, precision: str
) -> float | None:
    """In per cent, on a little of the training audio. None if the task cannot decode."""
    sums: Counter[str] = Counter()
    batches = _batches(task, _some_pieces(plan, _CER_SECONDS), loader)
    task.to(device)
    for batch in batches:
        with torch.no_grad(), evaluating(task), autocast(device, precision):
            counts = task.evaluate(batch.to(device))
        sums.update({name: int(n) for name, n in counts.items() if name.startswith("character")})
        heartbeat()
    task.cpu()  # the run's readers are yet to be forked
    task.take_samples()  # or they would pass for the validation set's
    task.take_outputs()
    return 100 * sums["character_errors"] / sums["characters"] if sums["characters"] else None


def _survey(
    task: FinetuningTask, plan: Plan, loader: LoaderConfig, device: torch.device, precision: str
) -> tuple[list[str], np.ndarray, np.ndarray]:
    """The layers, and the mean and deviation of their channels, side by side."""
    is_auto = task.config.layer == AUTO
    names = layers_like_c(task.model) if is_auto else task.config.layers
    searches = is_auto and len(names) > 2
    pieces = _some_pieces(plan, _SECONDS)
    started = time.monotonic()
    if searches:
        seconds = sum(piece.samples for piece in pieces) / SAMPLE_RATE
        logger.info(f"Trying {counted(len(names), 'layer')} on {duration(seconds)} of the audio.")
    sample = list(_encoded(task, names, pieces, loader, device, precision))
    require(sample, f"No audio could be read, such as {pieces[0].utterance.where}. Run w2v check.")
    mean, deviation = _moments([x for x, _ in sample])
    chosen = list(range(len(names)))
    if searches:
        dtype = torch.bfloat16 if precision == "bf16" else torch.float32
        for i, (x, text) in enumerate(sample):
            sample[i] = ((x - mean) / deviation).to(dtype), text
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            losses = probe_losses(sample)
        chosen = best_layers(losses)
        scores = (f"{name} {loss:.2f}" for name, loss in zip(names, losses.tolist(), strict=True))
        logger.info(f"Their probes' losses: {', '.join(scores)}")
    if is_auto:
        took = f" Give that to skip this search, which took {duration(time.monotonic() - started)}."
        layers = "+".join(names[i] for i in chosen)
        logger.info(f"The head reads task.layer={layers}.{took if searches else ''}")
    mean, deviation = (values[chosen].flatten().cpu() for values in (mean, deviation))
    return [names[i] for i in chosen], mean.numpy(), deviation.numpy()


def _some_pieces(plan: Plan, seconds: float) -> list[Piece]:
    """The start of the first epoch."""
    pieces: list[Piece] = []
    samples = 0
    updates = range(1, plan.updates_per_epoch + 1)
    for piece in itertools.chain.from_iterable(map(plan.pieces, updates)):
        pieces.append(piece)
        if (samples := samples + piece.samples) >= seconds * SAMPLE_RATE:
            break
    return pieces


def _batches(task: FinetuningTask, pieces: list[Piece], config: LoaderConfig) -> list[Batch]:
    batcher = Batcher(_BATCH_SECONDS * SAMPLE_RATE)
    with contextlib.closing(Loader(task, config, 1, batcher)) as loader:
        return next(loader.local_batches([pieces])).batches


def _encoded(
    task: FinetuningTask,
    names: list[str],
    pieces: list[Piece],
    config: LoaderConfig,
    device: torch.device,
    precision: str,
) -> Iterator[Spoken]:
    model = task.model
    geometry = model.layer_geometry(names[0])
    skip = max(1, _PROBE_STRIDE // geometry.stride)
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
                yield x, " ".join(task.normalise.words(example.utterance.text))
            heartbeat()
            progress.update()
    model.cpu()  # the run's readers are yet to be forked


def _moments(features: list[Tensor]) -> tuple[Tensor, Tensor]:
    """Each [layers, 1, C], over all the frames of [layers, T, C]."""
    frames = sum(x.shape[1] for x in features)
    mean = torch.stack([x.sum(1, keepdim=True) for x in features]).sum(0) / frames
    squares = torch.stack([(x - mean).square().sum(1, keepdim=True) for x in features]).sum(0)
    deviation = (squares / frames).sqrt()
    return mean, deviation.clamp(min=_LEAST_DEVIATION * deviation.mean(2, keepdim=True) + 1e-8)
