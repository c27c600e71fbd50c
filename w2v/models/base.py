"""What every encoder offers, whatever its architecture: audio in, layers out."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Collection, Generator, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from w2v.errors import W2VError, suggest
from w2v.models.geometry import Geometry
from w2v.ops.lengths import Lengths

AnyLengths = Lengths | Tensor | Sequence[int] | None  # in samples; None means no padding
BLOCKS_INPUT = "blocks_input"  # in `Features.extras`: what the first block takes


@dataclass
class Mask:
    """What the layers after z must not see. True marks what is hidden."""

    frames: Tensor  # [B, T or fewer]
    channels: Tensor | None = None  # [B, C] of the front end's output
    z_channels: Tensor | None = None  # [B, C] of z, hidden in the masked frames too
    blocks: Collection[int] = ()  # the blocks that LayerDrop skips for the whole batch
    bin_mixing: Tensor | None = None  # [B, bins, bins], which multiplies a convnet's log-mel

    def over(self, frames: int) -> Tensor:
        """[B, frames, 1]."""
        return F.pad(self.frames, (0, frames - self.frames.shape[1]))[..., None]

    def zero(self, x: Tensor) -> Tensor:
        """x [B, T, C] with the hidden frames and channels at zero."""
        return self.zero_channels(x).masked_fill(self.over(x.shape[1]), 0.0)

    def zero_channels(self, x: Tensor) -> Tensor:
        return x if self.channels is None else x.masked_fill(self.channels[:, None], 0.0)

    def zero_z_channels(self, z: Tensor) -> Tensor:
        return z if self.z_channels is None else z.masked_fill(self.z_channels[:, None], 0.0)


@dataclass
class Request:
    """What a caller wants of `Encoder.encode`."""

    layers: Sequence[str]
    mask: Mask | None
    update: int  # for a schedule, such as a quantiser's temperature
    front_end: Any = None  # `Features.extras["front_end"]` of the same audio, to save that work


@dataclass
class Features:
    layers: dict[str, Tensor]  # each [B, T, C], zero on padding
    frames: Lengths  # of z and c
    extras: dict[str, Any] = field(default_factory=dict)  # what `encode` yielded besides layers

    @property
    def z(self) -> Tensor:
        """The front end's output, before any quantiser."""
        return self.layers["z"]

    @property
    def c(self) -> Tensor:
        return self.layers["c"]

    @property
    def lengths(self) -> Tensor:
        """[B]: the real frames in each row."""
        return self.frames.each

    @property
    def codes(self) -> Tensor | None:
        """[B, T, groups], for an encoder with a quantiser."""
        return self.layers.get("codes")


class Encoder(nn.Module, ABC):
    """Turns 16 kHz waveforms [B, samples] into frames. It holds no objective's weights.

    A subclass takes its config as its one argument, sets `config` and `geometry`, and writes
    `layer_widths` and `encode`.
    """

    config: Any
    geometry: Geometry  # of z and c
    causal: ClassVar[bool] = False  # no frame of c is computed from later frames of z
    default_task: ClassVar[str] = "wav2vec"  # for `model=NAME` without a preset of that name
    default_preset: ClassVar[str | None] = None  # whose recipe `init_from=` trains with

    @abstractmethod
    def layer_widths(self) -> dict[str, int]:
        """Each layer's channels, from input to output. `z` and `c` must be among them."""

    @abstractmethod
    def encode(
        self, waveforms: Tensor, lengths: Lengths, request: Request
    ) -> Iterator[tuple[str, Any]]:
        """Yield (name, [B, T, C]) for each layer as it is computed. T is at least 1.

        `forward` stops asking once it has the layers it wants, and zeroes their padding. A name
        that is no layer's goes to `Features.extras`.
        """

    def forward(
        self,
        waveforms: Tensor,
        lengths: AnyLengths = None,
        mask: Mask | Tensor | None = None,
        layers: Sequence[str] | None = None,
        update: int = 1,
        front_end: Any = None,
    ) -> Features:
        """The named layers; by default z, c and any codes. A bare `mask` [B, T] hides frames."""
        waveforms, lengths = self._checked(waveforms, lengths)
        known = [*self.feed_forward_layers(), *self.layer_widths()]
        if layers is None:
            layers = [name for name in ("z", "codes", "c") if name in known]
        layers = _known_layers(layers, known)
        mask = Mask(mask) if isinstance(mask, Tensor) else mask
        request = Request(layers, mask, update, front_end)

        outputs = {}
        extras = {}
        for name, value in self.encode(waveforms, lengths, request):
            if name in layers:
                real = self.layer_geometry(name).lengths(lengths).mask(value.shape[1])
                outputs[name] = value.masked_fill(~real, 0)
            elif name not in known:
                extras[name] = value
            if len(outputs) == len(layers):
                ordered = {layer: outputs[layer] for layer in layers}
                return Features(ordered, self.geometry.lengths(lengths), extras)
        missing = [name for name in layers if name not in outputs]
        raise W2VError(f"{type(self).__name__}.encode never yields the layers {missing}.")

    def layers(
        self, names: Sequence[str], waveforms: Tensor, lengths: AnyLengths = None
    ) -> dict[str, Tensor]:
        """Several layers [B, T, C] in one pass, which goes no deeper than the last of them."""
        return self(waveforms, lengths, layers=names).layers

    def layer(
        self, name: str, waveforms: Tensor, lengths: AnyLengths = None
    ) -> tuple[Tensor, Tensor]:
        """One layer [B, T, C], and its lengths [B]."""
        if not isinstance(name, str):
            raise W2VError(f"layer takes one name. For several, call model.layers({name!r}, ...).")
        x = self.layers([name], waveforms, lengths)[name]
        return x, self.layer_geometry(name).lengths(Lengths.of(lengths, waveforms)).each

    def layer_names(self) -> list[str]:
        return list(self.layer_widths())

    def layer_geometry(self, name: str) -> Geometry:
        """Override it for layers whose frame rate is not that of c."""
        return self.geometry

    def check_layers(self, names: Sequence[str]) -> list[str]:
        """Refuse a name that is no layer's, and return the names without repeats."""
        return _known_layers(names, self.layer_names())

    def feed_forward_layers(self) -> list[str]:
        """More names that `forward` takes: each block's feed-forward output, before its sum."""
        return []

    def front_end_modules(self) -> list[nn.Module]:
        """The weights that come before any mask, which a teacher has in common with its student."""
        return []

    def convolutions(self) -> list[nn.Module]:
        """The front end's convolutions, which fine-tuning may leave frozen."""
        return []

    def compile_blocks(self, **options: Any) -> None:
        """Compile each block alone. Equal blocks then share a graph, whatever LayerDrop skips."""
        blocks = getattr(self, "blocks", None)
        for part in blocks if isinstance(blocks, nn.ModuleList) else [self]:
            part.compile(**options)

    def part_with(self, name: str) -> "Encoder":
        """The smallest encoder in this one that gives the layer. Its weights identify the layer."""
        return self

    def weights_for(self, name: str) -> dict[str, Tensor]:
        """The weights that the layer may need. The others need not be read from their file."""
        return self.state_dict()

    def is_exact_in_chunks(self, name: str) -> bool:
        """Whether `layer_in_chunks` gives this layer. If not, long audio goes in windows."""
        return False

    def layer_in_chunks(self, name: str, audio: Tensor) -> Tensor:
        """[frames, C] for audio [samples] of any length, equal to one pass, in bounded memory."""
        raise NotImplementedError

    @property
    def device(self) -> torch.device:
        return next(iter([*self.parameters(), *self.buffers()]), torch.empty(0)).device

    def _checked(self, waveforms: Tensor, lengths: AnyLengths) -> tuple[Tensor, Lengths]:
        """Check a caller's input, and convert it to the model's types."""
        if not isinstance(waveforms, Tensor):
            raise ValueError(f"waveforms must be a torch tensor, not {type(waveforms).__name__}")
        if waveforms.ndim != 2 or not waveforms.is_floating_point():
            given = f"{waveforms.dtype} {tuple(waveforms.shape)}"
            raise ValueError(f"waveforms must be floats of shape [batch, samples], not {given}")
        weight = next(self.parameters(), None)
        dtype = torch.float32 if weight is None else weight.dtype
        return waveforms.to(dtype), Lengths.of(lengths, waveforms)


def _known_layers(names: Sequence[str], known: list[str]) -> list[str]:
    if isinstance(names, str) or not names:
        raise W2VError(f"Give a list of one or more layers, such as {known[-1:]}.")
    for name in names:
        if name not in known:
            raise W2VError(f"This model has no layer {name}. {suggest(str(name), known)}")
    return list(dict.fromkeys(names))


class Recomputable(nn.Module):
    """With `recompute`, backward reruns each block instead of storing its activations."""

    recompute = False

    def run(self, block: Any, *inputs: Any) -> Any:
        if self.recompute and torch.is_grad_enabled():
            return checkpoint(block, *inputs, use_reentrant=False)
        return block(*inputs)

    def run_blocks(
        self, blocks: nn.ModuleList, request: Request, x: Tensor, *inputs: Any
    ) -> Generator[tuple[str, Tensor], None, Tensor]:
        """Yields each block's output, and returns the last. A skipped block gives its input.

        A block is asked for its feed-forward output too only if that is wanted, because forward
        hooks expect one tensor.
        """
        yield BLOCKS_INPUT, x
        for number, block in enumerate(blocks):
            if not (request.mask and number in request.mask.blocks):
                if f"feed_forward.{number}" in request.layers:
                    x, branch = self.run(block, x, *inputs, True)
                    yield f"feed_forward.{number}", branch
                else:
                    x = self.run(block, x, *inputs)
            yield f"block.{number}", x
        return x


@contextlib.contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Use eval mode, then restore each part's mode, so that a teacher stays in eval mode."""
    modes = [(part, part.training) for part in module.modules()]
    module.eval()
    try:
        yield
    finally:
        for part, training in modes:
            part.training = training
