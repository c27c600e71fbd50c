"""Choosing the device and the precision, and the memory that the machine has."""

import contextlib
import errno
import os
import platform
import re
import resource
import subprocess
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from w2v.errors import W2VError, require
from w2v.utils.torch_private import cpu_has_bf16

DEVICES = ("auto", "cpu", "cuda")
DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
_CUDA_12_BUILD = "torch==2.9.1 torchaudio==2.9.1"
_DRIVER_FOR_CUDA = {"12": 525, "13": 580}  # the oldest driver for each major version of CUDA
_PROC = Path("/proc")
_CGROUPS = Path("/sys/fs/cgroup")


def pick_device(wanted: str = "auto", index: int = 0) -> torch.device:
    if wanted == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        _refuse_unusable_gpu()
        if wanted == "auto":
            return torch.device("cpu")
    count = torch.cuda.device_count()
    if count == 1 and "SLURM_GPUS_PER_TASK" in os.environ:  # each task sees only its own
        index = 0 if os.environ.get("SLURM_LOCALID") == str(index) else index
    require(
        index < count,
        f"This needs GPU number {index + 1}, and torch {torch.__version__} sees {count}. "
        "Ask for fewer, check CUDA_VISIBLE_DEVICES and the driver, or set the device to cpu.",
    )
    name = torch.cuda.get_device_name(index)
    capability = torch.cuda.get_device_capability(index)
    check_architecture(name, capability, torch.cuda.get_arch_list())
    return torch.device("cuda", index)


def first_card() -> tuple[str, str] | None:
    """The GPU's name and its driver's version, or None if nvidia-smi lists no GPU for this job."""
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    try:
        listed = subprocess.run(query, capture_output=True, text=True, timeout=30, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    line = re.match(r"(.*), (\d+[\d.]*)$", listed.stdout, re.M)
    return (line[1], line[2]) if line else None


def _refuse_unusable_gpu() -> None:
    """torch only warns of an old driver, and a week's job would then hold its GPUs idle."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") or not (card := first_card()):
        return
    name, driver = card
    generation = int(driver.partition(".")[0])
    build = torch.version.cuda
    if generation < _DRIVER_FOR_CUDA["12"]:
        fix = f"Update the driver to {_DRIVER_FOR_CUDA['12']} or later"
    elif not build or generation < _DRIVER_FOR_CUDA.get(build.partition(".")[0], 0):
        fix = _cuda_12_advice("Run: pip install --force-reinstall")
    else:
        fix = "Check CUDA_VISIBLE_DEVICES, and that nvidia-smi shows the card as healthy"
    raise W2VError(
        f"This machine has a GPU ({name}, driver {driver}), but torch {torch.__version__}, built "
        f"{f'for CUDA {build}' if build else 'without CUDA'}, cannot use it. To work on the CPU, "
        f"set the device to cpu. {fix}"
    )


def _cuda_12_advice(command: str) -> str:
    if platform.machine() != "aarch64":
        return f"{command} {_CUDA_12_BUILD}"
    return (
        f"On Arm, PyPI has no torch for CUDA 12, so install {_CUDA_12_BUILD} from PyTorch's own "
        f"index for CUDA 12.8 (cu128). With driver {_DRIVER_FOR_CUDA['13']} or later and a card "
        "newer than a V100, PyPI's current torch works too."
    )


def check_architecture(name: str, capability: tuple[int, int], built_for: list[str]) -> None:
    """A kernel runs on later cards of its generation, and PTX (`compute_`) on any later card."""
    card = 10 * capability[0] + capability[1]
    builds = [build.rstrip("af").partition("_")[::2] for build in built_for]
    builds = [(kind, number) for kind, number in builds if number.isdigit()]  # ROCm has none
    runs = any(
        int(number) <= card and (kind == "compute" or int(number) // 10 == capability[0])
        for kind, number in builds
    )
    install = "Install a build that has them: pip install"
    fix = _cuda_12_advice(install) if card < 75 else f"{install} --upgrade torch torchaudio"
    require(
        runs or not builds,
        f"torch {torch.__version__} has no kernels for the {name} (sm_{card}); it was built for "
        f"{', '.join(built_for)}. {fix}",
    )


def pick_precision(wanted: str, capability: tuple[int, int] | None) -> str:
    """`capability` is None on a CPU. torch's own bf16 check would pass a V100, by emulation."""
    if wanted == "fast":
        wanted = "bf16" if capability is None and cpu_has_bf16() else "auto"
    if capability is None:
        return "fp32" if wanted == "auto" else wanted
    require(
        wanted != "bf16" or capability >= (8, 0),
        "This GPU has no bf16, which needs an A100 or newer. Use the precision fp16 or auto.",
    )
    if wanted == "auto":
        return "bf16" if capability >= (8, 0) else "fp16"
    return wanted


def capability_of(device: torch.device) -> tuple[int, int] | None:
    return torch.cuda.get_device_capability(device) if device.type == "cuda" else None


def autocast(device: torch.device, precision: str) -> torch.autocast:
    half = precision != "fp32"
    return torch.autocast(device.type, DTYPES[precision] if half else None, enabled=half)


def full_precision(x: torch.Tensor) -> torch.autocast:
    """Turns autocast off on x's device."""
    return torch.autocast("cuda" if x.is_cuda else "cpu", enabled=False)


def as_product_input(x: torch.Tensor) -> torch.Tensor:
    """x in the dtype that autocast gives a product, so that several products share one cast."""
    kind = "cuda" if x.is_cuda else "cpu"
    is_cast = torch.is_autocast_enabled(kind) and x.dtype == torch.float32
    return x.to(torch.get_autocast_dtype(kind)) if is_cast else x


def is_out_of_memory(error: BaseException) -> bool:
    """cuDNN, cuBLAS and the CPU allocator report it as plain RuntimeErrors."""
    signs = (
        "out of memory",
        "can't allocate memory",
        "ALLOC_FAILED",
        "ALLOCATION_FAILED",
        "was unable to find an engine",  # cuDNN's search swallows the lack of memory
        "std::bad_alloc",
        "can't start new thread",  # there is no room for its stack
    )
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or (
        isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)
    )


@contextlib.contextmanager
def enough_memory(inputs: Callable[[], str], advice: str = "Give less at a time") -> Iterator[None]:
    """Turns a lack of memory into a refusal that names the `inputs` that needed it."""
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        traceback.clear_frames(error.__traceback__)  # they hold what filled the memory
        cause = f"{type(error).__name__}: {error}".splitlines()[0].strip(": ")
        raise W2VError(
            f"There is too little memory for {inputs()}. {advice}, or allow the job more memory. "
            f"({cause})"
        ) from error


def peak_memory_gib(device: torch.device) -> float:
    """Each call resets a GPU's peak, which would otherwise always be cuDNN's trials at start-up."""
    if device.type == "cuda":
        peak = torch.cuda.max_memory_allocated(device)
        torch.cuda.reset_peak_memory_stats(device)
        return peak / 2**30
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20  # Linux counts KiB


def host_bytes() -> int:
    """With swap, and within a container's or a Slurm job's limit."""
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    swap = 0
    with contextlib.suppress(OSError):  # a sandbox may hide /proc
        listed = re.findall(r"^SwapTotal: +(\d+) kB", (_PROC / "meminfo").read_text(), re.M)
        swap = 1024 * sum(map(int, listed))
    return min([memory, *_cgroup_limits()]) + swap


def _cgroup_limits() -> list[int]:
    """The memory limits of this process's control group and its parents, in cgroup v1 or v2."""
    limits = []
    with contextlib.suppress(OSError):
        for line in (_PROC / "self/cgroup").read_text().splitlines():
            _, controller, name = line.split(":", 2)
            if controller not in ("", "memory"):
                continue
            group = Path(name.lstrip("/"))
            file = "memory.limit_in_bytes" if controller else "memory.max"
            for folder in (group, *group.parents):
                with contextlib.suppress(OSError, ValueError):  # no such file, or it says "max"
                    limits.append(int((_CGROUPS / controller / folder / file).read_text()))
    return limits
