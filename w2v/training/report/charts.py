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
_CURVES = {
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
BY_LAYER = {name: score.title for name, score in COMPARISONS.items()} | {"rank": "effective rank"}


def colour(number: int) -> str:
    return _COLOURS[number % len(_COLOURS)]


def charts_to_draw(runs: list[RunRecord]) -> dict[str, tuple[str, ...]]:
    """Each chart that has values, by its title."""
    displays = {name: shown for record in runs for name, shown in record.task.displays.items()}
    of_tasks = {}
    for name in _task_values(runs):
        if not NUMBERED.fullmatch(name):
            shown = displays.get(name) or displays.get(f"valid_{name}")
            of_tasks[shown.title if shown else name] = (name, f"valid_{name}")
    charts = {"Loss": _CURVES["Loss"]} | of_tasks | _CURVES
    return {title: names for title, names in charts.items() if title and _logged(runs, names)}


def _logged(runs: list[RunRecord], names: tuple[str, ...]) -> list[str]:
    return [name for name in names if any(record.series(name)[0] for record in runs)]


def curves_chart(runs: list[RunRecord], names: tuple[str, ...]) -> str:
    figure, axes = _chart("update")
    for number, record in enumerate(runs):
        for name, style in zip(names, _LINE_STYLES, strict=False):
            updates, values = record.series(name)
            style = "o" if len(values) == 1 else style
            axes.plot(updates, values, style, color=colour(number), markersize=3, linewidth=1.2)
    if len(logged := _logged(runs, names)) > 1:
        for name in logged:
            axes.plot(
                [], [], _LINE_STYLES[names.index(name)], color="grey", markersize=3, label=name
            )
        axes.legend(frameon=False, fontsize=8)
    if names[0] in ("grad_norm", "loss_scale"):
        axes.set_yscale("log", nonpositive="mask")
    # The first losses are far above chance, and would flatten the part that matters.
    chance = max((value for record in runs for value in record.series("chance")[1]), default=0)
    if "chance" in names and all(loss_has_fallen(record.rows) for record in runs) and chance:
        lowest = min(value for record in runs for name in names for value in record.series(name)[1])
        axes.set_ylim(lowest - 0.03 * chance, min(axes.get_ylim()[1], 1.2 * chance))
    return _uri(figure, "svg")


def families(runs: list[RunRecord]) -> list[str]:
    """The numbered values, such as accuracy_step_N, which share a chart."""
    members = (NUMBERED.fullmatch(name) for name in _task_values(runs))
    return list(dict.fromkeys(member[1] for member in members if member))


def family_chart(runs: list[RunRecord], family: str) -> str:
    figure, axes = _chart("number")
    for number, record in enumerate(runs):
        last = record.rows[-1] if record.rows else {}
        members = [m for m in map(NUMBERED.fullmatch, last) if m and m[1] == family]
        values = np.array([last[member[0]] for member in members], float)
        axes.plot([int(member[2]) for member in members], values, "o-", color=colour(number))
    return _uri(figure, "svg")


def layers_chart(runs: list[RunRecord], prefix: str) -> str:
    figure, axes = _chart("")
    for number, record in enumerate(runs):
        layers = record.by_layer(prefix)
        axes.plot(list(layers), np.array(list(layers.values()), float), "o-", color=colour(number))
        for suffix, style in zip(BASELINE_SUFFIXES.values(), ("--", ":"), strict=True):
            for value in record.series(f"{prefix}_{suffix}")[1][-1:]:
                axes.axhline(value, linestyle=style, color="grey", label=None if number else suffix)
    if axes.get_legend_handles_labels()[0]:
        axes.legend(frameon=False, fontsize=8)
    axes.tick_params("x", labelrotation=90, labelsize=8)
    return _uri(figure, "svg")


def _task_values(runs: list[RunRecord]) -> list[str]:
    """The names that the tasks log, in training or validation, besides the loss."""
    names = (
        name
        for record in runs
        for row in record.rows
        for name in row
        if is_task_metric(name, row[name])
    )
    plain = dict.fromkeys(name.removeprefix("valid_") for name in names)
    return [name for name in plain if not any(name in names for names in _CURVES.values())]


def phases_chart(runs: list[RunRecord]) -> str:
    figure, axes = _chart("seconds per update (median)")
    height = 0.8 / len(runs)
    for number, record in enumerate(runs):
        seconds = [np.median(record.series(f"{phase}_seconds")[1] or [0]) for phase in PHASES]
        axes.barh(np.arange(len(PHASES)) + number * height, seconds, height, color=colour(number))
    axes.set_yticks(np.arange(len(PHASES)) + 0.4 - height / 2, PHASES)
    axes.invert_yaxis()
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
