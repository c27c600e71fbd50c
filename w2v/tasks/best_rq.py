"""BEST-RQ (Chiu et al., 2022): predict the nearest code to a random projection of log-mel."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from w2v.data.batch import Batch
from w2v.models.base import Encoder
from w2v.models.geometry import Geometry
from w2v.models.log_mel import LogMel, standardise_bins
from w2v.tasks.prediction import PredictionConfig, PredictionTask
from w2v.utils.settings import check_range, setting

_HOP = 160  # samples between log-mel frames


@dataclass
class BestRqConfig(PredictionConfig):
    """The defaults are SpeechBrain's."""

    name: str = "best_rq"
    mask_share: float = 0.6
    mask_ms: float = 40.0
    masking: str = "patch"
    codebooks: int = setting(1, "each has its own projection and head, and their losses average")
    codebook_size: int = setting(8192, "codes in each")
    codebook_dim: int = setting(16, "values that the projection gives")
    bins: int = setting(80, "log-mel bins that the targets are made of")
    cepstra: int | None = setting(
        None, "project this many standardised cepstra, which leave out pitch; null: the bins"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("task", self, "codebooks", at_least=1, below=65)
        check_range("task", self, "codebook_size", at_least=2, below=2**16 + 1)
        check_range("task", self, "codebook_dim", at_least=1, below=1025)
        check_range("task", self, "bins", at_least=1, below=129)
        check_range("task", self, "cepstra", at_least=1, below=self.bins + 1)


class RandomProjection(nn.Module):
    """The quantiser, and the head that predicts its codes: neither is of use without the other."""

    projection: Tensor  # [codebooks, inputs, dim]
    codes: Tensor  # [codebooks, size, dim], of length 1

    def __init__(self, config: BestRqConfig, inputs: int, width: int) -> None:
        super().__init__()
        books, size, dim = config.codebooks, config.codebook_size, config.codebook_dim
        bound = math.sqrt(6 / (inputs + dim))  # Xavier's
        self.register_buffer("projection", torch.empty(books, inputs, dim).uniform_(-bound, bound))
        codes = torch.randn(books, size, dim)
        # Normalising a tensor without values would import torch's compiler, which takes a second.
        self.register_buffer("codes", codes if codes.is_meta else F.normalize(codes, dim=2))
        self.head = nn.Linear(width, books * size)

    def nearest(self, x: Tensor) -> Tensor:
        """[B, T, inputs] to [B, T, codebooks]. A vector's length cannot change its nearest code."""
        projected = x.flatten(0, 1) @ self.projection
        return (projected @ self.codes.mT).max(2).indices.T.unflatten(0, x.shape[:2])


class BestRqTask(PredictionTask):
    """It makes its own log-mel features, so the encoder's front end may be of any kind."""

    config: BestRqConfig

    def __init__(self, config: BestRqConfig, model: Encoder) -> None:
        super().__init__(config, model, config.codebook_size)
        stride = model.geometry.stride
        self.joined = 1 if stride % _HOP else stride // _HOP  # log-mel frames in one of the model's
        hop = stride // self.joined
        field = max(1, model.geometry.receptive_field - (self.joined - 1) * hop)
        self.log_mel = LogMel(Geometry(field, hop), config.bins)
        inputs = self.joined * (config.cepstra or config.bins)
        self.quantizer = RandomProjection(config, inputs, model.layer_widths()["c"])

    def targets(self, batch: Batch, frames: int) -> Tensor:
        x, lengths = self.log_mel(batch.clean, batch.lengths)
        # In half precision, rounding would change which code is nearest.
        with torch.autocast("cuda" if x.is_cuda else "cpu", enabled=False):
            if cepstra := self.config.cepstra:
                middles = (torch.arange(x.shape[2], device=x.device) + 0.5) * math.pi / x.shape[2]
                x = x @ (middles[:, None] * torch.arange(cepstra, device=x.device)).cos()
            x = standardise_bins(x, lengths)
            x = F.pad(x, (0, 0, 0, self.joined * frames - x.shape[1]))  # a negative pad trims
            return self.quantizer.nearest(x.unflatten(1, (frames, self.joined)).flatten(2))

    def logits(self, c: Tensor) -> Tensor:
        return self.quantizer.head(c).unflatten(2, (self.config.codebooks, self.labels))
