"""Helpers for the plain dataclasses that hold settings."""

import copy
import dataclasses
import functools
import math
import os
import reprlib
import types
import typing
from collections.abc import Callable, Collection, Mapping
from typing import Any, Literal, TypeVar

from w2v.errors import W2VError, require, suggest

SAMPLE_RATE = 16_000  # of all audio, once it is read

CHECKPOINT_HELP = "a run folder, a w2v or fairseq .pt file, a Hugging Face folder, or hf:NAME"

MOST_WORKERS = 512  # processes that read audio for one rank or command

Config = TypeVar("Config")

# "input" is a file or folder that is read, and "corpus" and "checkpoint" are such inputs with
# readers of their own. "token" is text that may be punctuation, and so is never parsed.
Role = Literal["input", "corpus", "checkpoint", "output", "token"]


@dataclasses.dataclass(frozen=True)
class Declaration:
    """What a setting says of itself where it is defined."""

    help: str = ""
    common: bool = False
    role: Role | None = None
    alias: str | None = None
    may_change: bool = False
    training_only: bool = False


def setting(
    default: Any,
    help: str,
    common: bool = False,
    *,
    role: Role | None = None,
    alias: str | None = None,
    may_change: bool = False,
    training_only: bool = False,
) -> Any:
    """A dataclass field with its line in `--help-all`, and in `--help` if it is `common`.

    A task's setting with an `alias` may also be given under that name, without `task.`. A resume or
    a rerun is refused if a setting has changed, unless it `may_change`. A path always may, because
    files move; what was read from it is compared instead. An encoder's setting is `training_only`
    if it has no say in what the weights mean, so that a run from a checkpoint may change it.
    """
    is_path = role not in (None, "token")
    metadata = {"w2v": Declaration(help, common, role, alias, may_change or is_path, training_only)}
    if isinstance(default, list | dict):
        return dataclasses.field(default_factory=lambda: copy.deepcopy(default), metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


# For a setting that decides how or for how long the work is done, and not what comes of it.
free_setting = functools.partial(setting, may_change=True)


class Settings:
    """The base of w2v's own dataclasses of settings, which `freeze` makes read-only.

    They are not frozen dataclasses, because a plug-in's plain dataclass could not extend one.
    """

    def __setattr__(self, name: str, value: Any) -> None:
        if "_is_frozen" in vars(self):
            raise dataclasses.FrozenInstanceError(f"{name} is settled, and cannot change")
        super().__setattr__(name, value)


@dataclasses.dataclass
class CommandConfig(Settings):
    """What every command takes."""

    plugins: Any = setting(
        [], "modules or .py files to import, which register tasks and models", role="input"
    )
    overwrite: bool = free_setting(
        False, "replace files that w2v did not write, or that were edited since"
    )


def freeze(config: Config) -> Config:
    """Make these settings read-only, with their groups. `dataclasses.replace` still copies them."""
    if isinstance(config, Settings):
        for value in vars(config).values():
            freeze(value)
        vars(config)["_is_frozen"] = True
    return config


def declarations(config: Any, group: str = "") -> dict[str, Declaration]:
    """By dotted key, for a dataclass or an instance. A new default keeps the declaration."""
    kind = config if isinstance(config, type) else type(config)
    declared: dict[str, Declaration] = {}
    for field in dataclasses.fields(config):
        key = _key(group, field.name)
        inner = field.default_factory if config is kind else getattr(config, field.name)
        if dataclasses.is_dataclass(inner):
            declared |= declarations(inner, key)
            continue
        declared[key] = _declaration(kind, field.name)
    return declared


def _declaration(kind: type, name: str) -> Declaration:
    for base in kind.__mro__:
        field = vars(base).get("__dataclass_fields__", {}).get(name)
        if field and "w2v" in field.metadata:
            return field.metadata["w2v"]
    return Declaration()


def value_of(config: Any, key: str) -> Any:
    return functools.reduce(getattr, key.split("."), config)


def deciding_values(config: Any) -> dict[str, Any]:
    """By dotted key, the settings that decide a result: those that a resume must not change."""
    keys = [key for key, declared in declarations(config).items() if not declared.may_change]
    return {key: value_of(config, key) for key in keys}


def paths_of(config: Any, role: Role) -> list[str]:
    """All that the settings with this role name, with `~` expanded."""
    keys = [key for key, declared in declarations(config).items() if declared.role == role]
    paths = (path for key in keys for path in as_paths(value_of(config, key)) or [])
    return [os.path.expanduser(path) for path in paths]


def require_given(settings: object, usage: str) -> None:
    """Refuse a command that lacks any of the keys in `usage`, such as "w2v X data=AUDIO"."""
    keys = [word.partition("=")[0] for word in usage.split() if "=" in word]
    missing = " and ".join(f"{key}=" for key in keys if not getattr(settings, key))
    require(not missing, f"Give {missing}, as in: {usage}.")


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
    if value not in choices:
        raise W2VError(f"{_key(group, name)}={value} is unknown. {suggest(value, choices)}")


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


def from_dict(kind: type[Config], values: Mapping[str, Any], group: str = "") -> Config:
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


def escaped(value: Any) -> Any:
    """For OmegaConf, which would take a `${` in a path for an interpolation."""
    return map_nested(lambda v: v.replace("${", "\\${") if isinstance(v, str) else v, value)


def _key(group: str, name: str) -> str:
    return f"{group}.{name}" if group else name
