"""The recipe that `w2v finetune` takes where none is given, and what a recogniser brings along."""

from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from w2v.checkpoints.pretrained import Outline
from w2v.config.given import Given, Implied
from w2v.config.pretraining import stored_run
from w2v.errors import require
from w2v.registry import TASKS
from w2v.tasks.asr.inheritance import readout_settings
from w2v.utils.settings import flatten

_VALID_SHARE = 0.1
# The published recipe has dropout inside the feed-forward layers alone.
_FULL_DROPOUT = {
    "dropout": 0,
    "dropout_attention": 0,
    "dropout_inputs": 0,
    "dropout_activation": 0.1,
}
_DEEP_FROM_BLOCKS = 12
# Such an encoder's frames say much of their neighbours, so the head can bear heavy masks.
_DEEP_FROZEN = {
    "task.time_mask_share": 0.26,
    "task.time_mask_ms": 40.0,
    "task.channel_mask_share": 0.35,
    "optim.lr": 0.003,
}
_DEEP_FROZEN_CTC = {"task.consistency": 1.0}
_SMALL = "convnet"
# A small encoder needs a far higher rate, and has 40 ms frames. It learns its few labels by heart
# unless they are played at many speeds.
_SMALL_FULL = {
    "optim.lr": 0.001,
    "model.dropout": 0.1,
    "task.layerdrop": 0.0,
    "task.mask_prob": 0.3,
    "task.mask_length": 2,
    "task.mask_channel_prob": 0.1,
    "augment.speeds": [0.85, 0.9, 0.95, 1.0, 1.05, 1.1, 1.15],
}


def imply_recipe(
    given: Given, get: Callable[[str], Any], source: Outline | None, implied: Implied
) -> None:
    recipe = given.choices.get("recipe")
    if not recipe and (_is_spelt_out(given, get) or _resumes_older_run(given, get)):
        return
    is_small = source.config.name == _SMALL if source else f"schema/model_{_SMALL}" in given.files
    if source or recipe:
        implied.defaults["valid_share"] = _VALID_SHARE
    if not source:
        require(recipe != "lora", "recipe=lora adapts a trained encoder. Give checkpoint=.")
        if recipe:  # random weights have no best layer, and all of them must learn
            implied.defaults |= {"task.layer": "c", "task.freeze_convolutions": False}
        if recipe == "full" and is_small:
            implied.defaults |= _SMALL_FULL
        return
    if kept := _kept_settings(given, source):
        implied.choices["task"] = kept.pop("task.name")
        implied.defaults |= kept
        recipe = recipe or source.task.get("recipe")
    else:
        recipe = recipe or ("full" if is_small else "frozen")
    if recipe:
        implied.choices["recipe"] = recipe
    blocks = getattr(source.config, "layers", 0)
    if recipe == "frozen" and isinstance(blocks, int) and blocks >= _DEEP_FROM_BLOCKS:
        is_ctc = given.choices.get("task", implied.choices.get("task", "ctc")) == "ctc"
        implied.choices["head"] = "short"
        implied.defaults |= _DEEP_FROZEN | (_DEEP_FROZEN_CTC if is_ctc else {})
    if recipe == "full" and is_small:
        implied.defaults |= _SMALL_FULL
    is_published = recipe in ("full", "lora") or "recipe/full" in given.files
    if is_published and "dropout_activation" in asdict(source.config):
        implied.defaults |= {f"model.{key}": value for key, value in _FULL_DROPOUT.items()}


def _is_spelt_out(given: Given, get: Callable[[str], Any]) -> bool:
    """Such a command chooses its own head or front end, and so gets no recipe."""
    return (
        bool({"head", "model"} & set(given.choices))
        or "task.unfreeze_after" in given.values
        or bool(get("features") or given.values.get("task.features"))
    )


def _resumes_older_run(given: Given, get: Callable[[str], Any]) -> bool:
    stored = stored_run(get, given.choices.get("task", "ctc"))
    return bool(stored and not stored.config["task"].get("recipe"))


def _kept_settings(given: Given, source: Outline) -> dict[str, Any]:
    """Those that a recogniser's head needs. Empty without one, or if the user asks for another."""
    name = source.task.get("name", "")
    if not source.vocabulary or name not in TASKS or not given.values.get("task.keep_head", True):
        return {}
    theirs = flatten(source.task)
    needed = readout_settings(source.task)
    outputs = getattr(TASKS[name].module, "output_settings", ())
    needed |= {key: theirs[key] for key in outputs if key in theirs}
    settings = {f"task.{key}": value for key, value in needed.items()}
    differs = any(given.values.get(key, value) != value for key, value in settings.items())
    other_task = "task" in given.choices and f"schema/task_{name}" not in given.files
    return {} if differs or other_task or "head" in given.choices else settings
