"""Checking a sweep's jobs before the first starts, and giving each an output of its own."""

import re
import zlib
from pathlib import Path
from typing import Any

from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.types import RunMode
from omegaconf import OmegaConf, open_dict

from w2v.checkpoints.folder import latest_checkpoint
from w2v.config.composer import Composer
from w2v.config.mistakes import explained
from w2v.config.resolve import Resolved
from w2v.config.words import key_of
from w2v.errors import W2VError
from w2v.recipes.set_up import check_settings
from w2v.training.config import TrainConfig
from w2v.training.run_folder import check_same_run
from w2v.utils.log import muted
from w2v.utils.settings import Declaration, flatten

_PER_JOB = re.compile(r"hydra[:.](job\.(num|id|override_dirname)|runtime\.output_dir)\}")
_PLAIN = re.compile(r"\w[\w.-]{0,59}")


def check_sweep(composer: Composer, words: list[str]) -> list[str]:
    """Raise the first mistake in any job's settings, which might otherwise show a day later.

    Returns the keys that are swept.
    """
    sweep = composer.load_configuration(composer.command, words, RunMode.MULTIRUN)
    listed = [f"{key}={value}" for key, value in (sweep.hydra.sweeper.get("params") or {}).items()]
    overrides = OverridesParser.create(composer).parse_overrides(listed + _words_of(sweep.hydra))
    last = {override.key_or_group: override for override in overrides}
    swept = [key for key, override in last.items() if override.is_sweep_override()]
    if not sweep.hydra.sweeper._target_.endswith(BasicSweeper.__name__):
        return swept  # another sweeper chooses its jobs as it goes
    (jobs,) = BasicSweeper.split_arguments(overrides, max_batch_size=None)
    for number, job_words in enumerate(jobs):
        try:
            with explained(composer), muted():
                config = composer.load_sweep_config(sweep, job_words)
                with open_dict(config):  # as a launcher would
                    config.hydra.job.id = config.hydra.job.num = number
                    config.hydra.runtime.output_dir = f"{sweep.hydra.sweep.dir}/{number}"
                HydraConfig.instance().set_config(config)
                _check_job(composer, composer.for_job(config.hydra))
        except W2VError as error:
            raise W2VError(
                f"No job was started. {_title(number, job_words, swept)}: {error}"
            ) from error
        finally:
            HydraConfig.instance().cfg = None
    return swept


def job_title(hydra: Any, swept: list[str]) -> str:
    """The running job's number, and the values that set it apart."""
    return _title(hydra.job.num, _words_of(hydra), swept)


def separate_output(composer: Composer, resolved: Resolved, hydra: Any, swept: list[str]) -> None:
    """`out` stays as it is where it already differs from job to job, or only `shard` does."""
    values = resolved.values
    if not values.get("out"):
        return
    unresolved: Any = OmegaConf.to_container(resolved.config)
    template = str(unresolved["out"])
    unnamed = [key for key in swept if key not in ("out", "shard") and not _names(template, key)]
    if not unnamed or _PER_JOB.search(template):
        return
    out = Path(values["out"])
    number = hydra.job.num
    if composer.command == "extract":
        # By value and not by number, so that the jobs that make the same features share a folder.
        declared = composer.declared()
        for key in sorted(unnamed):
            about = declared.get(key, Declaration())
            if about.role == "checkpoint" or not about.may_change:
                out /= _folder_name(flatten(values)[key])
    elif composer.command in ("prepare", "units") or values.get("format") in ("hf", "fst"):
        out /= str(number)
    elif out.name:
        out = out.with_name(f"{out.stem}.{number}{out.suffix}")
    values["out"] = str(out)


def _check_job(composer: Composer, resolved: Resolved) -> None:
    if not resolved.is_run:
        resolved.as_config(composer.settings)
        return
    job = resolved.job()
    config = job.config
    check_settings(job)
    if composer.settings is TrainConfig and (stored := latest_checkpoint(config.run_path)):
        check_same_run(stored, config, source=None)


def _words_of(hydra: Any) -> list[str]:
    """As they were typed. Reading the list itself would resolve their interpolations."""
    words: Any = OmegaConf.to_container(hydra.overrides.task)
    return list(words)


def _title(number: int, job_words: list[str], swept: list[str]) -> str:
    return f"Job {number} ({' '.join(word for word in job_words if key_of(word) in swept)})"


def _names(template: str, key: str) -> bool:
    return any(f"{start}{key}}}" in template for start in ("${", "${.", "runtime.choices."))


def _folder_name(value: object) -> str:
    """A path becomes its last part, with a checksum of the whole."""
    text = str(value)
    if _PLAIN.fullmatch(text) and Path(text).suffix[1:].isdigit() == ("." in text):
        return text
    stem = re.sub(r"\W", "_", Path(text).stem)[:40]
    return f"{stem}-{zlib.crc32(text.encode(errors='replace')):08x}"
