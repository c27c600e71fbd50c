"""`w2v finetune unlabelled=`, on real spoken digits."""

import csv
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile as sf

import w2v as package
from tests.helpers import FINETUNE, WORDS, checkpoint_of, run, shared, smallest, write_audio
from w2v.data.audio.read import read_audio
from w2v.data.scan import scan
from w2v.data.stores.base import Rows
from w2v.data.utterance import Utterance
from w2v.errors import W2VError
from w2v.inference.journal_store import JournalStore
from w2v.inference.tuning import Rates
from w2v.recipes import pseudo_labels, self_training
from w2v.recipes.feature_cache import FeatureCache
from w2v.text.normalise import Normaliser

DIGITS = (1, 4, 6)
QUICK = [*FINETUNE, "loader.workers=0", "trainer.log_every=50", "trainer.validate_every=50"]
LEARNS = ["trainer.max_updates=150", "optim.lr=0.01", "task.head.layers=[[48,9],[48,9]]"]
FROZEN = ["task.layer=c", "task.log_mel=true", "trainer.precision=fp32", "trainer.average_best=1"]


def clip(digit, take):
    return read_audio(Utterance("", str(shared(f"data/fsdd/{digit}_jackson_{take}.flac"))))


def table(path):
    return list(csv.DictReader(Path(path).read_text().splitlines(), delimiter="\t"))


@pytest.fixture(scope="module")
def field(made_once):
    """One recording of digits between long pauses, whose first are transcribed, and some noise."""

    def record(folder):
        rng = np.random.default_rng(0)
        parts = []
        rows = []
        for take in range(8):
            for digit in DIGITS:
                start = sum(map(len, parts)) / 16_000 + 2.3
                parts += [rng.normal(0, 1e-3, 40_000), clip(digit, take)]
                end = sum(map(len, parts)) / 16_000 + 0.2
                rows.append(f"recordings/talk.wav\t{start:.3f}\t{end:.3f}\t{WORDS[digit]}\n")
        write_audio(folder / "recordings/talk.wav", np.concatenate(parts))
        write_audio(folder / "recordings/silence.wav", np.zeros(48_000))
        shutil.copy(sorted(shared("data/noise").rglob("*.flac"))[0], folder / "recordings")
        write_audio(folder / "clip.wav", np.pad(clip(4, 20), 3200))
        header = "path\tstart\tend\ttext\n"
        (folder / "train.tsv").write_text("".join([header, *rows[:9], "clip.wav\t\t\t\n"]))
        (folder / "dev.tsv").write_text("".join([header, *rows[9:15]]))
        (folder / "words.txt").write_text("".join(f"{WORDS[digit]} and\n" for digit in DIGITS))

    return made_once("field", record)


@pytest.fixture
def finetune(field):
    data = [f"data={field}/train.tsv", f"valid={field}/dev.tsv", f"unlabelled={field}/recordings"]
    return ["finetune", *data, f"lm={field}/words.txt", "run_dir=run", *QUICK]


@pytest.fixture(scope="module")
def encoder(field, made_once):
    def pretrain(folder):
        data = f"data={field}/recordings/talk.wav"
        run("train", data, *smallest("wav2vec2"), "trainer.max_updates=1", f"run_dir={folder}")

    return made_once("field-encoder", pretrain)


def test_only_new_speech_is_learnt_from_and_validation_chooses(w2v, finetune, field, monkeypatch):
    said = w2v(*finetune, *LEARNS)
    assert said.index("of it for the encoder") < said.index("update 50/150")
    rows = table("run/self-training/transcripts.tsv")
    assert {Path(row["path"]).name for row in rows} == {"talk.wav", "clip.wav"}
    talk = [row for row in rows if row["start"]]
    assert min(float(row["start"]) for row in talk) > float(table(field / "dev.tsv")[-1]["end"])
    assert [row["text"] for row in talk] == [WORDS[digit] for digit in DIGITS] * 3
    assert all(row["id"] == f"talk-{round(1000 * float(row['start'])):08}" for row in talk)
    (student,) = Path("run/self-training").glob("student-*")
    assert "training on 19 utterances" in said and "Starting from" not in said
    assert "labelled-1.tsv: reading" not in said
    assert re.search(r"greedy +CER [\d.]+ -> [\d.]+ +WER", said)

    def stands_for():
        return package.load("run").readout.head.output.bias

    def launched_again(first, second):
        """Nothing trains again, so only the verdict of validation differs."""
        verdicts = iter([Rates(first, first), Rates(second, second)])
        monkeypatch.setattr(self_training, "_rates", lambda transcriber: [next(verdicts)])
        said = w2v(*finetune, *LEARNS)
        assert "update 50/150" not in said and "To train on" not in said
        return said

    assert "keeps the first one" in launched_again(10, 11)
    teachers = stands_for()
    assert "The new recogniser is better" in launched_again(10, 9)
    assert stands_for().equal(package.load(student).readout.head.output.bias)
    assert not stands_for().equal(teachers)
    assert package.transcribe("run", sf.read(field / "clip.wav")[0])[0].calibrated
    assert str(field).encode() not in Path("run/checkpoints/self-trained.pt").read_bytes()

    alone = [word for word in finetune if not word.startswith(("unlabelled=", "lm="))]
    assert "stands for its own recogniser again" in w2v(*alone, *LEARNS)
    assert stands_for().equal(teachers)


def test_a_frozen_encoder_hears_each_segment_once_even_if_it_is_interrupted(
    w2v, finetune, encoder, monkeypatch
):
    encoded = []
    write = FeatureCache.write
    put = JournalStore.put

    def writing(self, audio, features):
        encoded.append(self.path_of(audio))
        write(self, audio, features)

    def interrupting(self, row, result):
        self.read()
        if self.out.name == "transcripts" and len(list(self.results())) == 4:
            raise W2VError("The power fails.")
        put(self, row, result)

    arguments = *finetune, *LEARNS, f"checkpoint={encoder}", "recipe=frozen", *FROZEN
    monkeypatch.setattr(FeatureCache, "write", writing)
    with monkeypatch.context() as patch:
        patch.setattr(JournalStore, "put", interrupting)
        assert "The power fails" in w2v.refuses(*arguments)
    said = w2v(*arguments)
    assert said.count("update 50/150") == 1 and f"Starting from the encoder in {encoder}" in said
    assert len(encoded) == len(set(encoded)) == 9 + 6 + len(table("run/self-training/segments.tsv"))
    assert not Path("run/frozen-features").exists()
    # The cached features gave the words that the whole recogniser gives.
    rows = table("run/self-training/transcripts.tsv")
    lm = next(word for word in finetune if word.startswith("lm=")).removeprefix("lm=")
    again = package.transcribe(
        "run/checkpoints/last.pt", "run/self-training/transcripts.tsv", lm=lm
    )
    assert [one.text for one in again] == [row["text"] for row in rows]
    confidences = [float(row["confidence"]) for row in rows]
    assert [one.confidence for one in again] == pytest.approx(confidences, abs=2e-3)


def test_two_ranks_share_the_work_and_a_held_out_share_stays_held_out(finetune, field, tmp_path):
    arguments = [word for word in finetune if not word.startswith(("valid=", "lm="))]
    more = "trainer.devices=2", "valid_share=0.2", "min_confidence=0", "trainer.max_updates=100"
    said = run(*arguments, *LEARNS, *more, cwd=tmp_path).stdout
    assert "gains little without lm=" in said and "Self-training, on" in said
    folder = tmp_path / "run/self-training"
    assert len(list(folder.glob("journals/transcripts/*.jsonl"))) == 2
    held_out, labelled = (table(folder / f"{name}.tsv") for name in ("valid", "labelled-1"))
    assert held_out and len({row["start"] for row in held_out + labelled}) == 9
    (student,) = folder.glob("student-*")
    assert checkpoint_of(student)["update"] == 100


def test_a_segment_that_quotes_the_validation_set_is_left_out(corpus, tmp_path):
    notes = JournalStore(Rows(scan(str(corpus))), tmp_path)
    heard = [("and so it was the best of times then", 0.9), ("the best of all", 0.9), ("a", 0.2)]
    for row, note in zip(notes.rows, heard, strict=False):
        notes.put(row, note)
    held_out = ["It was the best of times."]
    kept = pseudo_labels.trusted_segments(notes, 0.5, held_out, Normaliser.from_setting("all"))
    assert [listed.utterance.text for listed in kept] == ["the best of all"]


def test_mistakes_are_refused_before_any_training(w2v, finetune, spoken):
    assert "absent" in w2v.refuses(*finetune, "unlabelled=absent")
    assert "is not a file" in w2v.refuses(*finetune, "lm=absent.txt")
    labelled = "finetune", f"data={spoken}", "run_dir=run", *QUICK, "lm=words.txt"
    Path("words.txt").write_text("one\n")
    assert "All the audio has text" in w2v.refuses(*labelled)
    assert "needs a validation set" in w2v.refuses(*labelled, "valid_share=0")
    assert "has no use for" in w2v.refuses(*labelled, "task=classify")
    assert not list(Path("run").rglob("*.pt"))


def test_rows_without_text_are_a_loss_only_if_nothing_self_trains(w2v, spoken):
    header, *rows = spoken.read_text().splitlines()
    empty = [row.split("\t")[0] + "\t" for row in rows[9:]]
    Path("list.tsv").write_text("\n".join([header, *rows[:9], *empty]))
    check = "check", "data=list.tsv", f"audio_root={spoken.parent}", "task=ctc"
    assert "To self-train on the rows without text" in w2v.refuses(*check)
    said = w2v(*check, "lm=list.tsv")
    assert "training on" in said and "no transcript" not in said
    Path("list.tsv").write_text("\n".join([header, *empty]))
    assert "transcript" in w2v.refuses(*check, "lm=list.tsv")
