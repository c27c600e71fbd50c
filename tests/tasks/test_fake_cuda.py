"""CUDA's own autocast rules and choice of kernels, on tensors that have shapes but no values."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from scripts.benchmark import kernels
from scripts.benchmark.fake_cuda import Kernels, backward, move
from tests.helpers import SMALLEST, assert_near, batch_for, make_task
from tests.tasks.test_conformance import BEST_RQ, CASES, COUPLED, CTC
from w2v.commands.check.memory import A100, V100, fake, fake_cuda
from w2v.ops import attention
from w2v.ops.backend import use_backend
from w2v.ops.lengths import Lengths
from w2v.registry import MODELS
from w2v.training.optim import OptimConfig
from w2v.utils.devices import autocast

GPU = torch.device("cuda")
BUILDS = CASES | COUPLED
BUILDS |= {f"ctc {name}": lambda name=name: make_task(CTC, name) for name in SMALLEST}


@pytest.fixture(autouse=True)
def _stand_ins(monkeypatch):
    """torch has no fake kernels for a GRU, or for CTC's gradient."""

    def product(gru, x):
        return F.linear(x, gru.weight_ih_l0[: gru.hidden_size]), None

    monkeypatch.setattr(torch.nn.GRU, "forward", product)
    monkeypatch.setattr(F, "ctc_loss", lambda x, labels, *_: x.sum((0, 2)) + labels.sum())


def trace(task, lengths, precision):
    """On a V100 for fp16, and an A100 for bf16."""
    batch = batch_for(task, lengths)
    with fake_cuda(V100 if precision == "fp16" else A100):
        move(task)
        with Kernels() as counted:
            with autocast(GPU, precision):
                loss = task(batch.map(fake), 1)
            backward(loss.sum)
    return loss, counted.launches


def test_every_encoder_has_a_case():
    assert set(SMALLEST) == {name for name, model in MODELS.items() if model.is_built_in}


# The two precisions have the same rules of autocast. Only attention's kernel depends on the card.
@pytest.mark.parametrize(
    ("name", "precision"),
    [*((name, "bf16") for name in BUILDS), *((f"ctc {name}", "fp16") for name in SMALLEST)],
)
def test_every_task_and_encoder_runs_under_cudas_autocast(name, precision):
    task = BUILDS[name]()
    task(batch_for(task, [4000]), 1).sum.backward()
    reached = [name for name, weight in task.named_parameters() if weight.grad is not None]
    loss, _ = trace(task, [4000, 945, 0], precision)
    assert loss.sum.dtype == torch.float32
    assert all(value.is_cuda for value in loss.totals().values())
    found = [task.get_parameter(name).grad for name in reached]
    assert found and all(own.is_cuda and own.dtype == torch.float32 for own in found)


def test_the_gru_stays_in_fp32():
    task = CASES["wav2vec gru"]()
    seen = []
    task.model.aggregator.gru.register_forward_hook(lambda _, __, out: seen.append(out[0].dtype))
    trace(task, [4000], "bf16")
    assert seen == [torch.float32]


@pytest.mark.parametrize(
    ("encoder", "head", "lengths", "precision", "kernel"),
    [
        ("wav2vec2", 64, [4000, 4000], "bf16", "_scaled_dot_product_flash_attention"),
        ("wav2vec2", 64, [4000, 3000], "bf16", "_flash_attention"),
        ("wav2vec2", 64, [4000, 3000], "fp16", "_scaled_dot_product_efficient_attention"),
        ("conformer", 44, [4000, 3000], "bf16", "_scaled_dot_product_efficient_attention"),
    ],
)
def test_attention_gets_the_fastest_kernel_that_fits(encoder, head, lengths, precision, kernel):
    if kernel == "_flash_attention" and not torch.version.cuda:
        pytest.skip("this build of torch has no flash attention")
    task = make_task(BEST_RQ, encoder, width=2 * head, dropout_attention=0.1)
    assert trace(task, lengths, precision)[1][f"{kernel}_backward"] == 2


@pytest.mark.skipif(not torch.version.cuda, reason="this build of torch has no flash attention")
def test_the_choice_of_flash_attention_does_not_break_a_compiled_graph():
    def attend(x, lengths):
        return attention.attention(x, x, x, attention.Padding.of(Lengths(lengths), 9), None, 0.1)

    def backend(graph, _):
        graphs.append(graph.code)
        return graph.forward

    graphs = []
    # The compiler would save a real card's random state.
    with fake_cuda(A100), mock.patch("torch.cuda.is_available", lambda: False):
        x = torch.empty(2, 2, 9, 64, dtype=torch.bfloat16, device="cuda")
        torch.compile(attend, backend=backend, fullgraph=True)(x, torch.ones(2).long().to("cuda"))
    assert "_flash_attention_forward" in graphs[0]


def test_flash_attention_is_given_each_rows_real_frames_as_a_sequence(monkeypatch):
    def by_sequence(query, key, value, bounds, longest, dropout, scale):
        sizes = bounds.diff().tolist()
        assert bounds.dtype == torch.int32 and max(sizes) <= longest
        parts = zip(*(x.transpose(0, 1).split(sizes, 1) for x in (query, key, value)), strict=True)
        outputs = [F.scaled_dot_product_attention(*part, scale=scale) for part in parts]
        return torch.cat(outputs, 1).transpose(0, 1)

    task = make_task(BEST_RQ, "wav2vec2", width=24)  # with heads that are padded too
    batch = batch_for(task, [9000, 945, 0, 4000])
    expected = task.model(batch.waveforms, batch.lengths).c
    monkeypatch.setattr(attention, "_fits_flash", lambda _: True)
    monkeypatch.setattr(attention, "flash_attention", by_sequence)
    with use_backend("cuda"):
        assert_near(task.model(batch.waveforms, batch.lengths).c, expected)


@pytest.mark.parametrize("name", ["wav2vec", "best_rq conformer"])
def test_the_walk_of_the_graph_does_what_the_engine_does(name):
    found = []
    for run_backward in (torch.Tensor.backward, backward):
        task = CASES[name]()
        with use_backend("cuda"):
            loss = task(batch_for(task, [4000, 945]), 1).sum
            with Kernels("cpu") as counted:
                run_backward(loss)
        grads = [weight.grad.flatten() for weight in task.parameters()]
        found.append((torch.cat(grads), counted.launches.total()))
    assert_near(found[1][0], found[0][0])
    # The engine leaves out a few results that nothing needs.
    assert found[0][1] <= found[1][1] <= 1.03 * found[0][1]


def test_reduction_and_clipping_take_a_few_kernels_for_each_bucket():
    task = make_task(BEST_RQ, "conformer", width=128, layers=8)
    counted, buckets = kernels.after_backward(task, OptimConfig(clip_norm=1))
    assert 4 <= buckets <= 6
    assert counted.launches.total() < len(list(task.parameters())) / 4
