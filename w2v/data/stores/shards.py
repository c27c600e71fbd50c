"""Writing WebDataset shards of FLAC and JSON, each with its index."""

import io
import json
import tarfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import soundfile as sf

from w2v.data.audio.recording import Header
from w2v.data.measure import Row, measure
from w2v.data.shard_scan import write_own_index
from w2v.data.utterance import Member, Utterance
from w2v.utils.files import atomic_path
from w2v.utils.settings import SAMPLE_RATE

_FULL_SCALE = 32768
_QUIETEST_PEAK = 0.01  # below it, 16 bits would leave under 10 for the signal


class Clip(NamedTuple):
    flac: bytes
    samples: int
    about: dict[str, Any]  # its JSON


def encode(audio: np.ndarray, about: dict[str, Any]) -> Clip:
    """16-bit audio stays exact. Other audio is scaled if it would clip or drown, by `gain`."""
    scaled = audio * np.float32(_FULL_SCALE)
    peak = max(float(audio.max()), -float(audio.min()))
    if peak > 1 or (peak < _QUIETEST_PEAK and (scaled != np.rint(scaled)).any()):
        about = about | {"gain": 0.99 / peak}
        scaled = audio * np.float32(_FULL_SCALE * about["gain"])
    integers = np.rint(scaled, out=scaled).clip(-_FULL_SCALE, _FULL_SCALE - 1).astype(np.int16)
    sf.write(flac := io.BytesIO(), integers, SAMPLE_RATE, format="FLAC")
    return Clip(flac.getvalue(), len(audio), about | {"duration": len(audio) / SAMPLE_RATE})


def write_shard(path: Path, number: int, clips: Iterable[Clip], scratch: Path) -> int:
    """Returns how many there were. The same clips give the same bytes."""
    rows: list[Row] = []
    with atomic_path(path, via=scratch) as partial:
        with tarfile.open(partial, "w", format=tarfile.USTAR_FORMAT) as tar:
            for clip in clips:
                # An id may have dots, at which WebDataset would split it, or be no safe path.
                key = f"{number:06d}-{len(rows):06d}"
                member = _add(tar, f"{key}.flac", clip.flac)
                _add(tar, f"{key}.json", json.dumps(clip.about).encode())
                rows.append(_row(path, member, clip))
        write_own_index(path, rows, partial)
    return len(rows)


def _add(tar: tarfile.TarFile, name: str, data: bytes) -> Member:
    info = tarfile.TarInfo(name)
    info.size = len(data)
    start = tar.offset + tarfile.BLOCKSIZE
    tar.addfile(info, io.BytesIO(data))
    return Member(name, start, len(data))


def _row(path: Path, member: Member, clip: Clip) -> Row:
    labels: dict[str, Any] = {
        field: clip.about.get(field) for field in ("text", "label", "speaker")
    }
    utterance = Utterance(clip.about["id"], str(path), member=member, **labels)
    return measure(utterance, Header(clip.samples, SAMPLE_RATE, 1, True))
