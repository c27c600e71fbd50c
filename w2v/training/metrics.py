"""metrics.jsonl and TensorBoard."""

import json
import math
import os
import re
import time
from pathlib import Path
from typing import Any

from w2v.errors import W2VError
from w2v.evaluation.scores import SCORES
from w2v.utils.files import append_text, whole_lines, write_error, write_text
from w2v.utils.settings import map_nested

FILE_NAME = "metrics.jsonl"
Row = dict[str, Any]
NUMBERED = re.compile(r"(.+)_(\d+)")  # a member of a family, such as accuracy_step_3
PHASES = ("data_wait", "forward", "backward", "reduce", "optimizer")
_OPTIM = ("epoch", "lr", "grad_norm", "loss_scale", "skipped_updates", "fp32_redos")
_SYSTEM = (
    "audio_seconds_per_second",
    "data_wait_share",
    "reduce_share",
    "memory_gib",
    "rejected_files",
)


def read_rows(run: Path) -> list[Row]:
    path = run / FILE_NAME
    rows = []
    for number, line in enumerate(whole_lines(path), 1):
        try:
            if line.strip("\0 "):  # a power cut can leave zeros
                rows.append(json.loads(line))
        except ValueError as error:
            raise W2VError(f"{path}, line {number}, is not JSON. Delete that line.") from error
    return rows


def scalars(row: Row) -> dict[str, float]:
    """A row's numbers under grouped tags, such as train/loss, valid/loss and system/memory_gib."""
    numbers = {name: value for name, value in row.items() if isinstance(value, int | float)}
    return {_tag(name): value for name, value in numbers.items() if name != "update"}


def is_task_metric(name: str, value: object) -> bool:
    """Whether a row's value is a number that the task gave."""
    is_number = isinstance(value, int | float) and name != "update"
    return is_number and _tag(name).startswith(("train", "valid"))


def _tag(name: str) -> str:
    group, _, rest = name.partition("_")
    if group not in ("valid", "probe", "rank", "evaluate"):
        is_system = name in _SYSTEM or name.removesuffix("_seconds") in PHASES
        group = "system" if is_system else "optim" if name in _OPTIM else "train"
        rest = name
    score = next((score for score in SCORES if name.startswith(f"evaluate_{score}")), None)
    if score:  # its layers and baselines get a group to themselves
        return f"evaluate_{score}/{rest.removeprefix(score).lstrip('_') or 'best'}"
    if member := NUMBERED.fullmatch(rest):  # a family gets a group to itself
        return f"{group}_{member[1]}/{member[2]}"
    return f"{group}/{rest}"


class MetricsLog:
    def __init__(self, run: Path, resumed_at: int, settings: dict[str, Any]) -> None:
        """Rows after `resumed_at` are dropped: those updates are about to be done again."""
        # Slow to import, and only rank 0 needs it.
        from torch.utils.tensorboard import SummaryWriter, summary

        self.path = run / FILE_NAME
        self.rows = [row for row in read_rows(run) if row["update"] <= resumed_at]
        write_text(self.path, "".join(json.dumps(row) + "\n" for row in self.rows))
        # An absolute path, so that TensorBoard takes nothing in it for a URL.
        folder = str(run.absolute() / "tensorboard")
        # TensorBoard orders its files by their names, which begin with a time in whole seconds.
        if any(Path(folder).glob(f"events.out.tfevents.{int(time.time())}.*")):
            time.sleep(1 - time.time() % 1)
        self._board = SummaryWriter(folder, purge_step=resumed_at + 1)
        # The settings are written by hand, because `add_hparams` would start a second run.
        plain = {k: v if isinstance(v, int | float) else str(v) for k, v in settings.items()}
        assert self._board.file_writer
        for part in summary.hparams(plain, {"train/loss": 0, "valid/loss": 0}):
            self._board.file_writer.add_summary(part, resumed_at + 1)

    def write(self, row: Row) -> None:
        append_text(self.path, json.dumps(row, allow_nan=False) + "\n")
        self.rows.append(row)
        try:
            for tag, value in scalars(row).items():
                self._board.add_scalar(tag, value, row["update"])
            if samples := row.get("samples"):
                # Indented, so that TensorBoard shows the text as it is and not as Markdown.
                lines = [f"    {name}: {text}" for pair in samples for name, text in pair.items()]
                self._board.add_text("samples", "\n".join(lines), row["update"])
        except OSError as error:
            raise write_error(self.path, error) from error

    def sync(self) -> None:
        """Called before each save, so that no checkpoint is ahead of the logs."""
        try:
            self._board.flush()
            with self.path.open("a") as file:
                os.fsync(file.fileno())
        except OSError as error:
            raise write_error(self.path, error) from error

    def close(self) -> None:
        try:
            self._board.close()
        except OSError as error:
            raise write_error(self.path.with_name("tensorboard"), error) from error


def json_safe(row: Row) -> Row:
    """JSON has no NaN. A value that is undefined, such as a mean of nothing, becomes null."""
    return map_nested(lambda v: None if isinstance(v, float) and not math.isfinite(v) else v, row)
