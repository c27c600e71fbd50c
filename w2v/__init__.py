"""Self-supervised speech pre-training. `__all__` is the whole public API; see docs/api.md."""

import importlib
from typing import TYPE_CHECKING, Any

from w2v.errors import W2VError

if TYPE_CHECKING:
    from w2v import testing
    from w2v.api import extract, finetune, train, transcribe
    from w2v.checkpoints.loading import load, save
    from w2v.data.batch import Batch, Example
    from w2v.data.utterance import Accept, Reject
    from w2v.models import register_model
    from w2v.models.base import Encoder, Mask
    from w2v.models.geometry import Geometry
    from w2v.models.log_mel import LogMel
    from w2v.tasks import register_task
    from w2v.tasks.base import Alarm, Display, Loss, Task
    from w2v.utils.settings import setting

__all__ = [
    "Accept",
    "Alarm",
    "Batch",
    "Display",
    "Encoder",
    "Example",
    "Geometry",
    "LogMel",
    "Loss",
    "Mask",
    "Reject",
    "Task",
    "W2VError",
    "extract",
    "finetune",
    "load",
    "register_model",
    "register_task",
    "save",
    "setting",
    "testing",
    "train",
    "transcribe",
]
_HOMES = {
    "w2v.api": ("extract", "finetune", "train", "transcribe"),
    "w2v.checkpoints.loading": ("load", "save"),
    "w2v.data.batch": ("Batch", "Example"),
    "w2v.data.utterance": ("Accept", "Reject"),
    "w2v.models": ("register_model",),
    "w2v.models.base": ("Encoder", "Mask"),
    "w2v.models.geometry": ("Geometry",),
    "w2v.models.log_mel": ("LogMel",),
    "w2v.tasks": ("register_task",),
    "w2v.tasks.base": ("Alarm", "Display", "Loss", "Task"),
    "w2v.utils.settings": ("setting",),
}


def __getattr__(name: str) -> Any:
    """Imports torch on first use, so that `w2v --help` answers at once."""
    if name == "testing":
        return importlib.import_module("w2v.testing")
    for home, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(home), name)
    raise AttributeError(f"module 'w2v' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
