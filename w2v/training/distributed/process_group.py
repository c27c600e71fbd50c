"""The ranks of a run, and every collective call they make.

Decisions travel over gloo on the host, where a dead peer is an immediate error even on a GPU
cluster. Gradients travel over NCCL where there are GPUs.
"""

import contextlib
import os
import re
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from w2v.data.workers import available_cores
from w2v.errors import W2VError
from w2v.training.distributed.watchdog import Watchdog
from w2v.utils.process import RankInfo

Result = TypeVar("Result")

# Waiting ranks are more patient than the watchdog, so the rank that is stuck speaks first.
EXTRA_PATIENCE = 10.0
_ROLL_CALL_SECONDS = 2.0  # for every live rank to notice the loss, and answer
_START_SECONDS = 300.0  # ranks may differ this much in how long they take to import torch
# These errors are this rank's own. A peer that is gone gives ncclRemoteError or a timeout.
_OWN_NCCL_FAULT = re.compile(r"nccl(System|UnhandledCuda|Internal)Error|ncclInvalid")


class PeerLost(Exception):
    """Another rank is gone or silent."""


def cores_of_rank(info: RankInfo) -> int:
    """The ranks of a machine share its cores, unless Slurm has given each rank its own."""
    given = os.environ.get("SLURM_CPUS_PER_TASK")
    if given and os.environ.get("SLURM_NTASKS") == str(info.size):
        return min(int(given), available_cores())
    return available_cores() // info.local_size


class ProcessGroup:
    def __init__(self, info: RankInfo, watchdog: Watchdog) -> None:
        self.info = info
        self.rank = info.rank
        self.size = info.size
        self.watchdog = watchdog
        self.is_main = info.rank == 0
        self._timeout = timedelta(seconds=watchdog.seconds + EXTRA_PATIENCE)
        self._store: dist.Store | None = None
        self._nccl: Any = None

    def connect(self) -> None:
        if self.size == 1:
            return
        patience = max(self._timeout, timedelta(seconds=_START_SECONDS))
        with self.waiting(patience.total_seconds()):
            store: dist.Store
            if self.info.meeting_file:
                store = dist.FileStore(self.info.meeting_file, self.size)
            else:
                store = next(dist.rendezvous("env://", timeout=patience))[0]
            store = _fresh_namespace(store, self.rank, self.size, patience)
            dist.init_process_group(
                "gloo", store=store, rank=self.rank, world_size=self.size, timeout=self._timeout
            )
            self._store = store

    def close(self) -> None:
        if self.size > 1:
            with self.waiting():
                dist.barrier()
                dist.destroy_process_group()

    def sum(self, values: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Add up arrays that have the same names and shapes on every rank, in one call."""
        if self.size == 1:
            return values
        flat = torch.from_numpy(np.concatenate([np.ravel(v) for v in values.values()], dtype=float))
        with self.waiting():
            dist.all_reduce(flat)
        return unpack(flat, values)

    def any(self, vote: bool) -> bool:
        """Whether it is true on any rank."""
        return bool(self.sum({"votes": np.array(vote)})["votes"])

    def gather(self, items: list[Any]) -> list[Any]:
        """Every rank's items, on every rank."""
        if self.size == 1:
            return items
        parts: list[Any] = [None] * self.size
        with self.waiting():
            dist.all_gather_object(parts, items)
        return [item for part in parts for item in part]

    def on_main(self, work: Callable[[], Result]) -> Result:
        """Run `work` on rank 0 and give everyone its small result.

        It may take hours. The others wait while rank 0 keeps saying that it is alive, and its own
        watchdog ends it if the work stops making progress.
        """
        if self.size == 1:
            return work()
        if not self.is_main:
            while not self._broadcast(False):
                pass
            return self._broadcast(None)
        done = threading.Event()

        def keep_others_waiting() -> None:
            while not done.wait(1.0):
                dist.broadcast_object_list([False])

        with ThreadPoolExecutor(1) as thread:
            thread.submit(keep_others_waiting)
            try:
                result = work()
            finally:
                done.set()
        self._broadcast(True)
        return self._broadcast(result)

    def gradient_channel(self, device: torch.device) -> Any:
        """torch's group for tensors on this device."""
        if device.type != "cuda":
            return dist.group.WORLD
        if not self._nccl:
            with self.waiting():
                self._nccl = dist.new_group(backend="nccl", timeout=self._timeout)
        return self._nccl

    def report_failure(self, report: str) -> bool:
        """Leave this rank's report for the others. True if it is the first on its machine."""
        with contextlib.suppress(RuntimeError):  # the store went down with its host
            if self._store:
                self._store.compare_set("report", "", report)
                return self._store.add(f"speaker/{socket.gethostname()}/{os.getppid()}", 1) == 1
        return True

    def roll_call(self) -> str | list[int]:
        """After losing a peer: the report it left, or else the ranks that do not answer."""
        with contextlib.suppress(RuntimeError):
            if self._store:
                self._store.set(f"present/{self.rank}", "yes")
                time.sleep(_ROLL_CALL_SECONDS)
                if self._store.check(["report"]):
                    return self._store.get("report").decode()
                return [r for r in range(self.size) if not self._store.check([f"present/{r}"])]
        return []

    def _broadcast(self, value: Any) -> Any:
        box = [value]
        with self.waiting():
            dist.broadcast_object_list(box)
        return box[0]

    @contextlib.contextmanager
    def waiting(self, seconds: float | None = None) -> Iterator[None]:
        """For a collective call: gives it a deadline, and says whose fault its failure is."""
        with self.watchdog.allowing((seconds or self._timeout.total_seconds()) + EXTRA_PATIENCE):
            try:
                yield
            except (torch.OutOfMemoryError, torch.AcceleratorError):
                raise
            except RuntimeError as error:
                # NCCL gives its cause on the last lines.
                message = " ".join(str(error).split("Exception raised from")[0].split())
                if _OWN_NCCL_FAULT.search(message):
                    raise W2VError(
                        f"NCCL failed on rank {self.rank}: {message} Check the size of /dev/shm "
                        "(in Docker, --ipc=host), NCCL_SOCKET_IFNAME, and that each rank has a GPU "
                        "of its own. NCCL_DEBUG=INFO says more."
                    ) from error
                raise PeerLost(message) from error


def unpack(flat: Tensor, like: dict[str, Any]) -> dict[str, np.ndarray]:
    """Cut a flat host tensor back into arrays shaped as those in `like`."""
    values = flat.numpy()
    arrays = {}
    start = 0
    for name, example in like.items():
        shape = getattr(example, "shape", ())
        size = int(np.prod(shape))
        arrays[name] = values[start : start + size].reshape(shape)
        start += size
    return arrays


def _fresh_namespace(store: dist.Store, rank: int, size: int, patience: timedelta) -> dist.Store:
    """Wait for all ranks, and agree on keys that no earlier attempt has used.

    torchrun may keep its store across restarts, where gloo would find dead ranks' addresses. Its
    restart count is no help, because nodes count separately. So each rank posts a new token, and
    believes only the answer that rank 0 addresses to that token.
    """
    token = uuid.uuid4().hex
    deadline = time.monotonic() + patience.total_seconds()
    store.set(f"w2v/token/{rank}", token)
    if rank:
        store.wait([f"w2v/answer/{token}"], patience)
        token = store.get(f"w2v/answer/{token}").decode()
        store.set(f"w2v/{token}/arrived/{rank}", "yes")
    arrivals = [f"w2v/{token}/arrived/{other}" for other in range(1, size)]
    while not store.check(arrivals):
        if time.monotonic() > deadline:
            raise RuntimeError(
                f"not all {size} ranks started within {patience.total_seconds():g} s"
            )
        if rank == 0:
            for key in (f"w2v/token/{other}" for other in range(1, size)):
                if store.check([key]):
                    store.set(f"w2v/answer/{store.get(key).decode()}", token)
        time.sleep(0.05)
    return dist.PrefixStore(f"w2v/{token}", store)
