"""Every column is used or named, and what is ambiguous is refused."""

import csv
import io
import json
import random
import unicodedata

import numpy as np
import pytest

from tests.helpers import speech, write_audio
from w2v.data.scan import scan
from w2v.data.sources import json_lines, open_source
from w2v.data.sources.config import SourceConfig
from w2v.data.sources.records import RecordDraft
from w2v.errors import W2VError


@pytest.fixture
def read(tmp_path):
    """The rows of a list that lies beside mono.wav and call.wav, which is stereo at 8 kHz."""
    write_audio(tmp_path / "mono.wav", speech(16000))
    write_audio(tmp_path / "call.wav", np.stack([speech(24000), speech(24000)[::-1]], 1), 8000)

    def read(text, name="list.csv", **settings):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        source = open_source(str(tmp_path / name), SourceConfig(**settings))
        rows = list(source.rows())
        return list(scan(source)) if any(isinstance(row, RecordDraft) for row in rows) else rows

    return read


def spans(rows):
    return [(row.offset, row.duration) for row in rows]


def jsonl(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


@pytest.mark.parametrize(
    ("header", "times", "advice"),
    [
        ("begin,end", "1,2.5", {"start": "begin"}),
        ("begin_time,end_time", "1,2.5", {"start": "begin_time"}),
        ("start_sec,end_sec", "1,2.5", {"start": "start_sec", "end": "end_sec"}),
        ("start_ms,end_ms", "1000,2500", {"start": "start_ms", "end": "end_ms"}),
        ("startMs,durationMs", "1000,1500", {"start": "startms", "duration": "durationms"}),
        ("Start (s),End (s)", "1,2.5", {"start": "start_s", "end": "end_s"}),
        (
            "Begin Time - ss.msec,End Time - ss.msec",
            "1.0,2.5",
            {"start": "begin_time_ss_msec", "end": "end_time_ss_msec"},
        ),
        ("begin,end", "00:00:01.000,0:02.5", {"start": "begin"}),
        ("start,dur", "1,1.5", {"duration": "dur"}),
        ("from,to", "1,2.5", {"start": "from", "end": "to"}),
        ("start_sample,end_sample", "8000,20000", {"start": "start_sample", "end": "end_sample"}),
    ],
)
def test_times_under_other_names_are_refused_with_settings_that_work(header, times, advice, read):
    table = f"path,{header}\ncall.wav,{times}\n"
    settings = " ".join(f"columns.{field}={name}" for field, name in advice.items())
    with pytest.raises(W2VError, match=f"line 2: .*give {settings} to read it"):
        read(table)
    assert spans(read(table, columns=advice)) == [(1.0, 1.5)]
    assert spans(read(table, time_unit="none")) == [(0.0, None)]


def test_nemo_lines_with_a_start_and_an_end(read):
    lines = jsonl({"audio_filepath": "call.wav", "start": 1, "end": 2.5, "id": "x"})
    with pytest.raises(W2VError, match=r"columns.start=start columns.end=end"):
        read(lines)
    assert spans(read(lines, columns={"start": "start", "end": "end"})) == [(1.0, 1.5)]
    (row,) = read(lines, columns={"ignore": ["start", "end"]})
    assert (row.id, row.duration) == ("call", None)


def test_other_columns_are_named_as_ignored(read, capsys):
    read("path,Sentence,from,to,start_date,duration\nmono.wav,hi,en,de,2020-01-02,9\n")
    said = capsys.readouterr().out
    assert "reading path, sentence as the text; ignoring from, to, start_date, duration" in said
    read(jsonl({"audio_filepath": "a.wav"}, {"audio_filepath": "b.wav", "lang": "de"}))
    assert "ignoring lang" in capsys.readouterr().out
    read("path,text\nmono.wav,hi\n", columns={"label": "emotion"})
    assert "columns.label=emotion does not apply" in capsys.readouterr().out


def test_a_mistyped_column_is_refused_and_no_other_is_read(read):
    with pytest.raises(W2VError, match=r"line 2: columns.text=claen .* Did you mean clean"):
        read("path,text,clean\nmono.wav,Hi!,hi\n", columns={"text": "claen"})


def test_rows_that_share_a_recording_need_times(read):
    table = "path,debut,fin\ncall.wav,0,1\nmono.wav,0,1\ncall.wav,1,2\n"
    with pytest.raises(W2VError, match=r"line 4: .* recording with line 2.*not read: debut, fin"):
        read(table)
    assert spans(read(table, columns={"start": "debut", "end": "fin"}))[2] == (1.0, 1.0)
    assert len(read(table, time_unit="none")) == 3
    with pytest.raises(W2VError, match=r"line 3: .* recording with line 2"):
        read("path,start,text\ncall.wav,0,one\ncall.wav,1,two\n")
    assert len(read("id,path,text\n1,call.wav,one\n1,call.wav,one\n2,call.wav,one\n")) == 3
    assert len(read(",path,text\n0,call.wav,one\n1,call.wav,one\n")) == 2


def test_a_row_that_stops_before_a_time_is_refused_and_an_empty_cell_is_not(read):
    for row, column in [("call.wav,1.0", "end"), ("call.wav", "start")]:
        with pytest.raises(W2VError, match=f"line 3: the row stops before its {column} column"):
            read(f"path,start,end\nmono.wav,0,1\n{row}\n")
    assert spans(read("path,start,end,text\ncall.wav,1.0,\n")) == [(1.0, None)]


def test_units_of_time(read):
    assert spans(read("path,start,end\ncall.wav,500,2000\n", time_unit="ms")) == [(0.5, 1.5)]
    table = "path,start,end\ncall.wav,4000,16000\nmono.wav,4000,16000\ngone.wav,1,2\n"
    *rows, gone = read(table, time_unit="samples")
    assert spans(rows) == [(0.5, 1.5), (0.25, 0.75)]
    assert gone.problem.startswith("missing")
    for end, unit in [(1500, "ms"), (12000, "samples")]:
        with pytest.raises(W2VError, match=f"line 2: .*time_unit={unit}"):
            read(f"path,start,end,duration\ncall.wav,0,{end},1.5\n")
    with pytest.raises(W2VError, match=r"16\.000 is ambiguous"):
        read("path;start;end\ncall.wav;0;16.000\n", time_unit="samples")


def test_speechbrains_table_counts_samples(read):
    rows = read(
        "ID,duration,start,stop,channel,wav,words\n"
        "a,1.0,0,8000,A,call.wav,HI\nb,0.5,8000,12000,B,call.wav,HO\n"
    )
    assert spans(rows) == [(0.0, 1.0), (1.0, 0.5)]
    assert [row.channel for row in rows] == [0, 1]


@pytest.mark.parametrize(
    ("values", "settings"),
    [
        ("AB", {}),
        (["left", "R"], {}),
        ("01", {}),
        ("12", {"first_channel": 1}),
        (["0.0", "1.0"], {}),
        (["ch0", "CH1"], {}),
    ],
)
def test_channels(values, settings, read):
    table = "path,channel,text\n" + "".join(f"call.wav,{v},{v}\n" for v in reversed(values))
    rows = read(table, **settings)
    assert [row.channel for row in rows] == [1, 0]
    assert [row.id for row in rows] == [f"call-{value}" for value in reversed(values)]


def test_an_id_has_the_start_and_the_channel_even_if_the_file_is_lost(read):
    table = "path,start,end,channel\n{0},{1},9000,A\n{0},{1},9000,B\n"
    for name, start, unit in [("call", 4000, "samples"), ("call", 500, "ms"), ("gone", 500, "ms")]:
        rows = read(table.format(f"{name}.wav", start), time_unit=unit)
        assert [row.id for row in rows] == [f"{name}-00000500-A", f"{name}-00000500-B"]


def test_channels_that_are_ambiguous_or_mean_something_else(read):
    with pytest.raises(W2VError, match=r"line 2: channel 1 is ambiguous.*first_channel="):
        read("path,channel\ncall.wav,1\n")
    with pytest.raises(W2VError, match="line 3: a channel is a number"):
        read("path,channel\ncall.wav,A\ncall.wav,agent\n")
    assert read("path,channel\ncall.wav,1\n", first_channel=0)[0].channel == 1
    assert read("path,channel\ncall.wav,1\n", columns={"ignore": "channel"})[0].channel is None
    assert read("path,channel\nmono.wav,BBC 4\n")[0].channel is None
    sides = read("path,channel,text\nmono.wav,A,hi\nmono.wav,B,ho\n")
    assert all(row.problem.startswith("no such channel") for row in sides)
    assert [(r.id, r.channel) for r in read("path,channel\nmono.wav,B\n")] == [("mono", None)]
    for selector, channel in [(1, 1), ([0], 0), ([0, 1], None), ("average", None)]:
        (row,) = read(jsonl({"audio_filepath": "call.wav", "channel_selector": selector}))
        assert (row.id, row.channel) == ("call", channel)


@pytest.mark.parametrize("column", ["Side,left", "chan,A", "Channel,agent"])
def test_an_unread_column_that_may_pick_a_channel_is_refused(column, read):
    name, value = column.lower().split(",")
    with pytest.raises(W2VError, match=rf"line 2: .*columns.ignore=\[{name}\]"):
        read(f"path,{name}\ncall.wav,{value}\n")
    assert read(f"path,{name}\nmono.wav,{value}\n")[0].channel is None
    assert read(f"path,{name}\ncall.wav,{value}\n", columns={"ignore": name})[0].channel is None


def test_a_stop_without_a_start_must_be_named(read):
    with pytest.raises(W2VError, match=r"columns.end=stop .* columns.ignore=\[stop\]"):
        read("path,stop\ncall.wav,1\n")
    assert spans(read("path,stop\ncall.wav,1\n", columns={"end": "stop"})) == [(0.0, 1.0)]


def test_clock_times(read):
    table = 'path,start,end\ncall.wav,1:02:03.5,"01:02:05,250"\ncall.wav,90:00,90:01\n'
    assert spans(read(table)) == [(3723.5, 1.75), (5400.0, 1.0)]
    for other in ("00:00:01:12", "1:75", "1:2"):
        with pytest.raises(W2VError, match="line 2: the offset must be"):
            read(f"path,start\ncall.wav,{other}\n")


@pytest.mark.parametrize("line", ["first.rec", "first", "clips/first", "number,clip"])
def test_what_may_be_a_row_or_a_header_is_no_title(line, read):
    with pytest.raises(W2VError, match=r"line 2: .*list_format="):
        read(f"My recordings\n{line}\nmono.wav\n")
    assert [row.path for row in read(f"{line}\nmono.wav\n", list_format="paths")] == [
        line,
        "mono.wav",
    ]


def recording(name, path):
    return {"id": name, "sources": [{"type": "file", "channels": [0], "source": path}]}


@pytest.mark.parametrize(
    "files",
    [
        {"list.csv": "id,path\nx,a.wav\nx,b.wav\n"},
        {"list.lst": "w c.wav 1 no\nx a.wav 1 one\nx a.wav 1 two\n"},
        {"wav.scp": "w c.wav\nx a.wav\nx b.wav\n"},
        {"text": "w no\nx one\nx two\n", "wav.scp": "x a.wav\n"},
        {"utt2spk": "w no\nx ann\nx bo\n", "wav.scp": "x a.wav\n"},
        {"segments": "w r 0 1\nx r 1 2\nx r 2 3\n", "wav.scp": "r a.wav\n"},
        {"r.jsonl": jsonl(recording("w", "c"), recording("x", "a"), recording("x", "b"))},
    ],
    ids=lambda files: next(iter(files)),
)
def test_conflicting_ids_name_both_lines(files, read, tmp_path):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    with pytest.raises(W2VError, match=f"{next(iter(files))}, line 3: .* same id as line 2"):
        read(text, name)


def test_a_conflict_far_apart_in_a_long_list(read):
    table = "id,path\n" + "".join(f"{n % 20_000},{n}.wav\n" for n in range(20_001))
    with pytest.raises(W2VError, match=r"line 20002: .* same id as line 2,"):
        read(table)
    assert read(table, columns={"ignore": ["ID"]})[-1].id == "20000"


@pytest.mark.parametrize(
    "table",
    [
        'path,text\na.wav,"one\nb.wav,two\nc.wav,three"\n',
        'text,path\n"one,a.wav\ntwo",b.wav\n',
        'path,text\nfirst,"one\nsecond,two"\n',
    ],
)
def test_a_quote_that_swallows_rows_is_refused(table, read):
    with pytest.raises(W2VError, match=r"line 2: a quote opens here"):
        read(table)


def test_quotes_in_tsv(read):
    stray = ['"one', "two", 'three"', '"Four," he said.', '"']
    table = "path\ttext\tvotes\n" + "".join(f"{n}.mp3\t{t}\t1\n" for n, t in enumerate(stray))
    assert [row.text for row in read(table)] == stray
    assert [row.text for row in read(table.replace(".mp3", ""))] == stray
    written = 'path\ttext\na.wav\t"one, ""two"""\nb.wav\t"a\t""tab"""\nc.wav\tend\n'
    assert [row.text for row in read(written)] == ['one, "two"', 'a\t"tab"', "end"]
    with pytest.raises(W2VError, match=r"line 3: .*a line is a row.*as CSV"):
        read('path\ttext\na.wav\t"one\ntwo"\n')


def test_headers(read):
    assert read('"name, full",path\n"Ann, B",a.wav\n')[0].path == "a.wav"
    assert len(read("path,text\na.wav,x\npath,text\nb.wav,y\n")) == 2
    with pytest.raises(W2VError, match="line 3: this header orders the columns unlike the first"):
        read("path,text\na.wav,x\ntext,path\ny,b.wav\n")
    unknown = "key\tclip\tstart\tend\nx\tcall.wav\t1\t2\n"
    with pytest.raises(W2VError, match=r"line 1: .*columns.path="):
        read(unknown)
    assert spans(read(unknown, columns={"path": "clip"})) == [(1.0, 1.0)]
    rows = read('mono|"Hi, 2|"hi, two\nb|Yes|yes\n', columns={"path": "1", "text": "3"})
    assert [(row.path, row.text) for row in rows] == [("mono", '"hi, two'), ("b", "yes")]


def test_a_row_is_never_a_comment_without_a_word(read, tmp_path, capsys):
    names = ["#1 interview.m4a", "#1.sph"]
    for text in ("\n".join(names), "path\n" + "\n".join(names), ".\n" + "\t9\n".join([*names, ""])):
        assert [row.path for row in read(text)] == names
    assert "comment" not in capsys.readouterr().out
    assert len(read("# notes\nmono.wav\n# old.wav\n")) == 1
    said = capsys.readouterr().out
    assert f"WARNING: {tmp_path}/list.csv: line 3 is skipped as a comment: '# old.wav'" in said
    (tmp_path / "text").write_text("#1 hello\n")
    assert read("#1 mono.wav\n", "wav.scp")[0].text == "hello"


def test_the_format_can_be_named(read):
    assert [row.path for row in read("audio\nb\n", list_format="paths")] == ["audio", "b"]
    assert read("u mono.wav\n", list_format="kaldi")[0][:2] == ("u", "mono.wav")
    assert read("/root\nclip\t5\n", list_format="fairseq")[0].path == "clip"
    with pytest.raises(W2VError, match=r"line 1: .*list_format=json"):
        read("mono.wav\n", list_format="json")


def test_settings_can_describe_some_of_a_commands_lists(read, tmp_path, w2v):
    (tmp_path / "a.csv").write_text("clip,Begin (t),until,score\ncall.wav,500,2500,7\n")
    (tmp_path / "b.csv").write_text("path,start,end\nmono.wav,0,0.5\n")
    said = w2v(
        *("check", "data=a.csv", "valid=b.csv", "list_settings_for=a.csv", "time_unit=ms"),
        *("columns.path=clip", "columns.start=begin_t", "columns.end=until"),
        "columns.ignore=[score]",
    )
    assert "until as the end in milliseconds" in said
    assert "b.csv: reading path, start in seconds, end in seconds" in said
    assert "rejected: 0" in said
    assert "Did you mean samples" in w2v.refuses("check", "data=a.csv", "time_unit=sample")


def test_fairseq_lists_without_usable_rows(read, tmp_path):
    with pytest.raises(W2VError, match="no rows, only the root line"):
        read(f"{tmp_path}\n")
    assert read(".\npack.zip:37:800\t400\n")[0].member[1:3] == (37, 800)


def test_json_arrays(read, monkeypatch):
    with pytest.raises(W2VError, match="line 4: not valid JSON"):
        read('[\n{"path": "a.wav"},\n\n{"path": b}\n]')
    with pytest.raises(W2VError, match="line 3: not valid JSON"):
        read('[\n{"path": "a.wav"}\n{"path": "b.wav"}\n]')
    with pytest.raises(W2VError, match="item 2: this row has the same id as item 1"):
        read('[{"id": "x", "file": "a.wav"}, {"id": "x", "file": "b.wav"}]')
    monkeypatch.setattr(json_lines, "LONGEST_ARRAY", 1000)
    with pytest.raises(W2VError, match=r"may have 1000 characters.*one object a line"):
        read(json.dumps([{"path": "a.wav"}] * 100, indent=1))


def test_accents_composed_differently_along_one_path(tmp_path):
    path = tmp_path / "été" / unicodedata.normalize("NFD", "né.wav")
    write_audio(path, speech(900))
    (tmp_path / "list").write_text("été/né.wav\n", "utf-8")
    assert scan(str(tmp_path / "list"))[0].path == str(path)


def test_a_code_page_reaches_every_file_of_a_list(read, tmp_path):
    (tmp_path / "text").write_bytes("u été\n".encode("cp1252"))
    assert read("u né.wav\n", "wav.scp", encoding="cp1252")[0][:3] == ("u", "né.wav", "été")


PIECES = ["one", "été", "你好", " ", " ", ",", ";", "|", "\t", '"', '"', "'", "#", "\\", "7"]
PIECES += ["\n", "\r\n", "\u2028", "\u200c", "path", "x.wav"]


def random_table(rng):
    """Rows as a user's script holds them."""
    optional = [["id"], ["text"], ["speaker"], ["notes"], ["start", "end"]]
    names = ["path", *(name for group in optional if rng.random() < 0.6 for name in group)]
    rng.shuffle(names)

    def words():
        return "".join(rng.choices(PIECES, k=rng.randrange(6)))

    def row(number):
        folder = rng.choice(["", "a b/", "é,;/", 'the "x"/', "#1"])
        start = rng.randrange(400) / 4
        cells = {"path": f"{folder}{number}.wav", "id": f"u{number}", "start": start}
        cells |= {"end": start + 1.5, "text": words(), "speaker": words(), "notes": words()}
        return {name: cells[name] for name in names}

    return names, [row(number) for number in range(rng.randrange(1, 6))]


def as_csv(rng, names, rows):
    writer = csv.DictWriter(
        out := io.StringIO(),
        names,
        delimiter=rng.choice(",;|\t"),
        quoting=rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC]),
    )
    writer.writeheader()
    writer.writerows(rows)
    return out.getvalue()


def as_json(rng, _, rows):
    if rng.random() < 0.5:
        return json.dumps(rows, indent=rng.choice([None, 2]), ensure_ascii=False)
    return "".join(json.dumps(row, ensure_ascii=rng.random() < 0.5) + "\n" for row in rows)


@pytest.mark.parametrize("write", [as_csv, as_json])
def test_random_tables_are_read_exactly_or_refused(write, read):
    """Exactly, but for the spaces around a cell and around its line breaks."""

    def flat(text):
        spans_lines = write is as_csv and "\n" in text
        return text.split() if spans_lines else text.strip()

    refused = 0
    for seed in range(1000):
        rng = random.Random(seed)
        names, rows = random_table(rng)
        text = write(rng, names, rows)
        try:
            utterances = read(text.encode(rng.choice(["utf-8", "utf-8-sig", "utf-16"])))
        except W2VError:
            assert write is as_csv, text
            cells = [str(cell) for row in rows for cell in row.values()]
            is_tsv = "\t" in text.partition("\n")[0]
            assert any("\n" in cell and (is_tsv or ".wav" in cell) for cell in cells), text
            refused += not is_tsv
            continue
        assert [row.path for row in utterances] == [row["path"] for row in rows], text
        for got, row in zip(utterances, rows, strict=True):
            assert got.id == row.get("id", got.id), text
            assert (got.offset, got.duration) == (
                row.get("start", 0),
                ("end" in row and 1.5) or None,
            )
            for field in ("text", "speaker"):
                wanted, cell = flat(row.get(field, "")), getattr(got, field) or ""
                assert (cell.split() if isinstance(wanted, list) else cell) == wanted, text
    assert refused < 150
