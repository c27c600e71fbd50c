"""What makes up each update: a pure function of the seed, the update's number and the corpus.

Utterances are sorted into buckets of near-equal length. An epoch shuffles within each bucket, cuts
the sequence at fixed places and shuffles the batches, so every epoch has as many updates.

Where a row costs its whole Parquet row group, the corpus is first dealt into windows of a few
groups. Each is planned as above, and an epoch takes them one after another, in a new order.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from w2v.data.audio.row_groups import LANES
from w2v.data.index import NONE, CorpusIndex, in_parts
from w2v.data.selection import Selection
from w2v.data.utterance import Utterance

_BUCKET_RATIO = 1.02
_Bucket = list[tuple[np.ndarray, int]]  # for each corpus: its items, and the draws an epoch takes


@dataclass(frozen=True)
class Piece:
    """One read. `seed` decides the crop and all that the task draws."""

    utterance: Utterance
    samples: int  # the whole utterance's
    crop: int | None  # the most to read
    seed: tuple[int, ...]
    lane: int | None = None  # of its row group; no two in a window share one

    @classmethod
    def of(
        cls, index: CorpusIndex, row: int | np.integer, crop: int | None, seed: tuple[int, ...]
    ) -> "Piece":
        group = int(index.groups(row)) if index.has_groups else NONE
        lane = None if group == NONE else group % LANES
        return cls(index[row], int(index.samples[row]), crop, seed, lane)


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
        # Items are positions in the selection, by bucket.
        buckets = np.concatenate([self._bucket_of(part) for part in in_parts(selection.lengths)])
        order = np.argsort(buckets, kind="stable").astype("i4")
        self._items = np.concatenate(
            [np.repeat(part, self._crops(part)) for part in in_parts(order)]
        )
        del order

        passes = np.array(weights or [1] * (int(selection.index.corpus[-1]) + 1), float)
        windows: Iterator[np.ndarray] = iter([self._items])
        if selection.index.has_groups:
            copies = np.ceil(passes).astype(int)
            windows = _windows(self._items, selection, copies, seed)
            passes = passes / copies
        self.drawn_samples = np.zeros(len(passes))  # of each corpus in an epoch
        self._buckets: list[_Bucket] = []
        self._owed = 0.0
        cuts = [np.zeros(1, np.int64)]
        for items in windows:
            sizes = [self._add_bucket(run, passes) for run in _runs(items, buckets[items])]
            if any(count for count, _ in sizes):
                cuts.append(cuts[-1][-1] + _batch_cuts(sizes, batch_samples)[1:])
        self._cuts = np.concatenate(cuts)
        self._window_starts = np.cumsum([0, *map(len, cuts[1:])])  # in batches
        self.updates_per_epoch = len(self._cuts) - 1
        self._epoch = functools.lru_cache(maxsize=2)(self._shuffle)  # the loader runs ahead

    def epoch_of(self, update: int) -> int:
        """Updates and epochs count from 1."""
        return (update - 1) // self.updates_per_epoch + 1

    def members(self, update: int) -> np.ndarray:
        """The update's positions in the selection, longest first."""
        items, batches = self._epoch(self.epoch_of(update))
        batch = batches[(update - 1) % self.updates_per_epoch]
        members = items[self._cuts[batch] : self._cuts[batch + 1]]
        return members[np.argsort(-self.selection.lengths[members], kind="stable")]

    def terms(self, update: int) -> int:
        """The loss terms that the update has if every read succeeds."""
        return int(self.selection.terms[self.members(update)].sum(dtype=np.int64))

    def pieces(self, update: int, rank: int = 0, ranks: int = 1) -> list[Piece]:
        """One rank's share. Dealing out the sorted members keeps the ranks' loads even."""
        slots = list(enumerate(self.members(update)))[rank::ranks]
        return [self._piece(member, (self.seed, update, slot)) for slot, member in slots]

    def largest_pieces(self, ranks: int) -> list[Piece]:
        """A rank's share of a full batch of the longest utterance."""
        rows = -(-max(1, self.batch_samples // max(1, self.longest)) // ranks)
        longest = self._items[:1000][np.argsort(-self.selection.lengths[self._items[:1000]])]
        return [self._piece(member, (0,)) for member in np.resize(longest, rows)]

    def padding(self) -> float:
        """The share of padding in the first epoch, were each update one padded batch."""
        lengths = self.selection.lengths[self._epoch(1)[0]]
        padded = np.maximum.reduceat(lengths, self._cuts[:-1]) * np.diff(self._cuts)
        return float(1 - lengths.sum() / padded.sum())

    def _piece(self, member: int, seed: tuple[int, ...]) -> Piece:
        selection = self.selection
        crop = int(selection.lengths[member]) if selection.croppable[member] else None
        return Piece.of(selection.index, selection.rows[member], crop, seed)

    def _bucket_of(self, lengths: np.ndarray) -> np.ndarray:
        return (np.log(self.longest / lengths.clip(min=1)) / np.log(_BUCKET_RATIO)).astype("i2")

    def _crops(self, members: np.ndarray) -> np.ndarray:
        """A long recording gives as many crops an epoch as would cover it."""
        whole = self.selection.index.samples[self.selection.rows[members]]
        return np.rint(whole / self.selection.lengths[members].clip(min=1)).astype("i4").clip(min=1)

    def _add_bucket(self, items: np.ndarray, passes: np.ndarray) -> tuple[int, int]:
        """Returns its draws in an epoch, and its longest item's length."""
        selection = self.selection
        bucket = []
        longest = 0
        for run in _runs(items, selection.index.corpus[selection.rows[items]]):
            corpus = selection.index.corpus[selection.rows[run[0]]]
            self._owed += len(run) * float(passes[corpus])
            draws = int(np.ceil(self._owed - 1e-6))
            self._owed -= draws
            bucket.append((run, draws))
            lengths = selection.lengths[run]
            self.drawn_samples[corpus] += draws * lengths.mean()
            longest = max(longest, int(lengths.max()))
        self._buckets.append(bucket)
        return sum(draws for _, draws in bucket), longest

    def _shuffle(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        rng = np.random.default_rng([self.seed, epoch])
        items = np.empty(self._cuts[-1], np.int32)
        end = 0
        for bucket in self._buckets:
            start = end
            for run, draws in bucket:
                items[end : end + draws] = np.resize(rng.permutation(run), draws)
                end += draws
            rng.shuffle(items[start:end])
        edges = itertools.pairwise(self._window_starts)
        batches = [first + rng.permutation(last - first) for first, last in edges]
        return items, np.concatenate([batches[window] for window in rng.permutation(len(batches))])


def _windows(
    items: np.ndarray, selection: Selection, copies: np.ndarray, seed: int
) -> Iterator[np.ndarray]:
    """Each has one group of each lane at most, and its share of the rows that are in none.

    A corpus is dealt `copies` times, so that one with a large weight is spread over the epoch.
    """
    index = selection.index
    rng = np.random.default_rng([seed, 0])
    repeats = copies[index.corpus[selection.rows[items]]]
    copy = np.arange(repeats.sum()) - np.repeat(repeats.cumsum() - repeats, repeats)
    items = np.repeat(items, repeats)
    groups = index.groups(selection.rows[items]).astype(np.int64)
    is_grouped = groups != NONE
    dealt, dealt_as = np.unique((groups * copies.max() + copy)[is_grouped], return_inverse=True)
    lanes = dealt // copies.max() % LANES
    count = max(1, int(np.bincount(lanes, minlength=1).max()))
    places = np.empty(len(dealt), np.int64)
    for lane in range(LANES):
        own = np.flatnonzero(lanes == lane)
        places[own] = rng.permutation(count)[: len(own)]
    windows = rng.integers(count, size=len(items))
    windows[is_grouped] = places[dealt_as]
    order = np.argsort(windows, kind="stable")
    return iter(_runs(items[order], windows[order]))


def _runs(values: np.ndarray, keys: np.ndarray) -> list[np.ndarray]:
    """Split `values` wherever `keys` changes."""
    return np.split(values, np.flatnonzero(keys[1:] != keys[:-1]) + 1)


def _batch_cuts(buckets: list[tuple[int, int]], batch_samples: int) -> np.ndarray:
    """Where batches start, from each bucket's (count, longest member), and the total at the end."""
    cuts = [np.zeros(1, np.int64)]
    position = 0
    room = batch_samples
    for count, length in buckets:
        length = max(1, length)
        fitting = room // length if position else max(1, room // length)
        starts = np.arange(
            position + max(0, fitting), position + count, max(1, batch_samples // length)
        )
        position += count
        if len(starts):
            cuts.append(starts)
            room = batch_samples - (position - int(starts[-1])) * length
        else:
            room -= count * length
    return np.concatenate([*cuts, [position]])
