import json
import math
from pathlib import Path

import numpy as np
import pytest
import soundfile as sf
import torch

from tests.helpers import make_task, shared, write_audio
from w2v.checkpoints.loading import save
from w2v.commands.evaluate import conclusion
from w2v.data.index import CorpusIndex
from w2v.data.utterance import Utterance
from w2v.errors import W2VError
from w2v.evaluation import ctc_probe
from w2v.evaluation.sample import Sample
from w2v.evaluation.scores import SCORES, EvaluationConfig, LabelledSet
from w2v.inference.featurizer import InferenceConfig

TONES = {"a": 400, "b": 900, "c": 2000, "t": 3500}
WORDS = ["tat", "tbt", "tct"]
IN_PROCESS = InferenceConfig(workers=0)


@pytest.fixture(scope="module")
def tones(tmp_path_factory):
    """A folder laid out as LibriSpeech is, whose phones are tones of 0.1 s, and its labels."""
    folder = tmp_path_factory.mktemp("tones")
    rng = np.random.default_rng(0)
    lines = {"phones": [], "words": []}
    for speaker in range(3):
        transcripts = []
        for take in range(3):
            name = f"s{speaker}-{take}"
            words = rng.permutation(WORDS).tolist()
            phones = "".join(words)
            pitch = np.repeat([TONES[phone] * (1 + speaker / 100) for phone in phones], 1600)
            audio = 0.3 * np.sin(2 * np.pi * pitch.cumsum() / 16000) + rng.normal(0, 1e-3, 14400)
            write_audio(folder / "audio" / f"s{speaker}" / f"{name}.wav", np.pad(audio, (0, 1600)))
            lines["phones"] += [
                f"{name} 1 {i / 10} 0.1 {p}" for i, p in enumerate([*phones, "SIL"])
            ]
            lines["words"] += [f"{name} 1 {i * 3 / 10} 0.3 {w}" for i, w in enumerate(words)]
            transcripts.append(f"{name} {' '.join(words)}\n")
        (folder / "audio" / f"s{speaker}" / f"s{speaker}.trans.txt").write_text(
            "".join(transcripts)
        )
    for key, ctm in lines.items():
        (folder / f"{key}.ctm").write_text("\n".join(ctm))
    return {"data": f"{folder}/audio", **{key: f"{folder}/{key}.ctm" for key in lines}}


@pytest.fixture(autouse=True)
def _brief_probes(monkeypatch):
    monkeypatch.setattr(ctc_probe, "_UPDATES", 10)


def labelled_set(**settings):
    return LabelledSet(EvaluationConfig(**settings), IN_PROCESS)


def table_of(tmp_path, tones, **columns):
    """The tones in a list, under bare ids that say nothing of the speaker."""
    rows = [
        "\t".join([str(file), file.stem, *columns.values()])
        for file in sorted(Path(tones["data"]).rglob("*.wav"))
    ]
    (tmp_path / "list.tsv").write_text("\n".join(["\t".join(["path", "id", *columns]), *rows]))
    return str(tmp_path / "list.tsv")


def test_only_a_score_that_beats_the_baselines_names_the_best_layer():
    layers = {"z": {"cer": 69.0, "word_map": 20.0}, "c": {"cer": 68.0, "word_map": 10.0}}
    baselines = {"random weights": {"cer": 68.5, "word_map": 15.0}}
    assert conclusion(layers, {}) == "The best layer is c, by probe CER."
    said = "It beats both baselines on word MAP. The best layer is z, by word MAP."
    assert conclusion(layers, baselines) == said
    assert conclusion({"c": layers["c"]}, baselines).startswith("No layer beats")


def test_the_command_scores_every_layer_and_writes_only_what_is_asked_for(w2v, tones, tmp_path):
    model = make_task({"name": "ctc"}, "wav2vec2").model
    save(model, "model.pt")
    command = ["evaluate", "checkpoint=model.pt", "workers=0"]
    printed = w2v(*command, *(f"{k}={v}" for k, v in tones.items()), "out=a.json", "plot=b.png")
    scores = json.loads(Path("a.json").read_text())
    layers = [name for name in model.layer_names() if name != "codes"]
    assert list(scores) == [*layers, "random weights", "log-mel"]
    assert all(list(row) == list(SCORES) for row in scores.values())
    log_mel = scores["log-mel"]
    assert (log_mel["abx_across"], log_mel["abx_within"], log_mel["word_map"]) == (0, 0, 100)
    assert log_mel["pnmi"] > 0.9
    assert "beats both baselines on" in printed
    assert "by 3 known speakers" in printed
    assert "too small to trust ABX across: it has 36 cells" in printed
    assert Path("b.png").read_bytes().startswith(b"\x89PNG")

    files = sorted(tmp_path.iterdir())
    w2v(*command, f"data={tones['data']}", "layer=z", "baselines=false")
    assert sorted(tmp_path.iterdir()) == files
    Path("a.json").write_text("{}")
    assert "was edited" in w2v.refuses(*command, f"data={tones['data']}", "out=a.json")


def test_a_layers_scores_are_its_own_and_the_model_and_generator_are_left_alone(tones):
    model = make_task().model.train()
    state = torch.get_rng_state()
    several = labelled_set(**tones, layer=["encoder.0", "c"]).score(model)
    assert torch.equal(torch.get_rng_state(), state)
    assert model.training
    torch.manual_seed(5)
    assert labelled_set(**tones, layer="c").score(model)["c"] == pytest.approx(several["c"], 1e-4)
    assert all(map(math.isfinite, several["encoder.0"].values()))


def test_features_that_are_not_finite_have_no_scores(tones):
    model = make_task().model
    for weight in model.parameters():
        weight.detach().fill_(torch.nan)
    assert all(map(math.isnan, labelled_set(**tones, layer="c").score(model)["c"].values()))


def test_the_scores_follow_the_labels(tones, tmp_path):
    assert labelled_set(data=table_of(tmp_path, tones)).names == ["rank"]
    assert set(labelled_set(data=tones["data"]).names) == {"cer", "rank"}
    nameless = labelled_set(data=table_of(tmp_path, tones, text="tat"), words=tones["words"])
    assert set(nameless.names) == {"cer", "word_map", "rank"}
    assert "speakers that it may have been fitted on" in nameless.cautions[-1]
    alone = labelled_set(data=table_of(tmp_path, tones, speaker="x"), phones=tones["phones"])
    assert set(alone.names) == {"abx_within", "pnmi", "rank"}
    assert any("too small for ABX across" in caution for caution in alone.cautions)


def test_the_probes_folds_share_no_speaker(tones):
    labelled = labelled_set(data=tones["data"])
    pairs = {(labelled._sample.speakers[row], fold) for row, fold in labelled._folds.items()}
    assert pairs == {("s0", 0), ("s1", 1), ("s2", 0)}


def test_triphones_touch_no_silence_and_no_gap(tones, tmp_path):
    spans = ["0 .1 a", ".1 .1 b", ".2 .1 c", ".3 .1 SIL", ".4 .1 a", ".5 .1 b", ".7 .1 c"]
    (tmp_path / "few.ctm").write_text("".join(f"s1-0 1 {span}\n" for span in spans))
    sample = labelled_set(data=tones["data"], phones=tmp_path / "few.ctm")._sample
    assert [triphone for triphone, _ in sample.triphones] == [(("a", "c"), "b", "s1")]


def test_a_large_corpus_is_sampled_by_whole_speakers_with_the_labelled_utterances_first():
    def chosen(order):
        utterances = [
            Utterance(f"u{n}", f"{n}.wav", "text" if n % 2 else None, speaker=f"s{n // 20}")
            for n in order
        ]
        index = CorpusIndex.of(utterances, [96000] * 4000, [16000] * 4000, [True] * 4000)
        sample = Sample(EvaluationConfig(data="corpus", minutes=20), index)
        return sorted(int(one.id[1:]) for one in sample.utterances.values())

    numbers = chosen(range(4000))
    assert len(numbers) == 200
    assert all(number % 2 for number in numbers)
    assert len({number // 20 for number in numbers}) == 20
    assert 1000 < np.mean(numbers) < 3000
    assert chosen(reversed(range(4000))) == numbers


def test_an_utterance_that_cannot_be_read_is_left_out_and_named(tones, tmp_path, capfd):
    spare = write_audio(tmp_path / "s0" / "s0-9.wav", sf.read(f"{tones['data']}/s0/s0-0.wav")[0])
    labelled = labelled_set(data=[tones["data"], str(spare)], layer="z")
    spare.unlink()
    assert math.isfinite(labelled.score(make_task().model)["z"]["rank"])
    assert "The scores leave out 1 utterance" in "".join(capfd.readouterr())


@pytest.mark.parametrize(
    ("ctm", "message"),
    [
        ("other 1 0 1 a", "has no utterance of .* an id, such as s0-0, but it has other"),
        ("", "it has no lines"),
        ("s0-0 1 300 100 a", "has a at 300 s of s0/s0-0, which lasts 1.00 s"),
    ],
)
def test_times_that_are_not_of_this_audio_are_refused(tones, tmp_path, ctm, message):
    (tmp_path / "bad.ctm").write_text(ctm)
    with pytest.raises(W2VError, match=message):
        labelled_set(data=tones["data"], words=tmp_path / "bad.ctm")


def test_other_mistakes_are_refused_before_the_work(tones, tmp_path):
    with pytest.raises(W2VError, match=r"ABX needs speakers.*speaker column"):
        labelled_set(data=table_of(tmp_path, tones), phones=tones["phones"])
    with pytest.raises(W2VError, match=r"over minutes=0\.001"):
        labelled_set(data=tones["data"], minutes=0.001)
    with pytest.raises(W2VError, match="no layer bloc"):
        labelled_set(data=tones["data"], layer="bloc").layers(make_task().model)


@pytest.mark.optin
def test_abx_equals_fastabx(tmp_path):
    pytest.importorskip("fastabx")
    from scripts.benchmark.evaluation import fastabx_errors, labels_of, write_for_fastabx

    labels = labels_of(shared("data/librispeech"), "test-other")
    model = make_task({"name": "ctc"}, "wav2vec2").model.eval()
    expected = fastabx_errors(tmp_path, write_for_fastabx(model, labels, tmp_path))
    scores = labelled_set(**labels, layer="c").score(model)["c"]
    assert {name: scores[name] for name in expected} == pytest.approx(expected, abs=0.1)
