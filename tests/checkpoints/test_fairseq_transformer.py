"""fairseq's wav2vec 2.0 and HuBERT: files made from transformers' weights, and fairseq's own."""

import argparse
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch

import w2v as package
from tests.checkpoints.published import TOKENS, as_fairseq, save_variant
from tests.helpers import FINETUNE, assert_near, speech
from w2v.checkpoints import open_checkpoint
from w2v.errors import W2VError

DICTIONARY = ["<s>", "<pad>", "</s>", "<unk>", "|", *"EHINOSX"]
assert len(DICTIONARY) == len(TOKENS)


@pytest.mark.parametrize("namespace", [False, True], ids=["cfg", "args"])
@pytest.mark.parametrize("variant", ["xls-r", "hubert"])
def test_a_fine_tuned_file_gives_the_logits_of_its_weights(variant, namespace, tmp_path):
    peer, _ = save_variant(variant, tmp_path / "peer")
    contents = as_fairseq(peer, normalize=variant == "xls-r", namespace=namespace)
    contents["task_state"] = {"target_dictionary": argparse.Namespace(symbols=DICTIONARY)}
    torch.save(contents, tmp_path / "model.pt", _use_new_zipfile_serialization=not namespace)
    model = package.load(tmp_path / "model.pt")
    audio = 0.02 * torch.from_numpy(speech(9000))[None]  # so quiet that the epsilon matters
    source = torch.nn.functional.layer_norm(audio, audio.shape) if variant == "xls-r" else audio
    assert_near(model.layer("logits", audio)[0], peer(source).logits)
    tokens = model.vocabulary["tokens"]
    assert (tokens["names"], tokens["blank"], tokens["separator"]) == (DICTIONARY, 0, "|")


def test_the_dictionary_may_lie_beside_the_file(w2v, spoken, tmp_path):
    torch.save(as_fairseq(save_variant("hubert", tmp_path / "peer")[0]), "model.pt")
    transcribe = "transcribe", "checkpoint=model.pt", f"data={spoken.with_name('s03.wav')}"
    assert "beside it, as dict.ltr.txt" in w2v.refuses(*transcribe)
    short = "recipe=basic", "trainer.max_updates=1"
    w2v("finetune", "checkpoint=model.pt", f"data={spoken}", *FINETUNE, *short)
    Path("dict.ltr.txt").write_text("| 9\nE 8\n")
    assert "gives 6 tokens" in w2v.refuses(*transcribe)
    Path("dict.ltr.txt").write_text("".join(f"{token} 1\n" for token in DICTIONARY[4:]))
    assert package.load("model.pt").vocabulary["tokens"]["names"] == DICTIONARY
    assert package.transcribe("model.pt", speech(9000))[0].text.isupper()


def test_a_pre_trained_file_keeps_its_heads_and_other_layers_are_refused(tmp_path):
    sizes = {"num_codevectors_per_group": 5, "codevector_dim": 8, "proj_codevector_dim": 6}
    contents = as_fairseq(save_variant("xls-r", tmp_path / "peer", "ForPreTraining", **sizes)[0])
    torch.save(contents, tmp_path / "model.pt")
    ours, theirs = (open_checkpoint(tmp_path / name).load().heads for name in ("model.pt", "peer"))
    assert len(ours) == 7
    torch.testing.assert_close(ours, theirs)
    contents["cfg"]["model"]["layer_type"] = "conformer"
    torch.save(contents, tmp_path / "model.pt")
    with pytest.raises(W2VError, match="layer_type=conformer"):
        package.load(tmp_path / "model.pt")


@pytest.mark.optin
def test_real_fairseqs_files_give_its_outputs(tmp_path):
    if "FAIRSEQ_PYTHON" not in os.environ:
        pytest.skip("set FAIRSEQ_PYTHON to a Python that has fairseq")
    audio = speech(9000)[None]
    np.save(tmp_path / "audio.npy", audio)
    peer = Path(__file__).with_name("fairseq_peer.py")
    subprocess.run([os.environ["FAIRSEQ_PYTHON"], peer, "audio.npy"], cwd=tmp_path, check=True)
    files = sorted(tmp_path.glob("*.pt"))
    assert len(files) == 8
    for file in files:
        pretrained = open_checkpoint(file).load()
        model = pretrained.recogniser or pretrained.model
        for layer, expected in np.load(file.with_suffix(".npz")).items():
            assert_near(model.layer(layer, torch.from_numpy(audio))[0], expected)
        if "ctc" in file.name:
            assert model.vocabulary["tokens"]["names"][3:] == ["<unk>", "|", "E", "T", "'"]
        elif "wav2vec2" in file.name:
            assert len(pretrained.heads) == 7
