"""Setting a run up on one rank, in the order that it happens."""

import contextlib
import logging
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch

from w2v.checkpoints.loading import load_pretrained
from w2v.checkpoints.native import Checkpoint, plugin_modules
from w2v.checkpoints.pretrained import Pretrained
from w2v.checkpoints.weights import SkipRandomWeights
from w2v.data.batcher import Batcher
from w2v.data.corpus import Corpus, describe_plans, length_limits
from w2v.data.loader import Loader
from w2v.data.plan import Plan
from w2v.errors import require
from w2v.models import build_model
from w2v.models.base import Recomputable
from w2v.ops.backend import tuned_for, use_backend
from w2v.recipes.pretraining import compare_with_paper, fit_to_corpus, fit_to_trained_start
from w2v.registry import MODELS, TASKS
from w2v.tasks.base import Task
from w2v.training.config import TrainConfig
from w2v.training.distributed.process_group import ProcessGroup, cores_of_rank
from w2v.training.distributed.reduction import Reducer
from w2v.training.distributed.signals import on_stop_signals
from w2v.training.forecast import checkpoint_bytes
from w2v.training.memory import check_fits
from w2v.training.monitoring.monitor import MainMonitor, Monitor
from w2v.training.optim import LossScale, Optimizer, learning_rate
from w2v.training.ranking import Ranking
from w2v.training.run_folder import RunFolder
from w2v.training.step import Step
from w2v.training.trainer import FeatureCache, Probe, Trainer
from w2v.utils.devices import capability_of, pick_device, pick_precision
from w2v.utils.log import counted, size, start_file_log

logger = logging.getLogger(__name__)


@dataclass
class Job:
    """A run, as plain values that another process can be given."""

    settings: dict[str, Any]
    defaults: dict[str, Any]  # see `Checkpoint.defaults`
    probe: Probe | None = None
    make_cache: Callable[[Task, Path, list[Plan], bool], FeatureCache] | None = None
    # Both change a new run's settings: by its amount of labels, and by trying its encoder.
    fit_recipe: Callable[[TrainConfig, Corpus, list[str]], None] | None = None
    survey: Callable[..., None] | None = None  # as `fit_to_start`

    def __call__(self, group: ProcessGroup) -> bool:
        """True when the run is finished, and False when a signal stopped it."""
        with contextlib.ExitStack() as resources:
            return build_trainer(self, group, resources).train()

    def fit(self, config: TrainConfig, corpus: Corpus) -> None:
        """Sizes a new run to its corpus."""
        if self.fit_recipe:
            self.fit_recipe(config, corpus, self.defaults["keys"])
        else:
            fit_to_corpus(config, corpus, self.defaults["keys"], self.defaults["model"])

    def describe(self, config: TrainConfig, plan: Plan, valid_plan: Plan | None) -> None:
        last_update = config.trainer.last_update(plan.updates_per_epoch)
        for line in describe_plans(plan, valid_plan, last_update, config.data):
            logger.info(line)
        if not self.fit_recipe:
            compare_with_paper(config, plan)


def build_trainer(job: Job, group: ProcessGroup, resources: contextlib.ExitStack) -> Trainer:
    config = TrainConfig.from_dict(job.settings)

    # 1. The device, and the task with its seeded weights. Impossible settings end here.
    device = pick_device(config.trainer.device, group.info.local_rank)
    precision = pick_precision(config.trainer.precision, capability_of(device))
    resources.enter_context(tuned_for(device, training=True))
    resources.enter_context(use_backend(config.trainer.ops, config.trainer.plain_ops))
    resources.enter_context(torch.random.fork_rng([device] if device.type == "cuda" else []))
    resources.enter_context(torch.enable_grad())
    check_fits(config, group.info, device)
    torch.default_generator.manual_seed(config.seed)
    task = _build_task(config)
    length_limits(config, task)

    # 2. The run's folder. Rank 0 locks it, checks any resume, and indexes the corpus.
    folder = RunFolder(config)
    if group.is_main:
        resources.enter_context(folder.locked())
    start_file_log(folder.path / "train.log")  # it outlasts `resources`, to record a failure
    resume_from, index_names, vocabulary = group.on_main(lambda: folder.prepare(task))
    resumed = Checkpoint.read(resume_from, verify=False) if resume_from else None
    done = resumed.update if resumed else 0

    # 3. What the task can use of the corpus, and the plan of every update.
    task.set_vocabulary(vocabulary)
    corpus = Corpus(config, task, folder.load_indexes(index_names))
    if not resumed:
        job.fit(config, corpus)
    monitor = Monitor()
    if group.is_main:  # before the plans, so that rejected.tsv explains a refusal
        monitor = MainMonitor(config, task, device, done if resumed else -1, corpus.rejections())
        resources.callback(monitor.close)
    plan, valid_plan = corpus.plans(config.trainer.batch_seconds)
    task.check_corpus(corpus.sample())

    # 4. The first weights. Trained ones shorten the recipe.
    if resumed:
        task.load_state_dict(resumed.weights)
    elif config.init_from:
        start_from(config, task, plan, job)
    updates = range(done + 1, config.trainer.last_update(plan.updates_per_epoch) + 1)
    check_fits(config, group.info, device, task, updates.stop - 1)  # now with all that learns
    job.describe(config, plan, valid_plan)
    if (config.optim.warmup_updates or 0) >= updates.stop - 1:
        logger.info(
            "The run ends within its warm-up. To shorten that, set optim.warmup_updates=null."
        )
    augmenter = corpus.augmenter(plan)
    if job.survey and not resumed:
        job.survey(config, task, plan, device, precision, group.on_main, job.defaults["keys"])
    group.on_main(folder.write_settings)

    # 5. The loader. Its workers are forked with the task as it is: on the host, with its cache.
    cache = None
    if job.make_cache:
        plans = [p for p in (plan, valid_plan) if p]
        cache = job.make_cache(task, folder.path, plans, bool(augmenter))
        cache.attach(group.on_main(lambda: cache.choose_folder(updates)), updates)
    compiles = _compiles(config, device)
    batcher = Batcher(
        config.trainer.micro_batch_samples(device),
        standard_up_to=plan.longest if device.type == "cuda" or compiles else None,
        pin_memory_for=device if device.type == "cuda" else None,
        who=f"rank {group.rank}",
        advice=f"Lower {task.length_setting}, or set trainer.recompute=true.",
    )
    workers = _workers(config, group, device, plan.selection.index.is_remote())
    loader = Loader(task, config.loader, workers, batcher, task.model.geometry.stride, augmenter)
    resources.callback(loader.close)

    # 6. The task on its device, with its optimiser, and the same on every rank.
    task.to(device)
    recomputable = [module for module in task.modules() if isinstance(module, Recomputable)]
    for module in recomputable:
        module.recompute = config.trainer.recompute
    if config.trainer.recompute and not recomputable:
        logger.warning(f"trainer.recompute has no effect on a {config.model.name} encoder.")
    if compiles:
        task.compile(fullgraph=False, dynamic=True)
    _describe(task, group, device, precision, plan)
    forecasts = task.keeps_best or bool(job.defaults["model"])  # w2v chose the run's length
    if not forecasts:  # or the trainer forecasts its time too
        logger.info(f"Its checkpoints take up to {size(checkpoint_bytes(config, task))} of disk.")
    optimizer = Optimizer(config.optim, task)
    scale = LossScale(config.trainer.loss_scale)
    if resumed:
        assert resumed.optimizer and resumed.loss_scale and resumed.monitor
        optimizer.load_state_dict(resumed.optimizer)
        scale = LossScale(**resumed.loss_scale)
        monitor.load_state_dict(resumed.monitor)
        _describe_resume(resumed, config, plan, updates)
    step = Step(task, optimizer, scale, group, batcher, device, precision, config.seed)
    if group.size > 1:
        step.reducer = Reducer(optimizer.weights, group, config.trainer.half_precision_reduction)
        resources.callback(step.reducer.close)
        step.overlaps = config.trainer.overlap_reduction

    # 7. What all of its checkpoints will share.
    template = Checkpoint(
        config=config.to_dict(),
        weights={},
        vocabulary=vocabulary,
        plugins=plugin_modules(job.settings),
        corpus={name: index.digest() for name, index in corpus.indexes.items()},
        defaults=job.defaults,
        stands_for_best=task.keeps_best,
    )
    ranking = Ranking()
    if resumed:
        kept = ("trusts_index", "unused_weights", "stands_for_best", "frozen_id")
        template = replace(template, **{key: getattr(resumed, key) for key in kept})
        ranking = Ranking(resumed.best_loss, **resumed.ranking)
    if config.trainer.share_frozen:
        folder.writer.shared = {n for n, w in task.named_parameters() if not w.requires_grad}

    trainer = Trainer(
        config=config,
        group=group,
        plan=plan,
        valid_plan=valid_plan,
        updates=updates,
        loader=loader,
        step=step,
        monitor=monitor,
        writer=folder.writer,
        template=template,
        ranking=ranking,
        is_new=not resumed,
        forecasts=forecasts,
        probe=job.probe,
        cache=cache,
    )
    resources.enter_context(on_stop_signals(trainer.request_stop))
    return trainer


def _build_task(config: TrainConfig) -> Task:
    """An encoder that a checkpoint will fill draws no weights, and so takes no memory yet."""
    with SkipRandomWeights() if config.init_from else contextlib.nullcontext():
        model = build_model(config.model)
    return TASKS.find(config.task.name).module(config.task, model)


def start_from(config: TrainConfig, task: Task, plan: Plan, job: Job) -> None:
    source, taken = init_from(str(config.init_from), task)
    if not job.fit_recipe:  # fine-tuning has its own
        has_new_heads = any(head not in taken for head in task.heads())
        keys = job.defaults["keys"]
        fit_to_trained_start(config, keys, plan.updates_per_epoch, source.is_foreign, has_new_heads)


def init_from(checkpoint: str, task: Task) -> tuple[Pretrained, list[str]]:
    """Loads the encoder's weights, and those of the task's heads that fit, which it names."""
    source = load_pretrained(checkpoint)
    theirs, ours = asdict(source.model.config), asdict(task.model.config)
    free = ("dropout", "vq_temp", "vq_gamma", "conv_gradient")  # no say in what the weights mean
    changed = [
        f"model.{key} is {theirs.get(key)} there and {value} here"
        for key, value in ours.items()
        if theirs.get(key) != value and not key.startswith(free)
    ]
    require(
        not changed,
        f"{checkpoint} has another architecture: {'; '.join(changed[:8])}. "
        "Leave model= out to use the checkpoint's.",
    )
    # The mapped tensors themselves, unless that would untie a plug-in's tied weights.
    takes_tensors = MODELS[task.model.config.name].is_built_in
    task.model.load_state_dict(source.model.state_dict(), assign=takes_tensors)
    heads = source.give_heads_to(task)
    taken = f"encoder and head{'s' if len(heads) > 1 else ''}" if heads else "encoder"
    named = f": {', '.join(heads)}" if heads else ""
    logger.info(f"Starting from the {taken} in {checkpoint}{named}.")
    return source, heads


def _compiles(config: TrainConfig, device: torch.device) -> bool:
    too_old = (capability_of(device) or (8, 0)) < (8, 0)
    if config.trainer.compile and too_old:
        logger.info("trainer.compile is off: Triton does not use this GPU's tensor cores.")
    return config.trainer.compile and not too_old


def _workers(
    config: TrainConfig, group: ProcessGroup, device: torch.device, is_remote: bool
) -> int:
    if config.loader.workers is not None:
        return config.loader.workers
    if is_remote:  # they mostly wait for the store
        return 16 if device.type == "cuda" else 4
    spare_cores = cores_of_rank(group.info) - 1
    return min(6, max(2, spare_cores)) if device.type == "cuda" else 1


def _describe(
    task: Task, group: ProcessGroup, device: torch.device, precision: str, plan: Plan
) -> None:
    on_gpu = device.type == "cuda"
    weights = sum(parameter.numel() for parameter in task.parameters())
    where = torch.cuda.get_device_name(device) if on_gpu else "the CPU"
    ranks = counted(group.size, "rank")
    learning = sum(parameter.numel() for parameter in task.parameters() if parameter.requires_grad)
    part = f" ({learning / 1e6:.2f}M learn)" if learning < weights else ""
    logger.info(f"{weights / 1e6:.2f}M parameters{part} in {precision}, {ranks} on {where}")
    if on_gpu and group.size == 1 < torch.cuda.device_count():
        logger.info(f"To use every GPU here, set trainer.devices={torch.cuda.device_count()}.")
    if group.size > max(1, plan.batch_samples // plan.longest):
        logger.info(
            "Some ranks will have no audio: trainer.batch_seconds is shared by all, so raise it."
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
