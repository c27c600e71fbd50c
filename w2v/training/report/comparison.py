"""One table of several runs: what was asked of them, and their final scores over seeds."""

import statistics
from collections import Counter, defaultdict
from typing import Any

from w2v.checkpoints.native import without_folders
from w2v.training.report.records import RunRecord
from w2v.training.verdict import COMPARISONS
from w2v.utils.settings import map_nested

_NO_DIFFERENCE = ("run_dir", "seed")


def comparison_table(runs: list[RunRecord]) -> list[list[str]]:
    """The header, then a row for each group of runs that differ only in their seed."""
    # What a preset brings, or w2v fits to a run, follows from what was asked for.
    asked = dict.fromkeys(key for record in runs for key in record.asked_for)
    choices = [record.choices for record in runs]
    asked = asked or dict.fromkeys(choices[0])  # only a checkpoint says which those were
    keys = [
        key
        for key in asked
        if key not in _NO_DIFFERENCE and any(c.get(key) != choices[0].get(key) for c in choices)
    ]
    groups = defaultdict(list)
    for record in runs:  # an unfinished run must not lower the mean of finished ones
        values = [record.choices.get(key) for key in keys]
        groups[repr(values), record.verdict.is_finished].append(record)

    columns = _score_columns(runs)
    table = [["runs", *keys, "seeds", *(title for title, _ in columns.values()), "verdict"]]
    for (_, is_finished), group in groups.items():
        states = Counter(record.verdict.state.value for record in group)
        verdicts = [f"{state} ({n})" if len(states) > 1 else state for state, n in states.items()]
        table.append(
            [
                ", ".join(record.name for record in group)
                + ("" if is_finished else " (unfinished)"),
                *(str(map_nested(without_folders, group[0].choices.get(key))) for key in keys),
                ", ".join(str(record.settings.get("seed")) for record in group),
                *(_mean(group, name, form) for name, (_, form) in columns.items()),
                "; ".join(verdicts),
            ]
        )
    return table


def _score_columns(runs: list[RunRecord]) -> dict[str, tuple[str, str]]:
    """The title and the format of each score that some run has."""
    columns = {"loss": ("loss", "{:.3f}")}
    for record in runs:
        for name, display in record.task.displays.items():
            if display.headline and display.title:
                columns[name.removeprefix("valid_")] = (display.title, "{:.2f}")
    columns |= {name: (score.title, score.format) for name, score in COMPARISONS.items()}
    columns["rank_c"] = ("rank of c", "{:.1f}")
    return {name: column for name, column in columns.items() if _values(runs, name)}


def _values(runs: list[RunRecord], name: str) -> list[Any]:
    return [value for record in runs if (value := record.verdict.values.get(name)) is not None]


def _mean(group: list[RunRecord], name: str, form: str) -> str:
    """With the standard deviation, and with the count if some runs lack the score."""
    values = _values(group, name)
    if not values:
        return ""
    text = form.format(statistics.fmean(values))
    if len(values) > 1:
        text += f" \u00b1 {form.format(statistics.stdev(values))}"
    return text if len(values) == len(group) else f"{text} (of {len(values)})"
