"""Everything that describes a run."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from w2v.data.loader import LoaderConfig
from w2v.data.source import SourceConfig
from w2v.errors import require
from w2v.models import Wav2VecConfig, model_config
from w2v.tasks import Wav2VecTaskConfig, task_config
from w2v.training.optim import OptimConfig
from w2v.utils.devices import DEVICES
from w2v.utils.settings import as_paths, check_choice, check_range, from_dict


@dataclass
class TrainerConfig:
    max_updates: int | None = 400_000
    max_epochs: int | None = None  # with both limits, the first one reached ends the run
    batch_seconds: float = 93.75  # of audio per update, over all ranks
    micro_batch_seconds: float = 100.0  # per forward pass, padding included
    device: str = "auto"
    devices: int = 1  # local ranks to start; torchrun starts its own
    precision: str = "auto"
    log_every: int = 100
    validate_every: int = 5_000
    save_every: int = 5_000
    save_every_minutes: float = 30.0
    keep_checkpoints: int = 3
    stall_seconds: float = 600.0  # a rank that makes no progress for this long ends the run
    max_failed_updates: int = 20  # in a row, with a non-finite loss or gradient
    loss_scale: float = 4096.0  # fp16's first; it then finds its own level
    patience: int = 2_000  # updates at chance before that is an alarm
    compile: bool = False
    recompute: bool = False  # rerun each block in backward, to save memory
    half_precision_reduction: bool = False  # send gradients between ranks as bf16
    profile: bool = False  # write a trace of a few updates to the run folder
    ops: str = "auto"  # or `plain`, the reference forms

    def __post_init__(self) -> None:
        check_choice("trainer", self, "device", DEVICES)
        check_choice("trainer", self, "precision", ("auto", "fp32", "fp16", "bf16"))
        check_choice("trainer", self, "ops", ("auto", "plain"))
        counts = "max_updates max_epochs devices log_every validate_every save_every"
        check_range("trainer", self, f"{counts} keep_checkpoints max_failed_updates", at_least=1)
        check_range("trainer", self, "loss_scale patience", at_least=1)
        times = "batch_seconds micro_batch_seconds save_every_minutes stall_seconds"
        check_range("trainer", self, times, above=0, below=1e8)
        require(
            self.max_updates or self.max_epochs,
            "The run needs an end: set trainer.max_updates or trainer.max_epochs.",
        )


@dataclass
class TrainConfig(SourceConfig):
    data: Any = None  # a folder, an audio file, a list, `demo`, or several of these
    valid: Any = None  # the same; None holds out a small share of `data`
    weights: list[float] | None = None  # how many times an epoch passes over each corpus
    min_seconds: float | None = None
    max_seconds: float | None = None
    run_dir: str = "runs/default"
    seed: int = 1
    init_from: str | None = None  # a checkpoint whose weights start a new run
    model: Any = field(default_factory=Wav2VecConfig)
    task: Any = field(default_factory=Wav2VecTaskConfig)
    loader: LoaderConfig = field(default_factory=LoaderConfig)
    optim: OptimConfig = field(default_factory=OptimConfig)
    trainer: TrainerConfig = field(default_factory=TrainerConfig)

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.data, "Say what to use: data=FOLDER, data=LIST or data=demo.")
        self.data, self.valid = as_paths(self.data), as_paths(self.valid)
        check_range("", self, "min_seconds", at_least=0)
        check_range("", self, "max_seconds", above=0)
        check_range("", self, "seed", at_least=0, below=2**63)
        require(
            (self.min_seconds or 0) <= (self.max_seconds or float("inf")),
            f"min_seconds={self.min_seconds} is above max_seconds={self.max_seconds}. Swap them.",
        )
        require(
            self.weights is None
            or (len(self.weights) == len(self.data) and all(0 < w <= 1000 for w in self.weights)),
            f"weights={self.weights} needs a number above 0 and at most 1000 for each of the "
            f"{len(self.data)} corpora in data.",
        )

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> "TrainConfig":
        typed = {"model": model_config(values["model"]), "task": task_config(values["task"])}
        return from_dict(cls, {**values, **typed})

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)
