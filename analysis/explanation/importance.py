"""Permutation importance (Breiman 2001), for the loss and for the members' disagreement."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy.special import stdtrit

from analysis.explanation.model import ColumnModel


@dataclass(frozen=True)
class Importance:
    """What happens when one column takes its values from other rows.

    Attributes:
        importance: The rise in log loss or RMSE, with its 95% interval from `low` to `high`.
        disagreement: The fraction of the variance between members that depends on the column:
            the total Sobol index of their deviations from the ensemble (Jansen 1999).
    """

    column: str
    importance: float
    low: float
    high: float
    disagreement: float


def permutation_importance(
    model: ColumnModel,
    names: list[str],
    targets: np.ndarray,
    weights: np.ndarray,
    repeats: int,
    rng: np.random.Generator,
) -> Iterator[Importance]:
    """Yields each column's, over the pool's N rows with these [N] sample weights."""
    rows = np.arange(len(targets))
    weights = weights / weights.sum()
    sources = model.whole(rows)
    outputs = model.outputs(sources)
    losses, deviations = model.losses(outputs, targets), model.deviations(outputs)
    variance = weights @ model.variance(deviations).sum(axis=1)
    for column, name in enumerate(names):
        rises, moved = np.zeros(len(rows)), 0.0
        donors = np.array([_derangement(len(rows), rng) for _ in range(repeats)])
        for each in donors:
            sources[:, column] = each
            outputs = model.outputs(sources)
            rises += (model.losses(outputs, targets) - losses) / repeats
            change = model.variance(model.deviations(outputs) - deviations).sum(axis=1)
            moved += weights @ change / (2 * repeats)
        sources[:, column] = rows
        interval = _with_interval(rises, weights, donors)
        rise, low, high = _as_shown(interval, weights @ losses, model.loss)
        fraction = min(moved / variance, 1.0) if variance > 0 else 0.0
        yield Importance(name, float(rise), float(low), float(high), float(fraction))


def _derangement(count: int, rng: np.random.Generator) -> np.ndarray:
    """A permutation that moves every row, as a row that stays would shrink the importance."""
    order = rng.permutation(count)
    donors = np.empty_like(order)
    donors[order] = np.roll(order, 1)
    return donors


def _with_interval(values: np.ndarray, weights: np.ndarray, donors: np.ndarray) -> np.ndarray:
    """[3] the weighted mean, and the ends of its Student interval.

    A row's value is correlated with those of the rows that lent it a cell, its [R, N] `donors`.
    """
    count, mean = len(values), weights @ values
    terms = weights * (values - mean)
    covariance = max(2 * (terms[donors] @ terms).sum(), 0)
    error = np.sqrt((terms @ terms + covariance) * count / (count - 1))
    margin = stdtrit(count - 1, 0.975) * error
    return np.array([mean, mean - margin, mean + margin])


def _as_shown(rises: np.ndarray, loss: float, name: str) -> np.ndarray:
    """Squared error is shown as its root, which is in the target's own units."""
    if name != "squared":
        return rises
    return np.sqrt(np.maximum(loss + rises, 0)) - np.sqrt(loss)
