"""95% intervals: over seeds, over seeds and examples together, and between two samples."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from scipy.special import stdtrit


@dataclass(frozen=True)
class Difference:
    """The `mean` of a loss minus a reference loss, whose own mean is `reference`."""

    mean: float
    reference: float
    interval: list[float] | None

    @property
    def sign(self) -> int:
        """-1 if the loss is lower beyond noise, 1 if it is higher, and else 0."""
        low, high = self.interval or (0, 0)
        return (low > 0) - (high < 0)

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


def over_seeds(values: Sequence[float]) -> dict[str, Any]:
    """The mean, with a Student interval for the noise of training on this one split."""
    count, mean = len(values), float(np.mean(values))
    if count < 2:
        return {"mean": mean, "interval": None}
    margin = float(_student(count) * np.std(values, ddof=1) / np.sqrt(count))
    return {"mean": mean, "interval": [mean - margin, mean + margin]}


def paired(losses: np.ndarray, reference: np.ndarray) -> Difference:
    """Mean of losses - reference, with an interval for new seeds and new examples alike.

    Seeds and examples are crossed random effects, so the mean's variance is the variance of the
    seeds' means over S, plus what the examples do to all seeds alike, over N. Each part gets its
    own Student quantile: pooling their degrees of freedom would cover too rarely with a few
    seeds. The interval is never narrower than that over the examples alone, which is all that
    one seed can give.

    Args:
        losses: [S, N] per seed and example, or [N] for one seed.
        reference: Those of the same seeds and examples.
    """
    losses, reference = np.atleast_2d(losses, reference)
    gaps = losses.astype(np.float64) - reference
    gaps[np.abs(gaps) <= 1e-9 * np.abs(reference) + 1e-300] = 0  # Rounding is no difference.
    (seeds, examples), mean = gaps.shape, float(gaps.mean())
    if examples < 2:
        return Difference(mean, float(reference.mean()), None)
    by_seed, by_example = gaps.mean(axis=1), gaps.mean(axis=0)
    squared_margin = _student(examples) ** 2 * by_example.var(ddof=1) / examples
    if seeds > 1:
        residuals = gaps - by_seed[:, None] - by_example + mean
        shared = np.square(residuals).sum() / ((seeds - 1) * (examples - 1)) / examples
        # The residual is in both parts, and counts once.
        of_seeds = _student(seeds) ** 2 * by_seed.var(ddof=1)
        squared_margin += max(0, of_seeds - _student(examples) ** 2 * shared) / seeds
    margin = float(np.sqrt(squared_margin))
    return Difference(mean, float(reference.mean()), [mean - margin, mean + margin])


def unpaired(losses: np.ndarray, reference: np.ndarray) -> Difference:
    """Mean of [N] losses minus that of [K] others, on independent examples.

    This is Welch's interval, with neither variance below the pooled one: a small sample often
    lacks the rare large losses, and would then show a change where there is none.
    """
    samples = [np.asarray(each, np.float64) for each in (losses, reference)]
    mean, sizes = float(samples[0].mean() - samples[1].mean()), np.array(list(map(len, samples)))
    if sizes.min() < 2:
        return Difference(mean, float(samples[1].mean()), None)
    variances = np.array([each.var(ddof=1) for each in samples])
    variance = (np.maximum(variances, np.average(variances, weights=sizes - 1)) / sizes).sum()
    margin = _student(sizes.min()) * float(np.sqrt(variance))
    return Difference(mean, float(samples[1].mean()), [mean - margin, mean + margin])


def _student(count: int) -> float:
    return float(stdtrit(count - 1, 0.975))
