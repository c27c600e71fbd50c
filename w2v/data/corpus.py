"""A run's data: what it indexes, what it holds out, and the plans over both."""

import contextlib
import functools
import itertools
import json
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from w2v.data.augment import NOISE, ROOMS, AugmentConfig, Augmenter
from w2v.data.index import UNUSABLE, CorpusIndex
from w2v.data.loader import LoaderConfig
from w2v.data.overlap import REASON, overlapping_rows
from w2v.data.plan import Plan
from w2v.data.scan import scan
from w2v.data.selection import (
    HELD_OUT_SHARE,
    MOST_ROWS_BY_SPEAKER,
    Limits,
    Selection,
    UtteranceFilter,
    check_enough_left,
    rejections,
    select,
)
from w2v.data.sources import Source, open_source
from w2v.data.sources.config import SourceConfig
from w2v.data.sources.splits import TEST, TRAIN, VALID, folder_of, splits_of
from w2v.data.utterance import Reject, Utterance
from w2v.errors import W2VError, require
from w2v.utils.files import write_text
from w2v.utils.log import counted, duration
from w2v.utils.settings import SAMPLE_RATE, as_paths, check_range, setting

logger = logging.getLogger(__name__)

# Both are keyed by the setting that names the corpus, and always have "data".
Corpora = dict[str, list[Source]]
Indexes = dict[str, CorpusIndex]
SPEECH = ("data", "valid")
_ROWS_TRIED = 2_000  # where a sample stands for a whole corpus
_VALIDATION_SEED = 0  # the same crops and negatives in every validation of every run
_FEW_HELD_OUT = 10  # utterances; with fewer, a single one can decide which update is best
_BIN_EDGES = (0, 0.5, 1, 2, 4, 6, 8, 10, 12, 15, 20, 30, 60, 600)


@dataclass
class CorpusConfig(SourceConfig):
    data: Any = setting(
        None,
        "a folder, an audio file, a list, shards, demo, or [several]",
        common=True,
        role="corpus",
    )
    valid: Any = setting(
        None, "the validation corpus; null holds out some of data", common=True, role="corpus"
    )
    valid_share: float | None = setting(
        None, "share of audio held out without valid, by speaker; null: 1% of the utterances"
    )
    allow_overlap: bool = setting(
        False, "train on audio that is also validated on, as to see whether a model can overfit"
    )
    weights: list[float] | None = setting(None, "passes over each corpus of data in an epoch")
    temperature: float | None = setting(
        None, "mix the corpora of data by hours ** (1 / this); 2 to 5 lifts the small ones"
    )
    min_seconds: float | None = setting(None, "leave out shorter utterances")
    max_seconds: float | None = setting(None, "leave out longer utterances")
    seed: int = setting(1, "decides the first weights, the plan and dropout")
    loader: LoaderConfig = field(default_factory=LoaderConfig)
    augment: AugmentConfig = field(default_factory=AugmentConfig)

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.data, "Say what to use: data=FOLDER, data=LIST or data=demo.")
        self.data = as_paths(self.data)
        self.valid = as_paths(self.valid)
        check_range("", self, "valid_share", at_least=0, below=0.5)
        check_range("", self, "min_seconds", at_least=0)
        check_range("", self, "max_seconds", above=0)
        check_range("", self, "temperature", at_least=1)
        require(not (self.weights and self.temperature), "Give weights= or temperature=, not both.")
        check_range("", self, "seed", at_least=0, below=2**63)
        require(
            (self.min_seconds or 0) <= (self.max_seconds or float("inf")),
            f"min_seconds={self.min_seconds} is above max_seconds={self.max_seconds}. Swap them.",
        )
        require(
            self.weights is None
            or (len(self.weights) == len(self.data) and all(0 < w <= 1000 for w in self.weights)),
            f"weights={self.weights} needs a number above 0 and at most 1000 for each of the "
            f"{len(self.data)} corpora in data.",
        )


def open_corpora(config: CorpusConfig) -> Corpora:
    """Without `valid=`, a corpus's own validation list or split takes its place.

    Its other splits go under "test", where they only keep their audio out of training.
    """
    given_valid = [open_source(name, config) for name in config.valid or []]
    corpora: Corpora = {"data": [], "valid": list(given_valid), "test": []}
    key_of = {TRAIN: "data", VALID: "test" if given_valid else "valid", TEST: "test"}
    for name in config.data:
        source = open_source(name, config)
        if source.splits and config.split == "auto":
            for split in sorted({TRAIN, *source.splits.values()}):
                corpora[key_of[split]].append(source.only(split))
        else:
            corpora["data"].append(source)
        if not given_valid and source.validation:
            corpora["valid"].append(source.validation)
    for key, names in ((NOISE, config.augment.noise), (ROOMS, config.augment.rooms)):
        corpora[key] = [open_source(name, config.for_other_corpus()) for name in names or []]
    return {key: sources for key, sources in corpora.items() if sources}


def scan_corpora(corpora: Corpora, config: CorpusConfig) -> Indexes:
    timeout = config.loader.timeout_seconds
    indexes = {key: scan(sources, timeout=timeout) for key, sources in corpora.items()}
    if config.split != "all":
        _refuse_packed_splits(corpora["data"], indexes["data"])
    return indexes


def _refuse_packed_splits(sources: list[Source], index: CorpusIndex) -> None:
    """Splits that lie inside the same shards show only in the ids of the members."""
    edges = itertools.pairwise(index.corpus_starts())
    for source, (start, end) in zip(sources, edges, strict=True):
        rows = range(start, end, max(1, (end - start) // _ROWS_TRIED)) if source.shards else ()
        splits = sorted(set(splits_of({folder_of(index[row].id) for row in rows}).values()))
        require(
            not splits,
            f"{source.name} has several splits packed together ({', '.join(splits)}). Give the "
            "folder that it was packed from as data=, or to train on all of it, give split=all.",
        )


def length_limits(config: CorpusConfig, task: UtteranceFilter) -> Limits:
    """Refuses a crop that is too short for the task."""
    crop = round(config.loader.crop_seconds * SAMPLE_RATE)
    verdict = task.admit(Utterance("", ""), crop) if task.admits_by_length else None
    if isinstance(verdict, Reject):
        raise W2VError(
            f"loader.crop_seconds={config.loader.crop_seconds} is impossible ({verdict.reason}). "
            "Raise it."
        )
    return Limits(crop, config.min_seconds, config.max_seconds)


@dataclass
class Corpus:
    """The rows of a run's indexes that its task admits."""

    config: CorpusConfig
    task: UtteranceFilter
    indexes: Indexes
    scored: Sequence[CorpusIndex] = ()  # what else the run is tested on, as by a probe

    def __post_init__(self) -> None:
        self.limits = length_limits(self.config, self.task)
        self.selections = {
            name: select(index, self.task, self.limits)
            for name, index in self.indexes.items()
            if name in SPEECH
        }
        self._plans: dict[float, tuple[Plan, Plan | None]] = {}  # by the seconds of a batch

    def sample(self) -> Iterator[tuple[Utterance, int]]:
        """Utterances from all over the corpus, with their lengths. Most tasks never read them."""
        for selection in self.selections.values():
            for row in selection.rows[:: max(1, len(selection) // _ROWS_TRIED)]:
                yield selection.index[row], int(selection.index.samples[row])

    def augmenter(self, plan: Plan) -> Augmenter | None:
        """None if nothing is augmented. Otherwise the log says what is."""
        if not self.config.augment.is_on:
            return None
        augmenter = Augmenter(self.config.augment, self.indexes, plan.selection)
        for line in augmenter.describe():
            logger.info(line)
        return augmenter

    def rejections(self) -> Iterator[tuple[str, str]]:
        for selection in self.selections.values():
            yield from rejections(selection, self.task, self.limits)
        yield from ((self.indexes["data"][row].where, REASON) for row in self.overlap)

    def check_enough_left(self) -> None:
        """Stop if too much was rejected."""
        config = self.config
        for name, selection in self.selections.items():
            label = ", ".join(getattr(config, name) or ["the validation set that comes with data"])
            limit = config.loader.max_rejected_share
            check_enough_left(label, selection, self.task, self.limits, limit)
        require(
            len(self.split[0]),
            f"All the audio in {', '.join(config.data)} is also held out for validation or "
            "testing, by its path or as a copy, so nothing is left to train on. Give data= and "
            "valid= different audio. To overfit on purpose, give allow_overlap=true.",
        )
        if self.overlap:
            count = counted(len(self.overlap), "utterance")
            logger.info(f"left out of training: {count} whose audio is also validated or tested on")

    def plans(self, batch_seconds: float) -> tuple[Plan, Plan | None]:
        """The plans for training and for validation. A huge corpus takes long, so they are kept."""
        if batch_seconds not in self._plans:
            train, valid = self.split
            if learnt := self.learnt_held_out:
                everything = self.selections["data"]
                train = everything.subset(np.isin(everything.rows, np.append(train.rows, learnt)))
            batch = round(batch_seconds * SAMPLE_RATE)
            plan = Plan(train, batch, self.config.seed, self.weights(train))
            valid_plan = Plan(valid, batch, _VALIDATION_SEED) if len(valid) else None
            self._plans[batch_seconds] = plan, valid_plan
        return self._plans[batch_seconds]

    def weights(self, train: Selection) -> list[float] | None:
        """Passes over each corpus in an epoch. A temperature keeps the epoch's length."""
        if self.config.temperature is None or not len(train):
            return self.config.weights
        edges = itertools.pairwise(train.corpus_starts())
        sizes = np.array([train.index.hours(train.rows[start:end]) for start, end in edges])
        shares = sizes ** (1 / self.config.temperature)
        return (shares / np.sum(shares) * np.sum(sizes) / sizes.clip(min=1e-9)).tolist()

    @functools.cached_property
    def split(self) -> tuple[Selection, Selection]:
        """The rows for training, and those for validation."""
        train, valid = self._split_with_overlap
        if self.overlap:
            train = train.subset(~np.isin(train.rows, self.overlap))
        return train, valid

    @functools.cached_property
    def learnt_held_out(self) -> list[int]:
        """The held-out rows that are trained on too. Those of `valid=` never are."""
        _, valid = self.split
        return np.setdiff1d(valid.rows, self.overlap).tolist() if self._learns_held_out else []

    @property
    def _learns_held_out(self) -> bool:
        return self.task.learns_held_out and "valid" not in self.selections

    @functools.cached_property
    def overlap(self) -> list[int]:
        """The rows of data that are not trained on, because their audio is also held out."""
        if self.config.allow_overlap:
            return []
        train, valid = self._split_with_overlap
        indexes = [self.indexes[key] for key in ("valid", "test") if key in self.indexes]
        indexes += self.scored
        held_out = [(index, np.flatnonzero(index.samples != UNUSABLE)) for index in indexes]
        timeout = self.config.loader.timeout_seconds
        tested = []
        if self._learns_held_out:
            tested = overlapping_rows(valid.index, valid.rows, held_out, timeout)
        if valid.index is train.index:
            held_out.append((valid.index, valid.rows))
        return overlapping_rows(train.index, train.rows, held_out, timeout) + tested

    def stored_overlap(self, run: Path, is_resumed: bool) -> list[int]:
        """A run keeps the overlap that it began with, so that a lost file changes no plan."""
        path = run / "overlap.json"
        if is_resumed:
            with contextlib.suppress(OSError, ValueError):
                return list(json.loads(path.read_text()))
        write_text(path, json.dumps(self.overlap))
        return self.overlap

    @functools.cached_property
    def _split_with_overlap(self) -> tuple[Selection, Selection]:
        if "valid" in self.selections:
            return self.selections["data"], self.selections["valid"]
        share = self.config.valid_share
        everything = self.selections["data"]
        labels = (self.task.class_of(everything.index[row]) for row in everything.rows)
        if first := next(labels, None):
            return everything.hold_out_classes(
                HELD_OUT_SHARE if share is None else share, [first, *labels]
            )
        return everything.hold_out() if share is None else everything.hold_out_speakers(share)


def length_histogram(index: CorpusIndex) -> list[tuple[str, int]]:
    """Utterances per range of lengths, without the empty ranges at either end."""
    seconds = index.samples[index.samples != UNUSABLE] / SAMPLE_RATE
    counts = np.histogram(seconds, [*_BIN_EDGES, np.inf])[0]
    labels = [f"{low}-{high} s" for low, high in itertools.pairwise(_BIN_EDGES)] + [
        f"{_BIN_EDGES[-1]}+ s"
    ]
    used = np.flatnonzero(counts)
    bins = list(zip(labels, counts.tolist(), strict=True))
    return bins[used[0] : used[-1] + 1] if len(used) else []


def describe_plans(
    train: Plan, valid: Plan | None, last_update: int, names: list[str], has_twin: bool
) -> list[str]:
    def size(plan: Plan) -> str:
        selection = plan.selection
        seconds = 3600 * selection.index.hours(selection.rows)
        return f"{counted(len(selection), 'utterance')}, {duration(seconds)}"

    held = ""
    if valid and valid.selection.index is train.selection.index:
        rest = train.selection
        if has_twin:
            rest = rest.subset(~np.isin(rest.rows, valid.selection.rows))
        twin = " from the head's twin, which is what validation scores" * has_twin
        held = f" (held out{twin}{_speakers_held_out(rest, valid.selection)})"
        if len(valid.selection) < _FEW_HELD_OUT:
            held += ". With so few, best.pt is chosen largely by chance. Give valid= with more"
    epochs = last_update / train.updates_per_epoch
    return [
        f"training on {size(train)}",
        *(_shares(train, names) if len(names) > 1 else []),
        f"validating on {size(valid)}{held}" if valid else "nothing is held out, so no best.pt",
        f"{counted(train.updates_per_epoch, 'update')} per epoch, of up to "
        f"{train.batch_samples / SAMPLE_RATE:g} s each; {counted(last_update, 'update')} "
        f"{'is' if last_update == 1 else 'are'} {epochs:.2f} epochs",
    ]


def _shares(plan: Plan, names: list[str]) -> Iterator[str]:
    selection = plan.selection
    edges = selection.corpus_starts()
    for corpus, name in enumerate(names):
        seconds = 3600 * selection.index.hours(selection.rows[edges[corpus] : edges[corpus + 1]])
        drawn = plan.drawn_samples[corpus]
        yield (
            f"  {drawn / plan.drawn_samples.sum():6.1%} from {name}: {duration(seconds)}, "
            f"{drawn / SAMPLE_RATE / (seconds or 1):.2f} passes an epoch"
        )


def _speakers_held_out(train: Selection, valid: Selection) -> str:
    if len(train) > MOST_ROWS_BY_SPEAKER:
        return ""
    speakers = set(valid.speakers())
    if not all(speakers) or speakers & set(train.speakers()):
        return ""
    return f": {counted(len(speakers), 'whole speaker')}"
