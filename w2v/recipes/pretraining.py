"""Fitting a pre-training recipe to the corpus, and to a start from trained weights."""

import logging
import math

from w2v.data.corpus import Corpus
from w2v.data.plan import Plan
from w2v.training.config import Defaults, TrainConfig
from w2v.utils.settings import SAMPLE_RATE

logger = logging.getLogger(__name__)

GPU_MODEL = "wav2vec_large"
CPU_MODEL = "wav2vec_small"
DEMO_MODEL = "wav2vec_tiny"

_CONTINUING_BATCH_SECONDS = 87.5  # one GPU's share of wav2vec 2.0's batch
_PUBLISHED_ENCODER_RATIO = 0.1
_PUBLISHED_EPOCHS = 20
_FEWEST_UPDATES = 1_000
_MOST_HEAD_UPDATES = 2_000
_PAPER_CORPUS_HOURS = 960  # of LibriSpeech
_LEAST_GPU_BATCH_SECONDS = 93.75  # one GPU's share of wav2vec's batch
_CPU_CORPUS_HOURS = 5  # up to which the CPU preset's own length is enough
_MOST_CPU_EPOCHS = 20
_MOST_CPU_UPDATES = 100_000


def fit_to_corpus(
    config: TrainConfig, corpus: Corpus, default_keys: list[str], chosen_model: str | None
) -> None:
    """For a run without model=. One that names its preset gets that recipe as it stands."""
    defaults = Defaults(config, default_keys)
    if chosen_model and config.init_from and config.trainer.paper_hours:
        # A paper's batch is for random weights and its whole corpus.
        defaults.lower("trainer.batch_seconds", _CONTINUING_BATCH_SECONDS)
    elif chosen_model in (GPU_MODEL, CPU_MODEL) and not config.init_from:
        on_gpu = chosen_model == GPU_MODEL
        logger.info(
            f"The model is {chosen_model}, the default on a {'GPU' if on_gpu else 'CPU'}. For "
            "another, give model=NAME; `w2v train --help` lists them."
        )
        logger.info(f"The run's folder is {config.run_dir}.")
        selection = corpus.selections["data"]
        fit = _fit_gpu_run if on_gpu else _fit_cpu_run
        fit(defaults, selection.index.hours(selection.rows))
    if defaults.chosen:
        logger.info(f"To suit this corpus: {' '.join(defaults.chosen)}")


def _fit_gpu_run(defaults: Defaults, hours: float) -> None:
    """A smaller corpus gets the paper's epochs, as both the batch and the length shrink."""
    trainer = defaults.config.trainer
    scale = min(1, math.sqrt(hours / _PAPER_CORPUS_HOURS))
    batch = max(_LEAST_GPU_BATCH_SECONDS, round(scale * trainer.batch_seconds))
    defaults.lower("trainer.batch_seconds", float(batch))
    _choose_length(defaults, scale * (trainer.max_updates or 0))


def _fit_cpu_run(defaults: Defaults, hours: float) -> None:
    """Time limits it more than audio does, so the length grows only with the corpus's root."""
    trainer = defaults.config.trainer
    scale = max(1, math.sqrt(hours / _CPU_CORPUS_HOURS))
    by_epochs = _MOST_CPU_EPOCHS * 3600 * hours / trainer.batch_seconds
    _choose_length(defaults, min(scale * (trainer.max_updates or 0), by_epochs, _MOST_CPU_UPDATES))


def _choose_length(defaults: Defaults, updates: float) -> None:
    updates = max(_FEWEST_UPDATES, int(round(updates, -2)))
    if defaults.value("trainer.max_updates") == updates:
        return
    if defaults.choose("trainer.max_updates", updates) == updates:
        defaults.lower("trainer.validate_every", updates // 5)


def compare_with_paper(config: TrainConfig, plan: Plan) -> None:
    """Quality mostly follows the batch times the updates, so a smaller product is worth a line."""
    paper_hours = config.trainer.paper_hours
    if not paper_hours or config.init_from:
        return
    batch_samples = min(plan.batch_samples, plan.drawn_samples.sum())
    updates = config.trainer.last_update(plan.updates_per_epoch)
    hours = updates * batch_samples / SAMPLE_RATE / 3600
    if hours < 0.99 * paper_hours:
        logger.info(
            f"This run will hear {100 * hours / paper_hours:.2g}% of the {paper_hours:,.0f} hours "
            "that the paper's did, counting repeats, so expect a weaker model. With little audio "
            "or time, adapting a published encoder with init_from= gives a better one."
        )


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
