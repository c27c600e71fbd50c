"""Stand-ins until the run's set-up and the commands about runs have their final form."""

from types import SimpleNamespace

from w2v.evaluation.probe import Probe, ProbeConfig
from w2v.recipes.feature_cache import FrozenFeatures
from w2v.recipes.finetuning import fit_to_labels, fit_to_start
from w2v.registry import TASKS
from w2v.tasks.asr.finetuning import FinetuningTask
from w2v.training import build
from w2v.training.config import TrainConfig
from w2v.training.distributed.launch import launch
from w2v.utils.settings import from_dict


def is_downstream(task):
    return task in TASKS and issubclass(TASKS[task].module, FinetuningTask)


def Job(settings, defaults, source, probe=None):
    job = build.Job(settings, defaults)
    job.source = source
    if is_downstream(settings["task"]["name"]):
        job.make_cache, job.fit_recipe, job.survey = FrozenFeatures, fit_to_labels, fit_to_start
    elif probe["train"] or probe["test"]:
        job.probe = Probe(from_dict(ProbeConfig, probe, "probe"))
        job.probe.check()
    return job


def command(name):
    if name == "check.command":
        from w2v.commands.check import command as m

        return SimpleNamespace(Config=m.CheckConfig, run=m.check)
    if name == "doctor.command":
        from w2v.commands.doctor import command as m

        def run(job, options):
            doctor = m.Doctor(job, options, job.defaults["presets"]["model"])
            launch(doctor, TrainConfig.from_dict(job.settings))

        return SimpleNamespace(Config=m.DoctorConfig, run=run)
    if name == "probe":
        from w2v.commands import probe as m

        return SimpleNamespace(Config=m.ProbeCommand, run=m.probe_checkpoint)
    if name == "report":
        from w2v.commands.report import page as m

        return SimpleNamespace(Config=m.ReportConfig, run=m.write_report)
