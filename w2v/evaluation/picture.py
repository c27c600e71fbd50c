"""A picture of scores by layer, for `w2v evaluate` and `w2v probe`."""

import math
from collections.abc import Collection, Mapping
from pathlib import Path

from w2v.errors import require
from w2v.utils.files import atomic_file

PICTURES = (".png", ".svg", ".pdf")
_LEVEL_STYLES = (":", "--", "-")


def check_picture(plot: str | None) -> None:
    require(
        not plot or Path(plot).suffix.lower() in PICTURES,
        f"plot={plot} must end in one of {', '.join(PICTURES)}.",
    )


def draw_by_layer(
    panels: Mapping[str, Mapping[str, float]], layers: Collection[str], path: Path
) -> None:
    """A panel for each title. A score that is no layer's, such as a baseline, is a level line."""
    from matplotlib.figure import Figure  # slow to import

    columns = min(2, len(panels))
    rows = math.ceil(len(panels) / columns)
    size = max(6.5, columns * max(4.5, 0.2 * len(layers))), 0.4 + 2.8 * rows
    figure = Figure(figsize=size, layout="constrained")
    for place, (title, scores) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(rows, columns, place, title=title)
        axes.plot(list(layers), [scores[layer] for layer in layers], "o-", label="each layer")
        levels = [name for name in scores if name not in layers]
        for name, style in zip(reversed(levels), _LEVEL_STYLES, strict=False):
            axes.axhline(scores[name], color="grey", linestyle=style, label=name)
        axes.tick_params("x", labelrotation=90)
    figure.legend(handles=list(axes.lines), loc="outside upper center", ncols=4, frameon=False)
    with atomic_file(path) as file:
        figure.savefig(file, format=path.suffix[1:].lower(), dpi=120)
