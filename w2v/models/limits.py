"""The largest models that w2v builds, far above any published one. docs/limits.md lists them."""

import os
import resource
from collections.abc import Sequence

from w2v.errors import require
from w2v.models.geometry import Geometry
from w2v.utils.settings import SAMPLE_RATE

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


def convolution_weights(inputs: int, layers: Sequence[Sequence[int]]) -> int:
    total = 0
    for channels, kernel, *_ in layers:
        total += inputs * channels * kernel
        inputs = channels
    return total


def check_parameters(what: str, count: int) -> None:
    require(
        count <= MOST_PARAMETERS,
        f"{what} would have about {count / 1e9:,.1f} billion parameters, over w2v's limit of "
        f"{MOST_PARAMETERS / 1e9:g} billion. Use fewer or narrower layers.",
    )


def check_memory(what: str, parameters: int) -> None:
    """Weights that exceed this machine would be drawn until the kernel ends the process."""
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    cap = resource.getrlimit(resource.RLIMIT_AS)[0]
    if cap != resource.RLIM_INFINITY:
        memory = min(memory, cap)
    require(
        4 * parameters <= memory,
        f"{what} needs {4 * parameters / 2**30:.1f} GiB for its weights alone, and this process "
        f"can have {memory / 2**30:.1f} GiB. Use fewer or narrower layers, or a larger machine.",
    )
