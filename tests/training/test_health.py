"""Each alarm fires on a run made to go wrong. The loss scale's is in test_faults.py."""

import time

import numpy as np
import torch

from tests.helpers import checkpoint_of, rows_of, write_audio
from w2v.tasks import Wav2VecTask
from w2v.training.alarms import Health, alarms_of


def assert_alarm(name, run_dir):
    assert name in rows_of(run_dir)[-1]["alarms"]
    lines = (run_dir / "train.log").read_text().splitlines()
    warnings = "".join(line for line in lines if line.startswith("WARNING"))
    assert warnings.count(alarms_of(Wav2VecTask)[name].advice) == 1


def test_collapse_warns_and_is_never_best(w2v, micro, monkeypatch, tmp_path):
    steps = []

    @torch.no_grad()
    def kill_the_encoder(task, update):
        steps.append(None)
        if len(steps) > 2:
            task.model.encoder.blocks[-1].norm_bias.fill_(-100)

    monkeypatch.setattr(Wav2VecTask, "after_update", kill_the_encoder)
    arguments = "trainer.max_updates=110", "trainer.validate_every=2", "task.num_negatives=1"
    w2v.refuses(*micro, *arguments)
    assert_alarm("collapse", tmp_path / "run")
    losses = [row["valid_loss"] for row in rows_of(tmp_path / "run") if "valid_loss" in row]
    assert losses[-1] < losses[0]  # so by its loss alone, the collapsed model would win
    assert checkpoint_of(tmp_path / "run", "best.pt")["update"] == 2


def test_noise_leaves_the_loss_at_chance(w2v, micro, tmp_path):
    write_audio(tmp_path / "noise.wav", np.random.default_rng(0).uniform(-1, 1, 2_000_000))
    w2v.refuses(*micro, "data=noise.wav", "trainer.max_updates=120", "trainer.patience=100")
    assert_alarm("stuck", tmp_path / "run")


def test_a_rate_far_too_high_diverges(w2v, micro, tmp_path):
    w2v.refuses(*micro, "optim.lr=300", "optim.warmup_updates=20000", "trainer.max_updates=250")
    assert_alarm("divergence", tmp_path / "run")


def test_only_a_fatal_alarm_that_returns_warns_again(w2v, micro, monkeypatch):
    both = ["divergence", "slow_data"]
    by_update = {1: both, 2: both, 3: [], 4: both, 5: []}
    monkeypatch.setattr(Health, "observe", lambda _, row: by_update[row["update"]])
    said = w2v(*micro, "trainer.max_updates=5", "trainer.log_every=1", "loader.workers=0")
    assert [said.count(alarms_of(Wav2VecTask)[name].advice) for name in both] == [2, 1]


def test_slow_reads_are_noticed(w2v, micro, monkeypatch, tmp_path):
    prepare = Wav2VecTask.prepare
    monkeypatch.setattr(Wav2VecTask, "prepare", lambda *a: time.sleep(0.05) or prepare(*a))
    w2v(*micro, "trainer.max_updates=30", "trainer.log_every=10")
    assert_alarm("slow_data", tmp_path / "run")
