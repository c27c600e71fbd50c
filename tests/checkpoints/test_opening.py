"""`open_checkpoint`: one parse gives the outline, the files, the digest and the model."""

import json
import pickle
import shutil

import pytest
import torch

import w2v as package
from tests.helpers import REPO, make_task, pretrained
from w2v.checkpoints import open_checkpoint
from w2v.checkpoints.convert.fairseq import export_fairseq
from w2v.checkpoints.convert.hugging_face_export import export_hf
from w2v.checkpoints.folder import latest_checkpoint
from w2v.errors import W2VError
from w2v.utils.files import beside

RUN = REPO / "tests" / "released" / "v1" / "runs" / "wav2vec2"


def write(kind, path):
    """Returns the file that holds the weights."""
    if kind == "hf":
        export_hf(open_checkpoint(RUN).load(), path)
        return path / "model.safetensors"
    if kind == "run":
        shutil.copytree(RUN, path)
        return path / "checkpoints" / "last.pt"
    if kind == "fairseq":
        export_fairseq(pretrained(make_task()), path)
    else:
        package.save(package.load(RUN), path)
    return path


every_kind = pytest.mark.parametrize("kind", ["run", "file", "fairseq", "hf"])


@every_kind
def test_each_file_is_parsed_once(kind, tmp_path, monkeypatch):
    weights_file = write(kind, tmp_path / "model")
    parsed = []

    def counted(parse):
        return lambda source, *args, **kwargs: (
            parsed.append(source) or parse(source, *args, **kwargs)
        )

    monkeypatch.setattr(torch, "load", counted(torch.load))
    if kind == "hf":
        monkeypatch.setattr(json, "loads", counted(json.loads))
    source = open_checkpoint(tmp_path / "model")
    assert not parsed
    source.digest()
    assert source.load().model.config == source.outline.config
    assert weights_file in source.files
    assert len(parsed) == (2 if kind == "hf" else 1)  # config.json and preprocessor_config.json


@every_kind
def test_the_digest_is_that_of_the_stored_weights_wherever_they_lie(kind, tmp_path):
    write(kind, tmp_path / "here")
    digest = open_checkpoint(tmp_path / "here").digest()
    source = open_checkpoint(shutil.move(tmp_path / "here", tmp_path / "there"))
    for weight in source.load().model.parameters():
        weight.data += 1  # as training does
    assert source.digest() == digest
    assert pickle.loads(pickle.dumps(source)).digest() == digest
    assert len(pickle.dumps(source)) < 500


def test_only_the_weights_change_the_digest(tmp_path):
    contents = torch.load(RUN / "checkpoints" / "last.pt")
    digest = open_checkpoint(RUN).digest()
    contents["update"] += 1
    contents["config"]["run_dir"] = "elsewhere"
    torch.save(contents, tmp_path / "moved.pt")
    assert open_checkpoint(tmp_path / "moved.pt").digest() == digest
    next(iter(contents["weights"].values())).view(-1)[0] += 1e-3
    torch.save(contents, tmp_path / "trained.pt")
    assert open_checkpoint(tmp_path / "trained.pt").digest() != digest


def test_a_missing_checkpoint_is_refused_only_when_it_is_needed(tmp_path):
    source = open_checkpoint(tmp_path / "gone")
    with pytest.raises(W2VError, match="gone does not exist"):
        source.load()
    assert latest_checkpoint(tmp_path / "gone") is None
    assert latest_checkpoint(RUN).update == open_checkpoint(RUN).load().update > 0


def test_an_export_clears_what_a_killed_one_left(w2v, tmp_path):
    left = beside(tmp_path / "exported", "scratch")
    (left / "model").mkdir(parents=True)
    (left / "model" / "model.safetensors").write_bytes(b"cut short")
    w2v("export", f"checkpoint={RUN}", "format=hf", "out=exported")
    assert not left.exists()
    assert package.load("exported").layer_names() == package.load(RUN).layer_names()


def test_a_graph_replaces_only_files_that_w2v_wrote(w2v, tmp_path):
    export = "export", f"checkpoint={RUN.with_name('lfmmi')}", "format=fst", "out=graph"
    w2v(*export)
    w2v(*export)
    (tmp_path / "graph" / "pdfs.txt").write_text("my notes")
    assert "pdfs.txt was edited" in w2v.refuses(*export)
    assert (tmp_path / "graph" / "pdfs.txt").read_text() == "my notes"
    w2v(*export, "overwrite=true")
    assert (tmp_path / "graph" / "pdfs.txt").read_text().startswith("<eps> 0")
