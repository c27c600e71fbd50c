"""Training objectives, one file each, with their own heads."""

import os
from collections.abc import Mapping
from typing import Any

from w2v.errors import require
from w2v.models import build_model
from w2v.models.limits import build_within_limits
from w2v.registry import MODELS, TASKS
from w2v.tasks.asr.ctc import CtcConfig, CtcTask
from w2v.tasks.asr.lfmmi import LfmmiConfig, LfmmiTask
from w2v.tasks.base import Task
from w2v.tasks.best_rq import BestRqConfig, BestRqTask
from w2v.tasks.classify import ClassifyConfig, ClassifyTask
from w2v.tasks.data2vec2 import Data2Vec2Task, Data2Vec2TaskConfig
from w2v.tasks.dinosr import DinoSrConfig, DinoSrTask
from w2v.tasks.hubert import HubertTask, HubertTaskConfig
from w2v.tasks.masked_contrastive import MaskedContrastiveConfig, MaskedContrastiveTask
from w2v.tasks.wav2vec import Wav2VecTask, Wav2VecTaskConfig
from w2v.utils.settings import from_dict


def register_task(
    name: str, config: type, task: type[Task], presets: str | os.PathLike[str] | None = None
) -> None:
    """Make `task=NAME` train `task(config(), encoder)`. `presets` is a folder of Hydra groups."""
    require(
        isinstance(task, type) and issubclass(task, Task),
        f"Cannot register task {name!r}: {task!r} must extend w2v.Task.",
    )
    TASKS.add(name, config, task, presets)


def task_config(values: Mapping[str, Any]) -> Any:
    return from_dict(TASKS.find(str(values.get("name"))).schema(), values, "task")


def build_task(task: Any, model: Any) -> Task:
    """A task with fresh weights, from its settings and its encoder's."""
    registration = TASKS.find(task.name)

    def build() -> Task:
        return registration.module(task, build_model(model))

    if registration.is_built_in and MODELS.find(model.name).is_built_in:
        return build_within_limits("The model", build)
    return build()  # a plug-in sets its own limits, and may need real weights


register_task("wav2vec", Wav2VecTaskConfig, Wav2VecTask)
register_task("masked_contrastive", MaskedContrastiveConfig, MaskedContrastiveTask)
register_task("best_rq", BestRqConfig, BestRqTask)
register_task("hubert", HubertTaskConfig, HubertTask)
register_task("dinosr", DinoSrConfig, DinoSrTask)
register_task("data2vec2", Data2Vec2TaskConfig, Data2Vec2Task)
register_task("ctc", CtcConfig, CtcTask)
register_task("lfmmi", LfmmiConfig, LfmmiTask)
register_task("classify", ClassifyConfig, ClassifyTask)
