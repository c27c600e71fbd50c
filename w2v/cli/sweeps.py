"""Giving each job of a sweep an output of its own."""

import re
import zlib
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.types import RunMode
from omegaconf import OmegaConf

from w2v.config.composer import Composer
from w2v.config.resolve import Resolved
from w2v.utils.settings import Declaration, flatten

_PER_JOB = re.compile(r"hydra[:.](job\.(num|id|override_dirname)|runtime\.output_dir)\}")
_PLAIN = re.compile(r"\w[\w.-]{0,59}")


def separate_output(composer: Composer, resolved: Resolved, hydra: Any, words: list[str]) -> None:
    """`out` stays as it is where it already differs from job to job, or only `shard` does."""
    values = resolved.values
    if hydra.mode != RunMode.MULTIRUN or not values.get("out"):
        return
    unresolved: Any = OmegaConf.to_container(resolved.config)
    template = str(unresolved["out"])
    swept = _swept_keys(words, hydra)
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


def _swept_keys(overrides: list[str], hydra: Any) -> list[str]:
    listed = [f"{key}={value}" for key, value in (hydra.sweeper.get("params") or {}).items()]
    parsed = OverridesParser.create().parse_overrides([*listed, *overrides])
    last = {override.key_or_group: override for override in parsed}
    return [key for key, override in last.items() if override.is_sweep_override()]


def _names(template: str, key: str) -> bool:
    return any(f"{start}{key}}}" in template for start in ("${", "${.", "runtime.choices."))


def _folder_name(value: object) -> str:
    """A path becomes its last part, with a checksum of the whole."""
    text = str(value)
    if _PLAIN.fullmatch(text) and Path(text).suffix[1:].isdigit() == ("." in text):
        return text
    stem = re.sub(r"\W", "_", Path(text).stem)[:40]
    return f"{stem}-{zlib.crc32(text.encode(errors='replace')):08x}"
