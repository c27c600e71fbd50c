"""Is the representation any good? A linear classifier on frozen features, beside two baselines."""

import functools
import json
import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from w2v.checkpoints.loading import load_pretrained
from w2v.data.batch import Example
from w2v.data.batcher import LocalBatch
from w2v.data.index import UNUSABLE, CorpusIndex
from w2v.data.scan import scan
from w2v.data.selection import commonest_reason
from w2v.data.source import SourceConfig
from w2v.errors import W2VError, require
from w2v.inference import linear
from w2v.inference.alignments import Alignments
from w2v.inference.featurizer import Featurizer
from w2v.models.base import Encoder, evaluating
from w2v.models.geometry import Geometry
from w2v.models.log_mel import LogMel
from w2v.ops.backend import tuned_for
from w2v.utils.devices import DEVICES, pick_device
from w2v.utils.files import write_text
from w2v.utils.log import counted
from w2v.utils.outputs import Output
from w2v.utils.settings import (
    CHECKPOINT_HELP,
    SAMPLE_RATE,
    CommandConfig,
    as_paths,
    check_choice,
    check_limit,
    check_range,
    setting,
)

logger = logging.getLogger(__name__)

FeatureSource = Callable[[LocalBatch], Iterable[tuple[Example, np.ndarray]]]
_BASELINE_BINS = 40  # a stronger baseline on spoken digits than 80


@dataclass
class ProbeConfig(SourceConfig):
    train: Any = setting(
        None, "tables with path and label columns; with alignments, any corpus", common=True
    )
    test: Any = setting(
        None, "the same; null: leave out one speaker of train at a time", common=True
    )
    alignments: Any = setting(None, "CTM files, to probe frames instead of utterances")
    layer: str = setting("c", "the layer to probe", common=True)
    spans: int = setting(4, "an utterance's features are averaged over this many equal parts")
    max_frames: int = setting(100_000, "frames are thinned evenly to about this many in each set")

    def __post_init__(self) -> None:
        super().__post_init__()
        self.train = as_paths(self.train)
        self.test = as_paths(self.test)
        self.alignments = as_paths(self.alignments)
        check_range("", self, "spans max_frames", at_least=1)
        check_limit("", self, "spans", 1_000)
        require(self.layer != "codes", "Codes are names, not quantities. Probe layer=q instead.")


@dataclass
class ProbeCommand(CommandConfig, ProbeConfig):
    checkpoint: str | None = setting(None, CHECKPOINT_HELP, common=True)
    device: str = setting("auto", "auto, cpu or cuda")
    out: str | None = setting(None, "a JSON file for the accuracies")

    def output(self) -> Output | None:
        if not self.out:
            return None
        return Output(Path(self.out).expanduser(), "JSON", [".json", ".jsonl"])


def probe_checkpoint(config: ProbeCommand, in_sweep: bool = False) -> None:
    require(config.checkpoint, "Say what to probe: w2v probe checkpoint=RUN train=LIST test=LIST.")
    check_choice("", config, "device", DEVICES)
    probe = Probe(config)
    device = pick_device(config.device)
    with tuned_for(device):
        scores = probe.scores(load_pretrained(str(config.checkpoint)).model.to(device))
    unit = "frames" if config.alignments else "utterances"
    split = "" if config.test else ", leaving out one speaker at a time"
    logger.info(f"\nAccuracy of a linear classifier on {unit}, layer {config.layer}{split}:")
    for source, accuracy in scores.items():
        logger.info(f"  {source:15} {accuracy:6.1%}")
    if config.out:
        # A sweep's files are numbered, so they say what they are of.
        job = {"layer": config.layer, "checkpoint": config.checkpoint} if in_sweep else {}
        write_text(Path(config.out).expanduser(), json.dumps(scores | job) + "\n")
        logger.info(f"Wrote {config.out}.")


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
        self._latest: dict[str, float] = {}

    def check(self) -> None:
        """Refuse lists that cannot work now, and not hours into a run."""
        for data in filter(None, (self.config.train, self.config.test)):
            self._labelled(data)

    def __call__(self, model: Encoder) -> dict[str, float]:
        """For the trainer, at each validation. The baselines are computed once."""
        try:
            with evaluating(model):
                self._latest |= self.scores(model, baselines=not self._latest)
        except W2VError as error:  # no reason to lose the run
            logger.info(f"The probe failed: {error}")
            return {}
        names = {"trained": "", "random weights": "_random", "log-mel": "_log_mel"}
        return {f"probe_accuracy{names[source]}": score for source, score in self._latest.items()}

    def scores(self, model: Encoder, baselines: bool = True) -> dict[str, float]:
        """Accuracy from 0 to 1: `trained`, and as baselines `random weights` and `log-mel`."""
        trained = Featurizer(model, self.config.layer)
        sources: dict[str, FeatureSource] = {"trained": trained}
        if baselines:
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(0)
                untrained = type(model)(model.config).to(trained.device).eval()
            sources["random weights"] = Featurizer(untrained, self.config.layer)
            sources["log-mel"] = functools.partial(
                _log_mel, LogMel(trained.geometry, _BASELINE_BINS)
            )
        train = self._collect(self.config.train, sources, trained)
        require(
            len(set(train.labels)) > 1, "A probe needs at least two different labels in train=."
        )
        if self.config.test:
            test = self._collect(self.config.test, sources, trained)
            return {
                name: _accuracy(name, train, slice(None), test, slice(None)) for name in sources
            }
        speakers = sorted(set(train.speakers))
        require(
            len(speakers) > 1 and all(speakers),
            "Give test=LIST, or a speaker column with two or more speakers to leave out in turn.",
        )
        folds = [train.speakers == speaker for speaker in speakers]
        return {
            name: float(np.mean([_accuracy(name, train, ~fold, train, fold) for fold in folds]))
            for name in sources
        }

    @functools.cached_property
    def _alignments(self) -> Alignments | None:
        return Alignments(self.config.alignments) if self.config.alignments else None

    def _labelled(self, data: list[str]) -> tuple[CorpusIndex, np.ndarray]:
        index = scan(data, self.config)
        alignments = self._alignments
        labelled = np.array(
            [bool(alignments.of(row) if alignments else row.label) for row in index]
        )
        fix = (
            "ids that match the alignments' first column" if alignments else "a column named label"
        )
        require(labelled.any(), f"{', '.join(data)} has no labels. It needs {fix}.")
        return index, labelled

    def _collect(
        self, data: list[str], sources: dict[str, FeatureSource], reader: Featurizer
    ) -> _Set:
        geometry = reader.geometry
        index, labelled = self._labelled(data)
        rows = np.flatnonzero(labelled & (index.samples != UNUSABLE))
        rejected = [
            (index[row].where, index[row].problem or "no label: the list gives none")
            for row in np.setdiff1d(np.arange(len(index)), rows)
        ]
        every = 1 + int(index.samples[rows].sum()) // geometry.stride // self.config.max_frames
        features: dict[str, list[Tensor]] = {name: [] for name in sources}
        described: list[tuple[str, str, str]] = []  # label, speaker, utterance
        for local in reader.read(index, rows, workers=2):
            rejected += local.named_rejects()
            found = {name: {id(e): x for e, x in run(local)} for name, run in sources.items()}
            for example in local.examples:
                labels, reduce = self._labels(example, geometry, every)
                utterance = example.utterance
                described += [(label, utterance.speaker or "", utterance.id) for label in labels]
                for name in sources:
                    features[name].append(reduce(torch.from_numpy(found[name][id(example)])))
        if rejected:
            why = commonest_reason(iter(rejected))
            logger.info(f"The probe leaves out {counted(len(rejected), 'utterance')}. {why}")
        require(described, f"Nothing in {', '.join(data)} has both usable audio and a label.")
        columns = (np.array(column) for column in zip(*described, strict=True))
        return _Set({name: torch.cat(parts) for name, parts in features.items()}, *columns)

    def _labels(
        self, example: Example, geometry: Geometry, every: int
    ) -> tuple[list[str], Callable[[Tensor], Tensor]]:
        """An example's labels, and how to turn its features [T, C] into one row for each."""
        if not self._alignments:
            spans = self.config.spans
            return [str(example.utterance.label)], lambda x: F.adaptive_avg_pool1d(
                x.T, spans
            ).reshape(1, -1)
        frames = np.arange(0, geometry.frames(len(example.audio)), every)
        times = (frames * geometry.stride + geometry.centre(0)) / SAMPLE_RATE
        labels = self._alignments.labels_at(example.utterance, times)
        covered = frames[[label is not None for label in labels]]
        return [label for label in labels if label is not None], lambda x: x[covered]


def _log_mel(log_mel: LogMel, local: LocalBatch) -> Iterable[tuple[Example, np.ndarray]]:
    """Standardised per utterance, as the model's own first norm does."""
    for example in local.examples:
        x = log_mel.of(torch.from_numpy(example.audio))
        yield example, ((x - x.mean()) / (x.std() + 1e-5)).numpy()


def _accuracy(source: str, train: _Set, fitted: Any, test: _Set, tested: Any) -> float:
    classes, labels = np.unique(train.labels[fitted], return_inverse=True)
    number = {label: i for i, label in enumerate(classes)}
    answers = torch.tensor([number.get(label, -1) for label in test.labels[tested]])
    by_speaker = len(set(train.speakers[fitted])) > 1
    groups = np.unique(
        (train.speakers if by_speaker else train.utterances)[fitted], return_inverse=True
    )[1]
    return linear.accuracy(
        (train.features[source][fitted], torch.from_numpy(labels)),
        torch.from_numpy(groups),
        (test.features[source][tested], answers),
    )
