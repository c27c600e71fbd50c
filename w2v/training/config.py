"""Everything that describes a run."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch

from w2v.data.corpus import CorpusConfig
from w2v.errors import require, suggest
from w2v.evaluation.probe import ProbeConfig
from w2v.evaluation.sample import EvaluationConfig
from w2v.models import Wav2VecConfig, model_config
from w2v.ops.backend import OPS
from w2v.tasks import Wav2VecTaskConfig, task_config
from w2v.training.optim import OptimConfig
from w2v.training.trackers import TRACKERS
from w2v.training.verdict import COMPARISONS
from w2v.utils.devices import DEVICES
from w2v.utils.settings import (
    SAMPLE_RATE,
    CommandConfig,
    Settings,
    as_paths,
    check_choice,
    check_limit,
    check_range,
    free_setting,
    from_dict,
    setting,
)

_GPU_SECONDS = 1_000.0  # the first layers' outputs then stay within cuDNN's 32-bit sizes


@dataclass
class TrainerConfig(Settings):
    max_updates: int | None = free_setting(400_000, "the last update", common=True)
    max_epochs: int | None = free_setting(
        None, "the last epoch; given alone, it replaces the preset's max_updates"
    )
    batch_seconds: float = setting(93.75, "audio in one update, over all ranks", common=True)
    paper_hours: float | None = free_setting(
        None, "the audio that the preset's paper trained on, repeats included; only for the log"
    )
    micro_batch_seconds: float | None = free_setting(
        None, "the most audio in one forward pass, padding included; null: what fits a GPU"
    )
    cpu_micro_batch_seconds: float = free_setting(
        100.0, "micro_batch_seconds on a CPU, if that is null"
    )
    device: str = free_setting("auto", "auto, cpu or cuda")
    devices: int = free_setting(1, "ranks to start on this machine, one a GPU", common=True)
    precision: str = free_setting(
        "auto", "auto, fp32, fp16, bf16, or fast: also bf16 on a CPU with it"
    )
    log_every: int = free_setting(100, "updates between rows of metrics")
    validate_every: int = free_setting(5_000, "updates between validations")
    early_stop: int | None = free_setting(
        None, "end after this many validations without a better one; null: never"
    )
    average_best: int = free_setting(1, "at the end, try the mean of this many best checkpoints")
    best_by: str | None = setting(
        None, "the logged score that chooses best.pt, such as evaluate_cer; null: the task's"
    )
    save_every: int = free_setting(5_000, "updates between checkpoints")
    save_every_minutes: float = free_setting(30.0, "the most time between checkpoints")
    keep_checkpoints: int = free_setting(3, "numbered checkpoints to keep")
    keep_every: int | None = free_setting(
        None, "also keep a checkpoint for good after each this many updates"
    )
    share_frozen: bool = free_setting(
        False, "until the run ends, store its frozen weights only once"
    )
    stall_seconds: float = free_setting(
        600.0, "a rank that makes no progress this long ends the run"
    )
    max_failed_updates: int = free_setting(20, "non-finite updates in a row that end the run")
    loss_scale: float = free_setting(4096.0, "fp16's first loss scale; it then finds its own level")
    patience: int = free_setting(2_000, "updates without learning before that is an alarm")
    compile: bool = free_setting(False, "use torch.compile")
    recompute: bool = free_setting(False, "rerun each block in backward, to save memory")
    half_precision_reduction: bool = free_setting(False, "send gradients between ranks as bf16")
    overlap_reduction: bool = free_setting(True, "send gradients during the last backward pass")
    profile: bool = free_setting(False, "write a trace of a few updates to the run folder")
    ops: str = free_setting("auto", "auto, or plain for the reference of every op")
    plain_ops: list[str] = free_setting([], f"only these run their reference: {', '.join(OPS)}")

    def __post_init__(self) -> None:
        check_choice("trainer", self, "device", DEVICES)
        check_choice("trainer", self, "precision", ("auto", "fast", "fp32", "fp16", "bf16"))
        check_choice("trainer", self, "ops", ("auto", "plain"))
        if self.best_by:
            check_choice("trainer", self, "best_by", COMPARISONS)
        for op in self.plain_ops:
            require(op in OPS, f"trainer.plain_ops has {op}, which is no op. {suggest(op, OPS)}")
        counts = "max_updates max_epochs devices log_every validate_every save_every"
        check_range("trainer", self, f"{counts} keep_checkpoints max_failed_updates", at_least=1)
        check_range("trainer", self, "loss_scale patience early_stop average_best", at_least=1)
        check_range("trainer", self, "keep_every", at_least=1)
        times = "batch_seconds micro_batch_seconds save_every_minutes stall_seconds"
        check_range("trainer", self, f"{times} cpu_micro_batch_seconds", above=0, below=1e8)
        check_limit("trainer", self, "batch_seconds", 100_000)
        check_limit("trainer", self, "max_updates max_epochs", 10**12)
        check_limit("trainer", self, "devices", 128)
        require(
            self.max_updates or self.max_epochs,
            "The run needs an end: set trainer.max_updates or trainer.max_epochs.",
        )

    def micro_batch_samples(self, device: torch.device) -> int:
        """A GPU is fastest on few large passes, and it survives trying one that is too large."""
        default = _GPU_SECONDS if device.type == "cuda" else self.cpu_micro_batch_seconds
        return round((self.micro_batch_seconds or default) * SAMPLE_RATE)

    def last_update(self, updates_per_epoch: int) -> int:
        by_epochs = (self.max_epochs or math.inf) * updates_per_epoch
        return int(min(self.max_updates or math.inf, by_epochs))


@dataclass
class TrainConfig(CommandConfig, CorpusConfig):
    run_dir: str = setting("runs/default", "the run's folder", common=True, role="output")
    init_from: str | None = setting(
        None, "a checkpoint whose weights start a new run", role="checkpoint"
    )
    tracker: str | None = free_setting(None, "also log to wandb or mlflow")
    model: Any = field(default_factory=Wav2VecConfig)
    task: Any = field(default_factory=Wav2VecTaskConfig)
    optim: OptimConfig = field(default_factory=OptimConfig)
    trainer: TrainerConfig = field(default_factory=TrainerConfig)
    probe: ProbeConfig = field(default_factory=ProbeConfig)  # is run at each validation
    evaluate: EvaluationConfig = field(default_factory=EvaluationConfig)  # and so is this

    def __post_init__(self) -> None:
        super().__post_init__()
        self.plugins = as_paths(self.plugins) or []
        if self.tracker:
            check_choice("", self, "tracker", TRACKERS)
        require(
            self.evaluate.data or not (self.evaluate.phones or self.evaluate.words),
            "evaluate.phones and evaluate.words describe audio. Give it as evaluate.data=.",
        )

    @property
    def run_path(self) -> Path:
        return Path(self.run_dir).expanduser()

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> "TrainConfig":
        typed = {"model": model_config(values["model"]), "task": task_config(values["task"])}
        return from_dict(cls, {**values, **typed})

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)
