"""`w2v report`: one self-contained HTML page about one run or several."""

import base64
import functools
import html
import io
import logging
import os
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import yaml

from w2v.checkpoints import open_checkpoint
from w2v.checkpoints.folder import run_files
from w2v.checkpoints.native import without_folders
from w2v.data.audio.read import read_or_reject
from w2v.data.corpus import length_histogram
from w2v.data.index import CorpusIndex
from w2v.data.rejects import read_rejects
from w2v.data.utterance import Reject, kind_of
from w2v.data.workers import WorkerPool
from w2v.errors import W2VError, require
from w2v.models.log_mel import LogMel
from w2v.registry import TASKS
from w2v.tasks.base import Task, loss_has_fallen
from w2v.tasks.downstream import DownstreamTask
from w2v.training.alarms import alarms_of
from w2v.training.best import describe_best
from w2v.training.metrics import NUMBERED, PHASES, Row, is_task_metric, read_rows
from w2v.utils.files import write_text
from w2v.utils.log import counted, duration
from w2v.utils.outputs import Output, guard
from w2v.utils.settings import (
    SAMPLE_RATE,
    CommandConfig,
    as_paths,
    flatten,
    map_nested,
    paths_of,
    setting,
)

logger = logging.getLogger(__name__)

_REJECTS_SHOWN = 200
_FOLDERS = re.compile(r"(?<![\w.])/[^,;]*/")  # of an absolute path inside a message
_STATE_COLOURS = {"Healthy": "#e3f4e8", "Needs attention": "#fde4e1"}
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 75rem; margin: 2rem auto; padding: 0 1rem;
       color: #1c1c1c; background: #fff; overflow-wrap: anywhere }
.verdict { border-left: 6px solid; padding: .6rem 1rem; margin: .6rem 0 }
.verdict p { margin: .2rem 0 }
.grid { display: grid; grid-template-columns: repeat(auto-fill, minmax(20rem, 1fr)); gap: 1rem }
figure { margin: 0 } figcaption { font-weight: 600 } img { width: 100% }
table { border-collapse: collapse; margin: .5rem 0 }
td, th { text-align: left; padding: .15rem 1.2rem .15rem 0; border-bottom: 1px solid #ddd }
"""
_PICTURED_SAMPLES = 4 * SAMPLE_RATE
_PICTURE_TRIES = 5
_READ_TIMEOUT = 10.0
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
# A chart's title, then its solid line and any others. The task's own come after the first.
_CURVES = {
    "Loss": ("loss", "valid_loss", "chance"),
    "Probe accuracy": ("probe_accuracy", "probe_accuracy_log_mel", "probe_accuracy_random"),
    "Learning rate": ("lr",),
    "Gradient norm": ("grad_norm",),
    "Loss scale": ("loss_scale",),
    "Skipped updates": ("skipped_updates",),
    "Audio seconds per second": ("audio_seconds_per_second",),
    "Peak memory (GiB)": ("memory_gib",),
}
_LINE_STYLES = ("-", "o--", ":")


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
        runs = list(map(read_run, folders, _names_of(folders)))
        indexes = [record.index for record in runs if record.index is not None]
        add_inputs(path for index in indexes for path in (*index.shards, *index.audio_files()))
        write_text(output.path, render(runs))
    for record in runs:
        logger.info(f"{record.path}: {record.verdict()}")
    logger.info(f"Wrote {output.path}")


# What is known of a run, while it trains or afterwards


@dataclass
class Picture:
    where: str
    seconds: float
    panels: dict[str, np.ndarray]  # each [frames, channels]


@dataclass
class RunRecord:
    path: Path
    name: str  # for the page
    rows: list[Row]
    settings: dict[str, Any]
    rejects: list[tuple[str, str]]
    index: CorpusIndex | None
    picture: Picture | str  # or why there is none

    def series(self, name: str) -> tuple[list[int], list[float]]:
        rows = [row for row in self.rows if row.get(name) is not None]
        return [row["update"] for row in rows], [row[name] for row in rows]

    def alarms(self) -> dict[str, tuple[int, int]]:
        """Each alarm's first and last update."""
        spans: dict[str, tuple[int, int]] = {}
        for row in self.rows:
            for alarm in row.get("alarms", []):
                spans[alarm] = (spans.get(alarm, (row["update"],))[0], row["update"])
        return spans

    @property
    def task(self) -> type[Task]:
        """The base class if the run's plug-in is not loaded, which still gives its curves."""
        registration = TASKS.get(self.settings.get("task.name", ""))
        return registration.module if registration else Task

    def advice(self, alarm: str) -> str:
        known = alarms_of(self.task)
        return known[alarm].advice if alarm in known else f"The task raised its alarm {alarm}."

    def state(self) -> str:
        last = self.rows[-1] if self.rows else {}
        if set(last.get("alarms", [])) - {"slow_data"}:
            return "Needs attention"
        task = self.task
        has_learnt = task.has_learnt if issubclass(task, DownstreamTask) else loss_has_fallen
        return "Healthy" if has_learnt([*self.rows]) else "Too early to tell"

    def verdict(self) -> str:
        if not self.rows:
            return f"{self.state()}. No update has been logged yet."
        last = self.rows[-1]
        formats = {
            "loss": "loss {:.3f}",
            "chance": "chance {:.3f}",
            "valid_loss": "validation loss {:.3f}",
            "valid_chance": "its chance {:.3f}",
            **{name: shown.line for name, shown in self.task.displays.items() if shown.headline},
        }
        latest = {name: self.series(name)[1][-1:] for name in formats}
        facts = [formats[name].format(*value) for name, value in latest.items() if value]
        advice = "".join(f" {self.advice(alarm)}" for alarm in last.get("alarms", []))
        text = f"{self.state()}. At update {last['update']}: {', '.join(facts)}."
        if (start := self.rows[0]) is not last and not start["update"]:
            facts = [formats[n].format(start[n]) for n in formats if start.get(n) is not None]
            text += f" At the start: {', '.join(facts)}."
        if "best" in last and self.task.keeps_best:
            text += f" {describe_best(last['best'], self.task.displays)}"
        return text + advice


def _names_of(folders: list[Path]) -> list[str]:
    """As much of each folder's path as tells it from the others."""
    paths = [Path(os.path.abspath(folder)) for folder in folders]
    shared = os.path.commonpath([path.parent for path in paths])
    return [str(path.relative_to(shared)) for path in paths]


def read_run(path: Path, name: str) -> RunRecord:
    """People pass the page on, so what it shows of a run has no absolute path."""
    stored = yaml.safe_load((path / "config.yaml").read_text(encoding="utf-8"))
    settings = flatten(map_nested(without_folders, stored))
    rejects = [
        (without_folders(where), _FOLDERS.sub("", reason)) for where, reason in read_rejects(path)
    ]
    index = None
    try:
        index = CorpusIndex.load(path / "data.index", verify=False)
        picture = _picture(path, index)
    except W2VError as error:  # the curves are worth having without it
        picture = _FOLDERS.sub("", str(error))
    return RunRecord(path, name, read_rows(path), settings, rejects, index, picture)


@torch.no_grad()
def _picture(folder: Path, index: CorpusIndex) -> Picture | str:
    model = open_checkpoint(folder).load().model
    # Try the first utterances that are long enough to fill the picture, or else the longest.
    rows = np.argsort(-index.samples.clip(max=_PICTURED_SAMPLES), kind="stable")[:_PICTURE_TRIES]
    read = functools.partial(read_or_reject, crop=_PICTURED_SAMPLES)
    with WorkerPool(read, 1, _READ_TIMEOUT) as pool:
        for row in rows:
            audio = pool.submit(index[row]).result()
            if not isinstance(audio, Reject) and model.geometry.frames(len(audio)):
                waveform = torch.from_numpy(audio)
                out = model(waveform[None])
                panels = {"log-mel": LogMel(model.geometry).of(waveform)}
                # A few constant channels would use up the colour scale, so each gets its own.
                for name, x in (("z", out.z[0]), ("c", out.c[0])):
                    panels[name] = (x - x.amin(0)) / (x.amax(0) - x.amin(0) + 1e-6)
                arrays = {name: panel.numpy() for name, panel in panels.items()}
                return Picture(without_folders(index[row].where), len(audio) / SAMPLE_RATE, arrays)
    return "The run's audio cannot be read from this machine."


# The page


def render(runs: list[RunRecord]) -> str:
    figures = [
        _figure(title, _curves_chart(runs, names)) for title, names in _charts_to_draw(runs).items()
    ]
    for family in _families(runs):
        figures.append(
            _figure(f"Latest {family.replace('_', ' by ')}", _family_chart(runs, family))
        )
    figures.append(_figure("Where the time goes", _phases_chart(runs)))
    has_transcripts = any("samples" in row for record in runs for row in record.rows)
    parts = [
        '<!doctype html><html lang="en"><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>w2v: {_text(', '.join(record.name for record in runs))}</title>",
        f"<style>{_STYLE}</style><h1>w2v training report</h1>",
        "<p>This page quotes transcripts from the validation set.</p>" if has_transcripts else "",
        *(_verdict(record, number) for number, record in enumerate(runs)),
        f'<h2>Curves</h2><div class="grid">{"".join(figures)}</div>',
        _differences(runs),
        *(_details(record, number) for number, record in enumerate(runs)),
    ]
    return "\n".join(parts) + "\n</html>\n"


def _verdict(record: RunRecord, number: int) -> str:
    current = record.rows[-1].get("alarms", []) if record.rows else []
    history = "".join(
        f"<p>Alarm <b>{_text(name)}</b> from update {_text(first)} to {_text(last)}."
        + ("" if name in current else f" It has cleared. It said: {_text(record.advice(name))}")
        + "</p>"
        for name, (first, last) in record.alarms().items()
    )
    background = _STATE_COLOURS.get(record.state(), "#f1f1f1")
    style = f"border-color: {_colour(number)}; background: {background}"
    name = _text(record.name)
    verdict = _text(record.verdict())
    return f'<div class="verdict" style="{style}"><b>{name}</b><p>{verdict}</p>{history}</div>'


def _differences(runs: list[RunRecord]) -> str:
    keys = dict.fromkeys(key for record in runs for key in record.settings if key != "run_dir")
    rows = [[key, *(record.settings.get(key) for record in runs)] for key in keys]
    differing = [row for row in rows if any(value != row[1] for value in row[2:])]
    header = ["setting", *(record.name for record in runs)]
    return f"<h2>Settings that differ</h2>{_table(header, differing)}" if differing else ""


def _details(record: RunRecord, number: int) -> str:
    parts = [f"<h2>{_text(record.name)}</h2>"]
    if isinstance(record.picture, Picture):
        parts.append(
            _figure(f"Features of {record.picture.where}", _features_chart(record.picture))
        )
    else:
        parts.append(f"<p>No feature picture: {_text(record.picture)}</p>")
    if samples := next((row["samples"] for row in reversed(record.rows) if "samples" in row), None):
        parts.append(_table(samples[0], (sample.values() for sample in samples)))
    parts.append('<div class="grid">')
    if record.index is not None:
        length = duration(3600 * record.index.hours())
        title = f"Lengths: {counted(len(record.index), 'utterance')}, {length}"
        parts.append(_figure(title, _lengths_chart(length_histogram(record.index), number)))
    kinds = Counter(kind_of(reason) for _, reason in record.rejects).most_common()
    table = _table(["reason", "count"], kinds) if kinds else ""
    parts.append(f"<div><b>Rejected: {len(record.rejects)}</b>{table}</div></div>")
    if record.rejects:
        shown = record.rejects[:_REJECTS_SHOWN]
        title = f"{len(shown)} of {len(record.rejects)} rejects (rejected.tsv has all)"
        parts.append(
            f"<details><summary>{title}</summary>{_table(['path', 'reason'], shown)}</details>"
        )
    settings = _table(["setting", "value"], record.settings.items())
    return "\n".join([*parts, f"<details><summary>Settings</summary>{settings}</details>"])


def _figure(title: str, uri: str) -> str:
    title = _text(title)
    return f'<figure><figcaption>{title}</figcaption><img alt="{title}" src="{uri}"></figure>'


def _table(header: Iterable[object], rows: Iterable[Iterable[object]]) -> str:
    head = "".join(f"<th>{_text(cell)}</th>" for cell in header)
    body = ("".join(f"<td>{_text(cell)}</td>" for cell in row) for row in rows)
    return "<table>" + "".join(f"<tr>{row}</tr>" for row in [head, *body]) + "</table>"


def _text(value: object) -> str:
    """Every value goes through this, so that a file's name is never taken for markup."""
    text = str(value).encode("utf-8", "backslashreplace").decode()
    return html.escape(text).replace("\r", "&#13;")


# The charts, as data URIs. No user's text is drawn into them.


def _colour(number: int) -> str:
    return _COLOURS[number % len(_COLOURS)]


def _charts_to_draw(runs: list[RunRecord]) -> dict[str, tuple[str, ...]]:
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


def _curves_chart(runs: list[RunRecord], names: tuple[str, ...]) -> str:
    figure, axes = _chart("update")
    for number, record in enumerate(runs):
        for name, style in zip(names, _LINE_STYLES, strict=False):
            updates, values = record.series(name)
            style = "o" if len(values) == 1 else style
            axes.plot(updates, values, style, color=_colour(number), markersize=3, linewidth=1.2)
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
    if "chance" in names and all(record.state() == "Healthy" for record in runs) and chance:
        lowest = min(value for record in runs for name in names for value in record.series(name)[1])
        axes.set_ylim(lowest - 0.03 * chance, min(axes.get_ylim()[1], 1.2 * chance))
    return _uri(figure, "svg")


def _families(runs: list[RunRecord]) -> list[str]:
    """The numbered values, such as accuracy_step_N, which share a chart."""
    members = (NUMBERED.fullmatch(name) for name in _task_values(runs))
    return list(dict.fromkeys(member[1] for member in members if member))


def _family_chart(runs: list[RunRecord], family: str) -> str:
    figure, axes = _chart("number")
    for number, record in enumerate(runs):
        last = record.rows[-1] if record.rows else {}
        members = [m for m in map(NUMBERED.fullmatch, last) if m and m[1] == family]
        values = np.array([last[member[0]] for member in members], float)
        axes.plot([int(member[2]) for member in members], values, "o-", color=_colour(number))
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
    return [name for name in plain if name not in ("loss", "chance")]


def _phases_chart(runs: list[RunRecord]) -> str:
    figure, axes = _chart("seconds per update (median)")
    height = 0.8 / len(runs)
    for number, record in enumerate(runs):
        seconds = [np.median(record.series(f"{phase}_seconds")[1] or [0]) for phase in PHASES]
        axes.barh(np.arange(len(PHASES)) + number * height, seconds, height, color=_colour(number))
    axes.set_yticks(np.arange(len(PHASES)) + 0.4 - height / 2, PHASES)
    axes.invert_yaxis()
    return _uri(figure, "svg")


def _lengths_chart(counts: list[tuple[str, int]], number: int) -> str:
    figure, axes = _chart("utterances")
    axes.barh([label for label, _ in counts], [count for _, count in counts], color=_colour(number))
    axes.invert_yaxis()
    return _uri(figure, "svg")


def _features_chart(picture: Picture) -> str:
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
