"""Self-supervised speech pre-training. `__all__` is the whole public API; see docs/api.md."""

import importlib
from typing import TYPE_CHECKING, Any

from w2v.errors import W2VError

if TYPE_CHECKING:
    from w2v.checkpoints.loading import load
    from w2v.inference.transcription import transcribe

__all__ = ["W2VError", "load", "transcribe"]
_HOMES = {"load": "w2v.checkpoints.loading", "transcribe": "w2v.inference.transcription"}


def __getattr__(name: str) -> Any:
    """Imports torch on first use, so that `w2v --help` answers at once."""
    if name in _HOMES:
        return getattr(importlib.import_module(_HOMES[name]), name)
    raise AttributeError(f"module 'w2v' has no attribute {name!r}")
