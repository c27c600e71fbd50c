"""Operator calls, bytes moved and host reads in one traced update. Counts, not timings."""

import argparse
import importlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from scripts.benchmark.bench import Bench
from w2v.data.batch import Example, collate
from w2v.data.utterance import Utterance
from w2v.models import Wav2VecConfig
from w2v.ops.backend import use_backend
from w2v.tasks import Wav2VecTaskConfig, build_task
from w2v.training.optim import OptimConfig, Optimizer
from w2v.training.step import to_host

ROWS, SAMPLES = 10, 150_000


class _Counter(TorchDispatchMode):
    """Runs on the meta device, which stands in for a GPU: shapes are real, and values are not."""

    def __init__(self) -> None:
        super().__init__()
        self.calls = self.bytes = self.reads = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op == torch.ops.aten._local_scalar_dense.default and args[0].is_meta:
            self.reads += 1
            return 1
        to_cpu = op == torch.ops.aten._to_copy.default and kwargs.get("device") == torch.device(
            "cpu"
        )
        if to_cpu and args[0].is_meta:
            self.reads += not kwargs.get("non_blocking")
            return torch.ones(args[0].shape, dtype=args[0].dtype)
        result = op(*args, **kwargs)
        tensors = [t for t in tree_leaves((args, kwargs, result)) if isinstance(t, torch.Tensor)]
        tensors = [t for t in tensors if t.is_meta]
        if tensors and not op.is_view and not any(w in str(op) for w in ("empty", "unsafe_view")):
            self.calls += 1
            self.bytes += sum(min(t.nbytes, t.untyped_storage().nbytes()) for t in tensors)
        return result


def counts(bench: Bench) -> Iterator[tuple[str, ...]]:
    theirs = _count(_fairseq_update() if bench.peer == "fairseq" else _w2v_update("plain"))
    ours = _count(_w2v_update("cuda"))
    names = ("ATen calls", "GB read and written by them", "host synchronisations")
    for name, peer, count in zip(names, theirs, ours, strict=True):
        yield (
            f"traced `wav2vec_large` update, fp32: {name}",
            f"{peer:.0f}",
            f"{count:.0f}",
            f"{count / peer:.2f}",
        )


def _count(update: Callable[[], None]) -> tuple[float, ...]:
    for _ in range(2):  # the first makes the optimiser's state
        with _Counter() as counter:
            update()
    return counter.calls, counter.bytes / 1e9, counter.reads


def _w2v_update(backend: str) -> Callable[[], None]:
    task = build_task(Wav2VecTaskConfig(), Wav2VecConfig()).to("meta")
    rng = np.random.default_rng(0)
    example = task.prepare(Utterance("", ""), np.zeros(SAMPLES, np.float32), rng)
    assert isinstance(example, Example)
    batch = collate([example] * ROWS).to("meta")
    optimizer = Optimizer(OptimConfig(), task, last_update=1)

    def update() -> None:
        optimizer.zero_grad()
        with use_backend(backend):
            loss = task(batch, 1)
        (loss.sum * 1e-5).backward()
        to_host({"sum": loss.sum, "norm": optimizer.grad_norm(), **loss.metrics})
        optimizer.step(update=1, factor=1.0).to("cpu", non_blocking=True)

    return update


def _fairseq_update() -> Callable[[], None]:
    """The parts of Trainer.train_step that touch tensors, with fairseq's own classes."""
    wav2vec = importlib.import_module("fairseq.models.wav2vec.wav2vec")
    layers = str([tuple(layer) for layer in Wav2VecConfig().conv_feature_layers])
    model = wav2vec.Wav2VecModel(wav2vec.Wav2VecConfig(conv_feature_layers=layers, infonce=False))
    model.to("meta")
    criteria = importlib.import_module("fairseq.criterions.wav2vec_criterion")
    criterion = criteria.Wav2vecCriterion(argparse.Namespace())
    adam = importlib.import_module("fairseq.optim.adam")
    optimizer = adam.FairseqAdam(
        adam.FairseqAdamConfig(lr=[1e-3], adam_betas="(0.9, 0.999)", tpu=False),
        list(model.parameters()),
    )
    source = torch.empty(ROWS, SAMPLES, device="meta")

    def update() -> None:
        optimizer.zero_grad()
        loss, _, _ = criterion(model, {"id": torch.arange(ROWS), "net_input": {"source": source}})
        optimizer.backward(loss)
        optimizer.multiply_grads(1e-5)
        # Without a GPU fairseq would gather each gradient's norm on the host. With one it does not.
        with mock.patch.multiple(
            torch.cuda, is_available=lambda: True, current_device=lambda: "meta"
        ):
            norm = optimizer.clip_grad_norm(0.0)
        bool(norm.isfinite().all())
        optimizer.step()

    return update
