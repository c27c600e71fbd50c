"""What is known of a run, while it trains or afterwards."""

import contextlib
import functools
import math
import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import yaml

from w2v.checkpoints import open_checkpoint
from w2v.checkpoints.folder import latest_checkpoint
from w2v.checkpoints.native import without_folders
from w2v.data.audio.read import read_or_reject
from w2v.data.index import CorpusIndex
from w2v.data.rejects import read_rejects
from w2v.data.utterance import Reject
from w2v.data.workers import WorkerPool
from w2v.errors import W2VError
from w2v.models.base import Encoder
from w2v.models.classifier import Classifier
from w2v.models.log_mel import LogMel
from w2v.registry import TASKS
from w2v.tasks.base import Task
from w2v.training.metrics import Row, read_rows
from w2v.training.verdict import Verdict
from w2v.utils.settings import SAMPLE_RATE, flatten, map_nested

_FOLDERS = re.compile(r"(?<![\w.])/[^,;]*/")  # of an absolute path inside a message
_PICTURED_SAMPLES = 4 * SAMPLE_RATE
_PICTURE_TRIES = 5  # if so many files are unreadable, the corpus is on another machine
_READ_TIMEOUT = 10.0  # the page is worth having without a picture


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
    choices: dict[str, Any]  # its presets, and its settings with their whole paths: never shown
    asked_for: Sequence[str] = ()  # those of `choices` that were not left to a preset or to w2v
    index: CorpusIndex | None = None
    picture: Picture | str = ""  # or why there is none
    confusions: Counter[tuple[str, str]] | None = None  # a classifier's, by (label, answer)

    def series(self, name: str) -> tuple[list[int], list[float]]:
        rows = [row for row in self.rows if row.get(name) is not None]
        return [row["update"] for row in rows], [row[name] for row in rows]

    def members(self, family: str) -> dict[str, float]:
        """The latest values that are named FAMILY_MEMBER, such as rank_c, by their member."""
        prefix = f"{family}_"
        for row in reversed(self.rows):
            if names := [name for name in row if name.startswith(prefix)]:
                return {name.removeprefix(prefix): row[name] for name in names}
        return {}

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

    @property
    def verdict(self) -> Verdict:
        last = self.rows[-1] if self.rows else {}
        # Only a run's final row has `best`. A run also ends when its end is moved back to it.
        end = self.settings.get("trainer.max_updates") or math.inf
        is_finished = "best" in last or last.get("update", 0) >= end
        return Verdict(self.task, self.settings, self.rows, is_finished)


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
    record = RunRecord(path, name, read_rows(path), settings, rejects, choices=flatten(stored))
    with contextlib.suppress(W2VError):
        if checkpoint := latest_checkpoint(path):
            record.choices = checkpoint.defaults.get("presets", {}) | record.choices
            left_out = checkpoint.defaults.get("keys", [])
            record.asked_for = [key for key in record.choices if key not in left_out]
    try:
        record.index = CorpusIndex.load(path / "data.index", verify=False)
        pretrained = open_checkpoint(path).load()
        if isinstance(pretrained.recogniser, Classifier):
            record.confusions = pretrained.recogniser.confusions
        record.picture = _picture(pretrained.model, record.index)
    except W2VError as error:  # the curves are worth having without it
        record.picture = _FOLDERS.sub("", str(error))
    return record


@torch.no_grad()
def _picture(model: Encoder, index: CorpusIndex) -> Picture | str:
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
