"""Which rows of an index a task can train on, how much of each at a time, and why not the rest."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import ClassVar, Protocol

import numpy as np

from w2v.data.index import NONE, UNUSABLE, CorpusIndex, in_parts, stable_hash
from w2v.data.utterance import Accept, Reject, Utterance, kind_of
from w2v.errors import W2VError, require
from w2v.utils.settings import SAMPLE_RATE

HELD_OUT_SHARE = 0.01
HELD_OUT_MAX_SECONDS = 3600  # more would slow every validation, and hardly steady its score
HELD_OUT_MIN_ROWS = 8  # a smaller corpus cannot spare a row
MOST_ROWS_BY_SPEAKER = 1_000_000  # each row's record is parsed for its speaker
_ENOUGH_SECONDS = 60  # of validation; an error rate on less is mostly chance
_MOST_OF_A_CLASS = 0.6  # that whole speakers may take from training: one of two, roughly
_ANSWER = np.dtype([("terms", "i4"), ("croppable", "?")])
_ADVICE = {
    "missing": " If the corpus has moved, give its new place as audio_root=.",
    "outside the length range": " Widen min_seconds and max_seconds.",
    "segment out of range": " If the list's times are not seconds, give time_unit=.",
    "out of memory": " Cut it into shorter rows with a list's start and end, or use more memory.",
    "too long": (
        " Cut the recordings into utterances with `w2v align checkpoint=RECOGNISER data=THESE "
        "out=segments.tsv`, or raise task.longest_seconds."
    ),
    "no transcript": " To self-train on the rows without text, give lm= or unlabelled=.",
    "unknown token": " Add it to tokens=, or leave that out to take the transcripts' own.",
    "word not in the lexicon": " Add the missing words; `w2v check` lists the commonest.",
}


class UtteranceFilter(Protocol):
    """The part of a task that chooses its audio."""

    admits_by_length: ClassVar[bool]
    learns_held_out: bool
    spares_untranscribed: bool

    def admit(self, utterance: Utterance, samples: int) -> Accept | Reject: ...

    def class_of(self, utterance: Utterance) -> str | None: ...


@dataclass(frozen=True)
class Limits:
    crop: int  # samples
    min_seconds: float | None = None
    max_seconds: float | None = None

    def outside(self, samples: np.ndarray) -> np.ndarray:
        seconds = samples / SAMPLE_RATE
        return (seconds < (self.min_seconds or 0)) | (seconds > (self.max_seconds or np.inf))

    def admit(self, task: UtteranceFilter, utterance: Utterance, samples: int) -> Accept | Reject:
        """The task's answer for what is read at once: all of the utterance, or one crop."""
        verdict = task.admit(utterance, samples)
        if isinstance(verdict, Accept) and self.outside(np.array(samples)):
            return Reject(f"outside the length range: {samples / SAMPLE_RATE:.2f} s")
        if isinstance(verdict, Accept) and verdict.croppable and samples > self.crop:
            return task.admit(utterance, self.crop)
        return verdict


@dataclass
class Selection:
    index: CorpusIndex
    rows: np.ndarray  # into the index
    lengths: np.ndarray  # samples read at a time
    terms: np.ndarray  # loss terms in that many samples
    croppable: np.ndarray

    def __len__(self) -> int:
        return len(self.rows)

    def subset(self, keep: np.ndarray) -> "Selection":
        names = ("rows", "lengths", "terms", "croppable")
        return replace(self, **{name: getattr(self, name)[keep] for name in names})

    def corpus_starts(self) -> np.ndarray:
        """The position at which each corpus starts, and the end."""
        return self.rows.searchsorted(self.index.corpus_starts().astype("i4")).astype("i4")

    def hold_out(self) -> tuple["Selection", "Selection"]:
        """(train, validation), chosen by a hash of the id, whatever the order and the seed."""
        held = np.zeros(len(self), bool)
        if len(self) >= HELD_OUT_MIN_ROWS:
            keys = self._holding_keys()
            count = max(1, round(HELD_OUT_SHARE * len(self)))
            if self.index.has_groups:
                lowest = np.argsort(keys, kind="stable")[:count]
            else:
                lowest = np.argpartition(keys, count)[:count]
                lowest = lowest[np.argsort(keys[lowest], kind="stable")]
            rows: np.ndarray = self.rows[lowest]
            seconds: np.ndarray = self.index.samples[rows].cumsum() / SAMPLE_RATE
            fitting = int((seconds <= HELD_OUT_MAX_SECONDS).sum())
            held[lowest[: max(1, fitting)]] = True
        return self.subset(~held), self.subset(held)

    def hold_out_speakers(self, share: float) -> tuple["Selection", "Selection"]:
        """Hold out about this share of the audio, or up to twice it where that is under a minute.

        It takes whole speakers if all are known and some fit, and otherwise single utterances.
        """
        seconds = self.index.samples[self.rows] / SAMPLE_RATE
        wanted = share * seconds.sum()
        wanted = min(max(wanted, _ENOUGH_SECONDS), 2 * wanted, HELD_OUT_MAX_SECONDS)
        held = np.zeros(len(self), bool)
        if not wanted or len(self) < HELD_OUT_MIN_ROWS // 2:
            return self, self.subset(held)
        if len(self) <= MOST_ROWS_BY_SPEAKER and all(speakers := self.speakers()):
            keys = np.array([stable_hash(str(speaker)) for speaker in speakers])
            most = min(2 * wanted, seconds.sum() / 4 + wanted / 4)
            held = _groups_up_to(keys, seconds, wanted, most)
        if seconds[held].sum() < wanted / 2:
            keys = self.index.keys[self.rows]
            held = _groups_up_to(keys, seconds, wanted, 1.5 * wanted)
            held[seconds.argmin()] |= not held.any()
        return self.subset(~held), self.subset(held)

    def hold_out_classes(
        self, share: float, labels: list[str | None]
    ) -> tuple["Selection", "Selection"]:
        """Whole speakers if that leaves every class on both sides, or else part of each class."""
        _, classes, sizes = np.unique(np.array(labels), return_inverse=True, return_counts=True)
        share = min(share, HELD_OUT_MAX_SECONDS / 3600 / self.index.hours(self.rows))
        held = np.zeros(len(self), bool)
        if not share:
            return self, self.subset(held)
        if len(self) <= MOST_ROWS_BY_SPEAKER and all(speakers := self.speakers()):
            keys = np.array([stable_hash(str(speaker)) for speaker in speakers])
            held = _groups_of_every_class(keys, classes, share)
        if not held.any():
            by_class = np.lexsort((self.index.keys[self.rows], classes))
            for rows in np.split(by_class, sizes.cumsum()[:-1]):
                held[rows[: min(len(rows) - 1, max(1, round(share * len(rows))))]] = True
        return self.subset(~held), self.subset(held)

    def _holding_keys(self) -> np.ndarray:
        """The rows of a Parquet row group share a key, or validation would read a group a row."""
        keys = self.index.keys[self.rows]
        if self.index.has_groups:
            groups = self.index.groups(self.rows)
            _, first, group_of = np.unique(groups, return_index=True, return_inverse=True)
            keys = np.where(groups == NONE, keys, keys[first][group_of])
        return keys

    def speakers(self) -> list[str | None]:
        return [self.index[row].speaker for row in self.rows]


def _groups_up_to(keys: np.ndarray, seconds: np.ndarray, wanted: float, most: float) -> np.ndarray:
    """Rows of whole groups, by ascending key, until they near `wanted`, and never past `most`."""
    groups, group_of = np.unique(keys, return_inverse=True)
    taken = np.zeros(len(groups), bool)
    total = 0.0
    for group, size in enumerate(np.bincount(group_of, seconds)):
        if total + size <= most:
            taken[group] = True
            total += size
        if total >= 0.8 * wanted:
            break
    return taken[group_of]


def _groups_of_every_class(keys: np.ndarray, classes: np.ndarray, share: float) -> np.ndarray:
    """Rows of whole groups that have about this share of every class. None if there are no such.

    Groups are taken by ascending key. Large ones are taken only for a class that is still missing.
    """
    sizes = np.bincount(classes)
    by_key = np.argsort(keys, kind="stable")
    groups = np.split(by_key, np.flatnonzero(np.diff(keys[by_key])) + 1)
    held = np.zeros(len(keys), bool)
    taken = np.zeros(len(sizes))  # the share of each class
    for enough, most in ((0.8 * share, min(2 * share, _MOST_OF_A_CLASS)), (0, _MOST_OF_A_CLASS)):
        for rows in groups:
            added = np.bincount(classes[rows], ~held[rows], len(sizes)) / sizes
            if added[taken <= enough].any() and (taken + added).max() <= most:
                held[rows] = True
                taken += added
    return held & taken.all()


def select(index: CorpusIndex, task: UtteranceFilter, limits: Limits) -> Selection:
    """The rows that the task admits. A task that goes by length alone is asked once a length."""
    unlimited = Limits(limits.crop)  # `usable` applies the range, to many rows at once

    def answer(utterance: Utterance, samples: int) -> tuple[int, bool]:
        verdict = unlimited.admit(task, utterance, samples)
        return (verdict.terms, verdict.croppable) if isinstance(verdict, Accept) else (-1, False)

    def answers(questions: Iterable[tuple[Utterance, int]]) -> np.ndarray:
        return np.fromiter(itertools.starmap(answer, questions), _ANSWER)

    def usable(samples: np.ndarray) -> np.ndarray:
        return np.flatnonzero((samples != UNUSABLE) & ~limits.outside(samples))

    parts = in_parts(index.samples)
    if task.admits_by_length:
        usable_parts: Iterator[np.ndarray] = (part[usable(part)] for part in parts)
        distinct: list[np.ndarray] = [np.unique(part) for part in usable_parts]
        lengths: np.ndarray = np.unique(np.concatenate(distinct))
        by_length = answers((Utterance("", ""), length) for length in lengths.tolist())
    narrow = np.int32 if index.samples.max(initial=0) < 2**31 else np.int64
    columns = [np.empty(len(index), kind) for kind in (np.int32, narrow, np.int32, bool)]
    first = filled = 0
    for part in parts:
        rows = first + usable(part)
        samples = index.samples[rows]
        if task.admits_by_length:
            verdicts = by_length[lengths.searchsorted(samples)]
        else:
            verdicts = answers(zip(map(index.__getitem__, rows), samples.tolist(), strict=True))
        at_once = np.where(verdicts["croppable"], samples.clip(max=limits.crop), samples)
        kept = np.flatnonzero(verdicts["terms"] >= 0)
        values = (rows, at_once, verdicts["terms"], verdicts["croppable"])
        for column, new in zip(columns, values, strict=True):
            column[filled : filled + len(kept)] = new[kept]
        first += len(part)
        filled += len(kept)
    return Selection(index, *(column[:filled] for column in columns))


def rejections(
    selection: Selection, task: UtteranceFilter, limits: Limits
) -> Iterator[tuple[str, str]]:
    """(where, reason) for each row of the index that was not selected."""
    index = selection.index
    for row in np.flatnonzero(~_is_selected(selection)):
        utterance = index[row]
        if utterance.problem:
            yield utterance.where, utterance.problem
        elif task.spares_untranscribed and not utterance.has_text:
            continue
        elif isinstance(verdict := limits.admit(task, utterance, int(index.samples[row])), Reject):
            yield utterance.where, verdict.reason


def check_enough_left(
    name: str, selection: Selection, task: UtteranceFilter, limits: Limits, max_share: float
) -> None:
    """Stop if too much audio is lost. What the user's own range leaves out is not a loss."""
    samples = selection.index.samples
    if len(selection) == len(samples):
        return
    known = samples != UNUSABLE
    # An unreadable file counts as one of average length.
    average = max(1, samples.mean(where=known)) if known.any() else 1
    unreadable = average * (len(samples) - np.count_nonzero(known))
    unreadable += lost_with_shards(selection.index, average)
    wanted = known & ~np.concatenate([limits.outside(part) for part in in_parts(samples)])
    if task.spares_untranscribed:
        wanted &= np.array([utterance.has_text for utterance in selection.index])
    lost = unreadable + samples.sum(where=wanted & ~_is_selected(selection))
    lost /= max(1, unreadable + samples.sum(where=wanted))
    if not len(selection) or lost > max_share:
        rejected = rejections(selection, task, limits)
        require(
            not task.spares_untranscribed or any(row.has_text for row in selection.index),
            f"No row of {name} has a transcript. Self-training needs some to start from.",
        )
        if len(selection):
            rejected = (pair for pair in rejected if kind_of(pair[1]) != "outside the length range")
        share = f"{lost:.0%} of the audio" if len(selection) else "Everything"
        limit = " To train on the rest, raise loader.max_rejected_share." if len(selection) else ""
        raise W2VError(f"{share} in {name} is rejected. {commonest_reason(rejected)}{limit}")


def lost_with_shards(index: CorpusIndex, counted_already: float) -> float:
    """In samples. A shard that is missing or cut off is taken to be as long as the whole ones."""
    if not (rows := index.damaged_shards()):
        return 0.0
    in_blocks = np.add.reduceat(index.samples.clip(min=0), index.block_starts)
    in_shard = index.block_shards != NONE
    held = np.bincount(index.block_shards[in_shard], in_blocks[in_shard], len(index.shards))
    is_damaged = np.isin(index.shards, [index[row].path for row in rows])
    usual = held[~is_damaged].mean() if not is_damaged.all() else held.max()
    return float((usual - held[is_damaged] - counted_already).clip(min=0).sum())


def commonest_reason(rejected: Iterable[tuple[str, str]]) -> str:
    counts: Counter[str] = Counter()
    examples: dict[str, tuple[str, str]] = {}
    for where, reason in rejected:
        counts[kind_of(reason)] += 1
        examples.setdefault(kind_of(reason), (where, reason))
    kind, count = counts.most_common(1)[0]
    where, reason = examples[kind]
    advice = _ADVICE.get(kind, "")
    if kind == "missing" and where.lower().endswith((".tar", ".zip", ".parquet")):
        advice = " Check the range of shards, and that all of them were downloaded."
    return (
        f'The commonest reason is "{kind}", with {count} of {counts.total()} rejects, '
        f"such as {where} ({reason}).{advice}"
    )


def _is_selected(selection: Selection) -> np.ndarray:
    selected = np.zeros(len(selection.index), bool)
    selected[selection.rows] = True
    return selected
