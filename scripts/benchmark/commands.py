"""Each tool's own command line for the same job, and timing it from outside."""

import importlib.util
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import yaml

from w2v.utils.settings import SAMPLE_RATE

W2V = [sys.executable, "-m", "w2v"]
# A paper's whole batch is spread over many GPUs. A measurement takes the share of one.
ONE_GPU_SECONDS = {"wav2vec_large": 93.75, "wav2vec2_base": 87.5, "conformer_large": 256.0}
ONE_GPU_SECONDS |= {"dinosr_base": 237.5, "data2vec2_base": 62.5}
LABEL_RATE = 50  # of HuBERT's units, a second
_FAIRSEQ_RECIPES = {
    "wav2vec2_base": "wav2vec/config/pretraining/wav2vec2_base_librispeech.yaml",
    "hubert_base": "hubert/config/pretrain/hubert_base_librispeech.yaml",
}


@dataclass
class Timing:
    seconds: float = 0.0
    memory_gib: float = 0.0
    updates: dict[int, float] = field(default_factory=dict)  # when each logged update appeared
    validations: list[tuple[float, float]] = field(default_factory=list)  # when, bits per positive
    lines: dict[int, str] = field(default_factory=dict)  # what each logged update printed

    def seconds_per_update(self, after: int) -> float:
        last = max(self.updates)
        return (self.updates[last] - self.updates[after]) / (last - after)


@dataclass
class Job:
    """A preset's recipe on a fairseq manifest folder."""

    preset: str
    manifest: Path
    device: str
    precision: str
    updates: int
    log_every: int = 1
    settings: Sequence[str] = ()  # w2v's overrides of the preset, which fairseq's flags follow
    crops: int | None = None  # in a batch; None: one GPU's batch

    def __post_init__(self) -> None:
        chosen = [f"model={self.preset}", *self.settings]
        printed = subprocess.check_output([*W2V, "train", *chosen, "--cfg", "job"])
        self.recipe: dict[str, Any] = yaml.safe_load(printed)
        self.crop = round(self.recipe["loader"]["crop_seconds"] * SAMPLE_RATE)
        whole_batch: float = self.recipe["trainer"]["batch_seconds"]
        self.batch_seconds = ONE_GPU_SECONDS.get(self.preset, whole_batch)
        if self.crops:
            self.batch_seconds = self.crops * self.crop / SAMPLE_RATE

    def run(
        self,
        tool: str,
        *overrides: str,
        to_end: bool = False,
        threads: int = 0,
        prefix: Sequence[str] = (),
    ) -> Timing:
        """`tool` is fairseq, w2v, or plain: w2v on its reference ops.

        Unless `to_end`, the run is cut at `updates`, before it validates or saves.
        """
        last = self.updates if to_end else 10**6
        with tempfile.TemporaryDirectory() as out:
            command = [*prefix, *self.command(tool, out, last), *overrides]
            return timed(command, None if to_end else self.updates, threads, Path(out))

    def command(self, tool: str, out: str, last: int) -> list[str]:
        if tool != "fairseq":
            return [*self.w2v(out, last), f"trainer.ops={'plain' if tool == 'plain' else 'auto'}"]
        if self.recipe["model"]["name"] == "wav2vec":
            return self._fairseq_flags(out, last)
        return self._fairseq_recipe(out, last)

    def w2v(self, out: str, last: int) -> list[str]:
        return [
            *(*W2V, "train", f"data={self.manifest}", f"model={self.preset}", f"run_dir={out}"),
            *(f"trainer.max_updates={last}", f"trainer.log_every={self.log_every}"),
            *(f"trainer.device={self.device}", f"trainer.precision={self.precision}"),
            *("trainer.validate_every=1000000", "trainer.save_every=1000000"),
            *(f"loader.workers={self._workers}", f"trainer.batch_seconds={self.batch_seconds}"),
            *self.settings,
        ]

    def _fairseq_recipe(self, out: str, last: int) -> list[str]:
        """fairseq's own file for the model, with this job's batch on one device."""
        package = importlib.util.find_spec("fairseq")
        assert package and package.origin
        recipe = Path(package.origin).parent / "examples" / _FAIRSEQ_RECIPES[self.preset]
        overrides = f"""
            task.data={self.manifest} checkpoint.save_dir={out} hydra.run.dir={out}
            checkpoint.no_save=true optimization.max_update={last}
            dataset.max_tokens={round(self.batch_seconds * SAMPLE_RATE)}
            dataset.required_batch_size_multiple=1 dataset.num_workers={self._workers}
            dataset.disable_validation=true common.log_interval={self.log_every}
            common.fp16={self.precision == "fp16"} common.bf16={self.precision == "bf16"}
            common.cpu={self.device == "cpu"} distributed_training.distributed_world_size=1
        """.split()
        if self.recipe["task"]["name"] == "hubert":
            overrides += [f"task.label_dir={self.manifest}", "task.labels=[km]"]
            overrides += [f"model.label_rate={LABEL_RATE}", "common.tensorboard_logdir=null"]
            overrides += ["distributed_training.distributed_port=-1"]
        source = ["--config-dir", str(recipe.parent), "--config-name", recipe.stem]
        return [sys.executable, "-m", "fairseq_cli.hydra_train", *source, *overrides]

    def _fairseq_flags(self, out: str, last: int) -> list[str]:
        """fairseq has no file for wav2vec, so its flags are made from the preset."""
        model, optim = self.recipe["model"], self.recipe["optim"]
        flags = f"""
            --arch wav2vec --task audio_pretraining --criterion wav2vec --optimizer adam
            --lr {optim["lr"]} --min-lr {optim["min_lr"]} --lr-scheduler cosine
            --warmup-updates {optim["warmup_updates"]} --warmup-init-lr {optim["warmup_init_lr"]}
            --adam-betas ({optim["betas"][0]},{optim["betas"][1]})
            --weight-decay {optim["weight_decay"]} --max-update {last}
            --max-sample-size {self.crop} --max-tokens {round(self.batch_seconds * SAMPLE_RATE)}
            --required-batch-size-multiple 1 --num-workers {self._workers} --no-save
            --validate-interval 1000000 --log-format json --log-interval {self.log_every}
            --distributed-world-size 1
        """.split()
        flags += ["--cpu"] if self.device == "cpu" else []
        flags += [] if self.precision == "fp32" else [f"--{self.precision}"]
        if model["vq_type"] == "kmeans":
            flags += f"""
                --vq-type kmeans --vq-vars {model["vq_vars"]} --vq-groups {model["vq_groups"]}
                --vq-gamma {model["vq_gamma"]} --log-keys ["code_perplexity"]
                --loss-weights [{self.recipe["task"]["quantizer_weight"]}]
            """.split()
        for name in ("conv_feature_layers", "conv_aggregator_layers"):
            flags += [f"--{name.replace('_', '-')}", str([tuple(layer) for layer in model[name]])]
        return [
            sys.executable,
            "-m",
            "fairseq_cli.train",
            str(self.manifest),
            "--save-dir",
            out,
            *flags,
        ]

    @property
    def _workers(self) -> int:
        return 1 if self.device == "cpu" else 6


def timed(
    command: list[str], stop_at: int | None = None, threads: int = 0, run_dir: Path | None = None
) -> Timing:
    """Run a command, noting when its log lines appear and how much memory it took."""
    env = (
        os.environ
        | {"PYTHONUNBUFFERED": "1"}
        | ({"OMP_NUM_THREADS": str(threads)} if threads else {})
    )
    timing, output, gpu_gib, started = Timing(), [], 0.0, time.perf_counter()
    process = subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env=env
    )
    assert process.stdout
    for line in process.stdout:
        now = time.perf_counter() - started
        output.append(line)
        if update := logged_update(line):
            timing.updates[update] = now
            timing.lines[update] = line
        if loss := re.search(r'"valid_loss": "([\d.]+)"', line):
            timing.validations.append((now, float(loss[1])))
        elif update and " valid " in line:
            timing.validations.append((now, _last_row(run_dir)["valid_loss_fairseq"]))
        if free := re.search(r'"gb_free": "([\d.]+)"', line):
            gpu_gib = _gpu_total_gib() - float(free[1])
        if stop_at in timing.updates:
            process.kill()
            break
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode, timing.seconds = status, time.perf_counter() - started
    if status and stop_at not in timing.updates:
        sys.exit(f"{' '.join(command)} failed:\n{''.join(output[-30:])}")
    if "trainer.device=cuda" in command:
        gpu_gib = _last_row(run_dir)["memory_gib"]
    timing.memory_gib = gpu_gib or usage.ru_maxrss / 2**20
    return timing


def logged_update(line: str) -> int | None:
    """The update that a line of either tool's log reports."""
    match = re.match(r'update (\d+)/|.*train_inner.*"num_updates": "(\d+)"', line)
    return int(match[1] or match[2]) if match else None


def _last_row(run_dir: Path | None) -> dict[str, float]:
    assert run_dir
    return json.loads((run_dir / "metrics.jsonl").read_text().splitlines()[-1])


def _gpu_total_gib() -> float:
    return torch.cuda.get_device_properties(0).total_memory / 2**30
