"""Bounds on the loss of one predictor that was fixed before the examples were seen."""

import math

import numpy as np
from scipy.special import betainccinv

from analysis.bounds.kl import bisect_outward

_STAKES = 2.0 ** -np.arange(8)[:, None]
_GRID_CELLS = 8192


def clopper_pearson(errors: int, examples: int, delta: float) -> float:
    """The exact one-sided binomial bound on an error rate."""
    if errors >= examples:
        return 1.0
    return float(betainccinv(errors + 1, examples - errors, delta))


def betting_bound(losses: np.ndarray, ceiling: float, delta: float) -> float:
    """Bounds the mean of [N] losses that lie in [0, ceiling], a range known beforehand.

    With x = losses / ceiling, wealth(v) = mean_j prod_n (1 - s_j + s_j (1 - x_n) / (1 - v))
    for the stakes s_j = 2^-j, j = 0..7. It grows with v and has expectation 1 at the true
    mean, so by Markov's inequality the smallest v with wealth(v) >= 1 / delta is a bound.
    """
    values, counts = _on_a_grid(np.clip(losses / ceiling, 0, 1))
    gains = _STAKES * (1 - values)
    needed = math.log(len(_STAKES) / delta)

    def is_plausible(mean: float) -> bool:
        with np.errstate(divide="ignore"):
            log_wealth = np.log(1 - _STAKES + gains / (1 - mean)) @ counts
        return bool(np.logaddexp.reduce(log_wealth) < needed)

    return ceiling * bisect_outward(is_plausible, 0.0, 1.0, steps=36)


def _on_a_grid(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Few values in [0, 1] with their counts, which stand for the [N] given.

    Each is shared between its two neighbours on a grid, in the parts that keep its mean. The log
    of wealth is concave in the value, so this can only raise the bound.
    """
    if len(values) <= _GRID_CELLS:
        return values, np.ones(len(values))
    # Squared losses often use only a small part of their range.
    width = max(float(values.max()), 1e-300) / _GRID_CELLS
    places = values / width
    below = np.minimum(places.astype(np.int64), _GRID_CELLS - 1)
    places -= below
    upper = np.bincount(below, np.minimum(places, 1, out=places), _GRID_CELLS)
    counts = np.append(np.bincount(below, minlength=_GRID_CELLS) - upper, 0) + np.append(0, upper)
    used = np.flatnonzero(counts > 0)
    return np.minimum(used * width, 1), counts[used]
