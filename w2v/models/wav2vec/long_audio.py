"""A layer's exact output for a recording too long to pass through the model at once.

Each norm spans the whole recording, so overlapping chunks would give other features. Instead every
block makes one pass over chunks to gather its statistics. Its output is then kept if it fits, and
otherwise computed again from the audio whenever a later block reads it.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from w2v.models.wav2vec.blocks import AggregatorBlock, Block, ConvAggregator
from w2v.ops.lengths import Lengths
from w2v.ops.norm import ACTIVATIONS, frame_moments, mean_and_inverse_std
from w2v.utils.heartbeat import heartbeat

if TYPE_CHECKING:
    from w2v.models.wav2vec.model import Wav2Vec

CHUNK_SAMPLES = 320_000
KEEP_BYTES = 1_500_000_000


@dataclass
class _Signal:
    frames: int
    chunk: int  # frames to work on at a time
    read: Callable[[int, int], Tensor]  # (start, stop) to [1, stop - start, C]

    def spans(self) -> Iterator[tuple[int, int]]:
        for start in range(0, self.frames, self.chunk):
            heartbeat()
            yield start, min(start + self.chunk, self.frames)

    def fill(self, out: Tensor | None = None) -> Tensor:
        for start, stop in self.spans():
            part = self.read(start, stop)
            out = part.new_empty(1, self.frames, part.shape[2]) if out is None else out
            out[:, start:stop] = part
        assert out is not None
        return out


def _stored(x: Tensor, chunk: int) -> _Signal:
    return _Signal(x.shape[1], chunk, lambda start, stop: x[:, start:stop])


@torch.no_grad()
def long_layer(
    model: "Wav2Vec",
    name: str,
    audio: Tensor,
    chunk_samples: int = CHUNK_SAMPLES,
    keep_bytes: int = KEEP_BYTES,
) -> Tensor:
    """What `model.layer(name, audio[None])` gives for audio [samples], as [frames, C]."""
    part, _, number = name.partition(".")
    depth = int(number) + 1 if number else None
    signal = _stored(audio[None, :, None], chunk_samples)
    for block in model.encoder.first(depth if part == "encoder" else None):
        signal = _through(block, signal, keep_bytes)
    if part == "encoder":
        return signal.fill()[0]
    x = _map(model.compress, signal).fill()
    chunk = signal.chunk
    del signal
    frames = Lengths.of(None, x)
    if part != "z" and model.quantizer:  # at the frame rate, so small enough to take whole
        quantized = model.quantizer(x, frames)
        x = quantized.codes if part == "codes" else quantized.vectors
    if part not in ("aggregator", "c"):
        return x[0]
    if not isinstance(model.aggregator, ConvAggregator):
        return model.aggregator(x, frames)[0]
    signal = _stored(x, chunk)
    del x
    for block in model.aggregator.first(depth):
        signal = _through(block, signal, keep_bytes=None)
    return signal.read(0, signal.frames)[0]


def _map(function: Callable[[Tensor], Tensor], source: _Signal) -> _Signal:
    return _Signal(source.frames, source.chunk, lambda *span: function(source.read(*span)))


def _through(block: Block, source: _Signal, keep_bytes: int | None) -> _Signal:
    raw = _convolved(block, source)
    keeps = keep_bytes is None or 4 * raw.frames * block.width <= keep_bytes
    kept = raw.fill() if keeps else None
    raw = raw if kept is None else _stored(kept, raw.chunk)
    moments = sum(frame_moments(raw.read(*span)).sum((0, 1)) for span in raw.spans())
    mean, inverse_std = mean_and_inverse_std(torch.as_tensor(moments) / (raw.frames * block.width))
    scale = inverse_std.float() * block.norm_gain
    shift = block.norm_bias - mean.float() * scale

    def read(start: int, stop: int) -> Tensor:
        y = ACTIVATIONS[block.activation](torch.addcmul(shift, raw.read(start, stop), scale))
        if not block.skips:
            return y
        step = source.frames // raw.frames
        x = source.read(start * step, (stop - 1) * step + 1)[:, ::step]
        x = block.shortcut(x) if isinstance(block, AggregatorBlock) else x
        return (y + x) * block.skip_scale

    output = _Signal(raw.frames, raw.chunk, read)
    return output if kept is None else _stored(output.fill(out=kept), raw.chunk)


def _convolved(block: Block, source: _Signal) -> _Signal:
    kernel, stride = block.kernel, block.stride

    def read(start: int, stop: int) -> Tensor:
        if isinstance(block, AggregatorBlock):
            x = source.read(max(0, start - kernel + 1), stop)
            x = block.pad(x, max(0, kernel - 1 - start))
        else:
            x = source.read(start * stride, (stop - 1) * stride + kernel)
        return block.conv(x)

    is_padded = isinstance(block, AggregatorBlock)
    frames = source.frames if is_padded else (source.frames - kernel) // stride + 1
    return _Signal(frames, max(1, source.chunk // stride), read)
