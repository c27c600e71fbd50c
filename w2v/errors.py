"""Errors that the command line shows as one paragraph, without a traceback."""

import difflib
import importlib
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


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest of `known`, or all of them when none is near."""
    known = sorted(known)
    same_leaf = [name for name in known if name.split(".")[-1] == word.split(".")[-1]]
    nearest = same_leaf or difflib.get_close_matches(word, known, n=1, cutoff=0.5)
    return f"Did you mean {nearest[0]}?" if nearest else f"Choose from: {', '.join(known)}."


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
