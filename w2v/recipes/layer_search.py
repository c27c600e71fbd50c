"""Trying the starting model on a little of the corpus: its best layers, and its error rate.

The layers are compared by a linear CTC probe on each, and all the probes are trained at once.
"""

import contextlib
import itertools
import logging
import time
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim.adamw import adamw

from w2v.data.batch import Batch, Batcher
from w2v.data.loader import Loader, LoaderConfig
from w2v.data.plan import Piece, Plan
from w2v.errors import require
from w2v.models.base import evaluating
from w2v.models.recogniser import AUTO, layers_like_c
from w2v.tasks.downstream import DownstreamTask
from w2v.utils.devices import autocast
from w2v.utils.log import bar, counted, duration
from w2v.utils.process import heartbeat
from w2v.utils.settings import SAMPLE_RATE

logger = logging.getLogger(__name__)

_SURVEY_SECONDS = 150
_CER_SECONDS = 60
_BATCH_SECONDS = 20
_PROBE_STRIDE = SAMPLE_RATE // 50  # finer frames are skipped
_LEAST_DEVIATION = 1e-2  # of the layer's mean one, so that a nearly dead channel stays quiet

Spoken = tuple[Tensor, str]  # standardised features [layers, T, C], and their text
_FOLDS = 3
_UPDATES = 150
_WEIGHT_LR, _BIAS_LR = 3e-3, 3e-2
_BATCH_FRAMES = 150
_DROPOUT = 0.5
_BLANK_BIAS = 3.0  # without it, the alignments smear each letter over many frames
_PAIRED_FROM = 2.5  # with this many frames a letter, each two frames are averaged
_ADAM: dict[str, Any] = {"beta1": 0.9, "beta2": 0.98, "eps": 1e-8, "weight_decay": 0.0}
_ADAM |= {"fused": True, "amsgrad": False, "maximize": False}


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


def starting_cer(
    task: DownstreamTask, plan: Plan, loader: LoaderConfig, machine: Machine
) -> float | None:
    """In per cent, on a little of the training audio. None if the task cannot decode."""
    sums: Counter[str] = Counter()
    batches = _batches(task, _some_pieces(plan, _CER_SECONDS), loader)
    task.to(machine.device)
    for batch in batches:
        with torch.no_grad(), evaluating(task), autocast(machine.device, machine.precision):
            counts = task.evaluate(batch.to(machine.device))
        sums.update({name: int(n) for name, n in counts.items() if name.startswith("character")})
        heartbeat()
    task.cpu()  # the run's workers are forked later, and must not inherit a GPU's tensors
    return 100 * sums["character_errors"] / sums["characters"] if sums["characters"] else None


def survey_encoder(
    task: DownstreamTask, plan: Plan, loader: LoaderConfig, machine: Machine
) -> Survey:
    """Choose the layers for `task.layer=auto`, and measure the channels of the layers."""
    device, precision, _ = machine
    is_auto = task.config.layer == AUTO
    names = layers_like_c(task.model) if is_auto else task.config.layers
    searches = is_auto and len(names) > 2
    pieces = _some_pieces(plan, _SURVEY_SECONDS)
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
    return Survey([names[i] for i in chosen], mean.numpy(), deviation.numpy())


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
                yield x, task.label_text(example.utterance)
            heartbeat()
            progress.update()
    model.cpu()  # the run's workers are forked later, and must not inherit a GPU's tensors


def _moments(features: list[Tensor]) -> tuple[Tensor, Tensor]:
    """The mean and the deviation, each [layers, 1, C], over all frames of [layers, T, C]."""
    frames = sum(x.shape[1] for x in features)
    mean = torch.stack([x.sum(1, keepdim=True) for x in features]).sum(0) / frames
    squares = torch.stack([(x - mean).square().sum(1, keepdim=True) for x in features]).sum(0)
    deviation = (squares / frames).sqrt()
    return mean, deviation.clamp(min=_LEAST_DEVIATION * deviation.mean(2, keepdim=True) + 1e-8)


class _Probes(nn.Module):
    def __init__(self, layers: int, channels: int, letters: list[str]) -> None:
        super().__init__()
        self.label_of = {letter: label for label, letter in enumerate(letters, 1)}
        self.weight = nn.Parameter(torch.zeros(layers, channels, len(letters) + 1))
        bias = torch.zeros(layers, 1, len(letters) + 1)
        self.bias = nn.Parameter(bias.index_fill(2, torch.tensor(0), _BLANK_BIAS))

    def forward(self, x: Tensor) -> Tensor:
        """[layers, T, labels]"""
        heartbeat()
        kept = F.dropout(torch.ones_like(self.weight[0, :, :1]), _DROPOUT, self.training)
        return (x @ (self.weight * kept).to(x.dtype)).float() + self.bias

    def ctc(self, logits: Tensor, text: str) -> Tensor:
        """[layers]"""
        layers, frames, _ = logits.shape
        labels = torch.tensor([self.label_of[letter] for letter in text], device=logits.device)
        scores = logits.log_softmax(2).transpose(0, 1)
        lengths = torch.full((layers,), frames), torch.full((layers,), len(labels))
        targets = labels.expand(layers, -1)
        return F.ctc_loss(scores, targets, *lengths, reduction="none", zero_infinity=True)

    def fit(self, sample: list[Spoken]) -> None:
        """All probes learn their mean's alignment, as one alone goes astray on so little audio."""
        # The functional Adam, as the class would import torch's compiler.
        weights: list[Tensor] = [self.weight, self.bias]
        states = [(torch.zeros_like(w), torch.zeros_like(w), w.new_zeros(())) for w in weights]
        for update, (x, text) in zip(range(_UPDATES), _joined_batches(sample), strict=False):
            logits = self(x)
            mean = logits.detach().mean(0, keepdim=True).requires_grad_()
            # CTC's gradient is the output less the labels' occupancy.
            (gradient,) = torch.autograd.grad(self.ctc(mean, text), mean)
            occupancy = mean.detach().softmax(2) - gradient
            loss = -(occupancy * logits.log_softmax(2)).sum() / len(text)
            gradients = torch.autograd.grad(loss, weights)
            rates = _WEIGHT_LR * min(1, 2 - 2 * update / _UPDATES), _BIAS_LR
            for weight, grad, state, lr in zip(weights, gradients, states, rates, strict=True):
                first, second, steps = ([tensor] for tensor in state)
                adamw([weight.data], [grad.contiguous()], first, second, [], steps, lr=lr, **_ADAM)


def probe_losses(sample: list[Spoken]) -> Tensor:
    """[layers]: nats a letter, by cross-validation. Products are in the features' precision."""
    text = "".join(text for _, text in sample)
    if sum(x.shape[1] for x, _ in sample) >= _PAIRED_FROM * len(text):
        sample = [(_paired(x), text) for x, text in sample]
    layers, _, channels = sample[0][0].shape
    losses = []
    for fold in range(min(_FOLDS, len(sample))):
        probes = _Probes(layers, channels, sorted({" ", *text})).to(sample[0][0].device)
        probes.fit([one for i, one in enumerate(sample) if i % _FOLDS != fold] or sample)
        probes.eval()
        with torch.no_grad():
            losses += [probes.ctc(probes(x), text) for x, text in sample[fold::_FOLDS]]
    return torch.stack(losses).sum(0).cpu() / len(text)


def best_layers(losses: Tensor) -> list[int]:
    """The best two neighbours: a pair's loss is steadier than one layer's."""
    first = int((losses[:-1] + losses[1:]).nan_to_num(torch.inf).argmin())
    return [first, first + 1]


def _paired(x: Tensor) -> Tensor:
    """Half as many frames, which leaves an alignment less room to err."""
    return F.avg_pool2d(x, (2, 1), ceil_mode=True)


def _joined_batches(sample: list[Spoken]) -> Iterator[Spoken]:
    """Utterances end to end, which needs no padding."""
    batch: list[Spoken] = []
    while True:
        for row in torch.randperm(len(sample)).tolist():
            batch.append(sample[row])
            if sum(x.shape[1] for x, _ in batch) >= _BATCH_FRAMES:
                yield torch.cat([x for x, _ in batch], dim=1), " ".join(t for _, t in batch)
                batch = []
