"""What leaves w2v gives w2v's words elsewhere."""

import importlib.util

import numpy as np
import onnxruntime
import pytest
import torch
import transformers as tf

import w2v as package
from tests.checkpoints.published import VARIANTS, save_variant
from tests.helpers import (
    FINETUNE,
    REPO,
    SMALLEST,
    assert_near,
    batch_for,
    make_task,
    run,
    speech,
    write_audio,
)
from w2v.checkpoints.convert.importing import ctc_vocabulary
from w2v.checkpoints.convert.onnx import _vocabulary, export_onnx
from w2v.data.audio.read import read_audio
from w2v.data.scan import scan
from w2v.text.tokens import Tokens

EXAMPLE = REPO / "examples" / "transcribe_onnx.py"
# What transcribes there must not need these.
WITHOUT_TORCH = (
    "import runpy, sys; sys.modules.update(torch=None, w2v=None, soundfile=None); "
    f"sys.argv[0] = '{EXAMPLE}'; runpy.run_path(sys.argv[0], run_name='__main__')"
)


def onnx_outputs(path, lengths):
    waveforms = batch_for(make_task(), lengths).waveforms
    inputs = {"waveforms": waveforms.numpy(), "lengths": np.array(lengths)}
    return waveforms, onnxruntime.InferenceSession(str(path)).run(None, inputs)


@pytest.mark.parametrize(
    "encoder",
    [
        # Each takes ten seconds or more. The rest are much like these two and the guides' w2v-BERT.
        pytest.param(name, marks=pytest.mark.optin) if name not in ("conformer", "wavlm") else name
        for name in SMALLEST
        if name not in ("wav2vec", "log_mel")  # which other tests export
    ],
)
def test_every_encoder_exports_to_onnx_with_free_shapes(encoder, tmp_path):
    model = make_task({"name": "best_rq"}, encoder, layers=1).model.eval()
    export_onnx(model, tmp_path / "m.onnx")
    assert bytes(REPO) not in (tmp_path / "m.onnx").read_bytes()
    for lengths in ([700], [30_000, 100, 7777, 945]):
        waveforms, (z, c, frames) = onnx_outputs(tmp_path / "m.onnx", lengths)
        expected = model(waveforms, lengths)
        assert_near(z, expected.z, 1e-3)
        assert_near(c, expected.c, 1e-3)
        assert frames.tolist() == expected.lengths.tolist()


def test_the_example_gets_w2vs_words_without_torch(w2v, recognisers, spoken, tmp_path):
    utterances = scan(str(spoken))
    long = np.concatenate([read_audio(utterance) for utterance in utterances] * 2)
    assert len(long) > 40 * 16_000
    paths = [utterances[3].path, str(write_audio(tmp_path / "long.wav", long))]
    w2v("export", f"checkpoint={recognisers('ctc')}", "format=onnx", "out=m.onnx")
    printed = run("m.onnx", *paths, program=["-c", WITHOUT_TORCH]).stdout
    expected = [package.transcribe(recognisers("ctc"), path)[0].text for path in paths]
    assert [line.split("\t")[1] for line in printed.splitlines()] == expected
    assert expected[0] == "ONE SIX"


@pytest.mark.parametrize(
    "tokens",
    [
        Tokens(["a", "b", "e", "\u0301", "|", "<s>", "<1>", "<2>", "<blank>"], 8, replabel=2),
        Tokens(["_a", "b_", "c", "_", "#", "<blank>"], 5, "_", "#"),
        Tokens(
            ["K", "AE", "|", "<blank>"], 3, lexicon={"cat": [["K", "AE"]], "kat": [["K", "AE"]]}
        ),
        Tokens.of(ctc_vocabulary(["<pad>", "aʊ", "S", "|"], 0, "|", "", spaced=True)),
    ],
    ids=["repeats", "pieces", "phones", "spaced"],
)
def test_the_example_decodes_every_kind_of_token(tokens):
    spec = importlib.util.spec_from_file_location("example", EXAMPLE)
    spec.loader.exec_module(example := importlib.util.module_from_spec(spec))
    vocabulary = _vocabulary(tokens.stored())
    for path in np.random.default_rng(0).integers(len(tokens.names), size=(300, 9)).tolist():
        assert example.text_of(path, vocabulary) == " ".join(w.text for w in tokens.words(path))


def test_int8_is_smaller_and_close_in_w2v_and_in_onnx(w2v, tmp_path):
    wide = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 1}
    save_variant("hubert", tmp_path / "model", conv_dim=[256] * 7, **wide)
    model = package.load("model")
    for layer in model.encoder.convs:  # the noise that they got would make the outputs huge
        torch.nn.init.kaiming_normal_(layer.conv.weight)
    package.save(model, "model.pt")
    w2v("export", "checkpoint=model.pt", "format=onnx", "out=m.onnx", "precision=int8")
    weights = sum(weight.nbytes for weight in model.parameters())
    assert (tmp_path / "m.onnx").stat().st_size < weights - 1_200_000
    waveforms, (logits, _) = onnx_outputs("m.onnx", [16_000])
    expected = model.layer("logits", waveforms)[0].detach().numpy()
    write_audio(tmp_path / "a.wav", waveforms[0].numpy(), subtype="FLOAT")
    w2v("extract", "checkpoint=model.pt", "data=a.wav", "out=out", "layer=logits", "precision=int8")
    for actual in (logits, np.load("out/a.npy")):
        assert 1e-4 < np.linalg.norm(actual - expected) / np.linalg.norm(expected) < 0.3
    package.transcribe(model, waveforms[0], precision="int8")
    assert_near(model.layer("logits", waveforms)[0], expected, 0)  # the caller's is as it was
    refused = "export", "checkpoint=model", "format=hf", "out=hf", "precision=int8"
    assert "use format=onnx" in w2v.refuses(*refused)


@pytest.mark.parametrize("variant", VARIANTS)
def test_transformers_pipeline_gets_w2vs_words(variant, w2v, tmp_path):
    save_variant(variant, tmp_path / "start")
    w2v("export", "checkpoint=start", "format=hf", "out=exported")
    pipeline = tf.pipeline("automatic-speech-recognition", "exported", device="cpu")
    audio = speech(24_240)
    model = package.load("start")
    inputs = tf.AutoProcessor.from_pretrained("exported")(
        audio=audio, sampling_rate=16_000, return_tensors="pt"
    )
    assert_near(
        pipeline.model(**inputs).logits, model.layer("logits", torch.tensor(audio)[None])[0], 1e-3
    )
    (transcript,) = package.transcribe(model, audio)
    assert transcript.text
    assert pipeline(audio)["text"].replace("<unk>", "<UNK>").split() == transcript.text.split()


def test_a_head_that_transformers_lacks_is_refused_with_the_recipes_that_export(
    w2v, spoken, tmp_path
):
    save_variant("w2v-bert", tmp_path / "start", "Model")
    command = "finetune", "checkpoint=start", f"data={spoken}", "trainer.max_updates=2"
    assert "format=hf" not in w2v(*command, *FINETUNE, "head=conv", "run_dir=frozen")
    refusal = w2v.refuses("export", "checkpoint=frozen", "format=hf", "out=no")
    assert "recipe=full or recipe=lora" in refusal and "format=onnx" in refusal

    shallow = "task.layer=block.0", "task.standardise_channels=true"
    w2v(*command, "recipe=lora", *shallow, "run_dir=lora")
    w2v("export", "checkpoint=lora", "format=hf", "out=exported")
    audio = speech(24_240)
    inputs = tf.AutoFeatureExtractor.from_pretrained("exported")(
        audio, sampling_rate=16_000, return_tensors="pt"
    )
    expected = package.load("lora").layer("logits", torch.tensor(audio)[None])[0]
    assert_near(tf.AutoModelForCTC.from_pretrained("exported")(**inputs).logits, expected, 1e-3)
