"""One self-contained HTML page about one run or several."""

import html
from collections import Counter
from collections.abc import Iterable

from w2v.data.corpus import length_histogram
from w2v.data.utterance import kind_of
from w2v.training.alarms import alarms_of
from w2v.training.report import charts
from w2v.training.report.comparison import comparison_table
from w2v.training.report.records import Picture, RunRecord
from w2v.training.verdict import FAILURES, State
from w2v.utils.log import counted, duration

_REJECTS_SHOWN = 200  # so that the page stays small
_CLASSES_SHOWN = 40  # a wider confusion matrix does not fit a screen
_STATE_COLOURS = {
    **dict.fromkeys((State.BETTER, State.LEARNT), "#e3f4e8"),
    **dict.fromkeys((State.NO_BETTER, State.NO_BETTER_THAN_START), "#fdf3d7"),
    **dict.fromkeys(FAILURES, "#fde4e1"),
}
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 75rem; margin: 2rem auto; padding: 0 1rem;
       color: #1c1c1c; background: #fff; overflow-wrap: anywhere }
.verdict { border-left: 6px solid; padding: .6rem 1rem; margin: .6rem 0 }
.verdict p { margin: .2rem 0 }
.grid { display: grid; grid-template-columns: repeat(auto-fill, minmax(20rem, 1fr)); gap: 1rem }
figure { margin: 0 } figcaption { font-weight: 600 } img { width: 100% }
.comparison { overflow-x: auto; overflow-wrap: normal }
table { border-collapse: collapse; margin: .5rem 0 }
td, th { text-align: left; padding: .15rem 1.2rem .15rem 0; border-bottom: 1px solid #ddd }
"""


def render(runs: list[RunRecord]) -> str:
    figures = [_figure(title, uri) for title, uri in charts.metric_charts(runs).items()]
    has_transcripts = any("samples" in row for record in runs for row in record.rows)
    parts = [
        '<!doctype html><html lang="en"><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>w2v: {_text(', '.join(record.name for record in runs))}</title>",
        f"<style>{_STYLE}</style><h1>w2v training report</h1>",
        "<p>This page quotes transcripts from the validation set.</p>" if has_transcripts else "",
        _comparison(runs),
        *(_verdict(record, number) for number, record in enumerate(runs)),
        f'<h2>Curves</h2><div class="grid">{"".join(figures)}</div>',
        *(_details(record, number) for number, record in enumerate(runs)),
        _settings(runs),
    ]
    return "\n".join(parts) + "\n</html>\n"


def _comparison(runs: list[RunRecord]) -> str:
    if len(runs) < 2:
        return ""
    header, *rows = comparison_table(runs)
    note = "<p>Final validation scores: the mean over seeds, and their standard deviation.</p>"
    return f'<div class="comparison">{_table(header, rows)}</div>{note}'


def _verdict(record: RunRecord, number: int) -> str:
    known = alarms_of(record.task)  # it lacks the alarms of a plug-in that is not loaded
    history = ""
    for name, (first, last) in record.alarms().items():
        span = f"from update {first} " + ("on" if name in record.verdict.alarms else f"to {last}")
        advice = known[name].advice if name in known else ""
        history += f"<p>Alarm <b>{_text(name)}</b> {_text(span)}. {_text(advice)}</p>"
    background = _STATE_COLOURS.get(record.verdict.state, "#f1f1f1")
    style = f"border-color: {charts.colour(number)}; background: {background}"
    name = _text(record.name)
    verdict = _text(record.verdict)
    return f'<div class="verdict" style="{style}"><b>{name}</b><p>{verdict}</p>{history}</div>'


def _settings(runs: list[RunRecord]) -> str:
    """A column for each run. The settings that differ come first."""
    keys = dict.fromkeys(key for record in runs for key in record.settings)
    rows = [[key, *(record.settings.get(key) for record in runs)] for key in keys]
    rows.sort(key=lambda row: all(value == row[1] for value in row[2:]))
    table = _table(["setting", *(record.name for record in runs)], rows)
    return f"<details><summary>Settings</summary>{table}</details>"


def _details(record: RunRecord, number: int) -> str:
    parts = [f"<h2>{_text(record.name)}</h2>"]
    if isinstance(record.picture, Picture):
        parts.append(
            _figure(f"Features of {record.picture.where}", charts.features_chart(record.picture))
        )
    else:
        parts.append(f"<p>No feature picture: {_text(record.picture)}</p>")
    if samples := next((row["samples"] for row in reversed(record.rows) if "samples" in row), None):
        parts.append(_table(samples[0], (sample.values() for sample in samples)))
    if record.confusions:
        parts.append(_confusion_matrix(record.confusions))
    parts.append('<div class="grid">')
    if record.index is not None:
        length = duration(3600 * record.index.hours())
        title = f"Lengths: {counted(len(record.index), 'utterance')}, {length}"
        parts.append(_figure(title, charts.lengths_chart(length_histogram(record.index), number)))
    kinds = Counter(kind_of(reason) for _, reason in record.rejects).most_common()
    table = _table(["reason", "count"], kinds) if kinds else ""
    parts.append(f"<div><b>Rejected: {len(record.rejects)}</b>{table}</div></div>")
    if record.rejects:
        shown = record.rejects[:_REJECTS_SHOWN]
        title = f"{len(shown)} of {len(record.rejects)} rejects (rejected.tsv has all)"
        parts.append(
            f"<details><summary>{title}</summary>{_table(['path', 'reason'], shown)}</details>"
        )
    return "\n".join(parts)


def _confusion_matrix(counts: Counter[tuple[str, str]]) -> str:
    errors: Counter[str] = Counter()
    for (label, answer), count in counts.items():
        errors.update(dict.fromkeys((label, answer), count * (label != answer)))
    shown = sorted(label for label, _ in errors.most_common(_CLASSES_SHOWN))
    rows = ([label, *(counts[label, answer] or "" for answer in shown)] for label in shown)
    title = f"Confusion matrix of {counted(counts.total(), 'validation utterance')}"
    title += f": the {len(shown)} classes with most errors" if len(shown) < len(errors) else ""
    table = _table(["label \\ answer", *shown], rows)
    return f'<b>{title}</b><div class="comparison">{table}</div>'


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
