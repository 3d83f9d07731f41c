"""The charts of a sweep's report."""

from collections.abc import Sequence

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.ticker import LogLocator, NullLocator

from analysis.intervals import Difference
from analysis.report.charts import (
    BLUE,
    GREEN,
    GREY,
    INK,
    ORANGE,
    draw,
    heat_map,
    label_room,
    tick_format,
)
from analysis.report.page import Chart
from analysis.sweep.labels import method, short_names, value_text
from analysis.sweep.results import Estimate, SweepResults
from analysis.sweep.stored import DIVERSITY, MEASURE, SIZE
from analysis.sweep.tables import diversity_figure
from analysis.wording import LOSS_NAMES, number

_MOST_LEVELS = 8
_MOST_METHODS = 16


def by_method(results: SweepResults) -> list[Chart | None]:
    """The paper's comparison: ensemble loss, member loss and diversity of each method."""
    split, loss = results.split, results.loss
    points = [results.point(at) for at in results.family]
    points.sort(key=lambda p: (p.point != results.control, p.validation_loss))
    points = sorted(
        points[:_MOST_METHODS],
        key=lambda p: (p.settings.get(MEASURE, ""), p.settings[DIVERSITY]),
    )
    names = [method(point.settings, results.keys) for point in points]
    height = max(2.2, 1.1 + 0.38 * len(points))

    def chart(title: str, name: str, unit: str, colour: str, caption: str) -> Chart:
        def paint(axes: Axes) -> None:
            for row, point in enumerate(points):
                runs = [t[name] for t in results.trials if t["point"] == point.point]
                axes.plot(runs, [row] * len(runs), "|", color=INK, ms=9, mew=0.9, zorder=4)
            figures = [point.figures[name] for point in points]
            _scale(axes, axes.xaxis, np.array([figure.mean for figure in figures]))
            # No loss is negative, however far an interval reaches.
            least = axes.get_xlim()[0] / 2 if axes.get_xscale() == "log" else 0
            _intervals(axes, names, figures, colour, least)
            axes.set_xlabel(f"{split} {unit}")

        return Chart(title, draw(paint, height, label_room(names)), caption)

    def paint_changes(axes: Axes) -> None:
        none = {"loss": Difference(0, 0, None)}
        axes.axvline(0, color=INK, linewidth=0.8)
        _intervals(axes, names, [(p.against_control or none)["loss"] for p in points], BLUE)
        axes.set_xlabel(f"change in {split} {LOSS_NAMES[loss]}")

    paired = None
    if results.control is not None and len(points) > 1:
        caption = "Left of zero is better. A 95% interval that crosses zero is within noise."
        image = draw(paint_changes, height, label_room(names))
        paired = Chart("Against independent training", image, caption)
    marks = "Ticks are seeds, dots their mean, and bars its 95% interval over seeds."
    marks = marks if len(results.seeds) > 1 else "One seed, so there are no intervals."
    term = "diversity (tight term)" if results.member_loss == "cross_entropy" else "diversity"
    alone = "The mean member on its own. Joint training may give some of this up."
    return [
        chart("Ensemble loss", f"{split}_loss", LOSS_NAMES[loss], BLUE, marks),
        paired,
        chart(
            "Member loss", f"{split}_member_loss", LOSS_NAMES[results.member_loss], ORANGE, alone
        ),
        chart("Diversity", diversity_figure(results), term, GREEN, "How much the members differ."),
    ]


def diversity_against_gap(results: SweepResults) -> list[Chart | None]:
    """The paper's check of the decomposition, with a dot per finished trial."""
    split, loss = results.split, results.loss
    trials = [t for t in results.trials if t["status"] == "finished" and t[SIZE] > 1]
    if not trials or loss != results.member_loss:
        return []
    groups, names = _levels([trial[DIVERSITY] for trial in trials])

    def column(name: str) -> np.ndarray:
        return np.array([trial[name] for trial in trials])

    def chart(kind: str, diversity: np.ndarray, gap: np.ndarray, caption: str) -> Chart:
        def paint(axes: Axes) -> None:
            _scatter(axes, diversity, gap, groups, names, "diversity weight")
            both = np.concatenate([diversity, gap])
            if kind != "zero_one":
                axes.plot(*[[both.min(), both.max()]] * 2, color=GREY, linewidth=1, zorder=1)
            for axis in (axes.xaxis, axes.yaxis):
                _scale(axes, axis, both, as_percent=kind == "zero_one")
            axes.set(xlabel=f"{split} diversity", ylabel="mean member minus ensemble")
            axes.grid()

        return Chart(f"Diversity against the gap in {LOSS_NAMES[kind]}", draw(paint), caption)

    diversity = column(diversity_figure(results))
    gap = column(f"{split}_member_loss") - column(f"{split}_loss")
    if loss == "squared":
        return [chart(loss, diversity, gap, "The two are equal, so every trial is on the line.")]
    if f"{split}_vote_error" not in trials[0]:
        return [chart(loss, diversity, gap, "The gap is at least the diversity.")]
    votes = 1 - column(f"{split}_member_accuracy") - column(f"{split}_vote_error")
    return [
        chart(
            loss, diversity, gap, "The gap is at least the diversity: no trial is below the line."
        ),
        chart(
            "zero_one", column(f"{split}_vote_diversity"), votes, "The ensemble is the hard vote."
        ),
    ]


def against_diversity(results: SweepResults, key: str) -> Chart | None:
    """A heat map of validation loss, with `key` down and diversity across."""
    points = [point for point in results.points if point.status == "finished"]
    rows, row_names = _levels([point.settings[key] for point in points])
    columns, column_names = _levels([point.settings[DIVERSITY] for point in points])
    if key != SIZE and len(row_names) < 2:
        return None
    values = np.full((len(row_names), len(column_names)), np.nan)
    np.fmin.at(values, (rows, columns), [point.validation_loss for point in points])
    name = "members" if key == SIZE else short_names([key])[key]

    def paint(axes: Axes) -> None:
        heat_map(axes, values, row_names, column_names, number)
        at = [point.point for point in points].index(results.winner)
        corner = (columns[at] - 0.48, rows[at] - 0.48)
        axes.add_patch(
            matplotlib.patches.Rectangle(corner, 0.96, 0.96, fill=False, ec=ORANGE, lw=2)
        )
        axes.set(xlabel="diversity weight", ylabel=name)

    caption = f"Validation {LOSS_NAMES[results.loss]}: lighter is better, and the winner is framed."
    if np.isfinite(values).sum() < len(points):
        caption += " Each cell shows its best point."
    title = f"{'Size' if key == SIZE else name.upper()} against diversity"
    return Chart(title, draw(paint, left=0.3 + label_room(row_names)), caption)


def loss_against_compute(results: SweepResults) -> Chart | None:
    points = [p for p in results.points if p.status == "finished" and p.worker_seconds]
    if not points:
        return None
    points.sort(key=lambda point: point.worker_seconds or 0)
    seconds = np.array([point.worker_seconds for point in points])
    losses = np.array([point.validation_loss for point in points])

    def paint(axes: Axes) -> None:
        axes.step(seconds, np.minimum.accumulate(losses), where="post", color=GREY, lw=1, zorder=1)
        _scatter(axes, seconds, losses, *_levels([p.settings[SIZE] for p in points]), "members")
        best = losses.argmin()
        axes.plot(seconds[best], losses[best], "o", ms=13, mfc="none", mec=ORANGE, mew=1.5)
        _scale(axes, axes.xaxis, seconds)
        _scale(axes, axes.yaxis, losses)
        axes.set_xlabel("training seconds per seed, times workers")
        axes.set_ylabel(f"validation {LOSS_NAMES[results.loss]}")
        axes.grid()

    caption = "The line is the best loss within each cost, and the winner is circled."
    return Chart("Loss against compute", draw(paint), caption)


def _levels(values: Sequence[float]) -> tuple[np.ndarray, list[str]]:
    """Each value's group, and the groups' names. Many values share ranges, but 0 stays apart."""
    distinct = np.unique(values)
    groups = np.array_split(distinct, len(distinct))
    if len(distinct) > _MOST_LEVELS:
        groups = np.array_split(distinct[distinct != 0], 4)
        groups = [distinct[distinct == 0]] * bool(0 in distinct) + groups
    names = [
        value_text(group[0].item()) if len(group) == 1 else f"{group[0]:.2g} to {group[-1]:.2g}"
        for group in groups
    ]
    place = {value: index for index, group in enumerate(groups) for value in group.tolist()}
    return np.array([place[value] for value in values]), names


def _scatter(
    axes: Axes, x: np.ndarray, y: np.ndarray, groups: np.ndarray, names: list[str], title: str
) -> None:
    colours = matplotlib.colormaps["viridis"](np.linspace(0.15, 0.85, len(names)))
    axes.plot([], [], " ", label=f"{title}:")
    for group, (name, colour) in enumerate(zip(names, colours, strict=True)):
        chosen = groups == group
        axes.plot(x[chosen], y[chosen], "o", color=colour, ms=6, mec="white", mew=0.6, label=name)
    # Above the axes, where its dots cannot be taken for trials.
    spacing = {"handlelength": 1, "handletextpad": 0.2, "columnspacing": 0.7, "borderpad": 0}
    axes.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=9, fontsize=8.5, **spacing)


def _intervals(
    axes: Axes,
    names: list[str],
    figures: Sequence[Estimate | Difference],
    colour: str,
    least: float = -np.inf,
) -> None:
    for row, figure in enumerate(figures):
        if figure.interval:
            ends = np.maximum(figure.interval, least)
            axes.plot(ends, [row, row], color=colour, lw=5, alpha=0.3, solid_capstyle="butt")
        label = axes.annotate(
            number(figure.mean), (figure.mean, row), (0, 7), "data", "offset points"
        )
        label.set(ha="center", size=8, bbox={"facecolor": "white", "linewidth": 0, "pad": 0.5})
        axes.plot(figure.mean, row, "o", color=colour, ms=7)
    axes.set_yticks(range(len(names)), names)
    axes.set_ylim(len(names) - 0.5, -0.7)
    axes.xaxis.set_major_formatter(tick_format())
    axes.grid(axis="x")


def _scale(axes: Axes, axis: Axis, values: np.ndarray, as_percent: bool = False) -> None:
    """Logarithmic where the values span more than a factor of 20."""
    if values.min() > 0 and values.max() > 20 * values.min():
        (axes.set_xscale if axis is axes.xaxis else axes.set_yscale)("log")
        axis.set_major_locator(
            LogLocator(subs=(1, 3) if values.max() < 1e3 * values.min() else (1,))
        )
        axis.set_minor_locator(NullLocator())
    axis.set_major_formatter(tick_format(as_percent))
