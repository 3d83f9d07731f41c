"""The metrics of one trial, from its stored predictions."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from scipy.special import logsumexp

from analysis.io.run_folder import predictions_file
from analysis.outcomes import default_outcome
from analysis.predictions import Predictions
from analysis.scores import scan
from analysis.storage import read_predictions
from analysis.sweep.stored import CLASS_WEIGHTS, LOSS, WEIGHT


@dataclass(frozen=True, eq=False)
class SplitMetrics:
    """The ensemble, as its default predictor combines it.

    Attributes:
        figures: `loss`, `member_loss` and `diversity`; for classification also `diversity_tight`,
            `accuracy`, `member_accuracy`, and the hard vote's `vote_error` and `vote_diversity`;
            for several labels `diversity_tight` and `hamming_loss`.
        losses: [N] per example, times its weight: `loss`, and for classes or labels `error`.
        loss: The name of the loss, which is "own" for the user's function.
        weights: [N] with a mean of 1, if the examples have any.
        pooled: What a union's loss follows from: [N, D] residuals for squared loss, or else [N]
            or [N, L] log-likelihoods.
    """

    figures: dict[str, float]
    losses: dict[str, np.ndarray]
    grouped: bool
    loss: str
    size: int
    weights: np.ndarray | None
    pooled: np.ndarray | None


def read_split(run: Path, split: str, loss_keys: list[str]) -> Predictions:
    """A trial's predictions, with only those weights and losses that all trials share."""
    predictions = read_predictions(predictions_file(run, split))
    fields = {WEIGHT: "sample_weights", CLASS_WEIGHTS: "class_weights", LOSS: "own_losses"}
    unshared: dict[str, Any] = {name: None for key, name in fields.items() if key not in loss_keys}
    return replace(predictions, **unshared)


def weighted(losses: np.ndarray, weights: np.ndarray | None) -> np.ndarray:
    """[N] whose plain mean is the weighted mean of `losses`."""
    return losses if weights is None else losses * weights


def split_metrics(predictions: Predictions) -> SplitMetrics:
    scores, weights = scan(predictions).scores, predictions.example_weights()
    outcome = default_outcome(predictions, scores)
    task, rho = scores.task, np.array(predictions.default.weights)
    parts = scores.decompose(rho, weights)
    name, main = scores.loss, parts[scores.loss]
    losses = {"loss": weighted(outcome[name], weights)}
    figures = {
        "loss": main.ensemble,
        "member_loss": main.member_mean,
        "diversity": main.diversity,
    }
    pooled = outcome.get("residuals")
    if task.has_likelihood:
        pooled = scores.collect(lambda block: logsumexp(block.true_logs.T, axis=-1, b=rho).T)
    if predictions.own_losses is not None:
        name, pooled = "own", None
        losses["loss"] = weighted(predictions.own_losses, weights)
        figures["loss"] = float(losses["loss"].mean())
    if "error" in task.compared_losses:
        losses["error"] = weighted(outcome[task.error_loss], weights)
        figures |= task.sweep_figures(parts, float(losses["error"].mean()))
    return SplitMetrics(
        figures, losses, predictions.provenance.grouped, name, scores.size, weights, pooled
    )


def run_metrics(run: Path, loss_keys: list[str]) -> dict[str, SplitMetrics]:
    """Validation, which every trial has, and test if there is one."""
    splits = ["validation", "test"] if predictions_file(run, "test").is_file() else ["validation"]
    return {split: split_metrics(read_split(run, split, loss_keys)) for split in splits}


def flat_metrics(by_split: dict[str, SplitMetrics]) -> dict[str, float]:
    return {
        f"{split}_{name}": value
        for split, each in by_split.items()
        for name, value in each.figures.items()
    }
