"""Log-mel filterbanks, framed to line up with a model's layer."""

import torch
import torch.nn.functional as F
from torch import Tensor

from w2v.data.resample import import_torchaudio
from w2v.data.utterance import SAMPLE_RATE
from w2v.models.geometry import Geometry

WINDOW, BINS = 400, 80
_FRAMES_AT_ONCE = 10_000


class LogMel:
    """25 ms windows, each centred on the middle of the matching frame's receptive field."""

    def __init__(self, geometry: Geometry, bins: int = BINS) -> None:
        self.geometry = geometry
        self._mel = import_torchaudio().transforms.MelSpectrogram(
            SAMPLE_RATE, WINDOW, hop_length=geometry.stride, n_mels=bins, center=False
        )

    def __call__(self, audio: Tensor) -> Tensor:
        """[samples] to [frames, bins]. The audio must give at least one frame."""
        frames, windows = self.geometry.frames(len(audio)), Geometry(WINDOW, self.geometry.stride)
        lead = (WINDOW - self.geometry.receptive_field) // 2  # negative trims
        audio = F.pad(audio, (lead, WINDOW))
        parts = []
        for first in range(0, frames, _FRAMES_AT_ONCE):
            samples = windows.samples(min(_FRAMES_AT_ONCE, frames - first))
            parts.append(self._mel(audio[first * windows.stride :][:samples]).T)
        return (torch.cat(parts) + 1e-6).log()
