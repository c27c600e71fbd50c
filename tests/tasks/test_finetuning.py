"""The CTC and LF-MMI criteria, and their heads."""

import pytest
import torch
import torch.nn.functional as F

from tests.helpers import TEXT, assert_near, batch_for, examples_for, gradients, make_task
from w2v.data.batch import collate
from w2v.data.utterance import Accept, Utterance
from w2v.models.asr.heads import Head, HeadConfig
from w2v.models.asr.recogniser import Recogniser


@pytest.mark.parametrize(
    ("settings", "divisor"),
    [
        ({"onorm": "none"}, 1),
        ({}, 6),
        ({"onorm": "input"}, 25),
        ({"onorm": "input", "sqnorm": True}, 5),
    ],
)
def test_wav2letters_loss_normalisations(settings, divisor):
    task = make_task({"name": "ctc"} | settings, "log_mel").eval()
    batch = batch_for(task, [4000])
    logits = Recogniser(task.model, task.readout, {"name": "ctc"}, {}).layer(
        "logits", batch.waveforms
    )[0]
    labels = torch.tensor([[task.tokens.names.index(letter) for letter in "too|on"]])
    scores = logits.log_softmax(2).transpose(0, 1)
    assert_near(
        task(batch, 1).sum * divisor,
        F.ctc_loss(scores, labels, [25], [6], task.tokens.blank, "sum"),
    )


@pytest.mark.parametrize(("name", "frames"), [("ctc", 7), ("lfmmi", 5)])
def test_the_fewest_frames_follow_from_the_transcript(name, frames):
    task, utterance = make_task({"name": name}, "log_mel"), Utterance("u", "", TEXT)
    needed = 160 * (frames - 1) + 1
    assert isinstance(task.admit(utterance, needed), Accept)
    assert task.admit(utterance, needed - 1).reason.endswith(f"its transcript needs {needed}")
    assert task(batch_for(task, [needed]), 1).sum.isfinite()


def test_an_utterance_without_a_path_leaves_numerator_and_denominator_together():
    task = make_task({"name": "lfmmi"}, "log_mel").eval()
    whole, cut = examples_for(task, [4000, 4000])
    cut.audio = cut.audio[:500]
    cut.extras["time_mask"] = cut.extras["time_mask"][:4]
    both, alone = task(collate([whole, cut]), 1), task(collate([whole]), 1)
    assert both.count == alone.count == 25
    assert alone.metrics["mmi"] > 0
    for ours, theirs in zip(gradients(task, both.sum), gradients(task, alone.sum), strict=True):
        assert_near(ours, theirs)


def test_the_regularisers_add_to_the_loss():
    plain, full = (
        make_task({"name": "lfmmi", "l2": l2, "xent": xent}, "log_mel").eval()
        for l2, xent in ((0, 0), (2.0, 0.5))
    )
    batch = batch_for(plain, [4000])
    logits = Recogniser(full.model, full.readout, {"name": "lfmmi"}, {}).layer(
        "logits", batch.waveforms
    )[0]
    loss = full(batch, 1)
    assert_near(loss.sum, plain(batch, 1).sum + logits.square().sum() + 0.5 * loss.metrics["xent"])
    assert_near(loss.metrics["xent"] / 25, torch.tensor(full.units.pdf_count).log(), 0.1)


def test_the_orthonormal_constraint_converges():
    head = Head(HeadConfig([[16, 3]], frame_ms=10, bottleneck=6), 16, 10, 2)
    matrix = head.layers[0].conv.weight.detach().normal_(std=3).flatten(1)
    for _ in range(12):
        head.keep_orthonormal()
    gram = matrix @ matrix.T
    assert_near(gram / gram[0, 0], torch.eye(6))
