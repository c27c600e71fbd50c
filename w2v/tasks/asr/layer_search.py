"""Which of an encoder's layers spell best: a tiny CTC probe on each, all trained at once."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from w2v.utils.heartbeat import heartbeat

Spoken = tuple[Tensor, str]  # standardised features [layers, T, C], and their text
_WIDTH = 64
_CONTEXT = 5  # frames
_UPDATES = 300
_LEARNING_RATE = 5e-3
_BATCH_FRAMES = 300
_HELD_OUT = 3  # one utterance in so many
_DROPOUT = 0.3


class _Probes(nn.Module):
    def __init__(self, layers: int, channels: int, letters: int) -> None:
        super().__init__()
        # Every layer's probe starts alike, so that luck favours none.
        first = torch.randn(channels, _WIDTH) * channels**-0.5
        self.first = nn.Parameter(first.repeat(layers, 1, 1))
        self.second = nn.Parameter(torch.zeros(layers, _CONTEXT * _WIDTH, letters))
        self.bias = nn.Parameter(torch.zeros(layers, 1, letters))

    def forward(self, x: Tensor, labels: Tensor) -> Tensor:
        """Each layer's summed CTC loss."""
        layers, frames, channels = x.shape
        if self.training:
            x = x * F.dropout(x.new_ones(channels), _DROPOUT)
        hidden = F.layer_norm((x @ self.first).relu(), (_WIDTH,))
        hidden = hidden * F.dropout(torch.ones_like(hidden[0]), _DROPOUT, self.training)
        padded = F.pad(hidden, (0, 0, _CONTEXT // 2, _CONTEXT // 2))
        windows = torch.cat([padded[:, i : i + frames] for i in range(_CONTEXT)], dim=2)
        scores = (windows @ self.second + self.bias).float().log_softmax(2).transpose(0, 1)
        lengths = torch.full((layers,), frames), torch.full((layers,), len(labels))
        targets = labels.expand(layers, -1)
        return F.ctc_loss(scores, targets, *lengths, reduction="none", zero_infinity=True)


def probe_losses(sample: list[Spoken], autocast: torch.autocast, updates: int = _UPDATES) -> Tensor:
    """[layers]: nats a letter, on utterances that the probes did not learn from."""
    letters = sorted({" ", *"".join(text for _, text in sample)})
    label_of = {letter: label for label, letter in enumerate(letters, 1)}
    layers, _, channels = sample[0][0].shape
    device = sample[0][0].device
    probes = _Probes(layers, channels, len(letters) + 1).to(device)
    optimizer = torch.optim.Adam(probes.parameters(), _LEARNING_RATE, (0.9, 0.98), fused=True)

    def losses(x: Tensor, text: str) -> Tensor:
        heartbeat()
        with autocast:
            return probes(x.float(), torch.tensor([label_of[c] for c in text], device=device))

    held = sample[::_HELD_OUT]
    batches = _batches([one for i, one in enumerate(sample) if i % _HELD_OUT] or held)
    for update in range(updates):
        optimizer.param_groups[0]["lr"] = _LEARNING_RATE * min(1, 2 - 2 * update / updates)
        x, text = next(batches)
        optimizer.zero_grad()
        (losses(x, text).sum() / len(text)).backward()
        optimizer.step()
    probes.eval()
    with torch.no_grad():
        total = torch.stack([losses(x, text) for x, text in held]).sum(0)
    return total.cpu() / sum(len(text) for _, text in held)


def best_layers(losses: Tensor) -> list[int]:
    """The best two neighbours: a pair's loss is steadier than one layer's."""
    first = int((losses[:-1] + losses[1:]).nan_to_num(torch.inf).argmin())
    return [first, first + 1]


def _batches(sample: list[Spoken]) -> Iterator[Spoken]:
    """Utterances end to end, which needs no padding."""
    batch: list[Spoken] = []
    while True:
        for row in torch.randperm(len(sample)).tolist():
            batch.append(sample[row])
            if sum(x.shape[1] for x, _ in batch) >= _BATCH_FRAMES:
                yield torch.cat([x for x, _ in batch], dim=1), " ".join(t for _, t in batch)
                batch = []
