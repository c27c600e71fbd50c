"""What can be said of a run from its logged rows. The log, the exit status and the report agree."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any, NamedTuple

from w2v.evaluation.scores import SCORES, beats
from w2v.tasks.base import Row, Task, is_at_chance, loss_has_fallen
from w2v.training.alarms import alarms_of

_FEWEST_UPDATES = 100  # before which even a run that stopped early is too short to judge
BASELINE_SUFFIXES = {"log-mel": "log_mel", "random weights": "random"}


class Comparison(NamedTuple):
    """A score of the features that is logged with NAME_log_mel and NAME_random beside it."""

    title: str
    format: str
    lower_is_better: bool


COMPARISONS = {
    f"evaluate_{name}": Comparison(score.title, f"{{:.{score.digits}f}}", score.lower_is_better)
    for name, score in SCORES.items()
}
COMPARISONS["probe_accuracy"] = Comparison("probe accuracy", "{:.1%}", lower_is_better=False)
# Random weights often have the higher rank, so a rank says nothing of usefulness.
_USEFULNESS = [name for name in COMPARISONS if name != "evaluate_rank"]


class State(str, Enum):
    TOO_EARLY = "Too early to tell"
    TOO_SHORT = "Too short to judge"
    LOSS_FALLS = "The loss falls, but usefulness is not measured"
    BETTER = "Better than both baselines"
    NO_BETTER = "No better than a baseline"
    LEARNT = "Learnt"
    NO_BETTER_THAN_START = "No better than at the start"
    NOT_LEARNT = "Did not learn"
    COLLAPSED = "Collapsed"
    DIVERGED = "Diverged"
    FAILED = "Failed"  # by a fatal alarm of a plug-in's


FAILURES = (State.NOT_LEARNT, State.COLLAPSED, State.DIVERGED, State.FAILED)
_BY_ALARM = {"collapse": State.COLLAPSED, "divergence": State.DIVERGED, "stuck": State.NOT_LEARNT}
_LOSS_FORMATS = {
    "loss": "loss {:.3f}",
    "chance": "(chance {:.3f})",
    "valid_loss": "validation loss {:.3f}",
    "valid_chance": "(chance {:.3f})",
}


@dataclass
class Verdict:
    task: type[Task]
    settings: Mapping[str, Any]  # by dotted key
    rows: Sequence[Row]
    is_finished: bool

    @property
    def alarms(self) -> list[str]:
        """Those that hold at the last row."""
        return self.rows[-1].get("alarms", []) if self.rows else []

    @property
    def update(self) -> int:
        return self.rows[-1]["update"] if self.rows else 0

    @property
    def has_failed(self) -> bool:
        return self.state in FAILURES

    @property
    def stands_for_best(self) -> bool:
        """Whether the finished run's folder means best.pt, and not last.pt."""
        return self.has_failed or self._prefers_best

    @property
    def values(self) -> Row:
        """The validation that is judged: best.pt's where that is the result, or else the latest."""
        if self._prefers_best and self._best:
            return self._best
        return _validation_of(self._latest_validation)

    @property
    def state(self) -> State:
        if self._fatal_alarm:
            return _BY_ALARM.get(self._fatal_alarm, State.FAILED)
        if not self.is_finished and self._latest_validation.get("update", 0) <= self._warm_up:
            return State.TOO_EARLY

        values = self.values
        error_rate = self.task.error_rate
        if error_rate and values.get(error_rate) is not None:
            if is_at_chance(error_rate, values):
                return self._without_progress
            start = self._start.get(error_rate)
            has_improved = start is None or values[error_rate] < start
            return State.LEARNT if has_improved else State.NO_BETTER_THAN_START
        if any(values.get(name) is not None for name in _USEFULNESS):
            if not _beaten_scores(values):
                return State.BETTER
            return State.NO_BETTER if self.update > self._warm_up else State.TOO_SHORT
        return State.LOSS_FALLS if loss_has_fallen(self.rows) else self._without_progress

    def __str__(self) -> str:
        """Only an alarm that fails the run gives its advice again. The rest have warned."""
        state = self.state
        if not self.rows:
            return f"{state.value}. No update has been logged yet."
        beaten = f", by {', '.join(_beaten_scores(self.values))}" * (state is State.NO_BETTER)
        latest = {name: v for row in self.rows for name, v in row.items() if v is not None}
        best_is_earlier = self._best and self._best["updates"] != [self.update]
        loads_other_weights = self.stands_for_best and best_is_earlier
        if loads_other_weights:  # the features' scores are long, so only the result has them
            latest = {name: value for name, value in latest.items() if name not in COMPARISONS}
        sentences = [f"{state.value}{beaten}.", f"At update {self.update}: {self._facts(latest)}."]
        if self.update and self._start and not is_at_chance(self.task.error_rate, self._start):
            sentences.append(f"At the start: {self._facts(self.rows[0])}.")
        if loads_other_weights:
            sentences.append(self._describe_best())
        if state is State.TOO_SHORT:
            sentences.append("Raise trainer.max_updates.")
        elif self._fatal_alarm:
            sentences.append(alarms_of(self.task)[self._fatal_alarm].advice)
        elif self.has_failed and self.alarms:
            sentences.append("The warnings in its train.log say what to try.")
        return " ".join(sentences)

    @property
    def _fatal_alarm(self) -> str | None:
        fatal = (name for name, alarm in alarms_of(self.task).items() if alarm.is_fatal)
        return next((name for name in fatal if name in self.alarms), None)

    @property
    def _start(self) -> Row:
        """The validation before the first update, if there was one."""
        return {} if self.rows[0]["update"] else _validation_of(self.rows[0])

    @property
    def _best(self) -> Row:
        """best.pt's updates and scores, which only a finished run's last row has."""
        return self.rows[-1].get("best", {}) if self.rows else {}

    @property
    def _prefers_best(self) -> bool:
        return bool(self.settings.get("trainer.best_by")) or self.task.prefers_best(self.alarms)

    @property
    def _latest_validation(self) -> Row:
        marks = {"valid_loss", "rank_c", *COMPARISONS}
        return next((row for row in reversed(self.rows) if marks & row.keys()), {})

    @property
    def _warm_up(self) -> int:
        updates = self.settings.get("optim.warmup_updates")
        return (self.settings.get("trainer.max_updates") or 0) // 10 if updates is None else updates

    @property
    def _without_progress(self) -> State:
        """A run has had time to learn after trainer.patience updates, or once it has stalled."""
        if self.update >= self.settings.get("trainer.patience", 0):
            return State.NOT_LEARNT
        if not self.is_finished:
            return State.TOO_EARLY
        is_cut_short = self.update < (self.settings.get("trainer.max_updates") or 0)
        has_stalled = is_cut_short and not self.settings.get("trainer.max_epochs")
        had_time = has_stalled and self.update >= max(_FEWEST_UPDATES, self._warm_up)
        return State.NOT_LEARNT if had_time else State.TOO_SHORT

    @property
    def _headlines(self) -> dict[str, str]:
        return {name: shown.line for name, shown in self.task.displays.items() if shown.headline}

    def _facts(self, row: Row) -> str:
        return _listed(row, _LOSS_FORMATS | self._headlines)

    def _describe_best(self) -> str:
        *earlier, last = self._best["updates"]
        what = f"the weights of update {last}" if last else "the weights that the run started with"
        if earlier:
            what = f"the mean of updates {', '.join(map(str, earlier))} and {last}"
        formats = {name.removeprefix("valid_"): line for name, line in self._headlines.items()}
        facts = _listed(self._best, formats)
        return f"Naming the folder loads best.pt, {what}{': ' if facts else ''}{facts}."


def describe_scores(row: Row) -> list[str]:
    """Each score of the features that the row has, with its baselines."""
    phrases = []
    for name, (title, form, _) in COMPARISONS.items():
        if row.get(name) is not None:
            baselines = [
                f"{label} {form.format(x)}" for label, x in _baselines_of(row, name).items()
            ]
            phrases.append(f"{title} {form.format(row[name])} ({', '.join(baselines)})")
    return phrases


def _baselines_of(row: Row, name: str) -> dict[str, float]:
    values = {label: row.get(f"{name}_{suffix}") for label, suffix in BASELINE_SUFFIXES.items()}
    return {label: value for label, value in values.items() if value is not None}


def _beaten_scores(values: Row) -> list[str]:
    """The titles of the scores that have no clear lead over a baseline."""
    titles = []
    for name in _USEFULNESS:
        title, _, lower_is_better = COMPARISONS[name]
        baselines = _baselines_of(values, name).values()
        if values.get(name) is not None and not beats(values[name], baselines, lower_is_better):
            titles.append(title)
    return titles


def _validation_of(row: Row) -> Row:
    """As `Task.selection_score` gets it: the validation's values lose their prefix."""
    held_out = {n.removeprefix("valid_"): v for n, v in row.items() if n.startswith("valid_")}
    return {**row, **held_out}


def _listed(row: Row, formats: Mapping[str, str]) -> str:
    facts = [form.format(row[name]) for name, form in formats.items() if row.get(name) is not None]
    return ", ".join(facts + describe_scores(row)).replace(", (", " (")
