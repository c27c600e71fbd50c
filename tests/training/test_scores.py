"""The scores of evaluate.*, and the checkpoints that a run keeps for later ones."""

from pathlib import Path

import pytest

from tests.helpers import checkpoint_of, rows_of, run
from w2v.evaluation.scores import LabelledSet
from w2v.training.metrics import scalars


@pytest.fixture
def listing(spoken, tmp_path):
    """Six utterances with their text. The run's corpus has none of them."""
    rows = spoken.read_text().splitlines()[1:7]
    path = tmp_path / "labelled.tsv"
    path.write_text("path\ttext\n" + "".join(f"{spoken.parent}/{row}\n" for row in rows))
    return path


def test_a_score_is_logged_and_chooses_the_best_across_a_resume(w2v, micro, listing, monkeypatch):
    cers = iter([70.0, 40.0, 65.0])
    baselines = {"random weights": {"cer": 80.0, "rank": 9.0}, "log-mel": {"cer": 60, "rank": 8.0}}
    monkeypatch.setattr(LabelledSet, "baselines", lambda *_: baselines)
    monkeypatch.setattr(
        LabelledSet,
        "score",
        lambda *_: {"z": {"cer": next(cers), "rank": 3.0}, "c": {"cer": 90.0, "rank": 5.0}},
    )
    arguments = [*micro, f"evaluate.data={listing}", "trainer.best_by=evaluate_cer"]
    arguments += ["trainer.validate_every=2", "loader.workers=0"]
    w2v(*arguments, "trainer.max_updates=4")
    said = w2v(*arguments, "trainer.max_updates=6")
    assert "probe CER 65.0 (log-mel 60.0, random weights 80.0)" in said
    assert "Verdict: Better than both baselines" in said and "weights of update 4" in said
    assert checkpoint_of(Path("run"))["stands_for_best"]
    assert checkpoint_of(Path("run"), "best.pt")["update"] == 4
    tags = scalars(rows_of(Path("run"))[-1])
    assert [tags[f"evaluate_cer/{name}"] for name in ("best", "c", "log_mel")] == [65, 90, 60]

    assert "evaluate.layer was all" in w2v.refuses(*arguments, "evaluate.layer=c")
    message = w2v.refuses(*arguments, "trainer.best_by=evaluate_pnmi", "run_dir=other")
    assert "not measured in this run, which has evaluate_cer" in message


def test_two_ranks_score_audio_that_they_never_train_on(w2v, micro, corpus, tmp_path):
    scored = f"evaluate.data={corpus / 'u11.wav'}"
    done = run(*micro, scored, "trainer.max_updates=2", "trainer.devices=2", cwd=tmp_path)
    assert "training on 10 utterances" in done.stdout
    assert "u11.wav" in Path("run/rejected.tsv").read_text()
    row = rows_of(Path("run"))[-1]
    assert min(row[f"evaluate_rank_{name}"] for name in ("z", "c", "log_mel", "random")) > 1
    assert "has been training on audio" in w2v.refuses(*micro, f"evaluate.data={corpus}/u10.wav")


def test_kept_checkpoints_outlast_a_resume_without_the_setting(w2v, micro):
    arguments = [*micro, "trainer.keep_checkpoints=1", "loader.workers=0"]
    w2v(*arguments, "trainer.keep_every=2", "trainer.max_updates=5")
    w2v(*arguments, "trainer.max_updates=6")
    kept = sorted(path.name for path in Path("run/checkpoints").glob("kept_*"))
    assert [checkpoint_of(Path("run"), name)["update"] for name in kept] == [2, 4]
