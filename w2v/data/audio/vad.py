"""Telling speech from silence: by power for `w2v check`, and with Silero VAD for `w2v prepare`."""

import functools
import itertools
import warnings
from typing import Any

import numpy as np
import torch

from w2v.errors import import_extra
from w2v.utils.process import heartbeat
from w2v.utils.settings import SAMPLE_RATE

_POWER_FRAME = SAMPLE_RATE // 50  # 20 ms
SILENT_DECIBELS = 35  # below the speech level; the weakest consonants lie about 30 below it
_SPEECH_PERCENTILE = 95  # of the frames' power; a few clicks above it do not count
FRAME = 512  # samples for each of the model's probabilities
MARGIN_FRAMES = 4  # kept before and after speech, whose weak edges the model misses
_SHORTEST_FRAMES = 6  # less speech than this, alone, is a click
_HYSTERESIS = 0.7  # speech goes on down to this share of the threshold
_LANE_FRAMES = 1000  # a long recording is cut into lanes that run as one batch, for speed
_WARM_UP_FRAMES = 100  # from the lane before, to give the model its state
_MOST_LANES = 64  # bounds the batch; a longer recording gets longer lanes instead
_LEVEL = 0.5  # the peak that audio is brought to, so that its gain has no say


def silent_share(audio: np.ndarray) -> float:
    """The share of the 20 ms frames of 16 kHz audio that are silent.

    A frame is silent if its samples are all equal, or if its power is over 35 dB below the speech
    level, which is the 95th percentile of the other frames' power. Gain and a DC offset have no
    say. Noise alone is not silence, as nothing in it is louder.
    """
    if not len(audio):
        return 0.0
    length = min(_POWER_FRAME, len(audio))
    frames = audio[: len(audio) // length * length].reshape(-1, length)
    power = frames.var(axis=1)[frames.min(axis=1) < frames.max(axis=1)]
    if not len(power):
        return 1.0
    threshold = np.percentile(power, _SPEECH_PERCENTILE) * 10 ** (-SILENT_DECIBELS / 10)
    return 1 - int((power >= threshold).sum()) / len(frames)


def constant_crop_share(audio: np.ndarray, crop: int) -> float:
    """The share of the starts whose crop of `crop` samples would be rejected as "constant".

    Audio no longer than `crop` has one start, and is read whole.
    """
    crop = min(crop, len(audio))
    if crop < 2:
        return 0.0
    repeats = np.concatenate([[False], audio[1:] == audio[:-1], [False]])
    edges = np.flatnonzero(repeats[1:] != repeats[:-1])
    runs = edges[1::2] - edges[::2] + 1  # lengths of the stretches of equal samples
    return int((runs - crop + 1).clip(min=0).sum()) / (len(audio) - crop + 1)


def speech_probabilities(audio: np.ndarray) -> np.ndarray:
    """One for each FRAME of 16 kHz audio. Call it in a worker: Silero sets torch's threads."""
    frames = -(-len(audio) // FRAME)
    lanes = min(_MOST_LANES, -(-frames // _LANE_FRAMES))
    each = -(-frames // lanes)
    lead = _WARM_UP_FRAMES if lanes > 1 else 0
    padded = torch.zeros((lead + lanes * each) * FRAME)
    padded[lead * FRAME :][: len(audio)] = torch.from_numpy(audio)
    padded *= _LEVEL / max(float(audio.max()), -float(audio.min()))
    chunks = padded.unfold(0, (lead + each) * FRAME, each * FRAME).split(FRAME, dim=1)
    model = _model()
    model.reset_states()
    steps = []
    with torch.no_grad():
        for chunk in chunks:  # [lanes, FRAME]
            heartbeat()
            steps.append(model(chunk, SAMPLE_RATE))
    return torch.cat(steps[lead:], dim=1).flatten()[:frames].numpy()


def pieces(
    probabilities: np.ndarray, threshold: float, pause_seconds: float, piece_seconds: float
) -> list[tuple[int, int]]:
    """(start, end) in samples. A piece ends at every long pause, and at a short one if it must."""
    runs = _runs(probabilities >= _HYSTERESIS * threshold)
    runs = [(start, end) for start, end in runs if probabilities[start:end].max() >= threshold]
    is_speech = np.zeros(len(probabilities), bool)
    for start, end in runs:
        is_speech[start:end] = True
    kept = is_speech.copy()
    pause = max(2 * MARGIN_FRAMES, pause_seconds * SAMPLE_RATE / FRAME)
    for (_, end), (start, _) in itertools.pairwise(runs):
        kept[end:start] = start - end < pause

    longest = int(piece_seconds * SAMPLE_RATE / FRAME) - 2 * MARGIN_FRAMES
    spans = []
    for start, end in _runs(kept):
        while end - start > longest:
            stop, resume = _best_cut(is_speech, probabilities, start, end, longest)
            spans.append((start, stop))
            start = resume
        if is_speech[start:end].sum() >= _SHORTEST_FRAMES:
            spans.append((start, end))
    # Neighbours share a pause that is too short for both their margins.
    edges = np.array(spans, np.int64).reshape(-1, 2) * FRAME
    middles = (edges[:-1, 1] + edges[1:, 0]) // 2
    starts = np.maximum(edges[:, 0] - MARGIN_FRAMES * FRAME, np.r_[0, middles][: len(edges)])
    ends = np.minimum(edges[:, 1] + MARGIN_FRAMES * FRAME, np.r_[middles, 2**62][: len(edges)])
    return list(zip(starts.tolist(), ends.tolist(), strict=True))


def _best_cut(
    is_speech: np.ndarray, probabilities: np.ndarray, start: int, end: int, longest: int
) -> tuple[int, int]:
    """The longest pause that leaves each side a third of the length, or else the least speech."""
    first = start + longest // 3
    last = min(start + longest, end - longest // 3)
    if pauses := _runs(~is_speech[first:last]):
        stop, resume = max(pauses, key=lambda pause: pause[1] - pause[0])
        stop = start + int(np.flatnonzero(is_speech[start : first + stop])[-1]) + 1
        return stop, first + resume + int(is_speech[first + resume :].argmax())
    cut = first + int(probabilities[first:last].argmin())
    return cut, cut


def _runs(flags: np.ndarray) -> list[tuple[int, int]]:
    edges = np.flatnonzero(np.diff(flags, prepend=False, append=False)).tolist()
    return list(zip(edges[::2], edges[1::2], strict=True))


@functools.cache
def _model() -> Any:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of the ways in which it loads its weights
        return import_extra("silero_vad", "vad").load_silero_vad()
