"""Generated speech, packed as each toolkit packs it."""

import gzip
import io
import json
import tarfile
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import soundfile as sf

from tests.helpers import speech
from w2v.data.audio.read import read_audio
from w2v.data.scan import scan
from w2v.data.sources.config import SourceConfig


def encoded(audio, format="FLAC", rate=16000):
    sf.write(file := io.BytesIO(), audio, rate, format=format)
    return file.getvalue()


CLIPS = {f"u{n:02d}": encoded(speech(6000 + 700 * n, n)) for n in range(12)}
TEXTS = {name: f"café {name}" for name in CLIPS}


def decoded(name):
    return sf.read(io.BytesIO(CLIPS[name]), dtype="float32")[0]


def as_bytes(data):
    return (
        data
        if isinstance(data, bytes)
        else (data if isinstance(data, str) else json.dumps(data)).encode()
    )


def write_tar(path, members, mode="w"):
    """`members` is a dict, or pairs where a name comes twice."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, mode) as tar:
        for name, data in members.items() if isinstance(members, dict) else members:
            info = tarfile.TarInfo(name)
            info.size = len(as_bytes(data))
            info.mtime = 0.5  # which takes an extended header
            tar.addfile(info, io.BytesIO(as_bytes(data)))
    return path


def repack(whole, path, change):
    """Write a tar again with the same headers. `change` gives a member's bytes, or None."""
    with (
        tarfile.open(fileobj=io.BytesIO(whole)) as old,
        tarfile.open(path, "w", format=tarfile.USTAR_FORMAT) as new,
    ):
        for member in old:
            if (data := change(member.name, old.extractfile(member).read())) is not None:
                new.addfile(member, io.BytesIO(data))


def write_zip(path, members, compression=zipfile.ZIP_STORED):
    path.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, data in members.items():
            with archive.open(name, "w", force_zip64=True) as member:  # with an extra field
                member.write(as_bytes(data))
    return path


def samples(names=CLIPS):
    return {f"{n}.{field}": v[n] for n in names for field, v in (("flac", CLIPS), ("txt", TEXTS))}


def thirds():
    return enumerate(np.array(list(CLIPS)).reshape(3, -1).tolist())


def json_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def webdataset(folder):
    for number, names in thirds():
        write_tar(folder / f"shard-{number:03d}.tar", samples(names))
    return folder


def nemo(folder, sharded=False):
    (folder / "sharded_manifests").mkdir(parents=True)
    rows = []
    for number, names in thirds():
        write_tar(folder / f"audio_{number}.tar", {f"{name}.flac": CLIPS[name] for name in names})
        shard_rows = [
            {"audio_filepath": f"{n}.wav", "text": TEXTS[n], "shard_id": number} for n in names
        ]
        shard_rows.append(shard_rows[0] | {"_skipme": 1})
        rows += shard_rows
        if sharded:
            (folder / f"sharded_manifests/manifest_{number}.json").write_text(
                json_lines(shard_rows)
            )
    (folder / "tarred_audio_manifest.json").write_text(json_lines(rows))
    return folder


def shar(folder):
    for number, names in thirds():
        members = {f"{n}.{e}": v for n in names for e, v in (("original", CLIPS[n]), ("json", {}))}
        write_tar(folder / f"recording.{number:06d}.tar", members)
        write_tar(folder / f"features.{number:06d}.tar", {"x.llc": "1"})
        cuts = [{"id": n, "supervisions": [{"start": 0, "text": TEXTS[n]}]} for n in names]
        (folder / f"cuts.{number:06d}.jsonl.gz").write_bytes(
            gzip.compress(json_lines(cuts).encode())
        )
    return folder


def parquet(folder, audio=None, **options):
    folder.mkdir(parents=True, exist_ok=True)
    audio = audio or [{"bytes": data, "path": f"{name}.flac"} for name, data in CLIPS.items()]
    table = pa.table({"audio": audio, "sentence": list(TEXTS.values())})
    pq.write_table(table, folder / "train-0.parquet", **({"row_group_size": 5} | options))
    return folder


def contents(source, **settings):
    """By id: the text and the audio, or the reason for which there is none."""
    index = scan(str(source), SourceConfig(**settings))
    return {row.id: row.problem or (row.text, read_audio(row)) for row in index}


def assert_holds(clips, names=CLIPS):
    assert [name for name in clips if not isinstance(clips[name], str)] == list(names), clips
    for name in names:
        assert clips[name][0] == TEXTS[name]
        assert np.array_equal(clips[name][1], decoded(name))
