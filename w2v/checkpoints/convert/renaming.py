"""From another toolkit's tensors to a masked encoder and its heads, by a table of names."""

import logging
import re
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from w2v.checkpoints.pretrained import Pretrained
from w2v.checkpoints.weights import assign, shapes_only
from w2v.errors import W2VError, require
from w2v.models import build_model
from w2v.models.masked import MaskedEncoder
from w2v.tasks.masked_contrastive import MaskedContrastiveConfig, MaskedContrastiveTask

logger = logging.getLogger(__name__)

Names = Mapping[str, str]  # a pattern for the start of our name: theirs. The first match counts
_UNUSED_SHOWN = 8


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


def take_encoder(config: Any, stored: dict[str, Tensor], names: Names, mismatch: str) -> Pretrained:
    """The tensors that it uses leave `stored`. `mismatch` begins an error about them."""
    with shapes_only():
        pretrained = Pretrained(build_model(config))
    weights = {}
    for name, like in pretrained.model.state_dict().items():
        key = renamed(name, names)
        if name == "mask_vector" and key not in stored:  # only training uses it
            weights[name] = torch.rand(like.shape)
            pretrained.random_weights.append("mask vector")
        else:
            weights[name] = _take(stored, key, like, mismatch)
    assign(pretrained.model, weights)
    return pretrained


def take_heads(
    pretrained: Pretrained, stored: dict[str, Tensor], names: Names, mismatch: str
) -> None:
    """Those of wav2vec 2.0's pre-training, as far as they are there."""
    assert isinstance(pretrained.model, MaskedEncoder)
    with shapes_only():
        task = MaskedContrastiveTask(MaskedContrastiveConfig(), pretrained.model)
    pretrained.task = {"name": task.config.name}
    for name, like in task.state_dict().items():
        if not name.startswith("model.") and (key := renamed(name, names)) in stored:
            pretrained.heads[name] = _take(stored, key, like, mismatch).float()


def announce_unused(source: object, keys: Iterable[str]) -> None:
    weights = (key for key in keys if not key.endswith("num_batches_tracked"))
    if parts := sorted({re.sub(r"\.(weight|bias)$", "", key) for key in weights}):
        more = f" and {len(parts) - _UNUSED_SHOWN} more" if len(parts) > _UNUSED_SHOWN else ""
        shown = ", ".join(parts[:_UNUSED_SHOWN])
        logger.info(f"These weights in {source} are not used: {shown}{more}.")


def _take(stored: dict[str, Tensor], key: str, like: Tensor, mismatch: str) -> Tensor:
    """Toolkits' shapes differ only in axes of length 1, and in axes that one of them joins."""
    advice = "Is a file edited, or from another model?"
    if key not in stored:
        raise W2VError(f"{mismatch}: {key} is missing. {advice}")
    found = stored.pop(key)
    require(
        found.numel() == like.numel(),
        f"{mismatch}: {key} has another size, {tuple(found.shape)} and not {tuple(like.shape)}. "
        + advice,
    )
    return found.reshape(like.shape)
