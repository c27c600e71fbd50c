"""Typed words and Python's keywords, as overrides in Hydra's grammar.

Paths and tokens are quoted here, so that users need only quote them for their shell.
"""

import os
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from hydra.core.override_parser.types import Quote, QuotedString
from omegaconf import OmegaConf

from w2v.errors import W2VError
from w2v.utils.settings import Declaration, escaped, flatten


def key_of(word: str) -> str:
    return word.partition("=")[0].lstrip("+~")


def from_shell(word: str, declared: Mapping[str, Declaration], sweeps: bool) -> str:
    """In a sweep, commas separate an input's values."""
    key, equals, text = word.partition("=")
    role = declared.get(key_of(word), Declaration()).role
    is_quoted = re.fullmatch(r"""(["']).*\1""", text, re.S)
    if not (role and equals) or ((is_quoted or text == "null") and not _exists(text)):
        return word
    if role == "token" or role == "output" or _exists(text):
        return f"{key}={_quoted(text)}"
    if text.startswith("[") and text.endswith("]"):
        items = text[1:-1]
        has_quotes = items.lstrip().startswith(("'", '"'))
        return word if has_quotes else f"{key}=[{_each_quoted(items)}]"
    return f"{key}={_each_quoted(text) if sweeps and ',' in text else _quoted(text)}"


def from_keywords(settings: Mapping[str, Any]) -> list[str]:
    """A group takes a preset's name, a dict of its settings, or one with the name as `preset`."""
    plain = {  # the caller may have composed some of them with OmegaConf
        key: OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value
        for key, value in settings.items()
    }
    flat = flatten(plain)
    return [f"{key.removesuffix('.preset')}={_as_text(key, value)}" for key, value in flat.items()]


def _as_text(key: str, value: Any) -> str:
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return f"[{','.join(_as_text(key, item) for item in value)}]"
    if isinstance(value, str | os.PathLike):
        return _quoted(os.fspath(value))
    if value is None or isinstance(value, bool | int | float):
        return "null" if value is None else str(value)
    hint = " Write a model with w2v.save, and give its path." if hasattr(value, "forward") else ""
    raise W2VError(
        f"{key} cannot be a {type(value).__name__}: settings are numbers, text, paths and lists of "
        f"them.{hint}"
    )


def _quoted(text: str) -> str:
    """`${seed}` and the like stay interpolations, unless a file really has that name."""
    return QuotedString(escaped(text) if _exists(text) else text, Quote.single).with_quotes()


def _each_quoted(text: str) -> str:
    """Commas separate paths, except in braces or inside the name of something that exists."""
    parts = re.split(r",(?![^{}]*\})", text)
    paths = []
    while parts:
        counts = range(len(parts), 1, -1)
        taken = next((count for count in counts if _exists(",".join(parts[:count]).strip())), 1)
        paths.append(",".join(parts[:taken]).strip())
        parts = parts[taken:]
    return ",".join(_quoted(path) for path in paths if path)


def _exists(path: str) -> bool:
    return os.path.lexists(os.path.expanduser(path))
