import contextlib
import fcntl
import json
import math
import os
import pty
import re
import struct
import subprocess
import sys
import termios
import threading

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.helpers import assert_same_run, checkpoint_of, finish, rows_of, shared, start
from w2v.errors import W2VError
from w2v.training import step
from w2v.training.optim import GROWTH_INTERVAL, LossScale, OptimConfig, learning_rate
from w2v.utils.devices import check_architecture, pick_precision


def test_a_run_folder_holds_what_is_promised(trained):
    names = {path.name for path in trained.iterdir()}
    assert {"config.yaml", "metrics.jsonl", "rejected.tsv", "tensorboard", "train.log"} <= names
    row = rows_of(trained)[-1]
    positive = "update epoch loss lr audio_seconds_per_second chance loss_fairseq grad_norm "
    positive += "effective_rank memory_gib accuracy_step_1 accuracy_step_12 valid_loss "
    positive += "data_wait_seconds forward_seconds backward_seconds optimizer_seconds"
    assert all(row[name] > 0 for name in positive.split())
    assert "update 12/12" in (trained / "train.log").read_text()


@pytest.mark.starts_first
def test_the_demo_learns_reports_its_bad_files_and_raises_no_alarm(w2v, tmp_path):
    out = w2v("train", "data=demo", "trainer.max_updates=300", "trainer.batch_seconds=8")
    folder = tmp_path / "runs" / "wav2vec_tiny-demo"
    rows = rows_of(folder)
    assert rows[-1]["valid_loss"] < 0.9 * rows[-1]["chance"] < rows[0]["loss"]
    assert not {alarm for row in rows for alarm in row["alarms"]} - {"slow_data"}
    assert (folder / "rejected.tsv").read_text().count("degenerate") == 5
    assert "w2v extract checkpoint=runs/wav2vec_tiny-demo" in out


@pytest.mark.optin
def test_the_tiny_preset_learns_real_speech(w2v, tmp_path):
    speech = shared("data/librispeech")
    w2v("train", f"data={speech}/train-clean-5", f"valid={speech}/test-other", "run_dir=run")
    rows = rows_of(tmp_path / "run")
    assert rows[-1]["update"] == 1500
    assert rows[-1]["valid_loss"] <= 0.40
    assert not any(row["alarms"] for row in rows)


@pytest.mark.parametrize(
    "setting",
    ["loader.workers=0", "loader.workers=3", "trainer.validate_every=5", "trainer.recompute=true"],
)
@pytest.mark.forks
def test_how_the_work_is_done_does_not_change_the_run(setting, w2v, micro, trained, tmp_path):
    w2v(*micro, setting)
    assert_same_run(tmp_path / "run", trained)


def test_plain_ops_and_half_precision_follow_the_same_curve(w2v, micro, trained, tmp_path):
    expected = [row["loss"] for row in rows_of(trained)]
    for setting, tolerance in {
        "ops=plain": 1e-3,
        "precision=bf16": 0.03,
        "precision=fp16": 0.01,
    }.items():
        w2v(*micro, f"trainer.{setting}", f"run_dir={setting}")
        losses = [row["loss"] for row in rows_of(tmp_path / setting)]
        assert losses == pytest.approx(expected, rel=tolerance)
        assert losses != expected


def test_validation_has_fixed_crops_and_negatives(w2v, micro, tmp_path):
    frozen = "optim.lr=1e-30", "optim.min_lr=0", "optim.warmup_init_lr=0", "model.dropout=0.2"
    w2v(*micro, *frozen, "trainer.validate_every=4")
    first, *later = (row["valid_loss"] for row in rows_of(tmp_path / "run") if "valid_loss" in row)
    assert later == [pytest.approx(first, rel=1e-7)] * 2


def test_an_update_reads_from_the_device_once(w2v, micro, monkeypatch):
    reads = []

    class CountReads(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op in (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.nonzero.default):
                reads[-1] += 1
            return op(*args, **kwargs or {})

    def counted(method):
        def call(*args, **kwargs):
            reads[-1] += threading.current_thread() is threading.main_thread()  # not the loader
            return method(*args, **kwargs)

        return call

    def update(*args, original=step.Step.__call__):
        reads.append(0)
        with CountReads(), monkeypatch.context() as patch:
            for name in ("cpu", "tolist"):
                patch.setattr(torch.Tensor, name, counted(getattr(torch.Tensor, name)))
            return original(*args)

    monkeypatch.setattr(step.Step, "__call__", update)
    w2v(*micro, "trainer.micro_batch_seconds=0.5", "optim.clip_norm=1", "trainer.precision=fp16")
    assert reads == [1] * 12


def test_init_from_takes_weights_and_architecture_but_starts_afresh(w2v, corpus, trained, tmp_path):
    w2v("export", f"checkpoint={trained}", "format=fairseq", "out=theirs.pt")
    for number, source in enumerate([trained, "theirs.pt"]):
        command = "train", f"data={corpus}", f"init_from={source}", "trainer.max_updates=1"
        w2v(*command, f"run_dir={number}", "optim.warmup_updates=100")  # so a rate of 1e-7
        assert checkpoint_of(tmp_path / str(number))["update"] == 1
        weights = (checkpoint_of(run)["weights"] for run in (tmp_path / str(number), trained))
        torch.testing.assert_close(*weights, atol=1e-6, rtol=0)
    assert "another architecture" in w2v.refuses(*command, "model=wav2vec_small")


@pytest.mark.parametrize("kind", ["gumbel", "kmeans"])
def test_quantised_models_train_and_log_their_code_use(kind, w2v, micro, tmp_path):
    w2v(*micro, f"model.vq_type={kind}", "model.vq_vars=8")
    row = rows_of(tmp_path / "run")[-1]
    assert 1 <= row["code_perplexity"] <= 8
    assert 0 < row["valid_codes_used"] <= 1


def test_profile_writes_a_trace_with_the_phases(w2v, micro, tmp_path):
    w2v(*micro, "trainer.profile=true")
    events = json.loads((tmp_path / "run" / "trace-rank0.json").read_text())["traceEvents"]
    assert {"data_wait", "forward", "backward", "optimizer"} <= {e.get("name") for e in events}


def test_a_terminal_gets_a_progress_bar_with_an_eta(micro):
    terminal, device = pty.openpty()
    fcntl.ioctl(device, termios.TIOCSWINSZ, struct.pack("4H", 24, 120, 0, 0))
    process = subprocess.Popen([sys.executable, "-m", "w2v", *micro], stdout=device, stderr=device)
    os.close(device)
    shown = b""
    with contextlib.suppress(OSError), open(terminal, "rb", buffering=0) as screen:
        while chunk := screen.read(4096):  # raises once the other end is closed
            shown += chunk
    assert process.wait() == 0
    assert re.search(r"training: +\d+%.*/12 \[\d\d:\d\d<\d\d:\d\d", shown.decode())


def test_schedules():
    def rates(schedule, **settings):
        config = OptimConfig("adam", 1.0, schedule, 4, 0.0, 0.0, **settings)
        return [learning_rate(config, done + 1, 16) for done in (0, 2, 4, 10, 16, 64)]

    assert rates("cosine") == pytest.approx([0, 0.5, 1, 0.5, 0, 0])
    assert rates("polynomial", power=2) == [0, 0.5, 1, 0.25, 0, 0]
    assert rates("polynomial", decay_updates=28) == [0, 0.5, 1, 0.75, 0.5, 0]
    assert rates("inverse_sqrt") == [0, 0.5, 1, math.sqrt(0.4), 0.5, 0.25]
    assert rates("tri_stage") == pytest.approx([0.01, 0.505, 1, 0.05**0.25, 0.05, 0.05])


def test_only_a_schedule_that_uses_the_floor_refuses_a_peak_below_it():
    with pytest.raises(W2VError, match="is above the peak"):
        OptimConfig(lr=1e-7, schedule="cosine")
    config = OptimConfig(lr=1e-7, schedule="tri_stage", warmup_updates=0)
    assert learning_rate(config, 11, 10) == pytest.approx(5e-9, rel=1e-6, abs=0)


def test_the_loss_scale_grows_back():
    scale = LossScale(4.0)
    for overflowed in [True] + [False] * GROWTH_INTERVAL:
        assert scale.value == (4 if overflowed else 2)
        scale.update(overflowed)
    assert scale.value == 4


def test_precision_follows_the_card():
    assert [pick_precision("auto", card) for card in (None, (7, 0), (8, 0), (9, 0))] == [
        "fp32",
        "fp16",
        "bf16",
        "bf16",
    ]
    with pytest.raises(W2VError, match="no bf16"):
        pick_precision("bf16", (7, 0))


def test_a_torch_without_the_cards_architecture_gives_the_fix():
    current = ["sm_75", "sm_80", "sm_90a", "compute_120"]
    with pytest.raises(W2VError, match=r"V100 \(sm_70\).*pip install torch==2.9.1"):
        check_architecture("V100", (7, 0), current)
    for card in [(8, 0), (8, 9), (9, 0), (13, 0)]:
        check_architecture("a later card", card, current)
    with pytest.raises(W2VError, match="--upgrade"):
        check_architecture("B200", (10, 0), ["sm_70", "sm_90"])


@pytest.mark.optin
def test_a_compiled_run_follows_the_eager_one(micro, trained, tmp_path):
    assert not finish(start(*micro, "trainer.compile=true"), timeout=1800).returncode
    losses = [[row["loss"] for row in rows_of(folder)] for folder in (tmp_path / "run", trained)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-3)
