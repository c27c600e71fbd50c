"""Shards, object stores and long recordings. Each row is (work, baseline, measured, ratio)."""

import contextlib
import io
import itertools
import json
import os
import resource
import shutil
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import ClassVar, NamedTuple
from unittest import mock

import numpy as np
import psutil
import soundfile as sf
import torch

from scripts.benchmark.bench import Bench
from scripts.benchmark.commands import W2V
from scripts.benchmark.pauses import joined_recording, score_pieces
from scripts.benchmark.scaling import Row, row_of
from w2v.data.audio.read import read_audio
from w2v.data.batch import Batcher, Example
from w2v.data.index import CorpusIndex
from w2v.data.loader import Loader, LoaderConfig
from w2v.data.plan import Plan
from w2v.data.scan import scan
from w2v.data.selection import Limits, select
from w2v.data.utterance import Accept, Utterance
from w2v.training.metrics import read_rows
from w2v.utils.log import muted
from w2v.utils.settings import SAMPLE_RATE

_SHARDS = 10_000
_CLIPS = 4_000  # in each, of 9 s on average: 100,000 hours in all
_FOREIGN_SHARDS = 20


def tars(bench: Bench) -> Iterator[Row]:
    """Whole clips, shuffled, decoded by libsndfile in one worker and handed over in batches."""
    import webdataset

    folder = _prepared(bench)
    whole = _Whole()

    def ours(index: CorpusIndex) -> int:
        plan = Plan(select(index, whole, Limits(0)), 1_500_000, seed=1)
        updates = range(1, 3 * plan.updates_per_epoch + 1)
        with contextlib.closing(Loader(whole, LoaderConfig(), 1, Batcher(1_600_000))) as loader:
            batches = loader.local_batches(map(plan.pieces, updates))
            return sum(len(example.audio) for local in batches for example in local.examples)

    def theirs() -> int:
        urls = [str(path) for path in folder.glob("*.tar")] * 3
        clips = webdataset.WebDataset(urls, shardshuffle=len(urls)).shuffle(1000).map(_decoded)
        batches = torch.utils.data.DataLoader(clips, 7, num_workers=1, collate_fn=_padded)
        return sum(samples for _, samples in batches)

    packed = scan(str(folder))
    jobs: list[Callable[[], int]] = [
        theirs,
        lambda: ours(bench.indexes["train"]),
        lambda: ours(packed),
    ]
    rounds = [[_audio_rate(job) for job in jobs] for _ in range(2 * bench.rounds + 1)]
    library, loose, in_tars = map(statistics.median, zip(*rounds, strict=True))
    yield row_of("audio s/s, one worker: webdataset, then w2v, on tars", library, in_tars)
    yield row_of("audio s/s, one worker: loose files, then tars", loose, in_tars)


def segments(bench: Bench) -> Iterator[Row]:
    """All 300 segments of 4 s, through the cheapest preset. It needs the ffmpeg program."""
    folder = bench.scratch / "segments"
    cheapest = "model=wav2vec_tiny", "trainer.max_updates=1"
    _w2v("train", f"data={bench.valid}", f"run_dir={folder}/run", *cheapest)
    audio = np.concatenate(
        [read_audio(row) for row in itertools.islice(bench.indexes["train"], 200)]
    )
    sf.write(folder / "source.wav", np.resize(audio, 1200 * SAMPLE_RATE), SAMPLE_RATE)

    def cpu_seconds(recording: Path) -> float:
        rows = "".join(f"{recording.name},{start},4\n" for start in range(0, 1200, 4))
        (folder / "list.csv").write_text(f"path,start,duration\n{rows}")
        shutil.rmtree(folder / "out", ignore_errors=True)
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        with mock.patch.dict(os.environ, W2V_CACHE=str(folder / "out-cache"), OMP_NUM_THREADS="1"):
            _w2v(
                "extract",
                f"checkpoint={folder}/run",
                f"data={folder}/list.csv",
                f"out={folder}/out",
            )
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
        shutil.rmtree(folder / "out-cache")
        return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime

    for rate, channels in ((16_000, 1), (44_100, 2)):
        files = [folder / f"{rate}.{suffix}" for suffix in ("wav", "mp3", "m4a")]
        for file in files:
            convert = ["-i", folder / "source.wav", "-ar", rate, "-ac", channels, file]
            subprocess.run(["ffmpeg", "-v", "error", *map(str, convert)], check=True)
        rounds = [list(map(cpu_seconds, files)) for _ in range(bench.rounds)]
        wav, *lossy = (1000 * statistics.median(times) for times in zip(*rounds, strict=True))
        for name, time_taken in zip(("MP3", "M4A"), lossy, strict=True):
            yield row_of(f"CPU ms of extract, {rate} Hz: WAV, then {name}", wav, time_taken)


def large_index(bench: Bench) -> Iterator[Row]:
    """Hard links to one prepared tar and its index. It needs 6 GB of disk."""
    folder = bench.scratch / "large"
    folder.mkdir()
    index = bench.indexes["train"]
    rng = np.random.default_rng(0)
    rows = rng.choice(np.flatnonzero(index.samples >= 12 * SAMPLE_RATE), _CLIPS)
    with (folder / "list.jsonl").open("w") as file:
        for number, (row, seconds) in enumerate(zip(rows, rng.uniform(6, 12, _CLIPS), strict=True)):
            about = {"path": index[row].path, "text": index[row].text, "offset": 0}
            file.write(json.dumps(about | {"id": f"clip-{number}", "duration": seconds}) + "\n")
    _w2v("prepare", f"data={folder}/list.jsonl", f"out={folder}/one", "shard_hours=20")

    def linked(name: str, count: int, *endings: str) -> Path:
        (folder / name).mkdir()
        for number, ending in itertools.product(range(count), endings):
            os.link(folder / f"one/shard-000000{ending}", folder / name / f"{number:05d}{ending}")
        return folder / name

    large = linked("all", _SHARDS, ".tar", ".tar.index")
    small = _launch(folder / "one", folder / "small", 6)
    first = _launch(large, folder / "first", 1)
    second = _launch(large, folder / "second", 6)
    resumed = _launch(large, folder / "second", 6)
    hours = CorpusIndex.load(folder / "second/data.index", verify=False).hours()
    work = f"{hours:,.0f} hours in {_SHARDS:,} shards"
    yield row_of(
        f"s to the first update, {work}: first launch, then second", first.seconds, second.seconds
    )
    yield row_of("the same: second launch, then a resume", second.seconds, resumed.seconds)
    yield row_of("peak MiB: first launch, then second", first.peak_mib, second.peak_mib)
    yield row_of("a worker's own MiB: one shard, then all", small.worker_mib, second.worker_mib)
    started = time.perf_counter()
    with muted():
        scan(str(linked("foreign", _FOREIGN_SHARDS, ".tar")))
    each = (time.perf_counter() - started) / _FOREIGN_SHARDS
    yield "ms to index such a tar that has no index, on all cores", "", f"{1000 * each:.0f}", ""
    shutil.rmtree(folder)


def store(bench: Bench) -> Iterator[Row]:
    """`wav2vec_small` with its defaults, in its first epoch, so that the cache serves nothing."""
    from scripts.object_store import object_store

    def waiting(data: str | Path, name: str) -> float:
        run = bench.scratch / name
        settings = ["model=wav2vec_small", "trainer.max_updates=100", "trainer.log_every=10"]
        with mock.patch.dict(os.environ, W2V_REMOTE_CACHE_GB="0"):
            _w2v("train", f"data={data}", f"run_dir={run}", "valid_share=0", *settings)
        return statistics.mean(row["data_wait_share"] for row in read_rows(run))

    with object_store(bench.scratch / "store") as server:
        url = server.upload(_prepared(bench), "prepared")
        server.behave(latency=0.03)
        with mock.patch.dict(os.environ, server.environment):
            shares = waiting(_prepared(bench), "on-disk"), waiting(url, "in-store")
    yield "time spent waiting for data: a disk, then S3 at 30 ms", *(f"{s:.1%}" for s in shares), ""


def vad(bench: Bench) -> Iterator[Row]:
    """On the validation folder, which needs alignments/ beside it, and noise/ beside its parent."""
    for background, more in ((None, ()), (None, ("pause_seconds=0.25",)), (15.0, ())):
        noise = bench.valid.parents[1] / "noise"
        audio, words, utterances = joined_recording(bench.valid, noise, 100, background)
        sf.write(recording := bench.scratch / "joined.flac", audio, SAMPLE_RATE)
        shutil.rmtree(out := bench.scratch / "pieces", ignore_errors=True)
        _w2v("prepare", f"data={recording}", f"out={out}", "vad=true", *more)
        index = scan(str(out))
        starts = [int(row.id.rpartition("-")[2]) / 1000 for row in index]
        pieces = list(zip(starts, starts + index.samples / SAMPLE_RATE, strict=True))
        names = ("words kept whole", "dropped outside words", "dropped outside utterances")
        where = f", with noise {background:g} dB below the speech" if background else ""
        where += "".join(f", {setting}" for setting in more)
        yield (
            f"vad: seconds in the mean piece{where}",
            "",
            f"{3600 * index.hours() / len(index):.1f}",
            "",
        )
        for name, share in zip(
            names, score_pieces(pieces, words, utterances, len(audio)), strict=True
        ):
            yield f"vad: {name}{where}", "", f"{share:.1%}", ""


class _Launch(NamedTuple):
    seconds: float  # to the first update
    peak_mib: float  # resident, in the trainer
    worker_mib: float  # that a worker shares with no other process, after 100 updates


class _Whole:
    """A task that takes every clip as it is."""

    admits_by_length: ClassVar[bool] = True
    learns_held_out = False
    spares_untranscribed = False

    def admit(self, utterance: Utterance, samples: int) -> Accept:
        return Accept(1, croppable=False)

    def class_of(self, utterance: Utterance) -> None:
        return None

    def prepare(self, utterance: Utterance, audio: np.ndarray, rng: object) -> Example:
        return Example(utterance, audio)


def _launch(data: Path, run: Path, workers: int) -> _Launch:
    command = [*W2V, "train", f"data={data}", f"run_dir={run}", f"loader.workers={workers}"]
    command += ["model=wav2vec_tiny", "trainer.device=cpu"]
    command += ["allow_overlap=true"]  # the shards are links to one tar
    command += ["trainer.log_every=1", "trainer.save_every=50"]
    started = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout
        updates = (line for line in process.stdout if line.startswith("update "))
        next(updates)
        seconds = time.perf_counter() - started
        next(itertools.islice(updates, 98, None))
        status = Path(f"/proc/{process.pid}/status").read_text()
        unshared = [
            child.memory_full_info().uss for child in psutil.Process(process.pid).children()
        ]
        process.kill()
    return _Launch(seconds, int(status.split("VmHWM:")[1].split()[0]) / 1024, max(unshared) / 2**20)


def _prepared(bench: Bench) -> Path:
    _w2v("prepare", f"data={bench.train}", f"out={bench.scratch}/prepared", "shard_hours=0.1")
    return bench.scratch / "prepared"


def _audio_rate(job: Callable[[], int]) -> float:
    started = time.perf_counter()
    return job() / SAMPLE_RATE / (time.perf_counter() - started)


def _decoded(sample: dict[str, bytes]) -> np.ndarray:
    return sf.read(io.BytesIO(sample["flac"]), dtype="float32")[0]


def _padded(clips: list[np.ndarray]) -> tuple[object, int]:
    tensors = [torch.from_numpy(clip) for clip in clips]
    return torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True), sum(map(len, clips))


def _w2v(*arguments: str) -> None:
    subprocess.run([*W2V, *arguments], check=True, stdout=subprocess.DEVNULL)
