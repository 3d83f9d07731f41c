"""The decision threshold between two classes: fitted on some examples, certified on others."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from analysis.bounds.held_out import HeldOut
from analysis.options import Options
from analysis.predictions import Predictions
from analysis.scores import Scores


@dataclass(frozen=True)
class Rate:
    """A rate on so many examples, and the certificate that on new ones it is `at_least` this."""

    observed: float | None
    examples: int
    at_least: float | None


@dataclass(frozen=True)
class Threshold:
    """Predicting `positive` where its probability is over `value`, chosen for `metric`."""

    positive: Any
    value: float
    metric: str
    costs: list[float] | None
    precision: Rate
    recall: Rate
    specificity: Rate
    accuracy: float


def fit_threshold(
    scores: Scores, weights: Sequence[float], positive: int, options: Options
) -> float | None:
    """The probability of class 1 from which to predict it. None unless both classes occur.

    `weights` are the members'. Out-of-fold scores take those of the first fold.
    """
    labels = scores.labels
    if labels.min() == labels.max():
        return None
    true = np.average(np.exp(scores.true_logs), axis=0, weights=weights[: scores.size])
    probs = np.where(labels == 1, true, 1 - true)
    edges = np.unique(np.append(probs, [0, 1]))
    candidates = (edges[1:] + edges[:-1]) / 2
    totals = np.bincount(labels)
    below = [np.searchsorted(np.sort(probs[labels == label]), candidates) for label in (0, 1)]
    wrong = totals[0] - below[0], below[1]
    misses, alarms = wrong[positive], wrong[1 - positive]
    if options.costs is not None:
        values = -(options.costs[0] * alarms + options.costs[1] * misses)
    elif options.metric == "accuracy":
        values = -(alarms + misses)
    elif options.metric == "balanced_accuracy":
        values = -(wrong[0] / totals[0] + wrong[1] / totals[1])
    else:
        hits = totals[positive] - misses
        values = 2 * hits / (2 * hits + alarms + misses)
    best = np.flatnonzero(values == values.max())
    return float(candidates[best[len(best) // 2]])


def certify_threshold(
    threshold: float,
    predicted: np.ndarray,
    predictions: Predictions,
    held_out: HeldOut,
    options: Options,
) -> Threshold:
    """From the [N] classes `predicted` at the threshold on class 1's probability."""
    labels, names = predictions.labels, predictions.names
    positive, wrong = options.positive_class(names), predicted != labels

    def rate(chosen: np.ndarray) -> Rate:
        right, bound = ~wrong[held_out.among(chosen)], held_out.bound(wrong, chosen, options.delta)
        observed = float(right.mean()) if len(right) else None
        return Rate(observed, len(right), None if bound is None else 1 - bound)

    return Threshold(
        positive=names[positive],
        value=threshold if positive else 1 - threshold,
        metric="cost" if options.costs else options.metric or "f1",
        costs=list(map(float, options.costs)) if options.costs else None,
        precision=rate(predicted == positive),
        recall=rate(labels == positive),
        specificity=rate(labels != positive),
        accuracy=float(1 - wrong[held_out.rows].mean()),
    )
