"""A run's parameters, checkpoints and memory on each GPU, for `w2v check`. It needs no GPU."""

import logging

import numpy as np

from w2v.data.batch import Batch, Example, collate
from w2v.data.plan import Plan
from w2v.errors import W2VError
from w2v.ops.backend import use_backend
from w2v.tasks.base import Task
from w2v.training.config import TrainConfig
from w2v.training.forecast import checkpoint_bytes
from w2v.training.memory import TrainingState, memory_size
from w2v.utils.devices import pick_precision
from w2v.utils.log import size
from w2v.utils.settings import SAMPLE_RATE

logger = logging.getLogger(__name__)

CARDS = (16, 32, 40, 80)  # what is sold as GB is GiB
# For what holds no tensor: CUDA's context, the libraries' workspaces, and fragments.
_MARGIN_BYTES = 2 * 2**30
_MARGIN_SHARE = 0.05

Parts = dict[str, int]  # bytes, by what they hold


def describe_sizes(config: TrainConfig, task: Task, plan: Plan, last_update: int) -> None:
    state = TrainingState.of(config, task, last_update)
    parameters = sum(weight.numel() for weight in task.parameters())
    learning = sum(weight.numel() for group in task.parameter_groups().values() for weight in group)
    logger.info(f"\nparameters: {parameters:,}, of which {learning:,} learn")
    logger.info(
        f"checkpoints: {size(state.checkpoint)} each, which saving holds in the host's memory, "
        f"and up to {size(checkpoint_bytes(config, task))} of disk"
    )
    try:
        estimates = estimate_memory(config, task, _longest_example(task, plan), last_update)
    except Exception as error:  # a plug-in may need values, in any way
        least = state.checkpoint + sum(state.gradients)
        logger.info(
            f"memory of each GPU: {memory_size(least)} for weights, gradients and the optimiser. "
            "Activations are not estimated, as the task cannot run on shapes alone "
            f"({cause(error)}). `w2v doctor` measures them."
        )
        return
    logger.info(
        f"memory of each GPU, estimated in {_precision(config)} for one example of "
        f"{plan.longest / SAMPLE_RATE:.1f} s at a time. More room gives more speed."
    )
    _print_row("trainer.recompute", ["false", "true"])
    for name in estimates[0]:
        _print_row(name, [memory_size(parts[name]) for parts in estimates])
    _print_totals("one GPU", [sum(parts.values()) for parts in estimates])
    _print_row("buckets for other GPUs", [memory_size(state.buckets)] * len(estimates))
    _print_totals("each of several", [sum(parts.values()) + state.buckets for parts in estimates])


def estimate_memory(config: TrainConfig, task: Task, batch: Batch, update: int) -> list[Parts]:
    """The tensors of a lone GPU that adds up passes over `batch`: without recompute, and with."""
    from w2v.commands.check.activations import pass_memory  # fake tensors would slow every launch

    state = TrainingState.of(config, task, update)
    backend = "plain" if config.trainer.ops == "plain" else "cuda"
    with use_backend(backend, config.trainer.plain_ops):
        passes = pass_memory(task, batch, update, _precision(config))
    return [
        {
            "weights": state.weights,
            "gradients": sum(state.gradients),
            "optimiser": state.optimizer,
            "half-precision copies": one_pass.weight_copies,
            "activations": one_pass.activations,
        }
        for one_pass in passes
    ]


def with_margin(tensor_bytes: int) -> float:
    return tensor_bytes * (1 + _MARGIN_SHARE) + _MARGIN_BYTES


def cause(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0][:200]


def _precision(config: TrainConfig) -> str:
    return pick_precision(config.trainer.precision, (8, 0))


def _longest_example(task: Task, plan: Plan) -> Batch:
    """Of silence, with the real transcript. Without a path, a task makes up any other labels."""
    longest = plan.selection.rows[plan.selection.lengths.argmax()]
    utterance = plan.selection.index[longest]._replace(path="")
    example = task.prepare(utterance, np.zeros(plan.longest, np.float32), np.random.default_rng(0))
    if not isinstance(example, Example):
        raise W2VError(f"it rejects a made-up example as {example.reason}")
    return collate([example])


def _print_totals(name: str, tensor_bytes: list[int]) -> None:
    totals = [with_margin(count) for count in tensor_bytes]
    _print_row(f"{name}, with a margin", [memory_size(total) for total in totals])
    fitting = [[str(card) for card in CARDS if total <= card * 2**30] for total in totals]
    _print_row("  fits cards of (GB)", [", ".join(cards) or "none" for cards in fitting])


def _print_row(name: str, cells: list[str]) -> None:
    logger.info(f"  {name:31}" + "".join(f"{cell:>17}" for cell in cells))
