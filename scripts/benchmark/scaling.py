"""Measurements that have no peer. Each row is (work, baseline, measured, ratio)."""

import os
import shutil
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import psutil
import soundfile as sf
import yaml

from scripts.benchmark.bench import Bench, join_recordings
from scripts.benchmark.commands import W2V, timed
from scripts.namespaces import ADDRESSES, LINK, two_nodes
from w2v.data.batch import Batcher, Example, collate
from w2v.data.corpus import Corpus
from w2v.data.index import CorpusIndex, IndexBuilder
from w2v.data.loader import Loader, LoaderConfig, read_piece
from w2v.data.plan import Plan
from w2v.data.selection import Limits, select
from w2v.data.utterance import Utterance
from w2v.models import Wav2VecConfig, model_config
from w2v.tasks import Wav2VecTaskConfig, build_task, task_config
from w2v.tasks.asr.recognition import FinetuningTask
from w2v.training.config import TrainConfig
from w2v.utils.settings import SAMPLE_RATE

Row = tuple[str, ...]
_LINK_MBIT = 600


def loader(bench: Bench) -> Iterator[Row]:
    index, task = bench.indexes["train"], build_task(Wav2VecTaskConfig(), Wav2VecConfig())
    plan = Plan(select(index, task, Limits(150_000)), 1_500_000, seed=1)
    bare, delivered = [], []
    for _ in range(bench.rounds):
        started = time.perf_counter()
        samples = sum(len(sf.read(row.path, dtype="float32")[0]) for row in index)
        bare.append(samples / SAMPLE_RATE / (time.perf_counter() - started))
        started, source = time.perf_counter(), Loader(task, LoaderConfig(), 1, Batcher(1_600_000))
        shares = source.local_batches(plan.pieces(u + 1) for u in range(plan.updates_per_epoch))
        samples = sum(len(example.audio) for share in shares for example in share.examples)
        delivered.append(samples / SAMPLE_RATE / (time.perf_counter() - started))
        source.close()
    yield row_of(
        "audio s/s: bare decoding, then one loader worker",
        *map(statistics.median, (bare, delivered)),
    )


def ranks(bench: Bench) -> Iterator[Row]:
    """Two unrelated runs at once show what the cores lose to each other without any reduction."""
    job = bench.long_job("wav2vec_small", updates=120)
    job.log_every = 10

    def speed(count: int) -> float:
        seconds = count * job.batch_seconds
        settings = f"trainer.devices={count}", f"trainer.batch_seconds={seconds}"
        return seconds / job.run("w2v", *settings, threads=1).seconds_per_update(20)

    with ThreadPoolExecutor(2) as pool:
        rounds = [(sum(pool.map(speed, (1, 1))), speed(2)) for _ in range(bench.rounds)]
    unrelated, joined = map(statistics.median, zip(*rounds, strict=True))
    work = "`wav2vec_small`, audio s/s: two unrelated single-thread runs, then two ranks"
    yield row_of(work, unrelated, joined, style="{:.1f}")


def link(bench: Bench) -> Iterator[Row]:
    """One crop a node, whose backward takes a CPU about as long as its gradients' journey."""
    if os.geteuid() or not shutil.which("tc"):
        yield "two nodes on a slow link", "", "needs root and iproute2", ""
        return
    job = bench.long_job("wav2vec_large", updates=6)
    job.device = "cpu"
    job.precision = "fp32"
    meeting = [f"GLOO_SOCKET_IFNAME={LINK}", f"MASTER_ADDR={ADDRESSES[0]}", "MASTER_PORT=29400"]

    def seconds(overlaps: bool) -> float:
        with two_nodes(_LINK_MBIT) as nodes, tempfile.TemporaryDirectory() as out:
            command = [*job.w2v(out, 10**6), f"trainer.overlap_reduction={overlaps}"]
            command.append(f"trainer.batch_seconds={2 * job.crop / SAMPLE_RATE}")
            first, second = (
                [
                    *node,
                    "env",
                    *meeting,
                    "OMP_NUM_THREADS=1",
                    "WORLD_SIZE=2",
                    f"RANK={rank}",
                    *command,
                ]
                for rank, node in enumerate(nodes)
            )
            with subprocess.Popen(second, stderr=subprocess.DEVNULL) as other:
                try:
                    return timed(first, job.updates).seconds_per_update(2)
                finally:
                    other.kill()

    rounds = [(seconds(False), seconds(True)) for _ in range(bench.rounds)]
    after, during = map(statistics.median, zip(*rounds, strict=True))
    work = (
        f"`wav2vec_large` at {_LINK_MBIT} Mbit/s, s an update: sent after backward, then during it"
    )
    yield row_of(work, after, during, style="{:.2f}")


def growth(bench: Bench) -> Iterator[Row]:
    """Ten times the crop or the batch. Linear growth is a ratio of 10 or less."""
    job = bench.long_job("wav2vec_tiny", updates=12)
    crop, batch = job.crop / SAMPLE_RATE, job.batch_seconds
    tenfold = f"trainer.batch_seconds={10 * batch}", f"trainer.micro_batch_seconds={10 * batch}"
    usual = job.run("w2v")
    for name, more in {"batch": (), "crop": (f"loader.crop_seconds={10 * crop}",)}.items():
        large = job.run("w2v", *tenfold, *more)
        times = (1000 * timing.seconds_per_update(2) for timing in (usual, large))
        yield row_of(f"ms per update: usual, then ten times the {name}", *times)
        yield row_of(
            f"peak MiB: usual, then ten times the {name}",
            *(1024 * t.memory_gib for t in (usual, large)),
        )


def corpus(bench: Bench) -> Iterator[Row]:
    """Each size in a fresh process, whose peak memory includes torch and the mapped index."""
    results = []
    for rows in (1_000_000, 10_000_000):
        path = bench.scratch / "synthetic.index"
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            process.submit(_write_index, path, rows).result()
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            results.append(process.submit(_plan_an_epoch, path, rows).result())
        path.unlink()
    (small_ms, small_mib), (large_ms, large_mib) = results
    yield row_of("ms to plan an epoch: 1M rows, then 10M", small_ms, large_ms)
    yield row_of("peak MiB for that: 1M rows, then 10M", small_mib, large_mib)


def workers(bench: Bench) -> Iterator[Row]:
    """Shared pages count once (PSS), over the trainer and all its workers."""
    job = bench.job("wav2vec_tiny", updates=1)
    mib = {}
    for count, marks in ((1, (50, 500)), (6, (50,))):
        command = [*W2V, "train", f"data={job.manifest}", f"run_dir={bench.scratch}/pss-{count}"]
        command += [f"loader.workers={count}", "trainer.device=cpu", "trainer.validate_every=10000"]
        command.append(f"model={job.preset}")
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            assert process.stdout
            for mark in marks:
                next(line for line in process.stdout if line.startswith(f"update {mark}/"))
                family = [psutil.Process(process.pid), *psutil.Process(process.pid).children()]
                mib[count, mark] = sum(p.memory_full_info().pss for p in family) / 2**20
            process.kill()
    yield row_of("MiB in all processes: 1 worker, then 6", mib[1, 50], mib[6, 50])
    yield row_of("MiB in all processes: update 50, then 500", mib[1, 50], mib[1, 500])


def hour(bench: Bench) -> Iterator[Row]:
    checkpoint, audio = bench.large_checkpoint(), bench.scratch / "hour.flac"
    join_recordings(bench.indexes["train"], audio, 3600)
    command = [
        *W2V,
        "extract",
        f"checkpoint={checkpoint}",
        f"data={audio}",
        f"device={bench.device}",
    ]
    timing = timed([*command, f"out={bench.scratch}/hour"])
    yield (
        "one hour through `wav2vec_large`",
        "",
        f"{timing.memory_gib:.2f} GiB, {timing.seconds:.0f} s",
        "",
    )


def criterion(bench: Bench) -> Iterator[Row]:
    """LF-MMI's CPU recipe on log-mel, with letters as phones. It needs transcripts."""
    printed = subprocess.check_output([*W2V, "finetune", "task=lfmmi", "--cfg", "job"])
    settings, index = yaml.safe_load(printed), bench.indexes["train"]
    task = build_task(task_config(settings["task"]), model_config(settings["model"]))
    assert isinstance(task, FinetuningTask)
    task.set_vocabulary(task.build_vocabulary(index))
    task.to(bench.device)
    batch_samples = round(settings["trainer"]["batch_seconds"] * SAMPLE_RATE)
    plan = Plan(select(index, task, Limits(0)), batch_samples, seed=1)
    seconds = [0.0, 0.0]
    for update in range(1, 21):
        examples = [read_piece(task, piece) for piece in plan.pieces(update)]
        batch = collate([e for e in examples if isinstance(e, Example)]).to(bench.device)
        started = time.perf_counter()
        features = task.model(batch.waveforms, batch.lengths)
        hidden, frames = task.readout.head(features.c, features.frames)
        hidden.square().sum().backward()
        float(hidden.detach().sum())  # reading a value waits for a GPU
        between = time.perf_counter()
        leaf = hidden.detach().requires_grad_()
        task.criterion(leaf, frames, batch)[0].sum.backward()
        float(leaf.detach().sum())
        seconds = [seconds[0] + between - started, seconds[1] + time.perf_counter() - between]
    yield row_of(
        "ms per LF-MMI update: the network, then the criterion", *(50 * s for s in seconds)
    )


def _write_index(path: Path, rows: int) -> None:
    rng, name = np.random.default_rng(0), "1088/134315/1088-134315-0000"
    row = Utterance(name, f"/corpora/librispeech/train/{name}.flac")
    part = CorpusIndex.of([row] * 1000, [0] * 1000, [SAMPLE_RATE] * 1000, [True] * 1000)
    builder = IndexBuilder()
    for _ in range(rows // len(part)):
        part.keys = rng.integers(-(2**63), 2**63, len(part))
        part.samples = rng.integers(500, 20 * SAMPLE_RATE, len(part))
        builder.add(part, 0)
    builder.finish().save(path)


def _plan_an_epoch(path: Path, rows: int) -> tuple[float, float]:
    config = TrainConfig(data="synthetic", allow_overlap=True)  # its rows have no audio
    task, started = build_task(config.task, config.model), time.perf_counter()
    index = CorpusIndex.load(path, verify=False)
    assert len(index) == rows and index.digest()
    assert Corpus(config, task, {"data": index}).plans(config.trainer.batch_seconds)[0].pieces(1)
    status = Path("/proc/self/status").read_text()  # ru_maxrss would inherit the parent's peak
    return 1000 * (time.perf_counter() - started), int(status.split("VmHWM:")[1].split()[0]) / 1024


def row_of(work: str, baseline: float, measured: float, *, style: str = "{:.0f}") -> Row:
    return work, style.format(baseline), style.format(measured), f"{measured / baseline:.2f}"
