"""Accuracy, calibration and uncertainty, for the members and the ensemble."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from analysis.outcomes import Outcome
from analysis.scores import Scan, Scores
from analysis.uncertainty.curves import average_precision, counts_above, roc_auc
from analysis.uncertainty.reliability import (
    BINS,
    Curve,
    bin_sums,
    binned_curve,
    calibration_error,
    error_by_spread,
    reliability,
)

_CONFUSED_CLASSES, _ROC_POINTS = 100, 100


@dataclass(frozen=True)
class Metrics:
    """Metrics by name for the ensemble and each member, and the curves that the task has.

    Attributes:
        members: Accuracy, NLL in nats, the Brier score summed over classes, and the ECE of the top
            class in 15 equal bins; or RMSE, MAE and the RMSE of each target.
        ensemble: The same, with balanced accuracy, ROC AUC and average precision; or R2, averaged
            over the targets. AUC and precision are of the positive class, or for up to 30 classes
            their mean over each class against the rest.
        uncertainty: Aleatoric is the members' mean entropy, and epistemic the ensemble's minus
            that. For regression they are the ensemble's squared error, which holds shared bias too
            (for Gaussian members, their mean variance), and the variance between members.
        classes: Precision, recall and F1 by class.
        confusion: True by predicted, for up to 100 classes.
    """

    ensemble: dict[str, Any]
    members: list[dict[str, Any]]
    uncertainty: dict[str, float] | None = None
    reliability: dict[str, Curve] | None = None
    error_by_spread: Curve | None = None
    classes: Curve | None = None
    confusion: list[list[int]] | None = None
    roc: Curve | None = None


def summarise(outcome: Outcome) -> dict[str, Any]:
    """The metrics that an outcome supports."""
    if "residuals" in outcome:
        residuals = outcome["residuals"]
        return ({"nll": float(outcome["nll"].mean())} if "nll" in outcome else {}) | {
            "rmse": float(np.sqrt(np.mean(residuals**2))),
            "mae": float(np.abs(residuals).mean()),
            "rmse_per_target": np.sqrt((residuals**2).mean(axis=0)).tolist(),
        }
    correct = ~outcome["zero_one"]
    metrics = {"accuracy": float(correct.mean())}
    if "confidence" in outcome:
        metrics["nll"] = float(outcome["cross_entropy"].mean())
        metrics["brier"] = max(0.0, float(outcome["brier"].mean(dtype=np.float64)))
        metrics["ece"] = calibration_error(outcome["confidence"], correct)
        metrics["entropy"] = max(0.0, float(outcome["entropy"].mean(dtype=np.float64)))
    return metrics


def task_metrics(outcome: Outcome, labels: np.ndarray, positive: int = 1) -> dict[str, Any]:
    """Those of `summarise`, and those that are no means over examples.

    With over two classes, each is ranked against the rest, and those that occur count equally.
    """
    metrics = summarise(outcome)
    if "residuals" in outcome:
        if (variances := labels.var(axis=0)).all():
            metrics["r2"] = float(np.mean(1 - np.square(metrics["rmse_per_target"]) / variances))
        return metrics
    present, counts = np.unique(labels, return_counts=True)
    recalls = np.bincount(labels, ~outcome["zero_one"])[present] / counts
    metrics["balanced_accuracy"] = float(recalls.mean())
    if "log_probabilities" in outcome and len(present) > 1:
        logs = outcome["log_probabilities"]
        ranked = [positive] if logs.shape[1] == 2 else present
        for name, metric in (("roc_auc", roc_auc), ("average_precision", average_precision)):
            values = [metric(_class_score(logs, each), labels == each) for each in ranked]
            metrics[name] = float(np.mean(np.array(values, dtype=float)))
    return metrics


def _class_score(logs: np.ndarray, label: int) -> np.ndarray:
    # Log-odds still differ where two probabilities round to 1.
    return logs[:, label] - logs[:, 1 - label] if logs.shape[1] == 2 else logs[:, label]


def _by_class(predicted: np.ndarray, labels: np.ndarray, classes: int) -> Curve:
    """Each class's examples, precision, recall and F1; None where nothing was to be counted."""
    chosen, true, hits = (
        np.bincount(each, minlength=classes)
        for each in (predicted, labels, labels[predicted == labels])
    )

    def ratios(above: np.ndarray, below: np.ndarray) -> list[float | None]:
        return [a / b if b else None for a, b in zip(above.tolist(), below.tolist(), strict=True)]

    return {
        "examples": true.tolist(),
        "precision": ratios(hits, chosen),
        "recall": ratios(hits, true),
        "f1": ratios(2 * hits, chosen + true),
    }


def _roc(logs: np.ndarray, labels: np.ndarray, positive: int) -> Curve:
    false, true = counts_above(_class_score(logs, positive), labels == positive)
    steps = false / false[-1] + true / true[-1]
    shown = np.unique(np.searchsorted(steps, np.linspace(0, 2, _ROC_POINTS)))
    rates = (false[shown] / false[-1]).tolist(), (true[shown] / true[-1]).tolist()
    return {"false_positive_rate": rates[0], "recall": rates[1]}


def member_differences(scores: Scores) -> np.ndarray:
    """[M, M] how often two members name different classes, or their values' RMS difference."""
    if scores.is_regression:
        return np.sqrt(2 * scores.of_means.pairwise_diversity())
    return scores.average(lambda block: pairwise_disagreement(block.predictions))


def pairwise_disagreement(votes: np.ndarray) -> np.ndarray:
    """[M, M] fraction of examples on which two members name different classes."""
    contested = votes[:, (votes != votes[0]).any(axis=0)]
    return np.array([(contested != member).sum(axis=1) for member in contested]) / votes.shape[1]


def measure(
    scan: Scan, ensemble: Outcome, differences: np.ndarray, classes: int, positive: int
) -> Metrics:
    """All metrics; `differences` is the [M, M] disagreement between members."""
    scores, members, members_bins = scan.scores, [], np.zeros((3, BINS))
    for index in range(scores.size):
        outcome = {name: values[index] for name, values in scan.statistics.items()}
        if scores.is_regression:
            outcome["residuals"] = scores.predictions[index] - scores.labels
        else:
            outcome["zero_one"] = scores.predictions[index] != scores.labels
        if "confidence" in outcome:
            members_bins += bin_sums(outcome["confidence"], ~outcome["zero_one"])
        if scores.has_likelihood:
            outcome[scores.loss] = -scores.true_logs[index]
        apart = float(differences[index].sum() / max(1, scores.size - 1))
        members.append({**summarise(outcome), "disagreement": apart})
    whole = task_metrics(ensemble, scores.labels, positive)
    whole["disagreement"] = float(np.mean([member["disagreement"] for member in members]))
    if scores.is_regression:
        variances = scores.collect(lambda block: block.predictions.var(axis=0).mean(axis=1))
        noise = scan.statistics.get("variance", ensemble["squared"])
        parts = _parts(float(noise.mean()), float(variances.mean()))
        return Metrics(whole, members, parts, None, error_by_spread(variances, ensemble["squared"]))
    labels, predicted = scores.labels, ensemble["prediction"]
    metrics = Metrics(whole, members, classes=_by_class(predicted, labels, classes))
    if classes <= _CONFUSED_CLASSES:
        counts = np.bincount(labels * classes + predicted, minlength=classes**2)
        metrics = replace(metrics, confusion=counts.reshape(classes, classes).tolist())
    if scores.loss == "zero_one":
        return metrics
    if classes == 2 and "roc_auc" in whole:
        metrics = replace(metrics, roc=_roc(ensemble["log_probabilities"], labels, positive))
    aleatoric = float(np.mean([member["entropy"] for member in members]))
    curves = {
        "ensemble": reliability(ensemble["confidence"], ~ensemble["zero_one"]),
        "members": binned_curve(members_bins),
    }
    parts = _parts(aleatoric, max(0.0, whole["entropy"] - aleatoric))
    return replace(metrics, uncertainty=parts, reliability=curves)


def _parts(aleatoric: float, epistemic: float) -> dict[str, float]:
    return {"total": aleatoric + epistemic, "aleatoric": aleatoric, "epistemic": epistemic}
