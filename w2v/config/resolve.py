"""A run's settings, in four layers: the presets, the source checkpoint, the stored run, the user.

Each layer overrules those before it: no layer sets a key that the user gave. After `resolve`, only
`recipes.fit` changes a setting, and only for a new run.
"""

import functools
import os
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import torch
from omegaconf import DictConfig, OmegaConf

from w2v.checkpoints import CheckpointSource, open_checkpoint
from w2v.checkpoints.folder import latest_checkpoint
from w2v.checkpoints.native import Checkpoint
from w2v.checkpoints.pretrained import Outline
from w2v.config import implied
from w2v.config.given import SHORTHANDS, Given
from w2v.data.sources.patterns import corpus_name
from w2v.data.stores.features import describe_features
from w2v.errors import W2VError, require
from w2v.models.recogniser import AUTO
from w2v.recipes.fit import CPU_MODEL, DEMO_MODEL, GPU_MODEL
from w2v.recipes.set_up import Job
from w2v.registry import MODELS, TASKS
from w2v.tasks.downstream import is_downstream
from w2v.training.config import TrainConfig
from w2v.utils.settings import (
    Config,
    Declaration,
    as_paths,
    declarations,
    escaped,
    flatten,
    freeze,
    from_dict,
)

# Hydra's composition of the user's words, with these presets for the groups that they leave open.
Compose = Callable[[dict[str, str]], DictConfig]
StoredIn = Callable[[str | None], Checkpoint | None]  # the run in a folder


@dataclass
class Resolved:
    """One job's settings, and where they came from."""

    config: DictConfig  # with Hydra's own node
    defaults: dict[str, Any] = field(default_factory=dict)  # see `Checkpoint.defaults`
    source: CheckpointSource | None = None  # what `init_from` names, unless it is gone
    kept: list[str] = field(default_factory=list)  # lines for the log, on what a resume keeps
    files: list[Path] = field(default_factory=list)  # the user's own YAML files

    @functools.cached_property
    def values(self) -> dict[str, Any]:
        """Plain and nested. Read them inside the job, where `${hydra:...}` has its value."""
        return _plain(self.config, resolve=True)

    @property
    def awaits_job(self) -> bool:
        """Whether a setting needs one of Hydra's values, which exist only inside its job."""
        return "${hydra:" in str(_plain(self.config))

    @property
    def is_run(self) -> bool:
        return bool(self.defaults)

    def as_config(self, kind: type[Config]) -> Config:
        """The frozen dataclass of those values that `kind` has."""
        return freeze(from_dict(kind, self._values_for(kind)))

    def job(self) -> Job:
        settings = TrainConfig.from_dict(self._values_for(TrainConfig)).to_dict()
        return Job(settings, self.defaults, self.source, self.files)

    def _values_for(self, kind: type) -> dict[str, Any]:
        return {field.name: self.values[field.name] for field in fields(kind)}


def resolve(given: Given, compose: Compose, finetunes: bool, sweep_job: int | None) -> Resolved:
    stored_in = functools.cache(functools.partial(_stored_run, sweep_job=sweep_job))
    start = _starting_checkpoint(given, finetunes)
    source, outline = _open_source(start, given, stored_in, sweep_job) if start else (None, None)

    # The presets, in configs/. Hydra composes them, and puts the user's words on top.
    choices = implied.presets(given, outline, finetunes) | given.choices
    if "model" not in choices and not finetunes:
        choices["model"] = _default_model(given, stored_in)
    default_folder = _default_folder(choices["task" if finetunes else "model"], given)
    if stored := stored_in(given.get("run_dir") or default_folder):
        choices |= _stored_presets(stored, choices, finetunes) | given.choices
    choices = implied.head_preset(choices, outline) | choices
    chosen = {group: name for group, name in choices.items() if group not in given.choices}
    config = compose(chosen)
    presets = _presets_of(config)
    task = config.task.name
    is_right_command = finetunes or not is_downstream(task)
    require(is_right_command, f"task={task} learns from labels. Use `w2v finetune`.")
    user_keys = given.values.keys() | _expand_short_forms(config, given)

    # The source checkpoint: its architecture, its head, and what the recipe adds for its kind.
    layer = implied.values(given, outline, presets, finetunes)
    keys = flatten(_plain(config)).keys() - user_keys
    for key, value in (layer.fixed | layer.defaults).items():
        if key in keys:
            OmegaConf.update(config, key, escaped(value), merge=False)
    if not start:  # its name may need a preset's value
        start = _select(config, "checkpoint") or _select(config, "init_from")
        source = open_checkpoint(start) if start else None
    if start:
        config.init_from = escaped(start)
    left_out = keys - layer.fixed.keys() - {"plugins", "run_dir", "init_from"}
    defaults = {
        "keys": sorted(left_out),
        "presets": presets,
        "chosen": sorted(presets.keys() - given.choices.keys()),
        "model": None if finetunes else chosen.get("model"),
    }

    # The stored run, for the settings that were left out.
    if _plain(config)["run_dir"] is None:
        config.run_dir = escaped(default_folder)
    folder = _select(config, "run_dir")
    stored = stored_in(folder)
    kept = _keep_stored_values(config, defaults, stored) if stored else []
    if folder:  # settled here, or `${now:...}` could name another folder later
        config.run_dir = escaped(_job_folder(folder, sweep_job))
    return Resolved(config, defaults, source, kept)


def _starting_checkpoint(given: Given, finetunes: bool) -> str | None:
    checkpoint, init_from = given.get("checkpoint"), given.get("init_from")
    require(
        not (finetunes and checkpoint and init_from and checkpoint != init_from),
        f"checkpoint={checkpoint} and init_from={init_from} both name the weights to start from. "
        "Give only one.",
    )
    start = checkpoint or init_from
    if finetunes and not start and (features := given.get("features")):
        start = describe_features(str(features)).get("checkpoint")
    return str(start) if start else None


def _open_source(
    name: str, given: Given, stored_in: StoredIn, sweep_job: int | None
) -> tuple[CheckpointSource | None, Outline]:
    """A resume does without a source that is gone, as its own checkpoint has the same outline."""
    source = open_checkpoint(name)
    try:
        return source, source.outline
    except W2VError:
        stored = stored_in(given.get("run_dir"))
        if not stored or stored.config["init_from"] != name:
            raise
    return None, open_checkpoint(_job_folder(given.get("run_dir"), sweep_job)).outline


def _job_folder(run_dir: object, sweep_job: int | None) -> str:
    return str(run_dir) if sweep_job is None else os.path.join(str(run_dir), str(sweep_job))


def _default_folder(preset: str, given: Given) -> str | None:
    data = as_paths(given.get("data"))
    return f"runs/{preset}-{corpus_name(data[0])}" if data else None


def _stored_run(folder: object, sweep_job: int | None) -> Checkpoint | None:
    if not folder:
        return None
    stored = latest_checkpoint(Path(_job_folder(folder, sweep_job)).expanduser())
    # A model that `w2v.save` wrote there is no run, and the run's folder will refuse it.
    return stored if stored and stored.optimizer is not None else None


def _default_model(given: Given, stored_in: StoredIn) -> str:
    """The one that suits this machine, unless another machine has begun the run."""
    device = given.get("trainer.device") or "auto"
    if as_paths(given.get("data")) == ["demo"]:
        suitable = DEMO_MODEL
    elif device == "cuda" or (device == "auto" and torch.cuda.is_available()):
        suitable = GPU_MODEL
    else:
        suitable = CPU_MODEL

    if folder := given.get("run_dir"):
        stored = stored_in(folder)
        if not stored or is_downstream(stored.config["task"]["name"]):
            return suitable
        return stored.defaults["presets"].get("model", stored.defaults["model"])
    # A default folder bears the name of the model that the run's first machine chose.
    for model in (suitable, GPU_MODEL, CPU_MODEL, DEMO_MODEL):
        stored = stored_in(_default_folder(model, given))
        was_chosen = stored and stored.defaults["model"] == model and not stored.config["init_from"]
        if was_chosen or (stored and model == suitable):
            return model
    return suitable


def _stored_presets(stored: Checkpoint, choices: dict[str, str], finetunes: bool) -> dict[str, str]:
    """Those that w2v chose for the run, which it keeps whatever w2v would choose today.

    Another kind of run gives none. It will be refused, with its differences.
    """
    for registry in (MODELS, TASKS):  # so that a missing plug-in is named
        registry.find(stored.config[registry.kind]["name"], stored.plugins)
    presets = stored.defaults["presets"]
    is_same_command = is_downstream(stored.config["task"]["name"]) == finetunes
    is_same_model = finetunes or presets.get("model") == choices["model"]
    if not (is_same_command and is_same_model):
        return {}
    chosen = stored.defaults["chosen"]
    return {group: name for group, name in presets.items() if group in chosen and group != "model"}


def _presets_of(config: DictConfig) -> dict[str, str]:
    return {
        group: name
        for group, name in config.hydra.runtime.choices.items()
        if name and "hydra" not in group and group not in SHORTHANDS
    }


def _expand_short_forms(config: DictConfig, given: Given) -> set[str]:
    """Sets the keys that the user's words stand for, and returns them."""
    values = _plain(config)
    task = values["task"]["name"]
    declared = declarations(TASKS[task].config, "task")
    keys = {about.alias: key for key, about in declared.items() if about.alias}
    for alias in short_forms(is_downstream(task)).keys() - keys.keys():
        require(values.get(alias) is None, f"task={task} has no use for {alias}=. Leave it out.")
    expanded = set()
    for alias, key in keys.items():
        if values.get(alias) is not None and given.values.get(key) is None:
            OmegaConf.update(config, key, values[alias], merge=False)
            expanded.add(key)

    if given.values.get("trainer.max_epochs") and "trainer.max_updates" not in given.values:
        config.trainer.max_updates = None  # or the preset's limit would cut the epochs short
        expanded.add("trainer.max_updates")
    return expanded


def short_forms(finetunes: bool) -> dict[str, Declaration]:
    """The aliases that a command's tasks declare, but for those that are a run's own settings."""
    run_settings = declarations(TrainConfig)
    return {
        about.alias: about
        for name, task in TASKS.items()
        if is_downstream(name) == finetunes
        for about in declarations(task.config).values()
        if about.alias and about.alias not in run_settings
    }


def _keep_stored_values(
    config: DictConfig, defaults: dict[str, Any], stored: Checkpoint
) -> list[str]:
    """Where the run left a setting out and still does, it keeps the value that it had.

    A setting that was given then and is left out now is not kept: the command is another one, and
    is refused if that setting decides the result. Returns lines for the log.
    """
    now = flatten(_plain(config))
    # Through the dataclasses, so that a setting newer than the run has the default that does as
    # the run did.
    before = flatten(TrainConfig.from_dict(stored.config).to_dict())
    newer = before.keys() - flatten(stored.config).keys()
    keys = {*stored.defaults["keys"], *newer} & set(defaults["keys"])
    presets = stored.defaults["presets"]
    if "model" in presets and presets != defaults["presets"]:
        keys = set()  # the user chose other presets, whose values must be compared, not replaced
    if now.get("task.layer") == AUTO:
        keys.add("task.layer")

    kept = []
    for key in sorted(keys & before.keys()):
        if before[key] != now[key]:
            OmegaConf.update(config, key, escaped(before[key]), merge=False)
            kept.append(f"{key}={before[key]}")
    return [f"The stored run keeps its {' '.join(kept)}"] if kept else []


def _select(config: DictConfig, key: str) -> Any:
    """None also for an interpolation that `awaits_job`."""
    return OmegaConf.select(config, key, throw_on_resolution_failure=False)


def _plain(config: DictConfig, resolve: bool = False) -> dict[str, Any]:
    """Without Hydra's own node, which is larger than all the settings."""
    values = {}
    for key, value in config.items_ex(resolve, keys=[key for key in config if key != "hydra"]):
        if OmegaConf.is_config(value):
            value = OmegaConf.to_container(value, resolve=resolve, throw_on_missing=resolve)
        values[str(key)] = value
    return values
