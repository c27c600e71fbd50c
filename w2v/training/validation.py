"""One pass over the validation plan, whose crops and negatives never change."""

import functools

import torch

from w2v.data.batch import Batch, collate
from w2v.data.plan import Plan
from w2v.tasks.base import Metrics
from w2v.training.monitoring.monitor import summarise
from w2v.training.step import Stepper, to_host
from w2v.utils.devices import autocast
from w2v.utils.heartbeat import heartbeat


@torch.no_grad()
def validate(
    stepper: Stepper, plan: Plan, update: int
) -> tuple[dict[str, float], list[tuple[str, str]]]:
    """The task's summary over all ranks, and what they rejected."""
    task, group = stepper.task, stepper.group

    def add(sums: Metrics, batches: list[Batch]) -> Metrics:
        for batch in batches:
            with autocast(stepper.device, stepper.precision):
                found = task.evaluate(stepper.to_device(batch), update - 1)
            sums = {name: sums.get(name, 0) + value.double() for name, value in found.items()}
            heartbeat()
        return sums

    task.eval()
    sums, rejects = add({}, [collate([])]), []
    updates = range(1, plan.updates_per_epoch + 1)
    for share in stepper.loader.local_batches(
        plan.pieces(u, group.rank, group.size) for u in updates
    ):
        sums = stepper.within_memory(share, functools.partial(add, sums))
        rejects += share.rejects
    task.train()
    return summarise(task, group.sum(to_host(sums))), group.gather(rejects)
