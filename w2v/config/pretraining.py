"""The model and the objective that `w2v train` takes where none is given."""

from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Any

import torch

from w2v.checkpoints.folder import newest_whole
from w2v.checkpoints.native import Checkpoint
from w2v.checkpoints.pretrained import Outline
from w2v.config.given import Given, Implied
from w2v.models.masked import MaskedConfig
from w2v.recipes.pretraining import CPU_MODEL, DEMO_MODEL, GPU_MODEL
from w2v.registry import MODELS, TASKS
from w2v.tasks.asr.finetuning import FinetuningTask
from w2v.training.config import default_run_dir
from w2v.utils.settings import as_paths

Get = Callable[[str], Any]  # one of the user's settings, or None


def stored_run(get: Get, name: str) -> Checkpoint | None:
    """The run that this command would resume, if its default folder were named after `name`."""
    data = as_paths(get("data"))
    if not (folder := get("run_dir") or (data and default_run_dir(name, data))):
        return None
    path = Path(str(folder)).expanduser()
    for run in (path, path / "0"):  # a sweep's first job
        if stored := newest_whole(run / "checkpoints", verify=False):
            return stored[1]
    return None


def imply_pretraining(given: Given, get: Get, source: Outline | None, implied: Implied) -> None:
    """A stored run keeps its presets, whatever this machine or this release would choose."""
    model = given.choices.get("model") or implied.choices.get("model")
    if not model:
        model = implied.choices["model"] = _default_model(get)

    stored = stored_run(get, model)
    presets = (stored and stored.defaults.get("presets")) or {}
    if presets.get("model") == model and stored and not _is_finetuning(stored.config["task"]):
        for registry in (MODELS, TASKS):  # so that a missing plug-in is named
            registry.find(stored.config[registry.kind]["name"], stored.plugins)
        implied.choices["task"] = presets["task"]
    elif not {"model", "task"} & set(given.choices):
        _imply_objective(bool(get("units") or given.values.get("task.units")), source, implied)


def _default_model(get: Get) -> str:
    device = get("trainer.device") or "auto"
    if as_paths(get("data")) == ["demo"]:
        usual = DEMO_MODEL
    elif device == "cuda" or (device == "auto" and torch.cuda.is_available()):
        usual = GPU_MODEL
    else:
        usual = CPU_MODEL

    # Without run_dir=, the folder bears the name of the model that its first machine chose.
    for name in (usual, GPU_MODEL, CPU_MODEL, DEMO_MODEL):
        if not (stored := stored_run(get, name)) or _is_finetuning(stored.config["task"]):
            continue
        if get("run_dir"):
            return (stored.defaults["presets"] or {}).get("model", stored.defaults["model"])
        if name == usual or (name == stored.defaults["model"] and not stored.config["init_from"]):
            return name
    return usual


def _imply_objective(has_units: bool, source: Outline | None, implied: Implied) -> None:
    """Pre-training goes on as it was, so that its heads and masks still fit."""
    earlier = source.task if source else {}
    continues = earlier.get("name") in TASKS and not _is_finetuning(earlier)
    if has_units or continues:
        implied.choices["task"] = name = "hubert" if has_units else earlier["name"]
        if continues:
            kept = {field.name for field in fields(TASKS[name].config)} - {"name", "units"}
            implied.defaults |= {f"task.{key}": earlier[key] for key in kept if key in earlier}
    elif source and isinstance(source.config, MaskedConfig) and source.config.vq_type != "none":
        # A new quantiser could lower the loss by using few codes. Fixed targets cannot collapse.
        implied.choices["task"] = "masked_contrastive" if source.has_quantizer else "best_rq_spans"


def _is_finetuning(task: dict[str, Any]) -> bool:
    registration = TASKS.get(task.get("name", ""))
    return bool(registration and issubclass(registration.module, FinetuningTask))
