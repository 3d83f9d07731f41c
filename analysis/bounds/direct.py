"""Bounds on the loss of one predictor that was fixed before the examples were seen."""

import math

import numpy as np
from scipy.special import betainccinv

from analysis.bounds.kl import bisect_outward

_STAKES = 2.0 ** -np.arange(8)[:, None]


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
    gains = _STAKES * (1 - np.clip(losses / ceiling, 0, 1))
    needed = math.log(len(_STAKES) / delta)

    def is_plausible(mean: float) -> bool:
        with np.errstate(divide="ignore"):
            log_wealth = np.log(1 - _STAKES + gains / (1 - mean)).sum(axis=1)
        return bool(np.logaddexp.reduce(log_wealth) < needed)

    return ceiling * bisect_outward(is_plausible, 0.0, 1.0, steps=36)
