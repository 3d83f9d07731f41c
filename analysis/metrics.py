"""Accuracy, calibration and uncertainty, for the members and the ensemble."""

from typing import Any

import numpy as np

from analysis.outcomes import Outcome
from analysis.scores import Scan

BINS = 15


def reliability(confidence: np.ndarray, correct: np.ndarray) -> dict[str, list]:
    """Mean confidence, accuracy and count in each non-empty bin of equal width."""
    bins = np.clip(np.ceil(confidence * BINS).astype(int) - 1, 0, BINS - 1)
    counts = np.bincount(bins, minlength=BINS)
    used = counts > 0
    return {
        "confidence": (np.bincount(bins, confidence, BINS)[used] / counts[used]).tolist(),
        "accuracy": (np.bincount(bins, correct, BINS)[used] / counts[used]).tolist(),
        "examples": counts[used].tolist(),
    }


def calibration_error(confidence: np.ndarray, correct: np.ndarray) -> float:
    """ECE: the mean over examples of their bin's gap between confidence and accuracy."""
    bins = reliability(confidence, correct)
    gaps = np.abs(np.subtract(bins["confidence"], bins["accuracy"]))
    return float(np.average(gaps, weights=bins["examples"]))


def error_by_spread(variances: np.ndarray, losses: np.ndarray) -> dict[str, list]:
    """RMSE in up to ten equal groups of examples, from least to most disagreement."""
    groups = np.array_split(np.argsort(variances), np.clip(len(losses) // 20, 1, 10))
    return {
        "spread": [float(np.sqrt(variances[group].mean())) for group in groups],
        "rmse": [float(np.sqrt(losses[group].mean())) for group in groups],
        "examples": [len(group) for group in groups],
    }


def summarise(outcome: Outcome) -> dict[str, Any]:
    """The metrics that an outcome supports."""
    if "residuals" in outcome:
        residuals = outcome["residuals"]
        return {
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
    """[M, M] share of examples on which two members name different classes."""
    contested = votes[:, (votes != votes[0]).any(axis=0)]
    return np.array([(contested != member).sum(axis=1) for member in contested]) / votes.shape[1]


def measure(scan: Scan, ensemble: Outcome, differences: np.ndarray) -> dict[str, Any]:
    """The `metrics` object; `differences` is the [M, M] disagreement between members."""
    scores, errors = scan.scores, scan.scores.errors
    members = []
    for index in range(scores.size):
        outcome = {name: values[index] for name, values in scan.shapes.items()}
        outcome["residuals" if scores.loss == "squared" else "zero_one"] = errors[index]
        outcome["cross_entropy"] = -scores.true_logs[index]
        apart = float(differences[index].sum() / max(1, scores.size - 1))
        members.append({**summarise(outcome), "disagreement": apart})
    whole = summarise(ensemble)
    whole["disagreement"] = float(np.mean([member["disagreement"] for member in members]))
    metrics: dict[str, Any] = {"ensemble": whole, "members": members}
    if scores.loss == "squared":
        aleatoric = float(ensemble["squared"].mean())
        variances = scores.answers.var(axis=0).mean(axis=1)
        epistemic = float(variances.mean())
        metrics["error_by_spread"] = error_by_spread(variances, ensemble["squared"])
    elif scores.loss == "cross_entropy":
        aleatoric = float(np.mean([member["entropy"] for member in members]))
        epistemic = max(0.0, whole["entropy"] - aleatoric)
        metrics["reliability"] = {
            "ensemble": reliability(ensemble["confidence"], ~ensemble["zero_one"]),
            "members": reliability(scan.shapes["confidence"].ravel(), ~errors.ravel()),
        }
    else:
        return metrics
    total = aleatoric + epistemic
    metrics["uncertainty"] = {"total": total, "aleatoric": aleatoric, "epistemic": epistemic}
    return metrics
