"""Features on disk: their file formats, and finding them again by the audio that they came from."""

import contextlib
import hashlib
import io
import logging
import mmap
import struct
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from torch import Tensor

from w2v.data.audio.read import read_or_reject
from w2v.data.batch import Example
from w2v.data.stores.base import Entry
from w2v.data.utterance import Reject, Utterance
from w2v.data.workers import WorkerPool, available_cores
from w2v.errors import W2VError, import_extra, require
from w2v.migrations import FeatureTools, migrate_feature_entry, migrate_features
from w2v.utils.files import read_tsv
from w2v.utils.log import EVERY_RANK, bar
from w2v.utils.outputs import has_contents
from w2v.utils.places import file_stamp
from w2v.utils.process import heartbeat
from w2v.utils.stored import read_description

logger = logging.getLogger(__name__)

FORMAT = "w2v features"
VERSION = 2
DESCRIPTION = "features.json"
TABLE = "utterances.tsv"
EXTENSIONS = {"npy": ".npy", "h5": ".h5context", "kaldi": ".ark"}
_READ_TIMEOUT = 60.0  # seconds, as the loader allows by default


def write_npy(file: IO[bytes], features: np.ndarray) -> None:
    """`np.save` bypasses Python's file object, and so loses the cause when the disk is full."""
    features = np.ascontiguousarray(features)
    np.lib.format.write_array_header_1_0(file, np.lib.format.header_data_from_array_1_0(features))
    file.write(features.data)


def write_h5(file: IO[bytes], features: np.ndarray, frame_rate: float) -> None:
    """In fairseq's .h5context layout."""
    image = io.BytesIO()  # HDF5 crashes the process when a disk fills under it
    with import_extra("h5py", "h5").File(image, "w") as h5:
        h5["features"] = features.ravel()
        h5["info"] = np.array([frame_rate, *np.atleast_2d(features).shape], np.float64)
    file.write(image.getbuffer())


def write_kaldi(file: IO[bytes], features: np.ndarray) -> None:
    """A binary float matrix or vector."""
    file.write(b"\0BFM " if features.ndim == 2 else b"\0BFV ")
    file.write(b"".join(struct.pack("<bi", 4, size) for size in features.shape))
    file.write(np.ascontiguousarray(features, "<f4").data)


class FeatureFiles(NamedTuple):
    """The files of one folder. An entry's `place` names a file, and for Kaldi a byte in it."""

    folder: Path
    format: str

    def file_of(self, entry: Entry) -> Path:
        place = entry["place"]
        return self.folder / (place.rpartition(":")[0] if self.format == "kaldi" else place)

    def holds(self, entry: Entry) -> bool:
        return bool(entry.get("place")) and has_contents(self.file_of(entry))

    def load(self, entry: Entry) -> np.ndarray | None:
        """[frames, channels], or None if the file is damaged."""
        path = self.file_of(entry)
        with contextlib.suppress(OSError, ValueError, EOFError, KeyError, struct.error):
            if self.format == "npy":
                return np.atleast_2d(np.load(path))
            if self.format == "h5":
                with import_extra("h5py", "h5").File(path, locking=False) as h5:
                    return h5["features"][:].reshape(int(h5["info"][1]), -1)
            with path.open("rb") as file:
                file.seek(int(entry["place"].rpartition(":")[2]))
                is_matrix = file.read(5) == b"\0BFM "
                frames = struct.unpack("<bi", file.read(5))[1] if is_matrix else 1
                width = struct.unpack("<bi", file.read(5))[1]
                return np.fromfile(file, "<f4", frames * width).reshape(frames, width)
        return None

    def migration_tools(
        self, weights: str, corpus: Iterable[Utterance], encode: Callable[[Example], np.ndarray]
    ) -> FeatureTools:
        def compute(utterance: Utterance) -> np.ndarray | None:
            heartbeat()
            audio = Reject(utterance.problem) if utterance.problem else read_or_reject(utterance)
            return None if isinstance(audio, Reject) else encode(Example(utterance, audio))

        return FeatureTools(weights, corpus, Utterance, compute, self.load, self.file_of, identify)


def weights_digest(weights: Mapping[str, Tensor]) -> str:
    digest = hashlib.blake2b(digest_size=8)
    for tensor in weights.values():
        digest.update(tensor.cpu().contiguous().numpy().data)
    return digest.hexdigest()


def audio_digest(audio: np.ndarray) -> str:
    """A hash of the samples that the encoder gets, which is the same wherever the file lies."""
    return hashlib.blake2b(np.ascontiguousarray(audio).data, digest_size=12).hexdigest()


def identify(utterances: list[Utterance]) -> Iterator[Entry]:
    """The part of an entry that ties it to each utterance. Unreadable audio has an empty digest."""
    workers = min(8, available_cores(), len(utterances))
    with (
        WorkerPool(_stamp_and_digest, workers, _READ_TIMEOUT) as pool,
        bar("comparing audio", "file", len(utterances)) as progress,
    ):
        for utterance, result in pool.map(utterances):
            heartbeat()
            progress.update()
            stamp, digest = ("", "") if isinstance(result, Reject) else result
            yield {"source": utterance.source, "audio": digest, "stamp": stamp}


def _stamp_and_digest(utterance: Utterance) -> tuple[str | None, str] | Reject:
    if utterance.problem:
        return Reject(utterance.problem)
    stamp = file_stamp(utterance.path)
    audio = read_or_reject(utterance)
    return audio if isinstance(audio, Reject) else (stamp, audio_digest(audio))


class StoredFeatures(ABC):
    """Features that spare a frozen encoder its work. A miss is None, and never an error."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._retired = mmap.mmap(-1, 1)  # shared with the workers that are forked later

    def read(self, utterance: Utterance, audio: np.ndarray) -> np.ndarray | None:
        return None if self._retired[0] else self._read(utterance, audio)

    def retire(self) -> None:
        """Stop reading, because the features are of no use once the encoder learns."""
        self._retired[0] = 1

    @abstractmethod
    def _read(self, utterance: Utterance, audio: np.ndarray) -> np.ndarray | None: ...


class ExtractedFeatures(StoredFeatures):
    """A folder that `w2v extract` wrote, in any of its formats."""

    def __init__(self, folder: str) -> None:
        super().__init__(Path(folder).expanduser())
        self.description = describe_features(folder)
        self.files = FeatureFiles(self.folder, self.description["files"])
        if self.files.format == "h5":
            import_extra("h5py", "h5")
        header, *rows = read_tsv(self.folder / TABLE) or [[]]
        require(rows, f"{folder} has no {TABLE} yet. Run `w2v extract` to its end.")
        listed = (migrate_feature_entry(dict(zip(header, row, strict=False))) for row in rows)
        self.entries = list(filter(self.files.holds, listed))
        self._by_audio = {entry["audio"]: entry for entry in self.entries}
        self._expected: set[str] = set()  # the sources whose features were there at the start

    def migrate(
        self, weights: str, corpus: list[Utterance], encode: Callable[[Example], np.ndarray]
    ) -> None:
        tools = self.files.migration_tools(weights, corpus, encode)
        self.description, self.entries = migrate_features(self.description, self.entries, tools)
        self._by_audio = {entry["audio"]: entry for entry in self.entries}

    def lacking(self, corpus: list[Utterance]) -> list[Utterance]:
        """The utterances that `read` will not find. Only files that may have changed are read."""
        known = {(entry["source"], entry["stamp"]) for entry in self.entries if entry["audio"]}
        unsure = []
        for utterance in corpus:
            heartbeat()
            if (utterance.source, file_stamp(utterance.path)) in known:
                self._expected.add(utterance.source)
            else:
                unsure.append(utterance)
        for identity in identify(unsure):
            if identity["audio"] and identity["audio"] in self._by_audio:
                self._expected.add(identity["source"])
        return [utterance for utterance in corpus if utterance.source not in self._expected]

    def _read(self, utterance: Utterance, audio: np.ndarray) -> np.ndarray | None:
        entry = self._by_audio.get(audio_digest(audio))
        features = self.files.load(entry) if entry else None
        if features is None and utterance.source in self._expected:
            self._expected.remove(utterance.source)
            logger.warning(
                f"the features of {utterance.where} in {self.folder} are damaged, or its audio "
                "has changed. The encoder computes them.",
                extra=EVERY_RANK,
            )
        return features


def describe_features(folder: str) -> dict[str, Any]:
    description = read_description(Path(folder).expanduser() / DESCRIPTION, FORMAT, VERSION)
    if not description:
        raise W2VError(f"{folder} has no {DESCRIPTION} of w2v's. Give the out= of `w2v extract`.")
    require(
        not description.get("pool"),
        f"{folder} has one vector an utterance, and this needs frames. Extract without pool=.",
    )
    return description
