import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.helpers import (
    assert_near,
    assert_same_run,
    batch_for,
    examples_for,
    make_task,
    rows_of,
    run,
    smallest,
    speech,
    write_audio,
)
from w2v.data.audio.resample import resample
from w2v.tasks import MaskedContrastiveTask
from w2v.tasks.masks import block_mask

TASK = {"name": "masked_contrastive", "span_size": 4, "num_negatives": 12}
both_encoders = pytest.mark.parametrize("encoder", ["conformer", "wav2vec2"])


@settings(derandomize=True, deadline=None, database=None)
@given(st.integers(0, 90), st.floats(0, 1), st.integers(1, 20), st.booleans())
def test_a_mask_hides_whole_blocks_but_for_its_last(length, share, size, aligned):
    hidden = int(share * length)
    mask = block_mask(np.random.default_rng(length), length, hidden, size, aligned)
    assert (len(mask), mask.sum()) == (length, hidden)
    edges = np.flatnonzero(np.diff(mask, prepend=False, append=False))
    starts, ends = edges[::2], edges[1::2]
    if aligned:
        assert not (starts % size).any() and (ends[ends < length] % size > 0).sum() <= 1
    else:
        assert (ends - starts < size).sum() <= 1


@both_encoders
def test_negatives_are_other_masked_steps_and_repeat_only_when_they_must(encoder):
    for example in examples_for(make_task(TASK, encoder), [2000, 6000, 40000]):
        negatives, masked = example.extras["negatives"], example.extras["mask"].sum()
        assert negatives.shape == (masked, 12)
        assert 0 <= negatives.min() <= negatives.max() < masked
        assert (negatives != np.arange(masked)[:, None]).all()
        assert all(len(set(row)) == 12 for row in negatives) == (masked > 12)


@both_encoders
def test_the_context_sees_nothing_of_a_masked_step(encoder):
    task = make_task(TASK, encoder, vq_type="none")
    batch, seen = batch_for(task, [16000]), []
    inputs, lengths = task.model.front_end(batch.waveforms, batch.lengths)
    hidden = batch.extras["mask"].repeat_interleave(task.model.inputs_per_step, 1)[..., None]
    task.predictor.register_forward_pre_hook(lambda _, given: seen.append(given[0]))
    for changed in (inputs, inputs + hidden, inputs + ~hidden):
        task.model.front_end = lambda *_, changed=changed: (changed, lengths)
        task(batch, 1)
    assert torch.equal(seen[0], seen[1]) and not torch.allclose(seen[0], seen[2])


def test_the_feature_penalty_is_the_front_ends_mean_square_for_each_masked_step():
    plain, penalised = (
        make_task(TASK | {"feature_penalty": weight}, "wav2vec2").eval() for weight in (0, 10)
    )
    batch = batch_for(plain, [9000])
    convolved, _ = plain.model.front_end(batch.waveforms, batch.lengths)
    loss = plain(batch, 1)
    assert_near(penalised(batch, 1).sum - loss.sum, 10 * convolved.square().mean() * loss.count)


def test_dropout_features_reaches_the_targets_alone_and_only_in_training():
    task = make_task(TASK | {"dropout_features": 0.25}, "wav2vec2")
    batch, targets, contexts = batch_for(task, [32000]), [], []
    task.quantizer.register_forward_pre_hook(lambda _, given: targets.append(given[0]))
    task.predictor.register_forward_pre_hook(lambda _, given: contexts.append(given[0]))
    for is_training in (True, False):
        task.train(is_training)(batch, 1)
    dropped, whole = targets
    assert whole.all() and 0.2 < (dropped == 0).float().mean() < 0.3
    assert_near(dropped, whole * (dropped != 0) / 0.75)
    assert_near(*contexts)


@pytest.mark.parametrize("objective", ["masked_contrastive", "hubert", "best_rq"])
def test_layerdrop_skips_its_share_of_blocks_by_the_seed_and_only_in_training(objective):
    task = make_task({"name": objective, "layerdrop": 0.25}, "wav2vec2", layers=8)
    batch, ran = batch_for(task, [2000]), []
    for number, block in enumerate(task.model.blocks):
        block.register_forward_hook(lambda *_, number=number: ran.append(number))

    def blocks_run(seed):
        ran.clear()
        torch.manual_seed(seed)
        task(batch, 1)
        return tuple(ran)

    draws = [blocks_run(seed) for seed in range(25)]
    assert 0.65 < sum(map(len, draws)) / (25 * 8) < 0.85
    assert len(set(draws)) > 10 and blocks_run(3) == draws[3]
    task.eval()
    assert all(len(blocks_run(seed)) == 8 for seed in range(5))


@both_encoders
def test_features_are_the_same_alone_and_in_a_batch(encoder):
    task = make_task(TASK, encoder).eval()
    batch = batch_for(task, [16001, 900, 5555])
    together = task.model(batch.waveforms, batch.lengths)
    for row, example in enumerate(batch.examples):
        alone = task.model(torch.from_numpy(example.audio)[None]).c[0]
        assert len(alone) == together.lengths[row] == task.model.geometry.frames(len(example.audio))
        assert_near(together.c[row, : len(alone)], alone)
        assert not together.c[row, len(alone) :].any()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["model=conformer_tiny", "task.patch_size=18"], "Use 16 or 20"),
        (["model=conformer_tiny", "model.subsampling=8"], "Use 8 or 16"),
        (["model=conformer_tiny", "task.combine_time_steps=2"], "Use 4, or leave it out"),
        (["model=conformer_tiny", "model.subsampling=3"], "use 2, 4 or 8"),
        (["model=conformer_tiny", "model.heads=5"], "as [1, 2, 4, 8, 16, 32] do"),
        (["model=wav2vec2_tiny", "task=wav2vec"], "cannot train a wav2vec2 model"),
        (["task=masked_contrastive"], "cannot train a wav2vec model"),
        (["task=ctc"], "w2v finetune"),
    ],
)
def test_settings_that_cannot_work_together_are_refused(w2v, corpus, arguments, message, tmp_path):
    assert message in w2v.refuses("train", f"data={corpus}", "run_dir=run", *arguments)
    assert not (tmp_path / "run").exists()


@both_encoders
def test_nemos_failing_case_on_two_ranks_in_fp16(encoder, tmp_path):
    """One batch of 8 from 1 to 20 s, with near-silence and 8 kHz audio among them."""
    for number, seconds in enumerate([1, 15, 20, 2, 7, 11]):
        write_audio(tmp_path / f"audio/{number}.wav", speech(16000 * seconds, number))
    write_audio(tmp_path / "audio/quiet.wav", 1e-7 * speech(48000), subtype="FLOAT")
    write_audio(tmp_path / "audio/narrow.wav", resample(speech(80000), 16000, 8000), 8000)
    arguments = "data=audio valid=audio run_dir=run loader.crop_seconds=20 trainer.devices=2"
    arguments += " allow_overlap=true"  # validation meets the same batch
    arguments += " trainer.batch_seconds=160 trainer.precision=fp16 trainer.max_updates=3"
    arguments += " task.masking=patch task.patch_size=16 task.num_negatives=12"
    arguments += " model.vq_type=gumbel model.layers=1 trainer.loss_scale=64 task.layerdrop=0.5"
    out = run("train", *smallest(encoder), *arguments.split(), cwd=tmp_path).stdout
    assert "training on 8 utterances" in out and "1 update per epoch" in out
    rows = rows_of(tmp_path / "run")
    assert [0 < row["loss"] < 20 and row["grad_norm"] > 0 for row in rows] == [True] * 3
    assert rows[-1]["skipped_updates"] == rows[-1]["rejected_files"] == 0


def test_a_resumed_run_makes_the_same_draws_of_its_regularisers(w2v, corpus, tmp_path):
    train = ["train", f"data={corpus}", *smallest("wav2vec2"), "task=wav2vec2_base"]
    train += ["task.layerdrop=0.5", "optim.decay_updates=4", "trainer.micro_batch_seconds=1"]
    for run_dir, updates in (("whole", 4), ("parts", 2), ("parts", 4)):
        w2v(*train, f"run_dir={run_dir}", f"trainer.max_updates={updates}")
    assert_same_run(tmp_path / "whole", tmp_path / "parts")


def test_a_codebook_that_collapses_raises_the_alarm(w2v, corpus, monkeypatch):
    def favour_one_code(task, update):
        task.quantizer.logits.bias.detach()[::6] = 1000

    monkeypatch.setattr(MaskedContrastiveTask, "after_update", favour_one_code)
    arguments = f"data={corpus}", "trainer.max_updates=110", "loader.crop_seconds=0.3"
    assert MaskedContrastiveTask.alarms["collapse"].advice in w2v.refuses(
        "train", *smallest("wav2vec2"), *arguments, "model.layers=1"
    )


@both_encoders
def test_every_command_takes_the_run(encoder, w2v, spoken, tmp_path):
    data = f"data={spoken}"
    short = "trainer.max_updates=2"
    w2v("train", data, "run_dir=run", *smallest(encoder), short)
    out = w2v("train", data, "run_dir=more", "init_from=run", "trainer.batch_seconds=2", short)
    assert "Starting from the encoder and heads in run" in out
    w2v("extract", "checkpoint=run", data, "out=features", "layer=block.0", "log_mel=true")
    assert np.load("features/s00.npy").shape[1] == 16 + 80
    labels = spoken.read_text().replace("text", "label").replace("\ns", f"\n{spoken.parent}/s")
    header, *rows = labels.splitlines(keepends=True)
    (tmp_path / "train.tsv").write_text(header + "".join(rows[:3]))
    (tmp_path / "test.tsv").write_text(header + "".join(rows[9:12]))
    assert "random weights" in w2v("probe", "checkpoint=run", "train=train.tsv", "test=test.tsv")
    basic = "recipe=basic", "task.unfreeze_after=1"
    w2v("finetune", "checkpoint=run", data, "run_dir=asr", *basic, short)
    assert "\nWER " in w2v.shown("transcribe", "checkpoint=asr", data)
    w2v("report", "run_dir=[run,asr]", "out=report.html")
    assert "Word error rate" in (tmp_path / "report.html").read_text()
