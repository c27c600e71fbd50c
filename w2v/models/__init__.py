"""Encoders and their geometry."""

import os
from collections.abc import Mapping
from typing import Any

from w2v.errors import require
from w2v.models.base import Encoder
from w2v.models.conformer import Conformer, ConformerConfig
from w2v.models.convnet import ConvNet, ConvNetConfig
from w2v.models.data2vec2 import Data2Vec2, Data2Vec2Config
from w2v.models.limits import build_within_limits
from w2v.models.log_mel import LogMelConfig, LogMelModel
from w2v.models.w2v_bert import W2vBert, W2vBertConfig
from w2v.models.wav2vec import Wav2Vec, Wav2VecConfig
from w2v.models.wav2vec2 import Wav2Vec2, Wav2Vec2Config
from w2v.models.wav2vec2_variants import (
    Data2Vec,
    Data2VecConfig,
    Hubert,
    HubertConfig,
    WavLM,
    WavLMConfig,
)
from w2v.registry import MODELS
from w2v.utils.settings import from_dict


def register_model(
    name: str, config: type, model: type[Encoder], presets: str | os.PathLike[str] | None = None
) -> None:
    """Make `model=NAME` build `model(config())`. `presets` is a folder of Hydra groups."""
    require(
        isinstance(model, type) and issubclass(model, Encoder),
        f"Cannot register model {name!r}: {model!r} must extend w2v.Encoder.",
    )
    MODELS.add(name, config, model, presets)


def model_config(values: Mapping[str, Any]) -> Any:
    return from_dict(MODELS.find(str(values.get("name"))).schema(), values, "model")


def build_model(config: Any) -> Encoder:
    registration = MODELS.find(config.name)
    if not registration.is_built_in:  # a plug-in sets its own limits, and may need real weights
        return registration.module(config)
    return build_within_limits("The model", lambda: registration.module(config))


register_model("wav2vec", Wav2VecConfig, Wav2Vec)
register_model("wav2vec2", Wav2Vec2Config, Wav2Vec2)
register_model("conformer", ConformerConfig, Conformer)
register_model("convnet", ConvNetConfig, ConvNet)
register_model("hubert", HubertConfig, Hubert)
register_model("wavlm", WavLMConfig, WavLM)
register_model("data2vec", Data2VecConfig, Data2Vec)
register_model("data2vec2", Data2Vec2Config, Data2Vec2)
register_model("w2v_bert", W2vBertConfig, W2vBert)
register_model("log_mel", LogMelConfig, LogMelModel)
