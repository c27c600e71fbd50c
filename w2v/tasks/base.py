"""All that the trainer knows of an objective."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
from torch import Tensor, nn

from w2v.data.batch import Batch, Example
from w2v.data.utterance import Accept, Reject, Utterance
from w2v.models import Wav2Vec

Metrics = dict[str, Tensor]  # sums, with the same names and shapes for every batch


@dataclass
class Loss:
    sum: Tensor
    count: Tensor
    metrics: Metrics


class Task(nn.Module, ABC):
    """An objective. It owns its weights, with the reusable ones under `model`."""

    model: Wav2Vec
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

    def evaluate(self, batch: Batch) -> Metrics:
        """Validation's metrics. Override it to add what training does not need."""
        loss = self(batch, 0)
        return {"sum": loss.sum, "count": loss.count, **loss.metrics}

    def model_rate(self, update: int) -> float:
        """The learning rate of `model` over that of the other weights. 0 leaves it as it is."""
        return 1.0

    def after_update(self) -> None:
        """Override it to constrain weights after each optimiser step."""
