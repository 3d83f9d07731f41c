"""Decision thresholds, between two classes or for each of several labels.

They are fitted on some examples, and certified on others.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from analysis.bounds.held_out import HeldOut
from analysis.options import Options
from analysis.predictions import Predictions
from analysis.predictor import Predictor
from analysis.scores import Scores
from analysis.tasks.base import Outcome
from analysis.tasks.multilabel import f1_scores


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


@dataclass(frozen=True)
class LabelThresholds:
    """The threshold of each label, and the `metrics` of them all on other examples.

    Attributes:
        labels: A label that always or never applies where they were fitted keeps 0.5.
        metrics: `hamming_loss`, `f1` as a mean over the labels, and `micro_f1`.
    """

    labels: list[Threshold]
    metrics: dict[str, float]


def fit_thresholds(
    scores: Scores, predictions: Predictions, options: Options
) -> dict[str, Predictor]:
    """The default predictor with thresholds, named "threshold", if the task has any.

    Out-of-fold scores take the weights of the first fold.
    """
    default = predictions.default
    weights = default.weights[: scores.size]
    if not (predictions.is_binary or scores.task.has_label_thresholds):
        return {}
    true = scores.collect(lambda block: np.average(np.exp(block.true_logs), 0, weights))
    if predictions.is_binary:
        positive = options.positive_class(predictions.names)
        cut = _best_threshold(true, scores.labels, positive, options)
        return {} if cut is None else {"threshold": replace(default, threshold=cut)}
    columns = zip(true.T, scores.labels.T, strict=True)
    cuts = [_best_threshold(own, labels.astype(int), 1, options) for own, labels in columns]
    thresholds = tuple(0.5 if cut is None else cut for cut in cuts)
    return {"threshold": replace(default, thresholds=thresholds)}


def judge_thresholds(
    predictor: Predictor,
    outcome: Outcome,
    predictions: Predictions,
    held_out: HeldOut,
    options: Options,
) -> tuple[Threshold | None, LabelThresholds | None]:
    """How the predictor of `fit_thresholds` does: between two classes, or else for each label."""
    predicted, labels, names = outcome["prediction"], predictions.labels, predictions.names
    if predictor.threshold is not None:
        positive = options.positive_class(names)
        value = predictor.threshold if positive else 1 - predictor.threshold
        chosen, true = predicted == positive, labels == positive
        return _certify(names[positive], value, chosen, true, held_out, options), None
    by_label = [
        _certify(names[index], value, predicted[:, index], labels[:, index] == 1, held_out, options)
        for index, value in enumerate(predictor.thresholds or ())
    ]
    rows = held_out.rows
    metrics = {"hamming_loss": float(outcome["hamming"][rows].mean())}
    return None, LabelThresholds(by_label, metrics | f1_scores(predicted[rows], labels[rows]))


def _best_threshold(
    true: np.ndarray, labels: np.ndarray, positive: int, options: Options
) -> float | None:
    """The probability of class 1 from which to predict it. None unless both classes occur.

    `true` are [N] probabilities of the true classes.
    """
    if labels.min() == labels.max():
        return None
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


def _certify(
    name: Any,
    value: float,
    predicted: np.ndarray,
    true: np.ndarray,
    held_out: HeldOut,
    options: Options,
) -> Threshold:
    """From [N] booleans: whether `name` is `predicted`, and whether it is `true`."""
    wrong = predicted != true

    def rate(chosen: np.ndarray) -> Rate:
        right, bound = ~wrong[held_out.among(chosen)], held_out.bound(wrong, chosen, options.delta)
        observed = float(right.mean()) if len(right) else None
        return Rate(observed, len(right), None if bound is None else 1 - bound)

    return Threshold(
        positive=name,
        value=value,
        metric="cost" if options.costs else options.metric or "f1",
        costs=list(map(float, options.costs)) if options.costs else None,
        precision=rate(predicted),
        recall=rate(true),
        specificity=rate(~true),
        accuracy=float(1 - wrong[held_out.rows].mean()),
    )
