"""Features on disk that spare a frozen encoder its work. A miss is None, never an error."""

import contextlib
import csv
import hashlib
import json
import struct
from pathlib import Path
from typing import Any

import numpy as np

from w2v.data.utterance import Utterance
from w2v.errors import W2VError, import_extra, require
from w2v.utils.files import atomic_file, one_line, whole_lines

FORMAT = "w2v features"
VERSION = 2
DESCRIPTION = "features.json"
TABLE = "utterances.tsv"


class FeatureCache:
    """Named by the audio's samples, so a file that changes or moves cannot get wrong ones."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def read(self, utterance: Utterance, audio: np.ndarray) -> np.ndarray | None:
        with contextlib.suppress(OSError, ValueError, EOFError):
            return np.load(self._path(audio))
        return None

    def write(self, audio: np.ndarray, features: np.ndarray) -> None:
        with atomic_file(self._path(audio), durable=False) as file:
            np.save(file, features)

    def _path(self, audio: np.ndarray) -> Path:
        name = hashlib.blake2b(np.ascontiguousarray(audio).data, digest_size=12).hexdigest()
        return self.folder / name[:2] / f"{name[2:]}.npy"


class ExtractedFeatures:
    """A folder that `w2v extract` wrote, in any of its formats."""

    def __init__(self, folder: str) -> None:
        self.folder = Path(folder).expanduser()
        self.description = describe_features(folder)
        if self.description["files"] == "h5":
            import_extra("h5py", "h5")
        rows = list(csv.DictReader(whole_lines(self.folder / TABLE), delimiter="\t"))
        require(rows, f"{folder} has no {TABLE} yet. Run `w2v extract` to its end.")
        self._by_source = {row["source"]: row["place"] for row in rows}
        self._by_id: dict[str, str | None] = {}  # for a corpus that moved; None if not unique
        for row in rows:
            self._by_id[row["id"]] = None if row["id"] in self._by_id else row["place"]

    def place(self, utterance: Utterance) -> str | None:
        found = self._by_source.get(one_line(utterance.source))
        return found or self._by_id.get(one_line(utterance.id))

    def read(self, utterance: Utterance, audio: np.ndarray) -> np.ndarray | None:
        return self.find(utterance)

    def find(self, utterance: Utterance) -> np.ndarray | None:
        place = self.place(utterance)
        return read_features(self.folder, self.description["files"], place) if place else None


def read_features(folder: Path, files: str, place: str) -> np.ndarray | None:
    with contextlib.suppress(OSError, ValueError, EOFError, KeyError, struct.error):
        if files == "npy":
            return np.load(folder / place)
        if files == "h5":
            with import_extra("h5py", "h5").File(folder / place, locking=False) as file:
                return file["features"][:].reshape(int(file["info"][1]), -1)
        archive, _, start = place.rpartition(":")
        with (folder / archive).open("rb") as file:
            file.seek(int(start))
            _, _, frames, _, width = struct.unpack("<5sbibi", file.read(15))
            return np.fromfile(file, "<f4", frames * width).reshape(frames, width)
    return None


def describe_features(folder: str) -> dict[str, Any]:
    path = Path(folder).expanduser() / DESCRIPTION
    try:
        description = json.loads(path.read_text(encoding="utf-8"))
        known = description["format"] == FORMAT
    except (OSError, ValueError, KeyError, TypeError):
        known = False
    if not known:
        raise W2VError(f"{folder} has no {DESCRIPTION} of w2v's. Give the out= of `w2v extract`.")
    require(description["version"] <= VERSION, f"{folder} is from a newer w2v. Upgrade w2v.")
    return description
