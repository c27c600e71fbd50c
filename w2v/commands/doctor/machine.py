"""The software, the devices, the links between ranks, and the room that there is."""

import os
import shutil
import socket
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from w2v.training.distributed.process_group import ProcessGroup, cores_of_rank
from w2v.utils.devices import DTYPES, capability_of, first_card
from w2v.utils.log import counted, size
from w2v.utils.torch_private import cpu_has_bf16

SHARED_MEMORY = Path("/dev/shm")
_NCCL_BYTES_A_RANK = 2**27  # its buffers, where cards on one machine cannot reach each other
_REDUCED_VALUES = 2**23  # a little more than one bucket of gradients


@dataclass
class Finding:
    """One line of the doctor's report, with its figures for programs."""

    topic: str
    text: str
    figures: dict[str, Any] = field(default_factory=dict)
    problem: str | None = None  # with its fix


def software() -> list[Finding]:
    host = socket.gethostname()
    card = first_card()
    driver = f"NVIDIA {card[1]}" if card else "no NVIDIA driver answers"
    build = {"torch": str(torch.__version__), "cuda": torch.version.cuda}
    kernels = f"for CUDA {build['cuda']}" if build["cuda"] else "without CUDA"
    problem = None
    if torch.cuda.is_available():
        kernels += f" ({' '.join(torch.cuda.get_arch_list())})"
        try:
            kernels += f", cuDNN {torch.backends.cudnn.version()}"
        except RuntimeError as error:  # too new for the card, or another one is on the library path
            problem = " ".join(str(error).split())
    return [
        Finding("driver", f"{host}: {driver}", {"host": host, "driver": card and card[1]}),
        Finding("build", f"torch {build['torch']}, {kernels}", build, problem),
    ]


def precisions_of(device: torch.device) -> list[str]:
    """The precisions that the device has in hardware."""
    if capability := capability_of(device):
        return ["fp32", "fp16", "bf16"] if capability >= (8, 0) else ["fp32", "fp16"]
    return ["fp32", "bf16"] if cpu_has_bf16() else ["fp32"]


def describe_device(device: torch.device, group: ProcessGroup, chosen: str) -> Finding:
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        free, total = torch.cuda.mem_get_info(device)
        name = f"{card.name} (sm_{card.major}{card.minor}), {size(free)} of {size(total)} free"
    else:
        kind = torch.backends.cpu.get_cpu_capability()
        name = f"the CPU ({kind}), on {counted(torch.get_num_threads(), 'thread')}"
    rates = {p: product_rate(device, p) for p in dict.fromkeys([*precisions_of(device), chosen])}
    listed = ", ".join(f"{precision} {rate / 1e12:.3g}" for precision, rate in rates.items())
    cores = cores_of_rank(group.info)
    crowded = "This machine has more ranks than cores. Lower trainer.devices, or ask for more."
    return Finding(
        "device",
        f"rank {group.rank}: {name}, {counted(cores, 'core')}; TFLOP/s in {listed}; it trains in "
        f"{chosen}",
        {"rank": group.rank, "name": name, "flops": rates, "precision": chosen},
        None if cores else crowded,
    )


def product_rate(device: torch.device, precision: str) -> float:
    """FLOP/s of a large square product."""
    is_emulated = precision not in precisions_of(device)
    side = 8192 if device.type == "cuda" else 128 if is_emulated else 1024
    x = torch.randn(side, side, device=device, dtype=DTYPES[precision])
    out = torch.empty_like(x)
    return 2 * side**3 / _seconds(lambda: torch.mm(x, x, out=out))


def reduction(device: torch.device, group: ProcessGroup) -> Finding:
    backend = "NCCL" if device.type == "cuda" else "gloo"
    if group.size == 1:
        return Finding("backend", f"one rank. To try {backend}, give trainer.devices=2 or more")
    channel = group.gradient_channel(device)
    values = torch.empty(_REDUCED_VALUES, device=device)

    def reduce() -> torch.Tensor:
        dist.all_reduce(values.fill_(group.rank + 1), group=channel)
        return values

    with group.waiting():
        seconds = max(group.gather([_seconds(reduce)]))
    finding = Finding(
        "backend",
        f"{backend} sums {size(values.nbytes)} over {group.size} ranks in {1000 * seconds:.1f} ms, "
        f"which is {values.nbytes / seconds / 1e9:.2f} GB of gradients a second",
        {"backend": backend, "ranks": group.size, "bytes": values.nbytes, "seconds": seconds},
    )
    if (values != sum(range(1, group.size + 1))).any():
        finding.text += f", but rank {group.rank} gets wrong sums"
        finding.problem = (
            f"{backend} gives wrong sums. Try NCCL_P2P_DISABLE=1, and have the machine's links "
            "between its cards checked."
        )
    return finding


def shared_memory(device: torch.device, group: ProcessGroup) -> Finding:
    free = shutil.disk_usage(SHARED_MEMORY).free if SHARED_MEMORY.is_dir() else 0
    host = socket.gethostname()
    finding = Finding("/dev/shm", f"{host}: {size(free)} free", {"host": host, "free": free})
    ranks = group.info.local_size
    if device.type == "cuda" and ranks > 1 and free < ranks * _NCCL_BYTES_A_RANK:
        finding.problem = (
            f"{SHARED_MEMORY} on {host} is too small for NCCL with {ranks} ranks. Make it "
            f"{size(ranks * _NCCL_BYTES_A_RANK)} or more: in Docker, --ipc=host or --shm-size=1g."
        )
    return finding


def nearest_folder(path: Path) -> Path:
    """The nearest folder above `path` that exists, and so is on the same file system."""
    return next(p for p in (path.absolute(), *path.absolute().parents) if os.path.isdir(p))


def _seconds(work: Callable[[], torch.Tensor]) -> float:
    seconds = []
    for _ in range(5):
        started = time.perf_counter()
        float(work().flatten()[0])  # reading a value waits for a GPU
        seconds.append(time.perf_counter() - started)
    return statistics.median(seconds)
