"""The checks in order, on every rank. A problem ends them where later ones would only fail too."""

import contextlib
import json
import logging
import shutil
import tempfile
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import torch

from w2v.commands.doctor import machine
from w2v.commands.doctor.findings import Finding, Findings
from w2v.commands.doctor.ops import compare_ops
from w2v.commands.doctor.trial import try_training
from w2v.errors import W2VError, require
from w2v.ops.backend import OPS, tuned_for
from w2v.training.build import Job, build_trainer
from w2v.training.config import TrainConfig
from w2v.training.distributed.process_group import ProcessGroup
from w2v.utils.devices import capability_of, pick_device, pick_precision
from w2v.utils.files import write_error, write_text
from w2v.utils.log import console_log, muted, results_on_stdout, size
from w2v.utils.settings import Settings, as_typed, check_range, setting

logger = logging.getLogger(__name__)

_FORMAT = {"format": "w2v doctor", "version": 1}


@dataclass
class DoctorConfig(Settings):
    out: str | None = setting(None, "a .json file for the figures", common=True, role="output")
    trial_seconds: float = setting(15.0, "how long the model is timed; the loader gets half")

    def __post_init__(self) -> None:
        check_range("", self, "trial_seconds", above=0, below=3600)


@dataclass
class Doctor:
    job: Job
    options: DoctorConfig
    preset: str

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
        config = TrainConfig.from_dict(self.job.settings)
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

        logger.info(
            f"\nTrying model={self.preset} on data={as_typed(config.data)}, in a folder that is "
            "then removed. `w2v check` lists any audio that cannot be used."
        )
        with contextlib.ExitStack() as resources:
            # Beside the run's own folder, as every node must see it and its disk is on trial too.
            scratch = group.on_main(lambda: _scratch(folder, resources))
            resources.enter_context(console_log())  # the scope of the trial's log file
            if not group.is_main:
                resources.enter_context(muted())
            settings = self.job.settings | {"run_dir": scratch, "tracker": None}
            trainer = build_trainer(replace(self.job, settings=settings), group, resources)
            trainer.config.run_dir = config.run_dir  # for the messages
            for own in try_training(trainer, self.options.trial_seconds, free):
                findings.add(own if group.is_main else [])

    def _write(self, findings: Findings) -> None:
        if self.options.out:
            report = _FORMAT | {"findings": [asdict(finding) for finding in findings.found]}
            write_text(Path(self.options.out).expanduser(), json.dumps(report, indent=2) + "\n")


def _scratch(parent: Path, resources: contextlib.ExitStack) -> str:
    try:
        folder = tempfile.TemporaryDirectory(None, ".doctor-", parent, ignore_cleanup_errors=True)
    except OSError as error:
        raise write_error(parent, error) from error
    return resources.enter_context(folder)
