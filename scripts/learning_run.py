"""A short run of the default model: does it learn here, how fast, and at what share of the peak?"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from scripts.benchmark.commands import W2V
from w2v.tasks.base import loss_has_fallen
from w2v.training.metrics import read_rows


def learning_run(speech: str, updates: int, scratch: Path) -> dict[str, Any]:
    settings = [f"data={speech}", f"run_dir={scratch}/run", f"trainer.max_updates={updates}"]
    settings.append(f"trainer.log_every={max(1, updates // 20)}")
    trial = scratch / "doctor.json"
    subprocess.run([*W2V, "doctor", *settings, "trial_seconds=2", f"out={trial}"], check=True)
    subprocess.run([*W2V, "train", *settings], check=True)

    doctor = {line["topic"]: line["figures"] for line in json.loads(trial.read_text())["findings"]}
    rows = read_rows(scratch / "run")
    speed = statistics.median(row["audio_seconds_per_second"] for row in rows)
    return {
        "speech": speech,
        "updates": updates,
        "has_learnt": loss_has_fallen(list(rows)) and not rows[-1]["alarms"],
        "loss": rows[-1]["loss"],
        "valid_loss": rows[-1].get("valid_loss"),
        "chance": rows[-1]["chance"],
        "audio_s_per_s": speed,
        "data_wait_share": statistics.median(row["data_wait_share"] for row in rows),
        # The doctor counts the model's work, but times it without the loader.
        "share_of_peak": doctor["share"]["share"] * speed / doctor["model"]["audio_s_per_s"],
    }


def main() -> None:
    parser = argparse.ArgumentParser("python -m scripts.learning_run", description=__doc__)
    parser.add_argument("speech", help="anything that data= takes")
    parser.add_argument("updates", type=int)
    parser.add_argument("out", type=Path, help="a JSON file for the figures")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.out.parent) as scratch:
        figures = learning_run(options.speech, options.updates, Path(scratch))
    options.out.write_text(json.dumps(figures, indent=2) + "\n")
    if not figures["has_learnt"]:
        sys.exit("The loss stayed at chance, or an alarm holds.")


if __name__ == "__main__":
    main()
