"""Turning a plan into micro-batches, a few updates ahead of the trainer."""

import functools
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch

from w2v.data.audio.read import read_or_reject
from w2v.data.batch import Batch, Example, collate, split_by_size
from w2v.data.plan import Piece
from w2v.data.selection import UtteranceFilter
from w2v.data.utterance import Reject, Utterance, kind_of
from w2v.data.workers import TIMED_OUT, WorkerPool
from w2v.utils.settings import check_range


@dataclass
class LoaderConfig:
    crop_seconds: float = 9.375  # longer audio is cropped at random
    workers: int | None = None  # per rank; None: 1 beside a CPU, up to 6 beside a GPU
    prefetch: int = 2  # updates read ahead
    timeout_seconds: float = 60.0  # for a read that makes no progress
    max_rejected_share: float = 0.25  # of the audio; above it the run stops

    def __post_init__(self) -> None:
        check_range("loader", self, "crop_seconds timeout_seconds", above=0, below=1e6)
        check_range("loader", self, "workers prefetch max_rejected_share", at_least=0)


class Preparer(UtteranceFilter, Protocol):
    def prepare(
        self, utterance: Utterance, audio: np.ndarray, rng: np.random.Generator
    ) -> Example: ...


@dataclass
class LocalBatch:
    """One rank's part of one update."""

    batches: list[Batch]
    rejects: list[tuple[str, str]]  # where, reason
    failed_samples: int  # planned, but rejected

    @property
    def examples(self) -> list[Example]:
        return [example for batch in self.batches for example in batch.examples]


def read_piece(task: Preparer, piece: Piece) -> Example | Reject:
    rng = np.random.default_rng(piece.seed)
    start = int(rng.random() * (piece.samples - (piece.crop or piece.samples) + 1))
    audio = read_or_reject(piece.utterance, piece.crop, start)
    if isinstance(audio, Reject):
        return audio
    verdict = task.admit(piece.utterance, len(audio))
    return verdict if isinstance(verdict, Reject) else task.prepare(piece.utterance, audio, rng)


class Loader:
    def __init__(
        self,
        task: Preparer,
        config: LoaderConfig,
        workers: int,
        micro_batch_samples: int,
        standard_up_to: int | None = None,
        pin_memory_for: torch.device | None = None,
    ) -> None:
        self.micro_batch_samples = micro_batch_samples  # the trainer lowers it when out of memory
        self._prefetch, self._standard_up_to = config.prefetch, standard_up_to
        self._gpu = pin_memory_for
        self._pool = WorkerPool(
            functools.partial(read_piece, task), workers, config.timeout_seconds
        )
        self._collator = ThreadPoolExecutor(1, "w2v-collate", initializer=self._start_collator)
        self._hanging: dict[str, Reject] = {}  # not worth two more timeouts in every epoch

    def local_batches(self, planned: Iterable[list[Piece]]) -> Iterator[LocalBatch]:
        pending: deque[Future[LocalBatch]] = deque()
        for pieces in planned:
            reads = [self._hanging.get(p.utterance.path) or self._pool.submit(p) for p in pieces]
            pending.append(self._collator.submit(self._gather, pieces, reads))
            if len(pending) > self._prefetch:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()

    def micro_batches(self, examples: list[Example]) -> list[Batch]:
        groups = split_by_size(examples, self.micro_batch_samples)
        batches = [collate(group, self._standard_up_to) for group in groups]
        return [batch.map(torch.Tensor.pin_memory) for batch in batches] if self._gpu else batches

    def close(self) -> None:
        self._pool.close()
        self._collator.shutdown(cancel_futures=True)

    def _start_collator(self) -> None:
        if self._gpu:  # the current device is per thread, and pinning on GPU 0 would claim it
            torch.cuda.set_device(self._gpu)

    def _gather(
        self, pieces: list[Piece], reads: list["Future[Example | Reject] | Reject"]
    ) -> LocalBatch:
        examples, rejects, failed_samples = [], [], 0
        for piece, read in zip(pieces, reads, strict=True):
            result = read if isinstance(read, Reject) else read.result()
            if isinstance(result, Example):
                examples.append(result)
                continue
            rejects.append((piece.utterance.where, result.reason))
            failed_samples += piece.crop or piece.samples
            if kind_of(result.reason) == TIMED_OUT:
                self._hanging[piece.utterance.path] = result
        return LocalBatch(self.micro_batches(examples), rejects, failed_samples)
