"""Whether a run may continue, and if not, what differs."""

import logging
import os
from typing import Any

import numpy as np

from w2v.checkpoints.native import Checkpoint
from w2v.data.index import UNUSABLE, CorpusIndex
from w2v.errors import W2VError, require
from w2v.registry import MODELS, TASKS
from w2v.tasks.base import Vocabulary
from w2v.training.config import TrainConfig
from w2v.utils.settings import changes, flatten, set_nested

logger = logging.getLogger(__name__)

# These decide what is learnt. The rest only decide how the work is done, and may change.
_RECIPE = (
    "model.",
    "task.",
    "optim.",
    "seed",
    "weights",
    "min_seconds",
    "max_seconds",
    "loader.crop_seconds",
    "loader.align_crops",
    "trainer.batch_seconds",
)
# Files that may move. Their contents are compared instead, as the run's vocabulary.
_PLACES: tuple[str, ...] = (
    "task.tokens",
    "task.lexicon",
    "task.den_graph",
    "task.features",
    "task.cache",
)
_PLACES += ("task.encoding", "task.normalise")  # which also show in the vocabulary
ADVICE = (
    "Undo that to resume. To carry the weights into a new run, give a new run_dir= and "
    "init_from= this one."
)


def keep_stored_defaults(
    settings: dict[str, Any], defaults: dict[str, Any], stored: Checkpoint
) -> None:
    """Where a run left a setting to its default and still does, it keeps the value that it had."""
    if stored.defaults.get("presets") not in (None, defaults["presets"]):
        return  # other presets were chosen, which `check_recipe` will weigh
    before, now = flatten(stored.config), flatten(settings)
    for key in stored.defaults.get("keys", []):
        if key in defaults["keys"] and key in before and before[key] != now[key]:
            logger.info(f"This run keeps its {key}={before[key]}; the default is {now[key]}.")
            set_nested(settings, key, before[key])


def check_recipe(stored: Checkpoint, config: TrainConfig) -> None:
    for registry in (MODELS, TASKS):
        registry.find(stored.config[registry.kind]["name"], stored.plugins)
    # Through the dataclasses, so that settings added since the run began have their defaults.
    before = flatten(TrainConfig.from_dict(stored.config).to_dict())
    now = flatten(config.to_dict())
    recipe = {key: now[key] for key in now if key.startswith(_RECIPE) and key not in _PLACES}
    if changed := changes(before, recipe):
        raise W2VError(f"{config.run_dir} holds a different run: {'; '.join(changed)}. {ADVICE}")
    if config.init_from not in (None, before["init_from"]):
        logger.warning(f"this run has begun, so it does not start from {config.init_from}.")


def check_vocabulary(before: Vocabulary, now: Vocabulary) -> None:
    same_text = before.get("digest") == now.get("digest")
    what = "tokens, lexicon or graph" if same_text else "transcripts"
    require(before == now, f"The {what} have changed since the run began. {ADVICE}")


def reconcile(name: str, before: CorpusIndex, now: CorpusIndex) -> CorpusIndex:
    """The index to resume with.

    Files that broke, vanished or were mended must not stop a requeued job, so the run keeps its
    plan, and rejects what it can no longer read. Any other change is refused.
    """
    if before.digest() == now.digest():
        return now  # with today's paths, in case the corpus moved
    was_usable = before.samples != UNUSABLE
    is_usable = now.samples != UNUSABLE
    added = np.flatnonzero(is_usable & ~np.isin(now.keys, before.keys))
    resized = is_usable & np.isin(now.keys, before.keys[was_usable])
    resized &= ~np.isin(now.keys ^ now.samples, before.keys ^ before.samples)
    unlisted = np.flatnonzero(was_usable & ~np.isin(before.keys, now.keys))
    removed = [row for row in unlisted if os.path.exists(before[row].path)]
    changes = [
        f"{len(rows)} {what}, such as {index[rows[0]].where}"
        for what, index, rows in (
            ("added", now, added),
            ("of another length", now, np.flatnonzero(resized)),
            ("no longer listed", before, np.array(removed)),
        )
        if len(rows)
    ]
    if changes:
        raise W2VError(f"The corpus in {name}= has changed: {'; '.join(changes)}. {ADVICE}")
    lost = np.flatnonzero(was_usable & ~np.isin(before.keys, now.keys[is_usable]))
    what = (
        f"{len(lost)} utterances went missing or bad, such as {before[lost[0]].where}"
        if len(lost)
        else "only its order or its unusable files differ"
    )
    logger.info(f"The corpus in {name}= has changed: {what}. The run keeps its plan.")
    return before
