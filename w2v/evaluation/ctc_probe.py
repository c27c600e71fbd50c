"""A linear CTC probe on frozen layers, which the layer search and `w2v evaluate` both fit."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim.adamw import adamw

from w2v.text.error_rates import Errors
from w2v.utils.process import heartbeat
from w2v.utils.settings import SAMPLE_RATE

PROBE_STRIDE = SAMPLE_RATE // 50  # finer frames are skipped
_LEAST_DEVIATION = 1e-2  # of the layer's mean one, so that a nearly dead channel stays quiet

Spoken = tuple[Tensor, str]  # standardised features [layers, T, C], and their text
_FOLDS = 3
_UPDATES = 150  # enough to rank layers, though not to converge
_WEIGHT_LR, _BIAS_LR = 3e-3, 3e-2
_BATCH_FRAMES = 150
_DROPOUT = 0.5  # of channels, as minutes of audio are easily overfitted
_BLANK_BIAS = 3.0  # without it, the alignments smear each letter over many frames
_BLANK_PENALTIES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0)
_USUAL_WIDTH = 768  # a Base model's, whose inputs are not rescaled
_PAIRED_FROM = 2.5  # with this many frames a letter, each two frames are averaged
_ADAM: dict[str, Any] = {"beta1": 0.9, "beta2": 0.98, "eps": 1e-8, "weight_decay": 0.0}
_ADAM |= {"fused": True, "amsgrad": False, "maximize": False}


def moments(features: list[Tensor]) -> tuple[Tensor, Tensor]:
    """The mean and the deviation, each [layers, 1, C], over all frames of [layers, T, C]."""
    frames = sum(x.shape[1] for x in features)
    mean = torch.stack([x.sum(1, keepdim=True) for x in features]).sum(0) / frames
    squares = torch.stack([(x - mean).square().sum(1, keepdim=True) for x in features]).sum(0)
    deviation = (squares / frames).sqrt()
    return mean, deviation.clamp(min=_LEAST_DEVIATION * deviation.mean(2, keepdim=True) + 1e-8)


class _Probes(nn.Module):
    def __init__(self, layers: int, channels: int, letters: list[str]) -> None:
        super().__init__()
        self.letters = ["", *letters]
        self.label_of = {letter: label for label, letter in enumerate(letters, 1)}
        self.weight = nn.Parameter(torch.zeros(layers, channels, len(letters) + 1))
        bias = torch.zeros(layers, 1, len(letters) + 1)
        self.bias = nn.Parameter(bias.index_fill(2, torch.tensor(0), _BLANK_BIAS))

    def forward(self, x: Tensor) -> Tensor:
        """[layers, T, labels]"""
        heartbeat()
        kept = F.dropout(torch.ones(x.shape[2], 1), _DROPOUT, self.training).to(x.device)
        return (x @ (self.weight * kept).to(x.dtype)).float() + self.bias

    def ctc(self, logits: Tensor, text: str) -> Tensor:
        """[layers]"""
        layers, frames, _ = logits.shape
        labels = torch.tensor([self.label_of[letter] for letter in text], device=logits.device)
        scores = logits.log_softmax(2).transpose(0, 1)
        lengths = torch.full((layers,), frames), torch.full((layers,), len(labels))
        targets = labels.expand(layers, -1)
        return F.ctc_loss(scores, targets, *lengths, reduction="none", zero_infinity=True)

    def decode(self, sample: list[Spoken], blank_penalty: float, errors: Errors) -> Errors:
        """Decode the first layer greedily, and add its mistakes to `errors`."""
        for x, reference in sample:
            logits = self(x)[0]
            logits[:, 0] -= blank_penalty
            labels = logits.argmax(1).unique_consecutive().tolist()
            errors.add(reference, "".join(self.letters[label] for label in labels).strip())
        return errors

    @torch.enable_grad()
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
    """[layers]: nats a letter, by cross-validation."""
    folds = [row % _FOLDS for row in range(len(sample))]
    losses = [
        probes.ctc(probes(x), text)
        for probes, _, held_out in _cross_validate(sample, folds)
        for x, text in held_out
    ]
    return torch.stack(losses).sum(0).cpu() / sum(len(text) for _, text in sample)


def probe_cer(sample: list[Spoken], folds: Sequence[int]) -> float:
    """Of one layer, in per cent. Each fold is decoded by a probe that was fitted on the others."""
    # In so few updates a narrow layer's probe would not catch up, so its inputs are made larger.
    sample = [(x * (_USUAL_WIDTH / x.shape[2]) ** 0.5, text) for x, text in sample]
    errors = Errors()
    for probes, fitted, held_out in _cross_validate(sample, folds):
        # A weak probe leaves most letters out, and how many is down to chance. So the blank gets
        # the penalty that is best for the utterances that the probe was fitted on.
        penalty = min(_BLANK_PENALTIES, key=lambda p: probes.decode(fitted, p, Errors()).count)
        probes.decode(held_out, penalty, errors)
    return errors.percent


def _cross_validate(
    sample: list[Spoken], folds: Sequence[int]
) -> Iterator[tuple[_Probes, list[Spoken], list[Spoken]]]:
    """For each fold, the probes, what they were fitted on, and the fold's own utterances.

    Products are in the features' precision. It draws from torch's generator for the CPU.
    """
    text = "".join(text for _, text in sample)
    if sum(x.shape[1] for x, _ in sample) >= _PAIRED_FROM * len(text):
        sample = [(_paired(x), text) for x, text in sample]
    layers, _, channels = sample[0][0].shape
    for fold in sorted(set(folds)):
        held_out = [one for row, one in enumerate(sample) if folds[row] == fold]
        fitted = [one for row, one in enumerate(sample) if folds[row] != fold] or sample
        probes = _Probes(layers, channels, sorted({" ", *text})).to(sample[0][0].device)
        probes.fit(fitted)
        yield probes.eval().requires_grad_(False), fitted, held_out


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
