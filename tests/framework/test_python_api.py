"""Training, saving and transcribing from Python."""

import logging
import os
import signal
import time
from pathlib import Path

import numpy as np
import pytest
import soundfile as sf
import torch
import yaml

import w2v as package
from tests.helpers import (
    FINETUNE,
    MICRO,
    REPO,
    assert_near,
    assert_same_run,
    checkpoint_of,
    make_task,
    run,
    speech,
)
from w2v.tasks.wav2vec import Wav2VecTask
from w2v.utils.settings import set_nested


def nested(words):
    settings = {}
    for word in words:
        key, _, value = word.partition("=")
        set_nested(settings, "model.preset" if key == "model" else key, yaml.safe_load(value))
    return settings


def test_python_gives_the_commands_run_and_goes_on_to_a_recogniser(
    w2v, corpus, spoken, trained, tmp_path
):
    first = package.train(data=corpus, run_dir="run", **nested([*MICRO, "trainer.max_updates=12"]))
    assert_same_run(first.path, trained)
    assert [row["update"] for row in first.metrics] == list(range(1, 13))
    folder = package.extract(checkpoint=first, data=spoken, out=tmp_path / "features", layer="z")
    settings = nested([*FINETUNE, "trainer.max_updates=2"])
    second = package.finetune(
        features=folder, data=[spoken], task={"preset": "lfmmi"} | settings.pop("task"), **settings
    )
    assert second.path == Path("runs/lfmmi-list")
    assert checkpoint_of(second.path)["config"]["task"]["layer"] == "z"
    assert len(package.transcribe(second, spoken)) == 27


@pytest.mark.parametrize("source", ["typed", "file", "group", "python"])
@pytest.mark.parametrize("encoder", [True, False])
def test_a_value_means_the_same_wherever_it_is_given(source, encoder, w2v, spoken, trained):
    words = ["task.unfreeze_after=500", "task.encoder_lr_ratio=0.3", "trainer.max_epochs=1"]
    words += [f"checkpoint={trained}", "model.dropout=0.25"] if encoder else []
    words += [f"data={spoken}", "run_dir=run", "trainer.device=cpu"]
    Path("conf/experiment").mkdir(parents=True)
    text = yaml.safe_dump({"defaults": [{"override /task": "lfmmi"}]} | nested(words))
    Path("conf/experiment/mine.yaml").write_text(f"# @package _global_\n{text}")
    if source == "python":
        package.finetune(**nested([*words, "task.preset=lfmmi"]))
    else:
        w2v(
            "finetune",
            *{
                "typed": [*words, "task=lfmmi"],
                "file": ["experiment=conf/experiment/mine.yaml"],
                "group": ["experiment=mine", "--config-dir", "conf"],
            }[source],
        )
    config = checkpoint_of(Path("run"))["config"]
    task = config["task"]
    assert (task["name"], task["unfreeze_after"], task["encoder_lr_ratio"]) == ("lfmmi", 500, 0.3)
    assert (config["trainer"]["max_epochs"], config["trainer"]["max_updates"]) == (1, None)
    assert config["model"].get("dropout") == (0.25 if encoder else None)


def test_a_call_leaves_the_process_as_it_found_it(corpus, spoken, tmp_path):
    program = f"""
import faulthandler, logging, os, signal, sys, warnings
import hydra, torch, w2v
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra

def state():
    loggers = [logging.getLogger(name) for name in ("", "w2v")]
    return dict(
        environment=dict(os.environ), argv=list(sys.argv), path=list(sys.path), cwd=os.getcwd(),
        signals=[signal.getsignal(number) for number in signal.valid_signals()],
        logging=[(list(l.handlers), l.level, l.propagate) for l in loggers],
        products=torch.get_float32_matmul_precision(),
        onednn=torch.backends.mkldnn.matmul.fp32_precision,
        cudnn=(torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32),
        random=torch.get_rng_state().tolist(), threads=torch.get_num_threads(),
        faults=faulthandler.is_enabled(), warnings=warnings.formatwarning,
        hydra=(GlobalHydra.instance().hydra, sorted(ConfigStore.instance().repo)),
    )

with hydra.initialize(version_base=None), torch.no_grad():
    before = state()
    first = w2v.train(data={str(corpus)!r}, **{nested([*MICRO, "trainer.max_updates=2"])})
    w2v.extract(checkpoint=first, data={str(corpus)!r}, out="features")
    logging.basicConfig(stream=sys.stderr, format="mine: %(message)s")
    before["logging"] = state()["logging"]
    second = w2v.finetune(checkpoint=first, data={str(spoken)!r}, trainer=dict(max_updates=1))
    logging.getLogger("w2v").setLevel(logging.INFO)
    w2v.transcribe(second, {str(spoken)!r})
    logging.getLogger("w2v").setLevel(logging.NOTSET)
    after = state()
    for key in before:
        assert after[key] == before[key], (key, before[key], after[key])
"""
    done = run(program=["-c", program], cwd=tmp_path)
    # Printed without any logging set up; then at the caller's level, but whole in the run's log.
    assert "update 2/2" in done.stdout and "update 1/1" not in done.stdout + done.stderr
    assert "update 1/1" in (tmp_path / "runs" / "ctc-list" / "train.log").read_text()
    warning, first_info = done.stderr.splitlines()[:2]
    assert warning.startswith("mine: at update 1: The validation set has under")
    assert first_info.startswith(f"mine: {spoken}: its paths start at")


def test_a_signal_or_a_stall_ends_the_call_and_not_the_program(w2v, corpus, monkeypatch):
    settings = nested([*MICRO, "trainer.max_updates=12", f"data={corpus}", "run_dir=run"])
    handlers = list(logging.getLogger("w2v").handlers)
    monkeypatch.setattr(Wav2VecTask, "after_update", lambda *_: os.kill(os.getpid(), signal.SIGINT))
    with pytest.raises(KeyboardInterrupt, match="resumes"):
        package.train(**settings)
    assert checkpoint_of(Path("run"))["update"] == 2
    monkeypatch.setattr(Wav2VecTask, "after_update", lambda *_: time.sleep(600))
    with pytest.raises(package.W2VError, match=r"(?s)stalled for 3 s.*update 3.*time\.sleep"):
        package.train(**settings, **{"trainer.stall_seconds": 3})
    assert logging.getLogger("w2v").handlers == handlers


@pytest.mark.parametrize("name", ["wav2vec", "conformer", "wav2vec2"])
def test_a_saved_encoder_is_a_checkpoint_like_any(name, w2v, spoken):
    model = make_task({"name": "ctc"}, name).model.eval()
    package.save(model, "a/model.pt")
    audio = torch.from_numpy(speech(6000))[None]
    with torch.no_grad():
        assert torch.equal(package.load("a/model.pt")(audio).c, model(audio).c)
    data, short = f"data={spoken}", ("trainer.max_updates=1", "trainer.batch_seconds=2")
    assert "new and random" in w2v("train", data, "init_from=a/model.pt", *short)
    w2v("finetune", data, "checkpoint=a/model.pt", *short)
    w2v("extract", data, "checkpoint=a/model.pt", "out=features")
    if name != "conformer":
        theirs = "fairseq" if name == "wav2vec" else "hf"
        w2v("export", "checkpoint=a/model.pt", f"format={theirs}", "out=theirs")
        assert_near(package.load("theirs")(audio).c, model(audio).c)


def test_norms_without_weights_survive_saving(tmp_path):
    model = make_task({"name": "ctc"}, "wav2vec", non_affine_group_norm=True).model.eval()
    package.save(model, tmp_path / "model.pt")
    audio = torch.from_numpy(speech(6000))[None]
    assert_near(package.load(tmp_path / "model.pt")(audio).c, model(audio).c)


def test_a_recogniser_from_the_users_own_loop(w2v, recognisers, spoken):
    audio = spoken.with_name("s03.wav")  # which says ONE SIX
    script = [str(REPO / "examples" / "own_loop.py")]
    done = run(recognisers("ctc"), audio, "NO SIX", "mine.pt", program=script, forked=True)
    assert done.stdout == "NO SIX\n"
    assert "s03\tNO SIX\n" in w2v("transcribe", "checkpoint=mine.pt", f"data={audio}")
    model = package.load("mine.pt").train()
    assert package.transcribe(model, sf.read(audio)[0], beam=np.int64(5))[0].text == "NO SIX"
    assert model.training
    assert [t.text for t in package.transcribe(model, [sf.read(audio)[0]] * 2)] == ["NO SIX"] * 2


def test_an_error_is_printed_once(w2v, corpus, capfd):
    assert w2v._call(["train", f"data={corpus}", "model=conformer_tiny", "task=wav2vec"])
    assert "cannot train" not in capfd.readouterr().out


def test_typed_forms_in_a_file_and_flags_get_the_right_form(w2v):
    for text, fix in {
        "optim.lr: 0.5": "`optim: {lr: ...}`",
        "model: conformer_tiny": "`defaults: [override /model: conformer_tiny]`",
        "model: {preset: conformer_tiny}": "`defaults: [override /model: conformer_tiny]`",
    }.items():
        Path("mine.yaml").write_text(text)
        assert fix in w2v.refuses("train", "data=demo", "experiment=mine.yaml")
    Path("mine.yaml").write_text("defaults: [override /model: conformer_tiny]")
    assert "name: conformer" in w2v("train", "experiment=mine.yaml", "--cfg", "job")
    assert "trainer.max_updates=5" in w2v.refuses("train", "--max-updates=5")


def test_mistakes_from_python_are_explained(w2v, corpus, trained):
    model = package.load(trained)
    wrapped = package.load(trained)
    wrapped.aggregator = torch.nn.Sequential(wrapped.aggregator)
    for call, message in [
        (lambda: package.train(data=corpus, trainer={"max_update": 1}), "trainer.max_updates?"),
        (lambda: package.train(data=corpus, seed="one"), "seed=one is impossible"),
        (lambda: package.finetune(data=corpus, checkpoint=model), "w2v.save"),
        (lambda: package.load(model.state_dict()), "w2v.save"),
        (lambda: package.save(model.state_dict(), "x.pt"), "w2v.Encoder"),
        (lambda: package.save(wrapped, "x.pt"), "Merge any adapters"),
        (lambda: package.transcribe(model, corpus), "pre-trained only"),
        (lambda: package.transcribe(trained, corpus, out="x.txt"), "setting of the command"),
        (lambda: model.layer(["z", "c"], torch.zeros(1, 999)), "model.layers"),
        (lambda: package.register_task("wav2vec", dict, Wav2VecTask), "@dataclass"),
    ]:
        with pytest.raises(package.W2VError) as raised:
            call()
        assert message in str(raised.value)
    assert not list(Path().iterdir())
