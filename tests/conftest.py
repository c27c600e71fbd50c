import os
import signal
import sys

import pytest
import torch

from tests.helpers import MICRO, run, write_corpus
from w2v.cli.main import main

# One thread everywhere: results are then bit-equal between processes, and two tests fit two cores.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)


def pytest_collection_modifyitems(config, items):
    for item in items:
        if "cuda" in item.keywords and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))
        if "optin" in item.keywords and "optin" not in config.getoption("markexpr"):
            item.add_marker(pytest.mark.skip(reason="opt-in: run with -m optin"))


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    os.environ["W2V_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    """Twelve generated utterances, some shorter than a crop and some longer. Do not change it."""
    return write_corpus(tmp_path_factory.mktemp("corpus"), range(3000, 27000, 2000))


@pytest.fixture(scope="session")
def trained(corpus, tmp_path_factory):
    """A finished run of 12 updates on one rank. Do not change it."""
    folder = tmp_path_factory.mktemp("trained")
    run("train", f"data={corpus}", f"run_dir={folder}", *MICRO, "trainer.max_updates=12")
    return folder


class Command:
    """The command line's own entry point, without the seconds that a new process takes."""

    def __init__(self, capfd, monkeypatch):
        self.capfd, self.monkeypatch = capfd, monkeypatch

    def _call(self, arguments):
        self.monkeypatch.setattr(sys, "argv", ["w2v", *map(str, arguments)])
        self.capfd.readouterr()
        handler = signal.getsignal(signal.SIGTERM)
        try:
            main()
        except SystemExit as stop:
            return stop.code
        finally:
            signal.signal(signal.SIGTERM, handler)

    def __call__(self, *arguments):
        status = self._call(arguments)
        out, err = self.capfd.readouterr()
        assert not status, f"{status}\n{out}{err}"
        return out

    def refuses(self, *arguments):
        """The message of a user's mistake, which must be one paragraph."""
        message = self._call(arguments)
        assert str(message).startswith("error: "), self.capfd.readouterr()
        assert "\n" not in message
        return message


@pytest.fixture
def w2v(capfd, monkeypatch, tmp_path):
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
