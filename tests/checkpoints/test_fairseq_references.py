"""Equality with what real fairseq recorded."""

import csv
import json

import h5py
import numpy as np
import pytest
import torch

import w2v as package
from tests.helpers import assert_near, shared, write_audio
from w2v.checkpoints import open_checkpoint
from w2v.checkpoints.convert.fairseq import to_fairseq_weights
from w2v.ops.backend import use_backend
from w2v.ops.cpu import products
from w2v.tasks import Wav2VecTask, task_config
from w2v.training.optim import OptimConfig, Optimizer, learning_rate

NAMES = ["large", "base", "options", "infonce", "vq_gumbel", "vq_kmeans", "legacy_2019"]


def reference(name):
    return shared(f"reference/fairseq/{name}")


def recorded(name):
    with np.load(reference(f"{name}.npz")) as arrays:
        return {k: v if k == "config" else torch.from_numpy(v) for k, v in arrays.items()}


def task_of(name):
    trained = open_checkpoint(reference(f"{name}.pt")).load()
    task = Wav2VecTask(task_config(trained.task), trained.model)
    trained.give_heads_to(task)
    return task.train()


def loss_with(task, waveform, negatives, update=1):
    features = task.model(waveform, update=update)
    rows, _, frames = negatives.shape
    positive = torch.arange(rows * frames).view(rows, frames, 1)
    return features, task.loss(features, torch.cat([positive, negatives.mT], dim=2))


@pytest.mark.parametrize("backend", ["auto", "plain", "cuda", "tiled"])
@pytest.mark.parametrize("name", NAMES[:-1])
def test_features_loss_and_every_gradient(name, backend, monkeypatch):
    task, expected = task_of(name), recorded(name)
    if backend == "tiled":  # the forms that wide layers get
        monkeypatch.setattr(products, "pays_off", lambda taps, rows: len(taps) > 1)
    if name == "vq_gumbel":
        task.model.quantizer.noise = lambda logits: expected["gumbel_noise"]
        assert_near(task.model.quantizer.temperature(4), expected["temperature"], 1e-6)
    with use_backend("auto" if backend == "tiled" else backend):
        features, loss = loss_with(task, expected["waveform"], expected["negatives"], update=4)
    loss.sum.backward()
    assert task.offset == expected["offset"]
    assert loss.count == expected["sample_size"]
    assert_near(features.z.mT, expected["z"])
    assert_near(features.c.mT, expected["c"])
    assert_near(loss.sum, expected["loss"])
    ours = to_fairseq_weights(task.model.config, {n: p.grad for n, p in task.named_parameters()})
    assert {f"grad/{key}" for key in ours} == {key for key in expected if key.startswith("grad/")}
    for key, gradient in ours.items():
        assert_near(gradient, expected[f"grad/{key}"])


def test_published_learning_rates():
    with reference("lr_cosine.csv").open() as file:
        rates = {int(row["updates_done"]): float(row["lr"]) for row in csv.DictReader(file)}
    for done, rate in rates.items():
        expected = rate if done < 400_000 else 1e-6  # fairseq starts a new cycle there
        assert learning_rate(OptimConfig(), done + 1, 400_000) == pytest.approx(expected, rel=1e-9)


@pytest.mark.parametrize("name", ["trajectory", "trajectory_clip"])
def test_twenty_updates(name):
    expected = recorded(name)
    settings = json.loads(str(expected["config"]))
    task, last = task_of(settings.pop("start").removesuffix(".pt")), settings.pop("max_update")
    config = OptimConfig(**{key.removeprefix("adam_"): value for key, value in settings.items()})
    optimizer = Optimizer(config, task, last)
    for done in range(last):
        optimizer.zero_grad()
        _, loss = loss_with(task, expected[f"waveform/{done}"], expected[f"negatives/{done}"])
        loss.sum.backward()
        lr = learning_rate(config, done + 1, last)
        assert_near(lr, expected["lr"][done])
        assert_near(loss.sum, expected["loss"][done])
        assert_near(optimizer.step(done + 1, 1 / int(loss.count)), expected["grad_norm"][done])
    for key, weight in to_fairseq_weights(task.model.config, task.state_dict()).items():
        assert_near(weight, expected[f"final/{key}"])


@pytest.mark.parametrize("name", NAMES)
def test_load_and_extract_give_the_recorded_features(name, w2v, tmp_path):
    expected, checkpoint = recorded(name), reference(f"{name}.pt")
    layers = {"z": expected["z"].mT, "c": expected.get("c_eval", expected["c"]).mT}
    layers |= {"codes": expected["codes"]} if "codes" in expected else {}
    out = package.load(checkpoint)(expected["waveform"])
    for row, waveform in enumerate(expected["waveform"]):
        write_audio(tmp_path / "audio" / f"{row}.wav", waveform.numpy(), subtype="FLOAT")
    for layer, values in layers.items():
        assert_near(getattr(out, layer), values)
        w2v("extract", f"checkpoint={checkpoint}", "data=audio", f"out={layer}", f"layer={layer}")
        assert_near(np.stack([np.load(f"{layer}/{row}.npy") for row in range(len(values))]), values)


def test_gru_matches_with_batch_and_time_swapped(w2v, tmp_path):
    expected = recorded("gru")
    write_audio(tmp_path / "a.wav", expected["waveform"][0].numpy(), subtype="FLOAT")
    with pytest.warns(UserWarning, match="across the batch"):
        model = package.load(reference("gru.pt"))
        w2v("extract", f"checkpoint={reference('gru.pt')}", "data=a.wav", "out=c")
    out = model(expected["waveform"])
    assert_near(out.z.mT, expected["z"])
    assert_near(model.aggregator.gru(out.z.transpose(0, 1))[0].permute(1, 2, 0), expected["c"])
    assert_near(np.load("c/a.npy"), model.aggregator.gru(out.z)[0][0])


def test_h5context_equals_fairseqs_file(w2v):
    inputs = f"checkpoint={reference('large.pt')}", f"data={reference('sample.wav')}"
    w2v("extract", *inputs, "out=out", "format=h5")
    with (
        h5py.File("out/sample.h5context") as ours,
        h5py.File(reference("sample.h5context")) as theirs,
    ):
        assert set(ours) == set(theirs)
        for key in theirs:
            assert ours[key].dtype == theirs[key].dtype
            assert_near(ours[key][:], theirs[key][:])
