"""Models from a folder that transformers saved: bare, or with a head of one of three kinds.

MMS has many languages in one folder. Each has a file of adapters with its CTC head, and its part
of vocab.json.
"""

import json
import logging
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from w2v.checkpoints.convert.hugging_face_families import (
    CONV_KEYS,
    FAMILIES,
    PRE_TRAINING_HEADS,
    Family,
)
from w2v.checkpoints.convert.importing import (
    ForeignReader,
    check_fixed,
    check_token_count,
    ctc_vocabulary,
    outline_of,
)
from w2v.checkpoints.convert.inert_pickle import load_inert
from w2v.checkpoints.pretrained import Pretrained, assign, check_tensors, settings_in, stored_config
from w2v.errors import W2VError, cause_of, import_extra, require, suggest
from w2v.models import Wav2Vec2Config
from w2v.models.classifier import MIX_GAIN, PooledConfig
from w2v.models.limits import shapes_only
from w2v.models.recogniser import AUTO
from w2v.tasks.classify import ClassifyTask
from w2v.text.tokens import BLANK
from w2v.utils.settings import SAMPLE_RATE

logger = logging.getLogger(__name__)

WEIGHTS = ("model*.safetensors", "pytorch_model*.bin")  # the first that is there is used
PHONEME_TOKENIZER = "Wav2Vec2PhonemeCTCTokenizer"
_FILES = """
    *config.json vocab.json tokenizer.json added_tokens.json special_tokens_map.json *.index.json
    model*.safetensors pytorch_model*.bin adapter.*.safetensors adapter.*.bin
"""
_WEIGHT_NORM = {
    "parametrizations.weight.original0": "weight_g",
    "parametrizations.weight.original1": "weight_v",
}
_LANGUAGES_SHOWN = 20  # MMS has over a thousand, which no message can list
_CLASSIFIER = ("projector", "classifier")


class ModelFolder:
    """The files of one model. Each JSON file is parsed once."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._parsed: dict[str, dict[str, Any]] = {}

    def json(self, name: str) -> dict[str, Any]:
        """An absent file is empty."""
        if name not in self._parsed:
            file = self.path / name
            try:
                self._parsed[name] = dict(json.loads(file.read_bytes())) if file.exists() else {}
            except (OSError, ValueError, TypeError, RecursionError) as error:
                raise W2VError(
                    f"{file} is not readable JSON ({error}). Download it again."
                ) from error
        return self._parsed[name]

    def preprocessor(self) -> dict[str, Any]:
        in_processor = self.json("processor_config.json").get("feature_extractor", {})
        return in_processor | self.json("preprocessor_config.json")

    def tokenizer(self) -> dict[str, Any]:
        return self.json("special_tokens_map.json") | self.json("tokenizer_config.json")

    def languages(self) -> dict[str, dict[str, int]]:
        """Each language's labels by token. Empty for a folder with one plain vocabulary."""
        entries = self.json("vocab.json").items()
        return {language: labels for language, labels in entries if isinstance(labels, dict)}

    def default_language(self) -> str | None:
        """The language whose adapters are among the main weights, if the folder says which."""
        languages = list(self.languages())
        named = self.tokenizer().get("target_lang")
        if named in languages:
            return named
        return languages[0] if len(languages) == 1 else None

    def weight_files(self) -> list[Path]:
        """One file, or all the shards that an index names, whether or not they are there."""
        for pattern in WEIGHTS:
            if files := sorted(self.path.glob(pattern)):
                whole = self.path / pattern.replace("*", "")
                if whole in files:  # without its variants, such as model.fp16.safetensors
                    return [whole]
                shards = self.json(f"{whole.name}.index.json").get("weight_map", {})
                return sorted({self.path / Path(name).name for name in shards.values()}) or files
        return []


class HuggingFaceReader(ForeignReader):
    pre_training_heads = PRE_TRAINING_HEADS
    ctc_head = "lm_head"
    described_by = "its config.json"

    def __init__(self, folder: ModelFolder, language: str | None = None) -> None:
        self.folder = folder
        self.path = folder.path
        self.language = language
        # transformers' Trainer saves the tokenizer above its checkpoints.
        places = (self.path, self.path.resolve().parent)
        self.files = [file for at in places for name in _FILES.split() for file in at.glob(name)]

        family = _family(folder)
        config = _architecture(folder, family)
        self.names = family.names
        self.weights = {}
        for file in self._weight_files():  # a language's weights replace those of the main file
            for name, weight in _map_weights(file).items():
                self.weights[name.removeprefix(family.body)] = weight
        vocabulary = {}
        if "lm_head.weight" in self.weights:
            self.head_problem = self._why_no_vocabulary()
            if not self.head_problem:
                outputs = len(self.weights["lm_head.weight"])
                vocabulary = read_vocabulary(folder, outputs, language or folder.default_language())
        self.outline = outline_of(config, vocabulary, "quantizer.codevectors" in self.weights)
        # A model for x-vectors has a projector too, and another objective.
        if "projector.weight" in self.weights and "objective.weight" not in self.weights:
            self._outline_classifier()

    def take_heads(self, pretrained: Pretrained) -> None:
        super().take_heads(pretrained)
        if self.outline.task.get("name") != "classify":
            return
        outline = self.outline
        with shapes_only():
            model = ClassifyTask.inference_model(
                pretrained.model, outline.task, outline.vocabulary, {}
            )
        state = model.readout.state_dict()
        first, second = (self.weights.pop(f"{name}.weight").float() for name in _CLASSIFIER)
        inner, outer = (self.weights.pop(f"{name}.bias").float() for name in _CLASSIFIER)
        # Nothing but a mean lies between their two linear layers, so those are one.
        weights = {
            "head.output.weight": second @ first,
            "head.output.bias": second @ inner + outer,
            "mixing": self.weights.pop("layer_weights", torch.zeros(1)).float() / MIX_GAIN,
            "channel_mean": torch.zeros(state["channel_mean"].shape),
            "channel_deviation": torch.ones(state["channel_deviation"].shape),
            "temperature": torch.ones(()),
        }
        assign(model.readout, weights)
        pretrained.task = outline.task
        pretrained.heads |= model.readout.state_dict(prefix="readout.")
        pretrained.recogniser = model

    def load(self) -> Pretrained:
        pretrained = super().load()
        if not self.language and len(self.folder.languages()) > 1 and pretrained.recogniser:
            logger.info(
                f"The language is {self.folder.default_language()}, the model's default. For "
                "another, end the checkpoint's name with its code, as in :fra."
            )
        if not self.folder.preprocessor():
            assumption = _assumed_input(self.outline.config)
            logger.warning(f"{self.path} has no preprocessor_config.json, so {assumption}")
        return pretrained

    def _outline_classifier(self) -> None:
        theirs = self.folder.json("config.json")
        names = theirs.get("id2label") or {}
        outputs = range(len(self.weights["classifier.bias"]))
        labels = [str(names.get(str(number), f"LABEL_{number}")) for number in outputs]
        is_single = theirs.get("problem_type") in (None, "single_label_classification")
        if not (is_single and 1 < len(labels) == len(set(labels))):
            self.head_problem = (
                f"The head in {self.path} does not choose one of several different labels, and "
                "w2v runs no other kind. Check problem_type and id2label in its config.json."
            )
            return
        layer = AUTO if theirs.get("use_weighted_layer_sum") else "c"
        readout = PooledConfig(layer=layer, standardise_channels=False)
        self.outline.task = {"name": "classify", "recipe": "full", **asdict(readout)}
        self.outline.vocabulary = {"outputs": labels, "by_folder": False}

    def _weight_files(self) -> list[Path]:
        path = self.path
        files = self.folder.weight_files()
        require(files, f"{path} has no model.safetensors or pytorch_model.bin. Download one too.")
        for file in files:
            require(
                file.is_file(), f"{path} lacks {file.name}, a part of its weights. Download it."
            )
        if self.language:
            names = [file.name for file in path.iterdir()]
            files.append(path / choose_adapter(names, self.language, path))
        return files

    def _why_no_vocabulary(self) -> str | None:
        languages = list(self.folder.languages())
        if languages and not self.language and not self.folder.default_language():
            return (
                f"{self.path} has several languages, and no default. End the checkpoint's name "
                f"with one, as in :{languages[0]}."
            )
        if (self.path / "vocab.json").is_file():
            return None
        above = self.path.absolute().parent
        source = above if (above / "vocab.json").is_file() else "where its tokenizer was saved"
        return (
            f"{self.path} has a trained CTC head, but no vocab.json to name its outputs. Copy "
            f"vocab.json and tokenizer_config.json into it from {source}."
        )


def read_vocabulary(folder: ModelFolder, outputs: int, language: str | None) -> dict[str, Any]:
    """The tokens of a CTC head with this many outputs."""
    check_token_count(outputs, folder.path)
    config = folder.json("config.json")
    tokenizer = folder.tokenizer()
    if language:
        # Only the tokenizer knows the blank, as config.json has one pad_token_id for all languages.
        names = _names_in_language(folder, outputs, language)
        blank = _blank(folder, names, None)
    else:
        names = _names(folder, outputs)
        blank = _blank(folder, names, config.get("pad_token_id", 0))
    separator = _token(tokenizer, "word_delimiter_token") or "|"
    if not any(separator in name for name in names):
        separator = " " if " " in names else ""
    kind = tokenizer.get("tokenizer_class") or config.get("tokenizer_class")
    vocabulary = ctc_vocabulary(names, blank, separator, folder.path, kind == PHONEME_TOKENIZER)
    if tokenizer.get("do_lower_case"):
        vocabulary["upper_case"] = False
    return vocabulary


def choose_adapter(files: list[str], language: str, source: object) -> str:
    """The name of a language's file, among those of a folder or a repository."""
    for name in adapter_names(language):
        if name in files:
            return name
    known = {file.split(".")[1] for file in files if file.startswith("adapter.")}
    require(known, f"{source} has no adapters for languages. Leave :{language} out.")
    advice = None if len(known) <= _LANGUAGES_SHOWN else "Use its ISO 639-3 code, such as fra."
    # Where a language has several scripts, the script's name follows the language's code.
    scripts = sorted(name for name in known if name.startswith(f"{language}-"))
    hint = f"Choose from: {', '.join(scripts)}." if scripts else suggest(language, known, advice)
    raise W2VError(f"{source} has no adapter for {language}. {hint}")


def adapter_names(language: str) -> list[str]:
    return [f"adapter.{language}.safetensors", f"adapter.{language}.bin"]


def _family(folder: ModelFolder) -> Family:
    kind = folder.json("config.json").get("model_type", "wav2vec2")
    require(
        kind in FAMILIES,
        f"{folder.path} has model_type={kind}, which w2v cannot load. It has "
        f"{', '.join(FAMILIES)}.",
    )
    return FAMILIES[kind]


def _architecture(folder: ModelFolder, family: Family) -> Any:
    path = folder.path
    theirs = folder.json("config.json")
    preprocessor = folder.preprocessor()
    rate = preprocessor.get("sampling_rate", SAMPLE_RATE)
    require(rate == SAMPLE_RATE, f"{path} is for audio at {rate} Hz, and w2v works at 16 kHz.")
    check_fixed(path, theirs, family.fixed)
    check_fixed(path, preprocessor, family.preprocessor)
    settings = {ours: theirs.get(key, default) for ours, (key, default) in family.settings.items()}

    if family.name == "w2v_bert":
        if theirs.get("add_adapter"):
            check_fixed(path, theirs, {"output_hidden_size": (settings["width"], None)})
        else:
            settings["adapter_layers"] = 0
    else:
        # Every published model with layer norms in its convolutions takes standardised audio.
        is_layer_normed = settings.get("conv_norm", "layer") == "layer"
        settings["normalize"] = bool(
            preprocessor.get("do_normalize", preprocessor or is_layer_normed)
        )
        if all(key in theirs for key in CONV_KEYS):
            layers = zip(*(theirs[key] for key in CONV_KEYS), strict=True)
            settings["conv_feature_layers"] = [list(layer) for layer in layers]
        if not settings.get("norm_first"):  # transformers gives only such blocks an adapter
            settings.pop("adapter_width", None)

    their_keys = {ours: key for ours, (key, _) in family.settings.items()}
    with settings_in(path / "config.json", their_keys):
        return stored_config(settings | {"name": family.name})


def _map_weights(file: Path) -> dict[str, Tensor]:
    """The file is mapped, so a tensor is read only if it is used."""
    is_safetensors = file.suffix == ".safetensors"
    read = import_extra("safetensors.torch", "hf").load_file if is_safetensors else load_inert
    try:
        stored = read(file)
    except Exception as error:  # damage can surface as nearly any type
        raise W2VError(f"{file} is damaged ({cause_of(error)}). Download it again.") from error
    weights = check_tensors(stored, file)
    for new, old in _WEIGHT_NORM.items():
        weights = {name.replace(new, old): weight for name, weight in weights.items()}
    return weights


def _names(folder: ModelFolder, outputs: int) -> list[str]:
    labels = folder.json("added_tokens.json") | folder.json("vocab.json")
    require(
        all(isinstance(label, int) for label in labels.values()),
        f"{folder.path} has a vocab.json that does not map tokens to numbers. Download it again.",
    )
    listed = {label: name for name, label in labels.items()}
    added = folder.tokenizer().get("added_tokens_decoder")
    added = added if isinstance(added, dict) else {}
    return [listed.get(label) or _token(added, str(label)) or "<unk>" for label in range(outputs)]


def _names_in_language(folder: ModelFolder, outputs: int, language: str) -> list[str]:
    source = folder.path / "vocab.json"
    labels = folder.languages().get(language, {})
    require(labels, f"{source} has no tokens for {language}. Copy it from the adapter's model.")
    listed = {label: name for name, label in labels.items()}
    require(
        max(listed) < outputs,
        f"{source} has {len(labels)} tokens for {language}, and the head has {outputs} outputs. "
        "Name the language of the head, as in checkpoint=FOLDER:fra.",
    )
    return [listed.get(label, "<unk>") for label in range(outputs)]


def _blank(folder: ModelFolder, names: list[str], pad_token_id: object) -> int:
    """transformers trains with the model's pad_token_id, and decodes with the tokenizer's pad."""
    pad_token = _token(folder.tokenizer(), "pad_token") or "<pad>"
    trained = [label for label in range(len(names)) if label == pad_token_id]
    decoded = [label for label, name in enumerate(names) if name == pad_token]
    require(
        trained or decoded,
        f"{folder.path} does not say which token is CTC's blank. Set pad_token_id in its "
        "config.json, and pad_token in its tokenizer_config.json.",
    )
    # A converted model may be left with the default pad_token_id, whatever token that is.
    is_padding = trained and names[trained[0]].lower() in ("<pad>", "[pad]", BLANK)
    blank = trained[0] if is_padding or not decoded else decoded[0]
    if trained and decoded and trained != decoded[:1]:
        logger.warning(
            f"In {folder.path}, config.json's pad_token_id is {names[trained[0]]!r} and the "
            f"tokenizer's pad_token is {pad_token!r}. CTC's blank is taken to be {names[blank]!r}."
        )
    return blank


def _token(settings: dict[str, Any], key: str) -> str | None:
    """A tokenizer stores a token as text, or as an object with that text as its content."""
    value = settings.get(key)
    value = value.get("content") if isinstance(value, dict) else value
    return value if isinstance(value, str) else None


def _assumed_input(config: Any) -> str:
    if not isinstance(config, Wav2Vec2Config):
        return "the model gets the filterbanks of the published w2v-BERT 2.0."
    audio = "standardised audio" if config.normalize else "raw audio"
    return (
        f"the model gets {audio}, as is usual for its layout. To decide, copy that file from the "
        'original model, or write it as {"do_normalize": true} or false.'
    )
