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

from w2v.checkpoints.convert.hugging_face_tokenizer import (
    missing_vocabulary,
    read_json,
    read_vocabulary,
    tokenizer_files,
)
from w2v.checkpoints.convert.inert_pickle import load_inert
from w2v.checkpoints.pretrained import Pretrained, flat_weights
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
_WEIGHT_NORM = {
    "parametrizations.weight.original0": "weight_g",
    "parametrizations.weight.original1": "weight_v",
}


def their_name(name: str) -> str:
    pattern = next(pattern for pattern in _NAMES if re.match(pattern, name))
    return re.sub(f"^{pattern}", _NAMES[pattern], name)


def download(name: str) -> Path:
    hub = import_extra("huggingface_hub", "hf")
    try:
        for weights in ("model*.safetensors", "pytorch_model*.bin"):
            folder = Path(hub.snapshot_download(name, allow_patterns=["*.json", weights]))
            if any(folder.glob(weights)):
                break
    except Exception as error:  # the library has many kinds, for names, access and the network
        cause = " ".join(str(error).split())[:200]
        raise W2VError(
            f"Cannot fetch hf:{name} ({cause}). Check the name and the network, or download the "
            "model and give its folder."
        ) from error
    return folder


def import_hf(folder: Path) -> Pretrained:
    theirs = read_json(folder / "config.json")
    for key, wanted in _FIXED.items():
        require(
            theirs.get(key, wanted) == wanted,
            f"{folder} has {key}={theirs.get(key)}, and w2v loads only models with {wanted}.",
        )
    settings = {ours: theirs.get(key, default) for ours, (key, default) in _SETTINGS.items()}
    if all(key in theirs for key in _CONV_KEYS):
        layers = zip(*(theirs[key] for key in _CONV_KEYS), strict=True)
        settings["conv_feature_layers"] = [list(layer) for layer in layers]
    processor = read_json(folder / "processor_config.json").get("feature_extractor", {})
    processor |= read_json(folder / "preprocessor_config.json")
    rate = processor.get("sampling_rate", SAMPLE_RATE)
    require(rate == SAMPLE_RATE, f"{folder} is for audio at {rate} Hz, and w2v works at 16 kHz.")
    normalize = bool(processor) and processor.get("do_normalize", True)
    model = Wav2Vec2(Wav2Vec2Config(**settings, normalize=normalize))
    stored = _weights(folder)

    heads = {}
    for name, weight in flat_weights(_objective(model)).items():
        key = their_name(name)
        found = stored.get(key, stored.get(key.removeprefix(_BODY)))
        if found is None and (name == "mask_vector" or not key.startswith(_BODY)):
            continue  # only pre-training uses it, and would start it afresh
        require(
            found is not None and found.numel() == weight.numel(),
            f"{folder} does not match its config.json: {key} is missing or has another size.",
        )
        weight.copy_(found.reshape(weight.shape))  # type: ignore[union-attr]
        if not key.startswith(_BODY):
            heads[name] = weight
    pretrained = Pretrained(model, {"name": "masked_contrastive"}, heads)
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


def _weights(folder: Path) -> dict[str, Tensor]:
    safe = sorted(folder.glob("model*.safetensors"))
    read = import_extra("safetensors.torch", "hf").load_file if safe else load_inert
    files = safe or sorted(folder.glob("pytorch_model*.bin"))
    require(files, f"{folder} has no model.safetensors or pytorch_model.bin. Download one too.")
    weights: dict[str, Tensor] = {}
    for file in files:
        try:
            weights |= read(file)
        except Exception as error:  # damage can surface as nearly any type
            raise W2VError(f"{file} is damaged ({error}). Download it again.") from error
    for new, old in _WEIGHT_NORM.items():
        weights = {name.replace(new, old): weight for name, weight in weights.items()}
    return weights
