"""Errors that the command line shows as one paragraph, without a traceback."""

import difflib
import importlib
import importlib.util
import sys
from collections.abc import Iterable
from importlib.metadata import version
from types import ModuleType


class W2VError(Exception):
    """Something the user can put right. The message names the cause and the fix."""


class AlreadyReported(W2VError):
    """A failure whose report is printed already, by this process or another."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise W2VError(message)


def cause_of(error: BaseException) -> str:
    """Another library's error, as one short line to quote in a message."""
    return " ".join(f"{type(error).__name__}: {error}".split())[:200].rstrip(":")


def suggest(word: str, known: Iterable[str], otherwise: str | None = None) -> str:
    """A sentence that offers the nearest of `known`; when none is near, all of them or `otherwise`.

    Dotted keys are compared by their last parts, which a shared group would otherwise outweigh.
    """
    known = sorted(known)
    group, _, leaf = word.rpartition(".")

    def nearness(name: str) -> tuple[float, float]:
        last_part = name if leaf.isdigit() else name.rpartition(".")[2]
        part = difflib.SequenceMatcher(None, word if leaf.isdigit() else leaf, last_part).ratio()
        whole = difflib.SequenceMatcher(None, word, name).ratio()
        # Another group's key must match better to be what was meant.
        return part - (0.1 if group and not name.startswith(f"{group}.") else 0), whole

    nearest = max(known, key=nearness, default=None)
    if nearest is not None and nearness(nearest)[0] >= 0.75:  # one slip in four letters
        return f"Did you mean {nearest}?"
    return otherwise or f"Choose from: {', '.join(known)}."


def require_extra(module: str, extra: str) -> None:
    """Without importing it."""
    if module in sys.modules or not importlib.util.find_spec(module):
        import_extra(module, extra)


def import_extra(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise W2VError(
            f"This needs {module}, which is optional ({error}). "
            f'In the w2v checkout, run: pip install ".[{extra}]"'
        ) from error


def import_torchaudio() -> ModuleType:
    """Imported on first use, with the fix for the commonest broken installation."""
    try:
        return importlib.import_module("torchaudio")
    except (ImportError, OSError, RuntimeError) as error:
        raise W2VError(
            f"torchaudio does not load beside torch {version('torch')} ({error}). Install the two "
            "from the same index in one command: pip install --force-reinstall torch torchaudio"
        ) from error
