"""The charts on whether the ensemble knows when it is wrong."""

import numpy as np
from matplotlib.axes import Axes

from analysis.report import units
from analysis.report.charts import (
    BLUE,
    GREEN,
    GREY,
    INK,
    ORANGE,
    bar_axes,
    draw,
    label_room,
    tick_format,
)
from analysis.report.page import Chart
from analysis.schema import Results
from analysis.wording import confidence, is_rate, number, percent


def abstention(results: Results) -> Chart | None:
    if (calibration := results.calibration) is None:
        return None
    rows = [each for each in calibration.abstention if each.accepted and each.fraction <= 0.7]
    if not rows:
        return None
    loss = results.task.error_loss
    abstained = [1 - each.accepted / calibration.examples for each in rows]
    observed = units.value(loss, [each.observed for each in rows])
    # A bound from the range of the target would flatten the curve.
    certified = is_rate(loss) and rows[0].bound is not None

    def paint(axes: Axes) -> None:
        axes.plot(abstained, observed, color=BLUE, label="observed")
        if certified:
            label = f"at most, with {confidence(results.delta)} confidence"
            axes.plot(
                abstained, [each.bound or 0 for each in rows], "--", color=ORANGE, label=label
            )
        axes.set(xlim=(0, None), ylim=(0, 1.1 * axes.get_ylim()[1]))
        axes.set(xlabel="abstained", ylabel=f"{units.name(loss)} on the rest")
        axes.xaxis.set_major_formatter(tick_format(True))
        axes.yaxis.set_major_formatter(tick_format(is_rate(loss)))
        axes.grid()

    caption = "If the line falls, the ensemble knows which of its predictions to distrust."
    return Chart("Error against abstention", draw(paint), caption)


def reliability(results: Results) -> Chart | None:
    curves = results.metrics.reliability
    if curves is None:
        return None

    def paint(axes: Axes) -> None:
        axes.plot([0, 1], [0, 1], ":", color=INK, linewidth=1)
        for name, colour in (("members", GREY), ("ensemble", BLUE)):
            bins = curves[name]
            areas = 8 + 110 * np.sqrt(np.array(bins["examples"]) / sum(bins["examples"]))
            points = bins["confidence"], bins["accuracy"]
            axes.plot(*points, color=colour, linewidth=1.2, label=name)
            axes.scatter(*points, areas, color=colour, zorder=3, clip_on=False)
        axes.set(xlim=(0, 1.02), ylim=(0, 1.03), xlabel="confidence", ylabel="accuracy")
        axes.grid()

    metrics = results.metrics
    typical = float(np.mean([member["ece"] for member in metrics.members]))
    caption = (
        "Points below the diagonal are overconfident; larger ones hold more examples. ECE is "
        f"{percent(metrics.ensemble['ece'])}, against {percent(typical)} for the mean member."
    )
    return Chart("Reliability", draw(paint), caption)


def error_by_spread(results: Results) -> Chart | None:
    groups = results.metrics.error_by_spread
    if groups is None or len(groups["rmse"]) < 2 or not any(groups["spread"]):
        return None

    def paint(axes: Axes) -> None:
        axes.plot(groups["spread"], groups["rmse"], "o-", color=BLUE, label="groups of examples")
        overall = results.metrics.ensemble["rmse"]
        axes.axhline(overall, color=INK, linestyle=":", linewidth=1, label="all examples")
        axes.set(xlim=(0, None), ylim=(0, 1.15 * max(groups["rmse"]) or 1))
        axes.set(xlabel="standard deviation between members", ylabel="RMSE")
        axes.xaxis.set_major_formatter(tick_format())
        axes.yaxis.set_major_formatter(tick_format())
        axes.grid()

    caption = "If the line rises, disagreement between members warns of larger errors."
    return Chart("Error against disagreement", draw(paint), caption)


def split(results: Results) -> Chart | None:
    parts = results.metrics.uncertainty
    if parts is None or results.size == 1:
        return None
    names = ["aleatoric", "epistemic", "total"]
    unit, aleatoric = "entropy (nats)", "each member's own uncertainty"
    if results.loss == "nll":
        unit, aleatoric = "standard deviation", "the noise that the members predict"
    elif results.loss == "squared":
        unit, aleatoric = (
            "standard deviation",
            "the error that the members share, noise and bias alike",
        )

    are_roots = results.point_loss == "squared"

    def paint(axes: Axes) -> None:
        lengths = [units.value(results.point_loss, parts[name]) for name in names]
        starts = [0, 0 if are_roots else parts["aleatoric"], 0]
        drawn = axes.barh(range(3), lengths, 0.5, left=starts, color=[GREY, GREEN, BLUE])
        axes.bar_label(drawn, [number(length) for length in lengths], padding=4)
        axes.set_xlim(0, 1.25 * lengths[-1] or 1)
        bar_axes(axes, names, unit)

    caption = f"Aleatoric is {aleatoric}; epistemic is what their disagreement adds."
    if are_roots:
        caption += " Their squares add up."
    return Chart("Aleatoric and epistemic", draw(paint, left=label_room(names)), caption)
