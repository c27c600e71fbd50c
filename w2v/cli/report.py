"""w2v report"""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from w2v.cli.hydra_app import run_simple
from w2v.errors import require
from w2v.report.page import render
from w2v.report.run import read_run
from w2v.utils.files import write_text
from w2v.utils.settings import as_paths

logger = logging.getLogger(__name__)


@dataclass
class ReportConfig:
    run_dir: Any = None  # one run folder, or [several,to,compare]
    out: str | None = None  # None: report.html in the first


def main(arguments: list[str]) -> None:
    run_simple("report", ReportConfig, arguments, _job)


def _job(config: ReportConfig) -> None:
    folders = [Path(path).expanduser() for path in as_paths(config.run_dir) or []]
    require(folders, "Say which run: w2v report run_dir=DIR, or run_dir=[A,B] to compare.")
    runs = [read_run(folder) for folder in folders]
    out = Path(config.out).expanduser() if config.out else folders[0] / "report.html"
    write_text(out, render(runs))
    for run in runs:
        logger.info(f"{run.path}: {run.verdict()}")
    logger.info(f"Wrote {out}")
