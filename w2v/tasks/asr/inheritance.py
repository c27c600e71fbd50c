"""Going on from a recogniser: whether its head fits, and how that takes on new outputs."""

import logging
from collections import Counter, defaultdict, deque
from collections.abc import Collection, Mapping
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from w2v.models.asr.recogniser import ReadoutConfig
from w2v.text.token_report import listing
from w2v.utils.log import counted
from w2v.utils.settings import flatten

logger = logging.getLogger(__name__)

# A vocabulary that extends a recogniser's has this key: how much of the text that one could spell.
KNOWN_SHARE = "known_share"
_DEFAULTS = flatten(asdict(ReadoutConfig()))


def readout_settings(task: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a task's settings that give its head's weights their meaning, by dotted key."""
    values = flatten(task)
    found = {key: values.get(key, default) for key, default in _DEFAULTS.items()}
    ignored = ("head.dropout",) if found["head.layers"] else ("head.",)
    shaping = {key: value for key, value in found.items() if not key.startswith(ignored)}
    return shaping | {"head.layers": found["head.layers"], "name": values.get("name")}


def same_readout(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> bool:
    return readout_settings(ours) == readout_settings(theirs)


def announce_units(uses: Counter[str], new: Collection[str], kept: int, noun: str) -> float:
    """Say what is kept and what is new. Returns the share of `uses` that needs nothing new."""
    added = f" It gains {len(new)}, which start untrained: {listing(new)}" if new else ""
    logger.info(f"The recogniser keeps its head and its {counted(kept, noun)}.{added}")
    return 1 - sum(uses[unit] for unit in new) / max(1, uses.total())


def extended_rows(weight: Tensor, before: list[str], now: list[str]) -> Tensor:
    """An output layer's weight or bias, with a row for each name of `now`.

    A new row is the mean of the others, so it never scores highest until it has learnt.
    """
    rows: dict[str, deque[int]] = defaultdict(deque)  # a converted vocabulary may repeat a name
    for row, name in enumerate(before):
        rows[name].append(row)
    order = [rows[name].popleft() if rows[name] else len(before) for name in now]
    return torch.cat([weight, weight.mean(0, keepdim=True)])[order]
