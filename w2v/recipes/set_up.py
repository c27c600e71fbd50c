"""Setting a run up on one rank, in the order that it happens.

Each rank calls `Job`, which calls `set_up` and then trains. `set_up` has seven numbered stages, and
their parts follow it under the same numbers. A trial task reads the corpus and lets `fit` settle
the settings. The task that trains is built only then. `w2v doctor` uses all of `set_up`, and
`w2v check` the parts of stages 1, 3 and 4.
"""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch

from w2v.checkpoints import CheckpointSource
from w2v.checkpoints.native import Checkpoint, plugin_modules
from w2v.checkpoints.pretrained import Pretrained
from w2v.data.batch import Batcher
from w2v.data.corpus import (
    Corpora,
    Corpus,
    Indexes,
    describe_plans,
    length_limits,
    open_corpora,
    scan_corpora,
)
from w2v.data.index import CorpusIndex
from w2v.data.loader import Loader
from w2v.data.plan import Plan
from w2v.data.rejects import RejectLog
from w2v.data.sources import locate
from w2v.errors import W2VError, require, require_extra
from w2v.models import build_model
from w2v.models.base import Recomputable
from w2v.models.limits import SkipRandomWeights
from w2v.ops.backend import tuned_for, use_backend
from w2v.recipes.feature_cache import FrozenFeatures
from w2v.recipes.fit import compare_with_paper, fit, vocabulary_text
from w2v.recipes.layer_search import Machine
from w2v.registry import MODELS, TASKS
from w2v.tasks.base import Task, Vocabulary
from w2v.tasks.downstream import DownstreamTask, is_downstream
from w2v.training.config import TrainConfig
from w2v.training.costs import Forecast, check_fits, checkpoint_bytes, shared_weights, task_outline
from w2v.training.distributed.process_group import ProcessGroup, cores_of_rank
from w2v.training.distributed.reduction import Reducer
from w2v.training.distributed.signals import on_stop_signals
from w2v.training.evaluators import Evaluator, FeatureScores, LayerRanks, Measuring, Validation
from w2v.training.monitor import MainMonitor, Monitor
from w2v.training.optim import LossScale, Optimizer, learning_rate
from w2v.training.run_folder import RunFolder, check_vocabulary
from w2v.training.saving import Saver
from w2v.training.step import Step
from w2v.training.trainer import Trainer
from w2v.utils.devices import capability_of, pick_device, pick_precision
from w2v.utils.log import counted, muted, size, start_file_log
from w2v.utils.settings import declarations, flatten, freeze, paths_of

logger = logging.getLogger(__name__)

EncoderMode = Callable[[], AbstractContextManager[Any]]  # in which an encoder is built


@dataclass
class Job:
    """A run as it was asked for. Each rank gets a copy, and calls it."""

    settings: dict[str, Any]
    defaults: dict[str, Any]  # see `Checkpoint.defaults`
    source: CheckpointSource | None = None  # of the starting weights; a resume may lack it
    settings_files: Sequence[Path] = ()  # the user's own YAML files
    cache_in: Path | None = None  # another run, whose frozen features it shares and leaves
    stage: Literal["teacher", "student"] | None = None  # of self-training

    @property
    def config(self) -> TrainConfig:
        """The settings before `fit`."""
        return freeze(TrainConfig.from_dict(self.settings))

    @functools.cached_property
    def scores(self) -> FeatureScores:
        """It is kept, because it indexes the corpora of evaluate.* and probe.* when first used."""
        return FeatureScores(self.config)

    def inputs(self, corpora: Corpora) -> Iterator[str | Path]:
        """The files that it reads, for an output's guard. The scan finds the audio later."""
        yield from self.settings_files
        yield from paths_of(self.config, "input")
        yield from self.source.files if self.source else ()
        sources = [source for sources in corpora.values() for source in sources]
        sources += self.scores.sources()
        yield from (str(file) for source in sources for file in source.files)

    def __call__(
        self, group: ProcessGroup, on_set_up: Callable[["SetUp"], None] | None = None
    ) -> bool:
        """True when the run is finished, and False when a signal stopped it."""
        logger.info(f"The run's folder is {self.config.run_dir}.")
        with contextlib.ExitStack() as resources:
            trainer, forecast, cache = ready = set_up(self, group, resources)
            resources.enter_context(on_stop_signals(trainer.request_stop))
            if on_set_up:
                on_set_up(ready)
            if trainer.has_work:
                if cache and not _fill_cache(cache, trainer, forecast):
                    logger.info("Stopped by a signal. Run the same command to resume.")
                    return False
                forecast.announce(trainer.plan.pieces(trainer.updates.start, 0, group.size))
            # A stage that an earlier launch finished must not advise training on.
            with muted() if self.stage and not trainer.has_work else nullcontext():
                if not trainer.train():
                    return False
            if cache and not self.cache_in:
                group.on_main(cache.discard)
            if self.stage != "student":  # a student that fails only leaves its teacher in place
                trainer.give_verdict()
            return True


class SetUp(NamedTuple):
    trainer: Trainer
    forecast: Forecast
    cache: FrozenFeatures | None


def check_settings(job: Job) -> None:
    """Refuse what is wrong on any machine. It writes nothing, and builds no weights if it can."""
    config = job.config
    for corpus in paths_of(config, "corpus"):
        locate(corpus)
    with torch.random.fork_rng(devices=[]):
        task = task_outline(config) or new_task(config, SkipRandomWeights)
    length_limits(config, task)
    job.scores.check(task.model)


def set_up(job: Job, group: ProcessGroup, resources: contextlib.ExitStack) -> SetUp:
    # 1. The device, and the trial task. Impossible settings end here, before any file is written.
    config = job.config
    device = pick_device(config.trainer.device, group.info.local_rank)
    precision = pick_precision(config.trainer.precision, capability_of(device))
    resources.enter_context(tuned_for(device, training=True))
    resources.enter_context(use_backend(config.trainer.ops, config.trainer.plain_ops))
    resources.enter_context(torch.random.fork_rng([device] if device.type == "cuda" else []))
    resources.enter_context(torch.enable_grad())
    check_fits(config, group.info, device)
    # Only fine-tuning's `fit` runs the trial's encoder, so only that needs its random weights.
    draws_weights = is_downstream(config.task.name) and not config.init_from
    trial = new_task(config, nullcontext if draws_weights else SkipRandomWeights)
    group.on_main(lambda: job.scores.check(trial.model))
    if config.tracker:
        require_extra(config.tracker, extra=config.tracker)

    # 2. The run's folder. Rank 0 locks it, and refuses to resume a different run.
    folder = RunFolder(config)
    if group.is_main:
        resources.enter_context(folder.locked())
    start_file_log(folder.path / "train.log")  # it outlasts `resources`, to record a failure
    resume_from = group.on_main(lambda: folder.checkpoint_to_resume(job.source))
    resumed = Checkpoint.read(resume_from, verify=False) if resume_from else None
    # The digest is taken before the weights are loaded, which hands them to the model.
    start_digest = group.on_main(job.source.digest) if job.source and not resumed else None

    # 3. The corpus. Rank 0 indexes it, and every rank selects what the task can use.
    inherit_head(trial, job.source, resumed)
    test_sets = job.scores.test_sets() if group.is_main else []
    with muted() if job.stage == "student" else nullcontext():  # w2v wrote its tables itself
        names, vocabulary = group.on_main(lambda: _index_corpus(folder, trial, resumed, test_sets))
    if group.is_main and resume_from and resumed:
        folder.writer.continue_from(resume_from, resumed)
    trial.set_vocabulary(vocabulary)
    corpus = Corpus(config, trial, folder.load_indexes(names), test_sets)
    corpus.overlap = group.on_main(lambda: _overlap(folder, corpus, bool(resumed)))
    if not resumed and trial.counts_transcripts:
        vocabulary = group.on_main(lambda: _recounted(trial, vocabulary, corpus))
        _set_without_drawing(trial, vocabulary)
    rejects = _log_rejects(folder, corpus, bool(resumed)) if group.is_main else None

    # 4. The final settings, the task with its first weights, and the plan of every update.
    machine = Machine(device, precision, group.on_main)
    encoder_mode: EncoderMode = SkipRandomWeights if config.init_from else nullcontext
    run = plan_run(job, trial, vocabulary, corpus, not resumed, encoder_mode, machine)
    config, task, plan, valid_plan = run
    if resumed:
        task.load_state_dict(resumed.weights)
    updates = range(resumed.update + 1 if resumed else 1, run.last_update + 1)
    check_fits(config, group.info, device, task, run.last_update)  # now that the heads are known
    group.on_main(lambda: folder.write_settings(config))

    # 5. The loader. Its workers are forked with the task as it is: on the host, with its cache.
    cache = feature_cache(run, job.cache_in)
    if cache:
        cache.attach(group.on_main(lambda: cache.choose_folder(updates)), updates)
    compiles = _compiles(config, device)
    batcher = _batcher(run, group, device, compiles)
    workers = _workers(config, group, device, plan)
    stride = task.model.geometry.stride
    loader = Loader(task, config.loader, workers, batcher, stride, corpus.augmenter(plan))
    resources.callback(loader.close)

    # 6. The task on its device, with its optimiser, and the same on every rank.
    task.to(device)
    _set_recompute(config, task)
    if compiles:
        task.compile(fullgraph=False, dynamic=True)
    _describe_task(task, group, device, precision, plan)
    optimizer = Optimizer(config.optim, task, run.last_update)
    scale = LossScale(config.trainer.loss_scale)
    step = Step(task, optimizer, scale, group, batcher, device, precision, config.seed)
    if group.size > 1:
        step.reducer = Reducer(optimizer.weights, group, config.trainer.half_precision_reduction)
        resources.callback(step.reducer.close)
        step.overlaps = config.trainer.overlap_reduction

    # 7. What the run measures, logs and saves.
    evaluators: list[Evaluator] = [
        Measuring(step, LayerRanks(step, loader, valid_plan or plan)),
        Measuring(step, lambda _: job.scores(task.model)),
    ]
    if valid_plan:
        evaluators.append(Validation(step, loader, valid_plan))
    monitor = Monitor()
    if rejects is not None:  # on rank 0
        monitor = MainMonitor(config, task, device, resumed.update if resumed else -1, rejects)
        resources.callback(monitor.close)
    folder.writer.shared = set(shared_weights(config, task))
    template = _checkpoint_template(job, run, corpus, vocabulary, start_digest, resumed)
    saver = Saver(config.trainer, step, monitor, folder.writer, template)
    if resumed:
        saver.restore(resumed)
        _describe_resume(resumed, config, plan, updates)

    validates_start = bool(valid_plan) and task.validates_start() and not resumed
    trainer = Trainer(
        config, plan, updates, loader, step, evaluators, validates_start, monitor, saver
    )
    cache_bytes = cache.size() if cache else 0
    forecast = Forecast(config, step, loader, plan, valid_plan, updates, cache_bytes)
    if isinstance(task, DownstreamTask) or job.defaults["model"]:  # w2v chose the run's length
        forecast.is_due = group.is_main
    else:
        logger.info(f"Its checkpoints take up to {size(checkpoint_bytes(config, task))} of disk.")
    return SetUp(trainer, forecast, cache)


# 1. The trial task


def new_task(config: TrainConfig, encoder_mode: EncoderMode) -> Task:
    """With the seed's weights, and no vocabulary yet."""
    torch.default_generator.manual_seed(config.seed)
    with encoder_mode():
        model = build_model(config.model)
    task = TASKS.find(config.task.name).module(config.task, model)
    length_limits(config, task)
    return task


# 3. The corpus. The parts of stage 2 are in training/run_folder.py.


def inherit_head(trial: Task, source: CheckpointSource | None, resumed: Checkpoint | None) -> None:
    """Decide whether the run goes on with its source's head, which its vocabulary must extend."""
    if not isinstance(trial, DownstreamTask):
        return
    if resumed:
        trial.inherited = resumed.vocabulary if resumed.kept_head else None
    elif source and trial.can_keep_head(source.outline.task, source.outline.vocabulary):
        trial.inherited = source.outline.vocabulary


def _index_corpus(
    folder: RunFolder, trial: Task, resumed: Checkpoint | None, test_sets: list[CorpusIndex]
) -> tuple[list[str], Vocabulary]:
    """Save the indexes for all ranks to map. Returns their names, and the vocabulary."""
    config = folder.config
    if resumed:
        indexes = folder.indexes_to_resume(resumed)
        vocabulary = resumed.vocabulary
        if not resumed.trusts_index:
            rebuilt = trial.rebuild_vocabulary(vocabulary, vocabulary_text(trial, indexes))
            if trial.counts_transcripts:
                _set_without_drawing(trial, rebuilt)
                corpus = Corpus(config, trial, indexes, test_sets)
                corpus.overlap = corpus.stored_overlap(folder.path, is_resumed=True)
                rebuilt = _recounted(trial, rebuilt, corpus)
            check_vocabulary(vocabulary, rebuilt)
    else:
        indexes = scan_corpora(open_corpora(config), config)
        vocabulary = build_vocabulary(trial, indexes)
    folder.save_indexes(indexes)
    return list(indexes), vocabulary


def build_vocabulary(trial: Task, indexes: Indexes) -> Vocabulary:
    return trial.build_vocabulary(vocabulary_text(trial, indexes))


def _set_without_drawing(trial: Task, vocabulary: Vocabulary) -> None:
    """A vocabulary builds a head, whose random weights must not shift the run's own draws."""
    with torch.random.fork_rng(devices=[]):
        trial.set_vocabulary(vocabulary)


def _recounted(trial: Task, vocabulary: Vocabulary, corpus: Corpus) -> Vocabulary:
    """Without what is held out, which is known only once the task has a vocabulary to admit by."""
    if "valid" in corpus.indexes and corpus.config.allow_overlap:
        return vocabulary
    train, _ = corpus.split
    if not len(train):  # `check_enough_left` will say why
        return vocabulary
    return trial.recount(vocabulary, (train.index[row] for row in train.rows))


def _overlap(folder: RunFolder, corpus: Corpus, is_resumed: bool) -> list[int]:
    """The rows that the run leaves out, because their audio is also validated or tested on."""
    rows = corpus.stored_overlap(folder.path, is_resumed)
    if corpus.scored and (trained_on := sorted(set(corpus.overlap) - set(rows))):
        raise W2VError(
            f"The run in {folder.path} has been training on audio that evaluate.data or probe.test "
            f"has, such as {corpus.indexes['data'][trained_on[0]].where}. Score it on other audio."
        )
    return rows


def _log_rejects(folder: RunFolder, corpus: Corpus, is_resumed: bool) -> RejectLog:
    rejects = RejectLog(folder.path, corpus.rejections(), is_resumed)
    if count := len(rejects):
        logger.info(f"{counted(count, 'utterance')} will not be used; see {rejects.path}")
    return rejects


# 4. The final settings, the task and the plans


class PlannedRun(NamedTuple):
    """A run with its final settings, and its task on the host."""

    config: TrainConfig
    task: Task
    plan: Plan
    valid_plan: Plan | None

    @property
    def last_update(self) -> int:
        return self.config.trainer.last_update(self.plan.updates_per_epoch)


def plan_run(
    job: Job,
    trial: Task,
    vocabulary: Vocabulary,
    corpus: Corpus,
    is_new: bool,
    encoder_mode: EncoderMode,
    machine: Machine | None,
) -> PlannedRun:
    """Fit a new run's settings, then build its task and its plans, and log what it will do."""
    config = job.config
    corpus.check_enough_left()
    start = job.source.load() if job.source and is_new else None
    survey = None
    if start:
        _check_architecture(config, start)
        _load_encoder(trial, start)
    if is_new:
        config, survey = fit(config, job.defaults, trial, corpus, start, machine)

    after_trial = torch.get_rng_state()
    task = new_task(config, encoder_mode)
    if isinstance(task, DownstreamTask) and isinstance(trial, DownstreamTask):
        task.inherited = trial.inherited
    if survey:  # the manual's results are for a head that is drawn after the survey's trial one
        torch.set_rng_state(after_trial)
    task.set_vocabulary(vocabulary)
    if survey:
        task.load_state_dict(survey.channel_statistics(), strict=False)
    if start:
        _load_encoder(task, start)
        _describe_start(config, start.give_heads_to(task))

    task.check_corpus(corpus.sample())
    run = PlannedRun(config, task, *corpus.plans(config.trainer.batch_seconds))
    task.last_update = run.last_update
    task.held_out_ids = frozenset(corpus.indexes["data"][row].id for row in corpus.learnt_held_out)
    _describe_run(run)
    return run


def _check_architecture(config: TrainConfig, start: Pretrained) -> None:
    theirs = flatten(asdict(start.model.config))
    ours = flatten(asdict(config.model))
    changed = [
        f"model.{key} is {theirs.get(key)} there and {ours[key]} here"
        for key, declared in declarations(config.model).items()
        if theirs.get(key) != ours.get(key) and not declared.training_only
    ]
    require(
        not changed,
        f"{config.init_from} has another architecture: {'; '.join(changed[:8])}. "
        "Leave model= out to use the checkpoint's.",
    )


def _load_encoder(task: Task, start: Pretrained) -> None:
    # Taking the mapped tensors saves a copy, but would untie any tied weights of a plug-in's.
    takes_tensors = MODELS[task.model.config.name].is_built_in
    task.model.load_state_dict(start.model.state_dict(), assign=takes_tensors)


def _describe_start(config: TrainConfig, heads: list[str]) -> None:
    taken = f"encoder and head{'s' if len(heads) > 1 else ''}" if heads else "encoder"
    named = f": {', '.join(heads)}" if heads else ""
    logger.info(f"Starting from the {taken} in {config.init_from}{named}.")


def _describe_run(run: PlannedRun) -> None:
    config, task, plan, valid_plan = run
    has_twin = bool(task.held_out_ids)
    for line in describe_plans(plan, valid_plan, run.last_update, config.data, has_twin):
        logger.info(line)
    if not isinstance(task, DownstreamTask):
        compare_with_paper(config, plan)
    if (config.optim.warmup_updates or 0) >= run.last_update:
        logger.info(
            "The run ends within its warm-up. optim.warmup_updates=null gives a shorter warm-up."
        )


# 5. The loader


def feature_cache(run: PlannedRun, cache_in: Path | None = None) -> FrozenFeatures | None:
    if not isinstance(run.task, DownstreamTask):
        return None
    valid_plan = None if run.task.held_out_ids else run.valid_plan  # training has those rows too
    plans = [plan for plan in (run.plan, valid_plan) if plan]
    return FrozenFeatures(
        run.task, cache_in or run.config.run_path, plans, run.config.augment.is_on
    )


def _compiles(config: TrainConfig, device: torch.device) -> bool:
    is_too_old = (capability_of(device) or (8, 0)) < (8, 0)
    if config.trainer.compile and is_too_old:
        logger.info("trainer.compile is off: Triton does not use this GPU's tensor cores.")
    return config.trainer.compile and not is_too_old


def _batcher(run: PlannedRun, group: ProcessGroup, device: torch.device, compiles: bool) -> Batcher:
    on_gpu = device.type == "cuda"
    is_uncropped = isinstance(run.task, DownstreamTask) and not run.plan.selection.croppable.any()
    length_limit = "task.longest_seconds" if is_uncropped else "loader.crop_seconds"
    return Batcher(
        run.config.trainer.micro_batch_samples(device),
        standard_up_to=run.plan.longest if on_gpu or compiles else None,
        pin_memory_for=device if on_gpu else None,
        who=f"rank {group.rank}",
        advice=f"Lower {length_limit}, or set trainer.recompute=true.",
    )


def _workers(config: TrainConfig, group: ProcessGroup, device: torch.device, plan: Plan) -> int:
    if config.loader.workers is not None:
        return config.loader.workers
    if plan.selection.index.is_remote():  # the workers mostly wait for the object store
        return 16 if device.type == "cuda" else 4
    spare_cores = cores_of_rank(group.info) - 1
    return min(6, max(2, spare_cores)) if device.type == "cuda" else 1


# 6. The task on its device


def _set_recompute(config: TrainConfig, task: Task) -> None:
    recomputable = [module for module in task.modules() if isinstance(module, Recomputable)]
    for module in recomputable:
        module.recompute = config.trainer.recompute
    if config.trainer.recompute and not recomputable:
        logger.info(f"trainer.recompute has no effect on a {config.model.name} encoder.")


def _describe_task(
    task: Task, group: ProcessGroup, device: torch.device, precision: str, plan: Plan
) -> None:
    on_gpu = device.type == "cuda"
    weights = sum(weight.numel() for weight in task.parameters())
    learning = sum(weight.numel() for weight in task.parameters() if weight.requires_grad)
    part = f" ({learning:,} learn)" if learning < weights else ""
    ranks = counted(group.size, "rank")
    where = torch.cuda.get_device_name(device) if on_gpu else "the CPU"
    logger.info(f"{weights / 1e6:.2f}M parameters{part} in {precision}, {ranks} on {where}")
    if on_gpu and group.size == 1 < torch.cuda.device_count():
        logger.info(f"To use every GPU here, set trainer.devices={torch.cuda.device_count()}.")
    if group.size > max(1, plan.batch_samples // plan.longest):
        logger.info(
            "Some ranks will have no audio: trainer.batch_seconds is shared by all, so raise it."
        )


# 7. What the run saves


def _checkpoint_template(
    job: Job,
    run: PlannedRun,
    corpus: Corpus,
    vocabulary: Vocabulary,
    start_digest: str | None,
    resumed: Checkpoint | None,
) -> Checkpoint:
    """What all checkpoints of this launch share. A resume keeps what describes the run's start."""
    task = run.task
    start = resumed or Checkpoint(
        config={},
        weights={},
        vocabulary=vocabulary,
        start_digest=start_digest,
        kept_head=isinstance(task, DownstreamTask) and bool(task.inherited),
    )
    return replace(
        start,
        config=run.config.to_dict(),
        weights={},
        optimizer=None,
        finished=False,
        plugins=plugin_modules(job.settings),
        corpus={name: index.digest() for name, index in corpus.indexes.items()},
        defaults=job.defaults,
    )


def _describe_resume(resumed: Checkpoint, config: TrainConfig, plan: Plan, updates: range) -> None:
    logger.info(f"Resuming after update {resumed.update}.")
    old_end = TrainConfig.from_dict(resumed.config).trainer.last_update(plan.updates_per_epoch)
    new_end = updates.stop - 1
    before, now = (learning_rate(config.optim, updates.start, end) for end in (old_end, new_end))
    if updates and before != now:
        logger.info(
            f"The schedule now ends at update {new_end}: the rate goes from {before:.2e} to "
            f"{now:.2e}."
        )


# Between the set-up and the first update


def _fill_cache(cache: FrozenFeatures, trainer: Trainer, forecast: Forecast) -> bool:
    """False if a signal stopped it."""
    step = trainer.step
    return cache.encode_corpus(
        trainer.group,
        step.batcher,
        step.precision,
        _workers(trainer.config, trainer.group, step.device, trainer.plan),
        stop_requested=lambda: trainer.stop_requested,
        on_pace=forecast.announce,
    )
