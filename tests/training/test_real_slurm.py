"""scripts/slurm.sbatch on a one-node Slurm, which the test starts on the loopback address."""

import contextlib
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.helpers import REPO, checkpoint_of, rows_of, wait_until

pytestmark = pytest.mark.optin
CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
AuthInfo=socket={folder}/munge.socket
SlurmUser=root
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SlurmdParameters=config_overrides
MpiDefault=none
MailProg=/bin/true
ReturnToService=2
NodeName=localhost NodeAddr=127.0.0.1 CPUs=2
PartitionName=all Nodes=localhost Default=YES
"""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def slurm(*command):
    return subprocess.run(list(map(str, command)), capture_output=True, text=True).stdout.strip()


@pytest.fixture
def submit(monkeypatch, tmp_path):
    if os.geteuid() or not all(map(shutil.which, ["slurmctld", "slurmd", "munged"])):
        pytest.skip("needs root, and Debian's slurm-wlm and munge")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    script = (REPO / "scripts" / "slurm.sbatch").read_text()
    Path("job.sbatch").write_text(script.replace("#SBATCH --gpus-per-node=8\n", ""))

    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))  # a socket's is short
        host = socket.gethostname().partition(".")[0]
        ports = free_port(), free_port()
        (folder / "slurm.conf").write_text(CONFIG.format(host=host, ports=ports, folder=folder))
        monkeypatch.setenv("SLURM_CONF", f"{folder}/slurm.conf")
        subprocess.run(["mungekey", "--create", f"--keyfile={folder}/munge.key"], check=True)
        files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed")]
        munged = ["munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files]
        for command in munged, ["slurmctld", "-D"], ["slurmd", "-D", "-N", "localhost"]:
            daemon = stack.enter_context(subprocess.Popen(command))
            stack.callback(daemon.terminate)
            wait_until((folder / "munge.socket").exists, daemon)
        wait_until(lambda: slurm("sinfo", "-ho", "%t") == "idle", daemon, seconds=60)
        stack.callback(slurm, "scancel", "--me")
        shape = "--ntasks-per-node=2", "--cpus-per-task=1"
        yield lambda *given: slurm("sbatch", "--parsable", *shape, "job.sbatch", *given)


def state_of(job):
    return slurm("squeue", "--states=all", "-j", job, "-ho", "%T")


def output_of(job):
    wait_until(lambda: state_of(job) in ("COMPLETED", "FAILED"))
    return Path(f"slurm-{job}.out").read_text()


def test_a_job_is_requeued_on_its_signal_and_resumes(submit, micro, tmp_path):
    job = submit(*micro[1:], "trainer.max_updates=400")
    wait_until(lambda: rows_of(tmp_path / "run"))
    slurm("scancel", "--batch", "--signal=USR1", job)  # as Slurm sends it before the time limit
    wait_until(lambda: state_of(job) == "PENDING")
    saved = checkpoint_of(tmp_path / "run")["update"]
    slurm("scontrol", "update", f"JobId={job}", "StartTime=now")  # not in two minutes
    out = output_of(job)
    assert state_of(job) == "COMPLETED", out
    assert "2 ranks" in out and f"Resuming after update {saved}." in out
    assert [row["update"] for row in rows_of(tmp_path / "run")] == list(range(1, 401))


def test_the_doctor_runs_as_a_job_and_a_mistake_fails_one(submit, micro):
    out = output_of(submit("doctor", *micro[1:], "trial_seconds=1"))
    assert "over 2 ranks" in out and "Nothing is wrong" in out
    job = submit(*micro[1:], "trainer.device=cuda", "trainer.devices=3")
    assert "disagrees with the 2 ranks" in output_of(job)
    assert state_of(job) == "FAILED"
