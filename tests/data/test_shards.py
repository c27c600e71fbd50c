import csv
import os
import shutil
import tarfile
import time
import zipfile
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.data import packing
from tests.data.packing import (
    CLIPS,
    TEXTS,
    assert_holds,
    contents,
    decoded,
    encoded,
    samples,
    write_tar,
    write_zip,
)
from tests.helpers import (
    FINETUNE,
    MICRO,
    assert_same_run,
    finish,
    make_task,
    rows_of,
    run,
    shared,
    speech,
    start,
    wait_until,
)
from w2v.data import scan as scanning
from w2v.data.audio import row_groups
from w2v.data.audio.read import read_audio, read_or_reject
from w2v.data.batch import Batcher
from w2v.data.loader import Loader, LoaderConfig
from w2v.data.plan import Plan
from w2v.data.rejects import read_rejects
from w2v.data.scan import scan
from w2v.data.selection import Limits, select
from w2v.data.utterance import Utterance
from w2v.errors import W2VError

AUDIO = {f"{name}.flac": data for name, data in CLIPS.items()}
TABLE = "file_name,text\n" + "".join(f"{name}.flac,{text}\n" for name, text in TEXTS.items())
PLAIN = {"compression": "none", "use_dictionary": False, "data_page_size": 1, "write_batch_size": 2}


def int8_lists(folder):
    audio = pa.array([np.frombuffer(data, np.int8) for data in CLIPS.values()])
    table = pa.table({"audio_bytes": audio, "id": list(CLIPS), "text": list(TEXTS.values())})
    pq.write_table(table, folder / "part-0.parquet", row_group_size=5)
    return folder


def paths_in_parquet(folder):
    (folder / "u03.flac").write_bytes(CLIPS["u03"])
    audio = [{"bytes": None if n == "u03" else d, "path": f"{n}.flac"} for n, d in CLIPS.items()]
    return packing.parquet(folder, audio) / "*.parquet"


def joined_tars(folder):
    parts = sorted(packing.webdataset(folder / "parts").iterdir())
    (folder / "all").write_bytes(b"".join(part.read_bytes() for part in parts))
    return folder / "all"


FORMS = {
    "folder": packing.webdataset,
    "range": lambda f: packing.webdataset(f) / "shard-{000..002}.tar",
    "choices": lambda f: packing.webdataset(f) / "shard-00{0,1,2}.tar",
    "glob": lambda f: packing.webdataset(f / "a[1]") / "*.tar",
    "deep glob": lambda f: packing.webdataset(f / "a/b").parents[1] / "**/shard-00?.*",
    "joined, with no extension": joined_tars,
    "unsorted": lambda f: write_tar(f / "a.tar", sorted(samples().items(), key=lambda m: m[0][4:])),
    "json": lambda f: write_tar(
        f / "a.tar", AUDIO | {f"./{n}.json": {"Transcription": t} for n, t in TEXTS.items()}
    ),
    "saved by Notepad": lambda f: write_tar(
        f / "a.tar",
        AUDIO | {f"{n}.flac.TXT": f"{t}\r\n".encode("utf-16") for n, t in TEXTS.items()},
    ),
    "LibriSpeech": lambda f: write_tar(
        f / "a.tar", AUDIO | {"1.trans.txt": "".join(f"{n} {t}\n" for n, t in TEXTS.items())}
    ),
    "zip": lambda f: write_zip(f / "a.zip", samples() | {"__MACOSX/._u00.flac": "x"}),
    "deflated": lambda f: write_zip(
        f / "a.zip", AUDIO | {"metadata.csv": TABLE, "README.txt": "x"}, zipfile.ZIP_DEFLATED
    ),
    "NeMo": packing.nemo,
    "NeMo manifest": lambda f: packing.nemo(f) / "tarred_audio_manifest.json",
    "NeMo range": lambda f: packing.nemo(f, True) / "audio__OP_0..2_CL_.tar",
    "NeMo manifests": lambda f: packing.nemo(f, True) / "sharded_manifests/manifest_[0..2].json",
    "Shar": packing.shar,
    "Shar cuts": lambda f: packing.shar(f) / "cuts.*.jsonl.gz",
    "Parquet": lambda f: packing.parquet(f, **PLAIN),
    "Snappy": packing.parquet,
    "Omnilingual": int8_lists,
    "Parquet with a path": paths_in_parquet,
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_audio_and_the_text(form, tmp_path):
    source = FORMS[form](tmp_path)
    before = set(tmp_path.rglob("*"))
    assert_holds(contents(source))
    assert_holds(contents(source))  # from the cache
    assert set(tmp_path.rglob("*")) == before
    assert scan(str(source)).has_groups == (
        form in ("Snappy", "Omnilingual", "Parquet with a path")
    )


def test_real_shards_give_the_features_and_text_of_the_loose_files(w2v, trained):
    with shared("data/shards/expected.tsv").open() as file:
        expected = {row["id"]: row for row in csv.DictReader(file, delimiter="\t")}
    loose = [next(shared("data/librispeech/test-other").rglob(f"{id}.flac")) for id in expected]
    Path("loose.txt").write_text("".join(f"{path}\n" for path in loose))
    w2v("extract", f"checkpoint={trained}", "data=loose.txt", "out=loose")
    features = {path.stem: np.load(path) for path in Path("loose").rglob("*.npy")}
    for kind in ("webdataset", "lhotse-shar", "hf-parquet"):
        source = shared(f"data/shards/{kind}")
        rows = {row.id: (row.text, row.speaker) for row in scan(str(source))}
        assert rows == {id: (row["text"], row["speaker"]) for id, row in expected.items()}
        w2v("extract", f"checkpoint={trained}", f"data={source}", f"out={kind}")
        assert all(np.array_equal(np.load(f"{kind}/{id}.npy"), features[id]) for id in expected)


def test_a_real_tarred_set_gives_the_segments_of_its_unpacked_files(tmp_path):
    folder = shared("data/shards/nemo-tarred")
    with tarfile.open(folder / "audio_0.tar") as tar:
        tar.extractall(tmp_path, filter="data")
    loose = contents(folder / "tarred_audio_manifest.json", audio_root=str(tmp_path))
    packed = contents(folder)
    assert list(packed) == list(loose) and len(packed) == 16
    assert all(packed[n][0] == t and np.array_equal(packed[n][1], a) for n, (t, a) in loose.items())
    first, again, _ = contents(folder / "tarred_duplicate_audio_manifest.json").values()
    assert np.array_equal(first[1][:6400], again[1][1600:])  # from 0.5 s, and from 0.4 s


def test_every_container_reads_from_a_shard_as_from_a_file(tmp_path):
    files = sorted(shared("data/containers/speech").iterdir())
    members = {f"{n}{file.suffix}": file.read_bytes() for n, file in enumerate(files)}
    for row in (index := scan(str(write_tar(tmp_path / "a.tar", members)))):
        loose = Utterance("", str(files[int(row.id)]))
        assert np.array_equal(read_audio(row, 8000, 9000), read_audio(loose, 8000, 9000)), loose
    assert len(index) == 22


@pytest.mark.parametrize("format", ["WAV", "FLAC", "MP3"])
def test_a_crop_of_a_long_member_reads_little_of_it(format, tmp_path, monkeypatch):
    audio = np.random.default_rng(0).uniform(-0.5, 0.5, 48000 * 150)
    (tmp_path / f"a.{format}").write_bytes(data := encoded(audio, format, 48000))
    (row,) = scan(str(write_tar(tmp_path / "a.tar", {f"a.{format}": data})))
    expected = read_audio(Utterance("", str(tmp_path / f"a.{format}")), 16000, 2_000_000)
    sizes = []
    pread = os.pread
    monkeypatch.setattr(os, "pread", lambda *call: sizes.append(call[1]) or pread(*call))
    assert np.array_equal(read_audio(row, 16000, 2_000_000), expected)
    assert 0 < sum(sizes) < len(data) / 3


def test_fairseqs_byte_ranges_are_read_with_their_words(tmp_path):
    data = write_zip(tmp_path / "a:b" / "pack.zip", AUDIO).read_bytes()
    rows = [f"a:b/pack.zip:{data.index(clip)}:{len(clip)}\t1\n" for clip in CLIPS.values()]
    rows.append(f"a:b/pack.zip:{len(data)}:99\t1\n")
    (tmp_path / "train.tsv").write_text(f"{tmp_path}\n{''.join(rows)}")
    (tmp_path / "train.wrd").write_text("\n".join([*TEXTS.values(), "lost"]))
    *clips, lost = contents(tmp_path / "train.tsv").values()
    assert_holds(dict(zip(CLIPS, clips, strict=True)))
    assert lost.startswith("truncated or corrupt: its shard ends")


def test_a_transcript_goes_only_to_its_own_audio(tmp_path):
    a, b = CLIPS["u00"], CLIPS["u01"]
    members = [("1.flac", a), ("1.txt", "first"), ("1.flac", b), ("1.txt", "second")]
    members += [("r.1.flac", a), ("r.2.flac", b), ("r.1.txt", "own")]
    members += [("s.left.flac", a), ("s.right.flac", b), ("s.txt", "both"), ("s.norm.txt", "norm")]
    path = write_tar(tmp_path / "a.tar", members)
    assert [row.text for row in scan(str(path))] == ["first", "second", "own", None, "both", "both"]
    named = contents(path, columns={"text": "norm.txt"})
    assert (named["s.left"][0], named["r.1"][0]) == ("norm", None)


def test_a_parquet_id_that_numbers_the_sentence_gives_way_to_the_files_name(tmp_path):
    audio = [{"bytes": CLIPS[name], "path": f"{name}.flac"} for name in ("u00", "u01", "u02")]
    pq.write_table(pa.table({"id": [7, 7, 8], "audio": audio}), tmp_path / "a.parquet")
    assert list(contents(tmp_path)) == ["u00", "u01", "u02"]
    assert list(contents(tmp_path, columns={"id": "id"})) == ["7", "8"]


def test_parquet_with_decoded_samples_is_refused_as_such(tmp_path):
    audio = [{"array": [0.0, 0.5], "sampling_rate": 16000}]
    pq.write_table(pa.table({"audio": audio}), tmp_path / "a.parquet")
    with pytest.raises(W2VError, match="decoded samples in audio"):
        scan(str(tmp_path))


def test_damage_rejects_its_rows_by_name_and_the_run_goes_on(w2v, tmp_path):
    folder = packing.webdataset(tmp_path / "shards")
    bad = {"noise.flac": b"x" * 900, "noise.txt": "", "a.flac": CLIPS["u00"], "a.json": "{"}
    bad |= {"alone.txt": "words", "header.flac": CLIPS["u01"], "b.flac": CLIPS["u02"], "b.txt": "b"}
    data = write_tar(folder / "shard-003.tar", bad).read_bytes()
    (folder / "shard-003.tar").write_bytes(data.replace(b"header.flac", b"heXder.flac"))
    data = (folder / "shard-002.tar").read_bytes()
    (folder / "shard-002.tar").write_bytes(data[: data.index(CLIPS["u11"]) + 500])
    (folder / "shard-004.tar").write_bytes(b"<html>Not found</html>" * 100)
    limits = ["loader.max_rejected_share=0.6", "trainer.max_updates=2"]
    out = w2v("train", "data=shards/shard-{000..005}.tar", *MICRO, *limits)
    (run_dir,) = Path("runs").iterdir()
    assert run_dir.name == "wav2vec_tiny-shards" and len(rows_of(run_dir)) == 2
    reasons = {where.removeprefix(f"{folder}/"): why for where, why in read_rejects(run_dir)}
    assert {where: why.partition(":")[0] for where, why in reasons.items()} == {
        "shard-002.tar [u11.flac]": "truncated or corrupt",
        "shard-002.tar": "truncated or corrupt",
        "shard-003.tar [noise.flac]": "not audio",
        "shard-003.tar [a.flac]": "damaged metadata",
        "shard-003.tar [alone.txt]": "missing",
        "shard-003.tar": "truncated or corrupt",
        "shard-004.tar": "not audio",
        "shard-005.tar": "missing",
    }
    assert "after alone.txt" in reasons["shard-003.tar"]
    assert f"WARNING: {folder}/shard-002.tar cannot be" in out
    assert contents(folder / "shard-003.tar")["b"][0] == "b"


@pytest.mark.parametrize("form", ["folder", "zip", "deflated", "NeMo", "Shar", "Parquet", "Snappy"])
def test_no_damage_gives_other_audio_or_a_traceback(form, tmp_path):
    source = FORMS[form](tmp_path)
    file = max((path for path in tmp_path.iterdir() if path.is_file()), key=os.path.getsize)
    whole = file.read_bytes()
    rng = np.random.default_rng(0)
    lost = 0
    for turn, place in enumerate(rng.integers(len(whole) - 11_000, size=6)):
        hole = whole[:place] + rng.bytes(2000) + whole[place + 2000 :]
        file.write_bytes(hole if turn % 2 else whole[:place])
        for row in scan(str(source)):
            audio = None if row.problem else read_or_reject(row)
            lost += not isinstance(audio, np.ndarray)
            assert not isinstance(audio, np.ndarray) or np.array_equal(audio, decoded(row.id))
    assert lost >= 6


@pytest.mark.parametrize(("make", "tar"), [("nemo", "audio_1"), ("shar", "recording.000001")])
def test_a_manifest_names_the_rows_that_a_cut_has_lost(make, tar, tmp_path):
    path = getattr(packing, make)(tmp_path) / f"{tar}.tar"
    os.truncate(path, path.read_bytes().index(CLIPS["u06"]) + 10)
    clips = contents(tmp_path)
    assert_holds(clips, [name for name in CLIPS if name not in ("u06", "u07")])
    assert clips["u06"].startswith("truncated") and clips["u07"].startswith("truncated")


@pytest.mark.parametrize("is_packed", [True, False])
@pytest.mark.forks
def test_a_recording_that_hangs_its_decoder_costs_only_itself(is_packed, tmp_path, monkeypatch):
    def hanging(read):
        return lambda *call: time.sleep(99) if "u01" in repr(call) else read(*call)

    monkeypatch.setattr(scanning, "header_of", hanging(scanning.header_of))
    monkeypatch.setattr(scanning, "read_header", hanging(scanning.read_header))
    clips = {name: AUDIO[name] for name in ("u00.flac", "u01.flac", "u02.flac")}
    for name, data in clips.items():
        (tmp_path / name).write_bytes(data)
    index = scan(str(write_tar(tmp_path / "a.tar", clips) if is_packed else tmp_path), timeout=1)
    assert [bool(row.problem) for row in index] == [False, True, False]


@pytest.fixture
def prepared(w2v, tmp_path):
    w2v("prepare", f"data={packing.webdataset(tmp_path / 'tars')}", "out=prepared", "workers=1")
    return tmp_path / "prepared" / "shard-000000.tar"


def test_a_prepared_shards_index_serves_its_copies_and_no_edited_shard(prepared, capfd):
    whole = prepared.read_bytes()
    prepared.write_bytes(whole)  # a copy, with another time
    assert_holds(contents(prepared))
    assert "(0 newly read)" in capfd.readouterr().out

    prepared.write_bytes(whole.replace(b' u07"', b' new"'))
    assert contents(prepared)["u07"][0] == "café new"

    packing.repack(whole, prepared, lambda name, data: None if "-000002." in name else data)
    clips = contents(prepared)
    assert len(clips) == 11
    assert_holds(clips, [name for name in CLIPS if name != "u02"])


def test_a_missing_transcript_is_rejected_by_name_in_fine_tuning(w2v, tmp_path):
    members = {name: "ab" if name.endswith("txt") else data for name, data in samples().items()}
    del members["u04.txt"]
    write_tar(tmp_path / "a.tar", members)
    w2v("finetune", "data=a.tar", "run_dir=run", *FINETUNE, "trainer.max_updates=2")
    ((where, reason),) = read_rejects(Path("run"))
    assert where == f"{tmp_path}/a.tar [u04.flac]" and reason.startswith("no transcript")
    assert len(w2v("transcribe", "checkpoint=run", "data=a.tar", "format=jsonl").splitlines()) == 12


def test_no_members_name_is_a_place_to_write(w2v, trained, tmp_path):
    names = ["../../up.flac", f"{tmp_path}/absolute.flac"]
    write_tar(tmp_path / "in" / "a.tar", dict.fromkeys(names, CLIPS["u00"]))
    w2v("extract", f"checkpoint={trained}", "data=in/a.tar", "out=out/a/features")
    w2v("prepare", "data=in/a.tar", "out=out/a/prepared")
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert {path.relative_to(tmp_path).parts[:3] for path in files} == {
        ("in", "a.tar"),
        ("out", "a", "features"),
        ("out", "a", "prepared"),
    }
    assert sum(path.suffix == ".npy" for path in files) == 2


def test_what_cannot_be_read_is_refused_with_the_fix(w2v, tmp_path):
    write_tar(tmp_path / "my corpus.tar.gz", samples(), "w:gz")
    assert "w2v prepare data='my corpus.tar.gz' out='my corpus-prepared'" in w2v.refuses(
        "train", "data=my corpus.tar.gz"
    )
    assert "runs none" in w2v.refuses("check", "data=pipe:touch ran") and not Path("ran").exists()
    assert "Quote the range" in w2v.refuses("check", "data=a-0.tar", "data=a-1.tar")
    assert "matches no file" in w2v.refuses("check", "data=a-{0..3}.tar")
    assert "limit" in w2v.refuses("check", "data={0..99999}-{0..99999}.tar")
    pq.write_table(pa.table({"near": [CLIPS["u00"]], "far": [CLIPS["u01"]]}), "two.parquet")
    assert "near, far. Name the audio's column" in w2v.refuses("check", "data=two.parquet")
    assert np.array_equal(
        contents("two.parquet", columns={"path": "far"})["two/0"][1], decoded("u01")
    )
    shard = write_tar(tmp_path / "shard", samples())
    assert "also an input" in w2v.refuses("check", f"data={shard}", f"out={shard}")


def test_a_folders_own_audio_wins_over_its_archives(w2v, tmp_path):
    folder = packing.webdataset(tmp_path / "both")
    (folder / "loose.flac").write_bytes(CLIPS["u00"])
    assert list(contents(folder)) == ["loose"]
    assert "not the 3 archives beside them" in w2v("check", "data=both")
    assert_holds(contents(folder, list_format="shards"))


def test_only_a_shard_that_changed_is_read_again(w2v, tmp_path):
    folder = packing.webdataset(tmp_path / "shards")
    assert "12 utterances in 3 shards (3 newly read)" in w2v("check", "data=shards", "decode=false")
    assert "(0 newly read)" in w2v("check", "data=shards", "decode=false")
    write_tar(folder / "shard-002.tar", samples(["u11"]))
    assert "9 utterances in 3 shards (1 newly read)" in w2v("check", "data=shards", "decode=false")


def many_groups(folder):
    folder.mkdir()
    clips = [CLIPS[f"u{n * 7 % 12:02d}"] for n in range(200)]
    pq.write_table(pa.table({"audio": clips}), folder / "a.parquet", row_group_size=5)
    return str(folder)


@pytest.mark.parametrize("workers", [0, 3])
@pytest.mark.forks
def test_an_epoch_reads_each_row_group_once(workers, tmp_path, monkeypatch):
    index = scan([many_groups(tmp_path / "groups"), str(packing.webdataset(tmp_path / "tars"))])
    task = make_task()
    plan = Plan(select(index, task, Limits(16000)), 40_000, 1, [1, 3])
    read_group = row_groups.read_group

    def noted(parquet, group, column):
        with (tmp_path / "reads").open("a") as file:
            file.write(f"{group}\n")
        return read_group(parquet, group, column)

    monkeypatch.setattr(row_groups, "read_group", noted)
    loader = Loader(task, LoaderConfig(prefetch=0), workers, Batcher(10**6))
    epoch = range(1, plan.updates_per_epoch + 1)
    batches = list(loader.local_batches(map(plan.pieces, epoch)))
    loader.close()
    ids = Counter(example.utterance.id for local in batches for example in local.examples)
    assert ids == {f"a/{n}": 1 for n in range(200)} | dict.fromkeys(CLIPS, 3)
    assert sorted(map(int, (tmp_path / "reads").read_text().split())) == list(range(40))
    assert [plan.pieces(u)[0].utterance for u in epoch] != [
        plan.pieces(u + len(epoch))[0].utterance for u in epoch
    ]
    held = select(scan(str(tmp_path / "groups")), task, Limits(16000)).hold_out()[1]
    assert len(held) == 2 and len(set(held.index.groups(held.rows))) == 1


def test_a_killed_run_on_shards_resumes_on_two_ranks_with_the_same_updates(w2v, tmp_path):
    data = f"data=[{packing.webdataset(tmp_path / 'tars')},{many_groups(tmp_path / 'groups')}]"
    train = [
        "train",
        data,
        "temperature=3",
        *MICRO,
        "trainer.max_updates=40",
        "trainer.save_every=3",
    ]
    w2v(*train, "run_dir=whole")
    process = start(*train, "run_dir=killed")
    wait_until(Path("killed/checkpoints/last.pt").exists, process)
    process.kill()
    finish(process)
    assert len(rows_of(Path("killed"))) < 40
    shutil.rmtree(Path(os.environ["W2V_CACHE"], "shards-v1"))
    assert "Resuming" in run(*train, "run_dir=killed", "trainer.devices=2").stdout
    assert_same_run(Path("killed"), Path("whole"), 1e-3)


def test_a_run_resumes_when_shards_break_mend_or_move(w2v, tmp_path):
    folder = packing.webdataset(tmp_path / "shards")
    whole = (folder / "shard-000.tar").read_bytes()
    (folder / "shard-000.tar").write_bytes(whole[: whole.index(CLIPS["u02"])])
    train = ["train", "run_dir=run", *MICRO, "loader.max_rejected_share=0.9"]
    w2v(*train, "data=shards", "trainer.max_updates=1")
    (folder / "shard-000.tar").write_bytes(whole)
    os.truncate(folder / "shard-002.tar", 2000)
    folder.rename("moved")
    for updates in (7, 8):
        out = w2v(*train, "data=moved", f"trainer.max_updates={updates}")
        assert "4 utterances went missing or bad" in out and "keeps its plan" in out
    assert f"{tmp_path}/moved/shard-002.tar [u10.flac]" in dict(read_rejects(Path("run")))
    write_tar(Path("moved/shard-003.tar"), {"new.flac": CLIPS["u00"]})
    assert "1 added" in w2v.refuses(*train, "data=moved", "trainer.max_updates=9")


@pytest.mark.parametrize(
    ("mix", "share"), [("seed=1", 0.1), ("weights=[1,9]", 0.5), ("temperature=2", 0.25)]
)
def test_the_log_gives_each_corpus_its_share(mix, share, w2v, tmp_path):
    clip = encoded(speech(8000))
    for name, count in (("large", 90), ("small", 10)):
        write_tar(tmp_path / f"{name}.tar", {f"{name}{n}.flac": clip for n in range(count)})
    write_tar(tmp_path / "dev.tar", {"dev.flac": encoded(speech(9000))})
    out = w2v("check", "data=[large.tar,small.tar]", "valid=dev.tar", mix, "decode=false")
    assert f"{share:6.1%} from small.tar: 5.0 seconds" in out
    assert "not both" in w2v.refuses("check", "data=small.tar", "weights=[1]", "temperature=2")
