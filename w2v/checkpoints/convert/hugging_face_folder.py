"""The files of a folder that transformers saved: its config, preprocessor and weights."""

from pathlib import Path
from typing import Any

from torch import Tensor

from w2v.checkpoints.convert.hugging_face_tokenizer import read_json
from w2v.checkpoints.convert.inert_pickle import load_inert
from w2v.checkpoints.weights import check_tensors
from w2v.errors import W2VError, import_extra, require
from w2v.utils.settings import SAMPLE_RATE

WEIGHTS = ("model*.safetensors", "pytorch_model*.bin")  # the first that is there is used
PREPROCESSORS = ("preprocessor_config.json", "processor_config.json")
_WEIGHT_NORM = {
    "parametrizations.weight.original0": "weight_g",
    "parametrizations.weight.original1": "weight_v",
}


def read_config(folder: Path) -> dict[str, Any]:
    return read_json(folder / "config.json")


def is_recogniser(folder: Path) -> bool:
    return "ForCTC" in str(read_config(folder).get("architectures"))


def read_preprocessor(folder: Path) -> dict[str, Any]:
    """Empty if the folder has none."""
    own_file, shared_file = (read_json(folder / name) for name in PREPROCESSORS)
    preprocessor = shared_file.get("feature_extractor", {}) | own_file
    rate = preprocessor.get("sampling_rate", SAMPLE_RATE)
    require(rate == SAMPLE_RATE, f"{folder} is for audio at {rate} Hz, and w2v works at 16 kHz.")
    return preprocessor


def weight_files(folder: Path) -> list[Path]:
    """One file, or all the shards that an index names, whether or not they are there."""
    for pattern in WEIGHTS:
        if files := sorted(folder.glob(pattern)):
            whole = folder / pattern.replace("*", "")
            if whole in files:  # and not its variants, such as model.fp16.safetensors
                return [whole]
            shards = read_json(folder / f"{whole.name}.index.json").get("weight_map", {})
            return sorted({folder / Path(name).name for name in shards.values()}) or files
    return []


def map_weights(file: Path) -> dict[str, Tensor]:
    """The file is mapped, so a tensor is read only if it is used."""
    is_safetensors = file.suffix == ".safetensors"
    read = import_extra("safetensors.torch", "hf").load_file if is_safetensors else load_inert
    try:
        stored = read(file)
    except Exception as error:  # damage can surface as nearly any type
        cause = " ".join(str(error).split())[:200] or type(error).__name__
        raise W2VError(f"{file} is damaged ({cause}). Download it again.") from error
    weights = check_tensors(stored, file)
    for new, old in _WEIGHT_NORM.items():
        weights = {name.replace(new, old): weight for name, weight in weights.items()}
    return weights
