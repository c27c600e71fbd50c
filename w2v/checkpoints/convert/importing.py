"""From another toolkit's tensors to an encoder and its heads, by a table of their names."""

import logging
import re
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from w2v.checkpoints.pretrained import Outline, Pretrained, assign
from w2v.errors import W2VError, require
from w2v.models import build_model
from w2v.models.limits import shapes_only
from w2v.models.masked import MaskedEncoder
from w2v.models.recogniser import Readout, ReadoutConfig, Recogniser
from w2v.models.w2v_bert import ADAPTER
from w2v.tasks.masked_contrastive import MaskedContrastiveConfig, MaskedContrastiveTask
from w2v.text.lexicon import MOST_TOKENS
from w2v.text.normalise import Normaliser
from w2v.text.tokens import Tokens

logger = logging.getLogger(__name__)

# Maps a pattern for the start of w2v's name to the other toolkit's. The first match counts.
Names = Mapping[str, str]
_UNUSED_SHOWN = 8


class ForeignReader:
    """The base of the readers for wav2vec 2.0 and its relatives, from fairseq or transformers."""

    path: Path
    files: list[Path]
    outline: Outline
    weights: dict[str, Tensor]  # `load` removes each one that it uses
    names: Names  # of the encoder's weights
    pre_training_heads: Names
    ctc_head: str  # the name of that linear layer
    described_by: str  # what the weights must agree with, for messages
    head_problem: str | None = None  # why a trained head cannot be used

    def load(self) -> Pretrained:
        pretrained = self._take_encoder()
        self.take_heads(pretrained)
        if self.head_problem:
            pretrained.head_problem = self.head_problem
            logger.warning(f"{self.head_problem} Until then, only its encoder is loaded.")
        self._announce_unused()
        return pretrained

    def take_heads(self, pretrained: Pretrained) -> None:
        self.take_pre_training_heads(pretrained)
        if f"{self.ctc_head}.weight" in self.weights:
            self._take_ctc_head(pretrained)

    def key_of(self, name: str) -> str:
        """The other toolkit's name for one of the encoder's weights."""
        return renamed(name, self.names)

    def _take_encoder(self) -> Pretrained:
        with shapes_only():
            pretrained = Pretrained(build_model(self.outline.config))
        weights = {}
        for name, placeholder in pretrained.model.state_dict().items():
            key = self.key_of(name)
            if name == "mask_vector" and key not in self.weights:  # only training uses it
                weights[name] = torch.rand(placeholder.shape)
                pretrained.random_weights.append("mask vector")
            else:
                weights[name] = self.take(key, placeholder)
        assign(pretrained.model, weights)
        return pretrained

    def take_pre_training_heads(self, pretrained: Pretrained) -> None:
        if self.outline.config.name != "wav2vec2":
            return
        assert isinstance(pretrained.model, MaskedEncoder)
        with shapes_only():
            task = MaskedContrastiveTask(MaskedContrastiveConfig(), pretrained.model)
        pretrained.task = {"name": task.config.name}
        for name, placeholder in task.state_dict().items():
            if name.startswith("model."):
                continue
            key = renamed(name, self.pre_training_heads)
            if key in self.weights:
                pretrained.heads[name] = self.take(key, placeholder).float()

    def _take_ctc_head(self, pretrained: Pretrained) -> None:
        linear = {name: self.weights.pop(f"{self.ctc_head}.{name}") for name in ("weight", "bias")}
        if self.head_problem:
            return
        model = pretrained.model
        with shapes_only():
            readout = Readout(_readout_config(model.config), model, len(linear["weight"]))
        assign(readout.head.output, linear)
        pretrained.task = self.outline.task
        pretrained.heads |= readout.state_dict(prefix="readout.")
        pretrained.recogniser = Recogniser(model, readout, pretrained.task, self.outline.vocabulary)

    def take(self, key: str, placeholder: Tensor) -> Tensor:
        """Toolkits' shapes differ only in axes of length 1, and in axes that one of them joins."""
        weight = self.weights.pop(key, None)
        if weight is not None and weight.numel() == placeholder.numel():
            return weight.reshape(placeholder.shape)
        problem = "is missing"
        if weight is not None:
            problem = f"has another size, {tuple(weight.shape)} and not {tuple(placeholder.shape)}"
        raise W2VError(
            f"{self.path} does not match {self.described_by}: {key} {problem}. Is a file edited, "
            "or from another model?"
        )

    def _announce_unused(self) -> None:
        keys = [key for key in self.weights if not key.endswith("num_batches_tracked")]
        if parts := sorted({re.sub(r"\.(weight|bias)$", "", key) for key in keys}):
            more = f" and {len(parts) - _UNUSED_SHOWN} more" if len(parts) > _UNUSED_SHOWN else ""
            shown = ", ".join(parts[:_UNUSED_SHOWN])
            logger.info(f"These weights in {self.path} are not used: {shown}{more}.")


def renamed(name: str, names: Names) -> str:
    pattern = next(pattern for pattern in names if re.match(pattern, name))
    return re.sub(f"^{pattern}", names[pattern], name)


def check_fixed(source: object, theirs: dict[str, Any], fixed: dict[str, tuple[Any, ...]]) -> None:
    """`fixed` has the values that w2v can load. The first is the toolkit's default."""
    for key, possible in fixed.items():
        require(
            theirs.get(key, possible[0]) in possible,
            f"{source} has {key}={theirs.get(key)}, and w2v loads only models with {possible[0]}.",
        )


def outline_of(config: Any, vocabulary: dict[str, Any], has_quantizer: bool) -> Outline:
    """With a vocabulary, the model is a recogniser, and gets the settings of w2v's CTC task."""
    if not vocabulary:
        return Outline(config, has_quantizer=has_quantizer)
    spelling = {"word_separator": vocabulary["tokens"]["separator"], "surround": "", "replabel": 0}
    task = {"name": "ctc", "recipe": "full", **asdict(_readout_config(config)), **spelling}
    return Outline(config, vocabulary, task)


def last_layer(encoder: Any) -> str:
    """The layer that another toolkit's head reads, in an encoder with this config."""
    return ADAPTER if getattr(encoder, "adapter_layers", 0) else "c"


def _readout_config(encoder: Any) -> ReadoutConfig:
    return ReadoutConfig(layer=last_layer(encoder), standardise=False)


def ctc_vocabulary(
    names: list[str], blank: int, separator: str, source: object, spaced: bool = False
) -> dict[str, Any]:
    """`spaced` tokens, such as phonemes, are each written as a word."""
    check_token_count(len(names), source)
    letters = [name for name in names if name not in (separator, names[blank])]
    tokens = Tokens(names, blank, separator, spaced=spaced, normalise=Normaliser().keeping(letters))
    return tokens.with_longest_first().stored() | {
        "upper_case": are_capitals(letters) and not spaced
    }


def check_token_count(count: int, source: object) -> None:
    require(
        count <= MOST_TOKENS, f"{source} has {count:,} tokens, over w2v's limit of {MOST_TOKENS:,}."
    )


def are_capitals(names: list[str]) -> bool:
    return "".join(name for name in names if len(name) == 1).isupper()
