"""`w2v doctor`: its checks in order. They stop at a problem that would fail the later ones too."""

import contextlib
import json
import logging
import shutil
import tempfile
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

import torch

from w2v.commands.doctor import machine
from w2v.commands.doctor.machine import Finding
from w2v.commands.doctor.ops import compare_ops
from w2v.commands.doctor.trial import try_training
from w2v.data.corpus import open_corpora
from w2v.errors import W2VError, require
from w2v.ops.backend import OPS, tuned_for
from w2v.recipes.set_up import Job, set_up
from w2v.training.distributed.launch import launch
from w2v.training.distributed.process_group import ProcessGroup
from w2v.utils.devices import capability_of, pick_device, pick_precision
from w2v.utils.files import write_error, write_text
from w2v.utils.log import console_log, muted, results_on_stdout, size
from w2v.utils.outputs import Output, guard
from w2v.utils.process import RankInfo
from w2v.utils.settings import Settings, as_typed, check_range, setting

logger = logging.getLogger(__name__)

_FORMAT = {"format": "w2v doctor", "version": 1}


@dataclass
class Config(Settings):
    out: str | None = setting(None, "a .json file for the figures", common=True, role="output")
    trial_seconds: float = setting(15.0, "how long the model is timed; the loader gets half")

    def __post_init__(self) -> None:
        check_range("", self, "trial_seconds", above=0, below=3600)


def run(job: Job, options: Config) -> None:
    config = job.config
    corpora = open_corpora(config)  # first, so that a mistyped path costs no time
    with contextlib.ExitStack() as stack:
        if options.out and not RankInfo.current().rank:
            path = Path(options.out).expanduser()
            output = Output(path, "JSON", [".json"], overwrite=config.overwrite)
            stack.enter_context(guard(output, job.inputs(corpora)))
        launch(Doctor(job, options), config)


@dataclass
class Findings:
    group: ProcessGroup
    reported: list[Finding] = field(default_factory=list)

    def add(self, of_this_rank: list[Finding]) -> None:
        """Every rank calls it, and gets every rank's. Those that read alike are kept once."""
        gathered = self.group.gather(of_this_rank)
        for finding in {(f.topic, f.text): f for f in gathered}.values():
            self.reported.append(finding)
            mark = "  <- PROBLEM" if finding.problem else ""
            logger.info(f"{finding.topic:12}{finding.text}{mark}")

    @property
    def problems(self) -> list[str]:
        return list(dict.fromkeys(finding.problem for finding in self.reported if finding.problem))


@dataclass
class Doctor:
    """What each rank runs."""

    job: Job
    options: Config

    def __call__(self, group: ProcessGroup) -> bool:
        findings = Findings(group)
        with results_on_stdout():
            self._examine(group, findings)
            if not findings.problems:
                logger.info("Nothing is wrong.")
        group.on_main(lambda: self._write(findings))
        require(not findings.problems, " ".join(findings.problems))
        return True

    def _examine(self, group: ProcessGroup, findings: Findings) -> None:
        config = self.job.config
        findings.add(machine.software())
        unusable = []
        try:
            device = pick_device(config.trainer.device, group.info.local_rank)
            precision = pick_precision(config.trainer.precision, capability_of(device))
        except W2VError as error:
            unusable = [Finding("device", f"rank {group.rank}: unusable", problem=str(error))]
        findings.add(unusable)
        if findings.problems:
            return

        with tuned_for(device, training=True), torch.enable_grad():
            findings.add([machine.describe_device(device, group, precision)])
            findings.add([] if group.info.local_rank else [machine.shared_memory(device, group)])
            folder = machine.nearest_folder(config.run_path)
            free = group.on_main(lambda: shutil.disk_usage(folder).free)
            findings.add(
                [Finding("disk", f"{size(free)} free for {config.run_dir}", {"free": free})]
            )
            if findings.problems:
                return
            findings.add([machine.reduction(device, group)])
            precisions = list(dict.fromkeys([*machine.precisions_of(device), precision]))
            avoided = OPS if config.trainer.ops == "plain" else config.trainer.plain_ops
            findings.add(compare_ops(device, precisions, list(avoided)))
        if findings.problems:
            return

        preset = self.job.defaults["presets"]["model"]
        logger.info(
            f"\nTrying model={preset} on data={as_typed(config.data)}, in a folder that is "
            "then removed. `w2v check` lists any audio that cannot be used."
        )
        with contextlib.ExitStack() as resources:
            # Beside the run's own folder, as every node must see it and its disk is on trial too.
            scratch = group.on_main(lambda: _scratch(folder, resources))
            resources.enter_context(console_log())  # the scope of the trial's log file
            if not group.is_main:
                resources.enter_context(muted())
            settings = self.job.settings | {"run_dir": scratch, "tracker": None}
            trainer, forecast, _ = set_up(replace(self.job, settings=settings), group, resources)
            seconds = self.options.trial_seconds
            for measured in try_training(trainer, forecast, seconds, config.run_dir, free):
                findings.add(measured if group.is_main else [])

    def _write(self, findings: Findings) -> None:
        if self.options.out:
            report = _FORMAT | {"findings": [asdict(finding) for finding in findings.reported]}
            write_text(Path(self.options.out).expanduser(), json.dumps(report, indent=2) + "\n")


def _scratch(parent: Path, resources: contextlib.ExitStack) -> str:
    try:
        folder = tempfile.TemporaryDirectory(None, ".doctor-", parent, ignore_cleanup_errors=True)
    except OSError as error:
        raise write_error(parent, error) from error
    return resources.enter_context(folder)
