import json
import os
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from tests.helpers import MICRO, REPO, finish, run, smallest, start, write_corpus
from w2v.commands.doctor import machine, trial
from w2v.commands.doctor.ops import compare_ops
from w2v.ops import norm
from w2v.ops.backend import OPS, use_backend
from w2v.tasks.wav2vec import Wav2VecTask
from w2v.training import costs, step
from w2v.training.distributed.process_group import ProcessGroup
from w2v.training.distributed.watchdog import Watchdog
from w2v.training.optim import Optimizer
from w2v.training.step import Step
from w2v.utils.process import RankInfo


@pytest.fixture
def doctor(corpus):
    return ["doctor", f"data={corpus}", *MICRO, "trial_seconds=0.2", "out=figures.json"]


def figures(path):
    return {line["topic"]: line["figures"] for line in json.loads(path.read_text())["findings"]}


def test_the_forecast_follows_from_the_measurements_and_nothing_is_left(w2v, doctor, tmp_path):
    out = w2v(*doctor, "trainer.max_updates=36000", "run_dir=runs/long")
    assert out.endswith("Nothing is wrong.\n")
    assert sorted(os.listdir(tmp_path)) == [".w2v-outputs", "figures.json"]
    measured = figures(tmp_path / "figures.json")
    speed = min(measured[part]["audio_s_per_s"] for part in ("model", "loader"))
    an_update = 10.3 / 6  # seconds of audio
    assert measured["whole run"]["hours"] == pytest.approx(10 * an_update / speed, rel=0.01)
    assert measured["memory"]["gib"] > 0.1
    assert 0 < measured["share"]["share"] < 1


def test_a_part_of_a_large_batch_is_timed_and_scaled(w2v, doctor, tmp_path, monkeypatch):
    """On a clock that only work moves: a second for each second of audio, and 10 for a step."""
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now, perf_counter=lambda: clock.now)
    passes = []

    def slowed(work, seconds):
        def slow(*given):
            clock.now += seconds(*given)
            return work(*given)

        return slow

    def audio_seconds(_task, batch, _update):
        return sum(len(example.audio) for example in batch.examples) / 16_000

    def count_passes(self, batches, *given, **named):
        passes.append(len(batches))
        return forward_backward(self, batches, *given, **named)

    forward_backward = Step.forward_backward
    monkeypatch.setattr(Step, "forward_backward", count_passes)
    monkeypatch.setattr(Wav2VecTask, "forward", slowed(Wav2VecTask.forward, audio_seconds))
    monkeypatch.setattr(Optimizer, "step", slowed(Optimizer.step, lambda *_: 10))
    monkeypatch.setattr(trial, "_part_of", slowed(trial._part_of, lambda *_: 1))
    for module in (trial, costs, step):
        monkeypatch.setattr(module, "time", clock)
    write_corpus(tmp_path / "even", [8000] * 41)  # one is held out
    batch = ["trainer.batch_seconds=20", "trainer.micro_batch_seconds=1"]
    w2v(*doctor, "data=even", *batch, "trial_seconds=40")
    model = figures(tmp_path / "figures.json")["model"]
    assert max(passes) == 3 and model["timed_share"] == pytest.approx(1 / 7)
    assert model["audio_s_per_s"] == pytest.approx(20 / (20 + 10), rel=0.01)


def test_it_runs_under_torchrun(corpus, tmp_path):
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    settings = [f"data={corpus}", *smallest("conformer"), "trial_seconds=0.2", "out=figures.json"]
    program = [*torchrun, "--nproc-per-node=2", "-m", "w2v"]
    out = run("doctor", *settings, program=program, cwd=tmp_path, forked=True).stdout
    assert [out.count(text) for text in ("rank 0:", "rank 1:", "Nothing is wrong")] == [1, 1, 1]
    assert figures(tmp_path / "figures.json")["backend"]["ranks"] == 2


def test_an_op_that_differs_is_named_with_a_setting_that_avoids_it(w2v, doctor, monkeypatch):
    exact = norm.activation_backward
    monkeypatch.setattr(norm, "activation_backward", lambda *given: 1.05 * exact(*given))
    message = w2v.refuses(*doctor)
    assert "The op norm differs from its plain form in fp32" in message
    assert message.endswith("set trainer.plain_ops=[norm].")
    assert "norm is set to its plain form" in w2v(*doctor, "trainer.plain_ops=[norm]")
    assert "Did you mean norm" in w2v.refuses(*doctor, "trainer.plain_ops=[nrom]")


def test_the_forms_that_cuda_would_pick_pass_its_checks():
    with use_backend("cuda"):
        findings = compare_ops(torch.device("cpu"), ["fp32", "bf16"], [])
    assert [(op.figures["op"], op.problem) for op in findings] == [(op, None) for op in OPS]


def test_a_lack_of_room_is_a_problem(w2v, doctor, monkeypatch):
    usage = shutil.disk_usage(".")._replace(free=100_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    assert "choose another run_dir=" in w2v.refuses(*doctor)
    group = ProcessGroup(RankInfo(0, 8, 0, 8), Watchdog(60))
    assert "--ipc=host" in machine.shared_memory(torch.device("cuda"), group).problem


@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine's GPU works")
def test_an_unusable_gpu_is_reported_with_its_driver(doctor, tmp_path):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'Tesla V100-SXM2-32GB, 470.82.01'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "CUDA_VISIBLE_DEVICES": "0"}
    done = run(*doctor, "trainer.device=auto", env=env, cwd=tmp_path, status=1)
    assert "NVIDIA 470.82.01" in done.stdout
    assert "Update the driver" in done.stderr


def test_the_gpu_checks_script_runs_from_any_folder_and_passes_on_its_arguments(tmp_path):
    command = [REPO / "scripts" / "gpu_check.sh", "--speech", "nowhere"]
    env = os.environ | {"PYTHON": sys.executable}
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.returncode == 1
    assert done.stderr.startswith(f"error: {tmp_path}/nowhere does not exist")


@pytest.mark.starts_first
def test_the_gpu_check_runs_every_step_on_a_cpu(tmp_path):
    env = {"PYTHONPATH": str(REPO), "CUDA_VISIBLE_DEVICES": ""}
    check = start(program=["-m", "scripts.gpu_check"], cwd=tmp_path, env=env, forked=True)
    done = finish(check, timeout=1800)
    print(done.stdout)
    assert sorted(os.listdir(tmp_path)) == [".w2v-outputs", "gpu_check.json"]
    steps = json.loads((tmp_path / "gpu_check.json").read_text())["steps"]
    tests, *doctors, learning, benchmark = steps
    assert ["\n".join(step["output"]) for step in steps if step["status"] != "passed"] == []
    assert not done.returncode
    assert "passed, 1 skipped" in tests["output"][-1]
    assert len(doctors) == 3
    for doctor in doctors:
        assert "whole run" in [finding["topic"] for finding in doctor["figures"]["findings"]]
    assert learning["figures"]["loss"] < learning["figures"]["chance"]
    assert 0 < learning["figures"]["share_of_peak"] < 2
    assert len(benchmark["figures"]["rows"]) == 5
