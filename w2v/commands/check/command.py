"""What a run would make of a corpus and what it would need, without training."""

import contextlib
import logging
import math
import shlex
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from w2v.checkpoints.folder import latest_checkpoint
from w2v.checkpoints.native import Checkpoint
from w2v.commands.check.memory import describe_sizes
from w2v.commands.check.samples import SAMPLED_READS, Findings, decode_corpus, reading_speed
from w2v.data.corpus import Corpus, Indexes, length_histogram, open_corpora, scan_corpora
from w2v.data.index import UNUSABLE, CorpusIndex
from w2v.data.plan import Plan
from w2v.data.rejects import rejects_table
from w2v.data.selection import commonest_reason
from w2v.data.utterance import kind_of
from w2v.errors import W2VError, require, require_extra
from w2v.models.limits import SkipRandomWeights, shapes_only
from w2v.recipes import set_up
from w2v.registry import TASKS
from w2v.tasks.asr.recognition import FinetuningTask
from w2v.tasks.base import Task
from w2v.tasks.downstream import is_downstream
from w2v.text.transcripts import difference
from w2v.training.config import TrainConfig
from w2v.training.costs import is_built_in
from w2v.training.run_folder import check_same_run
from w2v.utils.devices import capability_of, pick_device, pick_precision
from w2v.utils.files import write_text
from w2v.utils.log import counted, duration, results_on_stdout
from w2v.utils.outputs import Output, guard
from w2v.utils.settings import SAMPLE_RATE, Settings, as_typed, setting

logger = logging.getLogger(__name__)

_DECODE_UP_TO_HOURS = 20  # which takes a few minutes
_NEAR_THE_LIMIT = 0.6  # of loader.max_rejected_share
_EXAMPLES_SHOWN = 5
_LONG_SECONDS = 120  # a recording of this length is no single utterance, and is slow to seek in
_MOST_SENSIBLE_EPOCHS = 2_000  # in pre-training; fine-tuning on minutes of labels takes more
_FED_FROM = 300  # audio seconds a second; published runs take 1,100 to 1,900 on an A100 or H100


@dataclass
class Config(Settings):
    decode: bool | None = setting(
        None, "read every sample too; null: all of up to 20 hours, or else a sample", common=True
    )
    out: str | None = setting(
        None, "a file for the whole list of rejects", common=True, role="output"
    )


def run(job: set_up.Job, options: Config) -> None:
    """Raises what would stop the run. What depends on its machine or folder is only a warning."""
    config = job.config
    set_up.check_settings(job)
    corpora = open_corpora(config)
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(devices=[]))
        if options.out:
            path = Path(options.out).expanduser()
            output = Output(path, "a table with tabs", [".tsv"], overwrite=config.overwrite)
            add_inputs = stack.enter_context(guard(output, job.inputs(corpora)))
        stack.enter_context(results_on_stdout())
        indexes = scan_corpora(corpora, config)
        if options.out:
            add_inputs(path for index in indexes.values() for path in index.audio_files())
        _audit(job, options, indexes)


def _audit(job: set_up.Job, options: Config, indexes: Indexes) -> None:
    """Takes the steps of training's own set-up, and describes the result of each."""
    config = job.config
    # Without weights, any machine can check any run. A plug-in may need real ones, and stored
    # features are compared with the encoder's own.
    needs_weights = not is_built_in(config) or getattr(config.task, "features", None)
    encoder_mode: set_up.EncoderMode = SkipRandomWeights if needs_weights else shapes_only
    stored = latest_checkpoint(config.run_path)
    trial = set_up.new_task(config, encoder_mode)
    set_up.inherit_head(trial, job.source, stored)
    vocabulary = set_up.build_vocabulary(trial, indexes)
    trial.set_vocabulary(vocabulary)
    _compare_vocabularies(job, trial)

    corpus = Corpus(config, trial, indexes, job.scores.test_sets())
    for name, selection in corpus.selections.items():
        _describe(name, selection.index)
    findings = _decode(config, corpus, options.decode)
    rejected = list(corpus.rejections())
    rejected += [reject for decoded in findings.values() for reject in decoded.rejects]
    _describe_rejects(rejected)
    if options.out:
        write_text(Path(options.out).expanduser(), rejects_table(rejected))

    logger.info("")
    planned = set_up.plan_run(job, trial, vocabulary, corpus, not stored, encoder_mode, None)
    config, task, plan, _ = planned
    logger.info(f"padding: {plan.padding():.1%} of each batch, on average")
    _warn_of_proportions(config, plan, planned.last_update)
    describe_sizes(config, task, plan, planned.last_update)
    corpus.augmenter(plan)
    _advise_on_reading(config, plan, options.decode is not False)
    _foresee_failed_reads(findings, config.loader.max_rejected_share)
    _warn_of_this_machine(job, stored)
    if not stored and (cache := set_up.feature_cache(planned)):
        cache.attach(None, range(1, planned.last_update + 1))  # refuses another encoder's features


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
    if epochs > _MOST_SENSIBLE_EPOCHS and not is_downstream(config.task.name):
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
    decoded = findings.get("data")
    # Training judges by its latest few hundred reads, so a share near the limit will cross it.
    if not decoded or not decoded.failures or decoded.failing_share < _NEAR_THE_LIMIT * limit:
        return
    stops = decoded.failing_share > limit or decoded.failing_share > 0.999
    problem = (
        f"Training {'would' if stops else 'may'} stop: {decoded.failing_share:.0%} of the audio "
        f"that it reads will be rejected, and the limit is {limit:.0%}. "
        f"{commonest_reason(decoded.failures)} Mend the files or leave them out, or raise "
        "loader.max_rejected_share."
    )
    require(not stops, problem)
    logger.warning(problem)


def _warn_of_this_machine(job: set_up.Job, stored: Checkpoint | None) -> None:
    config = job.config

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
            require_extra(config.tracker, extra=config.tracker)
    with as_warning():
        if stored:
            check_same_run(stored, config, job.source)


def _compare_vocabularies(job: set_up.Job, task: Task) -> None:
    """For a recogniser whose head is dropped: how its tokens differ from the new ones."""
    if not job.source or not isinstance(task, FinetuningTask) or task.inherited:
        return
    outline = job.source.outline
    their_task = TASKS.get(outline.task.get("name", ""))
    if outline.vocabulary and their_task and issubclass(their_task.module, FinetuningTask):
        theirs = their_task.module.token_names(outline.vocabulary)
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
    for kind, rejects in sorted(examples.items(), key=lambda item: -len(item[1])):
        logger.info(f"  {kind}: {len(rejects)}")
        for where, reason in rejects[:_EXAMPLES_SHOWN]:
            logger.info(f"    {where} ({reason.partition(': ')[2]})")
        if len(rejects) > _EXAMPLES_SHOWN:
            logger.info("    ... (out=FILE writes the whole list)")
