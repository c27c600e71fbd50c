"""Records what a release stores and accepts, for test_released.py to hold later code to.

Run it with that release installed, or first on PYTHONPATH:

    python tests/released/pin.py tests/released/vN

N is the version of its checkpoints. Add what each release newly stores; git has the earlier forms.

Everything is made from generated audio, under ROOT, whose name the tests replace in their copies.
"""

import contextlib
import io
import json
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import soundfile as sf
import torch
import yaml

import w2v
from w2v.checkpoints.convert.onnx import _description
from w2v.cli.fairseq_flags import parser
from w2v.cli.main import COMMANDS, main
from w2v.data.demo import speak
from w2v.inference.tuning import Rates
from w2v.recipes import self_training
from w2v.training.saving import Saver

ROOT = Path("/tmp/w2v-release")
LAST = "checkpoints/last.pt"
STORED, RESUMED = 3, 6  # updates
SENTENCES = ["ONE", "SIX", "TWO", "ONE SIX", "SIX TWO", "TWO ONE", "ONE", "SIX", "TWO"]

_RECIPE = f"""data=audio/list.tsv trainer.device=cpu trainer.batch_seconds=1.5 trainer.log_every=1
    optim.warmup_updates=1 optim.warmup_init_lr=0.002 optim.lr=0.01 optim.decay_updates={RESUMED}"""
_CONVS = "model.conv_feature_layers=[[4,10,5],[4,8,4],[4,4,2],[4,4,2],[8,4,2]]"
_WAV2VEC = f"{_CONVS} model.conv_aggregator_layers=[[8,2,1]] model.prediction_steps=3"
_BLOCKS = """model.width=8 model.layers=1 model.heads=2 model.feed_forward=8 model.final_dim=4
    model.vq_type=gumbel model.vq_vars=4 model.vq_dim=4"""
_HEAD = "task.head.layers=[[8,3],[8,3]]"
RUNS = {
    "wav2vec": f"train loader.crop_seconds=0.4 {_WAV2VEC} model.project_features=new",
    "quantised": f"""train loader.crop_seconds=0.4 {_WAV2VEC} model.vq_type=gumbel model.vq_vars=4
        model.vq_temp=[2,0.1,0.6]""",
    "conformer": f"""train model=conformer_tiny loader.crop_seconds=0.4 {_BLOCKS} model.bins=16
        model.kernel=3 model.subsampling_channels=2""",
    "wav2vec2": f"""train model=wav2vec2_tiny loader.crop_seconds=0.4 {_BLOCKS} {_CONVS}
        model.position_kernel=4 model.position_groups=2""",
    "ctc": f"finetune checkpoint=runs/wav2vec2 {_HEAD} task.unfreeze_after=2",
    "lfmmi": f"""finetune task=lfmmi checkpoint=runs/wav2vec {_HEAD} task.head.bottleneck=4
        optim.name=sgd""",
    "frozen": f"finetune checkpoint=runs/wav2vec {_HEAD} task.layer=c trainer.precision=fp32",
}
UNFINISHED = "frozen"  # as after a kill, so that its encoder is still in a file of its own
RUNS = {name: f"{arguments} {_RECIPE}" for name, arguments in RUNS.items()}
# These leave their batch, regularisers and objective to defaults, which may change.
_DEFAULTS = f"""data=audio/list.tsv trainer.device=cpu trainer.log_every=1 loader.crop_seconds=0.6
    optim.warmup_updates=1 optim.decay_updates={RESUMED}"""
_POSITIONS = f"{_CONVS} model.position_kernel=4 model.position_groups=2"
RUNS |= {
    "hubert_base": f"""train model=hubert_base units=units task.final_dim=4 {_BLOCKS} {_POSITIONS}
        model.vq_type=none {_DEFAULTS}""",
    "dinosr": f"""train model=dinosr_small model.width=8 model.layers=1 model.feed_forward=8
        task.codebook_size=4 task.target_blocks=1 task.teacher_blocks=1 {_DEFAULTS}""",
    "data2vec2": f"""train model=data2vec2_base {_BLOCKS} {_POSITIONS} model.vq_type=none
        task.target_blocks=1 task.decoder_width=4 task.decoder_groups=2 {_DEFAULTS}""",
    "classify": f"""finetune task=classify checkpoint=runs/wav2vec {_DEFAULTS} data=audio/labels.tsv
        valid=audio/labels.tsv allow_overlap=true task.layer=c trainer.precision=fp32""",
}
RECOGNISERS = ("ctc", "lfmmi", "frozen")
FEATURES = {"npy": "wav2vec", "h5": "conformer", "kaldi": "wav2vec2"}  # each format's encoder


def command(*arguments):
    sys.argv, printed = ["w2v", *arguments], io.StringIO()
    with contextlib.redirect_stdout(printed):
        main()
    return printed.getvalue()


def write_audio():
    Path("audio").mkdir()
    rows = []
    for number, sentence in enumerate(SENTENCES):
        audio = speak(sentence.split(), number % 8, np.random.default_rng(number))
        sf.write(f"audio/s{number}.flac", audio, 16000)
        rows.append(f"s{number}.flac\t{sentence}\n")
    Path("audio/list.tsv").write_text("path\ttext\n" + "".join(rows))
    Path("audio/half.tsv").write_text("path\ttext\n" + "".join(rows[:4]))
    Path("audio/labels.tsv").write_text("path\tlabel\n" + "".join(rows[:3] + rows[6:]))


@torch.no_grad()
def outputs(run):
    audio = torch.from_numpy(sf.read("audio/s0.flac", dtype="float32")[0][:4000])
    model = w2v.load(run)
    return {name: model.layer(name, audio[None])[0][0] for name in model.layer_names()}


def pin_run(name, arguments):
    """The run after STORED updates, and what the release makes of it when it goes on."""
    with pytest.MonkeyPatch.context() as patch:
        if name == UNFINISHED:
            patch.setattr(Saver, "save_last", lambda *given: Saver.save(*given[:3], wait=True))
        command(*arguments, f"run_dir=runs/{name}", f"trainer.max_updates={STORED}")
    resumed = shutil.copytree(f"runs/{name}", Path("resumed", name))
    # Twice, as the test does, because a teacher's decay follows the end.
    for last in (STORED + 1, RESUMED):
        command(*arguments, f"run_dir={resumed}", f"trainer.max_updates={last}")
    rows = [json.loads(line) for line in (resumed / "metrics.jsonl").read_text().splitlines()]
    expected = {f"stored/{layer}": x for layer, x in outputs(f"runs/{name}").items()}
    expected |= {f"resumed/{layer}": x for layer, x in outputs(resumed / LAST).items()}
    losses = [row["loss"] for row in rows if row["update"]]
    np.savez_compressed(f"expected/{name}.npz", losses=losses, **expected)


def pin_self_training():
    """Three updates make no better recogniser, so the verdict is given."""
    verdicts = iter([Rates(50, 50), Rates(40, 40)])
    arguments = f"""{RUNS["frozen"]} data=audio/half.tsv unlabelled=audio/list.tsv min_confidence=0
        trainer.max_updates={STORED} run_dir=runs/self-trained""".split()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(self_training, "_rates", lambda _: [next(verdicts)])
        command(*arguments)
    expected = {f"stored/{layer}": x for layer, x in outputs("runs/self-trained").items()}
    np.savez_compressed("expected/self-trained.npz", **expected)
    return arguments


def surface():
    """Each command's settings with their defaults, also under each option of each group."""
    configs = Path(w2v.__file__).parents[1] / "configs"
    groups = {"train": "model task loader optim trainer experiment", "finetune": "task head"}
    lines = [name for name in COMMANDS if name != "fairseq-train"] + ["check task=ctc"]
    for name, own in groups.items():
        for group in own.split():
            options = sorted(path.stem for path in (configs / group).glob("*.yaml"))
            if group == "task":
                downstream = ("classify", "ctc", "lfmmi")
                options = [o for o in options if (o in downstream) == (name == "finetune")]
            lines += [f"{name} {group}={option}" for option in options]
    return {
        "settings": {
            line: yaml.safe_load(command(*line.split(), "--cfg", "job")) for line in lines
        },
        "fairseq flags": sorted(flag for a in parser()._actions for flag in a.option_strings),
        "python": w2v.__all__,
    }


def pin(out):
    ROOT.mkdir()
    os.chdir(ROOT)
    os.environ["W2V_CACHE"] = str(ROOT / "cache")
    torch.set_num_threads(1)
    write_audio()
    Path("expected").mkdir()
    command("units", "data=audio/list.tsv", "out=units", "clusters=4")
    command("prepare", "data=audio/list.tsv", "out=prepared")
    commands = {name: arguments.split() for name, arguments in RUNS.items()}
    for name, arguments in commands.items():
        pin_run(name, arguments)
    for files, run in FEATURES.items():
        inputs = f"checkpoint=runs/{run}", "data=audio/half.tsv", "device=cpu"
        command("extract", *inputs, f"out=features/{files}", f"format={files}")
    command("export", "checkpoint=runs/ctc", "format=onnx", "out=ctc.onnx")
    words = {name: w2v.transcribe(f"runs/{name}", "audio/list.tsv") for name in RECOGNISERS}
    with_heads = {name: w2v.load(f"runs/{name}") for name in (*RECOGNISERS, "classify")}
    record = {
        "root": str(ROOT),
        "commands": commands,
        "self-training": pin_self_training(),
        "features": FEATURES,
        "transcripts": {name: [t.text for t in found] for name, found in words.items()},
        "labels": w2v.classify("runs/classify", "audio/half.tsv"),
        "onnx": {name: _description(model, "logits") for name, model in with_heads.items()},
    }
    Path("expected/record.json").write_text(json.dumps(record, indent=1) + "\n")
    Path("expected/surface.json").write_text(json.dumps(surface()) + "\n")

    # These name the machine that wrote them.
    for path in Path().rglob("*.lock"):
        path.unlink()
    for path in Path("runs").rglob("tensorboard/*"):
        path.rename(path.with_name("events.out.tfevents.0.release"))
    exported = onnx.load("ctc.onnx")
    for node in exported.graph.node:
        node.ClearField("metadata_props")  # stack traces
    onnx.save(exported, "ctc.onnx")
    shutil.copytree(ROOT, out, ignore=shutil.ignore_patterns("cache", "resumed"))
    shutil.rmtree(ROOT)


if __name__ == "__main__":
    pin(Path(sys.argv[1]).absolute())
