"""Another toolkit's linear CTC head, as a w2v recogniser."""

from dataclasses import asdict
from typing import Any

from torch import Tensor

from w2v.checkpoints.pretrained import Pretrained
from w2v.checkpoints.weights import assign, shapes_only
from w2v.errors import require
from w2v.models.asr.recogniser import Readout, ReadoutConfig, Recogniser
from w2v.models.w2v_bert import ADAPTER
from w2v.text.normalise import Normaliser
from w2v.text.token_file import MOST_TOKENS
from w2v.text.tokens import Tokens


def add_ctc_head(
    pretrained: Pretrained, weight: Tensor, bias: Tensor, vocabulary: dict[str, Any]
) -> None:
    model = pretrained.model
    with shapes_only():
        readout = Readout(_readout_config(model.config), model, len(weight))
    assign(readout.head.output, {"weight": weight, "bias": bias})
    pretrained.task = imported_task(model.config, vocabulary)
    pretrained.heads |= readout.state_dict(prefix="readout.")
    pretrained.recogniser = Recogniser(model, readout, pretrained.task, vocabulary)


def imported_task(encoder: Any, vocabulary: dict[str, Any]) -> dict[str, Any]:
    """The task's settings for such a head, on an encoder with this config."""
    spelling = {"word_separator": vocabulary["tokens"]["separator"], "surround": "", "replabel": 0}
    return {"name": "ctc", "recipe": "full", **asdict(_readout_config(encoder)), **spelling}


def _readout_config(encoder: Any) -> ReadoutConfig:
    last = ADAPTER if getattr(encoder, "adapter_layers", 0) else "c"
    return ReadoutConfig(layer=last, standardise=False)


def ctc_vocabulary(
    names: list[str], blank: int, separator: str, source: object, spaced: bool = False
) -> dict[str, Any]:
    """`spaced` tokens, such as phonemes, are each written as a word."""
    require(
        len(names) <= MOST_TOKENS,
        f"{source} has {len(names):,} tokens, over w2v's limit of {MOST_TOKENS:,}.",
    )
    letters = [name for name in names if name not in (separator, names[blank])]
    tokens = Tokens(names, blank, separator, spaced=spaced, normalise=Normaliser().keeping(letters))
    return tokens.stored() | {"upper_case": are_capitals(letters) and not spaced}


def are_capitals(names: list[str]) -> bool:
    return "".join(name for name in names if len(name) == 1).isupper()
