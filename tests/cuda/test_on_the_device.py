"""What only a GPU can show. With W2V_CPU_FOR_CUDA=1 the CPU stands in, which tests the tests.

A machine that has torch, pytest, psutil and w2v's own dependencies can run all of it.
"""

import numpy as np
import pytest
import soundfile as sf
import torch

import w2v as package
from tests.helpers import (
    MICRO,
    assert_near,
    batch_for,
    gradients,
    make_task,
    rows_of,
    run,
    smallest,
)
from tests.ops.test_forward_backward import random_graph, scores_of, total  # noqa: F401
from tests.tasks.test_conformance import BEST_RQ, every_task
from w2v.commands.doctor.machine import precisions_of
from w2v.data.batch import Batcher, Example, LocalBatch
from w2v.data.utterance import Utterance
from w2v.models.quantizers import GumbelQuantizer
from w2v.ops.attention import Padding, attention
from w2v.ops.backend import tuned_for, use_backend
from w2v.ops.lengths import Lengths
from w2v.utils.devices import autocast

pytestmark = pytest.mark.cuda
HAS_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if HAS_GPU else torch.device("cpu")
HALVES = precisions_of(DEVICE)[1:] if HAS_GPU else ["bf16"]
real_gpu = pytest.mark.skipif(not HAS_GPU, reason="no CPU can stand in for this")


@pytest.fixture
def as_cuda():
    with use_backend("cuda"), tuned_for(DEVICE):
        yield


def flat(tensors):
    return torch.cat([x.flatten().float().cpu() for x in tensors])


def distance(actual, expected):
    return (actual - expected).norm() / expected.norm()


@every_task
def test_a_gpu_agrees_with_the_cpu_without_a_host_wait(build, as_cuda):
    task = build()
    if any(isinstance(module, GumbelQuantizer) for module in task.modules()):
        task.eval()  # the two devices draw different Gumbel noise
    batch = batch_for(task, [9000, 945, 0])
    with use_backend("plain"):
        expected = task(batch, 1).sum
    expected_gradients = flat(gradients(task, expected))
    batch = batch.to(DEVICE)
    task.to(DEVICE)(batch, 1)  # constants move to the device once
    # torch's own CTC kernel copies its lengths there, and waits for that.
    watch = torch.cuda.set_sync_debug_mode if HAS_GPU else str
    watch("default" if task.config.name == "ctc" else "error")
    try:
        loss = task(batch, 1)
        actual = gradients(task, loss.sum)
    finally:
        watch("default")
    assert_near(loss.sum, expected, 5e-3)
    assert distance(flat(actual), expected_gradients) < 1e-2


@pytest.mark.parametrize("precision", HALVES)
@pytest.mark.parametrize("lengths", [[40_000, 40_000], [40_000, 9000, 0]], ids=["full", "padded"])
@pytest.mark.parametrize(
    ("encoder", "head"),
    [("wav2vec2", 64), ("wavlm", 64), ("w2v_bert", 64), ("conformer", 64), ("conformer", 44)],
)
def test_attention_has_the_right_gradients_in_half_precision(
    encoder, head, lengths, precision, as_cuda
):
    task = make_task(BEST_RQ, encoder, width=2 * head, feed_forward=32, layers=1)
    batch = batch_for(task, lengths)

    def attention_gradients(loss):
        weights = task.model.blocks[0].attention
        return flat(gradients(weights, loss.sum))

    with use_backend("plain"):
        expected = attention_gradients(task(batch, 1))
    with autocast(DEVICE, precision):
        loss = task.to(DEVICE)(batch.to(DEVICE), 1)
    assert distance(attention_gradients(loss), expected) < {"fp16": 0.05, "bf16": 0.2}[precision]


def test_attention_drops_the_same_weights_in_forward_and_backward(as_cuda):
    """With values that are the identity, the output is the weights that were left."""
    torch.manual_seed(0)
    query, key, upstream = torch.randn(3, 2, 1, 64, 64, device=DEVICE).half()
    value = torch.eye(64, device=DEVICE).half().repeat(2, 1, 1, 1).requires_grad_()
    padding = Padding.of(Lengths.of([64, 40], value[:, 0]), 64)
    weights = attention(query, key, value, padding, None, 0.25)
    assert 0.2 < (weights[0] == 0).float().mean() < 0.3
    assert not weights[1, 0, :40, 40:].any()
    weights.backward(upstream)
    assert_near(value.grad, weights.mT.float() @ upstream.float(), 1e-2)


def test_a_gpu_gives_the_same_sums(total):  # noqa: F811
    graph, scores, lengths = random_graph(0), scores_of(3, 9, 3), torch.tensor([9, 1, 3])
    actual = total(scores.float().to(DEVICE), lengths.to(DEVICE), graph)
    assert_near(actual, total(scores, lengths, graph))


def test_a_gpu_extracts_the_same_features(w2v, corpus, tmp_path):
    model = make_task().model.eval()
    package.save(model, "model.pt")
    settings = f"data={corpus}", f"device={DEVICE.type}", "batch_seconds=1.2"
    w2v("extract", "checkpoint=model.pt", "out=out", *settings)
    for path in corpus.glob("*.wav"):
        audio = torch.from_numpy(sf.read(path, dtype="float32")[0])
        assert_near(np.load(f"out/{path.stem}.npy"), model(audio[None]).c[0], 1e-3)


@pytest.mark.parametrize(
    ("model", "precision"),
    [("wav2vec", "fp32"), ("wav2vec", "fp16"), ("wav2vec2", "auto"), ("conformer", "auto")],
)
def test_every_gpu_trains_and_resumes_on_the_cpu(model, precision, w2v, corpus, tmp_path):
    settings = MICRO if model == "wav2vec" else [*smallest(model), "model.vq_type=none"]
    command = ["train", f"data={corpus}", *settings, "trainer.max_updates=6"]
    w2v(*command, "run_dir=cpu")
    command.append(f"run_dir={tmp_path}/gpu")
    ranks = torch.cuda.device_count() or 1
    gpus = f"trainer.device={DEVICE.type}", f"trainer.devices={ranks}", "trainer.loss_scale=128"
    (run if HAS_GPU else w2v)(*command, *gpus, f"trainer.precision={precision}")
    losses = [[row["loss"] for row in rows_of(tmp_path / name)] for name in ("gpu", "cpu")]
    assert losses[0] == pytest.approx(losses[1], rel=0.05)
    assert "Resuming after update 6" in w2v(*command, "trainer.max_updates=8")


@real_gpu
def test_a_real_lack_of_memory_shrinks_the_micro_batches():
    model = make_task(conv_feature_layers=[[512, 10, 5], [512, 8, 4], [512, 4, 2]]).model.cuda()
    batcher = Batcher(10**9)
    examples = [Example(Utterance("u", "u.wav"), np.random.rand(80_000).astype("f"))] * 128
    local = LocalBatch(batcher.micro_batches(examples))  # whose first layer alone takes 4 GB
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(2**31 / torch.cuda.mem_get_info()[1])
    try:
        with tuned_for(DEVICE, training=True):  # so that cuDNN's search meets it too
            for attempt in batcher.attempts(local):
                with attempt:
                    for batch in local.batches:
                        model(batch.waveforms.cuda()).c.sum().backward()
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert len(local.batches) > 2
    assert len(local.examples) == 128
