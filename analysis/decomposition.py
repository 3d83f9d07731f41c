"""ensemble loss <= alpha * (mean member loss - diversity), at any member weights rho.

From Ortega, Cabañas and Masegosa (AISTATS 2022, arXiv:2110.13786). Diversity is the mean over
examples of the rho-weighted variance over members of a feature f, which depends on the loss.
With [N] `weights`, every mean over examples is weighted.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from analysis.combining import vote_winners


@dataclass(frozen=True, eq=False)
class Decomposition:
    """One loss, taken apart. `diversity` equals `total_variance - mean_covariance`.

    JSON keys:
        ensemble, members, member_mean: The loss of the ensemble, of each member, and their mean.
        diversity, alpha, bound: The bound is `alpha * (member_mean - diversity)`.
        diversity_tight, bound_tight: For `cross_entropy` and `nll`, by the paper's tighter term.
        total_variance, mean_covariance: Over members and examples; between members.
        best_member: Its `index` and `loss`, whether it is `beaten`, and whether the bound alone
            proves that (`beaten_by_bound`). For the 0-1 loss it cannot with 4 members or fewer.
    """

    ensemble: float
    members: np.ndarray
    member_mean: float
    diversity: float
    total_variance: float
    mean_covariance: float
    feature_mean: float
    alpha: int = 1
    diversity_tight: float | None = None
    least: float = 0.0
    """The lowest value that the loss can take."""

    @property
    def bound(self) -> float:
        return self.alpha * max(self.least, self.member_mean - self.diversity)

    @property
    def bound_tight(self) -> float | None:
        return None if self.diversity_tight is None else self.member_mean - self.diversity_tight

    @property
    def best(self) -> int:
        """The position of the member with the lowest loss."""
        return int(self.members.argmin())

    def beats_best(self, loss: float) -> bool:
        # Identical members must not beat each other by a rounding error.
        return bool(loss < self.members.min() - 1e-9 * abs(self.members.min()))

    def to_dict(self) -> dict[str, Any]:
        tight = {"diversity_tight": self.diversity_tight, "bound_tight": self.bound_tight}
        return {
            "ensemble": self.ensemble,
            "member_mean": self.member_mean,
            "diversity": self.diversity,
            "bound": self.bound,
            **({} if self.diversity_tight is None else tight),
            "alpha": self.alpha,
            "members": self.members.tolist(),
            "total_variance": self.total_variance,
            "mean_covariance": self.mean_covariance,
            "best_member": {
                "index": self.best,
                "loss": float(self.members.min()),
                "beaten": self.beats_best(self.ensemble),
                # The paper's corollary: member mean - best / alpha < diversity.
                "beaten_by_bound": self.beats_best(self.bound),
            },
        }


def squared(
    residuals: np.ndarray, rho: np.ndarray, weights: np.ndarray | None = None
) -> Decomposition:
    """Squared loss of the average, for which the bound is an equality.

    Args:
        residuals: [M, N] or [M, N, D] predictions minus targets; D targets are averaged.
    """
    flat = residuals.reshape(len(rho), -1)
    if weights is not None:
        weights = np.repeat(weights, flat.shape[1] // len(weights))
    ensemble = _mean((rho @ flat) ** 2, weights)
    return _decompose(ensemble, np.average(flat**2, 1, weights), flat, rho, weights)


def cross_entropy(
    true_logs: np.ndarray,
    rho: np.ndarray,
    densities: bool = False,
    weights: np.ndarray | None = None,
) -> Decomposition:
    """Cross-entropy of the averaged probabilities, from [M, N] true-class log-probabilities.

    With q_i = p_i / max_j p_j over the members that have weight, f_i = q_i / sqrt(2). The tight
    term is E[g(t) Var(q)], where t is the weighted mean of q. Both depend only on ratios of
    the p_i, so they hold for `densities` too, whose loss can be negative.
    """
    peak = true_logs[rho > 0].max(axis=0)
    scaled = np.exp(np.minimum(true_logs - peak, 0))
    mean = rho @ scaled
    tight = _mean(_tight_term(mean, rho @ (scaled - mean) ** 2), weights)
    ensemble = -_mean(np.log(mean) + peak, weights)
    losses = -np.average(true_logs, 1, weights)
    least = -np.inf if densities else 0.0
    parts = _decompose(max(least, ensemble), losses, scaled / np.sqrt(2), rho, weights)
    return replace(parts, diversity_tight=tight, least=least)


def zero_one(
    votes: np.ndarray, labels: np.ndarray, rho: np.ndarray, weights: np.ndarray | None = None
) -> Decomposition:
    """Error rate of the hard vote of [M, N] class indices; f_i is 1 where member i errs."""
    errors = (votes != labels).astype(np.float64)
    ensemble = _mean(vote_winners(rho, votes) != labels, weights)
    return _decompose(ensemble, np.average(errors, 1, weights), errors, rho, weights, alpha=4)


def joined(parts: Sequence[Decomposition], examples: Sequence[float]) -> Decomposition:
    """The decomposition on all examples, from those on parts with so many `examples` each."""
    shares = np.array(examples) / sum(examples)

    def mean(field: str) -> Any:
        return shares @ np.array([getattr(part, field) for part in parts])

    # The law of total variance: the parts' own means differ too.
    means = np.array([part.feature_mean for part in parts])
    between = shares @ (means - shares @ means) ** 2
    has_tight = parts[0].diversity_tight is not None
    return replace(
        parts[0],
        ensemble=float(mean("ensemble")),
        members=mean("members"),
        member_mean=float(mean("member_mean")),
        diversity=float(mean("diversity")),
        total_variance=float(mean("total_variance") + between),
        mean_covariance=float(mean("mean_covariance") + between),
        feature_mean=float(shares @ means),
        diversity_tight=float(mean("diversity_tight")) if has_tight else None,
    )


def cross_entropy_features(true_logs: np.ndarray) -> np.ndarray:
    """[M, N] f_i = p_i / (sqrt(2) max_j p_j), with the maximum over all members."""
    return np.exp(true_logs - true_logs.max(axis=0)) / np.sqrt(2)


def pairwise_diversity(features: np.ndarray) -> np.ndarray:
    """[M, M] E[(f_i - f_j)^2] / 2, whose rho_i rho_j weighted sum is the diversity."""
    centred = features - features.mean(axis=0)  # Keeps tiny differences from cancelling.
    gram = centred @ centred.T / features.shape[1]
    return np.maximum(np.add.outer(gram.diagonal(), gram.diagonal()) / 2 - gram, 0)


def _tight_term(mean: np.ndarray, variance: np.ndarray) -> np.ndarray:
    """g(t) * variance, for g(t) = ln(t)/(1-t)^2 + 1/(t(1-t)); near t = 1 a series that errs low."""
    gap = 1 - mean
    series = 1 / 2 + 2 * gap / 3 + 3 * gap**2 / 4 + 4 * gap**3 / 5
    with np.errstate(divide="ignore", invalid="ignore"):
        exact = variance * np.log(mean) / gap**2 + variance / mean / gap
    return np.where(gap < 1e-3, series * variance, exact)


def _mean(values: np.ndarray, weights: np.ndarray | None) -> float:
    return float(np.average(values, weights=weights))


def _decompose(
    ensemble: float,
    losses: np.ndarray,
    features: np.ndarray,
    rho: np.ndarray,
    weights: np.ndarray | None,
    alpha: int = 1,
) -> Decomposition:
    mean = rho @ features
    centre = _mean(mean, weights)
    return Decomposition(
        ensemble=ensemble,
        members=losses,
        member_mean=float(rho @ losses),
        diversity=_mean(rho @ (features - mean) ** 2, weights),
        total_variance=_mean(rho @ (features - centre) ** 2, weights),
        # sum_ij rho_i rho_j Cov(f_i, f_j) is the variance of the weighted mean.
        mean_covariance=_mean((mean - centre) ** 2, weights),
        feature_mean=centre,
        alpha=alpha,
    )
