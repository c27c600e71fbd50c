"""Training objectives, one file each."""

from collections.abc import Mapping
from typing import Any

from w2v.errors import require, suggest
from w2v.models import build_model
from w2v.tasks.asr.ctc import CtcConfig, CtcTask
from w2v.tasks.asr.lfmmi import LfmmiConfig, LfmmiTask
from w2v.tasks.base import Task
from w2v.tasks.masked_contrastive import MaskedContrastiveConfig, MaskedContrastiveTask
from w2v.tasks.wav2vec import Wav2VecTask, Wav2VecTaskConfig
from w2v.utils.settings import from_dict

TASKS: dict[str, tuple[type, type[Task]]] = {
    "wav2vec": (Wav2VecTaskConfig, Wav2VecTask),
    "masked_contrastive": (MaskedContrastiveConfig, MaskedContrastiveTask),
    "ctc": (CtcConfig, CtcTask),
    "lfmmi": (LfmmiConfig, LfmmiTask),
}


def task_config(values: Mapping[str, Any]) -> Any:
    name = str(values.get("name"))
    require(name in TASKS, f"task.name={name} is unknown. {suggest(name, TASKS)}")
    return from_dict(TASKS[name][0], values, "task")


def build_task(task: Any, model: Any) -> Task:
    """A task with fresh weights, from its settings and its model's."""
    return TASKS[task.name][1](task, build_model(model))
