"""Is the representation any good? A linear classifier on frozen features, beside two baselines."""

import functools
import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from w2v.data.batch import Example, LocalBatch
from w2v.data.index import UNUSABLE, CorpusIndex, stable_hash
from w2v.data.overlap import overlapping_rows
from w2v.data.scan import scan
from w2v.data.selection import commonest_reason
from w2v.data.sources import Source, open_source
from w2v.data.sources.config import SourceConfig
from w2v.errors import W2VError, require
from w2v.evaluation import linear
from w2v.evaluation.scores import BASELINES, random_twin
from w2v.inference.alignments import Alignments
from w2v.inference.extract import ALL
from w2v.inference.featurizer import Featurizer, Found
from w2v.models.base import Encoder, evaluating
from w2v.models.geometry import Geometry
from w2v.models.log_mel import EVERY_10_MS, LogMel
from w2v.models.recogniser import layers_like_c
from w2v.utils.log import bar, counted
from w2v.utils.settings import (
    SAMPLE_RATE,
    as_paths,
    check_limit,
    check_range,
    free_setting,
    setting,
)

logger = logging.getLogger(__name__)

WEIGHTED = "weighted sum"
_MOST_VALUES = 1 << 28  # of all layers' frames in one set: 1 GiB
_BASELINE_BINS = 40  # a stronger baseline on spoken digits than 80


@dataclass
class ProbeConfig(SourceConfig):
    train: Any = setting(
        None,
        "tables with path and label columns; with alignments, any corpus",
        common=True,
        role="corpus",
    )
    test: Any = setting(
        None,
        "the test tables; null: leave out one speaker of train at a time",
        common=True,
        role="corpus",
    )
    alignments: Any = setting(
        None, "CTM files, to probe frames instead of utterances", role="input"
    )
    layer: str = free_setting("c", "the layer to probe", common=True)
    spans: int = free_setting(4, "an utterance's features are averaged over this many equal parts")
    max_frames: int = free_setting(
        100_000, "frames are thinned evenly to about this many in each set"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self.train = as_paths(self.train)
        self.test = as_paths(self.test)
        self.alignments = as_paths(self.alignments)
        check_range("", self, "spans max_frames", at_least=1)
        check_limit("", self, "spans", 1_000)
        require(self.layer != "codes", "Codes are names, not quantities. Probe layer=q instead.")


@dataclass
class _Set:
    features: dict[str, Tensor]  # by source: [rows, width]
    labels: np.ndarray
    speakers: np.ndarray  # empty strings where the list names none
    utterances: np.ndarray


class Probe:
    def __init__(self, config: ProbeConfig) -> None:
        require(config.train, "Give the labelled audio as train=LIST, and test=LIST.")
        self.config = config
        self.layer_weights: dict[str, float] = {}  # in the latest weighted sum
        self._latest: dict[str, float] = {}

    def sources(self) -> list[Source]:
        return [source for sources in self._sources.values() for source in sources]

    @functools.cached_property
    def indexes(self) -> dict[str, CorpusIndex]:
        """Of "train", and of any "test"."""
        return {part: scan(sources) for part, sources in self._sources.items()}

    def check(self) -> None:
        """Refuse lists that cannot work now, and not hours into a run."""
        require(self.config.layer != ALL, "probe.layer names one layer. For all, run `w2v probe`.")
        for part in self.indexes:
            self._rows(part)

    def __call__(self, model: Encoder) -> dict[str, float]:
        """For the trainer, at each validation. The baselines are computed once."""
        try:
            with evaluating(model):
                self._latest |= self.scores(model, baselines=not self._latest)
        except W2VError as error:  # a failed probe is no reason to lose the run
            logger.info(f"The probe failed: {error}")
            return {}
        names = {"trained": "", "random weights": "_random", "log-mel": "_log_mel"}
        return {f"probe_accuracy{names[source]}": score for source, score in self._latest.items()}

    def scores(self, model: Encoder, baselines: bool = True) -> dict[str, float]:
        """Accuracy from 0 to 1: `trained`, or each layer and their sum; then the baselines."""
        every_layer = [name for name in model.layer_names() if name != "codes"]
        is_all = self.config.layer == ALL
        layer = "c" if is_all else self.config.layer  # whose frames are labelled
        trained = Featurizer(model, every_layer if is_all else layer)
        geometry = model.layer_geometry(layer)
        if baselines:
            untrained = Featurizer(random_twin(model), layer)
            # For whole utterances, the baseline is the same beside any model.
            log_mel = LogMel(geometry if self._alignments else EVERY_10_MS, _BASELINE_BINS)

        def features(local: LocalBatch) -> Iterator[Found]:
            for example, name, x in trained.of_layers(local, trained.layers):
                if self._alignments:  # a faster layer gives its frame nearest to each labelled one
                    x = x[_nearest(model.layer_geometry(name), len(x), geometry, example)]
                yield example, name if is_all else "trained", x
            if baselines:
                yield from ((example, BASELINES[0], x) for example, x in untrained(local))
                yield from ((e, BASELINES[1], _log_mel(log_mel, e)) for e in local.examples)

        most = self.config.max_frames
        if is_all and self._alignments:
            most = min(most, _MOST_VALUES // sum(model.layer_widths().values()))
            if most < self.config.max_frames:
                logger.info(f"To hold every layer, frames are thinned to about {most:,} a set.")
        train = self._collect("train", features, trained, geometry, most)
        require(
            len(set(train.labels)) > 1, "A probe needs at least two different labels in train=."
        )
        test = train
        folds: list[tuple[Any, Any]] = [(slice(None), slice(None))]
        if self.config.test:
            test = self._collect("test", features, trained, geometry, most)
        else:
            speakers = sorted(set(train.speakers))
            require(
                len(speakers) > 1 and all(speakers),
                "Give test=LIST, or a speaker column with two or more to leave out in turn.",
            )
            folds = [(train.speakers != name, train.speakers == name) for name in speakers]

        rows = {name: [name] for name in (trained.layers if is_all else ["trained"])}
        if is_all:
            rows[WEIGHTED] = layers_like_c(model)
        rows |= {name: [name] for name in BASELINES if baselines}
        scores = {}
        with bar("fitting", "probe", len(rows)) as progress:
            for row, sources in rows.items():
                fits = [_fit(sources, train, fitted, test, tested) for fitted, tested in folds]
                scores[row] = float(np.mean([fit.accuracy for fit in fits]))
                if row == WEIGHTED:
                    shares = np.mean([fit.shares for fit in fits], axis=0).tolist()
                    self.layer_weights = dict(zip(sources, shares, strict=True))
                progress.update()
        return scores

    @functools.cached_property
    def _alignments(self) -> Alignments | None:
        return Alignments(self.config.alignments) if self.config.alignments else None

    @functools.cached_property
    def _sources(self) -> dict[str, list[Source]]:
        parts = {"train": self.config.train, "test": self.config.test}
        return {
            part: [open_source(name, self.config) for name in names]
            for part, names in parts.items()
            if names
        }

    def _names(self, part: str) -> str:
        return ", ".join(getattr(self.config, part))

    def _rows(self, part: str) -> np.ndarray:
        """The rows to read: those with a label, and for "train" without any audio of "test"."""
        rows = np.flatnonzero(self._has_label(part) & (self.indexes[part].samples != UNUSABLE))
        return np.setdiff1d(rows, self._overlap) if part == "train" else rows

    @functools.cached_property
    def _overlap(self) -> list[int]:
        if "test" not in self.indexes:
            return []
        train = self.indexes["train"]
        usable = np.flatnonzero(train.samples != UNUSABLE)
        overlap = overlapping_rows(train, usable, [(self.indexes["test"], self._rows("test"))])
        if overlap:
            require(
                len(overlap) < len(usable),
                f"All the audio in {self._names('train')} is also in {self._names('test')}, so the "
                "probe would be scored on what it learnt. Give train= and test= different audio.",
            )
            count = counted(len(overlap), "utterance")
            logger.info(f"The probe does not train on {count} whose audio is also in test=.")
        return overlap

    def _has_label(self, part: str) -> np.ndarray:
        """For each row of the index."""
        index = self.indexes[part]
        alignments = self._alignments
        labelled = np.array(
            [bool(alignments.of(row) if alignments else row.label) for row in index]
        )
        fix = (
            "ids that match the alignments' first column" if alignments else "a column named label"
        )
        require(labelled.any(), f"{self._names(part)} has no labels. It needs {fix}.")
        return labelled

    def _collect(
        self,
        part: str,
        features_of: Callable[[LocalBatch], Iterable[Found]],
        reader: Featurizer,
        geometry: Geometry,
        most_frames: int,
    ) -> _Set:
        index = self.indexes[part]
        rows = self._rows(part)
        rejected = [
            (index[row].where, index[row].problem or "no label: the list gives none")
            for row in np.flatnonzero(~self._has_label(part) | (index.samples == UNUSABLE))
        ]
        every = 1 + int(index.samples[rows].sum()) // geometry.stride // most_frames
        features: dict[str, list[Tensor]] = defaultdict(list)
        described: list[tuple[str, str, str]] = []  # label, speaker, utterance
        for local in reader.read(index, rows, workers=2):
            rejected += local.named_rejects()
            labelled_as = {id(e): self._labels(e, geometry, every) for e in local.examples}
            pooled: dict[str, dict[int, Tensor]] = defaultdict(dict)
            for example, name, x in features_of(local):
                pooled[name][id(example)] = labelled_as[id(example)][1](torch.from_numpy(x))
            for example in local.examples:
                utterance = example.utterance
                labels = labelled_as[id(example)][0]
                described += [(label, utterance.speaker or "", utterance.id) for label in labels]
                for name, by_example in pooled.items():
                    features[name].append(by_example[id(example)])
        if rejected:
            why = commonest_reason(rejected)
            logger.info(f"The probe leaves out {counted(len(rejected), 'utterance')}. {why}")
        require(described, f"Nothing in {self._names(part)} has both usable audio and a label.")
        columns = (np.array(column) for column in zip(*described, strict=True))
        return _Set({name: torch.cat(features.pop(name)) for name in list(features)}, *columns)

    def _labels(
        self, example: Example, geometry: Geometry, every: int
    ) -> tuple[list[str], Callable[[Tensor], Tensor]]:
        """An example's labels, and how to turn its features [T, C] into one row for each."""
        if not self._alignments:
            spans = self.config.spans
            return [str(example.utterance.label)], lambda x: F.adaptive_avg_pool1d(
                x.T, spans
            ).reshape(1, -1)
        # Each utterance starts at another frame. Its first ones are mostly silence.
        first = stable_hash(example.utterance.id) % every
        frames = np.arange(first, geometry.frames(len(example.audio)), every)
        times = (frames * geometry.stride + geometry.centre(0)) / SAMPLE_RATE
        labels = self._alignments.labels_at(example.utterance, times)
        covered = frames[[label is not None for label in labels]]
        return [label for label in labels if label is not None], lambda x: x[covered]


def _nearest(layer: Geometry, count: int, labelled: Geometry, example: Example) -> np.ndarray:
    """Which of a layer's `count` frames is nearest in time to each labelled frame."""
    centres = labelled.centre(0) + labelled.stride * np.arange(labelled.frames(len(example.audio)))
    return np.rint((centres - layer.centre(0)) / layer.stride).astype(int).clip(0, count - 1)


def _log_mel(log_mel: LogMel, example: Example) -> np.ndarray:
    """Standardised per utterance, as the model's own first norm does."""
    x = log_mel.of(torch.from_numpy(example.audio))
    return ((x - x.mean()) / (x.std() + 1e-5)).numpy()


def _fit(sources: list[str], train: _Set, fitted: Any, test: _Set, tested: Any) -> linear.Fit:
    classes, labels = np.unique(train.labels[fitted], return_inverse=True)
    number = {label: i for i, label in enumerate(classes)}
    answers = torch.tensor([number.get(label, -1) for label in test.labels[tested]])
    by_speaker = len(set(train.speakers[fitted])) > 1
    groups = np.unique(
        (train.speakers if by_speaker else train.utterances)[fitted], return_inverse=True
    )[1]
    return linear.fit_and_score(
        (torch.stack([train.features[name][fitted] for name in sources]), torch.from_numpy(labels)),
        torch.from_numpy(groups),
        (torch.stack([test.features[name][tested] for name in sources]), answers),
    )
