"""Resuming when several things have changed at once, stalled files, and silence."""

import os
import shutil
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

from tests.helpers import (
    FINETUNE,
    MICRO,
    assert_same_run,
    checkpoint_of,
    make_task,
    rows_of,
    speech,
    write_audio,
    write_corpus,
    write_spoken,
)
from w2v.commands.check import command as check
from w2v.data.batch import Batcher
from w2v.data.index import CorpusIndex
from w2v.data.loader import Loader, LoaderConfig
from w2v.data.overlap import overlapping_rows
from w2v.data.plan import Piece
from w2v.data.rejects import read_rejects
from w2v.data.utterance import Utterance


@pytest.mark.parametrize("old_place", ["gone", "still there"])
@pytest.mark.parametrize("data", ["", "/list.tsv"])
def test_a_move_and_a_lost_file_together(data, old_place, w2v, micro, spoken):
    shutil.copytree(spoken.parent, "old")
    w2v(*micro, f"data=old{data}", "trainer.max_updates=2")
    (shutil.move if old_place == "gone" else shutil.copytree)("old", "new")
    os.remove("new/s04.wav")
    assert "1 utterance went missing" in w2v(*micro, f"data=new{data}", "trainer.max_updates=12")
    assert [where for where, _ in read_rejects(Path("run"))] == [os.path.abspath("new/s04.wav")]
    assert not rows_of(Path("run"))[-1]["skipped_updates"]


def test_changed_transcripts_are_refused_despite_a_move_and_a_lost_file(w2v, spoken):
    shutil.copytree(spoken.parent, "old")
    finetune = "finetune", "run_dir=run", *FINETUNE
    w2v(*finetune, "data=old/list.tsv", "trainer.max_updates=2")
    shutil.move("old", "new")
    os.remove("new/s04.wav")
    resume = *finetune, "data=new/list.tsv", "trainer.max_updates=4"
    Path("new/list.tsv").write_text(spoken.read_text().replace("SIX", "ONE", 1))
    assert "transcripts have changed" in w2v.refuses(*resume)
    shutil.copy(spoken, "new/list.tsv")
    assert "Resuming after update 2" in w2v(*resume)


def test_two_corpora_with_the_same_ids_keep_their_own_files(w2v, micro):
    for name, lengths in {"a": [9000] * 6, "b": [7000] * 6}.items():
        write_corpus(Path("old", name), lengths)
    w2v(*micro, "data=[old/a,old/b]", "trainer.max_updates=2")
    shutil.move("old", "new")
    os.remove("new/a/u02.wav")
    w2v(*micro, "data=[new/a,new/b]", "trainer.max_updates=3")
    paths = [os.path.relpath(row.path) for row in CorpusIndex.load(Path("run/data.index"))]
    assert paths == [f"new/{name}/u0{number}.wav" for name in "ab" for number in range(6)]


def test_an_older_run_keeps_the_lengths_that_it_stored(w2v, micro):
    """As when the first release took an MP3's length from its header."""
    write_corpus(Path("audio"), [9000] * 8)
    write_audio(Path("audio/lossy.mp3"), speech(30000))
    w2v(*micro, "data=audio", "trainer.max_updates=2")
    index = CorpusIndex.load(Path("run/data.index"))
    index.samples[0], index.seekable[0] = 20000, False
    assert index[0].id == "lossy"
    index.save(Path("run/data.index"))
    stored = checkpoint_of(Path("run")) | {"corpus": {"data": index.digest()}}
    resume = *micro, "data=audio", "trainer.max_updates=4"
    torch.save(stored, "run/checkpoints/update_00000002.pt")
    assert "1 of another length" in w2v.refuses(*resume)
    torch.save(stored | {"trusts_index": True}, "run/checkpoints/update_00000002.pt")
    shutil.copy("audio/u02.wav", "audio/video.mov")  # which the first release did not look for
    assert "keeps its own index" in w2v(*resume)
    assert CorpusIndex.load(Path("run/data.index")).samples[0] == 20000
    write_corpus(Path("other"), [7000] * 8)
    assert "has changed" in w2v.refuses(*resume, "data=other", "trainer.max_updates=5")


def test_an_older_run_resumes_although_its_list_is_now_refused(w2v, micro, corpus):
    listing = Path("list.tsv")
    listing.write_text("path\ttext\n" + "".join(f"{p}\tone\n" for p in sorted(corpus.glob("*"))))
    w2v(*micro, "data=list.tsv", "trainer.max_updates=2")
    listing.write_bytes(listing.read_text().encode("utf-16-le"))  # with no byte-order mark
    resume = *micro, "data=list.tsv", "trainer.max_updates=3"
    assert "list.tsv" in w2v.refuses(*resume)
    stored = checkpoint_of(Path("run")) | {"version": 3}
    torch.save(stored, "run/checkpoints/update_00000002.pt")
    assert "Resuming after update 2" in w2v(*resume)


def test_held_out_transcripts_stay_out_of_lfmmis_counts(w2v, tmp_path):
    words = ["ZERO", "ONE", "TWO", "THREE", "FOUR", "FIVE", "SIX", "SEVEN", "EIGHT", "NINE"]
    finetune = "finetune", "task=lfmmi", f"data={write_spoken(tmp_path, words)}", "run_dir=run"
    w2v(*finetune, *FINETUNE, "trainer.max_updates=2")
    held_out = {sample["reference"] for sample in rows_of(Path("run"))[-1]["samples"]}
    units = checkpoint_of(Path("run"))["vocabulary"]["units"]
    assert set(units["words"]) == {word.lower() for word in words} - held_out
    assert set(units["phones"][1:]) == set("".join(words).lower())
    trigrams = {"".join(units["phones"][int(p)] for p in row[:3]) for row in units["ngrams"]}
    assert (
        {word[:3].lower() for word in words} - trigrams == {word[:3] for word in held_out} != set()
    )
    assert "Resuming" in w2v(*finetune, *FINETUNE, "trainer.max_updates=3")


def test_lfmmi_compares_its_audio_once_and_counts_nothing_that_is_scored(w2v, tmp_path):
    listing = write_spoken(tmp_path, ["ONE", "TWO", "SIX", "NINE"])
    scored = f"evaluate.data={listing.with_name('s01.wav')}"
    finetune = "finetune", "task=lfmmi", f"data={listing}", "valid_share=0", scored, *FINETUNE
    with mock.patch("w2v.data.corpus.overlapping_rows", wraps=overlapping_rows) as comparing:
        w2v(*finetune, "run_dir=run", "trainer.max_updates=1")
    assert comparing.call_count == 1
    assert set(checkpoint_of(Path("run"))["vocabulary"]["units"]["words"]) == {"one", "six", "nine"}
    assert "Resuming" in w2v(*finetune, "run_dir=run", "trainer.max_updates=2")


@pytest.mark.forks
def test_a_stalled_file_is_left_alone_and_tried_again_later(tmp_path):
    os.mkfifo(path := tmp_path / "a.wav")  # opening it never returns
    pieces = [Piece(Utterance("a", str(path)), 9000, None, (0,))]
    loader = Loader(make_task(), LoaderConfig(timeout_seconds=0.5), 1, Batcher(16000))
    try:
        assert next(loader.local_batches([pieces])).rejects[0][1].startswith("timed out")
        path.unlink()
        write_audio(path, speech(9000))
        assert next(loader.local_batches([pieces])).rejects
        deadline = time.monotonic() + 120
        while not next(loader.local_batches([pieces])).examples:
            assert time.monotonic() < deadline
            time.sleep(0.1)
        assert next(loader.local_batches([pieces])).examples
    finally:
        loader.close()


@pytest.fixture
def gated(tmp_path):
    """One side of a call: two thirds of each file are zeros."""
    for number in range(10):
        write_audio(tmp_path / "calls" / f"{number}.wav", np.pad(speech(16000, number), (0, 32000)))
    return "data=calls"


@pytest.mark.forks
def test_a_silent_crop_is_drawn_again_from_the_plan(w2v, micro, gated):
    out = w2v("check", gated, *MICRO)
    assert "rejected: 0" in out and "WARNING" not in out
    assert 66 <= int(out.partition("silence: ")[2].partition("%")[0]) <= 80
    w2v(*micro, gated, "trainer.max_updates=20", "loader.workers=2")
    assert rows_of(Path("run"))[-1]["rejected_files"] == 0
    w2v(*micro, gated, "trainer.max_updates=20", "loader.workers=0", "run_dir=again")
    assert_same_run(Path("again"), Path("run"))


@pytest.mark.parametrize("hours", [20, 0], ids=["whole", "sampled"])
@pytest.mark.parametrize("fault", ["silent", "a blip in silence", "NaN", "one NaN"])
def test_check_foresees_whether_failed_reads_stop_the_run(fault, hours, w2v, micro, monkeypatch):
    monkeypatch.setattr(check, "_DECODE_UP_TO_HOURS", hours)
    audio = {
        "silent": np.zeros(160_000),
        "a blip in silence": np.pad(speech(100), (0, 159_900)),
        "NaN": np.where(np.arange(160_000) % 4000, speech(160_000), np.nan),
        "one NaN": np.append(speech(160_000), [np.nan]),
    }[fault]
    write_corpus(Path("audio"), [16000] * 10)
    write_audio(Path("audio/bad.wav"), audio, subtype="FLOAT")
    write_audio(Path("dev.wav"), speech(16000, 10))
    data = "data=audio", "valid=dev.wav", "loader.workers=0"
    data += ("trainer.max_updates=14", "trainer.batch_seconds=15")  # 400 reads, in few updates
    if fault == "one NaN":
        assert "not finite: 1" in w2v("check", *MICRO, *data)
        assert "Finished" in w2v(*micro, *data)
    else:
        assert "Training would stop" in w2v.refuses("check", *MICRO, *data)
        assert "Over 25% of the audio" in w2v.refuses(*micro, *data)


def test_check_foresees_the_other_stops(w2v, corpus, trained):
    command = "check", f"data={corpus}"
    assert "another architecture" in w2v.refuses(
        *command, f"init_from={trained}", "model=wav2vec_small"
    )
    assert "does not exist" in w2v.refuses(*command, "probe.train=nowhere")
    assert "would stop at its start" in w2v(*command, "trainer.device=cuda", "trainer.devices=99")
    assert "holds a different run" in w2v(*command, f"run_dir={trained}")
