"""Drawing helpers with one look, for any report."""

import base64
import io
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler
from matplotlib.ticker import FuncFormatter, MaxNLocator

from analysis.io.text import printable

BLUE, ORANGE, GREEN, GREY, INK = "#2563a8", "#d9822b", "#2f8f6b", "#a3acb9", "#1f2937"
WIDTH = 5.6  # Inches; half the page.

_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "svg.hashsalt": "ensemblage",
    "text.parse_math": False,  # A "$" in a user's name is a dollar sign.
    "text.usetex": False,
    "font.family": "sans-serif",
    "font.sans-serif": ["Helvetica", "Arial", "Liberation Sans", "DejaVu Sans"],
    "font.size": 9.5,
    "text.color": INK,
    "figure.facecolor": "white",
    "axes.facecolor": "white",
    "axes.prop_cycle": cycler(color=[BLUE, ORANGE, GREEN, "#8a5cb8", "#c2455a", GREY]),
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": GREY,
    "axes.labelcolor": "#4b5563",
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "axes.formatter.use_mathtext": False,
    "axes.titley": 1.0,  # Spares a layout pass that only places titles.
    "xtick.color": GREY,
    "ytick.color": GREY,
    "xtick.labelcolor": "#4b5563",
    "ytick.labelcolor": "#4b5563",
    "grid.color": "#e8ebef",
    "legend.frameon": False,
    "lines.linewidth": 1.8,
    "lines.markersize": 5,
}


def draw(
    paint: Callable[[Axes], object], height: float = 3.3, left: float = 0.8, bottom: float = 0.55
) -> str:
    """Calls `paint` on fresh axes, and returns the picture as an SVG data URI.

    Sizes are in inches. Margins are fixed, because automatic layout doubles the time. Whatever
    `paint` labels goes into a legend above the axes.
    """
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # The browser has more fonts.
        figure = Figure(figsize=(WIDTH, height))
        top, right = 0.35, 0.2
        box = (left / WIDTH, bottom / height, 1 - (left + right) / WIDTH)
        axes = figure.add_axes((*box, 1 - (bottom + top) / height))
        axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
        axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
        paint(axes)
        if axes.get_legend_handles_labels()[0] and axes.get_legend() is None:
            figure.legend(
                loc="upper center", ncols=4, handlelength=1.5, columnspacing=1.2, borderaxespad=0.1
            )
        svg = io.BytesIO()
        figure.savefig(svg, format="svg", metadata=dict.fromkeys(["Date", "Creator", "Type"]))
    return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()


def label_room(labels: Sequence[str]) -> float:
    """Inches that the longest of these tick labels needs."""
    return 0.25 + 0.068 * max(map(len, labels))


def tick_format(as_percent: bool = False) -> FuncFormatter:
    """Plain tick labels, also on a log axis, whose own need mathtext."""

    def write(value: float, _: object) -> str:
        for least, size, suffix in ((1e6, 1e6, "M"), (1e4, 1e3, "k")):
            if least <= abs(value) < 1e3 * size:
                return f"{value / size:.4g}{suffix}"
        return f"{100 * value:.4g}%" if as_percent else f"{value:.4g}"

    return FuncFormatter(write)


def bar_axes(axes: Axes, names: Sequence[str], label: str, as_percent: bool = False) -> None:
    """Lays out horizontal bars, with `names` from the top down."""
    axes.set_yticks(range(len(names)), names)
    axes.set_xlabel(label)
    axes.xaxis.set_major_formatter(tick_format(as_percent))
    axes.invert_yaxis()
    axes.grid(axis="x")


def heat_map(
    axes: Axes,
    values: np.ndarray,
    rows: Sequence[Any],
    columns: Sequence[Any],
    write: Callable[[float], str],
) -> None:
    """Shades a matrix, darker for larger and blank for NaN, with `write(value)` in small ones."""
    shades = matplotlib.colormaps["Blues"](np.linspace(0.08, 0.9, 64))
    image = axes.imshow(
        values, cmap=matplotlib.colors.ListedColormap(shades), aspect="auto", interpolation="none"
    )
    for axis, names in ((axes.xaxis, columns), (axes.yaxis, rows)):
        shown = range(0, len(names), -(-len(names) // 16))
        axis.set_ticks(shown, [printable(names[index], 32) for index in shown])
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    if max(values.shape) > 8:
        axes.figure.colorbar(image, ax=axes, format=FuncFormatter(lambda value, _: write(value)))
        return
    for (row, column), value in np.ndenumerate(values):
        if np.isfinite(value):
            colour = "white" if np.asarray(image.norm(value)) > 0.55 else INK
            axes.text(column, row, write(value), ha="center", va="center", size=8, color=colour)
