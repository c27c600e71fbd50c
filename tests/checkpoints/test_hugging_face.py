"""wav2vec 2.0 against transformers."""

import json

import numpy as np
import pytest
import soundfile as sf
import torch
import torch.nn.functional as F
import transformers

import w2v as package
from tests.helpers import (
    FINETUNE,
    assert_near,
    batch_for,
    need,
    shared,
    smallest,
    speech,
)
from w2v.checkpoints import open_checkpoint
from w2v.checkpoints.convert.hugging_face_export import their_name
from w2v.errors import W2VError
from w2v.models.quantizers import GumbelQuantizer
from w2v.tasks import MaskedContrastiveConfig, MaskedContrastiveTask

LARGE = {"feat_extract_norm": "layer", "do_stable_layer_norm": True, "conv_bias": True}
RAW_AUDIO = '{"do_normalize": false}'
both_layouts = pytest.mark.parametrize("layout", [{}, LARGE], ids=["base", "large"])


def theirs(kind, folder, **layout):
    torch.manual_seed(0)
    config = transformers.Wav2Vec2Config(
        hidden_size=16, num_hidden_layers=2, num_attention_heads=2, intermediate_size=24,
        conv_dim=[8] * 6 + [12], num_conv_pos_embeddings=6, num_conv_pos_embedding_groups=2,
        num_codevectors_per_group=5, codevector_dim=8, proj_codevector_dim=6, hidden_dropout=0,
        attention_dropout=0, activation_dropout=0, layerdrop=0, **layout,
    )  # fmt: skip
    model = kind(config)
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return model


@both_layouts
def test_the_pre_training_loss_and_gradients_match(layout, tmp_path, monkeypatch):
    peer = theirs(transformers.Wav2Vec2ForPreTraining, tmp_path, **layout).train()
    (tmp_path / "preprocessor_config.json").write_text(RAW_AUDIO)
    config = MaskedContrastiveConfig(span_size=3, num_negatives=7)
    imported = open_checkpoint(tmp_path).load()
    task = MaskedContrastiveTask(config, imported.model).train()
    imported.give_heads_to(task)
    batch = batch_for(task, [12000, 12000])
    mask, steps = batch.extras["mask"], batch.extras["steps"]
    negatives = torch.zeros(*mask.shape, 7, dtype=torch.long)  # into all B * T frames
    negatives[mask] = torch.cat(
        [
            s[n] + row * mask.shape[1]
            for row, (s, n) in enumerate(zip(steps, batch.extras["negatives"], strict=True))
        ]
    )

    def without_noise(logits, tau, hard):
        soft = (logits / tau).softmax(-1)
        return F.one_hot(soft.argmax(-1), soft.shape[-1]) + (soft - soft.detach())

    monkeypatch.setattr(F, "gumbel_softmax", without_noise)
    monkeypatch.setattr(GumbelQuantizer, "noise", lambda *_: 0)
    expected = peer(batch.waveforms, mask_time_indices=mask, sampled_negative_indices=negatives)
    loss = task(batch, 1)
    assert loss.metrics["chance"] < loss.count * np.log(8)  # some negatives share the codes
    assert_near(loss.sum, expected.loss, 1e-5)
    (loss.sum + expected.loss).backward()
    renamed = {
        "parametrizations.weight.original0": "weight_g",
        "parametrizations.weight.original1": "weight_v",
    }
    peers = dict(peer.named_parameters())
    for new, old in renamed.items():
        peers = {name.replace(new, old): weight for name, weight in peers.items()}
    for name, parameter in task.named_parameters():
        expected = peers.pop(their_name(name.removeprefix("model."))).grad.reshape(parameter.shape)
        if "key.bias" not in name:  # zero but for rounding
            assert_near(parameter.grad, expected)
    assert not peers


@both_layouts
def test_a_bare_encoder_in_the_old_file_format(layout, tmp_path):
    peer = theirs(transformers.Wav2Vec2Model, tmp_path, **layout).eval()
    (tmp_path / "preprocessor_config.json").write_text(RAW_AUDIO)
    (tmp_path / "model.safetensors").unlink()
    torch.save(peer.state_dict(), tmp_path / "pytorch_model.bin")
    audio = torch.from_numpy(speech(7777))[None]
    assert_near(package.load(tmp_path)(audio).c, peer(audio).last_hidden_state)


def test_transformers_loads_both_kinds_of_export(w2v, spoken):
    data, short = f"data={spoken}", "trainer.max_updates=2"
    w2v("train", data, "run_dir=run", *smallest("wav2vec2"), short)
    linear = "recipe=basic", "head=linear", "task.standardise=false", "task.unfreeze_after=0"
    w2v("finetune", "checkpoint=run", data, "run_dir=asr", *FINETUNE[1:], *linear, short)
    audio = sf.read(spoken.with_name("s03.wav"), dtype="float32")[0]
    for run, kind in (("run", "Wav2Vec2ForPreTraining"), ("asr", "Wav2Vec2ForCTC")):
        assert kind in w2v("export", f"checkpoint={run}", "format=hf", f"out={run}-hf")
        peer, loading = getattr(transformers, kind).from_pretrained(
            f"{run}-hf", output_loading_info=True
        )
        assert not loading["missing_keys"] and not loading["unexpected_keys"]
        inputs = transformers.AutoFeatureExtractor.from_pretrained(f"{run}-hf")(
            audio, sampling_rate=16000, return_tensors="pt"
        )
        for ours in map(package.load, (run, f"{run}-hf")):
            assert_near(ours(torch.from_numpy(audio)[None]).c, peer.wav2vec2(**inputs)[0])
    text = transformers.AutoTokenizer.from_pretrained("asr-hf").decode(
        peer(**inputs).logits[0].argmax(1)
    )
    assert [t.text for run in ("asr", "asr-hf") for t in package.transcribe(run, audio)] == [
        " ".join(text.split())
    ] * 2
    assert "exists already" in w2v.refuses("export", "checkpoint=run", "format=hf", "out=asr")
    w2v("finetune", "checkpoint=run", data, "run_dir=conv", "recipe=basic", *FINETUNE, short)
    assert "recipe=full" in w2v.refuses("export", "checkpoint=conv", "format=hf", "out=new")
    assert "format=hf" in w2v.refuses("export", "checkpoint=run", "format=fairseq", "out=new")


def test_other_and_damaged_models_are_refused(w2v, trained, tmp_path):
    theirs(transformers.Wav2Vec2Model, tmp_path / "model")
    export, config = ("export", "format=hf", "out=new"), tmp_path / "model" / "config.json"
    assert "is for wav2vec 2.0" in w2v.refuses(*export, f"checkpoint={trained}")
    original = json.loads(config.read_text())
    for change, message in (
        ({"model_type": "whisper"}, "model_type=whisper"),
        ({"hidden_size": 32}, "another size"),
    ):
        config.write_text(json.dumps(original | change))
        assert message in w2v.refuses(*export, "checkpoint=model")
    config.with_name("model.safetensors").write_bytes(b"cut")
    assert "model.safetensors is damaged" in w2v.refuses(*export, "checkpoint=model")


def test_the_published_recogniser_gives_transformers_values_alone_and_in_a_batch():
    name = "facebook/wav2vec2-base-960h"
    files = sorted(
        shared("data/librispeech/test-other").rglob("*.flac"), key=lambda f: f.stat().st_size
    )
    try:
        ours = package.load(f"hf:{name}")
    except package.W2VError as error:
        need(False, str(error))
    peer, processor = (
        kind.from_pretrained(name)
        for kind in (transformers.Wav2Vec2ForCTC, transformers.AutoProcessor)
    )
    clips = [torch.from_numpy(sf.read(file, dtype="float32")[0]) for file in (files[0], files[15])]
    batch = torch.nn.utils.rnn.pad_sequence(clips, batch_first=True), list(map(len, clips))
    with torch.no_grad():
        hidden, logits = (ours.layer(layer, *batch)[0] for layer in ("block.5", "logits"))
        for row, clip in enumerate(clips):
            inputs = processor(clip.numpy(), sampling_rate=16000, return_tensors="pt")
            expected = peer(**inputs, output_hidden_states=True)
            frames = expected.logits.shape[1]
            assert_near(hidden[row, :frames], expected.hidden_states[6][0])
            assert_near(logits[row, :frames], expected.logits[0])
        # The last block magnifies rounding: in fp32, transformers' own c is 1e-4 from its fp64 c.
        exact = peer.double()(inputs.input_values.double(), output_hidden_states=True)
        assert_near(ours(clip[None]).c, exact.hidden_states[-1], 3e-4)
        assert_near(ours.double()(clip[None].double()).c, exact.hidden_states[-1], 1e-5)
    text = processor.decode(expected.logits[0].argmax(1))
    assert package.transcribe(f"hf:{name}", files[15])[0].text == text


@pytest.mark.parametrize(("layout", "audio"), [(LARGE, "standardised"), ({}, "raw")])
def test_without_a_preprocessor_the_layout_decides(layout, audio, tmp_path, caplog):
    theirs(transformers.Wav2Vec2Model, tmp_path, **layout)
    assert package.load(tmp_path).config.normalize == (audio == "standardised")
    assert f"has no preprocessor_config.json, so the model gets {audio} audio" in caplog.text
    caplog.clear()
    (tmp_path / "preprocessor_config.json").write_text(json.dumps({"do_normalize": audio == "raw"}))
    assert package.load(tmp_path).config.normalize == (audio == "raw")
    assert "preprocessor" not in caplog.text


def test_a_folder_of_adapters_or_of_bare_weights_is_refused_as_what_it_is(tmp_path):
    (tmp_path / "model.safetensors").touch()
    with pytest.raises(W2VError, match=r"weights, but no config\.json"):
        package.load(tmp_path)
    (tmp_path / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    with pytest.raises(W2VError, match=r"PEFT's adapters.*merge_and_unload"):
        package.load(tmp_path)
