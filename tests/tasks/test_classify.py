"""task=classify and `w2v classify`, from a corpus to an export."""

import json
import re
import tarfile
from collections import Counter
from unittest import mock

import numpy as np
import onnxruntime
import pytest
import torch
import transformers

import w2v as package
from tests.checkpoints.published import save_variant
from tests.helpers import REPO, assert_near, make_task, rows_of, speech, write_audio
from tests.tasks.classifiers import make_classifier
from w2v.api import resolve
from w2v.checkpoints.native import Checkpoint
from w2v.data.batch import Example, collate
from w2v.data.demo import speak
from w2v.data.selection import _groups_of_every_class
from w2v.data.utterance import Utterance
from w2v.errors import W2VError
from w2v.models.classifier import Classifier
from w2v.registry import TASKS
from w2v.tasks.classify import _Answer, class_scores

WORDS = {"ONE": 16, "SIX": 16, "THREE": 4}  # with their utterances, by four speakers in turn
QUICK = ["trainer.device=cpu", "trainer.precision=fp32", "loader.workers=0"]


@pytest.fixture(scope="module")
def words(tmp_path_factory):
    """A subfolder for each word, and beside those a table of them and a small encoder."""
    folder = tmp_path_factory.mktemp("words")
    rows = ["path\tlabel\tspeaker\n"]
    for word, count in WORDS.items():
        for take in range(count):
            audio = speak([word], take % 4, np.random.default_rng(take))
            write_audio(folder / "audio" / word / f"{take}.wav", audio)
            rows.append(f"audio/{word}/{take}.wav\t{word}\ts{take % 4}\n")
    (folder / "list.tsv").write_text("".join(rows))
    save_variant("hubert", folder / "encoder")
    return folder


@pytest.fixture(scope="module")
def classifier(words):
    """On log-mel, because random weights would hardly tell the words apart."""
    trainer = {"max_updates": 40, "validate_every": 20, "batch_seconds": 8, "device": "cpu"}
    optim = {"lr": 0.01}
    task = {"silence_ms": 50}
    return package.finetune(
        data=words / "list.tsv", run_dir=words / "run", trainer=trainer, optim=optim, task=task
    )


def test_a_table_of_labels_trains_a_classifier_that_knows_its_rare_class(classifier, words, w2v):
    assert "1 whole speaker" in (classifier.path / "train.log").read_text()
    best = rows_of(classifier.path)[-1]["best"]
    assert best["macro_f1"] == 1
    assert best["majority_accuracy"] == pytest.approx(4 / 9)

    arguments = ["classify", f"checkpoint={classifier.path}", f"data={words / 'audio'}"]
    assert "accuracy 100.00% (36 of 36" in w2v(*arguments, "out=labels.jsonl")
    with open("labels.jsonl") as file:
        lines = [json.loads(line) for line in file]
    assert lines == package.classify(classifier, words / "audio")
    assert Counter(line["label"] for line in lines) == WORDS
    assert sum(lines[0]["probabilities"].values()) == pytest.approx(1)
    w2v(*arguments, "out=labels.tsv")
    with open("labels.tsv") as file:
        assert next(file) == "id\tlabel\tp(ONE)\tp(SIX)\tp(THREE)\n"
        assert next(file).startswith("ONE/0\tONE\t0.")
    assert "task=classify" in w2v.refuses("transcribe", *arguments[1:])


def test_labels_of_another_kind_are_not_scored(classifier, words, w2v):
    data = f"data={words / 'list.tsv'}", "columns.label=speaker", "workers=0"
    said = w2v.shown("classify", f"checkpoint={classifier.path}", *data, "out=labels.jsonl")
    assert "Nothing is scored" in said and "'s0'" in said and "columns.label=NAME" in said
    assert "accuracy" not in said


def test_the_report_has_the_confusion_matrix(classifier, w2v):
    w2v("report", f"run_dir={classifier.path}", "out=page.html")
    with open("page.html") as page:
        assert "<tr><td>SIX</td><td></td><td>4</td><td></td></tr>" in page.read()


def test_a_long_recording_gets_the_mean_of_its_windows(classifier):
    model = package.load(classifier)
    windows = np.tile(np.stack([speech(8000, seed) for seed in range(3)]), 40)  # 20 s each
    logits, _ = model.layer("logits", torch.from_numpy(windows))
    (answer,) = package.classify(model, windows.ravel())
    assert_near(list(answer["probabilities"].values()), logits.mean(0)[0].softmax(0))


def test_onnx_and_a_saved_copy_give_the_same_labels(classifier, w2v):
    package.save(package.load(classifier), "copy.pt")
    assert "lacks" not in w2v("export", "checkpoint=copy.pt", "out=words.onnx")
    session = onnxruntime.InferenceSession("words.onnx")
    labels = json.loads(session.get_modelmeta().custom_metadata_map["w2v"])["labels"]
    audio = speech(9000)
    inputs = {"waveforms": np.pad(audio, (0, 999))[None], "lengths": np.array([9000])}
    (probabilities,) = session.run(["probabilities"], inputs)[0]
    (answer,) = package.classify(classifier, audio)
    assert dict(zip(labels, probabilities, strict=True)) == pytest.approx(
        answer["probabilities"], abs=1e-4
    )


@pytest.mark.parametrize("recipe", ["frozen", "lora", "full"])
def test_each_recipe_goes_out_to_transformers(recipe, words, w2v):
    start = [f"checkpoint={words / 'encoder'}", f"data={words / 'audio'}", f"recipe={recipe}"]
    length = ["trainer.max_updates=4", "trainer.batch_seconds=20", "optim.lr=0.02"]
    log = w2v("finetune", *start, *length, *QUICK, "run_dir=run")
    assert "3 classes, by subfolder" in log
    assert "w2v classify checkpoint=run" in log
    assert "Running the frozen encoder once" in log or recipe != "frozen"
    assert ("training on 36 utterances" in log) == ("twin" in log) == (recipe == "frozen")
    export = ["export", "checkpoint=run/checkpoints/last.pt", "format=hf", "out=hf"]
    assert "lacks" not in w2v.shown(*export)
    theirs = transformers.AutoModelForAudioClassification.from_pretrained("hf").eval()
    assert list(theirs.config.id2label.values()) == list(WORDS)
    ours = package.load("run/checkpoints/last.pt")
    assert ours.readout.channel_deviation.std() > 0
    is_same = ours.encoder.norm.bias.equal(package.load(words / "encoder").encoder.norm.bias)
    assert is_same == (recipe != "full")
    audio = torch.from_numpy(speech(9000))[None]
    assert_near(ours.layer("logits", audio)[0][:, 0], theirs(audio).logits)


@pytest.mark.parametrize("mixes", [False, True])
@pytest.mark.parametrize(
    "variant", ["xls-r", "hubert", "wavlm", "wavlm-large", "data2vec", "w2v-bert"]
)
def test_transformers_classifiers_come_in_and_go_out(variant, mixes, tmp_path, w2v):
    head = {"id2label": dict(enumerate("cab")), "use_weighted_layer_sum": mixes}
    theirs, extractor = save_variant(variant, tmp_path / "in", "ForSequenceClassification", **head)
    audio = speech(8080)
    inputs = extractor(audio, sampling_rate=16000, return_tensors="pt")
    expected = theirs(**inputs).logits
    ours = package.load("in")
    assert ours.labels == list("cab")
    assert_near(ours.layer("logits", torch.from_numpy(audio)[None])[0][:, 0], expected)
    w2v("export", "checkpoint=in", "format=hf", "out=out")
    assert_near(type(theirs).from_pretrained("out").eval()(**inputs).logits, expected)


def test_a_classifier_keeps_the_labels_that_it_knows_and_crops_long_audio(words, tmp_path, w2v):
    names = {"id2label": {0: "TEN", 1: "SIX"}}
    save_variant("hubert", tmp_path / "in", "ForSequenceClassification", **names)
    settings = ["recipe=frozen", "loader.crop_seconds=0.7", "trainer.batch_seconds=20", *QUICK]
    still = ["trainer.max_updates=4", "optim.lr=1e-6"]
    w2v("finetune", "checkpoint=in", f"data={words / 'list.tsv'}", "run_dir=run", *settings, *still)
    before, after = (package.load(name).readout.as_linear()[1] for name in ("in", "run"))
    assert len(after) == 3
    assert_near(after[1] / after[1].norm(), before[1] / before[1].norm(), 1e-3)


def test_a_head_for_several_labels_at_once_is_refused(tmp_path):
    kind = {"problem_type": "multi_label_classification"}
    save_variant("hubert", tmp_path, "ForSequenceClassification", **kind)
    with pytest.raises(W2VError, match="does not choose one"):
        package.classify(tmp_path, speech(8000))


def test_an_export_names_the_heads_that_it_drops(tmp_path, w2v):
    task = make_task({"name": "best_rq", "codebook_size": 16}, "hubert")
    package.save(task.model, "model.pt")
    stored = Checkpoint.read(tmp_path / "model.pt")
    stored.weights["emotions.weight"] = torch.ones(4, 16)
    with open("headed.pt", "wb") as file:
        stored.write(file)
    assert ": emotions." in w2v.shown("export", "checkpoint=headed.pt", "format=hf", "out=hf")


def test_transcripts_keep_a_corpus_for_recognition(words, tmp_path):
    table = tmp_path / "both.tsv"
    table.write_text(
        f"path\tlabel\ttext\n{words}/audio/ONE/0.wav\ta\t\n{words}/audio/ONE/1.wav\tb\tone\n"
    )
    assert resolve("finetune", {"data": table}).config.task.name == "ctc"


def test_shards_with_only_labels_choose_the_task(words, tmp_path):
    (tmp_path / "label").write_text("ONE")
    with tarfile.open(tmp_path / "words.tar", "w") as tar:
        tar.add(words / "audio" / "ONE" / "0.wav", "a.wav")
        tar.add(tmp_path / "label", "a.cls")
    assert resolve("finetune", {"data": tmp_path / "words.tar"}).config.task.name == "classify"


def test_the_head_learns_from_held_out_audio_and_its_validated_twin_does_not():
    task = make_classifier("hubert", learn_held_out=True)
    task.held_out_ids = frozenset("a")
    example = task.prepare(Utterance("a", "", label="1"), speech(4000), np.random.default_rng(0))
    batch = collate([example])
    loss = task(batch, 1)
    loss.sum.backward()
    assert task.readout.head.output.weight.grad.any()
    assert not any(weight.grad.any() for weight in task.twin.parameters())
    assert not loss.metrics["moments"].any()
    with torch.no_grad():
        (answer,) = task.eval().predict(batch, 1).outputs
    assert_near(answer.logits, task.twin.head.output.bias)  # its weights are still zero
    early = {"update": 1, "macro_f1": 0.9, "loss": 0.1}
    assert task.selection_score(early | {"update": 2, "macro_f1": 0.8}) < task.selection_score(
        early
    )
    assert not make_classifier("hubert", learn_held_out=True, unfreeze_after=5).learns_held_out


def test_added_silence_is_the_same_as_padding_by_hand(tmp_path, w2v):
    task = make_classifier("hubert", silence_ms=100).eval()
    settings = {"name": "classify", "silence_ms": 100}
    model = Classifier(task.model, task.readout, settings, task.vocabulary)
    audio = speech(4000)
    batch = collate([Example(Utterance("", ""), x) for x in (audio, speech(6000))])
    by_hand = collate([Example(Utterance("", ""), np.pad(audio, 1600))])
    pooled = make_classifier("hubert").encode(by_hand, frozen=True)
    assert_near(task.encode(batch, frozen=True)[:1], pooled)
    layers = model.layers(["c", "logits"], batch.waveforms, batch.lengths)
    expected = task.readout.logits(pooled, by_hand.waveforms, by_hand.lengths)
    assert_near(layers["logits"][:1], expected)
    assert_near(layers["c"], task.model(batch.waveforms, batch.lengths).c)
    package.save(model, "model.pt")
    assert "silence_ms=0" in w2v.refuses("export", "checkpoint=model.pt", "format=hf", "out=hf")


def test_a_validation_label_that_training_lacks_is_named(words, tmp_path, w2v):
    write_audio(tmp_path / "dev" / "TEN" / "0.wav", speech(8000))
    assert "'TEN'" in w2v.refuses("finetune", f"data={words / 'audio'}", "valid=dev", *QUICK)


@pytest.mark.parametrize(
    "speakers, classes, held",
    [
        ("aabbcc", "010101", "aa"),  # everybody says each word
        ("aabbccdd", "00001111", "aacc"),  # each speaks one language
        ("aaaabccd", "00000111", "bd"),  # the large speakers stay
        ("aabb", "0011", ""),  # the class is the speaker
        ("aabbc", "01012", ""),  # only one speaker has a class
    ],
)
def test_whole_speakers_are_held_out_only_with_every_class_on_both_sides(speakers, classes, held):
    keys, numbers = np.array([*map(ord, speakers)]), np.array([*map(int, classes)])
    assert "".join(map(chr, keys[_groups_of_every_class(keys, numbers, 0.1)])) == held


def test_a_rare_class_is_not_drowned():
    task = make_classifier("wav2vec")
    task.drawn += torch.tensor([98.0, 0.0])
    rng = np.random.default_rng(0)
    examples = [task.prepare(Utterance("", "", label=x), speech(2000), rng) for x in "0" * 99 + "1"]
    for weight in task.readout.head.parameters():
        torch.nn.init.zeros_(weight)
    task(collate(examples), 1).sum.backward()
    assert task.readout.head.output.bias.grad.abs().max() < 1e-3  # even odds are the optimum


def test_calibration_undoes_overconfidence():
    rng = np.random.default_rng(0)
    logits = rng.normal(size=(4000, 2)).astype(np.float32)
    labels = (logits + rng.gumbel(size=logits.shape)).argmax(1)
    task = make_classifier("wav2vec")
    task.summarise_outputs([_Answer(0, y, 4 * x) for x, y in zip(logits, labels, strict=True)])
    assert float(task.readout.temperature) == pytest.approx(4, rel=0.1)


def test_the_scores_of_always_answering_the_majority():
    scores = class_scores(np.array([6, 3, 1]), np.array([10, 0, 0]), np.array([6, 0, 0]))
    assert scores["accuracy"] == scores["majority_accuracy"] == 0.6
    assert scores["macro_f1"] == pytest.approx(scores["majority_macro_f1"]) == 0.25
    assert scores["balanced_error"] == pytest.approx(scores["balanced_error_chance"])


def test_the_plug_in_of_the_manual_learns_and_exports(words, tmp_path, w2v):
    page = (REPO / "docs" / "classification.md").read_text()
    (tmp_path / "regression.py").write_text(re.findall(r"(?s)```python\n(.*?)```", page)[0])
    table = (words / "list.tsv").read_text().replace("audio/", f"{words}/audio/")
    (tmp_path / "letters.tsv").write_text(
        re.sub(r"\t([A-Z]+)\t", lambda m: f"\t{len(m[1])}\t", table)
    )
    settings = ["plugins=[regression.py]", "task=regression", f"checkpoint={words / 'encoder'}"]
    with mock.patch.dict(TASKS):
        w2v(
            "finetune",
            *settings,
            "data=letters.tsv",
            "run_dir=run",
            "trainer.max_updates=12",
            "optim.warmup_updates=0",
            *QUICK,
        )
        first, *_, last = rows_of(tmp_path / "run")
        assert last["valid_loss"] < first["valid_loss"] / 4
        assert package.load("run").layer("logits", torch.zeros(1, 8000))[0].shape[2] == 1
        assert "format=onnx" in w2v.refuses("export", "checkpoint=run", "format=hf", "out=hf")
