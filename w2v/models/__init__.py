"""Networks and their geometry."""

from collections.abc import Callable, Mapping
from typing import Any

from w2v.errors import require, suggest
from w2v.models.base import Encoder
from w2v.models.conformer import Conformer, ConformerConfig
from w2v.models.log_mel import LogMelConfig, LogMelModel
from w2v.models.wav2vec.config import Wav2VecConfig
from w2v.models.wav2vec.model import Wav2Vec
from w2v.models.wav2vec2 import Wav2Vec2, Wav2Vec2Config
from w2v.utils.settings import from_dict

MODELS: dict[str, tuple[type, Callable[[Any], Encoder]]] = {
    "wav2vec": (Wav2VecConfig, Wav2Vec),
    "wav2vec2": (Wav2Vec2Config, Wav2Vec2),
    "conformer": (ConformerConfig, Conformer),
    "log_mel": (LogMelConfig, LogMelModel),
}


def model_config(values: Mapping[str, Any]) -> Any:
    name = str(values.get("name"))
    require(name in MODELS, f"model.name={name} is unknown. {suggest(name, MODELS)}")
    return from_dict(MODELS[name][0], values, "model")


def build_model(config: Any) -> Encoder:
    return MODELS[config.name][1](config)
