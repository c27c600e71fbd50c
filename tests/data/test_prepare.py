import io
import json
import os
import re
import shlex
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
import soundfile as sf
import webdataset
from hypothesis import given, settings
from hypothesis import strategies as st

from scripts.benchmark.pauses import joined_recording, score_pieces
from tests.data import packing
from tests.data.packing import CLIPS, TEXTS, assert_holds, contents, decoded, samples, write_tar
from tests.helpers import finish, shared, speech, start, wait_until, write_audio
from w2v.data.audio import vad
from w2v.data.audio.read import read_audio
from w2v.data.rejects import read_rejects
from w2v.data.scan import scan
from w2v.data.utterance import Utterance
from w2v.inference import prepare

SMALL = "shard_hours=0.0005"  # 1.8 s
LENIENT = "max_rejected_share=1"


def through_webdataset(folder):
    urls = [str(path) for path in sorted(Path(folder).glob("*.tar"))]
    for sample in webdataset.WebDataset(urls, shardshuffle=False):
        audio, rate = sf.read(io.BytesIO(sample["flac"]), dtype="float32")
        assert rate == 16000
        yield json.loads(sample["json"]), audio


def shard_bytes(folder):
    return {path.name: path.read_bytes() for path in Path(folder).glob("*.tar")}


@pytest.mark.parametrize("mode", ["gz", "xz"])
def test_a_compressed_tar_becomes_shards_that_webdataset_reads(mode, w2v, tmp_path):
    write_tar(tmp_path / f"in.tar.{mode}", samples() | {"bad.flac": "x"}, f"w:{mode}")
    command = w2v.refuses("train", f"data=in.tar.{mode}").partition("w2v prepare ")[2]
    out = w2v("prepare", *shlex.split(command), SMALL, LENIENT)
    assert "in:      7.4 seconds, 13 utterances\nout:     7.4 seconds, 12 clips, 4 shards" in out
    assert "not audio: 1 utterance" in out and len(read_rejects(Path("in-prepared"))) == 1
    assert_holds({a["id"]: (a["text"], audio) for a, audio in through_webdataset("in-prepared")})
    assert "(0 newly read)" in w2v("check", "data=in-prepared")
    assert "compressed tar" in w2v.refuses("check", f"data=in.tar.{mode}")  # though it is indexed

    with_index = list(scan("in-prepared"))
    assert_holds(contents("in-prepared"))
    for index in Path("in-prepared").glob("*.index"):
        index.unlink()
    shutil.rmtree(os.environ["W2V_CACHE"])
    assert list(scan("in-prepared")) == with_index


def test_segments_rates_and_scales_keep_their_sound_source_and_times(w2v, monkeypatch):
    audio = speech(48000)
    write_audio(Path("call.wav"), np.stack([audio, audio[::-1]], 1), 8000)
    write_audio(Path("loud.wav"), 300 * audio, subtype="FLOAT")
    write_audio(Path("faint.wav"), 1e-6 * audio, subtype="FLOAT")
    write_audio(Path("zeros.wav"), np.zeros(8000))
    rows = ["call.wav,1.5,2.5,B,a.b", "loud.wav,,,,", "faint.wav,0,1,,", "zeros.wav,,,,"]
    rows.append("call.wav,3,5,B,")  # a segment that is cut again
    Path("list.csv").write_text("\n".join(["path,start,end,channel,text", *rows]))
    monkeypatch.setattr(prepare, "_STRETCH", 30000)
    out = w2v("prepare", "data=list.csv", "out=out", LENIENT)
    assert "dropped: 0.5 seconds\n  constant: 1 utterance, 0.5 seconds" in out
    clips = list(through_webdataset("out"))
    spans = [(about["id"], about["source_start"], about["source_end"]) for about, _ in clips]
    assert spans == [
        ("call-00001500", 1.5, 2.5),
        ("loud-00000000", 0, 1.5),
        ("loud-00001500", 1.5, 3),
        ("faint-00000000", 0, 1),
        ("call-00003000", 3, 4),
        ("call-00004000", 4, 5),
    ]
    for (about, written), (_, begin, end) in zip(clips, spans, strict=True):
        source = Utterance(
            "", about["source"], None, begin, end - begin, about.get("source_channel")
        )
        assert np.abs(written - about.get("gain", 1) * read_audio(source)).max() < 2**-15
        assert np.abs(written).max() > 0.05


@pytest.mark.forks
def test_jobs_that_share_the_work_or_are_killed_write_the_same_shards(w2v, tmp_path):
    members = {f"{n}.flac": CLIPS[f"u{n % 12:02d}"] for n in range(300)}
    command = ["prepare", f"data={write_tar(tmp_path / 'in.tar', members)}", "shard_hours=0.001"]
    w2v(*command, "out=whole")
    assert "Other jobs have the rest" in w2v(*command, "out=split", "shard=1", "shards=2")
    assert "300 clips" in w2v(*command, "out=split", "shard=0", "shards=2", "workers=3")
    process = start(*command, "out=killed", "workers=1")
    wait_until(Path("killed/shard-000002.tar").exists, process)
    process.kill()
    finish(process)
    assert len(shard_bytes("killed")) < len(shard_bytes("whole"))
    first = os.stat("killed/shard-000000.tar")
    assert "300 clips" in w2v(*command, "out=killed")
    assert os.stat("killed/shard-000000.tar").st_ino == first.st_ino
    assert shard_bytes("whole") == shard_bytes("split") == shard_bytes("killed")
    assert not list(Path("killed").rglob("*.partial"))


def test_shards_hold_no_absolute_path(w2v, corpus, tmp_path):
    write_audio(Path("lists/day/a.wav"), speech(8000))
    Path("lists/list.txt").write_text(f"{tmp_path}/lists/day/a.wav\n{corpus}/u01.wav\n")
    w2v("prepare", "data=lists/list.txt", "out=out", "workers=1")
    assert [about["source"] for about, _ in through_webdataset("out")] == ["day/a.wav", "u01.wav"]
    assert str(tmp_path.parent).encode() not in shard_bytes("out")["shard-000000.tar"]
    assert not any(utterance.id.startswith("/") for utterance in scan("out"))


def test_a_folder_is_never_mixed_or_overwritten(w2v, tmp_path):
    packing.webdataset(tmp_path / "tars")
    w2v("prepare", "data=tars", "out=out")
    assert "shard_hours was 5.0" in w2v.refuses("prepare", "data=tars", "out=out", SMALL)
    assert "would lose 8 of" in w2v.refuses("prepare", "data=tars/shard-000.tar", "out=out")
    assert "also an input" in w2v.refuses("prepare", "data=tars/*.tar", "out=tars")
    assert "lies in tars" in w2v.refuses("prepare", "data=tars", "out=tars/new")
    assert "already holds shard-000.tar" in w2v.refuses("prepare", "data=out", "out=tars")


def test_a_prepared_shards_index_names_what_is_lost_and_serves_no_other_shard(w2v, tmp_path):
    w2v("prepare", f"data={packing.webdataset(tmp_path / 'tars')}", "out=out")
    os.truncate("out/shard-000000.tar", scan("out")[10].member.start)
    members = contents("out")
    assert_holds(members, list(CLIPS)[:10])
    assert members["u11"].startswith("truncated or corrupt")
    write_tar(Path("out/shard-000000.tar"), samples(["u05"]))
    assert_holds(contents("out"), ["u05"])


def test_check_prints_a_command_that_works_for_a_slow_corpus(w2v, tmp_path):
    long = packing.encoded(np.tile(decoded("u11"), 150), "WAV")
    packing.write_zip(tmp_path / "a b.zip", {"long.wav": long}, zipfile.ZIP_DEFLATED)
    out = w2v("check", "data=a b.zip", "encoding=cp1252", "decode=false")
    words = shlex.split(re.search(r"w2v prepare (.*)", out)[1])
    assert words == ["data=a b.zip", "encoding=cp1252", "out=prepared", "vad=true"]
    w2v("prepare", *words[:-1])
    assert "w2v prepare" not in w2v("check", "data=prepared", "decode=false")


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(1, 150), st.sampled_from([0, 0.4, 0.9])), min_size=1))
def test_pieces_are_apart_short_enough_and_hold_all_clear_speech(runs):
    lengths, values = zip(*runs, strict=True)
    probabilities = np.repeat(values, lengths)
    pieces = vad.pieces(probabilities, 0.5, 0.5, 2.0)
    covered = np.zeros((len(probabilities) + vad.MARGIN_FRAMES) * vad.FRAME, int)
    for first, last in pieces:
        assert 0 < last - first <= 32000
        covered[first:last] += 1
    assert covered.max() <= 1
    frames = covered.reshape(-1, vad.FRAME)[: len(probabilities)].min(axis=1)
    assert frames[np.repeat([n > 30 and p > 0.5 for n, p in runs], lengths)].all()
    assert pieces == [] or max(values) > 0.5


def test_vad_keeps_transcribed_clips_whole_and_says_what_it_dropped(w2v, tmp_path):
    quiet = np.random.default_rng(0).normal(0, 0.01, 16000 * 6)
    write_tar(tmp_path / "a.tar", samples(["u03"]) | {"hum.flac": packing.encoded(quiet)})
    assert "no speech: 6.0 seconds" in w2v("prepare", "data=a.tar", "out=out", "vad=true")
    assert_holds(contents("out"), ["u03"])
    assert TEXTS["u03"] in json.dumps(next(through_webdataset("out"))[0], ensure_ascii=False)

    write_tar(tmp_path / "b.tar", {"long.flac": packing.encoded(quiet), "long.txt": "all of it"})
    w2v("prepare", "data=b.tar", "out=long", "vad=true", "piece_seconds=5")
    index = scan("long")
    assert ([row.text for row in index], index.samples.tolist()) == (["all of it"], [len(quiet)])


def test_vad_keeps_real_words_and_drops_pauses_and_noise(w2v):
    speech_folder = shared("data/librispeech/train-clean-5")
    audio, words, spoken = joined_recording(speech_folder, shared("data/noise"), 12)
    write_audio(Path("field.flac"), audio)
    w2v("prepare", "data=field.flac", "out=out", "vad=true", "piece_seconds=10")
    pieces = [(a["source_start"], a["source_end"]) for a, _ in through_webdataset("out")]
    assert max(end - begin for begin, end in pieces) <= 10
    whole, _, dropped = score_pieces(pieces, words, spoken, len(audio))
    assert whole >= 0.99 and dropped >= 0.8


def test_a_mended_shard_adds_its_clips_to_a_finished_folder(w2v, corpus, tmp_path):
    w2v("prepare", f"data={corpus}", "out=source", "shard_hours=0.001", "workers=1")
    for index in (tmp_path / "source").glob("*.index"):
        index.unlink()
    shard = tmp_path / "source" / "shard-000000.tar"
    whole = shard.read_bytes()
    shard.write_bytes(whole[: len(whole) // 3])
    command = ["prepare", "data=source", "out=out", "workers=1", LENIENT]
    assert "and more of unknown length" in w2v(*command)
    shard.write_bytes(whole)
    for _ in range(2):
        out = w2v(*command)
        assert "12 utterances\nout:" in out and "12 clips, 1 shard" in out and "reject" not in out
    assert sorted(row.id for row in scan("out")) == sorted(row.id for row in scan(str(corpus)))
    w2v(*command, "out=fresh")
    assert shard_bytes("out") == shard_bytes("fresh")
    shard.unlink()
    assert "would lose" in w2v.refuses(*command)


def test_a_missing_shard_weighs_as_much_as_the_others(w2v, corpus):
    w2v("prepare", f"data={corpus}", "out=out", "workers=1")
    message = w2v.refuses("check", "data=out/shard-{000000..000001}.tar")
    assert "50% of the audio" in message and "Check the range of shards" in message
    assert "leading zeros" in w2v.refuses("check", "data=out/shard-{0..1}.tar")
    out = w2v("check", f"data=[out,{corpus}]", "decode=false")
    assert "left out of training: 1 utterance" in out
