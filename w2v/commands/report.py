"""`w2v report`: one self-contained HTML page about one run or several."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from w2v.checkpoints.folder import run_files
from w2v.errors import require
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
        None, "a run's folder, or [several,to,compare]", common=True, role="input"
    )
    out: str | None = setting(
        None, "the page; null: report.html in the first run", common=True, role="output"
    )

    def folders(self) -> list[Path]:
        folders = [Path(path).expanduser() for path in as_paths(self.run_dir) or []]
        require(folders, "Say which run: w2v report run_dir=DIR, or run_dir=[A,B] to compare.")
        for folder in folders:
            require(
                (folder / "config.yaml").is_file(),
                f"{folder} is not a run folder: it has no config.yaml. Give the run_dir of a "
                "`w2v train`.",
            )
        return folders

    def output(self) -> Output:
        out = Path(self.out).expanduser() if self.out else self.folders()[0] / "report.html"
        return Output(out, "an HTML page", [".html", ".htm"], overwrite=self.overwrite)


def run(config: Config) -> None:
    folders = config.folders()
    output = config.output()
    inputs = [file for folder in folders for file in run_files(folder)]
    with guard(output, [*paths_of(config, "input"), *inputs]) as add_inputs:
        runs = list(map(read_run, folders, names_of(folders)))
        indexes = [record.index for record in runs if record.index is not None]
        add_inputs(path for index in indexes for path in (*index.shards, *index.audio_files()))
        write_text(output.path, render(runs))
    for record in runs:
        logger.info(f"{record.path}: {record.verdict()}")
    logger.info(f"Wrote {output.path}")
