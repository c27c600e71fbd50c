import argparse
import collections
import os
import pickle
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from omegaconf import OmegaConf

import w2v as package
from tests.helpers import assert_near, batch_for, checkpoint_of, make_task, pretrained, speech
from w2v.checkpoints import open_checkpoint
from w2v.checkpoints.convert.fairseq import export_fairseq, parse_layers
from w2v.checkpoints.convert.onnx import export_onnx
from w2v.errors import W2VError

OPTIONS = {
    "plain": {},
    "unusual": {
        "activation": "gelu",
        "skip_connections_feat": True,
        "conv_aggregator_layers": [[12, 2, 1], [16, 3, 1]],
        "agg_zero_pad": True,
        "project_features": "new",
        "log_compression": False,
    },
    "shared targets": {"project_features": "same", "non_affine_group_norm": True},
    "gumbel": {"vq_type": "gumbel", "vq_vars": 6},
    "deep gumbel": {"vq_type": "gumbel", "vq_vars": 6, "vq_depth": 3, "combine_groups": True},
    "kmeans": {"vq_type": "kmeans", "vq_vars": 6},
}


@pytest.fixture
def exported(tmp_path):
    export_fairseq(pretrained(make_task()), tmp_path / "model.pt")
    return torch.load(tmp_path / "model.pt")


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_fairseq_round_trip(options, tmp_path):
    task = make_task(**options)
    model = task.model
    export_fairseq(pretrained(task, loss="infonce", offset=5), tmp_path / "model.pt")
    back = open_checkpoint(tmp_path / "model.pt").load()
    assert back.model.config == model.config
    assert (back.task["loss"], back.task["offset"]) == ("infonce", 5)
    weights = back.model.state_dict(prefix="model.") | back.heads
    torch.testing.assert_close(weights, task.state_dict(), rtol=0, atol=0)


FAIRSEQ_FEATURES = """
import sys, numpy as np, torch, fairseq
(model,), _, _ = fairseq.checkpoint_utils.load_model_ensemble_and_task([sys.argv[1] + "/model.pt"])
z = model.eval().feature_extractor(torch.from_numpy(np.load(sys.argv[1] + "/audio.npy")))
c = model.feature_aggregator(model.vector_quantizer(z)["x"] if model.vector_quantizer else z)
np.savez(sys.argv[1] + "/theirs.npz", z=z.detach().mT, c=c.detach().mT)
"""


@pytest.mark.optin
@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_real_fairseq_loads_an_export_and_gets_the_same_features(options, tmp_path):
    if "FAIRSEQ_PYTHON" not in os.environ:
        pytest.skip("set FAIRSEQ_PYTHON to a Python that has fairseq")
    task, audio = make_task(**options).eval(), speech(8000)[None]
    model = task.model
    export_fairseq(pretrained(task), tmp_path / "model.pt")
    np.save(tmp_path / "audio.npy", audio)
    subprocess.run([os.environ["FAIRSEQ_PYTHON"], "-c", FAIRSEQ_FEATURES, tmp_path], check=True)
    ours, theirs = model(torch.from_numpy(audio)), np.load(tmp_path / "theirs.npz")
    assert_near(ours.z, theirs["z"])
    assert_near(ours.c, theirs["c"])


def test_a_gru_is_not_exported_to_fairseq(tmp_path):
    with pytest.raises(W2VError, match="across the batch"):
        export_fairseq(pretrained(make_task(aggregator="gru", gru_dim=8)), tmp_path / "x.pt")


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize("zipped", [True, False])
def test_pickled_code_does_not_run(exported, zipped, tmp_path):
    meters = collections.defaultdict(list, {"loss": [Payload(tmp_path / "ran")]})
    contents = exported | {"extra_state": meters, "more": collections.deque([np.arange(3)])}
    torch.save(contents, tmp_path / "x.pt", _use_new_zipfile_serialization=zipped)
    assert package.load(tmp_path / "x.pt").geometry.stride == 160
    (tmp_path / "bare.pt").write_bytes(pickle.dumps(Payload(tmp_path / "ran")))
    with pytest.raises(W2VError, match="no torch checkpoint"):
        package.load(tmp_path / "bare.pt")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("layout", ["args", "namespace in cfg", "omegaconf"])
def test_options_in_every_layout(exported, layout, tmp_path):
    options = exported["cfg"]["model"] | {"arch": "wav2vec", "residual_scale": 0.7}
    exported |= {
        "args": {"cfg": None, "args": argparse.Namespace(**options)},
        "namespace in cfg": {"cfg": {"model": argparse.Namespace(**options)}},
        "omegaconf": {"cfg": OmegaConf.create({"model": options})},
    }[layout]
    torch.save(exported, tmp_path / "x.pt")
    assert package.load(tmp_path / "x.pt").config == make_task(residual_scale=0.7).model.config


def test_files_of_other_kinds_are_refused_by_name(exported, tmp_path):
    first = next(iter(exported["model"]))
    cases = {
        "fairseq roberta checkpoint": exported | {"cfg": {"model": {"_name": "roberta"}}},
        "bare state dict": exported["model"],
        "Lightning": {"pytorch-lightning_version": "2.0", "state_dict": {}},
        "pickled object": torch.nn.Linear(1, 1),
        f"{first} should have shape": exported
        | {"model": exported["model"] | {first: torch.ones(1)}},
    }
    for message, contents in cases.items():
        torch.save(contents, tmp_path / "x.pt")
        with pytest.raises(W2VError, match=message):
            package.load(tmp_path / "x.pt")
    for content in (b"", b"version https://git-lfs", (tmp_path / "x.pt").read_bytes()[:2000]):
        (tmp_path / "x.pt").write_bytes(content)
        with pytest.raises(W2VError, match="damaged or is no torch checkpoint"):
            package.load(tmp_path / "x.pt")


def test_layer_strings_are_parsed_and_never_evaluated():
    assert parse_layers("[(24, 10, 5)] + 2 * [(8, 4, 2)]") == [[24, 10, 5], [8, 4, 2], [8, 4, 2]]
    for text in ("__import__('os').getpid()", "[(1, 1, 1)] * 10000000000", "[(1.5, 1, 1)]", "[("):
        with pytest.raises(W2VError, match="not a list of layers"):
            parse_layers(text)


def test_a_checkpoint_needs_no_other_file_and_a_newer_one_is_refused(trained, tmp_path):
    contents = checkpoint_of(trained)  # with weights_only: tensors and plain values
    assert (contents["format"], contents["version"]) == ("w2v checkpoint", 4)
    torch.save(contents, tmp_path / "alone.pt")
    model = package.load(tmp_path / "alone.pt")
    assert not model.training
    assert all(
        torch.equal(w, contents["weights"][f"model.{n}"]) for n, w in model.named_parameters()
    )
    torch.save(contents | {"version": 5}, tmp_path / "newer.pt")
    with pytest.raises(W2VError, match="Upgrade w2v"):
        package.load(tmp_path / "newer.pt")


def assert_onnx_agrees(path, model):
    """At other batch sizes and lengths than those of the trace, and with a fixed opset."""
    opsets = {entry.domain: entry.version for entry in onnx.load(path).opset_import}
    assert opsets[""] == 20
    session = onnxruntime.InferenceSession(str(path))
    for lengths in ([465], [30000, 100, 7777, 945]):
        batch = batch_for(make_task(), lengths)
        inputs = {"waveforms": batch.waveforms.numpy(), "lengths": np.array(lengths)}
        out = model(batch.waveforms, lengths)
        ours = [out.z, out.c, out.lengths, *([] if out.codes is None else [out.codes])]
        for theirs, expected in zip(session.run(None, inputs), ours, strict=True):
            assert_near(theirs, expected)


def test_export_command(w2v, trained):
    model = make_task(**OPTIONS["unusual"] | OPTIONS["gumbel"]).model.eval()
    package.save(model, "gumbel.pt")
    assert "onnxruntime agrees" in w2v("export", "checkpoint=gumbel.pt", "out=a/m.onnx")
    assert_onnx_agrees("a/m.onnx", model)
    w2v("export", f"checkpoint={trained}", "format=fairseq", "out=m.pt")
    torch.testing.assert_close(
        open_checkpoint("m.pt").load().heads, open_checkpoint(trained).load().heads
    )
    assert "also an input" in w2v.refuses("export", "checkpoint=m.pt", "format=fairseq", "out=m.pt")


def test_onnx_takes_k_means_codes_and_a_gru(tmp_path):
    model = make_task(**OPTIONS["kmeans"], aggregator="gru", gru_dim=8).model.eval()
    export_onnx(model, tmp_path / "m.onnx")
    assert_onnx_agrees(tmp_path / "m.onnx", model)


def test_a_missing_extra_gives_the_install_command(w2v, trained, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    message = w2v.refuses("export", f"checkpoint={trained}", "format=onnx", "out=m.onnx")
    assert 'pip install ".[onnx]"' in message
