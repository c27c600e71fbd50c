"""Acoustic heads: from frames of features to scores for tokens or pdfs."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from w2v.errors import require
from w2v.models.base import Recomputable
from w2v.models.layers import Conv
from w2v.models.limits import MOST_CHANNELS, check_convolutions
from w2v.ops.lengths import Lengths
from w2v.ops.norm import standardise
from w2v.utils.settings import Settings, check_choice, check_limit, check_range, setting


@dataclass
class HeadConfig(Settings):
    layers: list[list[int]] = setting(
        [], "[channels, kernel] of each convolution; []: a linear head"
    )
    frame_ms: float = setting(20.0, "the first layer's stride makes frames up to this long")
    activation: str = setting("relu", "relu or glu")
    norm: str = setting("frame", "normalise each frame, each channel over time, or none")
    bypass: float = setting(1.0, "how much of a layer's input is added to its output")
    bottleneck: int = setting(0, "TDNN-F's narrow, semi-orthogonal width; 0: none")
    dropout: float = setting(0.1, "dropout after each layer")

    def __post_init__(self) -> None:
        check_choice("task.head", self, "activation", ("relu", "glu"))
        check_choice("task.head", self, "norm", ("frame", "channel", "none"))
        check_range("task.head", self, "frame_ms", above=0, below=1000)
        check_range("task.head", self, "bypass bottleneck", at_least=0)
        check_range("task.head", self, "dropout", at_least=0, below=1)
        require(
            all(len(layer) == 2 and min(layer) > 0 for layer in self.layers),
            f"task.head.layers={self.layers} is impossible: give each layer as [channels, kernel].",
        )
        check_limit("task.head", self, "bottleneck", MOST_CHANNELS)
        check_convolutions("task.head.layers", self.layers)


class _Layer(nn.Module):
    def __init__(self, inputs: int, layer: list[int], stride: int, config: HeadConfig) -> None:
        super().__init__()
        width, self.kernel = layer
        self.config = config
        self.bypass = config.bypass if (inputs, stride) == (width, 1) else 0.0
        wide = 2 * width if config.activation == "glu" else width
        narrow = config.bottleneck if inputs == width else 0
        self.conv = Conv(inputs, narrow or wide, self.kernel, stride, bias=not narrow)
        self.expand = nn.Linear(narrow, wide) if narrow else None
        if narrow:
            nn.init.orthogonal_(self.conv.weight)
        elif config.norm == "none":  # nothing else keeps a deep stack's signal from fading
            nn.init.kaiming_normal_(self.conv.weight)

    def forward(self, x: Tensor, after: Lengths) -> Tensor:
        padded = F.pad(x, (0, 0, (self.kernel - 1) // 2, self.kernel // 2))
        y = self.conv(padded)
        y = self.expand(y) if self.expand else y
        y = F.glu(y) if self.config.activation == "glu" else F.relu(y)
        if self.config.norm == "frame":
            y = F.layer_norm(y, y.shape[2:])
        elif self.config.norm == "channel":
            y = standardise(y, after, per_channel=True, epsilon=1e-3).to(y.dtype)
        y = _dropout(y, self.config.dropout if self.training else 0.0)
        return after.zero_padding(y.add(x, alpha=self.bypass) if self.bypass else y)


class Head(Recomputable):
    def __init__(self, config: HeadConfig, inputs: int, input_ms: float, outputs: int) -> None:
        super().__init__()
        self.config = config
        self.outputs = outputs
        self.stride = max(1, int(config.frame_ms // input_ms)) if config.layers else 1
        widths = [inputs] + [width for width, _ in config.layers]
        self.layers = nn.ModuleList(
            _Layer(widths[i], layer, 1 if i else self.stride, config)
            for i, layer in enumerate(config.layers)
        )
        self.output = nn.Linear(widths[-1], outputs)

    def forward(self, x: Tensor, frames: Lengths) -> tuple[Tensor, Lengths]:
        """The input of `self.output`, and its lengths. x [B, T, C] must be zero on padding."""
        frames = frames.after(1, self.stride)
        for layer in self.layers:
            x = self.run(layer, x, frames)
        return x, frames

    @torch.no_grad()
    def keep_orthonormal(self) -> None:
        """One step of Povey et al. (2018) towards rows that are orthogonal and equally long."""
        for layer in self.layers:
            if isinstance(layer, _Layer) and layer.expand:
                matrix = layer.conv.weight.flatten(1)
                matrix = matrix if len(matrix) <= matrix.shape[1] else matrix.T
                gram = matrix @ matrix.T
                scale = gram.square().sum() / gram.trace()
                spread = len(gram) * scale / gram.trace()  # 1 when all rows are alike
                speed = 0.5 / (1 + (spread > 1.02) + 2 * (spread > 1.1)) / scale
                matrix -= speed * (gram @ matrix - scale * matrix)


def _dropout(x: Tensor, share: float) -> Tensor:
    """On a CPU, torch's dropout draws in double precision, which takes a fifth of a step."""
    if not share or x.is_cuda:
        return F.dropout(x, share)
    return x * (torch.rand_like(x, dtype=torch.float32) >= share).to(x.dtype).div_(1 - share)
