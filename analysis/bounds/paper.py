"""The PAC-Bayes theorem of Ortega, Cabañas and Masegosa (2022), in its held-out form.

Mean member loss minus diversity is the mean of a loss on pairs of members,
(loss_i + loss_j) / 2 - (f_i - f_j)^2 / 2. Where that is bounded, PAC-Bayes-kl applies for all
weights at once. For the 0-1 loss the result is the tandem bound.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from analysis.bounds.kl import kl_budget, kl_from_uniform, kl_upper
from analysis.bounds.majority_vote import minimise_moment_bound, second_order
from analysis.decomposition import cross_entropy_features, pairwise_diversity


@dataclass(frozen=True, eq=False)
class PairLosses:
    """[M, M] mean pair losses over `examples`; on any example they lie in [low, high]."""

    means: np.ndarray
    low: float
    high: float
    examples: int

    @classmethod
    def cross_entropy(cls, true_logs: np.ndarray, floor: float) -> Self:
        """From [M, N] true-class log-probabilities, none below ln(floor)."""
        means = _pair_means(-true_logs.mean(axis=1), cross_entropy_features(true_logs))
        return cls(means, 0.0, -float(np.log(floor)), true_logs.shape[1])

    @classmethod
    def squared(cls, residuals: np.ndarray, width: float) -> Self:
        """From [M, N, D] errors, where values and targets lie in one interval `width` wide."""
        flat = residuals.reshape(len(residuals), -1)
        means = _pair_means((flat**2).mean(axis=1), flat)
        return cls(means, -(width**2) / 4, width**2, residuals.shape[1])

    def bound(self, rho: np.ndarray, delta: float) -> float:
        """Bounds the loss of the rho-weighted average of the floored or clipped members."""
        budget = kl_budget(2 * kl_from_uniform(rho), self.examples, delta)
        return self.low + (self.high - self.low) * kl_upper(rho @ self._scaled() @ rho, budget)

    def optimal_weights(self, delta: float) -> np.ndarray:
        # The bound is an increasing function of the tandem bound on the scaled pair losses.
        return minimise_moment_bound(second_order, self._scaled(), self.examples, delta)

    def _scaled(self) -> np.ndarray:
        return (self.means - self.low) / (self.high - self.low)


def _pair_means(losses: np.ndarray, features: np.ndarray) -> np.ndarray:
    return np.add.outer(losses, losses) / 2 - pairwise_diversity(features)
