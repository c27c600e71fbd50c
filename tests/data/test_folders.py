"""Folders as their publishers ship them, and the files that reading a source opens."""

import json
from pathlib import Path

import pytest

from tests.helpers import speech, write_audio
from w2v.data.source import SourceConfig
from w2v.data.sources import list_files, open_listing, validation_list
from w2v.errors import W2VError


@pytest.fixture
def corpus(tmp_path):
    """Writes text files into a folder that has two recordings."""
    for name in ("one", "two"):
        write_audio(tmp_path / "train" / "data" / f"{name}.wav", speech(900))

    def write(files):
        for name, text in files.items():
            (tmp_path / name).write_text(text, "utf-8")
        return str(tmp_path)

    return write


def texts(source, **settings):
    return {row.id: row.text for row in open_listing(source, SourceConfig(**settings)).rows}


BARE = {"train/data/one": None, "train/data/two": None}


@pytest.mark.parametrize(
    "files",
    [
        {"train/metadata.csv": "file_name,transcription\n./data/one.wav,hi\n"},
        {"metadata.jsonl": json.dumps({"file_name": "train/data/one.wav", "transcript": "hi"})},
        {"train/data/Metadata.tsv": "path\ttext\none\thi\n"},
    ],
)
def test_a_metadata_table_gives_transcripts_and_changes_no_id(files, corpus):
    assert texts(corpus(files)) == BARE | {"train/data/one": "hi"}


@pytest.mark.parametrize(
    ("files", "why"),
    [
        ({"metadata.csv": "one|Hi|hi\n"}, "columns.path="),
        ({"metadata.csv": "path,text\none.wav,hi\n"}, "names one.wav, which is not there"),
        ({"metadata.csv": "path,start,end\ntrain/data/one.wav,0,1\n"}, "parts of recordings"),
        ({"metadata.parquet": "PAR1\x15\0"}, "a Parquet table"),
        ({"train/data/1.trans.txt": "one A\none B\n"}, "same id as line 1"),
        ({"labels.csv": "path,text\ntrain/data/one.wav,hi\n"}, "give that table"),
        ({"train.tsv": "7\tone.wav\tHi.\thi\t900\n", "dev.tsv": "a\nb\n"}, "not a list"),
        ({"train.tsv": "path\ttext\none.wav\thi\n", "dev.tsv": "a\nb\n"}, "audio_root="),
    ],
)
def test_the_audio_is_usable_and_lost_transcripts_are_explained(files, why, corpus, capsys):
    folder = corpus(files)
    assert texts(folder) == BARE
    assert why in capsys.readouterr().out
    assert validation_list(folder) is None


def test_a_video_is_read_unless_its_audio_lies_beside_it(corpus, capsys):
    names = ["one.mov", "talk.MKV", "a.rec", "b.rec", "notes.txt", "cover.png"]
    found = texts(corpus({f"train/data/{name}": "" for name in names}))
    assert list(found) == ["train/data/one", "train/data/talk", "train/data/two"]
    assert "left out files ending in .rec (2), .mov (1), which" in capsys.readouterr().out


def test_a_faulty_list_offers_the_audio_alone(corpus):
    folder = corpus({"train.tsv": "path\tbegin\ntrain/data/one.wav\t3\n", "dev.tsv": "a\nb\n"})
    with pytest.raises(W2VError, match=r"columns.start=begin.*list_format=folder"):
        texts(folder)
    assert texts(folder, list_format="folder") == BARE
    assert validation_list(folder, SourceConfig(list_format="folder")) is None


FAIRSEQ = "train/data\none.wav\t900\n"
RECORDING = {"id": "r", "sources": [{"type": "file", "channels": [0], "source": "a.wav"}]}
SUPERVISION = {"id": "u", "recording_id": "r", "start": 0, "duration": 1}


@pytest.mark.parametrize(
    ("source", "files"),
    [
        ("", {"wav.scp": "r a.wav", "segments": "u r 0 1", "text": "u hi", "utt2spk": "u s"}),
        ("", {"train.tsv": FAIRSEQ, "train.wrd": "a", "valid.tsv": FAIRSEQ, "valid.ltr": "a |"}),
        ("", {"train/metadata.csv": "path\ndata/one.wav", "train/data/1.trans.txt": "two HI"}),
        ("", {"train.tsv": "unknown"}),
        ("a.tsv", {"a.tsv": FAIRSEQ, "a.ltr": "a |"}),
        ("train/data/one.wav", {}),
        (
            "supervisions.jsonl",
            {
                "supervisions.jsonl": json.dumps(SUPERVISION),
                "recordings.jsonl": json.dumps(RECORDING),
            },
        ),
    ],
)
def test_list_files_names_all_that_is_read_and_says_nothing(source, files, corpus, capsys):
    folder = Path(corpus(files | {"hypotheses.tsv": "u\thi"}))
    found = list_files(str(folder / source), SourceConfig())
    assert sorted(found) == sorted(folder / name for name in files)
    assert not capsys.readouterr().out
