"""How well a score ranks the positives first. scikit-learn would double the time to start."""

import numpy as np


def counts_above(scores: np.ndarray, positive: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """False and true positives at each distinct score from the top down, starting with none."""
    order = np.argsort(-scores)
    ends = np.flatnonzero(np.append(scores[order][1:] != scores[order][:-1], True))
    hits = np.cumsum(positive[order])[ends]
    return np.append(0, ends + 1 - hits), np.append(0, hits)


def roc_auc(scores: np.ndarray, positive: np.ndarray) -> float | None:
    """None unless there are both positives and negatives."""
    if positive.all() or not positive.any():
        return None
    false, true = counts_above(scores, positive)
    return float(np.diff(false) @ (true[1:] + true[:-1]) / (2 * true[-1] * false[-1]))


def average_precision(scores: np.ndarray, positive: np.ndarray) -> float:
    false, true = counts_above(scores, positive)
    return float(np.diff(true) @ (true[1:] / (true + false)[1:]) / true[-1])
