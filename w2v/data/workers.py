"""Worker processes that are replaced when they die or hang, which torch's DataLoader cannot do.

Each worker is driven by a thread of its own, so results arrive while the main thread computes.
"""

import contextlib
import gc
import itertools
import mmap
import os
import pickle
import signal
import socket
import threading
import time
import traceback
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Generic, NoReturn, TypeVar

import numpy as np
import torch

from w2v.data.utterance import OUT_OF_MEMORY, Reject
from w2v.errors import W2VError
from w2v.utils.devices import is_out_of_memory
from w2v.utils.process import heartbeat, on_heartbeat

Job = TypeVar("Job")
Result = TypeVar("Result")

TIMED_OUT = "timed out"
_SHARED_BYTES = 8 << 20  # of a call's arrays; any more go through the socket, which is slower
_forking = threading.Lock()  # a worker forked meanwhile would keep its sibling's socket open


def available_cores() -> int:
    return len(os.sched_getaffinity(0))


class WorkerPool(Generic[Job, Result]):
    """Runs `work` on jobs. One whose worker fails twice, or lacks the memory, gives a Reject.

    Any other exception is raised.
    """

    def __init__(self, work: Callable[[Job], Result], workers: int, timeout: float) -> None:
        self._work = work
        self._workers = [_Worker(work, timeout) for _ in range(workers)]
        self._idle = list(self._workers)
        self._freed = threading.Condition()
        for worker in self._workers:
            worker.start()
        self._threads = ThreadPoolExecutor(max(1, workers), thread_name_prefix="w2v-loader")

    def submit(self, job: Job) -> "Future[Result | Reject]":
        return self._threads.submit(lambda: self._run([job], None)[0])

    def submit_all(self, jobs: list[Job], lane: int | None) -> "Future[list[Result | Reject]]":
        """One worker does them all, without a pause between two.

        Jobs of one `lane` go to the same worker, which may hold what they share.
        """
        return self._threads.submit(self._run, jobs, lane)

    def map(self, jobs: Iterable[Job]) -> Iterator[tuple[Job, Result | Reject]]:
        """Each job with its result, in order, with only a few in flight."""
        pending: deque[tuple[Job, Future[Result | Reject]]] = deque()
        for job in jobs:
            pending.append((job, self.submit(job)))
            if len(pending) > 2 * len(self._workers):
                done, result = pending.popleft()
                yield done, result.result()
        for done, result in pending:
            yield done, result.result()

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for worker in self._workers:
            worker.retire()
        self._threads.shutdown()
        for worker in self._workers:
            worker.stop()

    def __enter__(self) -> "WorkerPool[Job, Result]":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run(self, jobs: list[Job], lane: int | None) -> list[Result | Reject]:
        if not self._workers:
            return list(map(self._work, jobs))
        able = self._workers if lane is None else [self._workers[lane % len(self._workers)]]
        with self._freed:
            worker = self._freed.wait_for(lambda: next((w for w in self._idle if w in able), None))
            assert worker
            self._idle.remove(worker)
        results: list[Any] = []
        try:
            while len(results) < len(jobs):
                results += worker.call(jobs[len(results) :])
                if isinstance(results[-1], _Lost):
                    (again,) = worker.call([jobs[len(results) - 1]])
                    results[-1] = Reject(again.reason) if isinstance(again, _Lost) else again
        finally:
            with self._freed:
                self._idle.append(worker)
                self._freed.notify_all()
        for result in results:
            if isinstance(result, Exception):
                raise result
        return results


@dataclass
class _Lost:
    reason: str


class _StillWorking:
    """Sent by a worker during a long job, to restart the timeout."""


class _Worker:
    def __init__(self, work: Callable[[Any], Any], timeout: float) -> None:
        self.work = work
        self.timeout = timeout
        self.pid = 0
        self.retired = False

    def start(self) -> None:
        with _forking, warnings.catch_warnings():
            if self.retired:
                raise ConnectionAbortedError
            # Python warns of forking beside threads. A worker stuck on their locks times out.
            warnings.simplefilter("ignore", DeprecationWarning)
            self.socket, childs_end = socket.socketpair()
            self.shared = mmap.mmap(-1, _SHARED_BYTES)  # new, as a stuck worker may still write
            parent = os.getpid()
            self.pid = os.fork()
            if not self.pid:
                self._serve(childs_end, parent)
            childs_end.close()
        self.socket.settimeout(self.timeout)
        self.replies = self.socket.makefile("rb")

    def call(self, jobs: list[Any]) -> list[Any]:
        """The jobs' results. If the worker fails, these end with a `_Lost` for the job in hand."""
        results: list[Any] = []
        try:
            if not self.pid:
                self.start()
            self.socket.sendall(pickle.dumps(jobs))
            while len(results) < len(jobs):
                reply = pickle.load(self.replies)  # written by our own child
                heartbeat()
                if not isinstance(reply, _StillWorking):
                    results.append(self._unpacked(*reply))
            return results
        except TimeoutError:
            reason = f"{TIMED_OUT}: reading made no progress for {self.timeout:g} s, twice"
        except (ConnectionError, EOFError, pickle.UnpicklingError):
            reason = "crashes the reader: a worker died twice on it"
        heartbeat()
        self.stop()
        return [*results, _Lost(reason)]

    def retire(self) -> None:
        """End the job in hand, and start no other. Another thread calls this."""
        with _forking:
            self.retired = True
            if self.pid:
                with contextlib.suppress(OSError):
                    self.socket.shutdown(socket.SHUT_RDWR)

    def stop(self) -> None:
        pid = self.pid
        self.pid = 0
        if not pid:
            return
        for kill in (os.killpg, os.kill):  # the group holds whatever a task's `prepare` started
            with contextlib.suppress(OSError):
                kill(pid, signal.SIGKILL)
        self.replies.close()
        self.socket.close()
        # A process blocked on a dead file server outlives SIGKILL, so wait only briefly.
        deadline = time.monotonic() + 1
        with contextlib.suppress(ChildProcessError):
            while not os.waitpid(pid, os.WNOHANG)[0] and time.monotonic() < deadline:
                time.sleep(0.002)

    def _serve(self, connection: socket.socket, parent: int) -> NoReturn:
        try:
            _forking.release()  # its copy of the lock, so that it can have workers of its own
            os.setpgid(0, 0)
            # Schedulers signal every process of a job. The rank decides when its workers end.
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP):
                signal.signal(number, signal.SIG_IGN)
            gc.freeze()  # collecting would copy the parent's pages, and free its CUDA tensors
            torch.set_num_threads(1)
            watch_parent(parent, lambda: os.killpg(0, signal.SIGKILL))
            jobs = connection.makefile("rb")
            replies = connection.makefile("wb")
            last_sent = time.monotonic()

            def keep_alive() -> None:
                nonlocal last_sent
                if time.monotonic() - last_sent > self.timeout / 4:
                    connection.sendall(pickle.dumps(_StillWorking()))
                    last_sent = time.monotonic()

            with on_heartbeat(keep_alive):
                while True:
                    ends = [0]
                    for job in pickle.load(jobs):
                        pickled, ends = self._reply_to(job, ends[-1])
                        pickle.dump((pickled, ends), replies, 5)
                        replies.flush()
        finally:
            os._exit(0)

    def _packed(self, reply: Any, start: int) -> tuple[bytes, list[int]]:
        """The reply's pickle, and where its arrays end in the shared memory, from `start` on."""
        ends = [start]

        def is_left_in(buffer: pickle.PickleBuffer) -> bool:
            data = buffer.raw()
            fits = ends[-1] + len(data) <= _SHARED_BYTES
            if fits:
                ends.append(ends[-1] + len(data))
                self.shared[ends[-2] : ends[-1]] = data
            return not fits

        return pickle.dumps(reply, 5, buffer_callback=is_left_in), ends

    def _unpacked(self, pickled: bytes, ends: list[int]) -> Any:
        shared = np.frombuffer(self.shared, np.uint8)
        arrays = [shared[start:end].copy() for start, end in itertools.pairwise(ends)]
        return pickle.loads(pickled, buffers=arrays)

    def _reply_to(self, job: Any, start: int) -> tuple[bytes, list[int]]:
        reply: Exception | Reject
        try:
            return self._packed(self.work(job), start)
        except W2VError as error:
            reply = error
        except Exception as error:
            if is_out_of_memory(error):
                reply = Reject(OUT_OF_MEMORY)
            else:
                reply = RuntimeError(f"A loader worker raised:\n{traceback.format_exc()}")
        return self._packed(reply, start)


def watch_parent(parent: int, on_death: Callable[[], None]) -> None:
    """Call `on_death` from a thread soon after process `parent` is gone, even by kill -9."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        on_death()

    threading.Thread(target=watch, daemon=True).start()
