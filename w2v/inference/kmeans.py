"""A k-means codebook, with the standardisation that it was fitted under."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from w2v.data.stores.features import weights_digest
from w2v.errors import W2VError, require
from w2v.utils.log import bar
from w2v.utils.outputs import output_path
from w2v.utils.stored import read_stored, write_stored

STANDARDISATIONS = ("utterance", "corpus", "none")
_FORMAT = "w2v codebook"
_VERSION = 1
_PASSES = 40  # at most; `_SETTLED` may end the fit sooner
_SETTLED = 0.005  # the fit ends once only this share of the frames changes cluster in a pass
_SEEDING_FRAMES = 40  # for each cluster
_DISTANCES_AT_ONCE = 1 << 22  # bounds the memory


@dataclass
class Codebook:
    centres: Tensor  # [clusters, width]
    scale: Tensor  # [width]: multiplies the features first
    by_utterance: bool  # each utterance's channels are standardised before that

    @classmethod
    def fit(
        cls, frames: Tensor, clusters: int, standardise: str, seed: int, starts: int = 1
    ) -> "Codebook":
        """`frames` [N, width] are overwritten. With `utterance`, they are standardised already."""
        scale = torch.ones_like(frames[0])
        if standardise == "corpus":
            scale = 1 / frames.std(0).clamp(min=1e-5)
        frames *= scale
        mean = frames.mean(0)  # distances between near points lose digits far from the origin
        generator = torch.Generator().manual_seed(seed)
        centres = kmeans(frames.sub_(mean), clusters, generator, starts)
        return cls((centres + mean).cpu(), scale.cpu(), standardise == "utterance")

    @classmethod
    def read(cls, path: Path) -> "Codebook":
        stored = read_stored(path, _FORMAT, _VERSION)
        return cls(stored["centres"].clone(), stored["scale"].clone(), stored["by_utterance"])

    @classmethod
    def from_array(cls, path: Path) -> "Codebook":
        """Another toolkit's centres."""
        advice = "Save a [clusters, width] array with numpy.save, such as cluster_centers_."
        try:
            centres = torch.from_numpy(np.load(path).astype(np.float32))
        except (OSError, ValueError, EOFError, AttributeError, TypeError) as error:
            raise W2VError(f"{path} is no folder of units, and no .npy file. {advice}") from error
        is_table = centres.ndim == 2 and len(centres) > 1 and centres.isfinite().all()
        require(is_table, f"{path} does not hold two or more finite centres. {advice}")
        return cls(centres, torch.ones(centres.shape[1]), False)

    @property
    def identity(self) -> int:
        """Equal for codebooks whose labels mean the same."""
        return int(weights_digest({"centres": self.centres}), 16) >> 1

    def write(self, path: Path, scratch: Path) -> None:
        with output_path(path, scratch) as partial, partial.open("wb") as file:
            write_stored(file, _FORMAT, _VERSION, vars(self))

    def label(self, features: np.ndarray, device: torch.device) -> np.ndarray:
        """One utterance: [frames, width] to [frames]."""
        return self._nearest(self._scaled(features, device)).cpu().numpy()

    def refined(self, utterances: Iterable[np.ndarray], device: torch.device) -> "Codebook":
        """One pass of Lloyd's algorithm, which holds only one utterance's frames at a time."""
        sums = torch.zeros(self.centres.shape, dtype=torch.float64)
        counts = torch.zeros(len(sums), 1, dtype=torch.int64)
        for features in utterances:
            x = self._scaled(features, device)
            labels = self._nearest(x).cpu()
            sums.index_add_(0, labels, x.cpu().double())
            counts += labels.bincount(minlength=len(sums))[:, None]
        return replace(self, centres=torch.where(counts > 0, sums / counts, self.centres).float())

    def _scaled(self, features: np.ndarray, device: torch.device) -> Tensor:
        x = torch.tensor(features, dtype=torch.float32, device=device)
        x = standardised(x) if self.by_utterance else x
        return x * self.scale.to(device)

    def _nearest(self, x: Tensor) -> Tensor:
        centres = self.centres.to(x.device)
        middle = centres.mean(0)
        return nearest(x - middle, centres - middle)


def standardised(x: Tensor) -> Tensor:
    """Over an utterance, which takes out much of its speaker and microphone."""
    return (x - x.mean(0)) / x.std(0, correction=0).clamp(min=1e-5)


def nearest(x: Tensor, centres: Tensor) -> Tensor:
    halves = centres.square().sum(1) / 2
    parts = x.split(max(1, _DISTANCES_AT_ONCE // len(centres)))
    return torch.cat([(part @ centres.T - halves).max(1).indices for part in parts])


def kmeans(x: Tensor, clusters: int, generator: torch.Generator, starts: int = 1) -> Tensor:
    """Lloyd's algorithm on x [N, width], from the best of several k-means++ starts."""
    candidates = (_spread_out(x, clusters, generator) for _ in range(starts))
    centres = min(candidates, key=lambda start: _inertia(x, start))
    labels = torch.full((len(x),), -1, device=x.device)
    with bar("k-means", "pass", _PASSES) as progress:
        for _ in range(_PASSES):
            before = labels
            labels = nearest(x, centres)
            counts = labels.bincount(minlength=clusters)[:, None]
            sums = torch.zeros_like(centres).index_add_(0, labels, x)
            centres = torch.where(counts > 0, sums / counts, centres)
            progress.update()
            if (labels != before).sum() <= _SETTLED * len(x):
                break
    return centres


def _inertia(x: Tensor, centres: Tensor) -> float:
    """The sum of each frame's squared distance from its nearest centre."""
    parts = x.split(max(1, _DISTANCES_AT_ONCE // max(centres.shape)))
    return sum(float((part - centres[nearest(part, centres)]).square().sum()) for part in parts)


def _spread_out(x: Tensor, clusters: int, generator: torch.Generator) -> Tensor:
    """Each centre is a frame, drawn by its squared distance from those before it."""
    x = x[torch.randperm(len(x), generator=generator)[: _SEEDING_FRAMES * clusters].to(x.device)]
    squares = x.square().sum(1)
    chosen = [0]
    distances = torch.full((len(x),), torch.inf)
    for _ in range(clusters - 1):
        latest = squares + squares[chosen[-1]] - 2 * (x @ x[chosen[-1]])
        distances = distances.minimum(latest.cpu().clamp(min=1e-20))
        chosen.append(int(distances.multinomial(1, generator=generator)))
    return x[chosen]
