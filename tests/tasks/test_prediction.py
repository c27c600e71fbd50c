"""BEST-RQ and HuBERT: their peers, their targets, and what they log."""

import ast
import importlib.util
import math
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchaudio

import w2v
from tests.helpers import assert_near, batch_for, examples_for, make_task, need, speech
from w2v.data.batch import collate
from w2v.tasks import best_rq, hubert
from w2v.tasks.base import summary_of
from w2v.tasks.prediction import entropy
from w2v.training.step import to_host

BEST_RQ = {"name": "best_rq", "codebook_size": 32}


@pytest.mark.parametrize("module", [best_rq, hubert])
def test_an_objective_needs_only_public_names(module):
    imports = ast.walk(ast.parse(Path(module.__file__).read_text()))
    ours = [n for n in imports if isinstance(n, ast.ImportFrom) and n.module.startswith("w2v")]
    assert ours
    assert {alias.name for node in ours for alias in node.names} <= set(w2v.__all__)


def test_hubert_has_torchaudios_loss_and_gradients():
    settings = {"name": "hubert", "final_dim": 8, "unmasked_weight": 0.3}
    task = make_task(settings, "hubert", conv_gradient=0.1, feed_forward=32)
    config = task.model.config
    theirs = torchaudio.models.hubert_pretrain_model(
        *("group_norm", config.conv_feature_layers, False, 16, 0.0, 6, 2, 2, 2, 0.0, 32),
        *(0.0, 0.0, False, 0.0, 0.8, "static", 0.0, 10, False, 1, 0.0, "static", 0.0, 10),
        *(False, 1, False, False, task.labels, 8, 0.1),
    )
    pairs = dict(zip(theirs.parameters(), _in_torchaudios_order(task), strict=True))
    with torch.no_grad():
        for their_weight, weight in pairs.items():
            their_weight.copy_(weight)

    batch = batch_for(task, [9000, 9000])  # torchaudio's norm and penalty count any padding
    mask = batch.extras["mask"]
    vector = theirs.mask_generator.mask_embedding
    theirs.mask_generator.forward = lambda x, _: (torch.where(mask[..., None], vector, x), mask)
    hidden, rest, penalty = theirs(batch.waveforms, batch.extras["labels"], batch.lengths.each)
    hidden, rest = (
        F.cross_entropy(logits, torch.zeros(len(logits), dtype=torch.long), reduction="sum")
        for logits in (hidden, rest)
    )
    expected = hidden + 0.3 * rest + 10 * penalty * mask.sum()
    loss = task(batch, 1)
    assert_near(loss.sum, expected, 1e-5)
    assert_near(loss.metrics["hidden"], hidden, 1e-5)
    (expected + loss.sum).backward()
    for their_weight, weight in pairs.items():
        if their_weight.grad.abs().max() > 1e-4:  # a key's bias has none but rounding
            assert_near(weight.grad, their_weight.grad, 1e-4)


def _in_torchaudios_order(task):
    model = task.model
    positions = model.positions
    parts = [model.convs[0].norm, *(layer.conv for layer in model.convs)]
    parts += [model.input_norm, model.projection]
    yield from (weight for part in parts for weight in part.parameters())
    yield from (positions.bias, positions.gain, positions.direction, *model.norm.parameters())
    for block in model.blocks:
        attention = block.attention
        parts = [attention.key, attention.value, attention.query, attention.out]
        parts += [block.norms[0], block.feed_forward, block.norms[1]]
        yield from (weight for part in parts for weight in part.parameters())
    yield from (model.mask_vector, task.embeddings, *task.projection.parameters())


@pytest.mark.optin
def test_best_rq_has_speechbrains_codes_loss_and_gradients():
    need(importlib.util.find_spec("speechbrain"), "needs speechbrain")
    from speechbrain.nnet.quantisers import RandomProjectionQuantizer

    task = make_task({"name": "best_rq"}, "conformer")
    theirs = RandomProjectionQuantizer(320, 16, 8192)
    theirs.load_state_dict({"P": task.quantizer.projection[0], "CB": task.quantizer.codes[0]})
    batch = batch_for(task, [31_999, 31_999])
    mask = batch.extras["mask"]
    features = task.model(batch.waveforms, batch.lengths, mask)
    codes = theirs(features.extras["inputs"])
    assert torch.equal(task.targets(batch, codes.shape[1])[..., 0], codes)
    logits = task.quantizer.head(features.c)
    expected = F.cross_entropy(logits[mask], codes[mask])
    loss = task(batch, 1)
    assert_near(loss.sum / loss.count, expected, 1e-5)
    weights = list(task.parameters())
    ours, wanted = (
        torch.cat([gradient.flatten() for gradient in torch.autograd.grad(value, weights)])
        for value in (loss.sum / loss.count, expected)
    )
    assert_near(ours, wanted, 1e-4)


@pytest.mark.parametrize("encoder", ["conformer", "convnet", "wav2vec2", "w2v_bert"])
def test_best_rqs_targets_follow_the_clean_audio_frame_by_frame(encoder):
    task = make_task(BEST_RQ | {"codebooks": 4}, encoder)
    geometry = task.model.geometry
    rng = np.random.default_rng(0)
    tone = np.sin(np.arange(32_000) * 2 * np.pi * 500 / 16_000)
    tone[16_000:] = np.sin(np.arange(16_000) * 2 * np.pi * 3000 / 16_000)
    (example,) = examples_for(task, [32_000])
    example.clean = tone.astype(np.float32)
    example.audio = rng.standard_normal(32_000).astype(np.float32)
    targets = task.targets(collate([example]), geometry.frames(32_000))[0]
    changes = (targets[3:-2] != targets[2:-3]).any(1).nonzero()[:, 0] + 2.5
    assert len(changes)
    assert all(abs(geometry.centre(frame) - 16_000) <= 400 + geometry.stride for frame in changes)


def test_the_conformers_targets_are_of_its_own_inputs():
    task = make_task(BEST_RQ, "conformer")
    batch = batch_for(task, [9000, 5000])
    inputs = task.model.inputs(batch.waveforms, batch.lengths)
    distances = torch.cdist(
        F.normalize(inputs @ task.quantizer.projection[0], dim=2), task.quantizer.codes
    )
    real = task.model.geometry.lengths(batch.lengths).mask(inputs.shape[1])
    assert torch.equal(
        task.targets(batch, inputs.shape[1])[real], distances.argmin(2)[real[..., 0]]
    )


@pytest.mark.parametrize(
    ("settings", "encoder"),
    [({"name": "masked_contrastive", "span_size": 4}, "conformer"), ({}, "wav2vec")],
)
def test_contrastive_targets_are_clean_too(settings, encoder):
    task = make_task(settings, encoder).eval()
    (example,) = examples_for(task, [9000])
    plain = task(collate([example]), 1).sum
    example.clean = example.audio.copy()
    assert_near(task(collate([example]), 1).sum, plain, 1e-5)
    example.clean = speech(9000, 5)
    assert abs(task(collate([example]), 1).sum - plain) > 1e-4 * plain


def test_chance_is_the_targets_entropy_even_from_few_frames():
    shares = 1 / np.arange(1, 513)
    shares /= shares.sum()
    true = -(shares * np.log(shares)).sum()
    uses = np.random.default_rng(0).multinomial(400, shares, size=20)
    assert np.mean([entropy(row) for row in uses]) == pytest.approx(true, rel=0.05)
    assert entropy(np.array([7.0, 0])) == 0
    assert entropy(np.full(8, 1e6)) == pytest.approx(math.log(8))


def test_targets_that_say_nothing_raise_an_alarm():
    task = make_task({"name": "hubert"}, "convnet")
    batch = batch_for(task, [32_000])

    def symptoms():
        return task.symptoms(summary_of(task, to_host(task(batch, 1).totals())), 100)

    assert not any(symptoms().values())
    batch.extras["labels"].zero_()
    assert symptoms() == {"few_targets": True, "too_easy": False}
    assert task.symptoms({"accuracy": 0.99, "target_perplexity": 50}, 100)["too_easy"]
