"""The tasks and encoders that w2v knows by name, and the loading of plug-ins that add to them."""

import dataclasses
import functools
import importlib
import os
import re
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from typing import Any

from w2v.errors import W2VError, require, suggest

ENTRY_POINT_GROUP = "w2v.plugins"


@dataclass(frozen=True)
class Registration:
    name: str
    config: type  # a dataclass
    module: type  # the Task or Encoder
    presets: Path | None = None  # a folder of Hydra groups

    @property
    def is_built_in(self) -> bool:
        return self.module.__module__.startswith("w2v.")

    def schema(self) -> type:
        """The config with a `name` that is the registered one, whatever it inherited."""
        is_named = getattr(self.config, "name", None) == self.name
        return self.config if is_named else _with_name(self.config, self.name)


@functools.cache
def _with_name(config: type, name: str) -> type:
    frozen = config.__dataclass_params__.frozen  # type: ignore[attr-defined]
    fields = [("name", str, name)]
    return dataclasses.make_dataclass(config.__name__, fields, bases=(config,), frozen=frozen)


class Registry(dict[str, Registration]):
    def __init__(self, kind: str) -> None:
        super().__init__()
        self.kind = kind  # the Hydra group: task or model

    def add(
        self, name: str, config: type, module: type, presets: str | os.PathLike[str] | None = None
    ) -> None:
        what = f"Cannot register {self.kind} {name!r}"
        require(re.fullmatch(r"[A-Za-z][\w-]*", name), f"{what}: use letters, digits, _ and -.")
        require(
            isinstance(config, type) and dataclasses.is_dataclass(config),
            f"{what}: its config must be a class with @dataclass, and is {config!r}.",
        )
        folder = Path(presets).absolute() if presets else None
        require(not folder or folder.is_dir(), f"{what}: presets={folder} is not a folder.")
        # A notebook's cell may run again, but another module must not take a name over.
        owner = self.get(name, Registration(name, config, module)).module.__module__
        require(owner == module.__module__, f"{what}: {owner} has that name. Choose another.")
        self[name] = Registration(name, config, module, folder)

    def find(self, name: str, plugins: Mapping[str, str] | None = None) -> Registration:
        """`plugins` is a checkpoint's note of where names came from. It only goes in the error."""
        if name not in self:
            load_plugins()
        if name in self:
            return self[name]
        if not (origin := (plugins or {}).get(self.kind)):
            raise W2VError(f"{self.kind}.name={name} is unknown. {suggest(name, self)}")
        if origin == "__main__":
            fix = f"Call w2v.register_{self.kind} for it first, or put it in a module for plugins=."
        else:
            fix = f"Install that package, or give plugins=[{origin}]; in Python, import it."
        raise W2VError(f"The {self.kind} {name} is from the plug-in {origin}, not loaded. {fix}")

    def name_of(self, module: type) -> str:
        for registration in self.values():
            if registration.module is module:
                return registration.name
        raise W2VError(
            f"{module.__name__} is not registered, so nothing could load it. Call "
            f"w2v.register_{self.kind}(NAME, CONFIG, {module.__name__}) first."
        )


TASKS = Registry("task")
MODELS = Registry("model")


def outside_registrations() -> list[tuple[str, Registration]]:
    """(kind, registration) for all that plug-ins and the calling program added."""
    return [
        (registry.kind, registration)
        for registry in (TASKS, MODELS)
        for registration in registry.values()
        if not registration.is_built_in
    ]


def load_plugins(plugins: Iterable[str] = ()) -> None:
    """Import the installed plug-ins, then these modules or .py files."""
    for entry in _installed(tuple(sys.path)):
        try:
            loaded: Any = entry.load()
        except ImportError as error:
            raise W2VError(
                f"The installed plug-in {entry.name} does not load ({error}). Install what it "
                "lacks, or uninstall it."
            ) from error
        if callable(loaded):  # given as module:function
            loaded()
    for plugin in plugins:
        _import(plugin)


@functools.cache
def _installed(_search_path: tuple[str, ...]) -> list[EntryPoint]:
    """Looking reads every installed package's metadata, so it is done once for a search path."""
    return list(entry_points(group=ENTRY_POINT_GROUP))


def _import(plugin: str) -> None:
    name = plugin
    folder = Path.cwd()  # which `python -m w2v` searches, and the script would not
    if plugin.endswith(".py"):
        file = Path(plugin).expanduser().absolute()
        require(file.is_file(), f"plugins=[{plugin}] does not exist. Check the path.")
        name = file.stem
        folder = file.parent
    require(
        all(part.isidentifier() for part in name.split(".")),
        f"plugins=[{plugin}] is not a module's name. Give one that `import` takes, or a .py file.",
    )
    sys.path.append(str(folder))
    try:
        importlib.invalidate_caches()
        module = importlib.import_module(name)
    except ImportError as error:
        raise W2VError(
            f"plugins=[{plugin}] does not load ({error}). Install it, or give its .py file."
        ) from error
    finally:
        sys.path.reverse()  # the last mention is ours
        sys.path.remove(str(folder))
        sys.path.reverse()
    require(
        not plugin.endswith(".py") or file.samefile(module.__file__ or folder),
        f"plugins=[{plugin}] has the name of another module, {module.__file__}. Rename it.",
    )
