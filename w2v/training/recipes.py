"""Fitting a fine-tuning recipe's length, batch, freeze and rates to the amount of labels."""

import logging
import math
from typing import Any

from w2v.data.corpus import Corpus
from w2v.tasks.asr.finetuning import FinetuningTask
from w2v.tasks.asr.inheritance import KNOWN_SHARE
from w2v.training.config import TrainConfig
from w2v.utils.log import duration
from w2v.utils.settings import SAMPLE_RATE

logger = logging.getLogger(__name__)

FITTED = (
    "trainer.batch_seconds",
    "trainer.max_updates",
    "trainer.validate_every",
    "trainer.log_every",
    "task.unfreeze_after",
    "task.head_lr_ratio",
    "task.mask_prob",
    "task.mask_channel_length",
)
_NEARLY_ALL = 0.98  # of the text that a kept head must be able to spell, to count as trained
_NEW_HEAD_LR = 1e-3
_KEPT_HEAD_LR = 1e-4
_KEPT_HEAD_MASK_PROB = 0.1


def fit_to_labels(config: TrainConfig, corpus: Corpus, default_keys: list[str]) -> None:
    """Changes those of FITTED that were left to their defaults."""
    task = corpus.task
    assert isinstance(task, FinetuningTask)
    if not task.config.scale_to_labels:
        return
    train, valid = corpus.split()
    if not len(train):  # the plan will say why
        return
    chosen = []

    def choose(key: str, value: float) -> Any:
        """Returns the value that holds."""
        group, _, name = key.partition(".")
        if key in default_keys:
            setattr(getattr(config, group), name, value)
            chosen.append(f"{key}={value:g}")
        return getattr(getattr(config, group), name)

    seconds = int(train.lengths.sum()) / SAMPLE_RATE
    root = math.sqrt(seconds)
    is_trained = task.vocabulary.get(KNOWN_SHARE, 0) >= _NEARLY_ALL
    is_frozen = task.config.recipe == "frozen"

    batch = choose("trainer.batch_seconds", float(max(4, round(0.6 * root))))
    an_epoch = max(1, min(len(train), round(seconds / batch)))  # an utterance is never cut
    # A new head gets 60 epochs up to ten minutes of labels, and 20 at ten hours.
    from_scratch = max(600, min(100 * root, 500 * math.sqrt(root)))
    updates = max(150, 6 * an_epoch) if is_trained else from_scratch
    choose("trainer.max_updates", int(round(updates, -1)))
    updates = config.trainer.last_update(an_epoch)

    # A pass through the encoder is dear, so its validations take under a quarter of the time.
    affordable = 0 if is_frozen else an_epoch * int(valid.lengths.sum()) / SAMPLE_RATE / seconds
    every = max(1, round(min(max(updates / 20, 10, affordable), updates / 3)))
    choose("trainer.log_every", min(100, choose("trainer.validate_every", every)))
    if is_frozen:
        choose("task.head_lr_ratio", 0.2 if is_trained else 1.0)
    else:
        # A new head learns alone for a quarter of the run up to an hour, and never from 100 hours.
        share = min(1, max(0, 1 - math.log(seconds / 3600, 100))) / 4
        choose("task.unfreeze_after", 0 if is_trained else round(share * updates))
        rate = (
            min(_KEPT_HEAD_LR, config.optim.lr)
            if is_trained
            else max(_NEW_HEAD_LR, config.optim.lr)
        )
        choose("task.head_lr_ratio", float(f"{rate / config.optim.lr:.2g}"))
        if is_trained:  # so short a run cannot get used to heavy masks
            choose("task.mask_prob", _KEPT_HEAD_MASK_PROB)
        choose("task.mask_channel_length", max(1, min(64, task.model.layer_widths()["z"] // 12)))
    if chosen:
        logger.info(f"recipe={task.config.recipe}, for {duration(seconds)}: {' '.join(chosen)}")
