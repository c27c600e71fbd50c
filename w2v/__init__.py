"""Self-supervised speech pre-training. `__all__` is the whole public API; see docs/api.md."""

import importlib
from typing import TYPE_CHECKING, Any

from w2v.errors import W2VError

if TYPE_CHECKING:
    from w2v import testing
    from w2v.api import extract, finetune, train, transcribe
    from w2v.checkpoints.loading import load, save
    from w2v.data.batch import Batch, Example
    from w2v.data.stores.units import Units
    from w2v.data.utterance import Accept, Reject, Utterance
    from w2v.models import register_model
    from w2v.models.base import Encoder, Features, Mask
    from w2v.models.geometry import Geometry
    from w2v.models.log_mel import LogMel, standardise_bins
    from w2v.tasks import register_task
    from w2v.tasks.base import Alarm, Display, Loss, Task
    from w2v.tasks.prediction import PredictionConfig, PredictionTask
    from w2v.utils.settings import check_range, setting

__all__ = [
    "Accept",
    "Alarm",
    "Batch",
    "Display",
    "Encoder",
    "Example",
    "Features",
    "Geometry",
    "LogMel",
    "Loss",
    "Mask",
    "PredictionConfig",
    "PredictionTask",
    "Reject",
    "Task",
    "Units",
    "Utterance",
    "W2VError",
    "check_range",
    "extract",
    "finetune",
    "load",
    "register_model",
    "register_task",
    "save",
    "setting",
    "standardise_bins",
    "testing",
    "train",
    "transcribe",
]
_HOMES = {
    "w2v.api": ("extract", "finetune", "train", "transcribe"),
    "w2v.checkpoints.loading": ("load", "save"),
    "w2v.data.batch": ("Batch", "Example"),
    "w2v.data.utterance": ("Accept", "Reject", "Utterance"),
    "w2v.data.stores.units": ("Units",),
    "w2v.models": ("register_model",),
    "w2v.models.base": ("Encoder", "Features", "Mask"),
    "w2v.models.geometry": ("Geometry",),
    "w2v.models.log_mel": ("LogMel", "standardise_bins"),
    "w2v.tasks": ("register_task",),
    "w2v.tasks.base": ("Alarm", "Display", "Loss", "Task"),
    "w2v.tasks.prediction": ("PredictionConfig", "PredictionTask"),
    "w2v.utils.settings": ("check_range", "setting"),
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
