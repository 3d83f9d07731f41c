"""Runs predictors over the examples, through the same code as `ensemblage predict`."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np
from scipy.special import logsumexp

from analysis.decomposition import vote_winners
from analysis.predictions import Predictions
from analysis.predictor import Combined, Predictor, floored
from analysis.scores import Scores, describe, finite_logs, pick, probabilities
from analysis.scratch import ExampleArrays

# Arrays over the examples: each loss that applies by its name, and what the metrics need.
Outcome = dict[str, np.ndarray]
_RANKED_CLASSES = 30


def evaluate(
    predictors: dict[str, Predictor],
    predictions: Predictions,
    scores: Scores,
    ranked: Collection[str] = (),
) -> dict[str, Outcome]:
    """Each predictor's outcome on every example, in one pass over the outputs.

    For the `ranked` predictors it includes the [N, C] `log_probabilities`, unless C is large.
    """
    found = {each: ExampleArrays(scores.examples) for each in predictors.values()}
    # These need only the scores. The others average whole rows of probabilities.
    of_scores = [each for each in found if scores.is_regression or each.rule == "vote"]
    for part, block in scores.blocks():
        for each in of_scores:
            outcome = _of_values(each, block) if scores.is_regression else _of_votes(each, block)
            found[each].fill(part, outcome)
    averages = {each: outcome for each, outcome in found.items() if each not in of_scores}
    if averages:
        whole = [predictors[name] for name in ranked if len(predictions.names) <= _RANKED_CLASSES]
        _fill_averages(averages, predictions, whole)
    return {name: dict(found[each]) for name, each in predictors.items()}


def default_outcome(predictions: Predictions, scores: Scores) -> Outcome:
    return evaluate({"default": predictions.default}, predictions, scores)["default"]


def _of_values(predictor: Predictor, scores: Scores) -> Outcome:
    residuals = predictor.combine(scores.predictions).prediction - scores.labels
    outcome = {"squared": (residuals**2).mean(axis=1), "residuals": residuals}
    if scores.loss == "nll":
        weights = np.array(predictor.weights)[:, None]
        outcome["nll"] = -logsumexp(scores.true_logs, axis=0, b=weights)
    return outcome


def _of_votes(voter: Predictor, scores: Scores) -> Outcome:
    winners = vote_winners(voter, scores.predictions).astype(np.int32)
    return {"prediction": winners, "zero_one": winners != scores.labels}


def _fill_averages(
    outcomes: dict[Predictor, ExampleArrays], predictions: Predictions, whole: list[Predictor]
) -> None:
    # A floor changes only the last step, so it shares the work of its unfloored predictor.
    sharing: dict[Predictor, list[Predictor]] = {}
    for each in outcomes:
        sharing.setdefault(replace(each, floor=0.0), []).append(each)
    for part, chunk in predictions.chunks():
        logs, _, _ = probabilities(chunk, predictions, part.start)
        labels = predictions.labels[part]
        for unfloored, alike in sharing.items():
            combined = unfloored.combine(logs)
            for each in alike:
                outcomes[each].fill(part, _of_average(combined, labels, each.floor, each in whole))


def _of_average(combined: Combined, labels: np.ndarray, floor: float, is_whole: bool) -> Outcome:
    pooled = combined.log_probabilities
    assert pooled is not None
    true_logs, wrong = pick(pooled, labels), combined.prediction != labels
    if floor:
        return {"zero_one": wrong, "cross_entropy": -floored(true_logs, floor, pooled.shape[1])}
    outcome = {
        "prediction": combined.prediction.astype(np.int32),
        "zero_one": wrong,
        "cross_entropy": -finite_logs(true_logs),
        **describe(pooled, np.exp(pooled), combined.prediction, labels),
    }
    if is_whole:
        outcome["log_probabilities"] = pooled
    return outcome
