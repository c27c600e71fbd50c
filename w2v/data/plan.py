"""What makes up each update: a pure function of the seed, the update's number and the corpus.

Utterances are sorted into buckets of near-equal length. An epoch shuffles within each bucket, cuts
the sequence at fixed places and shuffles the batches, so every epoch has as many updates.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from w2v.data.selection import Selection
from w2v.data.utterance import Utterance

_BUCKET_RATIO = 1.02


@dataclass(frozen=True)
class Piece:
    """One read. `seed` decides the crop and all that the task draws."""

    utterance: Utterance
    samples: int  # the whole utterance's
    crop: int | None  # the most to read
    seed: tuple[int, ...]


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
        lengths = selection.lengths
        index = selection.index
        self.longest = int(lengths.max())
        buckets = (np.log(self.longest / lengths.clip(min=1)) / np.log(_BUCKET_RATIO)).astype("i2")
        # A long recording gives as many crops an epoch as would cover it.
        crops = np.rint(index.samples[selection.rows] / lengths.clip(min=1)).astype("i4")
        order = np.argsort(buckets, kind="stable").astype("i4")
        self._items = np.repeat(order, crops[order].clip(min=1))  # positions in the selection
        del crops, order

        # Runs of one bucket and one corpus, with how many draws an epoch takes from each.
        self._buckets: list[list[tuple[np.ndarray, int]]] = []
        sizes = []
        owed = 0.0
        for bucket in _runs(self._items, buckets[self._items]):
            runs = []
            for run in _runs(bucket, index.corpus[selection.rows[bucket]]):
                owed += len(run) * (weights[index.corpus[selection.rows[run[0]]]] if weights else 1)
                draws = int(np.ceil(owed - 1e-6))
                runs.append((run, draws))
                owed -= draws
            self._buckets.append(runs)
            sizes.append((sum(draws for _, draws in runs), int(lengths[bucket].max())))
        self._cuts = _batch_cuts(sizes, batch_samples)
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
        row = self.selection.rows[member]
        crop = int(selection.lengths[member]) if selection.croppable[member] else None
        return Piece(selection.index[row], int(selection.index.samples[row]), crop, seed)

    def _shuffle(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        rng = np.random.default_rng([self.seed, epoch])
        buckets = []
        for runs in self._buckets:
            drawn = [np.resize(rng.permutation(run), draws) for run, draws in runs]
            buckets.append(rng.permutation(np.concatenate(drawn)))
        return np.concatenate(buckets), rng.permutation(self.updates_per_epoch)


def _runs(values: np.ndarray, keys: np.ndarray) -> list[np.ndarray]:
    """Split `values` wherever `keys` changes."""
    return np.split(values, np.flatnonzero(np.diff(keys)) + 1)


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
