"""Which rows of an index a task can train on, how much of each at a time, and why not the rest."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import ClassVar, Protocol

import numpy as np

from w2v.data.index import UNUSABLE, CorpusIndex, stable_hash
from w2v.data.utterance import Accept, Reject, Utterance, kind_of
from w2v.errors import W2VError
from w2v.utils.settings import SAMPLE_RATE

HELD_OUT_SHARE = 0.01
HELD_OUT_MAX_SECONDS = 3600
HELD_OUT_MIN_ROWS = 8
MOST_ROWS_BY_SPEAKER = 1_000_000  # each row's record is parsed for its speaker
_ENOUGH_SECONDS = 60
_ADVICE = {
    "missing": " If the corpus has moved, give its new place as audio_root=.",
    "outside the length range": " Widen min_seconds and max_seconds.",
    "too long": " Cut the recordings into utterances, or raise task.longest_seconds.",
    "unknown token": " Add it to tokens=, or leave that out to take the transcripts' own.",
    "word not in the lexicon": " Add the missing words; `w2v check` lists the commonest.",
}


class UtteranceFilter(Protocol):
    """The part of a task that chooses its audio."""

    admits_by_length: ClassVar[bool]

    def admit(self, utterance: Utterance, samples: int) -> Accept | Reject: ...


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

    def hold_out(self) -> tuple["Selection", "Selection"]:
        """(train, validation), chosen by a hash of the id, so order and seed have no say."""
        held = np.zeros(len(self), bool)
        if len(self) >= HELD_OUT_MIN_ROWS:
            keys = self.index.keys[self.rows]
            count = max(1, round(HELD_OUT_SHARE * len(self)))
            lowest = np.argpartition(keys, count)[:count]
            lowest = lowest[np.argsort(keys[lowest], kind="stable")]
            seconds = self.index.samples[self.rows[lowest]].cumsum() / SAMPLE_RATE
            held[lowest[: max(1, (seconds <= HELD_OUT_MAX_SECONDS).sum())]] = True
        return self.subset(~held), self.subset(held)

    def hold_out_speakers(self, share: float) -> tuple["Selection", "Selection"]:
        """About this share of the audio, or up to twice it where that is under a minute.

        Whole speakers if all are known and some fit, and otherwise utterances.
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


def select(index: CorpusIndex, task: UtteranceFilter, limits: Limits) -> Selection:
    rows = np.flatnonzero((index.samples != UNUSABLE) & ~limits.outside(index.samples))
    rows = rows.astype(np.int32)
    samples = index.samples[rows]
    unlimited = Limits(limits.crop)  # the range is applied already, to all rows at once
    if not task.admits_by_length:
        questions = ((index[row], length) for row, length in zip(rows, samples, strict=True))
        answer_of = np.arange(len(rows))
    else:
        lengths = np.unique(samples)
        questions = ((Utterance("", ""), length) for length in lengths)
        answer_of = lengths.searchsorted(samples)
    verdicts = (unlimited.admit(task, utterance, int(length)) for utterance, length in questions)
    answers = np.fromiter(
        ((v.terms, v.croppable) if isinstance(v, Accept) else (-1, False) for v in verdicts),
        dtype=[("terms", "i4"), ("croppable", "?")],
    )[answer_of]
    at_once = np.where(answers["croppable"], samples.clip(max=limits.crop), samples)
    everything = Selection(index, rows, at_once, answers["terms"], answers["croppable"])
    return everything.subset(answers["terms"] >= 0)


def rejections(
    selection: Selection, task: UtteranceFilter, limits: Limits
) -> Iterator[tuple[str, str]]:
    """(where, reason) for each row of the index that was not selected."""
    index = selection.index
    for row in np.flatnonzero(~_is_selected(selection)):
        utterance = index[row]
        if utterance.problem:
            yield utterance.where, utterance.problem
        elif isinstance(verdict := limits.admit(task, utterance, int(index.samples[row])), Reject):
            yield utterance.where, verdict.reason


def check_enough_left(
    name: str, selection: Selection, task: UtteranceFilter, limits: Limits, max_share: float
) -> None:
    """Stop if too much audio is lost. What the user's own range leaves out is not a loss."""
    samples = selection.index.samples
    known = samples != UNUSABLE
    # An unreadable file counts as one of average length.
    sizes = np.where(known, samples, max(1, samples[known].mean()) if known.any() else 1)
    wanted = ~(known & limits.outside(samples))
    lost = sizes[wanted & ~_is_selected(selection)].sum() / max(1, sizes[wanted].sum())
    if not len(selection) or lost > max_share:
        found = rejections(selection, task, limits)
        if len(selection):
            found = (item for item in found if not item[1].startswith("outside the length range"))
        share = f"{lost:.0%} of the audio" if len(selection) else "Everything"
        limit = " To train on the rest, raise loader.max_rejected_share." if len(selection) else ""
        raise W2VError(f"{share} in {name} is rejected. {commonest_reason(found)}{limit}")


def commonest_reason(rejected: Iterator[tuple[str, str]]) -> str:
    counts: Counter[str] = Counter()
    examples: dict[str, tuple[str, str]] = {}
    for where, reason in rejected:
        counts[kind_of(reason)] += 1
        examples.setdefault(kind_of(reason), (where, reason))
    kind, count = counts.most_common(1)[0]
    where, reason = examples[kind]
    return (
        f'The commonest reason is "{kind}", with {count} of {counts.total()} rejects, '
        f"such as {where} ({reason}).{_ADVICE.get(kind, '')}"
    )


def _is_selected(selection: Selection) -> np.ndarray:
    selected = np.zeros(len(selection.index), bool)
    selected[selection.rows] = True
    return selected
