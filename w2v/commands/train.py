"""`w2v train` and `w2v finetune`, which differ only in their task."""

import contextlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from w2v.checkpoints.folder import is_run, latest_checkpoint, run_files
from w2v.data.sources import locate
from w2v.data.sources.patterns import corpus_name
from w2v.recipes.self_training import SelfTraining
from w2v.recipes.set_up import Job
from w2v.tasks.asr.recognition import FinetuningConfig
from w2v.training.config import TrainConfig
from w2v.training.distributed.launch import launch
from w2v.training.distributed.signals import Interrupted
from w2v.training.metrics import read_rows
from w2v.utils.outputs import Output, guard
from w2v.utils.process import RankInfo
from w2v.utils.settings import paths_of

Config = TrainConfig


@dataclass
class Run:
    """A finished run. It stands for its folder wherever a path is wanted."""

    path: Path
    config: TrainConfig

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """The rows of its metrics.jsonl."""
        return read_rows(self.path)

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"


def run(job: Job) -> Run:
    config = job.config
    folder = config.run_path
    for corpus in paths_of(config, "corpus"):  # first, so that a typing mistake leaves no folder
        locate(corpus)

    inputs: list[str | Path] = [*paths_of(config, "corpus"), *paths_of(config, "input")]
    if not is_run(folder):  # a run that resumes may name its own checkpoint and config.yaml
        inputs += [*job.settings_files, *(job.source.files if job.source else [])]
    # A default folder is named after the corpus, whose own name may seem to have an extension.
    extensions = (
        [folder.suffix.lower()] if folder.name.endswith(corpus_name(config.data[0])) else []
    )
    output = Output(folder, "a run's folder", extensions, run_files(folder), "run_dir")
    self_trains = isinstance(config.task, FinetuningConfig) and config.task.self_trains
    work = SelfTraining(job) if self_trains else job
    with contextlib.nullcontext() if RankInfo.current().rank else guard(output, inputs):
        finished = launch(work, config)  # each rank calls it
    if not finished:
        raise Interrupted(f"A signal stopped the run in {folder}. The same call resumes it.")
    stored = latest_checkpoint(folder)  # it has the settings that `fit` chose
    return Run(folder, TrainConfig.from_dict(stored.config) if stored else config)
