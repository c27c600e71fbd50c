"""Fitting a fine-tuning recipe to the amount of labels, and to the model that it starts from."""

import logging
import math
from collections.abc import Callable
from typing import Any

import torch

from w2v.checkpoints.convert.hugging_face import hf_problem
from w2v.data.corpus import Corpus
from w2v.data.plan import Plan
from w2v.recipes.survey import starting_cer, survey_encoder
from w2v.tasks.asr.finetuning import FinetuningTask
from w2v.tasks.asr.inheritance import KNOWN_SHARE
from w2v.tasks.base import Task
from w2v.training.config import Defaults, TrainConfig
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
    "optim.lr",
)
_NEARLY_ALL = 0.98  # of the text that a kept head must be able to spell, to count as trained
_NEW_HEAD_LR = 1e-3
_KEPT_HEAD_LR = 1e-4
_KEPT_HEAD_MASK_PROB = 0.1
_FAR_OFF_CER = 20.0  # a recogniser that starts so badly gets the recipe's whole rate
_GENTLEST = 0.3  # of that rate


def fit_to_labels(config: TrainConfig, corpus: Corpus, default_keys: list[str]) -> None:
    """Changes those of FITTED that were left to their defaults."""
    task = corpus.task
    assert isinstance(task, FinetuningTask)
    if not task.config.scale_to_labels:
        return
    train, valid = corpus.split()
    if not len(train):  # the plan will say why
        return
    defaults = Defaults(config, default_keys)
    choose = defaults.choose
    seconds = int(train.lengths.sum()) / SAMPLE_RATE
    root = math.sqrt(seconds)
    is_trained = _is_trained(task)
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
    if chosen := " ".join(defaults.chosen):
        logger.info(f"recipe={task.config.recipe}, for {duration(seconds)}: {chosen}")


def fit_to_start(
    config: TrainConfig,
    task: Task,
    plan: Plan,
    device: torch.device,
    precision: str,
    on_main: Callable[[Callable[[], Any]], Any],
    default_keys: list[str],
) -> None:
    """Chooses a new head's layers, or lowers the rate for a recogniser with little to learn.

    Adam's steps are as long for small errors as for large ones, and there they mostly erase.
    """
    assert isinstance(task, FinetuningTask)
    if problem := hf_problem(config.model, task.config, task.vocabulary):
        logger.info(f"The result will not export with format=hf: {problem}")
    survey_encoder(task, plan, config.loader, device, precision, on_main)
    adapts = _is_trained(task) and task.config.scale_to_labels and task.config.recipe != "frozen"
    if not adapts or "optim.lr" not in default_keys:
        return
    cer = on_main(lambda: starting_cer(task, plan, config.loader, device, precision))
    if cer is not None:
        rate = config.optim.lr * min(1, max(_GENTLEST, cer / _FAR_OFF_CER))
        config.optim.lr = max(float(f"{rate:.2g}"), config.optim.min_lr)
        logger.info(f"Its CER on some of data= is {cer:.1f}, so optim.lr={config.optim.lr:g}.")


def _is_trained(task: FinetuningTask) -> bool:
    return bool(task.vocabulary.get(KNOWN_SHARE, 0) >= _NEARLY_ALL)
