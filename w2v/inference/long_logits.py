"""The logits of a long recording, which for thousands of tokens would not fit in memory."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from w2v.models.asr.recogniser import LOGITS, Recogniser
from w2v.models.windows import WHOLE_SAMPLES, in_windows
from w2v.ops.lengths import Lengths

_MOST_LOGITS = 1 << 25  # that are held at once: 128 MiB
_BLOCK_FRAMES = 1000


@dataclass
class LongLogits:
    """Stands for an array [T, tokens]. It keeps the last layer's input, and multiplies on demand.

    A slice of frames is another such view, so a search that goes in blocks holds one at a time.
    """

    hidden: Tensor  # [T, C]
    weight: Tensor  # [tokens, C]
    bias: Tensor

    @staticmethod
    def suit(model: Recogniser, samples: int) -> bool:
        tokens, width = model.readout.head.output.weight.shape
        frames = model.layer_geometry(LOGITS).frames(samples)
        return samples > WHOLE_SAMPLES and tokens > width and frames * tokens > _MOST_LOGITS

    @classmethod
    def of(cls, model: Recogniser, audio: Tensor) -> "LongLogits":
        readout = model.readout

        def hidden(window: Tensor) -> Tensor:
            lengths = Lengths.of(None, window[None])
            x = readout.mix(model.layers(readout.config.layers, window[None]))
            return readout(x, window[None], lengths)[0][0].float().cpu()

        output = readout.head.output
        weight, bias = (x.detach().float().cpu() for x in (output.weight, output.bias))
        return cls(in_windows(hidden, model.layer_geometry(LOGITS), audio), weight, bias)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.hidden), len(self.weight)

    def __len__(self) -> int:
        return len(self.hidden)

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, slice):
            return LongLogits(self.hidden[key], self.weight, self.bias)
        return np.asarray(self)[key]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(F.linear(self.hidden, self.weight, self.bias).numpy(), dtype)

    def argmax(self, axis: int) -> np.ndarray:
        assert axis == 1
        best = np.empty(len(self), np.int64)
        for start in range(0, len(self), _BLOCK_FRAMES):
            block = slice(start, start + _BLOCK_FRAMES)
            best[block] = np.asarray(self[block]).argmax(1)
        return best

    def is_finite(self) -> bool:
        extremes = [torch.stack(x.aminmax()) for x in (self.hidden, self.weight, self.bias)]
        return bool(torch.cat(extremes).isfinite().all())
