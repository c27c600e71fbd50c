"""`w2v finetune` and `w2v check`, for both criteria."""

import os
import shutil
import signal
from pathlib import Path

import pytest
import soundfile as sf
import torch

import w2v as package
from tests.helpers import (
    FINETUNE,
    assert_near,
    assert_same_run,
    checkpoint_of,
    kaldi_matrices,
    rows_of,
    run,
    speech,
    write_audio,
)
from w2v.data.rejects import read_rejects
from w2v.models import Wav2Vec
from w2v.tasks.asr.recognition import FinetuningTask
from w2v.training.alarms import Health

both_tasks = pytest.mark.parametrize("task", ["ctc", "lfmmi"])
PHONES = "ONE W AH N\nONE HH W AH N\nSIX S IH K S\nTHREE TH R IY\n"


@pytest.fixture
def finetune(spoken):
    short = "recipe=basic", "trainer.max_updates=6"
    return ["finetune", f"data={spoken}", "run_dir=run", *FINETUNE, *short]


def losses_of(run_dir):
    return [row["loss"] for row in rows_of(run_dir) if row["update"]]


@pytest.fixture
def encoded(monkeypatch):
    """The rows that a wav2vec encoder was run on."""
    rows, encode = [], Wav2Vec.encode

    def counted(model, waveforms, *others):
        rows.extend(row for row in waveforms if row.any())
        return encode(model, waveforms, *others)

    monkeypatch.setattr(Wav2Vec, "encode", counted)
    return rows


@both_tasks
def test_it_learns_and_validation_shows_words(task, recognisers):
    last = rows_of(recognisers(task))[-1]
    assert last["valid_wer"] == 0 and last["alarms"] == ["small_validation"]
    assert [s["reference"] == s["hypothesis"] != "" for s in last["samples"]] == [True] * 3
    assert task == "lfmmi" or (last["valid_ter"] == 0 and 0 < last["valid_blank_share"] < 1)


@both_tasks
def test_a_stopped_run_resumes_exactly_and_two_ranks_agree(
    task, w2v, finetune, trained, monkeypatch, tmp_path
):
    arguments = [*finetune, f"task={task}", f"checkpoint={trained}", "task.head.dropout=0"]
    arguments += ["trainer.batch_seconds=8", "trainer.max_updates=10", "task.unfreeze_after=8"]
    arguments += ["optim.name=sgd"]  # Adam would blow up the rounding in gradients that are zero
    assert "Running the frozen encoder once" in w2v(*arguments, "run_dir=whole")
    run(*arguments, "run_dir=ranks", "trainer.devices=2", cwd=tmp_path)
    assert_same_run(tmp_path / "ranks", tmp_path / "whole", 1e-3)
    with monkeypatch.context() as patch:
        constrain = FinetuningTask.after_update
        patch.setattr(
            FinetuningTask,
            "after_update",
            lambda task, update: constrain(task, update) or os.kill(os.getpid(), signal.SIGTERM),
        )
        assert w2v._call(arguments) == 75
    shutil.rmtree("run/frozen-features")
    assert "Resuming after update 2" in w2v(*arguments)
    assert_same_run(tmp_path / "run", tmp_path / "whole")
    assert not (tmp_path / "run" / "frozen-features").exists()


def test_a_frozen_encoder_runs_once_and_stays_as_it_was(w2v, finetune, trained, encoded, tmp_path):
    arguments = [
        *finetune,
        f"checkpoint={trained}",
        "head=conv",
        "trainer.max_epochs=3",
        "trainer.max_updates=99",
    ]
    w2v(*arguments, "task.log_mel=true")
    assert len(encoded) == 27
    before, after = checkpoint_of(trained)["weights"], checkpoint_of(tmp_path / "run")["weights"]
    encoder = [name for name in before if name.startswith("model.")]
    assert encoder and all(torch.equal(before[name], after[name]) for name in encoder)
    w2v(*arguments, "task.log_mel=true", "task.cache=false", "run_dir=live")
    assert len(encoded) > 27 + 3 * 26
    assert_near(*(losses_of(tmp_path / name) for name in ("run", "live")), 1e-2)


def test_the_encoder_thaws_at_its_own_rate(w2v, finetune, trained, tmp_path):
    arguments = [
        *finetune,
        f"checkpoint={trained}",
        "task.unfreeze_after=5",
        "trainer.save_every=5",
    ]
    w2v(*arguments, "task.encoder_lr_ratio=0.25", "optim.weight_decay=0")
    name = "model.encoder.blocks.1.conv.weight"
    frozen, thawed = (
        checkpoint_of(tmp_path / "run", f"update_0000000{n}.pt")["weights"][name] for n in (5, 6)
    )
    assert torch.equal(frozen, checkpoint_of(trained)["weights"][name])
    rate = rows_of(tmp_path / "run")[-1]["lr"]  # which Adam's first step equals
    assert (thawed - frozen).abs().max() == pytest.approx(0.25 * rate, rel=1e-2)


@pytest.mark.parametrize("files", ["npy", "h5", "kaldi"])
def test_stored_features_stand_in_for_the_encoder(
    files, w2v, finetune, trained, spoken, encoded, tmp_path
):
    w2v(
        "extract",
        f"checkpoint={trained}",
        f"data={spoken}",
        "out=stored",
        f"format={files}",
        "layer=z",
    )
    w2v(*finetune, f"checkpoint={trained}", "task.layer=z", "head=conv", "run_dir=live")
    encoded.clear()
    w2v(*finetune, "features=stored")
    assert not encoded
    assert_near(*(losses_of(tmp_path / name) for name in ("run", "live")), 1e-2)
    assert len(package.transcribe("run", spoken)) == 27
    other = [*finetune, "run_dir=other", "features=stored", f"checkpoint={trained}", "task.layer=c"]
    assert "does not hold layer c of this encoder" in w2v.refuses(*other)


@pytest.mark.parametrize("head", ["linear", "conv", "gated", "wav2letter", "tdnn", "tdnnf"])
def test_every_head_with_sgd(head, w2v, spoken, tmp_path):
    arguments = [f"data={spoken}", "run_dir=run", *FINETUNE[1:], "trainer.max_updates=2"]
    w2v("finetune", *arguments, f"head={head}", "optim.name=sgd", "optim.lr=0.1")
    assert all(0 < loss < 100 for loss in losses_of(tmp_path / "run"))
    head = package.load("run").readout.head
    assert (len(head.layers), head.stride) in [(0, 1), (9, 2), (6, 3)]


@both_tasks
def test_what_cannot_be_learnt_is_rejected_with_its_reason(task, w2v, finetune, spoken, tmp_path):
    cases = {
        "too short": (800, "THREE THREE"),
        "no transcript": (8000, ""),
        "word not in the lexicon": (8000, "ONE ZWEI"),
        "too long": (50000, "ONE"),
    }
    rows = [
        f"{write_audio(tmp_path / f'{n}.wav', speech(samples))}\t{text}\n"
        for n, (samples, text) in enumerate(cases.values())
    ]
    Path("more.tsv").write_text("path\ttext\n" + "".join(rows))
    Path("lexicon.txt").write_text(PHONES)
    arguments = [
        f"data=[{spoken},more.tsv]",
        f"task={task}",
        "lexicon=lexicon.txt",
        "task.longest_seconds=3",
    ]
    assert "The lexicon lacks 1 word" in w2v(*finetune, *arguments, "loader.crop_seconds=0.1")
    assert [reason.partition(":")[0] for _, reason in read_rejects(tmp_path / "run")] == list(cases)
    checked = w2v("check", *arguments)
    assert "'zwei' (1)" in checked and "rejected: 4" in checked


def test_check_says_where_tokens_lexicon_and_transcripts_disagree(w2v, spoken, corpus):
    Path("tokens.txt").write_text("\n".join("|onesithr"))
    Path("lexicon.txt").write_text("one o n e |\nquo q u o |\n")
    arguments = ["check", f"data={spoken}", "tokens=tokens.txt"]
    assert "unknown token: 'x' in 'six'" in w2v.refuses(*arguments)
    out = w2v(*arguments, "lexicon=lexicon.txt", "loader.max_rejected_share=1")
    assert "The lexicon lacks 2 words, spelt by letter" in out
    assert "The transcripts have 1 unknown token" in out
    assert "The token file lacks 2 tokens, which the lexicon uses: 'q' (1), 'u' (1)" in out
    assert "is not among the tokens" in w2v.refuses(*arguments, "task.word_separator=#")
    assert "has no transcripts" in w2v.refuses("check", f"data={corpus}", "task=ctc")
    assert "has no use for tokens=" in w2v.refuses(*arguments, "task=lfmmi")


def test_a_resume_notices_other_transcripts_and_tokens(w2v, finetune, spoken):
    shutil.copytree(spoken.parent, "copy")
    Path("tokens.txt").write_text("\n".join("|onesixthr"))
    arguments = [*finetune, "data=copy/list.tsv", "tokens=tokens.txt"]
    w2v(*arguments)
    shutil.move("tokens.txt", "moved.txt")
    assert "Resuming" in w2v(*arguments, "tokens=moved.txt", "trainer.max_updates=7")
    assert "tokens, lexicon or graph have changed" in w2v.refuses(*arguments, "tokens=null")
    Path("copy/list.tsv").write_text(spoken.read_text().replace("SIX", "ONE", 1))
    assert "transcripts have changed" in w2v.refuses(*arguments, "tokens=moved.txt")
    assert "the encoder and head in run" in w2v(
        *arguments, "tokens=moved.txt", "run_dir=new", "init_from=run"
    )


def test_a_wer_stuck_at_100_is_explained(w2v, finetune):
    arguments = "optim.lr=1e-4", "trainer.max_updates=40", "trainer.patience=40"
    assert "Did not learn. At update 40" in w2v.refuses(*finetune, *arguments)
    assert FinetuningTask.alarms["no_words"].advice in Path("run/train.log").read_text()
    row = {"update": 50, "loss": 0.1, "data_wait_share": 0, "valid_wer": 100, "valid_ter": 18}
    assert Health(FinetuningTask, patience=50).observe(row) == ["no_separators"]
    assert Health(FinetuningTask, patience=51).observe(row) == []


def test_lfmmi_from_a_kaldi_folder_with_its_graph_and_archives(w2v, finetune, spoken, tmp_path):
    rows = [line.split("\t") for line in spoken.read_text().splitlines()[1:]]
    Path("kaldi").mkdir()
    Path("kaldi/wav.scp").write_text("".join(f"{f[:3]} {spoken.with_name(f)}\n" for f, _ in rows))
    Path("kaldi/text").write_text("".join(f"{file[:3]} {text}\n" for file, text in rows))
    Path("lexicon.txt").write_text(PHONES)
    arguments = [*finetune, "task=lfmmi", "data=kaldi", "lexicon=lexicon.txt", "task.units=biphone"]
    arguments += ["task.biphone_min_count=5", "task.head.bottleneck=8"]
    w2v(*arguments)
    w2v("export", "checkpoint=run", "format=fst", "out=graph")
    pdfs = Path("graph/pdfs.txt").read_text().splitlines()
    assert pdfs[1] == "<sil>:first 1" and any(line.startswith("S/IH:loop") for line in pdfs)
    w2v(*arguments, "run_dir=given", "den_graph=graph/den.fst")
    assert_near(*(losses_of(tmp_path / name) for name in ("run", "given")), 1e-3)
    w2v("extract", "checkpoint=run", "data=kaldi", "out=scores", "format=kaldi")
    scores = dict(kaldi_matrices("scores/feats.scp"))["s00"]
    audio = sf.read(spoken.with_name("s00.wav"), dtype="int16")[0]
    assert scores.shape == (-(-len(audio) // 480), len(pdfs) - 1)
    assert_near(
        scores, package.load("run").layer("logits", torch.tensor(audio[None] / 2**15))[0][0], 1e-3
    )


def test_a_run_outlives_the_checkpoint_that_it_began_from(w2v, finetune, trained, spoken):
    shutil.copy(trained / "checkpoints" / "last.pt", "encoder.pt")
    w2v(*finetune, "checkpoint=encoder.pt")
    os.remove("encoder.pt")
    assert "Resuming" in w2v(*finetune, "checkpoint=encoder.pt", "trainer.max_updates=7")
    assert "\nWER " in w2v.shown("transcribe", "checkpoint=run", f"data={spoken}")
    assert "The run is finished" in w2v(*finetune, f"checkpoint={trained}")
