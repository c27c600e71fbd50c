"""What training hides at random, and what the tasks that fill in hidden frames share."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from w2v.data.batch import Batch, Example
from w2v.data.utterance import Accept, Reject, Utterance
from w2v.models.base import Encoder, Features, Mask
from w2v.tasks.base import Task, too_short
from w2v.utils.settings import SAMPLE_RATE, Settings, check_range, setting

LAYERDROP_HELP = "the chance that a training pass skips a block"
_FEWEST_FRAMES = 2  # one to hide, and one to predict it from


class MaskedTask(Task):
    """Its config has `layerdrop`, and its examples have a "mask" and may have more of a `Mask`."""

    def masked_features(self, batch: Batch, layers: Sequence[str] = ("c",)) -> Features:
        """These layers of the encoder, and its extras."""
        extras = batch.extras
        mask = Mask(extras["mask"], extras.get("channel_mask"), bin_mixing=extras.get("bin_mixing"))
        return self.model(batch.waveforms, batch.lengths, self.with_layerdrop(mask), layers=layers)

    def with_layerdrop(self, mask: Mask) -> Mask:
        if self.training and self.config.layerdrop:
            mask.blocks = skipped_blocks(self.model, self.config.layerdrop)
        return mask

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


@dataclass
class SpanConfig(Settings):
    name: str = ""
    mask_share: float = setting(0.5, "share of each utterance's frames that is hidden")
    mask_ms: float = setting(200.0, "length of a hidden span, rounded to whole frames")
    layerdrop: float = setting(0.0, LAYERDROP_HELP)

    def __post_init__(self) -> None:
        check_range("task", self, "mask_share", above=0, below=1)
        check_range("task", self, "mask_ms", above=0, below=1e6)
        check_range("task", self, "layerdrop", at_least=0, below=1)


class SpanTask(MaskedTask):
    """Hides spans of frames, and promises one loss term for each hidden frame."""

    def __init__(self, config: SpanConfig, model: Encoder) -> None:
        super().__init__()
        self.config = config
        self.model = model
        self.span = max(1, round(config.mask_ms / 1000 * SAMPLE_RATE / model.geometry.stride))

    def admit(self, utterance: Utterance, samples: int) -> Accept | Reject:
        geometry = self.model.geometry
        terms = self.terms(geometry.frames(samples))
        return Accept(terms) if terms else too_short(samples, geometry.samples(_FEWEST_FRAMES))

    def terms(self, frames: int) -> int:
        return self.hidden_count(frames)

    def hidden_count(self, frames: int) -> int:
        return max(0, min(max(1, round(self.config.mask_share * frames)), frames - 1))

    def prepare(
        self, utterance: Utterance, audio: np.ndarray, rng: np.random.Generator
    ) -> Example | Reject:
        frames = self.model.geometry.frames(len(audio))
        return Example(utterance, audio, self.draw_extras(rng, frames))

    def draw_extras(self, rng: np.random.Generator, frames: int) -> dict[str, np.ndarray]:
        """An example's "mask", and whatever else is drawn for its frames."""
        return {"mask": block_mask(rng, frames, self.hidden_count(frames), self.span)}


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


def frequency_warp(rng: np.random.Generator, bins: int, most: float) -> np.ndarray:
    """[bins, bins]: times log-mel, it scales the frequencies as another vocal tract would."""
    places = np.arange(bins)
    # The lowest third of the mel scale is linear, and the rest logarithmic.
    shifts = rng.uniform(-most, most) * np.minimum(places + 1, bins / 3)
    distances = abs(places[:, None] - (places + shifts).clip(0, bins - 1))
    return (1 - distances).clip(min=0).astype(np.float32)
