import argparse
import contextlib
import importlib.util
import json
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch

from scripts.benchmark import (
    against_peer,
    attention_models,
    counts,
    deployment,
    kernels,
    peak,
    scaling,
    shards,
    updates,
)
from scripts.benchmark.bench import Bench
from w2v.data.sources import locate
from w2v.utils.devices import DTYPES

WITH_PEER = {
    "large": against_peer.large,
    "updates": updates.updates,
    "tiny": against_peer.tiny,
    "extraction": against_peer.extraction,
    "launch": against_peer.launch,
    "time-to-loss": against_peer.time_to_loss,
    "kmeans": against_peer.kmeans,
    "counts": counts.counts,
}
ALONE = {
    "forms": attention_models.forms,
    "transformers": attention_models.transformers,
    "kernels": kernels.kernels,
    "peak": peak.peak,
    "compiled": attention_models.compiled,
    "int8": deployment.int8,
    "loader": scaling.loader,
    "ranks": scaling.ranks,
    "link": scaling.link,
    "growth": scaling.growth,
    "corpus": scaling.corpus,
    "workers": scaling.workers,
    "hour": scaling.hour,
    "criterion": scaling.criterion,
    "tars": shards.tars,
    "segments": shards.segments,
    "large-index": shards.large_index,
    "store": shards.store,
    "vad": shards.vad,
}


def main() -> None:
    has_fairseq = importlib.util.find_spec("fairseq")
    parser = argparse.ArgumentParser(
        "python -m scripts.benchmark", description="See docs/results.md."
    )
    parser.add_argument("train", help="a folder of 16 kHz mono FLAC speech, or demo")
    parser.add_argument("valid", help="a smaller one, for validation and extraction")
    parser.add_argument("--only", nargs="+", choices=[*WITH_PEER, *ALONE], help="default: all")
    parser.add_argument(
        "--peer",
        choices=["fairseq", "plain"],
        default="fairseq" if has_fairseq else "plain",
        help="plain: w2v's reference ops",
    )
    parser.add_argument(
        "--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu"
    )
    parser.add_argument("--precision", choices=DTYPES, default="fp32")
    parser.add_argument("--rounds", type=int, default=2, help="alternating runs of each tool")
    parser.add_argument("--release", type=Path, help="a checkout of one, for `transformers`")
    parser.add_argument("--json", type=Path, help="also write the rows here")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory(prefix="w2v-benchmark-") as scratch:
        os.environ["W2V_CACHE"] = f"{scratch}/cache"
        with contextlib.redirect_stdout(sys.stderr):
            train, valid = (Path(str(locate(data))) for data in (options.train, options.valid))
            bench = Bench(
                train,
                valid,
                Path(scratch),
                options.peer,
                options.device,
                options.precision,
                options.rounds,
                options.release,
            )
        print(bench.hardware())
        report: dict[str, Any] = {"hardware": bench.hardware(), "peer": options.peer, "rows": []}
        tables = {
            f"{options.peer} | w2v | w2v / {options.peer}": WITH_PEER,
            "first | second | ratio": ALONE,
        }
        for header, measurements in tables.items():
            if chosen := [name for name in measurements if name in (options.only or measurements)]:
                print(f"\n| measurement | {header} |\n| --- | --- | --- | --- |")
            for name in chosen:
                for row in measurements[name](bench):
                    print(f"| {' | '.join(row)} |", flush=True)
                    report["rows"].append(row)
                    if options.json:
                        options.json.write_text(json.dumps(report, indent=2) + "\n")


if __name__ == "__main__":
    main()
