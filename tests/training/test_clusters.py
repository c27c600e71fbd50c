"""The soak script, the Slurm script, and two nodes."""

import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from scripts.namespaces import two_nodes
from tests.helpers import (
    MICRO,
    REPO,
    assert_same_run,
    checkpoint_of,
    finish,
    rows_of,
    run,
    wait_until,
)
from tests.training.test_ranks import ROUNDING

# Stand-ins for Slurm's commands, not the real ones. As documented for srun, this one starts the
# tasks, passes USR1 on to them and exits with their highest status.
SRUN = """#!/usr/bin/env bash
while [[ $1 == --* ]]; do shift; done
for rank in 0 1; do SLURM_PROCID=$rank SLURM_LOCALID=$rank "$@" & tasks+=($!); done
trap 'kill -USR1 "${tasks[@]}"' USR1
worst=0
for task in "${tasks[@]}"; do
    while wait "$task"; status=$?; kill -0 "$task" 2>/dev/null; do :; done
    worst=$((status > worst ? status : worst))
done
exit $worst
"""
SCONTROL = """#!/usr/bin/env bash
if [ "$1" = show ]; then echo 127.0.0.1; else echo "$@" >> scontrol.log; fi
"""


@pytest.mark.starts_first
def test_a_short_soak(corpus):
    arguments = (
        "--faults=3",
        "--updates=180",
        "loader.max_rejected_share=0.7",
        "trainer.save_every=3",
    )
    done = run(corpus, *MICRO, *arguments, program=[REPO / "scripts" / "soak.py"], forked=True)
    assert "PASSED" in done.stdout
    assert "13 files rejected, of 13 bad ones" in done.stdout


def test_the_slurm_script_saves_requeues_and_resumes_with_stand_ins(micro, tmp_path):
    for name, script in {"srun": SRUN, "scontrol": SCONTROL}.items():
        (tmp_path / name).write_text(script)
        (tmp_path / name).chmod(0o755)
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    slurm = {"JOB_ID": "42", "JOB_NODELIST": "node1", "NTASKS": "2", "NTASKS_PER_NODE": "2"}
    env = os.environ | {f"SLURM_{name}": value for name, value in slurm.items()}
    env |= {"PATH": f"{tmp_path}:{Path(sys.executable).parent}:{env['PATH']}"}
    env |= {"MASTER_PORT": str(port), "GLOO_SOCKET_IFNAME": "lo"}

    def submit(updates):
        command = [REPO / "scripts" / "slurm.sbatch", *micro[1:], f"trainer.max_updates={updates}"]
        return subprocess.Popen(command, env=env, cwd=tmp_path)

    job = submit(100_000)
    wait_until(lambda: rows_of(tmp_path / "run"), job)
    job.send_signal(signal.SIGUSR1)
    assert finish(job).returncode == 75
    saved = checkpoint_of(tmp_path / "run")["update"]
    assert finish(submit(saved + 3)).returncode == 0
    assert (tmp_path / "scontrol.log").read_text() == "requeue 42\n"
    assert [row["update"] for row in rows_of(tmp_path / "run")] == list(range(1, saved + 4))


@pytest.fixture
def nodes():
    if os.geteuid():
        pytest.skip("network namespaces need root")
    with two_nodes() as prefixes:
        yield prefixes


@pytest.mark.optin
def test_two_nodes_train_one_is_killed_and_the_run_resumes(nodes, w2v, micro, tmp_path):
    arguments = [*micro, "trainer.max_updates=150", "trainer.save_every=10", "optim.lr=1e-4"]

    def node(number):
        command = [*nodes[number], sys.executable, "-m"]
        command += ["torch.distributed.run", "--nnodes=2", "--nproc-per-node=1", "--max-restarts=3"]
        command += ["--rdzv-backend=c10d", "--rdzv-endpoint=10.77.0.1:29400", "--rdzv-id=test"]
        command += [f"--rdzv-conf=is_host={int(number == 0)}"]
        command += [f"--local-addr=10.77.0.{number + 1}", "-m", "w2v", *arguments]
        env = {"GLOO_SOCKET_IFNAME": "wire", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
        return subprocess.Popen(command, env=os.environ | env)

    survivor, victim = node(0), node(1)
    wait_until(lambda: len(rows_of(tmp_path / "run")) > 35, survivor)
    for process in [victim, *psutil.Process(victim.pid).children(recursive=True)]:
        process.kill()
    victim.wait()
    assert [finish(process).returncode for process in (node(1), survivor)] == [0, 0]
    log = (tmp_path / "run" / "train.log").read_text()
    assert "Rank 1 died or froze in update" in log
    assert "Resuming after update" in log
    w2v(*arguments, "run_dir=alone")
    assert_same_run(tmp_path / "run", tmp_path / "alone", 10 * ROUNDING)
