"""Compares an ensemble with others on the same examples: baselines, or the runs that it joins."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from analysis.intervals import Difference, paired
from analysis.metrics import task_metrics
from analysis.outcomes import Outcome, evaluate
from analysis.predictions import Predictions
from analysis.scores import Scores, scan

Comparison = dict[str, Difference]
"""The paired difference in the main `loss`, and for classification in `error`."""


@dataclass(frozen=True)
class Baseline:
    """Its cross-entropy or squared `loss`, and the ensemble's minus that, as `difference`."""

    loss: float
    metrics: dict[str, Any]
    difference: Difference


@dataclass(frozen=True)
class ComparedRun:
    """The run's losses minus each other run's are in `against`, and the `union`'s minus its own."""

    members: list[int]
    loss: float
    metrics: dict[str, Any]
    against: dict[str, Comparison]
    union: Comparison


def compare_baselines(
    baselines: Predictions | None, ensemble: Outcome, positive: int
) -> dict[str, Baseline]:
    """By name. Each member of `baselines` is one, on the examples of the ensemble's outcome."""
    if baselines is None:
        return {}
    scores, alone = scan(baselines).scores, {n: [at] for at, n in enumerate(baselines.members)}
    return {
        name: Baseline(
            float(outcome[scores.loss].mean()),
            task_metrics(outcome, scores.labels, positive),
            paired(ensemble[scores.loss], outcome[scores.loss]),
        )
        for name, outcome in _outcomes(alone, baselines, scores).items()
    }


def compare_runs(
    runs: dict[str, list[int]],
    predictions: Predictions,
    scores: Scores,
    union: Outcome,
    positive: int,
) -> dict[str, ComparedRun]:
    """`runs` gives the positions of each run's members among the union's."""
    outcomes = _outcomes(runs, predictions, scores)
    keys = {"loss": scores.loss} | ({} if scores.is_regression else {"error": "zero_one"})

    def minus(first: Outcome, second: Outcome) -> Comparison:
        return {name: paired(first[key], second[key]) for name, key in keys.items()}

    return {
        name: ComparedRun(
            runs[name],
            float(outcome[scores.loss].mean()),
            task_metrics(outcome, scores.labels, positive),
            {other: minus(outcome, outcomes[other]) for other in runs if other != name},
            minus(union, outcome),
        )
        for name, outcome in outcomes.items()
    }


def _outcomes(
    groups: dict[str, list[int]], predictions: Predictions, scores: Scores
) -> dict[str, Outcome]:
    uniform, everyone = predictions.uniform, np.arange(predictions.size)
    predictors = {
        name: replace(uniform, weights=tuple(np.isin(everyone, members) / len(members)))
        for name, members in groups.items()
    }
    return evaluate(predictors, predictions, scores, ranked=predictors)
