"""Reading a plan's audio in worker processes, a few updates ahead of its use.

`Loader` deals each update's pieces to workers. There `read_piece` makes an `Example` of each, and
back in this process `Batcher.micro_batches` pads the examples into batches.
"""

import time
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Protocol

import numpy as np
import torch

from w2v.data.audio.read import read_or_reject
from w2v.data.batch import Batcher, Example, LocalBatch
from w2v.data.plan import CROP_DRAWS, Piece
from w2v.data.utterance import Accept, Reject, Utterance, kind_of
from w2v.data.workers import TIMED_OUT, WorkerPool
from w2v.utils.settings import (
    MOST_WORKERS,
    SAMPLE_RATE,
    Settings,
    check_limit,
    check_range,
    free_setting,
    setting,
)

if TYPE_CHECKING:  # the augmenter reads its noise with `read_crop`, so it imports this module
    from w2v.data.augment import Augmenter

_MOST_SAMPLES_AHEAD = 3600 * SAMPLE_RATE  # 230 MB; one rank's update may hold many minutes
_FIRST_REST = 4  # timeouts for which a stalled file is left alone; it doubles at each stall

# An update's reads. Each has some pieces' places in the update, and their results to come. A piece
# whose file has stalled is not read, and has its Reject at once.
_Reads = list[tuple[list[int], "Future[list[Example | Reject]] | Reject"]]


@dataclass
class LoaderConfig(Settings):
    crop_seconds: float = setting(9.375, "longer audio is cropped at random")
    workers: int | None = free_setting(
        None, "readers a rank; null: 1 beside a CPU, up to 6 beside a GPU; 4 and 16 for URLs"
    )
    prefetch: int | None = free_setting(
        None, "updates read ahead; null: 2, or 12 beside a GPU, or as many as hold an hour of audio"
    )
    timeout_seconds: float = free_setting(
        60.0, "a read that makes no progress this long is retried"
    )
    max_rejected_share: float = free_setting(0.25, "the run stops if more of the audio is rejected")

    def __post_init__(self) -> None:
        check_range("loader", self, "crop_seconds timeout_seconds", above=0, below=1e6)
        check_range("loader", self, "workers prefetch max_rejected_share", at_least=0)
        check_limit("loader", self, "workers", MOST_WORKERS)
        check_limit("loader", self, "prefetch", 1_000)


class Preparer(Protocol):
    """The part of a task that runs in the workers."""

    def admit(self, utterance: Utterance, samples: int) -> Accept | Reject: ...

    def prepare(
        self, utterance: Utterance, audio: np.ndarray, rng: np.random.Generator
    ) -> Example | Reject: ...


@dataclass
class _Stall:
    reject: Reject
    rest: float  # seconds
    until: float  # by the monotonic clock


class Loader:
    def __init__(
        self,
        task: Preparer,
        config: LoaderConfig,
        workers: int,
        batcher: Batcher,
        stride: int = 1,
        augmenter: "Augmenter | None" = None,
    ) -> None:
        def read(job: tuple[Piece, bool]) -> Example | Reject:
            piece, augments = job
            return read_piece(task, piece, stride, augmenter if augments else None)

        self._batcher = batcher
        self._workers = max(1, workers)
        # A GPU's update takes tens of milliseconds, and one rank's slow read stalls them all.
        self._usual_prefetch = 12 if batcher.pin_memory_for else 2
        self._prefetch = config.prefetch
        self._pool = WorkerPool(read, workers, config.timeout_seconds)
        self._collator = ThreadPoolExecutor(1, "w2v-collate", initializer=self._start_collator)
        self._timeout = config.timeout_seconds
        self._stalled: dict[str, _Stall] = {}  # by path

    def local_batches(
        self, planned: Iterable[list[Piece]], augments: bool = False
    ) -> Iterator[LocalBatch]:
        """One for each list of pieces, in order."""
        pending: deque[Future[LocalBatch]] = deque()
        for pieces in planned:
            reads = self._submit(pieces, augments)
            pending.append(self._collator.submit(self._gather, pieces, reads))
            while len(pending) > self._updates_ahead(pieces):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()

    def close(self) -> None:
        self._pool.close()
        self._collator.shutdown(cancel_futures=True)

    def _updates_ahead(self, pieces: list[Piece]) -> int:
        if self._prefetch is not None:
            return self._prefetch
        samples = sum(piece.crop or piece.samples for piece in pieces)
        return min(self._usual_prefetch, max(1, _MOST_SAMPLES_AHEAD // max(1, samples)))

    def _submit(self, pieces: list[Piece], augments: bool) -> _Reads:
        """Deal the pieces into one run for each worker, or for each lane of Parquet row groups."""
        reads: _Reads = []
        runs = defaultdict(list)
        for place, piece in enumerate(pieces):
            if reject := self._resting(piece.utterance.path):
                reads.append(([place], reject))
            else:
                worker = place % self._workers if piece.lane is None else 0
                runs[piece.lane, worker].append(place)
        for (lane, _), places in runs.items():
            jobs = [(pieces[place], augments) for place in places]
            reads.append((places, self._pool.submit_all(jobs, lane)))
        return reads

    def _resting(self, path: str) -> Reject | None:
        """A file that stalled is not worth two more timeouts for every crop, but may come back."""
        if stall := self._stalled.get(path):
            if time.monotonic() < stall.until:
                return stall.reject
            stall.rest *= 2
            stall.until = time.monotonic() + stall.rest  # so that only this one read tries it
        return None

    def _note_stall(self, path: str, result: Example | Reject) -> None:
        if isinstance(result, Example) or kind_of(result.reason) != TIMED_OUT:
            self._stalled.pop(path, None)
            return
        stall = self._stalled.setdefault(path, _Stall(result, _FIRST_REST * self._timeout, 0.0))
        stall.until = time.monotonic() + stall.rest

    def _start_collator(self) -> None:
        # The current device is per thread, and pinning on GPU 0 would claim it.
        if gpu := self._batcher.pin_memory_for:
            torch.cuda.set_device(gpu)

    def _gather(self, pieces: list[Piece], reads: _Reads) -> LocalBatch:
        results: dict[int, Example | Reject] = {}
        for places, read in reads:
            if isinstance(read, Reject):
                results[places[0]] = read
                continue
            for place, result in zip(places, read.result(), strict=True):
                self._note_stall(pieces[place].utterance.path, result)
                results[place] = result
        examples = []
        rejects = []
        failed_samples = 0
        for place, piece in enumerate(pieces):
            result = results[place]
            if isinstance(result, Example):
                examples.append(result)
                continue
            rejects.append((piece.utterance, result.reason))
            failed_samples += piece.crop or piece.samples
        return LocalBatch(self._batcher.micro_batches(examples), rejects, failed_samples)


# In a worker


def read_piece(
    task: Preparer, piece: Piece, stride: int = 1, augmenter: "Augmenter | None" = None
) -> Example | Reject:
    """The task prepares the clean audio, at its new speed. Only then is anything added to it."""
    rng = np.random.default_rng(piece.seed)
    audio, start = read_crop(piece, rng, stride)
    if isinstance(audio, Reject):
        return audio
    utterance = piece.utterance
    if piece.crop or augmenter:
        utterance = utterance._replace(crop_start=start, whole_samples=piece.samples)
    if isinstance(verdict := task.admit(utterance, len(audio)), Reject):
        return verdict
    if augmenter:
        played, speed = augmenter.change_speed(piece, audio)
        if isinstance(task.admit(utterance, len(played)), Accept):
            audio = played
            utterance = utterance._replace(speed=speed)
    example = task.prepare(utterance, audio, rng)
    if augmenter and isinstance(example, Example):
        corrupted = augmenter.corrupt(piece, example.audio)
        if corrupted is not example.audio:
            return replace(example, audio=corrupted, clean=example.audio)
    return example


def read_crop(
    piece: Piece, rng: np.random.Generator, stride: int = 1
) -> tuple[np.ndarray | Reject, int]:
    """The audio, and its start: a multiple of `stride`. Digital silence is drawn again."""
    located = piece.utterance
    if located.member and piece.lane:
        located = located._replace(member=located.member._replace(lane=piece.lane))
    starts = max(0, piece.samples - (piece.crop or piece.samples)) // stride + 1
    for _ in range(CROP_DRAWS if starts > 1 else 1):
        start = int(rng.random() * starts) * stride
        audio = read_or_reject(located, piece.crop, start)
        if not isinstance(audio, Reject) or kind_of(audio.reason) != "constant":
            break
    return audio, start
