"""Installs w2v in new environments, as users do, and runs the README's quick start in each.

Usage: python scripts/try_installs.py [TRIAL ...]. It needs uv, which finds or fetches each Python.
"""

import argparse
import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import av
import numpy as np

REPO = Path(__file__).resolve().parents[1]
PYTHONS = ("3.10", "3.11", "3.12", "3.13", "3.14")
TRIALS = (*PYTHONS, "lowest", "newest", "wheel", "git")
EXTRAS = "[hf,beam]"
SHOWN_PACKAGES = ("torch", "torchaudio", "numpy", "av", "hydra-core")
FEW_UPDATES = ["trainer.max_updates=3", "trainer.device=cpu"]
CODECS = {"tone.mp3": "libmp3lame", "tone.m4a": "aac"}


def run(*command: str | Path, cwd: Path) -> str:
    return subprocess.run(command, cwd=cwd, check=True, capture_output=True, text=True).stdout


def requirements(trial: str, folder: Path) -> list[str]:
    """The arguments of `uv pip install`."""
    constraints = ["--constraints", str(REPO / "constraints.txt")]
    checkout = ["--editable", f"{REPO}{EXTRAS}"]
    if trial == "lowest":
        return ["--resolution", "lowest-direct", *checkout]
    if trial == "newest":
        return checkout
    if trial == "wheel":
        run("uv", "build", "--out-dir", "dist", REPO, cwd=folder)  # by way of the source archive
        (wheel,) = folder.glob("dist/*.whl")
        return [*constraints, f"{wheel}{EXTRAS}"]
    if trial == "git":
        commit = run("git", "rev-parse", "HEAD", cwd=REPO).strip()
        return [*constraints, f"w2v{EXTRAS} @ git+{REPO.as_uri()}@{commit}"]
    return [*constraints, *checkout]


def install(trial: str, folder: Path) -> str:
    """Into folder/venv. Returns the versions that matter most."""
    version = trial if trial in PYTHONS else PYTHONS[0] if trial == "lowest" else PYTHONS[-1]
    run("uv", "venv", "--python", version, "venv", cwd=folder)
    python = folder / "venv" / "bin" / "python"
    run("uv", "pip", "install", "--python", python, *requirements(trial, folder), cwd=folder)
    installed = run("uv", "pip", "freeze", "--python", python, cwd=folder).splitlines()
    shown = [line for line in installed if line.partition("==")[0] in SHOWN_PACKAGES]
    return " ".join([f"python=={version}", *shown])


def write_tones(folder: Path) -> None:
    folder.mkdir()
    samples = 0.3 * np.sin(np.arange(32_000, dtype=np.float32) / 5)
    for name, codec in CODECS.items():
        frame = av.AudioFrame.from_ndarray(samples[None], format="fltp", layout="mono")
        frame.sample_rate = 16_000
        with av.open(str(folder / name), "w") as file:
            stream = file.add_stream(codec, rate=16_000, layout="mono")
            assert isinstance(stream, av.AudioStream)
            file.mux([*stream.encode(frame), *stream.encode(None)])


def quick_start(folder: Path) -> None:
    """Then its recogniser hears an MP3 and an M4A, which the demo corpus lacks."""
    w2v = folder / "venv" / "bin" / "w2v"
    block = re.findall(r"^```sh\n(.*?)^```", (REPO / "README.md").read_text(), re.M | re.S)[-1]
    for _, command, *settings in map(shlex.split, block.splitlines()):
        shortened = FEW_UPDATES if command in ("train", "finetune") else []
        run(w2v, command, *settings, *shortened, cwd=folder)
    write_tones(folder / "tones")
    run(w2v, "transcribe", "data=tones", "checkpoint=runs/demo", "out=tones.jsonl", cwd=folder)
    transcripts = (folder / "tones.jsonl").read_text()
    if len(transcripts.splitlines()) != len(CODECS) or '"problem"' in transcripts:
        raise RuntimeError(f"The MP3 and the M4A were not both read:\n{transcripts}")


def passes(trial: str) -> bool:
    with tempfile.TemporaryDirectory(prefix="w2v-install-") as folder:
        try:
            print(f"{trial}: {install(trial, Path(folder))}", flush=True)
            quick_start(Path(folder))
        except subprocess.CalledProcessError as error:
            print(f"{trial}: FAILED. {error}\n{error.stdout}{error.stderr}", flush=True)
            return False
        except RuntimeError as error:
            print(f"{trial}: FAILED. {error}", flush=True)
            return False
    print(f"{trial}: passed", flush=True)
    return True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trials", nargs="*", help=f"of {', '.join(TRIALS)}; all if none is given")
    trials = parser.parse_args().trials or TRIALS
    if unknown := set(trials) - set(TRIALS):
        parser.error(f"{', '.join(sorted(unknown))}: choose from {', '.join(TRIALS)}")
    if failed := [trial for trial in trials if not passes(trial)]:
        sys.exit(f"Failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
