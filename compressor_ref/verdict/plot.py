"""A picture of error over bound, by row and column: tile bugs show at a glance."""

from pathlib import Path
from typing import Any

import numpy as np

from ..errors import InputError
from ..reference.arrays import Array
from ..reference.call import Call
from .compare import Comparison
from .expect import BY_OUTPUT_ROW, BY_TOKEN
from .judge import CACHE, Finding
from .report import Report

# Fewer cells than pixels, each showing its worst value, so that one wrong element stays visible.
ROW_CELLS, COLUMN_CELLS = 96, 256
FAINTEST, STRONGEST = 1e-2, 1e2


def require_matplotlib() -> None:
    try:
        import matplotlib  # noqa: F401
    except ImportError:
        raise InputError("--plot needs matplotlib: pip install matplotlib") from None


def draw(report: Report, path: Path, format: str) -> None:
    """The wrong outputs of the first call that has one; after a pass, every output of the last call."""
    from matplotlib.colors import LinearSegmentedColormap, LogNorm
    from matplotlib.figure import Figure

    index = report.failures[0].call if report.failures else len(report.expected) - 1
    drawable = [each for each in report.findings if each.call == index and (each.values or each.stray_rows.size)]
    shown = [each for each in drawable if each.failed] or drawable
    figure = Figure(figsize=(10, 1 + 2.4 * len(shown)), layout="constrained")
    figure.suptitle(report.heading() + (f", call {index}" if len(report.expected) > 1 else ""), parse_math=False)
    # The colour jumps at 1, where passing ends.
    stops = [(0, "#f7fbff"), (0.5, "#6baed6"), (0.5001, "#fd8d3c"), (1, "#67000d")]
    style = {
        "cmap": LinearSegmentedColormap.from_list("verdict", stops, 1024).with_extremes(bad="#d9d9d9"),
        "norm": LogNorm(FAINTEST, STRONGEST),
    }
    images = [
        _panel(figure.add_subplot(len(shown), 1, number), report, finding, style)
        for number, finding in enumerate(shown, 1)
    ]
    if images:
        label = "error / bound (above 1 fails; grey is not compared)"
        figure.colorbar(images[0], ax=figure.axes, label=label, aspect=15 * len(shown))
    figure.savefig(path, format=format, dpi=130)


def _panel(axes: Any, report: Report, finding: Finding, style: dict[str, Any]) -> Any:
    from matplotlib.ticker import MaxNLocator, MultipleLocator

    name, expected = finding.name, report.expected[finding.call]
    comparison, stray = report.judge.comparison(finding.call, name, expected)
    rows, width = comparison.expected.shape
    columns = expected.call.walk.head_dim if name in BY_OUTPUT_ROW else width
    cells, (tall, wide) = _worst_by_cell(comparison, stray, columns)
    extent = (-0.5, cells.shape[1] * wide - 0.5, cells.shape[0] * tall - 0.5, -0.5)
    image = axes.imshow(cells, aspect="auto", interpolation="nearest", extent=extent, **style)
    edges, unit = _edges(expected.call, name)
    # Many lines across would hide the picture, so then they are ticks in the margin.
    axes.hlines(
        edges - 0.5, -columns / 50, columns - 0.5 if len(edges) <= 24 else -columns / 200, "black", linewidth=0.5
    )
    axes.set(title=f"{name}: {finding.status}", xlabel="column", ylabel=unit)
    axes.set(xlim=(-0.5 - columns / 50, columns - 0.5), ylim=(rows - 0.5, -0.5), frame_on=False)
    axes.yaxis.set_major_locator(MaxNLocator(6, integer=True))
    axes.xaxis.set_major_locator(MultipleLocator(2 ** (columns // 16).bit_length()))  # where tiles end
    return image


def _worst_by_cell(comparison: Comparison, stray: Array, columns: int) -> tuple[Array, tuple[int, int]]:
    every_row = np.arange(len(comparison.expected))
    tall, wide = -(-len(every_row) // ROW_CELLS), -(-columns // COLUMN_CELLS)
    starts = np.arange(0, columns, wide)
    cells = np.full((-(-len(every_row) // tall), len(starts)), np.nan)
    for rows in comparison.pieces():
        ratio = comparison.ratio(rows)
        ratio = np.maximum.reduceat(ratio.reshape(len(ratio), -1, columns).max(axis=1), starts, axis=1)
        np.fmax.at(cells, every_row[rows] // tall, np.where(ratio > 1, np.maximum(ratio, 1.05), ratio))
    cells[stray // tall] = STRONGEST
    return cells.clip(FAINTEST, STRONGEST), (tall, wide)


def _edges(call: Call, name: str) -> tuple[Array, str]:
    """The rows where a new sequence or page begins, and what a row is."""
    spans = call.walk.spans[1:]
    if name in BY_OUTPUT_ROW:
        return np.unique([span.first_row for span in spans]), "output row (lines: sequences)"
    if name in BY_TOKEN:
        return np.unique([span.first_token for span in spans]), "token (lines: sequences)"
    if name == CACHE and call.paging:
        return np.arange(1, call.paging.pages) * call.paging.block_size, "cache row (lines: pages)"
    return np.zeros(0), "row"
