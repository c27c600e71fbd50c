"""What is known of a run, while it trains or afterwards."""

import functools
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import yaml

from w2v.checkpoints import open_checkpoint
from w2v.checkpoints.native import without_folders
from w2v.data.audio.read import read_or_reject
from w2v.data.index import CorpusIndex
from w2v.data.rejects import read_rejects
from w2v.data.utterance import Reject
from w2v.data.workers import WorkerPool
from w2v.errors import W2VError
from w2v.models.log_mel import LogMel
from w2v.registry import TASKS
from w2v.tasks.base import Task, loss_has_fallen
from w2v.tasks.downstream import DownstreamTask
from w2v.training.alarms import alarms_of
from w2v.training.best import describe_best
from w2v.training.metrics import Row, read_rows
from w2v.utils.settings import (
    SAMPLE_RATE,
    flatten,
    map_nested,
)

_FOLDERS = re.compile(r"(?<![\w.])/[^,;]*/")  # of an absolute path inside a message
_PICTURED_SAMPLES = 4 * SAMPLE_RATE
_PICTURE_TRIES = 5
_READ_TIMEOUT = 10.0


@dataclass
class Picture:
    where: str
    seconds: float
    panels: dict[str, np.ndarray]  # each [frames, channels]


@dataclass
class RunRecord:
    path: Path
    name: str  # for the page
    rows: list[Row]
    settings: dict[str, Any]
    rejects: list[tuple[str, str]]
    index: CorpusIndex | None
    picture: Picture | str  # or why there is none

    def series(self, name: str) -> tuple[list[int], list[float]]:
        rows = [row for row in self.rows if row.get(name) is not None]
        return [row["update"] for row in rows], [row[name] for row in rows]

    def alarms(self) -> dict[str, tuple[int, int]]:
        """Each alarm's first and last update."""
        spans: dict[str, tuple[int, int]] = {}
        for row in self.rows:
            for alarm in row.get("alarms", []):
                spans[alarm] = (spans.get(alarm, (row["update"],))[0], row["update"])
        return spans

    @property
    def task(self) -> type[Task]:
        """The base class if the run's plug-in is not loaded, which still gives its curves."""
        registration = TASKS.get(self.settings.get("task.name", ""))
        return registration.module if registration else Task

    def advice(self, alarm: str) -> str:
        known = alarms_of(self.task)
        return known[alarm].advice if alarm in known else f"The task raised its alarm {alarm}."

    def state(self) -> str:
        last = self.rows[-1] if self.rows else {}
        if set(last.get("alarms", [])) - {"slow_data"}:
            return "Needs attention"
        task = self.task
        has_learnt = task.has_learnt if issubclass(task, DownstreamTask) else loss_has_fallen
        return "Healthy" if has_learnt([*self.rows]) else "Too early to tell"

    def verdict(self) -> str:
        if not self.rows:
            return f"{self.state()}. No update has been logged yet."
        last = self.rows[-1]
        formats = {
            "loss": "loss {:.3f}",
            "chance": "chance {:.3f}",
            "valid_loss": "validation loss {:.3f}",
            "valid_chance": "its chance {:.3f}",
            **{name: shown.line for name, shown in self.task.displays.items() if shown.headline},
        }
        latest = {name: self.series(name)[1][-1:] for name in formats}
        facts = [formats[name].format(*value) for name, value in latest.items() if value]
        advice = "".join(f" {self.advice(alarm)}" for alarm in last.get("alarms", []))
        text = f"{self.state()}. At update {last['update']}: {', '.join(facts)}."
        if (start := self.rows[0]) is not last and not start["update"]:
            facts = [formats[n].format(start[n]) for n in formats if start.get(n) is not None]
            text += f" At the start: {', '.join(facts)}."
        if "best" in last and self.task.keeps_best:
            text += f" {describe_best(last['best'], self.task.displays)}"
        return text + advice


def names_of(folders: list[Path]) -> list[str]:
    """As much of each folder's path as tells it from the others."""
    paths = [Path(os.path.abspath(folder)) for folder in folders]
    shared = os.path.commonpath([path.parent for path in paths])
    return [str(path.relative_to(shared)) for path in paths]


def read_run(path: Path, name: str) -> RunRecord:
    """People pass the page on, so what it shows of a run has no absolute path."""
    stored = yaml.safe_load((path / "config.yaml").read_text(encoding="utf-8"))
    settings = flatten(map_nested(without_folders, stored))
    rejects = [
        (without_folders(where), _FOLDERS.sub("", reason)) for where, reason in read_rejects(path)
    ]
    index = None
    try:
        index = CorpusIndex.load(path / "data.index", verify=False)
        picture = _picture(path, index)
    except W2VError as error:  # the curves are worth having without it
        picture = _FOLDERS.sub("", str(error))
    return RunRecord(path, name, read_rows(path), settings, rejects, index, picture)


@torch.no_grad()
def _picture(folder: Path, index: CorpusIndex) -> Picture | str:
    model = open_checkpoint(folder).load().model
    # Try the first utterances that are long enough to fill the picture, or else the longest.
    rows = np.argsort(-index.samples.clip(max=_PICTURED_SAMPLES), kind="stable")[:_PICTURE_TRIES]
    read = functools.partial(read_or_reject, crop=_PICTURED_SAMPLES)
    with WorkerPool(read, 1, _READ_TIMEOUT) as pool:
        for row in rows:
            audio = pool.submit(index[row]).result()
            if not isinstance(audio, Reject) and model.geometry.frames(len(audio)):
                waveform = torch.from_numpy(audio)
                out = model(waveform[None])
                panels = {"log-mel": LogMel(model.geometry).of(waveform)}
                # A few constant channels would use up the colour scale, so each gets its own.
                for name, x in (("z", out.z[0]), ("c", out.c[0])):
                    panels[name] = (x - x.amin(0)) / (x.amax(0) - x.amin(0) + 1e-6)
                arrays = {name: panel.numpy() for name, panel in panels.items()}
                return Picture(without_folders(index[row].where), len(audio) / SAMPLE_RATE, arrays)
    return "The run's audio cannot be read from this machine."
