"""How many directions features really use."""

import torch
from torch import Tensor

from w2v.ops.lengths import Lengths

SAMPLED_FRAMES = 64


def effective_rank(features: Tensor, lengths: Lengths) -> Tensor:
    """[B]: the participation ratio, (sum of eigenvalues)^2 / sum of their squares.

    It is taken over evenly spaced real frames of each row of features [B, T, C], and needs no
    eigen-decomposition. Features that hardly change over time score 0.
    """
    spacing = torch.arange(SAMPLED_FRAMES, device=features.device)
    frames = spacing * lengths.each[:, None] // SAMPLED_FRAMES
    index = frames[..., None].expand(-1, -1, features.shape[2])
    sample = features.detach().gather(1, index).double()  # [B, SAMPLED_FRAMES, C]
    floor = 1e-4 * sample.square().sum((1, 2)) + 1e-12
    centred = sample - sample.mean(1, keepdim=True)
    gram = centred @ centred.mT
    variance = centred.square().sum((1, 2))
    return (variance.square() / (gram.square().sum((1, 2)) + floor.square())).float()


def rank_me(frames: Tensor) -> float:
    """The effective rank of frames [N, C]: exp of the entropy of their singular values' shares.

    The frames are not centred, as in the RankMe paper, so one repeated vector scores 1.
    """
    if not frames.isfinite().all():
        return torch.nan
    if not frames.any():
        return 1.0
    # The Gram matrix is quicker than an SVD. It squares the singular values, and so needs float64.
    x = frames.double()
    singular_values = torch.linalg.eigvalsh(x.T @ x).clamp(min=0).sqrt()
    return float(torch.special.entr(singular_values / singular_values.sum()).sum().exp())
