"""Reading a corpus in batches of like length, and taking those through a frozen model."""

import contextlib
import itertools
import logging
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from w2v.data.audio.row_groups import LANES
from w2v.data.batch import Batch, Batcher, Example, LocalBatch, collate, group_by_size
from w2v.data.index import UNUSABLE, CorpusIndex
from w2v.data.loader import Loader, LoaderConfig
from w2v.data.plan import Piece
from w2v.data.sources.config import SourceConfig
from w2v.data.utterance import Accept, Reject, Utterance
from w2v.errors import require
from w2v.models.base import Encoder
from w2v.models.windows import WHOLE_SAMPLES, windowed_layers
from w2v.ops.cpu.int8 import use_int8
from w2v.ops.cpu.products import Kernels, reusing
from w2v.ops.cpu.tuning import recycled_memory
from w2v.utils.devices import DEVICES, DTYPES, autocast, capability_of, pick_device, pick_precision
from w2v.utils.process import RankInfo, heartbeat
from w2v.utils.settings import (
    MOST_WORKERS,
    SAMPLE_RATE,
    CommandConfig,
    check_choice,
    check_limit,
    check_range,
    free_setting,
    setting,
)

logger = logging.getLogger(__name__)

PRECISIONS = (*DTYPES, "int8")
BATCH_SECONDS = 60.0
_VALUES_A_PASS = 1 << 28  # of a long recording's layers: 1 GiB

Found = tuple[Example, str, np.ndarray]  # a layer's name, and its [frames, channels] features
Result = TypeVar("Result")


@dataclass
class InferenceConfig(CommandConfig, SourceConfig):
    """How a frozen model is run."""

    device: str = free_setting("auto", "auto, cpu or cuda")
    precision: str = setting("fp32", "fp32, bf16, fp16, or int8 on a CPU")
    batch_seconds: float | None = free_setting(
        BATCH_SECONDS, "audio in one forward pass; it halves if memory runs out"
    )
    workers: int = free_setting(2, "processes that read audio")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("", self, "precision", PRECISIONS)
        check_choice("", self, "device", DEVICES)
        check_range("", self, "batch_seconds", above=0, below=1e6)
        check_range("", self, "workers", at_least=0)
        check_limit("", self, "workers", MOST_WORKERS)

    def pick_device(self) -> torch.device:
        """Under torchrun, each rank takes its own GPU."""
        return pick_device(self.device, RankInfo.current().local_rank)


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


class BatchReader:
    """Reads whole utterances. One with under `fewest_samples` is padded with zeros."""

    def __init__(self, batcher: Batcher, fewest_samples: int = 0) -> None:
        self.batcher = batcher
        self.fewest_samples = fewest_samples

    def admit(self, utterance: Utterance, samples: int) -> Accept:
        return Accept(1, croppable=False)

    def prepare(self, utterance: Utterance, audio: np.ndarray, rng: object = None) -> Example:
        lacking = self.fewest_samples - len(audio)
        return Example(utterance, np.pad(audio, (0, lacking)) if lacking > 0 else audio)

    def batches(self, index: CorpusIndex, rows: np.ndarray) -> Iterator[list[np.ndarray]]:
        """For each window of a few Parquet row groups, the rows of its batches, shortest first.

        Given the rows of some of these batches, it makes the same batches again.
        """
        windows = index.groups(rows) // LANES
        order = np.argsort(windows, kind="stable")
        edges = np.flatnonzero(np.diff(windows[order])) + 1
        for window in np.split(rows[order], edges):
            groups = group_by_size(index.samples[window].tolist(), self.batcher.max_samples)
            yield [window[group] for group in reversed(groups)]

    def read(
        self, index: CorpusIndex, rows: np.ndarray, workers: int
    ) -> Generator[LocalBatch, None, None]:
        with contextlib.closing(self._read(index, rows, workers)) as batches:
            yield from (local for _, local in batches)

    def map(
        self,
        compute: Callable[[LocalBatch], Iterable[tuple[Example, Result | Reject]]],
        index: CorpusIndex,
        rows: np.ndarray,
        workers: int,
    ) -> Generator[tuple[int, Result | Reject], None, None]:
        """Each row's number, in any order, with what `compute` makes of it or why it is unread."""
        is_usable = index.samples[rows] != UNUSABLE
        for row in rows[~is_usable].tolist():
            yield row, Reject(str(index[row].problem))
        with contextlib.closing(self._read(index, rows[is_usable], workers)) as batches:
            for pieces, local in batches:
                rows_of = defaultdict(list)  # a corpus may list one utterance twice
                for piece in pieces:
                    rows_of[piece.utterance].append(piece.row)
                for utterance, reason in local.rejects:
                    yield from ((row, Reject(reason)) for row in rows_of[utterance])
                for example, result in compute(local):
                    yield from ((row, result) for row in rows_of[example.utterance])

    def _read(
        self, index: CorpusIndex, rows: np.ndarray, workers: int
    ) -> Generator[tuple[list[Piece], LocalBatch], None, None]:
        def pieces_of(batch: np.ndarray) -> list[Piece]:
            return [Piece.of(index, row, None, (0,)) for row in batch]

        def read_ahead(batches: list[np.ndarray]) -> Iterator[tuple[list[Piece], LocalBatch]]:
            planned, submitted = itertools.tee(map(pieces_of, batches))
            return zip(planned, loader.local_batches(submitted), strict=True)

        with contextlib.closing(Loader(self, LoaderConfig(), workers, self.batcher)) as loader:
            for batches in self.batches(index, rows):
                limit = self.batcher.max_samples
                fitting = sum(index.samples[batch].max() <= limit for batch in batches)
                yield from read_ahead(batches[:fitting])
                # Reading long recordings ahead would multiply the memory that they need.
                for batch in batches[fitting:]:
                    yield from read_ahead([batch])


class Featurizer(BatchReader):
    def __init__(
        self,
        model: Encoder,
        layers: str | Sequence[str],
        precision: str = "fp32",
        batch_seconds: float | None = None,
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
        self._kernels: Kernels = {}
        samples = round((batch_seconds or BATCH_SECONDS) * SAMPLE_RATE)
        batcher = Batcher(samples, chunks_long_audio=all(self._exact.values()))
        super().__init__(batcher, self.geometry.receptive_field)

    def __call__(self, local: LocalBatch) -> list[tuple[Example, np.ndarray]]:
        """Each example with its [frames, channels] features of the deepest layer."""
        return [(example, x) for example, _, x in self.of_layers(local, [self.layer])]

    def of_layers(self, local: LocalBatch, names: Sequence[str]) -> Iterator[Found]:
        for layers in self._passes(local, names):
            for attempt in self.batcher.attempts(local):
                with attempt, torch.no_grad(), autocast(self.device, self.precision):
                    results = [x for batch in local.batches for x in self._compute(batch, layers)]
            yield from results
            results.clear()

    def one(self, example: Example, name: str | None = None) -> np.ndarray:
        example = self.prepare(example.utterance, example.audio)
        return next(
            self.of_layers(LocalBatch(self.batcher.micro_batches([example])), [name or self.layer])
        )[2]

    def _passes(self, local: LocalBatch, names: Sequence[str]) -> Iterator[list[str]]:
        """The layers take one pass, unless a recording is so long that they would not fit."""
        samples = max((len(example.audio) for example in local.examples), default=0)
        widths = self.model.layer_widths()
        sizes = [widths[name] * self.model.layer_geometry(name).frames(samples) for name in names]
        at_once = max(1, _VALUES_A_PASS // max(1, *sizes))
        # Long audio gives some layers exactly and others in windows, and those cannot share a pass.
        is_long = samples > min(WHOLE_SAMPLES, self.batcher.max_samples)
        for _, group in itertools.groupby(names, lambda name: is_long and self._exact[name]):
            alike = list(group)
            yield from (alike[start : start + at_once] for start in range(0, len(alike), at_once))

    def _compute(self, batch: Batch, names: Sequence[str]) -> list[Found]:
        # Windows change the result, so where they begin cannot depend on the batch size.
        longest_whole = self.batcher.max_samples if self._exact[names[-1]] else WHOLE_SAMPLES
        long = [example for example in batch.examples if len(example.audio) > longest_whole]
        whole = [example for example in batch.examples if len(example.audio) <= longest_whole]
        results = [(e, name, _to_numpy(x)) for e in long for name, x in self._in_parts(e, names)]
        if whole:
            batch = (collate(whole) if long else batch).to(self.device)
            with reusing(self._kernels), recycled_memory():
                layers = self.model.layers(names, batch.waveforms, batch.lengths)
            for name, rows in layers.items():
                frames = self.model.layer_geometry(name).frames
                pairs = zip(whole, _to_numpy(rows), strict=True)
                results += [(e, name, row[: frames(len(e.audio))]) for e, row in pairs]
        heartbeat()
        return results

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
