"""w2v's own checkpoints: what one holds, and how it becomes a model again."""

import contextlib
import math
import os
import zipfile
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO, Any

from torch import Tensor, nn

from w2v.checkpoints.pretrained import (
    Outline,
    Pretrained,
    assign,
    check_tensors,
    settings_in,
    stored_config,
)
from w2v.errors import W2VError, require
from w2v.migrations import migrate_checkpoint
from w2v.models import build_model
from w2v.models.base import Encoder
from w2v.models.limits import SkipRandomWeights, shapes_only
from w2v.models.lora import merge_adapters
from w2v.models.recogniser import ValidationScores
from w2v.registry import MODELS, TASKS
from w2v.tasks.downstream import DownstreamTask, is_downstream
from w2v.utils.settings import map_nested
from w2v.utils.stored import DamagedFile, read_stored, write_stored

FORMAT = "w2v checkpoint"
VERSION = 4
FROZEN_FORMAT = "w2v frozen weights"
FROZEN_FILE = "encoder.pt"  # beside the checkpoints that refer to it
PRIVATE_FORMAT = "w2v private part"
PRIVATE_FOLDER = "private"  # in a run's folder: what its checkpoints leave out, so as to be shared


@dataclass
class Checkpoint:
    """Tensors and plain values. One from `w2v.save` has the defaults from `update` on."""

    config: dict[str, Any]  # every setting; at least those of `model` and `task`
    weights: dict[str, Tensor]  # the task's, with the encoder's under "model."
    vocabulary: dict[str, Any] = field(default_factory=dict)
    plugins: dict[str, str] = field(default_factory=dict)  # the modules of an outside task or model
    update: int = 0
    optimizer: dict[str, Any] | None = None
    loss_scale: dict[str, Any] | None = None
    best_loss: float = math.inf  # the lowest selection score so far
    monitor: dict[str, Any] | None = None  # what is summed for the next row of metrics
    corpus: dict[str, str] = field(default_factory=dict)  # each index's digest
    # What the user left to w2v, so that a resume decides it in the same way. `keys` lists the
    # settings that were left out, `presets` has each group's preset, `chosen` lists the groups
    # whose preset w2v chose, and `model` is the model's preset if w2v chose it.
    defaults: dict[str, Any] = field(default_factory=dict)
    falls_back_on_index: bool = False  # a resume keeps the stored index if a new scan is refused
    trusts_index: bool = False  # a resume keeps the stored index and vocabulary, unchecked
    start_digest: str | None = None  # of the weights that the run started from, if it is known
    kept_head: bool = False  # the run went on with the head of the recogniser that it started from
    unused_weights: dict[str, Tensor] = field(default_factory=dict)  # heads kept for `init_from`
    ranking: dict[str, Any] = field(default_factory=dict)  # of the validations so far
    validation: dict[str, Any] = field(default_factory=dict)  # its outputs, with their transcripts
    log_prior: Tensor | None = None  # all that a shared recogniser keeps of `validation`
    private_file: str | None = None  # in PRIVATE_FOLDER: what `shareable` left out
    frozen_id: str | None = None  # of the FROZEN_FILE that holds the weights which this one lacks
    finished: bool = False  # the run ended here
    stands_for_best: bool = False  # once finished, its folder means best.pt

    def write(self, file: IO[bytes]) -> None:
        write_stored(file, FORMAT, VERSION, vars(self))

    def shareable(self) -> "Checkpoint":
        """Without transcripts, and with only the last part of each absolute path or URL."""
        # The encoder's settings stay whole, because a plug-in may need a path to be built at all.
        config = map_nested(without_folders, self.config) | {"model": self.config["model"]}
        shared = replace(self, config=config, validation={})
        if "logits" in self.validation:
            shared.log_prior = ValidationScores(**self.validation).log_prior()
        return shared

    def write_private(self, file: IO[bytes]) -> None:
        write_stored(
            file, PRIVATE_FORMAT, 1, {"config": self.config, "validation": self.validation}
        )

    @classmethod
    def read(cls, path: Path, verify: bool = True) -> "Checkpoint":
        """With any frozen weights that it refers to."""
        checkpoint = cls.read_alone(path, verify)
        if checkpoint.frozen_id:
            file = path.resolve().with_name(FROZEN_FILE)
            frozen = read_stored(file, FROZEN_FORMAT, 1, verify) if file.is_file() else {}
            require(
                frozen.get("id") == checkpoint.frozen_id,
                f"{path} is from an unfinished run, and needs that run's {FROZEN_FILE} beside it. "
                "Copy that too, or let the run end: best.pt and last.pt then stand alone.",
            )
            checkpoint.weights = frozen["weights"] | checkpoint.weights
        return checkpoint

    @classmethod
    def read_alone(cls, path: Path, verify: bool = True) -> "Checkpoint":
        """Without frozen weights. In its run's folder, it regains its private part."""
        contents = read_stored(path, FORMAT, VERSION, verify)
        try:
            contents = migrate_checkpoint(contents)
            contents |= _private_part(path, contents.pop("private_file", None))
            return cls(**{k: v for k, v in contents.items() if k not in ("format", "version")})
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise DamagedFile(
                f"{path} lacks parts of a checkpoint ({error!r}). Use another copy of it."
            ) from error

    def check_resumable(self, path: Path) -> None:
        require(
            self.optimizer is not None,
            f"{path} holds a model, but no run to resume. Start from it with init_from=, in "
            "another run_dir.",
        )


class NativeReader:
    def __init__(self, path: Path, checkpoint: Checkpoint, files: list[Path]) -> None:
        self.path = path
        self.checkpoint = checkpoint
        self.files = files
        self.weights = check_tensors(checkpoint.weights, path)
        settings = checkpoint.config["model"]
        MODELS.find(settings["name"], checkpoint.plugins)  # names the plug-in, if it is missing
        with settings_in(path):
            config = stored_config(settings)
        self.outline = Outline(config, checkpoint.vocabulary, dict(checkpoint.config["task"]))

    def load(self) -> Pretrained:
        checkpoint = self.checkpoint
        config = self.outline.config
        weights = merge_adapters(self.weights)
        # A plug-in may tie weights or keep tensors that it does not store, so it is built for real.
        with shapes_only() if MODELS[config.name].is_built_in else SkipRandomWeights():
            model = build_model(config)
        self._fill(model, weights, "model.")
        heads = {name: weight for name, weight in weights.items() if not name.startswith("model.")}
        heads |= checkpoint.unused_weights
        pretrained = Pretrained(
            model, self.outline.task, heads, checkpoint.update, is_foreign=False
        )
        task_name = self.outline.task.get("name", "")
        if any(name.startswith("readout.") for name in heads):
            TASKS.find(task_name, checkpoint.plugins)  # a trained head is never dropped unnoticed
        if checkpoint.vocabulary and is_downstream(task_name):
            pretrained.recogniser = self._with_heads(model, heads)
        return pretrained

    def _with_heads(self, encoder: Encoder, heads: dict[str, Tensor]) -> Any:
        """The model that the checkpoint's task builds around its encoder."""
        checkpoint = self.checkpoint
        settings = self.outline.task
        task: type[DownstreamTask] = TASKS[settings["name"]].module
        with settings_in(self.path), shapes_only():
            model = task.inference_model(
                encoder, settings, checkpoint.vocabulary, checkpoint.validation
            )
        for name, head in model.named_children():
            if head is not encoder:
                self._fill(head, heads, f"{name}.")
        if checkpoint.log_prior is not None:  # it has left its run, and so has no validation
            model.log_prior = checkpoint.log_prior
        return model

    def _fill(self, module: nn.Module, weights: dict[str, Tensor], prefix: str) -> None:
        names = [name for name in weights if name.startswith(prefix)]
        state = {name.removeprefix(prefix): weights[name] for name in names}
        try:
            if any(weight.is_meta for weight in module.state_dict().values()):
                assign(module, state)
            else:
                module.load_state_dict(state)
        except RuntimeError as error:
            cause = " ".join(str(error).split())[:300]
            raise W2VError(
                f"The weights for {self.path} do not fit the model that their settings describe "
                f"({cause}). Merge any adapters into it, or use the plug-in's earlier version."
            ) from error


def is_native(path: Path) -> bool:
    """Without unpickling the file: the format's name is the first value in its pickle."""
    try:
        with zipfile.ZipFile(path) as archive:
            pickle = next(name for name in archive.namelist() if name.endswith("/data.pkl"))
            return FORMAT.encode() in archive.open(pickle).read(64)
    except Exception:  # it is no archive of torch's, or is too damaged to tell
        return False


def plugin_modules(config: dict[str, Any]) -> dict[str, str]:
    """Where an outside task or encoder is defined, so that an error can name it."""
    modules = {}
    for registry in (TASKS, MODELS):
        registration = registry.get(config[registry.kind].get("name"))
        if registration and not registration.is_built_in:
            modules[registry.kind] = registration.module.__module__
    return modules


def _private_part(checkpoint: Path, name: str | None) -> dict[str, Any]:
    """Empty for a checkpoint that has left its run. The model needs nothing of it."""
    if name:
        file = checkpoint.resolve().parent.parent / PRIVATE_FOLDER / os.path.basename(name)
        with contextlib.suppress(W2VError):
            stored = read_stored(file, PRIVATE_FORMAT, 1)
            return {
                "config": stored["config"],
                "validation": stored["validation"],
                "log_prior": None,
            }
    return {}


def without_folders(value: Any) -> Any:
    """An absolute path or a URL becomes its last part. Any other value stays as it is."""
    if isinstance(value, str) and (value.startswith(("/", "~")) or "://" in value):
        without_query = value.partition("?")[0]  # a URL's signature
        return os.path.basename(without_query.rstrip("/")).rpartition("@")[2] or value
    return value
