"""Feature files. Each appears whole or not at all, and is reported only once it has."""

import contextlib
import io
import struct
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np

from w2v.errors import import_extra
from w2v.utils.files import atomic_path

# An archive is closed at either; a kill loses at most one.
_ARK_BYTES = 1 << 30
_ARK_SECONDS = 120


def write_npy(file: IO[bytes], features: np.ndarray) -> None:
    """`np.save` writes around Python's file, and loses the cause when the disk is full."""
    features = np.ascontiguousarray(features)
    np.lib.format.write_array_header_1_0(file, np.lib.format.header_data_from_array_1_0(features))
    file.write(features.data)


@dataclass
class Writer(ABC):
    out: Path
    scratch: Path
    frame_rate: float
    on_written: Callable[[str, str], None]  # a name, and its place relative to `out`

    @abstractmethod
    def write(self, name: str, features: np.ndarray) -> None:
        """[frames, channels], or one vector [channels]."""

    def close(self) -> None:  # noqa: B027
        """Finish what is still open."""


class NpyWriter(Writer):
    def write(self, name: str, features: np.ndarray) -> None:
        place = f"{name}.npy"
        with atomic_path(self.out / place, False, self.scratch) as path, path.open("wb") as file:
            write_npy(file, features)
        self.on_written(name, place)


class H5Writer(Writer):
    """fairseq's .h5context layout."""

    def write(self, name: str, features: np.ndarray) -> None:
        h5py = import_extra("h5py", "h5")
        place = f"{name}.h5context"
        image = io.BytesIO()  # HDF5 crashes the process when a disk fills under it
        with h5py.File(image, "w") as file:
            file["features"] = features.ravel()
            file["info"] = np.array([self.frame_rate, *np.atleast_2d(features).shape], np.float64)
        with atomic_path(self.out / place, False, self.scratch) as path:
            path.write_bytes(image.getbuffer())
        self.on_written(name, place)


class KaldiWriter(Writer):
    """Binary float matrices or vectors in archives of bounded size."""

    _file: IO[bytes] | None = None

    def write(self, name: str, features: np.ndarray) -> None:
        if not self._file:
            self._archive = f"feats.{uuid.uuid4().hex[:12]}.ark"
            self._opened = time.monotonic()
            self._open = contextlib.ExitStack()
            self._places = dict[str, str]()
            path = self._open.enter_context(
                atomic_path(self.out / self._archive, True, self.scratch)
            )
            self._file = self._open.enter_context(path.open("wb"))
        try:
            self._file.write(name.encode() + b" ")
            start = self._file.tell()
            sizes = b"".join(struct.pack("<bi", 4, size) for size in features.shape)
            self._file.write((b"\0BFM " if features.ndim == 2 else b"\0BFV ") + sizes)
            self._file.write(np.ascontiguousarray(features, "<f4").data)
        except BaseException as error:  # the archive now ends in half a matrix, so drop it
            self._file = None
            self._open.__exit__(type(error), error, error.__traceback__)
            raise
        self._places[name] = f"{self._archive}:{start}"
        if self._file.tell() > _ARK_BYTES or time.monotonic() - self._opened > _ARK_SECONDS:
            self.close()

    def close(self) -> None:
        if self._file:
            self._file = None
            self._open.close()
            for name, place in self._places.items():
                self.on_written(name, place)


WRITERS: dict[str, type[Writer]] = {"npy": NpyWriter, "h5": H5Writer, "kaldi": KaldiWriter}
