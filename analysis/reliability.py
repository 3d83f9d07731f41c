"""Whether confidence matches accuracy, and spread the error."""

import numpy as np

from analysis.scratch import CHUNK_VALUES, slices

BINS = 15
# Columns of equal length, by name.
Curve = dict[str, list]


def reliability(confidence: np.ndarray, correct: np.ndarray) -> Curve:
    """Mean confidence, accuracy and count in each non-empty bin of equal width."""
    return binned_curve(bin_sums(confidence, correct))


def bin_sums(confidence: np.ndarray, correct: np.ndarray) -> np.ndarray:
    """[3, BINS] each bin's examples, their confidence, and how many of them are correct."""
    sums = np.zeros((3, BINS))
    for part in slices(len(confidence), CHUNK_VALUES):
        bins = np.clip(np.ceil(confidence[part] * BINS).astype(int) - 1, 0, BINS - 1)
        sums += [np.bincount(bins, each, BINS) for each in (None, confidence[part], correct[part])]
    return sums


def binned_curve(sums: np.ndarray) -> Curve:
    counts, confidence, correct = sums[:, sums[0] > 0]
    return {
        "confidence": (confidence / counts).tolist(),
        "accuracy": (correct / counts).tolist(),
        "examples": counts.astype(int).tolist(),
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
