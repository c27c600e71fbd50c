"""Vector quantisers. G groups each pick one of V codes of width D."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from w2v.errors import require
from w2v.models.limits import MOST_CHANNELS, MOST_INNER
from w2v.ops.lengths import Lengths
from w2v.ops.norm import ACTIVATIONS, standardise
from w2v.utils.devices import full_precision
from w2v.utils.settings import Settings, check_limit, check_range, setting


@dataclass
class CodebookConfig(Settings):
    vq_type: str = setting("none", "the quantiser: none, gumbel or kmeans")
    vq_vars: int = setting(320, "codes in each group")
    vq_groups: int = setting(2, "groups, each of which picks one code")
    vq_dim: int = setting(0, "width of the joined codes; 0: that of the quantiser's input")
    combine_groups: bool = setting(False, "the groups share one codebook")
    vq_temp: list[float] = setting(
        [2.0, 0.5, 0.999995],
        "Gumbel temperature: [start, end, decay an update]",
        training_only=True,
    )

    def check_codebook(self, inputs: int) -> None:
        check_range("model", self, "vq_vars vq_groups", above=0)
        check_range("model", self, "vq_dim", at_least=0)
        check_limit("model", self, "vq_vars", MOST_INNER)
        check_limit("model", self, "vq_groups vq_dim", MOST_CHANNELS)
        width = self.vq_dim or inputs
        require(
            self.vq_type == "none" or width % self.vq_groups == 0,
            f"model.vq_groups={self.vq_groups} must divide the code width, {width}.",
        )
        require(
            len(self.vq_temp) == 3 and min(self.vq_temp) > 0 and self.vq_temp[2] <= 1,
            f"model.vq_temp={self.vq_temp} must be [start, end, decay]: positive, decay at most 1.",
        )


@dataclass
class Quantized:
    vectors: Tensor  # [B, T, G * D], zero on padding
    codes: Tensor  # [B, T, G], zero on padding
    penalty: Tensor  # the extra loss term, a mean over the batch's real frames
    chosen: Tensor  # the codes that `vectors` hold: Gumbel noise moves them in training
    size: int  # V

    def uses(self, lengths: Lengths) -> Tensor:
        """[G, V]: how many real frames chose each code."""
        codes = self.codes
        real = lengths.mask(codes.shape[1]).expand_as(codes).flatten(0, 1).T.float()  # [G, B * T]
        return real.new_zeros(len(real), self.size).scatter_add(1, codes.flatten(0, 1).T, real)


class Quantizer(nn.Module):
    def __init__(self, inputs: int, config: CodebookConfig) -> None:
        super().__init__()
        self.width = config.vq_dim or inputs
        self.groups = config.vq_groups
        self.size = config.vq_vars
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

    def result(
        self, vectors: Tensor, codes: Tensor, penalty: Tensor, chosen: Tensor, lengths: Lengths
    ) -> Quantized:
        real = lengths.mask(codes.shape[1])
        return Quantized(vectors.flatten(2) * real, codes * real, penalty, chosen, self.size)


class GumbelQuantizer(Quantizer):
    def __init__(
        self, inputs: int, config: CodebookConfig, hidden_layers: int = 0, activation: str = "gelu"
    ) -> None:
        super().__init__(inputs, config)
        nn.init.uniform_(self.codebook)
        widths = [inputs] + [2 * inputs] * hidden_layers
        self.hidden = nn.ModuleList(nn.Linear(width, 2 * inputs) for width in widths[:-1])
        self.logits = nn.Linear(widths[-1], self.groups * self.size)
        if not self.hidden:
            nn.init.normal_(self.logits.weight)
            nn.init.zeros_(self.logits.bias)
        self.activation = activation
        self.schedule = config.vq_temp

    def temperature(self, update: int) -> Tensor:
        start, end, decay = self.schedule
        return (start * decay ** torch.full((), update - 1, dtype=torch.float64)).clamp(min=end)

    def noise(self, logits: Tensor) -> Tensor:
        return -torch.empty_like(logits).exponential_().clamp(min=1e-20).log()

    def forward(self, z: Tensor, lengths: Lengths, update: int = 1) -> Quantized:
        for layer in self.hidden:
            z = ACTIVATIONS[self.activation](layer(z))
        logits = self.logits(z).float().unflatten(2, (self.groups, self.size))
        usage = self.frame_mean(logits.softmax(3).flatten(2), lengths).view(self.groups, self.size)
        perplexity = (-(usage * (usage + 1e-7).log()).sum(1)).exp().sum()
        codes = chosen = logits.argmax(3)
        if self.training:
            soft = ((logits + self.noise(logits)) / self.temperature(update)).softmax(3)
            chosen = soft.argmax(3)
            choice = self.one_hot(chosen) + (soft - soft.detach())
        else:
            choice = self.one_hot(codes)
        penalty = self.groups * self.size - perplexity
        return self.result(self.look_up(choice), codes, penalty, chosen, lengths)


class KMeansQuantizer(Quantizer):
    def __init__(self, inputs: int, config: CodebookConfig, gamma: float) -> None:
        super().__init__(inputs, config)
        nn.init.normal_(self.codebook, std=0.01)
        self.projection = nn.Conv1d(inputs, inputs, 1, groups=self.groups, bias=False)
        self.norm_gain = nn.Parameter(torch.ones(inputs))
        self.norm_bias = nn.Parameter(torch.zeros(inputs))
        self.gamma = gamma

    def forward(self, z: Tensor, lengths: Lengths, update: int = 1) -> Quantized:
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
        straight_through = nearest.detach() + (encoded - encoded.detach())
        return self.result(straight_through, codes, penalty, codes, lengths)
