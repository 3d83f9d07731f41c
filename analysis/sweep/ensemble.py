"""An ensemble of a sweep's trials, by greedy forward selection (Caruana et al. 2004)."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from scipy.special import logsumexp

from analysis.comparison import Comparison
from analysis.intervals import paired
from analysis.io.run_folder import predictions_file
from analysis.predictions import Predictions
from analysis.sources.union import join_members
from analysis.storage import read_predictions
from analysis.sweep.metrics import SplitMetrics, flat_metrics, read_split, split_metrics
from analysis.sweep.stored import Trial

# Every further trial costs its time in each prediction, and fits validation's noise a little more.
MOST_TRIALS = 10


@dataclass(frozen=True)
class TrialEnsemble:
    """The `size` members of the `trials`, equally weighted, chosen among `candidates` trials.

    `against_winner` is its loss minus that of the winner's best seed, which is its first trial.
    """

    trials: list[str]
    size: int
    candidates: int
    figures: dict[str, float]
    against_winner: Comparison


def build_ensemble(
    start: Trial, candidates: Mapping[Trial, dict[str, SplitMetrics]], loss_keys: list[str]
) -> TrialEnsemble:
    """Chooses on validation, and compares with `start` on the last split."""
    trials = select(start, {trial: each["validation"] for trial, each in candidates.items()})
    metrics = {}
    for split in candidates[start]:
        parts = {trial.name: read_split(trial.path, split, loss_keys) for trial in trials}
        metrics[split] = split_metrics(join_members(parts))
    split = list(metrics)[-1]
    ours, theirs = metrics[split].losses, candidates[start][split].losses
    return TrialEnsemble(
        trials=[trial.name for trial in trials],
        size=metrics[split].size,
        candidates=len(candidates),
        figures=flat_metrics(metrics),
        against_winner={name: paired(ours[name], theirs[name]) for name in ours},
    )


def select(start: Trial, validation: Mapping[Trial, SplitMetrics]) -> list[Trial]:
    """Adds the trial that lowers the loss of all the members most, for as long as one does."""
    chosen = [start]
    if validation[start].pooled is None:  # Only training can call the user's own loss.
        return chosen
    while len(chosen) < MOST_TRIALS:
        options = [chosen] + [[*chosen, trial] for trial in validation if trial not in chosen]
        losses = [_loss([validation[trial] for trial in option]) for option in options]
        if min(losses) >= losses[0] - 1e-9 * abs(losses[0]):
            break
        chosen = options[int(np.argmin(losses))]
    return chosen


def joined_trials(trials: list[Trial], split: str, folds: int = 1) -> Predictions:
    files = {trial.name: predictions_file(trial.path, split) for trial in trials}
    return join_members({name: read_predictions(file) for name, file in files.items()}, folds)


def _loss(parts: list[SplitMetrics]) -> float:
    shares = np.array([each.size for each in parts]) / sum(each.size for each in parts)
    pooled = np.array([each.pooled for each in parts])
    if parts[0].loss == "squared":
        losses = np.mean(np.tensordot(shares, pooled, 1) ** 2, axis=1)
    else:
        by_label = -logsumexp(np.atleast_3d(pooled), axis=0, b=shares[:, None, None])
        losses = by_label.mean(axis=1)
    return float(np.average(losses, weights=parts[0].weights))
