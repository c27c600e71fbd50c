"""What is inside a corpus's files: damage, silence, and the reads that would fail in training."""

import functools
import itertools
import statistics
import time
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from w2v.data.audio.read import read_or_reject
from w2v.data.audio.vad import constant_crop_share, silent_share
from w2v.data.plan import CROP_DRAWS, Piece, Plan
from w2v.data.selection import Selection
from w2v.data.utterance import Reject, kind_of
from w2v.data.workers import WorkerPool, available_cores
from w2v.utils.log import bar
from w2v.utils.settings import SAMPLE_RATE

SAMPLED_READS = 300  # they give the share of failures to within five points
_SAMPLED_SECONDS = 30  # of a long recording, or a crop if that is longer
_CROPS_TRIED = 16  # of a file that is damaged somewhere
_TIMED_READS = 15  # enough for a steady median
_TIMED_SECONDS = 10  # a slow store is judged by fewer reads


@dataclass
class Findings:
    rejects: list[tuple[str, str]] = field(default_factory=list)
    failures: list[tuple[str, str]] = field(default_factory=list)  # also files with silent crops
    failing_share: float = 0.0  # of the audio that training would plan to read
    silent_share: float = 0.0  # of the audio that could be read


class _Verdict(NamedTuple):
    reason: str | None
    failing: float  # the share of its crops
    silent: float | None


def decode_corpus(
    selection: Selection, weights: list[float] | None, whole: bool, timeout: float
) -> Findings:
    """Every utterance, or else a sample of them, drawn as training draws its reads."""
    index = selection.index
    corpora: np.ndarray = index.corpus[selection.rows]
    passes = np.array(weights or 1.0, float).take(corpora, mode="clip")
    sizes = index.samples[selection.rows] * passes
    members = np.arange(len(selection))
    if not whole and len(selection):
        members = np.random.default_rng(0).choice(members, SAMPLED_READS, p=sizes / sizes.sum())
        members.sort()  # so that rows of one row group come together
        sizes = np.ones(len(members))

    def piece(member: int, number: int) -> Piece:
        row = selection.rows[member]
        crop = int(selection.lengths[member])
        return Piece(index[row], int(index.samples[row]), crop, (number,))

    findings = Findings()
    heard = 0.0
    pieces = (piece(member, number) for number, member in enumerate(members.tolist()))
    work = functools.partial(_inspect, whole=whole)
    with (
        WorkerPool(work, min(16, available_cores()), timeout) as pool,
        bar("decoding", "file", len(members)) as progress,
    ):
        for size, (read, result) in zip(sizes / max(1, sizes.sum()), pool.map(pieces), strict=True):
            verdict = _Verdict(result.reason, 1.0, None) if isinstance(result, Reject) else result
            where = read.utterance.where
            findings.failing_share += size * verdict.failing
            if verdict.reason:
                findings.rejects.append((where, verdict.reason))
            if verdict.failing > 0.01:  # a rarer failure is not worth naming the file
                reason = verdict.reason or "constant: nearly all of it is digital silence"
                findings.failures.append((where, reason))
            if verdict.silent is not None:
                heard += size
                findings.silent_share += size * verdict.silent
            progress.update()
    findings.silent_share /= heard or 1
    findings.rejects = list(dict(findings.rejects).items())  # a sample may draw a file again
    return findings


def reading_speed(plan: Plan, timeout: float) -> float | None:
    """Seconds of audio that one worker reads in a second, on the plan's first crops."""
    updates = range(1, min(plan.updates_per_epoch, _TIMED_READS) + 1)
    pieces = [piece for update in updates for piece in plan.pieces(update)[:1]]
    speeds = []
    deadline = time.monotonic() + _TIMED_SECONDS
    with WorkerPool(_timed, 1, timeout) as pool:
        for piece in itertools.islice(itertools.cycle(pieces), _TIMED_READS):
            if isinstance(speed := pool.submit(piece).result(), float):
                speeds.append(speed)
            if time.monotonic() > deadline:
                break
    return statistics.median(speeds) if speeds else None  # the median ignores the slow first read


def _timed(piece: Piece) -> float | Reject:
    started = time.perf_counter()
    middle = (piece.samples - (piece.crop or piece.samples)) // 2
    audio = read_or_reject(piece.utterance, piece.crop, middle)
    if isinstance(audio, Reject):
        return audio
    return len(audio) / SAMPLE_RATE / (time.perf_counter() - started)


def _inspect(piece: Piece, whole: bool) -> _Verdict:
    crop = piece.crop or piece.samples
    length = (
        piece.samples if whole else min(piece.samples, max(crop, _SAMPLED_SECONDS * SAMPLE_RATE))
    )
    start = int(np.random.default_rng(piece.seed).integers(piece.samples - length + 1))
    audio = read_or_reject(piece.utterance, length, start)
    if not isinstance(audio, Reject):
        return _Verdict(None, constant_crop_share(audio, crop) ** CROP_DRAWS, silent_share(audio))

    is_silent = kind_of(audio.reason) == "constant"
    if crop == piece.samples or (is_silent and length == piece.samples):
        return _Verdict(audio.reason, 1.0, 1.0 if is_silent else None)
    # Only the crops that meet the damage fail, and silent ones only if all of their draws do.
    starts = np.linspace(0, piece.samples - crop, _CROPS_TRIED).astype(int).tolist()
    tried = [read_or_reject(piece.utterance, crop, start) for start in starts]
    kinds = [kind_of(result.reason) for result in tried if isinstance(result, Reject)]
    silent = kinds.count("constant") / _CROPS_TRIED
    failing = len(kinds) / _CROPS_TRIED - silent + silent**CROP_DRAWS
    if is_silent:
        return _Verdict(audio.reason if silent == 1 else None, failing, 1.0)
    return _Verdict(audio.reason, failing, None)
