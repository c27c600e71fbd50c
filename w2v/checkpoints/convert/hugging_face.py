"""Writing an encoder, with any heads that transformers has, in the folder layout of that."""

import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from w2v.checkpoints.convert.hugging_face_families import (
    CONV_KEYS,
    FAMILIES,
    PRE_TRAINING_HEADS,
    WAV2VEC2,
)
from w2v.checkpoints.convert.hugging_face_tokenizer import tokenizer_files
from w2v.checkpoints.convert.renaming import renamed
from w2v.checkpoints.pretrained import Pretrained, flat_weights
from w2v.errors import import_extra, require
from w2v.models.asr.recogniser import ReadoutConfig, Recogniser
from w2v.models.base import Encoder
from w2v.models.w2v_bert import ADAPTER, BINS, JOINED
from w2v.tasks.masked_contrastive import MaskedContrastiveConfig, MaskedContrastiveTask
from w2v.text.tokens import Tokens
from w2v.utils.files import scratch_folder
from w2v.utils.settings import SAMPLE_RATE

_MODEL_TYPES = {family.name: model_type for model_type, family in FAMILIES.items()}
_ELSEWHERE = "format=onnx takes any model."


def their_name(name: str) -> str:
    """Of a weight of wav2vec 2.0, or of its pre-training heads."""
    if name.startswith(tuple(PRE_TRAINING_HEADS)):
        return renamed(name, PRE_TRAINING_HEADS)
    return WAV2VEC2.body + renamed(name, WAV2VEC2.names)


def hf_problem(
    encoder: Any, readout: ReadoutConfig | None = None, vocabulary: dict[str, Any] | None = None
) -> str | None:
    """Why transformers cannot express an encoder with this config, or a recogniser on it."""
    family = FAMILIES.get(_MODEL_TYPES.get(encoder.name, ""))
    if not family:
        return (
            f"transformers has no {encoder.name} encoder: format=hf is for wav2vec 2.0, HuBERT, "
            f"WavLM, data2vec and w2v-BERT. {_ELSEWHERE}"
        )
    # Settings that this family has no name for must be as transformers builds it.
    usual = {"conv_norm": "layer", "norm_first": False, "adapter_width": None}
    for key, value in usual.items():
        if key not in family.settings and getattr(encoder, key, value) != value:
            return f"transformers has no {encoder.name} with model.{key} set so. {_ELSEWHERE}"
    if not readout or not vocabulary:
        return None
    last = ADAPTER if getattr(encoder, "adapter_layers", 0) else "c"
    is_linear = not (readout.head.layers or readout.log_mel or readout.standardise)
    # A block's output is the last one's of a shallower model, unless a norm follows that.
    is_block = readout.layer.startswith("block.") and not getattr(encoder, "norm_first", False)
    is_read = len(readout.layers) == 1 and (readout.layer in ("c", last) or is_block)
    if not (is_linear and is_read and "tokens" in vocabulary):
        return (
            "transformers has only a linear CTC head, straight on the last layer. For that, "
            f"fine-tune with task=ctc and recipe=full or recipe=lora. {_ELSEWHERE}"
        )
    tokens = Tokens.of(vocabulary)
    is_glued = tokens.separator and any(
        tokens.separator in n != tokens.separator for n in tokens.names
    )
    if (
        tokens.replabel
        or tokens.surround not in ("", tokens.separator)
        or is_glued
        or not tokens.by_letters
    ):
        return (
            "transformers' tokenizer has no phone lexicon, word pieces, task.replabel or "
            f"task.surround. For it, fine-tune with recipe=full on letters. {_ELSEWHERE}"
        )
    return None


def export_hf(pretrained: Pretrained, out: Path) -> str:
    """Returns the transformers class that loads the folder."""
    model = pretrained.model
    recogniser = pretrained.recogniser
    config = model.config
    head = (recogniser.readout.config, recogniser.vocabulary) if recogniser else (None, None)
    require(not (problem := hf_problem(config, *head)), str(problem))
    require(
        not out.exists() or (out.is_dir() and not any(out.iterdir())),
        f"out={out} exists already. Give the name of a new folder.",
    )
    family = FAMILIES[_MODEL_TYPES[config.name]]
    layer = recogniser.readout.config.layer if recogniser else model.layer_names()[-1]
    settings = _settings(model, layer)
    preprocessor = _preprocessor(config)
    files: dict[str, Any] = {"config.json": settings, "preprocessor_config.json": preprocessor}
    weights = {
        family.body + renamed(name, family.names): _in_their_shape(name, weight)
        for name, weight in model.weights_for(layer).items()
    }
    kind = "Model"
    if recogniser:
        kind = "ForCTC"
        tokens = Tokens.of(recogniser.vocabulary)
        weights |= _linear_head(recogniser)
        settings |= {"vocab_size": len(tokens.names), "pad_token_id": tokens.blank}
        settings |= {"bos_token_id": None, "eos_token_id": None}
        files |= tokenizer_files(recogniser.vocabulary)
        processor = "Wav2Vec2BertProcessor" if config.name == "w2v_bert" else "Wav2Vec2Processor"
        preprocessor["processor_class"] = processor
    elif (
        family is WAV2VEC2 and config.vq_type != "none" and "quantizer.codebook" in pretrained.heads
    ):
        kind = "ForPreTraining"
        with torch.random.fork_rng(devices=[]):  # its heads are those of transformers' model
            objective = MaskedContrastiveTask(MaskedContrastiveConfig(), model)  # type: ignore[arg-type]
        pretrained.give_heads_to(objective)
        weights = {their_name(name): weight for name, weight in flat_weights(objective).items()}
        book = weights["quantizer.codevectors"].expand(config.vq_groups, -1, -1)
        weights["quantizer.codevectors"] = book.flatten(0, 1)[None]
        settings["codevector_dim"] = config.vq_groups * book.shape[2]
    settings["architectures"] = [family.classes + kind]

    save = import_extra("safetensors.torch", "hf").save
    with scratch_folder(out) as scratch:  # it appears whole or not at all
        (folder := scratch / "model").mkdir()
        for name, contents in files.items():
            (folder / name).write_text(json.dumps(contents, indent=2) + "\n")
        tensors = {name: weight.contiguous() for name, weight in weights.items()}
        (folder / "model.safetensors").write_bytes(save(tensors, {"format": "pt"}))
        folder.replace(out)
    return family.classes + kind


def _settings(model: Encoder, layer: str) -> dict[str, Any]:
    """Of the model that ends at this layer."""
    config = model.config
    family = FAMILIES[_MODEL_TYPES[config.name]]
    settings: dict[str, Any] = {"model_type": _MODEL_TYPES[config.name]}
    settings |= {key: possible[0] for key, possible in family.fixed.items()}
    settings |= {key: getattr(config, ours) for ours, (key, _) in family.settings.items()}
    settings |= {"intermediate_size": config.inner_width, "layerdrop": 0.0}
    if layer.startswith("block."):
        settings["num_hidden_layers"] = int(layer.removeprefix("block.")) + 1
    if config.name == "w2v_bert":
        return settings | {"add_adapter": layer == ADAPTER, "output_hidden_size": config.width}
    columns = zip(*config.conv_feature_layers, strict=True)
    return settings | dict(zip(CONV_KEYS, columns, strict=True))


def _preprocessor(config: Any) -> dict[str, Any]:
    if config.name == "w2v_bert":
        bins = {"feature_size": BINS, "num_mel_bins": BINS, "stride": JOINED}
        own = {"feature_extractor_type": "SeamlessM4TFeatureExtractor", "padding_value": 1.0}
        return own | bins | {"sampling_rate": SAMPLE_RATE, "return_attention_mask": True}
    return {
        "feature_extractor_type": "Wav2Vec2FeatureExtractor",
        "sampling_rate": SAMPLE_RATE,
        "do_normalize": config.normalize,
        "return_attention_mask": config.conv_norm == "layer",
    }


def _in_their_shape(name: str, weight: Tensor) -> Tensor:
    if name.endswith(("conv.gate.weight", "conv.out.weight")):  # convolutions of one tap
        return weight[..., None]
    if name.endswith("depthwise.weight"):
        return weight.squeeze(2)
    return weight[None] if name.endswith("gate_gain") else weight


def _linear_head(recogniser: Recogniser) -> dict[str, Tensor]:
    """With any standardisation of channels folded in."""
    readout = recogniser.readout
    weight, bias = (own.detach() for own in (readout.head.output.weight, readout.head.output.bias))
    if readout.config.standardise_channels:
        weight = weight / readout.channel_deviation
        bias = bias - weight @ readout.channel_mean
    return {"lm_head.weight": weight, "lm_head.bias": bias}
