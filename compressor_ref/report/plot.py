"""A picture of error over bound, by row and column: tile bugs show at a glance."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.colors import LinearSegmentedColormap, LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, MultipleLocator

from ..verdict.finding import ErrorMap
from .report import Report

FAINTEST, STRONGEST = 1e-2, 1e2


def draw(report: Report, path: Path, format: str) -> None:
    """The wrong outputs of the first call that has one; after a pass, every output of the last call."""
    index = report.failures[0].call if report.failures else report.calls - 1
    drawable = [each for each in report.findings if each.call == index and each.error_map and each.error_map.cells.size]
    shown = [each for each in drawable if each.failed] or drawable
    figure = Figure(figsize=(10, 1 + 2.4 * len(shown)), layout="constrained")
    figure.suptitle(report.heading() + (f", call {index}" if report.calls > 1 else ""), parse_math=False)
    # The colour jumps at 1, where passing ends.
    stops = [(0, "#f7fbff"), (0.5, "#6baed6"), (0.5001, "#fd8d3c"), (1, "#67000d")]
    style = {
        "cmap": LinearSegmentedColormap.from_list("verdict", stops, 1024).with_extremes(bad="#d9d9d9"),
        "norm": LogNorm(FAINTEST, STRONGEST),
    }
    images = [
        _panel(figure.add_subplot(len(shown), 1, number, title=f"{each.name}: {each.status}"), each.error_map, style)
        for number, each in enumerate(shown, 1)
        if each.error_map
    ]
    if images:
        label = "error / bound (above 1 fails; grey is not compared)"
        figure.colorbar(images[0], ax=figure.axes, label=label, aspect=15 * len(shown))
    figure.savefig(path, format=format, dpi=130)


def _panel(axes: Any, errors: ErrorMap, style: dict[str, Any]) -> Any:
    (rows, columns), (tall, wide), edges = errors.shape, errors.cell_shape, errors.edges
    cells = np.where(errors.cells > 1, np.maximum(errors.cells, 1.05), errors.cells).clip(FAINTEST, STRONGEST)
    extent = (-0.5, cells.shape[1] * wide - 0.5, cells.shape[0] * tall - 0.5, -0.5)
    image = axes.imshow(cells, aspect="auto", interpolation="nearest", extent=extent, **style)
    # Many lines across would hide the picture, so then they are ticks in the margin.
    right = columns - 0.5 if len(edges) <= 24 else -columns / 200
    axes.hlines(edges - 0.5, -columns / 50, right, "black", linewidth=0.5)
    axes.set(xlabel="column", ylabel=errors.unit)
    axes.set(xlim=(-0.5 - columns / 50, columns - 0.5), ylim=(rows - 0.5, -0.5), frame_on=False)
    axes.yaxis.set_major_locator(MaxNLocator(6, integer=True))
    axes.xaxis.set_major_locator(MultipleLocator(2 ** (columns // 16).bit_length()))  # where tiles end
    return image
