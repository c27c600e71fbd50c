"""The page itself. Every value goes through `_text`, so a file's name stays text."""

import html
import logging
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from w2v.commands.check.command import length_histogram
from w2v.commands.report import charts
from w2v.commands.report.run import Picture, RunRecord, read_run
from w2v.data.utterance import kind_of
from w2v.errors import require
from w2v.utils.files import write_text
from w2v.utils.log import counted, duration
from w2v.utils.outputs import Output
from w2v.utils.settings import CommandConfig, as_paths, setting

logger = logging.getLogger(__name__)

_REJECTS_SHOWN = 200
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


@dataclass
class ReportConfig(CommandConfig):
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
        return Output(out, "an HTML page", [".html", ".htm"])


def write_report(config: ReportConfig) -> None:
    runs = [read_run(folder) for folder in config.folders()]
    out = config.output().path
    write_text(out, render(runs))
    for run in runs:
        logger.info(f"{run.path}: {run.verdict()}")
    logger.info(f"Wrote {out}")


def render(runs: list[RunRecord]) -> str:
    figures = [
        _figure(title, charts.curves(runs, names)) for title, names in charts.to_draw(runs).items()
    ]
    for family in charts.families(runs):
        figures.append(
            _figure(f"Latest {family.replace('_', ' by ')}", charts.latest(runs, family))
        )
    figures.append(_figure("Where the time goes", charts.phases(runs)))
    parts = [
        '<!doctype html><html lang="en"><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>w2v: {_text(', '.join(run.path.name for run in runs))}</title>",
        f"<style>{_STYLE}</style><h1>w2v training report</h1>",
        *(_verdict(run, number) for number, run in enumerate(runs)),
        f'<h2>Curves</h2><div class="grid">{"".join(figures)}</div>',
        _differences(runs),
        *(_details(run, number) for number, run in enumerate(runs)),
    ]
    return "\n".join(parts) + "\n</html>\n"


def _verdict(run: RunRecord, number: int) -> str:
    current = run.rows[-1].get("alarms", []) if run.rows else []
    history = "".join(
        f"<p>Alarm <b>{_text(name)}</b> from update {_text(first)} to {_text(last)}."
        + ("" if name in current else f" It has cleared. It said: {_text(run.advice(name))}")
        + "</p>"
        for name, (first, last) in run.alarms().items()
    )
    background = _STATE_COLOURS.get(run.state(), "#f1f1f1")
    style = f"border-color: {charts.colour(number)}; background: {background}"
    name = _text(run.path)
    verdict = _text(run.verdict())
    return f'<div class="verdict" style="{style}"><b>{name}</b><p>{verdict}</p>{history}</div>'


def _differences(runs: list[RunRecord]) -> str:
    keys = dict.fromkeys(key for run in runs for key in run.settings if key != "run_dir")
    rows = [[key, *(run.settings.get(key) for run in runs)] for key in keys]
    differing = [row for row in rows if any(value != row[1] for value in row[2:])]
    header = ["setting", *(run.path for run in runs)]
    return f"<h2>Settings that differ</h2>{_table(header, differing)}" if differing else ""


def _details(run: RunRecord, number: int) -> str:
    parts = [f"<h2>{_text(run.path)}</h2>"]
    if isinstance(run.picture, Picture):
        parts.append(_figure(f"Features of {run.picture.where}", charts.features(run.picture)))
    else:
        parts.append(f"<p>No feature picture: {_text(run.picture)}</p>")
    if samples := next((row["samples"] for row in reversed(run.rows) if "samples" in row), None):
        parts.append(_table(samples[0], (sample.values() for sample in samples)))
    parts.append('<div class="grid">')
    if run.index is not None:
        title = (
            f"Lengths: {counted(len(run.index), 'utterance')}, {duration(3600 * run.index.hours())}"
        )
        parts.append(_figure(title, charts.histogram(length_histogram(run.index), number)))
    kinds = Counter(kind_of(reason) for _, reason in run.rejects).most_common()
    table = _table(["reason", "count"], kinds) if kinds else ""
    parts.append(f"<div><b>Rejected: {len(run.rejects)}</b>{table}</div></div>")
    if run.rejects:
        shown = run.rejects[:_REJECTS_SHOWN]
        title = f"{len(shown)} of {len(run.rejects)} rejects (rejected.tsv has all)"
        parts.append(
            f"<details><summary>{title}</summary>{_table(['path', 'reason'], shown)}</details>"
        )
    settings = _table(["setting", "value"], run.settings.items())
    return "\n".join([*parts, f"<details><summary>Settings</summary>{settings}</details>"])


def _figure(title: str, uri: str) -> str:
    title = _text(title)
    return f'<figure><figcaption>{title}</figcaption><img alt="{title}" src="{uri}"></figure>'


def _table(header: Iterable[object], rows: Iterable[Iterable[object]]) -> str:
    head = "".join(f"<th>{_text(cell)}</th>" for cell in header)
    body = ("".join(f"<td>{_text(cell)}</td>" for cell in row) for row in rows)
    return "<table>" + "".join(f"<tr>{row}</tr>" for row in [head, *body]) + "</table>"


def _text(value: object) -> str:
    """Exact, but for a name's bytes that are not UTF-8, which a page cannot hold."""
    text = str(value).encode("utf-8", "backslashreplace").decode()
    return html.escape(text).replace("\r", "&#13;")
