"""Recurrent layers on log-mel frames."""

from dataclasses import dataclass

from torch import nn

import w2v


@dataclass
class RecurrentConfig:
    bins: int = w2v.setting(40, "log-mel bins")
    width: int = w2v.setting(512, "channels of each layer")
    layers: int = w2v.setting(3, "number of recurrent layers")


class Recurrent(w2v.Encoder):
    causal = True
    default_task = "predictive"

    def __init__(self, config):
        super().__init__()
        self.config = config
        self.geometry = w2v.Geometry(receptive_field=400, stride=160)
        self.log_mel = w2v.LogMel(self.geometry, config.bins)
        self.embed = nn.Sequential(nn.LayerNorm(config.bins), nn.Linear(config.bins, config.width))
        self.blocks = nn.ModuleList(
            nn.GRU(config.width, config.width, batch_first=True) for _ in range(config.layers)
        )

    def layer_widths(self):
        blocks = [f"block.{number}" for number in range(self.config.layers)]
        return dict.fromkeys(["z", *blocks, "c"], self.config.width)

    def encode(self, waveforms, lengths, request):
        x = self.embed(self.log_mel(waveforms, lengths)[0])  # [B, T, width]
        yield "z", x
        if request.mask:
            x = request.mask.zero(x)
        for number, block in enumerate(self.blocks):
            x = x + block(x)[0]  # padding comes last, so it never reaches a real frame
            yield f"block.{number}", x
        yield "c", x
