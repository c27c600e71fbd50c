import csv
import json
import shutil
import signal
from dataclasses import asdict
from pathlib import Path

import h5py
import kaldi_native_io
import numpy as np
import pytest
import soundfile as sf
import torch

import w2v as package
from tests.helpers import (
    assert_near,
    finish,
    kaldi_matrices,
    make_task,
    run,
    speech,
    start,
    wait_until,
    write_audio,
)
from w2v.data.stores import feature_store as folder
from w2v.models import Wav2Vec
from w2v.models.geometry import Geometry
from w2v.models.log_mel import LogMel
from w2v.models.recogniser import Recogniser


@pytest.fixture
def extract(trained):
    return "extract", f"checkpoint={trained}", "out=out", "device=cpu", "workers=0"


def alone(trained, path, layer="c"):
    audio = torch.from_numpy(sf.read(path, dtype="float32")[0])
    return package.load(trained).layer(layer, audio[None])[0][0]


def table(path):
    with open(path, newline="") as file:
        return list(csv.DictReader(file, delimiter="\t"))


def read_back(kind):
    if kind == "kaldi":
        return dict(kaldi_matrices("out/feats.scp"))
    stored = {}
    for path in Path("out").rglob("*.npy" if kind == "npy" else "*.h5context"):
        name = str(path.relative_to("out").with_suffix(""))
        if kind == "npy":
            stored[name] = np.load(path)
            continue
        with h5py.File(path) as file:
            rate, frames, channels = file["info"][:].astype(int)
            assert rate == 100
            stored[name] = file["features"][:].reshape(frames, channels)
    return stored


@pytest.mark.parametrize("kind", ["npy", "h5", "kaldi"])
def test_each_format_holds_what_the_model_gives_alone(
    kind, w2v, extract, corpus, trained, tmp_path, monkeypatch
):
    monkeypatch.setattr(folder, "_ARK_BYTES", 20_000)
    shutil.copytree(corpus, tmp_path / "audio" / "a" / "b")
    w2v(*extract, "data=audio", f"format={kind}", "batch_seconds=1.2")  # some go in passes
    stored = read_back(kind)
    assert set(stored) == {f"a/b/u{number:02d}" for number in range(12)}
    for name, features in stored.items():
        assert features.dtype == np.float32
        assert_near(features.copy(), alone(trained, f"audio/{name}.wav"), 1e-5)
    if kind == "kaldi":
        counts = [line.split() for line in Path("out/utt2num_frames").read_text().splitlines()]
        assert counts == [[name, str(len(stored[name]))] for name in sorted(stored)]
        archived = [name for ark in Path("out").glob("*.ark") for name, _ in kaldi_matrices(ark)]
        assert sorted(archived) == sorted(stored)


def test_a_block_with_log_mel_in_half_precision_and_its_frame_times(w2v, extract, corpus, trained):
    out = w2v(
        *extract, f"data={corpus}/u05.wav", "layer=encoder.3", "log_mel=true", "precision=fp16"
    )
    features, expected = np.load("out/u05.npy"), alone(trained, corpus / "u05.wav", "encoder.3")
    assert (features.dtype, features.shape) == (np.float16, (len(expected), 8 + 80))
    assert_near(features[:, :8], expected, 0.01)
    description = json.loads(Path("out/features.json").read_text())
    assert description["frame_shift_seconds"] == 0.005
    assert description["first_frame_centre_seconds"] == 225 / 2 / 16000
    assert "Frame t is centred 0.00703125 + 0.005 * t seconds" in out


@pytest.mark.parametrize("geometry", [Geometry(465, 160), Geometry(225, 80), Geometry(900, 320)])
def test_log_mel_frames_are_centred_on_the_models(geometry):
    click = torch.zeros(8000)
    click[7 * geometry.stride + geometry.receptive_field // 2] = 1
    energy = LogMel(geometry).of(click).exp().sum(1)
    assert len(energy) == geometry.frames(8000)
    assert energy.argmax() == 7
    assert energy[7] == pytest.approx(
        float(LogMel(Geometry(400, 1)).of(torch.eye(400)[200]).exp().sum()), rel=1e-3
    )


def test_bad_files_are_listed_and_short_clips_padded(w2v, extract, tmp_path):
    write_audio(tmp_path / "audio" / "good.wav", speech(4000))
    write_audio(tmp_path / "audio" / "short.wav", speech(100))
    write_audio(tmp_path / "audio" / "nan.wav", np.full(4000, np.nan), subtype="FLOAT")
    (tmp_path / "audio" / "empty.wav").touch()
    extract = *extract, "max_rejected_share=1"
    out = w2v(*extract, "data=audio")
    assert {name: len(x) for name, x in read_back("npy").items()} == {"good": 23, "short": 1}
    assert [row["note"] for row in table("out/utterances.tsv")] == ["", "padded to one frame"]
    assert [row["reason"].split(":")[0] for row in table("out/rejected.tsv")] == [
        "empty",
        "not finite",
    ]
    assert "Padded 1 short clip to" in out
    write_audio(tmp_path / "audio" / "nan.wav", speech(4000))
    assert "Wrote 1 utterance to" in w2v(*extract, "data=audio")
    assert len(table("out/rejected.tsv")) == 1
    assert "Every utterance was rejected" in w2v.refuses(*extract, "data=audio/empty.wav", "out=b")


@pytest.mark.parametrize("kind", ["npy", "kaldi"])
def test_ids_neither_clash_nor_leave_the_folder(kind, w2v, extract, corpus, trained, tmp_path):
    ids = [
        "same",
        "SAME",
        "../up",
        "a/../../../up",
        f"{tmp_path}/abs",
        "a b",
        "a_b",
        "x" * 300,
        "..",
    ]
    rows = "".join(f"{name},{corpus}/u{number:02d}.wav\n" for number, name in enumerate(ids))
    (tmp_path / "list.csv").write_text("id,path\n" + rows)
    w2v(*extract, "data=list.csv", f"format={kind}")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["list.csv", "out"]
    stored, listed = read_back(kind), table("out/utterances.tsv")
    assert len(stored) == len(listed) == len(ids)
    for row in listed:
        assert_near(stored[row["name"]].copy(), alone(trained, row["source"]), 1e-5)


def test_other_features_or_other_audio_never_mix_in_one_folder(w2v, extract, corpus, tmp_path):
    w2v(*extract, f"data={corpus}/u01.wav")
    assert "layer was c and is now z" in w2v.refuses(*extract, f"data={corpus}/u01.wav", "layer=z")
    write_audio(tmp_path / "u01.wav", speech(999))
    assert "would get the same name" in w2v.refuses(*extract, "data=u01.wav")
    assert "also keeps and lists 1 utterance" in w2v(*extract, f"data={corpus}/u02.wav")
    assert set(read_back("npy")) == {"u01", "u02"}


def test_shards_and_ranks_divide_the_work(w2v, extract, corpus, tmp_path):
    command = *extract, f"data={corpus}", "format=kaldi", "shards=2"
    w2v(*command, "shard=0")
    first = len(read_back("kaldi"))
    torchrun = [
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
        "-m",
        "w2v",
    ]
    run(*command, "shard=1", program=torchrun, forked=True, cwd=tmp_path)
    assert 0 < first < len(read_back("kaldi")) == 12
    assert sum(1 for ark in Path("out").glob("*.ark") for _ in kaldi_matrices(ark)) == 12


@pytest.mark.parametrize(("kind", "stop"), [("npy", signal.SIGKILL), ("kaldi", signal.SIGTERM)])
def test_an_interrupted_job_resumes(kind, stop, w2v, extract, corpus, trained, tmp_path):
    rows = "".join(f"{number},{corpus}/u11.wav\n" for number in range(400))
    (tmp_path / "list.csv").write_text("id,path\n" + rows)
    command = *extract, "data=list.csv", f"format={kind}", "batch_seconds=2", "workers=1"
    process = start(*command, cwd=tmp_path)

    def under_way():
        growing = [
            path.stat().st_size
            for path in Path("out/.journal").rglob("*.partial")
            if kind == "kaldi"
        ]
        return len(list(Path("out").glob("*.npy"))) > 3 or sum(growing) > 50_000

    wait_until(under_way, process)
    process.send_signal(stop)
    finish(process)
    expected = alone(trained, corpus / "u11.wav")
    assert all(np.load(path).shape == expected.shape for path in Path("out").glob("*.npy"))
    kept = int(w2v(*command).split("; ")[1].split()[0])
    assert 0 < kept < 400
    stored = read_back(kind)
    assert len(stored) == 400
    assert_near(np.stack(list(stored.values())), expected.expand(400, -1, -1), 1e-5)
    assert not list(Path("out").rglob("*.partial"))


def test_int8_features_are_near_the_exact_ones_in_any_batch(w2v, corpus, tmp_path):
    model = make_task({"name": "best_rq"}, "convnet", width=256, feed_forward=256).model
    package.save(model, "wide.pt")
    command = ["extract", "checkpoint=wide.pt", f"data={corpus}"]
    w2v(*command, "out=exact")
    w2v(*command, "out=rounded", "precision=int8")
    w2v(*command, "out=alone", "precision=int8", "batch_seconds=0.1")
    exact, rounded, alone = (np.load(f"{out}/u03.npy") for out in ("exact", "rounded", "alone"))
    assert 1e-4 < np.linalg.norm(rounded - exact) / np.linalg.norm(exact) < 0.02
    assert np.linalg.norm(rounded - alone) < 0.2 * np.linalg.norm(rounded - exact)


def test_several_layers_take_one_pass_and_each_folder_resumes(
    w2v, extract, corpus, trained, monkeypatch
):
    passes = []
    encode = Wav2Vec.encode
    monkeypatch.setattr(Wav2Vec, "encode", lambda *given: passes.append(1) or encode(*given))
    w2v(*extract, f"data={corpus}", "layer=[c,encoder.1]")
    assert len(passes) == 1
    Path("out/c/u05.npy").unlink()
    kept = Path("out/encoder.1/u05.npy").stat().st_mtime_ns
    w2v(*extract, f"data={corpus}", "layer=all")
    assert Path("out/encoder.1/u05.npy").stat().st_mtime_ns == kept
    for layer in package.load(trained).layer_names():
        assert_near(np.load(f"out/{layer}/u05.npy"), alone(trained, corpus / "u05.wav", layer))


@pytest.mark.parametrize(("encoder", "layer"), [("convnet", "block.0"), ("wav2vec", "c")])
def test_a_long_recordings_layers_equal_those_taken_singly(encoder, layer, w2v, tmp_path):
    task = make_task({"name": "ctc"}, encoder)
    recogniser = Recogniser(task.model, task.readout, asdict(task.config), task.vocabulary)
    package.save(recogniser, "model.pt")
    rising = np.tile(speech(80_000), 9) * np.linspace(0.1, 1, 720_000)
    write_audio(tmp_path / "long.wav", rising)
    command = "extract", "checkpoint=model.pt", "data=long.wav"
    w2v(*command, "out=all", f"layer=[z,{layer},logits]")
    w2v(*command, "out=one", f"layer={layer}")
    assert np.array_equal(np.load(f"all/{layer}/long.npy"), np.load("one/long.npy"))
    assert "one layer's features" in w2v.refuses(*command, "out=one", "layer=all")


def test_pooling_gives_a_vector_an_utterance(w2v, extract, corpus, trained):
    expected = alone(trained, corpus / "u05.wav").mean(0)
    w2v(*extract, f"data={corpus}", "pool=mean")
    assert_near(np.load("out/u05.npy"), expected)
    assert "pool was mean" in w2v.refuses(*extract, f"data={corpus}")
    assert "needs frames" in w2v.refuses("units", f"data={corpus}", "features=out", "out=units")
    w2v(*extract, f"data={corpus}", "pool=mean", "format=kaldi", "out=kaldi")
    with kaldi_native_io.RandomAccessFloatVectorReader("scp:kaldi/feats.scp") as reader:
        assert_near(reader["u05"].copy(), expected)
