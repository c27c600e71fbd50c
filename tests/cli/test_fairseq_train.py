import shlex
import shutil

import pytest

from tests.helpers import checkpoint_of
from w2v.cli.fairseq_flags import parser, translate

ENCODER = [(512, 10, 5), (512, 8, 4), *[(512, 4, 2)] * 3, (512, 1, 1), (512, 1, 1)]
PUBLISHED = shlex.split(f"""
    manifest --save-dir OUT --num-workers 6 --fp16 --max-update 400000 --save-interval 1
    --no-epoch-checkpoints --arch wav2vec --task audio_pretraining --lr 1e-06 --min-lr 1e-09
    --optimizer adam --max-lr 0.005 --lr-scheduler cosine --conv-feature-layers "{ENCODER}"
    --conv-aggregator-layers "{[(512, kernel, 1) for kernel in range(2, 14)]}"
    --skip-connections-agg --residual-scale 0.5 --log-compression --warmup-updates 500
    --warmup-init-lr 1e-07 --criterion binary_cross_entropy --num-negatives 10
    --max-sample-size 150000 --max-tokens 1500000 --skip-invalid-size-inputs-valid-test
""")
NEWER = "manifest --max-update 9 --max-tokens 16000 --lr-scheduler cosine --lr 0.005 --min-lr 1e-6"


def translated(arguments, gpus=0):
    overrides, notes = translate(vars(parser().parse_intermixed_args(arguments)), gpus)
    return dict(override.split("=", 1) for override in overrides), " ".join(notes)


def test_the_published_command_trains_the_published_recipe(w2v, corpus, tmp_path):
    (tmp_path / "manifest").mkdir()
    for name, number in (("train", 2), ("valid", 1)):
        (tmp_path / "manifest" / f"{name}.tsv").write_text(f"{corpus}\nu0{number}.wav\t7000\n")
    out = w2v("fairseq-train", *PUBLISHED, "--cpu", "trainer.max_updates=2")
    assert "w2v train model=wav2vec_large" in out
    assert "--fp16: there is no GPU" in out
    checkpoint = checkpoint_of(tmp_path / "OUT")
    shutil.rmtree(tmp_path / "OUT")  # 400 MB
    optim, model = checkpoint["config"]["optim"], checkpoint["config"]["model"]
    assert checkpoint["optimizer"]["steps"] == 2
    assert (optim["lr"], optim["min_lr"], optim["warmup_updates"]) == (0.005, 1e-6, 500)
    assert (model["skip_connections_agg"], model["log_compression"]) == (True, True)
    assert checkpoint["config"]["trainer"]["batch_seconds"] == 93.75


def test_the_newer_generation_swaps_the_rates_and_inverts_two_switches():
    settings, _ = translated([*NEWER.split(), "--log-compression"])
    assert (settings["optim.lr"], settings["optim.min_lr"]) == ("0.005", "1e-06")
    assert (settings["model.log_compression"], settings["model.skip_connections_agg"]) == (
        "false",
        "true",
    )
    assert settings["model.conv_feature_layers"].count("[512,1,1]") == 3


def test_max_tokens_is_per_gpu():
    settings, _ = translated([*PUBLISHED, "--update-freq", "2"], gpus=8)
    assert (settings["trainer.batch_seconds"], settings["trainer.devices"]) == ("1500.0", "8")
    assert settings["trainer.precision"] == "fp16"


def test_no_flag_is_ignored_silently():
    baseline = translated(NEWER.split())
    # These have one supported value, which is also the default; the next test refuses the others.
    fixed = {"arch", "task", "criterion", "optimizer", "sample_rate", "help", "dry_run", "cpu"}
    values = {
        "lr_scheduler": "fixed",
        "conv_feature_layers": "[(1,1,1)]",
        "conv_aggregator_layers": "[(1,1,1)]",
    }
    for action in parser()._actions:
        if action.option_strings and action.dest not in fixed:
            flag = action.option_strings[0]
            value = [] if action.nargs == 0 else [values.get(action.dest, "3")]
            assert translated([*NEWER.split(), flag, *value]) != baseline, flag


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--num-negative 3", "Did you mean --num-negatives?"),
        ("--arch wav2vec2", "--arch wav2vec2 is not supported"),
        ("--optimizer sgd", "--optimizer sgd is not supported"),
        ("--sample-rate 8000", "--sample-rate 8000 is not supported"),
        ("--conv-feature-layers exit()", "not a list of layers"),
        ("--lr fast", "--lr"),
    ],
)
def test_what_cannot_be_honoured_is_refused(flags, message, w2v):
    assert message in w2v.refuses("fairseq-train", *NEWER.split(), *flags.split())
