"""Output names for utterances: inside the output folder, and different for different audio."""

import os
import re
import unicodedata

import numpy as np

from w2v.data.index import CorpusIndex, stable_hash
from w2v.data.utterance import Utterance

_LONGEST_PART = 200  # bytes; file systems allow 255


class Names:
    """An utterance's id as a relative path. Ids that would clash get a hash of their source."""

    def __init__(self, index: CorpusIndex | list[Utterance], spaces: bool) -> None:
        self._unsafe = re.compile(r"[\0-\x1f\x7f\\\ud800-\udfff]" + ("" if spaces else r"|\s"))
        self._root: str | None = None  # the folder that all absolute ids share
        for utterance in index:
            if utterance.id.startswith("/"):
                folder = os.path.dirname(os.path.normpath(utterance.id))
                self._root = os.path.commonpath([self._root or folder, folder])
        keys = np.fromiter((_key(self._plain(row)) for row in index), np.int64, len(index))
        keys, counts = np.unique(keys, return_counts=True)
        self._shared = set(keys[counts > 1].tolist())

    def __call__(self, utterance: Utterance) -> str:
        name = self._plain(utterance)
        return f"{name}~{_hex(utterance.source)}" if _key(name) in self._shared else name

    def _plain(self, utterance: Utterance) -> str:
        name = utterance.id
        if self._root and name.startswith("/"):
            name = os.path.relpath(name, self._root)
        parts = [part for part in self._unsafe.sub("_", name).split("/") if part not in ("", ".")]
        # No leading dots: that rules out "..", and hidden files.
        parts = [re.sub(r"^\.+", lambda dots: "_" * len(dots[0]), part) for part in parts]
        return "/".join(map(_shortened, parts)) or "_"


def _key(name: str) -> int:
    """Some file systems ignore case and Unicode composition."""
    return stable_hash(unicodedata.normalize("NFC", name).casefold())


def _hex(text: str) -> str:
    return f"{stable_hash(text) % 2**48:012x}"


def _shortened(part: str) -> str:
    if len(part.encode()) <= _LONGEST_PART:
        return part
    return part.encode()[: _LONGEST_PART - 13].decode(errors="ignore") + "~" + _hex(part)
