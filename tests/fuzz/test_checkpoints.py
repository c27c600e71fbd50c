"""A damaged checkpoint gives a working model or a W2VError. W2V_FUZZ_SECONDS is the duration."""

import argparse
import collections
import contextlib
import copy
import io
import itertools
import json
import logging
import math
import os
import random
import resource
import shutil
import time
import zipfile

import psutil
import pytest
import torch

import w2v
from tests.checkpoints.published import TOKENS, as_fairseq, labels_of, save_variant
from tests.helpers import REPO, make_task, pretrained, speech
from w2v.checkpoints import open_checkpoint
from w2v.checkpoints.convert.fairseq import export_fairseq
from w2v.checkpoints.convert.hugging_face_export import export_hf

RELEASED = REPO / "tests" / "released" / "v1" / "runs"
PLAIN = [None, True, False, 0, 1, 2, 3, -1, 7, 999, 4096, 16384, 10**6, 10**30, 0.5, -0.0, 1e308]
PLAIN += [math.nan, math.inf, "", "x", "layer", "gru", "kmeans", "gumbel", "none", "new", "z"]
PLAIN += ["block.0", "encoder.0", "codes", "wav2vec", "wav2vec2", "conformer", "log_mel", "hubert"]
PLAIN += ["wavlm", "data2vec", "data2vec-audio", "w2v_bert", "wav2vec2-bert", "wav2vec_ctc"]
PLAIN += ["[(8,10,5)]*999", "(2,0.5)", "\ud800", [], [[]], [0], [[1, 1, 1]], ["a"], {}, {"a": 1}]


def originals(folder):
    """Files and folders of every kind that `w2v.load` takes."""
    for run in RELEASED.iterdir():
        shutil.copy(run / "checkpoints" / "last.pt", folder / f"v1-{run.name}.pt")
        w2v.save(w2v.load(run), folder / f"{run.name}.pt")
    for kind in ("none", "gumbel", "kmeans"):
        export_fairseq(pretrained(make_task(vq_type=kind, vq_vars=6)), folder / f"{kind}.pt")
    contents = torch.load(folder / "none.pt")
    contents["args"] = argparse.Namespace(**contents.pop("cfg")["model"])
    torch.save(contents, folder / "old.pt", _use_new_zipfile_serialization=False)

    export_hf(open_checkpoint(RELEASED / "wav2vec2").load(), folder / "pre-trained")
    for variant in ("mms", "hubert-batch-norm", "wavlm", "data2vec", "w2v-bert-adapter"):
        peer, _ = save_variant(variant, folder / variant)
        w2v.save(w2v.load(folder / variant), folder / f"{variant}.pt")
    torch.save(dict(peer.state_dict()), folder / variant / "pytorch_model.bin")
    (folder / variant / "model.safetensors").unlink()
    vocabularies = dict.fromkeys(["eng", "fra"], labels_of(TOKENS))
    (folder / "mms" / "vocab.json").write_text(json.dumps(vocabularies))
    (folder / "mms" / "tokenizer_config.json").write_text('{"target_lang": "eng"}')
    shutil.copy(folder / "mms" / "model.safetensors", folder / "mms" / "adapter.fra.safetensors")
    for variant in ("xls-r", "hubert"):
        peer, _ = save_variant(variant, folder / variant)
        contents = as_fairseq(peer, namespace=variant == "hubert")
        contents["task_state"] = {"target_dictionary": argparse.Namespace(symbols=TOKENS)}
        torch.save(contents, folder / f"fairseq-{variant}.pt")
    return sorted(folder.iterdir())


def other_tensor(rng, tensor):
    changes = [
        lambda: tensor.to(rng.choice([torch.half, torch.long, torch.bool, torch.float64])),
        lambda: tensor.flatten(),
        lambda: tensor.flatten()[:0],
        lambda: tensor.sum(),
        lambda: tensor[None],
        lambda: tensor.flatten()[:1].sum().expand(10**5, 10**5),
        lambda: tensor.to("meta"),
        lambda: tensor.to_sparse(),
    ]
    return rng.choice(changes)()


def change_structure(rng, value, depth=0):
    """Replace, drop or rename one part. Settings are visited more often than their share."""
    if isinstance(value, argparse.Namespace):
        change_structure(rng, vars(value), depth)
        return value
    if isinstance(value, torch.Tensor) and rng.random() < 0.8:
        return other_tensor(rng, value)
    if not isinstance(value, dict | list) or not value or rng.random() < 0.03 * (1 + depth):
        return copy.deepcopy(rng.choice(PLAIN))
    keys = list(value) if isinstance(value, dict) else range(len(value))
    favoured = [key for key in keys if key in ("config", "cfg", "args", "model", "task", "weights")]
    key = rng.choice(favoured if favoured and rng.random() < 0.8 else keys)
    if (draw := rng.random()) < 0.08:
        value.pop(key)
    elif draw < 0.11 and isinstance(value, dict):
        value[rng.choice([5, "", f"{key}x"])] = value.pop(key)
    else:
        value[key] = change_structure(rng, value[key], depth + 1)
    return value


def change_bytes(rng, data):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 8])):
        near = min(len(data), 3000)  # headers and directories lie at the two ends
        offset = rng.randint(0, rng.choice([near, len(data)]))
        at = rng.choice([offset, len(data) - offset])
        length = rng.choice([1, 1, 1, 4, 100])
        data[at : at + rng.choice([length] * 5 + [0, len(data)])] = rng.randbytes(length)
    return bytes(data)


def change_pickle(rng, data):
    """Inside the archive, so that its checksums are right."""
    out = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(out, "w") as new:
        for name in old.namelist():
            member = old.read(name)
            new.writestr(name, change_bytes(rng, member) if name.endswith(".pkl") else member)
    return out.getvalue()


def damage(rng, file):
    data = file.read_bytes()
    is_zip = data.startswith(b"PK")
    if (draw := rng.random()) < 0.2:
        return change_bytes(rng, data)
    if draw < 0.35 and is_zip:
        return change_pickle(rng, data)
    if file.suffix == ".json":
        return json.dumps(change_structure(rng, json.loads(data))).encode()
    if file.suffix == ".safetensors":
        end = 8 + int.from_bytes(data[:8], "little")
        header = json.dumps(change_structure(rng, json.loads(data[8:end]))).encode()
        return len(header).to_bytes(8, "little") + header + data[end:]
    contents = change_structure(rng, torch.load(io.BytesIO(data), weights_only=False))
    out = io.BytesIO()
    torch.save(contents, out, _use_new_zipfile_serialization=is_zip)
    return out.getvalue()


def damaged_copy(rng, original, target):
    if original.is_file():
        target.write_bytes(damage(rng, original))
        return
    shutil.copytree(original, target)
    file = rng.choice([*sorted(target.iterdir()), *[target / "config.json"] * 3])
    if rng.random() < 0.03:
        file.unlink()
    else:
        file.write_bytes(damage(rng, file))


@contextlib.contextmanager
def memory_cap(more):
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + more, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


@pytest.mark.optin
@pytest.mark.filterwarnings("ignore")
def test_only_w2verror_escapes(tmp_path, monkeypatch):
    monkeypatch.setattr(logging.getLogger("w2v"), "handlers", [logging.NullHandler()])
    (tmp_path / "originals").mkdir()
    sources = originals(tmp_path / "originals")
    audio = torch.from_numpy(speech(2000))[None]
    outcomes = collections.Counter()
    deadline = time.monotonic() + float(os.environ.get("W2V_FUZZ_SECONDS", 600))
    for seed in itertools.takewhile(lambda _: time.monotonic() < deadline, itertools.count()):
        rng = random.Random(seed)
        is_folder = rng.random() < 0.35
        source = rng.choice([source for source in sources if source.is_dir() == is_folder])
        target = tmp_path / "damaged"
        damaged_copy(rng, source, target)
        language = rng.choice(["", ":fra"]) if source.name == "mms" else ""
        try:
            with memory_cap(2**30), torch.no_grad():
                model = w2v.load(f"{target}{language}")
                model.layers(model.layer_names(), audio)
            outcomes["loaded"] += 1
        except w2v.W2VError:
            outcomes["refused"] += 1
        except Exception as error:
            raise AssertionError(f"seed {seed}: {target}, made from {source.name}") from error
        shutil.rmtree(target) if is_folder else target.unlink()
    assert outcomes["loaded"] and outcomes["refused"]
    print(dict(outcomes))
