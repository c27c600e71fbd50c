"""Which of an encoder's layers spell best: a linear probe on each, all trained at once."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim.adamw import adamw

from w2v.utils.heartbeat import heartbeat

Spoken = tuple[Tensor, str]  # standardised features [layers, T, C], and their text
_FOLDS = 3
_UPDATES = 150
_WEIGHT_LR, _BIAS_LR = 3e-3, 3e-2
_BATCH_FRAMES = 150
_DROPOUT = 0.5
_BLANK_BIAS = 3.0  # or the first alignments smear each letter over many frames, and stay so
_PAIRED_FROM = 2.5  # frames a letter
_ADAM: dict[str, Any] = {"beta1": 0.9, "beta2": 0.98, "eps": 1e-8, "weight_decay": 0.0}
_ADAM |= {"fused": True, "amsgrad": False, "maximize": False}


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
        """To the alignment of their mean. On so little audio, each one's own would go astray."""
        # The functional Adam, as the class would import torch's compiler.
        weights: list[Tensor] = [self.weight, self.bias]
        states = [(torch.zeros_like(w), torch.zeros_like(w), w.new_zeros(())) for w in weights]
        for update, (x, text) in zip(range(_UPDATES), _batches(sample), strict=False):
            logits = self(x)
            mean = logits.detach().mean(0, keepdim=True).requires_grad_()
            # CTC's gradient is the output less the labels' occupancy.
            (gradient,) = torch.autograd.grad(self.ctc(mean, text), mean)
            occupancy = mean.detach().softmax(2) - gradient
            loss = -(occupancy * logits.log_softmax(2)).sum() / len(text)
            gradients = torch.autograd.grad(loss, weights)
            rates = _WEIGHT_LR * min(1, 2 - 2 * update / _UPDATES), _BIAS_LR
            for w, g, (m, v, steps), lr in zip(weights, gradients, states, rates, strict=True):
                adamw([w.data], [g.contiguous()], [m], [v], [], [steps], lr=lr, **_ADAM)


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


def _batches(sample: list[Spoken]) -> Iterator[Spoken]:
    """Utterances end to end, which needs no padding."""
    batch: list[Spoken] = []
    while True:
        for row in torch.randperm(len(sample)).tolist():
            batch.append(sample[row])
            if sum(x.shape[1] for x, _ in batch) >= _BATCH_FRAMES:
                yield torch.cat([x for x, _ in batch], dim=1), " ".join(t for _, t in batch)
                batch = []
