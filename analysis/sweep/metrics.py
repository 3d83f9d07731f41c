"""The metrics of one trial, from its stored predictions."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from analysis.io.run_folder import predictions_file
from analysis.outcomes import uniform_outcome
from analysis.predictions import Predictions
from analysis.scores import Scores, scan
from analysis.storage import read_predictions


@dataclass(frozen=True, eq=False)
class SplitMetrics:
    """The equally weighted ensemble.

    Attributes:
        figures: `loss`, `member_loss` and `diversity`; for classification also `diversity_tight`,
            `accuracy`, `member_accuracy`, and the hard vote's `vote_error` and `vote_diversity`.
        losses: [N] per example: `loss`, and for classification `error`.
        residuals: [N, D] predictions minus targets, for regression.
    """

    figures: dict[str, float]
    losses: dict[str, np.ndarray]
    grouped: bool
    loss: str
    size: int
    residuals: np.ndarray | None


def member_scores(run: Path, split: str) -> Scores:
    return scan(read_predictions(predictions_file(run, split))).scores


def split_metrics(predictions: Predictions) -> SplitMetrics:
    scores = scan(predictions).scores
    outcome = uniform_outcome(predictions, scores)
    parts = scores.decompose(scores.uniform)
    main, losses = parts[scores.loss], {"loss": outcome[scores.loss]}
    figures = {
        "loss": main.ensemble,
        "member_loss": main.member_mean,
        "diversity": main.diversity,
    }
    if predictions.task == "classification":
        losses["error"] = outcome["zero_one"]
        figures |= {
            "diversity_tight": main.diversity_tight or 0.0,
            "accuracy": 1 - float(outcome["zero_one"].mean()),
            "member_accuracy": 1 - parts["zero_one"].member_mean,
            "vote_error": parts["zero_one"].ensemble,
            "vote_diversity": parts["zero_one"].diversity,
        }
    return SplitMetrics(
        figures,
        losses,
        predictions.provenance.grouped,
        scores.loss,
        scores.size,
        outcome.get("residuals"),
    )


def run_metrics(run: Path) -> dict[str, SplitMetrics]:
    """Validation, which every trial has, and test if there is one."""
    splits = ["validation", "test"] if predictions_file(run, "test").is_file() else ["validation"]
    return {each: split_metrics(read_predictions(predictions_file(run, each))) for each in splits}


def flat_metrics(by_split: dict[str, SplitMetrics]) -> dict[str, float]:
    return {
        f"{split}_{name}": value
        for split, each in by_split.items()
        for name, value in each.figures.items()
    }
