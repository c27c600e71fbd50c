"""Bringing an older checkpoint's contents up to date in memory. The file stays as it is."""

import copy
from typing import Any

from torch import Tensor

from w2v.models import MODELS
from w2v.utils.settings import set_nested

# The settings that a version 1 run lacks, at the values that behave as it did.
V1_BEHAVIOUR: dict[str, Any] = {"loader.align_crops": False, "loader.compute_order": False}
# The settings whose defaults have changed since. Unless they are given, such a run keeps its own.
CHANGED_SINCE_V1 = [
    "loader.prefetch",
    "model.dropout",
    "model.dropout_attention",
    "model.dropout_inputs",
    "optim.lr",
    "optim.min_lr",
    "optim.warmup_init_lr",
    "task.mask_share",
    "trainer.batch_seconds",
    "trainer.max_updates",
    "trainer.micro_batch_seconds",
]


def migrate(contents: dict[str, Any]) -> dict[str, Any]:
    """Version 2 lacks only keys whose defaults mean what it did."""
    contents = _from_v1(contents) if contents["version"] == 1 else contents
    # A run that does not say which model w2v chose for it is from when there was one default.
    usual: dict[str, Any] = {"keys": [], "presets": None, "model": "wav2vec_tiny"}
    return contents | {"defaults": usual | contents.get("defaults", {})}


def _from_v1(old: dict[str, Any]) -> dict[str, Any]:
    config = copy.deepcopy(old["config"])
    for key, value in V1_BEHAVIOUR.items():
        set_nested(config, key, value)

    encoder: Any = MODELS.find(config["model"]["name"]).module
    heads = tuple(f"model.{head}" for head in encoder.v1_heads)
    moved = {name: name.removeprefix("model.") for name in old["weights"] if name.startswith(heads)}
    weights = {moved.get(name, name): weight for name, weight in old["weights"].items()}
    # A recogniser never used them, but `init_from` can still go on with them.
    is_recogniser = any(name.startswith("readout.") for name in weights)
    unused = {name: weights.pop(name) for name in moved.values()} if is_recogniser else {}

    state = _named_moments(old["optimizer"]["groups"], old["weights"])
    state = {moved.get(name, name): own for name, own in state.items()}
    return old | {
        "config": config,
        "weights": weights,
        "unused_weights": unused,
        "optimizer": {
            "steps": old["optimizer"]["steps"],
            "state": {name: own for name, own in state.items() if name in weights},
        },
        "defaults": {"keys": [*V1_BEHAVIOUR, *CHANGED_SINCE_V1], "presets": None},
        "first_version": 1,
    }


def _named_moments(groups: dict[str, Any], weights: dict[str, Tensor]) -> dict[str, Any]:
    """Version 1 listed each group's moments in the order of its weights; a frozen one had none."""
    state = {}
    for group, stored in groups.items():
        names = [name for name in weights if name.startswith("model.") == (group == "model")]
        if stored["moments"][0]:
            for name, *moments in zip(names, *stored["moments"], strict=True):
                state[name] = {"steps": stored["steps"], "moments": moments}
    return state
