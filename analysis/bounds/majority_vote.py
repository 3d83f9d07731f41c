"""PAC-Bayes bounds on the error of the hard weighted vote, valid for all weights at once.

W is the weight of the members that err on an example; each bound is on P(W >= 1/2). Sources:
Masegosa et al. 2020 (first order, tandem), Lacasse et al. 2006 (C-bound), Wu et al. 2021
(CCTND, CCPBB), Wu and Seldin 2022 (split-kl).
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np

from analysis.bounds.kl import kl_budget, kl_from_uniform, kl_lower, kl_upper
from analysis.simplex import minimise_over_weights


@dataclass(frozen=True, eq=False)
class JointErrors:
    """All that the bounds need: [M, M] rates at which both members err, and the sample size."""

    pairs: np.ndarray
    examples: int

    @classmethod
    def of(cls, errors: np.ndarray) -> Self:
        """From [M, N] booleans, true where member m misclassifies example n."""
        wrong = errors[:, errors.any(axis=0)].astype(np.float64)
        return cls(wrong @ wrong.T / errors.shape[1], errors.shape[1])


# Arguments: gibbs = E[W], tandem = E[W^2], KL from the prior, examples, delta. Not capped at 1.
MomentBound = Callable[[float, float, float, int, float], float]


def first_order(gibbs: float, tandem: float, kl: float, n: int, delta: float) -> float:
    """Markov's inequality on W: 2 E[W]."""
    return 2 * kl_upper(gibbs, kl_budget(kl, n, delta))


def second_order(gibbs: float, tandem: float, kl: float, n: int, delta: float) -> float:
    """The tandem bound, Markov's inequality on W^2: 4 E[W^2]."""
    return 4 * kl_upper(tandem, kl_budget(2 * kl, n, delta))


def c_bound(gibbs: float, tandem: float, kl: float, n: int, delta: float) -> float:
    """Cantelli's inequality: (E[W^2] - E[W]^2) / (E[W^2] - E[W] + 1/4)."""
    single, pair = kl_budget(kl, n, delta, 2), kl_budget(2 * kl, n, delta, 2)
    gibbs_high = kl_upper(gibbs, single)
    denominator = kl_lower(tandem, pair) - gibbs_high + 0.25
    if gibbs_high >= 0.5 or denominator <= 0:
        return 1.0
    return (kl_upper(tandem, pair) - kl_lower(gibbs, single) ** 2) / denominator


def cctnd(gibbs: float, tandem: float, kl: float, n: int, delta: float) -> float:
    """Chebyshev-Cantelli with the best offset, from kl bounds on both moments."""
    single = kl_budget(kl, n, delta, 2)
    low, high = kl_lower(gibbs, single), kl_upper(gibbs, single)
    tandem_high = kl_upper(tandem, kl_budget(2 * kl, n, delta, 2))
    if high >= 0.5:
        return 4 * tandem_high
    return min(_offset_bound(low, tandem_high, max), _offset_bound(high, tandem_high, min))


def split_kl(gibbs: float, tandem: float, kl: float, n: int, delta: float) -> float:
    """Chebyshev-Cantelli, bounding apart the chances that both members err and that one does."""
    pair = kl_budget(2 * kl, n, delta, 2)
    tandem_high = kl_upper(tandem, pair)
    mean = tandem_high + kl_lower(2 * (gibbs - tandem), pair) / 2
    return 4 * tandem_high if mean >= 0.5 else _offset_bound(mean, tandem_high, max)


def _offset_bound(mean: float, square: float, side: Callable[[float, float], float]) -> float:
    """E[(W - mu)^2] / (1/2 - mu)^2 at the best mu on one side of zero."""
    offset = side(0.0, (mean / 2 - square) / (0.5 - mean))
    return (square - 2 * offset * mean + offset**2) / (0.5 - offset) ** 2


def ccpbb(joint: JointErrors, rho: np.ndarray, delta: float) -> float:
    """Chebyshev-Cantelli with Bennett's inequality, paying a union bound over its fixed grids."""
    offsets = np.arange(-10, 10) / 20
    slacks = 2 ** (-np.arange(2, 18) / 2)
    rates = 2 ** (-np.arange(-2, 14) / 2)
    n, both = joint.examples, joint.pairs
    one = np.add.outer(both.diagonal(), both.diagonal()) - 2 * both
    neither = 1 - both - one
    cost = 2 * kl_from_uniform(rho) + math.log(2 * len(offsets) * len(rates) / delta)
    best = math.inf
    for mu in offsets:
        # (e_i - mu)(e_j - mu) takes one of three values.
        outcomes = ((both, (1 - mu) ** 2), (one, -mu * (1 - mu)), (neither, mu**2))
        means = sum(fraction * value for fraction, value in outcomes)
        squares = sum(fraction * value**2 for fraction, value in outcomes)
        variance = max(0.0, rho @ (squares - means**2) @ rho) * n / (n - 1)
        span = max(1 - mu, 1 - 2 * mu)
        widened = variance / (1 - slacks) + span**2 * cost / (2 * (n - 1) * slacks * (1 - slacks))
        variance_high = min(span**2 / 4, widened.min())
        bennett = (np.expm1(rates * span) - rates * span) / (rates * span**2)
        mean_high = rho @ means @ rho + (variance_high * bennett + cost / (rates * n)).min()
        best = min(best, float(mean_high / (0.5 - mu) ** 2))
    return best


MOMENT_BOUNDS: dict[str, MomentBound] = {
    "first_order": first_order,
    "tandem": second_order,
    "c_bound": c_bound,
    "cctnd": cctnd,
    "split_kl": split_kl,
}
VOTE_BOUNDS = (*MOMENT_BOUNDS, "ccpbb")


def vote_bound(name: str, joint: JointErrors, rho: np.ndarray, delta: float) -> float:
    """The bound called `name` at weights rho, capped at 1. Needs at least 8 examples."""
    if name == "ccpbb":
        return min(1.0, ccpbb(joint, rho, delta))
    moments = float(rho @ joint.pairs.diagonal()), float(rho @ joint.pairs @ rho)
    return min(1.0, MOMENT_BOUNDS[name](*moments, kl_from_uniform(rho), joint.examples, delta))


def minimise_moment_bound(
    bound: MomentBound, pairs: np.ndarray, examples: int, delta: float
) -> np.ndarray:
    """Weights at a local minimum of `bound`, given the [M, M] mean pair losses."""
    singles, step = pairs.diagonal(), 1e-8

    def objective(rho: np.ndarray, log_ratio: np.ndarray) -> tuple[float, np.ndarray]:
        pull = pairs @ rho
        gibbs, tandem, kl = float(rho @ singles), float(rho @ pull), float(rho @ log_ratio)
        value = bound(gibbs, tandem, kl, examples, delta)
        # Rho acts through three numbers only, so three differences give the whole gradient.
        gradient = (
            (bound(gibbs + step, tandem, kl, examples, delta) - value) * singles
            + (bound(gibbs, tandem + step, kl, examples, delta) - value) * 2 * pull
            + (bound(gibbs, tandem, kl + 1000 * step, examples, delta) - value) * log_ratio / 1000
        )
        return value, gradient / step

    return minimise_over_weights(objective, len(pairs))


def optimal_weights(joint: JointErrors, delta: float) -> dict[str, np.ndarray]:
    """For each bound, the best of uniform weights and the minimisers found for all the bounds."""
    size = len(joint.pairs)
    candidates = [np.full(size, 1 / size)] + [
        minimise_moment_bound(bound, joint.pairs, joint.examples, delta)
        for bound in MOMENT_BOUNDS.values()
    ]
    return {
        name: candidates[np.argmin([vote_bound(name, joint, rho, delta) for rho in candidates])]
        for name in VOTE_BOUNDS
    }
