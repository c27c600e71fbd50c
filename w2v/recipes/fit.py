"""Sizing a new run to its corpus, its machine and the model that it starts from.

Only settings that the user left out are changed, and the log names each one.
"""

import itertools
import logging
import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from w2v.checkpoints.pretrained import Pretrained
from w2v.data.corpus import Corpus, Indexes
from w2v.data.plan import Plan
from w2v.data.selection import Selection
from w2v.data.utterance import Utterance
from w2v.models.recogniser import AUTO
from w2v.recipes.layer_search import Machine, Survey, starting_counts, survey_encoder
from w2v.tasks.base import Task, untrained_heads
from w2v.tasks.classify import ClassifyTask
from w2v.tasks.downstream import DownstreamTask
from w2v.training.config import TrainConfig
from w2v.utils.log import counted, duration, muted
from w2v.utils.process import heartbeat
from w2v.utils.settings import SAMPLE_RATE, freeze, value_of

logger = logging.getLogger(__name__)

GPU_MODEL = "wav2vec_large"
CPU_MODEL = "wav2vec_small"
DEMO_MODEL = "wav2vec_tiny"

_DEMO_UPDATES = 400  # enough to show that a run learns, in pre-training and fine-tuning alike
_FEWEST_UPDATES = 1_000  # even a tiny corpus needs a warm-up and a decay
_PAPER_CORPUS_HOURS = 960  # of LibriSpeech
_LEAST_GPU_BATCH_SECONDS = 93.75  # one GPU's share of wav2vec's batch
_CPU_CORPUS_HOURS = 5  # up to which the CPU preset's own length is enough
_MOST_CPU_EPOCHS = 20  # a small corpus is not worth more of a CPU's time
_MOST_CPU_UPDATES = 100_000

_CONTINUING_BATCH_SECONDS = 87.5  # one GPU's share of wav2vec 2.0's batch
_PUBLISHED_ENCODER_RATIO = 0.1  # the whole learning rate would erase what it knows
_PUBLISHED_EPOCHS = 20
_MOST_HEAD_UPDATES = 2_000

_NEARLY_ALL = 0.98  # of the labels that a kept head must have outputs for, to count as trained
_SILENCE_MS = 100  # on each side of a short clip; 300 gains less
_SILENCE_FROM_BLOCKS = 12  # a Base model's; see `_needs_silence`
_NEW_HEAD_LR = 1e-3  # random weights need more than the encoder's learning rate
_KEPT_HEAD_LR = 1e-4
_KEPT_HEAD_MASK_PROB = 0.1  # its run is too short to get used to heavy masks
# A recogniser gets the recipe's whole learning rate if it starts with a CER this high, and the
# transcripts have this many different words. With less of either, it gets down to the least share.
_FAR_OFF_CER = 20.0
_BROAD_WORDS = 500
_LEAST_LR_SHARE = 0.2


class Fitted(NamedTuple):
    config: TrainConfig  # read-only
    survey: Survey | None  # what was measured of the encoder, for a new head


def fit(
    config: TrainConfig,
    defaults: dict[str, Any],
    trial: Task,
    corpus: Corpus,
    start: Pretrained | None,
    machine: Machine | None,
) -> Fitted:
    """The final settings of a new run.

    `trial` is a task built from `config`, with the encoder of `start`. The run does not train it.
    Without a `machine`, as in `w2v check`, the encoder is never run, and what would need that stays
    as it is.
    """
    draft = _Draft(TrainConfig.from_dict(config.to_dict()), defaults["keys"])
    with muted():  # the final task says the same when it takes its heads
        loaded_heads = start.give_heads_to(trial) if start else []
    survey = None
    if isinstance(trial, DownstreamTask):
        survey = _fit_finetuning(draft, trial, corpus, machine)
    else:
        _fit_to_corpus(draft, corpus, defaults["model"])
        if start:
            plan, _ = corpus.plans(draft.config.trainer.batch_seconds)
            has_new_heads = bool(untrained_heads(trial, loaded_heads))
            _fit_to_trained_start(draft, plan.updates_per_epoch, start.is_foreign, has_new_heads)
    return Fitted(freeze(draft.config), survey)


@dataclass
class _Draft:
    """A copy of the settings, in which those that the user left out may change."""

    config: TrainConfig
    left_out: list[str]
    chosen: list[str] = field(default_factory=list)  # since the last `announce`

    def choose(self, key: str, value: float) -> Any:
        """Returns the value that holds, which may be the user's."""
        if key in self.left_out:
            group, _, name = key.partition(".")
            setattr(getattr(self.config, group), name, value)
            self.chosen.append(f"{key}=true" if value is True else f"{key}={value:g}")
        return value_of(self.config, key)

    def change(self, key: str, value: float) -> None:
        """Like `choose`, but a value that was there already stays out of the log."""
        if value_of(self.config, key) != value:
            self.choose(key, value)

    def lower(self, key: str, value: float) -> None:
        self.change(key, min(value_of(self.config, key), value))

    def announce(self, reason: str) -> None:
        if self.chosen:
            logger.info(f"{reason}: {' '.join(self.chosen)}")
        self.chosen = []


# Pre-training


def _fit_to_corpus(draft: _Draft, corpus: Corpus, chosen_model: str | None) -> None:
    """Only where w2v chose the model. A run that names its preset gets that recipe as it stands."""
    config = draft.config
    if chosen_model and config.init_from and config.trainer.paper_hours:
        # A paper's batch is meant for random weights and for the paper's whole corpus.
        draft.lower("trainer.batch_seconds", _CONTINUING_BATCH_SECONDS)
    elif chosen_model == DEMO_MODEL and not config.init_from:
        draft.change("trainer.max_updates", _DEMO_UPDATES)
    elif chosen_model in (GPU_MODEL, CPU_MODEL) and not config.init_from:
        on_gpu = chosen_model == GPU_MODEL
        logger.info(
            f"The model is {chosen_model}, the default on a {'GPU' if on_gpu else 'CPU'}. For "
            "another, give model=NAME; `w2v train --help` lists them."
        )
        selection, _ = corpus.split
        hours = selection.index.hours(selection.rows)
        updates = _size_for_gpus(draft, hours) if on_gpu else _size_for_a_cpu(draft, hours)
        updates = max(_FEWEST_UPDATES, int(round(updates, -2)))
        is_new_length = config.trainer.max_updates != updates
        if is_new_length and draft.choose("trainer.max_updates", updates) == updates:
            draft.lower("trainer.validate_every", updates // 5)
    draft.announce("To suit this corpus")


def _size_for_gpus(draft: _Draft, hours: float) -> float:
    """Returns the updates. Batch and length both shrink, so that the paper's epochs remain."""
    trainer = draft.config.trainer
    scale = min(1, math.sqrt(hours / _PAPER_CORPUS_HOURS))
    batch_seconds = max(_LEAST_GPU_BATCH_SECONDS, round(scale * trainer.batch_seconds))
    draft.lower("trainer.batch_seconds", float(batch_seconds))
    return scale * (trainer.max_updates or 0)


def _size_for_a_cpu(draft: _Draft, hours: float) -> float:
    """Returns the updates. A CPU lacks time, so they grow only with the root of the corpus."""
    trainer = draft.config.trainer
    scale = max(1, math.sqrt(hours / _CPU_CORPUS_HOURS))
    by_epochs = _MOST_CPU_EPOCHS * 3600 * hours / trainer.batch_seconds
    return min(scale * (trainer.max_updates or 0), by_epochs, _MOST_CPU_UPDATES)


def _fit_to_trained_start(
    draft: _Draft, updates_per_epoch: int, is_published: bool, has_new_heads: bool
) -> None:
    """The presets are for random weights. Trained ones need a shorter and gentler schedule."""
    config = draft.config
    if is_published:
        enough = max(_FEWEST_UPDATES, _PUBLISHED_EPOCHS * updates_per_epoch)
        draft.change("trainer.max_updates", min(config.trainer.max_updates or enough, enough))
        draft.change("optim.encoder_ratio", _PUBLISHED_ENCODER_RATIO)
    tenth = config.trainer.last_update(updates_per_epoch) // 10
    if config.optim.warmup_updates:
        draft.lower("optim.warmup_updates", tenth)
    if has_new_heads:  # their first gradients are noise, which would erase what the encoder knows
        draft.change("optim.head_updates", min(tenth, _MOST_HEAD_UPDATES))
    if is_published:
        draft.lower("trainer.validate_every", max(10, tenth))
        draft.lower("trainer.log_every", max(1, tenth // 5))
    draft.announce("To go on from trained weights")
    if config.optim.head_updates:
        logger.info(f"The encoder stays as it is for {config.optim.head_updates} updates.")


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


# Fine-tuning


def _fit_finetuning(
    draft: _Draft, trial: DownstreamTask, corpus: Corpus, machine: Machine | None
) -> Survey | None:
    config = draft.config
    settings = trial.config
    text = vocabulary_text(trial, corpus.indexes)
    has_trained_head = bool(trial.inherited) and trial.known_share(text) >= _NEARLY_ALL
    if settings.scale_to_labels:
        _fit_to_labels(draft, trial, corpus, has_trained_head)
    plan, _ = corpus.plans(config.trainer.batch_seconds)

    may_forget = has_trained_head and settings.scale_to_labels and settings.recipe != "frozen"
    if may_forget and (words := _count_words(trial, corpus)):
        counts: Counter[str] = Counter()
        if machine:
            counts = machine.on_main(lambda: starting_counts(trial, plan, config.loader, machine))
        _limit_forgetting(draft, counts, words)

    needs_survey = settings.layer == AUTO or settings.standardise_channels
    if machine and needs_survey and trial.readout.needs_survey and not trial.inherited:
        survey = machine.on_main(lambda: survey_encoder(trial, plan, config.loader, machine))
        config.task.layer = "+".join(survey.layers)
        return survey
    return None


def _limit_forgetting(draft: _Draft, counts: Counter[str], words: int) -> None:
    """`counts` are validation's, for the starting recogniser on some of the training audio."""
    # Broad transcripts rehearse the language as they teach. A few words crowd out all others, and
    # more so under masks, because a half-hidden word can only be guessed among those few.
    breadth = min(1, words / _BROAD_WORDS)
    draft.choose("task.mask_prob", round(breadth * _KEPT_HEAD_MASK_PROB, 2))

    # Transcripts of one word have no separator. If the final one were optional, the recogniser
    # would stop writing separators at all, and run the words of a sentence together.
    if counts["final_separators"] > counts["final_tokens"] / 2:
        draft.choose("task.final_separator", True)

    # Adam's steps are as long for small errors as for large ones. So a recogniser with little to
    # learn gets a lower learning rate too, or it would mostly forget.
    reason = f"For {counted(words, 'different word')}{' or more' if breadth == 1 else ''}"
    share = breadth
    if counts["characters"]:  # none without a machine or a decoder
        cer = 100 * counts["character_errors"] / counts["characters"]
        reason += f" and a starting CER of {cer:.1f}"
        share = min(share, cer / _FAR_OFF_CER)
    optim = draft.config.optim
    lr = _two_digits(optim.lr * max(_LEAST_LR_SHARE, share))
    draft.change("optim.lr", max(lr, optim.min_lr))
    draft.announce(f"{reason}, to limit forgetting")


def _count_words(trial: DownstreamTask, corpus: Corpus) -> int:
    """The different words of the training transcripts. Counting stops once they are broad."""
    train, _ = corpus.split
    words: set[str] = set()
    for row in train.rows:
        heartbeat()
        words.update(trial.label_text(train.index[row]).split())
        if len(words) >= _BROAD_WORDS:
            break
    return len(words)


def seconds_of(selection: Selection) -> float:
    """A long recording counts as one crop."""
    return int(selection.lengths.sum()) / SAMPLE_RATE


def length_for_new_head(seconds: float) -> tuple[float, int]:
    """A batch's seconds, and the updates: 60 epochs up to ten minutes, and 20 at ten hours."""
    root = math.sqrt(seconds)
    updates = max(600, min(100 * root, 500 * math.sqrt(root)))
    return float(max(4, round(0.6 * root))), int(round(updates, -1))


def _needs_silence(trial: DownstreamTask, lengths: np.ndarray) -> bool:
    """The upper layers of a deep wav2vec 2.0 say little of a word that has no pause around it."""
    model = trial.model.config
    is_new_classifier = isinstance(trial, ClassifyTask) and not trial.inherited
    is_deep = model.name == "wav2vec2" and model.layers >= _SILENCE_FROM_BLOCKS
    return is_new_classifier and is_deep and bool(np.median(lengths) < SAMPLE_RATE)


def _fit_to_labels(
    draft: _Draft, trial: DownstreamTask, corpus: Corpus, has_trained_head: bool
) -> None:
    config = draft.config
    is_frozen = trial.config.recipe == "frozen"
    train, valid = corpus.split
    seconds = seconds_of(train)

    batch_seconds, from_scratch = length_for_new_head(seconds)
    if utterances := trial.utterances_an_update:
        batch_seconds = max(1, int(seconds * min(1, utterances / len(train))))
    batch_seconds = draft.choose("trainer.batch_seconds", float(batch_seconds))
    an_epoch = max(1, min(len(train), round(seconds / batch_seconds)))  # an utterance is never cut
    is_quick = has_trained_head or (utterances and config.init_from)
    wanted = max(150, 6 * an_epoch) if is_quick else from_scratch
    if config.data == ["demo"]:
        wanted = min(wanted, _DEMO_UPDATES)
    draft.choose("trainer.max_updates", int(round(wanted, -1)))
    # A run of the recipe's length has had time to learn.
    draft.lower("trainer.patience", int(round(wanted, -1)))
    updates = config.trainer.last_update(an_epoch)

    # Where validation runs the encoder, it is kept to under a quarter of the run's time.
    valid_seconds = seconds_of(valid)
    affordable = 0 if is_frozen else an_epoch * valid_seconds / seconds
    if utterances:  # such a head costs less than reading the audio, so validation is costly too
        affordable = 3 * an_epoch * valid_seconds / seconds
    every = max(1, round(min(max(updates / 20, 10, affordable), updates / 3)))
    every = draft.choose("trainer.validate_every", every)
    draft.choose("trainer.log_every", min(100, every))

    if is_frozen:
        draft.choose("task.head_lr_ratio", 0.2 if has_trained_head else 1.0)
        if _needs_silence(trial, train.lengths):
            draft.choose("task.silence_ms", _SILENCE_MS)
    else:
        # A new head learns alone for a quarter of the run up to an hour, and never from 100 hours.
        share = min(1, max(0, 1 - math.log(seconds / 3600, 100))) / 4
        draft.choose("task.unfreeze_after", 0 if has_trained_head else round(share * updates))
        lr = config.optim.lr
        head_lr = min(_KEPT_HEAD_LR, lr) if has_trained_head else max(_NEW_HEAD_LR, lr)
        draft.choose("task.head_lr_ratio", _two_digits(head_lr / lr))
        width = trial.model.layer_widths()["z"]
        draft.choose("task.mask_channel_length", max(1, min(64, width // 12)))
    draft.announce(f"recipe={trial.config.recipe}, for {duration(seconds)}")


def vocabulary_text(task: Task, indexes: Indexes) -> Iterable[Utterance]:
    """The utterances that the task's vocabulary is built from."""
    if isinstance(task, DownstreamTask) and task.reads_validation_text():
        return itertools.chain(indexes["data"], indexes.get("valid", ()))
    return indexes["data"]


def _two_digits(value: float) -> float:
    return float(f"{value:.2g}")
