import os
import signal
import time

import numpy as np
import psutil
import pytest

from tests.helpers import assert_all_gone, speech, write_audio
from w2v.data import scan
from w2v.data.utterance import Reject, kind_of
from w2v.data.workers import WorkerPool
from w2v.utils.process import heartbeat

pytestmark = pytest.mark.forks


@pytest.mark.parametrize(
    ("fault", "kind"), [(signal.SIGKILL, "crashes the reader"), (signal.SIGSTOP, "timed out")]
)
def test_a_lost_worker_is_replaced_and_only_a_second_failure_rejects(fault, kind, tmp_path):
    def work(job):
        name, failures = job
        with (tmp_path / name).open("a") as attempts:
            attempts.write("x")
        if (tmp_path / name).stat().st_size <= failures:
            os.kill(os.getpid(), fault)
        return name

    before = set(psutil.Process().children())
    with WorkerPool(work, 2, timeout=1) as pool:
        once, twice, never = (r for _, r in pool.map([("once", 1), ("twice", 2), ("never", 0)]))
    assert (once, kind_of(twice.reason), never) == ("once", kind, "never")
    assert_all_gone(set(psutil.Process().children()) - before)


def test_slow_work_that_makes_progress_does_not_time_out():
    def work(steps):
        for _ in range(steps):
            time.sleep(0.05)
            heartbeat()
        return steps

    with WorkerPool(work, 1, timeout=1) as pool:
        assert pool.submit(50).result() == 50


def test_a_bug_in_a_worker_is_raised_and_not_taken_for_a_bad_file():
    with WorkerPool(lambda job: 1 / job, 1, 10) as pool:
        with pytest.raises(RuntimeError, match="ZeroDivisionError"):
            pool.submit(0).result()
        assert not isinstance(pool.submit(1).result(), Reject)


def test_a_job_that_lacks_memory_is_rejected_and_its_worker_goes_on():
    with WorkerPool(lambda size: np.zeros(size, np.uint8), 1, 10) as pool:
        assert kind_of(pool.submit(1 << 60).result().reason) == "out of memory"
        assert len(pool.submit(20 << 20).result()) == 20 << 20


def test_a_header_that_hangs_costs_the_scan_only_that_file(tmp_path, monkeypatch):
    for name in "abc":
        write_audio(tmp_path / f"{name}.wav", speech(2000))
    read = scan.read_header
    monkeypatch.setattr(
        scan, "read_header", lambda p, _: time.sleep(99) if "b.wav" in p else read(p)
    )
    index = scan.scan(str(tmp_path), timeout=1)
    assert index.samples.tolist() == [2000, -1, 2000]
    assert kind_of(index[1].problem) == "timed out"
