"""Cutting examples into micro-batches, and into smaller ones when memory runs out."""

import gc
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch

from w2v.data.batch import Batch, Example, collate
from w2v.data.utterance import Utterance
from w2v.errors import W2VError
from w2v.utils.devices import is_out_of_memory
from w2v.utils.log import EVERY_RANK
from w2v.utils.settings import SAMPLE_RATE

logger = logging.getLogger(__name__)

_BETWEEN_RETRIES = 1_000  # successes, before a lack of memory is again retried at the same size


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

    def __call__(self, examples: Sequence[Example]) -> list[Batch]:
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
        if any(_size(batch) > self.max_samples for batch in divisible):
            local.batches = self(local.examples)  # they were read ahead, before the limit fell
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
            local.batches = self(local.examples)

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
