"""Stored features belong to the audio that they came from."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile as sf
import torch

import w2v as package
from tests.helpers import FINETUNE, assert_near, rows_of, speech, write_audio
from w2v.data.stores.features import ExtractedFeatures, FeatureFiles
from w2v.utils.files import as_tsv, read_tsv

both_versions = pytest.mark.parametrize("version", [1, 2])


def write_clips(folder, seed):
    """Every corpus has the same ids and lengths."""
    for number in range(3):
        write_audio(Path(folder, f"{number}.wav"), speech(8000, seed + number))
    Path(folder, "a.trans.txt").write_text("0 ONE\n1 TWO\n2 ONE\n")


def replace(path):
    write_audio(Path(path), speech(8000, 99))
    os.utime(path, (4e9, 4e9))  # after its features, however coarse the clock


@pytest.fixture
def extract(w2v, trained):
    write_clips("train", 0)

    def run(*settings, version=2):
        out = w2v("extract", f"checkpoint={trained}", "data=train", "out=f", "workers=0", *settings)
        if version == 1:
            forget_the_audio(Path("f"))
        return out

    return run


def forget_the_audio(folder):
    description = json.loads((folder / "features.json").read_text())
    (folder / "features.json").write_text(json.dumps(description | {"version": 1}))
    table = folder / "utterances.tsv"
    table.write_text(as_tsv(row[:6] for row in read_tsv(table)))
    for journal in folder.glob(".journal/*.jsonl"):
        entries = [json.loads(line) for line in journal.read_text().splitlines()]
        kept = ("name", "id", "source", "place", "frames", "note")
        journal.write_text("".join(json.dumps({k: e[k] for k in kept}) + "\n" for e in entries))


@both_versions
def test_fine_tuning_never_gets_another_recordings_features(version, w2v, extract, trained):
    extract(version=version)
    write_clips("dev", 10)
    finetune = "finetune", f"checkpoint={trained}", "valid=dev", *FINETUNE, "trainer.max_updates=1"
    finetune += ("recipe=basic",)

    def compare(data, name):
        out = w2v(*finetune, f"data={data}", "features=f", f"run_dir={name}-stored")
        w2v(*finetune, f"data={data}", "head=conv", f"run_dir={name}-live")
        stored, live = (rows_of(Path(f"{name}-{kind}"))[-1] for kind in ("stored", "live"))
        for key in ("loss", "valid_loss"):
            assert stored[key] == pytest.approx(live[key], rel=1e-5)
        return out

    shutil.copytree("train", "moved", copy_function=shutil.copy)
    assert "lacks 3 utterances" in compare("moved", "moved")
    replace("train/1.wav")
    assert "lacks 4 utterances" in compare("train", "replaced")
    w2v.refuses(*finetune, "data=dev", "features=f", "run_dir=foreign")


@pytest.mark.parametrize(("version", "files"), [(1, "npy"), (2, "npy"), (2, "kaldi")])
def test_extract_redoes_a_replaced_file_and_no_other(version, files, extract, trained):
    extract(f"format={files}", version=version)
    replace("train/1.wav")
    os.utime("train/2.wav", (4e9, 4e9))
    assert "Wrote 1 utterance to f; 2 were there" in extract(f"format={files}")
    Path("train").rename("moved")
    assert "Wrote 0 utterances" in extract(f"format={files}", "data=moved")
    stored = ExtractedFeatures("f")
    assert len(stored.entries) == 3
    for entry in stored.entries:
        audio = torch.from_numpy(sf.read(entry["source"], dtype="float32")[0])
        assert_near(stored.files.load(entry), package.load(trained)(audio[None]).c[0])


def test_the_tables_list_no_output_that_is_gone_or_out_of_date(extract):
    Path("list.txt").write_text("train/0.wav\ntrain/1.wav\ntrain/2.wav\n")
    extract("data=list.txt")
    Path("f/train/0.npy").unlink()
    Path("train/0.wav").unlink()
    Path("train/1.wav").write_text("no longer audio")
    assert "rejected 2 of 3 utterances" in extract("data=list.txt", "max_rejected_share=1")
    assert [row[0] for row in read_tsv(Path("f/utterances.tsv"))[1:]] == ["train/2"]
    assert len(read_tsv(Path("f/rejected.tsv"))[1:]) == 2
    assert os.listdir("f/train") == ["2.npy"]


def test_damaged_features_are_named_and_none_are_read_once_the_encoder_learns(
    w2v, extract, monkeypatch
):
    extract()
    Path("f/1.npy").write_text("damaged")
    read = FeatureFiles.load

    def noting(files, entry):
        with open("reads", "a") as file:  # in a worker
            file.write(entry["place"] + "\n")
        return read(files, entry)

    monkeypatch.setattr(FeatureFiles, "load", noting)
    finetune = "finetune", "data=train", "valid=train", "features=f", "run_dir=run", *FINETUNE
    finetune += ("allow_overlap=true",)  # so that validation reads the damaged file too
    out = w2v(*finetune, "recipe=basic", "task.unfreeze_after=1", "trainer.max_updates=20")
    assert out.count("1.wav in f are damaged") == 1
    # The forecast, the first validation with its rank, the first updates and those read ahead.
    assert len(np.loadtxt("reads", str)) <= 3 * 8
