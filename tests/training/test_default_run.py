"""What `w2v train` does without model=, and how a stored run outlives a change of the defaults."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tests.checkpoints.published import as_fairseq, save_variant
from tests.helpers import MICRO, checkpoint_of
from w2v import api
from w2v.recipes.fit import compare_with_paper, fit
from w2v.training.config import TrainConfig

SHORT = "trainer.max_updates=2", "trainer.batch_seconds=2", "loader.workers=0"


@pytest.fixture
def has_gpu(monkeypatch):
    return lambda present: monkeypatch.setattr(torch.cuda, "is_available", lambda: present)


def fitted(hours, **settings):
    job = api.resolve("train", {"data": "audio", **settings}).job()
    selection = SimpleNamespace(rows=None, index=SimpleNamespace(hours=lambda rows: hours))
    corpus = SimpleNamespace(split=(selection, None))
    config = fit(job.config, job.defaults, None, corpus, None, None).config
    return config.trainer.batch_seconds, config.trainer.max_updates


def store_as_an_earlier_release(run, lacking):
    """Without the record of the model that w2v chose, and without some settings."""
    stored = checkpoint_of(run)
    stored["version"] = 3
    del stored["private_file"], stored["defaults"]["model"], stored["defaults"]["chosen"]
    for key in lacking:
        group, name = key.split(".")
        del stored["config"][group][name]
        stored["defaults"]["keys"] = [other for other in stored["defaults"]["keys"] if other != key]
    torch.save(stored, run / "checkpoints" / f"update_{stored['update']:08d}.pt")


@pytest.mark.parametrize(
    ("gpu", "settings", "model"),
    [
        (False, {"data": "audio"}, "wav2vec_small"),
        (True, {"data": "audio"}, "wav2vec_large"),
        (True, {"data": "audio", "trainer.device": "cpu"}, "wav2vec_small"),
        (False, {"data": "audio", "trainer.device": "cuda"}, "wav2vec_large"),
        (True, {"data": "demo"}, "wav2vec_tiny"),
        (True, {"data": "audio", "model": "conformer_tiny"}, "conformer_tiny"),
    ],
)
def test_the_model_suits_the_machine(gpu, settings, model, has_gpu, w2v):
    has_gpu(gpu)
    for command in ("train", "check", "doctor"):
        assert api.resolve(command, settings).defaults["presets"]["model"] == model


def test_only_a_run_without_a_model_is_fitted_to_the_corpus(has_gpu, w2v):
    has_gpu(True)
    assert fitted(960) == fitted(50_000) == fitted(1, model="wav2vec_large") == (1500, 400_000)
    assert fitted(240) == (750, 200_000)
    assert fitted(0.001) == (93.75, 1_000)
    assert fitted(240, trainer={"batch_seconds": 3000, "max_updates": 7}) == (3000, 7)
    has_gpu(False)
    batch, updates = fitted(1, model="wav2vec_small")
    assert fitted(2) == fitted(5) == (batch, updates)
    assert fitted(20) == (batch, 2 * updates)
    assert fitted(0.2) == (batch, 20 * 720 / batch)
    assert fitted(50_000) == (batch, 100_000)


def test_the_log_begins_with_the_choice_and_its_cost(w2v, corpus):
    out = w2v("train", f"data={corpus}", "trainer.device=cpu", *SHORT)
    before_training = out.partition("update 1/2")[0]
    assert "The model is wav2vec_small, the default on a CPU" in before_training
    assert "give model=NAME" in before_training
    assert f"folder is runs/wav2vec_small-{corpus.name}" in before_training
    assert "This will take about" in before_training
    assert "paper" not in out


@pytest.mark.parametrize("folder", [{}, {"run_dir": "run"}])
def test_a_resume_keeps_its_model_and_length_on_any_device(folder, w2v, corpus, has_gpu):
    has_gpu(False)
    settings = {"data": str(corpus), "loader.workers": 0, **folder}
    run = api.train(**settings, trainer={"max_epochs": 1})
    has_gpu(True)
    job = api.resolve("train", settings | {"trainer.max_epochs": 1}).job()
    assert job.settings == run.config.to_dict()


def test_a_shorthand_on_a_resume_leaves_the_fitted_length(w2v, corpus, monkeypatch):
    monkeypatch.setattr("w2v.recipes.fit._FEWEST_UPDATES", 5)
    monkeypatch.setattr("w2v.data.index.CorpusIndex.hours", lambda *_: 1e-9)
    command = "train", f"data={corpus}", "run_dir=run", "trainer.device=cpu", *SHORT[1:]
    assert "To suit this corpus: trainer.max_updates=5" in w2v(*command)
    assert "The run is finished" in w2v(*command, "trainer=preemptible")
    assert "holds a different run" in w2v.refuses(*command, "optim=inverse_sqrt")


def test_a_run_of_the_earlier_default_resumes_but_one_that_named_it_does_not(w2v, corpus):
    command = "train", f"data={corpus}", *MICRO[1:]
    w2v(*command, "model=wav2vec_tiny", "trainer.max_updates=2")
    assert api.resolve("train", {"data": corpus, "trainer.device": "cpu"}).defaults["presets"][
        "model"
    ] == ("wav2vec_small")
    store_as_an_earlier_release(Path(f"runs/wav2vec_tiny-{corpus.name}"), ["trainer.paper_hours"])
    assert "Resuming after update 2" in w2v(*command, "trainer.max_updates=3")


def test_a_setting_that_is_newer_than_a_run_stays_off(w2v, corpus):
    command = "train", f"data={corpus}", "model=wav2vec_large", "run_dir=run", *MICRO[1:]
    w2v(*command, "trainer.max_updates=2")
    store_as_an_earlier_release(Path("run"), ["trainer.paper_hours"])
    assert "Resuming after update 2" in w2v(*command, "trainer.max_updates=3")
    assert checkpoint_of(Path("run"))["config"]["trainer"]["paper_hours"] is None


def test_a_smaller_run_is_told_its_share_of_the_papers_audio(w2v, capfd):
    def said(**trainer):
        job = api.resolve(
            "train", {"data": "audio", "model": "wav2vec2_base", "trainer": trainer}
        ).job()
        config = TrainConfig.from_dict(job.settings)
        plan = SimpleNamespace(
            batch_samples=16_000 * config.trainer.batch_seconds,
            drawn_samples=np.array([960 * 3600 * 16_000]),
            updates_per_epoch=600,
        )
        compare_with_paper(config, plan)
        return capfd.readouterr().out

    assert not said()
    assert "25% of the 622,222 hours" in said(batch_seconds=1400)
    assert "2.5% of the 622,222 hours" in said(max_updates=10_000)


def test_continued_pretraining_keeps_its_objective(w2v, corpus):
    w2v("train", f"data={corpus}", "run_dir=first", *MICRO, "task=wav2vec_infonce", *SHORT)
    task = api.resolve("train", {"data": "audio", "init_from": "first"}).values["task"]
    assert (task["name"], task["loss"]) == ("wav2vec", "infonce")


@pytest.mark.parametrize(
    ("head", "task"),
    [("ForPreTraining", "masked_contrastive"), ("ForCTC", "best_rq"), ("Model", "best_rq")],
)
def test_a_start_without_its_quantiser_gets_fixed_targets(head, task, w2v, tmp_path):
    model, _ = save_variant("xls-r", tmp_path / "folder", head)
    torch.save(as_fairseq(model), "fairseq.pt")
    for start in ("folder", "fairseq.pt"):
        assert (
            api.resolve("train", {"data": "a", "init_from": start}).values["task"]["name"] == task
        )
    assert fitted(10, init_from="folder")[0] == 87.5
