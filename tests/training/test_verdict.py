"""The verdict says only what was measured, and decides the exit status and the folder's weights."""

import random
from pathlib import Path

import pytest

from tests.helpers import FINETUNE, rows_of, smallest, write_spoken
from w2v.registry import TASKS
from w2v.tasks import CtcTask, Wav2VecTask
from w2v.training.alarms import Health
from w2v.training.verdict import State, Verdict

SETTINGS = {"optim.warmup_updates": 100, "trainer.patience": 1000, "trainer.max_updates": 2000}
FALLING = {"loss": 0.3, "chance": 0.44, "valid_loss": 0.3}
FLAT = {"loss": 0.44, "chance": 0.44, "valid_loss": 0.44}
# The teacher of docs/extending.md, but so quick that its targets become trivial.
TEACHER = """
import copy, dataclasses, torch, w2v

@dataclasses.dataclass
class Config:
    name: str = "hasty"

class Hasty(w2v.Task):
    def __init__(self, config, model):
        super().__init__()
        self.config, self.model = config, model
        self.teacher = copy.deepcopy(model).requires_grad_(False)
        self.head = torch.nn.Linear(*[model.layer_widths()["c"]] * 2)

    def admit(self, utterance, samples):
        return w2v.Accept(self.model.geometry.frames(samples) // 3)

    def prepare(self, utterance, audio, rng):
        frames = self.model.geometry.frames(len(audio))
        return w2v.Example(utterance, audio, {"hidden": rng.permutation(frames) < frames // 3})

    def forward(self, batch, update):
        if not batch.examples:
            batch = self.dummy_batch(batch)
        with torch.no_grad():
            targets = self.teacher.eval()(batch.waveforms, batch.lengths).c
        hidden = batch.extra("hidden", targets.shape[1])
        c = self.model(batch.waveforms, batch.lengths, mask=hidden).c
        errors = (self.head(c) - targets).square().mean(2)
        return w2v.Loss(errors.where(hidden, 0.0).sum(), hidden.sum())

    def after_update(self, update):
        for teacher, student in zip(self.teacher.parameters(), self.model.parameters()):
            teacher.lerp_(student, 0.1)

w2v.register_task("hasty", Config, Hasty)
"""


def scored(name, value, log_mel, random_weights):
    return {name: value, f"{name}_log_mel": log_mel, f"{name}_random": random_weights}


def errors(cer, chance=None):
    return {"loss": 1.0, "valid_loss": 1.0, "valid_cer": cer, "valid_cer_chance": chance}


@pytest.mark.parametrize(
    ("update", "values", "while_running", "when_finished"),
    [
        (50, FALLING, State.TOO_EARLY, State.LOSS_FALLS),
        (50, FLAT, State.TOO_EARLY, State.TOO_SHORT),
        (500, {"loss": 0.3, "chance": 0.44}, State.TOO_EARLY, State.LOSS_FALLS),
        (500, FALLING, State.LOSS_FALLS, State.LOSS_FALLS),
        (1000, FLAT, State.NOT_LEARNT, State.NOT_LEARNT),
        (500, FALLING | scored("evaluate_rank", 90, 20, 30), State.LOSS_FALLS, State.LOSS_FALLS),
        (500, FALLING | scored("evaluate_cer", 50, 60, 70), State.BETTER, State.BETTER),
        (500, FALLING | scored("evaluate_cer", 65, 60, 70), State.NO_BETTER, State.NO_BETTER),
        (500, FALLING | scored("evaluate_cer", 69, 78, 70), State.NO_BETTER, State.NO_BETTER),
        (500, FALLING | scored("evaluate_pnmi", 0.3, 0.2, 0.3), State.NO_BETTER, State.NO_BETTER),
        (500, FALLING | {"alarms": ["slow_data"]}, State.LOSS_FALLS, State.LOSS_FALLS),
        (500, FALLING | {"alarms": ["collapse"]}, State.COLLAPSED, State.COLLAPSED),
        (500, FALLING | {"alarms": ["divergence"]}, State.DIVERGED, State.DIVERGED),
    ],
)
def test_the_verdict_on_pre_training(update, values, while_running, when_finished):
    rows = [{"update": 1, "loss": 1.0, "chance": 0.44}, {"update": update, **values}]
    assert Verdict(Wav2VecTask, SETTINGS, rows, is_finished=False).state is while_running
    settings = SETTINGS | {"trainer.max_updates": update}
    assert Verdict(Wav2VecTask, settings, rows, is_finished=True).state is when_finished


@pytest.mark.parametrize(
    ("start", "update", "values", "while_running", "when_stopped_early"),
    [
        (100, 50, {"loss": 1.0}, State.TOO_EARLY, State.TOO_SHORT),
        (100, 500, errors(55, chance=95), State.LEARNT, State.LEARNT),
        (100, 500, errors(55, chance=60), State.TOO_EARLY, State.NOT_LEARNT),
        (100, 1000, errors(85), State.NOT_LEARNT, State.NOT_LEARNT),
        (5, 500, errors(5, chance=95), State.NO_BETTER_THAN_START, State.NO_BETTER_THAN_START),
    ],
)
def test_a_recogniser_is_judged_by_its_errors(
    start, update, values, while_running, when_stopped_early
):
    rows = [{"update": 0, **errors(start), "loss": None}, {"update": 1, "loss": 9.0}]
    rows.append({"update": update, **values})
    assert Verdict(CtcTask, SETTINGS, rows, is_finished=False).state is while_running
    assert Verdict(CtcTask, SETTINGS, rows, is_finished=True).state is when_stopped_early


@pytest.mark.parametrize(
    ("alarms", "stands_for_best"),
    [([], True), (["small_validation"], False), (["small_validation", "worse_than_start"], True)],
)
def test_a_small_validation_set_does_not_choose_the_recogniser(alarms, stands_for_best):
    rows = [{"update": 2000, **errors(10), "alarms": alarms}]
    assert Verdict(CtcTask, SETTINGS, rows, is_finished=True).stands_for_best is stands_for_best


def test_the_verdict_gives_the_start_and_best_pt_only_where_they_add_something():
    def said(start, best_update):
        best = {"updates": [best_update], "cer": 9.0}
        rows = [{"update": 0, **errors(start), "loss": None}]
        rows.append({"update": 2000, **errors(10), "best": best})
        return str(Verdict(CtcTask, SETTINGS, rows, is_finished=True))

    result = "Learnt. At update 2000: loss 1.000, validation loss 1.000, CER 10.00."
    assert said(start=100, best_update=2000) == result
    assert said(start=20, best_update=1500) == (
        f"{result} At the start: validation loss 1.000, CER 20.00. "
        "Naming the folder loads best.pt, the weights of update 1500: CER 9.00."
    )


@pytest.mark.parametrize(
    ("task", "first", "last", "alarms"),
    [
        # These are measured: wav2vec_tiny as it leaves chance, the example plug-in, and a teacher.
        (Wav2VecTask, {"loss": 3.0, "chance": 0.31}, {"loss": 0.3, "effective_rank": 1.09}, []),
        (Wav2VecTask, {"loss": 1.0}, {"loss": 0.57, "effective_rank": 6.0}, []),
        (Wav2VecTask, {"loss": 1.4}, {"loss": 0.07, "effective_rank": 2.35}, ["collapse"]),
        (Wav2VecTask, {"loss": 3.0, "chance": 0.31}, {"effective_rank": 1.02}, ["collapse"]),
        (CtcTask, {"loss": 9.0}, {"loss": 0.1, "effective_rank": 1.02}, []),
    ],
)
def test_one_validation_is_enough_to_show_a_collapse(task, first, last, alarms):
    health = Health(task, patience=1000)
    row = first | {"data_wait_share": 0}
    assert health.observe(row | {"update": 1}) == []
    assert health.observe(row | {"update": 290}) == []
    assert health.observe(row | last | {"update": 300, "valid_loss": last.get("loss")}) == alarms


def test_features_that_lose_to_log_mel_are_no_better_than_a_baseline(w2v, micro, spoken):
    rows = [row.split("\t") for row in spoken.read_text().splitlines()[1:]]
    lines = [f"{spoken.parent / path}\t{text.split()[0]}\n" for path, text in rows]
    Path("train.tsv").write_text("path\tlabel\n" + "".join(lines[:18]))
    Path("test.tsv").write_text("path\tlabel\n" + "".join(lines[18:]))
    said = w2v(*micro, "probe.train=train.tsv", "probe.test=test.tsv", "loader.workers=0")
    row = rows_of(Path("run"))[-1]
    assert row["loss"] < rows_of(Path("run"))[0]["loss"]
    assert row["probe_accuracy"] <= row["probe_accuracy_log_mel"]
    assert "Verdict: No better than a baseline, by probe accuracy" in said
    last_update = said.partition("update 12/12")[2].partition("Finished")[0]
    assert f"(log-mel {row['probe_accuracy_log_mel']:.1%}, random weights" in last_update


def test_a_plug_in_whose_loss_falls_by_collapsing_has_failed(w2v, corpus):
    Path("hasty.py").write_text(TEACHER)
    arguments = ["train", f"data={corpus}", "run_dir=run", *smallest("convnet"), "task=hasty"]
    arguments += ["plugins=[hasty.py]", "trainer.max_updates=200", "trainer.log_every=20"]
    try:
        message = w2v.refuses(*arguments, "optim.lr=0.01", "loader.workers=0")
    finally:
        TASKS.pop("hasty")
    rows = rows_of(Path("run"))
    assert "has failed. Collapsed." in message
    assert rows[-1]["loss"] < rows[0]["loss"] / 5
    assert all(rows[-1][f"rank_{layer}"] >= 1 for layer in ("z", "block.0", "block.1", "c"))


def test_a_recogniser_of_shuffled_transcripts_did_not_learn(w2v, tmp_path):
    listing = write_spoken(tmp_path / "digits", ["ONE", "FIVE", "NINE"] * 20)
    rows = [row.split("\t") for row in listing.read_text().splitlines()[1:]]
    texts = random.Random(0).sample([text for _, text in rows], len(rows))
    lines = [f"digits/{path}\t{text}\n" for (path, _), text in zip(rows, texts, strict=True)]
    Path("train.tsv").write_text("path\ttext\n" + "".join(lines[:30]))
    Path("valid.tsv").write_text("path\ttext\n" + "".join(lines[30:]))
    arguments = ["finetune", "data=train.tsv", "valid=valid.tsv", "run_dir=run", *FINETUNE]
    arguments += ["trainer.max_updates=100", "trainer.patience=100", "optim.lr=0.02"]
    message = w2v.refuses(*arguments, "loader.workers=0")
    assert "has failed. Did not learn." in message
    assert len(message) < 350 and "validation set has under" not in message
    rows = rows_of(Path("run"))
    assert rows[-1]["loss"] < rows[1]["loss"] / 2
    assert rows[-1]["valid_cer"] < 70  # which would be a fair result if the words were many
