"""w2v check"""

from dataclasses import dataclass
from typing import Any

from w2v.cli.finetune import FILE_KEYS, FinetuneSchema, completed, finetuning_config
from w2v.cli.hydra_app import run_hydra
from w2v.cli.overrides import value_of
from w2v.cli.train import FINETUNING_TASKS, GROUP_SCHEMAS, RunSchema, run_config, with_model
from w2v.report.check import audit


@dataclass
class _Audit:
    decode: bool | None = None  # read every sample too; None: if the corpus is small
    out: str | None = None  # a file for the whole list of rejects


@dataclass
class CheckSchema(_Audit, RunSchema):
    pass


@dataclass
class CheckFinetuneSchema(_Audit, FinetuneSchema):
    pass


def main(arguments: list[str]) -> None:
    """Takes the settings of `w2v train`, or of `w2v finetune` if any is one of its own."""
    finetunes = value_of("task", arguments) in FINETUNING_TASKS or any(
        value_of(key, arguments) for key in ("checkpoint", "head", *FILE_KEYS)
    )

    def job(values: dict[str, Any]) -> None:
        decode, out = values.pop("decode"), values.pop("out")
        audit(finetuning_config(values) if finetunes else run_config(values), decode, out)

    if finetunes:
        run_hydra(
            "finetune", {"run": CheckFinetuneSchema, **GROUP_SCHEMAS}, completed(arguments), job
        )
    else:
        run_hydra("check", {"run": CheckSchema, **GROUP_SCHEMAS}, with_model(arguments), job)
