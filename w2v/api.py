"""One function a command. Each takes settings that are composed already, and calls down."""

import itertools
import os
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, TypeVar

from w2v.checkpoints.files import is_run, run_files
from w2v.checkpoints.folder import newest_whole
from w2v.commands.check.command import CheckConfig, check
from w2v.commands.doctor.command import Doctor, DoctorConfig
from w2v.commands.export import ExportConfig, export
from w2v.commands.probe import ProbeCommand, probe_checkpoint
from w2v.commands.report.page import ReportConfig, write_report
from w2v.config.composer import Composed
from w2v.config.implied import finetuning_tasks
from w2v.config.inputs import files_read, files_reported
from w2v.config.python import compose
from w2v.config.schemas import TASK_KEYS
from w2v.data.sources import locate
from w2v.data.stores.units import is_units_folder
from w2v.errors import require
from w2v.evaluation.probe import Probe, ProbeConfig
from w2v.inference import extract as extraction
from w2v.inference.align import AlignConfig, align_corpus
from w2v.inference.prepare import PrepareConfig, is_prepared, prepare
from w2v.inference.transcript_files import TranscribeConfig, transcribe_corpus
from w2v.inference.transcription import DecodingConfig, Transcript, transcribe_audio
from w2v.inference.units.command import make_units
from w2v.inference.units.config import UnitsConfig
from w2v.models.base import Encoder
from w2v.recipes.feature_cache import FrozenFeatures
from w2v.recipes.finetuning import fit_to_labels, fit_to_start
from w2v.training.build import Job
from w2v.training.config import SHORTHANDS, TrainConfig, default_run_dir
from w2v.training.distributed.launch import launch
from w2v.training.distributed.process_group import RankInfo
from w2v.training.distributed.signals import Interrupted
from w2v.training.monitoring import trackers
from w2v.training.monitoring.metrics import read_rows
from w2v.training.resume import keep_stored_defaults
from w2v.utils.log import console_log, results_on_stdout
from w2v.utils.outputs import Output, guard
from w2v.utils.settings import from_dict

Options = TypeVar("Options", CheckConfig, DoctorConfig)


@dataclass
class Run:
    """A finished run. It stands for its folder wherever a path is wanted."""

    path: Path
    config: TrainConfig

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """The rows of its metrics.jsonl."""
        return read_rows(self.path)

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"


# From Python


@console_log()
def train(**settings: Any) -> Run:
    """Pre-train, or resume. The settings are those of `w2v train`, with a dict for a group."""
    return run_train(compose("train", settings))


@console_log()
def finetune(**settings: Any) -> Run:
    """Train a recogniser, or resume. The settings are those of `w2v finetune`."""
    return run_finetune(compose("finetune", settings))


@console_log()
def extract(**settings: Any) -> Path:
    """Write features, and return their folder. The settings are those of `w2v extract`."""
    return run_extract(compose("extract", settings))


@console_log()
def transcribe(
    checkpoint: str | os.PathLike[str] | Encoder, audio: Any, **settings: Any
) -> list[Transcript]:
    """One transcript for each utterance of a file, folder or list, or for 16 kHz waveforms.

    The settings are those of `w2v transcribe`, such as `lm=` and `lexicon=`.
    """
    own = {field.name for field in fields(DecodingConfig)}
    for key in {field.name for field in fields(TranscribeConfig)} - own:
        require(key not in settings, f"{key} is a setting of the command, not of w2v.transcribe.")
    values = compose("transcribe", settings).values
    config = from_dict(DecodingConfig, {key: values[key] for key in own})
    return transcribe_audio(checkpoint, audio, config)


# From composed settings


def run_train(composed: Composed) -> Run:
    return _run(_training_job(composed), composed)


def run_finetune(composed: Composed) -> Run:
    return _run(_finetuning_job(composed), composed)


def run_check(composed: Composed) -> None:
    options = _options(CheckConfig, composed)
    job = _finetuning_job(composed) if "checkpoint" in composed.values else _training_job(composed)
    out = Path(options.out).expanduser() if options.out else None
    output = Output(out, "a table with tabs", [".tsv"]) if out else None
    with _guarded(output, composed), results_on_stdout():
        check(job, options)


def run_doctor(composed: Composed) -> None:
    options = _options(DoctorConfig, composed)
    job = _training_job(composed)
    config = TrainConfig.from_dict(job.settings)
    _check_paths(config)
    out = Path(options.out).expanduser() if options.out and not RankInfo.current().rank else None
    with _guarded(Output(out, "JSON", [".json"]) if out else None, composed):
        launch(Doctor(job, options, composed.presets["model"]), config)


def run_extract(composed: Composed) -> Path:
    config = from_dict(extraction.ExtractConfig, composed.values)
    output = config.output()
    with guard(output, files_read(composed, resumes=config.resumes())):
        return extraction.extract(config)


def run_prepare(composed: Composed) -> Path:
    config = from_dict(PrepareConfig, composed.values)
    output = config.output()
    with guard(output, files_read(composed, resumes=is_prepared(output.path))):
        return prepare(config)


def run_units(composed: Composed) -> Path:
    config = from_dict(UnitsConfig, composed.values)
    output = config.output()
    with guard(output, files_read(composed, resumes=is_units_folder(output.path))):
        return make_units(config)


def run_transcribe(composed: Composed) -> None:
    config = from_dict(TranscribeConfig, composed.values)
    alone = not config.out and config.format != "text"
    with _guarded(config.output(), composed), results_on_stdout(alone):
        transcribe_corpus(config)


def run_align(composed: Composed) -> None:
    config = from_dict(AlignConfig, composed.values)
    with _guarded(config.output(), composed), results_on_stdout(alone=not config.out):
        align_corpus(config)


def run_probe(composed: Composed) -> None:
    config = from_dict(ProbeCommand, composed.values)
    with (
        _guarded(config.output(), composed),
        _guarded(config.plot_output(), composed),
        results_on_stdout(),
    ):
        probe_checkpoint(config, in_sweep=composed.sweep_number is not None)


def run_export(composed: Composed) -> None:
    config = from_dict(ExportConfig, composed.values)
    with _guarded(config.output(), composed):
        export(config)


def run_report(composed: Composed) -> None:
    config = from_dict(ReportConfig, composed.values)
    inputs = itertools.chain(files_read(composed), files_reported(config.folders()))
    with guard(config.output(), inputs):
        write_report(config)


COMMANDS: dict[str, Callable[[Composed], Any]] = {
    "train": run_train,
    "finetune": run_finetune,
    "check": run_check,
    "doctor": run_doctor,
    "prepare": run_prepare,
    "units": run_units,
    "extract": run_extract,
    "transcribe": run_transcribe,
    "align": run_align,
    "probe": run_probe,
    "export": run_export,
    "report": run_report,
}


def _options(kind: type[Options], composed: Composed) -> Options:
    """A command's own settings, beside those of a run."""
    return from_dict(kind, {field.name: composed.values[field.name] for field in fields(kind)})


def _guarded(output: Output | None, composed: Composed) -> AbstractContextManager[None]:
    return guard(output, files_read(composed)) if output else nullcontext()


def _training_job(composed: Composed) -> Job:
    name = composed.values["task"]["name"]
    require(name not in finetuning_tasks(), f"task={name} trains a recogniser. Use `w2v finetune`.")
    probing = from_dict(ProbeConfig, composed.values["probe"], "probe")
    job = _job(composed)
    if probing.train or probing.test:
        job.probe = probe = Probe(probing)
        if not RankInfo.current().rank:
            probe.check()
    return job


def _finetuning_job(composed: Composed) -> Job:
    job = _job(composed)
    job.make_cache = FrozenFeatures
    job.fit_recipe = fit_to_labels
    job.survey = fit_to_start
    return job


def _job(composed: Composed) -> Job:
    """A run's own settings, without the command's short forms and extras."""
    values = dict(composed.values)
    finetunes = "checkpoint" in values
    default_keys = set(composed.default_keys)
    task = values["task"]
    for key in TASK_KEYS if finetunes else ["units"]:
        if (path := values.pop(key)) is not None:
            advice = "Leave it out" + (", or give task=hubert." if key == "units" else ".")
            require(key in task, f"task={task['name']} has no use for {key}=. {advice}")
            task[key] = path
            default_keys.discard(f"task.{key}")
    if finetunes:
        if "encoding" in task and values["encoding"]:
            task["encoding"] = task["encoding"] or values["encoding"]
            default_keys.discard("task.encoding")
        values["init_from"] = values.pop("checkpoint") or values["init_from"]
    for key in ("probe", *(field.name for field in (*fields(CheckConfig), *fields(DoctorConfig)))):
        values.pop(key, None)

    config = TrainConfig.from_dict(values)
    if not config.run_dir:
        name = config.task.name if finetunes else composed.presets["model"]
        config.run_dir = default_run_dir(name, config.data)
    if composed.sweep_number is not None:
        config.run_dir = str(Path(config.run_dir, str(composed.sweep_number)))

    settings = config.to_dict()
    default_keys -= {"run_dir", "init_from"}
    presets = {group: name for group, name in composed.presets.items() if group not in SHORTHANDS}
    chosen = None if finetunes or composed.names_model else presets["model"]
    defaults = {"keys": sorted(default_keys), "presets": presets, "model": chosen}
    if stored := newest_whole(config.run_path / "checkpoints", verify=False):
        keep_stored_defaults(settings, defaults, stored[1])
    return Job(settings, defaults)


def _check_paths(config: TrainConfig) -> None:
    """First, so that a mistyped one costs no time and leaves no folder behind."""
    for source in [*config.data, *(config.valid or [])]:
        locate(source)


def _run(job: Job, composed: Composed) -> Run:
    config = TrainConfig.from_dict(job.settings)
    _check_paths(config)
    if config.tracker:
        trackers.check_installed(config.tracker)
    run = config.run_path
    # A name that w2v chose may end as the corpus's does.
    own_extension = [] if composed.values["run_dir"] else [run.suffix.lower()]
    output = Output(run, "a run's folder", own_extension, run_files(run), "run_dir")
    is_main = not RankInfo.current().rank
    with guard(output, files_read(composed, resumes=is_run(run))) if is_main else nullcontext():
        finished = launch(job, config)
    if not finished:
        raise Interrupted(
            f"A signal stopped the run in {config.run_dir}. The same call resumes it."
        )
    return Run(config.run_path, config)
