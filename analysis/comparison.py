"""Compares an ensemble with others on the same examples: baselines, or the runs that it joins."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from analysis.intervals import Difference, paired
from analysis.origins import NETWORK, Origin
from analysis.outcomes import evaluate
from analysis.predictions import Predictions
from analysis.scores import Scores, scan
from analysis.tasks.base import Outcome

Comparison = dict[str, Difference]
"""The paired difference in the main `loss`, and in `error`: the error rate or Hamming loss."""


@dataclass(frozen=True)
class Baseline:
    """Its cross-entropy or squared `loss`, and the ensemble's minus that, as `difference`."""

    loss: float
    metrics: dict[str, Any]
    difference: Difference
    origin: Origin | None = None

    @property
    def handicap(self) -> str | None:
        """Why it is no fair match for the ensemble, if it is not."""
        return None if self.origin is None else self.origin.handicap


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
            scores.task.metrics(outcome, scores.labels, positive),
            paired(ensemble[scores.loss], outcome[scores.loss]),
            None if baselines.origins is None else baselines.origins[alone[name][0]],
        )
        for name, outcome in _outcomes(alone, baselines, scores).items()
    }


def compare_trees(
    predictions: Predictions, scores: Scores, ensemble: Outcome
) -> dict[str, Difference]:
    """The ensemble's loss minus that of each library's trees or user's file alone.

    Where there are several of those, "trees" is all of them, without the networks.
    """
    groups: dict[str, list[int]] = {}
    for member, origin in enumerate(predictions.origins or ()):
        if origin.kind != NETWORK:
            groups.setdefault(origin.file or origin.kind, []).append(member)
    if len(groups) > 1:
        groups["trees"] = [member for members in groups.values() for member in members]
    outcomes = _outcomes(groups, predictions, scores) if groups else {}
    return {
        name: paired(ensemble[scores.loss], outcome[scores.loss])
        for name, outcome in outcomes.items()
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
    keys = scores.task.compared_losses

    def minus(first: Outcome, second: Outcome) -> Comparison:
        return {name: paired(first[key], second[key]) for name, key in keys.items()}

    return {
        name: ComparedRun(
            runs[name],
            float(outcome[scores.loss].mean()),
            scores.task.metrics(outcome, scores.labels, positive),
            {other: minus(outcome, outcomes[other]) for other in runs if other != name},
            minus(union, outcome),
        )
        for name, outcome in outcomes.items()
    }


def _outcomes(
    groups: dict[str, list[int]], predictions: Predictions, scores: Scores
) -> dict[str, Outcome]:
    default, predictors = predictions.default, {}
    for name, members in groups.items():
        weights = np.where(np.isin(np.arange(predictions.size), members), default.weights, 0)
        predictors[name] = replace(default, weights=tuple(weights / weights.sum()))
    return evaluate(predictors, predictions, scores, ranked=predictors)
