"""The features of HuBERT's first round, as a model without weights."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from w2v.errors import import_torchaudio
from w2v.models.base import Encoder, Request
from w2v.models.fbank import FBANK
from w2v.ops.lengths import Lengths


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
