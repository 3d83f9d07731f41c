"""A sweep as its folder holds it: the points, each trial's state, and the winner.

Sweep folder:
    report.html, sweep.json: The verdict and all figures.
    best.yaml, best/, ensemble/: The winner's config and run folder, and the ensemble of trials.
    trials.parquet, points.parquet: A row for each, with the columns below.
    trials/p003-s0/: The run folder of point 3 and seed 0. If your code raised, `traceback.txt`.
    tune/000-ID/: A Ray Tune experiment, one for each resume or kind of resources.
        `tune.ExperimentAnalysis` opens it, with a row per trial and no test metric. It holds
        pickles, so open only your own.

Columns:
    point, ensemble.size, objective.*, status: The settings, with each swept key; and `finished`,
        `stopped` or `failed`.
    trial, seed, error, epochs, workers, seconds: Trials only. In a pack, `seconds` is the share of
        the trial's members.
    loss, member_loss, diversity: Each after `validation_` and `test_`. The ensemble's loss, the
        mean member's, and the paper's diversity.
    diversity_tight, accuracy, member_accuracy, vote_error, vote_diversity: The same, for
        classification only.
    seeds, worker_seconds, winner, control, loss_change, error_change: Points only. Means over
        seeds, and the test difference from the point's control, with `_low` and `_high`.
"""

import statistics
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from analysis.io.errors import InputError
from analysis.io.run_folder import BEST_DIR, RUN_FILE, TRIALS_DIR, is_sweep, read_record, trial_name

FORMAT = 1
SIZE, L2 = "ensemble.size", "objective.l2"
DIVERSITY, MEASURE = "objective.diversity", "objective.measure"
UNLABELLED = "objective.unlabelled_diversity"
ALWAYS_STORED = (SIZE, DIVERSITY, MEASURE, L2)
WEIGHT, CLASS_WEIGHTS, LOSS = "data.weight", "objective.class_weights", "objective.loss"
Settings = dict[str, Any]
"""A point: the swept keys, ALWAYS_STORED and UNLABELLED if used; no measure at diversity 0."""


def control_of(settings: Settings) -> Settings:
    """The same settings, with the members trained independently."""
    weights = {key: 0.0 for key in (DIVERSITY, UNLABELLED) if key in settings}
    return {key: value for key, value in settings.items() if key != MEASURE} | weights


def shared_loss_keys(swept: list[str]) -> list[str]:
    """The keys that shape the loss by which trials are compared: those that all trials share."""
    keys = [] if WEIGHT in swept else [WEIGHT]
    if not any(key.startswith((CLASS_WEIGHTS, LOSS)) for key in swept):
        keys += [CLASS_WEIGHTS, LOSS]
    return keys


def epoch_loss(epoch: dict[str, Any], loss_keys: list[str]) -> float:
    """The validation loss by which trials are compared, from a line of a trial's history."""
    losses = epoch["validation"]
    return float(losses["loss" if LOSS in loss_keys and "loss" in losses else "ensemble"])


def is_joint(settings: Settings) -> bool:
    return bool(settings[DIVERSITY] or settings.get(UNLABELLED))


@dataclass(eq=False)
class Trial:
    """A point trained with one seed. `loss` is the latest on validation."""

    point: int
    seed: int
    settings: Settings
    path: Path
    status: str = "waiting"
    error: str | None = None
    epochs: int | None = None
    loss: float | None = None
    workers: int = 1

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def is_trained(self) -> bool:
        """Whether it has a model and predictions."""
        return self.status in ("finished", "stopped")


class StoredSweep:
    """The driver schedules from this state, and the analysis reports on it."""

    def __init__(self, path: Path, keys: list[str], seeds: list[int], points: list[Settings]):
        self.path, self.keys, self.seeds = path, keys, seeds
        self.points: list[Settings] = []
        self.trials: list[list[Trial]] = []
        """By point, then by seed."""
        self.other_preprocessing: list[str] = []
        """The trials that cannot share a model with the winner. Known once the sweep ends."""
        self.loss_keys: list[str] = []
        """From `shared_loss_keys`. A sweep that stored none compares plain, unweighted losses."""
        for settings in points:
            self._append(settings)

    def __iter__(self) -> Iterator[Trial]:
        return (trial for trials in self.trials for trial in trials)

    def add(self, settings: Settings) -> int:
        """Adds the point unless it is known, and returns its number."""
        if settings not in self.points:
            self._append(settings)
        return self.points.index(settings)

    def read(self, trial: Trial) -> None:
        """Updates the trial from its run.json."""
        record = read_record(trial.path)
        trial.status, trial.error = record.get("status", "waiting"), record.get("error")
        trial.epochs = record.get("epochs", trial.epochs)
        trial.loss = record.get("results", {}).get("final/validation_loss", trial.loss)
        trial.workers = len(record.get("workers") or [None])

    def complete(self) -> dict[int, float]:
        """The mean validation loss of each point that finished on all its seeds."""
        return {
            point: statistics.fmean(trial.loss or 0 for trial in trials)
            for point, trials in enumerate(self.trials)
            if all(trial.status == "finished" for trial in trials)
        }

    def winner(self, among: list[int] | None = None) -> int | None:
        """The best complete point. A tie goes to independent training, then to the first."""
        losses = self.complete()
        return min(
            losses if among is None else among,
            key=lambda point: (losses[point], is_joint(self.points[point]), point),
            default=None,
        )

    def best_trial(self, point: int) -> Trial:
        return min(self.trials[point], key=lambda trial: trial.loss or 0)

    def _append(self, settings: Settings) -> None:
        point, root = len(self.points), self.path / TRIALS_DIR
        trials = [Trial(point, s, settings, root / trial_name(point, s)) for s in self.seeds]
        for trial in trials:
            self.read(trial)
        self.points.append(settings)
        self.trials.append(trials)


def check_format(record: Mapping[str, Any], folder: Path) -> None:
    if record["sweep"]["format"] > FORMAT:
        raise InputError(f"{folder} was written by a newer Ensemblage. Upgrade to open it.")


def read_sweep(folder: Path) -> StoredSweep:
    record = read_record(folder)
    try:
        check_format(record, folder)
        keys, seeds, points = (list(record["sweep"][key]) for key in ("keys", "seeds", "points"))
        if seeds and all({SIZE, DIVERSITY, L2} <= point.keys() for point in points):
            sweep = StoredSweep(folder, keys, seeds, points)
            sweep.other_preprocessing = list(record["sweep"].get("other_preprocessing", ()))
            sweep.loss_keys = list(record["sweep"].get("loss_keys", ()))
            return sweep
    except (KeyError, TypeError, AttributeError):
        pass
    raise InputError(f"{folder / RUN_FILE} is damaged.")


def run_or_winner(folder: Path) -> Path:
    """The folder itself or, of a sweep, that of its winner's best seed."""
    if not is_sweep(folder):
        return folder
    if (folder / BEST_DIR).is_dir():
        return folder / BEST_DIR
    sweep = read_sweep(folder)
    if (winner := sweep.winner()) is None:
        raise InputError(f"No point of the sweep {folder.name} has finished on all its seeds.")
    return sweep.best_trial(winner).path
