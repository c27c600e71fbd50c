"""Opening whatever a user gives as a checkpoint."""

import os
import zipfile
from dataclasses import fields
from pathlib import Path
from typing import Any

import torch

from w2v.checkpoints import native
from w2v.checkpoints.convert import hugging_face
from w2v.checkpoints.convert.fairseq import import_fairseq
from w2v.checkpoints.convert.inert_pickle import load_inert
from w2v.checkpoints.pretrained import Pretrained, SkipRandomWeights
from w2v.errors import W2VError, require
from w2v.models import build_model, model_config
from w2v.models.asr.recogniser import Readout, ReadoutConfig, Recogniser
from w2v.models.base import Encoder
from w2v.utils.settings import from_dict


def load(checkpoint: str | os.PathLike[str]) -> Encoder:
    """The model in a run folder, a checkpoint file or `hf:NAME`: on the CPU, in eval mode."""
    trained = load_pretrained(checkpoint)
    return trained.recogniser or trained.model


def load_pretrained(checkpoint: str | os.PathLike[str]) -> Pretrained:
    name = os.fspath(checkpoint)
    path = hugging_face.download(name[3:]) if name.startswith("hf:") else Path(name).expanduser()
    require(path.exists(), f"{path} does not exist. Give a run folder or a checkpoint file.")
    with torch.random.fork_rng(devices=[]):  # building a model draws weights
        torch.default_generator.manual_seed(0)  # for those that another toolkit's file lacks
        if (path / "config.json").is_file():
            trained = hugging_face.import_hf(path)
        else:
            trained = _from_contents(_read(path), path)
    (trained.recogniser or trained.model).eval()
    return trained


def _from_contents(contents: Any, path: Path) -> Pretrained:
    if not isinstance(contents, dict) or contents.get("format") != native.FORMAT:
        return Pretrained(*import_fairseq(contents, path))

    def weights(owner: str) -> dict[str, torch.Tensor]:
        stored = contents["weights"].items()
        return {key.removeprefix(owner): value for key, value in stored if key.startswith(owner)}

    with SkipRandomWeights():
        model = build_model(model_config(contents["config"]["model"]))
    task = contents["config"]["task"]
    model.load_state_dict(weights("model."))
    trained = Pretrained(model, task, contents["update"])
    if head := weights("readout."):
        settings = {field.name: task[field.name] for field in fields(ReadoutConfig)}
        readout = Readout(from_dict(ReadoutConfig, settings), model, len(head["head.output.bias"]))
        readout.load_state_dict(head)
        trained.recogniser = Recogniser(model, readout, task["name"], contents["vocabulary"])
    return trained


def _read(path: Path) -> Any:
    if path.is_dir():
        found = native.newest_whole(path / "checkpoints") or native.newest_whole(path)
        if not found:
            raise W2VError(f"{path} has no w2v checkpoint yet. Give a run folder or a .pt file.")
        return found[1]
    if _looks_native(path):
        return native.read_checkpoint(path)
    try:
        return load_inert(path)
    except Exception as error:  # a file of any other kind can fail in any way
        raise W2VError(
            f"{path} is damaged or is no torch checkpoint ({str(error).splitlines()[0][:200]}). "
            "Give a w2v checkpoint or a fairseq wav2vec one."
        ) from error


def _looks_native(path: Path) -> bool:
    """The format's name is the first value pickled, in the archive's first member."""
    with path.open("rb") as file:
        return native.FORMAT.encode() in file.read(512) and zipfile.is_zipfile(path)
