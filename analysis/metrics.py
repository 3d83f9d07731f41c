"""Accuracy, calibration and uncertainty, for the members and the ensemble."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from analysis.outcomes import Outcome
from analysis.scores import Scan
from analysis.uncertainty.calibration import Curve, calibration_error, error_by_spread, reliability


@dataclass(frozen=True)
class Metrics:
    """Metrics by name for the ensemble and each member, and the curves that the task has."""

    ensemble: dict[str, Any]
    members: list[dict[str, Any]]
    uncertainty: dict[str, float] | None = None
    reliability: dict[str, Curve] | None = None
    error_by_spread: Curve | None = None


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


def pairwise_disagreement(votes: np.ndarray) -> np.ndarray:
    """[M, M] fraction of examples on which two members name different classes."""
    contested = votes[:, (votes != votes[0]).any(axis=0)]
    return np.array([(contested != member).sum(axis=1) for member in contested]) / votes.shape[1]


def measure(scan: Scan, ensemble: Outcome, differences: np.ndarray) -> Metrics:
    """All metrics; `differences` is the [M, M] disagreement between members."""
    scores, errors = scan.scores, scan.scores.errors
    members = []
    for index in range(scores.size):
        outcome = {name: values[index] for name, values in scan.statistics.items()}
        outcome["residuals" if scores.is_regression else "zero_one"] = errors[index]
        if scores.has_likelihood:
            outcome[scores.loss] = -scores.true_logs[index]
        apart = float(differences[index].sum() / max(1, scores.size - 1))
        members.append({**summarise(outcome), "disagreement": apart})
    whole = summarise(ensemble)
    whole["disagreement"] = float(np.mean([member["disagreement"] for member in members]))
    if scores.loss == "zero_one":
        return Metrics(whole, members)
    if scores.is_regression:
        variances = scores.predictions.var(axis=0).mean(axis=1)
        noise = scan.statistics.get("variance", ensemble["squared"])
        parts = _parts(float(noise.mean()), float(variances.mean()))
        return Metrics(whole, members, parts, None, error_by_spread(variances, ensemble["squared"]))
    aleatoric = float(np.mean([member["entropy"] for member in members]))
    curves = {
        "ensemble": reliability(ensemble["confidence"], ~ensemble["zero_one"]),
        "members": reliability(scan.statistics["confidence"].ravel(), ~errors.ravel()),
    }
    return Metrics(
        whole, members, _parts(aleatoric, max(0.0, whole["entropy"] - aleatoric)), curves
    )


def _parts(aleatoric: float, epistemic: float) -> dict[str, float]:
    return {"total": aleatoric + epistemic, "aleatoric": aleatoric, "epistemic": epistemic}
