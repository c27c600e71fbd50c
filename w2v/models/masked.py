"""What the encoders with attention share: a front end, a mask, and blocks that fill it in."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from w2v.errors import require
from w2v.models.base import Encoder, Mask, Recomputable, Request
from w2v.models.limits import MOST_CHANNELS, MOST_INNER, MOST_LAYERS
from w2v.models.quantizers import CodebookConfig
from w2v.ops.backend import uses_cpu_kernels
from w2v.ops.cpu.tuning import LARGEST_HEAP_BYTES
from w2v.ops.lengths import Lengths
from w2v.utils.settings import check_choice, check_limit, check_range, setting
from w2v.utils.torch_private import has_hooks


@dataclass
class MaskedConfig(CodebookConfig):
    name: str = ""
    vq_type: str = setting("gumbel", "gumbel quantises the task's targets; none only projects them")
    width: int = setting(768, "channels of each block")
    layers: int = setting(12, "number of blocks")
    heads: int = setting(12, "attention heads")
    feed_forward: int | None = setting(
        None, "width inside a feed-forward layer; null: four times the width"
    )
    dropout: float = setting(0.1, "dropout on each block's parts", training_only=True)
    dropout_attention: float = setting(0.1, "dropout on the attention weights", training_only=True)
    final_dim: int = setting(256, "width at which the task compares predictions and targets")

    def check_blocks(self) -> None:
        check_choice("model", self, "vq_type", ("gumbel", "none"))
        check_range("model", self, "width layers heads feed_forward final_dim", at_least=1)
        check_range("model", self, "dropout dropout_attention", at_least=0, below=1)
        check_limit("model", self, "width final_dim", MOST_CHANNELS)
        check_limit("model", self, "layers heads", MOST_LAYERS)
        check_limit("model", self, "feed_forward", MOST_INNER)
        fitting = [n for n in range(1, 33) if self.width % n == 0]
        require(
            self.width % self.heads == 0,
            f"model.heads={self.heads} must divide model.width={self.width}, as {fitting} do.",
        )

    @property
    def inner_width(self) -> int:
        return self.feed_forward or 4 * self.width


class MaskedEncoder(Encoder, Recomputable):
    """A front end makes `inputs_per_step` inputs for each frame, and a mask hides some of them.

    `Features.extras["inputs"]` is [B, T, inputs_per_step * input_width]: those inputs unmasked,
    from which a task makes its targets. "convolved" is a waveform front end's, before its norm.
    """

    config: MaskedConfig
    input_width: int
    inputs_per_step = 1
    default_task = "masked_contrastive"
    convolves_waveform: ClassVar[bool] = False

    @abstractmethod
    def front_end(self, waveforms: Tensor, lengths: Lengths) -> tuple[Tensor, Lengths]:
        """[B, T * inputs_per_step, input_width], finite on padding, and their lengths."""

    def normalised(self, inputs: Tensor, lengths: Lengths) -> Tensor:
        """What `front_end` gave, after any norm with weights, and zero on padding."""
        return inputs

    @abstractmethod
    def embed(self, inputs: Tensor, lengths: Lengths, mask: Mask | None) -> Tensor:
        """z: [B, T, width], zero on padding."""

    @abstractmethod
    def contextualise(
        self, z: Tensor, frames: Lengths, request: Request
    ) -> Iterator[tuple[str, Tensor]]:
        """Each block's output, then c."""

    def inputs(self, waveforms: Tensor, lengths: Lengths) -> Tensor:
        """`Features.extras["inputs"]` alone."""
        return self._by_step(self.normalised(*self.front_end(waveforms, lengths)))

    def _by_step(self, inputs: Tensor) -> Tensor:
        frames = inputs.shape[1] // self.inputs_per_step
        return inputs.unflatten(1, (frames, self.inputs_per_step)).flatten(2)

    def encode(
        self, waveforms: Tensor, lengths: Lengths, request: Request
    ) -> Iterator[tuple[str, Any]]:
        inputs, counts = request.front_end or self.front_end(waveforms, lengths)
        yield "front_end", (inputs, counts)
        if self.convolves_waveform:
            yield "convolved", inputs
        inputs = self.normalised(inputs, counts)
        yield "inputs", self._by_step(inputs)
        mask = request.mask
        z = self.embed(inputs, counts, mask)
        z = mask.zero_z_channels(z) if mask else z
        yield "z", z
        yield from self.contextualise(z, counts.after(1, self.inputs_per_step), request)

    def layer_widths(self) -> dict[str, int]:
        blocks = [f"block.{number}" for number in range(self.config.layers)]
        return dict.fromkeys(["z", *blocks, "c"], self.config.width)

    def weights_for(self, name: str) -> dict[str, Tensor]:
        layers = self.layer_names()
        later = layers[layers.index(name) + 1 :]
        unneeded = tuple(f"{layer.replace('block', 'blocks')}." for layer in later)
        weights = self.state_dict()
        return {key: weights[key] for key in weights if not key.startswith(unneeded)}

    def drop(self, x: Tensor) -> Tensor:
        return F.dropout(x, self.config.dropout, self.training)


class MaskVectorEncoder(MaskedEncoder):
    """z is a projection of each input, and a learnt vector takes the place of a hidden one."""

    config: Any  # with `dropout_inputs`
    input_norm: nn.Module
    projection: nn.Linear
    mask_vector: nn.Parameter

    def front_end_modules(self) -> list[nn.Module]:
        return [*self.convolutions(), self.input_norm, self.projection]

    def normalised(self, inputs: Tensor, lengths: Lengths) -> Tensor:
        return lengths.zero_padding(self.input_norm(inputs))

    def embed(self, inputs: Tensor, lengths: Lengths, mask: Mask | None) -> Tensor:
        inputs = mask.zero_channels(inputs) if mask else inputs
        z = F.dropout(self.projection(inputs), self.config.dropout_inputs, self.training)
        return lengths.zero_padding(self.hide(z, mask) if mask else z)

    def hide(self, z: Tensor, mask: Mask) -> Tensor:
        return torch.where(mask.over(z.shape[1]), self.mask_vector, z)


class FeedForward(nn.Sequential):
    def __init__(self, config: MaskedConfig, activation: nn.Module, dropout: float) -> None:
        widen = nn.Linear(config.width, config.inner_width)
        narrow = nn.Linear(config.inner_width, config.width)
        super().__init__(widen, activation, nn.Dropout(dropout), narrow)
        self.inner_width = config.inner_width

    def forward(self, x: Tensor) -> Tensor:
        """A CPU trains on many frames in parts, whose inner tensors can reuse freed memory."""
        whole = super().forward
        if not (self.training and uses_cpu_kernels(x)) or has_hooks(self):
            return whole(x)
        frames = x.flatten(0, 1)
        parts = 1 + len(frames) * self.inner_width * x.element_size() // LARGEST_HEAP_BYTES
        if parts == 1:
            return whole(x)
        return torch.cat([whole(part) for part in frames.tensor_split(parts)]).view(x.shape)
