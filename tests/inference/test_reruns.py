"""The same command again gives what a fresh run gives, or refuses and names the change."""

import importlib
import json
import os
import shutil
import tarfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import soundfile as sf
import torch

import w2v as package
from tests.helpers import REPO, kaldi_matrices, make_task, write_audio
from w2v.data.audio.read import read_audio
from w2v.data.batch import Batcher
from w2v.data.plan import Plan
from w2v.data.scan import scan
from w2v.data.selection import Limits, select
from w2v.inference.transcript_files import TranscriptStore
from w2v.recipes.feature_cache import FrozenFeatures
from w2v.utils.files import read_tsv

ROWS = ["s00.wav\tONE", "s01.wav\tSIX", "s03.wav\tONE SIX", "s04.wav\tONE THREE"]
MODEL = {"checkpoint": "model.pt", "workers": 0, "device": "cpu"}


def command(name, **settings):
    module = importlib.import_module(f"w2v.commands.{name}")
    module.run(module.Config(**{"data": "list.tsv"} | settings))


def list_rows(rows):
    Path("list.tsv").write_text("\n".join(["path\ttext", *rows]))


def extract(out, **settings):
    command("extract", out=out, layer="logits", **MODEL, **settings)
    arrays = {path.name: np.load(path) for path in Path(out).glob("*.npy")}
    return arrays | {"table": [row[:6] for row in read_tsv(Path(out, "utterances.tsv"))]}


def kaldi(out, **settings):
    command("extract", out=out, layer="logits", format="kaldi", **MODEL, **settings)
    return {name: matrix.copy() for name, matrix in kaldi_matrices(f"{out}/feats.scp")}


def units(out, **settings):
    """A folder keeps its codebook on purpose, so a fresh run is given the same one."""
    codebook = {"codebook": "out"} if out == "fresh" else {"clusters": 3}
    command("units", out=out, layer="logits", write_km=True, **codebook, **MODEL, **settings)
    return {path.name: path.read_text() for path in Path(out).glob("*.km*")}


def prepare(out, **settings):
    command("prepare", **{"out": out, "workers": 1, "shard_hours": 3e-4} | settings)
    members = {}
    for shard in Path(out).glob("*.tar"):
        with tarfile.open(shard) as tar:
            members |= {member.name: tar.extractfile(member).read() for member in tar}
    return members


def timed_words(name):
    """The first run is followed by one that is killed with every utterance in its journal."""

    def run(out, **settings):
        path = Path(out, "words.jsonl")
        is_first = not Path("out").exists()
        command(name, out=str(path), **MODEL, **settings)
        if is_first:
            killed = mock.patch.object(TranscriptStore, "finish", side_effect=KeyboardInterrupt)
            with killed, pytest.raises(KeyboardInterrupt):
                command(name, out=str(path), **MODEL)
        return {"lines": list(map(json.loads, path.read_text().splitlines()))}

    return run


def cache(out, layer="c", rank=0, ranks=1, stops=False):
    task = make_task({"name": "ctc", "layer": layer})
    task.model.load_state_dict(package.load("encoder.pt").state_dict())
    index = scan("list.tsv")
    task.set_vocabulary(task.build_vocabulary(index))
    Path(out).mkdir(exist_ok=True)
    plan = Plan(select(index, task, Limits(160_000)), 160_000, seed=1)
    features = FrozenFeatures(task, Path(out), [plan], augments=False)
    features.attach(features.choose_folder(range(1, 99)), range(1, 99))
    group = SimpleNamespace(rank=rank, size=ranks, sum=dict, watchdog=mock.Mock())
    filled = features.encode_corpus(group, Batcher(30_000), "fp32", 0, lambda: stops, mock.Mock())
    assert filled != stops
    return {row.id: task.stored.read(row, read_audio(row)) for row in index}


def change_audio():
    """The length stays, as when a name is bleeped out."""
    other = sf.read("s02.wav")[0]
    write_audio(Path("s01.wav"), np.resize(other, sf.info("s01.wav").frames))


def change_weights():
    for name in ("model.pt", "encoder.pt"):
        model = package.load(name)
        with torch.no_grad():
            for weight in model.parameters():
                weight.copy_(weight.roll(1, -1) * 0.2 + weight * 0.8)
        package.save(model, name)


def damage_results():
    """A byte changes in the middle of each file, so neither its size nor its header does."""
    patterns = ("*.npy", "*.ark", "*.part", "*.tar", "words.jsonl")
    for path in (path for pattern in patterns for path in Path("out").rglob(pattern)):
        data = bytearray(path.read_bytes())
        middle = data.index(b"data/2") + 80 if path.suffix == ".part" else len(data) // 2
        data[middle] ^= 0x55
        path.write_bytes(data)
    for journal in Path("out").glob(".*.words/*.jsonl"):
        os.truncate(journal, journal.stat().st_size - 20)


# Each pass, with a setting that decides its results.
PASSES = {
    "extract": (extract, {"log_mel": True}),
    "kaldi": (kaldi, {"pool": "mean"}),
    "units": (units, {"seed": 2}),
    "prepare": (prepare, {"shard_hours": 5.0}),
    "transcribe": (timed_words("transcribe"), {"lm_weight": 2.0, "precision": "bf16"}),
    "align": (timed_words("align"), {"precision": "bf16"}),
    "cache": (cache, {"layer": "z"}),
}
CHANGES = {
    "nothing": lambda: None,
    "audio": change_audio,
    "transcript": lambda: list_rows([*ROWS[:2], "s03.wav\tOne, six!", ROWS[3]]),
    "weights": change_weights,
    "setting": lambda: None,
    "row added": lambda: list_rows([ROWS[0], "s02.wav\tTHREE", *ROWS[1:]]),
    "row removed": lambda: list_rows([ROWS[0], *ROWS[2:]]),
    "damage": damage_results,
}
REFUSALS = {
    ("extract", "weights"): "weights was",
    ("extract", "setting"): "log_mel_bins was 0 and is now 80",
    ("extract", "row removed"): "no longer lists, such as .*s01.wav.*overwrite=true",
    ("extract", "damage"): r"s00\.npy was edited or damaged.*overwrite=true",
    ("kaldi", "weights"): "weights was",
    ("kaldi", "setting"): "pool was None and is now mean",
    ("kaldi", "row removed"): "no longer lists, such as .*s01.wav.*overwrite=true",
    ("units", "weights"): "weights was",
    ("units", "setting"): "seed was 1 and is now 2",
    ("prepare", "setting"): "shard_hours was 0.0003 and is now 5.0",
    ("prepare", "row removed"): "would lose 1 of its utterances, such as s01.*overwrite=true",
    ("prepare", "damage"): r"000000\.tar was edited or damaged.*overwrite=true",
    ("transcribe", "damage"): r"words\.jsonl was edited or damaged.*overwrite=true",
    ("align", "damage"): r"words\.jsonl was edited or damaged.*overwrite=true",
}


@pytest.fixture
def inputs(recognisers, spoken, made_once, tmp_path, monkeypatch):
    def fill(folder):
        for number in range(5):
            shutil.copy(spoken.with_name(f"s{number:02d}.wav"), folder)
        package.save(package.load(recognisers("ctc")), folder / "model.pt")
        package.save(make_task().model, folder / "encoder.pt")

    shutil.copytree(made_once("rerun inputs", fill), tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    list_rows(ROWS)


def assert_same(actual, expected):
    """Features may differ by rounding, because a rerun has other batches."""
    assert actual.keys() == expected.keys() != set()
    for name, value in expected.items():
        if isinstance(value, np.ndarray):
            np.testing.assert_allclose(actual[name], value, atol=1e-5 * np.abs(value).max())
        else:
            assert actual[name] == value is not None, name


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("name", PASSES)
def test_a_rerun_gives_a_fresh_runs_result_or_names_the_change(name, change, inputs):
    run, other_settings = PASSES[name]
    first = run("out")
    CHANGES[change]()
    settings = other_settings if change == "setting" else {}
    again = dict(settings)
    if refusal := REFUSALS.get((name, change)):
        with pytest.raises(package.W2VError, match=refusal):
            run("out", **settings)
        if "overwrite" not in refusal:
            return
        again["overwrite"] = True
    result = run("out", **again)
    fresh = run("fresh", **settings)
    assert_same(result, fresh)
    if change in ("audio", "row added", "row removed"):
        with pytest.raises(AssertionError):
            assert_same(first, fresh)


@pytest.mark.parametrize("name", [name for name in PASSES if name != "cache"])
def test_jobs_that_share_a_pass_end_in_the_output_of_one_job(name, inputs, monkeypatch):
    """Two of the three are ranks of one shard, as under torchrun."""
    run = PASSES[name][0]
    whole = run("out")

    def part(**settings):
        try:
            return run("fresh", **settings)
        except FileNotFoundError:  # only the last job writes the words
            assert name in ("transcribe", "align")

    part(shard=1, shards=2)
    monkeypatch.setenv("WORLD_SIZE", "2")
    for rank in "10":
        monkeypatch.setenv("RANK", rank)
        shared = part(shard=0, shards=2)
    assert_same(shared, whole)
    assert not list(Path("fresh").glob(".*.words"))


def test_the_caches_features_do_not_depend_on_the_number_of_ranks(inputs):
    whole = cache("out")
    assert any(features is None for features in cache("ranks", rank=1, ranks=2).values())
    np.testing.assert_equal(cache("ranks", rank=0, ranks=2), whole)


def test_a_signal_stops_the_cache_after_one_batch_and_it_goes_on(inputs):
    stopped = cache("out", stops=True)
    assert 0 < sum(features is not None for features in stopped.values()) < len(ROWS)
    np.testing.assert_equal(cache("out"), cache("fresh"))


def test_align_goes_on_after_a_kill(inputs, capfd):
    settings = {"out": "words.ctm", **MODEL}
    put = TranscriptStore.put

    def put_one(store, row, result):
        put(store, row, result)
        raise KeyboardInterrupt

    with mock.patch.object(TranscriptStore, "put", put_one), pytest.raises(KeyboardInterrupt):
        command("align", **settings)
    command("align", **settings)
    assert "Aligned 3 utterances; 1 was there already" in capfd.readouterr().out
    assert len(Path("words.ctm").read_text().splitlines()) == 6


def test_a_corpus_that_the_last_release_prepared_is_brought_up_to_date(tmp_path, monkeypatch):
    for name in ("audio", "prepared"):
        shutil.copytree(REPO / "tests" / "released" / "v3" / name, tmp_path / name)
    monkeypatch.chdir(tmp_path)
    settings = {"data": "audio/list.tsv", "shard_hours": 5.0}
    with pytest.raises(package.W2VError, match="would lose utterances"):
        prepare("prepared", **settings | {"data": "audio/half.tsv"})
    with pytest.raises(package.W2VError, match=r"shard_hours was 5\.0"):
        prepare("prepared", data="audio/list.tsv")
    assert_same(prepare("prepared", **settings), prepare("fresh", **settings))
