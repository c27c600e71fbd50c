"""metrics.jsonl and TensorBoard."""

import json
import math
import os
from pathlib import Path
from typing import Any

from w2v.errors import W2VError
from w2v.utils.files import append_text, whole_lines, write_error, write_text

FILE_NAME = "metrics.jsonl"
Row = dict[str, Any]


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


class MetricsLog:
    def __init__(self, run: Path, resumed_at: int) -> None:
        """Rows after `resumed_at` are dropped: those updates are about to be done again."""
        from torch.utils.tensorboard import (
            SummaryWriter,
        )  # slow to import, and only rank 0 needs it

        self.path = run / FILE_NAME
        self.earlier = [row for row in read_rows(run) if row["update"] <= resumed_at]
        write_text(self.path, "".join(json.dumps(row) + "\n" for row in self.earlier))
        # An absolute path, so that TensorBoard takes nothing in it for a URL.
        folder = str(run.absolute() / "tensorboard")
        self._board = SummaryWriter(folder, purge_step=resumed_at + 1)

    def write(self, row: Row) -> None:
        append_text(self.path, json.dumps(row, allow_nan=False) + "\n")
        try:
            for name, value in row.items():
                if isinstance(value, int | float) and name != "update":
                    self._board.add_scalar(name, value, row["update"])
            if samples := row.get("samples"):
                # Indented, so that TensorBoard shows the text as it is and not as Markdown.
                lines = [f"    {name}: {text}" for pair in samples for name, text in pair.items()]
                self._board.add_text("samples", "\n".join(lines), row["update"])
        except OSError as error:
            raise write_error(self.path, error) from error

    def sync(self) -> None:
        """Before a checkpoint, so that no checkpoint is ahead of the logs."""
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
    return {
        name: None if isinstance(value, float) and not math.isfinite(value) else value
        for name, value in row.items()
    }
