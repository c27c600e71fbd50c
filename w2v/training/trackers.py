"""Weights & Biases and MLflow, fed from metrics.jsonl by a process of their own.

A tracker that fails, hangs or changes its process can then do training no harm, and one that was
down catches up at the next launch.
"""

import contextlib
import importlib
import json
import logging
import os
import select
import signal
import subprocess
import sys
import threading
import time
import uuid
from pathlib import Path
from typing import Any

import yaml

from w2v.data.workers import watch_parent
from w2v.training.metrics import read_rows, scalars
from w2v.utils.files import append_text, write_text
from w2v.utils.process import heartbeat
from w2v.utils.settings import flatten

logger = logging.getLogger(__name__)

_POLL_SECONDS = 2.0
_CLOSING_SECONDS = 60.0  # for the last rows; a tracker that is down must not hold the job


class _Wandb:
    def __init__(self, run: Path, state: dict[str, Any], settings: dict[str, Any]) -> None:
        wandb = importlib.import_module("wandb")
        self._run = wandb.init(
            id=state.setdefault("id", uuid.uuid4().hex[:12]),
            resume="allow",
            project=os.environ.get("WANDB_PROJECT", "w2v"),
            name=os.environ.get("WANDB_NAME", run.name),
            dir=os.environ.get("WANDB_DIR", run),
        )
        self._run.config.update(settings, allow_val_change=True)
        self._run.define_metric("*", step_metric="update")

    def log(self, values: dict[str, float], update: int) -> None:
        self._run.log(values | {"update": update})

    def close(self) -> None:
        self._run.finish()


class _Mlflow:
    def __init__(self, run: Path, state: dict[str, Any], settings: dict[str, Any]) -> None:
        os.environ.setdefault("MLFLOW_TRACKING_URI", Path("mlruns").absolute().as_uri())
        os.environ.setdefault("MLFLOW_ALLOW_FILE_STORE", "true")
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        self._mlflow = mlflow = importlib.import_module("mlflow")
        if "id" in state:
            first = mlflow.start_run(state["id"]).data.params  # MLflow lets no parameter change
            changed = (key for key, value in settings.items() if str(value) != first.get(key))
            mlflow.set_tags({f"resumed.{key}": settings[key] for key in changed})
            return
        if "MLFLOW_EXPERIMENT_ID" not in os.environ:
            mlflow.set_experiment(os.environ.get("MLFLOW_EXPERIMENT_NAME", "w2v"))
        state["id"] = mlflow.start_run(run_name=run.name).info.run_id
        mlflow.log_params(settings)

    def log(self, values: dict[str, float], update: int) -> None:
        self._mlflow.log_metrics(values, step=update)

    def close(self) -> None:
        self._mlflow.end_run()


TRACKERS: dict[str, type[_Wandb] | type[_Mlflow]] = {"wandb": _Wandb, "mlflow": _Mlflow}


class Tracker:
    """The trainer's handle on that process."""

    def __init__(self, name: str, run: Path) -> None:
        self._name = name
        self._log = run / "tracker.log"
        self._warned = False
        append_text(self._log, "")  # this raises a clear error if the disk is full
        with self._log.open("ab") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-m", __name__, name, run.absolute(), str(os.getpid())],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                start_new_session=True,  # Ctrl-C is for the trainer, which then closes this
            )

    def warn_if_failed(self) -> None:
        if self._process.poll() and not self._warned:
            self._warned = True
            logger.warning(
                f"tracker={self._name} has failed; {self._log} says why. Training does not need "
                "it, and the same command later sends what it missed."
            )

    def close(self) -> None:
        with contextlib.suppress(OSError, subprocess.TimeoutExpired):
            self._process.communicate(b"end\n", timeout=0.1)
        deadline = time.monotonic() + _CLOSING_SECONDS
        while self._process.poll() is None and time.monotonic() < deadline:
            heartbeat()
            time.sleep(0.1)
        self._process.kill()
        self._process.wait()
        self.warn_if_failed()


def _follow(name: str, run: Path, parent: int) -> None:
    for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP):  # a scheduler signals everyone
        signal.signal(number, signal.SIG_IGN)
    # Even if the tracker hangs, this process ends soon after the trainer's.
    watch_parent(parent, threading.Timer(_CLOSING_SECONDS, os._exit, [1]).start)

    path = run / f"{name}.json"  # the tracked run's id, and the last update that it has
    state = json.loads(path.read_text()) if path.exists() else {"update": 0}
    settings = flatten(yaml.safe_load((run / "config.yaml").read_text(encoding="utf-8")))
    tracker = TRACKERS[name](run, state, settings)
    write_text(path, json.dumps(state))

    ending = False
    size = -1
    while not ending:
        told = select.select([sys.stdin], [], [], _POLL_SECONDS)[0]
        ending = bool(told) or os.getppid() != parent
        size_before = size
        size = (run / "metrics.jsonl").stat().st_size
        if size == size_before:
            continue
        for row in read_rows(run):
            if row["update"] > state["update"]:
                tracker.log(scalars(row), row["update"])
                state["update"] = row["update"]
        write_text(path, json.dumps(state))
    tracker.close()


if __name__ == "__main__":
    _follow(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]))
