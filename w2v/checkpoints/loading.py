"""Opening whatever a user gives as a checkpoint."""

import os
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from w2v.checkpoints import native
from w2v.checkpoints.fairseq import import_fairseq
from w2v.checkpoints.inert_pickle import load_inert
from w2v.errors import W2VError, require
from w2v.models import Wav2Vec, build_model, model_config


@dataclass
class Trained:
    model: Wav2Vec
    task: dict[str, Any]  # the settings of the task that it was trained on
    update: int


def load(checkpoint: str | os.PathLike[str]) -> Wav2Vec:
    """The model in a run folder, a w2v checkpoint or a fairseq one: on the CPU, in eval mode."""
    return load_trained(checkpoint).model


def load_trained(checkpoint: str | os.PathLike[str]) -> Trained:
    path = Path(checkpoint).expanduser()
    require(
        not str(checkpoint).startswith("hf:"),
        f"{checkpoint} names a Hugging Face model, which this version of w2v cannot load.",
    )
    require(path.exists(), f"{path} does not exist. Give a run folder or a checkpoint file.")
    with torch.random.fork_rng(devices=[]):  # building a model draws weights that are thrown away
        trained = _from_contents(_read(path), path)
    trained.model.eval()
    return trained


def _from_contents(contents: Any, path: Path) -> Trained:
    if not isinstance(contents, dict) or contents.get("format") != native.FORMAT:
        return Trained(*import_fairseq(contents, path), update=0)
    model = build_model(model_config(contents["config"]["model"]))
    weights = contents["weights"].items()
    model.load_state_dict(
        {k.removeprefix("model."): v for k, v in weights if k.startswith("model.")}
    )
    return Trained(model, contents["config"]["task"], contents["update"])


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
