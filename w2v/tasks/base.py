"""All that the trainer knows of an objective."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor, nn

from w2v.data.batch import Batch, Example, collate
from w2v.data.utterance import Accept, Reject, Utterance
from w2v.models.base import Encoder

Metrics = dict[str, Tensor]  # sums, with the same names and shapes for every batch
Vocabulary = dict[str, Any]  # what a task takes from the transcripts, as plain values


@dataclass
class Loss:
    sum: Tensor
    count: Tensor
    metrics: Metrics


class Task(nn.Module, ABC):
    """An objective. It owns its weights, with the reusable ones under `model`."""

    model: Encoder
    # False promises that `admit` looks only at the length, so a huge corpus asks once per length.
    reads_text = False

    @abstractmethod
    def admit(self, utterance: Utterance, samples: int) -> Accept | Reject:
        """Whether this much audio gives a loss term. Asked of the header, then of the samples."""

    @abstractmethod
    def prepare(self, utterance: Utterance, audio: np.ndarray, rng: np.random.Generator) -> Example:
        """Runs in a loader worker: draws negatives, masks or labels, from `rng` alone."""

    @abstractmethod
    def forward(self, batch: Batch, update: int) -> Loss:
        """Defined and differentiable for every batch, the empty one too. Reads no tensor value."""

    @abstractmethod
    def summarise(self, sums: dict[str, np.ndarray]) -> dict[str, float]:
        """Log values from summed metrics, `sum` and `count` among them. One must be `loss`."""

    def build_vocabulary(self, utterances: Iterable[Utterance]) -> Vocabulary:
        """For a task that reads text: run once, on rank 0. Checkpoints keep the result."""
        return {}

    def set_vocabulary(self, vocabulary: Vocabulary) -> None:
        """Build what depends on the vocabulary. Run on every rank, before `admit`."""

    def evaluate(self, batch: Batch, update: int = 0) -> Metrics:
        """Validation's metrics. Override it to add what training does not need."""
        loss = self(batch, update)
        return {"sum": loss.sum, "count": loss.count, **loss.metrics}

    def take_samples(self) -> list[dict[str, str]]:
        """A few outputs of the validation that just ended, for people to read."""
        return []

    def model_rate(self, update: int) -> float:
        """The learning rate of `model` over that of the other weights. 0 leaves it as it is."""
        return 1.0

    def after_update(self) -> None:
        """Override it to constrain weights after each optimiser step."""

    def dummy_batch(self, empty: Batch) -> Batch:
        """One example without audio, for a `forward` whose kernels refuse a batch of no rows."""
        silence = np.empty(0, np.float32)
        example = self.prepare(Utterance("", ""), silence, np.random.default_rng(0))
        return collate([example]).to(empty.waveforms.device)


def too_short(samples: int, needed: int, needer: str = "the model") -> Reject:
    return Reject(f"too short: {samples} samples at 16 kHz, and {needer} needs {needed}")
