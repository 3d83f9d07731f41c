"""Compares the ensemble with the simple models that training fitted on the same split."""

from dataclasses import dataclass, replace
from typing import Any

from analysis.intervals import Difference, paired
from analysis.metrics import task_metrics
from analysis.outcomes import Outcome, evaluate
from analysis.predictions import Predictions
from analysis.predictor import Predictor
from analysis.scores import scan


@dataclass(frozen=True)
class Baseline:
    """Its cross-entropy or squared `loss`, and the ensemble's minus that, as `difference`."""

    loss: float
    metrics: dict[str, Any]
    difference: Difference


def compare(baselines: Predictions, ensemble: Outcome, positive: int) -> dict[str, Baseline]:
    """By name. Each member of `baselines` is one, on the examples of the ensemble's outcome."""
    scores, uniform = scan(baselines).scores, Predictor.uniform(baselines.task, baselines.size)
    alone = {
        name: replace(uniform, weights=tuple(name == each for each in baselines.members))
        for name in baselines.members
    }
    return {
        name: Baseline(
            float(outcome[scores.loss].mean()),
            task_metrics(outcome, scores.labels, positive),
            paired(ensemble[scores.loss], outcome[scores.loss]),
        )
        for name, outcome in evaluate(alone, baselines, scores, ranked=alone).items()
    }
