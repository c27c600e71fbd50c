"""Networks and their geometry."""

from collections.abc import Mapping
from typing import Any

from w2v.errors import require, suggest
from w2v.models.wav2vec import Wav2Vec
from w2v.models.wav2vec_config import Wav2VecConfig
from w2v.settings import from_dict

MODELS = {"wav2vec": (Wav2VecConfig, Wav2Vec)}


def model_config(values: Mapping[str, Any]) -> Wav2VecConfig:
    name = str(values.get("name"))
    require(name in MODELS, f"model.name={name} is unknown. {suggest(name, MODELS)}")
    return from_dict(MODELS[name][0], values, "model")


def build_model(config: Wav2VecConfig) -> Wav2Vec:
    return MODELS[config.name][1](config)
