"""An epoch's order: which draws fall at each place, and which batch comes when."""

import bisect
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from w2v.data.index import stable_hash

_ROUNDS = 6
_WORD = 2**64 - 1


@dataclass
class Run:
    """The members of one corpus in one bucket. Each stands for as many items as it gives crops."""

    members: np.ndarray  # positions in the selection
    item_ends: np.ndarray  # the running count of items
    draws: int  # in an epoch

    @property
    def items(self) -> int:
        return int(self.item_ends[-1])


Bucket = list[Run]


class StoredOrder:
    """Every draw of the epoch, shuffled at once."""

    def __init__(self, buckets: Sequence[Bucket], windows: np.ndarray, seed: int, epoch: int):
        rng = np.random.default_rng([seed, epoch])
        shuffled = []
        for bucket in buckets:
            items = (np.repeat(run.members, np.diff(run.item_ends, prepend=0)) for run in bucket)
            drawn = [
                np.resize(rng.permutation(run_items), run.draws)
                for run_items, run in zip(items, bucket, strict=True)
            ]
            shuffled.append(rng.permutation(np.concatenate(drawn)))
        self._members = np.concatenate(shuffled)
        batches = [
            first + rng.permutation(end - first) for first, end in itertools.pairwise(windows)
        ]
        self._batches = np.concatenate([batches[n] for n in rng.permutation(len(batches))])

    def batch(self, turn: int) -> int:
        return int(self._batches[turn])

    def members(self, start: int, end: int) -> np.ndarray:
        return self._members[start:end]


class ComputedOrder:
    """The same kind of order, worked out for each place when it is asked for.

    Shuffling the 180 million two-second crops of 100,000 hours would take a minute and 2 GiB.
    """

    def __init__(self, buckets: Sequence[Bucket], windows: np.ndarray, seed: int, epoch: int):
        self._buckets = buckets
        self._key = f"{seed} {epoch}"
        draws = (sum(run.draws for run in bucket) for bucket in buckets)
        self._starts = [0, *itertools.accumulate(draws)]
        order = np.random.default_rng([seed, epoch]).permutation(len(windows) - 1)
        self._window_firsts = windows[order].tolist()
        self._turns = [0, *np.diff(windows)[order].cumsum().tolist()]

    def batch(self, turn: int) -> int:
        window, place, size = _locate(self._turns, turn)
        return self._window_firsts[window] + permuted(place, size, f"{self._key} batches {window}")

    def members(self, start: int, end: int) -> np.ndarray:
        return np.array([self._member(place) for place in range(start, end)], np.int32)

    def _member(self, place: int) -> int:
        number, place, size = _locate(self._starts, place)
        key = f"{self._key} {number}"
        bucket = self._buckets[number]
        starts = [0, *itertools.accumulate(run.draws for run in bucket)]
        corpus, draw, _ = _locate(starts, permuted(place, size, key))
        run = bucket[corpus]
        item = permuted(draw % run.items, run.items, f"{key} {corpus}")
        return run.members[run.item_ends.searchsorted(run.item_ends.dtype.type(item), "right")]


def permuted(place: int, size: int, key: str) -> int:
    """Where a random permutation of range(size) takes `place`.

    A Feistel network permutes a power of four, and is applied again until the result is in range.
    """
    bits = ((size - 1).bit_length() + 1) // 2
    mask = (1 << bits) - 1
    seed = stable_hash(key)
    while True:
        left, right = divmod(place, 1 << bits)
        for turn in range(_ROUNDS):
            left, right = right, left ^ (_mixed(seed + right * _ROUNDS + turn) & mask)
        if (place := left << bits | right) < size:
            return place


def _mixed(value: int) -> int:
    value = value * 0x9E3779B97F4A7C15 & _WORD
    value = (value ^ value >> 32) * 0xD6E8FEB86659FD93 & _WORD
    return value ^ value >> 32


def _locate(starts: list[int], place: int) -> tuple[int, int, int]:
    """The stretch that holds `place`, the place within it, and its size."""
    number = bisect.bisect_right(starts, place) - 1
    return number, place - starts[number], starts[number + 1] - starts[number]
