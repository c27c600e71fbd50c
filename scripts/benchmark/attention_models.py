"""wav2vec 2.0 against transformers, and the forms whose worth only a GPU can show."""

import importlib.util
import statistics
import sys
import time
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from scripts.benchmark.bench import Bench
from scripts.benchmark.commands import timed
from scripts.benchmark.scaling import Row, row_of
from w2v.ops.attention import Padding, attention
from w2v.ops.backend import tuned_for
from w2v.ops.lengths import Lengths
from w2v.utils.devices import DTYPES, pick_device
from w2v.utils.settings import SAMPLE_RATE

# Its pre-training example's update, without LayerDrop. Masks are drawn once, which favours it.
_TRANSFORMERS = """
import sys, soundfile, torch, transformers
from transformers.models.wav2vec2 import modeling_wav2vec2 as parts
path, device, dtype, rows, crop = *sys.argv[1:4], *map(int, sys.argv[4:])
torch.backends.cudnn.benchmark = True
config = transformers.Wav2Vec2Config(layerdrop=0.0, activation_dropout=0.0)
model = transformers.Wav2Vec2ForPreTraining(config).to(device).train()
optimizer = torch.optim.AdamW(model.parameters(), 1e-6, fused=True)
audio = torch.tensor(soundfile.read(path, rows * crop, dtype="float32")[0]).view(rows, crop)
shape = rows, int(model._get_feat_extract_output_lengths(crop))
mask = parts._compute_mask_indices(shape, 0.65, 10)
negatives = parts._sample_negative_indices(shape, 100, mask)
mask, negatives = torch.tensor(mask).to(device), torch.tensor(negatives).long().to(device)
for update in range(1, 10**6):
    with torch.autocast(device, getattr(torch, dtype), enabled=dtype != "float32"):
        out = model(audio.to(device), mask_time_indices=mask, sampled_negative_indices=negatives)
    (out.loss / mask.sum()).backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"update {update}/ loss {out.loss.item()}")
"""


def transformers(bench: Bench) -> Iterator[Row]:
    """A whole update: on a CPU of one crop on one thread, and on a GPU of the preset's batch."""
    on_cpu = bench.device == "cpu"
    job = bench.long_job("wav2vec2_base", updates=3 if on_cpu else 40)
    rows = 1 if on_cpu else round(job.batch_seconds * SAMPLE_RATE) // job.crop
    seconds = rows * job.crop / SAMPLE_RATE
    batch = f"trainer.batch_seconds={seconds}"
    dtype = str(DTYPES[bench.precision]).removeprefix("torch.")
    arguments = map(str, (bench.long_recording(), bench.device, dtype, rows, job.crop))
    theirs = [sys.executable, "-c", _TRANSFORMERS, *arguments]
    threads = int(on_cpu)
    runs = {"w2v": lambda: job.run("w2v", batch, "task.layerdrop=0", threads=threads)}
    if importlib.util.find_spec("transformers"):
        runs["transformers"] = lambda: timed(theirs, job.updates, threads)
    if bench.release:
        there = ["env", "-C", str(bench.release)]
        runs["the release"] = lambda: job.run("w2v", batch, threads=threads, prefix=there)
    rounds = [
        {tool: seconds / run().seconds_per_update(job.updates // 3) for tool, run in runs.items()}
        for _ in range(bench.rounds)
    ]
    speeds = {tool: statistics.median(measured[tool] for measured in rounds) for tool in runs}
    ours = speeds.pop("w2v")
    for tool, speed in speeds.items():
        yield row_of(f"`wav2vec2_base`, audio s/s: {tool}, then w2v", speed, ours, style="{:.2f}")


def compiled(bench: Bench) -> Iterator[Row]:
    on_cpu = bench.device == "cpu"
    for preset in ["conformer_tiny"] if on_cpu else ["wav2vec_large", "conformer_large"]:
        job = bench.long_job(preset, updates=60)
        runs = (job.run("w2v", f"trainer.compile={compiles}") for compiles in (False, True))
        speeds = (job.batch_seconds / run.seconds_per_update(20) for run in runs)
        yield row_of(f"`{preset}`, audio s/s: as it is, then compiled", next(speeds), next(speeds))


def forms(bench: Bench) -> Iterator[Row]:
    """Forward and backward of one layer, at the sizes of `conformer_large` and `wav2vec2_base`."""
    device = pick_device(bench.device)
    rows = 2 if bench.device == "cpu" else 16

    def leaf(*shape: int) -> Tensor:
        return torch.randn(shape, device=device, dtype=DTYPES[bench.precision], requires_grad=True)

    x = leaf(rows, 400, 512)
    taps = leaf(512, 1, 31)
    heads = leaf(rows, 781, 12, 64).transpose(1, 2)
    padding = Padding.of(Lengths.of([781, 600] * (rows // 2), heads[:, 0]), 781)

    assert padding.bias is not None
    bias = padding.bias.to(heads.dtype)
    image = x[:, None].permute(0, 3, 1, 2)
    pairs: dict[str, list[Callable[[], Tensor]]] = {
        "a depthwise convolution: channels first, then last as in w2v": [
            lambda: F.conv1d(x.mT.contiguous(), taps, padding=15, groups=512).mT.contiguous(),
            lambda: F.conv2d(image, taps[:, :, None], padding="same", groups=512),
        ],
        "padded attention: with a mask, then as in w2v": [
            lambda: F.scaled_dot_product_attention(heads, heads, heads, bias, 0.1),
            lambda: attention(heads, heads, heads, padding, None, 0.1),
        ],
    }
    with tuned_for(device, training=True):
        for name, (first, second) in pairs.items():
            yield row_of(
                f"ms for {name}", _milliseconds(first), _milliseconds(second), style="{:.2f}"
            )


def _milliseconds(layer: Callable[[], Tensor]) -> float:
    y = layer()
    repeats = 20 if y.is_cuda else 1
    seconds = []
    for _ in range(3):
        started = time.perf_counter()
        for _ in range(repeats):
            layer().backward(y.detach())
        float(y.detach().sum())  # reading a value waits for a GPU
        seconds.append((time.perf_counter() - started) / repeats)
    return 1000 * min(seconds)
