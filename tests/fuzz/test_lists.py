"""Damaged lists give rows or a W2VError, and nothing else. W2V_FUZZ_SECONDS sets the duration."""

import gzip
import itertools
import json
import logging
import os
import random
import re
import time

import numpy as np
import pytest

from tests.helpers import speech, write_audio
from w2v.data.audio.recording import Header
from w2v.data.index import encode_record, stable_hash
from w2v.data.sources import open_source
from w2v.data.sources.config import LIST_FORMATS, TIME_UNITS, SourceConfig
from w2v.data.sources.records import RecordDraft
from w2v.errors import W2VError

SOURCE = {"type": "file", "channels": [0, 1], "source": "call.wav"}
RECORDING = {"id": "r", "sources": [SOURCE], "transforms": [{"name": "Resample"}]}
SUPERVISION = {"id": "u", "recording_id": "r", "start": 0, "duration": 1, "channel": 1, "text": "a"}
CUT = {"id": "c", "start": 0, "duration": 1, "recording": RECORDING, "supervisions": [SUPERVISION]}
NEMO = {"audio_filepath": "call.wav", "offset": 0.5, "duration": 1, "channel_selector": 1}
FAIRSEQ = ".\nclips/é.wav\t900\npack.zip:1:2\t5\n"
SCP = (
    "r sph2pipe -f wav -c 1 -t 0.5:1 call.wav |\ns sox call.wav -r 8k -t wav - remix 1 |\n"
    "t ffmpeg -i call.wav -map_channel 0.0.1 -ar 8000 -f wav - |\nv clips/é.wav\n"
)
# The source, and the files of its folder.
CORPORA = [
    ("a", {"a": 'id,path,start,end,channel,text\n1,call.wav,0,1,A,"a,\nb"\n2,call.wav,1,2,0,c\n'}),
    ("a", {"a": "ID;duration;start;stop;wav\nx;1.0;0;8000;call.wav\ny;0,5;1;2;call.wav\n"}),
    ("a", {"a": 'Title\n# note\nclient_id\tpath\tsentence\nx\té\t"no\ny\tb.mp3\t"a\tb"\n'}),
    ("a", {"a": "é|One|one\ncall|Two|two\n"}),
    ("a", {"a": "call.wav\n#1.sph\nC:\\é.wav\n~/a.flac\n"}),
    ("a", {"a": "a call.wav 500.0 no\nb clips/é.wav 1.0 oui\n"}),
    ("a", {"a": f"{json.dumps(NEMO)}\n{json.dumps({'file_name': 'é.wav', 'id': 1})}\n"}),
    ("a", {"a": json.dumps([CUT, RECORDING], indent=1)}),
    (
        "supervisions",
        {"supervisions": json.dumps(SUPERVISION), "recordings": json.dumps(RECORDING)},
    ),
    ("", {"wav.scp": SCP, "segments": "u r 0 1\nw v 0 -1 0\n", "text": "u a\n", "utt2spk": "u s"}),
    ("", {"wav.scp": SCP}),
    ("", {"train.tsv": FAIRSEQ, "train.ltr": "A |\nB |\n", "valid.tsv": FAIRSEQ}),
    ("", {"metadata.csv": "file_name,text\nclips/é.wav,a\n", "1.trans.txt": "é A\n"}),
]
SPLINTERS = [
    *"\t\n\r ,;|\"'#\\/.:-~[]{}\0\x1a\x85\ufeff\u2028²٣",
    *["", "-1", "0", "1e999", "nan", "NaN", "9" * 30, "9" * 400, "9" * 5000, "[" * 3000, "x" * 300],
    *["null", "true", "[]", "{}", '""', "[[0]]", "1.5", '"\\ud800"', '"~\\u0000"', '"command"'],
    *["path", "start", "begin_ms", "channel", "id", "text", ".wav", "call.wav", "/", ".."],
]


def damage(rng, text):
    pieces = re.findall(r'"\w*"|\w+|.', text, re.S)
    for _ in range(rng.randrange(1, 5)):
        at = rng.randrange(len(pieces) + 1)
        run = pieces[rng.randrange(len(pieces) + 1) :][: rng.randrange(20)]
        pieces[at : at + rng.choice([0, 1, 1, 1, 5])] = rng.choice(
            [[rng.choice(SPLINTERS)]] * 3 + [run]
        )
    content = "".join(pieces).encode(rng.choice(["utf-8"] * 20 + ["utf-16", "utf-16-be", "utf-32"]))
    if rng.random() < 0.05:
        content = gzip.compress(content, mtime=0)
    if rng.random() < 0.1:
        at = rng.randrange(len(content) + 1)
        content = content[:at] + rng.randbytes(2) + rng.choice([b"", content[at + 2 :]])
    return content


def random_settings(rng):
    choices = {
        "list_format": LIST_FORMATS,
        "time_unit": TIME_UNITS,
        "first_channel": [0, 1],
        "encoding": ["cp1252", "shift_jis", "utf-16", "utf-16-le", "utf-7"],
        "columns": [{"path": "1", "text": "3"}, {"path": "text"}, {"ignore": ["id", "start"]}],
    }
    chosen = {key: rng.choice(values) for key, values in choices.items() if rng.random() < 0.1}
    return SourceConfig(**chosen)


def read_everything(name, config):
    source = open_source(name, config)
    validation = source.validation.rows() if source.validation else ()
    for row in itertools.chain(source.rows(), validation):
        if isinstance(row, RecordDraft):
            row = row.complete(Header(24000, 8000, 2, True))
        assert isinstance(row.id, str)
        assert isinstance(row.path, str)
        assert 0 <= row.offset < 1e13
        assert row.duration is None or 0 <= row.duration < 1e13
        assert row.channel is None or row.channel >= 0
        encode_record(row)
        stable_hash(row.id)
        source.roots.has(row.path)


@pytest.mark.optin
def test_only_w2verror_escapes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(logging.getLogger("w2v"), "handlers", [logging.NullHandler()])
    write_audio(tmp_path / "clips" / "é.wav", speech(900))
    write_audio(tmp_path / "clips" / "call.wav", np.stack([speech(24000)] * 2, 1), 8000)
    deadline = time.monotonic() + float(os.environ.get("W2V_FUZZ_SECONDS", 600))
    for seed in itertools.takewhile(lambda _: time.monotonic() < deadline, itertools.count()):
        rng = random.Random(seed)
        source, files = rng.choice(CORPORA)
        damaged = rng.choice(list(files))
        for name, text in files.items():
            (tmp_path / name).write_bytes(damage(rng, text) if name == damaged else text.encode())
        try:
            read_everything(str(tmp_path / source), random_settings(rng))
        except W2VError as error:
            assert "\n" not in str(error), f"seed {seed}"
        except Exception as error:
            content = (tmp_path / damaged).read_bytes()[:1000]
            raise AssertionError(f"seed {seed}: {damaged} holds {content!r}") from error
        for name in files:
            (tmp_path / name).unlink()
    print(f"{seed + 1} lists were read or refused")
