"""Hydra's side of composing settings: its search path, the schemas, and the call to `resolve`.

This extends Hydra's own loader, which is internal to it, so pyproject.toml holds Hydra to 1.3.
"""

import contextlib
import copy
import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass, fields, make_dataclass
from pathlib import Path
from typing import Any

import yaml
from hydra import version
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_repository import ConfigRepository
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.config_store import ConfigNode, ConfigStore
from hydra.core.plugins import Plugins
from hydra.core.singleton import Singleton
from hydra.core.utils import setup_globals
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from w2v.config.given import CONFIGS, Given, read_given
from w2v.config.implied import names_downstream_task
from w2v.config.resolve import Resolved, resolve, short_forms
from w2v.config.words import from_shell, key_of
from w2v.errors import W2VError, require, suggest
from w2v.registry import MODELS, TASKS, Registration, load_plugins, outside_registrations
from w2v.tasks.downstream import is_downstream
from w2v.training.config import TrainConfig
from w2v.utils.settings import CHECKPOINT_HELP, Declaration, as_paths, declarations, setting

_HYDRAS_RESOLVERS = ("now", "hydra", "python_version")
RUN_COMMANDS = ("train", "finetune", "check", "doctor")


@dataclass
class _RunSchema(TrainConfig):
    run_dir: str | None = setting(  # type: ignore[assignment]
        None, "the run's folder; null: runs/NAME-DATA, by its model or task", True, role="output"
    )
    model: Any = None  # the presets fill these two
    task: Any = None


@contextlib.contextmanager
def private_hydra() -> Iterator[None]:
    """Hydra keeps its state in singletons, and the caller may be a Hydra application too."""
    Plugins.instance()  # its search is slow, so it is made once, and outlasts this block
    store = ConfigStore.instance()
    stored = store.repo
    instances = dict(Singleton._instances)
    store.repo = {name: node for name, node in stored.items() if name.startswith("_dummy")}
    store.repo["hydra"] = copy.copy(stored.get("hydra", {}))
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


class _Repository(ConfigRepository):
    def __deepcopy__(self, memo: object) -> "_Repository":
        """Each composition copies it, to give it other sources. That need not copy every schema."""
        return copy.copy(self)


class Composer(ConfigLoaderImpl):
    """`settings` is the command's dataclass. A command about a run takes a run's settings too."""

    resolved: Resolved  # by the latest `load_configuration`

    def __init__(self, command: str, settings: type, config_dir: str | None = None) -> None:
        search_path = create_config_search_path(str(CONFIGS))
        if config_dir:
            folder = Path(config_dir).expanduser().absolute()
            require(folder.is_dir(), f"The folder of configs {folder} does not exist. Check it.")
            search_path.prepend("command-line", f"file://{folder}", SearchPathQuery("schema"))
        super().__init__(search_path)
        self.repository = _Repository(search_path)
        self.command = command
        self.settings = settings
        self.has_config_dir = bool(config_dir)
        self.is_run = command in RUN_COMMANDS
        self.finetunes = command == "finetune"  # `check` finds out from its words
        self._sweep_job: int | None = None
        self._users_files = set(folder.glob("*/*.yaml") if config_dir else [])

    def __getstate__(self) -> dict[str, Any]:
        """A launcher sends this to each job, which resolves again. `resolved` may hold weights."""
        return {name: value for name, value in vars(self).items() if name != "resolved"}

    @property
    def schema(self) -> type:
        return run_schema(self.settings, self.finetunes) if self.is_run else self.settings

    def declared(self) -> dict[str, Declaration]:
        """Every setting that this command has with some task or encoder."""
        declared = declarations(self.schema)
        for registry in (TASKS, MODELS) if self.is_run else ():
            for registration in registry.values():
                declared = declarations(registration.schema(), registry.kind) | declared
        return declared

    def overrides_from_shell(self, words: list[str], sweeps: bool) -> list[str]:
        """Plug-ins declare paths too, so the words that may name one are read first."""
        declared = declarations(self.settings) | {"experiment": Declaration(role="input")}
        declared |= declarations(TrainConfig) if self.is_run else {}
        words = [from_shell(word, declared, sweeps) for word in words]
        self._load_plugins(words)
        declared = self.declared()
        if self.command == "check":
            declared |= declarations(run_schema(self.settings, finetunes=True))
        return [from_shell(word, declared, sweeps) for word in words]

    def load_configuration(
        self,
        config_name: str | None,
        overrides: list[str],
        run_mode: RunMode,
        from_shell: bool = True,
        validate_sweep_overrides: bool = True,
    ) -> DictConfig:
        """Hydra calls this for a run, for `--cfg`, for a sweep, and for each job of a sweep."""
        words = [self._experiment_as_option(override) for override in overrides]
        self._load_plugins(words)
        given = self._read_given(words)
        if self.command == "check":
            self.finetunes = _asks_for_finetuning(given)
            if config_name:  # Hydra gives none when it composes only its own settings
                config_name = "finetune" if self.finetunes else "check"
        _store("schema", "run" if self.is_run else "settings", _structured(self.schema))

        def compose(presets: dict[str, str]) -> DictConfig:
            choices = [f"{group}={name}" for group, name in presets.items()]
            return ConfigLoaderImpl.load_configuration(
                self, config_name, choices + words, run_mode, from_shell, validate_sweep_overrides
            )

        if self.is_run and config_name:
            self.resolved = resolve(given, compose, self.finetunes, self._sweep_job)
        else:
            self.resolved = Resolved(compose({}))
        self.resolved.files = sorted(self._users_files)
        config = self.resolved.config
        # Hydra lets `+key=` add any key. Those inside a group are refused by the group's dataclass.
        known = [field.name for field in fields(self.schema)]
        if unknown := [str(key) for key in config if key not in ("hydra", *known)]:
            raise W2VError(f"{unknown[0]} is not a setting. {suggest(unknown[0], known)}")
        # A sweep's jobs start from these words, without the presets that its first job implied.
        config.hydra.overrides.task = [word for word in words if not _is_hydras(word)]
        return config

    def resolve_one(self, overrides: list[str]) -> Resolved:
        """For a call from Python, which is no job of Hydra's."""
        self.load_configuration(self.command, overrides, RunMode.RUN, from_shell=False)
        _ = self.resolved.values  # they are read now, while Hydra's resolvers are registered
        return self.resolved

    def for_job(self, hydra: Any) -> Resolved:
        """A sweep's job learns its number, and `${hydra:...}` its value, only once it has begun."""
        is_sweep = hydra.mode == RunMode.MULTIRUN
        if is_sweep or self.resolved.awaits_job:
            overrides: Any = OmegaConf.to_container(hydra.overrides)
            self._sweep_job = hydra.job.num if is_sweep else None
            words = [*overrides["hydra"], *overrides["task"]]
            self.load_configuration(hydra.job.config_name, words, RunMode.RUN)
            self._sweep_job = None
        return self.resolved

    def asks_for_sweep(self, overrides: list[str]) -> bool:
        """An experiment file can, as `--multirun` does."""
        return self._given_early(overrides).values.get("hydra.mode") == "MULTIRUN"

    def presets(self) -> dict[str, list[str]]:
        """The options that this command can take, by group."""
        if not self.is_run:
            return {}
        groups = ["model", "task", *["recipe", "head"] * self.finetunes]
        groups += ["optim", "trainer", "loader", "experiment"]
        presets = {group: sorted(self.get_group_options(group)) for group in groups}
        if self.finetunes:  # these two files are parts of other presets
            presets["recipe"] = sorted(set(presets["recipe"]) - {"finetuning", "paper"})
        if self.command != "check":
            presets["task"] = [
                name
                for name in presets["task"]
                if names_downstream_task(self._read_given([f"task={name}"])) == self.finetunes
            ]
        return presets

    def _read_given(self, words: list[str]) -> Given:
        # The user's own search path is among Hydra's words, and only a new repository has it.
        repository: Any = self.repository
        if any(key_of(word) == "hydra.searchpath" for word in words):
            repository = self._parse_overrides_and_create_caching_repo(self.command, words)[1]
        given = read_given(repository, words)
        given.fallbacks["seed"] = TrainConfig.seed
        if self.command == "doctor":
            given.fallbacks["data"] = "demo"
        return given

    def _given_early(self, words: list[str]) -> Given:
        """What is needed before the other words can be read: `plugins=`, and the user's files."""
        keys = [key_of(word) for word in words]
        has_own_presets = self.has_config_dir or "hydra.searchpath" in keys
        early = [
            self._experiment_as_option(word)
            for word, key in zip(words, keys, strict=True)
            if key in ("plugins", "experiment", "hydra.searchpath")
            or (has_own_presets and self.repository.group_exists(key))
        ]
        return self._read_given(early)

    def _load_plugins(self, words: list[str]) -> None:
        load_plugins(as_paths(self._given_early(words).get("plugins")) or [])
        if not self.is_run:
            return
        for registry in (TASKS, MODELS):
            for name, registration in registry.items():
                _store("schema", f"{registry.kind}_{name}", _structured(registration.schema()))
        for kind, registration in outside_registrations():
            self._offer_plug_in(kind, registration)

    def _offer_plug_in(self, kind: str, registration: Registration) -> None:
        """Adds its presets, and one of its own name unless it has such a file."""
        name = registration.name
        folder = f"file://{registration.presets}"
        searched = {element.path for element in self.config_search_path.get_path()}
        if registration.presets and folder not in searched:
            self.config_search_path.prepend("plug-in", folder, SearchPathQuery("schema"))
            self.repository = _Repository(self.config_search_path)
        if self.repository.config_exists(f"{kind}/{name}"):
            return
        defaults: list[Any] = [f"/schema/{kind}_{name}@{kind}"]
        if kind == "model":
            task = registration.module.default_task  # type: ignore[attr-defined]
            defaults += ["_self_", {"override /task": task}]
        elif is_downstream(name):
            defaults += ["/recipe/finetuning", "/head/conv"]
        _store(kind, name, OmegaConf.create({"defaults": defaults}), provider="plug-in")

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
        self._users_files.add(path)
        return f"experiment={name}"


def run_schema(settings: type, finetunes: bool) -> type:
    """A run's settings, with a command's own and the short forms that its tasks declare."""
    return _run_schema(settings, finetunes, tuple(short_forms(finetunes).items()))


@functools.cache
def _run_schema(
    settings: type, finetunes: bool, forms: tuple[tuple[str, Declaration], ...]
) -> type:
    if finetunes:
        encoder = Declaration(f"the encoder: {CHECKPOINT_HELP}", role="checkpoint")
        forms = (("checkpoint", encoder), *forms)
    added = [
        (name, str | None if about.role else Any, setting(None, about.help, True, role=about.role))
        for name, about in forms
    ]
    bases = (_RunSchema,) if settings is TrainConfig else (settings, _RunSchema)
    return make_dataclass("RunSchema", added, bases=bases)  # type: ignore[arg-type]


def _asks_for_finetuning(given: Given) -> bool:
    """Whether `w2v check` was given a setting that only `w2v finetune` has."""
    return (
        names_downstream_task(given)
        or bool({"head", "recipe"} & given.choices.keys())
        or any(given.values.get(key) for key in ("checkpoint", *short_forms(finetunes=True)))
    )


def _is_hydras(override: str) -> bool:
    return key_of(override).startswith(("hydra.", "hydra/"))


@functools.cache
def _structured(schema: type) -> DictConfig:
    config: DictConfig = OmegaConf.structured(schema)
    return config


def _store(group: str, name: str, node: Any, provider: str | None = None) -> None:
    """As `ConfigStore.store`, without its slow copy. Hydra copies a node when it loads one."""
    options = ConfigStore.instance().repo.setdefault(group, {})
    options[f"{name}.yaml"] = ConfigNode(f"{name}.yaml", node, group, "_global_", provider)
