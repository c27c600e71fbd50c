"""The memory that a pass over one example takes on a GPU, from a forward pass without values."""

import contextlib
import functools
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor, unset_fake_temporarily
from torch.utils._python_dispatch import TorchDispatchMode

from w2v.commands.check.fake_cuda import A100, V100, fake, fake_cuda
from w2v.data.batch import Batch
from w2v.models.base import Recomputable
from w2v.tasks.base import Task
from w2v.utils.devices import autocast


@dataclass
class PassMemory:
    """In bytes, each at its peak."""

    weight_copies: int  # in half precision, mostly
    activations: int


def pass_memory(task: Task, batch: Batch, update: int, precision: str) -> list[PassMemory]:
    """Without trainer.recompute, and with it. The task's weights may be on `meta`."""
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
    return [
        PassMemory(trace.copies[recompute].peak, trace.activations[recompute].peak)
        for recompute in (False, True)
    ]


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
        if not inputs and op is torch.ops.aten._to_copy.default:  # or it would ask for a real GPU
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
    """For what needs values or a driver, or would loop over every frame."""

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
        if getattr(task.config, "layerdrop", 0):  # some passes skip no block
            patches.enter_context(mock.patch.dict(vars(task.config), layerdrop=0.0))
        yield
