"""Writing wav2vec 2.0 in the folder layout of transformers, with any heads."""

import json
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from w2v.checkpoints.convert.hugging_face_families import CONV_KEYS, PRE_TRAINING_HEADS, WAV2VEC2
from w2v.checkpoints.convert.hugging_face_tokenizer import (
    tokenizer_files,
)
from w2v.checkpoints.convert.renaming import renamed
from w2v.checkpoints.pretrained import Pretrained, flat_weights
from w2v.errors import W2VError, import_extra, require
from w2v.models.asr.recogniser import Recogniser
from w2v.models.wav2vec2 import Wav2Vec2
from w2v.tasks.asr.ctc import CtcTask
from w2v.tasks.asr.finetuning import task_of
from w2v.tasks.masked_contrastive import MaskedContrastiveConfig, MaskedContrastiveTask
from w2v.text.tokens import Tokens
from w2v.utils.files import write_error
from w2v.utils.settings import SAMPLE_RATE


def their_name(name: str) -> str:
    """Of a weight of wav2vec 2.0, or of its pre-training heads."""
    if name.startswith(tuple(PRE_TRAINING_HEADS)):
        return renamed(name, PRE_TRAINING_HEADS)
    return WAV2VEC2.body + renamed(name, WAV2VEC2.names)


def export_hf(pretrained: Pretrained, out: Path) -> str:
    """Returns the transformers class that loads the folder."""
    model = pretrained.model
    recogniser = pretrained.recogniser
    if not isinstance(model, Wav2Vec2) or model.imported_only:
        raise W2VError(
            f"w2v cannot write a {model.config.name} model for transformers: format=hf is for "
            "wav2vec 2.0, XLS-R and MMS. To use it from Python, call w2v.load."
        )
    require(
        not out.exists() or (out.is_dir() and not any(out.iterdir())),
        f"out={out} exists already. Give the name of a new folder.",
    )
    config = model.config
    weights = {their_name(name): weight for name, weight in model.state_dict().items()}
    settings: dict[str, Any] = {"model_type": "wav2vec2"}
    settings |= {key: possible[0] for key, possible in WAV2VEC2.fixed.items()}
    settings |= {key: getattr(config, ours) for ours, (key, _) in WAV2VEC2.settings.items()}
    settings |= dict(zip(CONV_KEYS, zip(*config.conv_feature_layers, strict=True), strict=True))
    settings |= {"intermediate_size": config.inner_width, "layerdrop": 0.0}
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
    is_scaled = config.standardise or config.standardise_channels
    plain = (config.head.layers, config.layer, config.log_mel, is_scaled)
    is_ctc = issubclass(task_of(recogniser), CtcTask)
    tokens = Tokens.of(recogniser.vocabulary) if is_ctc else None
    if not tokens or tokens.replabel or plain != ([], "c", False, False):
        raise W2VError(
            "transformers has only a linear CTC head, straight on the last layer. To export a "
            "recogniser, fine-tune with task=ctc and recipe=full or recipe=lora."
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
