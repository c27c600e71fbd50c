"""Examples, padded batches of them, and smaller batches when memory runs out."""

import gc
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from w2v.data.utterance import Utterance
from w2v.errors import W2VError
from w2v.ops.lengths import Lengths
from w2v.utils.devices import is_out_of_memory
from w2v.utils.log import EVERY_RANK
from w2v.utils.settings import SAMPLE_RATE

logger = logging.getLogger(__name__)
_BETWEEN_RETRIES = 1_000  # successes, before a lack of memory is again retried at the same size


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


@dataclass
class LocalBatch:
    """The audio that one process works on at a time: in training, a rank's part of an update."""

    batches: list[Batch]
    rejects: list[tuple[Utterance, str]] = field(default_factory=list)  # with their reasons
    failed_samples: int = 0  # of the planned audio that was rejected

    @property
    def examples(self) -> list[Example]:
        return [example for batch in self.batches for example in batch.examples]

    def named_rejects(self) -> list[tuple[str, str]]:
        return [(utterance.where, reason) for utterance, reason in self.rejects]


def group_by_size(lengths: Sequence[int], max_samples: int) -> list[list[int]]:
    """Positions in groups of like length, longest first, each within `max_samples` or alone."""
    groups: list[list[int]] = []
    for position in sorted(range(len(lengths)), key=lambda position: -lengths[position]):
        if groups and (len(groups[-1]) + 1) * lengths[groups[-1][0]] <= max_samples:
            groups[-1].append(position)
        else:
            groups.append([position])
    return groups


def _size(batch: Batch) -> int:
    return len(batch.examples) * max(len(example.audio) for example in batch.examples)


class Attempt:
    """A `with` block that swallows a lack of memory, so that its activations can be freed."""

    out_of_memory = ""  # the error's first line

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if error is not None and is_out_of_memory(error):
            self.out_of_memory = f"{type(error).__name__}: {error}".splitlines()[0]
        return bool(self.out_of_memory)


@dataclass
class Batcher:
    max_samples: int  # in a micro-batch, padding included; lowered for good when memory runs out
    standard_up_to: int | None = None  # see `collate`
    pin_memory_for: torch.device | None = None
    chunks_long_audio: bool = False  # the work cuts up an example that is over `max_samples`
    who: str = "w2v"  # for the messages
    advice: str = "Use a device with more memory."
    _successes: int = field(default=_BETWEEN_RETRIES, init=False)  # since the last retry

    def micro_batches(self, examples: Sequence[Example]) -> list[Batch]:
        """Group the examples by length, and pad each group into a batch."""
        groups = group_by_size([len(example.audio) for example in examples], self.max_samples)
        batches = [collate([examples[i] for i in group], self.standard_up_to) for group in groups]
        if self.pin_memory_for:
            return [batch.map(torch.Tensor.pin_memory) for batch in batches]
        return batches

    def attempts(self, local: LocalBatch) -> Iterator[Attempt]:
        """Repeat a block of work, on ever smaller `local.batches`, until it fits in memory:

        for attempt in batcher.attempts(local):
            with attempt:
                result = work(local.batches)
        """
        divisible = (batch for batch in local.batches if len(batch.examples) > 1)
        # Batches that were read ahead may be over a limit that has fallen since.
        if any(_size(batch) > self.max_samples for batch in divisible):
            local.batches = self.micro_batches(local.examples)
        while True:
            attempt = Attempt()
            yield attempt
            if not attempt.out_of_memory:
                self._successes += 1
                return
            # The memory may only be fragmented, and a smaller size would slow every later update.
            if self._successes >= _BETWEEN_RETRIES:
                self._successes = 0
                logger.info(f"Out of memory: {self.who} retries once as it is.", extra=EVERY_RANK)
            else:
                self._shrink(local, attempt.out_of_memory)
            gc.collect()
            torch.cuda.empty_cache()
            local.batches = self.micro_batches(local.examples)

    def _shrink(self, local: LocalBatch, cause: str) -> None:
        sizes = [batch.waveforms.numel() for batch in local.batches if len(batch.examples) > 1]
        longest = max(local.examples, key=lambda example: len(example.audio))
        if self.chunks_long_audio and len(longest.audio) <= self.max_samples:
            sizes.append(len(longest.audio))
        if not sizes:
            raise W2VError(
                f"Out of memory: {self.who} cannot take even one utterance at a time, such as "
                f"{len(longest.audio) / SAMPLE_RATE:.1f} s of {longest.utterance.where}. "
                f"{self.advice} ({cause})"
            )
        self.max_samples = min(self.max_samples, max(sizes) // 2)
        seconds = self.max_samples / SAMPLE_RATE
        logger.info(
            f"Out of memory: {self.who} retries, {seconds:.1f} s at a time.", extra=EVERY_RANK
        )
