"""What the user gave, as against what the defaults and presets give."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hydra._internal.config_repository import IConfigRepository
from hydra.core.default_element import GroupDefault
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.plugins.config_source import ConfigResult
from omegaconf import DictConfig, OmegaConf

from w2v.errors import require
from w2v.utils.settings import flatten, set_nested

_PACKAGE = Path(__file__).resolve().parents[1]
# Inside the package when installed from a wheel, and beside it in a checkout.
CONFIGS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
# An option of these groups only stands for a few settings, which count as if they were typed.
SHORTHANDS = ("experiment", "loader", "optim", "trainer")
PRESET_PROVIDERS = ("main", "plug-in", "hydra")  # in Hydra's search path; the rest are the user's


@dataclass
class Given:
    """The same whether typed, written in the user's YAML files or passed from Python."""

    choices: dict[str, str] = field(default_factory=dict)  # an option for each group
    values: dict[str, Any] = field(default_factory=dict)  # by dotted key, unresolved
    files: set[str] = field(default_factory=set)  # all that the choices bring in

    fallbacks: dict[str, Any] = field(default_factory=dict)  # the command's own, for `get`

    def get(self, key: str) -> Any:
        """A value with its interpolations, or None if they need more than the user's words."""
        value = OmegaConf.select(self._config, key, throw_on_resolution_failure=False)
        return OmegaConf.to_container(value) if OmegaConf.is_config(value) else value

    @functools.cached_property
    def _config(self) -> DictConfig:
        nested = dict(self.fallbacks)
        for key, value in self.values.items():
            group = nested.get(key.partition(".")[0], {})
            if "." not in key or isinstance(group, dict):  # composing reports the other mistake
                set_nested(nested, key, value)
        return OmegaConf.create(nested)


def read_given(repository: IConfigRepository, overrides: list[str]) -> Given:
    """Options that do not exist are passed over: composing reports them, or a plug-in adds them."""
    given = Given()
    typed: dict[str, Any] = {}
    for override in OverridesParser.create().parse_overrides(overrides):
        key, value = override.key_or_group, _first_value(override)
        if override.is_hydra_override() or override.is_delete():
            continue
        if isinstance(value, str) and repository.group_exists(key):
            given.choices[key] = value
        else:
            typed |= flatten({key: value})

    # Experiments come last in a composition, so they have the last word among the files.
    experiment: dict[str, Any] = {}
    if "experiment" in given.choices:
        experiment = _read_option(repository, "experiment", given)
    for group in [group for group in given.choices if group != "experiment"]:
        given.values |= _read_option(repository, group, given)
    given.values |= experiment | typed
    return given


def _first_value(override: Override) -> Any:
    """A sweep is composed once as a whole, before each of its jobs is."""
    if override.is_choice_sweep() or override.is_range_sweep():
        value = next(override.sweep_iterator())
        return Override._convert_value(value)
    return None if override.is_sweep_override() else override.value()


def _read_option(repository: IConfigRepository, group: str, given: Given) -> dict[str, Any]:
    """The values in shorthands and in the user's own files. Notes the choices that they make."""
    values: dict[str, Any] = {}
    for path, file in _with_its_defaults(repository, f"{group}/{given.choices[group]}"):
        given.files.add(path)
        if file.provider in PRESET_PROVIDERS and group not in SHORTHANDS:
            continue
        for default in file.defaults_list or []:
            if isinstance(default, GroupDefault) and isinstance(default.value, str):
                given.choices.setdefault(str(default.group).lstrip("/"), default.value)
        if not path.startswith("schema/"):
            package = file.header.get("package") or group.replace("/", ".")
            contents: Any = OmegaConf.to_container(file.config)
            if package == "_global_":
                _check_is_nested(repository, path, contents)
            values |= flatten(contents, package.removeprefix("_global_").lstrip("."))
    return values


def _check_is_nested(repository: IConfigRepository, path: str, contents: dict[Any, Any]) -> None:
    """Two ways to type a setting that a YAML file of Hydra's does not have."""
    for key, value in contents.items():
        group, dot, rest = str(key).partition(".")
        require(not dot, f"In {path}, write `{key}: ...` as `{group}: {{{rest}: ...}}`.")
        option = value.get("preset") if isinstance(value, dict) else value
        require(
            not (isinstance(option, str) and "${" not in option and repository.group_exists(group)),
            f"In {path}, choose {key}={option} with `defaults: [override /{key}: {option}]`.",
        )


def _with_its_defaults(
    repository: IConfigRepository, path: str, above: tuple[str, ...] = ()
) -> Iterator[tuple[str, ConfigResult]]:
    if path in above or not (file := repository.load_config(path)):
        return
    folder = path.rpartition("/")[0]
    for default in file.defaults_list or []:
        if not isinstance(default, GroupDefault) and not default.is_self():
            name = str(default.path)  # type: ignore[attr-defined]
            inner = name[1:] if name.startswith("/") else f"{folder}/{name}"
            yield from _with_its_defaults(repository, inner, (*above, path))
    yield path, file
