"""What a run measures at each validation: the task on held-out audio, and any probe."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from w2v.data.batch import Batch, collate
from w2v.data.loader import Loader
from w2v.data.plan import Plan
from w2v.evaluation.probe import Probe
from w2v.models.base import evaluating
from w2v.ops.backend import tuned_for
from w2v.tasks.base import summary_of
from w2v.tasks.downstream import DownstreamTask, Predictions
from w2v.training.step import Step, to_host
from w2v.utils.devices import autocast
from w2v.utils.process import heartbeat

_SAMPLES_SHOWN = 3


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
        values = {f"valid_{name}": value for name, value in summary.items()}
        evaluation = Evaluation(values, group.gather(rejects), total.samples)
        if isinstance(task, DownstreamTask):
            evaluation.outputs = task.pack_outputs(task.thin_outputs(group.gather(total.outputs)))
        return evaluation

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
class Probing:
    """The accuracy of a linear probe on the encoder, which rank 0 fits."""

    step: Step
    probe: Probe

    def __call__(self, update: int) -> Evaluation:
        step = self.step
        # Under training's tuning, cuDNN would search for a kernel for each of the probe's shapes.
        with tuned_for(step.device):
            return Evaluation(step.group.on_main(lambda: self.probe(step.task.model)))
