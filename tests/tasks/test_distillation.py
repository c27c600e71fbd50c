"""The averaged teacher, DinoSR against plain loops, and what both objectives promise."""

import math
import shutil
import sys
from unittest import mock

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from tests.helpers import (
    MICRO,
    REPO,
    SMALLEST,
    assert_near,
    assert_same_run,
    batch_for,
    checkpoint_of,
    examples_for,
    gradients,
    make_task,
    rows_of,
    run,
    smallest,
    speech,
)
from tests.tasks.test_conformance import CASES, DATA2VEC2, DINOSR, SMALL_DINOSR
from w2v.api import resolve
from w2v.checkpoints.pretrained import Pretrained
from w2v.commands.doctor.trial import training_flops
from w2v.data.batch import collate
from w2v.errors import W2VError
from w2v.models.log_mel import EVERY_10_MS, LogMel
from w2v.ops.backend import use_backend
from w2v.ops.cpu.dropout_attention import DropoutAttention
from w2v.registry import TASKS
from w2v.tasks.base import call_after_update, summary_of
from w2v.tasks.masks import frequency_warp
from w2v.tasks.teacher import Teacher, TeacherConfig
from w2v.testing import check_task
from w2v.training.alarms import Health
from w2v.training.step import to_host

BOTH = pytest.mark.parametrize("name", ["dinosr", "data2vec2"])


def with_a_distant_teacher(task):
    """As in a run: the two differ, except in the front end."""
    with torch.no_grad():
        for weight in task.model.parameters():
            weight.add_(0.05 * torch.randn_like(weight))
    task.teacher.follow(task.model, 0)
    return task


def decays(preset, *updates):
    settings = resolve("train", {"model": preset, "data": "audio"}).values
    config = TeacherConfig(**settings["task"]["teacher"])
    return [config.decay_at(update / settings["trainer"]["max_updates"]) for update in updates]


def test_the_presets_have_their_papers_schedules():
    def near(values):
        return pytest.approx(values, abs=1e-12)

    assert decays("dinosr_base", 0, 15_000, 199_999, 200_000) == near([0.999, 0.99945, 0.9999, 1])
    assert decays("spidr_base", 0, 20_000) == near([0.999, 1 - 0.001 / math.e])
    assert decays("data2vec2_base", 0, 75_000, 400_000) == near([0.999, 0.99999, 0.99999])
    assert decays("data2vec2_large", 0, 150_000, 300_000) == near([0.9997, 0.99985, 1])


def test_the_teacher_averages_the_blocks_and_copies_the_front_end_and_dinosrs_positions():
    task = with_a_distant_teacher(CASES["dinosr"]())
    before = {name: x.clone() for name, x in task.teacher.model.state_dict().items()}
    task.teacher.follow(task.model, 0.075)
    for name, student in task.model.state_dict().items():
        is_copied = name.startswith(("convs", "input_norm", "projection", "positions"))
        wanted = student if is_copied else 0.9999 * before[name] + 0.0001 * student
        assert_near(task.teacher.model.state_dict()[name], wanted, 1e-6)
    assert not any(part.training for part in task.train().teacher.modules())


@pytest.mark.parametrize("name", ["dinosr", "dinosr small", "data2vec2"])
def test_the_teacher_hears_clean_audio_and_shares_the_front_end_when_it_can(name):
    task = with_a_distant_teacher(CASES[name]())
    passes = []
    for model in (task.model, task.teacher.model):
        first = model.log_mel if name == "dinosr small" else model.convs[0]
        first.register_forward_hook(lambda *_: passes.append(1))
    (example,) = examples_for(task, [9000])

    def targets():
        metrics = task(collate([example]), 1).metrics
        return metrics["target_moments" if name == "data2vec2" else "code_sums"]

    of_clean_audio = targets()
    assert len(passes) == 1
    example.clean = example.audio
    example.audio = speech(9000, 5)
    assert_near(targets(), of_clean_audio, 1e-5)
    assert len(passes) == 3


@BOTH
def test_a_checkpoint_without_a_teacher_gives_a_copy_of_its_encoder(name, capsys):
    task = with_a_distant_teacher(CASES[name]())
    assert Pretrained(task.model).give_heads_to(task) == []
    torch.testing.assert_close(task.teacher.model.state_dict(), task.model.state_dict())
    copied, random = capsys.readouterr().out.splitlines()
    assert "teacher" in copied and "teacher" not in random


def test_a_plug_ins_tied_weight_is_averaged_once():
    student = make_task({"name": "hubert"}, "convnet").model
    student.blocks[1].norm.bias = student.blocks[0].norm.bias
    teacher = Teacher(student, TeacherConfig(decay=0.75))
    before = student.blocks[0].norm.bias.detach().clone()
    student.blocks[0].norm.bias.detach().add_(1)
    teacher.follow(student, 0)
    assert_near(teacher.model.blocks[1].norm.bias, before + 0.25)


@BOTH
def test_recomputing_the_blocks_changes_no_gradient(name):
    task = CASES[name]()
    batch = batch_for(task, [9000, 4000])
    stored = gradients(task, task(batch, 1).sum)
    task.model.recompute = True
    torch.testing.assert_close(gradients(task, task(batch, 1).sum), stored)


def test_data2vec2s_long_rows_get_the_plain_gradients():
    task = CASES["data2vec2"]()
    task.model.config.dropout_attention = 1e-9  # which takes the CPU's kernel, and drops nothing
    for block in task.model.blocks:
        block.attention.dropout = 1e-9
    batch = batch_for(task, [task.model.geometry.samples(n) for n in (530, 40)])
    with mock.patch.object(DropoutAttention, "apply", wraps=DropoutAttention.apply) as kernel:
        fast = gradients(task, task(batch, 1).sum)
    assert kernel.call_count == len(task.model.blocks)
    with use_backend("auto", ["attention"]):
        plain = gradients(task, task(batch, 1).sum)
    torch.testing.assert_close(fast, plain, rtol=1e-3, atol=1e-3)


def test_data2vec2s_blocks_never_run_on_hidden_or_padded_frames():
    task = CASES["data2vec2"]()
    frames = []
    for model in (task.model, task.teacher.model):
        layer = model.blocks[1].feed_forward
        layer.register_forward_hook(lambda _, __, out: frames.append(out.shape[:-1].numel()))
    examples = examples_for(task, [task.model.geometry.samples(n) for n in (41, 20, 20, 9)] * 5)
    task(collate(examples[:17], standard_up_to=20_000), 1)
    assert frames == [3 * (4 * (21 + 10 + 10 + 5) + 21), 4 * (41 + 20 + 20 + 9) + 41]


def test_data2vec2s_masks_are_exact_mostly_in_spans_and_all_different():
    task = make_task(DATA2VEC2 | {"masks": 8}, "data2vec2")
    masks = task.draw_extras(np.random.default_rng(0), 999)["mask"].T
    assert (masks.sum(1) == 499).all()
    assert len(np.unique(masks, axis=0)) == 8
    # Random frames would have a hidden neighbour half of the time.
    assert 0.7 < (masks[:, 1:] & masks[:, :-1]).sum() / masks.sum() < 0.85


def feed_forward_outputs(model, audio, mask=None):
    outputs = []
    hooks = [
        block.feed_forward.register_forward_hook(lambda _, __, out: outputs.append(out[0]))
        for block in model.blocks
    ]
    c = model(torch.from_numpy(audio)[None], mask=mask).c[0]
    for hook in hooks:
        hook.remove()
    return outputs[-2:], c


def dinosr_by_loops(task, examples):
    """The summed loss, and the codebooks' sums and counts after one update."""
    sums = task.codebooks.sums.clone()
    counts = task.codebooks.counts.clone()
    assigned = {}
    total = 0
    for example in examples:
        mask = torch.from_numpy(example.extras["mask"])
        targets, _ = feed_forward_outputs(task.teacher.model, example.audio)
        branches, c = feed_forward_outputs(task.model, example.audio, mask[None])
        for book, target in enumerate(targets):
            target = (target - target.mean(0)) / (target.var(0, correction=0) + 1e-5).sqrt()
            read = c if task.config.heads_read == "last" else branches[book]
            for frame in mask.nonzero()[:, 0]:
                distances = [(target[frame] - code).norm() for code in sums[book] / counts[book]]
                code = int(np.argmin(distances))
                assigned.setdefault((book, code), []).append(target[frame])
                total -= task.codebooks.heads[book](read[frame]).log_softmax(0)[code] / len(targets)
    for place, frames in assigned.items():
        sums[place] = 0.9 * sums[place] + 0.1 * sum(frames)
        counts[place] = 0.9 * counts[place] + 0.1 * len(frames)
    assert 4 < len(assigned) < counts.numel()
    return total, sums, counts


@pytest.mark.parametrize("heads_read", ["last", "same"])
def test_dinosrs_loss_gradients_and_codebooks_equal_plain_loops(heads_read):
    settings = DINOSR | {"heads_read": heads_read, "codebook_size": 32}
    task = with_a_distant_teacher(make_task(settings, "data2vec", layers=3))
    examples = examples_for(task, [9000, 5000, 2000])
    for update in (1, 2):  # the second has counts other than 1
        total, sums, counts = dinosr_by_loops(task, examples)
        loss = task(collate(examples), update)
        assert_near(loss.sum, total)
        ours, theirs = (
            torch.cat([x.flatten() for x in gradients(task, y)]) for y in (loss.sum, total)
        )
        assert_near(ours, theirs)
        call_after_update(task, update, to_host(loss.totals()))
        assert_near(task.codebooks.sums, sums)
        assert_near(task.codebooks.counts, counts)


@pytest.mark.parametrize("restarts", [False, True])
def test_codes_that_are_far_away_come_into_use_only_with_restarts(restarts):
    task = make_task(SMALL_DINOSR | {"restart_codes": restarts, "codebook_size": 16}, "convnet")
    task.codebooks.sums[:, 2:] = 3 * task.codebooks.counts[:, 2:]
    batch = batch_for(task, [32_000, 30_000])
    with torch.no_grad():
        for update in range(1, 16):
            sums = to_host(task(batch, update).totals())
            task.codebooks.follow(sums)
    used = (sums["code_counts"] > 0).sum(1)
    assert (used >= 14).all() if restarts else (used == 2).all()


def test_whitened_codes_are_nearest_by_mahalanobis_distance():
    codebooks = make_task(DINOSR | {"whiten_above": 0.01}, "data2vec").codebooks
    codebooks.counts.uniform_(1, 5)
    frames = torch.randn(2, 50, 16)
    nearest = codebooks.nearest(frames)
    for book, (sums, counts) in enumerate(zip(codebooks.sums, codebooks.counts, strict=True)):
        codes = sums / counts
        covariance = sum(n * code.outer(code) for code, n in zip(codes, counts, strict=True))
        metric = (covariance / counts.sum() + 0.16 * torch.eye(16)).inverse()
        apart = frames[book, :, None] - codes
        assert torch.equal(nearest[book], (apart @ metric * apart).sum(2).argmin(1))
        assert not torch.equal(nearest[book], apart.norm(dim=2).argmin(1))


@pytest.mark.parametrize("hertz", [600, 1500, 4000])
def test_a_warp_moves_a_tone_as_scaling_its_frequency_would(hertz):
    def centre(hertz, warp=None):
        tone = torch.sin(2 * math.pi * hertz / 16_000 * torch.arange(1600))
        energies = LogMel(EVERY_10_MS, 40).of(tone)[5].exp().numpy()
        return np.average(np.arange(40), weights=energies if warp is None else energies @ warp)

    rise = np.random.default_rng(4).uniform(-0.15, 0.15)
    warp = frequency_warp(np.random.default_rng(4), 40, 0.15)
    assert abs(centre(hertz, warp) - centre(hertz)) > 0.8
    assert centre(hertz, warp) == pytest.approx(centre(hertz / (1 + rise)), abs=0.3)


def test_only_the_student_hears_the_warp():
    task = CASES["dinosr small"]()
    batch = batch_for(task, [9000])
    warped = task(batch, 1)
    del batch.extras["bin_mixing"]
    plain = task(batch, 1)
    assert torch.equal(warped.metrics["code_sums"], plain.metrics["code_sums"])
    assert warped.sum != plain.sum


def test_a_shallow_teacher_gives_targets_from_its_own_last_blocks():
    task = make_task(SMALL_DINOSR | {"teacher_blocks": 3}, "convnet", layers=5)
    assert task.target_layers == ["block.1", "block.2"]


def test_dinosr_freezes_its_front_end_half_way():
    task = CASES["dinosr"]()
    task.last_update = 100
    learning = [
        {
            x
            for group, weights in task.parameter_groups().items()
            if task.group_rate(group, update)
            for x in weights
        }
        for update in (50, 51)
    ]
    frozen = {
        name.split(".")[1] for name, x in task.named_parameters() if x in learning[0] - learning[1]
    }
    assert frozen == {"convs", "input_norm", "projection"}


@pytest.mark.parametrize("name", ["dinosr", "dinosr small", "data2vec2"])
def test_a_collapsed_teacher_raises_the_alarm(name):
    task = CASES[name]()
    batch = batch_for(task, [32_000])

    def alarms():
        values = summary_of(task, to_host(task(batch, 1).totals())) | {"data_wait_share": 0}
        health = Health(type(task), patience=1000)
        return [health.observe(values | {"update": update}) for update in (100, 200)][-1]

    assert alarms() == []
    for weight in task.teacher.model.parameters():
        weight.zero_()
    assert alarms() == ["collapse"]


@pytest.mark.parametrize(
    ("settings", "encoder", "message"),
    [
        (DINOSR | {"target_blocks": 3}, "data2vec", "more than the 2 blocks"),
        (DINOSR, "conformer", "task.targets=block"),
        (DINOSR | {"heads_read": "same", "layerdrop": 0.1}, "data2vec", "task.layerdrop=0"),
        (DINOSR | {"teacher": {"decay": 1.5}}, "data2vec", "at most 1"),
        (SMALL_DINOSR, "data2vec", "task.frequency_warp=0"),
        (DATA2VEC2, "data2vec", "model=data2vec2_base"),
        (DATA2VEC2 | {"decoder_groups": 3}, "data2vec2", "must divide"),
    ],
)
def test_settings_that_do_not_fit_are_refused(settings, encoder, message):
    with pytest.raises(W2VError, match=message):
        make_task(settings, encoder)


def test_the_doctor_counts_no_backward_pass_for_a_teacher():
    task = CASES["dinosr"]()
    batch = batch_for(task, [9000])
    with FlopCounterMode(display=False) as counter, use_backend("plain"):
        task(batch, 1)
    teacher = sum(counter.get_flop_counts()["DinoSrTask.teacher"].values())
    assignment = counter.get_flop_counts()["Global"][torch.ops.aten.baddbmm]
    assert training_flops(task, batch, 1) == pytest.approx(
        3 * counter.get_total_flops() - 2 * (teacher + assignment)
    )


@BOTH
def test_two_ranks_and_a_resume_give_an_unbroken_runs_teacher_and_codebooks(
    name, w2v, corpus, tmp_path
):
    task = {"dinosr": DINOSR | {"restart_codes": True}, "data2vec2": DATA2VEC2}[name]
    command = ["train", f"data={corpus}", f"model={name}_base", *MICRO[3:], "trainer.max_updates=6"]
    command += [f"model.{key}={value}" for key, value in SMALLEST["wav2vec2"].items()]
    command += [f"task.{key}={value}" for key, value in task.items() if key != "name"]
    command += ["task.layerdrop=0", "task.teacher.decay=0.5", "task.teacher.ramp_share=1"]
    command += [
        "task.teacher.stop_share=null",
        "trainer.save_every=2",
        "optim.name=sgd",
        "optim.lr=0.02",
    ]
    w2v(*command, "run_dir=whole")
    whole = tmp_path / "whole"
    teachers = [
        checkpoint_of(whole, file)["weights"]["teacher.model.norm.weight"]
        for file in ("update_00000002.pt", "last.pt")
    ]
    assert not torch.equal(*teachers)

    run(*command, f"run_dir={tmp_path}/ranks", "trainer.devices=2")
    assert_same_run(tmp_path / "ranks", whole, 2e-4)

    shutil.copytree(whole, tmp_path / "resumed", symlinks=True)
    for file in (tmp_path / "resumed" / "checkpoints").glob("*.pt"):
        if file.name != "update_00000002.pt":
            file.unlink()
    assert "Resuming after update 2" in w2v(*command, "run_dir=resumed")
    assert_same_run(tmp_path / "resumed", whole)


def test_the_manuals_teacher_keeps_the_rules_and_learns(w2v, corpus, tmp_path):
    section = (REPO / "docs" / "extending.md").read_text().split("### Span masks and a teacher")[1]
    (tmp_path / "my_teacher.py").write_text(section.split("```python\n")[1].split("```")[0])
    settings = "task=taught", "trainer.max_updates=150", "trainer.log_every=50", "optim.lr=0.01"
    try:
        w2v(
            "train",
            f"data={corpus}",
            "plugins=[my_teacher]",
            "run_dir=run",
            *smallest("convnet"),
            *settings,
        )
        check_task(make_task({"name": "taught"}, "convnet"))
    finally:
        TASKS.pop("taught", None)
        sys.modules.pop("my_teacher", None)
    last = rows_of(tmp_path / "run")[-1]
    assert last["chance"] > 0.5
    assert last["loss"] < 0.75 * last["chance"]
