"""Running a command: from Python's keywords, or from settings that are resolved already."""

import logging
import os
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

from w2v.commands import COMMANDS
from w2v.commands.classify import classify_audio
from w2v.commands.train import Run
from w2v.config.composer import Composer, private_hydra
from w2v.config.mistakes import explained
from w2v.config.resolve import Resolved
from w2v.config.words import from_keywords
from w2v.errors import require
from w2v.inference.scoring import RecognitionConfig
from w2v.inference.transcription import DecodingConfig, Transcript, transcribe_audio
from w2v.models.base import Encoder
from w2v.training.config import TrainConfig
from w2v.utils.devices import enough_memory
from w2v.utils.log import console_log
from w2v.utils.settings import Config, Role, paths_of

logger = logging.getLogger(__name__)


@console_log()
def train(**settings: Any) -> Run:
    """Pre-train, or resume. The settings are those of `w2v train`, with a dict for a group."""
    finished: Run = run("train", resolve("train", settings))
    return finished


@console_log()
def finetune(**settings: Any) -> Run:
    """Train a recogniser or a classifier, or resume. The settings are those of `w2v finetune`."""
    finished: Run = run("finetune", resolve("finetune", settings))
    return finished


@console_log()
def extract(**settings: Any) -> Path:
    """Write features, and return their folder. The settings are those of `w2v extract`."""
    folder: Path = run("extract", resolve("extract", settings))
    return folder


@console_log()
def transcribe(
    checkpoint: str | os.PathLike[str] | Encoder, audio: Any, **settings: Any
) -> list[Transcript]:
    """One transcript for each utterance of a file, folder or list, or for 16 kHz waveforms.

    The settings are those of `w2v transcribe`, such as `lm=` and `lexicon=`.
    """
    with enough_memory(lambda: "this audio"):
        return transcribe_audio(checkpoint, audio, _part("transcribe", settings, DecodingConfig))


@console_log()
def classify(
    checkpoint: str | os.PathLike[str] | Encoder, audio: Any, **settings: Any
) -> list[dict[str, Any]]:
    """The lines of `w2v classify`, for a file, folder or list, or for 16 kHz waveforms."""
    with enough_memory(lambda: "this audio"):
        return classify_audio(checkpoint, audio, _part("classify", settings, RecognitionConfig))


def _part(command: str, settings: Mapping[str, Any], kind: type[Config]) -> Config:
    """For a call that returns its results, and so takes only some of its command's settings."""
    resolved = resolve(command, settings)
    for key in resolved.values.keys() - {field.name for field in fields(kind)}:  # type: ignore[arg-type]
        require(key not in settings, f"{key} is a setting of the command, not of w2v.{command}.")
    return resolved.as_config(kind)


def resolve(command: str, settings: Mapping[str, Any]) -> Resolved:
    """Keywords mean what the same words do on the command line."""
    keywords = dict(settings)
    config_dir = keywords.pop("config_dir", None)
    with private_hydra():
        composer = Composer(command, COMMANDS[command].load().Config, config_dir)
        with explained(composer):
            return composer.resolve_one(from_keywords(keywords))


def run(command: str, resolved: Resolved, in_sweep: bool = False) -> Any:
    module = COMMANDS[command].load()
    for line in resolved.kept:
        logger.info(line)
    if module.Config is TrainConfig:
        return module.run(resolved.job())
    config = resolved.as_config(module.Config)
    if resolved.is_run:  # `check` and `doctor` have settings of their own beside a run's
        return module.run(resolved.job(), config)
    roles: list[Role] = ["corpus", "input", "checkpoint"]
    with enough_memory(lambda: ", ".join(p for role in roles for p in paths_of(config, role))):
        return module.run(config, in_sweep) if command == "probe" else module.run(config)
