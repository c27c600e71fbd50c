"""`w2v report`: one self-contained HTML page about one run or several."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from w2v.checkpoints.folder import run_files
from w2v.errors import require
from w2v.training.report.comparison import comparison_table
from w2v.training.report.page import render
from w2v.training.report.records import names_of, read_run
from w2v.utils.files import write_text
from w2v.utils.outputs import Output, guard
from w2v.utils.settings import (
    CommandConfig,
    as_paths,
    paths_of,
    setting,
)

logger = logging.getLogger(__name__)


@dataclass
class Config(CommandConfig):
    run_dir: Any = setting(
        None, "a run's folder, a sweep's, or [several,to,compare]", common=True, role="input"
    )
    out: str | None = setting(
        None, "the page; null: report.html in the first folder", common=True, role="output"
    )

    def folders(self) -> list[Path]:
        folders = [Path(path).expanduser() for path in as_paths(self.run_dir) or []]
        require(folders, "Say which run: w2v report run_dir=DIR, or run_dir=[A,B] to compare.")
        return folders

    def output(self) -> Output:
        out = Path(self.out).expanduser() if self.out else self.folders()[0] / "report.html"
        return Output(out, "an HTML page", [".html", ".htm"], overwrite=self.overwrite)


def run(config: Config) -> None:
    folders = [job for folder in config.folders() for job in _runs_in(folder)]
    output = config.output()
    inputs = [file for folder in folders for file in run_files(folder)]
    with guard(output, [*paths_of(config, "input"), *inputs]) as add_inputs:
        runs = list(map(read_run, folders, names_of(folders)))
        indexes = [record.index for record in runs if record.index is not None]
        add_inputs(path for index in indexes for path in (*index.shards, *index.audio_files()))
        write_text(output.path, render(runs))
    for record in runs:
        logger.info(f"{record.path}: {record.verdict}")
    if len(runs) > 1:
        table = comparison_table(runs)
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        for row in table:
            logger.info("  ".join(map(str.ljust, row, widths)).rstrip())
    logger.info(f"Wrote {output.path}")


def _runs_in(folder: Path) -> list[Path]:
    """The folder itself, or a sweep's numbered jobs, which may lie one folder further down."""
    if (folder / "config.yaml").is_file():
        return [folder]
    files = [*folder.glob("*/config.yaml"), *folder.glob("*/*/config.yaml")]
    jobs = [file.parent for file in files if file.parent.name.isdecimal()]
    require(
        jobs,
        f"{folder} is not a run folder: it has no config.yaml, nor the jobs of a sweep. Give the "
        "run_dir of a `w2v train`.",
    )
    return sorted(jobs, key=lambda job: (int(job.name), job))
