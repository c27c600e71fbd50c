"""Export to a folder that transformers loads: an encoder, with any heads that it has there."""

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
from w2v.checkpoints.convert.hugging_face_import import PHONEME_TOKENIZER
from w2v.checkpoints.convert.importing import are_capitals, last_layer, renamed
from w2v.checkpoints.pretrained import Pretrained, flat_weights
from w2v.errors import W2VError, import_extra, require
from w2v.models.base import Encoder
from w2v.models.classifier import Classifier, PooledConfig
from w2v.models.recogniser import AUTO, FineTuned, ReadoutConfig
from w2v.models.w2v_bert import ADAPTER, BINS, JOINED
from w2v.tasks.masked_contrastive import MaskedContrastiveConfig, MaskedContrastiveTask
from w2v.text.tokens import Tokens
from w2v.utils.files import scratch_folder
from w2v.utils.settings import SAMPLE_RATE

_MODEL_TYPES = {family.name: model_type for model_type, family in FAMILIES.items()}
_ELSEWHERE = "format=onnx takes any model."


def their_name(name: str) -> str:
    """What transformers calls a weight of wav2vec 2.0, or of its pre-training heads."""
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
    last = last_layer(encoder)
    is_linear = not (readout.head.layers or readout.log_mel or readout.standardise)
    # A head on an inner block is exported as a shallower model, unless a final norm would follow.
    is_block = readout.layer.startswith("block.") and not getattr(encoder, "norm_first", False)
    is_read = len(readout.layers) == 1 and (readout.layer in ("c", last) or is_block)
    if isinstance(readout, PooledConfig):
        if readout.silence_ms:
            return (
                "This classifier adds silence around the audio, which transformers cannot do. For "
                f"that, fine-tune with task.silence_ms=0. {_ELSEWHERE}"
            )
        if (
            is_linear
            and readout.spans == 1
            and (readout.layer in (AUTO, "c") or (is_block and is_read))
        ):
            return None
        return (
            "transformers' classifier is linear, and reads the mean of one block or of a mix of "
            f"all. For that, fine-tune without head=, task.spans and task.layer. {_ELSEWHERE}"
        )
    if not (is_linear and is_read and "tokens" in vocabulary):
        return (
            "transformers has only a linear CTC head, straight on the last layer. For that, "
            f"fine-tune with task=ctc and recipe=full or recipe=lora. {_ELSEWHERE}"
        )
    tokens = Tokens.of(vocabulary)
    separator = tokens.separator
    has_pieces = separator and any(separator in name and name != separator for name in tokens.names)
    if (
        tokens.replabel
        or tokens.surround not in ("", separator)
        or has_pieces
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
    readout = recogniser.readout.config if recogniser else None
    if problem := hf_problem(config, readout, recogniser.vocabulary if recogniser else None):
        raise W2VError(problem)
    require(
        not out.exists() or (out.is_dir() and not any(out.iterdir())),
        f"out={out} exists already. Give the name of a new folder.",
    )
    family = FAMILIES[_MODEL_TYPES[config.name]]
    layer = readout.layers[0] if readout else model.layer_names()[-1]
    settings = _settings(model, layer)
    preprocessor = _preprocessor(config)
    files: dict[str, Any] = {"config.json": settings, "preprocessor_config.json": preprocessor}
    weights = {
        family.body + renamed(name, family.names): _in_their_shape(name, weight)
        for name, weight in model.weights_for(layer).items()
    }
    kind = "Model"
    if isinstance(recogniser, Classifier):
        kind = "ForSequenceClassification"
        weights |= _classifier_head(recogniser)
        settings |= {
            "id2label": dict(enumerate(recogniser.labels)),
            "label2id": {label: number for number, label in enumerate(recogniser.labels)},
            "classifier_proj_size": len(recogniser.labels),
            "use_weighted_layer_sum": "layer_weights" in weights,
        }
    elif recogniser:
        kind = "ForCTC"
        tokens = Tokens.of(recogniser.vocabulary)
        weights |= _linear_head(recogniser)
        settings |= {"vocab_size": len(tokens.names), "pad_token_id": tokens.blank}
        settings |= {"bos_token_id": None, "eos_token_id": None}
        files |= tokenizer_files(recogniser.vocabulary)
        processor = "Wav2Vec2BertProcessor" if config.name == "w2v_bert" else "Wav2Vec2Processor"
        preprocessor["processor_class"] = processor
    elif (
        family is WAV2VEC2 and "quantizer.codebook" in pretrained.heads and config.vq_type != "none"
    ):
        kind = "ForPreTraining"
        # This task has the same heads as transformers' model for pre-training.
        with torch.random.fork_rng(devices=[]):
            objective = MaskedContrastiveTask(MaskedContrastiveConfig(), model)  # type: ignore[arg-type]
        pretrained.give_heads_to(objective)
        weights = {their_name(name): weight for name, weight in flat_weights(objective).items()}
        book = weights["quantizer.codevectors"].expand(config.vq_groups, -1, -1)
        weights["quantizer.codevectors"] = book.flatten(0, 1)[None]
        settings["codevector_dim"] = config.vq_groups * book.shape[2]
    settings["architectures"] = [family.classes + kind]

    save = import_extra("safetensors.torch", "hf").save
    with scratch_folder(out) as scratch:  # it appears whole or not at all
        folder = scratch / "model"
        folder.mkdir()
        for name, contents in files.items():
            (folder / name).write_text(json.dumps(contents, indent=2) + "\n")
        tensors = {name: weight.contiguous() for name, weight in weights.items()}
        (folder / "model.safetensors").write_bytes(save(tensors, {"format": "pt"}))
        folder.replace(out)
    return family.classes + kind


def tokenizer_files(vocabulary: dict[str, Any]) -> dict[str, Any]:
    """The contents of the files of transformers' CTC tokenizer, by name."""
    tokens = Tokens.of(vocabulary)
    names = list(tokens.names)
    if vocabulary["upper_case"]:
        for label, name in enumerate(names):
            capital = tokens.normalise.upper(name)
            if len(name) == 1 and capital not in names:  # or two tokens would share one name
                names[label] = capital
    settings: dict[str, Any] = {
        "tokenizer_class": PHONEME_TOKENIZER if tokens.spaced else "Wav2Vec2CTCTokenizer",
        "word_delimiter_token": tokens.separator or None,
        "pad_token": names[tokens.blank],
        "unk_token": next((n for n in ("<unk>", "[UNK]") if n in names), names[tokens.blank]),
        "bos_token": None,
        "eos_token": None,
    }
    if tokens.spaced:
        settings["do_phonemize"] = False
    elif tokens.by_letters and not vocabulary["upper_case"] and are_capitals(names):
        settings["do_lower_case"] = True
    return {
        "vocab.json": {name: label for label, name in enumerate(names)},
        "tokenizer_config.json": settings,
    }


def _settings(model: Encoder, layer: str) -> dict[str, Any]:
    """The config.json of the model that ends at this layer."""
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
        return {
            "feature_extractor_type": "SeamlessM4TFeatureExtractor",
            "sampling_rate": SAMPLE_RATE,
            "feature_size": BINS,
            "num_mel_bins": BINS,
            "stride": JOINED,
            "padding_value": 1.0,
            "return_attention_mask": True,
        }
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


def _classifier_head(classifier: Classifier) -> dict[str, Tensor]:
    """transformers has two linear layers, so the second one changes nothing."""
    shares, weight, bias = classifier.readout.as_linear()
    return {
        "projector.weight": weight,
        "projector.bias": bias,
        "classifier.weight": torch.eye(len(bias)),
        "classifier.bias": torch.zeros(len(bias)),
    } | ({"layer_weights": shares.log()} if len(shares) > 1 else {})


def _linear_head(recogniser: FineTuned) -> dict[str, Tensor]:
    """With any standardisation of channels folded in."""
    readout = recogniser.readout
    weight = readout.head.output.weight.detach()
    bias = readout.head.output.bias.detach()
    if readout.config.standardise_channels:
        weight = weight / readout.channel_deviation
        bias = bias - weight @ readout.channel_mean
    return {"lm_head.weight": weight, "lm_head.bias": bias}
