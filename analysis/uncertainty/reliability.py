"""Whether confidence matches accuracy, and spread the error."""

import numpy as np

BINS = 15
# Columns of equal length, by name.
Curve = dict[str, list]


def reliability(confidence: np.ndarray, correct: np.ndarray) -> Curve:
    """Mean confidence, accuracy and count in each non-empty bin of equal width."""
    bins = np.clip(np.ceil(confidence * BINS).astype(int) - 1, 0, BINS - 1)
    counts = np.bincount(bins, minlength=BINS)
    used = counts > 0
    return {
        "confidence": (np.bincount(bins, confidence, BINS)[used] / counts[used]).tolist(),
        "accuracy": (np.bincount(bins, correct, BINS)[used] / counts[used]).tolist(),
        "examples": counts[used].tolist(),
    }


def calibration_error(confidence: np.ndarray, correct: np.ndarray) -> float:
    """ECE: the mean over examples of their bin's gap between confidence and accuracy."""
    bins = reliability(confidence, correct)
    gaps = np.abs(np.subtract(bins["confidence"], bins["accuracy"]))
    return float(np.average(gaps, weights=bins["examples"]))


def error_by_spread(variances: np.ndarray, losses: np.ndarray) -> Curve:
    """RMSE in up to ten equal groups of examples, from least to most disagreement."""
    groups = np.array_split(np.argsort(variances), np.clip(len(losses) // 20, 1, 10))
    return {
        "spread": [float(np.sqrt(variances[group].mean())) for group in groups],
        "rmse": [float(np.sqrt(losses[group].mean())) for group in groups],
        "examples": [len(group) for group in groups],
    }
