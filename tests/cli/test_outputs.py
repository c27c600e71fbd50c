"""No output replaces an input, misleads by its name, or is lost without a word."""

import contextlib
import csv
import errno
import io
import json
import os
import resource
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import soundfile as sf
import torch

import w2v as package
from tests.helpers import MICRO, make_task, speech, write_audio
from w2v.data.scan import scan
from w2v.inference.transcription import Transcriber
from w2v.models.recogniser import Recogniser
from w2v.utils.files import atomic_path, beside
from w2v.utils.outputs import LEDGER, Output, guard

IDS = ["می\u200cروم", "no\xa0break", "全\u3000角", "=1+1", 'say "a"']
HOLD_LOCK = """
import fcntl, sys
fcntl.lockf(file := open(sys.argv[1], "a"), fcntl.LOCK_EX)
print(flush=True)
sys.stdin.read()
"""
TRANSCRIBE = "transcribe", "checkpoint=asr.pt", "data=list.tsv", "workers=0"
EXTRACT = "extract", "checkpoint=run", "data=list.tsv", "workers=0"
UNITS = "units", "data=list.tsv", "clusters=2", "workers=0"
PROBE = "probe", "checkpoint=run", "train=list.tsv", "test=other.tsv"
CHECK = "check", "data=list.tsv", *MICRO
ONE_UPDATE = *MICRO, "trainer.max_updates=1"
REPORT = "report", "run_dir=run"
FAIRSEQ = "export", "checkpoint=run", "format=fairseq"


class FullDisk(io.BytesIO):
    def write(self, data):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def save_recogniser(path, bias=0.0):
    task = make_task({"name": "ctc"}, "log_mel")
    with torch.no_grad():
        task.readout.head.output.bias[1] += bias
    package.save(Recogniser(task.model, task.readout, {"name": "ctc"}, task.vocabulary), path)


@pytest.fixture
def work(w2v, trained, tmp_path):
    """A working folder with a run, a recogniser, and four clips in a table and a Kaldi folder."""
    shutil.copytree(trained, "run")
    save_recogniser("asr.pt")
    for number in range(4):
        write_audio(tmp_path / "audio" / f"{number}.wav", speech(9000 + 500 * number, number))
    rows = "".join(f"audio/{number}.wav\tONE\t{number % 2}\n" for number in range(4))
    Path("list.tsv").write_text("path\ttext\tlabel\n" + rows)
    write_audio(tmp_path / "other.wav", speech(8000, 4))
    Path("other.tsv").write_text("path\tlabel\nother.wav\t0\n")
    Path("kaldi").mkdir()
    shutil.copy("audio/0.wav", "kaldi/recording")
    Path("kaldi/wav.scp").write_text(f"a {tmp_path}/kaldi/recording\n")
    Path("kaldi/text").write_text("a ONE\n")


def contents(folder="."):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def table(path):
    with open(path, newline="", errors="surrogateescape") as file:
        return list(csv.reader(file, delimiter="\t"))


def list_ids(ids):
    rows = [{"id": name, "path": f"audio/{n % 4}.wav", "text": "ONE"} for n, name in enumerate(ids)]
    Path("ids.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return "data=ids.jsonl"


@contextlib.contextmanager
def held(lock):
    """By another process, as a second job would find it."""
    lock.parent.mkdir(parents=True, exist_ok=True)
    command = [sys.executable, "-c", HOLD_LOCK, lock]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        yield


@contextlib.contextmanager
def files_up_to(size):
    """As on a full disk, a write past this fails."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_no_command_replaces_what_it_reads(w2v, work):
    Path("symbolic").symlink_to("list.tsv")
    os.link("audio/1.wav", "hard")
    Path("audio/a.trans.txt").write_text("0 ONE\n")
    Path("words").write_text("one o n e\n")
    package.save(make_task({"name": "ctc"}, "wav2vec2").model, "encoder.pt")
    w2v("export", "checkpoint=encoder.pt", "format=hf", "out=hub")
    Path("new").mkdir()
    Path("new/config.yaml").write_text("seed: 3\n")
    shutil.copy("list.tsv", "new/train.log")
    shutil.copy("list.tsv", "new/utterances.tsv")
    Path("own_outputs_plugin.py").touch()
    before = contents()
    for command in [
        (*TRANSCRIBE, "data=kaldi", "out=kaldi/text"),
        (*TRANSCRIBE, "data=kaldi/wav.scp", "out=kaldi/recording"),
        (*TRANSCRIBE, "data=audio", "out=audio/a.trans.txt"),
        (*TRANSCRIBE, "data=symbolic", "out=list.tsv"),
        (*TRANSCRIBE, "out=hard"),
        (*TRANSCRIBE, "lexicon=words", "out=words"),
        (*TRANSCRIBE, "checkpoint=run", "out=run/checkpoints/best.pt"),
        (*CHECK, "out=list.tsv"),
        (*CHECK, "valid=kaldi", "out=kaldi/text"),
        (*PROBE, "out=list.tsv"),
        (*PROBE, "alignments=words", "out=words"),
        (*PROBE, "checkpoint=hub", "out=hub/config.json"),
        (*REPORT, "out=run/metrics.jsonl"),
        (*REPORT, "plugins=[own_outputs_plugin.py]", "out=own_outputs_plugin.py"),
        (*FAIRSEQ, "checkpoint=run/checkpoints/best.pt", "out=run/checkpoints/last.pt"),
        (*EXTRACT, "data=new/utterances.tsv", "out=new"),
        ("train", "data=new/train.log", "run_dir=new", *ONE_UPDATE),
        ("train", "data=audio", "experiment=new/config.yaml", "run_dir=new", *ONE_UPDATE),
        (
            "check",
            "data=audio",
            "experiment=new/config.yaml",
            "out=new/config.yaml",
            "overwrite=true",
        ),
    ]:
        assert "also an input" in w2v.refuses(*command), command
    with pytest.raises(package.W2VError, match="would be lost"):
        package.save(package.load("run"), "run/checkpoints/last.pt")
    assert {k: v for k, v in contents().items() if k.suffix != ".pyc"} == before


def test_a_command_replaces_its_own_output_inside_an_input_folder(w2v, work):
    for command in [
        (*TRANSCRIBE, "data=kaldi", "out=kaldi/hypotheses"),
        (*TRANSCRIBE, "format=text", "out=text"),
        (*CHECK, "data=audio", "out=audio/rejects.tsv"),
        (*FAIRSEQ, "out=run/checkpoints/fairseq.pt"),
        (*EXTRACT, "data=audio", "out=audio"),
    ]:
        w2v(*command)
        files = set(contents())
        w2v(*command)
        assert set(contents()) == files


@pytest.mark.parametrize(
    ("command", "file"),
    [
        ((*TRANSCRIBE, "out=o/a.txt"), "o/a.txt"),
        ((*TRANSCRIBE, "out=o", "format=srt"), "o/2.srt"),
        ((*EXTRACT, "out=o"), "o/audio/2.npy"),
        ((*UNITS, "out=o"), "o/codebook.pt"),
        ((*UNITS, "out=o", "write_km=true"), "o/list.km"),
        ((*FAIRSEQ, "out=o/a.pt"), "o/a.pt"),
    ],
    ids=lambda value: value if isinstance(value, str) else value[0],
)
def test_only_what_w2v_wrote_and_nobody_edited_is_replaced(command, file, w2v, work):
    Path(file).parent.mkdir(parents=True)
    Path(file).write_text("made by hand")
    assert f"{file} is there already" in w2v.refuses(*command)
    assert Path(file).read_text() == "made by hand"
    w2v(*command, "overwrite=true")
    os.utime(file, (0, 0))  # as after a copy
    w2v(*command)
    with open(file, "a") as edited:
        edited.write("a correction")
    if file != "o/codebook.pt":  # which is never written again
        assert f"{file} was edited" in w2v.refuses(*command)
    assert Path(file).read_bytes().endswith(b"a correction")


def test_a_killed_writers_part_of_a_file_is_cleared(tmp_path):
    out = tmp_path / "a[1].json"
    with atomic_path(out) as partial:
        partial.touch()
    partial.write_text("half of it")
    with guard(Output(out, "JSON", [".json"]), []):
        assert not partial.exists()


def test_a_subtitle_files_name_does_not_depend_on_a_reject(w2v, work):
    write_audio(Path("videos/extras/talk.wav"), speech(8000))
    Path("videos/talk.wav").touch()
    Path("videos/talk.srt").write_text("made by hand")
    w2v(*TRANSCRIBE, "data=videos", "out=videos", "format=srt", "max_rejected_share=1")
    assert Path("videos/talk.srt").read_text() == "made by hand"
    assert Path("videos/extras/talk.srt").exists()


def test_a_url_that_only_a_list_names_gets_no_request(w2v, work, monkeypatch):
    asked = []
    monkeypatch.setattr("w2v.utils.remote.status", asked.append)
    monkeypatch.setattr("w2v.utils.remote.read_range", lambda url, *_: asked.append(url))
    Path("list.tsv").write_text("audio/0.wav\nhttp://127.0.0.1/a.wav\n")
    for command in (TRANSCRIBE, (*EXTRACT, "out=f"), (*UNITS, "out=u")):
        assert "not fetched" in w2v.shown(*command, "max_rejected_share=1")
    assert not asked


def test_a_name_that_promises_another_format_is_refused(w2v, work):
    before = contents()
    for command, possible in {
        (*TRANSCRIBE, "out=a.ass"): "End the name in .txt or .tsv",
        (*TRANSCRIBE, "out=a.JSON"): "promises a .json file",
        (*TRANSCRIBE, "format=jsonl", "out=a.json"): "End the name in .jsonl",
        (*TRANSCRIBE, "out=a.jsonl.gz"): "promises a .gz file",
        (*TRANSCRIBE, "format=ctm", "out=a.jsonl"): "End the name in .ctm",
        (*CHECK, "out=a.csv"): "End the name in .tsv",
        (*PROBE, "out=a.csv"): "End the name in .json",
        (*REPORT, "out=a.pdf"): "End the name in .html",
        (*FAIRSEQ, "out=a.onnx"): "End the name in .pt",
        (*FAIRSEQ, "format=onnx", "out=a.pt"): "End the name in .onnx",
        (*EXTRACT, "out=a.h5"): "writes a folder",
        ("train", "data=audio", "run_dir=a.pt", *ONE_UPDATE): "writes a run's folder",
    }.items():
        assert possible in w2v.refuses(*command)
    with pytest.raises(package.W2VError, match=r"promises a \.safetensors file"):
        package.save(package.load("run"), "a.safetensors")
    assert contents() == before
    for name in ("a.txt", "a.dev"):
        w2v(*TRANSCRIBE, "format=jsonl", f"out={name}")
        assert json.loads(Path(name).read_text().splitlines()[0])["id"] == "audio/0"


def test_a_link_to_a_redirected_stream_is_not_replaced(w2v, work):
    with open("redirected.txt", "w") as stream:
        Path("stdout").symlink_to(f"/proc/self/fd/{stream.fileno()}")
        assert "a symbolic link" in w2v.refuses(*TRANSCRIBE, "out=stdout")
    assert Path("stdout").is_symlink()


def test_a_refused_folder_is_left_as_it_was(w2v, work):
    Path("project").mkdir()
    Path("project/config.yaml").write_text("mine: 1\n")
    Path("project/train.log").write_text("mine\n")
    before = contents()
    assert "not a w2v run's" in w2v.refuses("train", "data=audio", "run_dir=project", *ONE_UPDATE)
    assert contents() == before


def test_two_recordings_never_share_an_id(w2v, work):
    write_audio(Path("more/0.wav"), speech(8000))
    w2v(*TRANSCRIBE, "data=[audio,more]", "out=a.tsv")
    ids = [row[0] for row in table("a.tsv")]
    assert ids[1:4] == list("123") and ids[0][:2] == ids[4][:2] == "0~" and ids[0] != ids[4]
    assert [t.id for t in package.transcribe("asr.pt", ["audio", "more"], workers=0)] == ids
    w2v("prepare", "data=[audio,more]", "out=prepared", "workers=1")
    assert [utterance.id for utterance in scan("prepared")] == ids


def test_a_recording_that_is_given_twice_keeps_its_id(w2v, work):
    transcripts = package.transcribe("asr.pt", ["audio/0.wav", "audio/0.wav"], workers=0)
    assert [transcript.id for transcript in transcripts] == ["0", "0"]


def test_an_impossible_output_is_found_before_the_checkpoint_is_read(w2v, work):
    os.mkfifo("pipe")
    for command in (TRANSCRIBE, EXTRACT):
        assert "Cannot write" in w2v.refuses(*command, "checkpoint=none", "out=list.tsv/a")
    for command in (PROBE, FAIRSEQ):
        assert "Cannot write" in w2v.refuses(*command, "out=list.tsv/a")
    assert "a pipe or a device" in w2v.refuses(*TRANSCRIBE, "checkpoint=none", "out=pipe")
    assert "is a folder" in w2v.refuses(*TRANSCRIBE, "checkpoint=none", "out=audio")
    assert "is a file" in w2v.refuses(*EXTRACT, "checkpoint=none", "out=list.tsv")


def test_a_sweep_keeps_every_result(w2v, work):
    w2v(*PROBE, "-m", "layer=z,c", "out=p.json")
    assert [json.loads(Path(f"p.{n}.json").read_text())["layer"] for n in (0, 1)] == ["z", "c"]
    w2v(*EXTRACT, "-m", "layer=z,c", "shards=2", "shard=0,1", "out=f")
    w2v(*EXTRACT, "-m", "layer=z,c", "out=g/${layer}")
    for folder in ("f/z", "f/c", "g/z", "g/c"):
        assert len(table(f"{folder}/utterances.tsv")) == 5
    w2v(*TRANSCRIBE, "-m", "beam=1,2", "word_score=0,1", "out=t/${beam}.txt")
    assert sorted(path.name for path in Path("t").glob("[!.]*")) == [
        "1.0.txt",
        "1.1.txt",
        "2.2.txt",
        "2.3.txt",
    ]


def test_two_jobs_cannot_share_an_output_but_shards_can(w2v, work, monkeypatch):
    monkeypatch.setattr("w2v.utils.locks._WAIT_SECONDS", 0)
    with held(beside(Path("a.txt"), "words") / "shard-0-of-1" / "lock"):
        assert "in use by another job" in w2v.refuses(*TRANSCRIBE, "out=a.txt")
    with held(Path("f/.journal/shard-0-of-2/lock")):
        for shard in ([], ["shard=0", "shards=2"], ["shard=2", "shards=4"]):
            assert "in use by another job" in w2v.refuses(*EXTRACT, "out=f", *shard)
        w2v(*EXTRACT, "out=f", "shard=1", "shards=2")


@pytest.mark.parametrize(
    "command",
    [*((*EXTRACT, f"format={files}") for files in ("npy", "h5", "kaldi")), FAIRSEQ, REPORT],
    ids=lambda command: command[-1],
)
def test_a_full_disk_is_explained_and_the_same_command_then_ends(command, w2v, work):
    with files_up_to(3000):
        assert "File too large. What was saved before is intact" in w2v.refuses(*command, "out=o")
    assert not list(Path().rglob("*.partial"))
    w2v(*command, "out=o")


@pytest.mark.parametrize("kind", ["hf", "fst"])
def test_a_full_disk_leaves_no_part_of_an_export(kind, w2v):
    name = {"hf": "ctc", "fst": "lfmmi"}[kind]
    task = make_task({"name": name}, "wav2vec2")
    recogniser = Recogniser(task.model, task.readout, {"name": name}, task.vocabulary)
    package.save(task.model if kind == "hf" else recogniser, "model.pt")
    command = "export", "checkpoint=model.pt", f"format={kind}", "out=o"
    with files_up_to(300 if kind == "fst" else 3000):
        assert "What was saved before is intact" in w2v.refuses(*command)
    assert set(contents()) == {Path("model.pt"), Path(LEDGER)}
    w2v(*command)


@pytest.mark.parametrize("out", [["out=a.jsonl"], ["format=jsonl"]])
def test_transcribe_goes_on_from_its_own_finished_work_only(out, w2v, work, monkeypatch):
    decode = Transcriber._decode
    decoded = []

    def run(*settings, stop_after=None):
        def counting(self, scored):
            if len(decoded) == stop_after:
                raise KeyboardInterrupt
            decoded.append(f"audio/{(scored.samples - 9000) // 500}")
            return decode(self, scored)

        decoded.clear()
        monkeypatch.setattr(Transcriber, "_decode", counting)
        if stop_after:
            assert w2v._call([*TRANSCRIBE, *out, *settings]) == 130
            return None
        printed = w2v(*TRANSCRIBE, *out, *settings)
        return Path("a.jsonl").read_text() if "out=a.jsonl" in out else printed

    whole = run()
    run(stop_after=3)
    assert (run("batch_seconds=5"), len(decoded)) == (whole, 1)
    run(stop_after=3)
    replaced = decoded[0]
    write_audio(Path(f"{replaced}.wav"), speech(sf.info(f"{replaced}.wav").frames, 9))
    run()
    assert len(decoded) == 2 and replaced in decoded
    run(stop_after=3)
    run("precision=bf16")
    assert len(decoded) == 4
    save_recogniser("asr.pt", bias=1.0)
    run(stop_after=3)
    save_recogniser("asr.pt", bias=2.0)
    run()
    assert len(decoded) == 4
    assert list(Path().glob(".*")) == [Path(LEDGER)]


def test_a_slow_jobs_words_are_on_disk_while_it_goes_on(w2v, work, monkeypatch):
    decode = Transcriber._decode
    entries = []

    def counting(self, scored):
        journals = beside(Path("a.txt"), "words").glob("*.jsonl")
        entries.append(sum(len(journal.read_text().splitlines()) for journal in journals))
        return decode(self, scored)

    monkeypatch.setattr(Transcriber, "_decode", counting)
    w2v(*TRANSCRIBE, "out=a.txt")
    assert entries == [0, 1, 2, 3]


def test_ids_are_exact_and_results_stand_alone_on_standard_output(w2v, work):
    data = list_ids(IDS)
    lines = w2v(*TRANSCRIBE, data, "format=jsonl").splitlines()
    assert [json.loads(line)["id"] for line in lines] == IDS and IDS[0] in lines[0]
    names = {line.split(" ")[0] for line in w2v(*TRANSCRIBE, data, "format=ctm").splitlines()}
    assert names == {*IDS[:4], 'say_"a"'}
    printed = w2v(*TRANSCRIBE, data)
    assert [row[0] for row in csv.reader(printed.splitlines(), delimiter="\t")] == IDS
    assert "they become _ in 1 id" in w2v(*TRANSCRIBE, data, "out=a.ctm")
    w2v(*EXTRACT, data, "out=f")
    assert {row[1] for row in table("f/utterances.tsv")[1:]} == set(IDS)
    assert "would both be a_b" in w2v.refuses(*TRANSCRIBE, list_ids(["a b", "a_b"]), "out=a.ctm")


def test_paths_are_exact_in_files_and_only_control_codes_are_escaped_in_the_log(w2v, work):
    names = [*IDS, "tab\tand\nline\rends", "\x1b[2J", "caf\udce9"]
    paths = {str(Path("audio", f"{name}.wav").absolute()) for name in names}
    for path in paths:
        Path(path).touch()
    train = "train", "data=audio", "run_dir=new", *MICRO, "loader.max_rejected_share=1"
    for updates in (1, 2):  # the second reads the table, and writes it again
        w2v(*train, f"trainer.max_updates={updates}")
        assert sorted(row[0] for row in table("new/rejected.tsv")[1:]) == sorted(paths)
    transcribe = *TRANSCRIBE, "data=audio", "max_rejected_share=1"
    w2v(*transcribe, "out=a.tsv")
    assert {row[0] for row in table("a.tsv")} == {*names, *"0123"}
    printed = w2v(*transcribe, "out=a.jsonl")
    assert f"{IDS[0]}.wav" in printed and "\\x1b[2J" in printed and "\x1b" not in printed
    lines = Path("a.jsonl").read_text().splitlines()
    assert {json.loads(line)["id"] for line in lines} == {*names, *"0123"}
    w2v("report", "run_dir=new")
    assert all(name in Path("new/report.html").read_text() for name in IDS[:4])


@pytest.mark.parametrize("command", [TRANSCRIBE, PROBE, CHECK], ids=lambda command: command[0])
def test_results_that_cannot_be_printed_are_a_failure(command, w2v, work):
    with contextlib.redirect_stdout(io.TextIOWrapper(FullDisk(), write_through=True)):
        assert "standard output: No space left" in w2v.refuses(*command)


@pytest.mark.parametrize(
    ("command", "written"),
    [
        ((*TRANSCRIBE, "out=a.txt"), "a.txt"),
        ((*EXTRACT, "out=f"), "f/0.npy"),
        ((*UNITS, "out=u", "write_km=true"), "u/list.km"),
        (("prepare", "data=list.tsv", "out=p", "workers=1"), "p/shard-000000.tar"),
    ],
    ids=["transcribe", "extract", "units", "prepare"],
)
def test_a_pass_that_loses_over_a_twentieth_writes_the_rest_and_fails(command, written, w2v, work):
    rows = [f"{number}\taudio/{number % 4}.wav\n" for number in range(18)]
    Path("list.tsv").write_text("id\tpath\n" + "".join(rows) + "gone\tgone.wav\n")
    for _ in range(2):  # the failure is not forgotten once the rest is there
        assert "1 of 19 utterances were rejected" in w2v.refuses(*command)
    assert Path(written).stat().st_size
    with open("list.tsv", "a") as file:
        file.write("more\taudio/0.wav\n")
    assert "rejected 1 of 20" in w2v(*command)
