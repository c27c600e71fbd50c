"""data2vec 2.0 against what fairseq computed, and its checkpoints in the commands."""

import numpy as np
import pytest
import torch

import w2v as package
from tests.helpers import FINETUNE, assert_near, checkpoint_of, rows_of, shared
from w2v.checkpoints import open_checkpoint
from w2v.checkpoints.convert.fairseq import FairseqFile
from w2v.checkpoints.convert.fairseq_data2vec2 import Data2Vec2Reader
from w2v.data.batch import Example, collate
from w2v.data.utterance import Utterance
from w2v.errors import W2VError
from w2v.models.data2vec2 import alibi_slopes
from w2v.tasks import task_config
from w2v.tasks.data2vec2 import Data2Vec2Task
from w2v.training.step import to_host
from w2v.utils.settings import set_nested

AUDIO = "modality_encoders.AUDIO."


@pytest.fixture(scope="module")
def expected():
    arrays = np.load(shared("reference/data2vec2/expected.npz"))
    return {name: torch.from_numpy(array) for name, array in arrays.items()}


@pytest.fixture
def original():
    return shared("reference/data2vec2/model.pt")


@pytest.fixture
def contents(original):
    return torch.load(original, weights_only=True)


def saved(contents, tmp_path):
    torch.save(contents, tmp_path / "edited.pt")
    return tmp_path / "edited.pt"


def with_prenet(contents):
    """The same model, with its first block stored as Large stores its first eight."""

    def moved(key):
        if not key.startswith("blocks."):
            return key
        _, number, rest = key.split(".", 2)
        return (
            f"blocks.{int(number) - 1}.{rest}" if int(number) else f"{AUDIO}context_encoder.{key}"
        )

    contents["model"] = {moved(key): value for key, value in contents["model"].items()}
    contents["model"]["_ema"] = {moved(key): x for key, x in contents["model"]["_ema"].items()}
    contents["cfg"]["model"]["depth"] = 2
    contents["cfg"]["model"]["modalities"]["audio"]["prenet_depth"] = 1
    return contents


def task_from(path):
    start = open_checkpoint(path).load()
    task = Data2Vec2Task(task_config(start.task), start.model)
    assert sorted(start.give_heads_to(task)) == ["decoder", "teacher"]
    return task.train()


def recorded_batch(expected):
    masks = expected["mask"].unflatten(0, (2, 8))  # [B, M, T]
    noise = torch.zeros(*masks.shape, 48)
    noise[masks] = expected["decoder_noise"].flatten(0, 1)
    extras = [
        {"mask": masks[row].T.numpy(), "noise": noise[row].transpose(0, 1).numpy()}
        for row in range(2)
    ]
    clips = zip(expected["audio"].numpy(), extras, strict=True)
    return collate([Example(Utterance("u", ""), audio, drawn) for audio, drawn in clips])


def under_fairseqs_keys(tensors, original):
    reader = Data2Vec2Reader(FairseqFile(original))
    theirs = {reader.key_of(name.removeprefix("model.")): x for name, x in tensors.items()}
    for key in [key for key in theirs if ".query." in key]:
        parts = [theirs.pop(key.replace("query", part)) for part in ("query", "key", "value")]
        theirs[key.replace("query", "qkv")] = torch.cat(parts)
    theirs[f"{AUDIO}alibi_scale"] = theirs[f"{AUDIO}alibi_scale"][None, None]
    return theirs


@pytest.fixture(params=["base", "prenet"])
def checkpoint(request, original, contents, tmp_path):
    return original if request.param == "base" else saved(with_prenet(contents), tmp_path)


def test_every_layer_equals_fairseqs(checkpoint, expected):
    model = package.load(checkpoint)
    layers = model.layers([*model.layer_names(), *model.feed_forward_layers()], expected["audio"])
    assert_near(layers["z"], expected["projected"])
    assert_near(layers["c"], expected["features"])
    for number in range(3):
        assert_near(layers[f"block.{number}"], expected["block_outputs"][number])
        assert_near(layers[f"feed_forward.{number}"], expected["ffn_outputs"][number])


def test_targets_loss_gradients_and_the_teachers_step_equal_fairseqs(
    checkpoint, original, expected
):
    task = task_from(checkpoint)
    batch = recorded_batch(expected)
    front = task.model(batch.waveforms, batch.lengths, layers=["z"])
    assert_near(task.targets(batch, front, 1), expected["targets"])
    assert_near(task.predictions(batch, front, 1)[0], expected["predictions"].flatten(0, 1))

    loss = task(batch, 1)
    assert_near(loss.sum, expected["loss"])
    assert loss.count == expected["sample_size"]
    summary = task.summarise(to_host(loss.totals()))
    assert_near(summary["target_deviation"], expected["target_var"])
    assert_near(summary["prediction_deviation"], expected["pred_var"])

    loss.sum.backward()
    gradients = {name: x.grad for name, x in task.named_parameters() if x.requires_grad}
    gradients = under_fairseqs_keys(gradients, original)
    assert {f"grad/{key}" for key in gradients} == {k for k in expected if k.startswith("grad/")}
    for key, gradient in gradients.items():
        assert_near(gradient, expected[f"grad/{key}"])

    # The step is a thousandth of the way, so it is the step that is compared, and not its end.
    before = under_fairseqs_keys(task.teacher.model.state_dict(), original)
    before = {key: weight.clone() for key, weight in before.items()}
    task.last_update = 400_000
    update = int(expected["ema_update"])
    assert task.config.teacher.decay_at(update / 400_000) == pytest.approx(
        float(expected["ema_decay"]), abs=1e-7
    )
    task.after_update(update)
    after = under_fairseqs_keys(task.teacher.model.state_dict(), original)
    for key in (key.removeprefix("ema/") for key in expected if key.startswith("ema/")):
        assert_near(after[key], expected[f"ema/{key}"], 1e-6)
        assert_near(after[key] - before[key], expected[f"ema/{key}"] - before[key], 2e-2)


def test_the_slopes_of_base_and_large():
    base = [*(2.0**-n for n in range(1, 9)), *(2 ** -(n + 0.5) for n in range(4))]
    assert alibi_slopes(12) == pytest.approx(base)
    assert alibi_slopes(16) == pytest.approx([2 ** (-head / 2) for head in range(1, 17)])


def test_the_norms_epsilon_is_the_files(contents, tmp_path):
    contents["cfg"]["model"]["norm_eps"] = 1e-6
    model = package.load(saved(contents, tmp_path))
    assert {model.norm.eps, *(norm.eps for block in model.blocks for norm in block.norms)} == {1e-6}
    assert model.input_norm.eps == 1e-5


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("layer_norm_first", True),
        ("supported_modality", "IMAGE"),
        ("modalities.audio.num_extra_tokens", 1),
        ("modalities.audio.num_alibi_heads", 4),
        ("modalities.audio.learned_alibi_scale_per_layer", True),
    ],
)
def test_a_switch_that_changes_the_features_is_refused_by_name(option, value, contents, tmp_path):
    set_nested(contents["cfg"]["model"], option, value)
    with pytest.raises(W2VError, match=f"{option.rpartition('.')[2]}={value}"):
        package.load(saved(contents, tmp_path))


def test_a_switch_of_training_refuses_only_to_train_on(contents, expected, tmp_path):
    contents["cfg"]["model"]["loss_beta"] = 2.0
    path = saved(contents, tmp_path)
    assert_near(package.load(path)(expected["audio"]).c, expected["features"])
    with pytest.raises(W2VError, match=r"loss_beta=2\.0.*task=best_rq_spans"):
        task_from(path)


def test_a_fine_tuned_checkpoint_gives_its_recogniser(contents, expected, tmp_path):
    encoder = {
        key: x for key, x in contents["model"].items() if key != "_ema" and "decoder" not in key
    }
    head = {"w2v_encoder.proj.weight": torch.randn(6, 48), "w2v_encoder.proj.bias": torch.randn(6)}
    contents["model"] = {f"w2v_encoder.w2v_model.{key}": x for key, x in encoder.items()} | head
    model = {"_name": "wav2vec_ctc", "w2v_args": contents["cfg"]}
    contents["cfg"] = {"model": model, "task": {"normalize": True, "labels": "ltr"}}
    (tmp_path / "dict.ltr.txt").write_text("| 1\nA 1\n")
    logits, _ = package.load(saved(contents, tmp_path)).layer("logits", expected["audio"])
    wanted = torch.nn.functional.linear(expected["features"], *head.values())
    assert_near(logits.log_softmax(2), wanted.log_softmax(2))


def test_pre_training_goes_on_with_the_files_teacher(w2v, original, corpus, tmp_path):
    short = "trainer.max_updates=2", "trainer.batch_seconds=2", "trainer.device=cpu"
    log = w2v("train", f"init_from={original}", f"data={corpus}", "run_dir=run", *short)
    assert "teacher, decoder" in log and "random" not in log and "not used" not in log
    stored = checkpoint_of(tmp_path / "run")
    assert stored["config"]["task"]["decoder_width"] == 32
    name = "teacher.model.blocks.0.attention.out.weight"
    assert_near(stored["weights"][name], task_from(original).state_dict()[name], 1e-2)
    assert 0 < rows_of(tmp_path / "run")[-1]["loss"] < 100


def test_it_fine_tunes_and_says_which_exports_it_has(w2v, original, spoken, tmp_path):
    short = "trainer.max_updates=2", "task.unfreeze_after=0", *FINETUNE[1:]
    w2v(
        "finetune", f"checkpoint={original}", f"data={spoken}", "recipe=full", "run_dir=run", *short
    )
    trained = checkpoint_of(tmp_path / "run")["weights"]["model.alibi_scale"]
    assert not torch.equal(trained, package.load(original).alibi_scale)
    for target in (["format=hf", "out=folder"], ["format=fairseq", "out=file.pt"]):
        assert "format=onnx" in w2v.refuses("export", f"checkpoint={original}", *target)
