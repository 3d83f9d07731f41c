"""How well a score ranks the positives first. scikit-learn would double the time to start."""

import numpy as np


def counts_above(scores: np.ndarray, positive: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """False and true positives at each distinct score from the top down, starting with none."""
    thresholds = np.unique(scores)
    counts = []
    for own in _sorted_by_class(scores, positive):
        above = np.zeros(len(thresholds) + 1, np.int64)
        np.subtract(len(own), np.searchsorted(own, thresholds)[::-1], out=above[1:])
        counts.append(above)
    return counts[0], counts[1]


def roc_auc(scores: np.ndarray, positive: np.ndarray) -> float | None:
    """The share of pairs in the right order, a tie counting half. None without both classes."""
    if positive.all() or not positive.any():
        return None
    negatives, positives = _sorted_by_class(scores, positive)
    below = np.searchsorted(negatives, positives, "left").sum()
    up_to = np.searchsorted(negatives, positives, "right").sum()
    return float((below + up_to) / (2 * len(negatives) * len(positives)))


def average_precision(scores: np.ndarray, positive: np.ndarray) -> float:
    """The mean precision of the thresholds at the positives' scores."""
    negatives, positives = _sorted_by_class(scores, positive)
    false = len(negatives) - np.searchsorted(negatives, positives)
    true = len(positives) - np.searchsorted(positives, positives)
    return float(np.mean(true / (true + false)))


def _sorted_by_class(scores: np.ndarray, positive: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Sorting values takes a fraction of the time and memory of sorting their positions."""
    return np.sort(scores[~positive]), np.sort(scores[positive])
