"""What rank 0 tells the user: rows of metrics, rejects, alarms and the progress bar."""

import logging
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import numpy as np
import torch

from w2v.data.rejects import RejectLog
from w2v.tasks.base import Sums, Task, summary_of
from w2v.training.alarms import Health
from w2v.training.config import TrainConfig
from w2v.training.metrics import PHASES, MetricsLog, Row, json_safe
from w2v.training.step import Outcome, PhaseTimes
from w2v.training.trackers import Tracker
from w2v.training.verdict import Verdict, describe_scores
from w2v.utils.devices import peak_memory_gib
from w2v.utils.log import Bar, bar, list_files
from w2v.utils.settings import SAMPLE_RATE, flatten

logger = logging.getLogger(__name__)

_REJECTS_SHOWN = 10  # rejected.tsv has them all


@dataclass
class Report:
    """One update, as the loop hands it over."""

    outcome: Outcome
    times: PhaseTimes
    seconds: float
    row: Row  # values that are not averaged: the update, its epoch, the rate, validation
    logged: bool = False


class Monitor:
    """The monitor of every rank but rank 0. It does nothing."""

    def start(self, last_update: int) -> None: ...
    def reject(self, rejects: list[tuple[str, str]]) -> None: ...
    def record(self, report: Report, always_log: bool) -> None: ...
    def record_start(self, row: Row) -> None: ...
    def flush(self) -> None: ...
    def announce_verdict(self) -> str | None: ...
    def close(self) -> None: ...
    def load_state_dict(self, state: dict[str, Any]) -> None: ...

    def shows_collapse(self, validation: Row) -> bool:
        return False

    def stands_for_best(self) -> bool:
        return False

    def state_dict(self) -> dict[str, Any]:
        return {}


class MainMonitor(Monitor):
    def __init__(
        self,
        config: TrainConfig,
        task: Task,
        device: torch.device,
        resumed_at: int,  # -1 for a new run
        rejects: RejectLog,
    ) -> None:
        self.task = task
        self.device = device
        self.resumed_at = resumed_at
        self.last_update = 0
        self.log_every = config.trainer.log_every
        settings = flatten(config.to_dict())
        self.metrics = MetricsLog(config.run_path, resumed_at, settings)
        self.rejects = rejects
        self.health = Health(type(task), config.trainer.patience)
        for row in self.metrics.rows:
            self.health.observe(row)
        # It sees each row that is added, and is asked only when the run has ended.
        self._verdict = Verdict(type(task), settings, self.metrics.rows, is_finished=True)
        self._sums: Sums = {}  # the task's metrics, since the last row
        self._totals: dict[str, float] = {}  # times and counts, since the last row
        self._counters = {"skipped_updates": 0, "fp32_redos": 0}
        self._pending: Report | None = None
        self._warned: set[str] = set()
        self._rejects_shown = 0
        self._bar = Bar(disable=True)
        self._tracker = Tracker(config.tracker, config.run_path) if config.tracker else None

    def start(self, last_update: int) -> None:
        self.last_update = last_update
        self._bar = bar("training", "update", last_update, max(0, self.resumed_at))

    def reject(self, rejects: list[tuple[str, str]]) -> None:
        for where, reason in self.rejects.add(rejects):
            self._rejects_shown += 1
            if self._rejects_shown <= _REJECTS_SHOWN:
                logger.info(f"rejected {where} ({reason})")

    def record(self, report: Report, always_log: bool) -> None:
        """On a GPU an update's numbers are read after the next update, which needs no wait."""
        self._add_pending()
        update = report.row["update"]
        report.logged = always_log or update == 1 or update % self.log_every == 0
        self._pending = report
        self._bar.update()
        if not report.outcome.applied:
            _explain_skip(report)
        if self.device.type != "cuda":
            self._add_pending()

    def record_start(self, row: Row) -> None:
        """The validation before the first update. It has no training loss, and no times."""
        counts = {"rejected_files": len(self.rejects), **self._counters}
        row = json_safe(row | {"epoch": 0, "loss": None} | counts)
        row["alarms"] = self.health.observe(row)
        self.metrics.write(row)
        logger.info(_lines(row, self.last_update, self.task))

    def flush(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        self._add_pending()
        self.metrics.sync()

    def shows_collapse(self, validation: Row) -> bool:
        return self.health.shows_collapse(validation)

    def stands_for_best(self) -> bool:
        return self._verdict.stands_for_best

    def announce_verdict(self) -> str | None:
        """Log it, or return it if the run has failed."""
        if self._verdict.has_failed:
            return str(self._verdict)
        logger.info(f"Verdict: {self._verdict}")
        return None

    def close(self) -> None:
        self._bar.close()
        if self._tracker:
            self._tracker.close()
        self.metrics.close()

    def state_dict(self) -> dict[str, Any]:
        sums = {name: torch.tensor(value) for name, value in self._sums.items()}
        return {"sums": sums, "totals": dict(self._totals), "counters": dict(self._counters)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._sums = {name: np.asarray(value) for name, value in state["sums"].items()}
        self._totals = state["totals"]
        self._counters = state["counters"]

    def _add_pending(self) -> None:
        if not (report := self._pending):
            return
        self._pending = None
        outcome = report.outcome
        self._counters["skipped_updates"] += not outcome.applied
        self._counters["fp32_redos"] += outcome.redone_in_fp32
        for name, value in outcome.sums.items():
            added = value if outcome.applied else np.zeros_like(value)
            self._sums[name] = self._sums.get(name, 0) + added
        totals = report.times.seconds() | {
            "data_wait": outcome.data_wait,
            "seconds": report.seconds,
            "samples": outcome.samples,
            "updates": 1,
            "applied": outcome.applied,
            "grad_norm": 0.0 if outcome.grad_norm is None else float(outcome.grad_norm),
        }
        self._totals = {name: self._totals.get(name, 0.0) + v for name, v in totals.items()}
        if report.logged:
            self._log(report.row)
            self._sums = {}
            self._totals = {}

    def _log(self, fixed: Row) -> None:
        totals = self._totals
        row = json_safe(
            fixed
            | summary_of(self.task, self._sums)
            | {
                "grad_norm": totals["grad_norm"] / totals["applied"] if totals["applied"] else None,
                "audio_seconds_per_second": totals["samples"] / SAMPLE_RATE / totals["seconds"],
                **{f"{phase}_seconds": totals[phase] / totals["updates"] for phase in PHASES},
                "data_wait_share": totals["data_wait"] / totals["seconds"],
                "reduce_share": totals["reduce"] / totals["seconds"],
                "memory_gib": peak_memory_gib(self.device),
                "rejected_files": len(self.rejects),
                **self._counters,
            }
        )
        row["alarms"] = self.health.observe(row)
        self.metrics.write(row)
        if self._tracker:
            self._tracker.warn_if_failed()
        if row["loss"] is not None:
            self._bar.set_postfix_str(f"loss {row['loss']:.3f}", refresh=False)
        remaining = (self.last_update - row["update"]) * totals["seconds"] / totals["updates"]
        logger.info(
            _lines(row | {"eta": timedelta(seconds=round(remaining))}, self.last_update, self.task)
        )
        for sample in row.get("samples", [])[:1]:  # the report and TensorBoard show the rest
            for name, text in sample.items():
                logger.info(f"  {name + ':':12}{text[:200]}")
        self._warn(row)

    def _warn(self, row: Row) -> None:
        """Each alarm warns once a launch. A fatal one warns again if it clears and returns."""
        for name, alarm in self.health.alarms.items():
            if name in row["alarms"] and name not in self._warned:
                self._warned.add(name)
                logger.warning(f"at update {row['update']}: {alarm.advice}")
            elif name not in row["alarms"] and alarm.is_fatal:
                self._warned.discard(name)


def _explain_skip(report: Report) -> None:
    outcome = report.outcome
    if not outcome.culprits:
        cause = "none of its audio could be used"
    elif outcome.failed:
        cause = f"the loss or gradient is not finite for {list_files(outcome.culprits)}"
    else:
        scale = f"the loss scale is now {report.row['loss_scale']:g}"
        cause = f"fp16 overflowed and {scale}; it held {list_files(outcome.culprits)}"
    logger.info(f"update {report.row['update']} skipped: {cause}")


def _lines(row: Row, last_update: int, task: Task) -> str:
    """One line for training. Validation, and each score of the features, get one under it."""
    formats = {
        "loss": "loss {:.4f}",
        "chance": "(chance {:.3f})",
        "valid_loss": "loss {:.4f}",
        "valid_chance": "(chance {:.3f})",
        **{name: display.line for name, display in task.displays.items() if display.line},
        "lr": "lr {:.2e}",
        "audio_seconds_per_second": "{:.0f} audio s/s",
        "eta": "eta {}",
    }
    training = [f"update {row['update']}/{last_update}"]
    validation: list[str] = []
    for name, text in formats.items():
        if row.get(name) is not None:
            (validation if name.startswith("valid_") else training).append(text.format(row[name]))
    counters = {"rejected": row["rejected_files"], "skipped": row["skipped_updates"]}
    training += [f"{name} {count}" for name, count in counters.items() if count]
    lines = ["  ".join(training)]
    if validation:
        lines.append("validation: " + "  ".join(validation))
    return "\n  ".join(lines + describe_scores(row))
