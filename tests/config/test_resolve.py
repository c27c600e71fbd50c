"""The four layers of a run's settings, and what a setting's declaration does for it."""

import dataclasses
import shutil
from pathlib import Path

import pytest
import torch

import w2v as package
from tests.helpers import FINETUNE, MICRO, checkpoint_of, run
from w2v.api import resolve
from w2v.commands import extract

PLUG_IN = """
from dataclasses import dataclass

import w2v
from w2v.tasks.wav2vec import Wav2VecTask, Wav2VecTaskConfig


@dataclass
class NotedConfig(Wav2VecTaskConfig):
    notes: str | None = w2v.setting(None, "a file", role="input", alias="notes")
    verbose: bool = w2v.setting(False, "say more", may_change=True)
    strength: float = w2v.setting(1.0, "of the objective")


w2v.register_task("noted", NotedConfig, type("Noted", (Wav2VecTask,), {}))
"""


@pytest.mark.parametrize(
    ("given", "recipe", "layer"),
    [
        ({}, "frozen", "auto"),
        ({"head": "conv"}, "frozen", "auto"),
        ({"model": "wav2vec_tiny"}, "frozen", "auto"),
        ({"task.unfreeze_after": 5}, "frozen", "auto"),
        ({"recipe": "basic"}, "basic", "c"),
        ({"recipe": "large_10m"}, "full", "c"),
        ({"checkpoint": None}, "basic", "c"),
        ({"checkpoint": None, "recipe": "frozen"}, "frozen", "c"),
    ],
)
def test_only_recipe_chooses_another_recipe(given, recipe, layer, w2v, trained):
    task = resolve("finetune", {"data": "audio", "checkpoint": trained} | given).values["task"]
    assert (task["recipe"], task["layer"]) == (recipe, layer)


def test_each_layer_overrules_those_before_it(w2v, trained, corpus):
    def dropout(**settings):
        return resolve("train", {"data": corpus, **settings}).values["model"]["dropout"]

    w2v(
        "train", f"data={corpus}", *MICRO, "model.dropout=0.2", "trainer.max_updates=1", "run_dir=a"
    )
    assert dropout(model="wav2vec_tiny") == 0
    assert dropout(init_from="a") == 0.2
    assert dropout(init_from="a", model={"dropout": 0.3}) == 0.3

    shutil.copytree(trained, "run")
    stored = checkpoint_of(Path("run")) | {"private_file": None}
    stored["config"]["optim"]["lr"] = 0.125  # as if its preset had said so
    torch.save(stored, "run/checkpoints/update_00000012.pt")
    resume = {"data": corpus, "run_dir": "run", "model": "wav2vec_tiny"}
    assert resolve("train", resume).values["optim"]["lr"] == 0.125
    assert resolve("train", resume | {"optim.lr": 0.5}).values["optim"]["lr"] == 0.5


def test_leaving_out_what_a_run_was_given_is_another_run(w2v, spoken, trained):
    shutil.copytree(trained, "encoder")
    command = "finetune", f"data={spoken}", "checkpoint=encoder", "run_dir=run", *FINETUNE
    command += ("trainer.max_updates=1", "loader.workers=0")
    w2v(*command, "recipe=basic", "optim.lr=0.01")
    assert "task.recipe was basic and is now frozen" in w2v.refuses(*command, "optim.lr=0.01")
    assert "optim.lr was 0.01" in w2v.refuses(*command, "recipe=basic")
    shutil.rmtree("encoder")
    assert "The run is finished" in w2v(*command, "recipe=basic", "optim.lr=0.01")
    assert "other does not exist" in w2v.refuses(*command, "recipe=basic", "checkpoint=other")


def test_a_checkpoint_whose_name_needs_a_preset_is_not_passed_over(w2v, trained):
    shutil.copytree(trained, "for-ctc")
    settings = {"data": "audio", "model": "wav2vec_tiny", "checkpoint": "for-${task.name}"}
    job = resolve("finetune", settings).job()
    assert job.settings["init_from"] == job.source.name == "for-ctc"


def test_a_sweep_resumes_each_job_from_its_own_folder(w2v, micro):
    sweep = *micro, "-m", "task=wav2vec,wav2vec_infonce", "run_dir=r/${hydra:job.num}-${seed}"
    w2v(*sweep, "trainer.max_updates=1")
    assert w2v(*sweep, "trainer.max_updates=2").count("Resuming after update 1") == 2
    losses = [checkpoint_of(Path(f"r/{n}-1/{n}"))["config"]["task"]["loss"] for n in (0, 1)]
    assert losses == ["bce", "infonce"]


def test_a_plug_ins_settings_behave_as_they_declare(corpus, tmp_path):
    (tmp_path / "noted.py").write_text(PLUG_IN)
    train = "train", f"data={corpus}", "run_dir=run", *MICRO, "plugins=[noted.py]", "task=noted"
    run(*train, "notes=a (1).txt", "trainer.max_updates=1", cwd=tmp_path)
    assert checkpoint_of(tmp_path / "run")["config"]["task"]["notes"] == "a (1).txt"
    moved = "task.notes=é, b.txt", "task.verbose=true", "trainer.max_updates=2"
    assert "Resuming after update 1" in run(*train, *moved, cwd=tmp_path).stdout
    refused = run(*train, "task.strength=2", status=1, cwd=tmp_path)
    assert "task.strength was 1.0 and is now 2.0" in refused.stderr


def test_a_command_cannot_change_its_settings(w2v):
    config = resolve("extract", {"checkpoint": "a", "data": "b", "out": "c"})
    config = config.as_config(extract.Config)
    for settings, name in ((config, "layer"), (config.columns, "text")):
        with pytest.raises(dataclasses.FrozenInstanceError):
            setattr(settings, name, "z")


@pytest.mark.parametrize(
    ("command", "settings", "message"),
    [
        ("train", {"+sed": 2}, "sed is not a setting. Did you mean seed?"),
        ("train", {"task": "ctc"}, "Use `w2v finetune`"),
        ("train", {"model": "wav2vec_tiny", "units": "u"}, "task=wav2vec has no use for units="),
        ("finetune", {"den_graph": "g"}, "task=ctc has no use for den_graph="),
        ("finetune", {"task": "wav2vec"}, "task=wav2vec is not for fine-tuning"),
        ("finetune", {"checkpoint": "a", "init_from": "b"}, "Give only one"),
        ("finetune", {"recipe": "lora"}, "Give checkpoint="),
    ],
)
def test_a_mistake_is_refused_as_the_settings_resolve(command, settings, message, w2v):
    with pytest.raises(package.W2VError) as raised:
        resolve(command, {"data": "audio"} | settings)
    assert message in str(raised.value)
