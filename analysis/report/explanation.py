"""The sentence, table and charts on which columns drive a model."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter

from analysis.explanation.effects import Effect
from analysis.explanation.result import Explanation
from analysis.io.text import printable, quoted
from analysis.report import units
from analysis.report.charts import BLUE, GREEN, INK, bar_axes, draw, label_room, tick_format
from analysis.report.column_tables import drivers, importance_table
from analysis.report.page import Chart, Section, render_page

_CHARTED_COLUMNS, _LISTED_COLUMNS = 12, 60
_YEAR_SECONDS = 365.2425 * 86_400


def explanation_section(title: str, explanation: Explanation) -> Section:
    charts = [_importance(explanation), _disagreement(explanation)]
    charts += [_effect(effect, explanation.loss) for effect in explanation.effects]
    return Section(title, charts=charts, details=[importance_table(explanation, _LISTED_COLUMNS)])


def explanation_page(name: str, explanation: Explanation) -> str:
    return render_page(
        title=printable(name, 120),
        subtitle=drivers(explanation),
        figures=[],
        verdict=[],
        warnings=[],
        sections=[explanation_section("Importance and effects", explanation)],
    )


def _importance(explanation: Explanation) -> Chart:
    shown = explanation.importance[:_CHARTED_COLUMNS]
    names = [printable(each.column, 28) for each in shown]
    rises, lows, highs = np.array([[each.importance, each.low, each.high] for each in shown]).T

    def paint(axes: Axes) -> None:
        margins = np.maximum([rises - lows, highs - rises], 0)
        style = {"ecolor": INK, "elinewidth": 1}
        axes.barh(range(len(shown)), rises, 0.62, xerr=margins, color=BLUE, error_kw=style)
        bar_axes(axes, names, f"rise in {units.name(explanation.loss)}")

    caption = (
        "How much worse the model gets when a column's values are shuffled, with 95% intervals. "
        "Columns that repeat each other can both look small."
    )
    return Chart("Importance of each column", draw(paint, left=label_room(names)), caption)


def _disagreement(explanation: Explanation) -> Chart | None:
    shown = sorted(explanation.importance, key=lambda each: -each.disagreement)[:_CHARTED_COLUMNS]
    if not shown[0].disagreement:
        return None
    names = [printable(each.column, 28) for each in shown]

    def paint(axes: Axes) -> None:
        axes.barh(range(len(shown)), [each.disagreement for each in shown], 0.62, color=GREEN)
        bar_axes(axes, names, "fraction of the variance between members", as_percent=True)

    caption = (
        "The members have learned different things about these columns. Columns act together, so "
        "the fractions can sum to over 100%."
    )
    return Chart("What the members disagree about", draw(paint, left=label_room(names)), caption)


def _effect(effect: Effect, loss: str) -> Chart:
    is_probability = loss != "squared"
    shown = printable(effect.output, 24)
    shown = f"probability of {quoted(shown)}" if is_probability else f"predicted {shown}"
    title = f"Effect of {quoted(effect.column)}"
    caption = "The mean prediction with this column set to each value, and the members' range."
    if effect.kind == "category":
        names = [printable(value, 28) for value in effect.values]

        def paint_categories(axes: Axes) -> None:
            places = range(len(names))
            axes.hlines(places, effect.low, effect.high, color=BLUE, alpha=0.25, linewidth=9)
            axes.plot(effect.mean, places, "o", color=BLUE)
            axes.set_ylim(-0.5, len(names) - 0.5)
            bar_axes(axes, names, shown, is_probability)

        return Chart(title, draw(paint_categories, 2.7, left=label_room(names)), caption)

    def paint(axes: Axes) -> None:
        values = np.array(effect.values, "datetime64[s]" if effect.kind == "date" else float)
        are_dates = effect.kind == "date"
        if are_dates:
            years = 1970 + values.astype(float) / _YEAR_SECONDS
            # With margins, Matplotlib's dates could leave the years 1 to 9999.
            if years.min() < 1000 or years.max() > 9000:
                values, are_dates = years, False
        axes.fill_between(values, effect.low, effect.high, color=BLUE, alpha=0.2, linewidth=0)
        axes.plot(values, effect.mean, "o-", color=BLUE, markersize=3)
        axes.set(xlabel=printable(effect.column, 60), ylabel=shown)
        axes.yaxis.set_major_formatter(tick_format(is_probability))
        axes.grid()
        if are_dates:
            axes.xaxis.set_major_locator(AutoDateLocator(minticks=3, maxticks=7))
            axes.xaxis.set_major_formatter(ConciseDateFormatter(axes.xaxis.get_major_locator()))
        else:
            axes.xaxis.set_major_formatter(tick_format())

    return Chart(title, draw(paint, 2.7), caption)
