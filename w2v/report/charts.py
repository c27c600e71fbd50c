"""The report's pictures, as data URIs. No user's text is drawn into them."""

import base64
import io

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from w2v.report.run import Picture, RunRecord
from w2v.training.monitoring.timing import PHASES

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
# A chart's title, then its solid line and any others.
CURVES = {
    "Loss": ("loss", "valid_loss", "chance"),
    "Word error rate (%)": ("valid_wer",),
    "Token error rate (%)": ("valid_ter",),
    "LocalBatch of blanks": ("valid_blank_share",),
    "Accuracy": ("accuracy", "valid_accuracy"),
    "Effective rank of c": ("effective_rank", "valid_effective_rank"),
    "Effective rank of z": ("effective_rank_z", "valid_effective_rank_z"),
    "Code perplexity": ("code_perplexity", "valid_code_perplexity"),
    "Probe accuracy": ("probe_accuracy", "probe_accuracy_log_mel", "probe_accuracy_random"),
    "Learning rate": ("lr",),
    "Gradient norm": ("grad_norm",),
    "Loss scale": ("loss_scale",),
    "Skipped updates": ("skipped_updates",),
    "Audio seconds per second": ("audio_seconds_per_second",),
    "Peak memory (GiB)": ("memory_gib",),
}
_STYLES = ("-", "o--", ":")


def colour(run: int) -> str:
    return COLOURS[run % len(COLOURS)]


def curves(runs: list[RunRecord], names: tuple[str, ...]) -> str:
    figure, axes = _chart("update")
    for number, run in enumerate(runs):
        for name, style in zip(names, _STYLES, strict=False):
            updates, values = run.series(name)
            style = "o" if len(values) == 1 else style
            axes.plot(updates, values, style, color=colour(number), markersize=3, linewidth=1.2)
    if len(names) > 1:
        for name, style in zip(names, _STYLES, strict=False):
            axes.plot([], [], style, color="grey", markersize=3, label=name)
        axes.legend(frameon=False, fontsize=8)
    if names[0] in ("grad_norm", "loss_scale"):
        axes.set_yscale("log", nonpositive="mask")
    # The first losses are far above chance, and would flatten the part that matters.
    chance = max((value for run in runs for value in run.series("chance")[1]), default=0)
    if "chance" in names and all(run.state() == "Healthy" for run in runs) and chance:
        lowest = min(value for run in runs for name in names for value in run.series(name)[1])
        axes.set_ylim(lowest - 0.03 * chance, min(axes.get_ylim()[1], 1.2 * chance))
    return _uri(figure, "svg")


def accuracy_by_step(runs: list[RunRecord]) -> str:
    figure, axes = _chart("prediction step")
    for number, run in enumerate(runs):
        last = run.rows[-1] if run.rows else {}
        values = [value for name, value in last.items() if name.startswith("accuracy_step_")]
        axes.plot(range(1, len(values) + 1), np.array(values, float), "o-", color=colour(number))
    return _uri(figure, "svg")


def phases(runs: list[RunRecord]) -> str:
    figure, axes = _chart("seconds per update (median)")
    height = 0.8 / len(runs)
    for number, run in enumerate(runs):
        seconds = [np.median(run.series(f"{phase}_seconds")[1] or [0]) for phase in PHASES]
        axes.barh(np.arange(len(PHASES)) + number * height, seconds, height, color=colour(number))
    axes.set_yticks(np.arange(len(PHASES)) + 0.4 - height / 2, PHASES)
    axes.invert_yaxis()
    return _uri(figure, "svg")


def histogram(counts: list[tuple[str, int]], run: int) -> str:
    figure, axes = _chart("utterances")
    axes.barh([label for label, _ in counts], [count for _, count in counts], color=colour(run))
    axes.invert_yaxis()
    return _uri(figure, "svg")


def features(picture: Picture) -> str:
    figure = Figure(figsize=(11, 2.8), layout="constrained")
    for axes, (name, values) in zip(figure.subplots(1, 3), picture.panels.items(), strict=True):
        extent = (0, picture.seconds, 0, values.shape[1])
        top = np.percentile(values, 99.5)
        axes.imshow(values.T, origin="lower", aspect="auto", cmap="magma", extent=extent, vmax=top)
        axes.set(title=name, xlabel="seconds")
    return _uri(figure, "png")


def _chart(x_label: str) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(4.2, 2.6), layout="constrained")
    axes = figure.add_subplot(xlabel=x_label)
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes


def _uri(figure: Figure, kind: str) -> str:
    image = io.BytesIO()
    figure.savefig(image, format=kind, dpi=120)
    media = "svg+xml" if kind == "svg" else kind
    return f"data:image/{media};base64,{base64.b64encode(image.getvalue()).decode()}"
