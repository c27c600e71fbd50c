"""Audio, tiny models and ways to run commands, shared by all tests."""

import functools
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import soundfile as sf
import torch

from tests import fork_server
from w2v.checkpoints.pretrained import Pretrained
from w2v.data.batch import collate
from w2v.data.demo import speak
from w2v.data.utterance import Utterance
from w2v.models import model_config
from w2v.tasks import build_task, task_config

REPO = Path(__file__).resolve().parents[1]
SHARED = Path(os.environ.get("W2V_SHARED", REPO.parent / "shared"))
READ_AT_START_UP = ("PYTHON", "LANG", "LC_", "OMP_", "GOMP_", "TORCH", "PYTORCH", "CUDA_")
WORDS = ["ZERO", "ONE", "TWO", "THREE", "FOUR", "FIVE", "SIX", "SEVEN", "EIGHT", "NINE"]
TEXT = "TOO ON"
# The published geometry, narrow enough for a step in a few milliseconds.
ENCODER = [[8, 10, 5], [8, 8, 4], [8, 4, 2], [8, 4, 2], [16, 4, 2]]
AGGREGATOR = [[16, 2, 1], [16, 3, 1]]
MICRO = [
    "model=wav2vec_tiny",
    f"model.conv_feature_layers={ENCODER}",
    f"model.conv_aggregator_layers={AGGREGATOR}",
    "loader.crop_seconds=0.5",
    "optim.warmup_updates=4",
    "trainer.batch_seconds=2",
    "trainer.log_every=1",
    "trainer.device=cpu",
]

_BLOCKS = {"width": 16, "layers": 2, "heads": 2, "final_dim": 8, "vq_vars": 6, "vq_dim": 8}
_BLOCKS |= {"dropout": 0.0, "dropout_attention": 0.0}
SMALLEST = {
    "wav2vec": {"conv_feature_layers": ENCODER, "conv_aggregator_layers": AGGREGATOR},
    "conformer": _BLOCKS | {"kernel": 5, "subsampling_channels": 4},
    "wav2vec2": _BLOCKS
    | {
        "conv_feature_layers": [[8, 10, 5], *[[8, 3, 2]] * 4, [8, 2, 2], [12, 2, 2]],
        "position_kernel": 6,
        "position_groups": 2,
        "dropout_inputs": 0.0,
    },
    "w2v_bert": _BLOCKS | {"kernel": 5, "dropout_conv": 0.0},
    "convnet": {"width": 16, "layers": 2, "kernel": 3},
    "log_mel": {},
}
SMALLEST |= dict.fromkeys(["hubert", "wavlm", "data2vec", "data2vec2"], SMALLEST["wav2vec2"])
FINETUNE = [
    "task.head.layers=[[32,5],[32,3]]",
    "optim.warmup_updates=4",
    "trainer.batch_seconds=2",
    "trainer.log_every=1",
    "trainer.device=cpu",
]


def smallest(model):
    """The arguments for a ConvNet, Conformer or wav2vec 2.0 that steps in milliseconds."""
    preset = "best_rq_small" if model == "convnet" else f"{model}_tiny"
    sizes = [f"model.{key}={value}" for key, value in SMALLEST[model].items()]
    return [f"model={preset}", "model.feed_forward=32", *sizes, *MICRO[4:]]


def need(present, reason):
    """Skip without an outside resource; CI, which has them all, fails instead."""
    if not present:
        (pytest.fail if os.environ.get("W2V_NO_SKIPS") else pytest.skip)(reason)


def shared(relative):
    need((SHARED / relative).exists(), f"needs real data in {SHARED / relative}; set W2V_SHARED")
    return SHARED / relative


def speech(samples, seed=0):
    return _spoken_numbers(2 + samples // 4000, seed)[2000 : 2000 + samples].copy()


@functools.lru_cache(maxsize=64)
def _spoken_numbers(count, seed):
    rng = np.random.default_rng(seed)
    return speak(list(rng.choice(WORDS, size=count)), seed % 8, rng)


def write_audio(path, audio, rate=16000, subtype=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    sf.write(path, audio, rate, subtype)
    return path


def write_corpus(folder, lengths):
    for number, samples in enumerate(lengths):
        write_audio(folder / f"u{number:02d}.wav", speech(samples, number))
    return folder


def write_spoken(folder, sentences):
    """Generated speech, and the table that lists it with its text."""
    rows = ["path\ttext\n"]
    for number, sentence in enumerate(sentences):
        audio = speak(sentence.split(), number % 8, np.random.default_rng(number))
        write_audio(folder / f"s{number:02d}.wav", audio)
        rows.append(f"s{number:02d}.wav\t{sentence}\n")
    (folder / "list.tsv").write_text("".join(rows))
    return folder / "list.tsv"


def make_task(task=None, name="wav2vec", **model):
    """`task` holds the task's settings, and the rest are the model's."""
    torch.manual_seed(0)
    model = model_config({"name": name} | SMALLEST[name] | model)
    built = build_task(task_config({"name": "wav2vec"} | (task or {})), model)
    built.set_vocabulary(
        built.build_vocabulary([Utterance("a", "", TEXT), Utterance("b", "", "ONE TWO")])
    )
    with torch.no_grad():  # fresh norms are the identity, which would hide mistakes
        for name, parameter in built.named_parameters():
            if "norm" in name or name.endswith("_bias"):
                parameter += 0.2 * torch.randn_like(parameter)
    return built


def pretrained(task, **settings):
    return Pretrained(task.model, settings, task.state_dict())


def examples_for(task, lengths):
    return [
        task.prepare(Utterance(f"u{i}", f"u{i}.wav", TEXT), speech(n, i), np.random.default_rng(i))
        for i, n in enumerate(lengths)
    ]


def batch_for(task, lengths):
    return collate(examples_for(task, lengths))


def gradients(task, loss):
    return torch.autograd.grad(
        loss, [p for p in task.parameters() if p.requires_grad], materialize_grads=True
    )


def assert_near(actual, expected, relative=1e-4):
    """Within a share of the expected array's largest value."""
    actual, expected = (torch.as_tensor(x).detach().double().cpu() for x in (actual, expected))
    assert actual.shape == expected.shape
    if expected.numel():
        assert (actual - expected).abs().max() <= relative * expected.abs().max() + 1e-9


def start(*arguments, program=None, last=(), env=None, forked=None, **options):
    """Start `python -m w2v`, or `python PROGRAM`, in a real process.

    A forked process starts at once, but has already imported torch and w2v, and so have the Python
    processes that it starts. By default the command is forked, unless `env` sets a variable that
    is read at start-up, and a `program` gets a new interpreter.
    """
    env = env or {}
    if forked is None:
        forked = not program and not any(name.startswith(READ_AT_START_UP) for name in env)
    popen = fork_server.Popen if forked and fork_server.IS_SUPPORTED else subprocess.Popen
    return popen(
        [sys.executable, *(program or ["-m", "w2v"]), *map(str, arguments), *last],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        env=os.environ | env,
        **options,
    )


def descendants(process):
    family = psutil.Process(process.pid).children(recursive=True)
    return [member for member in family if member.name() != fork_server.PROCESS_NAME]


def finish(process, timeout=300):
    try:
        out, err = process.communicate(timeout=timeout)
    finally:
        process.kill()
    return subprocess.CompletedProcess(process.args, process.returncode, out, err)


def run(*arguments, status=0, **options):
    """A command in a process of its own."""
    done = finish(start(*arguments, **options))
    assert done.returncode == status, done.stdout + done.stderr
    return done


def wait_until(condition, process=None, seconds=180):
    deadline = time.monotonic() + seconds
    while not condition():
        assert not process or process.poll() is None, process.communicate()
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.01)


def assert_all_gone(processes):
    def alive(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    wait_until(lambda: not any(map(alive, processes)), seconds=20)


def rows_of(run_dir):
    path = run_dir / "metrics.jsonl"
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def checkpoint_of(run_dir, name="last.pt"):
    return torch.load(run_dir / "checkpoints" / name, weights_only=True)


def assert_same_run(actual, expected, relative=0.0):
    """The same weights, and the same logged losses without a gap or a duplicate."""
    ours, theirs = checkpoint_of(actual)["weights"], checkpoint_of(expected)["weights"]
    for name in theirs:
        assert_near(ours[name], theirs[name], relative)
        assert relative or torch.equal(ours[name], theirs[name])
    ours, theirs = rows_of(actual), rows_of(expected)
    assert [row["update"] for row in ours] == [row["update"] for row in theirs]
    losses = [row["loss"] and pytest.approx(row["loss"], rel=relative, abs=0) for row in theirs]
    assert [row["loss"] for row in ours] == losses


def kaldi_matrices(path):
    """(key, matrix) from a .scp or an .ark, as Kaldi's own code reads them."""
    import kaldi_native_io  # only here, so that the `cuda` tests run without it

    with kaldi_native_io.SequentialFloatMatrixReader(f"{Path(path).suffix[1:]}:{path}") as reader:
        return [(key, matrix.copy()) for key, matrix in reader]
