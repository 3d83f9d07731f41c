"""Accuracy, calibration and uncertainty, for the members and the ensemble."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from analysis.reliability import BINS, Curve, bin_sums, binned_curve, error_by_spread, reliability
from analysis.scores import Scan, Scores
from analysis.tasks.base import Outcome


@dataclass(frozen=True)
class Metrics:
    """Metrics by name for the ensemble and each member, and the curves that the task has.

    Attributes:
        members: Accuracy, NLL in nats, the Brier score summed over classes, and the ECE of the top
            class in 15 equal bins; or RMSE, MAE and the RMSE of each target. For several labels:
            `hamming_loss`, `exact_match`, and NLL and the Brier score as means over the labels.
        ensemble: The same, with balanced accuracy, ROC AUC and average precision; or R2, averaged
            over the targets. AUC and precision are of the positive class, or for up to 30 classes
            their mean over each class against the rest. For several labels, AUC, precision and `f1`
            are means over the labels, and `micro_f1` pools their counts.
        uncertainty: Aleatoric is the members' mean entropy, and epistemic the ensemble's minus
            that. For regression they are the ensemble's squared error, which holds shared bias too
            (for Gaussian members, their mean variance), and the variance between members.
        classes: Precision, recall and F1 by class.
        labels: By label: `examples`, `nll`, `roc_auc`, `average_precision`, `precision`, `recall`,
            `f1`, and the decomposition of its NLL: `member_mean` and `diversity`.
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
    labels: Curve | None = None


def member_differences(scores: Scores) -> np.ndarray:
    """[M, M] how often two members decide differently, or their values' RMS difference."""
    if scores.task.error_loss == "squared":
        return np.sqrt(2 * scores.of_means.pairwise_diversity())
    size = scores.size
    return scores.average(lambda block: pairwise_disagreement(block.predictions.reshape(size, -1)))


def pairwise_disagreement(votes: np.ndarray) -> np.ndarray:
    """[M, M] fraction of examples on which two members name different classes."""
    contested = votes[:, (votes != votes[0]).any(axis=0)]
    return np.array([(contested != member).sum(axis=1) for member in contested]) / votes.shape[1]


def measure(
    scan: Scan,
    ensemble: Outcome,
    rho: np.ndarray,
    differences: np.ndarray,
    names: list[Any],
    positive: int,
) -> Metrics:
    """All metrics at the member weights `rho`. `differences` are [M, M], between members."""
    scores, members, members_bins = scan.scores, [], np.zeros((3, BINS))
    task = scores.task
    for index in range(scores.size):
        outcome = {name: values[index] for name, values in scan.statistics.items()}
        outcome |= task.member_outcome(scores.predictions[index], scores.labels)
        if "confidence" in outcome:
            members_bins += bin_sums(outcome["confidence"], ~outcome["zero_one"])
        if task.has_likelihood:
            outcome[scores.loss] = -scores.by_example(scores.true_logs[index])
        apart = float(differences[index].sum() / max(1, scores.size - 1))
        members.append({**task.summarise(outcome), "disagreement": apart})
    whole = task.metrics(ensemble, scores.labels, positive)
    whole["disagreement"] = float(np.mean([member["disagreement"] for member in members]))
    metrics = Metrics(whole, members, **task.curves(ensemble, scores.labels, names, positive))
    if metrics.labels is not None:
        metrics = replace(metrics, labels=metrics.labels | _decomposed_by_label(scores, rho))
    if "squared" in ensemble:
        variances = scores.collect(lambda block: block.predictions.var(axis=0).mean(axis=1))
        noise = scan.statistics.get("variance", ensemble["squared"])
        parts = _parts(float(noise.mean()), float(variances.mean()))
        curve = error_by_spread(variances, ensemble["squared"])
        metrics = replace(metrics, uncertainty=parts, error_by_spread=curve)
    if "entropy" in ensemble:
        aleatoric = float(np.mean([member["entropy"] for member in members]))
        parts = _parts(aleatoric, max(0.0, whole["entropy"] - aleatoric))
        metrics = replace(metrics, uncertainty=parts)
    if "confidence" in ensemble:
        curves = {
            "ensemble": reliability(ensemble["confidence"], ~ensemble["zero_one"]),
            "members": binned_curve(members_bins),
        }
        metrics = replace(metrics, reliability=curves)
    return metrics


def _decomposed_by_label(scores: Scores, rho: np.ndarray) -> Curve:
    def of_block(block: Scores) -> np.ndarray:
        terms = -rho @ block.flat_logs, block.diversities(rho)
        return np.reshape(terms, (2, block.examples, -1)).mean(axis=1)

    member_mean, diversity = scores.average(of_block).tolist()
    return {"member_mean": member_mean, "diversity": diversity}


def _parts(aleatoric: float, epistemic: float) -> dict[str, float]:
    return {"total": aleatoric + epistemic, "aleatoric": aleatoric, "epistemic": epistemic}
