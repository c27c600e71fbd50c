"""The presets and values that follow from a run's source checkpoint, or from having none."""

import contextlib
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any

import yaml

from w2v.checkpoints.pretrained import Outline
from w2v.config.given import CONFIGS, Given
from w2v.data.scan import scan
from w2v.data.sources import open_source
from w2v.data.sources.config import SourceConfig
from w2v.data.sources.records import RecordDraft, utterance_of
from w2v.data.sources.splits import subfolder_of
from w2v.data.stores.features import describe_features
from w2v.data.utterance import Utterance
from w2v.errors import W2VError, require, suggest
from w2v.models.masked import MaskedConfig
from w2v.registry import MODELS, TASKS
from w2v.tasks.downstream import is_downstream, readout_settings
from w2v.text.normalise import Normaliser
from w2v.utils.log import muted
from w2v.utils.settings import as_paths, declarations, flatten, from_dict

_DEEP_FROM_BLOCKS = 12  # the published base models have as many
_SMALL_ENCODER = "convnet"


@dataclass
class Layer:
    """By dotted key. One that the run's task or encoder lacks is passed over."""

    fixed: dict[str, Any] = field(default_factory=dict)
    defaults: dict[str, Any] = field(default_factory=dict)  # `fit` and a stored run may overrule


def names_downstream_task(given: Given) -> bool:
    return any(is_downstream(path.removeprefix("schema/task_")) for path in given.files)


# Presets


def presets(given: Given, source: Outline | None, finetunes: bool) -> dict[str, str]:
    choices = {"model": _model_preset(source)} if source else {}
    if finetunes:
        return choices | _finetuning_presets(given, source)
    if "model" not in given.choices and (objective := _objective(given, source)):
        choices["task"] = objective
    return choices


def head_preset(choices: dict[str, str], source: Outline | None) -> dict[str, str]:
    is_short = choices.get("recipe") == "frozen" and _is_deep(source)
    return {"head": "short"} if is_short and choices.get("task") != "classify" else {}


def _model_preset(source: Outline) -> str:
    encoder = MODELS[source.config.name]
    preset = getattr(encoder.module, "default_preset", None)
    # A plug-in's subclass inherits the name of a preset that would not build it.
    builds_it = encoder.is_built_in or "default_preset" in vars(encoder.module)
    return preset if preset and builds_it else encoder.name


def _objective(given: Given, source: Outline | None) -> str | None:
    """None leaves it to the model's preset."""
    if given.get("units") or given.values.get("task.units"):
        return "hubert"
    if source and _was_pretrained_here(source):  # so that its heads and masks still fit
        return source.task["name"]
    if source and isinstance(source.config, MaskedConfig) and source.config.vq_type != "none":
        # A new quantiser could lower the loss by using few codes. Fixed targets cannot collapse.
        return "masked_contrastive" if source.has_quantizer else "best_rq_spans"
    return None


def _finetuning_presets(given: Given, source: Outline | None) -> dict[str, str]:
    """The task is always named, or the model's preset would bring its pre-training task."""
    if task := given.choices.get("task"):
        advice = suggest(task, list(filter(is_downstream, TASKS)))
        require(names_downstream_task(given), f"task={task} is not for fine-tuning. {advice}")
    classifies = task == "classify" if task else _has_only_labels(given)
    task = "classify" if classifies else "ctc"
    if not source:
        is_lora = given.choices.get("recipe") == "lora"
        require(not is_lora, "recipe=lora adapts a trained encoder. Give checkpoint=.")
        return {"task": task}
    if _kept_head(given, source) and (not classifies or source.task["name"] == task):
        return {"task": source.task["name"], "recipe": source.task.get("recipe") or "basic"}
    learns_whole = source.config.name == _SMALL_ENCODER and not given.get("features")
    return {"task": task, "recipe": "full" if learns_whole and not classifies else "frozen"}


def _has_only_labels(given: Given) -> bool:
    """Whether data= has labels or subfolders, and no transcripts. The first transcript decides."""
    values = {field.name: given.get(field.name) for field in fields(SourceConfig)}
    has_labels = False
    # The run reads the corpus again, and says then what there is to say about it.
    with contextlib.suppress(W2VError, OSError), muted():
        config = from_dict(SourceConfig, {k: v for k, v in values.items() if v is not None})
        for name in as_paths(given.get("data")) or []:
            source = open_source(name, config)
            first_shard = replace(source, shards=source.shards[:1])  # it stands for the others
            for row in scan(first_shard) if source.shards else source.rows():
                utterance = utterance_of(row)
                has_text_file = not isinstance(row, Utterance | RecordDraft)
                if utterance.text or has_text_file:
                    return False
                is_sorted = source.format.startswith("folder") and subfolder_of(utterance.id)
                has_labels |= bool(utterance.label or is_sorted)
    return has_labels


# Values


def values(given: Given, source: Outline | None, choices: dict[str, str], finetunes: bool) -> Layer:
    layer = Layer()
    if source and "model" not in given.choices:
        layer.fixed |= flatten(asdict(source.config), "model")
    if finetunes:
        _add_finetuning(layer, given, source, choices["recipe"])
        if choices["task"] == "classify" or "schema/task_classify" in given.files:
            _add_classifier(layer, given, source)
        elif source:
            layer.defaults = _kept_head(given, source) | layer.defaults
    elif source and _was_pretrained_here(source) and not {"model", "task"} & given.choices.keys():
        declared = declarations(TASKS[source.task["name"]].config)
        for key, value in flatten(source.task).items():
            is_path = key in declared and declared[key].role  # it names the other run's files
            if key != "name" and not is_path:
                layer.defaults[f"task.{key}"] = value
    return layer


def _add_finetuning(layer: Layer, given: Given, source: Outline | None, recipe: str) -> None:
    if not source:
        layer.fixed |= _recipe_for("random_weights")
        is_small = f"schema/model_{_SMALL_ENCODER}" in given.files
    else:
        is_small = source.config.name == _SMALL_ENCODER
        normalise = Normaliser.of(source.vocabulary).for_other_tokens()
        if normalise != Normaliser():
            layer.fixed["task.normalise"] = list(normalise.steps)
        trains_encoder = recipe in ("full", "lora") or "recipe/full" in given.files
        if trains_encoder and hasattr(source.config, "dropout_activation"):
            layer.defaults |= _recipe_for("transformer")
    if recipe == "frozen" and _is_deep(source):
        layer.defaults |= _recipe_for("deep_encoder")
    if recipe == "full" and is_small:
        layer.defaults |= _recipe_for("small_encoder")
    if folder := given.get("features"):
        features = describe_features(str(folder))
        layer.fixed["task.layer"] = features["layer"]
        layer.fixed["task.log_mel"] = features["log_mel_bins"] > 0


def _add_classifier(layer: Layer, given: Given, source: Outline | None) -> None:
    layer.defaults |= _recipe_for("classify")
    # Without attention a frame knows little of its word, so spans must tell the sounds' order.
    if not (source and isinstance(source.config, MaskedConfig)):
        layer.defaults["task.spans"] = 4
    if source and source.task.get("name") == "classify":
        layer.defaults |= _kept_head(given, source)


def _recipe_for(kind: str) -> dict[str, Any]:
    return _read_preset(CONFIGS / "recipe" / "for" / f"{kind}.yaml")


def _read_preset(path: Path, package: str = "") -> dict[str, Any]:
    return flatten(yaml.safe_load(path.read_text(encoding="utf-8")), package)


def _kept_head(given: Given, source: Outline) -> dict[str, Any]:
    """The settings that a recogniser's head needs. Empty if the user asks for another head."""
    task = source.task.get("name", "")
    if not source.vocabulary or not is_downstream(task):
        return {}
    trained_with = flatten(source.task)
    needed = readout_settings(source.task)
    for key in getattr(TASKS[task].module, "output_settings", ()):
        if key in trained_with:
            needed[key] = trained_with[key]
    settings = {f"task.{key}": value for key, value in needed.items() if key != "name"}
    asked_for = _head_settings(given) | given.values
    asks_for_another = (
        not given.values.get("task.keep_head", True)
        or ("head" in given.choices and "task.head.layers" not in asked_for)  # a plug-in's preset
        or given.get("features")
        or ("task" in given.choices and f"schema/task_{task}" not in given.files)
        or any(asked_for.get(key, value) != value for key, value in settings.items())
    )
    return {} if asks_for_another else settings


def _head_settings(given: Given) -> dict[str, Any]:
    """What `head=` stands for, if it names one of w2v's presets."""
    path = CONFIGS / "head" / f"{given.choices.get('head')}.yaml"
    return _read_preset(path, "task.head") if path.is_file() else {}


def _is_deep(source: Outline | None) -> bool:
    blocks = getattr(source and source.config, "layers", None)
    return isinstance(blocks, int) and blocks >= _DEEP_FROM_BLOCKS


def _was_pretrained_here(source: Outline) -> bool:
    task = source.task.get("name", "")
    return task in TASKS and not is_downstream(task)
