"""The largest models that w2v builds, far above any published one. docs/limits.md lists them.

A model is first built without memory, on the `meta` device, so that its size can be checked.
"""

import contextlib
import resource
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from w2v.errors import require
from w2v.models.geometry import Geometry
from w2v.utils.devices import host_bytes
from w2v.utils.settings import SAMPLE_RATE

Module = TypeVar("Module", bound=nn.Module)

MOST_PARAMETERS = 10**10
MOST_LAYERS = 1_000
MOST_CHANNELS = 16_384
MOST_INNER = 65_536  # a feed-forward layer's width, and a group's codes
MOST_TAPS = 4_096  # a kernel or a stride
MOST_FRAME_SECONDS = 10  # what one frame needs, and the step from one to the next
MOST_NEGATIVES = 10_000
MOST_FRAMES = 10**9  # a distance or a span


def check_convolutions(key: str, layers: Sequence[Sequence[int]]) -> None:
    """Each layer is its channels, then its kernel and any stride."""
    require(
        len(layers) <= MOST_LAYERS,
        f"{key} has {len(layers):,} layers, over w2v's limit of {MOST_LAYERS:,}. Give fewer.",
    )
    for layer in layers:
        require(
            layer[0] <= MOST_CHANNELS and max(layer[1:]) <= MOST_TAPS,
            f"{key} has the layer {list(layer)}, over w2v's limit of {MOST_CHANNELS:,} channels, "
            f"or {MOST_TAPS:,} for a kernel or stride. Make it smaller.",
        )


def check_waveform_layers(key: str, layers: Sequence[Sequence[int]]) -> None:
    """Short audio is padded to one frame, so a frame's size is itself an allocation."""
    check_convolutions(key, layers)
    geometry = Geometry()
    for _, kernel, stride in layers:
        geometry = geometry.then(kernel, stride)
    require(
        max(geometry.receptive_field, geometry.stride) <= MOST_FRAME_SECONDS * SAMPLE_RATE,
        f"{key} makes frames that are longer, or further apart, than w2v's limit of "
        f"{MOST_FRAME_SECONDS} s. Use smaller kernels and strides.",
    )


class SkipRandomWeights(TorchFunctionMode):
    """For building a model whose weights will all be loaded. Drawing them takes seconds."""

    _DRAWS = (
        Tensor.normal_,
        Tensor.uniform_,
        nn.init.kaiming_uniform_,
        nn.init.normal_,
        nn.init.uniform_,
    )

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in self._DRAWS:
            return args[0] if args else kwargs["tensor"]
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def shapes_only() -> Iterator[None]:
    """Modules that are built here take no memory, until they are assigned their weights."""
    with torch.device("meta"), SkipRandomWeights():
        yield


def build_within_limits(what: str, build: Callable[[], Module]) -> Module:
    """`build()`, unless the result would be too large. `what` starts the message."""
    with shapes_only():
        outline = build()
    count = sum(parameter.numel() for parameter in outline.parameters())
    _check_parameters(what, count)
    if torch.get_default_device().type == "meta":  # the caller wants only the shapes
        return outline
    _check_memory(what, count)
    return build()


def _check_parameters(what: str, count: int) -> None:
    require(
        count <= MOST_PARAMETERS,
        f"{what} would have about {count / 1e9:,.1f} billion parameters, over w2v's limit of "
        f"{MOST_PARAMETERS / 1e9:g} billion. Use fewer or narrower layers.",
    )


def _check_memory(what: str, parameters: int) -> None:
    """Weights that exceed this machine would be drawn until the kernel ends the process."""
    memory = host_bytes()
    cap = resource.getrlimit(resource.RLIMIT_AS)[0]
    if cap != resource.RLIM_INFINITY:
        memory = min(memory, cap)
    require(
        4 * parameters <= memory,
        f"{what} needs {4 * parameters / 2**30:.1f} GiB for its weights alone, and this process "
        f"can have {memory / 2**30:.1f} GiB. Use fewer or narrower layers, or a larger machine.",
    )
