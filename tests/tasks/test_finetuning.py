"""The CTC and LF-MMI criteria, and their heads."""

import pytest
import torch
import torch.nn.functional as F

from tests.helpers import TEXT, assert_near, batch_for, examples_for, gradients, make_task
from w2v.data.batch import collate
from w2v.data.utterance import Accept, Utterance
from w2v.evaluation.ctc_probe import probe_losses
from w2v.models.heads import Head, HeadConfig
from w2v.models.lora import merge_adapters
from w2v.models.recogniser import Recogniser
from w2v.recipes.layer_search import best_layers
from w2v.tasks.asr.recognition import FinetuningTask
from w2v.training.best import Ranking
from w2v.training.evaluators import Evaluation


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
    cut.extras["time_mask0"] = cut.extras["time_mask0"][:4]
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


def test_the_search_finds_the_layers_that_hold_the_letters():
    torch.manual_seed(0)
    sounds = torch.randn(4, 12)
    clarity = torch.tensor([0, 0.1, 1.5, 1, 0.2])[:, None, None]
    sample = []
    for _ in range(12):
        letters = torch.randint(1, 4, (20,))
        frames = torch.stack([letters, letters, 0 * letters], 1).flatten()
        text = "".join(" abc"[letter] for letter in letters)
        sample.append((clarity * sounds[frames] + torch.randn(5, 60, 12), text))
    assert best_layers(probe_losses(sample)) == [2, 3]


def test_merged_adapters_compute_what_attached_ones_did():
    task = make_task({"name": "ctc", "lora_rank": 2, "unfreeze_after": 0}, "w2v_bert").eval()
    plain = make_task({"name": "ctc"}, "w2v_bert").eval()
    batch = batch_for(task, [4000])
    before = task(batch, 1).sum
    for weight in task.adapters.parameters():
        weight.detach().normal_(std=0.3)
    plain.load_state_dict(merge_adapters(task.state_dict()))
    assert_near(plain(batch, 1).sum, task(batch, 1).sum)
    assert (task(batch, 1).sum - before).abs() > 1e-2


@pytest.mark.parametrize("setting", ["mask_prob", "mask_channel_prob", "layerdrop"])
def test_the_encoders_masks_act_in_training_alone(setting):
    quiet = {"name": "ctc", "time_mask_share": 0, "channel_mask_share": 0, "unfreeze_after": 0}
    quiet |= {"mask_length": 2, "mask_channel_length": 2}
    plain, masked = (make_task(quiet | more, "wav2vec2") for more in ({}, {setting: 0.9}))

    def loss(task):
        return task(batch_for(task, [8000]), 1).sum

    assert (loss(masked) - loss(plain)).abs() > 1e-3
    assert torch.equal(loss(masked.eval()), loss(plain.eval()))


@pytest.mark.parametrize(
    ("valid_loss", "valid_wer", "alarms"),
    [(0.9, 20, set()), (1.5, 25, set()), (1.5, 35, {"overfitting"}), (1, 45, {"worse_than_start"})],
)
def test_alarms_from_the_trend_of_validations(valid_loss, valid_wer, alarms):
    keys = "update", "loss", "valid_loss", "valid_wer"
    rows = [(0, None, 2, 40), (10, 1, 1, 30), (20, 0.2, valid_loss, valid_wer)]
    assert not FinetuningTask.trends([dict(zip(keys, row, strict=True)) for row in rows])[
        "overfitting"
    ]
    rows.append((30, *rows[-1][1:]))
    trends = FinetuningTask.trends([dict(zip(keys, row, strict=True)) for row in rows])
    assert {name for name, holds in trends.items() if holds} == alarms


def test_consistency_adds_the_two_views_divergence():
    settings = {"name": "ctc", "onorm": "none", "time_mask_share": 0.4}
    task = make_task(settings | {"head": {"layers": []}, "consistency": 2.0}, "log_mel").train()
    batch = batch_for(task, [4000])
    (first, a), (second, b) = task.run_views(batch, 1)
    a, b = (torch.distributions.Categorical(logits=x) for x in (a, b))
    kl = torch.distributions.kl_divergence
    apart = (kl(a, b) + kl(b, a)).sum()
    assert apart > 0.01
    assert_near(task(batch, 1).sum, (first.sum + second.sum) / 2 + apart)


@pytest.mark.parametrize(("samples", "texts"), [(4000, ["too|on", "too|on|"]), (961, ["too|on"])])
def test_a_kept_head_may_end_on_a_separator(samples, texts):
    task = make_task({"name": "ctc", "onorm": "none"}, "log_mel").eval()
    task.inherited = task.vocabulary
    loss, logits = task.run_views(batch_for(task, [samples]), 1)[0]
    scores = logits[0].log_softmax(1)
    rows = (torch.tensor([task.tokens.names.index(letter) for letter in text]) for text in texts)
    each = [F.ctc_loss(scores, r, [len(scores)], [len(r)], task.tokens.blank, "sum") for r in rows]
    assert_near(loss.sum, -(-torch.stack(each)).logsumexp(0))
    assert all(gradient.isfinite().all() for gradient in gradients(task, loss.sum))


def test_a_run_that_still_gives_blanks_goes_on_while_its_loss_falls():
    task = make_task({"name": "ctc"}, "log_mel")
    ranking = Ranking()
    ranking.add(
        task, 1, Evaluation({"loss": 8.0, "wer": 96.0, "cer": 85.0}), 1, 100
    )  # letters at random
    for update, loss in enumerate([6.0, 5.0, 4.9, 4.95], 2):
        ranking.add(task, update, Evaluation({"loss": loss, "wer": 100.0, "cer": 100.0}), 1, 100)
    assert ranking.stale == 1
    ranking.add(task, 6, Evaluation({"loss": 3.0, "wer": 70.0, "cer": 30.0}), 1, 100)
    ranking.add(task, 7, Evaluation({"loss": 2.0, "wer": 80.0, "cer": 40.0}), 1, 100)
    assert ranking.stale == 1
