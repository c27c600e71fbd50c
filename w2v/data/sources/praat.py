"""Praat's TextGrids. The long and the short text form hold one and the same stream of values."""

import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from w2v.data.sources.tiers import Annotation, Medium, Tier
from w2v.errors import W2VError, require
from w2v.utils.places import Place

_VALUE = re.compile(
    r'(?P<text>"[^"]*(?:""[^"]*)*")'
    r"|(?<![^\s=])(?P<number>[-+]?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d{1,2})?)(?![^\s!])"
    r"|!.*"  # a comment
)
_SHORTEST_SECONDS = 0.1  # an empty interval that is shorter was not meant to hold words


class TextGrid:
    def __init__(self, path: Place, text: str) -> None:
        self._path = path
        self._text = text
        self._values = (match for match in _VALUE.finditer(text) if match.lastgroup)
        self._filled: dict[tuple[int, int], str] = {}  # by the span of `text` that each replaces
        self.media: list[Medium] = []
        require(
            re.search(r'"ooTextFile[^"]*"[^"]*"TextGrid"', text[:1000]),
            f"{path} does not start as a TextGrid does. In Praat, choose Save as text file.",
        )
        for kind in ("text", "text", "number", "number"):  # that header, and the grid's span
            self._next(kind)
        self.tiers = [self._tier() for _ in range(int(self._number()))]
        if extra := next(self._values, None):
            raise self._damaged(extra, "more follows than its sizes say")

    def copy(self, found: Mapping[int, str], folder: Path) -> str:
        return _VALUE.sub(lambda value: self._filled.get(value.span(), value[0]), self._text)

    def _tier(self) -> Tier:
        has_points = _unquoted(self._next("text")) == "TextTier"
        name = _unquoted(self._next("text"))
        self._number()
        self._number()
        entries = []
        for _ in range(int(self._number())):
            start = self._number()
            end = start if has_points else self._number()
            label = self._next("text")
            fill = functools.partial(self._fill, label.span())
            entries.append(Annotation(start, end, " ".join(_unquoted(label).split()), fill))
        return Tier(name, list(_without_pauses(entries)), has_points=has_points)

    def _fill(self, span: tuple[int, int], text: str) -> None:
        self._filled[span] = _quoted(text)

    def _number(self) -> float:
        return float(self._next("number")[0])

    def _next(self, kind: str) -> re.Match[str]:
        value = next(self._values, None)
        if not value:
            raise W2VError(f"{self._path} ends before its last tier does. Check that it is whole.")
        if value.lastgroup != kind:
            expected = "text in quotes" if kind == "text" else "a number such as 1.5"
            raise self._damaged(value, f"{expected} is missing before {value[0][:40]}")
        return value

    def _damaged(self, value: re.Match[str], problem: str) -> W2VError:
        line = self._text.count("\n", 0, value.start()) + 1
        return W2VError(f"{self._path}, line {line}: {problem}. Mend it, or save it from Praat.")


def _without_pauses(intervals: list[Annotation]) -> Iterator[Annotation]:
    """A lone empty interval is a pause. A boundary between two empty ones marks a segment."""
    for number, interval in enumerate(intervals):
        empty = sum(not near.text for near in intervals[max(0, number - 1) : number + 2])
        if interval.text or (empty > 1 and interval.end - interval.start >= _SHORTEST_SECONDS):
            yield interval


def write_text_grid(tiers: Sequence[Tier], seconds: float) -> str:
    """In the long form."""
    extent = ["xmin = 0", f"xmax = {seconds}"]
    lines = ['File type = "ooTextFile"', 'Object class = "TextGrid"', "", *extent]
    lines += ["tiers? <exists>", f"size = {len(tiers)}", "item []:"]
    for number, tier in enumerate(tiers, 1):
        kind = "TextTier" if tier.has_points else "IntervalTier"
        lines += [f"item [{number}]:", f'class = "{kind}"', f"name = {_quoted(tier.name)}", *extent]
        lines += _points(tier) if tier.has_points else _intervals(tier, seconds)
    return "".join(f"{line} \n" if line else "\n" for line in lines)


def _intervals(tier: Tier, seconds: float) -> Iterator[str]:
    """They leave no gap."""
    intervals = []
    reached = 0.0
    for start, end, text, _ in [*tier.annotations, Annotation(seconds, seconds, "")]:
        intervals += [(reached, start, ""), (start, end, text)]
        reached = end
    intervals = [interval for interval in intervals if interval[0] < interval[1]]
    yield f"intervals: size = {len(intervals)}"
    for place, (start, end, text) in enumerate(intervals, 1):
        yield from [f"intervals [{place}]:", f"xmin = {start}", f"xmax = {end}"]
        yield f"text = {_quoted(text)}"


def _points(tier: Tier) -> Iterator[str]:
    yield f"points: size = {len(tier.annotations)}"
    for place, point in enumerate(tier.annotations, 1):
        yield from [f"points [{place}]:", f"number = {point.start}"]
        yield f"mark = {_quoted(point.text)}"


def _quoted(text: str) -> str:
    return '"' + text.replace('"', '""') + '"'


def _unquoted(value: re.Match[str]) -> str:
    return value[0][1:-1].replace('""', '"')
