"""Folders as their publishers ship them, and the files that reading a source opens."""

import json
from pathlib import Path

import pytest

from tests.helpers import speech, write_audio
from w2v.data.scan import scan
from w2v.data.sources import open_source
from w2v.data.sources.config import SourceConfig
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
    return {row.id: row.text for row in open_source(source, SourceConfig(**settings)).rows()}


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
        ({"metadata.parquet": "PAR1\x15\0"}, "save it as metadata.csv"),
        ({"labels.csv": "path,text\ntrain/data/one.wav,hi\n"}, "give that table"),
    ],
)
def test_the_audio_is_usable_and_lost_transcripts_are_explained(files, why, corpus, capsys):
    assert texts(corpus(files)) == BARE
    assert why in capsys.readouterr().out


@pytest.mark.parametrize(
    "files",
    [
        {"train/data/one.lab": "hi there\n", "train/data/one.txt": "notes"},
        {"train/data/one.txt": "hi\nthere", "train/data/TWO.txt": "another recording's"},
        {"train/data/one.normalized.txt": "hi there", "train/data/one.original.txt": "Hi!"},
        {"train/data/one.TXT": "0 46797 hi there"},
        {"train/transcripts.txt": "one\thi there\n"},
    ],
)
def test_transcripts_beside_or_above_their_audio(files, corpus):
    source = open_source(corpus(files))
    assert [row.text for row in scan(source)] == ["hi there", None]
    assert [file.relative_to(source.name) for file in source.files] == [Path(next(iter(files)))]


def test_names_that_differ_only_in_case_keep_their_transcripts(tmp_path):
    for name in ("aB", "Ab"):
        write_audio(tmp_path / f"{name}.wav", speech(900))
        (tmp_path / f"{name}.txt").write_text(name)
    if len(list(tmp_path.glob("*.wav"))) == 1:
        pytest.skip("this file system ignores case")
    assert {row.id: row.text for row in scan(str(tmp_path))} == {"aB": "aB", "Ab": "Ab"}


def test_a_transcript_that_cannot_be_read_stops_and_offers_the_audio_alone(corpus, tmp_path):
    (tmp_path / "train/data/one.txt").write_text("été", "cp1252")
    with pytest.raises(W2VError, match=r"one.txt, line 1: .*encoding=.*list_format=folder"):
        scan(str(tmp_path))
    assert scan(str(tmp_path), SourceConfig(encoding="cp1252"))[0].text == "été"
    assert scan(str(tmp_path), SourceConfig(list_format="folder"))[0].text is None


def test_ljspeech_reads_as_it_unpacks(tmp_path):
    write_audio(tmp_path / "wavs" / "LJ001-0001.wav", speech(900))
    (tmp_path / "metadata.csv").write_text('LJ001-0001|"No. 2|"number two\n')
    assert texts(str(tmp_path)) == {"wavs/LJ001-0001": '"number two'}


def test_a_metadata_row_without_audio_is_a_reject(corpus):
    folder = corpus({"train/metadata.csv": "path,text\ndata/one.wav,hi\ndata/gone.wav,bye\n"})
    *present, gone = scan(folder)
    assert [row.problem for row in present] == [None, None]
    assert (gone.id, gone.text, gone.problem[:7]) == ("train/data/gone", "bye", "missing")
    assert len(texts(folder, list_format="folder")) == 2


def test_a_video_is_read_unless_its_audio_lies_beside_it(corpus, capsys):
    names = ["one.mov", "talk.MKV", "a.rec", "b.rec", "notes.txt", "cover.png"]
    by_id = texts(corpus({f"train/data/{name}": "" for name in names}))
    assert list(by_id) == ["train/data/one", "train/data/talk", "train/data/two"]
    assert "left out files ending in .rec (2), .mov (1), which" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("files", "why"),
    [
        ({"metadata.csv": "one|Hi|hi\n"}, "columns.path="),
        ({"metadata.csv": "path,start,end\ntrain/data/one.wav,0,1\n"}, "parts of recordings"),
        ({"train/data/1.trans.txt": "one A\none B\n"}, "same id as line 1"),
        ({"train.tsv": "7\tone.wav\tHi.\thi\t900\n", "dev.tsv": "a\nb\n"}, "not a list"),
    ],
)
def test_a_faulty_list_stops_and_offers_the_audio_alone(files, why, corpus):
    folder = corpus(files)
    with pytest.raises(W2VError, match=f"{why}.*list_format=folder"):
        texts(folder)
    assert texts(folder, list_format="folder") == BARE
    assert open_source(folder, SourceConfig(list_format="folder")).validation is None


FAIRSEQ = "train/data\none.wav\t900\n"
RECORDING = {"id": "r", "sources": [{"type": "file", "channels": [0], "source": "a.wav"}]}
SUPERVISION = {"id": "u", "recording_id": "r", "start": 0, "duration": 1}


@pytest.mark.parametrize(
    ("source", "files"),
    [
        ("", {"wav.scp": "r a.wav", "segments": "u r 0 1", "text": "u hi", "utt2spk": "u s"}),
        ("", {"train.tsv": FAIRSEQ, "train.wrd": "a", "valid.tsv": FAIRSEQ, "valid.ltr": "a |"}),
        ("", {"train/metadata.csv": "path\ndata/one.wav", "train/data/1.trans.txt": "two HI"}),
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
def test_a_source_names_all_the_files_that_it_reads(source, files, corpus):
    folder = Path(corpus(files | {"hypotheses.tsv": "u\thi"}))
    assert sorted(open_source(str(folder / source)).files) == sorted(map(folder.joinpath, files))


def test_files_and_folders_come_in_one_name_order_and_the_nearer_table_wins(corpus):
    files = dict.fromkeys(["a.wav", "train.wav", "train-2/b.wav", "z.wav"], "")
    files["transcripts.txt"] = "train/data/one far\n"
    files["train/data/transcripts.txt"] = "one near\n"
    Path(corpus({}), "train-2").mkdir()
    by_id = texts(corpus(files))
    assert list(by_id) == ["a", "train/data/one", "train/data/two", "train-2/b", "train", "z"]
    assert by_id["train/data/one"] == "near"
