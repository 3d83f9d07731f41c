"""What the members say about each input, and how much they differ on it."""

from dataclasses import dataclass

import numpy as np
from scipy.special import entr

from analysis.predictor import Predictor


@dataclass(frozen=True, eq=False)
class Pooled:
    """Per input. Arrays are [N] for classification and [N, D] for regression.

    Attributes:
        total: The entropy, or the mixture's standard deviation. Members that give plain values
            have none, and the standard deviation among one fold's members stands here.
        epistemic: The mutual information, or the standard deviation of the members' means.
        extremity: [N] minus the log-probability of the least likely class, averaged over the
            members; 0 without probabilities.
    """

    prediction: np.ndarray
    total: np.ndarray
    epistemic: np.ndarray
    extremity: np.ndarray


def pool_probabilities(log_probs: np.ndarray, weights: np.ndarray) -> tuple[Pooled, np.ndarray]:
    """From [M, N, C] log-probabilities and [M] weights. Also returns their mean, as logs."""
    logs = np.asarray(log_probs, dtype=np.float64)
    combined = Predictor("classification", tuple(weights)).combine(logs)
    assert combined.log_probabilities is not None
    entropy = np.maximum(entr(np.exp(combined.log_probabilities)).sum(axis=1), 0)
    aleatoric = -weights @ np.einsum("mnc,mnc->mn", np.exp(logs), np.maximum(logs, -1e3))
    information, extremity = np.maximum(entropy - aleatoric, 0), -logs.min(axis=2).mean(axis=0)
    return Pooled(combined.prediction, entropy, information, extremity), combined.log_probabilities


def pool_votes(votes: np.ndarray, classes: int) -> tuple[Pooled, np.ndarray]:
    """The same from [M, N] votes. Each voter is sure, so all of the entropy is epistemic."""
    counted = Predictor.uniform("classification", len(votes)).count_votes(votes, classes)
    assert counted.log_probabilities is not None
    entropy = np.maximum(entr(np.exp(counted.log_probabilities)).sum(axis=1), 0)
    pooled = Pooled(counted.prediction, entropy, entropy, np.zeros(len(entropy)))
    return pooled, counted.log_probabilities


def pool_values(outputs: np.ndarray, weights: np.ndarray, gaussian: bool, fold_size: int) -> Pooled:
    """From [M, N, D] values, or [M, N, 2D] means and standard deviations, and [M] weights.

    Widths are fitted on out-of-fold predictions, which show the spread of `fold_size` members.
    """
    means = np.asarray(outputs, dtype=np.float64)
    if gaussian:
        means, stds = np.split(means, 2, axis=2)
    combined = Predictor("regression", tuple(weights)).combine(means)
    if gaussian:
        total = np.sqrt(np.average(stds**2, axis=0, weights=weights) + combined.disagreement**2)
    else:
        own = weights[:fold_size] / weights[:fold_size].sum()
        total = Predictor("regression", tuple(own)).combine(means[:fold_size]).disagreement
    return Pooled(combined.prediction, total, combined.disagreement, np.zeros(means.shape[1]))
