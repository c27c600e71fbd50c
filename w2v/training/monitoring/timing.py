"""Time per phase of an update, measured without making the host wait for the device."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from w2v.training.monitoring.metrics import PHASES

logger = logging.getLogger(__name__)


class PhaseTimes:
    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self._seconds = dict.fromkeys(PHASES, 0.0)
        self._events: list[tuple[str, Any, Any]] = []

    @property
    def data_wait(self) -> float:
        return self._seconds["data_wait"]

    @contextlib.contextmanager
    def host(self, phase: str) -> Iterator[None]:
        start = time.perf_counter()
        with torch.profiler.record_function(phase):
            yield
        self._seconds[phase] += time.perf_counter() - start

    @contextlib.contextmanager
    def device(self, phase: str) -> Iterator[None]:
        if not self._on_gpu:
            with self.host(phase):
                yield
            return
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        with torch.profiler.record_function(phase):
            yield
        end.record()
        self._events.append((phase, start, end))

    def seconds(self) -> dict[str, float]:
        """Call it only once the device has finished the update."""
        for phase, start, end in self._events:
            self._seconds[phase] += start.elapsed_time(end) / 1000
        self._events.clear()
        return self._seconds


@contextlib.contextmanager
def profiler(path: Path | None) -> Iterator[Callable[[], None]]:
    """Yields what to call after each update. With a path, the third to fifth are traced."""
    if not path:
        yield lambda: None
        return

    def write(trace: torch.profiler.profile) -> None:
        trace.export_chrome_trace(str(path))
        logger.info(f"Wrote {path}; open it in Perfetto or chrome://tracing.")

    schedule = torch.profiler.schedule(wait=1, warmup=1, active=3, repeat=1)
    with torch.profiler.profile(schedule=schedule, on_trace_ready=write) as trace:
        yield trace.step
