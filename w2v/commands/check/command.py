"""What a run would make of a corpus and what it would need, without training."""

import contextlib
import itertools
import logging
import math
import shlex
from collections import defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from w2v.checkpoints.folder import newest_whole
from w2v.checkpoints.loading import load_pretrained
from w2v.checkpoints.weights import SkipRandomWeights, shapes_only
from w2v.commands.check.samples import SAMPLED_READS, Findings, decode_corpus, reading_speed
from w2v.commands.check.sizes import cause, describe_sizes
from w2v.data.corpus import Corpus, length_limits, scan_corpora
from w2v.data.index import UNUSABLE, CorpusIndex
from w2v.data.plan import Plan
from w2v.data.rejects import rejects_table
from w2v.data.selection import commonest_reason
from w2v.data.utterance import kind_of
from w2v.errors import W2VError, require
from w2v.models import build_model
from w2v.registry import MODELS, TASKS
from w2v.tasks.asr.config import FinetuningConfig
from w2v.tasks.asr.finetuning import FinetuningTask, task_of
from w2v.tasks.asr.inheritance import KNOWN_SHARE
from w2v.text.token_report import difference
from w2v.training.build import Job, start_from
from w2v.training.config import TrainConfig
from w2v.training.monitoring.trackers import check_installed
from w2v.training.resume import check_recipe
from w2v.training.run_folder import first_vocabulary
from w2v.utils.devices import capability_of, pick_device, pick_precision
from w2v.utils.files import write_text
from w2v.utils.log import counted, duration
from w2v.utils.settings import SAMPLE_RATE, Settings, as_typed, setting

logger = logging.getLogger(__name__)

_DECODE_UP_TO_HOURS = 20
_NEAR_THE_LIMIT = 0.6
_EXAMPLES_SHOWN = 5
_LONG_SECONDS = 120
_MOST_SENSIBLE_EPOCHS = 2_000  # in pre-training; the papers fine-tune on ten minutes for more
_FED_FROM = 300  # audio seconds a second; published runs take 1,100 to 1,900 on an A100 or H100
_EDGES = (0, 0.5, 1, 2, 4, 6, 8, 10, 12, 15, 20, 30, 60, 600)


@dataclass
class CheckConfig(Settings):
    decode: bool | None = setting(
        None, "read every sample too; null: all of up to 20 hours, or else a sample", common=True
    )
    out: str | None = setting(
        None, "a file for the whole list of rejects", common=True, role="output"
    )


def check(job: Job, options: CheckConfig) -> None:
    """Raises what would stop the run. What depends on its machine or folder is only a warning."""
    config = TrainConfig.from_dict(job.settings)
    model_is_built_in = MODELS[config.model.name].is_built_in
    # Stored features are compared with the encoder's own, and a plug-in's weights are copied in.
    needs_weights = getattr(config.task, "features", None) or (
        config.init_from and not model_is_built_in
    )
    try:
        _check(job, options, SkipRandomWeights() if needs_weights else shapes_only())
    except (RuntimeError, TypeError) as error:  # what torch raises for a value that is not there
        if needs_weights or (model_is_built_in and TASKS[config.task.name].is_built_in):
            raise
        logger.info(
            f"A plug-in cannot be built on the meta device ({cause(error)}), so the check starts "
            "again with real weights."
        )
        _check(job, options, contextlib.nullcontext())


def _check(job: Job, options: CheckConfig, building: AbstractContextManager[Any]) -> None:
    """Only the encoder is made inside `building`. Heads are small, and may be loaded."""
    config = TrainConfig.from_dict(job.settings)
    with building:
        model = build_model(config.model)
    task = TASKS[config.task.name].module(config.task, model)
    length_limits(config, task)
    indexes = scan_corpora(config)
    task.set_vocabulary(first_vocabulary(config, task, indexes))
    if isinstance(task, FinetuningTask) and config.init_from and KNOWN_SHARE not in task.vocabulary:
        _compare_vocabularies(config.init_from, task)
    corpus = Corpus(config, task, indexes)
    is_new = not newest_whole(config.run_path / "checkpoints", verify=False)
    if is_new:
        job.fit(config, corpus)
    for name, selection in corpus.selections.items():
        _describe(name, selection.index)

    findings = _decode(config, corpus, options.decode)
    rejected = [*corpus.rejections(), *(r for found in findings.values() for r in found.rejects)]
    _describe_rejects(rejected)
    if options.out:
        write_text(Path(options.out).expanduser(), rejects_table(rejected))

    train, valid = corpus.plans(config.trainer.batch_seconds)
    if config.init_from and is_new:  # which may shorten the run
        start_from(config, task, train, job)
    last_update = config.trainer.last_update(train.updates_per_epoch)
    logger.info("")
    job.describe(config, train, valid)
    logger.info(f"padding: {train.padding():.1%} of each batch, on average")
    _warn_of_proportions(config, train, last_update)
    describe_sizes(config, task, train, last_update)
    task.check_corpus(corpus.sample())
    corpus.augmenter(train)
    _advise_on_reading(config, train, options.decode is not False)
    _foresee_failed_reads(findings, config.loader.max_rejected_share)
    _warn_of_this_machine(config)
    if job.make_cache and is_new:
        plans = [plan for plan in (train, valid) if plan]
        cache = job.make_cache(task, config.run_path, plans, config.augment.is_on)
        cache.attach(None, range(1, last_update + 1))


def _decode(config: TrainConfig, corpus: Corpus, wanted: bool | None) -> dict[str, Findings]:
    if wanted is False:
        logger.info("Only headers were read. decode=true finds NaN, silence and damage in files.")
        return {}
    hours = sum(selection.index.hours() for selection in corpus.selections.values())
    whole = wanted or hours <= _DECODE_UP_TO_HOURS
    if not whole:
        logger.info(f"Decoding a sample of {SAMPLED_READS} reads; decode=true takes every file.")
    findings = {}
    for name, selection in corpus.selections.items():
        weights = corpus.weights(selection) if name == "data" else None
        findings[name] = decode_corpus(selection, weights, whole, config.loader.timeout_seconds)
        logger.info(f"silence: {findings[name].silent_share:.0%} of the audio in {name}")
    return findings


def _warn_of_proportions(config: TrainConfig, plan: Plan, last_update: int) -> None:
    an_epoch = float(plan.drawn_samples.sum()) / SAMPLE_RATE
    if config.trainer.batch_seconds > an_epoch:
        logger.warning(
            f"trainer.batch_seconds={config.trainer.batch_seconds:g} is more than the whole "
            f"corpus, of which an epoch hears {an_epoch:,.0f} s. Lower it, or give more audio."
        )
    epochs = last_update / plan.updates_per_epoch
    if epochs > _MOST_SENSIBLE_EPOCHS and not isinstance(config.task, FinetuningConfig):
        logger.warning(
            f"The run hears its corpus {epochs:,.0f} times, where wav2vec 2.0 Base heard its own "
            "about 650 times. Give more audio, or leave model= out for a run that suits the corpus."
        )


def _advise_on_reading(config: TrainConfig, plan: Plan, may_decode: bool) -> None:
    causes = _slow_reads(plan.selection.index)
    if may_decode and (speed := reading_speed(plan, config.loader.timeout_seconds)):
        logger.info(f"reading: about {speed:.0f} seconds of audio a second for each worker")
        if speed < _FED_FROM and not plan.selection.index.is_remote():
            causes.append(f"A GPU needs about {_FED_FROM} from each of six workers.")
    if causes:
        words = [f"data={as_typed(config.data)}", *config.as_overrides(), "out=prepared"]
        if plan.selection.index.samples.max() > _LONG_SECONDS * SAMPLE_RATE:
            words.append("vad=true")
        logger.info(
            f"{' '.join(causes)} This corpus would keep a GPU waiting. Convert it once, and train "
            f"on the result:\n  w2v prepare {shlex.join(words)}"
        )


def _slow_reads(index: CorpusIndex) -> list[str]:
    causes = []
    slow = np.flatnonzero(~index.seekable & (index.samples != UNUSABLE))
    deep = [
        row for row in slow if index[row].offset + index.samples[row] / SAMPLE_RATE > _LONG_SECONDS
    ]
    if deep:
        causes.append(
            f"{counted(len(deep), 'utterance')}, such as {index[deep[0]].where}, must be decoded "
            "from the file's start for every crop or segment."
        )
    if index.has_groups:
        causes.append("Every rank must read whole row groups of its compressed Parquet files.")
    return causes


def _foresee_failed_reads(findings: dict[str, Findings], limit: float) -> None:
    if "valid" in findings and findings["valid"].failing_share > 0.999:
        logger.warning("None of the audio in valid can be decoded, so there will be no best.pt.")
    found = findings.get("data")
    # Training judges by its latest few hundred reads, so a share near the limit will cross it.
    if not found or not found.failures or found.failing_share < _NEAR_THE_LIMIT * limit:
        return
    stops = found.failing_share > limit or found.failing_share > 0.999
    problem = (
        f"Training {'would' if stops else 'may'} stop: {found.failing_share:.0%} of the audio that "
        f"it reads will be rejected, and the limit is {limit:.0%}. "
        f"{commonest_reason(found.failures)} Mend the files or leave them out, or raise "
        "loader.max_rejected_share."
    )
    require(not stops, problem)
    logger.warning(problem)


def _warn_of_this_machine(config: TrainConfig) -> None:
    @contextlib.contextmanager
    def as_warning() -> Iterator[None]:
        try:
            yield
        except W2VError as error:
            logger.warning(f"On this machine, training would stop at its start. {error}")

    with as_warning():
        device = pick_device(config.trainer.device, config.trainer.devices - 1)
        pick_precision(config.trainer.precision, capability_of(device))
    with as_warning():
        if config.tracker:
            check_installed(config.tracker)
    with as_warning():
        if stored := newest_whole(config.run_path / "checkpoints", verify=False):
            check_recipe(stored[1], config)


def length_histogram(index: CorpusIndex) -> list[tuple[str, int]]:
    """Utterances per range of lengths, without the empty ranges at either end."""
    seconds = index.samples[index.samples != UNUSABLE] / SAMPLE_RATE
    counts = np.histogram(seconds, [*_EDGES, np.inf])[0]
    labels = [f"{low}-{high} s" for low, high in itertools.pairwise(_EDGES)] + [f"{_EDGES[-1]}+ s"]
    used = np.flatnonzero(counts)
    return (
        list(zip(labels, counts.tolist(), strict=True))[used[0] : used[-1] + 1] if len(used) else []
    )


def _compare_vocabularies(checkpoint: str, task: FinetuningTask) -> None:
    if recogniser := load_pretrained(checkpoint).recogniser:
        theirs = task_of(recogniser).token_names(recogniser.vocabulary)
        logger.info(difference(theirs, task.token_names(task.vocabulary), task.normalise))


def _describe(name: str, index: CorpusIndex) -> None:
    logger.info(f"\n{name}: {counted(len(index), 'utterance')}, {duration(3600 * index.hours())}")
    histogram = length_histogram(index)
    for label, count in histogram:
        share = count / max(count for _, count in histogram)
        logger.info(f"  {label:>9} {count:9} {'#' * math.ceil(40 * share)}")
    rates, counts = np.unique(index.rates[index.samples != UNUSABLE], return_counts=True)
    logger.info(
        "rates: " + ", ".join(f"{rate} Hz ({n})" for rate, n in zip(rates, counts, strict=True))
    )


def _describe_rejects(rejected: list[tuple[str, str]]) -> None:
    logger.info(f"\nrejected: {len(rejected)}")
    examples = defaultdict(list)
    for where, reason in rejected:
        examples[kind_of(reason)].append((where, reason))
    for kind, found in sorted(examples.items(), key=lambda item: -len(item[1])):
        logger.info(f"  {kind}: {len(found)}")
        for where, reason in found[:_EXAMPLES_SHOWN]:
            logger.info(f"    {where} ({reason.partition(': ')[2]})")
        if len(found) > _EXAMPLES_SHOWN:
            logger.info("    ... (out=FILE writes the whole list)")
