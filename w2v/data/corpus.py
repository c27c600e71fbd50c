"""A run's data: what it indexes, what it holds out, and the plans over both."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from w2v.data.index import CorpusIndex
from w2v.data.manifests import validation_list
from w2v.data.plan import Plan
from w2v.data.scan import scan
from w2v.data.selection import Limits, Selection, check_enough_left, rejections, select
from w2v.data.utterance import Reject, Utterance
from w2v.errors import W2VError
from w2v.tasks.base import Task
from w2v.training.config import TrainConfig
from w2v.utils.settings import SAMPLE_RATE

Indexes = dict[str, CorpusIndex]  # under "data", and "valid" unless a share is held out
_VALIDATION_SEED = 0  # the same crops and negatives in every validation of every run


def scan_corpora(config: TrainConfig) -> Indexes:
    valid = config.valid or [found for path in config.data if (found := validation_list(path))]
    sources = {"data": config.data, "valid": valid}
    timeout = config.loader.timeout_seconds
    return {name: scan(paths, config, timeout) for name, paths in sources.items() if paths}


def length_limits(config: TrainConfig, task: Task) -> Limits:
    crop = round(config.loader.crop_seconds * SAMPLE_RATE)
    if not task.reads_text and isinstance(verdict := task.admit(Utterance("", ""), crop), Reject):
        raise W2VError(
            f"loader.crop_seconds={config.loader.crop_seconds} is impossible ({verdict.reason}). "
            "Raise it."
        )
    return Limits(crop, config.min_seconds, config.max_seconds)


@dataclass
class Corpus:
    config: TrainConfig
    task: Task
    indexes: Indexes

    def __post_init__(self) -> None:
        self.limits = length_limits(self.config, self.task)
        self.selections = {
            name: select(index, self.task, self.limits) for name, index in self.indexes.items()
        }

    def rejections(self) -> Iterator[tuple[str, str]]:
        for selection in self.selections.values():
            yield from rejections(selection, self.task, self.limits)

    def plans(self) -> tuple[Plan, Plan | None]:
        """For training and validation. Stops if too much was rejected."""
        config = self.config
        for name, selection in self.selections.items():
            label = ", ".join(getattr(config, name) or ["the validation list"])
            limit = config.loader.max_rejected_share
            check_enough_left(label, selection, self.task, self.limits, limit)
        train, valid = self._split()
        batch = round(config.trainer.batch_seconds * SAMPLE_RATE)
        return (
            Plan(train, batch, config.seed, config.weights),
            Plan(valid, batch, _VALIDATION_SEED) if len(valid) else None,
        )

    def _split(self) -> tuple[Selection, Selection]:
        if "valid" in self.selections:
            return self.selections["data"], self.selections["valid"]
        return self.selections["data"].hold_out()


def last_update(config: TrainConfig, plan: Plan) -> int:
    by_epochs = (config.trainer.max_epochs or math.inf) * plan.updates_per_epoch
    return int(min(config.trainer.max_updates or math.inf, by_epochs))


def describe_plans(config: TrainConfig, train: Plan, valid: Plan | None) -> list[str]:
    def size(plan: Plan) -> str:
        selection = plan.selection
        return f"{len(selection)} utterances, {selection.index.hours(selection.rows):.2f} hours"

    last = last_update(config, train)
    held = " (held out)" if valid and valid.selection.index is train.selection.index else ""
    return [
        f"training on {size(train)}",
        f"validating on {size(valid)}{held}" if valid else "too few utterances to hold any out",
        f"{train.updates_per_epoch} updates per epoch, of up to {config.trainer.batch_seconds:g} s "
        f"each; {last} updates are {last / train.updates_per_epoch:.2f} epochs",
    ]
