"""Runs predictors over the examples, through the same code as `ensemblage predict`."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace

import numpy as np
from scipy.special import logsumexp

from analysis.decomposition import vote_winners
from analysis.predictions import Predictions
from analysis.predictor import Predictor, floored
from analysis.scores import Scores, describe, finite_logs, pick, probabilities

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
    # A floor changes only the last step, so it shares the work of its unfloored predictor.
    distinct = list(dict.fromkeys(replace(each, floor=0.0) for each in predictors.values()))
    if scores.is_regression:
        found = {each: _of_values(each, scores) for each in distinct}
    else:
        averages = [each for each in distinct if each.rule == "average"]
        whole = [predictors[name] for name in ranked if len(predictions.names) <= _RANKED_CLASSES]
        found = _of_probabilities(averages, predictions, whole) if averages else {}
        for voter in (each for each in distinct if each.rule == "vote"):
            winners = vote_winners(voter, scores.predictions)
            found[voter] = {"prediction": winners, "zero_one": winners != scores.labels}
    outcomes = {}
    for name, predictor in predictors.items():
        outcome = found[replace(predictor, floor=0.0)]
        if predictor.floor:
            logs = floored(outcome["true_logs"], predictor.floor, len(predictions.names))
            outcome = {"zero_one": outcome["zero_one"], "cross_entropy": -logs}
        outcomes[name] = outcome
    return outcomes


def uniform_outcome(predictions: Predictions, scores: Scores) -> Outcome:
    return evaluate({"uniform": predictions.uniform}, predictions, scores)["uniform"]


def _of_values(predictor: Predictor, scores: Scores) -> Outcome:
    residuals = predictor.combine(scores.predictions).prediction - scores.labels
    outcome = {"squared": (residuals**2).mean(axis=1), "residuals": residuals}
    if scores.loss == "nll":
        weights = np.array(predictor.weights)[:, None]
        outcome["nll"] = -logsumexp(scores.true_logs, axis=0, b=weights)
    return outcome


def _of_probabilities(
    predictors: list[Predictor], predictions: Predictions, whole: list[Predictor]
) -> dict[Predictor, Outcome]:
    pieces: dict[Predictor, dict[str, list]] = {each: defaultdict(list) for each in predictors}
    for part, chunk in predictions.chunks():
        logs, _, _ = probabilities(chunk, predictions, part.start)
        labels = predictions.labels[part]
        for predictor in predictors:
            combined = predictor.combine(logs)
            pooled = combined.log_probabilities
            assert pooled is not None
            true_logs = pick(pooled, labels)
            piece = {
                "prediction": combined.prediction,
                "zero_one": combined.prediction != labels,
                "cross_entropy": -finite_logs(true_logs),
                "true_logs": true_logs,
                **describe(pooled, np.exp(pooled), combined.prediction, labels),
            }
            if predictor in whole:
                piece["log_probabilities"] = pooled
            for name, values in piece.items():
                pieces[predictor][name].append(values)
    return {
        predictor: {name: np.concatenate(parts) for name, parts in outcome.items()}
        for predictor, outcome in pieces.items()
    }
