"""What a run starts from, what its task is told, and what a resume gets back."""

import copy
import dataclasses
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch
import yaml

import w2v as package
from tests.helpers import FINETUNE, MICRO, assert_same_run, checkpoint_of, rows_of, run
from w2v.checkpoints import open_checkpoint
from w2v.evaluation.probe import Probe
from w2v.tasks import CtcTask, Wav2VecTask
from w2v.training.run_folder import RunFolder

QUICK = "trainer.max_updates=2", "loader.workers=0"
COUNTING = """
import torch, w2v
from w2v.tasks.wav2vec import Wav2VecTask, Wav2VecTaskConfig

class Counting(Wav2VecTask):
    def __init__(self, config, model):
        super().__init__(config, model)
        self.register_buffer("terms", torch.zeros((), dtype=torch.float64))

    def after_update(self, update, sums):
        self.terms += float(sums["count"])

w2v.register_task("counting", Wav2VecTaskConfig, Counting)
"""


@pytest.fixture
def finetune(spoken):
    return ["finetune", f"data={spoken}", "run_dir=run", *FINETUNE, *QUICK, "task.layer=c"]


def test_a_teacher_resumes_as_it_was_despite_share_frozen(w2v, micro, monkeypatch, tmp_path):
    build = Wav2VecTask.__init__
    stop_at = []

    def with_teacher(task, config, model):
        build(task, config, model)
        task.teacher = copy.deepcopy(model).requires_grad_(False)

    def move_teacher(task, update):
        for teacher, student in zip(
            task.teacher.parameters(), task.model.parameters(), strict=True
        ):
            teacher.lerp_(student, 0.5)
        if update in stop_at:
            os.kill(os.getpid(), signal.SIGTERM)

    monkeypatch.setattr(Wav2VecTask, "__init__", with_teacher)
    monkeypatch.setattr(Wav2VecTask, "after_update", move_teacher)
    arguments = [*micro, "trainer.share_frozen=true", "trainer.save_every=1", "loader.workers=0"]
    arguments.append("trainer.max_updates=6")
    w2v(*arguments, "run_dir=whole")
    stop_at.append(3)
    assert w2v._call(arguments) == 75
    w2v(*arguments)
    assert_same_run(tmp_path / "run", tmp_path / "whole")


def test_after_update_gets_the_sums_of_all_ranks(corpus, tmp_path):
    (tmp_path / "counting.py").write_text(COUNTING)
    train = "train", f"data={corpus}", *MICRO, *QUICK, "plugins=[counting.py]", "task=counting"
    terms = []
    for ranks in (1, 2):
        run(*train, f"run_dir={ranks}", f"trainer.devices={ranks}", cwd=tmp_path)
        terms.append(checkpoint_of(tmp_path / str(ranks))["weights"]["terms"])
    assert terms[0] == terms[1] > 0


def test_a_probe_can_choose_the_best_checkpoint(w2v, micro, monkeypatch, tmp_path):
    accuracies = iter([0.2, 0.9, 0.5])
    monkeypatch.setattr(Probe, "check", lambda _: None)
    monkeypatch.setattr(Probe, "__call__", lambda *_: {"probe_accuracy": next(accuracies)})
    monkeypatch.setattr(Wav2VecTask, "selection_score", lambda _, row: -row["probe_accuracy"])
    Path("labels.tsv").write_text("path\tlabel\na.wav\tyes\n")
    w2v(*micro, "probe.train=labels.tsv", "trainer.max_updates=3", "trainer.validate_every=1")
    assert [row["probe_accuracy"] for row in rows_of(tmp_path / "run")] == [0.2, 0.9, 0.5]
    assert checkpoint_of(tmp_path / "run", "best.pt")["update"] == 2


def test_the_task_that_trains_is_built_from_the_final_settings(w2v, finetune, trained, monkeypatch):
    vocabularies_set = []
    written = []
    set_vocabulary = CtcTask.set_vocabulary
    write_settings = RunFolder.write_settings
    monkeypatch.setattr(
        CtcTask, "set_vocabulary", lambda t, v: vocabularies_set.append(t) or set_vocabulary(t, v)
    )
    monkeypatch.setattr(
        RunFolder, "write_settings", lambda f, c: written.append(c) or write_settings(f, c)
    )
    said = w2v(*finetune, f"checkpoint={trained}", "task.layer=auto", "trainer.precision=fp32")
    assert "The run's folder is run." in said
    trial, task = vocabularies_set
    (config,) = written
    assert trial is not task and task.config is config.task
    assert trial.config.layer == "auto" != config.task.layer
    assert yaml.safe_load(Path("run/config.yaml").read_text()) == config.to_dict()
    with pytest.raises(dataclasses.FrozenInstanceError):
        config.task.layer = "c"


def test_a_resume_from_other_starting_weights_is_refused(w2v, finetune, trained):
    encoder = package.load(trained)
    package.save(encoder, "encoder.pt")
    w2v(*finetune, "checkpoint=encoder.pt")
    shutil.move("encoder.pt", "moved.pt")
    assert "Resuming" in w2v(*finetune, "checkpoint=moved.pt", "trainer.max_updates=3")

    with torch.no_grad():
        next(encoder.parameters()).add_(1e-3)
    package.save(encoder, "retrained.pt")
    shutil.move("retrained.pt", "moved.pt")
    message = w2v.refuses(*finetune, "checkpoint=moved.pt", "trainer.max_updates=4")
    assert "started from an earlier state of moved.pt" in message and "run_dir=" in message
    assert "Resuming after update 3" in w2v(*finetune, "checkpoint=run", "trainer.max_updates=4")


def test_a_run_from_random_weights_takes_no_starting_weights_later(w2v, micro, trained):
    w2v(*micro, *QUICK)
    assert "started from random weights" in w2v.refuses(*micro, f"init_from={trained}")


def test_a_run_without_a_digest_compares_the_sources_themselves(w2v, micro, trained):
    package.save(package.load(trained), "start.pt")
    w2v(*micro, *QUICK, "init_from=start.pt")
    stored = checkpoint_of(Path("run")) | {"start_digest": None}
    torch.save(stored, "run/checkpoints/update_00000002.pt")
    package.save(package.load("run"), "other.pt")
    assert "other.pt has other weights" in w2v.refuses(*micro, "init_from=other.pt")
    shutil.move("start.pt", "moved.pt")
    assert "Resuming after update 2" in w2v(*micro, "init_from=moved.pt", "trainer.max_updates=3")


def test_only_a_training_setting_may_differ_from_the_starting_models(w2v, corpus, trained):
    check = "check", f"data={corpus}", f"init_from={trained}", "decode=false"
    assert "Starting from" in w2v(*check, "model.dropout=0.3")
    assert "model.prediction_steps is 12 there" in w2v.refuses(*check, "model.prediction_steps=3")


def test_a_failed_run_exits_with_an_error_and_stands_for_its_best(w2v, micro, monkeypatch):
    def collapse(task, update):
        if update > 2:
            task.model.encoder.blocks[-1].norm_bias.fill_(-100)

    monkeypatch.setattr(Wav2VecTask, "after_update", collapse)
    alarm = Wav2VecTask.alarms["collapse"]
    monkeypatch.setitem(Wav2VecTask.alarms, "collapse", alarm._replace(lasts=2))
    arguments = [*micro, "trainer.validate_every=2", "loader.workers=0"]
    assert "Verdict: Too short to judge" in w2v(*arguments, "trainer.max_updates=4")
    for _ in range(2):  # the same command again gives the same verdict
        assert alarm.advice in w2v.refuses(*arguments, "trainer.max_updates=8")
    assert checkpoint_of(Path("run"))["update"] == 8
    assert open_checkpoint("run").load().update == 2
