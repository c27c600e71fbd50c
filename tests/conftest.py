import ctypes
import faulthandler
import fcntl
import functools
import gc
import os
import shutil
import signal
import sys
from unittest import mock

import pytest
import torch

from tests.helpers import FINETUNE, MICRO, run, write_corpus, write_spoken
from w2v.cli.main import main
from w2v.data.workers import WorkerPool
from w2v.evaluation import ctc_probe
from w2v.recipes import layer_search
from w2v.utils.log import console_log

# One thread everywhere: results are then bit-equal between processes, and two tests fit two cores.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)


def pytest_configure(config):
    config.addinivalue_line("markers", "starts_first: so long that it should not start last")
    config.addinivalue_line("markers", "forks: its pools have real worker processes")


def pytest_collection_modifyitems(config, items):
    items.sort(key=lambda item: not item.get_closest_marker("starts_first"))
    has_device = torch.cuda.is_available() or os.environ.get("W2V_CPU_FOR_CUDA")
    for item in items:
        if "cuda" in item.keywords and not has_device:
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))
        if "optin" in item.keywords and "optin" not in config.getoption("markexpr"):
            item.add_marker(pytest.mark.skip(reason="opt-in: run with -m optin"))


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    os.environ["W2V_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session", autouse=True)
def _quick_collections():
    """What exists once the tests are collected is mostly modules, which the collector can skip."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(10_000)


@pytest.fixture(autouse=True)
def _readers(request, monkeypatch):
    """Forking this large process takes longer than most commands do, so pools get no workers.

    They have them in tests that are marked `forks`, and in the processes of `run` and `start`.
    """
    start_pool = WorkerPool.__init__

    def without_workers(pool, work, workers, timeout):
        start_pool(pool, work, 0, timeout)

    if request.node.get_closest_marker("forks"):
        getattr(ctypes.CDLL(None), "malloc_trim", int)(0)  # only glibc has it
    else:
        monkeypatch.setattr(WorkerPool, "__init__", without_workers)


@pytest.fixture(autouse=True)
def _printed_log():
    with console_log(always=True):
        yield


@pytest.fixture(scope="session")
def made_once(tmp_path_factory):
    """`made_once(name, fill)` is a folder that `fill(folder)` fills once, for all test workers."""
    base = tmp_path_factory.getbasetemp()
    shared = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base

    def folder_named(name, fill):
        folder = shared / name
        with open(shared / f"{name}.lock", "a+") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            lock.seek(0)
            if lock.read() != "filled":
                shutil.rmtree(folder, ignore_errors=True)
                folder.mkdir()
                fill(folder)
                lock.write("filled")
        return folder

    return folder_named


@pytest.fixture(scope="session")
def corpus(made_once):
    """Twelve generated utterances, some shorter than a crop and some longer. Do not change it."""
    return made_once("corpus", lambda folder: write_corpus(folder, range(3000, 27000, 2000)))


@pytest.fixture(scope="session")
def trained(corpus, made_once):
    """A finished run of 12 updates on one rank. Do not change it."""

    def train(folder):
        run("train", f"data={corpus}", f"run_dir={folder}", *MICRO, "trainer.max_updates=12")

    return made_once("trained", train)


@pytest.fixture(scope="session")
def spoken(made_once):
    """A table of 27 short utterances with their text. Do not change it."""
    words = ["ONE", "SIX", "THREE"]
    sentences = [*words, *(f"{a} {b}" for a in words for b in words if a != b)]
    return made_once("spoken", lambda folder: write_spoken(folder, sentences * 3)) / "list.tsv"


@pytest.fixture(scope="session")
def recognisers(spoken, made_once):
    """By task, a run on log-mel that has learnt `spoken` by heart. Do not change them."""
    recipe = ["trainer.max_updates=400", "optim.lr=0.01", "task.head.layers=[[64,9],[64,9],[64,9]]"]
    clean = ["task.time_mask_share=0", "task.channel_mask_share=0", "task.head.bottleneck=0"]

    def finetune(task, folder):
        data = [f"data={spoken}", f"valid={spoken}", "allow_overlap=true", f"run_dir={folder}"]
        run("finetune", f"task={task}", *data, *FINETUNE, *recipe, *clean)

    return lambda task: made_once(f"{task}", functools.partial(finetune, task))


class Command:
    """The command line's own entry point, without the seconds that a new process takes."""

    def __init__(self, capfd, monkeypatch):
        self.capfd, self.monkeypatch = capfd, monkeypatch

    def _call(self, arguments):
        self.monkeypatch.setattr(sys, "argv", ["w2v", *map(str, arguments)])
        self.capfd.readouterr()
        handler = signal.getsignal(signal.SIGTERM)
        try:
            with self._reporting_hard_exits(), self._without_freezing():
                main()
        except SystemExit as stop:
            return stop.code
        finally:
            signal.signal(signal.SIGTERM, handler)

    def _without_freezing(self):
        """The command freezes all objects, which would keep earlier tests' garbage for good."""
        freeze, test_process = gc.freeze, os.getpid()
        return mock.patch.object(gc, "freeze", lambda: os.getpid() == test_process or freeze())

    def _reporting_hard_exits(self):
        """A run that stalls or loses its lock ends this process, and its captured reason too."""
        exit_now, test_process = os._exit, os.getpid()

        def report_and_exit(status):
            if os.getpid() == test_process:  # forked workers end this way as a rule
                captured = "".join(self.capfd.readouterr())
                with self.capfd.disabled():
                    print(captured, file=sys.stderr, flush=True)
                    faulthandler.dump_traceback()
            exit_now(status)

        return mock.patch.object(os, "_exit", report_and_exit)

    def _streams(self, arguments):
        status = self._call(arguments)
        out, err = self.capfd.readouterr()
        assert not status, f"{status}\n{out}{err}"
        return out, err

    def __call__(self, *arguments):
        return self._streams(arguments)[0]

    def shown(self, *arguments):
        """With standard error, which takes the log when the results go to standard output."""
        return "".join(self._streams(arguments))

    def refuses(self, *arguments):
        """The message of a user's mistake, which must be one paragraph."""
        message = self._call(arguments)
        assert str(message).startswith("error: "), self.capfd.readouterr()
        assert "\n" not in message
        return message


@pytest.fixture
def w2v(capfd, monkeypatch, tmp_path):
    """Its search for a layer is brief, because a tiny encoder has no best layer to find."""
    brief = mock.patch.object(ctc_probe, "_UPDATES", 10)(ctc_probe.probe_losses)
    monkeypatch.setattr(layer_search, "probe_losses", brief)
    monkeypatch.chdir(tmp_path)
    return Command(capfd, monkeypatch)


@pytest.fixture
def micro(corpus, tmp_path):
    """The arguments that made `trained`, for a new run in tmp_path/run."""
    return [
        "train",
        f"data={corpus}",
        f"run_dir={tmp_path / 'run'}",
        *MICRO,
        "trainer.max_updates=12",
    ]
