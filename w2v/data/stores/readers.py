"""Features on disk that spare a frozen encoder its work. A miss is None, never an error."""

import contextlib
import logging
import mmap
import os
import struct
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

import numpy as np

from w2v.data.stores.identity import audio_digest
from w2v.data.stores.writers import write_npy
from w2v.data.utterance import Utterance
from w2v.errors import W2VError, import_extra, require
from w2v.utils.files import atomic_file, read_tsv
from w2v.utils.log import EVERY_RANK
from w2v.utils.stored import read_description

logger = logging.getLogger(__name__)

FORMAT = "w2v features"
VERSION = 2
DESCRIPTION = "features.json"
TABLE = "utterances.tsv"
JOURNALS = ".journal"

# name, id and source. Then place, frames and note, and from version 2 on the `audio` digest and
# the file's `stamp`; or a reason for its rejection.
Entry = dict[str, Any]


class StoredFeatures(ABC):
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._retired = mmap.mmap(-1, 1)  # shared with the workers that are forked later

    def read(self, utterance: Utterance, audio: np.ndarray) -> np.ndarray | None:
        return None if self._retired[0] else self._read(utterance, audio)

    def retire(self) -> None:
        """Once the encoder learns, they are of no use, and not worth reading."""
        self._retired[0] = 1

    @abstractmethod
    def _read(self, utterance: Utterance, audio: np.ndarray) -> np.ndarray | None: ...


class FeatureCache(StoredFeatures):
    """Named by the audio's samples, so a file that changes or moves cannot get wrong ones."""

    def write(self, audio: np.ndarray, features: np.ndarray) -> None:
        with atomic_file(self._path(audio), durable=False) as file:
            write_npy(file, features)

    def _read(self, utterance: Utterance, audio: np.ndarray) -> np.ndarray | None:
        with contextlib.suppress(OSError, ValueError, EOFError):
            return np.load(self._path(audio))
        return None

    def _path(self, audio: np.ndarray) -> Path:
        name = audio_digest(audio)
        return self.folder / name[:2] / f"{name[2:]}.npy"


class ExtractedFeatures(StoredFeatures):
    """A folder that `w2v extract` wrote, in any of its formats, looked up by the samples."""

    def __init__(self, folder: str) -> None:
        super().__init__(Path(folder).expanduser())
        self.description = describe_features(folder)
        self._files = self.description["files"]
        if self._files == "h5":
            import_extra("h5py", "h5")
        header, *rows = read_tsv(self.folder / TABLE) or [[]]
        require(rows, f"{folder} has no {TABLE} yet. Run `w2v extract` to its end.")
        listed = (dict(zip(header, row, strict=False)) for row in rows)
        self.entries = [entry for entry in listed if holds(self.folder, self._files, entry)]
        self.by_audio = {entry["audio"]: entry for entry in self.entries if entry.get("audio")}
        self.expected: dict[str, Entry] = {}  # by source; the caller matches them

    def load(self, entry: Entry) -> np.ndarray | None:
        return read_features(self.folder, self._files, entry["place"])

    def predates(self, entry: Entry, utterance: Utterance) -> bool:
        return predates(self.folder, self._files, entry, utterance)

    def _read(self, utterance: Utterance, audio: np.ndarray) -> np.ndarray | None:
        expected = self.expected.get(utterance.source)
        entry = self.by_audio.get(audio_digest(audio))
        if not entry and expected and not expected.get("audio"):
            entry = expected
        features = self.load(entry) if entry else None
        if features is None and expected:  # the others were counted at the start
            del self.expected[utterance.source]
            logger.warning(
                f"the features of {utterance.where} in {self.folder} are damaged, or its audio "
                "has changed. The encoder computes them.",
                extra=EVERY_RANK,
            )
        return features


def file_of(folder: Path, files: str, entry: Entry) -> Path:
    return folder / (entry["place"].rpartition(":")[0] if files == "kaldi" else entry["place"])


def holds(folder: Path, files: str, entry: Entry) -> bool:
    """Whether the entry's file is still there. A power cut can leave an empty one."""
    try:
        return bool(entry.get("place")) and file_of(folder, files, entry).stat().st_size > 0
    except OSError:
        return False


def predates(folder: Path, files: str, entry: Entry, utterance: Utterance) -> bool:
    """Whether the audio was written after its features: all that version 1 lets us know."""
    try:
        return file_of(folder, files, entry).stat().st_mtime < os.stat(utterance.path).st_mtime
    except (OSError, ValueError):
        return False


def is_feature_folder(folder: Path) -> bool:
    return os.path.isfile(folder / DESCRIPTION) and os.path.isdir(folder / JOURNALS)


def read_features(folder: Path, files: str, place: str) -> np.ndarray | None:
    with contextlib.suppress(OSError, ValueError, EOFError, KeyError, struct.error):
        if files == "npy":
            return np.atleast_2d(np.load(folder / place))
        if files == "h5":
            with import_extra("h5py", "h5").File(folder / place, locking=False) as file:
                return file["features"][:].reshape(int(file["info"][1]), -1)
        archive, _, start = place.rpartition(":")
        with (folder / archive).open("rb") as file:
            file.seek(int(start))
            frames = struct.unpack("<bi", file.read(5))[1] if file.read(5) == b"\0BFM " else 1
            width = struct.unpack("<bi", file.read(5))[1]
            return np.fromfile(file, "<f4", frames * width).reshape(frames, width)
    return None


def describe_features(folder: str) -> dict[str, Any]:
    description = read_description(Path(folder).expanduser() / DESCRIPTION, FORMAT, VERSION)
    if not description:
        raise W2VError(f"{folder} has no {DESCRIPTION} of w2v's. Give the out= of `w2v extract`.")
    require(
        not description.get("pool"),
        f"{folder} has one vector an utterance, and this needs frames. Extract without pool=.",
    )
    return description
