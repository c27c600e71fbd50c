"""Each command's settings, as Hydra's YAML files find them under schema/."""

from dataclasses import dataclass, field
from typing import Any

from w2v.commands.check.command import CheckConfig
from w2v.commands.doctor.command import DoctorConfig
from w2v.commands.export import ExportConfig
from w2v.commands.probe import ProbeCommand
from w2v.commands.report.page import ReportConfig
from w2v.evaluation.probe import ProbeConfig
from w2v.inference.align import AlignConfig
from w2v.inference.extract import ExtractConfig
from w2v.inference.prepare import PrepareConfig
from w2v.inference.transcript_files import TranscribeConfig
from w2v.inference.units.config import UnitsConfig
from w2v.text.normalise import NORMALISE_HELP
from w2v.training.config import TrainConfig
from w2v.utils.settings import CHECKPOINT_HELP, setting

FILE_KEYS = ("tokens", "lexicon", "features", "den_graph")  # short for task.KEY
TASK_KEYS = (*FILE_KEYS, "normalise")  # and so is this


@dataclass
class _RunSchema(TrainConfig):
    run_dir: str | None = setting(  # type: ignore[assignment]
        None,
        "the run's folder; null: runs/NAME-DATA, by its model or task",
        common=True,
        role="output",
    )
    model: Any = None  # the groups fill these two
    task: Any = None


@dataclass
class TrainSchema(_RunSchema):
    units: str | None = setting(
        None, "labels from w2v units, for task=hubert", common=True, role="input"
    )
    probe: ProbeConfig = field(default_factory=ProbeConfig)  # run at each validation


@dataclass
class FinetuneSchema(_RunSchema):
    checkpoint: str | None = setting(
        None, f"the encoder: {CHECKPOINT_HELP}", common=True, role="checkpoint"
    )
    tokens: str | None = setting(
        None, "CTC's tokens, one a line; null: the transcripts' letters", role="input"
    )
    lexicon: str | None = setting(
        None, "a file of words and their spellings", common=True, role="input"
    )
    normalise: Any = setting(None, NORMALISE_HELP, common=True)
    features: str | None = setting(
        None, "a folder from w2v extract, in the frozen encoder's place", role="input"
    )
    den_graph: str | None = setting(None, "LF-MMI's denominator, as an OpenFst file", role="input")


@dataclass
class CheckSchema(CheckConfig, TrainSchema):
    pass


@dataclass
class CheckFinetuneSchema(CheckConfig, FinetuneSchema):
    pass


@dataclass
class DoctorSchema(DoctorConfig, TrainSchema):
    pass


# By command and primary YAML file. `check` takes the settings of `train` or of `finetune`.
SCHEMAS: dict[tuple[str, str], type] = {
    ("train", "train"): TrainSchema,
    ("finetune", "finetune"): FinetuneSchema,
    ("check", "check"): CheckSchema,
    ("check", "finetune"): CheckFinetuneSchema,
    ("doctor", "doctor"): DoctorSchema,
    ("transcribe", "transcribe"): TranscribeConfig,
    ("align", "align"): AlignConfig,
    ("extract", "extract"): ExtractConfig,
    ("prepare", "prepare"): PrepareConfig,
    ("units", "units"): UnitsConfig,
    ("probe", "probe"): ProbeCommand,
    ("export", "export"): ExportConfig,
    ("report", "report"): ReportConfig,
}
