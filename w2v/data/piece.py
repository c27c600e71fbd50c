"""One planned read of an utterance, and drawing its crop."""

from dataclasses import dataclass

import numpy as np

from w2v.data.audio.read import read_or_reject
from w2v.data.audio.row_groups import LANES
from w2v.data.index import NONE, CorpusIndex
from w2v.data.utterance import Reject, Utterance, kind_of

CROP_DRAWS = 32


@dataclass(frozen=True)
class Piece:
    """One read. `seed` decides the crop and all that the task draws."""

    utterance: Utterance
    samples: int  # the length of the whole utterance
    crop: int | None  # the most to read
    seed: tuple[int, ...]
    lane: int | None = None  # of its Parquet row group; no two groups in a window share a lane
    row: int = NONE  # in its index

    @classmethod
    def of(
        cls, index: CorpusIndex, row: int | np.integer, crop: int | None, seed: tuple[int, ...]
    ) -> "Piece":
        group = int(index.groups(row)) if index.has_groups else NONE
        lane = None if group == NONE else group % LANES
        return cls(index[row], int(index.samples[row]), crop, seed, lane, int(row))


def read_crop(
    piece: Piece, rng: np.random.Generator, stride: int = 1
) -> tuple[np.ndarray | Reject, int]:
    """The audio, and its start: a multiple of `stride`. Digital silence is drawn again."""
    located = piece.utterance
    if located.member and piece.lane:
        located = located._replace(member=located.member._replace(lane=piece.lane))
    starts = max(0, piece.samples - (piece.crop or piece.samples)) // stride + 1
    for _ in range(CROP_DRAWS if starts > 1 else 1):
        start = int(rng.random() * starts) * stride
        audio = read_or_reject(located, piece.crop, start)
        if not isinstance(audio, Reject) or kind_of(audio.reason) != "constant":
            break
    return audio, start
