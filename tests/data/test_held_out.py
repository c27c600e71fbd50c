"""Audio that is validated or tested on is never trained on."""

import os
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from torchaudio.functional import resample

from tests.data.packing import encoded, write_tar
from tests.helpers import MICRO, make_task, speech, write_audio
from w2v.data import overlap
from w2v.data.audio.read import read_audio
from w2v.data.corpus import Corpus, CorpusConfig, open_corpora, scan_corpora
from w2v.data.rejects import read_rejects
from w2v.data.scan import scan
from w2v.data.sources.config import SourceConfig
from w2v.data.sources.splits import splits_of
from w2v.errors import W2VError


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def sound(seed, samples=8000):
    """Of one length unless another is given, and exact in 16 bits."""
    return np.random.default_rng(seed).integers(-9000, 9000, samples) / 32768


def write_sounds(*names):
    for seed, name in enumerate(names):
        write_audio(Path(f"{name}.wav"), sound(seed))


def corpus_of(**settings):
    config = CorpusConfig(**settings)
    return Corpus(config, make_task(), scan_corpora(open_corpora(config), config))


def split(**settings):
    """The utterances that a run would train on, and those that it would validate on."""
    corpus = corpus_of(**settings)
    corpus.check_enough_left()
    return [[part.index[row] for row in part.rows] for part in corpus.split]


def ids(**settings):
    return [[utterance.id for utterance in part] for part in split(**settings)]


@pytest.mark.parametrize("is_large", [False, True])
def test_links_and_copies_are_left_out_and_other_audio_of_their_length_stays(is_large, monkeypatch):
    write_sounds("dev/held", "data/other")
    os.symlink("../dev/held.wav", "data/symbolic.wav")
    os.link("dev/held.wav", "data/hard.wav")
    shutil.copy("dev/held.wav", "data/copy.wav")
    write_audio(Path("data/lossless.flac"), sound(0))
    write_audio(Path("data/quieter.wav"), sound(0) / 3)
    members = {"packed.wav": Path("dev/held.wav").read_bytes(), "new.flac": encoded(sound(5))}
    write_tar(Path("shard.tar"), members)
    if is_large:  # only files of equal size are then read
        monkeypatch.setattr(overlap, "_MOST_READS", 3)
    kept = ["lossless"] * is_large + ["other", "new"]
    assert ids(data=["data", "shard.tar"], valid="dev") == [kept, ["held"]]


def test_a_copy_at_another_sample_rate_is_left_out():
    held = speech(70_003)
    write_audio(Path("dev/held.wav"), held)
    write_audio(Path("data/other.wav"), speech(70_004, 1))
    for rate in (22_050, 44_100, 48_000):
        copy = resample(torch.as_tensor(held), 16_000, rate).numpy()
        write_audio(Path(f"data/{rate}.wav"), copy, rate)
    assert len(set(scan("data").samples)) > 1
    assert ids(data="data", valid="dev") == [["other"], ["held"]]


def test_a_prepared_copy_is_left_out(w2v):
    for seed in range(2):
        write_audio(Path(f"audio/{seed}.wav"), speech(8000, seed), 8000)
    w2v("prepare", "data=audio", "out=prepared", "workers=1")
    assert ids(data="prepared", valid="audio/0.wav") == [["1"], ["0"]]


@pytest.mark.parametrize("recording", ["call.wav", "copy.flac"])
def test_segments_and_channels_overlap_only_where_they_intersect(recording):
    call = np.stack([sound(0, 64000), sound(1, 64000)], axis=1)
    write_audio(Path("call.wav"), call)
    write_audio(Path("copy.flac"), call)
    write_audio(Path("another.wav"), call[::-1])
    write_audio(Path("clip.wav"), call[16000:32000, 0])
    header = "id,path,start,end,channel\n"
    Path("dev.csv").write_text(f"{header}held,{recording},1,2,A\n")
    rows = [
        "before,call.wav,0,1,A",
        "after,call.wav,2,3,A",
        "other channel,call.wav,1,2,B",
        "other call,another.wav,1,2,A",
        "crossing,call.wav,1.9,3,A",
        "inside,call.wav,1.2,1.7,A",
    ]
    Path("data.csv").write_text(header + "\n".join(rows))
    train, _ = ids(data=["data.csv", "call.wav", "clip.wav"], valid="dev.csv")
    assert train == ["before", "after", "other channel", "other call"]
    assert ids(data="data.csv", valid=recording)[0] == ["other call"]


def test_recordings_with_a_silent_middle_are_told_apart():
    for name, seed in {"held": 0, "data/copy": 0, "data/other": 1}.items():
        write_audio(Path(f"{name}.wav"), np.pad(sound(seed), (0, 100_000)))
    assert ids(data="data", valid="held.wav")[0] == ["other"]


@pytest.mark.parametrize("share", [None, 0.1])
def test_copies_of_what_w2v_holds_out_are_left_out(share):
    write_sounds(*(f"data/a/{number}" for number in range(10)))
    shutil.copytree("data/a", "data/b")
    train, valid = split(data="data", valid_share=share)
    heard, held = ({read_audio(one).tobytes() for one in part} for part in (train, valid))
    assert held and not heard & held and len(train) == 20 - 2 * len(held)


def test_only_audio_of_a_held_out_length_is_read(monkeypatch):
    for seed, name in enumerate(["held", "data/a", "data/b"]):
        write_audio(Path(f"{name}.wav"), sound(seed, 8000 + 3 * seed))
    monkeypatch.setattr(overlap, "read_or_reject", None)
    assert ids(data="data", valid="held.wav")[0] == ["a", "b"]


def test_a_recording_that_cannot_be_decoded_still_overlaps_itself():
    write_audio(Path("silent.wav"), np.zeros(8000))
    index = scan("silent.wav")
    assert overlap.overlapping_rows(index, np.arange(1), [(index, np.arange(1))]) == [0]


def test_a_run_with_nothing_left_is_refused_unless_it_means_to_overfit():
    write_sounds("data/a", "data/b")
    with pytest.raises(W2VError, match=r"nothing is left to train on.*allow_overlap=true"):
        split(data="data", valid="data")
    assert ids(data="data", valid="data", allow_overlap=True) == [["a", "b"]] * 2


def test_a_run_counts_and_lists_the_overlap(w2v):
    write_sounds("data/a", "data/b", "data/c", "dev/held")
    shutil.copy("dev/held.wav", "data/copy.wav")
    train = "train", "data=data", "valid=dev", *MICRO
    out = w2v(*train, "run_dir=whole", "trainer.max_updates=2")
    assert "left out of training: 1 utterance" in out and "training on 3 utterances" in out
    assert read_rejects(Path("whole")) == [(os.path.abspath("data/copy.wav"), overlap.REASON)]


def test_check_foresees_that_evaluated_audio_is_left_out(w2v):
    write_sounds("data/a", "data/b")
    out = w2v("check", "data=data", "evaluate.data=data/a.wav", *MICRO, "decode=false")
    assert "held out: 1" in out and "training on 1 utterance" in out


def test_a_resumed_run_keeps_its_overlap_when_a_file_is_lost():
    write_sounds("data/a", "held")
    shutil.copy("held.wav", "data/copy.wav")
    first, resumed = (corpus_of(data="data", valid="held.wav") for _ in range(2))
    assert first.stored_overlap(Path(), is_resumed=False) == [1]
    os.remove("held.wav")
    assert resumed.stored_overlap(Path(), is_resumed=True) == [1]


@pytest.mark.parametrize(
    ("paths", "splits"),
    [
        ("train-clean-100/1/ dev-clean/2/ test-other/3/", "train valid test"),
        ("TRAIN/DR1/ TEST/DR1/", "train test"),
        ("en/train/ de/validation/ de/validated/", "train valid train"),
        ("test_data/train/ test_data/eval/", "train test"),
        ("train/dev/ test/train/", "train test"),
        ("/train/data/train-0.parquet /train/data/test-0.parquet", "train test"),
        ("anna/ bert/ test/", "train train test"),
        ("anna/ hearing-test/ contest/", ""),
        ("test-clean/1/ test-other/2/", ""),
        ("train/ unlabelled/", ""),
    ],
)
def test_splits_are_told_by_their_names(paths, splits):
    assert list(splits_of(paths.split()).values()) == splits.split()


@pytest.mark.parametrize("data", ["corpus", "corpus/*/*.wav", "shards", "shards/*.tar"])
def test_a_folder_of_splits_trains_on_one_and_validates_on_another(data):
    names = ["dev/d", "test/t", "train/a"]
    write_sounds(*(f"corpus/{name}" for name in names))
    shutil.copy("corpus/test/t.wav", "corpus/train/copy.wav")
    for folder in Path("corpus").iterdir():
        members = {f"{folder.name}/{file.name}": file.read_bytes() for file in folder.iterdir()}
        write_tar(Path(f"shards/{folder.name}-000.tar"), members)
    assert ids(data=data) == [["train/a"], ["dev/d"]]
    assert ids(data=data, valid="corpus/test") == [["train/a"], ["t"]]
    assert len(ids(data=data, split="all")[0]) == len(scan(data)) == 4
    assert [row.id for row in scan(data, SourceConfig(split="test"))] == ["test/t"]


def test_parquet_splits_are_kept_apart():
    Path("data").mkdir()
    for name, seeds in {"train": [0, 1, 2], "validation": [1], "test": [2]}.items():
        audio = [{"bytes": encoded(sound(seed)), "path": f"{name}{seed}.flac"} for seed in seeds]
        pq.write_table(pa.table({"audio": audio}), f"data/{name}-00000-of-00001.parquet")
    assert ids(data=".") == [["train0"], ["validation1"]]


def test_the_splits_keep_the_transcripts_of_a_table_above_them():
    write_sounds("corpus/train/a", "corpus/dev/b")
    Path("corpus/metadata.csv").write_text("file_name,text\ntrain/a.wav,one\ndev/b.wav,two\n")
    assert [[row.text for row in part] for part in split(data="corpus")] == [["one"], ["two"]]


def test_splits_that_cannot_be_kept_apart_are_refused_with_advice_that_works(w2v):
    write_sounds("corpus/dev/a", "corpus/test/b")
    with pytest.raises(W2VError, match="Give split=test or split=valid"):
        split(data="corpus")
    assert ids(data="corpus", split="valid") == [["dev/a"], []]

    prepare = "prepare", "data=corpus", "workers=1"
    assert "split=test and split=valid" in w2v.refuses(*prepare, "out=mixed")
    w2v(*prepare, "out=one", "split=valid")
    assert ids(data="one") == [["dev/a"], []]
    w2v(*prepare, "out=mixed", "split=all")
    with pytest.raises(W2VError, match=r"packed together.*split=all"):
        split(data="mixed")
    assert ids(data="mixed", split="all") == [["dev/a", "test/b"], []]
