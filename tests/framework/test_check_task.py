"""The public conformance suite finds each kind of mistake."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import w2v
from tests.helpers import make_task
from w2v.models import Wav2Vec
from w2v.tasks.wav2vec import Wav2VecTask, Wav2VecTaskConfig


class Miscounts(Wav2VecTask):
    def admit(self, utterance, samples):
        return super().admit(utterance, samples + 160)


class ReadsIds(Wav2VecTask):
    def admit(self, utterance, samples):
        return super().admit(utterance, samples) if utterance.id else w2v.Reject("no id: none")


class Averages(Wav2VecTask):
    def forward(self, batch, update):
        loss = super().forward(batch, update)
        return w2v.Loss(loss.sum / loss.count, loss.count)


class NeedsRows(Wav2VecTask):
    def forward(self, batch, update):
        assert batch.extras["negatives"].ndim == 3
        return super().forward(batch, update)


class Remembers(Wav2VecTask):
    def forward(self, batch, update):
        self.step_bias.data += 1
        return super().forward(batch, update)


class SeesPadding(Wav2VecTask):
    def forward(self, batch, update):
        loss = super().forward(batch, update)
        loss.sum = loss.sum * (1 + batch.waveforms.square().sum())
        return loss


class Couples(Wav2VecTask):
    def forward(self, batch, update):
        loss = super().forward(batch, update)
        loss.sum = loss.sum * loss.count
        return loss


class DrawsGlobally(Wav2VecTask):
    def prepare(self, utterance, audio, rng):
        return super().prepare(utterance, audio, np.random.default_rng())


class NamesNoLoss(Wav2VecTask):
    def summarise(self, sums):
        return {"cost": sums["sum"]}


class MovesItsTeacherEarly(Wav2VecTask):
    def __init__(self, config, model):
        super().__init__(config, model)
        self.teacher = copy.deepcopy(self.step_weight).requires_grad_(False)

    def forward(self, batch, update):
        self.teacher.lerp_(self.step_weight.detach(), 0.1)
        return super().forward(batch, update)


class CannotUpdate(Wav2VecTask):
    def after_update(self, update):
        self.teacher.zero_()


class LooksAhead(Wav2VecTask):
    def __init__(self, config, model):
        super().__init__(config, model)
        model.__class__ = Centred


class Centred(Wav2Vec):
    def encode(self, waveforms, lengths, request):
        for name, x in super().encode(waveforms, lengths, request):
            x = self.layer_geometry(name).lengths(lengths).zero_padding(x)
            yield name, x + F.pad(x, (0, 0, 0, 3))[:, 3:]


class MasksInVain(Wav2VecTask):
    def __init__(self, config, model):
        super().__init__(config, model)
        model.register_forward_pre_hook(lambda _, arguments: arguments[:2])  # drops a mask

    def forward(self, batch, update):
        self.model(batch.waveforms, batch.lengths, mask=torch.zeros(1, 1, dtype=torch.bool))
        return super().forward(batch, update)


@pytest.mark.parametrize(
    ("task", "message"),
    [
        (Miscounts, "Rule 1.*admit gives"),
        (ReadsIds, "Rule 1.*admits_by_length"),
        (Averages, "Rule 2.*the sum is nan"),
        (NeedsRows, "Rule 2.*dummy_batch"),
        (Remembers, "Rule 2.*step_bias changes"),
        (MovesItsTeacherEarly, "Rule 2.*teacher changes"),
        (CannotUpdate, "after_update raises"),
        (LooksAhead, "causal = False"),
        (MasksInVain, "mask that encode ignores"),
        (SeesPadding, "Rule 3.*junk in the padding"),
        (Couples, "Rule 3.*couples_utterances"),
        (DrawsGlobally, "Rule 4"),
        (NamesNoLoss, "named loss"),
    ],
)
def test_a_broken_task_is_told_its_rule(task, message):
    with pytest.raises(AssertionError, match=message):
        w2v.testing.check_task(task(Wav2VecTaskConfig(), make_task().model))


def test_an_encoder_that_sees_its_padding_is_found_and_the_task_is_left_alone():
    task = make_task()
    before = task.step_weight.clone()
    w2v.testing.check_task(task)
    assert task.training and task.step_weight.grad is None and torch.equal(task.step_weight, before)
    task.model.aggregator.register_forward_hook(lambda _, __, c: c - c.mean(1, keepdim=True))
    with pytest.raises(AssertionError, match=r"Rule 3.*layer c"):
        w2v.testing.check_task(task)


def test_by_default_scalar_metrics_are_logged_for_each_term():
    sums = {"sum": np.array(6.0), "count": np.array(4), "hits": np.array(1), "codes": np.ones(3)}
    assert w2v.Task.summarise(make_task(), sums) == {"loss": 1.5, "hits": 0.25}
