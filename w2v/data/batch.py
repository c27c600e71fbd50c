"""Examples, padded batches of them, and smaller batches when memory runs out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from w2v.data.utterance import Utterance
from w2v.ops.lengths import Lengths


@dataclass
class Example:
    utterance: Utterance
    audio: np.ndarray  # [samples], float32 at 16 kHz
    extras: dict[str, np.ndarray] = field(default_factory=dict)  # padded along axis 0 in a batch
    labels: Any = None  # whatever the task wants on the host
    clean: np.ndarray | None = None  # `audio` before any noise, room or speaker was added


@dataclass
class Batch:
    examples: Sequence[Example]  # the host's copy; rows past these are empty
    waveforms: Tensor  # [B, samples], zero on padding
    lengths: Lengths
    extras: dict[str, Tensor]
    before_corruption: Tensor | None = None  # None unless an example was corrupted

    @property
    def is_corrupted(self) -> bool:
        return self.before_corruption is not None

    @property
    def clean(self) -> Tensor:
        """`waveforms` without what augmentation added. Targets come from these."""
        return self.waveforms if self.before_corruption is None else self.before_corruption

    def extra(self, name: str, width: int) -> Tensor:
        """One of `extras`, padded to [B, width, ...]."""
        values = self.extras[name]
        return F.pad(values, (0, 0) * (values.ndim - 2) + (0, width - values.shape[1]))

    def map(self, move: Callable[[Tensor], Tensor]) -> "Batch":
        return Batch(
            self.examples,
            move(self.waveforms),
            replace(self.lengths, each=move(self.lengths.each)),
            {name: move(values) for name, values in self.extras.items()},
            None if self.before_corruption is None else move(self.before_corruption),
        )

    def to(self, device: torch.device | str) -> "Batch":
        return self.map(lambda tensor: tensor.to(device, non_blocking=True))


def collate(examples: Sequence[Example], standard_up_to: int | None = None) -> Batch:
    """Pad examples into a batch.

    With `standard_up_to`, the longest possible example, sizes are rounded up to a small set so
    that cuDNN's plans and compiled graphs are reused.
    """
    rows = len(examples) if standard_up_to is None else standard_size(len(examples))

    def pad(arrays: list[np.ndarray], width: int) -> Tensor:
        if rows == 1 and len(arrays[0]) == width:  # an hour's recording is not worth a copy
            return torch.from_numpy(np.ascontiguousarray(arrays[0]))[None]
        like = arrays[0] if arrays else np.empty(0, np.float32)
        padded = np.zeros((rows, width, *like.shape[1:]), like.dtype)
        for row, values in enumerate(arrays):
            padded[row, : len(values)] = values
        return torch.from_numpy(padded)

    lengths = [len(example.audio) for example in examples] + [0] * (rows - len(examples))
    samples = max(lengths, default=0)
    if standard_up_to is not None:
        samples = max(samples, min(standard_size(samples), standard_up_to))
    waveforms = pad([example.audio for example in examples], samples)
    extras = {}
    for name in examples[0].extras if examples else ():
        arrays = [example.extras[name] for example in examples]
        extras[name] = pad(arrays, max(map(len, arrays)))
    clean = None
    if any(example.clean is not None for example in examples):
        clean = pad([e.audio if e.clean is None else e.clean for e in examples], samples)
    return Batch(examples, waveforms, Lengths.of(lengths, waveforms), extras, clean)


def standard_size(size: int) -> int:
    """Round up to one of eight sizes per doubling, which adds at most an eighth."""
    step = 1 << max(0, size.bit_length() - 4)
    return -(-size // step) * step
