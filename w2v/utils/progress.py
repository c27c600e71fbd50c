"""Lines and bars for the user, and signs of life for whatever enforces a deadline."""

import contextlib
import sys
from collections.abc import Callable
from pathlib import Path

from tqdm import tqdm

tqdm.monitor_interval = 0  # its thread would hold a lock across the loader's forks

_on_tick: Callable[[], None] | None = None
_log_file: Path | None = None
_speaks = True


def tick() -> None:
    """Long work calls this now and then, so that slow is not taken for stuck."""
    if _on_tick:
        _on_tick()


def on_tick(callback: Callable[[], None] | None) -> None:
    global _on_tick
    _on_tick = callback


def set_output(speaks: bool = True, log_file: Path | None = None) -> None:
    """Silence this process (all ranks but the first), or copy its lines to a file."""
    global _speaks, _log_file
    _speaks, _log_file = speaks, log_file


def say(line: str, any_rank: bool = False) -> None:
    if not (_speaks or any_rank):
        return
    # A closed terminal or a full disk is no reason to lose a run over a log line.
    with contextlib.suppress(OSError):
        tqdm.write(printable(line), file=sys.stdout)
        sys.stdout.flush()
    record(line)


def record(line: str) -> None:
    """Write to the log file alone."""
    if _log_file:
        with contextlib.suppress(OSError), _log_file.open("a", encoding="utf-8") as log:
            log.write(printable(line) + "\n")


def printable(text: str) -> str:
    """Escape what a file name could smuggle to a terminal: control codes and stray bytes."""
    return "".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in text)


def bar(description: str, unit: str, total: int | None = None, initial: int = 0) -> tqdm:
    """A progress bar with an ETA, drawn on a terminal only."""
    shown = _speaks and sys.stderr.isatty()
    return tqdm(
        desc=description, unit=unit, total=total, initial=initial, disable=not shown, leave=False
    )
