"""What goes wrong on the first day on a GPU cluster, with stand-ins for its tools."""

import contextlib
import os
import signal
import subprocess
import sys

import pytest
import torch

from tests.helpers import finish, rows_of, start, wait_until
from w2v.api import resolve
from w2v.errors import W2VError
from w2v.ops.backend import tuned_for
from w2v.training.config import TrainerConfig
from w2v.training.distributed import process_group
from w2v.training.distributed.process_group import PeerLost, ProcessGroup
from w2v.training.distributed.watchdog import Watchdog
from w2v.utils import locks
from w2v.utils.devices import is_out_of_memory, pick_device
from w2v.utils.process import RankInfo

HOLD = """
import fcntl, sys
file = open(sys.argv[1], "w")
fcntl.lockf(file, fcntl.LOCK_EX)
print(sys.argv[2], file=file, flush=True)
print(flush=True)
sys.stdin.read()
"""


@pytest.mark.parametrize(
    ("machine", "driver", "build", "fix"),
    [
        ("x86_64", "535.104.05", "13.0", "pip install --force-reinstall torch==2.9.1"),
        ("x86_64", "580.65.06", None, "without CUDA.*pip install"),
        ("x86_64", "470.82.01", "12.8", "Update the driver to 525"),
        ("aarch64", "535.104.05", "13.0", "torch==2.9.1.*PyTorch's own index for CUDA 12"),
    ],
)
def test_a_gpu_that_torch_cannot_use_is_never_a_run_on_the_cpu(
    tmp_path, monkeypatch, machine, driver, build, fix
):
    monkeypatch.setattr("platform.machine", lambda: machine)
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho 'NVIDIA A100-SXM4-40GB, {driver}'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", build)
    with pytest.raises(W2VError, match=f"A100-SXM4-40GB, driver {driver}.*{fix}"):
        pick_device("auto")
    assert pick_device("cpu").type == "cpu"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert pick_device("auto").type == "cpu"


def test_nccls_own_error_keeps_its_cause(monkeypatch):
    def fail(message):
        def raising(*_):
            raise RuntimeError(message)

        monkeypatch.setattr(torch.distributed, "all_reduce", raising)
        ProcessGroup(RankInfo(1, 2), Watchdog(60)).sum({"count": torch.ones(1).numpy()})

    with pytest.raises(W2VError, match=r"rank 1: .* Last error: .*/dev/shm/nccl-1 .* --ipc=host"):
        fail("NCCL error\nncclSystemError: failed.\nLast error:\nNo room in /dev/shm/nccl-1")
    with pytest.raises(PeerLost, match="remote process exited"):
        fail("NCCL error\nncclRemoteError: failed.\nLast error:\nremote process exited")


def test_cudnn_neither_attends_nor_searches_for_a_probe(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device", lambda _: contextlib.nullcontext())
    gpu = torch.device("cuda")
    with tuned_for(gpu, training=True):
        assert torch.backends.cudnn.benchmark and not torch.backends.cuda.cudnn_sdp_enabled()
        with tuned_for(gpu):
            assert not torch.backends.cudnn.benchmark
    assert torch.backends.cuda.cudnn_sdp_enabled()


def test_a_slurm_task_that_sees_one_gpu_takes_it(monkeypatch):
    card = {"is_available": True, "device_count": 1, "get_device_name": "A100"}
    card |= {"get_device_capability": (8, 0), "get_arch_list": ["sm_80"]}
    for name, answer in card.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    with pytest.raises(W2VError, match="needs GPU number 4"):
        pick_device("cuda", 3)
    monkeypatch.setenv("SLURM_GPUS_PER_TASK", "1")
    monkeypatch.setenv("SLURM_LOCALID", "3")
    assert pick_device("cuda", 3) == torch.device("cuda", 0)


@pytest.mark.parametrize(
    ("settings", "seconds"),
    [
        ({"model": "conformer_large"}, [100, 1000]),
        ({"model": "wav2vec2_large"}, [40, 1000]),
        ({"trainer": "low_memory"}, [20, 20]),
    ],
)
def test_a_gpu_tries_its_whole_share_in_one_pass(settings, seconds):
    config = TrainerConfig(**resolve("train", {"data": "demo"} | settings).values["trainer"])
    sizes = [config.micro_batch_samples(torch.device(kind)) for kind in ("cpu", "cuda")]
    assert sizes == [16_000 * own for own in seconds]


def test_cudnns_failed_search_counts_as_a_lack_of_memory():
    assert is_out_of_memory(RuntimeError("FIND was unable to find an engine to execute this"))


def test_a_slurm_task_does_not_share_its_own_cores(monkeypatch):
    monkeypatch.setattr(process_group, "available_cores", lambda: 7)
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "7")
    monkeypatch.setenv("SLURM_NTASKS", "16")
    assert process_group.cores_of_rank(RankInfo(3, 16, 3, 8)) == 7
    monkeypatch.setenv("SLURM_NTASKS", "2")  # a torchrun on each node
    assert process_group.cores_of_rank(RankInfo(3, 4, 1, 2)) == 3


def test_a_failed_nodes_lock_is_waited_for_or_taken_over(tmp_path, monkeypatch):
    lock = tmp_path / ".lock"
    command = [sys.executable, "-c", HOLD, lock, "process 1 on node7, Slurm job 42 attempt 0"]
    monkeypatch.setattr(locks, "_WAIT_FOR_OTHER_HOST", 0.3)
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        monkeypatch.setenv("SLURM_JOB_ID", "43")
        with pytest.raises(W2VError, match=f"has failed, delete {lock}"):
            locks.locked(lock, tmp_path).__enter__()
        monkeypatch.setenv("SLURM_JOB_ID", "42")
        with locks.locked(lock, tmp_path):
            assert lock.read_text().endswith("job 42 attempt 1")


def test_a_run_keeps_its_folder_while_it_beats_and_gives_way_after_a_silence(
    micro, tmp_path, monkeypatch
):
    folder = tmp_path / "run"
    quick = "import w2v.utils.locks as l, w2v.cli.main as m; l._BEAT_SECONDS = 0.05; m.main()"
    holder = start(*micro, "trainer.max_updates=100000", program=["-c", quick], forked=True)
    monkeypatch.setattr(locks.socket, "gethostname", lambda: "another-node")
    monkeypatch.setattr(locks, "_DEAD_AFTER_SECONDS", 2)
    monkeypatch.setattr(locks, "_WAIT_FOR_OTHER_HOST", 3)
    try:
        wait_until(lambda: rows_of(folder), holder)
        with pytest.raises(W2VError, match="in use by another"):
            locks.locked(folder / ".lock", folder).__enter__()
        holder.send_signal(signal.SIGSTOP)
        with locks.locked(folder / ".lock", folder):
            holder.send_signal(signal.SIGCONT)
            assert "another machine has taken over" in finish(holder).stderr
            assert (folder / ".lock").exists()
    finally:
        holder.kill()
