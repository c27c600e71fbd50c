"""The two vector quantisers of vq-wav2vec. G groups each pick one of V codes of width D."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from w2v.hardware import full_precision
from w2v.models.wav2vec_config import Wav2VecConfig
from w2v.ops.lengths import Lengths
from w2v.ops.norm import ACTIVATIONS, standardise


@dataclass
class Quantized:
    vectors: Tensor  # [B, T, G * D], zero on padding
    codes: Tensor  # [B, T, G], zero on padding
    penalty: Tensor  # the extra loss term, a mean over the batch's real frames


class Quantizer(nn.Module):
    def __init__(self, inputs: int, config: Wav2VecConfig) -> None:
        super().__init__()
        self.width = config.vq_dim or inputs
        self.groups, self.size = config.vq_groups, config.vq_vars
        books = 1 if config.combine_groups else self.groups
        self.codebook = nn.Parameter(torch.empty(books, self.size, self.width // self.groups))

    def one_hot(self, codes: Tensor) -> Tensor:
        return (codes[..., None] == torch.arange(self.size, device=codes.device)).float()

    def look_up(self, choice: Tensor) -> Tensor:
        """[B, T, G, V] weights to [B, T, G, D] vectors."""
        return torch.einsum("btgv,gvd->btgd", choice, self.codebook.expand(self.groups, -1, -1))

    @staticmethod
    def frame_mean(values: Tensor, lengths: Lengths) -> Tensor:
        """[B, T, n] to [n], over real frames."""
        return lengths.zero_padding(values).sum((0, 1)) / lengths.each.sum().clamp(min=1)

    @staticmethod
    def result(vectors: Tensor, codes: Tensor, penalty: Tensor, lengths: Lengths) -> Quantized:
        real = lengths.mask(codes.shape[1])
        return Quantized(vectors.flatten(2) * real, codes * real, penalty)


class GumbelQuantizer(Quantizer):
    def __init__(self, inputs: int, config: Wav2VecConfig) -> None:
        super().__init__(inputs, config)
        nn.init.uniform_(self.codebook)
        widths = [inputs] + [2 * inputs] * (config.vq_depth - 1)
        self.hidden = nn.ModuleList(nn.Linear(width, 2 * inputs) for width in widths[:-1])
        self.logits = nn.Linear(widths[-1], self.groups * self.size)
        if not self.hidden:
            nn.init.normal_(self.logits.weight)
            nn.init.zeros_(self.logits.bias)
        self.activation, self.schedule = config.activation, config.vq_temp

    def temperature(self, update: int) -> Tensor:
        start, end, decay = self.schedule
        return (start * decay ** torch.full((), update, dtype=torch.float64)).clamp(min=end)

    def noise(self, logits: Tensor) -> Tensor:
        return -torch.empty_like(logits).exponential_().clamp(min=1e-20).log()

    def forward(self, z: Tensor, lengths: Lengths, update: int = 0) -> Quantized:
        for layer in self.hidden:
            z = ACTIVATIONS[self.activation](layer(z))
        logits = self.logits(z).float().unflatten(2, (self.groups, self.size))
        usage = self.frame_mean(logits.softmax(3).flatten(2), lengths).view(self.groups, -1)
        perplexity = (-(usage * (usage + 1e-7).log()).sum(1)).exp().sum()
        codes = logits.argmax(3)
        if self.training:
            soft = ((logits + self.noise(logits)) / self.temperature(update)).softmax(3)
            choice = self.one_hot(soft.argmax(3)) + (soft - soft.detach())
        else:
            choice = self.one_hot(codes)
        penalty = self.groups * self.size - perplexity
        return self.result(self.look_up(choice), codes, penalty, lengths)


class KMeansQuantizer(Quantizer):
    def __init__(self, inputs: int, config: Wav2VecConfig) -> None:
        super().__init__(inputs, config)
        nn.init.normal_(self.codebook, std=0.01)
        self.projection = nn.Conv1d(inputs, inputs, 1, groups=self.groups, bias=False)
        self.norm_gain = nn.Parameter(torch.ones(inputs))
        self.norm_bias = nn.Parameter(torch.zeros(inputs))
        self.gamma = config.vq_gamma

    def forward(self, z: Tensor, lengths: Lengths, update: int = 0) -> Quantized:
        groups = self.projection(z.mT).mT.chunk(self.groups, dim=2)
        encoded = torch.cat([standardise(group, lengths) for group in groups], dim=2)
        encoded = (encoded * self.norm_gain + self.norm_bias).unflatten(2, (self.groups, -1))
        # Half precision would confuse near codes.
        with full_precision(z):
            book = self.codebook.detach().expand(self.groups, -1, -1)
            overlap = torch.einsum("btgd,gvd->btgv", encoded.detach(), book)
            codes = (book.square().sum(2) - 2 * overlap).argmin(3)
            nearest = self.look_up(self.one_hot(codes))
        errors = (nearest - encoded.detach()).square()
        errors = errors + self.gamma * (encoded - nearest.detach()).square()
        penalty = self.frame_mean(errors.flatten(2), lengths).mean()
        return self.result(nearest.detach() + (encoded - encoded.detach()), codes, penalty, lengths)


QUANTIZERS = {"gumbel": GumbelQuantizer, "kmeans": KMeansQuantizer}
