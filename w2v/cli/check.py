"""w2v check"""

from dataclasses import dataclass
from typing import Any

from w2v.cli.hydra_app import run_hydra
from w2v.cli.train import GROUP_SCHEMAS, RunSchema, run_config
from w2v.train.audit import audit


@dataclass
class CheckSchema(RunSchema):
    decode: bool | None = None  # read every sample too; None: if the corpus is small
    out: str | None = None  # a file for the whole list of rejects


def main(arguments: list[str]) -> None:
    run_hydra("check", {"run": CheckSchema, **GROUP_SCHEMAS}, arguments, _job)


def _job(values: dict[str, Any]) -> None:
    decode, out = values.pop("decode"), values.pop("out")
    audit(run_config(values), decode, out)
