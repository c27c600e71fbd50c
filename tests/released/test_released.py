"""What a release stored still opens and resumes, and what it accepted is still accepted.

pin.py wrote v1/ with release 0.1.0, v3/ with 0.2.0, and v4/ with 0.3.0. Never write them again with
later code.
"""

import functools
import json
import re
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
import soundfile as sf
import torch

import w2v as package
from tests.helpers import REPO, assert_near, kaldi_matrices, rows_of, run
from w2v.checkpoints import native
from w2v.checkpoints.convert.onnx import _description
from w2v.cli.fairseq_flags import parser
from w2v.commands import COMMANDS
from w2v.config.composer import Composer, private_hydra
from w2v.data import index, loader
from w2v.data.scan import scan
from w2v.data.stores import features, shards, units
from w2v.migrations import CHANGED_SINCE_V1, REMOVED_SETTINGS
from w2v.training.report.records import read_run
from w2v.utils.settings import flatten

HERE = Path(__file__).parent
RELEASES = ("v1", "v3", "v4")
RECORDS, SURFACES = (
    {v: json.loads((HERE / v / "expected" / f"{name}.json").read_text()) for v in RELEASES}
    for name in ("record", "surface")
)


def each(key, recorded, part):
    cases = [(release, item) for release in RELEASES for item in recorded[release][part]]
    return pytest.mark.parametrize(("release", key), cases)


every_run = each("name", RECORDS, "commands")
every_format = each("files", RECORDS, "features")


@pytest.fixture
def record(release, w2v, tmp_path):
    """With a copy in the working folder, whose tables are as if it was made there."""
    shutil.copytree(HERE / release, tmp_path, dirs_exist_ok=True)
    for path in [*tmp_path.glob("features/**/*"), *tmp_path.glob("runs/*/self-training/*")]:
        if path.suffix in (".json", ".jsonl", ".tsv", ".scp"):
            path.write_text(path.read_text().replace(RECORDS[release]["root"], str(tmp_path)))
    return RECORDS[release]


@torch.no_grad()
def assert_outputs(checkpoint, name, stage, relative):
    audio = torch.from_numpy(sf.read("audio/s0.flac", dtype="float32")[0][:4000])[None]
    model, recorded = package.load(checkpoint), np.load(f"expected/{name}.npz")
    layers = [key.partition("/")[2] for key in recorded if key.startswith(stage)]
    assert model.layer_names() == layers
    for layer in layers:
        assert_near(model.layer(layer, audio)[0][0], recorded[f"{stage}/{layer}"], relative)
    out = model(audio, [4000])
    assert_near(out.z[0], recorded[f"{stage}/z"], relative)
    assert_near(out.c[0], recorded[f"{stage}/c"], relative)
    assert out.lengths.tolist() == [model.geometry.frames(4000)] == [len(out.c[0])]
    assert (out.codes is None) == ("codes" not in layers)
    assert model.geometry.stride > 0 < model.geometry.receptive_field


def stored_features(files):
    folder = Path("features", files)
    if files == "kaldi":
        return dict(kaldi_matrices(folder / "feats.scp"))
    if files == "npy":
        return {path.stem: np.load(path) for path in folder.glob("*.npy")}
    found = {}
    for path in folder.glob("*.h5context"):
        with h5py.File(path) as file:
            found[path.stem] = file["features"][:].reshape(int(file["info"][1]), -1)
    return found


@every_run
def test_a_released_run_gives_the_same_outputs(name, w2v, record):
    for checkpoint in (f"runs/{name}", f"runs/{name}/checkpoints/last.pt"):
        assert_outputs(checkpoint, name, "stored", 1e-4)
    if name in record["transcripts"]:
        found = package.transcribe(f"runs/{name}", "audio/list.tsv", workers=0)
        assert [transcript.text for transcript in found] == record["transcripts"][name]
        assert (found[0].id, found[0].problem) == ("s0", None)
        for transcript in found:
            timed = [word for word in transcript.words if word.start < word.end]
            assert len(timed) == len(transcript.text.split())
    assert "At update 3" in str(read_run(Path("runs", name), name).verdict)


@pytest.mark.parametrize("release", ["v1"])
@pytest.mark.parametrize("name", RECORDS["v1"]["commands"])
def test_a_state_dict_from_the_release_still_loads(name, record):
    """There, a recogniser's was the checkpoint's weights, with the encoder's under `encoder`."""
    model = package.load(f"runs/{name}")
    prefix = "encoder." if name in record["transcripts"] else ""
    weights = torch.load(f"runs/{name}/checkpoints/last.pt")["weights"]
    state = {key.replace("model.", prefix, 1): weight + 1 for key, weight in weights.items()}
    state = {key: weight for key, weight in state.items() if not key.startswith("xent_output")}
    assert not model.load_state_dict(state, strict=False).missing_keys
    assert all(torch.equal(weight, state[key]) for key, weight in model.state_dict().items())


@every_run
def test_a_released_run_resumes_as_the_release_did(name, release, w2v, record, monkeypatch):
    """Twice, so that it also goes on from what today's code stored for it."""
    if release == "v1":  # whose recorded losses are of crops that start at any sample
        read_crop = loader.read_crop
        monkeypatch.setattr(loader, "read_crop", lambda piece, rng, _: read_crop(piece, rng, 1))
    for done, last in ((3, 4), (4, 6)):
        out = w2v(*record["commands"][name], f"run_dir=runs/{name}", f"trainer.max_updates={last}")
        assert f"Resuming after update {done}" in out
    losses = [row["loss"] for row in rows_of(Path("runs", name)) if row["update"]]
    assert losses == pytest.approx(np.load(f"expected/{name}.npz")["losses"], rel=1e-3)
    # With Adam's or SGD's state lost, these differ by over a hundredth.
    assert_outputs(f"runs/{name}/checkpoints/last.pt", name, "resumed", 2e-3)


@every_format
def test_a_released_feature_folder_resumes(files, w2v, record):
    before = {name: values.copy() for name, values in stored_features(files).items()}
    extract = "extract", "data=audio/list.tsv", f"out=features/{files}", f"format={files}"
    encoder = f"runs/{record['features'][files]}"
    w2v(*record["commands"][Path(encoder).name], "run_dir=other", "seed=2", "trainer.max_updates=1")
    assert "holds other features" in w2v.refuses(*extract, "checkpoint=other")
    assert "4 were there already" in w2v(*extract, f"checkpoint={encoder}")
    assert "9 were there already" in w2v(*extract, f"checkpoint={encoder}")
    after = stored_features(files)
    np.testing.assert_equal({name: after[name] for name in before}, before)
    for name, values in after.items():
        audio = torch.from_numpy(sf.read(f"audio/{name}.flac", dtype="float32")[0])
        assert_near(values.copy(), package.load(encoder)(audio[None]).c[0])


@every_format
def test_a_released_feature_folder_feeds_fine_tuning(files, w2v, record):
    finetune = "finetune", "data=audio/half.tsv", "trainer.max_updates=2", "trainer.log_every=1"
    finetune += ("trainer.device=cpu", "recipe=basic")
    encoder = f"runs/{record['features'][files]}"
    assert "lacks" not in w2v(*finetune, f"features=features/{files}", "run_dir=stored")
    w2v(*finetune, f"checkpoint={encoder}", "run_dir=live")
    updates = (rows_of(Path(name))[-2:] for name in ("stored", "live"))
    stored, live = ([row["loss"] for row in rows] for rows in updates)
    assert stored == pytest.approx(live, rel=1e-3)
    other = "run_dir=other", "checkpoint=runs/quantised", f"features=features/{files}"
    assert "does not hold layer c of this encoder" in w2v.refuses(*finetune, *other)


@pytest.mark.parametrize("release", RELEASES[1:])
def test_released_units_prepared_corpora_and_onnx_files_still_serve(w2v, record):
    codebook = Path("units/codebook.pt").read_bytes()
    w2v("units", "data=audio/list.tsv", "out=units", "clusters=4")
    assert Path("units/codebook.pt").read_bytes() == codebook
    prepared = package.transcribe("runs/ctc", "prepared", workers=0)
    assert {t.id: t.text for t in prepared} == {
        f"s{number}": text for number, text in enumerate(record["transcripts"]["ctc"])
    }
    sf.write("s0.wav", *sf.read("audio/s0.flac", dtype="int16"))
    printed = run(
        "ctc.onnx", "s0.wav", program=[REPO / "examples" / "transcribe_onnx.py"], forked=True
    ).stdout
    assert printed == f"s0.wav\t{record['transcripts']['ctc'][0]}\n"


@pytest.mark.parametrize("release", RELEASES[2:])
def test_a_released_classifier_gives_the_same_labels(record):
    lines = package.classify("runs/classify", "audio/half.tsv", workers=0)
    for line, recorded in zip(lines, record["labels"], strict=True):
        assert (line["id"], line["label"]) == (recorded["id"], recorded["label"])
        assert line["probabilities"] == pytest.approx(recorded["probabilities"], abs=1e-3)


@pytest.mark.parametrize("release", RELEASES[2:])
def test_a_released_self_trained_run_stands_for_its_student_and_stays_finished(w2v, record):
    assert_outputs("runs/self-trained", "self-trained", "stored", 1e-4)
    (student,) = Path("runs/self-trained/self-training").glob("student-*")
    assert_outputs(student, "self-trained", "stored", 1e-4)
    heard = list(scan("runs/self-trained/self-training/transcripts.tsv"))
    assert heard and all(row.text and not row.problem for row in heard)
    assert "update 3/3" not in w2v(*record["self-training"])


@pytest.mark.parametrize("release", RELEASES[2:])
def test_an_export_has_the_metadata_that_deployed_programs_read(record):
    for name, recorded in record["onnx"].items():
        written = json.loads(json.dumps(_description(package.load(f"runs/{name}"), "logits")))
        assert flatten(recorded).items() <= flatten(written).items()


@pytest.mark.parametrize("release", RELEASES[2:])
def test_what_a_release_wrote_is_still_w2vs_own_to_replace(w2v, record):
    w2v("prepare", "data=audio/list.tsv", "out=prepared")
    shard = Path("prepared/shard-000000.tar")
    shard.write_bytes(shard.read_bytes() + bytes(512))
    assert "was edited" in w2v.refuses("prepare", "data=audio/list.tsv", "out=prepared")


def test_the_newest_pin_has_todays_versions():
    """When a format's version rises, pin it in a new folder, and migrate the earlier ones."""
    folder = HERE / RELEASES[-1]
    for module, file in {
        native: "runs/ctc/checkpoints/last.pt",
        index: "runs/ctc/data.index",
        features: "features/npy/features.json",
        units: "units/units.json",
        shards: "prepared/prepared.json",
    }.items():
        path = folder / file
        stored = json.loads(path.read_text()) if path.suffix == ".json" else torch.load(path)
        assert (stored["format"], stored["version"]) == (module.FORMAT, module.VERSION)


@functools.cache  # several releases have the same line
def settings_of(command, *words):
    with private_hydra():
        composer = Composer(command, COMMANDS[command].load().Config)
        return flatten(composer.resolve_one(list(words)).values)


@each("line", SURFACES, "settings")
def test_every_released_command_preset_and_setting_keeps_its_place(release, line, w2v):
    before = flatten(SURFACES[release]["settings"][line])
    before = {key: value for key, value in before.items() if key not in REMOVED_SETTINGS}
    if before.get("model.name") == "wav2vec" and not re.search("model=|experiment=", line):
        line += " model=wav2vec_tiny"  # the default of that release, as the changelog says
    now = settings_of(*line.split())
    assert set(before) <= set(now)
    typed = [f"{key}={json.dumps(value)}" for key, value in before.items()]
    again = settings_of(*line.split(), *typed)
    before.pop("run_dir", None)  # which is now shown as it will be
    assert {key: again[key] for key in before} == before

    if release != "v1":
        return  # a later run lists its defaults itself
    # Composing fills in the last two, which the release did only once the run began.
    changed = {key for key in before if before[key] != now[key]}
    changed -= {"word_score", "beam"}  # for a released checkpoint, null means what they were
    assert changed <= {*CHANGED_SINCE_V1, "task.unfreeze_after", "task.encoder_lr_ratio"}


@pytest.mark.parametrize("surface", SURFACES.values(), ids=RELEASES)
def test_every_released_flag_and_python_name_is_there(surface):
    flags = {flag for action in parser()._actions for flag in action.option_strings}
    assert set(surface["fairseq flags"]) <= flags
    assert set(surface["python"]) <= set(package.__all__)
    with pytest.raises(package.W2VError):
        package.load(checkpoint="nowhere")
