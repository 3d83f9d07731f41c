"""The charts of one ensemble's report."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, NullLocator

from analysis.bounds.certificates import UNSEEN
from analysis.io.text import printable
from analysis.report import units
from analysis.report.charts import (
    BLUE,
    GREEN,
    GREY,
    INK,
    ORANGE,
    bar_axes,
    draw,
    heat_map,
    label_room,
    tick_format,
)
from analysis.report.page import Chart
from analysis.report.tables import BOUND_NAMES, capped
from analysis.schema import Results
from analysis.wording import confidence, is_rate, loss_value


def decomposition(results: Results) -> Chart:
    loss = results.point_loss
    parts = results.losses[loss]
    mean, whole = parts.member_mean, parts.ensemble
    diversity = parts.diversity_tight or parts.diversity
    term = "diversity" if parts.diversity_tight is None else "tight diversity"
    start = 0 if loss == "squared" else mean - diversity  # Roots do not add up.
    bars = [("mean member", 0, mean, GREY), (term, start, diversity, GREEN)]
    if loss != "squared":
        bars.append(("upper limit", 0, capped(loss, parts.bound_tight or parts.bound), ORANGE))
    best = parts.members[results.main.best]
    bars += [("ensemble", 0, whole, BLUE), ("best member", 0, best, GREY)]
    names, starts, lengths, colours = zip(*bars, strict=True)

    def paint(axes: Axes) -> None:
        drawn = axes.barh(
            names, units.value(loss, lengths), left=starts, color=colours, height=0.62
        )
        axes.bar_label(drawn, [units.text(loss, length) for length in lengths], padding=4)
        axes.set_xlim(0, 1.2 * units.value(loss, max(lengths)) or 1)
        bar_axes(axes, names, units.name(loss), is_rate(loss))

    caption = {
        "squared": "In squares, the ensemble's RMSE is exactly the mean member's minus the "
        "diversity, which is the members' spread around their mean.",
        "cross_entropy": "The ensemble's loss is at most the mean member's minus the diversity, "
        "here in its tight form.",
        "zero_one": "The vote's error is at most 4 times the mean member's minus the diversity.",
    }[loss]
    return Chart("Decomposition", draw(paint, left=label_room(names)), caption)


def pairwise(results: Results) -> Chart | None:
    if results.size == 1:
        return None
    pairs, are_roots = results.pairwise, results.point_loss == "squared"
    values = np.array(pairs.disagreement if are_roots else pairs.diversity)
    np.fill_diagonal(values, np.nan)
    names = [printable(name, 26) for name in results.members]
    columns = names
    if sum(map(len, names)) > 48:  # Too wide to stand side by side, so rows get numbers.
        columns = [str(index) for index in range(len(names))]
        names = [f"{name} ({index})" for index, name in enumerate(names)]
    # Cells are narrow, so a common power of ten moves into the caption.
    largest = float(np.nanmax(values))
    unit = 10.0 ** (3 * np.floor(np.log10(largest) / 3 + 1 / 3)) if largest > 0 else 1.0

    def paint(axes: Axes) -> None:
        heat_map(axes, values, names, columns, lambda value: f"{value / unit:.3g}")

    caption = f"Darker pairs differ more{'' if unit == 1 else f', in units of {unit:g}'}. "
    if are_roots:
        caption += "Each cell is the root mean square difference between two members."
    else:
        caption += "The mean over all cells, the zero diagonal included, is the plain diversity, "
        caption += f"{loss_value(results.loss, results.main.diversity)}."
    return Chart("Pairwise diversity", draw(paint, left=label_room(names), bottom=0.35), caption)


def certificates(results: Results, loss: str) -> Chart | None:
    shown = [each for each in results.certificates.details if each.loss == loss]
    # The table has every variant; here, one bar per PAC-Bayes bound is enough.
    shown = [e for e in shown if e.is_direct or e.variant == "optimized"]
    if not shown:
        return None
    direct = np.array([each.is_direct for each in shown])
    names = [
        each.predictor.partition("_")[0] if is_direct else BOUND_NAMES[each.name]
        for each, is_direct in zip(shown, direct, strict=True)
    ]
    if shown[0].name == UNSEEN:
        names[0] = "unseen inputs"
    bounds, rows = (
        np.array([units.value(loss, each.bound) for each in shown]),
        np.arange(len(shown)),
    )

    def paint(axes: Axes) -> None:
        kinds = ((direct, BLUE, "direct"), (~direct, GREY, "PAC-Bayes, best weights"))
        for chosen, colour, label in kinds:
            if chosen.any():
                drawn = axes.barh(rows[chosen], bounds[chosen], 0.62, color=colour, label=label)
                axes.bar_label(drawn, [loss_value(loss, b) for b in bounds[chosen]], padding=6)
        observed = [units.value(loss, each.observed) for each in shown]
        axes.plot(observed, rows, "D", color=ORANGE, mec="white", mew=0.8, label="observed")
        axes.set_xlim(0, 1.2 * bounds.max())
        bar_axes(axes, names, units.name(loss), is_rate(loss))

    caption = f"Each bar bounds its own predictor at {confidence(results.delta)} confidence."
    image = draw(paint, left=label_room(names))
    return Chart(f"Certified {units.name(loss)}", image, caption)


def size_curve(results: Results) -> Chart | None:
    if results.size == 1:
        return None
    curve, loss = results.size_curve, results.loss
    forecast = curve.forecast
    last = forecast.sizes[1] if forecast else results.size

    def paint(axes: Axes) -> None:
        sizes = curve.sizes
        band = sizes, units.value(loss, curve.lowest), units.value(loss, curve.highest)
        axes.fill_between(*band, color=BLUE, alpha=0.13, linewidth=0, label="range of subsets")
        axes.plot(sizes, units.value(loss, curve.mean), "o-", color=BLUE, label="mean")
        if forecast:
            further = np.geomspace(results.size, last, 20)
            predicted = units.value(loss, forecast.limit + forecast.slope / further)
            axes.plot(further, predicted, "--", color=ORANGE, label="forecast")
        axes.set_xscale("log", base=2)
        ticks = [2**power for power in range(last.bit_length())] if last > 7 else range(1, last + 1)
        axes.set_xticks(ticks, [str(tick) for tick in ticks])
        axes.xaxis.set_minor_locator(NullLocator())
        axes.yaxis.set_major_formatter(tick_format(is_rate(loss)))
        axes.set(xlabel="members", ylabel=units.name(loss))
        axes.grid(axis="y")

    caption = "No forecast: these members do not behave like independent draws."
    if forecast:
        caption = (
            f"More members like these approach {units.text(loss, forecast.limit)}. That is an "
            "estimate, and training jointly at another size gives other members."
        )
    return Chart("Loss against ensemble size", draw(paint), caption)


def contributions(results: Results) -> Chart | None:
    if results.size == 1:
        return None
    loss, whole = results.loss, results.main.ensemble
    rises = units.change(loss, np.array(results.leave_one_out), whole)
    order = np.argsort(-rises)
    caption = f"Members left of zero make the ensemble worse. Bars are on {results.split}."
    if len(order) > 16:
        order = np.concatenate([order[:8], order[-8:]])
        caption += " These are the 8 most and 8 least useful."
    names = [printable(results.members[index], 26) for index in order]

    def paint(axes: Axes) -> None:
        colours = [GREEN if rise > 0 else ORANGE for rise in rises[order]]
        axes.barh(range(len(order)), rises[order], 0.62, color=colours)
        axes.axvline(0, color=INK, linewidth=0.8)
        if (decided := results.decisions) and decided.leave_one_out:
            fitted = units.change(loss, np.array(decided.leave_one_out), whole)[order]
            where = "validation" if decided.fitted_on == "validation" else "the fitted fifth"
            axes.plot(fitted, range(len(order)), "D", color=INK, mec="white", label=f"on {where}")
        bar_axes(axes, names, f"rise in {units.name(loss)} without the member", is_rate(loss))

    return Chart("What each member adds", draw(paint, left=label_room(names)), caption)


def training(
    results: Results, history: list[dict[str, Any]], best_epoch: Any
) -> list[Chart | None]:
    """Loss and diversity by epoch."""

    def chart(title: str, lines: list[tuple[str, str]], unit: str) -> Chart | None:
        series = [
            (split, key, colour, points)
            for key, colour in lines
            for split in ("validation", "train")
            if len(points := _series(history, split, key, results.loss))
        ]
        if not series:
            return None

        def paint(axes: Axes) -> None:
            for split, key, colour, points in series:
                first = len(lines) > 1 and split == series[0][0]
                label = key.replace("member_mean", "mean member") if first else None
                style = ("-" if split == "validation" else "--") + ("o" if len(points) < 4 else "")
                axes.plot(*points.T, style, color=colour, label=label if len(lines) > 1 else split)
            if isinstance(best_epoch, int):
                axes.axvline(best_epoch, color=GREY, linewidth=1, label="epoch kept")
            # The first epochs can be so high that they flatten the rest.
            later = max(points[len(points) // 10 :, 1].max() for *_, points in series)
            top = min(1.5 * later, 1.05 * max(points[:, 1].max() for *_, points in series))
            low = min(0, 1.1 * min(points[:, 1].min() for *_, points in series))
            axes.set(
                ylim=(low, max(top, later) if max(top, later) > low else 1),
                xlabel="epoch",
                ylabel=unit,
            )
            axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5, 10]))
            axes.yaxis.set_major_formatter(tick_format())
            axes.grid(axis="y")

        return Chart(title, draw(paint), "Solid lines are validation; dashed lines are train.")

    losses = [("ensemble", BLUE), ("member_mean", ORANGE)]
    return [
        chart("Loss by epoch", losses, units.name(results.loss)),
        chart("Diversity by epoch", [("diversity", GREEN)], "diversity"),
    ]


def _series(history: list[dict[str, Any]], split: str, key: str, loss: str) -> np.ndarray:
    points: list[tuple[Any, Any]] = [
        (line.get("epoch"), line[split].get(key))
        for line in history
        if isinstance(line.get(split), dict)
    ]
    numeric = [point for point in points if all(isinstance(x, int | float) for x in point)]
    return np.array([(x, units.value(loss, y)) for x, y in numeric if np.isfinite([x, y]).all()])
