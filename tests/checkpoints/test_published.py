"""Each published family against transformers, and in the commands that take a checkpoint."""

import json
import shutil

import numpy as np
import pytest
import safetensors.torch
import soundfile as sf
import torch
import transformers

import w2v as package
from tests.checkpoints.published import TOKENS, VARIANTS, labels_of, save_variant
from tests.helpers import FINETUNE, assert_near, checkpoint_of, rows_of, run, shared, speech
from w2v.checkpoints import open_checkpoint
from w2v.errors import W2VError
from w2v.tasks import CtcConfig, CtcTask
from w2v.testing import check_task

every_variant = pytest.mark.parametrize("variant", VARIANTS)


def outputs_of(peer, extractor, audio):
    inputs = extractor(audio, sampling_rate=16000, return_tensors="pt")
    with torch.no_grad():
        return peer(**inputs, output_hidden_states=True), peer.base_model(**inputs)[0]


@every_variant
def test_every_layer_equals_transformers_alone_and_in_a_batch(variant, tmp_path):
    peer, extractor = save_variant(variant, tmp_path)
    ours = package.load(tmp_path)
    # 124 and 37 filterbank frames. transformers' adapter would read the filler after an odd count.
    clips = [speech(20080, 1), speech(6400 if "adapter" in variant else 6200, 2)]
    batch = torch.nn.utils.rnn.pad_sequence(list(map(torch.from_numpy, clips)), True, 0.5)
    layers = ours.layers(ours.layer_names(), batch, list(map(len, clips)))
    last = ours.layer_names()[-2]
    for row, clip in enumerate(clips):
        theirs, last_state = outputs_of(peer, extractor, clip)
        expected = {f"block.{n}": state for n, state in enumerate(theirs.hidden_states[1:])}
        for name, state in (expected | {last: last_state, "logits": theirs.logits}).items():
            frames = ours.layer_geometry(name).frames(len(clip))
            filler = variant == "w2v-bert" and row == 1
            assert state.shape[1] == frames + filler
            assert_near(layers[name][row, :frames], state[0, :frames])


@pytest.mark.parametrize("variant", ["hubert", "wavlm", "data2vec", "w2v-bert"])
def test_a_bare_model_takes_a_mask_and_gives_gradients_as_in_transformers(variant, tmp_path):
    peer, extractor = save_variant(variant, tmp_path, "Model")
    ours = package.load(tmp_path)
    audio = speech(9200)
    inputs = extractor(audio, sampling_rate=16000, return_tensors="pt")
    mask = torch.arange(ours.geometry.frames(len(audio)))[None] % 5 == 0
    c = ours(torch.from_numpy(audio)[None], mask=mask).c
    expected = peer(**inputs, mask_time_indices=mask).last_hidden_state
    assert_near(c, expected)
    (c + expected).sin().sum().backward()
    assert_near(ours.projection.weight.grad, peer.feature_projection.projection.weight.grad)


@pytest.mark.parametrize(
    "variant", ["mms", "hubert-batch-norm", "wavlm", "data2vec-even", "w2v-bert-adapter"]
)
def test_the_rules_hold(variant, tmp_path):
    save_variant(variant, tmp_path, "Model")
    model = package.load(tmp_path)
    config = CtcConfig(layer=model.layer_names()[-1], unfreeze_after=0)
    check_task(CtcTask(config, model))


@pytest.mark.parametrize("variant", ["hubert-batch-norm", "wavlm", "data2vec", "w2v-bert-adapter"])
def test_half_precision_and_saving(variant, tmp_path):
    save_variant(variant, tmp_path / "model")
    model = package.load(tmp_path / "model")
    audio = torch.from_numpy(speech(8000))[None]
    expected = model.layer("logits", audio)[0]
    package.save(model, tmp_path / "model.pt")
    assert_near(package.load(tmp_path / "model.pt").layer("logits", audio)[0], expected, 1e-6)
    with torch.autocast("cpu", torch.bfloat16):
        assert_near(model.layer("logits", audio)[0], expected, 0.1)
    assert_near(model.bfloat16().layer("logits", audio)[0], expected, 0.15)


@pytest.mark.parametrize("variant", ["hubert-batch-norm", "wavlm", "data2vec", "w2v-bert-adapter"])
def test_the_commands_take_it(variant, w2v, spoken, tmp_path):
    peer, extractor = save_variant(variant, tmp_path / "model")
    file = spoken.with_name("s03.wav")
    audio = sf.read(file, dtype="float32")[0]
    w2v("extract", "checkpoint=model", f"data={file}", "out=features", "layer=block.0", "workers=0")
    features = np.load("features/s03.npy")
    expected = outputs_of(peer, extractor, audio)[0].hidden_states[1]
    assert_near(features, expected[0, : len(features)])

    short = "recipe=basic", "trainer.max_updates=2", "task.unfreeze_after=1"
    short += ("trainer.recompute=true",)
    w2v("finetune", "checkpoint=model", f"data={spoken}", "run_dir=asr", *FINETUNE, *short)
    assert np.isfinite(rows_of(tmp_path / "asr")[-1]["loss"])
    before, after = (
        open_checkpoint(name).load().model.projection.weight for name in ("model", "asr")
    )
    assert not torch.equal(before, after)
    for name in ("model", "asr"):
        assert package.transcribe(name, audio)[0].problem is None


@pytest.mark.parametrize("variant", ["w2v-bert", "hubert"])
def test_continued_pre_training_warms_new_heads_before_it_moves_the_encoder(
    w2v, corpus, tmp_path, variant
):
    save_variant(variant, tmp_path / "start", "Model")
    command = ["train", "init_from=start", f"data={corpus}", "run_dir=run", "trainer.save_every=1"]
    command += ["trainer.max_updates=20", "trainer.batch_seconds=2", "trainer.keep_checkpoints=20"]
    if variant == "hubert":
        w2v("units", f"data={corpus}", "out=units", "clusters=5")
    command.append("units=units" if variant == "hubert" else "task.codebook_size=16")
    unlimited = [word for word in command[1:] if "max_updates" not in word]
    assert "; 1000 updates are" in w2v("check", *unlimited)
    out = w2v(*command)
    heads = "embeddings, projection" if variant == "hubert" else "quantizer"
    assert f"The head ({heads}) is new and random: the checkpoint has no weights" in out
    assert "optim.encoder_ratio=0.1 optim.warmup_updates=2 optim.head_updates=2" in out
    start = package.load(tmp_path / "start").projection.weight
    first, second, third = (
        checkpoint_of(tmp_path / "run", f"update_{n:08d}.pt")["weights"] for n in (1, 2, 3)
    )
    assert torch.equal(second["model.projection.weight"], start)
    assert any(not torch.equal(first[name], second[name]) for name in first)
    assert 0 < (third["model.projection.weight"] - start).abs().max() < 1e-4
    assert "finished" in w2v(*command)


def test_probing_works_and_what_is_lacking_is_refused(w2v, spoken, tmp_path):
    save_variant("w2v-bert", tmp_path / "bert", "Model")
    save_variant("hubert", tmp_path / "hubert", "Model")
    rows = [f"{spoken.parent}/s{n:02d}.wav\t{n % 9}\n" for n in (0, 1, 9, 10, 18, 19)]
    (tmp_path / "train.tsv").write_text("path\tlabel\n" + "".join(rows[:4]))
    (tmp_path / "test.tsv").write_text("path\tlabel\n" + "".join(rows[4:]))
    probe = "probe", "checkpoint=bert", "train=train.tsv", "test=test.tsv", "layer=block.0"
    assert "100" in w2v(*probe)
    export = "export", "checkpoint=hubert", "format=fairseq", "out=new"
    assert "format=fairseq is for" in w2v.refuses(*export)


@pytest.mark.parametrize(
    ("variant", "change"),
    [
        ("w2v-bert", {"position_embeddings_type": "rotary"}),
        ("w2v-bert-adapter", {"output_hidden_size": 8}),
        ("wavlm", {"add_adapter": True}),
    ],
)
def test_a_switch_that_w2v_lacks_is_refused_by_name(variant, change, tmp_path):
    save_variant(variant, tmp_path, **change)
    with pytest.raises(W2VError, match=f"has {next(iter(change))}="):
        package.load(tmp_path)


def test_a_dropped_head_is_announced(tmp_path, capfd):
    save_variant("wavlm", tmp_path, "ForAudioFrameClassification")
    package.load(tmp_path)
    assert "are not used: classifier." in "".join(capfd.readouterr())


def test_mms_takes_a_language_after_its_name(w2v, spoken, tmp_path):
    folder = tmp_path / "mms"
    peer, extractor = save_variant("mms", folder)
    languages = {"eng": TOKENS, "srp-script_latin": ["|", "ž", "a", "<unk>", "<pad>"]}
    (folder / "vocab.json").write_text(json.dumps({k: labels_of(v) for k, v in languages.items()}))
    (folder / "tokenizer_config.json").write_text('{"target_lang": "eng"}')
    other = save_variant("mms", tmp_path / "other", vocab_size=5)[0].state_dict()
    adapter = {k: -v for k, v in other.items() if "adapter_layer" in k or "lm_head" in k}
    safetensors.torch.save_file(adapter, folder / "adapter.srp-script_latin.safetensors")

    file = spoken.with_name("s03.wav")
    audio = sf.read(file, dtype="float32")[0]
    for name, language in (("mms", "eng"), ("mms:srp-script_latin", "srp-script_latin")):
        if language != "eng":
            peer = transformers.Wav2Vec2ForCTC.from_pretrained(folder)
            peer.load_adapter(language)
        logits = outputs_of(peer, extractor, audio)[0].logits
        model = package.load(name)
        assert_near(model.layer("logits", torch.from_numpy(audio)[None])[0], logits)
        assert open_checkpoint(name).outline.vocabulary == model.vocabulary
        tokenizer = transformers.Wav2Vec2CTCTokenizer(folder / "vocab.json", target_lang=language)
        text = " ".join(tokenizer.decode(logits[0].argmax(1)).split())
        said = w2v("transcribe", f"checkpoint={name}", f"data={file}", "workers=0")
        assert text and text in said
    overwrite = "transcribe", f"checkpoint={name}", f"data={file}", "out=mms/vocab.json"
    assert "input" in w2v.refuses(*overwrite)
    w2v("export", f"checkpoint={name}", "format=hf", "out=serbian")
    exported = transformers.Wav2Vec2ForCTC.from_pretrained("serbian")
    assert_near(outputs_of(exported, extractor, audio)[0].logits, logits)

    with pytest.raises(W2VError, match=r"no adapter for srp\. Choose from: srp-script_latin"):
        package.load("mms:srp")
    with pytest.raises(W2VError, match="no adapters for languages"):
        package.load("other:fra")
    (folder / "tokenizer_config.json").unlink()
    assert "no default" in w2v.refuses("transcribe", "checkpoint=mms", f"data={file}")


def test_features_belong_to_the_blocks_that_gave_them(w2v, spoken, tmp_path):
    peer, _ = save_variant("hubert", tmp_path / "model", "Model")
    extract = "extract", "checkpoint=model", f"data={spoken}", "out=features", "layer=block.0"
    w2v(*extract)
    peer.encoder.layers[1].layer_norm.bias.data += 1
    peer.save_pretrained(tmp_path / "model")
    short = "recipe=basic", "trainer.max_updates=1"
    w2v("finetune", "features=features", f"data={spoken}", *FINETUNE, *short)
    peer.encoder.layers[0].layer_norm.bias.data += 1
    peer.save_pretrained(tmp_path / "model")
    assert "holds other features" in w2v.refuses(*extract)


def test_shards_are_joined_and_a_lost_one_is_named(tmp_path):
    peer, _ = save_variant("hubert", tmp_path / "whole", "Model")
    shutil.copytree(tmp_path / "whole", tmp_path / "shards")
    (tmp_path / "shards" / "model.safetensors").unlink()
    peer.save_pretrained(tmp_path / "shards", max_shard_size="10KB")
    whole, joined = (package.load(tmp_path / name).state_dict() for name in ("whole", "shards"))
    torch.testing.assert_close(joined, whole, rtol=0, atol=0)
    lost = next((tmp_path / "shards").glob("model-00002-*"))
    lost.unlink()
    with pytest.raises(W2VError, match=f"lacks {lost.name}"):
        package.load(tmp_path / "shards")


RESIDENT = """
import sys, psutil, torch, w2v.checkpoints.loading as loading
resident = lambda: psutil.Process().memory_info().rss
audio = torch.ones(1, 1000)
loading.load(sys.argv[1])(audio)  # the libraries' own pages
for name in sys.argv[2:]:
    before = resident()
    model = loading.load(name)
    with torch.no_grad():
        model.layer("block.0", audio)
    print((resident() - before) / sum(weight.nbytes for weight in model.parameters()))
"""


def test_later_blocks_are_never_read(tmp_path):
    save_variant("w2v-bert", tmp_path / "small", "Model")
    sizes = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 16}
    save_variant("w2v-bert", tmp_path / "large", "Model", **sizes)
    package.save(package.load(tmp_path / "large"), tmp_path / "large.pt")
    shares = run("small", "large", "large.pt", program=("-c", RESIDENT), cwd=tmp_path).stdout
    assert [float(share) < 0.4 for share in shares.split()] == [True, True], shares


@pytest.mark.optin
def test_the_real_w2v_bert_equals_transformers():
    name = "facebook/w2v-bert-2.0"
    files = shared("data/librispeech/test-other").rglob("*.flac")
    audio = sf.read(min(files, key=lambda file: file.stat().st_size), dtype="float32")[0]
    ours = package.load(f"hf:{name}")
    inputs = transformers.AutoFeatureExtractor.from_pretrained(name)(
        audio, sampling_rate=16000, return_tensors="pt"
    )
    with torch.no_grad():
        layers = ours.layers(ours.layer_names(), torch.from_numpy(audio)[None])
        theirs = transformers.AutoModel.from_pretrained(name)(**inputs, output_hidden_states=True)
    frames = ours.geometry.frames(len(audio))
    for number, state in enumerate(theirs.hidden_states[1:]):
        assert_near(layers[f"block.{number}"], state[:, :frames])
    assert_near(layers["c"], theirs.last_hidden_state[:, :frames])
