"""Faults on one rank."""

import os
import shutil
import signal

import numpy as np
import psutil
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.helpers import (
    assert_all_gone,
    assert_same_run,
    checkpoint_of,
    descendants,
    finish,
    rows_of,
    run,
    speech,
    start,
    wait_until,
    write_audio,
)
from tests.training.test_ranks import ROUNDING, sabotage
from w2v.tasks import Wav2VecTask


@pytest.fixture
def copy(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "run")


@pytest.fixture
def corpus_copy(corpus, tmp_path):
    return shutil.copytree(corpus, tmp_path / "audio")


@pytest.fixture
def before_forward(monkeypatch):
    """Register a function of (task, batch, update) that raises, or returns a loss factor."""
    forward = Wav2VecTask.forward

    def register(function):
        def patched(self, batch, update):
            training = batch.examples and self.training
            factor = function(self, batch, update) if training else None
            loss = forward(self, batch, update)
            loss.sum = loss.sum if factor is None else loss.sum * factor
            return loss

        monkeypatch.setattr(Wav2VecTask, "forward", patched)

    return register


@pytest.mark.parametrize("kind", ["SIGKILL", "kill in save"])
def test_kill_nine_then_the_same_command_is_bit_identical(kind, w2v, micro, tmp_path):
    command = *micro, "trainer.save_every=4", "trainer.log_every=3", "model.dropout=0.1"
    run(*command, status=-9, **sabotage(kind=kind, update=8))
    assert "Resuming after update 4" in w2v(*command)
    w2v(*command, "run_dir=whole")
    assert_same_run(tmp_path / "run", tmp_path / "whole")
    assert not list((tmp_path / "run").rglob("*.partial"))
    board = EventAccumulator(str(tmp_path / "run" / "tensorboard")).Reload()
    assert [event.step for event in board.Scalars("train/loss")] == [1, 3, 6, 9, 12]


@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT", "SIGUSR1"])
def test_a_signal_to_the_whole_job_saves_and_leaves_no_process(name, micro, tmp_path):
    process = start(*micro, "trainer.max_updates=100000")
    wait_until(lambda: rows_of(tmp_path / "run"), process)
    family = descendants(process)
    for member in [*family, process]:
        member.send_signal(signal.Signals[name])
    done = finish(process)
    assert (done.returncode, done.stderr) == (75, "")
    assert checkpoint_of(tmp_path / "run")["update"] == rows_of(tmp_path / "run")[-1]["update"]
    assert family
    assert_all_gone(family)


def test_two_runs_cannot_share_a_folder_and_workers_do_not_outlive_a_kill(w2v, micro, tmp_path):
    process = start(*micro, "trainer.max_updates=100000")
    wait_until(lambda: rows_of(tmp_path / "run"), process)
    assert f"in use by another run (process {process.pid}" in w2v.refuses(*micro)
    workers = descendants(process)
    process.kill()
    finish(process)
    assert_all_gone(workers)


@pytest.mark.parametrize("name", ["config.yaml", "checkpoint_last.pt"])
def test_a_folder_with_someone_elses_work_is_not_taken_over(name, w2v, micro, tmp_path):
    (tmp_path / name).write_text("mine")
    assert "another run_dir" in w2v.refuses(*micro, "run_dir=.")
    assert (tmp_path / name).read_text() == "mine"


def test_saving_by_the_clock_keeps_n_checkpoints_with_last_and_best(w2v, micro, tmp_path):
    w2v(*micro, "trainer.save_every_minutes=1e-9", "trainer.keep_checkpoints=2")
    names = sorted(path.name for path in (tmp_path / "run" / "checkpoints").iterdir())
    assert names == ["best.pt", "last.pt", "update_00000011.pt", "update_00000012.pt"]


@pytest.mark.parametrize("damage", ["cut", "one flipped byte"])
def test_a_damaged_last_checkpoint_falls_back(damage, w2v, micro, trained, tmp_path):
    w2v(*micro, "trainer.save_every=5")
    last = tmp_path / "run" / "checkpoints" / "update_00000012.pt"
    raw = bytearray(last.read_bytes())
    raw[raw.index(checkpoint_of(tmp_path / "run")["weights"]["step_weight"].numpy().tobytes())] ^= 1
    last.write_bytes(raw[: len(raw) // 2] if damage == "cut" else raw)
    out = w2v(*micro)
    assert "is damaged" in out
    assert "Resuming after update 10" in out
    assert_same_run(tmp_path / "run", trained)


def test_a_run_without_a_whole_checkpoint_is_not_started_afresh(w2v, micro, copy):
    for path in (copy / "checkpoints").iterdir():
        os.truncate(path, 100)
    assert "is whole" in w2v.refuses(*micro)
    assert len(rows_of(copy)) == 12


def test_a_full_disk_loses_nothing_saved(w2v, micro, copy):
    saved = {path: path.read_bytes() for path in (copy / "checkpoints").iterdir()}
    size = (copy / "checkpoints" / "last.pt").stat().st_size // 2
    capped = f"import resource as r, w2v.cli.main as m; r.setrlimit(r.RLIMIT_FSIZE, [{size}] * 2)"
    limit = {"program": ["-c", f"{capped}; m.main()"], "forked": True}
    done = run(*micro, "trainer.max_updates=14", "trainer.keep_checkpoints=1", status=1, **limit)
    assert done.stderr.startswith(f"error: Cannot write {copy}/checkpoints/update_00000014.pt")
    assert {path: path.read_bytes() for path in (copy / "checkpoints").iterdir()} == saved
    w2v(*micro, "trainer.max_updates=14")
    assert [row["update"] for row in rows_of(copy)] == list(range(1, 15))


def test_a_changed_model_or_recipe_is_named_and_more_updates_are_allowed(w2v, micro, copy):
    message = w2v.refuses(*micro, "optim.lr=0.1", "model.prediction_steps=3")
    assert (
        "model.prediction_steps was 12 and is now 3; optim.lr was 0.003 and is now 0.1" in message
    )
    assert "The run is finished" in w2v(*micro)
    assert "The schedule now ends at update 15" in w2v(*micro, "trainer.max_updates=15")
    assert [row["update"] for row in rows_of(copy)] == list(range(1, 16))


def test_a_changed_corpus_is_named_but_a_moved_or_decayed_one_resumes(
    w2v, micro, copy, corpus_copy
):
    assert "Resuming" in w2v(*micro, f"data={corpus_copy}", "trainer.max_updates=13")
    command = *micro, f"data={corpus_copy}", "trainer.max_updates=30"
    write_audio(corpus_copy / "new.wav", speech(5000))
    write_audio(corpus_copy / "u03.wav", speech(5000))
    message = w2v.refuses(*command)
    assert f"1 added, such as {corpus_copy}/new.wav; 1 of another length" in message
    (corpus_copy / "new.wav").unlink()
    (corpus_copy / "u03.wav").unlink()
    assert "1 utterance went missing or bad" in w2v(*command)
    assert "u03.wav\tmissing" in (copy / "rejected.tsv").read_text()


@pytest.mark.forks
def test_files_that_go_bad_in_mid_run_are_rejected(
    w2v, micro, corpus_copy, before_forward, tmp_path
):
    def spoil(task, batch, update):
        if update == 2:
            (corpus_copy / "u01.wav").unlink()
            os.truncate(corpus_copy / "u02.wav", 4000)
            write_audio(corpus_copy / "u03.wav", np.full(9000, np.nan), subtype="FLOAT")
            write_audio(corpus_copy / "u04.wav", speech(500))
            (corpus_copy / "u05.wav").unlink()
            os.mkfifo(corpus_copy / "u05.wav")  # opening it never returns

    before_forward(spoil)
    w2v(*micro, f"data={corpus_copy}", "trainer.max_updates=30", "loader.timeout_seconds=1")
    lines = (tmp_path / "run" / "rejected.tsv").read_text().splitlines()
    kinds = [line.split("\t")[1].split(":")[0] for line in sorted(lines[1:])]
    assert kinds == ["missing", "truncated or corrupt", "not finite", "too short", "timed out"]
    assert rows_of(tmp_path / "run")[-1]["rejected_files"] == 5


def test_a_corpus_that_vanishes_stops_the_run(w2v, micro, corpus_copy, before_forward):
    before_forward(lambda _, __, update: shutil.rmtree(corpus_copy) if update == 2 else None)
    message = w2v.refuses(*micro, f"data={corpus_copy}", "trainer.max_updates=500")
    assert (
        'Over 25% of the audio read lately is rejected. The commonest reason is "missing"'
        in message
    )


@pytest.mark.forks
def test_killing_workers_does_not_change_the_run(w2v, micro, trained, before_forward, tmp_path):
    bystanders, killed = set(psutil.Process().children()), []

    def kill(task, batch, update):
        if update in (2, 7):
            killed.extend(worker.kill() for worker in set(psutil.Process().children()) - bystanders)

    before_forward(kill)
    w2v(*micro, "loader.workers=2")
    assert len(killed) == 4
    assert_same_run(tmp_path / "run", trained)


def test_the_largest_micro_batch_is_tried_at_start_up(
    w2v, micro, trained, before_forward, tmp_path
):
    def run_out(task, batch, update):
        if batch.waveforms.numel() > limit:
            raise torch.OutOfMemoryError

    before_forward(run_out)
    limit = 20_000
    out = w2v(*micro)
    assert out.rindex("Out of memory") < out.index("update 1/12")
    assert_same_run(tmp_path / "run", trained, ROUNDING)
    limit = 100
    message = w2v.refuses(*micro, "run_dir=other")
    assert "Lower loader.crop_seconds" in message
    assert "OutOfMemoryError" in message


def test_one_lack_of_memory_does_not_shrink_the_micro_batches(
    w2v, micro, trained, before_forward, tmp_path
):
    errors = [torch.OutOfMemoryError("fragmented")]

    def run_out_once(task, batch, update):
        if update == 3 and errors:
            raise errors.pop()

    before_forward(run_out_once)
    assert w2v(*micro).count("Out of memory") == 1
    assert_same_run(tmp_path / "run", trained)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_non_finite_gradient_names_its_utterance(precision, w2v, micro, before_forward):
    poisoned = []

    def poison(task, batch, update):
        paths = [example.utterance.path for example in batch.examples]
        if update == 3:
            poisoned.append(poisoned[0] if poisoned else paths[-1])
            return torch.inf if poisoned[0] in paths else None

    before_forward(poison)
    out = w2v(*micro, f"trainer.precision={precision}")
    assert f"update 3 skipped: the loss or gradient is not finite for {poisoned[0]}\n" in out


def test_fp16_halves_its_scale_to_a_floor_and_then_redoes_in_fp32(
    w2v, micro, before_forward, tmp_path
):
    before_forward(lambda _, __, update: 1e9 if 3 <= update <= 7 else None)  # fine in fp32
    out = w2v(*micro, "trainer.precision=fp16", "trainer.loss_scale=8")
    rows = rows_of(tmp_path / "run")
    assert [row["loss_scale"] for row in rows[:8]] == [8, 8, 4, 2, 1, 1, 1, 1]
    assert (rows[-1]["skipped_updates"], rows[-1]["fp32_redos"]) == (3, 2)
    assert "update 3 skipped: fp16 overflowed" in out
    assert rows[-1]["alarms"] == ["loss_scale"]


def test_persistent_failure_stops_and_leaves_good_checkpoints(w2v, micro, copy, before_forward):
    saved = {path: path.read_bytes() for path in (copy / "checkpoints").iterdir()}
    before_forward(lambda *_: torch.nan)
    message = w2v.refuses(
        *micro, "trainer.max_updates=99", "trainer.save_every=1", "trainer.validate_every=5"
    )
    assert "not finite in 20 updates in a row, up to update 32" in message
    assert {path: path.read_bytes() for path in (copy / "checkpoints").iterdir()} == saved
