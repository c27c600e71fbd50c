"""w2v train"""

import json
import logging
import shlex
import sys
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode

from w2v.checkpoints.loading import load_pretrained
from w2v.checkpoints.native import LAST
from w2v.cli.hydra_app import run_hydra
from w2v.cli.overrides import is_multirun, value_of
from w2v.errors import require
from w2v.inference.probe import Probe, ProbeConfig
from w2v.models import MODELS
from w2v.tasks import TASKS
from w2v.training.config import TrainConfig
from w2v.training.distributed.launch import train
from w2v.training.distributed.process_group import RankInfo
from w2v.training.distributed.signals import INTERRUPTED
from w2v.utils.settings import from_dict

logger = logging.getLogger(__name__)

GROUP_SCHEMAS: dict[str, type] = {
    **{f"model_{name}": config for name, (config, _) in MODELS.items()},
    **{f"task_{name}": config for name, (config, _) in TASKS.items()},
}
FINETUNING_TASKS = [name for name, (_, task) in TASKS.items() if task.reads_text]
_PRESETS = {
    "wav2vec": "wav2vec_tiny",
    "wav2vec2": "wav2vec2_base",
    "conformer": "conformer_large",
    "log_mel": "log_mel",
}


@dataclass
class RunSchema(TrainConfig):
    run_dir: str | None = None  # type: ignore[assignment]  # None: runs/MODEL-DATA
    model: Any = None  # the config groups fill these two
    task: Any = None
    probe: ProbeConfig = field(default_factory=ProbeConfig)  # run at each validation


def main(arguments: list[str]) -> None:
    run_hydra("train", {"run": RunSchema, **GROUP_SCHEMAS}, with_model(arguments), _job)


def with_model(arguments: list[str]) -> list[str]:
    """Without model=, init_from= brings its architecture, and a preset of that kind the recipe."""
    source = value_of("init_from", arguments)
    if not source or value_of("model", arguments) or value_of("experiment", arguments):
        return arguments
    return with_architecture(arguments, source)


def with_architecture(arguments: list[str], checkpoint: str) -> list[str]:
    """As overrides, in front, so that the user's own model.KEY= still has the last word."""
    run = Path(value_of("run_dir", arguments) or "").expanduser() / "checkpoints" / LAST
    if not Path(checkpoint).expanduser().exists():
        if run.exists():  # a resume needs only its own checkpoint
            checkpoint = str(run)
        elif is_multirun(arguments):
            checkpoint = checkpoint.partition(",")[0]
    settings = asdict(load_pretrained(checkpoint).model.config)
    preset = _PRESETS[settings.pop("name")]
    overrides = [f"model.{key}={json.dumps(value)}" for key, value in settings.items()]
    return [f"model={preset}", *overrides, *arguments]


def typed_keys() -> set[str]:
    return {override.lstrip("+").partition("=")[0] for override in HydraConfig.get().overrides.task}


def run_config(values: dict[str, Any], name: str | None = None) -> TrainConfig:
    """Fill in what depends on what the user typed. `name` starts that of a default run folder."""
    hydra, typed = HydraConfig.get(), typed_keys()
    values = {key: value for key, value in values.items() if key != "probe"}
    if "trainer.max_epochs" in typed and "trainer.max_updates" not in typed:
        values["trainer"]["max_updates"] = None  # or the preset's limit would cut the epochs short
    config = TrainConfig.from_dict(values)
    if not config.run_dir:
        corpus = Path(config.data[0]).expanduser().absolute().stem
        config.run_dir = f"runs/{name or hydra.runtime.choices['model']}-{corpus}"
    if hydra.mode == RunMode.MULTIRUN:
        config.run_dir = str(Path(config.run_dir, str(hydra.job.num)))
    return config


def _job(values: dict[str, Any]) -> None:
    require(
        values["task"]["name"] not in FINETUNING_TASKS,
        f"task={values['task']['name']} trains a recogniser. Use `w2v finetune`.",
    )
    config = run_config(values)
    leads = not (RankInfo.from_environment() or RankInfo()).rank
    probing = from_dict(ProbeConfig, values["probe"], "probe")
    probe = Probe(probing) if probing.train or probing.test else None
    if probe and leads:
        probe.check()
    if not train(config, probe):
        sys.exit(INTERRUPTED)
    if leads:
        run, data = shlex.quote(config.run_dir), shlex.quote(config.data[0])
        logger.info(f"Next:\n  w2v report run_dir={run}")
        logger.info(f"  w2v extract checkpoint={run} data={data} out=features")
        logger.info(
            f"  w2v finetune checkpoint={run} data={data if data == 'demo' else 'TRANSCRIBED'}"
        )
        if config.data == ["demo"]:
            logger.info(
                "  w2v check data=YOUR_AUDIO\n  w2v train data=YOUR_AUDIO model=wav2vec_small"
            )
