"""Several ranks, as real processes."""

import json
import socket
from pathlib import Path

import pytest

from tests.helpers import (
    MICRO,
    assert_all_gone,
    assert_same_run,
    descendants,
    finish,
    rows_of,
    run,
    start,
    wait_until,
    write_corpus,
)

SABOTEUR = str(Path(__file__).with_name("saboteur.py"))
ROUNDING = 2e-4


def sabotage(**fault):
    return {"last": [f"plugins=[{SABOTEUR}]"], "env": {"FAULT": json.dumps(fault)}}


def test_two_ranks_and_accumulation_give_one_ranks_updates(w2v, micro, trained, tmp_path):
    run(*micro, "trainer.devices=2")
    assert_same_run(tmp_path / "run", trained, ROUNDING)
    assert rows_of(tmp_path / "run")[-1]["valid_loss"] == pytest.approx(
        rows_of(trained)[-1]["valid_loss"], rel=ROUNDING
    )
    w2v(*micro, "run_dir=split", "trainer.micro_batch_seconds=0.5")
    assert_same_run(tmp_path / "split", trained, ROUNDING)


@pytest.mark.parametrize("devices", [1, 2])
def test_utterances_around_every_length_limit(devices, tmp_path):
    write_corpus(tmp_path / "audio", [0, 1, 464, 465, 624, 625, 944, 945, 2704, 30000])
    arguments = "trainer.batch_seconds=0.5", "trainer.max_epochs=2", f"trainer.devices={devices}"
    data = "data=audio", "valid=audio", "allow_overlap=true"  # validation meets every length too
    run("train", *data, "run_dir=run", *MICRO, *arguments, cwd=tmp_path)
    rows = rows_of(tmp_path / "run")  # most updates have one utterance, so a rank has none
    assert len(rows) == 10
    assert all(0 < row["loss"] < 10 and not row["skipped_updates"] for row in rows)
    assert rows[-1]["rejected_files"] == 7


def test_a_signal_to_one_rank_saves_and_another_number_of_ranks_carries_on(
    w2v, micro, trained, tmp_path
):
    done = run(*micro, "trainer.devices=3", status=75, **sabotage(kind="SIGUSR1", rank=2, update=5))
    assert "Stopped by a signal at update 6" in done.stdout
    assert "Resuming after update 6" in w2v(*micro)
    assert_same_run(tmp_path / "run", trained, ROUNDING)


def test_out_of_memory_in_one_ranks_forward_retries_its_share(micro, trained, tmp_path):
    settings = "trainer.devices=2", "trainer.overlap_reduction=false"
    done = run(*micro, *settings, **sabotage(kind="memory in forward", rank=1, update=3))
    assert "Out of memory: rank 1 retries" in done.stdout
    assert_same_run(tmp_path / "run", trained, ROUNDING)


def test_a_rank_that_fails_after_sending_some_buckets_leaves_nobody_waiting(w2v, micro, tmp_path):
    wide = "model.conv_aggregator_layers=[[384,2,1],[384,3,1],[384,3,1]]", "optim.lr=1e-5"
    command = *micro, *wide, "trainer.max_updates=4", "optim.name=sgd"
    done = run(*command, "trainer.devices=2", **sabotage(kind="memory", rank=1, update=3))
    assert "rank 1 retries once as it is" in done.stdout
    assert "rank 1 retries, 0.5 s at a time" in done.stdout
    w2v(*command, "run_dir=alone")
    assert_same_run(tmp_path / "run", tmp_path / "alone", ROUNDING)
    norms = [[row["grad_norm"] for row in rows_of(tmp_path / name)] for name in ("run", "alone")]
    assert norms[0] == pytest.approx(norms[1], rel=10 * ROUNDING)


def test_weights_that_one_rank_did_not_use_still_get_the_others_gradients(micro, tmp_path):
    settings = "trainer.devices=2", "trainer.max_updates=3"
    run(*micro, *settings, **sabotage(kind="unused", rank=0, update=2))
    first, second, _ = (row["grad_norm"] for row in rows_of(tmp_path / "run"))
    assert second > first / 10


def test_a_non_finite_loss_on_one_rank_skips_the_update_on_all(micro, tmp_path):
    arguments = "trainer.devices=2", "trainer.half_precision_reduction=true"
    done = run(*micro, *arguments, **sabotage(kind="nan", rank=1, update=3))
    (line,) = (line for line in done.stdout.splitlines() if "skipped:" in line)
    assert line.startswith("update 3 skipped: the loss or gradient is not finite for")
    assert ".wav" in line
    rows = rows_of(tmp_path / "run")
    assert [row["loss"] is None for row in rows] == [row["update"] == 3 for row in rows]
    assert rows[-1]["skipped_updates"] == 1


@pytest.mark.starts_first
@pytest.mark.parametrize(
    ("kind", "rank", "what", "evidence"),
    [
        ("raise", 1, "failed", "ValueError: injected mistake"),
        ("stall", 0, "stalled for 5 s", "time.sleep(600)"),
        ("SIGKILL", 0, "died or froze", "Rank 0 was ended by SIGKILL"),
        ("SIGSTOP", 1, "died or froze", "Run the same command"),
    ],
)
def test_one_ranks_failure_ends_all_and_is_read_first(kind, rank, what, evidence, micro, tmp_path):
    arguments = "trainer.devices=2", "trainer.stall_seconds=5", "loader.timeout_seconds=2"
    process = start(*micro, *arguments, **sabotage(kind=kind, rank=rank, update=3))
    wait_until(lambda: rows_of(tmp_path / "run"), process)
    family = descendants(process)
    done = finish(process, timeout=5 + 30)  # the documented bound
    assert done.returncode == 1
    first = done.stderr.splitlines()[0]
    assert first.startswith(f"Rank {rank} {what}"), done.stderr
    assert "in update 3. Its files: /" in first
    assert evidence in done.stderr
    assert done.stderr.count("Its files") == 1
    assert_all_gone(family)


def test_a_users_mistake_is_one_paragraph_on_several_ranks(micro):
    done = run(*micro, "trainer.devices=2", "data=/no/such/place", status=1)
    assert done.stderr.startswith("error: /no/such/place does not exist")
    assert len(done.stderr.splitlines()) == 1


def test_torchrun_restarts_a_run_whose_rank_was_killed(micro, trained, tmp_path):
    fault = sabotage(kind="SIGKILL", rank=1, update=8, once=str(tmp_path / "struck"))
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--max-restarts=1"]
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        torchrun += ["--master-addr=127.0.0.1", f"--master-port={free.getsockname()[1]}"]
    done = run(
        *micro, "trainer.save_every=3", program=[*torchrun, "-m", "w2v"], forked=True, **fault
    )
    assert "Resuming after update" in done.stdout
    assert_same_run(tmp_path / "run", trained, ROUNDING)
