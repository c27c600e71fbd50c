"""A run's parameters, checkpoints and memory on each GPU, for `w2v check`. It needs no GPU.

The activations are counted in a forward pass over tensors that have shapes but no values.
"""

import contextlib
import functools
import logging
import weakref
from collections.abc import Iterable, Iterator
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily
from torch.utils._python_dispatch import TorchDispatchMode

from w2v.data.batch import Batch, Example, collate
from w2v.data.plan import Plan
from w2v.errors import W2VError, cause_of
from w2v.models.base import Recomputable
from w2v.ops.backend import use_backend
from w2v.tasks.base import Task
from w2v.training.config import TrainConfig
from w2v.training.costs import TrainingState, checkpoint_bytes, memory_size
from w2v.utils.devices import autocast, pick_precision
from w2v.utils.log import size
from w2v.utils.settings import SAMPLE_RATE

logger = logging.getLogger(__name__)

V100, A100 = (7, 0), (8, 0)
CARDS = (16, 32, 40, 80)  # in GiB, which is what a card's GB means
# For what holds no tensor: CUDA's context, the libraries' workspaces, and fragments.
_MARGIN_BYTES = 2 * 2**30
_MARGIN_SHARE = 0.05

Parts = dict[str, int]  # bytes, by what they hold


@contextlib.contextmanager
def fake_cuda(capability: tuple[int, int] = A100) -> Iterator[None]:
    """Inside it, `device="cuda"` works, but for reading a value and for `Tensor.backward`."""
    properties = SimpleNamespace(major=capability[0], minor=capability[1])
    card: dict[str, Any] = {
        "is_available": lambda: True,
        "is_bf16_supported": lambda *_: capability >= A100,
        "get_device_capability": lambda *_: capability,
        "get_device_properties": lambda *_: properties,
    }
    with (
        FakeTensorMode(allow_non_fake_inputs=True),
        mock.patch("torch._subclasses.fake_tensor.init_gpu_context"),
        # It would compute small constants for real, on the device.
        mock.patch.object(FakeTensorMode, "may_turn_const", lambda *_: False),
        mock.patch.multiple(torch.cuda, **card),
        mock.patch.object(F, "scaled_dot_product_attention", _attention),
    ):
        yield


def fake(x: Tensor, device: str = "cuda:0") -> Tensor:
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=device)


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    scale: float | None = None,
) -> Tensor:
    """torch's own choice of kernel asks the driver. This follows its rules, in sdp_utils.cpp."""
    ops = torch.ops.aten
    inputs = query, key, value
    is_half = query.element_size() == 2
    if not query.numel() or query.shape[3] % (8 if is_half else 4):
        return ops._scaled_dot_product_attention_math(*inputs, attn_mask, dropout_p, scale=scale)[0]
    if attn_mask is None and is_half and torch.cuda.get_device_capability() >= A100:
        return ops._scaled_dot_product_flash_attention(*inputs, dropout_p, scale=scale)[0]
    if attn_mask is not None:
        frames = attn_mask.shape[3]
        if any(stride % 8 for stride in attn_mask.stride()[:3]):  # it copies such a bias
            attn_mask = F.pad(attn_mask, (0, 8 - frames % 8))[..., :frames]
        attn_mask = attn_mask.expand(*query.shape[:3], frames)
    efficient = ops._scaled_dot_product_efficient_attention
    return efficient(*inputs, attn_mask, True, dropout_p, scale=scale)[0]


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
            f"({cause_of(error)}). `w2v doctor` measures them."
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
    state = TrainingState.of(config, task, update)
    backend = "plain" if config.trainer.ops == "plain" else "cuda"
    with use_backend(backend, config.trainer.plain_ops):
        trace = _trace_pass(task, batch, update, _precision(config))
    return [
        {
            "weights": state.weights,
            "gradients": sum(state.gradients),
            "optimiser": state.optimizer,
            "half-precision copies": trace.copies[recompute].peak,
            "activations": trace.activations[recompute].peak,
        }
        for recompute in (False, True)
    ]


def _precision(config: TrainConfig) -> str:
    return pick_precision(config.trainer.precision, A100)


def _longest_example(task: Task, plan: Plan) -> Batch:
    """Of silence, with the real transcript. Without a path, a task makes up any other labels."""
    longest = plan.selection.rows[plan.selection.lengths.argmax()]
    utterance = plan.selection.index[longest]._replace(path="")
    example = task.prepare(utterance, np.zeros(plan.longest, np.float32), np.random.default_rng(0))
    if not isinstance(example, Example):
        raise W2VError(f"it rejects a made-up example as {example.reason}")
    return collate([example])


def _print_totals(name: str, tensor_bytes: list[int]) -> None:
    totals = [count * (1 + _MARGIN_SHARE) + _MARGIN_BYTES for count in tensor_bytes]
    _print_row(f"{name}, with a margin", [memory_size(total) for total in totals])
    fitting = [[str(card) for card in CARDS if total <= card * 2**30] for total in totals]
    _print_row("  fits cards of (GB)", [", ".join(cards) or "none" for cards in fitting])


def _print_row(name: str, cells: list[str]) -> None:
    logger.info(f"  {name:31}" + "".join(f"{cell:>17}" for cell in cells))


def _trace_pass(task: Task, batch: Batch, update: int, precision: str) -> "_Trace":
    """The task's weights may be on `meta`."""
    # A build of torch without CUDA cannot index even a fake CUDA tensor.
    device = "cuda:0" if torch.version.cuda else "cpu"
    to_fake = functools.partial(fake, device=device)
    with fake_cuda(V100 if precision == "fp16" else A100), _stand_ins(task), torch.enable_grad():
        stored = [*task.named_parameters(), *task.named_buffers()]
        weights = {name: to_fake(x).requires_grad_(x.requires_grad) for name, x in stored}
        trace = _Trace(weights.values())
        blocks = mock.patch.object(Recomputable, "run", staticmethod(trace.run_block))
        batch = batch.map(to_fake)
        with trace, blocks, autocast(torch.device(device), precision):
            torch.func.functional_call(task, weights, (batch, update))
    return trace


class _Ledger:
    """The sizes of the storages that are alive, each under its number."""

    def __init__(self) -> None:
        self.sizes: dict[int, int] = {}
        self.pinned: set[int] = set()  # never freed
        self.total = 0
        self.peak = 0

    def add(self, number: int, size: int) -> None:
        self.sizes[number] = size
        self.total += size
        self.hold_briefly(0)

    def hold_briefly(self, size: int) -> None:
        self.peak = max(self.peak, self.total + size)

    def free(self, number: int) -> None:
        if number not in self.pinned:
            self.total -= self.sizes.pop(number, 0)


class _Trace(TorchDispatchMode):
    """Follows each fake tensor's storage until it is freed. The host's tensors keep their values.

    One pass fills the ledgers for both values of `recompute`, because a pass takes seconds.
    """

    def __init__(self, weights: Iterable[Tensor]) -> None:
        super().__init__()
        self.copies = {False: _Ledger(), True: _Ledger()}
        self.activations = {False: _Ledger(), True: _Ledger()}
        self._numbers = weakref.WeakKeyDictionary(
            {weight.untyped_storage(): number for number, weight in enumerate(weights)}
        )
        self._count = len(self._numbers)  # of the storages so far
        self._from_weights = set(range(self._count))  # computed from nothing else

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        inputs = _on_gpu([args, list(kwargs.values())])
        if not inputs and torch.device(kwargs.get("device") or "cpu").type != "cuda":
            with unset_fake_temporarily():
                return op(*args, **kwargs)
        if not inputs and op is torch.ops.aten._to_copy.default:  # it would ask for a real GPU
            args = (fake(args[0]),)
        result = op(*args, **kwargs)
        if not op.is_view:
            for output in _on_gpu(result):
                self._record(output.untyped_storage(), inputs)
        return result

    def _record(self, storage: torch.UntypedStorage, inputs: list[Tensor]) -> None:
        if storage in self._numbers:  # the op worked in place
            return
        number = self._numbers[storage] = self._count
        self._count += 1
        is_copy = bool(inputs) and self._numbers_of(inputs) <= self._from_weights
        is_learning = torch.is_grad_enabled() and any(x.requires_grad for x in inputs)
        for ledger in (self.copies if is_copy else self.activations).values():
            ledger.add(number, storage.nbytes())
            weakref.finalize(storage, ledger.free, number)
        if is_copy:
            self._from_weights.add(number)
        if is_learning and len(inputs) == 1 and inputs[0].is_leaf:  # autocast caches such a cast
            self.copies[True].pinned.add(number)
        if is_learning:
            # When backward reaches this op, it holds what was saved so far, and the op's gradients.
            gradients = storage.nbytes() + sum(x.nbytes for x in inputs if x.requires_grad)
            for ledger in self.activations.values():
                ledger.hold_briefly(gradients)

    def run_block(self, block: Any, *inputs: Any) -> Any:
        """With `recompute`, a block keeps its inputs and nothing else."""
        first = self._count
        result = block(*inputs)
        outputs = _on_gpu(result)
        if any(output.requires_grad for output in outputs):
            self.activations[True].pinned |= self._numbers_of(_on_gpu(inputs))
            for number in set(range(first, self._count)) - self._numbers_of(outputs):
                self.activations[True].free(number)
                self.copies[True].free(number)
        return result

    def _numbers_of(self, tensors: list[Tensor]) -> set[int]:
        return {self._numbers.get(x.untyped_storage(), -1) for x in tensors}


def _on_gpu(value: Any) -> list[Tensor]:
    if isinstance(value, list | tuple):
        return [tensor for part in value for tensor in _on_gpu(part)]
    return [value] if isinstance(value, FakeTensor) else []


@contextlib.contextmanager
def _stand_ins(task: Task) -> Iterator[None]:
    """Replaces the ops that need values or a driver, or that would loop over every frame."""

    def gru(module: Any, x: Tensor) -> tuple[Tensor, None]:
        gates = F.linear(x, module.weight_ih_l0).sigmoid()
        return gates[..., : module.hidden_size].tanh(), None

    def ctc_loss(scores: Tensor, labels: Tensor, *_: Any) -> Tensor:
        lattice = scores.new_empty(len(scores), 2 * len(labels) + 1)
        return (scores.sum(2) * lattice).sum()[None]

    def path_sum(scores: Tensor, _: Any) -> tuple[Tensor, Tensor]:
        return scores.sum((1, 2)), torch.empty_like(scores)

    with contextlib.ExitStack() as patches:
        patches.enter_context(mock.patch.object(nn.GRU, "forward", gru))
        patches.enter_context(mock.patch.object(F, "ctc_loss", ctc_loss))
        patches.enter_context(mock.patch("w2v.ops.forward_backward._PathSum.apply", path_sum))
        for module in task.modules():  # so that none is left with a fake tensor that it cached
            patches.enter_context(mock.patch.dict(vars(module)))
        if getattr(task.config, "layerdrop", 0):  # the peak is a pass that skips no block
            patches.enter_context(mock.patch.dict(vars(task.config), layerdrop=0.0))
        yield
