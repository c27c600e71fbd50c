"""What `w2v evaluate` costs, and its ABX against fastabx's, in CPU seconds.

Run it on one thread: OMP_NUM_THREADS=1 POLARS_MAX_THREADS=1 python -m scripts.benchmark.evaluation
"""

import argparse
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path

import numpy as np
import torch

from scripts.results import PUBLISHED, Row, print_table, w2v
from w2v.checkpoints import open_checkpoint
from w2v.checkpoints.loading import save
from w2v.data.scan import scan
from w2v.evaluation.abx import abx_errors
from w2v.evaluation.sample import EvaluationConfig, Sample, cut
from w2v.evaluation.scores import random_twin
from w2v.inference.featurizer import Featurizer
from w2v.models.base import Encoder
from w2v.models.geometry import Geometry
from w2v.models.log_mel import LogMelConfig, LogMelModel
from w2v.utils.settings import SAMPLE_RATE

ZEROSPEECH_SAMPLING = (10, 5)  # items of a phone in a cell, and speakers of x


def labels_of(speech: Path, name: str) -> dict[str, str]:
    """The settings that score a folder of LibriSpeech with all its labels."""
    files = {key: f"{speech}/alignments/{name}.{key}.ctm" for key in ("phones", "words")}
    return {"data": f"{speech}/{name}", **files}


def write_for_fastabx(model: Encoder, labels: dict[str, str], folder: Path, width: int = 0) -> int:
    """Store layer c and a ZeroSpeech list of triphones, and return the frames a second.

    The list is made without w2v's code, which it is to check. The channels are repeated to make
    up `width`, which gives the work of a wider model and leaves the angles as they are.
    """
    rate = SAMPLE_RATE // model.geometry.stride
    index = scan(labels["data"])
    featurizer = Featurizer(model, "c")
    seconds = {}
    for row, x in featurizer.map(featurizer, index, np.arange(len(index)), workers=1):
        name = Path(index[row].path).stem
        features = torch.tensor(x)
        torch.save(features.repeat(1, max(1, width // features.shape[1])), folder / f"{name}.pt")
        seconds[name] = Decimal(len(features)) / rate
    spans = defaultdict(list)
    for line in Path(labels["phones"]).read_text().splitlines():
        name, _, onset, length, phone = line.split()
        spans[name].append((Decimal(onset), Decimal(onset) + Decimal(length), phone))
    lines = ["#file onset offset #phone prev-phone next-phone speaker"]
    for name in sorted(spans.keys() & seconds):
        for first in range(len(spans[name]) - 2):
            (start, _, before), (_, _, phone), (_, end, after) = spans[name][first : first + 3]
            if "SIL" not in (before, phone, after):
                times = f"{start} {min(end, seconds[name])}"
                lines.append(f"{name} {times} {phone} {before} {after} {name.split('-')[0]}")
    (folder / "triphones.item").write_text("\n".join(lines) + "\n")
    return rate


def fastabx_errors(
    folder: Path, rate: int, sampling: tuple[int, int] | None = None
) -> dict[str, float]:
    """As its `zerospeech_abx` does, but the features are loaded once for both scores."""
    from fastabx import Dataset, Score, Subsampler, Task

    dataset = Dataset.from_item(
        folder / "triphones.item", folder, rate, device="cpu", progress=False
    )
    context = ["prev-phone", "next-phone"]
    conditions = {"abx_across": (context, ["speaker"]), "abx_within": ([*context, "speaker"], None)}
    errors = {}
    for name, (by, across) in conditions.items():
        subsampler = Subsampler(sampling[0], sampling[1] if across else None) if sampling else None
        task = Task(dataset, on="#phone", by=by, across=across, subsampler=subsampler)
        score = Score(task, "angular", progress=False)
        errors[name] = 100 * score.collapse(levels=[tuple(context), "speaker"])
    return errors


def w2v_errors(labels: dict[str, str], folder: Path, rate: int) -> dict[str, float]:
    config = EvaluationConfig(data=labels["data"], phones=labels["phones"], minutes=1e5)
    sample = Sample(config, scan(labels["data"]))
    files = {row: folder / f"{Path(one.path).stem}.pt" for row, one in sample.utterances.items()}
    features = {row: torch.load(file) for row, file in files.items()}
    return abx_errors(cut(sample.triphones, features, SAMPLE_RATE // rate))


def abx(speech: Path, folder: Path) -> Iterator[Row]:
    """Each tool's time runs from the files of features and of labels to both scores.

    The time depends only on the features' shape, so log-mel stands in for a layer of wav2vec 2.0.
    """
    yield "train-clean-5", "CPU seconds", "across speakers", "within speaker"
    labels = labels_of(speech, "train-clean-5")
    rate = write_for_fastabx(
        LogMelModel(LogMelConfig(bins=48), Geometry(400, 320)), labels, folder, 768
    )
    tools = {
        "w2v": lambda: w2v_errors(labels, folder, rate),
        "fastabx": lambda: fastabx_errors(folder, rate),
        "fastabx, sampled as in ZeroSpeech": lambda: fastabx_errors(
            folder, rate, ZEROSPEECH_SAMPLING
        ),
    }
    for name, tool in tools.items():
        started = time.process_time()
        errors = [f"{error:.3f}" for error in tool().values()]
        yield name, f"{time.process_time() - started:.1f}", *errors


def cost(speech: Path, checkpoint: str, folder: Path) -> Iterator[Row]:
    yield "test-other, layer=all", "CPU seconds", "GiB"
    labels = [f"{key}={path}" for key, path in labels_of(speech, "test-other").items()]
    save(random_twin(open_checkpoint(checkpoint).load().model), folder / "twin.pt")
    commands = {
        "evaluate": ["evaluate", f"checkpoint={checkpoint}", *labels],
        "extract, the model": ["extract", f"checkpoint={checkpoint}", labels[0], f"out={folder}/a"],
        "extract, its twin": [
            "extract",
            f"checkpoint={folder}/twin.pt",
            labels[0],
            f"out={folder}/b",
        ],
    }
    for name, words in commands.items():
        done = w2v(*words, "layer=all", "device=cpu")
        print(done.printed, file=sys.stderr)
        yield name, f"{done.cpu_seconds:.0f}", f"{done.peak_bytes / 2**30:.2f}"


def main() -> None:
    parser = argparse.ArgumentParser("python -m scripts.benchmark.evaluation", description=__doc__)
    parser.add_argument("data", type=Path, help="holds librispeech/")
    parser.add_argument("table", choices=["abx", "cost"], help="abx needs fastabx")
    parser.add_argument("--checkpoint", default=f"hf:{PUBLISHED}", help="for cost")
    options = parser.parse_args()
    speech = options.data.absolute() / "librispeech"
    with tempfile.TemporaryDirectory(prefix="w2v-benchmark-") as scratch:
        if options.table == "abx":
            print_table(abx(speech, Path(scratch)))
        else:
            print_table(cost(speech, options.checkpoint, Path(scratch)))


if __name__ == "__main__":
    main()
