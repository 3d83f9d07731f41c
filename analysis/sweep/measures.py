"""What a sweep wants to know of one trial on one split."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from analysis.outcomes import evaluate
from analysis.predictor import Predictor
from analysis.scores import Scores, scan
from analysis.storage import read_predictions

HELD_OUT = ("validation", "test")


@dataclass(frozen=True, eq=False)
class Measured:
    """The equally weighted ensemble.

    Attributes:
        figures: `loss`, `member_loss` and `diversity`; for classification also `diversity_tight`,
            `accuracy`, `member_accuracy`, and the hard vote's `vote_error` and `vote_diversity`.
        losses: [N] per example: `loss`, and for classification `error`.
    """

    figures: dict[str, float]
    losses: dict[str, np.ndarray]
    grouped: bool


def predictions_file(run: Path, split: str) -> Path:
    return run / "predictions" / f"{split}.parquet"


def member_scores(run: Path, split: str) -> Scores:
    return scan(read_predictions(predictions_file(run, split))).scores


def measure_split(run: Path, split: str) -> Measured:
    predictions = read_predictions(predictions_file(run, split))
    scores = scan(predictions).scores
    uniform = {"uniform": Predictor.uniform(predictions.task, scores.size)}
    outcome = evaluate(uniform, predictions, scores)["uniform"]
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
    return Measured(figures, losses, predictions.grouped)


def measure_run(run: Path) -> dict[str, Measured]:
    """Validation, which every trial has, and test if there is one."""
    has_test = predictions_file(run, "test").is_file()
    return {split: measure_split(run, split) for split in HELD_OUT[: 1 + has_test]}


def flat_figures(measured: dict[str, Measured]) -> dict[str, float]:
    return {
        f"{split}_{name}": value
        for split, each in measured.items()
        for name, value in each.figures.items()
    }
