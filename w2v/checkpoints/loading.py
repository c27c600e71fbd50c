"""Opening whatever a user gives as a checkpoint, and saving a model as one."""

import os
import re
from dataclasses import asdict, fields
from pathlib import Path

import torch

from w2v.checkpoints import native
from w2v.checkpoints.convert import hugging_face
from w2v.checkpoints.convert.fairseq import import_fairseq
from w2v.checkpoints.convert.inert_pickle import load_inert
from w2v.checkpoints.folder import newest_whole
from w2v.checkpoints.native import Checkpoint
from w2v.checkpoints.pretrained import Pretrained, SkipRandomWeights
from w2v.errors import W2VError, require
from w2v.models import build_model, model_config
from w2v.models.asr.recogniser import Readout, ReadoutConfig, Recogniser
from w2v.models.base import Encoder
from w2v.registry import MODELS, TASKS
from w2v.utils.files import atomic_file, check_writable
from w2v.utils.settings import from_dict
from w2v.utils.stored import format_of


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
    if isinstance(model, Recogniser):
        parts = {"model": model.encoder, "readout": model.readout}
        task = model.task_settings | asdict(model.readout.config)
        vocabulary = model.vocabulary
    settings = asdict(model.config) | {"name": MODELS.name_of(type(parts["model"]))}
    config = {"model": settings, "task": task}

    weights = {}
    for name, weight in torch.nn.ModuleDict(parts).state_dict().items():
        weights[name] = (weight.float() if weight.is_floating_point() else weight).cpu()
    checkpoint = Checkpoint(config, weights, vocabulary, native.plugin_modules(config))
    out = Path(path).expanduser()
    with torch.random.fork_rng(devices=[]):
        _from_native(checkpoint, out)  # an adapter that was added would not load again
    check_writable(out, [])
    with atomic_file(out) as file:
        checkpoint.write(file)


def load_pretrained(checkpoint: str | os.PathLike[str]) -> Pretrained:
    path = _locate(checkpoint)
    with torch.random.fork_rng(devices=[]):  # building a model draws weights
        torch.default_generator.manual_seed(0)  # for those that another toolkit's file lacks
        pretrained = _read(path)
    (pretrained.recogniser or pretrained.model).eval()
    return pretrained


def _locate(checkpoint: object) -> Path:
    if not isinstance(checkpoint, str | os.PathLike):
        raise W2VError(
            f"A checkpoint is a path or hf:NAME, and not a {type(checkpoint).__name__}. To use a "
            "model, write it with w2v.save(model, PATH) first."
        )
    name = os.fspath(checkpoint)
    if name.startswith("hf:"):
        return hugging_face.download(name[3:])
    path = Path(name).expanduser()
    if not path.exists():
        on_the_hub = re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) and not path.parent.exists()
        hint = f" For the Hugging Face model of that name, write hf:{name}." if on_the_hub else ""
        raise W2VError(f"{path} does not exist. Give a run folder or a checkpoint file.{hint}")
    return path


def _read(path: Path) -> Pretrained:
    if (path / "config.json").is_file():
        return hugging_face.import_hf(path)
    if path.is_dir():
        found = newest_whole(path / "checkpoints") or newest_whole(path)
        if not found:
            raise W2VError(f"{path} has no w2v checkpoint yet. Give a run folder or a .pt file.")
        return _from_native(found[1], found[0])
    if format_of(path) == native.FORMAT:
        return _from_native(Checkpoint.read(path), path)
    try:
        contents = load_inert(path)
    except Exception as error:  # a file of any other kind can fail in any way
        cause = (str(error) or type(error).__name__).splitlines()[0][:200]
        raise W2VError(
            f"{path} is damaged or is no torch checkpoint ({cause}). "
            "Give a w2v checkpoint or a fairseq wav2vec one."
        ) from error
    return import_fairseq(contents, path)


def _from_native(checkpoint: Checkpoint, path: Path) -> Pretrained:
    def weights(owner: str) -> dict[str, torch.Tensor]:
        stored = checkpoint.weights.items()
        return {key.removeprefix(owner): value for key, value in stored if key.startswith(owner)}

    def fill(module: torch.nn.Module, owner: str) -> None:
        try:
            module.load_state_dict(weights(owner))
        except RuntimeError as error:
            cause = " ".join(str(error).split())[:300]
            raise W2VError(
                f"The weights for {path} do not fit the model that their settings describe "
                f"({cause}). Merge any adapters into it, or use the plug-in's earlier version."
            ) from error

    settings = checkpoint.config["model"]
    task = checkpoint.config["task"]
    MODELS.find(settings["name"], checkpoint.plugins)
    with SkipRandomWeights():
        model = build_model(model_config(settings))
    fill(model, "model.")
    heads = {k: v for k, v in checkpoint.weights.items() if not k.startswith("model.")}
    pretrained = Pretrained(model, task, heads | checkpoint.unused_weights, checkpoint.update)
    if checkpoint.vocabulary and "readout.head.output.bias" in heads:
        TASKS.find(task["name"], checkpoint.plugins)  # it alone can decode the head's outputs
        config = from_dict(ReadoutConfig, {f.name: task[f.name] for f in fields(ReadoutConfig)})
        readout = Readout(config, model, len(heads["readout.head.output.bias"]))
        fill(readout, "readout.")
        pretrained.recogniser = Recogniser(model, readout, task, checkpoint.vocabulary)
    return pretrained
