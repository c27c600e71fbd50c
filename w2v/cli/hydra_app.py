"""Running a command under Hydra, and turning its errors into one paragraph."""

import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import hydra
from hydra.core.config_store import ConfigStore
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from w2v.cli.overrides import quote_paths
from w2v.errors import W2VError, suggest
from w2v.utils.settings import Settings, flatten, from_dict

_PACKAGE = Path(__file__).resolve().parents[1]
# Inside the package when installed from a wheel, and beside it in a checkout.
CONFIGS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


def run_hydra(
    command: str,
    schemas: dict[str, type],
    arguments: list[str],
    job: Callable[[dict[str, Any]], None],
) -> None:
    """Compose configs/COMMAND.yaml with the arguments, and call `job` once, or per sweep point.

    The YAML files find each of `schemas` as schema/NAME. One named GROUP_OPTION types that group.
    """
    for name, schema in schemas.items():
        ConfigStore.instance().store(group="schema", name=name, node=schema, package="_global_")

    failures: list[W2VError] = []
    launcher = os.getpid()

    def run(config: DictConfig) -> None:
        # Caught here, or Hydra would print its own preamble. The rest of a sweep still runs.
        try:
            job(_resolved(config, schemas))
        except W2VError as error:
            if os.getpid() != launcher:  # a cluster launcher's job must be seen to fail
                raise
            failures.append(error)

    os.environ["HYDRA_FULL_ERROR"] = "1"  # raise to us instead of printing a traceback
    # Hydra's parser wants the overrides in one stretch, so a flag among them moves to the front.
    flags = [word for word in arguments if word in ("-m", "--multirun")]
    rest = [word for word in quote_paths(arguments) if word not in flags]
    sys.argv = [f"w2v {command}", *flags, *rest]
    try:
        hydra.main(str(CONFIGS), command, version_base="1.3")(run)()
    except (HydraException, OmegaConfBaseException, YAMLError) as error:
        raise W2VError(_explain(error, schemas)) from error
    if len(failures) > 1:
        raise W2VError(f"{len(failures)} jobs failed: " + " ".join(map(str, failures)))
    if failures:
        raise failures[0]


def run_simple(
    command: str, schema: type[Settings], arguments: list[str], job: Callable[[Settings], None]
) -> None:
    """For a command whose settings are one dataclass, without groups."""
    run_hydra(
        command, {"settings": schema}, arguments, lambda values: job(from_dict(schema, values))
    )


def _resolved(config: DictConfig, schemas: dict[str, type]) -> Any:
    try:
        return OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
    except OmegaConfBaseException as error:
        raise W2VError(_explain(error, schemas)) from error


def _explain(error: Exception, schemas: dict[str, type]) -> str:
    text = str(error)
    if mistyped := re.search(r"Could not override '([^']+)'", text):
        return f"{mistyped[1]} is not a setting. {suggest(mistyped[1], _known_keys(schemas))}"
    if isinstance(error, MissingConfigException) and error.options:
        group, _, option = str(error.missing_cfg_file).rpartition("/")
        return f"{group}={option} is unknown. {suggest(option, error.options)}"
    if isinstance(error, OverrideParseException):
        return (
            f"Cannot parse {error.override!r}. Settings are written key=value, and a list as "
            "key=[a,b]."
        )
    cause = error.__cause__ or error.__context__ or error
    cause = error if isinstance(error, OmegaConfBaseException) else cause
    if isinstance(cause, OmegaConfBaseException) and (key := cause.full_key):
        problem = str(cause).splitlines()[0]
        if " not in " in problem:
            return f"{key} is not a setting. {suggest(str(key), _known_keys(schemas))}"
        return f"The value of {key} is impossible: {problem}."
    return " ".join(text.split("Config search path")[0].split())


def _known_keys(schemas: dict[str, type]) -> set[str]:
    keys: set[str] = set()
    for name, schema in schemas.items():
        group = name.partition("_")[0] if "_" in name else ""
        keys |= set(flatten(OmegaConf.to_container(OmegaConf.structured(schema)), group))  # type: ignore
    return {".".join(key.split(".")[:n]) for key in keys for n in (1, 2)}
