"""Opening whatever a user gives as a checkpoint, and saving a model as one."""

import contextlib
import os
import re
from collections.abc import Iterator
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

import torch

from w2v.checkpoints.convert import hub
from w2v.checkpoints.convert.fairseq import fairseq_architecture, import_fairseq
from w2v.checkpoints.convert.fairseq_transformer import (
    import_transformer,
    is_transformer,
    transformer_outline,
)
from w2v.checkpoints.convert.hugging_face_import import hf_outline, import_hf
from w2v.checkpoints.convert.inert_pickle import load_inert
from w2v.checkpoints.files import files_of_run_around, split_language
from w2v.checkpoints.folder import chosen_checkpoint
from w2v.checkpoints.native import FORMAT, Checkpoint, plugin_modules
from w2v.checkpoints.pretrained import Outline, Pretrained, settings_in, stored_config
from w2v.checkpoints.weights import SkipRandomWeights, assign, check_tensors, shapes_only
from w2v.errors import W2VError, require
from w2v.models import build_model
from w2v.models.asr.recogniser import Readout, ReadoutConfig, Recogniser, ValidationScores
from w2v.models.base import Encoder
from w2v.models.lora import merge_adapters
from w2v.registry import MODELS, TASKS
from w2v.utils.files import atomic_file
from w2v.utils.outputs import TORCH_EXTENSIONS, Output, guard
from w2v.utils.settings import check_types, from_dict
from w2v.utils.stored import format_of

_MALFORMED = (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, RuntimeError)


def load(checkpoint: str | os.PathLike[str]) -> Encoder:
    """The model in a run folder, a checkpoint file or `hf:NAME`: on the CPU, in eval mode."""
    pretrained = load_pretrained(checkpoint)
    return pretrained.recogniser or pretrained.model


def save(model: Encoder, path: str | os.PathLike[str]) -> None:
    """Write an encoder or a recogniser as a checkpoint that every command takes."""
    require(
        isinstance(model, Encoder),
        f"w2v.save takes a model from w2v.load, or another w2v.Encoder, and not a "
        f"{type(model).__name__}. For a task give its .model, and for a wrapper its .module.",
    )
    parts: dict[str, torch.nn.Module] = {"model": model}
    task = {}
    vocabulary = {}
    validation = {}
    if isinstance(model, Recogniser):
        parts = {"model": model.encoder, "readout": model.readout}
        task = model.task_settings | asdict(model.readout.config)
        vocabulary = model.vocabulary
        validation = vars(model.validation) if model.validation else {}
    settings = asdict(model.config) | {"name": MODELS.name_of(type(parts["model"]))}
    config = {"model": settings, "task": task}

    weights = {}
    for name, weight in torch.nn.ModuleDict(parts).state_dict().items():
        weights[name] = (weight.float() if weight.is_floating_point() else weight).cpu()
    checkpoint = Checkpoint(config, weights, vocabulary, plugin_modules(config))
    checkpoint.validation = validation
    out = Path(path).expanduser()
    with torch.random.fork_rng(devices=[]):
        _from_native(checkpoint, out)  # an adapter that was added would not load again
    output = Output(out, "a torch checkpoint", TORCH_EXTENSIONS, key="path")
    # A run's own checkpoint has an optimiser's state, which this one would not bring back.
    with guard(output, files_of_run_around(Path(os.path.realpath(out)))), atomic_file(out) as file:
        checkpoint.write(file)


def load_pretrained(checkpoint: str | os.PathLike[str]) -> Pretrained:
    path, language = _locate(checkpoint)
    with _reading(path), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)  # for weights that another toolkit's file lacks
        if _is_hugging_face(path):
            pretrained = import_hf(path, language)
        elif found := _native(path, verify=True):
            pretrained = _from_native(found[1], found[0])
        elif is_transformer(contents := _foreign(path)):
            pretrained = import_transformer(contents, path)
        else:
            pretrained = import_fairseq(contents, path)
    (pretrained.recogniser or pretrained.model).eval()
    return pretrained


def read_outline(checkpoint: str | os.PathLike[str]) -> Outline:
    path, language = _locate(checkpoint)
    with _reading(path):
        if _is_hugging_face(path):
            return hf_outline(path, language)
        if found := _native(path, verify=False):
            path, stored = found
            config = _native_architecture(stored, path)
            return Outline(config, stored.vocabulary, dict(stored.config["task"]))
        if is_transformer(contents := _foreign(path)):
            return transformer_outline(contents, path)
        return Outline(fairseq_architecture(contents, path))


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    """Any part of a file's structure may be missing, or be something else."""
    try:
        yield
    except OSError as error:
        raise W2VError(f"Cannot read {path}: {error.strerror or error}. Check it.") from error
    except _MALFORMED as error:
        cause = " ".join(f"{type(error).__name__}: {error}".split())[:200]
        raise W2VError(
            f"{path} is damaged, or is not laid out as its kind should be ({cause}). Use another "
            "copy of it."
        ) from error


def _locate(checkpoint: object) -> tuple[Path, str | None]:
    """The file or folder, and any language whose adapters the name asks for."""
    if not isinstance(checkpoint, str | os.PathLike):
        raise W2VError(
            f"A checkpoint is a path or hf:NAME, and not a {type(checkpoint).__name__}. To use a "
            "model, write it with w2v.save(model, PATH) first."
        )
    name, language = split_language(os.fspath(checkpoint))
    if name.startswith("hf:"):
        return hub.fetch(name[3:], language), language
    path = Path(name).expanduser()
    if not path.exists():
        on_the_hub = re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) and not path.parent.exists()
        hint = f" For the Hugging Face model of that name, write hf:{name}." if on_the_hub else ""
        raise W2VError(f"{path} does not exist. Give a run folder or a checkpoint file.{hint}")
    return path, language


def _is_hugging_face(path: Path) -> bool:
    return (path / "config.json").is_file()


def _native(path: Path, verify: bool) -> tuple[Path, Checkpoint] | None:
    """None for another toolkit's file."""
    if not path.is_dir():
        return (path, Checkpoint.read(path, verify)) if format_of(path) == FORMAT else None
    found = chosen_checkpoint(path / "checkpoints", verify) or chosen_checkpoint(path, verify)
    require(found, f"{path} has no w2v checkpoint yet. Give a run folder or a .pt file.")
    return found


def _foreign(path: Path) -> Any:
    try:
        return load_inert(path)
    except Exception as error:  # a file of any other kind can fail in any way
        cause = (str(error).strip() or type(error).__name__).splitlines()[0][:200]
        raise W2VError(
            f"{path} is damaged or is no torch checkpoint ({cause}). "
            "Give a w2v checkpoint or one from fairseq."
        ) from error


def _native_architecture(checkpoint: Checkpoint, path: Path) -> Any:
    settings = checkpoint.config["model"]
    MODELS.find(settings["name"], checkpoint.plugins)
    with settings_in(path):
        return stored_config(settings)


def _from_native(checkpoint: Checkpoint, path: Path) -> Pretrained:
    stored = merge_adapters(check_tensors(checkpoint.weights, path))

    def fill(module: torch.nn.Module, owner: str) -> None:
        weights = {k.removeprefix(owner): v for k, v in stored.items() if k.startswith(owner)}
        try:
            if any(weight.is_meta for weight in module.state_dict().values()):
                assign(module, weights)
            else:
                module.load_state_dict(weights)
        except RuntimeError as error:
            cause = " ".join(str(error).split())[:300]
            raise W2VError(
                f"The weights for {path} do not fit the model that their settings describe "
                f"({cause}). Merge any adapters into it, or use the plug-in's earlier version."
            ) from error

    config = _native_architecture(checkpoint, path)
    task = checkpoint.config["task"]
    # A plug-in may tie weights, or keep tensors that it does not store, so it is built for real.
    with shapes_only() if MODELS[config.name].is_built_in else SkipRandomWeights():
        model = build_model(config)
    fill(model, "model.")
    heads = {k: v for k, v in stored.items() if not k.startswith("model.")}
    pretrained = Pretrained(model, task, heads | checkpoint.unused_weights, checkpoint.update)
    pretrained.is_foreign = False
    if checkpoint.vocabulary and "readout.head.output.bias" in heads:
        TASKS.find(task["name"], checkpoint.plugins)  # it alone can decode the head's outputs
        own = {
            field.name: task[field.name] for field in fields(ReadoutConfig) if field.name in task
        }
        with settings_in(path), shapes_only():
            check_types(ReadoutConfig, own, "task")
            outputs = len(heads["readout.head.output.bias"])
            readout = Readout(from_dict(ReadoutConfig, own), model, outputs)
        fill(readout, "readout.")
        validation = ValidationScores.of(checkpoint.validation, outputs)
        pretrained.recogniser = Recogniser(model, readout, task, checkpoint.vocabulary, validation)
    return pretrained
