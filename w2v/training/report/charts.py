"""The report's charts, as data URIs. No user's text is drawn into them."""

import base64
import io
from typing import Any

import numpy as np

from w2v.tasks.base import loss_has_fallen
from w2v.training.metrics import NUMBERED, PHASES, is_task_metric
from w2v.training.report.records import Picture, RunRecord
from w2v.training.verdict import BASELINE_SUFFIXES, COMPARISONS

_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
# A chart's title, then its solid line and any others. The task's own come after the first.
_CURVES: dict[str, tuple[str, ...]] = {
    "Loss": ("loss", "valid_loss", "chance"),
    **{
        score.title[0].upper() + score.title[1:]: (name, f"{name}_log_mel", f"{name}_random")
        for name, score in COMPARISONS.items()
    },
    "Effective rank (RankMe)": ("rank_c", "rank_z"),
    "Participation ratio": ("effective_rank", "effective_rank_z"),
    "Learning rate": ("lr",),
    "Gradient norm": ("grad_norm",),
    "Loss scale": ("loss_scale",),
    "Skipped updates": ("skipped_updates",),
    "Audio seconds per second": ("audio_seconds_per_second",),
    "Peak memory (GiB)": ("memory_gib",),
}
_LINE_STYLES = ("-", "o--", ":")


def colour(number: int) -> str:
    return _COLOURS[number % len(_COLOURS)]


def metric_charts(runs: list[RunRecord]) -> dict[str, str]:
    """Each chart that has values, by its title."""
    displays = {name: shown for record in runs for name, shown in record.task.displays.items()}
    curves = {"Loss": _CURVES["Loss"]}
    families = {name: f"{score.title} by layer" for name, score in COMPARISONS.items()}
    families["rank"] = "effective rank by layer"
    for name in _task_values(runs):
        shown = displays.get(name) or displays.get(f"valid_{name}")
        if member := NUMBERED.fullmatch(name):
            families[member[1]] = member[1].replace("_", " by ")
        elif title := shown.title if shown else name:
            curves[title] = (name, f"valid_{name}")

    charts = {}
    for title, names in (curves | _CURVES).items():
        if _logged(runs, names):
            charts[title] = _curves_chart(runs, names)
    for family, title in families.items():
        if any(members := [record.members(family) for record in runs]):
            charts[f"Latest {title}"] = _members_chart(members)
    charts["Median seconds of an update's phases"] = _members_chart([*map(_phase_seconds, runs)])
    return charts


def _task_values(runs: list[RunRecord]) -> list[str]:
    """The names that the tasks log, in training or validation, besides the loss."""
    rows = (row for record in runs for row in record.rows)
    names = (name for row in rows for name in row if is_task_metric(name, row[name]))
    plain = dict.fromkeys(name.removeprefix("valid_") for name in names)
    return [name for name in plain if not any(name in names for names in _CURVES.values())]


def _logged(runs: list[RunRecord], names: tuple[str, ...]) -> list[str]:
    return [name for name in names if any(record.series(name)[0] for record in runs)]


def _phase_seconds(record: RunRecord) -> dict[str, float]:
    return {phase: np.median(record.series(f"{phase}_seconds")[1] or [0]) for phase in PHASES}


def _curves_chart(runs: list[RunRecord], names: tuple[str, ...]) -> str:
    figure, axes = _chart("update")
    styles = dict(zip(names, _LINE_STYLES, strict=False))
    for number, record in enumerate(runs):
        for name in names:
            updates, values = record.series(name)
            style = "o" if len(values) == 1 else styles[name]
            axes.plot(updates, values, style, color=colour(number), markersize=3, linewidth=1.2)
    if len(logged := _logged(runs, names)) > 1:
        for name in logged:
            axes.plot([], [], styles[name], color="grey", markersize=3, label=name)
        axes.legend(frameon=False, fontsize=8)
    if names[0] in ("grad_norm", "loss_scale"):
        axes.set_yscale("log", nonpositive="mask")
    # The first losses are far above chance, and would flatten the part that matters.
    chance = max((value for record in runs for value in record.series("chance")[1]), default=0)
    if "chance" in names and all(loss_has_fallen(record.rows) for record in runs) and chance:
        lowest = min(value for record in runs for name in names for value in record.series(name)[1])
        axes.set_ylim(lowest - 0.03 * chance, min(axes.get_ylim()[1], 1.2 * chance))
    return _uri(figure, "svg")


def _members_chart(of_each_run: list[dict[str, float]]) -> str:
    """A point for each layer, step or phase. A baseline is a level line."""
    figure, axes = _chart("")
    baselines = dict(zip(BASELINE_SUFFIXES.values(), ("--", ":"), strict=True))
    for number, members in enumerate(of_each_run):
        points = {name: value for name, value in members.items() if name not in baselines}
        axes.plot(list(points), np.array(list(points.values()), float), "o-", color=colour(number))
        for name, style in baselines.items():
            if (level := members.get(name)) is not None:
                axes.axhline(level, linestyle=style, color="grey", label=None if number else name)
    if axes.get_legend_handles_labels()[0]:
        axes.legend(frameon=False, fontsize=8)
    axes.tick_params("x", labelrotation=90, labelsize=8)
    return _uri(figure, "svg")


def lengths_chart(counts: list[tuple[str, int]], number: int) -> str:
    figure, axes = _chart("utterances")
    axes.barh([label for label, _ in counts], [count for _, count in counts], color=colour(number))
    axes.invert_yaxis()
    return _uri(figure, "svg")


def features_chart(picture: Picture) -> str:
    figure = _canvas(11, 2.8)
    for axes, (name, values) in zip(figure.subplots(1, 3), picture.panels.items(), strict=True):
        extent = (0, picture.seconds, 0, values.shape[1])
        top = np.percentile(values, 99.5)
        axes.imshow(values.T, origin="lower", aspect="auto", cmap="magma", extent=extent, vmax=top)
        axes.set(title=name, xlabel="seconds")
    return _uri(figure, "png")


def _canvas(width: float, height: float) -> Any:
    from matplotlib.figure import Figure  # slow to import, and no other command needs it

    return Figure(figsize=(width, height), layout="constrained")


def _chart(x_label: str) -> tuple[Any, Any]:
    figure = _canvas(4.2, 2.6)
    axes = figure.add_subplot(xlabel=x_label)
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes


def _uri(figure: Any, kind: str) -> str:
    image = io.BytesIO()
    figure.savefig(image, format=kind, dpi=120)
    media = "svg+xml" if kind == "svg" else kind
    return f"data:image/{media};base64,{base64.b64encode(image.getvalue()).decode()}"
