"""`recipe=frozen`, `full` and `lora`, going on from a recogniser, and how such a run ends."""

import os
import shlex
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml

import w2v as package
from tests.checkpoints.published import TOKENS, save_variant
from tests.helpers import (
    FINETUNE,
    assert_near,
    assert_same_run,
    batch_for,
    checkpoint_of,
    make_task,
    rows_of,
    run,
    smallest,
    speech,
    write_spoken,
)
from w2v import api
from w2v.recipes import fit
from w2v.tasks.asr.recognition import FinetuningTask
from w2v.utils.settings import flatten

AUDIO = torch.from_numpy(speech(6000))[None]
SHORT = [*FINETUNE[1:], "trainer.max_updates=6", "trainer.validate_every=2", "loader.workers=0"]


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """A tiny wav2vec 2.0 recogniser as Hugging Face stores it, with the letters of `spoken`."""
    folder = tmp_path_factory.mktemp("published")
    save_variant("xls-r", folder)
    return folder


@pytest.fixture
def finetune(spoken):
    return ["finetune", f"data={spoken}", "run_dir=run", *SHORT]


def logits(checkpoint):
    with torch.no_grad():
        return package.load(checkpoint).layer("logits", AUDIO)[0][0]


def stop_after(update, monkeypatch):
    after = FinetuningTask.after_update

    def signalled(task, done):
        after(task, done)
        if done == update:
            os.kill(os.getpid(), signal.SIGTERM)

    monkeypatch.setattr(FinetuningTask, "after_update", signalled)


def test_a_bare_encoder_is_frozen_searched_and_stored_once(
    w2v, finetune, trained, monkeypatch, tmp_path
):
    arguments = [*finetune, f"checkpoint={trained}", FINETUNE[0], "trainer.precision=fp32"]
    said = w2v(*arguments, "run_dir=whole")
    task = checkpoint_of(tmp_path / "whole")["config"]["task"]
    assert task["recipe"] == "frozen" and f"The head reads task.layer={task['layer']}." in said
    assert said.index("This will take about") < said.index("update 1")
    assert rows_of(tmp_path / "whole")[0]["update"] == 0

    with monkeypatch.context() as patch:
        stop_after(2, patch)
        assert w2v._call(arguments) == 75
    assert not any(name.startswith("model.") for name in checkpoint_of(Path("run"))["weights"])
    shutil.copy("run/checkpoints/last.pt", "alone.pt")
    assert logits("run").isfinite().all()
    with pytest.raises(package.W2VError, match=r"needs that run's encoder\.pt"):
        package.load("alone.pt")

    assert "Trying" not in w2v(*arguments)
    assert_same_run(tmp_path / "run", tmp_path / "whole")
    assert not Path("run/checkpoints/encoder.pt").exists()
    for name in ("best.pt", "last.pt"):
        shutil.copy(f"run/checkpoints/{name}", name)
        assert torch.equal(logits(name), logits(f"whole/checkpoints/{name}"))


def test_the_heads_input_is_standardised_on_every_rank(w2v, finetune, trained, spoken, tmp_path):
    arguments = [*finetune, f"checkpoint={trained}", FINETUNE[0], "task.layer=z+c"]
    arguments += [f"valid={spoken}", "allow_overlap=true"]
    arguments += ["trainer.precision=fp32", "trainer.max_updates=2"]
    run(*arguments, "trainer.devices=2", cwd=tmp_path)
    readout = package.load("run").readout
    for part, layer in enumerate("zc"):
        w2v("extract", f"checkpoint={trained}", f"data={spoken}", f"out={layer}", f"layer={layer}")
        x = np.concatenate([np.load(file)[::2] for file in Path(layer).glob("*.npy")])  # 20 ms
        assert_near(readout.channel_mean.chunk(2)[part], x.mean(0), 1e-3)
        assert_near(readout.channel_deviation.chunk(2)[part], x.std(0), 1e-2)


def test_a_recogniser_keeps_its_words_and_gains_letters(w2v, recognisers, spoken, tmp_path):
    start = recognisers("ctc")
    more = write_spoken(tmp_path / "more", ["TWO", "TWO ONE", "SIX TWO", "ONE"])
    arguments = ["finetune", f"checkpoint={start}", f"data={more}", f"valid={spoken}", *SHORT]
    said = w2v(*arguments, "run_dir=run", "optim.lr=0.3")
    assert "It gains 1, which start untrained: w" in said.replace("'", "")
    before, after = (package.load(r).vocabulary["tokens"] for r in (start, "run"))
    assert after["names"] == [*before["names"], "w"] and after["blank"] == before["blank"]

    # That rate ruins it, which is said, and the folder still stands for the start.
    rows = rows_of(tmp_path / "run")
    assert rows[0]["valid_wer"] == 0 < rows[-1]["valid_wer"]
    assert "worse_than_start" in rows[-1]["alarms"]
    assert "the weights that the run started with" in w2v("report", "run_dir=run")
    for text in (said, (tmp_path / "run/report.html").read_text()):
        assert "worse than before the first update" in text
    assert_near(logits("run")[:, :-1], logits(start))

    assert "head and tokens are dropped" in w2v(*arguments, "run_dir=new", "task.keep_head=false")


@pytest.fixture
def fitted(w2v, finetune):
    """The settings that a run of one update chooses."""

    def settings(start, folder, *more):
        arguments = f"checkpoint={start}", f"run_dir={folder}", "trainer.max_updates=1", *more
        w2v(*finetune, "recipe=full", *arguments)
        return flatten(checkpoint_of(Path(folder))["config"])

    return settings


def test_a_recogniser_with_little_to_learn_gets_a_lower_rate(
    fitted, recognisers, published, monkeypatch
):
    monkeypatch.setattr(fit, "_BROAD_WORDS", 3)  # as many as `spoken` has
    broad = fitted(published, "wrong")
    assert (broad["optim.lr"], broad["task.mask_prob"]) == (1e-4, 0.1)
    assert fitted(recognisers("ctc"), "right")["optim.lr"] == 2e-5
    assert fitted(recognisers("ctc"), "right", "trainer.max_updates=2")["optim.lr"] == 2e-5
    assert fitted(recognisers("ctc"), "given", "optim.lr=1e-4")["optim.lr"] == 1e-4


def test_few_words_get_a_lower_rate_unless_their_letters_are_new(fitted, published, monkeypatch):
    narrow = fitted(published, "narrow")
    assert (narrow["optim.lr"], narrow["task.mask_prob"]) == (2e-5, 0)
    other = write_spoken(Path("other").absolute(), ["ONE", "SIX", "ONE SIX", "SIX ONE"])
    other.write_text(other.read_text().replace("SIX", "ΕΞΙ"))
    assert fitted(published, "alphabet", f"data={other}")["optim.lr"] == 1e-4

    monkeypatch.setattr(fit, "_BROAD_WORDS", 6)
    assert fitted(published, "broader")["optim.lr"] == 5e-5
    assert fitted(published, "narrow", "trainer.max_updates=2")["optim.lr"] == 2e-5  # resumed


def test_a_recogniser_that_ends_on_a_separator_must_go_on_doing_so(fitted, recognisers):
    assert not fitted(recognisers("ctc"), "plain")["task.final_separator"]
    model = package.load(recognisers("ctc"))
    separator = model.vocabulary["tokens"]["names"].index("|")
    model.readout.head.output.bias.data[separator] = 1e3
    package.save(model, "ending.pt")
    assert fitted("ending.pt", "ending")["task.final_separator"]


@pytest.mark.parametrize("is_required", [False, True])
def test_single_words_teach_the_separator_only_if_it_is_required(is_required):
    task = make_task({"name": "ctc", "final_separator": is_required}, "log_mel").eval()
    task.inherited = task.vocabulary
    batch = batch_for(task, [4000])
    batch.examples[0].labels = task.labels(["too"])
    bias = task.readout.head.output.bias
    separator = task.tokens.label("|")
    bias.data[separator] = -5  # it has begun to forget
    (gradient,) = torch.autograd.grad(task(batch, 1).sum, bias)
    # The loss is per token, so one whole separator among three letters pulls with a third.
    assert (gradient[separator] < -0.3) == is_required


@pytest.mark.parametrize(("head", "recipe"), [("linear", "full"), ("conv", "frozen")])
def test_naming_a_recognisers_own_head_keeps_it(head, recipe, published, spoken):
    settings = {"checkpoint": published, "data": spoken, "head": head, "run_dir": "run"}
    assert api.resolve("finetune", settings).values["task"]["recipe"] == recipe


@pytest.mark.parametrize("recipe", ["full", "lora"])
def test_an_imported_recogniser_is_trained_whole_or_by_adapters(
    recipe, w2v, finetune, published, monkeypatch, tmp_path
):
    arguments = [*finetune, f"checkpoint={published}", "trainer.recompute=true"]
    arguments += ["recipe=lora" if recipe == "lora" else "head=linear"]  # the head that it has
    assert f"keeps its head and its {len(TOKENS)} tokens" in w2v(*arguments, "run_dir=whole")
    with monkeypatch.context() as patch:
        stop_after(2, patch)
        assert w2v._call(arguments) == 75
    w2v(*arguments)
    assert_same_run(tmp_path / "run", tmp_path / "whole")

    last = "run/checkpoints/last.pt"
    before, after = (package.load(source).encoder.state_dict() for source in (published, last))
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert changed and not any(name.startswith("front") for name in changed)
    assert any("norm" in name for name in changed) == (recipe == "full")
    w2v("export", f"checkpoint={last}", "format=hf", "out=exported")
    assert_near(logits("exported"), logits(last))
    again = yaml.safe_load(w2v(*finetune, "checkpoint=run", "run_dir=next", "--cfg", "job"))
    assert again["task"]["recipe"] == recipe


def test_a_run_stops_early_and_averages_its_best(w2v, spoken, tmp_path):
    arguments = ["finetune", f"data={spoken}", f"valid={spoken}", *FINETUNE, *SHORT]
    arguments += ["allow_overlap=true"]
    arguments += ["trainer.keep_checkpoints=9", "trainer.average_best=2", "optim.lr=0.01"]
    said = w2v(
        *arguments,
        "run_dir=stalled",
        "optim.lr=1e-30",
        "optim.min_lr=0",
        "optim.warmup_updates=0",
        "trainer.early_stop=2",
        "trainer.max_updates=9",
    )
    assert "Stopped early" in said and rows_of(tmp_path / "stalled")[-1]["update"] == 4
    assert "small_validation" in rows_of(tmp_path / "stalled")[-1]["alarms"]

    with pytest.MonkeyPatch.context() as patch:  # a mean wins only by its score, so give it one
        scores = iter([5, 2, 3, 4, 1])
        seen = {}
        patch.setattr(
            FinetuningTask,
            "selection_score",
            lambda _, values: (
                seen.get(values["loss"]) or seen.setdefault(values["loss"], next(scores))
            ),
        )
        w2v(*arguments, "run_dir=run")
    assert rows_of(tmp_path / "run")[-1]["best"]["updates"] == [2, 4]
    names = "best.pt", "update_00000002.pt", "update_00000004.pt"
    best, *members = (checkpoint_of(tmp_path / "run", name)["weights"] for name in names)
    for name, weight in best.items():
        assert_near(weight, (members[0][name] + members[1][name]) / 2)
    # So few characters do not choose the folder's weights.
    assert torch.equal(logits("run"), logits("run/checkpoints/last.pt"))


def test_whole_speakers_are_held_out(w2v, spoken):
    rows = spoken.read_text().splitlines()[1:]
    lines = [f"{spoken.parent}/{row}\tp{number % 9}\n" for number, row in enumerate(rows)]
    Path("list.tsv").write_text("path\ttext\tspeaker\n" + "".join(lines))
    assert "whole speaker" in w2v("check", "data=list.tsv", "recipe=frozen")


def test_a_deep_encoder_gets_a_short_head_and_a_search(w2v, finetune, tmp_path):
    save_variant("w2v-bert", tmp_path / "deep", "Model", num_hidden_layers=12)
    said = w2v(*finetune, "checkpoint=deep", "trainer.max_updates=1")
    task = checkpoint_of(tmp_path / "run")["config"]["task"]
    assert task["consistency"] > 0 and task["head"]["layers"][0][1] == 1
    assert "Trying 14 layers" in said and f"task.layer={task['layer']}. Give that" in said
    last = max(int(name.removeprefix("block.")) for name in task["layer"].split("+"))
    assert f"block.{last}" in package.load("run").layer_names()


def test_the_language_models_weight_is_tuned_on_the_runs_validation(w2v, recognisers, spoken):
    Path("text.txt").write_text("one six three\nthree one\nsix one\n")
    arguments = "transcribe", f"checkpoint={recognisers('ctc')}", f"data={spoken}", "lm=text.txt"
    said = w2v(*arguments, "out=words.txt")
    assert "On 27 utterances" in said and "the WER from 0.0 to 0.0" in said
    given = w2v(*arguments, "lm_weight=1", "prior_weight=0.3", "out=given.txt")
    assert "Decoding with" not in given and "WER 0.00" in given


def test_a_weight_is_tuned_without_the_validations_own_sentences(w2v, recognisers, spoken):
    texts = [line.split("\t")[1] for line in spoken.read_text().splitlines()[1:]]
    Path("text.txt").write_text("".join(f"{text.title()}.\n" for text in [*texts, "this", "sixth"]))
    arguments = "transcribe", f"checkpoint={recognisers('ctc')}", f"data={spoken}", "lm=text.txt"
    said = w2v(*arguments, "unknown_score=null", "out=words.txt")
    assert "tuned without them" in said and "the WER from 0.0 to 100.0" in said
    assert "WER 0.00" in said  # the audio itself is decoded with the whole text


def test_a_language_model_that_harms_the_validation_set_is_not_used(w2v, recognisers, spoken):
    Path("text.txt").write_text("sit tree\non sit\n")
    arguments = "transcribe", f"checkpoint={recognisers('ctc')}", f"data={spoken}", "lm=text.txt"
    said = w2v(*arguments, "unknown_score=-500", "out=words.txt")
    assert "text.txt is not used" in said and "WER 0.00" in said
    assert "WER 0.00" not in w2v(*arguments, "unknown_score=-500", "lm_weight=1", "out=forced.txt")


def test_the_suggested_command_reads_the_list_as_the_run_did(w2v, spoken):
    shutil.copy(spoken, "moved.tsv")
    lists = "data=moved.tsv", "valid=moved.tsv", "allow_overlap=true", f"audio_root={spoken.parent}"
    said = w2v("finetune", *lists, *FINETUNE, *SHORT, "run_dir=run", "trainer.max_updates=1")
    suggested = said.partition("Next:\n  w2v ")[2].splitlines()[0]
    assert "\nWER " in w2v.shown(*shlex.split(suggested))


def test_a_small_convnet_is_fine_tuned_whole_at_many_speeds(w2v, spoken, tmp_path):
    w2v("train", f"data={spoken}", *smallest("convnet"), "trainer.max_updates=1", "run_dir=start")
    w2v("finetune", f"data={spoken}", "checkpoint=start", "trainer.max_updates=4", "run_dir=run")
    config = checkpoint_of(tmp_path / "run")["config"]
    assert (config["task"]["recipe"], config["optim"]["lr"]) == ("full", 0.001)
    assert len(config["augment"]["speeds"]) > 1
