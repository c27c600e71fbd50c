"""fairseq's checkpoint files, and wav2vec and vq-wav2vec from and to them."""

import ast
import re
import warnings
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from w2v.checkpoints.convert.inert_pickle import load_inert, plain
from w2v.checkpoints.pretrained import (
    Outline,
    Pretrained,
    assign,
    check_tensors,
    flat_weights,
    settings_in,
    stored_config,
)
from w2v.errors import W2VError, cause_of, require
from w2v.models import Wav2Vec, Wav2VecConfig
from w2v.models.limits import MOST_LAYERS, shapes_only
from w2v.tasks.wav2vec import Wav2VecTask, Wav2VecTaskConfig
from w2v.utils.files import atomic_file
from w2v.utils.stored import torch_save

# Options that are absent from an old file were off, whatever today's defaults are.
_OFF_WHEN_ABSENT: dict[str, Any] = {"log_compression": False, "skip_connections_agg": False}
_TASK_OPTIONS = ("num_negatives", "cross_sample_negatives", "sample_distance", "balanced_classes")
_STACKS = {
    "encoder": "feature_extractor",
    "aggregator": "feature_aggregator",
    "target_aggregator": "project_features",
}
# w2v's names to fairseq's, in order.
_RENAMES = [
    (r"^encoder\.blocks\.(\d+)\.conv\.", r"encoder.conv_layers.\1.0."),
    (r"^encoder\.blocks\.(\d+)\.norm_", r"encoder.conv_layers.\1.2."),
    (r"blocks\.(\d+)\.conv\.", r"conv_layers.\1.1."),
    (r"blocks\.(\d+)\.norm_", r"conv_layers.\1.3."),
    (r"blocks\.(\d+)\.shortcut\.", r"residual_proj.\1."),
    (r"\.gru\.", ".1."),
    (r"^step_", "wav2vec_predictions.project_to_steps."),
    (r"^quantizer\.hidden\.(\d+)\.", r"quantizer.weight_proj.\1.0."),
    (r"^quantizer\.projection\.", "quantizer.projection.0."),
    (r"^quantizer\.norm_", "quantizer.projection.1."),
    (r"gain$", "weight"),
    (r"^quantizer\.", "vector_quantizer."),
    *((rf"^{ours}\.", f"{theirs}.") for ours, theirs in _STACKS.items()),
]


class FairseqFile:
    """Its weights, and its options as plain values."""

    def __init__(self, path: Path) -> None:
        try:
            contents = load_inert(path)
        except Exception as error:  # a file of any other kind can fail in any way
            raise W2VError(
                f"{path} is damaged or is no torch checkpoint ({cause_of(error)}). "
                "Give a w2v checkpoint or one from fairseq."
            ) from error
        require(
            isinstance(contents, dict) and isinstance(contents.get("model"), dict),
            f"{path} is {_other_kind(contents)}. Give a w2v checkpoint or one from fairseq.",
        )
        self.path = path
        self.weights = check_tensors(contents["model"], path)
        self.teacher = check_tensors(contents["model"].get("_ema") or {}, path)  # of data2vec
        self.task_state = contents.get("task_state") or {}
        config = plain(contents.get("cfg")) or {}
        self.options = config if config.get("model") else plain(contents.get("args")) or {}
        self.kind = kind_of(self.options)
        require(
            self.kind,
            f"{path} has weights but no fairseq options. Give a whole fairseq checkpoint.",
        )


def section(options: dict[str, Any], name: str) -> dict[str, Any]:
    """The options of the model, task or criterion. An older file has one namespace for them all."""
    has_sections = isinstance(options.get("model"), dict)
    return (options.get(name) or {}) if has_sections else options


def kind_of(options: dict[str, Any]) -> Any:
    model = section(options, "model")
    return model.get("_name") or model.get("arch")


class Wav2VecReader:
    def __init__(self, file: FairseqFile) -> None:
        require(
            file.kind in ("wav2vec", "audio_cpc"),
            f"{file.path} is a fairseq {file.kind} checkpoint. w2v loads those of wav2vec, "
            "vq-wav2vec, wav2vec 2.0, HuBERT and data2vec 2.0, and the last three with a CTC head.",
        )
        self.path = file.path
        self.files = [file.path]
        self.weights = file.weights
        self._options = file.options
        with settings_in(file.path):
            self.outline = Outline(_architecture(section(file.options, "model")))

    def load(self) -> Pretrained:
        config = self.outline.config
        with shapes_only():
            model = Wav2Vec(config)
            task = Wav2VecTask(Wav2VecTaskConfig(), model)
        weights = {name: self._take(name, like) for name, like in flat_weights(task).items()}
        assign(model, {name: weights.pop(name) for name in model.state_dict()})
        if config.aggregator == "gru":
            warnings.warn(
                f"{self.path} has a GRU aggregator, which fairseq runs across the batch and w2v "
                "runs over time. Its z is as in fairseq, but its c is not.",
                stacklevel=2,
            )
        return Pretrained(model, _task_settings(self._options), heads=weights)

    def _take(self, name: str, like: Tensor) -> Tensor:
        config = self.outline.config
        key = _key(name, config)
        expected = tuple(_reshape(name, like, config).shape)
        shape = tuple(self.weights[key].shape) if key in self.weights else None
        require(
            shape == expected,
            f"{self.path} does not match its own options: {key} should have shape {expected}, "
            f"and {'is missing' if shape is None else f'has {shape}'}. Is the file edited?",
        )
        return _reshape_back(name, self.weights[key].float(), like, config)


def parse_layers(text: str) -> list[list[int]]:
    """fairseq passes strings like "[(512, 10, 5)] + [(512, 4, 2)] * 3" to eval. Parse them."""

    def value(node: ast.expr) -> Any:
        if not isinstance(node, ast.BinOp):
            return ast.literal_eval(node)
        left = value(node.left)
        right = value(node.right)
        if isinstance(node.op, ast.Add):
            return left + right
        count, layers = (left, right) if isinstance(left, int) else (right, left)
        if isinstance(node.op, ast.Mult) and count * len(layers) <= MOST_LAYERS:
            return layers * count
        raise ValueError

    try:
        layers = [list(layer) for layer in value(ast.parse(text.strip(), mode="eval").body)]
        if all(type(number) is int for layer in layers for number in layer):
            return layers
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        pass
    raise W2VError(
        f"{text[:200]!r} is not a list of layers. Write up to {MOST_LAYERS} (channels, kernel, "
        "stride) tuples of whole numbers; lists may be joined with + and repeated with *."
    )


def to_fairseq_weights(config: Wav2VecConfig, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Rename and reshape a wav2vec task's weights, or their gradients."""
    flat = {name.removeprefix("model."): tensor for name, tensor in tensors.items()}
    return {_key(name, config): _reshape(name, tensor, config) for name, tensor in flat.items()}


def export_fairseq(pretrained: Pretrained, out: Path) -> None:
    model = pretrained.model
    task = pretrained.task
    if not isinstance(model, Wav2Vec) or pretrained.recogniser:
        raise W2VError(
            "format=fairseq is for pre-trained wav2vec and vq-wav2vec models. For wav2vec 2.0, "
            "XLS-R and MMS, use format=hf. format=onnx takes any model."
        )
    require(
        model.config.aggregator != "gru",
        "A GRU aggregator cannot be exported to fairseq, which would run it across the batch "
        "instead of over time and give other features. Export to ONNX instead.",
    )
    options = asdict(model.config) | {name: task[name] for name in _TASK_OPTIONS if name in task}
    infonce = task.get("loss") == "infonce"
    del options["name"]
    options |= {"_name": "wav2vec", "infonce": infonce}
    options["offset"] = str(task.get("offset") or "auto")
    for name in ("conv_feature_layers", "conv_aggregator_layers"):
        options[name] = str([tuple(layer) for layer in options[name]])
    criterion: dict[str, Any] = {"_name": "wav2vec", "infonce": infonce}
    if model.quantizer:
        criterion["loss_weights"] = [task.get("quantizer_weight", 1.0)]
    with torch.random.fork_rng(devices=[]):
        objective = Wav2VecTask(Wav2VecTaskConfig(), model)
    pretrained.give_heads_to(objective)
    weights = to_fairseq_weights(model.config, objective.state_dict())
    if model.config.project_features == "same":  # fairseq lists the shared module twice
        shared = {k: v for k, v in weights.items() if k.startswith("feature_aggregator.")}
        weights |= {
            k.replace("feature_aggregator", "project_features"): v for k, v in shared.items()
        }
    history = {"criterion_name": "Wav2vecCriterion", "optimizer_name": "FairseqAdam"}
    contents = {
        "args": None,
        "cfg": {
            "model": options,
            "criterion": criterion,
            "task": {"_name": "audio_pretraining", "data": "", "sample_rate": 16000},
        },
        "model": {key: tensor.contiguous() for key, tensor in weights.items()},
        "optimizer_history": [
            history | {"lr_scheduler_state": {}, "num_updates": pretrained.update}
        ],
        "extra_state": {"train_iterator": {"epoch": 1, "iterations_in_epoch": 0}},
    }
    with atomic_file(out) as file:
        torch_save(contents, file)


def _architecture(options: dict[str, Any]) -> Wav2VecConfig:
    names = [field.name for field in fields(Wav2VecConfig)]
    given = {name: options[name] for name in names if options.get(name) is not None}
    settings = _OFF_WHEN_ABSENT | given | {"name": "wav2vec"}
    for name in ("conv_feature_layers", "conv_aggregator_layers"):
        if isinstance(settings.get(name), str):
            settings[name] = parse_layers(settings[name])
    if isinstance(settings.get("vq_temp"), str):
        settings["vq_temp"] = [float(n) for n in settings["vq_temp"].strip("()[] ").split(",")]
    return stored_config(settings)


def _task_settings(options: dict[str, Any]) -> dict[str, Any]:
    model = section(options, "model")
    criterion = model | section(options, "criterion")
    task = {name: model[name] for name in _TASK_OPTIONS if model.get(name) is not None}
    task["name"] = "wav2vec"
    task["loss"] = "infonce" if criterion.get("infonce") is True else "bce"
    offset = model.get("offset", "auto")
    task["offset"] = None if offset == "auto" else int(offset)
    loss_weights = criterion.get("loss_weights")
    if isinstance(loss_weights, list) and loss_weights:
        task["quantizer_weight"] = float(loss_weights[0])
    return task


def _other_kind(contents: Any) -> str:
    if not isinstance(contents, dict):
        return "a pickled object, not a checkpoint"
    if "pytorch-lightning_version" in contents:
        return "a PyTorch Lightning or NeMo checkpoint"
    if contents and all(isinstance(value, Tensor) for value in contents.values()):
        return "a bare state dict, without the options that define a model"
    return f"a torch file of another kind, with the keys {', '.join(map(str, list(contents)[:6]))}"


def _key(name: str, config: Wav2VecConfig) -> str:
    logits = "weight_proj" + (f".{config.vq_depth - 1}" if config.vq_depth > 1 else "")
    name = name.replace("quantizer.logits", f"quantizer.{logits}")
    name = name.replace("codebook", "vars" if config.vq_type == "gumbel" else "embedding")
    for pattern, replacement in _RENAMES:
        name = re.sub(pattern, replacement, name)
    return name


def _reshape(name: str, tensor: Tensor, config: Wav2VecConfig) -> Tensor:
    if name == "step_weight":
        return tensor.permute(1, 2, 0).unsqueeze(2)  # [C, C', 1, S]
    if name.endswith("codebook"):
        return tensor.flatten(0, 1)[None] if config.vq_type == "gumbel" else tensor.transpose(0, 1)
    return tensor.unsqueeze(2) if "shortcut" in name else tensor


def _reshape_back(name: str, tensor: Tensor, like: Tensor, config: Wav2VecConfig) -> Tensor:
    if name == "step_weight":
        return tensor.squeeze(2).permute(2, 0, 1)
    if name.endswith("codebook") and config.vq_type == "kmeans":
        return tensor.transpose(0, 1)
    return tensor.reshape(like.shape)
