"""What training hides at random, and what the tasks that fill in hidden frames share."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from w2v.data.batch import Batch
from w2v.models.base import Encoder, Features, Mask
from w2v.tasks.base import Task

LAYERDROP_HELP = "the chance that a training pass skips a block"


class MaskedTask(Task):
    """Its config has `layerdrop`, and its examples have a "mask" and may have a "channel_mask"."""

    def masked_features(self, batch: Batch) -> Features:
        """The encoder's c, and its extras."""
        mask = Mask(batch.extras["mask"], batch.extras.get("channel_mask"))
        if self.training and self.config.layerdrop:
            mask.blocks = skipped_blocks(self.model, self.config.layerdrop)
        return self.model(batch.waveforms, batch.lengths, mask, layers=["c"])

    def compile(self, **options: Any) -> None:  # type: ignore[override]
        """With LayerDrop each block is compiled alone, as one graph would fix one draw."""
        if self.config.layerdrop:
            self.model.compile_blocks(**options)
        else:
            super().compile(**options)

    @staticmethod
    def feature_penalty(features: Features, weight: float) -> Tensor | float:
        """[B]. fairseq averages over the batch, which would make batch mates matter."""
        x = features.extras.get("convolved")
        if x is None or not weight:
            return 0.0
        squares = features.frames.zero_padding(x).float().square().mean(2).sum(1)
        return weight * squares / features.lengths.clamp(min=1)


def skipped_blocks(model: Encoder, layerdrop: float) -> list[int]:
    """LayerDrop's draw for one pass.

    The trainer seeds torch's generator for each update, so a replay skips the same blocks. The
    draw is on the host, so that no device is waited for.
    """
    blocks = sum(name.startswith("block.") for name in model.layer_names())
    is_skipped = torch.rand(blocks, device="cpu") < layerdrop
    return is_skipped.nonzero()[:, 0].tolist()


def block_mask(
    rng: np.random.Generator, length: int, hidden: int, size: int, aligned: bool = False
) -> np.ndarray:
    """[length] booleans, `hidden` of them True.

    Blocks of `size` are laid in random order until that many are covered, so only the last can be
    cut short. Aligned blocks are patches, which never overlap; the others start anywhere.
    """
    size = min(size, length)
    mask = np.zeros(length, bool)
    if not hidden:
        return mask
    if aligned:
        turn = rng.permutation(-(-length // size)).repeat(size)[:length]
    else:
        starts = np.pad(rng.permutation(length - size + 1), size - 1, constant_values=length)
        turn = np.lib.stride_tricks.sliding_window_view(starts, size).min(1)
    mask[np.argsort(turn, kind="stable")[:hidden]] = True
    return mask


def span_mask(rng: np.random.Generator, length: int, prob: float, size: int) -> np.ndarray:
    """[length] booleans, as fairseq fine-tunes: prob * length / size spans, which may overlap.

    It has no least number of spans, since fairseq's two would hide nearly all of a single word.
    """
    mask = np.zeros(length, bool)
    if length > size:
        count = int(prob * length / size + rng.random())
        for start in rng.permutation(length - size + 1)[:count]:
            mask[start : start + size] = True
    return mask


def band_mask(rng: np.random.Generator, channels: int, bands: int, widest: int) -> np.ndarray:
    """[channels] booleans: `bands` runs of up to `widest` each, as SpecAugment draws them."""
    mask = np.zeros(channels, bool)
    for width in rng.integers(0, min(widest, channels) + 1, bands):
        start = rng.integers(0, channels - width + 1)
        mask[start : start + width] = True
    return mask
