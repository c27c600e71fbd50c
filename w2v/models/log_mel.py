"""Log-mel filterbanks with NeMo's conventions, and the baseline encoder that only computes them."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from w2v.errors import import_torchaudio
from w2v.models.base import Encoder, Request
from w2v.models.geometry import Geometry, centred_windows
from w2v.ops.lengths import Lengths
from w2v.ops.norm import standardise
from w2v.utils.devices import full_precision
from w2v.utils.settings import SAMPLE_RATE, Settings, check_range, setting

WINDOW = 400  # samples
BINS = 80
MOST_BINS = 128
EVERY_10_MS = Geometry(1, 160)  # the first window is centred on the first sample
_FFT = 512
_PRE_EMPHASIS = 0.97
_FLOOR = 2.0**-24
_RANGE = 12.0  # 52 dB. What is quieter than that, such as the top of 8 kHz audio, is only noise
_FRAMES_AT_ONCE = 10_000


class LogMel(nn.Module):
    """25 ms windows, each centred on the matching frame of `geometry`. Always in fp32."""

    def __init__(self, geometry: Geometry, bins: int = BINS) -> None:
        super().__init__()
        self.geometry = geometry
        self.bins = bins
        # These are not buffers, because `half()` would round them.
        with torch.device("cpu"), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about narrow filters that hold no frequency
            self._window = torch.hann_window(WINDOW, periodic=False)
            self._filters = import_torchaudio().functional.melscale_fbanks(
                _FFT // 2 + 1, 0, SAMPLE_RATE / 2, bins, SAMPLE_RATE, "slaney", "slaney"
            )

    def forward(self, waveforms: Tensor, lengths: Lengths) -> tuple[Tensor, Lengths]:
        """[B, samples] to [B, T, bins], finite on padding, and the lengths in frames."""
        x = lengths.zero_padding(waveforms.float()[..., None])
        previous = F.pad(x, (0, 0, 1, 0))[:, :-1]
        audio = lengths.zero_padding(x - _PRE_EMPHASIS * previous)[..., 0]
        windows = centred_windows(audio, self.geometry, WINDOW)
        parts = [windows] if torch.compiler.is_compiling() else windows.split(_FRAMES_AT_ONCE, 1)
        energies = torch.cat([self._energies(part) for part in parts], dim=1)
        return energies, self.geometry.lengths(lengths)

    def of(self, audio: Tensor) -> Tensor:
        """One utterance: [samples] to [frames, bins]."""
        return self(audio[None], Lengths.of(None, audio[None]))[0][0]

    def _energies(self, windows: Tensor) -> Tensor:
        if self._window.device != windows.device:
            self._window = self._window.to(windows.device, non_blocking=True)
            self._filters = self._filters.to(windows.device, non_blocking=True)
        # The FFT refuses an empty batch. `len` would fix the batch's size in an exported graph.
        if windows.shape[0] == 0:
            return windows[..., : self.bins]
        with full_precision(windows):
            spectrum = torch.view_as_real(torch.fft.rfft(windows * self._window, _FFT)).square()
            return ((spectrum[..., 0] + spectrum[..., 1]) @ self._filters + _FLOOR).log()


def standardise_bins(x: Tensor, frames: Lengths) -> Tensor:
    """[B, T, C] with each channel at mean 0 and variance 1 over its utterance; 0 on padding."""
    count = frames.each[:, None, None]
    # Subtracting the first frame makes a constant bin exactly zero, with no rounding to magnify.
    x = frames.zero_padding(x - x[:, :1])
    x = frames.zero_padding(x - x.sum(1, keepdim=True) / count.clamp(min=1))
    deviation = (x.square().sum(1, keepdim=True) / (count - 1).clamp(min=1)).sqrt()
    return x / (deviation + 1e-5)


@dataclass
class LogMelConfig(Settings):
    name: str = "log_mel"
    bins: int = setting(40, "log-mel bins")

    def __post_init__(self) -> None:
        check_range("model", self, "bins", at_least=1, below=MOST_BINS + 1)


class LogMelModel(Encoder):
    """The baseline without weights: z and c are log-mel, less each bin's mean, at unit variance."""

    def __init__(self, config: LogMelConfig, geometry: Geometry = EVERY_10_MS) -> None:
        super().__init__()
        self.config = config
        self.geometry = geometry
        self.log_mel = LogMel(geometry, config.bins)
        # This buffer gives the model a device. No checkpoint fills it, so it is never on `meta`.
        self.register_buffer("_place", torch.empty(0, device="cpu"), persistent=False)

    def encode(
        self, waveforms: Tensor, lengths: Lengths, request: Request
    ) -> Iterator[tuple[str, Tensor]]:
        x, frames = self.log_mel(waveforms, lengths)
        loudest = x.where(frames.mask(x.shape[1]), -torch.inf).amax((1, 2), keepdim=True)
        x = frames.zero_padding(x.maximum(loudest - _RANGE))
        mean = x.sum(1, keepdim=True) / frames.each.clamp(min=1)[:, None, None]
        x = standardise(x - mean, frames)
        yield "z", x
        yield "c", request.mask.zero(x) if request.mask else x

    def layer_widths(self) -> dict[str, int]:
        return dict.fromkeys("zc", self.config.bins)
