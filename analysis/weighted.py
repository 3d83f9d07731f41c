"""The figures that count each example by its weight, as training did. All others count it once."""

from dataclasses import dataclass

import numpy as np

from analysis.decomposition import Decomposition
from analysis.intervals import Difference, paired
from analysis.outcomes import evaluate
from analysis.predictions import Predictions
from analysis.predictor import Predictor
from analysis.scores import Scores, scan
from analysis.tasks.base import Outcome, Task


@dataclass(frozen=True)
class WeightedFigures:
    """Means under the examples' weights.

    Attributes:
        by: The config keys that the weights come from.
        effective_examples: How many examples of equal weight would give as little noise.
        losses: The decompositions, as `losses` has them for equal examples.
        metrics: The ensemble's.
        baselines: Its loss minus each baseline's.
    """

    by: list[str]
    effective_examples: float
    losses: dict[str, Decomposition]
    metrics: dict[str, float]
    baselines: dict[str, Difference]


def weighted_figures(
    predictions: Predictions, scores: Scores, outcome: Outcome, baselines: Predictions | None
) -> WeightedFigures | None:
    weights = predictions.example_weights()
    if weights is None:
        return None
    sources = {
        "data.weight": predictions.sample_weights,
        "objective.class_weights": predictions.class_weights,
    }
    return WeightedFigures(
        by=[key for key, given in sources.items() if given is not None],
        effective_examples=float(len(weights) ** 2 / (weights @ weights)),
        losses=scores.decompose(np.array(predictions.default.weights), weights),
        metrics=_metrics(scores.task, outcome, weights),
        baselines={} if baselines is None else _against(baselines, outcome, weights),
    )


def mean_own_loss(predictions: Predictions) -> float | None:
    """The user's own loss of the equally weighted ensemble, under the examples' weights."""
    if predictions.own_losses is None:
        return None
    mean = float(np.average(predictions.own_losses, weights=predictions.example_weights()))
    return mean if np.isfinite(mean) else None


def _metrics(task: Task, outcome: Outcome, weights: np.ndarray) -> dict[str, float]:
    def mean(values: np.ndarray) -> float:
        return float(np.mean(weights @ values)) / len(weights)

    metrics = task.weighted_metrics(outcome, mean)
    for name, key in (("nll", "nll"), ("nll", "cross_entropy"), ("brier", "brier")):
        if key in outcome:
            metrics[name] = mean(outcome[key])
    return metrics


def _against(
    baselines: Predictions, outcome: Outcome, weights: np.ndarray
) -> dict[str, Difference]:
    scores, alone = scan(baselines).scores, np.eye(baselines.size)
    predictors = {
        name: Predictor(baselines.task, tuple(alone[at]))
        for at, name in enumerate(baselines.members)
    }
    return {
        name: paired(weights * outcome[scores.loss], weights * theirs[scores.loss])
        for name, theirs in evaluate(predictors, baselines, scores).items()
    }
