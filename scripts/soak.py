"""Train on two ranks through random kills and signals, over speech with 10% bad files.

Passes if the run ends with the weights and the logged losses of one that was left alone.
"""

import argparse
import contextlib
import itertools
import math
import os
import random
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import psutil
import soundfile as sf
import torch

from w2v.checkpoints.native import Checkpoint
from w2v.data.audio.read import read_audio
from w2v.data.rejects import read_rejects
from w2v.data.scan import scan
from w2v.training.metrics import read_rows
from w2v.utils.settings import SAMPLE_RATE

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)
FAULTS = [
    ("everyone", signal.SIGKILL, "in a save"),
    ("a rank", signal.SIGKILL, "in training"),
    ("a worker", signal.SIGKILL, "in training"),
    ("everyone", signal.SIGKILL, "at start-up"),
    ("everyone", signal.SIGKILL, "in training"),
    ("the launcher", signal.SIGKILL, "in training"),
    ("everyone", signal.SIGTERM, "at start-up"),
    *zip(("everyone", "the launcher", "a rank"), STOP_SIGNALS, itertools.repeat("in training")),
]
_DEADLINE_SECONDS = 300


def _write(path: Path, audio: np.ndarray) -> None:
    sf.write(path, audio, SAMPLE_RATE, "FLOAT" if path.suffix == ".wav" else None)


def _damaged(change: Callable[[bytes], bytes]) -> Callable[[Path, np.ndarray], None]:
    def write(path: Path, audio: np.ndarray) -> None:
        _write(path, audio)
        path.write_bytes(change(path.read_bytes()))

    return write


BAD_FILES: dict[str, Callable[[Path, np.ndarray], object]] = {
    "missing.wav": lambda path, _: path.symlink_to("nowhere"),
    "empty.wav": lambda path, _: path.touch(),
    "not-audio.wav": lambda path, _: path.write_text("<html>404</html>"),
    "pipe.wav": lambda path, _: os.mkfifo(path),
    "loop.wav": lambda path, _: path.symlink_to(path.name),
    "cut.wav": _damaged(lambda raw: raw[: len(raw) // 2]),
    "cut.flac": _damaged(lambda raw: raw[: len(raw) // 2]),
    "hole.flac": _damaged(lambda raw: raw[:9000] + bytes(3000) + raw[12000:]),
    "nan.wav": lambda path, audio: _write(path, audio * np.nan),
    "inf-halfway.wav": lambda path, audio: _write(path, np.insert(audio, len(audio) // 2, np.inf)),
    "constant.wav": lambda path, audio: _write(path, np.full_like(audio, 0.1)),
    "absurd.wav": lambda path, audio: _write(path, audio * 1e15),
    "short.wav": lambda path, audio: _write(path, audio[:944]),
}


def build_corpus(speech: str, folder: Path) -> int:
    """Link the speech into `folder`, add bad files made from it, and return how many."""
    index = scan(speech)
    folder.mkdir()
    for number, utterance in enumerate(index):
        (folder / f"{number}{Path(utterance.path).suffix}").symlink_to(utterance.path)
    (folder / "._0.flac").write_bytes(b"\0\5\26\7")
    (folder / "circle").symlink_to(folder)
    sample = read_audio(index[int(index.samples.argmax())], crop=3 * SAMPLE_RATE)
    count = max(len(BAD_FILES), math.ceil(len(index) / 9))
    for number, (name, write) in zip(range(count), itertools.cycle(BAD_FILES.items())):
        write(folder / f"bad-{number}-{name}", sample)
    return count


class Launch:
    def __init__(self, command: list[str], log: Path) -> None:
        self.log, self.started = log, time.monotonic()
        with log.open("w") as output:
            self.process = psutil.Popen(command, stdout=output, stderr=subprocess.STDOUT)

    def update(self) -> int:
        return max(map(int, re.findall(r"^update (\d+)/", self.log.read_text(), re.M)), default=0)

    def wait_for(self, condition: Callable[[], object], pause: float = 0.02) -> None:
        deadline = time.monotonic() + _DEADLINE_SECONDS
        while not condition():
            if self.process.poll() is not None or time.monotonic() > deadline:
                sys.exit(
                    f"FAILED: the run ended or hung by itself.\n{self.log.read_text()[-3000:]}"
                )
            time.sleep(pause)

    def strike(self, victim: str, number: int, rng: random.Random) -> bool:
        """Send the signal. True if the run goes on, and False once it has ended without strays."""
        family = self.process.children(recursive=True)
        victims: list[psutil.Process] = [self.process, *family]
        if victim == "the launcher":
            victims = [self.process]
        elif victim != "everyone":
            rank = rng.choice([child for child in self.process.children() if child.children()])
            victims = [rank if victim == "a rank" else rng.choice(rank.children())]
        for process in victims:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)
        if victim == "a worker":
            return True
        self.process.wait(_DEADLINE_SECONDS)
        if strays := [p for p in psutil.wait_procs(family, timeout=0)[1] if not _ends_soon(p)]:
            sys.exit(f"FAILED: {strays} outlived the run.")
        return False


def _ends_soon(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.NoSuchProcess):
        for _ in range(200):
            if process.status() == psutil.STATUS_ZOMBIE:
                return True
            time.sleep(0.1)
        return False
    return True


def soak(command: list[str], run: Path, faults: int, updates: int, rng: random.Random) -> None:
    launch, start_up_seconds = None, 5.0
    # The last fault comes well before the end, so that none of them meets a finished run.
    targets = sorted(rng.sample(range(1, updates * 2 // 3), faults))
    for count, (target, (victim, number, when)) in enumerate(
        zip(targets, itertools.cycle(FAULTS)), 1
    ):
        launch = launch or Launch(command, run.with_suffix(".log"))
        if when == "at start-up" and not launch.update():
            time.sleep(rng.uniform(0.2, 1) * start_up_seconds)
        else:
            if not launch.update():
                launch.wait_for(launch.update)
                start_up_seconds = time.monotonic() - launch.started
            launch.wait_for(lambda: launch.update() >= target)  # type: ignore[union-attr] # noqa: B023
            time.sleep(rng.uniform(0, 0.05))
        if when == "in a save":
            launch.wait_for(lambda: any((run / "checkpoints").glob(".*.partial")), pause=0.0005)
        print(f"{count}: {number.name} to {victim} {when}, at update {launch.update()}", flush=True)
        if not launch.strike(victim, number, rng):
            if number in STOP_SIGNALS and when == "in training" and launch.process.returncode != 75:
                sys.exit(f"FAILED: that was no clean stop.\n{launch.log.read_text()[-3000:]}")
            launch = None
    launch = launch or Launch(command, run.with_suffix(".log"))
    if launch.process.wait():
        sys.exit(f"FAILED: the last launch failed.\n{launch.log.read_text()[-3000:]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("speech", help="a folder of good audio")
    parser.add_argument("overrides", nargs="*", help="for w2v train")
    parser.add_argument("--faults", type=int, default=50)
    parser.add_argument("--updates", type=int, default=500)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_intermixed_args()

    with tempfile.TemporaryDirectory(prefix="w2v-soak-") as scratch:
        corpus, calm, rough = (Path(scratch, name) for name in ("corpus", "calm", "rough"))
        os.environ["W2V_CACHE"] = f"{scratch}/cache"
        bad = build_corpus(options.speech, corpus)
        command = [sys.executable, "-m", "w2v", "train", f"data={corpus}", "trainer.device=cpu"]
        command += ["model=wav2vec_tiny", "trainer.devices=2"]
        command += ["trainer.log_every=1", "trainer.save_every=5"]
        command += ["trainer.validate_every=50", f"trainer.max_updates={options.updates}"]
        command += options.overrides
        subprocess.run([*command, f"run_dir={calm}"], check=True, stdout=subprocess.DEVNULL)
        rng = random.Random(options.seed)
        soak([*command, f"run_dir={rough}"], rough, options.faults, options.updates, rng)

        for name in ("last.pt", "best.pt"):
            weights = (Checkpoint.read(run / "checkpoints" / name).weights for run in (calm, rough))
            torch.testing.assert_close(*weights, rtol=0, atol=0)
        losses = [
            [(r["update"], r["loss"], r.get("valid_loss")) for r in read_rows(run)]
            for run in (calm, rough)
        ]
        rejects = [sorted(read_rejects(run)) for run in (calm, rough)]
        if losses[0] != losses[1] or rejects[0] != rejects[1]:
            sys.exit("FAILED: the weights agree, but the logs do not.")
        print(
            f"PASSED: the same weights and logs after {options.updates} updates and "
            f"{options.faults} faults; {len(rejects[0])} files rejected, of {bad} bad ones."
        )


if __name__ == "__main__":
    main()
