"""Features with Kaldi's conventions: w2v-BERT 2.0's filterbanks, and HuBERT's first MFCCs."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from w2v.errors import import_torchaudio
from w2v.models.base import Encoder, Request
from w2v.models.geometry import Geometry, centred_windows
from w2v.ops.lengths import Lengths
from w2v.utils.settings import SAMPLE_RATE

FBANK = Geometry(receptive_field=400, stride=160)  # whole windows only
_FFT = 512
_LOWEST_HZ = 20.0
_PRE_EMPHASIS = 0.97
_FULL_SCALE = 32768  # Kaldi reads 16-bit integers
_FLOOR = 2.0**-23


class Fbank(nn.Module):
    """It works in float64, because standardising magnifies the rounding in a nearly empty bin."""

    def __init__(self, bins: int) -> None:
        super().__init__()
        self.bins = bins
        # These are not buffers, because `half()` would round them.
        with torch.device("cpu"):
            hann = torch.hann_window(FBANK.receptive_field, periodic=False, dtype=torch.float64)
            self._window = _FULL_SCALE * hann**0.85  # Kaldi's "povey" window
            self._filters = _mel_filters(bins)

    def forward(self, waveforms: Tensor, lengths: Lengths) -> tuple[Tensor, Lengths]:
        """[B, samples] to [B, T, bins], zero on padding, and the lengths in frames."""
        audio = lengths.zero_padding(waveforms[..., None])[..., 0].double()
        windows = centred_windows(audio, FBANK, FBANK.receptive_field)
        frames = FBANK.lengths(lengths)
        count = frames.each[:, None, None]
        x = frames.zero_padding(self._log_energies(windows))
        x = frames.zero_padding(x - x.sum(1, keepdim=True) / count.clamp(min=1))
        variance = x.square().sum(1, keepdim=True) / (count - 1).clamp(min=1)
        return (x * (variance + 1e-7).rsqrt()).to(waveforms.dtype), frames

    def _log_energies(self, windows: Tensor) -> Tensor:
        if self._window.device != windows.device:
            self._window = self._window.to(windows.device, non_blocking=True)
            self._filters = self._filters.to(windows.device, non_blocking=True)
        # The FFT refuses an empty batch. `len` would fix the batch's size in an exported graph.
        if windows.shape[0] == 0:
            return windows[..., : self.bins]
        windows = windows - windows.mean(2, keepdim=True)
        earlier = torch.cat([windows[..., :1], windows[..., :-1]], dim=2)
        windows = windows.sub(earlier, alpha=_PRE_EMPHASIS) * self._window
        spectrum = torch.view_as_real(torch.fft.rfft(windows, _FFT)).square()
        return ((spectrum[..., 0] + spectrum[..., 1]) @ self._filters).clamp(min=_FLOOR).log()


def _mel_filters(bins: int) -> Tensor:
    """[frequencies, bins]: triangles whose sides are straight on the mel scale."""

    def mel(hertz: Tensor) -> Tensor:
        return (hertz / 700).log1p()

    points = mel(torch.linspace(0, SAMPLE_RATE / 2, _FFT // 2 + 1, dtype=torch.float64))
    lowest = mel(torch.tensor(_LOWEST_HZ, dtype=torch.float64))
    step = (points[-1] - lowest) / (bins + 1)
    centres = lowest + step * torch.arange(1, bins + 1)
    return (1 - (points[:, None] - centres).abs() / step).clamp(min=0)


class Mfcc(Encoder):
    """Kaldi's 13 cepstra, their deltas, and the deltas of those. Rows must hold a whole window."""

    geometry = FBANK

    def layer_widths(self) -> dict[str, int]:
        return dict.fromkeys("zc", 39)

    def encode(
        self, waveforms: Tensor, lengths: Lengths, request: Request
    ) -> Iterator[tuple[str, Tensor]]:
        torchaudio = import_torchaudio()
        rows = []
        for audio, samples in zip(waveforms, lengths.each.tolist(), strict=True):
            cepstra = torchaudio.compliance.kaldi.mfcc(audio[None, :samples]).T  # [13, T]
            deltas = torchaudio.functional.compute_deltas(cepstra)
            rows.append(
                torch.cat([cepstra, deltas, torchaudio.functional.compute_deltas(deltas)]).T
            )
        x = nn.utils.rnn.pad_sequence(rows, batch_first=True)
        yield "z", x
        yield "c", x
