"""Keyword arguments, composed as the same words on the command line would be."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.types import RunMode
from omegaconf import OmegaConf

from w2v.config.composer import Composed, Composer, private_hydra
from w2v.config.mistakes import explained
from w2v.errors import W2VError
from w2v.utils.settings import flatten


def compose(command: str, settings: Mapping[str, Any]) -> Composed:
    """A group takes an option's name, a dict of its settings, or one with the name as `preset`."""
    flat = flatten({key: _plain(value) for key, value in settings.items()})
    config_dir = flat.pop("config_dir", None)
    overrides = [f"{key.removesuffix('.preset')}={_typed(key, v)}" for key, v in flat.items()]
    with private_hydra():
        composer = Composer(command, config_dir and os.fspath(config_dir))
        with explained(composer):
            config = composer.load_configuration(command, overrides, RunMode.RUN, from_shell=False)
            hydra = config.hydra
            job = OmegaConf.masked_copy(config, [str(key) for key in config if key != "hydra"])
            return composer.composed(job, hydra)


def _plain(value: Any) -> Any:
    """The caller may have composed its own settings with OmegaConf."""
    return OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value


def _typed(key: str, value: Any) -> str:
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return f"[{','.join(_typed(key, item) for item in value)}]"
    if isinstance(value, str | os.PathLike):
        return quote(os.fspath(value))
    if value is None or isinstance(value, bool | int | float):
        return "null" if value is None else str(value)
    hint = " Write a model with w2v.save, and give its path." if hasattr(value, "forward") else ""
    raise W2VError(
        f"{key} cannot be a {type(value).__name__}: settings are numbers, text, paths and lists of "
        f"them.{hint}"
    )


def quote(text: str) -> str:
    """${seed} and the like stay interpolations, unless a file really has that name."""
    if os.path.lexists(os.path.expanduser(text)):
        text = text.replace("${", "\\${")
    return QuotedString(text, Quote.single).with_quotes()
