"""wav2vec and vq-wav2vec: convolutions give z, an optional quantiser codes it, and an aggregator
gives c."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from w2v.errors import require
from w2v.models.base import Encoder, Recomputable, Request
from w2v.models.geometry import Geometry, batch_frames, pad_audio
from w2v.models.layers import Conv, is_observed
from w2v.models.limits import MOST_CHANNELS, MOST_LAYERS, check_convolutions, check_waveform_layers
from w2v.models.quantizers import CodebookConfig, GumbelQuantizer, KMeansQuantizer, Quantizer
from w2v.ops.lengths import Lengths
from w2v.ops.norm import ACTIVATIONS, frame_moments, mean_and_inverse_std, norm_act
from w2v.ops.waveform_layer import WaveformLayer
from w2v.utils.devices import as_product_input, full_precision
from w2v.utils.process import heartbeat
from w2v.utils.settings import check_choice, check_layers, check_limit, check_range, setting

Taps = dict[int, Tensor | None]  # a stack fills in the outputs of these blocks


def _large_encoder() -> list[list[int]]:
    shapes = [(10, 5), (8, 4), (4, 2), (4, 2), (4, 2), (1, 1), (1, 1)]
    return [[512, kernel, stride] for kernel, stride in shapes]


@dataclass
class Wav2VecConfig(CodebookConfig):
    name: str = "wav2vec"
    conv_feature_layers: list[list[int]] = setting(
        _large_encoder(), "[channels, kernel, stride] of each layer up to z"
    )
    conv_aggregator_layers: list[list[int]] = setting(
        [[512, kernel, 1] for kernel in range(2, 14)], "[channels, kernel, 1] of each layer up to c"
    )
    aggregator: str = setting("cnn", "cnn or gru")
    gru_dim: int = setting(512, "width of the GRU aggregator")
    activation: str = setting("relu", "relu or gelu")
    log_compression: bool = setting(True, "z is log(1 + |x|)")
    skip_connections_feat: bool = setting(False, "residual connections before z")
    skip_connections_agg: bool = setting(True, "residual connections in the aggregator")
    residual_scale: float = setting(0.5, "a residual sum is scaled by the root of this")
    no_conv_bias: bool = setting(False, "no bias in the aggregator's convolutions")
    agg_zero_pad: bool = setting(False, "pad the aggregator with zeros, not with the first frame")
    non_affine_group_norm: bool = setting(False, "norms without gain and bias")
    dropout: float = setting(
        0.0, "dropout in the aggregator and on predictions", training_only=True
    )
    dropout_features: float = setting(0.0, "dropout on the aggregator's input", training_only=True)
    dropout_agg: float = setting(0.0, "dropout on c", training_only=True)
    prediction_steps: int = setting(12, "future frames that the task predicts")
    project_features: str = setting(
        "none", "targets pass an aggregator: none, the same or a new one"
    )
    vq_depth: int = setting(1, "layers that compute the Gumbel logits")
    vq_gamma: float = setting(0.25, "weight of k-means' commitment term", training_only=True)

    def __post_init__(self) -> None:
        check_choice("model", self, "aggregator", ("cnn", "gru"))
        check_choice("model", self, "activation", ACTIVATIONS)
        check_choice("model", self, "project_features", ("none", "same", "new"))
        check_choice("model", self, "vq_type", ("none", "gumbel", "kmeans"))
        check_range("model", self, "dropout dropout_features dropout_agg", at_least=0, below=1)
        check_range("model", self, "gru_dim prediction_steps vq_depth", above=0)
        check_range("model", self, "residual_scale", above=0)
        check_range("model", self, "vq_gamma", at_least=0)
        check_layers("model", self, "conv_feature_layers conv_aggregator_layers")
        require(
            all(stride == 1 for _, _, stride in self.conv_aggregator_layers),
            "model.conv_aggregator_layers must have stride 1, so that c has a frame for each of z.",
        )
        width = self.conv_feature_layers[-1][0]
        self.check_codebook(width)
        require(
            self.vq_type != "kmeans" or self.vq_dim in (0, width),
            f"model.vq_dim={self.vq_dim} is impossible for k-means: use 0 or {width}.",
        )
        check_limit("model", self, "gru_dim", MOST_CHANNELS)
        check_limit("model", self, "prediction_steps vq_depth", MOST_LAYERS)
        check_waveform_layers("model.conv_feature_layers", self.conv_feature_layers)
        check_convolutions("model.conv_aggregator_layers", self.conv_aggregator_layers)


class Block(nn.Module):
    """A convolution, a norm over the whole utterance and an activation."""

    norm_gain: Tensor
    norm_bias: Tensor
    skips: bool

    def __init__(self, inputs: int, layer: list[int], bias: bool, config: Wav2VecConfig) -> None:
        super().__init__()
        self.width, self.kernel, self.stride = layer
        self.conv = Conv(inputs, self.width, self.kernel, self.stride, bias=bias)
        self.activation = config.activation
        self.skip_scale = math.sqrt(config.residual_scale)
        for name, start in (("norm_gain", torch.ones), ("norm_bias", torch.zeros)):
            if config.non_affine_group_norm:
                # No checkpoint fills this buffer, so it must never be on `meta`.
                self.register_buffer(name, start(self.width, device="cpu"), persistent=False)
            else:
                self.register_parameter(name, nn.Parameter(start(self.width)))

    def normalise(self, x: Tensor, lengths: Lengths, kept: bool = False) -> Tensor:
        return norm_act(x, lengths, self.norm_gain, self.norm_bias, self.activation, kept)


class EncoderBlock(Block):
    def __init__(self, inputs: int, layer: list[int], config: Wav2VecConfig) -> None:
        super().__init__(inputs, layer, False, config)
        nn.init.kaiming_normal_(self.conv.weight)
        self.skips = config.skip_connections_feat and inputs == self.width

    def forward(self, x: Tensor, before: Lengths, trim: bool = True) -> Tensor:
        after = before.after(self.kernel, self.stride)
        y = self.conv(x) if trim else self.conv(x, trim=False)
        y = self.normalise(y, after, kept=not self.skips)
        if not self.skips:
            return y
        step = before.each // after.each.clamp(min=1)  # for each row, so padding cannot move it
        frames = torch.arange(y.shape[1], device=y.device) * step[:, None]
        frames = frames.clamp(max=x.shape[1] - 1)[..., None].expand(-1, -1, self.width)
        return (y + after.zero_padding(x.gather(1, frames))) * self.skip_scale


class AggregatorBlock(Block):
    def __init__(self, inputs: int, layer: list[int], config: Wav2VecConfig) -> None:
        super().__init__(inputs, layer, not config.no_conv_bias, config)
        self.zero_pad = config.agg_zero_pad
        self.dropout = config.dropout
        self.skips = config.skip_connections_agg
        widens = self.skips and inputs != self.width
        self.shortcut = nn.Linear(inputs, self.width, bias=False) if widens else nn.Identity()

    def pad(self, x: Tensor, frames: int) -> Tensor:
        edge = torch.zeros_like(x[:, :1]) if self.zero_pad else x[:, :1]
        return torch.cat([edge.expand(-1, frames, -1), x], dim=1)

    def forward(self, x: Tensor, lengths: Lengths) -> Tensor:
        y = self.conv(self.pad(x, self.kernel - 1))
        y = self.normalise(F.dropout(y, self.dropout, self.training), lengths)
        return (y + self.shortcut(x)) * self.skip_scale if self.skips else y


class Stack(Recomputable):
    def __init__(
        self,
        make_block: Callable[[int, list[int], Wav2VecConfig], Block],
        inputs: int,
        layers: list[list[int]],
        config: Wav2VecConfig,
    ) -> None:
        super().__init__()
        self.widths = [layer[0] for layer in layers]
        self.width = self.widths[-1]
        sizes = zip([inputs, *self.widths], layers, strict=False)
        self.blocks = nn.ModuleList(make_block(width, layer, config) for width, layer in sizes)

    def first(self, depth: int | None) -> list[Any]:
        return list(self.blocks)[:depth]


class FeatureEncoder(Stack):
    def __init__(self, config: Wav2VecConfig) -> None:
        super().__init__(EncoderBlock, 1, config.conv_feature_layers, config)

    def geometry(self, depth: int | None = None) -> Geometry:
        geometry = Geometry()
        for block in self.first(depth):
            geometry = geometry.then(block.kernel, block.stride)
        return geometry

    def forward(
        self,
        waveforms: Tensor,
        lengths: Lengths,
        depth: int | None = None,
        taps: Taps | None = None,
    ) -> Tensor:
        """[B, samples] to [B, T, C] through the first `depth` blocks. T is at least 1."""
        blocks = self.first(depth)
        taps = {} if taps is None else taps
        observed = is_observed(blocks)
        x = pad_audio(waveforms, lengths, self.geometry(1), self.geometry(depth), not observed)
        needs_first_output = observed or 0 in taps or any(block.skips for block in blocks[:2])
        fused = len(blocks) > 1 and not needs_first_output
        for number in range(1 if fused else 0, len(blocks)):
            if fused and number == 1:
                x = self.run(self._first_two, x, lengths)
            else:
                x = self.run(blocks[number], x, self.geometry(number).lengths(lengths), observed)
            if number in taps:
                taps[number] = x[:, : batch_frames(waveforms, self.geometry(number + 1))]
        return x[:, : batch_frames(waveforms, self.geometry(depth))]

    def _first_two(self, audio: Tensor, lengths: Lengths) -> Tensor:
        """The first two blocks are fused, because the first one's output is the largest tensor."""
        first, second = self.first(2)
        frames = self.geometry(1).lengths(lengths)
        norm = (first.norm_gain, first.norm_bias, first.activation)
        layer = WaveformLayer(audio, frames, first.conv.weight, first.stride, *norm)
        y = layer.convolved(second.conv.weight, second.stride)
        return second.normalise(y, frames.after(second.kernel, second.stride), kept=True)


class ConvAggregator(Stack):
    def __init__(self, inputs: int, config: Wav2VecConfig) -> None:
        super().__init__(AggregatorBlock, inputs, config.conv_aggregator_layers, config)

    def forward(
        self, x: Tensor, lengths: Lengths, depth: int | None = None, taps: Taps | None = None
    ) -> Tensor:
        # CUDA's autocast makes z fp32. Each block scales the residual sum down, so half will do.
        x = as_product_input(x)
        for number, block in enumerate(self.first(depth)):
            x = self.run(block, x, lengths)
            if taps and number in taps:
                taps[number] = x
        return x


class GruAggregator(nn.Module):
    def __init__(self, inputs: int, config: Wav2VecConfig) -> None:
        super().__init__()
        self.gru = nn.GRU(inputs, config.gru_dim, batch_first=True)
        self.width = config.gru_dim
        self.widths = [self.width]

    def forward(
        self, x: Tensor, lengths: Lengths, depth: int | None = None, taps: Taps | None = None
    ) -> Tensor:
        # Padding follows the real frames, so a forward GRU never carries it into them.
        with full_precision(x):  # cuDNN's autocast is fp16 even under bf16, without a loss scale
            x = lengths.zero_padding(self.gru(x.float())[0])
        if taps:
            taps[0] = x
        return x


def build_aggregator(inputs: int, config: Wav2VecConfig) -> ConvAggregator | GruAggregator:
    return (GruAggregator if config.aggregator == "gru" else ConvAggregator)(inputs, config)


class Wav2Vec(Encoder):
    config: Wav2VecConfig
    causal = True
    default_preset = "wav2vec_tiny"

    def __init__(self, config: Wav2VecConfig) -> None:
        super().__init__()
        self.config = config
        self.encoder = FeatureEncoder(config)
        self.geometry = self.encoder.geometry()
        self.quantizer: Quantizer | None = None
        if config.vq_type == "gumbel":
            hidden_layers = config.vq_depth - 1
            self.quantizer = GumbelQuantizer(
                self.encoder.width, config, hidden_layers, config.activation
            )
        elif config.vq_type == "kmeans":
            self.quantizer = KMeansQuantizer(self.encoder.width, config, config.vq_gamma)
        self.aggregator = build_aggregator((self.quantizer or self.encoder).width, config)

    def encode(
        self, waveforms: Tensor, lengths: Lengths, request: Request
    ) -> Iterator[tuple[str, Any]]:
        taps, depth = self._taps("encoder", request)
        x = self.encoder(waveforms, lengths, depth, taps)
        yield from ((f"encoder.{number}", output) for number, output in taps.items())
        x = self.compress(x)
        x = request.mask.zero_z_channels(x) if request.mask else x
        yield "z", x

        frames = self.geometry.lengths(lengths)
        if self.quantizer:
            quantized = self.quantizer(x, frames, request.update)
            x = quantized.vectors
            yield "quantized", quantized
            yield "codes", quantized.codes
            yield "q", x

        x = request.mask.zero(x) if request.mask else x
        x = F.dropout(x, self.config.dropout_features, self.training)
        taps, depth = self._taps("aggregator", request)
        x = self.aggregator(x, frames, depth, taps)
        yield from ((f"aggregator.{number}", output) for number, output in taps.items())
        yield "c", F.dropout(x, self.config.dropout_agg, self.training)

    def compress(self, x: Tensor) -> Tensor:
        return x.abs().log1p() if self.config.log_compression else x

    def layer_widths(self) -> dict[str, int]:
        widths = {f"encoder.{i}": width for i, width in enumerate(self.encoder.widths)}
        widths["z"] = self.encoder.width
        if self.quantizer:
            widths |= {"codes": self.quantizer.groups, "q": self.quantizer.width}
        widths |= {f"aggregator.{i}": width for i, width in enumerate(self.aggregator.widths)}
        return widths | {"c": self.aggregator.width}

    def layer_geometry(self, name: str) -> Geometry:
        stack, _, number = name.partition(".")
        return self.encoder.geometry(int(number) + 1) if stack == "encoder" else self.geometry

    def convolutions(self) -> list[nn.Module]:
        return [self.encoder]

    def is_exact_in_chunks(self, name: str) -> bool:
        return True

    def layer_in_chunks(self, name: str, audio: Tensor) -> Tensor:
        return long_layer(self, name, audio)

    def _taps(self, stack: str, request: Request) -> tuple[Taps, int | None]:
        """The wanted blocks of a stack, and how many must run (None: all)."""
        wanted = [name for name in self.layer_names() if name in request.layers]
        numbers = [int(name.partition(".")[2]) for name in wanted if name.startswith(f"{stack}.")]
        ends_here = wanted[-1].startswith(f"{stack}.")
        return dict.fromkeys(numbers), numbers[-1] + 1 if ends_here else None


# A layer's exact output for a recording too long to pass through the model at once.
#
# Each norm spans the whole recording, so overlapping chunks would give other features. Instead
# every block makes one pass over chunks to gather its statistics. Its output is then kept if it
# fits, and otherwise computed again from the audio whenever a later block reads it.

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
    model: Wav2Vec,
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
