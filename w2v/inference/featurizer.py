"""Frozen features for the utterances of an index, in batches of like length."""

import contextlib
from collections.abc import Generator, Iterator

import numpy as np
import torch
from torch import Tensor

from w2v.data.audio.row_groups import LANES
from w2v.data.batch import Batch, Example, collate
from w2v.data.batcher import Batcher, LocalBatch, group_by_size
from w2v.data.index import CorpusIndex
from w2v.data.loader import Loader, LoaderConfig
from w2v.data.piece import Piece
from w2v.data.utterance import Accept, Utterance
from w2v.inference.windows import WHOLE_SAMPLES, windowed_layer
from w2v.models.base import Encoder
from w2v.ops.cpu.products import Kernels, reusing
from w2v.ops.cpu.tuning import recycled_memory
from w2v.utils.devices import autocast
from w2v.utils.heartbeat import heartbeat
from w2v.utils.settings import SAMPLE_RATE


class Featurizer:
    def __init__(
        self, model: Encoder, layer: str, precision: str = "fp32", batch_seconds: float = 60.0
    ) -> None:
        model.check_layers([layer])
        self.model = model.part_with(layer)
        self.layer = layer
        self.precision = precision
        self.geometry = self.model.layer_geometry(layer)
        self.device = model.device
        self._exact = self.model.is_exact_in_chunks(layer)
        self.batcher = Batcher(round(batch_seconds * SAMPLE_RATE), chunks_long_audio=self._exact)
        self._kernels: Kernels = {}

    def read(
        self, index: CorpusIndex, rows: np.ndarray, workers: int
    ) -> Generator[LocalBatch, None, None]:
        """The rows' audio about a batch at a time, shortest first within a few row groups."""
        windows = index.groups(rows) // LANES
        order = np.argsort(windows, kind="stable")
        with contextlib.closing(Loader(self, LoaderConfig(), workers, self.batcher)) as loader:
            for window in np.split(rows[order], np.flatnonzero(np.diff(windows[order])) + 1):
                yield from self._read_window(loader, index, window)

    def _read_window(
        self, loader: Loader, index: CorpusIndex, rows: np.ndarray
    ) -> Iterator[LocalBatch]:
        def pieces(group: list[int]) -> list[Piece]:
            return [Piece.of(index, row, None, (0,)) for row in rows[group]]

        lengths = index.samples[rows].tolist()
        limit = self.batcher.max_samples
        groups = group_by_size(lengths, limit)[::-1]
        yield from loader.local_batches(pieces(g) for g in groups if lengths[g[0]] <= limit)
        # Long recordings are not read ahead, which would multiply the memory.
        for group in (group for group in groups if lengths[group[0]] > limit):
            yield from loader.local_batches([pieces(group)])

    def admit(self, utterance: Utterance, samples: int) -> Accept:
        return Accept(1, croppable=False)

    def prepare(self, utterance: Utterance, audio: np.ndarray, rng: object = None) -> Example:
        """A clip too short for one frame is padded with zeros."""
        short = self.geometry.receptive_field - len(audio)
        return Example(utterance, np.pad(audio, (0, short)) if short > 0 else audio)

    def __call__(self, local: LocalBatch) -> list[tuple[Example, np.ndarray]]:
        """Each example with its [frames, channels] features."""
        for attempt in self.batcher.attempts(local):
            with attempt, torch.no_grad(), autocast(self.device, self.precision):
                found = [pair for batch in local.batches for pair in self._compute(batch)]
        return found

    def one(self, example: Example) -> np.ndarray:
        example = self.prepare(example.utterance, example.audio)
        return self(LocalBatch(self.batcher([example])))[0][1]

    def _compute(self, batch: Batch) -> list[tuple[Example, np.ndarray]]:
        # Windows change the result, so where they begin cannot depend on the batch size.
        longest_whole = self.batcher.max_samples if self._exact else WHOLE_SAMPLES
        long = [example for example in batch.examples if len(example.audio) > longest_whole]
        whole = [example for example in batch.examples if len(example.audio) <= longest_whole]
        found = [(example, _to_numpy(self._in_parts(example))) for example in long]
        if whole:
            batch = (collate(whole) if long else batch).to(self.device)
            with reusing(self._kernels), recycled_memory():
                rows = _to_numpy(self.model.layer(self.layer, batch.waveforms, batch.lengths)[0])
            for example, row in zip(whole, rows, strict=True):
                found.append((example, row[: self.geometry.frames(len(example.audio))]))
        heartbeat()
        return found

    def _in_parts(self, example: Example) -> Tensor:
        self._kernels.clear()  # a long recording needs the memory
        audio = torch.from_numpy(example.audio).to(self.device)
        if self._exact:
            return self.model.layer_in_chunks(self.layer, audio)
        return windowed_layer(self.model, self.layer, audio)


def _to_numpy(x: Tensor) -> np.ndarray:
    return (x.float() if x.is_floating_point() else x).cpu().numpy()
