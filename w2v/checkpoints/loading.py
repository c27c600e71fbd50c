"""Opening whatever a user gives as a checkpoint, and saving a model as one."""

import contextlib
import functools
import hashlib
import os
import re
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from w2v.checkpoints.convert import hub
from w2v.checkpoints.convert.fairseq import FairseqFile, Wav2VecReader, kind_of
from w2v.checkpoints.convert.fairseq_data2vec2 import DATA2VEC2, Data2Vec2Reader
from w2v.checkpoints.convert.fairseq_transformer import (
    TRANSFORMERS,
    TransformerReader,
    encoder_options,
)
from w2v.checkpoints.convert.hugging_face_import import HuggingFaceReader, ModelFolder
from w2v.checkpoints.folder import chosen_checkpoint, files_of, files_of_run_around
from w2v.checkpoints.native import Checkpoint, NativeReader, is_native, plugin_modules
from w2v.checkpoints.pretrained import Outline, Pretrained, Reader
from w2v.errors import W2VError, cause_of, require
from w2v.models.base import Encoder
from w2v.models.recogniser import FineTuned
from w2v.registry import MODELS
from w2v.utils.files import atomic_file
from w2v.utils.outputs import TORCH_EXTENSIONS, Output, guard

_MALFORMED = (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, RuntimeError)


class CheckpointSource:
    """A checkpoint of any format. It is parsed once, when something is first asked of it."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __str__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process gets only the name, and maps the same files for itself."""
        return CheckpointSource, (self.name,)

    @functools.cached_property
    def outline(self) -> Outline:
        return self._reader.outline

    @functools.cached_property
    def files(self) -> list[Path]:
        """What no output may replace. For a checkpoint of a run, that is the whole run."""
        return self._reader.files

    def digest(self) -> str:
        """A hash of the weights alone. If first asked for after `load`, it reopens the files."""
        return self._digest

    def load(self) -> Pretrained:
        """The model, on the CPU and in eval mode."""
        reader = self._reader
        self.outline = reader.outline
        self.files = reader.files
        # The model takes the reader's tensors, and training changes them in place.
        del self._reader
        with _reading(self.name), torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)  # for weights that another toolkit's file lacks
            pretrained = reader.load()
        (pretrained.recogniser or pretrained.model).eval()
        return pretrained

    @functools.cached_property
    def _reader(self) -> Reader:
        with _reading(self.name):
            return _open(self.name)

    @functools.cached_property
    def _digest(self) -> str:
        weights = self._reader.weights
        digest = hashlib.sha256()
        for name in sorted(weights, key=str):
            values = weights[name].detach().contiguous().flatten()
            digest.update(values.view(torch.uint8).numpy().data)
        return digest.hexdigest()[:32]


def open_checkpoint(name: str | os.PathLike[str]) -> CheckpointSource:
    """`name` is a run folder, a w2v or fairseq file, a Hugging Face folder, or hf:NAME."""
    require(
        isinstance(name, str | os.PathLike),
        f"A checkpoint is a path or hf:NAME, and not a {type(name).__name__}. To use a model, "
        "write it with w2v.save(model, PATH) first.",
    )
    return CheckpointSource(os.fspath(name))


def load(checkpoint: str | os.PathLike[str]) -> Encoder:
    """The model in a run folder, a checkpoint file or `hf:NAME`: on the CPU, in eval mode."""
    pretrained = open_checkpoint(checkpoint).load()
    return pretrained.recogniser or pretrained.model


def save(model: Encoder, path: str | os.PathLike[str], overwrite: bool = False) -> None:
    """Write an encoder or a recogniser as a checkpoint that every command takes.

    It holds no transcript and no path. Only with `overwrite` does it replace a file that
    w2v did not write.
    """
    require(
        isinstance(model, Encoder),
        f"w2v.save takes a model from w2v.load, or another w2v.Encoder, and not a "
        f"{type(model).__name__}. For a task give its .model, and for a wrapper its .module.",
    )
    out = Path(path).expanduser()
    checkpoint = _checkpoint_of(model)
    # Refuse now what would not load later, such as a model that the caller added adapters to.
    with torch.random.fork_rng(devices=[]):
        NativeReader(out, checkpoint, files=[]).load()
    output = Output(out, "a torch checkpoint", TORCH_EXTENSIONS, key="path", overwrite=overwrite)
    # A run's checkpoints are never replaced, because this one has no optimiser state.
    with guard(output, files_of_run_around(out)), atomic_file(out) as file:
        checkpoint.shareable().write(file)


def _checkpoint_of(model: Encoder) -> Checkpoint:
    checkpoint = Checkpoint({"task": {}}, {})
    parts: dict[str, torch.nn.Module] = {"model": model}
    if isinstance(model, FineTuned):
        parts = {"model": model.encoder, "readout": model.readout}
        checkpoint.config["task"] = model.task_settings | asdict(model.readout.config)
        checkpoint.vocabulary = model.vocabulary
        checkpoint.log_prior = model.log_prior
    encoder_name = MODELS.name_of(type(parts["model"]))
    checkpoint.config["model"] = asdict(model.config) | {"name": encoder_name}
    checkpoint.plugins = plugin_modules(checkpoint.config)
    for name, weight in torch.nn.ModuleDict(parts).state_dict().items():
        checkpoint.weights[name] = (weight.float() if weight.is_floating_point() else weight).cpu()
    return checkpoint


def _open(name: str) -> Reader:
    name, language = _split_language(name)
    if name.startswith("hf:"):
        return HuggingFaceReader(hub.fetch(name.removeprefix("hf:"), language), language)
    path = Path(name).expanduser()
    if not path.exists():
        is_hub_name = re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) and not path.parent.exists()
        hint = f" For the Hugging Face model of that name, write hf:{name}." if is_hub_name else ""
        raise W2VError(f"{path} does not exist. Give a run folder or a checkpoint file.{hint}")
    require(
        not (path / "adapter_config.json").is_file(),
        f"{path} holds PEFT's adapters, which w2v cannot apply. Merge them into their base model "
        "with PEFT's merge_and_unload(), and save_pretrained() the result in a new folder.",
    )
    if (path / "config.json").is_file():
        return HuggingFaceReader(ModelFolder(path), language)
    if path.is_dir():
        chosen = chosen_checkpoint(path / "checkpoints") or chosen_checkpoint(path)
        if not chosen and ModelFolder(path).weight_files():
            raise W2VError(f"{path} has a model's weights, but no config.json. Download that too.")
        if not chosen:
            raise W2VError(f"{path} has no w2v checkpoint yet. Give a run folder or a .pt file.")
        return NativeReader(*chosen, files_of(path))
    if is_native(path):
        return NativeReader(path, Checkpoint.read(path), files_of(path))
    file = FairseqFile(path)
    if kind_of(encoder_options(file)) == DATA2VEC2:
        return Data2Vec2Reader(file)
    return TransformerReader(file) if file.kind in TRANSFORMERS else Wav2VecReader(file)


def _split_language(name: str) -> tuple[str, str | None]:
    """MMS's language follows a colon, as in hf:NAME:fra and FOLDER:fra. A real path stays whole."""
    model, _, language = name.rpartition(":")
    if name.startswith("hf:"):
        return (name, None) if model == "hf" else (model, language)
    is_folder = model and os.path.isfile(os.path.expanduser(f"{model}/config.json"))
    if is_folder and not os.path.exists(os.path.expanduser(name)):
        return model, language
    return name, None


@contextlib.contextmanager
def _reading(name: str) -> Iterator[None]:
    """Any part of a damaged file may be missing or of another type, so each error is caught."""
    try:
        yield
    except OSError as error:
        raise W2VError(f"Cannot read {name}: {error.strerror or error}. Check it.") from error
    except _MALFORMED as error:
        raise W2VError(
            f"{name} is damaged, or is not laid out as its kind should be ({cause_of(error)}). "
            "Use another copy of it."
        ) from error
