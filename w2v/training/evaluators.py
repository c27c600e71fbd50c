"""What a run measures at each validation: the task on held-out audio, the rank, and any scores."""

import functools
import logging
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from w2v.data.batch import Batch, Example, collate
from w2v.data.index import CorpusIndex
from w2v.data.loader import Loader
from w2v.data.plan import Plan
from w2v.data.sources import Source
from w2v.errors import W2VError, require
from w2v.evaluation.probe import Probe
from w2v.evaluation.scores import LabelledSet, best_layer
from w2v.models.base import Encoder, evaluating
from w2v.ops.backend import tuned_for
from w2v.ops.lengths import Lengths
from w2v.ops.rank import effective_rank, rank_me
from w2v.tasks.base import summary_of
from w2v.tasks.downstream import DownstreamTask, Predictions
from w2v.training.config import TrainConfig
from w2v.training.step import Step, to_host
from w2v.training.verdict import BASELINE_SUFFIXES
from w2v.utils.devices import autocast
from w2v.utils.process import heartbeat
from w2v.utils.settings import SAMPLE_RATE

logger = logging.getLogger(__name__)

_SAMPLES_SHOWN = 3
_RANK_SAMPLES = 30 * SAMPLE_RATE  # the audio on which the layers' ranks are measured
_RANK_FIELDS = {"c": "effective_rank", "z": "effective_rank_z"}


@dataclass
class Evaluation:
    values: dict[str, float] = field(default_factory=dict)  # by their names in metrics.jsonl
    rejects: list[tuple[str, str]] = field(default_factory=list)
    samples: list[dict[str, str]] = field(default_factory=list)  # for people to read
    outputs: dict[str, Any] = field(default_factory=dict)  # stored with the weights that gave them

    def row(self) -> dict[str, Any]:
        return {**self.values, "samples": self.samples} if self.samples else self.values

    def scores(self) -> dict[str, float]:
        """What `Task.selection_score` gets: validation's values have the task's own names."""
        return {name.removeprefix("valid_"): value for name, value in self.values.items()}


# It takes the update's number. Every rank calls it, and gets the same values.
Evaluator = Callable[[int], Evaluation]


def evaluate(evaluators: list[Evaluator], update: int) -> Evaluation:
    joined = Evaluation()
    for evaluator in evaluators:
        evaluation = evaluator(update)
        joined.values |= evaluation.values
        joined.rejects += evaluation.rejects
        joined.samples += evaluation.samples
        joined.outputs |= evaluation.outputs
    return joined


@dataclass
class Validation:
    """One pass over the validation plan, whose crops and negatives never change."""

    step: Step
    loader: Loader
    plan: Plan

    @torch.no_grad()
    def __call__(self, update: int) -> Evaluation:
        task = self.step.task
        group = self.step.group
        epoch = range(1, self.plan.updates_per_epoch + 1)
        pieces = (self.plan.pieces(number, group.rank, group.size) for number in epoch)
        rejects = []
        with evaluating(task):
            # The empty batch gives a rank without audio its zeros.
            total = self._add(Predictions({}, [], []), [collate([])], update)
            for local in self.loader.local_batches(pieces):
                for attempt in self.step.batcher.attempts(local):
                    with attempt:
                        total = self._add(total, local.batches, update)
                rejects += local.named_rejects()
        summary = summary_of(task, group.sum(to_host(total.sums)))
        stored = {}
        if isinstance(task, DownstreamTask):
            outputs = task.thin_outputs(group.gather(total.outputs))
            summary |= task.summarise_outputs(outputs)
            stored = task.pack_outputs(outputs)
        values = {f"valid_{name}": value for name, value in summary.items()}
        return Evaluation(values, group.gather(rejects), total.samples, stored)

    def _add(self, total: Predictions, batches: list[Batch], update: int) -> Predictions:
        """`total` is left as it is, so that the batches can be retried if memory runs out."""
        task = self.step.task
        sums, samples, outputs = total
        for batch in batches:
            with autocast(self.step.device, self.step.precision):
                if isinstance(task, DownstreamTask):
                    predictions = task.predict(self.step.to_device(batch), update)
                    samples = (samples + predictions.samples)[:_SAMPLES_SHOWN]
                    outputs = task.thin_outputs(outputs + predictions.outputs)
                    metrics = predictions.sums
                else:
                    metrics = task.evaluate(self.step.to_device(batch), update)
            sums = {name: sums.get(name, 0) + value.double() for name, value in metrics.items()}
            heartbeat()
        return Predictions(sums, samples, outputs)


@dataclass
class Measuring:
    """A measurement of the encoder that rank 0 makes alone, while the others wait."""

    step: Step
    measure: Callable[[int], dict[str, float]]  # takes the update's number

    def __call__(self, update: int) -> Evaluation:
        # Under training's tuning, cuDNN would search for a kernel for each new shape.
        with tuned_for(self.step.device):
            return Evaluation(self.step.group.on_main(lambda: self.measure(update)))


@dataclass
class LayerRanks:
    """How many directions each layer uses, on the first audio of a plan, without any mask.

    `rank_LAYER` is RankMe over the frames of all that audio. It stays high while a layer has small
    noise in many directions, so the collapse alarm reads each utterance's participation ratio.
    """

    step: Step
    loader: Loader
    plan: Plan

    @torch.no_grad()
    def __call__(self, update: int) -> dict[str, float]:
        (local,) = self.loader.local_batches([self.plan.first_pieces(_RANK_SAMPLES)])
        utterances: dict[str, list[Tensor]] = defaultdict(list)  # by layer, each [T, C]
        with evaluating(self.step.task):
            for example in local.examples:
                for name, frames in self._layers(example, update).items():
                    utterances[name].append(frames)
                heartbeat()
        values = {}
        for name, parts in utterances.items():
            values[f"rank_{name}"] = rank_me(torch.cat(parts))
            if name in _RANK_FIELDS:
                ratios = [effective_rank(x[None], Lengths.of(None, x[None])).item() for x in parts]
                values[_RANK_FIELDS[name]] = float(np.average(ratios, weights=[*map(len, parts)]))
            heartbeat()
        return values

    def _layers(self, example: Example, update: int) -> dict[str, Tensor]:
        task = self.step.task
        is_frozen = isinstance(task, DownstreamTask) and task.is_frozen(update)
        if is_frozen and len(stored := example.extras["features"]):  # the encoder need not run
            # Pooled features have one row, and so no rank.
            return {task.config.layer: torch.tensor(stored)} if len(stored) > 1 else {}
        model = task.model
        names = [name for name in model.layer_names() if name != "codes"]
        waveforms = torch.tensor(example.audio, device=self.step.device)[None]
        # `forward` itself, because a call of a compiled encoder would compile it again.
        layers = model.forward(waveforms, layers=names, update=update).layers
        # A layer with many more frames than c is thinned to as many.
        steps = {name: model.geometry.stride // model.layer_geometry(name).stride for name in names}
        return {name: x[0, :: max(1, steps[name])].clone() for name, x in layers.items()}


class FeatureScores:
    """The scores that `probe.*` and `evaluate.*` ask for. Only rank 0 opens their corpora."""

    def __init__(self, config: TrainConfig) -> None:
        self.config = config
        self.probe = Probe(config.probe) if config.probe.train or config.probe.test else None

    @functools.cached_property
    def labelled(self) -> LabelledSet | None:
        return LabelledSet(self.config.evaluate) if self.config.evaluate.data else None

    def sources(self) -> list[Source]:
        of_probe = self.probe.sources() if self.probe else []
        return of_probe + (self.labelled.sources if self.labelled else [])

    def test_sets(self) -> list[CorpusIndex]:
        """The corpora whose audio the run must not train on."""
        indexes = [self.labelled.index] if self.labelled else []
        if self.probe and self.config.probe.test:
            indexes.append(self.probe.indexes["test"])
        return indexes

    def check(self, model: Encoder) -> None:
        """Refuse what cannot work now, and not hours into the run."""
        names = []
        if self.probe:
            self.probe.check()
            names.append("probe_accuracy")
        if self.labelled:
            self.labelled.layers(model)
            names += [f"evaluate_{name}" for name in self.labelled.names]
            for caution in self.labelled.cautions:
                logger.warning(f"evaluate.data: {caution}")
        best_by = self.config.trainer.best_by
        require(
            not best_by or best_by in names,
            f"trainer.best_by={best_by} is not measured in this run, which has "
            f"{', '.join(names) or 'no score'}. Give its labels in evaluate.* or probe.*.",
        )

    def __call__(self, model: Encoder) -> dict[str, float]:
        """`evaluate_NAME` is the best layer's score. Each layer and baseline adds a suffix."""
        values = self.probe(model) if self.probe else {}
        if not self.labelled:
            return values
        try:
            layers = self.labelled.score(model)
            baselines = self.labelled.baselines(model)
        except W2VError as error:  # audio that has become unreadable is no reason to lose the run
            logger.warning(f"This validation has no scores of evaluate.data: {error}")
            return values
        by_suffix = layers | {BASELINE_SUFFIXES[name]: scores for name, scores in baselines.items()}
        for name in self.labelled.names:
            values[f"evaluate_{name}"] = layers[best_layer(layers, name)][name]
            values |= {f"evaluate_{name}_{key}": scores[name] for key, scores in by_suffix.items()}
        return values
