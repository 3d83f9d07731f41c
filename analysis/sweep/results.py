"""From a sweep's folder to its results. Validation makes every choice; test only evaluates."""

import itertools
import statistics
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from analysis.comparison import Comparison
from analysis.intervals import over_seeds, paired
from analysis.io.errors import InputError
from analysis.io.run_folder import read_history
from analysis.scores import scan
from analysis.sweep.ensemble import TrialEnsemble, build_ensemble
from analysis.sweep.metrics import (
    SplitMetrics,
    flat_metrics,
    read_split,
    run_metrics,
    split_metrics,
    weighted,
)
from analysis.sweep.stored import (
    ALWAYS_STORED,
    FORMAT,
    LOSS,
    Settings,
    StoredSweep,
    Trial,
    control_of,
    is_joint,
)

Row = dict[str, Any]
_Metrics = dict[Trial, dict[str, SplitMetrics]]


@dataclass(frozen=True)
class Estimate:
    """A mean over seeds, with its 95% interval."""

    mean: float
    interval: list[float] | None


@dataclass(frozen=True)
class PointResults:
    point: int
    settings: Settings
    status: str
    seeds: int
    worker_seconds: float | None
    figures: dict[str, Estimate]
    against_control: Comparison | None

    @property
    def validation_loss(self) -> float:
        return self.figures["validation_loss"].mean if self.figures else float("inf")


@dataclass(frozen=True)
class SweepResults:
    """The figures of a sweep.

    JSON keys:
        format, name, status, keys, seeds, split, examples, grouped, weighted: What was swept.
        loss, member_loss: The second names the loss of the figures about members: `loss`, unless
            that is "own".
        winner, control, best_joint: Numbers of points.
        family: The complete points that share the winner's control.
        best_trial: The winner's best seed on validation.
        against_best_member: The winner minus the best single `members`.
        ensemble, points, trials: The last has the rows of trials.parquet.
        certificates, lead_certificate, certificates_withheld, repeats, predictors: Those of the
            best trial, as in a run's analysis.
        warnings: The `code` and `message` of each.
        verdict: Sentences by subject: `winner`, `diversity`, `single`, `risk` and `ensemble`.
    """

    name: str
    status: str
    loss: str
    member_loss: str
    weighted: bool
    keys: list[str]
    seeds: list[int]
    split: str
    examples: dict[str, int]
    grouped: bool
    winner: int
    best_trial: str
    control: int | None
    best_joint: int | None
    family: list[int]
    against_best_member: Comparison
    best_members: list[Row]
    ensemble: TrialEnsemble
    points: list[PointResults]
    trials: list[Row]

    @property
    def error_loss(self) -> str:
        """The loss that comparisons have as their `error`."""
        figures = self.point(self.winner).figures
        return "hamming" if "validation_hamming_loss" in figures else "zero_one"

    @property
    def rates(self) -> dict[str, str]:
        """By their names in words, the figures in percent that stand beside the loss."""
        known = {"accuracy": "accuracy", "Hamming loss": "hamming_loss"}
        figures = self.point(self.winner).figures
        keys = {name: f"{self.split}_{key}" for name, key in known.items()}
        return {name: key for name, key in keys.items() if key in figures}

    def point(self, number: int) -> PointResults:
        return next(point for point in self.points if point.point == number)

    def to_dict(self) -> dict[str, Any]:
        values = {"format": FORMAT, **asdict(self)}
        values["against_best_member"]["members"] = values.pop("best_members")
        return values


def compute_results(sweep: StoredSweep, name: str, status: str) -> SweepResults:
    metrics = {t: run_metrics(t.path, sweep.loss_keys) for t in sweep if t.is_trained}
    for trial, by_split in metrics.items():
        trial.loss = by_split["validation"].figures["loss"]
    complete, winner = sweep.complete(), sweep.winner()
    if winner is None:
        raise InputError(_why_no_winner(sweep, status))
    sample = metrics[sweep.trials[winner][0]]
    split = list(sample)[-1]
    for trial, by_split in metrics.items():
        if _sizes(by_split) != _sizes(sample):
            raise InputError(
                f"The predictions of trial {trial.name} are missing, or are not on the same "
                "examples as the others'."
            )

    def losses(point: int) -> list[dict[str, np.ndarray]]:
        return [metrics[trial][split].losses for trial in sweep.trials[point]]

    def control_for(point: int) -> int | None:
        wanted = control_of(sweep.points[point])
        return next((other for other in complete if sweep.points[other] == wanted), None)

    points = []
    for point, trials in enumerate(sweep.trials):
        control, comparison = control_for(point) if point in complete else None, None
        if control is not None and control != point:
            comparison = _compare(losses(point), losses(control))
        if any(trial.status != "waiting" for trial in trials):
            points.append(_summarise(trials, metrics, comparison))
    control, independent = control_for(winner), control_of(sweep.points[winner])
    family = [point for point in complete if control_of(sweep.points[point]) == independent]
    candidates = [sweep.trials[at] for at in dict.fromkeys([winner, control]) if at is not None]
    # The members' own losses are not stored, so they are compared on the built-in one.
    built_in = [key for key in sweep.loss_keys if key != LOSS]
    members, baseline = _best_members(candidates, split, built_in)
    winners = [split_metrics(read_split(t.path, split, built_in)) for t in sweep.trials[winner]]
    best, others = sweep.best_trial(winner), sweep.other_preprocessing
    joinable = {t: each for t, each in metrics.items() if t is best or t.name not in others}
    return SweepResults(
        name=name,
        status=status,
        loss=sample[split].loss,
        member_loss=winners[0].loss,
        weighted=sample["validation"].weights is not None,
        keys=sweep.keys,
        seeds=sweep.seeds,
        split=split,
        examples=_sizes(sample),
        grouped=sample[split].grouped,
        winner=winner,
        best_trial=best.name,
        control=control,
        best_joint=sweep.winner([at for at in family if is_joint(sweep.points[at])]),
        family=family,
        against_best_member=_compare([each.losses for each in winners], baseline),
        best_members=members,
        ensemble=build_ensemble(best, joinable, sweep.loss_keys),
        points=points,
        trials=trial_rows(sweep, metrics),
    )


def trial_rows(sweep: StoredSweep, metrics: _Metrics) -> list[Row]:
    """A row for each trial that has started."""
    return [
        {
            "trial": trial.name,
            "point": trial.point,
            "seed": trial.seed,
            **{key: trial.settings.get(key) for key in (*sweep.keys, *ALWAYS_STORED)},
            "status": trial.status,
            "error": trial.error,
            "epochs": trial.epochs,
            "seconds": _seconds(trial),
            "workers": trial.workers,
            **flat_metrics(metrics.get(trial, {})),
        }
        for trial in sweep
        if trial.status != "waiting"
    ]


def _seconds(trial: Trial) -> float | None:
    """The median epoch's time, times the epochs: a process's first step also pays for imports."""
    clock = [line["seconds"] for line in read_history(trial.path, notes=[]) if "seconds" in line]
    epochs = [end - start for start, end in itertools.pairwise([0, *clock])]
    return float(statistics.median_low(epochs) * len(epochs)) if epochs else None


def _summarise(
    trials: list[Trial], metrics: _Metrics, against_control: Comparison | None
) -> PointResults:
    finished = [trial for trial in trials if trial.status == "finished"]
    statuses = {trial.status for trial in trials}
    incomplete = next((each for each in ("failed", "stopped") if each in statuses), "unfinished")
    # A mean never mixes trials that ran to the end with trials that were stopped.
    averaged = finished or [trial for trial in trials if trial in metrics]
    rows = [flat_metrics(metrics[trial]) for trial in averaged]
    work = [(_seconds(trial) or 0) * trial.workers for trial in averaged]
    names = rows[0] if rows else {}
    return PointResults(
        point=trials[0].point,
        settings=trials[0].settings,
        status="finished" if finished == trials else incomplete,
        seeds=len(averaged),
        worker_seconds=float(np.mean(work)) if work else None,
        figures={name: Estimate(**over_seeds([row[name] for row in rows])) for name in names},
        against_control=against_control,
    )


def _compare(ours: list[dict[str, np.ndarray]], theirs: list[dict[str, np.ndarray]]) -> Comparison:
    return {
        name: paired(*(np.stack([each[name] for each in side]) for side in (ours, theirs)))
        for name in ours[0]
    }


def _best_members(
    points: list[list[Trial]], split: str, loss_keys: list[str]
) -> tuple[list[Row], list[dict[str, np.ndarray]]]:
    """For each seed, these points' best member on validation, and its losses on `split`."""
    members, baseline = [], []
    for trials in zip(*points, strict=True):
        bests = []
        for trial in trials:
            predictions = read_split(trial.path, "validation", loss_keys)
            scores, weights = scan(predictions).scores, predictions.example_weights()
            losses = scores.decompose(scores.uniform, weights)[scores.loss].members
            bests.append((float(losses.min()), int(losses.argmin()), trial))
        _, index, trial = min(bests, key=lambda best: best[0])
        predictions = read_split(trial.path, split, loss_keys)
        scores, weights = scan(predictions).scores, predictions.example_weights()
        baseline.append({"loss": weighted(scores.example_losses(np.array([index])), weights)})
        task = scores.task
        if "error" in task.compared_losses:
            errors = task.member_outcome(scores.predictions[index], scores.labels)[task.error_loss]
            baseline[-1]["error"] = weighted(errors, weights)
        members.append({"trial": trial.name, "member": index})
    return members, baseline


def _sizes(by_split: dict[str, SplitMetrics]) -> dict[str, int]:
    return {split: len(each.losses["loss"]) for split, each in by_split.items()}


def _why_no_winner(sweep: StoredSweep, status: str) -> str:
    failed = next((trial for trial in sweep if trial.status == "failed"), None)
    if status == "failed" and failed is not None:
        return f"No point of this sweep finished. {failed.name} failed: {failed.error}"
    return "No point of this sweep has finished on all its seeds yet."
