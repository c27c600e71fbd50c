"""Autoregressive predictive coding: from c, predict the log-mel frame that is some way ahead."""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import nn

import w2v


@dataclass
class PredictiveConfig:
    ahead: int = w2v.setting(5, "frames between c and the frame that it predicts")
    bins: int = w2v.setting(40, "log-mel bins to predict")


class PredictiveTask(w2v.Task):
    def __init__(self, config, model):
        super().__init__()
        self.config = config
        self.model = model
        self.log_mel = w2v.LogMel(model.geometry, config.bins)
        self.predict = nn.Linear(model.layer_widths()["c"], config.bins)

    def admit(self, utterance, samples):
        geometry, ahead = self.model.geometry, self.config.ahead
        terms = geometry.frames(samples) - ahead
        if terms > 0:
            return w2v.Accept(terms)
        return w2v.Reject(f"too short: {samples} samples, of {geometry.samples(ahead + 1)} needed")

    def forward(self, batch, update):
        ahead = self.config.ahead
        out = self.model(batch.waveforms, batch.lengths)
        future, _ = self.log_mel(batch.waveforms, batch.lengths)  # [B, T, bins]
        future = F.layer_norm(future, future.shape[2:])[:, ahead:]
        predicted = self.predict(out.c[:, :-ahead]).float()
        errors = (predicted - future).abs().mean(2, keepdim=True)  # [B, T - ahead, 1]
        real = out.frames.mask(out.c.shape[1])[:, ahead:]
        return w2v.Loss(errors.where(real, 0.0).sum(), real.sum())
