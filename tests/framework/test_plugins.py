"""Outside tasks and encoders: installed, named in plugins=, and registered by a script."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.helpers import FINETUNE, MICRO, REPO, assert_same_run, checkpoint_of, rows_of, run
from tests.training.test_ranks import ROUNDING

EXAMPLE = REPO / "examples" / "predictive"
# It keeps its parent's `name`, has a teacher that must stay in eval mode, and looks at its crops.
EXTENSION = """
import copy
from dataclasses import dataclass

import numpy as np
import soundfile as sf

import w2v
from w2v.tasks.wav2vec import Wav2VecTask, Wav2VecTaskConfig


@dataclass
class TaughtConfig(Wav2VecTaskConfig):
    decay: float = DECAY


class Taught(Wav2VecTask):
    alarms = Wav2VecTask.alarms | {"late": w2v.Alarm("It is getting late.")}

    def __init__(self, config, model):
        super().__init__(config, model)
        self.teacher = copy.deepcopy(model).requires_grad_(False).eval()

    def prepare(self, utterance, audio, rng):
        start = utterance.crop_start
        if utterance.path:
            whole = sf.read(utterance.path, dtype="float32")[0]
            assert start % 160 == 0 and np.array_equal(whole[start : start + len(audio)], audio)
        return super().prepare(utterance, audio, rng)

    def forward(self, batch, update):
        assert not self.teacher.training
        loss = super().forward(batch, update)
        loss.metrics["updates"] = update * loss.count
        starts = sum(example.utterance.crop_start for example in batch.examples)
        loss.metrics["starts"] = starts + 0 * loss.count
        return loss

    def after_update(self, update):
        for theirs, ours in zip(self.teacher.parameters(), self.model.parameters()):
            theirs.lerp_(ours, 1 - self.config.decay)

    def summarise(self, sums):
        own = {"seen_update": sums["updates"] / sums["count"], "starts": sums["starts"]}
        return super().summarise(sums) | own

    def selection_score(self, values):
        return abs(values["seen_update"] - 4)

    @classmethod
    def symptoms(cls, row, patience):
        return {"late": row["update"] > 5}


w2v.register_task("taught", TaughtConfig, Taught)
"""


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """The environment of a process that has the example installed."""
    site = tmp_path_factory.mktemp("site")
    pip = [sys.executable, "-m", "pip", "install", "--no-build-isolation", "--no-index"]
    subprocess.run([*pip, "--target", site, EXAMPLE], check=True, capture_output=True)
    return {"PYTHONPATH": os.pathsep.join([str(site), str(REPO)])}


def test_the_example_trains_on_two_ranks_and_every_command_takes_it(
    installed, w2v, spoken, tmp_path
):
    train = f"data={spoken}", "model=recurrent_tiny", "model.width=16", "trainer.log_every=1"
    train += ("trainer.batch_seconds=3", "optim.decay_updates=40", "trainer.device=cpu")
    options = {"env": installed, "cwd": tmp_path, "forked": True}
    run("train", *train, "run_dir=run", "trainer.max_updates=30", "trainer.devices=2", **options)
    commands = [
        ["train", *train, "run_dir=run", "trainer.max_updates=40"],
        ["train", *train, "run_dir=alone", "trainer.max_updates=40"],
        ["train", f"data={spoken}", "init_from=run", "trainer.max_updates=1"],
        ["train", *train, "task=wav2vec", "run_dir=contrastive", "trainer.max_updates=1"],
        ["check", *train],
        ["extract", "checkpoint=run", f"data={spoken}", "out=features", "layer=block.0"],
        ["finetune", "checkpoint=run", f"data={spoken}", "run_dir=asr", "trainer.max_updates=2"],
        ["transcribe", "checkpoint=asr", f"data={spoken}", "out=words.txt"],
        ["report", "run_dir=run"],
        ["train", "model=recurrent", "--help-all"],
    ]
    program = f"""
import sys, w2v, w2v_predictive as p
from w2v.cli.main import main
encoder = p.Recurrent(p.RecurrentConfig(width=8))
w2v.testing.check_task(p.PredictiveTask(p.PredictiveConfig(), encoder))
for sys.argv[1:] in {commands}: main()
"""
    out = run(program=["-c", program], **options).stdout
    for expected in (
        "Resuming after update 30",
        "encoder and head in run",
        "\nWER ",
        "run: The loss falls, but usefulness is not measured",
    ):
        assert expected in out
    assert "task.ahead=5" in out and "frames between c and the frame" in out
    losses = [row["loss"] for row in rows_of(tmp_path / "run")]
    assert sum(losses[-10:]) < 0.9 * sum(losses[:10])
    assert_same_run(tmp_path / "run", tmp_path / "alone", 10 * ROUNDING)
    assert np.load("features/s00.npy").shape[1] == 16

    # This process lacks the plug-in, and the checkpoint does not make it look for one.
    message = w2v.refuses("extract", "checkpoint=run", f"data={spoken}", "out=other")
    assert "plugins=[w2v_predictive.encoder]" in message


def test_a_module_beside_the_user_extends_wav2vec(corpus, tmp_path):
    (tmp_path / "my_task.py").write_text(EXTENSION.replace("DECAY", "0.5"))
    (tmp_path / "mine.yaml").write_text("defaults: [override /task: taught]\nplugins: [my_task]\n")
    train = f"data={corpus}", "run_dir=run", *MICRO, "trainer.validate_every=2"
    command = Path(sys.executable).with_name("w2v")
    script = {"program": [str(command)], "cwd": tmp_path, "forked": True}
    ranks = "plugins=[my_task]", "task=taught", "trainer.devices=2", "trainer.max_updates=6"
    assert "It is getting late." in run("train", *train, *ranks, **script).stdout
    rows = rows_of(tmp_path / "run")
    assert [row["seen_update"] for row in rows] == [1, 2, 3, 4, 5, 6]
    assert any(row["starts"] for row in rows)
    assert checkpoint_of(tmp_path / "run", "best.pt")["update"] == 4
    stored = checkpoint_of(tmp_path / "run")
    assert (stored["config"]["task"]["name"], stored["plugins"]) == ("taught", {"task": "my_task"})

    # The same run from an experiment file, after its plug-in's default has changed.
    (tmp_path / "my_task.py").write_text(EXTENSION.replace("DECAY", "0.25"))
    out = run("train", *train, "experiment=mine.yaml", "trainer.max_updates=7", **script).stdout
    assert "keeps its task.decay=0.5" in out and "Resuming after update 6" in out
    refused = run("train", *train, "trainer.max_updates=8", status=1, **script)
    assert "plugins=[my_task]" in refused.stderr


def test_a_script_without_a_main_guard_registers_a_task_for_two_ranks(corpus, tmp_path):
    settings = dict(word.split("=") for word in MICRO[3:-1])
    settings = {
        key: float(value) if "seconds" in key else int(value) for key, value in settings.items()
    }
    call = f"""
print("the script runs")
run = w2v.train(data={str(corpus)!r}, task="taught", trainer={{"devices": 2, "max_updates": 2,
    "device": "cpu"}}, **{settings})
print("updates", [row["seen_update"] for row in run.metrics])
"""
    (tmp_path / "script.py").write_text(EXTENSION.replace("DECAY", "0.5") + call)
    out = run(program=["script.py"], cwd=tmp_path).stdout
    assert out.count("the script runs") == 1
    assert "2 ranks" in out and "updates [1.0, 2.0]" in out


def test_a_plug_in_recogniser_is_decoded_by_its_own_task(spoken, tmp_path):
    (tmp_path / "shouting.py").write_text("""
import w2v
from w2v.tasks.asr.ctc import CtcConfig, CtcTask
from w2v.text.tokens import Span

class Shouting(CtcTask):
    @classmethod
    def decoder(cls, vocabulary, options):
        search = super().decoder(vocabulary, options)
        return lambda x, *weights: search(x, *weights)._replace(words=[Span("hey", 0, len(x))])

w2v.register_task("shouting", CtcConfig, Shouting)
""")
    data = f"data={spoken}", "plugins=[shouting.py]"
    short = "run_dir=asr", "trainer.max_updates=1"
    run("finetune", *data, "task=shouting", *FINETUNE, *short, cwd=tmp_path)
    assert "s00\tHEY\n" in run("transcribe", *data, "checkpoint=asr", cwd=tmp_path).stdout


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("plugins=[no_such_module]", "plugins=[no_such_module] does not load"),
        ("plugins=[nowhere.py]", "does not exist"),
        ("plugins=[a-b]", "not a module's name"),
        ("task=mine", "needs plugins=[MODULE]"),
    ],
)
def test_a_missing_plug_in_is_named(setting, message, w2v, corpus):
    assert message in w2v.refuses("train", f"data={corpus}", setting)
