"""The diversity term and its gradient, from one score per member and example.

Written for NumPy and torch alike (`xp`), so that the parameter server needs no torch and
a GPU needs no copy to the host. Ortega, Cabañas and Masegosa 2022, arXiv:2110.13786.
"""

import math
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

Term = Literal["squared", "variance", "tight", "gap"]
_SERIES_BELOW = 1e-3


@dataclass(frozen=True)
class DiversityTerm:
    """All that an exchange must know to answer every member's scores."""

    name: Term
    folds: int = 1
    """Members come fold by fold, and are coupled only within theirs."""
    unlabelled: tuple[int, int] = (0, 0)
    """The examples and classes of the log-probabilities that follow each member's scores."""
    gathers: bool = False
    """Whether workers get all scores back, to differentiate the user's own measure themselves."""

    def answers(self, scores: Any, workers: int, xp: Any = np) -> list[Any]:
        """What each worker gets back for the [M, ...] scores of all members."""
        if self.gathers:
            return [xp.asarray(scores, dtype=xp.float32)] * workers
        gradient = self.gradient(scores, xp)
        return [gradient] if workers == 1 else [gradient[rank::workers] for rank in range(workers)]

    def gradient(self, scores: Any, xp: Any = np) -> Any:
        """[M, ...] from the [M, ...] scores of all members, in order."""
        if self.folds == 1 and not self.unlabelled[0]:
            return diversity_gradient(scores, self.name, xp)
        by_fold = scores.reshape(self.folds, len(scores) // self.folds, -1).swapaxes(0, 1)
        end = by_fold.shape[2] - math.prod(self.unlabelled)
        gradient = diversity_gradient(by_fold[..., :end], self.name, xp)
        if self.unlabelled[0]:
            log_probs = by_fold[..., end:].reshape(*by_fold.shape[:2], *self.unlabelled)
            extra = mutual_information_gradient(log_probs, xp).reshape(*by_fold.shape[:2], -1)
            gradient = xp.concatenate([gradient, extra], -1)
        return gradient.swapaxes(0, 1).reshape(scores.shape)


def diversity(scores: Any, term: Term, xp: Any = np) -> Any:
    """Each example's diversity.

    Args:
        scores: [M, ...] predictions or their errors for "squared", otherwise log p(y|x).

    Returns:
        [...] in float64.
    """
    scores = xp.asarray(scores, dtype=xp.float64)
    if term == "squared":
        return ((scores - scores.mean(0)) ** 2).mean(0)
    shifted = scores - xp.amax(scores, 0)
    ratios = xp.exp(shifted)
    mean = ratios.mean(0)
    if term == "gap":
        return xp.log(mean) - shifted.mean(0)
    return ((ratios - mean) ** 2).mean(0) * _factor(mean, term, xp)


def diversity_gradient(scores: Any, term: Term, xp: Any = np) -> Any:
    """M times the gradient of `diversity` in each score, [M, ...] in float32.

    As in the paper's training, no gradient flows through the largest probability or
    through the factor of the tight term. Sums run in float64, where their order hardly
    shows in the float32 result.
    """
    scores = xp.asarray(scores, dtype=xp.float64)
    if term == "squared":
        gradient = 2 * (scores - scores.sum(0) / len(scores))  # NumPy's mean costs more.
    else:
        ratios = xp.exp(scores - xp.amax(scores, 0))
        mean = ratios.mean(0)
        if term == "gap":
            gradient = ratios / mean - 1
        else:
            gradient = (ratios - mean) * ratios * (2 * _factor(mean, term, xp))
    return xp.asarray(gradient, dtype=xp.float32)


def mutual_information_gradient(log_probs: Any, xp: Any = np) -> Any:
    """M times the gradient of H(mean_i p_i) - mean_i H(p_i) in each log p_i(c), in float32.

    That is p_i(c) * ln(p_i(c) / mean_j p_j(c)), for [M, ..., C] log-probabilities.
    """
    # A class that a member rules out has no gradient, rather than 0 times infinity.
    log_probs = xp.asarray(log_probs, dtype=xp.float64).clip(-700)
    probabilities = xp.exp(log_probs)
    gradient = probabilities * (log_probs - xp.log(probabilities.mean(0)))
    return xp.asarray(gradient, dtype=xp.float32)


def _factor(mean: Any, term: Term, xp: Any) -> Any:
    """1/2, or g(t) = ln t/(1-t)^2 + 1/(t(1-t)), by its series where that form cancels."""
    if term == "variance":
        return 0.5
    rest = 1 - mean
    near = rest < _SERIES_BELOW
    safe = xp.where(near, 0.5, rest)
    series = 1 / 2 + rest * (2 / 3 + rest * (3 / 4 + rest * 4 / 5))
    return xp.where(near, series, (xp.log(mean) / safe + 1 / mean) / safe)
