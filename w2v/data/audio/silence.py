"""How much of a recording is silence."""

import numpy as np

from w2v.utils.settings import SAMPLE_RATE

_POWER_FRAME = SAMPLE_RATE // 50  # 20 ms
SILENT_DECIBELS = 35  # below the speech level
_SPEECH_PERCENTILE = 95  # of the frames' power; a few clicks above it do not count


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
