import os
import re
from pathlib import Path

import numpy as np
import pytest

from scripts.object_store import BUCKET, KEY_ID, SECRET, object_store
from tests.data import packing
from tests.data.packing import CLIPS, TEXTS, assert_holds, contents, decoded, encoded, write_tar
from tests.helpers import MICRO, assert_same_run
from w2v.data.audio.read import read_audio, read_or_reject
from w2v.data.scan import scan
from w2v.errors import W2VError
from w2v.utils import remote

pytestmark = pytest.mark.forks


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("uploaded")
    packing.webdataset(folder / "tars")
    packing.nemo(folder / "nemo")
    packing.shar(folder / "shar")
    packing.parquet(folder / "parquet")
    packing.write_zip(folder / "a.zip", packing.samples())
    (folder / "loose").mkdir()
    for name, data in CLIPS.items():
        (folder / "loose" / f"{name}.flac").write_bytes(data)
    table = "id,path,text\n" + "".join(f"{n},{n}.flac,{text}\n" for n, text in TEXTS.items())
    (folder / "loose" / "metadata.csv").write_text(table)
    with object_store(tmp_path_factory.mktemp("store")) as store:
        store.upload(folder, "corpora")
        store.local = folder
        yield store


@pytest.fixture
def store(server, monkeypatch, tmp_path):
    for name, value in (server.environment | {"W2V_CACHE": str(tmp_path / "cache")}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(remote, "_PAUSES", (0.01,) * 4)
    server.s3 = f"s3://{BUCKET}/corpora"
    server.http = f"{server.endpoint}/{BUCKET}/corpora"
    yield server
    server.behave()
    remote.forget()


@pytest.mark.parametrize(
    ("scheme", "name"),
    [
        ("s3", "tars/*.tar"),
        ("s3", "shar/"),
        ("s3", "loose"),
        ("http", "tars/shard-{000..002}.tar"),
        ("http", "nemo/tarred_audio_manifest.json"),
        ("http", "parquet/train-0.parquet"),
        ("http", "a.zip"),
        ("http", "loose/metadata.csv"),
    ],
)
def test_each_kind_is_read_from_a_store(scheme, name, store):
    assert_holds(contents(f"{getattr(store, scheme)}/{name}"))


def test_a_run_on_a_failing_store_equals_one_on_disk_and_keeps_no_credentials(
    store, w2v, monkeypatch
):
    train = ["train", *MICRO, "trainer.max_updates=6"]
    w2v(*train, f"data={store.local}/tars", "run_dir=local")
    monkeypatch.setenv("W2V_REMOTE_TIMEOUT", "2")
    store.behave(0.01, "ok ok 503 ok ok cut ok ok 500 ok ok ok hang" + " ok" * 9)
    out = w2v(*train, f"data={store.s3}/tars", "run_dir=remote", "loader.workers=2")
    assert_same_run(Path("remote"), Path("local"))
    written = [path.read_bytes() for path in Path().rglob("*") if path.is_file()]
    assert not any(
        s.encode() in data for s in (KEY_ID, SECRET) for data in [*written, out.encode()]
    )


@pytest.mark.parametrize(
    ("scheme", "faults", "reason"),
    [
        ("s3", "403", "unreadable: access is denied"),
        ("http", "503", "unreadable: the store fails (HTTP 503), in 5 attempts"),
        ("http", "hang", "timed out: the store did not answer within 0.05 s"),
        ("http", "whole", "so it does not take range requests"),
    ],
)
def test_a_store_that_stays_broken_rejects_with_the_cause(
    scheme, faults, reason, store, monkeypatch
):
    url = f"{getattr(store, scheme)}/tars/shard-000.tar"
    row = scan(url)[1]
    store.behave(0, faults)
    monkeypatch.setenv("W2V_REMOTE_TIMEOUT", "0.05" if faults == "hang" else "20")
    message = read_or_reject(row).reason
    assert reason in message and KEY_ID not in message
    if faults != "whole":
        with pytest.raises(W2VError, match=re.escape(reason.partition(": ")[2])):
            scan(url)


def test_reads_are_ranges_and_the_cache_is_bounded_and_never_stale(store, monkeypatch, tmp_path):
    audio = np.random.default_rng(0).uniform(-0.5, 0.5, 16000 * 300)
    members = {"long.wav": encoded(audio, "WAV"), "short.flac": CLIPS["u00"]}
    store.upload(write_tar(tmp_path / "up" / "a.tar", members).parent, "long")
    url = f"{store.endpoint}/{BUCKET}/long/a.tar"
    long, short = scan(url)

    def fetched(*read):
        before = len(store.requests())
        read_audio(*read)
        ranges = [re.findall(r"\d+", r[2]) for r in store.requests()[before:] if r[0] == "GET"]
        return [int(last) + 1 - int(first) for first, last in ranges]

    assert fetched(short) == [len(CLIPS["u00"])] and fetched(short) == []
    assert sum(fetched(long, 16000, 3_000_000)) <= 3 << 20
    monkeypatch.setenv("W2V_REMOTE_CACHE_GB", "0.003")
    assert np.abs(read_audio(long) - audio).max() < 1e-4
    kept = [path for path in (tmp_path / "cache" / "remote-v1").rglob("*") if path.is_file()]
    assert 1e6 < sum(map(os.path.getsize, kept)) <= 3e6

    for level in (0.25, 0.5):  # the same size and place
        write_tar(tmp_path / "up" / "a.tar", {"a.wav": encoded(level * decoded("u00"), "WAV")})
        store.upload(tmp_path / "up", "long")
        assert np.abs(contents(url)["a"][1] - level * decoded("u00")).max() < 1e-4


def test_a_local_list_has_its_urls_fetched_only_on_request(store, tmp_path):
    rows = "".join(f"{n},{store.http}/loose/{n}.flac,{text}\n" for n, text in TEXTS.items())
    (tmp_path / "list.csv").write_text(f"id,path,text\n{rows}")
    before = len(store.requests())
    assert all("give allow_urls=true" in why for why in contents(tmp_path / "list.csv").values())
    assert len(store.requests()) == before
    assert_holds(contents(tmp_path / "list.csv", allow_urls=True))
    (tmp_path / "moved.csv").write_text((store.local / "loose" / "metadata.csv").read_text())
    assert_holds(contents(tmp_path / "moved.csv", audio_root=f"{store.http}/loose/"))


def test_credentials_in_a_url_are_refused_and_never_repeated(store, w2v):
    plain = f"{store.http}/loose/u00.flac"
    urls = [plain.replace("://", f"://me:{SECRET}@"), f"{plain}?X-Amz-Signature={SECRET}"]
    said = [w2v.refuses("train", f"data={url}") for url in urls]
    said.append(w2v.refuses("train", "data=demo", f"audio_root={urls[0]}"))
    assert all("password or a query" in message for message in said)
    Path("bad.txt").write_text(f"{urls[1]}\n")
    said.append(w2v.refuses("check", "data=bad.txt"))
    Path("list.csv").write_text("path\n" + "\n".join([*urls, *[plain] * 9]))
    settings = ["data=list.csv", "allow_urls=true", "run_dir=run", "trainer.max_updates=1"]
    said.append(w2v("train", *settings, "allow_overlap=true", *MICRO))
    assert "password or a query" in Path("run/rejected.tsv").read_text()
    said += [path.read_text("latin-1") for path in Path("run").rglob("*") if path.is_file()]
    said += map(repr, scan("list.csv"))
    assert not any(SECRET in text for text in said)
    assert "reads only s3://" in w2v.refuses("check", "data=simplecache::s3://a/b.tar")
    assert "cannot be listed" in w2v.refuses("check", f"data={store.http}/tars/*.tar")


def test_prepared_shards_start_from_their_own_index_and_extraction_resumes(store, w2v, trained):
    w2v("prepare", f"data={store.http}/a.zip", "out=prepared")
    store.upload(Path("prepared"), "prepared")
    data = f"data={store.endpoint}/{BUCKET}/prepared/shard-000000.tar"
    assert "(0 newly read)" in w2v("extract", f"checkpoint={trained}", data, "out=features")
    assert "12 were there already" in w2v("extract", f"checkpoint={trained}", data, "out=features")
    shard = Path("prepared/shard-000000.tar")
    packing.repack(shard.read_bytes(), shard, lambda _, data: data.replace(b' u07"', b' new"'))
    store.upload(Path("prepared"), "prepared")
    assert contents(data.removeprefix("data="))["u07"][0] == "café new"
    assert "writes only to disks" in w2v.refuses("prepare", data, f"out={store.s3}/new")
