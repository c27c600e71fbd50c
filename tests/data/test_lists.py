import gzip
import json
import os
import shutil
import unicodedata

import pytest

from tests.helpers import shared, speech, write_audio
from w2v.data.scan import scan
from w2v.data.sources import open_source
from w2v.data.sources.config import SourceConfig
from w2v.data.sources.kaldi import from_command
from w2v.data.utterance import kind_of
from w2v.errors import W2VError

FIRST, SECOND = "wav/été 1.wav", "wav/two.FLAC"


def lhotse(name, path):
    return {"id": name, "sources": [{"type": "file", "channels": [0], "source": path}]}


def json_lines(*records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


LISTS = {
    "fairseq": f".\n{FIRST}\t8000\n{SECOND}\t99\n",
    "wav2letter": f"a {FIRST} 500.0 no\nb {SECOND} 1.0 oui\n",
    "paths": f"{FIRST}\n{SECOND}\n",
    "csv": f'text,path,duration\n"well, no",{FIRST},9\noui,{SECOND},9\n',
    "semicolons": f"PATH;Sentence\n{FIRST};no\n{SECOND};oui\n",
    "one column": f"Path\n{FIRST}\n{SECOND}\n",
    "common voice": f'client_id\tpath\tsentence\nx\t{FIRST}\t"no\ny\t{SECOND}\toui\n',
    "nemo": json_lines({"audio_filepath": FIRST, "duration": 9}, {"audio_filepath": SECOND}),
    "lhotse": json_lines(lhotse("a", FIRST), lhotse("b", SECOND)),
    "kaldi": f"a {FIRST}\nb flac -c -d -s {SECOND} |\n",
}
SAVINGS = {
    "clean": str.encode,
    "bom and crlf": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "old mac": lambda text: text.replace("\n", "\r").encode(),
    "utf-16": lambda text: text.encode("utf-16"),
    "gzip": lambda text: gzip.compress(text.encode()),
    "blank lines": lambda text: ("\n" + text.replace("\n", "\n \n")).encode(),
    "no last newline": lambda text: text.rstrip().encode(),
    "comment": lambda text: ("# audio, cleaned\n" + text).encode(),
    "title": lambda text: ("My corpus, second draft\n\n" + text).encode(),
    "decomposed accents": lambda text: unicodedata.normalize("NFD", text).encode(),
}


@pytest.fixture
def folder(tmp_path):
    write_audio(tmp_path / "corpus" / FIRST, speech(8000))
    write_audio(tmp_path / "corpus" / SECOND, speech(16000))
    return tmp_path / "corpus"


def rows(source):
    return list(open_source(str(source)).rows())


def listed(folder, text, name="list.csv"):
    (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return str(folder / name)


@pytest.mark.parametrize("kind", LISTS)
def test_every_format_reads_the_same_however_it_was_saved(kind, folder):
    name = "all.scp" if kind == "kaldi" else "list.csv"  # the name says nothing of the others
    for saving, save in SAVINGS.items():
        source = open_source(listed(folder, save(LISTS[kind]), name))
        paths = [source.roots.locate(row.path)[0] for row in source.rows()]
        assert list(map(os.path.normpath, paths)) == [str(folder / FIRST), str(folder / SECOND)], (
            saving
        )
    assert scan(source).samples.tolist() == [8000, 16000]


@pytest.mark.parametrize("kind", ["fairseq", "wav2letter", "paths", "csv"])
def test_backslashes(kind, folder):
    assert scan(listed(folder, LISTS[kind].replace("/", "\\"))).samples.tolist() == [8000, 16000]


def test_a_skipped_title_is_reported_and_a_blank_start_means_zero(folder, capsys):
    index = scan(listed(folder, f"Draft two\npath,start,duration\n{SECOND},,0.25\n"))
    assert index.samples.tolist() == [4000]
    assert "line 1 is skipped as a title: 'Draft two'" in capsys.readouterr().out


def test_transcripts_labels_and_speakers(folder):
    texts = {"wav2letter": "no", "csv": "well, no", "semicolons": "no", "common voice": '"no'}
    for kind, text in texts.items():
        assert [row.text for row in rows(listed(folder, LISTS[kind]))] == [text, "oui"]
    (row,) = rows(
        listed(folder, f'Speaker,Label,File Name,text\n7,cat,{SECOND},"two\nlines"\n,,,\n')
    )
    assert (row.speaker, row.label, row.text) == ("7", "cat", "two lines")


def test_fairseq_transcripts_match_rows_line_by_line(folder):
    manifest = listed(folder, LISTS["fairseq"], "train.tsv")
    listed(folder, "N O | W A Y |\nO U I |\n", "train.ltr")
    assert [row.text for row in rows(folder)] == ["NO WAY", "OUI"]
    listed(folder, "\nyes\n", "train.wrd")
    assert [row.text for row in rows(manifest)] == ["", "yes"]
    listed(folder, "one\n", "train.wrd")
    with pytest.raises(W2VError, match="has 1 lines, and the list beside it has 2 rows"):
        rows(manifest)
    assert open_source(str(folder)).validation is None
    listed(folder, ".\n", "valid.tsv")
    assert open_source(str(folder)).validation is None
    valid = listed(folder, LISTS["fairseq"], "valid.tsv")
    assert open_source(str(folder)).validation.name == valid


def test_segments_in_every_format_that_has_them(folder):
    listed(folder, f"rec {SECOND}\n", "wav.scp")
    listed(folder, "utt rec 0,25 0.75\n", "segments")
    listed(folder, "utt hi there\n", "text")
    recording, span = lhotse("rec", SECOND), {"id": "utt", "start": 0.25, "duration": 0.5}
    spoken = span | {"recording_id": "rec", "text": "hi there"}
    listed(folder, json_lines(recording), "recordings.jsonl")
    nemo = {"audio_filepath": SECOND, "offset": 0.25, "duration": 0.5, "text": "hi there"}
    cut = span | {"recording": recording, "supervisions": [spoken]}
    for source in [
        str(folder),
        listed(folder, json_lines(nemo), "a.json"),
        listed(folder, json.dumps([cut], indent=2), "cuts.json"),
        listed(folder, json_lines(spoken), "supervisions.jsonl"),
        listed(folder, f"path;start;end;text\n{SECOND};0,25;0,750;hi there\n"),
    ]:
        index = scan(source)
        assert (index[0].offset, index.samples[0], index[0].text) == (0.25, 8000, "hi there")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"path,text\n{FIRST},a\n{SECOND},b, c\n", "line 3: 3 cells under a header of 2"),
        (f'path,text\n{FIRST},"a\n{SECOND},b\n', "line 2: its quotes do not match"),
        (f"path\tstart\n{FIRST}\t1,234\n", "line 2: the offset 1,234 is ambiguous"),
        (f"path,start\n{FIRST},soon\n", "line 2: the offset must be a plain number"),
        (f"path\n{FIRST}\n".encode("cp1252"), "line 2: this is not UTF-8"),
        (LISTS["nemo"] + '{"audio_filepath": \n', "line 3: not valid JSON"),
        (LISTS["nemo"] + '{"audio_filepath": 7}\n', "line 3: expected a path"),
        (LISTS["fairseq"] + "oops\n", "line 4: expected a path, a tab"),
        (f"/root\n{FIRST}\tn/a\n{SECOND}\t5\n", "line 2: this is not a list that w2v knows"),
        ("name,words\na,b\n", "line 1: this is not a list that w2v knows"),
        ("\n\n", "is empty"),
    ],
)
def test_a_bad_list_names_its_line_and_cause(text, message, folder):
    with pytest.raises(W2VError, match=rf"list\.csv,? {message}"):
        scan(listed(folder, text))


def test_relative_paths_try_audio_root_then_the_list_then_clips_then_here(tmp_path, monkeypatch):
    places = [tmp_path / name for name in ("moved", "lists", "lists/clips", "here")]
    for place in places:
        write_audio(place / "a.wav", speech(1000))
    monkeypatch.chdir(places[-1])
    source = listed(places[1], "a.wav\n")
    for place in places:
        assert scan(source, SourceConfig(audio_root=str(places[0])))[0].path == str(place / "a.wav")
        (place / "a.wav").unlink()
    assert kind_of(scan(source)[0].problem) == "missing"


def test_a_missing_file_is_not_replaced_by_its_namesake_elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("dev/clips/1.wav", "clips/1.wav", "clips/2.wav", "dev/2.wav"):
        write_audio(tmp_path / name, speech(1000))
    relative = scan(listed(tmp_path / "dev", "clips/2.wav\nclips/1.wav\n"))
    moved = listed(tmp_path, "/old/clips/2.wav\n/old/clips/1.wav\n")
    for missing, present in (relative, scan(moved, SourceConfig(audio_root="dev"))):
        assert kind_of(missing.problem) == "missing"
        assert present.path == str(tmp_path / "dev/clips/1.wav")


def test_absolute_paths_follow_a_corpus_that_moved(folder):
    source = listed(folder.parent, f"/old/disk/{FIRST}\nD:\\old\\wav\\two.FLAC\n")
    assert scan(source, SourceConfig(audio_root=str(folder))).samples.tolist() == [8000, 16000]


def test_a_folder_skips_hidden_files_and_survives_link_loops(folder, tmp_path):
    (folder / "wav" / "._two.FLAC").write_bytes(b"\0\5\26\7")
    (folder / "a loop").symlink_to(folder)
    (folder / "self").symlink_to("self")
    (folder / "linked").symlink_to(write_audio(tmp_path / "other" / "x.ogg", speech(900)).parent)
    listed(folder / "wav", "two HELLO THERE\n", "1-2.trans.txt")
    texts = [(row.id, row.text) for row in rows(folder)]
    assert texts == [("wav/two", "HELLO THERE"), ("wav/été 1", None), ("linked/x", None)]


def test_headers_are_cached_and_kept_current(folder, monkeypatch):
    details = []
    monkeypatch.setattr("w2v.data.scan.logger.debug", details.append)

    def scanned():
        return scan(str(folder)).samples.tolist(), details[-1].partition(",")[0]

    assert scanned() == ([16000, 8000], "The scan opened 2 files")
    assert scanned() == ([16000, 8000], "The scan opened 0 files")
    write_audio(folder / FIRST, speech(700))
    shutil.move(folder / SECOND, folder / "z.flac")
    assert scanned() == ([700, 16000], "The scan opened 2 files")


def test_nothing_is_written_to_the_corpus_and_the_cache_is_optional(folder, monkeypatch):
    before = sorted(folder.rglob("*"))
    monkeypatch.setenv("W2V_CACHE", str(folder / FIRST / "not a folder"))
    assert len(scan(str(folder))) == 2
    assert sorted(folder.rglob("*")) == before


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("flac -c -d -s /a.flac |", {}),
        ("/usr/bin/flac -cds '/a.flac' | sox - -t wav -r 8k - |", {"via_rate": 8000}),
        ("sph2pipe -f wav -p -c 2 /a.flac |", {"channel": 1}),
        ("sph2pipe -f rif -t 1.5:2 /a.flac|", {"offset": 1.5, "duration": 0.5}),
        ("sox /a.flac -r16000 -b 16 -c 1 -t wav - remix 1 |", {"via_rate": 16000, "channel": 0}),
        ("sox -t flac /a.flac -t wav - rate -v 8000 channels 1 |", {"via_rate": 8000}),
        ("ffmpeg -v 8 -i /a.flac -f wav -ar 8000 -ab 16 -ac 1 - |", {"via_rate": 8000}),
        ("ffmpeg -i /a.flac -map_channel 0.0.1 -f wav pipe:1 |", {"channel": 1}),
        ("ffmpeg -i /a.flac -af 'pan=mono|c0=c1' -f wav - |", {"channel": 1}),
    ],
)
def test_usual_pipes_are_read_as_a_file_with_options(command, expected):
    row = from_command("u", command)
    assert row == type(row)("u", "/a.flac", **expected)


@pytest.mark.parametrize(
    ("command", "named"),
    [
        ("sox a.wav -t wav - speed 0.9 |", "effect speed"),
        ("sox -v 2 a.wav -t wav - |", "option -v"),
        ("sox -r 8000 a.wav -t wav - |", "overrides its header"),
        ("sox a.wav b.wav -t wav - |", "one local file"),
        ("ffmpeg -i a.wav -af atempo=2 -f wav - |", "atempo"),
        ("ffmpeg -i https://example.invalid/a.wav -f wav - |", "one local file"),
        ("flac -cd a.flac | wav-reverberate - - |", "wav-reverberate"),
        ("touch ran |", "touch"),
        ("flac -cd a.flac; touch ran |", "shell"),
        ("flac -cd $(touch ran) |", "shell"),
    ],
)
def test_other_commands_are_refused_by_name_and_never_run(command, named, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    listed(tmp_path, f"u {command}\n", "wav.scp")
    assert named in scan(str(tmp_path))[0].problem
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("name", "kind", "text"),
    [
        ("commonvoice/de.tsv", "table", "Man sollte den Länder"),
        ("commonvoice", "table", "Man sollte"),
        ("fairseq", "fairseq", "THERE'S IRON"),
        ("kaldi", "Kaldi", "BECAUSE YOU WERE"),
        ("lhotse/cuts.json", "JSON manifest", "EXAMPLE OF TEXT"),
        ("lhotse/supervisions.jsonl.gz", "JSON manifest", "BECAUSE YOU WERE"),
        ("nemo/an4_val.json", "JSON manifest", "no"),
        ("wav2letter/data.lst", "wav2letter", "uh uh"),
    ],
)
def test_lists_as_their_tools_write_them(name, kind, text):
    source = open_source(str(shared(f"data/lists/{name}")))
    assert source.format == kind
    assert next(source.rows()).text.startswith(text)


def test_real_lists_without_audio_are_refused_with_a_reason():
    for name in ("kaldi", "lhotse/recordings.jsonl.gz"):
        assert all("effect synth" in row.problem for row in rows(shared(f"data/lists/{name}")))
    features_only = rows(shared("data/lists/lhotse/cuts.000000.jsonl.gz"))
    assert all("without a recording" in row.problem for row in features_only)


def test_a_real_fairseq_manifest_that_moved(w2v):
    data, audio = shared("data/lists/fairseq"), shared("data/librispeech/test-other")
    assert "audio_root=" in w2v.refuses("check", f"data={data}")
    assert "rejected: 0" in w2v("check", f"data={data}", f"audio_root={audio}", "decode=false")


def test_a_list_is_sniffed_once_and_its_reader_opens_no_audio(folder, monkeypatch, capsys):
    monkeypatch.setattr("w2v.data.audio.read.open_audio", None)
    table = f"A title\npath,start,end,channel\n{SECOND},0,8000,A\n"
    source = open_source(listed(folder, table), SourceConfig(time_unit="samples"))
    assert len(list(source.rows())) == 1
    monkeypatch.undo()
    monkeypatch.setattr("w2v.data.sources.open_list", None)
    assert scan(source).samples.tolist() == [8000]
    assert capsys.readouterr().out.count("skipped as a title") == 1


@pytest.mark.forks
def test_a_scan_starts_no_more_workers_than_it_has_jobs(folder, monkeypatch):
    forks = []
    fork = os.fork
    monkeypatch.setattr(os, "fork", lambda: forks.append(1) or fork())
    assert len(scan(str(folder))) == 2
    assert len(forks) == 1
