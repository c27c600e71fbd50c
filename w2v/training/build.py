"""Building a rank's task, optimiser and loader for its device."""

import contextlib
import logging
import os
from collections.abc import Callable, Iterator
from dataclasses import asdict
from pathlib import Path

import torch

from w2v.checkpoints.loading import load_pretrained
from w2v.data.loader import Loader
from w2v.data.plan import Plan
from w2v.data.workers import available_cores
from w2v.errors import require
from w2v.models.asr.recogniser import Readout
from w2v.models.base import Recomputable
from w2v.tasks import build_task
from w2v.tasks.asr.finetuning import FinetuningTask
from w2v.tasks.base import Task, Vocabulary
from w2v.training.config import TrainConfig
from w2v.training.distributed.process_group import ProcessGroup, RankInfo
from w2v.training.loss_scale import LossScale
from w2v.training.optim import Optimizer
from w2v.training.step import Stepper
from w2v.utils.devices import capability_of, pick_device, pick_precision
from w2v.utils.settings import SAMPLE_RATE

logger = logging.getLogger(__name__)


def initial_task(config: TrainConfig, info: RankInfo) -> tuple[Task, torch.device, str]:
    """The task with its seeded weights, and the device and precision it will run in."""
    device = pick_device(config.trainer.device, info.local_rank)
    precision = pick_precision(config.trainer.precision, capability_of(device))
    torch.manual_seed(config.seed)
    return build_task(config.task, config.model), device, precision


def make_stepper(
    config: TrainConfig,
    task: Task,
    group: ProcessGroup,
    device: torch.device,
    precision: str,
    plan: Plan,
) -> Stepper:
    trainer, on_gpu = config.trainer, device.type == "cuda"
    for module in task.modules():
        if isinstance(module, Recomputable):
            module.recompute = trainer.recompute
    compiles = trainer.compile and (capability_of(device) or (8, 0)) >= (8, 0)
    if trainer.compile and not compiles:
        logger.info("trainer.compile is off: Triton does not use this GPU's tensor cores.")

    spare_cores = available_cores() // group.info.local_size - 1
    workers = config.loader.workers
    loader = Loader(
        task,
        config.loader,
        workers if workers is not None else min(6, max(2, spare_cores)) if on_gpu else 1,
        round(trainer.micro_batch_seconds * SAMPLE_RATE),
        standard_up_to=plan.longest if on_gpu or compiles else None,
        pin_memory_for=device if on_gpu else None,
    )
    task.to(device)
    if on_gpu:
        # TF32 is for convolutions only, so scores stay in true fp32. Shapes come from a small set,
        # so cuDNN's search for each is paid once.
        torch.backends.cudnn.allow_tf32 = torch.backends.cudnn.benchmark = True
    if compiles:
        task.compile(fullgraph=False, dynamic=True)

    weights = sum(parameter.numel() for parameter in task.parameters())
    where = torch.cuda.get_device_name(device) if on_gpu else "the CPU"
    logger.info(f"{weights / 1e6:.2f}M parameters in {precision}, {group.size} rank(s) on {where}")
    if on_gpu and group.size == 1 < torch.cuda.device_count():
        logger.info(f"To use every GPU here, set trainer.devices={torch.cuda.device_count()}.")
    if group.size > max(1, plan.batch_samples // plan.longest):
        logger.info(
            "Some ranks will have no audio: trainer.batch_seconds is shared by all, so raise it."
        )
    optimizer, scale = Optimizer(config.optim, task), LossScale(trainer.loss_scale)
    return Stepper(task, optimizer, group, loader, device, precision, scale, config.seed)


@contextlib.contextmanager
def profiler(config: TrainConfig, group: ProcessGroup) -> Iterator[Callable[[], None]]:
    """Yields what to call after each update. The third to fifth of a launch are traced."""
    if not config.trainer.profile:
        yield lambda: None
        return
    path = Path(config.run_dir).expanduser() / f"trace-rank{group.rank}.json"

    def write(trace: torch.profiler.profile) -> None:
        trace.export_chrome_trace(os.fspath(path))
        logger.info(f"Wrote {path}; open it in Perfetto or chrome://tracing.")

    schedule = torch.profiler.schedule(wait=1, warmup=1, active=3, repeat=1)
    with torch.profiler.profile(schedule=schedule, on_trace_ready=write) as trace:
        yield trace.step


def init_from(checkpoint: str, task: Task, vocabulary: Vocabulary) -> None:
    """The encoder's weights, and a recogniser's head too if it is the same in all else."""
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
    task.model.load_state_dict(source.model.state_dict())
    part = "weights"
    if isinstance(task, FinetuningTask):
        recogniser, part = source.recogniser, "encoder"
        if recogniser and _outputs(recogniser.readout, recogniser.vocabulary) == _outputs(
            task.readout, vocabulary
        ):
            task.readout.load_state_dict(recogniser.readout.state_dict())
            part = "encoder and head"
    logger.info(f"Starting from the {part} in {checkpoint}.")


def _outputs(readout: Readout, vocabulary: Vocabulary) -> tuple[object, ...]:
    """What gives a head's weights their meaning."""
    labels = vocabulary.get("tokens") or vocabulary["units"]
    shapes = {name: weight.shape for name, weight in readout.state_dict().items()}
    return readout.config.layer, shapes, *map(labels.get, ("names", "phones", "biphones"))
