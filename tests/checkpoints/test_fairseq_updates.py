"""The presets of wav2vec 2.0 and HuBERT make the updates that fairseq's own recipes make."""

import os
import subprocess
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tests.helpers import assert_near, speech
from w2v.api import resolve
from w2v.checkpoints import open_checkpoint
from w2v.data.batch import Batcher, LocalBatch, collate
from w2v.data.utterance import Utterance
from w2v.ops.backend import use_backend
from w2v.tasks import build_task
from w2v.training.config import TrainConfig
from w2v.training.distributed.process_group import ProcessGroup, RankInfo
from w2v.training.distributed.watchdog import Watchdog
from w2v.training.optim import LossScale, Optimizer, learning_rate
from w2v.training.step import PhaseTimes, Step, Votes

pytestmark = pytest.mark.optin

RECIPES = {
    "wav2vec2_base": "wav2vec/config/pretraining/wav2vec2_base_librispeech.yaml",
    "wav2vec2_large": "wav2vec/config/pretraining/wav2vec2_large_librivox.yaml",
    "hubert_base": "hubert/config/pretrain/hubert_base_librispeech.yaml",
    "hubert_large": "hubert/config/pretrain/hubert_large_librivox.yaml",
}
SIZES = "conv_feature_layers layers width feed_forward heads position_kernel position_groups"
SIZES += " final_dim vq_vars vq_dim"
UPDATES = 20
PASSES = 2
ROWS = 3
SAMPLES = 80 + 320 * 60  # an even number of frames, which fairseq does not pad
WARMUP_UPDATES = 8
HUBERT_HEADS = {
    "projection.weight": "final_proj.weight",
    "projection.bias": "final_proj.bias",
    "embeddings": "label_embs_concat",
}
GROUPS = ("data", "model", "task", "loader", "optim", "trainer")
CPU = torch.device("cpu")


@pytest.fixture(scope="module", params=RECIPES)
def peer(request, tmp_path_factory):
    """What fairseq did, and w2v's preset of the same name."""
    if "FAIRSEQ_PYTHON" not in os.environ:
        pytest.skip("set FAIRSEQ_PYTHON to a Python that has fairseq")
    folder = tmp_path_factory.mktemp(request.param)
    audio = np.stack([speech(SAMPLES, seed) for seed in range(UPDATES * PASSES * ROWS)])
    audio = audio.reshape(UPDATES, PASSES, ROWS, SAMPLES)
    np.save(folder / "audio.npy", audio)
    program = Path(__file__).with_name("fairseq_updates_peer.py")
    command = [os.environ["FAIRSEQ_PYTHON"], program, RECIPES[request.param], "audio.npy"]
    subprocess.run(command, cwd=folder, check=True)
    settings = resolve("train", {"model": request.param, "data": "audio"}).values
    return SimpleNamespace(
        config=TrainConfig.from_dict({group: settings[group] for group in GROUPS}),
        audio=audio,
        architecture=open_checkpoint(folder / "start.pt").load().model.config,
        start=weights_in(folder / "start.pt"),
        end=weights_in(folder / "end.pt"),
        **torch.load(folder / "record.pt"),
    )


def weights_in(path):
    """Under the names that w2v's task has for them."""
    pretrained = open_checkpoint(path).load()
    weights = {f"model.{name}": w for name, w in pretrained.model.state_dict().items()}
    theirs = torch.load(path)["model"]
    if "label_embs_concat" in theirs:
        return weights | {ours: theirs[name] for ours, name in HUBERT_HEADS.items()}
    return weights | pretrained.heads


def small_task(peer, seed=0):
    """The preset's, but for its sizes. Without units=, HuBERT has 100 labels, as the peer has."""
    sizes = {name: getattr(peer.architecture, name) for name in SIZES.split()}
    model = replace(peer.config.model, normalize_epsilon=1e-5, **sizes)
    task = peer.config.task
    if task.name == "hubert":
        task = replace(task, final_dim=sizes["final_dim"])
    torch.manual_seed(seed)
    return build_task(task, model)


def batch_of(task, audio, draws):
    examples = []
    for row, waveform in enumerate(audio):
        example = task.prepare(Utterance("", ""), waveform, np.random.default_rng(0))
        mask = draws["mask"][row].numpy()
        hidden = np.flatnonzero(mask)
        if "labels" in draws:
            theirs = {"scored": hidden, "is_scored": np.ones(len(hidden), bool)}
            theirs["labels"] = draws["labels"][row].numpy()
        else:
            theirs = {"steps": hidden, "negatives": draws["negatives"][row].numpy()}
            assert theirs["negatives"].shape[1] == example.extras["negatives"].shape[1]
        example.extras.update(theirs, mask=mask)
        examples.append(example)
    return collate(examples)


def replay_draws(task, passes, monkeypatch):
    """Returns what is left of them. The rates of dropout and LayerDrop stay w2v's own."""
    left = {
        "dropout": [is_kept for draws in passes for is_kept in draws["dropout"]],
        "layerdrop": [draws["layerdrop"] for draws in passes if draws["layerdrop"]],
        "gumbel": [draws["gumbel"] for draws in passes if "gumbel" in draws],
    }

    def dropout(x, p=0.5, training=True, inplace=False):
        return x * left["dropout"].pop(0) / (1 - p) if p and training else x

    monkeypatch.setattr(torch.nn.functional, "dropout", dropout)
    monkeypatch.setattr(torch, "rand", lambda *_, **__: torch.tensor(left["layerdrop"].pop(0)))
    if hasattr(task, "quantizer"):
        task.quantizer.noise = lambda logits: left["gumbel"].pop(0).view_as(logits)
    return left


def test_twenty_updates_give_fairseqs_losses_and_weights(peer, monkeypatch):
    task = small_task(peer)
    assert set(peer.start) == dict(task.named_parameters()).keys()
    task.load_state_dict(peer.start, strict=False)
    optim = replace(peer.config.optim, warmup_updates=WARMUP_UPDATES)
    alone = ProcessGroup(RankInfo(), Watchdog(600))
    batcher = Batcher(ROWS * SAMPLES)
    optimizer = Optimizer(optim, task, UPDATES)
    step = Step(task, optimizer, LossScale(1), alone, batcher, CPU, "fp32", seed=1)
    passes = [draws for update in peer.updates for draws in update["passes"]]
    if peer.config.task.layerdrop:
        assert sum(min(draws["layerdrop"]) < peer.config.task.layerdrop for draws in passes) > 2
    left = replay_draws(task, passes, monkeypatch)

    errors = {"loss": 0.0, "norm": 0.0}
    for update, (audio, theirs) in enumerate(zip(peer.audio, peer.updates, strict=True), 1):
        pairs = zip(audio, theirs["passes"], strict=True)
        local = LocalBatch([batch_of(task, *pair) for pair in pairs])
        lr = learning_rate(optim, update, UPDATES)
        assert lr == pytest.approx(theirs["lr"], rel=1e-9)
        with use_backend("auto", ["attention"]):  # the fused kernel draws its own dropout
            outcome = step(update, local, 100, Votes(), PhaseTimes(CPU))
        loss = sum(draws["loss"] for draws in theirs["passes"])
        errors["loss"] = max(errors["loss"], abs(outcome.sums["sum"] / loss - 1))
        errors["norm"] = max(errors["norm"], abs(outcome.grad_norm / theirs["norm"] - 1))
    assert not any(left.values())

    weights = task.state_dict()
    errors["weight"] = max((weights[name] - end).abs().max() for name, end in peer.end.items())
    moved = max((peer.start[name] - end).abs().max() for name, end in peer.end.items())
    print(", ".join(f"{name} {error:.1e}" for name, error in errors.items()), f"of {moved:.1e}")
    assert errors["loss"] < 1e-5 and errors["norm"] < 1e-4
    assert errors["weight"] < 1e-3 * moved  # weight decay alone is a hundredth of the move


def test_new_weights_are_drawn_as_fairseq_draws_them(peer):
    draws = [small_task(peer, seed).state_dict() for seed in range(20)]
    for name, theirs in peer.start.items():
        ours = torch.stack([weights[name] for weights in draws])
        assert (ours.std() == 0) == (theirs.std() == 0), name
        if theirs.std() == 0:
            assert_near(ours[0], theirs)
            continue
        chance = 5 / theirs.numel() ** 0.5  # five standard errors of fairseq's one draw
        size = theirs.square().mean().sqrt()
        assert abs(ours.mean() - theirs.mean()) < chance * size, name
        assert abs(ours.square().mean().sqrt() / size - 1) < chance, name


def test_the_full_size_recipe_is_fairseqs(peer):
    config, facts = peer.config, peer.facts
    assert config.trainer.batch_seconds * 16_000 == facts["batch_samples"]
    assert config.loader.crop_seconds * 16_000 == facts["crop_samples"]
    assert config.trainer.max_updates == facts["max_updates"]
    assert config.optim.warmup_updates == facts["warmup_updates"]
    print(f"fairseq hides {facts['hidden_share']:.3f}")
    assert config.task.mask_share == pytest.approx(facts["hidden_share"], abs=0.01)
