"""Bringing what earlier releases stored to today's form as it is read. The files stay as they are.

No other module knows that an older version existed. Each function takes the plain values of one
stored format, of any version, and returns those of the newest.
"""

import copy
import itertools
import zlib
from typing import Any

import numpy as np

Stored = dict[str, Any]

# A version 1 run does not say which settings it left to their defaults. These are the ones whose
# defaults have changed since, so it keeps its own values unless they are given.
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
REMOVED_SETTINGS = ["loader.align_crops", "loader.compute_order"]
_V1_WAV2VEC_HEADS = ("model.step_weight", "model.step_bias", "model.target_aggregator")
_V1_MASKED_HEADS = ("model.predictor", "model.quantizer", "model.target_projection")
# Version 1 lower-cased as str.lower does, which leaves a combining dot after the i of a dotted I.
_V1_NORMALISATION = {"steps": ["case"], "kept": "\u0307"}
_INDEX_BLOCK_ROWS = 32


# Checkpoints


def migrate_checkpoint(stored: Stored) -> Stored:
    """Version 2 lacks only keys of version 3 whose defaults mean what it did."""
    if stored["version"] == 1:
        stored = _checkpoint_from_v1(stored)
    if stored["version"] < 4:
        stored = _checkpoint_from_v3(stored)
    return stored


def _checkpoint_from_v1(old: Stored) -> Stored:
    """The pre-training heads were part of the encoder, and now belong to the task."""
    heads = _V1_WAV2VEC_HEADS if old["config"]["model"]["name"] == "wav2vec" else _V1_MASKED_HEADS
    moved = {name: name.removeprefix("model.") for name in old["weights"] if name.startswith(heads)}
    weights = {moved.get(name, name): weight for name, weight in old["weights"].items()}
    # A recogniser never used those heads, but `init_from` can still go on with them.
    is_recogniser = any(name.startswith("readout.") for name in weights)
    unused = {name: weights.pop(name) for name in moved.values()} if is_recogniser else {}

    state = _named_moments(old["optimizer"]["groups"], old["weights"])
    state = {moved.get(name, name): moments for name, moments in state.items()}
    return old | {
        "weights": weights,
        "unused_weights": unused,
        "optimizer": {
            "steps": old["optimizer"]["steps"],
            "state": {name: moments for name, moments in state.items() if name in weights},
        },
        "defaults": {"keys": CHANGED_SINCE_V1, "presets": None},
        "first_version": 1,
    }


def _named_moments(groups: Stored, weights: Stored) -> Stored:
    """Version 1 listed each group's moments in the order of its weights; a frozen one had none."""
    state = {}
    for group, stored in groups.items():
        names = [name for name in weights if name.startswith("model.") == (group == "model")]
        if stored["moments"][0]:
            for name, *moments in zip(names, *stored["moments"], strict=True):
                state[name] = {"steps": stored["steps"], "moments": moments}
    return state


def _checkpoint_from_v3(old: Stored) -> Stored:
    new = dict(old)
    new["config"] = config = copy.deepcopy(old["config"])
    for key in REMOVED_SETTINGS:
        group, name = key.split(".")
        config.get(group, {}).pop(name, None)

    # The first release read some lists and lexicons otherwise, so a new scan cannot show whether
    # the corpus of one of its runs has changed.
    new["trusts_index"] = new.pop("first_version", None) == 1

    # A run that does not say which model w2v chose for it is from when there was one default.
    defaults = {"keys": [], "presets": None, "model": "wav2vec_tiny"} | old.get("defaults", {})
    new["defaults"] = defaults | {"presets": dict(defaults["presets"] or {})}

    if config["task"].get("name") in ("ctc", "lfmmi"):
        new["defaults"]["presets"].setdefault("recipe", "basic")
        new["vocabulary"] = {"normalisation": _V1_NORMALISATION} | old["vocabulary"]

    # The groups whose preset w2v chose, and so must choose again on a resume.
    recipe = new["defaults"]["presets"].get("recipe")
    new["defaults"]["chosen"] = ["recipe"] if recipe == "basic" else [] if recipe else ["task"]
    return new


# Corpus indexes


def migrate_index(stored: Stored) -> Stored:
    """`stored["columns"]` holds arrays. Version 1 has each row's JSON as it is, and its end."""
    if stored["version"] > 1:
        return stored
    columns = stored["columns"]
    edges = [0, *columns["ends"].tolist()]
    lines = (columns["records"][start:end].tobytes() for start, end in itertools.pairwise(edges))
    starts = np.arange(0, len(edges) - 1, _INDEX_BLOCK_ROWS)
    blocks = [zlib.compress(b"\n".join(itertools.islice(lines, _INDEX_BLOCK_ROWS))) for _ in starts]
    in_blocks = {
        "records": np.frombuffer(bytearray().join(blocks), np.uint8),
        "ends": np.cumsum([len(block) for block in blocks], dtype=np.int64),
        "block_starts": starts,
        "block_shards": np.full(len(starts), -1, np.int32),
        "block_groups": np.full(len(starts), -1, np.int32),
    }
    return stored | {"columns": columns | in_blocks, "about": "{}"}
