"""What all measurements share: the audio, the device and its matrix-multiply rate."""

import contextlib
import itertools
import platform
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import soundfile as sf
import torch

from scripts.benchmark.commands import Job
from w2v.checkpoints.convert.fairseq import export_fairseq
from w2v.checkpoints.pretrained import Pretrained
from w2v.commands.doctor.machine import product_rate
from w2v.data.audio.read import read_audio
from w2v.data.audio.recording import BadAudio
from w2v.data.index import CorpusIndex, stable_hash
from w2v.data.scan import scan
from w2v.data.utterance import Utterance
from w2v.models import Wav2VecConfig
from w2v.ops.backend import tuned_for
from w2v.tasks import Wav2VecTaskConfig, build_task
from w2v.utils.devices import pick_device
from w2v.utils.settings import SAMPLE_RATE


@dataclass
class Bench:
    train: Path
    valid: Path
    scratch: Path
    peer: str
    device: str
    precision: str
    rounds: int
    release: Path | None = None  # a checkout of an earlier one

    def __post_init__(self) -> None:
        self.indexes = {"train": scan(str(self.train)), "valid": scan(str(self.valid))}
        self.tools = (self.peer, "w2v")

    def job(self, preset: str, updates: int, cut: bool = False, **options: Any) -> Job:
        """Both tools get the same full batches: utterances that fill a crop, in whole batches.

        fairseq crops a batch to its shortest member, so on this audio it loses nothing to that.
        With `cut`, validation's utterances are cut to one crop, so both score the same samples.
        `options` are `Job`'s.
        """
        job = Job(preset, self.scratch / preset, self.device, self.precision, updates, **options)
        job.manifest.mkdir(exist_ok=True)
        for name, index in self.indexes.items():
            rows = full_batches(index, job)
            if cut and name == "valid":
                rows = [(self._first_crop(path, job.crop), job.crop) for path, _ in rows]
            write_manifest(job.manifest / f"{name}.tsv", rows)
        return job

    def long_job(self, preset: str, updates: int) -> Job:
        """On one recording of minutes, which fills any crop."""
        job = Job(preset, self.scratch / "long", self.device, self.precision, updates)
        job.manifest.mkdir(exist_ok=True)
        path = self.long_recording()
        for name in self.indexes:
            write_manifest(job.manifest / f"{name}.tsv", [(str(path), sf.info(path).frames)])
        return job

    def long_recording(self) -> Path:
        if not (path := self.scratch / "long.flac").exists():
            join_recordings(self.indexes["train"], path)
        return path

    def large_checkpoint(self) -> Path:
        """Random weights, in a format that both tools load."""
        task = build_task(Wav2VecTaskConfig(), Wav2VecConfig())
        export_fairseq(Pretrained(task.model, heads=task.state_dict()), self.scratch / "large.pt")
        return self.scratch / "large.pt"

    def matmul_rate(self) -> float:
        """GFLOP/s of a large square product, from the faster library."""
        torch.backends.cuda.matmul.allow_tf32 = True
        with tuned_for(device := pick_device(self.device)):
            return product_rate(device, self.precision) / 1e9

    def hardware(self) -> str:
        name = platform.processor()
        if Path("/proc/cpuinfo").exists():
            fields = dict(
                re.findall(
                    r"^(model name|cpu family|model)\s*: (.*)$",
                    Path("/proc/cpuinfo").read_text(),
                    re.M,
                )
            )
            name = "{}, family {} model {}".format(
                *(fields.get(k) for k in ("model name", "cpu family", "model"))
            )
        cpu = (
            f"{name}, {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"
        )
        gpu = f"{torch.cuda.get_device_name()}; " if self.device == "cuda" else ""
        return f"{gpu}{cpu}; torch {torch.__version__}; {self.precision}"

    def _first_crop(self, path: str, crop: int) -> str:
        target = self.scratch / f"cut-{stable_hash(path)}.flac"
        sf.write(target, read_audio(Utterance("", path), crop), SAMPLE_RATE)
        return str(target)


def join_recordings(index: CorpusIndex, path: Path, seconds: int = 600) -> None:
    with sf.SoundFile(path, "w", SAMPLE_RATE, 1) as file:
        for row in itertools.cycle(np.flatnonzero(index.samples > SAMPLE_RATE)):
            with contextlib.suppress(BadAudio):
                file.write(read_audio(index[row])[: seconds * SAMPLE_RATE - file.frames])
            if file.frames == seconds * SAMPLE_RATE:
                return


def full_batches(index: CorpusIndex, job: Job) -> list[tuple[str, int]]:
    rows = [
        (row.path, int(n)) for row, n in zip(index, index.samples, strict=True) if n >= job.crop
    ]
    per_batch = round(job.batch_seconds * SAMPLE_RATE / job.crop)
    return rows[: len(rows) // per_batch * per_batch] or rows


def write_manifest(path: Path, rows: list[tuple[str, int]]) -> None:
    path.write_text("/\n" + "".join(f"{file.lstrip('/')}\t{samples}\n" for file, samples in rows))
