"""What classes and labels share: figures of probabilities that sum to 1 along the last axis."""

import numpy as np
from scipy.special import entr, log_softmax

from analysis.combining import PredictorSettings, floored
from analysis.tasks.base import LARGEST_VALUE

# What a true-class probability of exactly 0 counts as, so that cross-entropy stays finite.
ZERO_PROBABILITY = 1e-12
# The least probability in an explanation's log loss.
LEAST_PROBABILITY = 1e-15
LARGEST_LOSS = 1e30


def pick(values: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """values[..., n, classes[..., n]]."""
    index = np.broadcast_to(classes, values.shape[:-1])[..., None]
    return np.take_along_axis(values, index, axis=-1)[..., 0]


def finite_logs(true_logs: np.ndarray) -> np.ndarray:
    return np.where(
        np.isneginf(true_logs), np.log(ZERO_PROBABILITY), np.clip(true_logs, -LARGEST_VALUE, 0)
    )


def describe(
    logs: np.ndarray, probs: np.ndarray, top: np.ndarray, labels: np.ndarray
) -> dict[str, np.ndarray]:
    """Confidence, Brier score and entropy of each distribution."""
    return {
        "confidence": pick(probs, top),
        "brier": np.einsum("...c,...c->...", probs, probs) - 2 * pick(probs, labels) + 1,
        "entropy": entropy(logs, probs),
    }


def entropy(logs: np.ndarray, probs: np.ndarray) -> np.ndarray:
    return -np.einsum("...c,...c->...", probs, np.maximum(logs, -1e3))


def adjusted(pooled: np.ndarray, predictor: PredictorSettings) -> np.ndarray:
    """Pooled log-probabilities after the predictor's temperature and floor."""
    if predictor.temperature != 1:
        pooled = log_softmax(pooled / predictor.temperature, axis=-1)
    if predictor.floor:
        pooled = floored(pooled, predictor.floor, pooled.shape[-1])
    return pooled


def uncertainties(
    logs: np.ndarray, pooled: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The entropy, mutual information and extremity of [M, ..., C] logs and their pooled logs."""
    total = np.maximum(entr(np.exp(pooled)).sum(axis=-1), 0)
    aleatoric = np.tensordot(weights, entropy(logs, np.exp(logs)), axes=1)
    return total, np.maximum(total - aleatoric, 0), -logs.min(axis=-1).mean(axis=0)


def class_scores(log_probs: np.ndarray) -> np.ndarray:
    """-ln p, which orders classes as 1 - p does. Within float32's rounding of p = 1, all tie."""
    return np.clip(-log_probs, 1e-6, LARGEST_LOSS)


def precision_recall_f1(
    hits: np.ndarray, chosen: np.ndarray, true: np.ndarray
) -> dict[str, list[float | None]]:
    """From counts for each class or label. None where nothing was to be counted."""

    def ratios(above: np.ndarray, below: np.ndarray) -> list[float | None]:
        return [a / b if b else None for a, b in zip(above.tolist(), below.tolist(), strict=True)]

    return {
        "precision": ratios(hits, chosen),
        "recall": ratios(hits, true),
        "f1": ratios(2 * hits, chosen + true),
    }
