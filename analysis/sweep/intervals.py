"""95% intervals: over seeds, and over seeds and examples together."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.special import stdtrit


def over_seeds(values: Sequence[float]) -> dict[str, Any]:
    """The mean, with a Student interval for the noise of training on this one split."""
    count, mean = len(values), float(np.mean(values))
    if count < 2:
        return {"mean": mean, "interval": None}
    margin = float(_student(count) * np.std(values, ddof=1) / np.sqrt(count))
    return {"mean": mean, "interval": [mean - margin, mean + margin]}


def paired(losses: np.ndarray, reference: np.ndarray) -> dict[str, Any]:
    """Mean of losses - reference, with an interval for new seeds and new examples alike.

    Seeds and examples are crossed random effects, so the mean's variance is
    (MS_examples + MS_seeds - MS_residual) / (S N), in mean squares of the differences. Each of
    the two parts gets its own Student quantile: pooling their degrees of freedom would cover too
    rarely with two or three seeds. With one seed, only the examples' part can be estimated.

    Args:
        losses: [S, N] per seed and example.
        reference: [S, N] of the same seeds and examples.
    """
    gaps = losses.astype(np.float64) - reference
    gaps[np.abs(gaps) <= 1e-9 * np.abs(reference) + 1e-300] = 0  # Rounding is no difference.
    (seeds, examples), mean = gaps.shape, float(gaps.mean())
    result: dict[str, Any] = {"mean": mean, "reference": float(reference.mean()), "interval": None}
    if examples < 2:
        return result
    by_seed, by_example = gaps.mean(axis=1), gaps.mean(axis=0)
    squared_margin = _student(examples) ** 2 * by_example.var(ddof=1) / examples
    if seeds > 1:
        residuals = gaps - by_seed[:, None] - by_example + mean
        shared = np.square(residuals).sum() / ((seeds - 1) * (examples - 1)) / examples
        squared_margin += _student(seeds) ** 2 * max(0, by_seed.var(ddof=1) - shared) / seeds
    margin = float(np.sqrt(squared_margin))
    return result | {"interval": [mean - margin, mean + margin]}


def _student(count: int) -> float:
    return float(stdtrit(count - 1, 0.975))
