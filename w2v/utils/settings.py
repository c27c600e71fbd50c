"""Helpers for the plain dataclasses that hold settings."""

import copy
import dataclasses
import math
import reprlib
import types
import typing
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeVar

from w2v.errors import W2VError, require, suggest

SAMPLE_RATE = 16_000  # of all audio, once it is read

CHECKPOINT_HELP = "a run folder, a w2v or fairseq .pt file, a Hugging Face folder, or hf:NAME"

MOST_WORKERS = 512  # processes that read audio for one rank or command

Settings = TypeVar("Settings")


def setting(default: Any, help: str, common: bool = False) -> Any:
    """A dataclass field with its line in `--help`, where the `common` ones come first."""
    metadata = {"help": help, "common": common}
    if isinstance(default, list | dict):
        return dataclasses.field(default_factory=lambda: copy.deepcopy(default), metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


@dataclasses.dataclass
class CommandConfig:
    """What every command takes."""

    plugins: Any = setting([], "modules or .py files to import, which register tasks and models")


def check_range(
    group: str,
    settings: object,
    names: str,
    *,
    at_least: float = -math.inf,
    above: float = -math.inf,
    below: float = math.inf,
) -> None:
    """Refuse a value out of range in any of the space-separated `names`. None passes."""
    bounds = {"at least": at_least, "above": above, "below": below}
    wanted = " and ".join(f"{word} {n:g}" for word, n in bounds.items() if math.isfinite(n))
    for name in names.split():
        value = getattr(settings, name)
        if value is not None and not (at_least <= value < below and value > above):
            raise W2VError(f"{_key(group, name)}={value} is impossible: it must be {wanted}.")


def check_limit(group: str, settings: object, names: str, most: int) -> None:
    """Refuse a size beyond one of the limits in docs/limits.md. None passes."""
    for name in names.split():
        value = getattr(settings, name)
        require(
            value is None or value <= most,
            f"{_key(group, name)}={value} is over w2v's limit of {most:,}. Lower it.",
        )


def check_types(kind: type, values: Mapping[str, Any], group: str) -> None:
    """For settings from a checkpoint. Hydra has checked those that a user gave."""
    for name, hint in typing.get_type_hints(kind).items():
        if name not in values:
            continue
        value = values[name]
        require(
            _is_of_type(value, hint),
            f"{_key(group, name)}={reprlib.repr(value)} is of the wrong type. Correct it.",
        )
        if dataclasses.is_dataclass(hint):
            check_types(hint, value, _key(group, name))  # type: ignore[arg-type]


def _is_of_type(value: Any, hint: Any) -> bool:
    options = typing.get_args(hint)
    if isinstance(hint, types.UnionType):
        return any(_is_of_type(value, option) for option in options)
    if typing.get_origin(hint) is list:
        return isinstance(value, list | tuple) and all(_is_of_type(v, options[0]) for v in value)
    if dataclasses.is_dataclass(hint):
        return isinstance(value, Mapping)
    if hint is bool:  # other toolkits also write 0, 1 and null
        return value is None or (isinstance(value, int) and value in (0, 1))
    return type(value) in ((int, float) if hint is float else (hint,))


def check_choice(group: str, settings: object, name: str, choices: Collection[str]) -> None:
    value = getattr(settings, name)
    require(value in choices, f"{_key(group, name)}={value} is unknown. {suggest(value, choices)}")


def check_layers(group: str, settings: object, names: str) -> None:
    for name in names.split():
        layers = getattr(settings, name)
        require(
            layers and all(len(layer) == 3 and min(layer) > 0 for layer in layers),
            f"{_key(group, name)}={layers} is impossible: give one or more layers as "
            "[channels, kernel, stride], all positive.",
        )


def changes(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """A phrase for each key of `now` that differs."""
    return [
        f"{key} was {before.get(key)} and is now {value}"
        for key, value in now.items()
        if before.get(key) != value
    ]


def from_dict(kind: type[Settings], values: Mapping[str, Any], group: str = "") -> Settings:
    """Build a dataclass, nested ones included, refusing keys that it does not have."""
    fields = typing.get_type_hints(kind)
    arguments = {}
    for name, value in values.items():
        key = _key(group, name)
        if name not in fields:
            known = (_key(group, field) for field in fields)
            raise W2VError(f"{key} is not a setting. {suggest(key, known)}")
        if dataclasses.is_dataclass(fields[name]) and isinstance(value, Mapping):
            value = from_dict(fields[name], value, key)
        arguments[name] = value
    return kind(**arguments)


def as_paths(value: Any) -> list[str] | None:
    """A setting that takes one path or several."""
    if not value:
        return None
    return [str(path) for path in (value if isinstance(value, list | tuple) else [value])]


def as_typed(paths: list[str]) -> str:
    """The reverse, for a command that a message suggests."""
    return paths[0] if len(paths) == 1 else f"[{','.join(paths)}]"


def flatten(values: Mapping[str, Any], group: str = "") -> dict[str, Any]:
    """{"a": {"b": 1}} becomes {"a.b": 1}."""
    flat: dict[str, Any] = {}
    for name, value in values.items():
        key = _key(group, name)
        flat |= flatten(value, key) if isinstance(value, Mapping) else {key: value}
    return flat


def set_nested(values: dict[str, Any], key: str, value: Any) -> None:
    """values["a"]["b"] = value, for the key "a.b"."""
    *groups, name = key.split(".")
    for group in groups:
        values = values.setdefault(group, {})
    values[name] = value


def map_nested(function: Callable[[Any], Any], value: Any) -> Any:
    """A copy of nested dicts and lists, with `function` applied to all else."""
    if isinstance(value, Mapping):
        return {key: map_nested(function, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [map_nested(function, item) for item in value]
    return function(value)


def _key(group: str, name: str) -> str:
    return f"{group}.{name}" if group else name
