"""A whole update of each full-size recipe on one CPU thread, against the peer's.

Both tools train through their own command lines and take turns: one is suspended while the other
makes an update. So they meet the same drift in the machine's speed, and each starts only once.
"""

import contextlib
import math
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator

import numpy as np
import psutil

from scripts.benchmark.against_peer import Row
from scripts.benchmark.bench import Bench
from scripts.benchmark.commands import LABEL_RATE, W2V, Job, logged_update
from w2v.utils.settings import SAMPLE_RATE

PRESETS = ("wav2vec_large", "wav2vec2_base", "hubert_base")
_CROPS = 2
_CLOCKS = ("CPU", "user-mode CPU", "wall")  # user mode leaves out page faults, which vary by host
_UNITS = 500  # as in HuBERT's second round

# Over a few updates, LayerDrop's luck would decide the ratio. These launchers replace its draw,
# so that either tool skips the same blocks in every update.
_FAIRSEQ_SKIPPING = """
import itertools, runpy, sys
from unittest import mock
from fairseq.models.wav2vec import wav2vec2
draws = itertools.cycle([float(block not in {skipped}) for block in range({blocks})])
mock.patch.object(wav2vec2, "np", **{{"random.random": draws.__next__}}).start()
runpy.run_module(sys.argv.pop(1), run_name="__main__", alter_sys=True)
"""
# w2v's command sets torch's environment before it imports torch, so the launcher must do so too.
_W2V_SKIPPING = """
import os, runpy, sys
from unittest import mock
from w2v.utils.process import tuned_environment
os.environ.update(tuned_environment())
mock.patch("w2v.tasks.masks.skipped_blocks", return_value={skipped}).start()
runpy.run_module(sys.argv.pop(1), run_name="__main__", alter_sys=True)
"""


def updates(bench: Bench) -> Iterator[Row]:
    """The mean of one update a round, after one that warms up. The ratio is of the speeds."""
    if bench.device != "cpu":
        return
    for preset in PRESETS:
        job = bench.job(preset, updates=1 + bench.rounds, crops=_CROPS)
        if job.recipe["task"]["name"] == "hubert":
            job.settings = [f"units={_make_up_units(job)}"]
        with contextlib.ExitStack() as stack:
            runs = [stack.enter_context(_training(job, tool)) for tool in bench.tools]
            rounds = [[next(run) for run in runs] for _ in range(job.updates)]
        peer, ours = np.mean(rounds[1:], axis=0)
        for clock, theirs, spent in zip(_CLOCKS, peer, ours, strict=True):
            work = f"`{preset}`, {clock} seconds an update of {job.batch_seconds:g} s of audio"
            yield work, f"{theirs:.2f}", f"{spent:.2f}", f"{theirs / spent:.2f} times as fast"


def _make_up_units(job: Job) -> str:
    """Random labels, which cost as much as real ones, in both tools' formats."""
    rng = np.random.default_rng(0)
    folder = job.manifest
    for split in ("train", "valid"):
        with open(folder / f"{split}.km", "w") as labels:
            for row in (folder / f"{split}.tsv").read_text().splitlines()[1:]:
                frames = int(row.rpartition("\t")[2]) * LABEL_RATE // SAMPLE_RATE
                print(*rng.integers(_UNITS, size=frames), file=labels)
    (folder / "dict.km.txt").write_text("".join(f"{unit} 1\n" for unit in range(_UNITS)))
    data = f"data=[{folder}/train.tsv,{folder}/valid.tsv]"
    km = f"km=[{folder}/train.km,{folder}/valid.km]"
    convert = [*W2V, "units", data, km, f"out={folder}/units"]
    subprocess.run(convert, check=True, stdout=subprocess.DEVNULL)
    return f"{folder}/units"


def _command(job: Job, tool: str, out: str) -> list[str]:
    command = job.command(tool, out, last=10**6)
    if layerdrop := job.recipe["task"].get("layerdrop"):
        blocks = job.recipe["model"]["layers"]
        skipped = list(range(blocks - math.ceil(layerdrop * blocks), blocks))
        launcher = _FAIRSEQ_SKIPPING if tool == "fairseq" else _W2V_SKIPPING
        command[1:2] = ["-c", launcher.format(skipped=skipped, blocks=blocks)]  # in place of -m
    return command


@contextlib.contextmanager
def _training(job: Job, tool: str) -> Iterator[Iterator[np.ndarray]]:
    """A run that makes one update each time that its cost is asked for."""
    env = os.environ | {"PYTHONUNBUFFERED": "1", "OMP_NUM_THREADS": "1"}
    with tempfile.TemporaryDirectory() as out:
        command = _command(job, tool, out)
        process = psutil.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env=env
        )
        process.suspend()
        try:
            yield _costs(process, tool)
        finally:
            for member in _family(process):
                member.kill()
            process.communicate()


def _costs(process: psutil.Popen, tool: str) -> Iterator[np.ndarray]:
    output = []
    while True:
        before = _read_clocks(process)
        process.resume()
        for line in process.stdout:
            output.append(line)
            if logged_update(line):
                break
        else:
            sys.exit(f"{tool} failed:\n{''.join(output[-30:])}")
        process.suspend()
        yield _read_clocks(process) - before


def _family(process: psutil.Process) -> list[psutil.Process]:
    return [*process.children(recursive=True), process]


def _read_clocks(process: psutil.Process) -> np.ndarray:
    """`_CLOCKS` in seconds, for the process and its loader."""
    times = [member.cpu_times() for member in _family(process)]
    user = sum(spent.user + spent.children_user for spent in times)
    system = sum(spent.system + spent.children_system for spent in times)
    return np.array([user + system, user, time.perf_counter()])
