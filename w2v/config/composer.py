"""Composing a command's settings with Hydra, the same way for the command line and for Python.

This extends Hydra's own loader, which is internal to it; pyproject.toml holds Hydra to 1.3.
"""

import contextlib
import copy
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from hydra import version
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_repository import ConfigRepository
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.config_store import ConfigStore
from hydra.core.singleton import Singleton
from hydra.core.utils import setup_globals
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from w2v.config.given import Given, Implied, read_given
from w2v.config.implied import Implier, asks_for_finetuning, finetuning_tasks
from w2v.config.schemas import SCHEMAS
from w2v.errors import W2VError, require
from w2v.registry import MODELS, TASKS, load_plugins, outside_registrations
from w2v.utils.settings import as_paths, flatten

_PACKAGE = Path(__file__).resolve().parents[1]
# Inside the package when installed from a wheel, and beside it in a checkout.
CONFIGS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
_HYDRAS_RESOLVERS = ("now", "hydra", "python_version")
RUN_COMMANDS = ("train", "finetune", "check", "doctor")


@dataclass
class Composed:
    """One job's settings, and where they came from."""

    values: dict[str, Any]
    presets: dict[str, str]  # the option of each group
    default_keys: list[str]  # those that neither the user gave nor anything implied
    sweep_number: int | None = None
    files: Sequence[Path] = ()  # the user's own YAML files
    names_model: bool = False  # the user chose the model's preset


@contextlib.contextmanager
def private_hydra() -> Iterator[None]:
    """Hydra keeps its state in singletons, and the caller may be a Hydra application too."""
    store = ConfigStore.instance()
    stored = store.repo
    instances = dict(Singleton._instances)
    store.repo = {"hydra": copy.copy(stored.get("hydra", {}))} | {
        name: node for name, node in stored.items() if name.startswith("_dummy")
    }
    Singleton._instances.pop(version.VersionBase, None)
    version.setbase("1.3")
    resolvers = [name for name in _HYDRAS_RESOLVERS if not OmegaConf.has_resolver(name)]
    if resolvers:
        setup_globals()
    try:
        yield
    finally:
        for name in resolvers:
            OmegaConf.clear_resolver(name)
        store.repo = stored
        Singleton._instances.clear()
        Singleton._instances.update(instances)


class Composer(ConfigLoaderImpl):
    """Reads what the user gave, loads its plug-ins and works out what it implies. Then composes."""

    def __init__(self, command: str, config_dir: str | None = None, main: Path = CONFIGS) -> None:
        search_path = create_config_search_path(str(main))
        if config_dir:
            folder = Path(config_dir).expanduser().absolute()
            require(folder.is_dir(), f"The folder of configs {folder} does not exist. Check it.")
            search_path.prepend("command-line", f"file://{folder}", SearchPathQuery("schema"))
        super().__init__(search_path)
        self.command = command
        self.primary = command  # the YAML file in use
        self._imply = Implier()
        self._files = set(folder.glob("*/*.yaml") if config_dir else [])
        self._schemas: dict[str, object] = {}  # what each stored one was made from
        self._prepared: tuple[list[str], Given, Implied] | None = None  # the latest

    @property
    def schema(self) -> type:
        return SCHEMAS[self.command, self.primary]

    def load_configuration(
        self,
        config_name: str | None,
        overrides: list[str],
        run_mode: RunMode,
        from_shell: bool = True,
        validate_sweep_overrides: bool = True,
    ) -> DictConfig:
        own = [self._experiment_as_option(override) for override in overrides]
        implied = self._prepare(own)[1] if config_name else Implied()
        chosen = [f"{group}={option}" for group, option in implied.choices.items()]
        name = self.primary if config_name in (self.command, "finetune") else config_name
        config = super().load_configuration(
            name, [*chosen, *own], run_mode, from_shell, validate_sweep_overrides
        )
        for key, value in (implied.values | implied.defaults).items():
            OmegaConf.update(config, key, value, merge=False)
        # A sweep's jobs start from these, and each has its own implications.
        config.hydra.overrides.task = [word for word in own if not _is_hydras(word)]
        return config

    def composed(self, config: DictConfig, hydra: Any) -> Composed:
        """From a job's config and its `hydra` node."""
        overrides: Any = OmegaConf.to_container(hydra.overrides)
        given, implied = self._prepare([*overrides["hydra"], *overrides["task"]])
        values: Any = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
        choices = hydra.runtime.choices.items()
        own = {*given.values, *implied.values, "plugins"}
        return Composed(
            values,
            {group: option for group, option in choices if option and "hydra" not in group},
            [key for key in flatten(values) if key not in own],
            hydra.job.num if hydra.mode == RunMode.MULTIRUN else None,
            sorted(self._files),
            "model" in given.choices,
        )

    def asks_for_sweep(self, overrides: list[str]) -> bool:
        """An experiment file can, as `--multirun` does."""
        own = [self._experiment_as_option(override) for override in overrides]
        return read_given(self.repository, own).values.get("hydra.mode") == "MULTIRUN"

    def groups(self) -> dict[str, list[str]]:
        """The options that this command can take."""
        if self.command not in RUN_COMMANDS:
            return {}
        finetunes = self.primary == "finetune"
        names = ["model", "task", *["recipe", "head"] * finetunes]
        names += ["optim", "trainer", "loader", "experiment"]
        groups = {name: sorted(self.get_group_options(name)) for name in names}
        if self.command != "check":
            groups["task"] = [
                option
                for option in groups["task"]
                if asks_for_finetuning(read_given(self.repository, [f"task={option}"])) == finetunes
            ]
        return groups

    def _prepare(self, overrides: Sequence[str]) -> tuple[Given, Implied]:
        words = sorted(overrides, key=_is_hydras)
        if not self._prepared or self._prepared[0] != words:
            self._prepared = (words, *self._work_out(words))
        return self._prepared[1:]

    def _read_given(self, overrides: list[str]) -> Given:
        repository = self._parse_overrides_and_create_caching_repo(self.command, overrides)[1]
        return read_given(repository, overrides)

    def _work_out(self, overrides: list[str]) -> tuple[Given, Implied]:
        load_plugins(as_paths(self._read_given(overrides).get("plugins")) or [])
        self._offer_registered()
        given = self._read_given(overrides)  # again, as plug-ins may have brought its options
        if self.command == "check":
            self.primary = "finetune" if asks_for_finetuning(given) else "check"
        runs = self.command in RUN_COMMANDS
        _store("schema", "run" if runs else "settings", self.schema)
        return given, self._imply(given, self.primary) if runs else Implied()

    def _offer_registered(self) -> None:
        """Each task and encoder has a schema, and an option of its name unless a file is that."""
        if self.command not in RUN_COMMANDS:
            return
        known = {element.path for element in self.config_search_path.get_path()}
        for folder in {r.presets for _, r in outside_registrations() if r.presets}:
            if f"file://{folder}" not in known:
                self.config_search_path.prepend(
                    "plug-in", f"file://{folder}", SearchPathQuery("schema")
                )
                self.repository = ConfigRepository(self.config_search_path)
        for registry in (TASKS, MODELS):
            for name, registration in registry.items():
                schema = f"{registry.kind}_{name}"
                if self._schemas.get(schema) != registration:
                    self._schemas[schema] = registration
                    _store("schema", schema, registration.schema())
        for kind, registration in outside_registrations():
            name = registration.name
            if not self.repository.config_exists(f"{kind}/{name}"):
                defaults: list[Any] = [f"/schema/{kind}_{name}@{kind}"]
                if kind == "model":
                    task = registration.module.default_task  # type: ignore[attr-defined]
                    defaults += ["_self_", {"override /task": task}]
                elif name in finetuning_tasks():
                    defaults += ["/recipe/finetuning", "/head/conv"]
                _store(kind, name, {"defaults": defaults}, provider="plug-in")

    def _experiment_as_option(self, override: str) -> str:
        """`experiment=` also takes a file's path."""
        key, _, value = override.partition("=")
        path = Path(value.strip("'\"")).expanduser()
        if key != "experiment" or path.suffix not in (".yaml", ".yml"):
            return override
        if not path.is_file() and self.repository.config_exists(f"experiment/{path}"):
            return override
        try:
            contents = OmegaConf.load(path)
        except (OSError, UnicodeError, yaml.YAMLError) as error:
            cause = " ".join(str(getattr(error, "strerror", None) or error).split())
            raise W2VError(f"Cannot read experiment={path}: {cause}. Give a YAML file.") from error
        require(isinstance(contents, DictConfig), f"{path} must hold settings, as `key: value`.")
        name = re.sub(r"\W", "_", path.stem) + "_file"
        _store("experiment", name, contents)
        self._files.add(path)
        return f"experiment={name}"


def _is_hydras(override: str) -> bool:
    return override.lstrip("+~").startswith(("hydra.", "hydra/"))


def _store(group: str, name: str, node: Any, provider: str | None = None) -> None:
    ConfigStore.instance().store(name, node, group, package="_global_", provider=provider)
