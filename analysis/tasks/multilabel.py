"""Any number of labels for each example. Each is a choice between two classes.

An example's loss is the mean over its labels. So the decompositions hold as they do for each label,
and the examples stay the independent units of every interval and certificate.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from scipy.special import entr, expit, log_expit

from analysis import decomposition
from analysis.combining import Combined, PredictorSettings, floored, log_mean_probabilities
from analysis.curves import average_precision, roc_auc
from analysis.decomposition import Decomposition
from analysis.io.errors import InputError
from analysis.io.text import counted, listed, quoted
from analysis.reliability import Curve
from analysis.tasks.base import Outcome, Pooled, Refuse, Scanned, Task
from analysis.tasks.distributions import (
    LEAST_PROBABILITY,
    adjusted,
    class_scores,
    entropy,
    finite_logs,
    pick,
    precision_recall_f1,
    uncertainties,
)
from analysis.wording import percent


class Multilabel(Task):
    """Outputs are [M, N, L] logits, and labels [N, L]: 1 where a label applies, and else 0."""

    name = "multilabel"
    loss = "cross_entropy"
    point_loss = "cross_entropy"
    error_loss = "hamming"
    target_range = (0.0, 1.0)
    has_probabilities = True
    has_likelihood = True
    has_label_thresholds = True
    key_metrics = ("hamming_loss", "roc_auc")
    noun, nouns = "label", "labels"
    regions = "tag sets"
    constant_guess = "each label's commoner value"
    spread_unit = "nats per label"

    def classes(self, names: Sequence[Any]) -> int:
        return 2

    def stored_labels(self, labels: np.ndarray, names: Sequence[Any]) -> np.ndarray:
        self.check_labels(labels, names)  # The cast would hide a fraction or a NaN.
        return labels.astype(np.int8)

    def check_labels(self, labels: np.ndarray, names: Sequence[Any]) -> None:
        wrong = (labels != 0) & (labels != 1)
        if wrong.any():
            example, label = np.argwhere(wrong)[0]
            raise InputError(
                f"Each of several labels is 0 or 1, but {quoted(names[label])} is "
                f"{labels[example, label]:g} for example {example} (counting from 0)."
            )

    def scan(
        self, chunk: np.ndarray, labels: np.ndarray, names: Sequence[Any], refuse: Refuse
    ) -> Scanned:
        logits = self.read(chunk, refuse)
        logs = _both_classes(logits)
        true_logs = pick(logs, labels.astype(np.intp))
        arrays = {name: each.astype(np.float32) for name, each in _describe(logs, labels).items()}
        arrays |= {"predictions": (logits > 0).astype(np.int8), "true_logs": finite_logs(true_logs)}
        return Scanned(logits, arrays, int(np.isneginf(true_logs).sum()))

    def read(self, chunk: np.ndarray, refuse: Refuse) -> np.ndarray:
        """An infinite logit is a probability of 0 or 1."""
        refuse(np.isnan(chunk), "is NaN")
        return chunk.astype(np.float64)

    def combine(self, predictor: PredictorSettings, outputs: np.ndarray) -> Combined:
        logits, weights = predictor.used(outputs)
        prediction, pooled = _average(predictor, logits, weights)
        disagreement = weights @ ((logits > 0) != prediction).mean(axis=2)
        return Combined(prediction.astype(np.int64), pooled[..., 1], disagreement)

    def member_values(self, outputs: np.ndarray) -> np.ndarray:
        return expit(outputs.astype(np.float64))

    def point_losses(self, values: np.ndarray, labels: np.ndarray) -> np.ndarray:
        true = np.where(labels == 1, values, 1 - values)
        return -np.log(np.maximum(true, LEAST_PROBABILITY)).mean(axis=1)

    def decompose(
        self,
        predictions: np.ndarray,
        true_logs: np.ndarray,
        labels: np.ndarray,
        rho: np.ndarray,
        weights: np.ndarray | None,
    ) -> dict[str, Decomposition]:
        if weights is not None:
            weights = np.repeat(weights, labels.shape[1])
        logs, votes = true_logs.reshape(len(rho), -1), predictions.reshape(len(rho), -1)
        return {
            "cross_entropy": decomposition.cross_entropy(logs, rho, False, weights),
            "hamming": decomposition.zero_one(votes, labels.ravel(), rho, weights),
        }

    def constant_loss(self, labels: np.ndarray, loss: str) -> float:
        shares = labels.mean(axis=0)
        if loss == "cross_entropy":
            return float(np.mean(entr(shares) + entr(1 - shares)))
        return float(np.minimum(shares, 1 - shares).mean())

    def outcomes_of_outputs(
        self,
        predictor: PredictorSettings,
        outputs: np.ndarray,
        labels: np.ndarray,
        variants: Iterable[tuple[float, bool]],
    ) -> Iterator[Outcome]:
        prediction, pooled = _average(predictor, *predictor.used(outputs))
        true_logs = pick(pooled, labels.astype(np.intp))
        errors = self.member_outcome(prediction, labels)
        for floor, is_ranked in variants:
            if floor:
                yield errors | {"cross_entropy": -floored(true_logs, floor, 2).mean(axis=1)}
                continue
            outcome = {
                "prediction": prediction,
                "cross_entropy": -finite_logs(true_logs).mean(axis=1),
                **errors,
                **_describe(pooled, labels),
            }
            if is_ranked:
                # Log-odds still differ where probabilities round to 1.
                outcome["log_odds"] = pooled[..., 1] - pooled[..., 0]
                outcome["share"] = np.exp(pooled[..., 1]).mean(axis=1)
            yield outcome

    def member_outcome(self, predictions: np.ndarray, labels: np.ndarray) -> Outcome:
        return {"hamming": (predictions != labels).mean(axis=1)}

    def distributions(
        self, predictor: PredictorSettings, outputs: np.ndarray, labels: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        logits, weights = predictor.used(outputs)
        pooled = log_mean_probabilities(_both_classes(logits), weights)
        return pooled.reshape(-1, 2), labels.ravel().astype(np.intp)

    def summarise(self, outcome: Outcome) -> dict[str, Any]:
        return {
            "hamming_loss": float(outcome["hamming"].mean()),
            "exact_match": float(np.mean(outcome["hamming"] == 0)),
            "nll": float(outcome["cross_entropy"].mean()),
            "brier": float(outcome["brier"].mean(dtype=np.float64)),
            "entropy": max(0.0, float(outcome["entropy"].mean(dtype=np.float64))),
        }

    def metrics(self, outcome: Outcome, labels: np.ndarray, positive: int) -> dict[str, Any]:
        """Each mean is over the labels for which the metric is defined."""
        metrics = self.summarise(outcome) | f1_scores(outcome["prediction"], labels)
        for name, values in _ranking(outcome["log_odds"], labels).items():
            metrics |= _mean_of_known(name, values)
        return metrics

    def weighted_metrics(
        self, outcome: Outcome, mean: Callable[[np.ndarray], float]
    ) -> dict[str, float]:
        return {"hamming_loss": mean(outcome["hamming"])}

    def curves(
        self, outcome: Outcome, labels: np.ndarray, names: Sequence[Any], positive: int
    ) -> dict[str, Any]:
        hits, chosen, true = _counts(outcome["prediction"], labels)
        losses = [
            float(-finite_logs(log_expit(np.where(truth == 1, odds, -odds))).mean())
            for odds, truth in zip(outcome["log_odds"].T, labels.T, strict=True)
        ]
        by_label: Curve = {"examples": true.tolist(), "nll": losses}
        by_label |= _ranking(outcome["log_odds"], labels)
        return {"labels": by_label | precision_recall_f1(hits, chosen, true)}

    def sweep_figures(self, losses: dict[str, Decomposition], error: float) -> dict[str, float]:
        return {"diversity_tight": losses[self.loss].diversity_tight or 0.0, "hamming_loss": error}

    def compared(
        self, outcome: Outcome, labels: np.ndarray, rows: np.ndarray, positive: int
    ) -> tuple[np.ndarray, np.ndarray]:
        return outcome["share"][rows], labels[rows].mean(axis=1)

    def unseen_names(self, labels: np.ndarray, names: Sequence[Any]) -> list[Any]:
        return [names[index] for index in np.flatnonzero(~labels.any(axis=0)).tolist()]

    def pool(
        self, outputs: np.ndarray, weights: np.ndarray, classes: int, fold_size: int
    ) -> tuple[Pooled, np.ndarray]:
        """Uncertainties are means over the labels."""
        logs = _both_classes(outputs)
        pooled = log_mean_probabilities(*PredictorSettings(self.name, tuple(weights)).used(logs))
        means = (each.mean(axis=1) for each in uncertainties(logs, pooled, weights))
        return Pooled(pooled[..., 1] > pooled[..., 0], *means), pooled[..., 1]

    def conformal_scores(
        self, pooled: Pooled, log_probs: np.ndarray | None, labels: np.ndarray
    ) -> np.ndarray:
        assert log_probs is not None
        return np.where(labels == 1, class_scores(log_probs), np.nan)

    def scores_of_names(self, labels: np.ndarray, positions: Sequence[int]) -> np.ndarray:
        return (labels == 1) & np.isin(np.arange(labels.shape[1]), positions)

    def calibration_scores(self, scores: np.ndarray) -> np.ndarray:
        return risk_control_scores(scores)[:, None]

    def scores_by_name(
        self, scores: np.ndarray, labels: np.ndarray, count: int
    ) -> Iterator[np.ndarray]:
        return (column[~np.isnan(column), None] for column in scores.T)

    def covered(self, assessed: dict[str, np.ndarray], labels: np.ndarray) -> np.ndarray:
        return np.where(labels == 1, assessed["set"], np.nan).astype(np.float32)

    def subject(self, names: Sequence[Any], target: str | None) -> str:
        what = f"any of {counted(len(names), 'label')}: {listed(names, 4)}"
        return f"{quoted(target)}, {what}" if target else what

    def compared_name(self, names: Sequence[Any], positive: int) -> str:
        return "share of labels"

    def disagreement_text(self, amount: float) -> str:
        return f"Two members disagree on {percent(amount)} of an example's labels."

    def coverage_text(self, share: str, basis: str) -> str:
        return f"{share} of an example's true labels, as a mean over {basis}"


def risk_control_scores(scores: np.ndarray) -> np.ndarray:
    """One score per example, whose conformal quantile controls the share of labels that sets miss.

    A set holds the labels with scores up to q, and L_i(q) is the share of example i's true labels
    that it misses. Conformal risk control (Angelopoulos et al. 2022, arXiv:2208.02814) takes a q
    with sum_i L_i(q) <= (n + 1) * alpha - 1, for which a new example has E[L] <= alpha. The r-th
    largest score returned is the least q with sum_i L_i(q) <= r - 1, and a conformal quantile has
    r = floor((n + 1) * alpha).

    Args:
        scores: [N, L], NaN where a label does not apply.

    Returns:
        [n] for the examples that have a label. The others can miss none, and would only dilute L.
    """
    applies = ~np.isnan(scores)
    counts = applies.sum(axis=1)
    counts = counts[counts > 0]
    values, shares = scores[applies], np.repeat(1 / counts, counts)
    order = np.argsort(-values)
    # A share is at least 1 / L, so this only keeps rounding from passing a whole number.
    missed = np.cumsum(shares[order]) - 1e-7
    return values[order[np.searchsorted(missed, np.arange(len(counts)), side="right")]]


def f1_scores(predicted: np.ndarray, labels: np.ndarray) -> dict[str, float]:
    """`f1` as a mean over the labels that occur or are predicted, and `micro_f1` of all counts."""
    hits, chosen, true = _counts(predicted, labels)
    found = _mean_of_known("f1", precision_recall_f1(hits, chosen, true)["f1"])
    if found:
        found["micro_f1"] = float(2 * hits.sum() / (chosen.sum() + true.sum()))
    return found


def _both_classes(logits: np.ndarray) -> np.ndarray:
    """[..., 2] the log-probabilities that a label does not apply, and that it does."""
    logits = np.asarray(logits, dtype=np.float64)
    shared = np.log1p(np.exp(-np.abs(logits)))  # Computed once, where log_expit would twice.
    return np.stack([np.minimum(-logits, 0) - shared, np.minimum(logits, 0) - shared], axis=-1)


def _average(
    predictor: PredictorSettings, logits: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """[N, L] whether each label is predicted, and the [N, L, 2] log-probabilities."""
    pooled = log_mean_probabilities(_both_classes(logits), weights)
    if predictor.thresholds is None:
        prediction = pooled[..., 1] > pooled[..., 0]
    elif len(predictor.thresholds) == logits.shape[2]:
        prediction = np.exp(pooled[..., 1]) >= predictor.thresholds
    else:
        given = counted(len(predictor.thresholds), "threshold")
        raise InputError(f"The predictor has {given} for {counted(logits.shape[2], 'label')}.")
    return prediction, adjusted(pooled, predictor)


def _describe(logs: np.ndarray, labels: np.ndarray) -> dict[str, np.ndarray]:
    """The Brier score and the entropy of [..., n, L, 2] logs, as means over the labels."""
    probs = np.exp(logs)
    return {
        "brier": np.square(probs[..., 1] - labels).mean(axis=-1),
        "entropy": entropy(logs, probs).mean(axis=-1),
    }


def _counts(predicted: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """[L] how often each label is rightly predicted, predicted, and true."""
    hits = np.logical_and(predicted, labels).sum(axis=0)
    return hits, predicted.sum(axis=0), labels.sum(axis=0, dtype=np.int64)


def _ranking(log_odds: np.ndarray, labels: np.ndarray) -> Curve:
    """Each label's ROC AUC and average precision. None where it always or never applies."""
    found: Curve = {"roc_auc": [], "average_precision": []}
    for odds, truth in zip(log_odds.T, labels.T, strict=True):
        area = roc_auc(odds, truth == 1)
        precision = None if area is None else average_precision(odds, truth == 1)
        found["roc_auc"].append(area)
        found["average_precision"].append(precision)
    return found


def _mean_of_known(name: str, values: list[float | None]) -> dict[str, float]:
    known = [each for each in values if each is not None]
    return {name: float(np.mean(known))} if known else {}
