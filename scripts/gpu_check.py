"""Runs the `cuda` tests, `w2v doctor`, a short training and the benchmark, into one JSON file.

It needs no network and no data. Without a GPU the same steps run on the CPU, with small presets.
"""

import argparse
import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

from scripts.benchmark.bench import join_recordings
from scripts.benchmark.commands import W2V
from scripts.benchmark.kernels import PRESETS
from w2v.data.scan import scan
from w2v.data.sources import locate
from w2v.errors import W2VError
from w2v.utils.devices import capability_of, pick_device, pick_precision
from w2v.utils.files import write_text
from w2v.utils.outputs import Output, guard

REPO = Path(__file__).resolve().parents[1]
_GPU_SECONDS = 560  # with the start, under ten minutes
_CPU_SECONDS = 1800
_LINES_KEPT = 60
_CPU_PRESETS = {  # each with any settings that make it small
    "wav2vec2_tiny": "",
    "dinosr_small": "trainer.batch_seconds=8",
    "data2vec2_base": "model.width=48 model.layers=2 model.conv_feature_layers=[[16,400,320]] "
    "task.target_blocks=2 task.decoder_width=32 loader.crop_seconds=2 trainer.batch_seconds=4",
}


class Step(NamedTuple):
    name: str
    command: list[str]
    share: float  # of the time. What a step leaves over goes to those after it


def steps_for(on_gpu: bool, precision: str, speech: Path | None, scratch: Path) -> list[Step]:
    """A step's figures go to scratch/NAME.json."""
    pytest = [sys.executable, "-m", "pytest", "-q", "-pno:cacheprovider", "--tb=short"]
    steps = [Step("tests", [*pytest, f"--basetemp={scratch}/tests", "tests/cuda"], 3)]
    # The demo's utterances are shorter than the presets' crops.
    (audio := scratch / "audio").mkdir()
    join_recordings(scan("demo"), audio / "demo.flac")
    presets: dict[str, str] = dict.fromkeys(PRESETS, "") if on_gpu else _CPU_PRESETS
    for preset, settings in presets.items():
        doctor = [*W2V, "doctor", f"model={preset}", *settings.split()]
        doctor += [f"data={audio}", f"valid={audio}", "allow_overlap=true"]
        doctor += [f"run_dir={scratch}/run", f"out={scratch}/doctor-{preset}.json"]
        steps.append(Step(f"doctor-{preset}", [*doctor, f"trial_seconds={4 if on_gpu else 1}"], 1))
    learning = [sys.executable, "-m", "scripts.learning_run", str(speech or audio)]
    updates = 2_000 if on_gpu else 40
    steps.append(Step("learning", [*learning, str(updates), f"{scratch}/learning.json"], 4))
    benchmark = [sys.executable, "-m", "scripts.benchmark", "demo", "demo", "--peer=plain"]
    benchmark += ["--rounds=1", f"--precision={precision}", f"--json={scratch}/benchmark.json"]
    chosen = ["large", "transformers"] if on_gpu else ["counts"]
    return [*steps, Step("benchmark", [*benchmark, "--only", "forms", *chosen], 3)]


def run(step: Step, seconds: float, scratch: Path) -> dict[str, Any]:
    started = time.monotonic()
    log = scratch / f"{step.name}.log"
    with log.open("w") as out:
        process = subprocess.Popen(
            step.command, stdout=out, stderr=out, cwd=REPO, start_new_session=True
        )
    try:
        status = "failed" if process.wait(seconds) else "passed"
    except subprocess.TimeoutExpired:
        status = "out of time"
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    figures = log.with_suffix(".json")
    return {
        "name": step.name,
        "status": status,
        "seconds": round(time.monotonic() - started, 1),
        "figures": json.loads(figures.read_text()) if figures.exists() else None,
        "output": log.read_text(errors="replace").splitlines()[-_LINES_KEPT:],
    }


def check(out: Path, speech: Path | None, scratch: Path) -> bool:
    device = pick_device()
    on_gpu = device.type == "cuda"
    deadline = time.monotonic() + (_GPU_SECONDS if on_gpu else _CPU_SECONDS)
    os.environ |= {"W2V_CACHE": f"{scratch}/cache", "W2V_CPU_FOR_CUDA": "1"}
    steps = steps_for(on_gpu, pick_precision("auto", capability_of(device)), speech, scratch)
    results: list[dict[str, Any]] = []
    for number, step in enumerate(steps):
        share = step.share / sum(later.share for later in steps[number:])
        results.append(run(step, share * (deadline - time.monotonic()), scratch))
        print("{name}: {status} after {seconds} s".format(**results[-1]), flush=True)
        report = {"format": "w2v gpu check", "version": 1, "device": device.type, "steps": results}
        write_text(out, json.dumps(report, indent=2) + "\n")
    print(f"Wrote {out}.")
    return all(result["status"] == "passed" for result in results)


def main() -> None:
    parser = argparse.ArgumentParser("scripts/gpu_check.sh", description=__doc__)
    parser.add_argument("out", nargs="?", type=Path, default=Path("gpu_check.json"))
    parser.add_argument(
        "--speech", type=Path, help="real speech to train on; without it, generated audio"
    )
    options = parser.parse_args()
    out = options.out
    speech = options.speech and options.speech.absolute()  # the steps run in the checkout
    try:
        if speech:
            locate(str(speech))
        with guard(Output(out, "JSON", [".json"]), []), tempfile.TemporaryDirectory() as scratch:
            sys.exit(not check(out, speech, Path(scratch)))
    except W2VError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
