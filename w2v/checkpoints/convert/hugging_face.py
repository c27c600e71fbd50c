"""wav2vec 2.0 in the folder layout of transformers, for pre-training or with a CTC head."""

import json
import logging
import re
import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from w2v.checkpoints.convert.hugging_face_folder import (
    check_has_weights,
    is_recogniser,
    map_weights,
    read_config,
    read_preprocessor,
    weight_files,
)
from w2v.checkpoints.convert.hugging_face_tokenizer import (
    missing_vocabulary,
    read_vocabulary,
    tokenizer_files,
)
from w2v.checkpoints.pretrained import Outline, Pretrained, flat_weights, settings_in, stored_config
from w2v.checkpoints.weights import assign, shaped_like, shapes_only
from w2v.errors import W2VError, import_extra, require
from w2v.models.asr.recogniser import Readout, ReadoutConfig, Recogniser
from w2v.models.wav2vec2 import Wav2Vec2, Wav2Vec2Config
from w2v.tasks.asr.ctc import CtcTask
from w2v.tasks.asr.finetuning import task_of
from w2v.tasks.masked_contrastive import MaskedContrastiveConfig, MaskedContrastiveTask
from w2v.text.tokens import Tokens
from w2v.utils.files import write_error
from w2v.utils.settings import SAMPLE_RATE

logger = logging.getLogger(__name__)

# Ours: theirs, and what transformers assumes when the file leaves it out.
_SETTINGS: dict[str, tuple[str, Any]] = {
    "width": ("hidden_size", 768),
    "layers": ("num_hidden_layers", 12),
    "heads": ("num_attention_heads", 12),
    "feed_forward": ("intermediate_size", 3072),
    "dropout": ("hidden_dropout", 0.1),
    "dropout_attention": ("attention_dropout", 0.1),
    "dropout_activation": ("activation_dropout", 0.1),
    "dropout_inputs": ("feat_proj_dropout", 0.0),
    "conv_norm": ("feat_extract_norm", "group"),
    "conv_bias": ("conv_bias", False),
    "position_kernel": ("num_conv_pos_embeddings", 128),
    "position_groups": ("num_conv_pos_embedding_groups", 16),
    "norm_first": ("do_stable_layer_norm", False),
    "final_dim": ("proj_codevector_dim", 256),
    "vq_vars": ("num_codevectors_per_group", 320),
    "vq_groups": ("num_codevector_groups", 2),
    "vq_dim": ("codevector_dim", 256),
}
_FIXED = {
    "model_type": "wav2vec2",
    "hidden_act": "gelu",
    "feat_extract_activation": "gelu",
    "layer_norm_eps": 1e-5,
    "add_adapter": False,
    "adapter_attn_dim": None,
}
_CONV_KEYS = ("conv_dim", "conv_kernel", "conv_stride")
_BODY = "wav2vec2."
_BLOCK = r"wav2vec2.encoder.layers.\1."
_NAMES = {
    r"convs.(\d+).conv": r"wav2vec2.feature_extractor.conv_layers.\1.conv",
    r"convs.(\d+).norm": r"wav2vec2.feature_extractor.conv_layers.\1.layer_norm",
    "input_norm": "wav2vec2.feature_projection.layer_norm",
    "projection": "wav2vec2.feature_projection.projection",
    "mask_vector": "wav2vec2.masked_spec_embed",
    "positions.gain": "wav2vec2.encoder.pos_conv_embed.conv.weight_g",
    "positions.direction": "wav2vec2.encoder.pos_conv_embed.conv.weight_v",
    "positions": "wav2vec2.encoder.pos_conv_embed.conv",
    "norm": "wav2vec2.encoder.layer_norm",
    r"blocks.(\d+).attention.(q|k|v|out)[a-z]*": _BLOCK + r"attention.\2_proj",
    r"blocks.(\d+).feed_forward.0": _BLOCK + "feed_forward.intermediate_dense",
    r"blocks.(\d+).feed_forward.3": _BLOCK + "feed_forward.output_dense",
    r"blocks.(\d+).norms.0": _BLOCK + "layer_norm",
    r"blocks.(\d+).norms.1": _BLOCK + "final_layer_norm",
    "predictor": "project_hid",
    "target_projection": "project_q",
    "quantizer.codebook": "quantizer.codevectors",
    "quantizer.logits": "quantizer.weight_proj",
}


def their_name(name: str) -> str:
    pattern = next(pattern for pattern in _NAMES if re.match(pattern, name))
    return re.sub(f"^{pattern}", _NAMES[pattern], name)


def hf_architecture(folder: Path) -> Wav2Vec2Config:
    """From the folder's JSON files alone."""
    theirs = read_config(folder)
    for key, wanted in _FIXED.items():
        require(
            theirs.get(key, wanted) == wanted,
            f"{folder} has {key}={theirs.get(key)}, and w2v loads only models with {wanted}.",
        )
    settings = {ours: theirs.get(key, default) for ours, (key, default) in _SETTINGS.items()}
    if all(key in theirs for key in _CONV_KEYS):
        layers = zip(*(theirs[key] for key in _CONV_KEYS), strict=True)
        settings["conv_feature_layers"] = [list(layer) for layer in layers]
    preprocessor = read_preprocessor(folder)
    settings["normalize"] = bool(preprocessor and preprocessor.get("do_normalize", True))
    their_keys = {ours: key for ours, (key, _) in _SETTINGS.items()}
    with settings_in(folder / "config.json", their_keys):
        config = stored_config(settings | {"name": "wav2vec2"})
    check_has_weights(folder)
    return config


def hf_outline(folder: Path) -> Outline:
    outline = Outline(hf_architecture(folder))
    theirs = read_config(folder)
    if is_recogniser(folder) and "vocab_size" in theirs and not missing_vocabulary(folder):
        blank = theirs.get("pad_token_id", 0)
        outline.vocabulary = read_vocabulary(folder, theirs["vocab_size"], blank)
    return outline


def import_hf(folder: Path) -> Pretrained:
    config = hf_architecture(folder)
    theirs = read_config(folder)
    stored = map_weights(weight_files(folder))
    with shapes_only():
        model = Wav2Vec2(config)
        shapes = flat_weights(_objective(model))

    pretrained = Pretrained(model, {"name": "masked_contrastive"})
    weights = {}
    for name, like in shapes.items():
        key = their_name(name)
        found = stored.get(key, stored.get(key.removeprefix(_BODY)))
        mismatch = f"{folder} does not match its config.json: {key}"
        if found is None and name == "mask_vector":  # only training uses it
            weights[name] = torch.rand(like.shape)
            pretrained.random_weights.append("mask vector")
        elif key.startswith(_BODY):
            weights[name] = shaped_like(like, found, mismatch)
        elif found is not None:
            pretrained.heads[name] = shaped_like(like, found, mismatch).float()
    assign(model, weights)
    if not read_preprocessor(folder):
        _announce_raw_audio(folder, config)
    if "lm_head.weight" in stored and (problem := missing_vocabulary(folder)):
        pretrained.head_problem = problem
        logger.warning(f"{problem} Until then, only its encoder is loaded.")
    elif "lm_head.weight" in stored:
        readout = Readout(ReadoutConfig(standardise=False), model, len(stored["lm_head.weight"]))
        readout.head.output.load_state_dict({k: stored[f"lm_head.{k}"] for k in ("weight", "bias")})
        vocabulary = read_vocabulary(folder, readout.head.outputs, theirs.get("pad_token_id", 0))
        pretrained.task = {"name": "ctc", **asdict(readout.config)}
        pretrained.heads |= readout.state_dict(prefix="readout.")
        pretrained.recogniser = Recogniser(model, readout, pretrained.task, vocabulary)
    return pretrained


def _announce_raw_audio(folder: Path, config: Wav2Vec2Config) -> None:
    line = (
        f"{folder} has no preprocessor_config.json, so the model gets raw audio, not standardised."
    )
    if config.conv_norm == "layer":
        line += " Most models with this layout, such as XLS-R, were trained on standardised audio."
    logger.warning(
        f"{line} To decide, copy that file from the original model, or write it as "
        '{"do_normalize": true} or false.'
    )


def export_hf(pretrained: Pretrained, out: Path) -> str:
    """Returns the transformers class that loads the folder."""
    model = pretrained.model
    recogniser = pretrained.recogniser
    if not isinstance(model, Wav2Vec2):
        raise W2VError(
            f"transformers has no such {model.config.name} model. format=hf is for wav2vec 2.0."
        )
    require(
        not out.exists() or (out.is_dir() and not any(out.iterdir())),
        f"out={out} exists already. Give the name of a new folder.",
    )
    config = model.config
    weights = {their_name(name): weight for name, weight in model.state_dict().items()}
    settings = _FIXED | {key: getattr(config, ours) for ours, (key, _) in _SETTINGS.items()}
    settings |= dict(zip(_CONV_KEYS, zip(*config.conv_feature_layers, strict=True), strict=True))
    settings |= {"intermediate_size": config.feed_forward or 4 * config.width, "layerdrop": 0.0}
    preprocessor = {
        "feature_extractor_type": "Wav2Vec2FeatureExtractor",
        "sampling_rate": SAMPLE_RATE,
        "do_normalize": config.normalize,
        "return_attention_mask": config.conv_norm == "layer",
    }
    files: dict[str, Any] = {"config.json": settings, "preprocessor_config.json": preprocessor}
    kind = "Wav2Vec2Model"
    if not recogniser and config.vq_type != "none" and "quantizer.codebook" in pretrained.heads:
        kind = "Wav2Vec2ForPreTraining"
        objective = _objective(model)
        pretrained.give_heads_to(objective)
        weights = {their_name(name): weight for name, weight in flat_weights(objective).items()}
        book = weights["quantizer.codevectors"]
        book = book.expand(config.vq_groups, -1, -1)
        weights["quantizer.codevectors"] = book.flatten(0, 1)[None]
        settings["codevector_dim"] = config.vq_groups * book.shape[2]
    if recogniser:
        kind = "Wav2Vec2ForCTC"
        tokens = _exportable_tokens(recogniser)
        output = recogniser.readout.head.output
        weights |= {f"lm_head.{name}": weight for name, weight in output.state_dict().items()}
        settings |= {"vocab_size": len(tokens.names), "pad_token_id": tokens.blank}
        settings |= {"bos_token_id": None, "eos_token_id": None}
        files |= tokenizer_files(recogniser.vocabulary)
    settings["architectures"] = [kind]
    _write_folder(out, files, weights)
    return kind


def _objective(model: Wav2Vec2) -> MaskedContrastiveTask:
    """The task whose heads are those of transformers' pre-training model."""
    with torch.random.fork_rng(devices=[]):
        return MaskedContrastiveTask(MaskedContrastiveConfig(), model)


def _exportable_tokens(recogniser: Recogniser) -> Tokens:
    config = recogniser.readout.config
    plain = (config.head.layers, config.layer, config.log_mel, config.standardise)
    is_ctc = issubclass(task_of(recogniser), CtcTask)
    tokens = Tokens.of(recogniser.vocabulary) if is_ctc else None
    if not tokens or tokens.replabel or plain != ([], "c", False, False):
        raise W2VError(
            "transformers has only a linear CTC head, straight on the last layer. To export a "
            "recogniser, fine-tune with task=ctc head=linear task.standardise=false."
        )
    return tokens


def _write_folder(out: Path, files: dict[str, Any], weights: dict[str, Tensor]) -> None:
    """It appears whole or not at all."""
    save = import_extra("safetensors.torch", "hf").save
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".w2v-", dir=out.parent) as scratch:
            (folder := Path(scratch, "model")).mkdir()
            for name, contents in files.items():
                (folder / name).write_text(json.dumps(contents, indent=2) + "\n")
            tensors = {name: weight.contiguous() for name, weight in weights.items()}
            (folder / "model.safetensors").write_bytes(save(tensors, {"format": "pt"}))
            folder.replace(out)
    except OSError as error:
        raise write_error(out, error) from error
