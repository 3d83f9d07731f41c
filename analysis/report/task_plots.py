"""The charts on how well classes are told apart."""

import numpy as np
from matplotlib.axes import Axes

from analysis.io.text import printable
from analysis.report.charts import BLUE, INK, ORANGE, draw, heat_map, label_room, tick_format
from analysis.report.page import Chart
from analysis.schema import Results


def confusion(results: Results) -> Chart | None:
    if results.metrics.confusion is None:
        return None
    counts = np.array(results.metrics.confusion, dtype=float)
    names = columns = [printable(name, 20) for name in results.names]
    if len(names) * max(map(len, names)) > 52:  # Too wide to stand side by side.
        columns = [str(index) for index in range(len(names))]
        names = [f"{name} ({index})" for index, name in enumerate(names)]
    caption = "Examples by their true class and the ensemble's most probable one."
    if len(names) > 8 and counts.sum() > counts.trace():
        np.fill_diagonal(counts, np.nan)
        caption += " The right ones are left out, so that the errors show."

    def paint(axes: Axes) -> None:
        heat_map(axes, counts, names, columns, lambda value: f"{value:,.6g}")
        axes.set(xlabel="predicted", ylabel="true")

    return Chart("Confusion matrix", draw(paint, left=0.25 + label_room(names)), caption)


def roc(results: Results) -> Chart | None:
    if (curve := results.metrics.roc) is None:
        return None

    def paint(axes: Axes) -> None:
        axes.plot([0, 1], [0, 1], ":", color=INK, linewidth=1)
        axes.plot(curve["false_positive_rate"], curve["recall"], color=BLUE, label="ensemble")
        if (chosen := results.threshold) and chosen.specificity.observed is not None:
            point = 1 - chosen.specificity.observed, chosen.recall.observed or 0
            axes.plot(*point, "D", color=ORANGE, mec="white", ms=7, label="fitted threshold")
        axes.set(xlim=(-0.01, 1), ylim=(0, 1.02), xlabel="false positive rate", ylabel="recall")
        axes.xaxis.set_major_formatter(tick_format(True))
        axes.yaxis.set_major_formatter(tick_format(True))
        axes.grid()

    area = results.metrics.ensemble["roc_auc"]
    return Chart("ROC curve", draw(paint), f"The area under it is {area:.4f}.")
