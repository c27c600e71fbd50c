import json
from pathlib import Path

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.helpers import assert_same_run, rows_of, write_audio
from w2v.data.demo import speak
from w2v.evaluation import linear


@pytest.fixture
def words(tmp_path):
    """Three words from three voices. Takes 0 to 3 train; takes 4 and 5 test."""
    rng, tables = np.random.default_rng(0), {"train": "", "test": ""}
    for voice in range(3):
        for word in ("ONE", "SIX", "EIGHT"):
            for take in range(6):
                name = f"{word}-{voice}-{take}.wav"
                write_audio(tmp_path / name, speak([word], voice, rng))
                tables["train" if take < 4 else "test"] += f"{name},{word},{voice}\n"
    for name, rows in tables.items():
        (tmp_path / f"{name}.csv").write_text("path,label,speaker\n" + rows)


def scores():
    return json.loads(Path("scores.json").read_text())


def test_utterance_labels_beside_two_baselines(w2v, trained, words):
    probe = "probe", f"checkpoint={trained}", "out=scores.json"
    out = w2v(*probe, "train=train.csv", "test=test.csv")
    assert list(scores()) == ["trained", "random weights", "log-mel"]
    assert scores()["log-mel"] == 1
    assert f"{scores()['trained']:.1%}" in out
    assert "one speaker at a time" in w2v(*probe, "train=[train.csv,test.csv]")
    assert scores()["log-mel"] > 0.8
    # With two test labels swapped, only the third word can be right.
    text = Path("test.csv").read_text()
    Path("test.csv").write_text(
        text.replace(",ONE", ",six").replace(",SIX", ",ONE").replace("six", "SIX")
    )
    w2v(*probe, "train=train.csv", "test=test.csv")
    assert scores()["log-mel"] == pytest.approx(1 / 3)


def test_what_is_tested_on_is_not_trained_on(w2v, trained, words):
    probe = "probe", f"checkpoint={trained}", "out=scores.json"
    w2v(*probe, "train=train.csv", "test=test.csv")
    apart = scores()
    assert "not train on 18 utterances" in w2v(
        *probe, "train=[test.csv,train.csv]", "test=test.csv"
    )
    assert scores() == apart
    assert "different audio" in w2v.refuses(*probe, "train=test.csv", "test=test.csv")


def test_frame_labels_from_alignments(w2v, trained, tmp_path):
    rng, lines = np.random.default_rng(0), [";; made by the test"]
    for name in ("train/a", "train/b", "test/c"):
        hertz = rng.choice([300, 1500, 4000], size=12)
        audio = 0.3 * np.sin(2 * np.pi * np.repeat(hertz, 4000) * np.arange(48000) / 16000)
        write_audio(tmp_path / f"{name}.wav", audio + 0.01 * rng.standard_normal(48000))
        lines += [f"{name[-1]} 1 {i / 4} 0.25 {label}" for i, label in enumerate(hertz)]
    write_audio(tmp_path / "train" / "unaligned.wav", audio)
    Path("tones.ctm").write_text("\n".join(lines))
    out = w2v(
        "probe",
        f"checkpoint={trained}",
        "train=train",
        "test=test",
        "alignments=tones.ctm",
        "out=scores.json",
    )
    assert scores()["log-mel"] > 0.95
    assert "leaves out 1 utterance." in out


def test_thinning_does_not_favour_the_start_of_an_utterance(w2v, trained, tmp_path):
    """A quiet tenth is labelled sil, and the rest at random, so 55% is the most possible."""
    rng = np.random.default_rng(0)
    lines = []
    for name in (f"{part}/{part}{number}" for part in ("train", "test") for number in range(40)):
        audio = rng.normal(0, 0.1, 8000)
        audio[:800] *= 0.01
        write_audio(tmp_path / f"{name}.wav", audio)
        labels = ["sil", *rng.choice(["a", "b"], 9)]
        lines += [f"{Path(name).name} 1 {i / 20} 0.05 {label}" for i, label in enumerate(labels)]
    Path("phones.ctm").write_text("\n".join(lines))
    sets = "train=train", "test=test", "alignments=phones.ctm", "max_frames=40"
    w2v("probe", f"checkpoint={trained}", *sets, "out=scores.json")
    assert max(scores().values()) < 0.75


def test_missing_labels_are_explained(w2v, trained, corpus):
    assert "a column named label" in w2v.refuses(
        "probe", f"checkpoint={trained}", f"train={corpus}"
    )


def test_a_probe_at_each_validation_is_logged_and_changes_nothing(
    w2v, micro, trained, words, tmp_path
):
    w2v(*micro, "trainer.validate_every=6", "probe.train=train.csv", "probe.test=test.csv")
    board = EventAccumulator(str(tmp_path / "run" / "tensorboard")).Reload()
    assert [event.step for event in board.Scalars("probe/accuracy")] == [6, 12]
    assert rows_of(tmp_path / "run")[-1]["probe_accuracy_log_mel"] == 1
    assert_same_run(tmp_path / "run", trained)


def test_the_classifier_reaches_the_best_possible_accuracy():
    torch.manual_seed(0)
    labels = torch.randint(2, (8000,))
    x = torch.randn(8000, 10) + torch.eye(10)[0] * (2 * labels[:, None] - 1)
    fit = linear.fit_and_score(
        (x[None, :4000] * 1e3, labels[:4000]),
        torch.arange(4000),
        (x[None, 4000:] * 1e3, labels[4000:]),
    )
    assert fit.accuracy == pytest.approx(0.841, abs=0.015)  # unit Gaussians two apart


def test_the_weighted_sum_finds_the_layer_that_tells():
    torch.manual_seed(0)
    labels = torch.randint(2, (4000,))
    x = torch.randn(3, 4000, 10)
    x[1, :, 0] += 2 * labels - 1
    halves = [(x[:, part], labels[part]) for part in (slice(2000), slice(2000, None))]
    fit = linear.fit_and_score(halves[0], torch.arange(2000), halves[1])
    assert fit.accuracy > 0.82 and fit.shares[1] > 0.8


def test_the_weighted_sum_shares_among_layers_that_tell_as_much():
    torch.manual_seed(0)
    labels = torch.arange(440) % 2
    x = torch.randn(3, 440, 200) + 0.1 * (2 * labels[:, None] - 1)
    parts = [(x[:, part], labels[part]) for part in (slice(40), slice(40, None))]
    fit = linear.fit_and_score(parts[0], torch.arange(40), parts[1])
    assert max(fit.shares) < 0.5


@pytest.mark.parametrize("frames", [False, True])
def test_all_layers_give_what_each_gives_alone_and_a_plot(frames, w2v, trained, spoken, tmp_path):
    rows = [f"s{n}\t{spoken.parent}/s{n:02d}.wav\t{n % 9}\n" for n in (0, 1, 9, 10, 18, 19)]
    (tmp_path / "train.tsv").write_text("id\tpath\tlabel\n" + "".join(rows[:4]))
    (tmp_path / "test.tsv").write_text("id\tpath\tlabel\n" + "".join(rows[4:]))
    spans = (f"s{n} 1 0 0.12 sil\ns{n} 1 0.12 0.3 w{n % 9}\n" for n in (0, 1, 9, 10, 18, 19))
    (tmp_path / "a.ctm").write_text("".join(spans))
    command = ["probe", f"checkpoint={trained}", "train=train.tsv", "test=test.tsv"]
    command += ["alignments=a.ctm"] * frames
    w2v(*command, "out=one.json")
    assert w2v(*command, "layer=all", "out=all.json").count("log-mel") == 1
    one, every = (json.loads((tmp_path / f"{name}.json").read_text()) for name in ("one", "all"))
    together = [every[name] for name in ("c", "random weights", "log-mel")]
    assert together == pytest.approx(list(one.values()), abs=0.02)
    assert {"encoder.0", "z", "aggregator.0", "weighted sum"} < set(every)
    assert sum(every["weights"].values()) == pytest.approx(1)
    assert (tmp_path / "all.png").read_bytes().startswith(b"\x89PNG")
