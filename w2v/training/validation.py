"""One pass over the validation plan, whose crops and negatives never change."""

from typing import Any, NamedTuple

import torch

from w2v.data.batch import Batch, collate
from w2v.data.loader import Loader
from w2v.data.plan import Plan
from w2v.models.base import evaluating
from w2v.tasks.base import Metrics, summary_of
from w2v.training.step import Step, to_host
from w2v.utils.devices import autocast
from w2v.utils.heartbeat import heartbeat


class Validation(NamedTuple):
    values: dict[str, float]  # the task's summary over all ranks
    rejects: list[tuple[str, str]]
    samples: list[dict[str, str]]  # this rank's
    outputs: dict[str, Any]  # for a checkpoint of these weights


@torch.no_grad()
def validate(step: Step, loader: Loader, plan: Plan, update: int) -> Validation:
    task = step.task
    group = step.group

    def add(sums: Metrics, batches: list[Batch]) -> Metrics:
        for batch in batches:
            with autocast(step.device, step.precision):
                found = task.evaluate(step.to_device(batch), update)
            sums = {name: sums.get(name, 0) + value.double() for name, value in found.items()}
            heartbeat()
        return sums

    rejects = []
    with evaluating(task):
        sums = add({}, [collate([])])  # all that a rank without audio has
        epoch = range(1, plan.updates_per_epoch + 1)
        for local in loader.local_batches(plan.pieces(u, group.rank, group.size) for u in epoch):
            for attempt in step.batcher.attempts(local):
                with attempt:
                    sums = add(sums, local.batches)
            rejects += local.named_rejects()
    values = summary_of(task, group.sum(to_host(sums)))
    outputs = task.pack_outputs(group.gather(task.take_outputs()))
    return Validation(values, group.gather(rejects), task.take_samples(), outputs)
