"""What makes up each update: a pure function of the seed, the update's number and the corpus.

Utterances are sorted into buckets of near-equal length. An epoch shuffles within each bucket, cuts
the sequence at fixed places and shuffles the batches, so every epoch has as many updates.

Where a row costs its whole Parquet row group, the corpus is first dealt into windows of a few
groups. Each is planned as above, and an epoch takes them one after another, in a new order.
"""

import bisect
import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from w2v.data.audio.row_groups import LANES
from w2v.data.index import NONE, CorpusIndex, in_parts, stable_hash
from w2v.data.selection import Selection
from w2v.data.utterance import Utterance

CROP_DRAWS = 32  # starts that a piece's crop may try, while it meets only digital silence
MOST_SHUFFLED = 1 << 24  # draws of an epoch; a longer epoch gets a `ComputedOrder`
_BUCKET_RATIO = 1.02  # of a bucket's longest length to its shortest, which bounds its padding
_LARGEST_AMONG = 1000  # crops from the longest buckets, to build the largest batch from
_ROUNDS = 6  # of the Feistel network; four suffice for large ranges, and small ones need more
_WORD = 2**64 - 1


@dataclass(frozen=True)
class Piece:
    """One read. `seed` decides the crop and all that the task draws."""

    utterance: Utterance
    samples: int  # the length of the whole utterance
    crop: int | None  # the most to read
    seed: tuple[int, ...]
    lane: int | None = None  # of its Parquet row group; no two groups in a window share a lane
    row: int = NONE  # in the index

    @classmethod
    def of(
        cls, index: CorpusIndex, row: int | np.integer, crop: int | None, seed: tuple[int, ...]
    ) -> "Piece":
        group = int(index.groups(row)) if index.has_groups else NONE
        lane = None if group == NONE else group % LANES
        return cls(index[row], int(index.samples[row]), crop, seed, lane, int(row))


class Plan:
    def __init__(
        self,
        selection: Selection,
        batch_samples: int,
        seed: int,
        weights: Sequence[float] | None = None,
    ) -> None:
        self.selection = selection
        self.seed = seed
        self.batch_samples = batch_samples
        self.longest = int(selection.lengths.max())
        buckets = np.concatenate([self._bucket_of(part) for part in in_parts(selection.lengths)])
        order = np.argsort(buckets, kind="stable").astype("i4")  # positions in the selection
        first = order[:_LARGEST_AMONG]
        self._among_longest = np.repeat(first, self._crops(first).clip(max=_LARGEST_AMONG))

        corpus_starts = selection.corpus_starts()
        passes = np.array(weights or [1] * (len(corpus_starts) - 1), float)
        windows = [order]
        if selection.index.has_groups:
            copies = np.ceil(passes).astype(int)
            windows = _windows(order, selection, copies, seed)
            passes = passes / copies
        self.drawn_samples = np.zeros(len(passes))  # of each corpus in an epoch
        self._buckets: list[Bucket] = []
        self._owed = 0.0  # the fraction of a draw that the weights carry over to the next bucket
        self._cuts = _Cuts(batch_samples)
        for window in windows:
            runs = _runs(window, _take(buckets, window))
            self._cuts.add_window([self._add_bucket(run, corpus_starts, passes) for run in runs])
        self.updates_per_epoch = self._cuts.batches

        items = sum(max(run.items, run.draws) for bucket in self._buckets for run in bucket)
        kind: Any = ComputedOrder if items > MOST_SHUFFLED else StoredOrder
        order_of = functools.partial(kind, self._buckets, np.array(self._cuts.windows), seed)
        self._epoch: Callable[[int], ComputedOrder | StoredOrder]
        self._epoch = functools.lru_cache(maxsize=2)(order_of)  # the loader may be an epoch ahead

    def epoch_of(self, update: int) -> int:
        """Updates and epochs count from 1."""
        return (update - 1) // self.updates_per_epoch + 1

    def members(self, update: int) -> np.ndarray:
        """The update's positions in the selection, longest first."""
        order = self._epoch(self.epoch_of(update))
        batch = order.batch((update - 1) % self.updates_per_epoch)
        members = order.members(self._cuts.start(batch), self._cuts.start(batch + 1))
        lengths: np.ndarray = self.selection.lengths[members]
        return members[np.argsort(-lengths, kind="stable")]

    def terms(self, update: int) -> int:
        """The loss terms that the update has if every read succeeds."""
        return int(self.selection.terms[self.members(update)].sum(dtype=np.int64))

    def pieces(self, update: int, rank: int = 0, ranks: int = 1) -> list[Piece]:
        """One rank's share. Dealing out the sorted members keeps the ranks' loads even."""
        slots = list(enumerate(self.members(update)))[rank::ranks]
        return [self._piece(member, (self.seed, update, slot)) for slot, member in slots]

    def first_pieces(self, samples: float) -> list[Piece]:
        """The start of the first epoch, up to the piece that brings it to this much audio."""
        pieces = []
        updates = range(1, self.updates_per_epoch + 1)
        for piece in itertools.chain.from_iterable(map(self.pieces, updates)):
            pieces.append(piece)
            samples -= piece.crop or piece.samples
            if samples <= 0:
                break
        return pieces

    def largest_pieces(self, ranks: int) -> list[Piece]:
        """A rank's share of a full batch of the longest utterance."""
        fitting = self.batch_samples // max(1, self.longest)
        in_an_epoch = self._cuts.start(self.updates_per_epoch)  # a batch may exceed a small corpus
        rows = -(-max(1, min(fitting, in_an_epoch)) // ranks)
        among = self._among_longest[:_LARGEST_AMONG]
        lengths: np.ndarray = self.selection.lengths[among]
        longest = among[np.argsort(-lengths)]
        return [self._piece(member, (0,)) for member in np.resize(longest, rows)]

    def padding(self) -> float:
        """The share of padding in the first updates, were each one padded batch."""
        updates = range(1, min(self.updates_per_epoch, 1000) + 1)
        batches = [self.selection.lengths[self.members(update)] for update in updates]
        padded = sum(int(lengths[0]) * len(lengths) for lengths in batches)
        return 1 - sum(int(lengths.sum()) for lengths in batches) / padded

    def _piece(self, member: int, seed: tuple[int, ...]) -> Piece:
        selection = self.selection
        crop = int(selection.lengths[member]) if selection.croppable[member] else None
        return Piece.of(selection.index, selection.rows[member], crop, seed)

    def _bucket_of(self, lengths: np.ndarray) -> np.ndarray:
        return (np.log(self.longest / lengths.clip(min=1)) / np.log(_BUCKET_RATIO)).astype("i2")

    def _crops(self, members: np.ndarray) -> np.ndarray:
        """A long recording gives as many crops an epoch as would cover it."""
        rows: np.ndarray = self.selection.rows[members]
        lengths: np.ndarray = self.selection.lengths[members].clip(min=1)
        crops: np.ndarray = self.selection.index.samples[rows] / lengths
        return np.rint(crops).astype("i4").clip(min=1)

    def _add_bucket(
        self, members: np.ndarray, corpus_starts: np.ndarray, passes: np.ndarray
    ) -> tuple[int, int]:
        """Returns its draws in an epoch, and its longest member's length."""
        bucket = []
        longest = 0
        by_corpus = np.split(members, members.searchsorted(corpus_starts[1:-1]))
        for corpus, in_corpus in enumerate(by_corpus):
            if not len(in_corpus):
                continue
            crops = np.concatenate([self._crops(part) for part in in_parts(in_corpus)])
            items = int(crops.sum())
            self._owed += items * float(passes[corpus])
            draws = int(np.ceil(self._owed - 1e-6))
            self._owed -= draws
            bucket.append(
                Run(in_corpus, crops.cumsum(dtype="i4" if items < 2**31 else "i8"), draws)
            )
            lengths = _take(self.selection.lengths, in_corpus)
            self.drawn_samples[corpus] += draws * lengths.mean()
            longest = max(longest, int(lengths.max()))
        self._buckets.append(bucket)
        return sum(run.draws for run in bucket), longest


class _Cuts:
    """Where batches start in the sequence of an epoch's draws: at even steps within a bucket."""

    def __init__(self, batch_samples: int) -> None:
        self.batches = 0
        self.windows = [0]  # the first batch of each, and the number of all
        self._batch_samples = batch_samples
        self._end = 0
        self._firsts: list[int] = []  # the number of the first batch of each of `_starts`
        self._starts: list[range] = []

    def add_window(self, buckets: list[tuple[int, int]]) -> None:
        """`buckets` has each bucket's number of draws, and its longest member's length."""
        first = position = self._end
        if not any(count for count, _ in buckets):
            return
        self._add(range(first, first + 1))
        room = self._batch_samples
        for count, length in buckets:
            length = max(1, length)
            fitting = max(int(position == first), room // length)
            starts = range(
                position + fitting, position + count, max(1, self._batch_samples // length)
            )
            position += count
            if starts:
                self._add(starts)
                room = self._batch_samples - (position - starts[-1]) * length
            else:
                room -= count * length
        self._end = position
        self.windows.append(self.batches)

    def start(self, batch: int) -> int:
        if batch == self.batches:
            return self._end
        number = bisect.bisect_right(self._firsts, batch) - 1
        return self._starts[number][batch - self._firsts[number]]

    def _add(self, starts: range) -> None:
        self._firsts.append(self.batches)
        self._starts.append(starts)
        self.batches += len(starts)


def _windows(
    members: np.ndarray, selection: Selection, copies: np.ndarray, seed: int
) -> list[np.ndarray]:
    """A window has at most one row group of each lane, and its share of the rows in no group.

    A corpus is dealt `copies` times, so that one with a large weight is spread over the epoch.
    """
    index = selection.index
    rng = np.random.default_rng([seed, 0])
    rows: np.ndarray = selection.rows[members]
    corpora: np.ndarray = index.corpus[rows]
    repeats: np.ndarray = copies[corpora]
    copy = np.arange(repeats.sum()) - np.repeat(repeats.cumsum() - repeats, repeats)
    members = np.repeat(members, repeats)
    groups = index.groups(np.repeat(rows, repeats)).astype(np.int64)
    is_grouped = groups != NONE
    group_copies: np.ndarray = groups * copies.max() + copy
    dealt, dealt_as = np.unique(group_copies[is_grouped], return_inverse=True)
    lanes = dealt // copies.max() % LANES
    count = max(1, int(np.bincount(lanes, minlength=1).max()))
    places = np.empty(len(dealt), np.int64)
    for lane in range(LANES):
        in_lane = np.flatnonzero(lanes == lane)
        places[in_lane] = rng.permutation(count)[: len(in_lane)]
    windows = rng.integers(count, size=len(members))
    windows[is_grouped] = places[dealt_as]
    order = np.argsort(windows, kind="stable")
    return _runs(members[order], windows[order])


def _take(values: np.ndarray, places: np.ndarray) -> np.ndarray:
    return np.concatenate([values[part] for part in in_parts(places)])


def _runs(values: np.ndarray, keys: np.ndarray) -> list[np.ndarray]:
    """Split `values` wherever `keys` changes."""
    return np.split(values, np.flatnonzero(keys[1:] != keys[:-1]) + 1)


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
