"""Giving each job of a sweep an output of its own."""

import re
import zlib
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import DictConfig, OmegaConf

from w2v.config.composer import Composed

# Jobs of `extract` that agree on these make the same kind of features, and may share a folder.
_KIND_OF_FEATURES = ("checkpoint", "layer", "format", "log_mel", "precision", "pool")
_IN_PARTS = ("prepare", "units")
_PER_JOB = re.compile(r"hydra[:.](job\.(num|id|override_dirname)|runtime\.output_dir)\}")
_PLAIN = re.compile(r"\w[\w.-]{0,59}")


def separate_output(
    command: str, composed: Composed, config: DictConfig, hydra: Any, overrides: list[str]
) -> None:
    """`out` stays as it is where it already differs from job to job."""
    values = composed.values
    if composed.sweep_number is None or not values.get("out"):
        return
    unresolved: Any = OmegaConf.to_container(config)
    template = str(unresolved["out"])
    swept = _swept_keys(overrides, hydra)
    unnamed = [key for key in swept if key != "out" and not _names(template, key)]
    if command == "extract":
        unnamed = [key for key in unnamed if _decides_features(key, unresolved)]
    if command in _IN_PARTS:  # the parts of one corpus meet in one folder
        unnamed = [key for key in unnamed if key != "shard"]
    if not unnamed or _PER_JOB.search(template):
        return
    out = Path(values["out"])
    if command == "extract":  # by value and not by number, so that shards meet in one folder
        kinds = [key for key in _KIND_OF_FEATURES if _depends(key, unnamed, unresolved)]
        out = out.joinpath(*(_folder_name(values[key]) for key in kinds))
    elif command in _IN_PARTS or (command == "export" and values["format"] in ("hf", "fst")):
        out = out / str(composed.sweep_number)
    elif out.name:
        out = out.with_name(f"{out.stem}.{composed.sweep_number}{out.suffix}")
    values["out"] = str(out)


def _swept_keys(overrides: list[str], hydra: Any) -> list[str]:
    listed = [f"{key}={value}" for key, value in (hydra.sweeper.get("params") or {}).items()]
    parsed = OverridesParser.create().parse_overrides([*listed, *overrides])
    last = {override.key_or_group: override for override in parsed}
    return [key for key, override in last.items() if override.is_sweep_override()]


def _names(template: str, key: str) -> bool:
    return any(f"{start}{key}}}" in template for start in ("${", "${.", "runtime.choices."))


def _depends(kind: str, keys: list[str], unresolved: dict[str, Any]) -> bool:
    return any(key == kind or _names(str(unresolved[kind]), key) for key in keys)


def _decides_features(key: str, unresolved: dict[str, Any]) -> bool:
    return any(_depends(kind, [key], unresolved) for kind in _KIND_OF_FEATURES)


def _folder_name(value: object) -> str:
    """A path becomes its last part, with a checksum of the whole."""
    text = str(value)
    if _PLAIN.fullmatch(text) and Path(text).suffix[1:].isdigit() == ("." in text):
        return text
    stem = re.sub(r"\W", "_", Path(text).stem)[:40]
    return f"{stem}-{zlib.crc32(text.encode(errors='replace')):08x}"
