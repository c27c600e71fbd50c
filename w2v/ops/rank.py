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
