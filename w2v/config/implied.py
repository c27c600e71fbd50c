"""The settings of a run that follow from the user's own, such as a checkpoint's architecture."""

import functools
import os
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from w2v.checkpoints.folder import LAST
from w2v.checkpoints.loading import read_outline
from w2v.checkpoints.pretrained import Outline
from w2v.config.given import Given, Implied
from w2v.config.pretraining import imply_pretraining
from w2v.config.recipe import imply_recipe
from w2v.config.schemas import TASK_KEYS
from w2v.data.stores.readers import describe_features
from w2v.errors import require, suggest
from w2v.registry import MODELS, TASKS
from w2v.tasks.asr.finetuning import FinetuningTask
from w2v.text.normalise import Normaliser
from w2v.training.config import TrainConfig


def finetuning_tasks() -> list[str]:
    return [name for name, task in TASKS.items() if issubclass(task.module, FinetuningTask)]


def asks_for_finetuning(given: Given) -> bool:
    """Whether `w2v check` was given any setting that only `w2v finetune` has."""
    return (
        any(f"schema/task_{name}" in given.files for name in finetuning_tasks())
        or bool({"head", "recipe"} & set(given.choices))
        or any(given.values.get(key) for key in ("checkpoint", *TASK_KEYS))
    )


class Implier:
    def __init__(self) -> None:
        # A sweep composes each job several times, and fairseq's older files are read whole.
        self._outlines: dict[str, Outline] = {}

    def __call__(self, given: Given, command: str) -> Implied:
        finetunes = command == "finetune"
        usual = {"seed": TrainConfig.seed, "data": "demo" if command == "doctor" else None}
        get = functools.partial(given.get, defaults=usual)
        implied = Implied()
        if given.values.get("trainer.max_epochs"):  # or the preset's limit would cut them short
            implied.values["trainer.max_updates"] = None
        source = get("init_from")
        if finetunes:
            source = get("checkpoint") or source
            source = _imply_finetuning(given, get, source, implied)
        is_read = source and ("model" not in given.choices or "recipe" in given.choices)
        outline = self._outline(str(source), get("run_dir")) if is_read else None
        if finetunes:
            imply_recipe(given, get, outline, implied)
        if outline and "model" not in given.choices:
            settings = asdict(outline.config)
            name = settings.pop("name")
            encoder = MODELS[name]
            preset = getattr(encoder.module, "default_preset", None)
            # A plug-in's subclass inherits the name of a preset that would not build it.
            own = encoder.is_built_in or "default_preset" in vars(encoder.module)
            implied.choices["model"] = preset if preset and own else name
            implied.values |= {f"model.{key}": value for key, value in settings.items()}
            remembered = Normaliser.of(outline.vocabulary).for_other_tokens()
            if finetunes and remembered != Normaliser():
                implied.values["task.normalise"] = list(remembered.steps)

        if not finetunes:
            imply_pretraining(given, get, outline, implied)

        implied.choices = {k: v for k, v in implied.choices.items() if k not in given.choices}
        implied.values = {k: v for k, v in implied.values.items() if k not in given.values}
        implied.defaults = {k: v for k, v in implied.defaults.items() if k not in given.values}
        return implied

    def _outline(self, checkpoint: str, run_dir: object) -> Outline:
        own = Path(str(run_dir or "")).expanduser() / "checkpoints" / LAST
        if own.exists() and not os.path.exists(os.path.expanduser(checkpoint)):
            checkpoint = str(own)  # a resume needs only its own checkpoint
        if checkpoint not in self._outlines:
            self._outlines[checkpoint] = read_outline(checkpoint)
        return self._outlines[checkpoint]


def _imply_finetuning(
    given: Given, get: Callable[[str], Any], source: Any, implied: Implied
) -> Any:
    """Returns the encoder's checkpoint, if there is one."""
    tasks = finetuning_tasks()
    if chosen := given.choices.get("task"):
        require(
            any(f"schema/task_{name}" in given.files for name in tasks),
            f"task={chosen} is not for fine-tuning. {suggest(chosen, tasks)}",
        )
    implied.choices["task"] = "ctc"  # or a model's preset would choose its own
    if folder := get("features"):
        stored = describe_features(str(folder))
        implied.values["task.layer"] = stored["layer"]
        implied.values["task.log_mel"] = stored["log_mel_bins"] > 0
        if not source and (source := stored.get("checkpoint")):
            implied.values["checkpoint"] = source.replace("${", "\\${")
    if not source:  # random weights are no use frozen
        implied.values |= {"task.unfreeze_after": 0, "task.encoder_lr_ratio": 1.0}
    return source
