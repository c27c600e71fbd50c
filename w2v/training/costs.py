"""What a run costs in memory, disk and time, and refusing a run that cannot fit."""

import bisect
import logging
import math
import shutil
import time
from dataclasses import dataclass

import torch
from torch import nn

from w2v.data.batch import LocalBatch
from w2v.data.loader import Loader
from w2v.data.plan import Piece, Plan
from w2v.errors import require
from w2v.models.limits import shapes_only
from w2v.registry import MODELS, TASKS
from w2v.tasks import build_task
from w2v.tasks.base import Task, is_waiting
from w2v.tasks.downstream import DownstreamTask, is_downstream
from w2v.training.config import TrainConfig
from w2v.training.step import Step
from w2v.utils.devices import autocast, host_bytes
from w2v.utils.log import duration, size
from w2v.utils.process import RankInfo
from w2v.utils.settings import SAMPLE_RATE

logger = logging.getLogger(__name__)

FORWARD_SHARE = 1 / 3  # of the time of a forward and a backward pass
_UPDATES_SAMPLED = 50  # for their mean size; a large corpus's epoch has too many to list
_WORTH_REPEATING_SECONDS = 2.0  # in a shorter pass, warming up is much of the time


# Memory


@dataclass
class TrainingState:
    """The bytes that one rank holds whatever its audio."""

    weights: int
    optimizer: int
    gradients: list[int]  # of each group of weights that is learning
    buckets: int  # where there are several ranks, in which they sum their gradients

    @classmethod
    def of(cls, config: TrainConfig, task: Task, update: int) -> "TrainingState":
        groups = {
            name: sum(weight.nbytes for weight in weights)
            for name, weights in task.parameter_groups().items()
        }
        learning = sum(groups.values())
        return cls(
            weights=sum(weight.nbytes for weight in task.parameters()),
            optimizer=learning * (2 if config.optim.name == "adam" else 1),
            gradients=[count for name, count in groups.items() if task.group_rate(name, update)],
            buckets=learning + (learning // 2 if config.trainer.half_precision_reduction else 0),
        )

    @property
    def checkpoint(self) -> int:
        return self.weights + self.optimizer


def check_fits(
    config: TrainConfig,
    info: RankInfo,
    device: torch.device,
    task: Task | None = None,
    update: int = 1,
) -> None:
    """Refuse a run if what it is sure to hold at once by this `update` cannot fit in memory.

    Without a `task`, one is built that has shapes but no weights.
    """
    on_gpu = device.type == "cuda"
    host = host_bytes()
    sharers = 1 if on_gpu else info.local_size
    capacity = torch.cuda.get_device_properties(device).total_memory if on_gpu else host
    task = task or task_outline(config)
    if not task:
        return

    state = TrainingState.of(config, task, update)
    # A checkpoint's weights are mapped from its file, and take a CPU's memory once they change.
    weights = sum(state.gradients) if config.init_from and not on_gpu else state.weights
    # The optimiser fills in missing gradients one group at a time. Buckets can hold them all.
    gradients = state.buckets if info.size > 1 else max(state.gradients, default=0)
    needed = sharers * (weights + gradients + state.optimizer)
    place = "this GPU" if on_gpu else "this machine"
    ranks = f" for the {sharers} ranks here" if sharers > 1 else ""
    require(
        needed <= capacity,
        f"This run needs at least {memory_size(needed)}{ranks}, and {place} has "
        f"{memory_size(capacity)}. A rank takes {memory_size(weights)} for its weights alone, "
        f"{memory_size(gradients)} for gradients and {memory_size(state.optimizer)} for the "
        "optimiser, before any audio. More ranks, a smaller batch and trainer.recompute do not "
        f"lower that. {_fixes(config, sharers)}",
    )
    if on_gpu and info.rank == 0:
        require(
            state.checkpoint <= host,
            f"Saving a checkpoint needs {memory_size(state.checkpoint)} of the host's memory, and "
            f"this job has {memory_size(host)}. Give it more, as with sbatch --mem, or use a "
            "smaller model.",
        )


def memory_size(count: float) -> str:
    """A number of bytes, in the binary units that a GPU's memory comes in."""
    return f"{count / 2**30:,.1f} GiB" if count >= 2**30 else f"{math.ceil(count / 2**20)} MiB"


def is_built_in(config: TrainConfig) -> bool:
    return TASKS[config.task.name].is_built_in and MODELS[config.model.name].is_built_in


def task_outline(config: TrainConfig) -> Task | None:
    """The task with shapes but no weights. None for a plug-in, which may need real ones."""
    if not is_built_in(config):
        return None
    with shapes_only():
        return build_task(config.task, config.model)


def _fixes(config: TrainConfig, sharers: int) -> str:
    fixes = ["Use a smaller model or a device with more memory"]
    if sharers > 1:
        fixes.append("start fewer ranks on each machine")
    if is_downstream(config.task.name) and config.task.unfreeze_after is not None:
        fixes.append("train fewer weights with recipe=frozen or recipe=lora")
    return f"{', or '.join(fixes)}. `w2v check` with the same settings estimates all that it needs."


# Disk


def shared_weights(config: TrainConfig, task: Task) -> dict[str, nn.Parameter]:
    """Those that the run's checkpoints store only once.

    A weight without a gradient may still change, as a teacher's does in `after_update`. So only
    the weights that fine-tuning has frozen are shared. Checkpoints that are kept for good share
    nothing, because the shared file is deleted when the run ends.
    """
    trainer = config.trainer
    if trainer.share_frozen and not trainer.keep_every and isinstance(task, DownstreamTask):
        return task.fixed_weights()
    return {}


def checkpoint_bytes(config: TrainConfig, task: Task) -> int:
    """The most that the run's checkpoints take at once."""
    trainer = config.trainer
    shared = sum(weight.nbytes for weight in shared_weights(config, task).values())
    each = TrainingState.of(config, task, 1).checkpoint - shared
    files = trainer.keep_checkpoints + trainer.average_best + 2  # best.pt, and one being written
    if trainer.keep_every:
        files += task.last_update // trainer.keep_every
    return files * each + 3 * shared  # at the end, best.pt and last.pt get their own copies


# Time


@dataclass
class Forecast:
    """Says how long a run will take and how much disk it needs, from timing one pass."""

    config: TrainConfig
    step: Step
    loader: Loader
    plan: Plan
    valid_plan: Plan | None
    updates: range
    cache_bytes: int
    is_due: bool = False

    def announce(self, pieces: list[Piece], encoding_seconds: float = 0.0) -> None:
        """Only once. If the run caches features, those of `pieces` must be in the cache."""
        if not self.is_due:
            return
        self.is_due = False
        local = self._first_pass(pieces)
        if not local.examples:
            return
        seconds = encoding_seconds + self._training_seconds(local)
        parts = f", {duration(encoding_seconds)} of it for the encoder" if encoding_seconds else ""
        needed = self.cache_bytes + checkpoint_bytes(self.config, self.step.task)
        logger.info(
            f"This will take about {duration(seconds)}{parts}, and up to {size(needed)} of disk."
        )
        folder = self.config.run_path
        used = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
        if needed - used > (free := shutil.disk_usage(folder).free):
            logger.warning(
                f"{folder} has only {size(free)} free. Make room, or lower "
                "trainer.keep_checkpoints and trainer.average_best."
            )

    def pace(self, is_cached: bool) -> tuple[float, float]:
        """The seconds that all ranks take to encode a second of audio, and to train on one."""
        step = self.step
        task = step.task
        assert isinstance(task, DownstreamTask)
        local = self._first_pass(self.plan.pieces(1))
        if not local.examples:
            return 0.0, 0.0
        batch = step.to_device(local.batches[0])
        for _ in range(2):  # the first pass also pays for reading the weights
            started = time.monotonic()
            with autocast(step.device, step.precision):
                features = task.encode(batch, frozen=True).float().cpu().numpy()
            encoding = (time.monotonic() - started) / sum(len(e.audio) for e in local.examples)
        if is_cached:
            for example, row in zip(local.examples, features, strict=False):
                frames = task.readout.input_geometry.frames(len(example.audio))
                example.extras["features"] = row[:frames]
            local.batches = step.batcher.micro_batches(local.examples)
        training = seconds_a_sample(step, local, task.last_update, math.inf)
        return SAMPLE_RATE * encoding / step.group.size, SAMPLE_RATE * training / step.group.size

    def samples_an_update(self) -> float:
        """With an update's share of validation's audio, which costs only a forward pass."""
        valid_plan = self.valid_plan
        validated = mean_update(valid_plan) * valid_plan.updates_per_epoch if valid_plan else 0
        share = FORWARD_SHARE * validated / self.config.trainer.validate_every
        return mean_update(self.plan) + share

    def _first_pass(self, pieces: list[Piece]) -> LocalBatch:
        local = next(self.loader.local_batches([pieces], augments=True))
        local.batches = local.batches[:1]  # a whole update may be hundreds of micro-batches
        return local

    def _training_seconds(self, local: LocalBatch) -> float:
        """Updates are timed twice if the encoder is frozen at first and learns later."""
        step = self.step
        updates = self.updates
        thaw = bisect.bisect(
            updates, False, key=lambda u: not is_waiting(step.task, u, updates[-1])
        )
        # A first pass may also compile the model, or search for cuDNN's kernels.
        warms_slowly = step.device.type == "cuda" or self.config.trainer.compile
        repeat_within = math.inf if warms_slowly else _WORTH_REPEATING_SECONDS
        seconds = 0.0
        for stage in filter(None, (updates[:thaw], updates[thaw:])):
            seconds += len(stage) * seconds_a_sample(step, local, stage[0], repeat_within)
        return seconds * self.samples_an_update() / step.group.size


def seconds_a_sample(step: Step, local: LocalBatch, update: int, repeat_within: float) -> float:
    """The time of forward and backward, for up to two of the micro-batches.

    A first try also pays for warming up, so one that took under `repeat_within` seconds is redone.
    """
    for _ in range(2):
        started = time.monotonic()
        step.try_memory(local, update)
        float(step.optimizer.grad_norm())  # reading a value waits for a GPU
        seconds = time.monotonic() - started
        if seconds > repeat_within:
            break
    timed = [example for batch in local.batches[:2] for example in batch.examples]
    return seconds / sum(len(example.audio) for example in timed)


def mean_update(plan: Plan) -> float:
    """In samples. It is counted in the plan, as a long recording gives several crops an epoch."""
    updates = range(1, plan.updates_per_epoch + 1, 1 + plan.updates_per_epoch // _UPDATES_SAMPLED)
    return sum(p.crop or p.samples for u in updates for p in plan.pieces(u)) / len(updates)
