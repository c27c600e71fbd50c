"""Knows what this rank is doing, and ends it with a stack when it stops making progress."""

import contextlib
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator

from w2v.utils.log import list_files
from w2v.utils.process import on_heartbeat

_START_UP_SECONDS = 120.0  # start-up gets at least this, as slow imports show no progress


class Watchdog:
    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self._doing = "start-up"
        self._files_of: Callable[[int], list[str]] = lambda rank: []
        self._allowed = max(seconds, _START_UP_SECONDS)
        self._last_progress = time.monotonic()

    def begin(self, doing: str, files_of: Callable[[int], list[str]] = lambda rank: []) -> None:
        """`files_of` lists a rank's files from the plan, so it works for a dead rank too."""
        self._doing = doing
        self._files_of = files_of
        self._allowed = self.seconds
        self.feed()

    def feed(self) -> None:
        self._last_progress = time.monotonic()

    def describe(self, rank: int, what: str) -> str:
        sentence = f"Rank {rank} {what} in {self._doing}."
        files = self._files_of(rank)
        return f"{sentence} Its files: {list_files(files)}" if files else sentence

    @contextlib.contextmanager
    def allowing(self, seconds: float) -> Iterator[None]:
        self.feed()
        before = self._allowed
        self._allowed = seconds
        try:
            yield
        finally:
            self.feed()
            self._allowed = before

    @contextlib.contextmanager
    def watching(self, rank: int, on_stall: Callable[[str], None]) -> Iterator[None]:
        """Call `on_stall` with a report, from another thread, if the calling thread gets stuck."""
        finished = threading.Event()
        watched = threading.get_ident()

        def watch() -> None:
            checked = time.monotonic()
            while not finished.wait(0.25):
                if time.monotonic() - checked > 5:  # the whole process was suspended, not stuck
                    self.feed()
                checked = time.monotonic()
                if checked - self._last_progress > self._allowed:
                    stack = "".join(traceback.format_stack(sys._current_frames()[watched]))
                    what = f"stalled for {self._allowed:g} s (trainer.stall_seconds)"
                    on_stall(f"{self.describe(rank, what)}\nIt is stuck here:\n{stack}")
                    self.feed()

        thread = threading.Thread(target=watch, daemon=True)
        thread.start()
        try:
            with on_heartbeat(self.feed):
                yield
        finally:
            finished.set()
            thread.join(1.0)
