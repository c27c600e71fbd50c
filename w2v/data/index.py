"""The corpus index: flat arrays, so that forked workers and mapped ranks share one copy."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from w2v.data.utterance import Utterance
from w2v.utils.files import atomic_file
from w2v.utils.settings import SAMPLE_RATE
from w2v.utils.stored import read_stored, write_stored

FORMAT = "w2v corpus index"
VERSION = 1
UNUSABLE = -1  # in `samples`; the utterance's `problem` says why
_BLANK = Utterance("", "")


@dataclass
class CorpusIndex:
    records: np.ndarray  # uint8: every row's Utterance as a JSON array, end to end
    ends: np.ndarray  # int64: where each record ends
    keys: np.ndarray  # int64: a hash of the id, the same wherever the corpus lies
    samples: np.ndarray  # int64: the length at 16 kHz, or UNUSABLE
    rates: np.ndarray  # int32: the file's own rate
    seekable: np.ndarray  # bool: whether a crop can be read without decoding up to it
    corpus: np.ndarray  # int16: which of the corpora the row came from

    def __len__(self) -> int:
        return len(self.ends)

    def __getitem__(self, row: int | np.integer) -> Utterance:
        start = self.ends[row - 1] if row else 0
        return Utterance(*json.loads(self.records[start : self.ends[row]].tobytes()))

    def __iter__(self) -> Iterator[Utterance]:
        return (self[row] for row in range(len(self)))

    def hours(self, rows: np.ndarray | slice = slice(None)) -> float:
        return float(self.samples[rows].clip(min=0).sum()) / SAMPLE_RATE / 3600

    def digest(self) -> str:
        """Changes when anything that a plan depends on does."""
        digest = hashlib.blake2b(digest_size=16)
        for column in (self.keys, self.samples, self.corpus):
            digest.update(np.ascontiguousarray(column).data)
        return digest.hexdigest()

    def with_utterances(self, utterances: Iterable[Utterance]) -> "CorpusIndex":
        """The same rows and lengths, described anew."""
        records = bytearray()
        ends = np.empty(len(self), np.int64)
        for row, utterance in enumerate(utterances):
            records += encode_record(utterance)
            ends[row] = len(records)
        return replace(self, records=np.frombuffer(records, np.uint8), ends=ends)

    def save(self, path: Path) -> None:
        columns = {name: torch.from_numpy(column) for name, column in vars(self).items()}
        with atomic_file(path) as file:
            write_stored(file, FORMAT, VERSION, {"columns": columns})

    @classmethod
    def load(cls, path: Path, verify: bool = True) -> "CorpusIndex":
        columns = read_stored(path, FORMAT, VERSION, verify)["columns"]
        return cls(**{name: column.numpy() for name, column in columns.items()})


def encode_record(utterance: Utterance) -> bytes:
    """Fields at the end that have their defaults are left off, which is most of them."""
    fields = len(utterance)
    while fields > 2 and utterance[fields - 1] == _BLANK[fields - 1]:
        fields -= 1
    return json.dumps(utterance[:fields]).encode()


def stable_hash(text: str) -> int:
    digest = hashlib.blake2b(text.encode("utf-8", "surrogatepass"), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)
