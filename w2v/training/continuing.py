"""Fitting a pre-training recipe to a run that starts from trained weights."""

import logging

from w2v.training.config import Defaults, TrainConfig

logger = logging.getLogger(__name__)

_PUBLISHED_ENCODER_RATIO = 0.1
_PUBLISHED_EPOCHS = 20
_FEWEST_UPDATES = 1_000
_MOST_HEAD_UPDATES = 2_000


def fit_to_trained_start(
    config: TrainConfig,
    default_keys: list[str],
    updates_per_epoch: int,
    is_published: bool,
    has_new_heads: bool,
) -> None:
    """Changes only settings that were left to their defaults, which are for random weights."""
    defaults = Defaults(config, default_keys)

    def choose(key: str, value: float) -> None:
        if defaults.value(key) != value:
            defaults.choose(key, value)

    if is_published:
        enough = max(_FEWEST_UPDATES, _PUBLISHED_EPOCHS * updates_per_epoch)
        choose("trainer.max_updates", min(config.trainer.max_updates or enough, enough))
        choose("optim.encoder_ratio", _PUBLISHED_ENCODER_RATIO)
    tenth = config.trainer.last_update(updates_per_epoch) // 10
    if (config.optim.warmup_updates or 0) > tenth:
        choose("optim.warmup_updates", tenth)
    if has_new_heads:  # their first gradients are noise, which would erase what the encoder knows
        choose("optim.head_updates", min(tenth, _MOST_HEAD_UPDATES))
    if is_published:
        choose("trainer.validate_every", min(config.trainer.validate_every, max(10, tenth)))
        choose("trainer.log_every", min(config.trainer.log_every, max(1, tenth // 5)))
    if defaults.chosen:
        logger.info(f"To go on from trained weights: {' '.join(defaults.chosen)}")
    if config.optim.head_updates:
        logger.info(f"The encoder stays as it is for {config.optim.head_updates} updates.")
