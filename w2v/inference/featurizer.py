"""Frozen features for the utterances of an index, in batches of like length."""

import contextlib
import itertools
import logging
from collections.abc import Generator, Iterator, Sequence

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
from w2v.errors import require
from w2v.models.base import Encoder
from w2v.models.windows import WHOLE_SAMPLES, windowed_layers
from w2v.ops.cpu.int8 import use_int8
from w2v.ops.cpu.products import Kernels, reusing
from w2v.ops.cpu.tuning import recycled_memory
from w2v.utils.devices import DTYPES, autocast, capability_of, pick_precision
from w2v.utils.heartbeat import heartbeat
from w2v.utils.settings import SAMPLE_RATE

logger = logging.getLogger(__name__)

PRECISIONS = (*DTYPES, "int8")
_VALUES_A_PASS = 1 << 28  # of a long recording's layers: 1 GiB

Found = tuple[Example, str, np.ndarray]  # a layer's name, and its [frames, channels] features


def apply_precision(model: Encoder, wanted: str) -> str:
    """int8 changes the model in place. Returns the precision for autocast."""
    if wanted != "int8":
        return pick_precision(wanted, capability_of(model.device))
    require(
        model.device.type == "cpu",
        "precision=int8 is for a CPU. On a GPU, use precision=bf16 or fp16.",
    )
    if not use_int8(model):
        logger.info("precision=int8 changes nothing: this model has no wide layer.")
    return "fp32"


class Featurizer:
    def __init__(
        self,
        model: Encoder,
        layers: str | Sequence[str],
        precision: str = "fp32",
        batch_seconds: float = 60.0,
    ) -> None:
        """`layer` and `geometry` are those of the deepest of the layers."""
        wanted = model.check_layers([layers] if isinstance(layers, str) else layers)
        self.layers = [name for name in model.layer_names() if name in wanted]
        self.layer = self.layers[-1]
        self.model = model.part_with(self.layer)
        self.precision = precision
        self.geometry = self.model.layer_geometry(self.layer)
        self.device = model.device
        self._exact = {name: model.part_with(name).is_exact_in_chunks(name) for name in self.layers}
        samples = round(batch_seconds * SAMPLE_RATE)
        self.batcher = Batcher(samples, chunks_long_audio=all(self._exact.values()))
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
        """Each example with its [frames, channels] features of the deepest layer."""
        return [(example, x) for example, _, x in self.of_layers(local, [self.layer])]

    def of_layers(self, local: LocalBatch, names: Sequence[str]) -> Iterator[Found]:
        """In one pass, unless a recording is so long that they would not fit in memory together."""
        samples = max((len(example.audio) for example in local.examples), default=0)
        widths = self.model.layer_widths()
        sizes = [widths[name] * self.model.layer_geometry(name).frames(samples) for name in names]
        at_once = max(1, _VALUES_A_PASS // max(1, *sizes))
        # Long audio gives some layers exactly and others in windows, whatever else is wanted.
        is_long = samples > min(WHOLE_SAMPLES, self.batcher.max_samples)
        kinds = (
            list(own) for _, own in itertools.groupby(names, lambda n: is_long and self._exact[n])
        )
        for part in (own[at : at + at_once] for own in kinds for at in range(0, len(own), at_once)):
            for attempt in self.batcher.attempts(local):
                with attempt, torch.no_grad(), autocast(self.device, self.precision):
                    found = [own for batch in local.batches for own in self._compute(batch, part)]
            yield from found
            found.clear()

    def one(self, example: Example, name: str | None = None) -> np.ndarray:
        example = self.prepare(example.utterance, example.audio)
        return next(self.of_layers(LocalBatch(self.batcher([example])), [name or self.layer]))[2]

    def _compute(self, batch: Batch, names: Sequence[str]) -> list[Found]:
        # Windows change the result, so where they begin cannot depend on the batch size.
        longest_whole = self.batcher.max_samples if self._exact[names[-1]] else WHOLE_SAMPLES
        long = [example for example in batch.examples if len(example.audio) > longest_whole]
        whole = [example for example in batch.examples if len(example.audio) <= longest_whole]
        found = [(e, name, _to_numpy(x)) for e in long for name, x in self._in_parts(e, names)]
        if whole:
            batch = (collate(whole) if long else batch).to(self.device)
            with reusing(self._kernels), recycled_memory():
                layers = self.model.layers(names, batch.waveforms, batch.lengths)
            for name, rows in layers.items():
                frames = self.model.layer_geometry(name).frames
                pairs = zip(whole, _to_numpy(rows), strict=True)
                found += [(e, name, row[: frames(len(e.audio))]) for e, row in pairs]
        heartbeat()
        return found

    def _in_parts(self, example: Example, names: Sequence[str]) -> Iterator[tuple[str, Tensor]]:
        self._kernels.clear()  # a long recording needs the memory
        audio = torch.from_numpy(example.audio).to(self.device)
        if self._exact[names[-1]]:
            yield from ((n, self.model.part_with(n).layer_in_chunks(n, audio)) for n in names)
            return
        for _, alike in itertools.groupby(names, self.model.layer_geometry):
            yield from windowed_layers(self.model, list(alike), audio).items()


def _to_numpy(x: Tensor) -> np.ndarray:
    return (x.float() if x.is_floating_point() else x).cpu().numpy()
