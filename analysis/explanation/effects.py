"""Effect curves: partial dependence (Friedman 2001) of the ensemble and of each member."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from analysis.explanation.model import ColumnModel
from analysis.io.columns import Column

_POINTS = 12
_CATEGORIES = 8
_LEVELS = np.linspace(0.02, 0.98, _POINTS)


@dataclass(frozen=True)
class Effect:
    """The mean prediction for `output`, a class or a target, with one column set to each value.

    `low` and `high` are those of the lowest and the highest member.
    """

    column: str
    kind: str
    output: Any
    values: list[Any]
    mean: list[float]
    low: list[float]
    high: list[float]


def effect_curve(
    model: ColumnModel,
    position: int,
    column: Column,
    values: np.ndarray,
    rows: np.ndarray,
    outputs: dict[int, Any],
) -> Effect | None:
    """None for a column with fewer than two values.

    Args:
        position: The column's, in the model.
        values: [N] its decoded values in the pool.
        rows: Those of the pool to average over.
        outputs: The classes or targets to choose from, by index. The one that moves most is shown.
    """
    donors = _common(values) if column.is_category else _at_quantiles(values)
    if len(donors) < 2:
        return None
    sources, means, members = model.whole(rows), [], []
    for donor in donors:
        sources[:, position] = _near(values, donor, len(rows)) if column.kind == "date" else donor
        found = model.outputs(sources)
        means.append(model.values(found).mean(axis=0))
        members.append(model.member_values(found).mean(axis=1))
    ranges = np.ptp(means, axis=0)
    shown = max(outputs, key=lambda index: ranges[index])
    by_member = np.array(members)[:, :, shown]
    return Effect(
        column=column.name,
        kind=column.kind,
        output=outputs[shown],
        values=[column.label(value) for value in values[donors]],
        mean=np.array(means)[:, shown].tolist(),
        low=by_member.min(axis=1).tolist(),
        high=by_member.max(axis=1).tolist(),
    )


def _near(dates: np.ndarray, row: int, count: int) -> np.ndarray:
    """[count] rows from the period around one, so that its hour and weekday average out."""
    nearest = np.argsort(np.abs(dates - dates[row]), kind="stable")
    period = nearest[: max(np.count_nonzero(~np.isnan(dates)) // _POINTS, 1)]
    return period[np.linspace(0, len(period) - 1, count).astype(int)]


def _common(values: np.ndarray) -> np.ndarray:
    """A row of each of the commonest categories."""
    _, first, counts = np.unique(values, return_index=True, return_counts=True)
    return first[np.argsort(-counts, kind="stable")[:_CATEGORIES]]


def _at_quantiles(values: np.ndarray) -> np.ndarray:
    """Rows whose values rise through the column's range."""
    known = np.flatnonzero(~np.isnan(values))
    distinct, first = np.unique(values[known], return_index=True)
    if len(distinct) > _POINTS:
        first = first[np.isin(distinct, np.quantile(values[known], _LEVELS, method="nearest"))]
    return known[first]
