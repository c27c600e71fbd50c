"""What a GPU would launch for one rank's update of each full-size preset. Counts, not timings."""

from collections.abc import Iterator

import numpy as np
import torch
import torch.distributed as dist

from scripts.benchmark.bench import Bench
from scripts.benchmark.commands import ONE_GPU_SECONDS
from scripts.benchmark.fake_cuda import Kernels, backward, move
from w2v.api import resolve
from w2v.commands.check.memory import fake, fake_cuda
from w2v.data.batch import Batcher, Example
from w2v.data.utterance import Utterance
from w2v.models.limits import SkipRandomWeights
from w2v.tasks import build_task
from w2v.tasks.base import Task
from w2v.training.config import TrainConfig
from w2v.training.distributed.process_group import ProcessGroup
from w2v.training.distributed.reduction import Reducer
from w2v.training.distributed.watchdog import Watchdog
from w2v.training.optim import OptimConfig, Optimizer
from w2v.utils.devices import autocast
from w2v.utils.process import RankInfo
from w2v.utils.settings import SAMPLE_RATE

PRESETS = ("wav2vec_large", "wav2vec2_base", "conformer_large", "dinosr_base", "data2vec2_base")
_GPU = torch.device("cuda")


def kernels(bench: Bench) -> Iterator[tuple[str, ...]]:
    for preset in PRESETS:
        config, task = preset_task(preset)
        after, buckets = after_backward(task, config.optim)
        passes = forward_and_backward(task, config)
        launches = passes.launches.total() + after.launches.total()
        stepping = sum(n for name, n in after.launches.items() if name.startswith("_fused"))
        attention = [name.strip("_") for name in passes.launches if "attention_backward" in name]
        counts = {
            "kernels": f"{launches:,}",
            "of them for reduction, clipping and scaling": (
                f"{after.launches.total() - stepping}, in {buckets} buckets"
            ),
            "GB outside products, in forward and backward": f"{passes.traffic.total() / 1e9:.1f}",
            "attention": ", ".join(attention) or "none",
        }
        yield from ((f"`{preset}`, counted: {name}", "", n, "") for name, n in counts.items())


def preset_task(preset: str) -> tuple[TrainConfig, Task]:
    values = resolve("train", {"model": preset, "data": "demo"}).values
    if preset in ONE_GPU_SECONDS:
        values["trainer"]["batch_seconds"] = ONE_GPU_SECONDS[preset]
    if "layerdrop" in values["task"]:  # which would leave the counts to chance
        values["task"]["layerdrop"] = 0.0
    groups = ("data", "model", "task", "loader", "optim", "trainer")
    config = TrainConfig.from_dict({group: values[group] for group in groups})
    with SkipRandomWeights():
        return config, build_task(config.task, config.model)


def forward_and_backward(task: Task, config: TrainConfig) -> Kernels:
    """In bf16, of a batch of whole crops and one that is a tenth shorter. It spoils the task."""
    crop = round(config.loader.crop_seconds * SAMPLE_RATE)
    rows = round(config.trainer.batch_seconds * SAMPLE_RATE) // crop
    examples = [
        task.prepare(Utterance("", ""), np.zeros(samples, np.float32), np.random.default_rng(0))
        for samples in [*[crop] * (rows - 1), crop - crop // 10]
    ]
    batcher = Batcher(config.trainer.micro_batch_samples(_GPU), crop)
    batches = batcher.micro_batches(
        [example for example in examples if isinstance(example, Example)]
    )
    with fake_cuda():
        move(task)
        batches = [batch.map(fake) for batch in batches]
        with Kernels() as counted:
            for batch in batches:
                with autocast(_GPU, "bf16"):
                    loss = task(batch, 1)
                backward(loss.sum * 1e-4)
    return counted


def after_backward(task: Task, config: OptimConfig) -> tuple[Kernels, int]:
    """The real reducer and optimiser on the CPU, in a group of one. Also gives the buckets."""
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        optimizer = Optimizer(config, task, last_update=1)
        reducer = Reducer(optimizer.weights, ProcessGroup(RankInfo(), Watchdog(60)), half=False)
        for weight in optimizer.weights:
            weight.grad = torch.zeros_like(weight)
        with Kernels("cpu") as counted:
            reducer.send_rest()
            reducer.wait()
            optimizer.step(update=1, factor=1.0)
        reducer.close()
    finally:
        dist.destroy_process_group()
    return counted, counted.launches["allreduce_"]
