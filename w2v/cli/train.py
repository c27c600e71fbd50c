"""w2v train"""

import shlex
import sys
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode

from w2v.checkpoints.loading import load
from w2v.cli.hydra_app import run_hydra
from w2v.features.probe import Probe, ProbeConfig
from w2v.models import MODELS
from w2v.progress import say
from w2v.settings import from_dict
from w2v.tasks import TASKS
from w2v.train.config import TrainConfig
from w2v.train.launch import train
from w2v.train.signals import INTERRUPTED
from w2v.train.team import Seat

GROUP_SCHEMAS: dict[str, type] = {
    **{f"model_{name}": config for name, (config, _) in MODELS.items()},
    **{f"task_{name}": config for name, (config, _) in TASKS.items()},
}


@dataclass
class RunSchema(TrainConfig):
    run_dir: str | None = None  # type: ignore[assignment]  # None: runs/MODEL-DATA
    model: Any = None  # the config groups fill these two
    task: Any = None
    probe: ProbeConfig = field(default_factory=ProbeConfig)  # run at each validation


def main(arguments: list[str]) -> None:
    run_hydra("train", {"run": RunSchema, **GROUP_SCHEMAS}, arguments, _job)


def run_config(values: dict[str, Any]) -> TrainConfig:
    """Fill in what depends on what the user typed."""
    hydra = HydraConfig.get()
    typed = {override.lstrip("+").partition("=")[0] for override in hydra.overrides.task}
    values = {key: value for key, value in values.items() if key != "probe"}
    if "trainer.max_epochs" in typed and "trainer.max_updates" not in typed:
        values["trainer"]["max_updates"] = None  # or the preset's limit would cut the epochs short
    if values["init_from"] and not typed & {"model", "experiment"}:
        own = {key: value for key, value in values["model"].items() if f"model.{key}" in typed}
        values["model"] = asdict(load(values["init_from"]).config) | own
    config = TrainConfig.from_dict(values)
    if not config.run_dir:
        corpus = Path(config.data[0]).expanduser().absolute().stem
        config.run_dir = f"runs/{hydra.runtime.choices['model']}-{corpus}"
    if hydra.mode == RunMode.MULTIRUN:
        config.run_dir = str(Path(config.run_dir, str(hydra.job.num)))
    return config


def _job(values: dict[str, Any]) -> None:
    config = run_config(values)
    leads = not (Seat.from_environment() or Seat()).rank
    probing = from_dict(ProbeConfig, values["probe"], "probe")
    probe = Probe(probing) if probing.train or probing.test else None
    if probe and leads:
        probe.check()
    if not train(config, probe):
        sys.exit(INTERRUPTED)
    if leads:
        run, data = shlex.quote(config.run_dir), shlex.quote(config.data[0])
        say(f"Next:\n  w2v report run_dir={run}")
        say(f"  w2v extract checkpoint={run} data={data} out=features")
        if config.data == ["demo"]:
            say("  w2v check data=YOUR_AUDIO\n  w2v train data=YOUR_AUDIO model=wav2vec_small")
