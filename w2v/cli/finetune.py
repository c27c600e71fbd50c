"""w2v finetune"""

import logging
import shlex
import sys
from dataclasses import dataclass
from typing import Any

from w2v.cli.hydra_app import run_hydra
from w2v.cli.overrides import value_of
from w2v.cli.train import (
    FINETUNING_TASKS,
    GROUP_SCHEMAS,
    run_config,
    typed_keys,
    with_architecture,
)
from w2v.data.stores.readers import describe_features
from w2v.errors import require, suggest
from w2v.training.config import TrainConfig
from w2v.training.distributed.launch import train
from w2v.training.distributed.process_group import RankInfo
from w2v.training.distributed.signals import INTERRUPTED

logger = logging.getLogger(__name__)

FILE_KEYS = ("tokens", "lexicon", "features", "den_graph")  # short for task.KEY


@dataclass
class FinetuneSchema(TrainConfig):
    run_dir: str | None = None  # type: ignore[assignment]  # None: runs/TASK-DATA
    model: Any = None  # the config groups fill these two
    task: Any = None
    checkpoint: str | None = None  # the encoder; None: `model` with random weights
    tokens: str | None = None
    lexicon: str | None = None
    features: str | None = None
    den_graph: str | None = None


def main(arguments: list[str]) -> None:
    run_hydra("finetune", {"run": FinetuneSchema, **GROUP_SCHEMAS}, completed(arguments), _job)


def completed(arguments: list[str]) -> list[str]:
    """With what the checkpoint or the stored features imply."""
    tasks = value_of("task", arguments)
    for task in tasks.split(",") if tasks else ():
        known = task in FINETUNING_TASKS or "--config-dir" in arguments
        require(known, f"task={task} is not for fine-tuning. {suggest(task, FINETUNING_TASKS)}")
    implied = [] if tasks else ["task=ctc"]  # or a model's preset would choose its own
    source = value_of("checkpoint", arguments) or value_of("init_from", arguments)
    if folder := value_of("features", arguments):
        stored = describe_features(folder)
        implied += [f"task.layer={stored['layer']}", f"task.log_mel={stored['log_mel_bins'] > 0}"]
        if not source and (source := stored.get("checkpoint")):
            implied.append(f"checkpoint={source}")
    arguments = [*implied, *arguments]
    wants_model = source and not value_of("model", arguments)
    return with_architecture(arguments, str(source)) if wants_model else arguments


def finetuning_config(values: dict[str, Any]) -> TrainConfig:
    task, typed = values["task"], typed_keys()
    for key in FILE_KEYS:
        if (path := values.pop(key)) is not None:
            require(key in task, f"task={task['name']} has no use for {key}=. Leave it out.")
            task[key] = path
    values["init_from"] = values.pop("checkpoint") or values["init_from"]
    if not values["init_from"]:  # random weights are no use frozen
        from_scratch = {"unfreeze_after": 0, "encoder_lr_ratio": 1.0}
        task |= {key: value for key, value in from_scratch.items() if f"task.{key}" not in typed}
    return run_config(values, task["name"])


def _job(values: dict[str, Any]) -> None:
    config = finetuning_config(values)
    if not train(config):
        sys.exit(INTERRUPTED)
    if not (RankInfo.from_environment() or RankInfo()).rank:
        run, data = shlex.quote(config.run_dir), shlex.quote((config.valid or config.data)[0])
        logger.info(
            f"Next:\n  w2v transcribe checkpoint={run} data={data}\n  w2v report run_dir={run}"
        )
