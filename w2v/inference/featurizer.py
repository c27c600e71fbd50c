"""Frozen features for the utterances of an index, in batches of like length."""

from collections.abc import Generator, Iterator
from dataclasses import dataclass

import numpy as np
import torch

from w2v.data.audio.read import read_or_reject
from w2v.data.batch import Example, collate, split_by_size
from w2v.data.index import CorpusIndex
from w2v.data.utterance import Reject, Utterance
from w2v.data.workers import WorkerPool
from w2v.inference.windows import WHOLE_SAMPLES, windowed_layer
from w2v.models import Wav2Vec
from w2v.models.asr.recogniser import LOGITS, Recogniser
from w2v.models.base import Encoder
from w2v.models.wav2vec.long_audio import long_layer
from w2v.ops.conv import Kernels, reusing
from w2v.utils.devices import autocast, is_out_of_memory, recycled_memory
from w2v.utils.heartbeat import heartbeat
from w2v.utils.settings import SAMPLE_RATE

_READ_TIMEOUT = 60.0


@dataclass
class Featurizer:
    model: Encoder
    layer: str
    precision: str = "fp32"
    batch_seconds: float = 60.0

    def __post_init__(self) -> None:
        self.geometry, self.device = self.model.layer_geometry(self.layer), self.model.device
        self.batch_samples = round(self.batch_seconds * SAMPLE_RATE)
        self._kernels: Kernels = {}
        if isinstance(self.model, Recogniser) and self.layer != LOGITS:
            self.model = self.model.encoder

    def __call__(self, examples: list[Example]) -> Iterator[tuple[Example, np.ndarray]]:
        """Each example with its [frames, channels] features."""
        long = [[example] for example in examples if self._is_long(example)]
        whole = [example for example in examples if not self._is_long(example)]
        for group in long + split_by_size(whole, self.batch_samples):
            try:
                features = self._compute(group)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error) or self.batch_samples < SAMPLE_RATE:
                    raise
                features = None
            if features is None:  # outside the handler, whose traceback holds the activations
                self.batch_samples //= 2
                yield from self(group)
            else:
                yield from zip(group, features, strict=True)
            heartbeat()

    def _is_long(self, example: Example) -> bool:
        """Windows change the result, so where they begin cannot depend on the batch size."""
        exact = isinstance(self.model, Wav2Vec)
        return len(example.audio) > (self.batch_samples if exact else WHOLE_SAMPLES)

    @torch.no_grad()
    def _compute(self, group: list[Example]) -> list[np.ndarray]:
        with autocast(self.device, self.precision):
            if self._is_long(group[0]):
                self._kernels.clear()  # a long recording needs the memory
                audio = torch.from_numpy(group[0].audio).to(self.device)
                if isinstance(self.model, Wav2Vec):
                    values = long_layer(self.model, self.layer, audio)[None]
                else:
                    values = windowed_layer(self.model, self.layer, audio)[None]
            else:
                batch = collate(group).to(self.device)
                with reusing(self._kernels), recycled_memory():
                    values = self.model.layer(self.layer, batch.waveforms, batch.lengths)[0]
        rows = (values.float() if values.is_floating_point() else values).cpu().numpy()
        return [rows[i, : self.geometry.frames(len(e.audio))] for i, e in enumerate(group)]


def read_groups(
    index: CorpusIndex, rows: np.ndarray, group_samples: int, min_samples: int, workers: int
) -> Generator[tuple[list[Example], list[tuple[Utterance, str]]], None, None]:
    """Decoded audio about a batch at a time, with the rejects met on the way.

    A clip under `min_samples` is padded with zeros.
    """
    rows = rows[np.argsort(index.samples[rows], kind="stable")]
    long = index.samples[rows] > group_samples
    examples: list[Example] = []
    rejects: list[tuple[Utterance, str]] = []
    with WorkerPool(read_or_reject, workers, _READ_TIMEOUT) as pool:
        # Long recordings are not read ahead, which would multiply the memory.
        for run in [rows[~long], *rows[long, None]]:
            for utterance, audio in pool.map((index[row] for row in run), ahead=32):
                if isinstance(audio, Reject):
                    rejects.append((utterance, audio.reason))
                    continue
                short = min_samples - len(audio)
                example = Example(utterance, np.pad(audio, (0, short)) if short > 0 else audio)
                if (len(examples) + 1) * len(example.audio) > group_samples and examples:
                    yield examples, rejects
                    examples, rejects = [], []
                examples.append(example)
            yield examples, rejects
            examples, rejects = [], []
