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
from analysis.sweep.ensemble import TrialEnsemble, build_ensemble
from analysis.sweep.metrics import SplitMetrics, flat_metrics, member_scores, run_metrics
from analysis.sweep.stored import (
    ALWAYS_STORED,
    FORMAT,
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
    """`family` lists the complete points that share the winner's control."""

    name: str
    status: str
    loss: str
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

    def point(self, number: int) -> PointResults:
        return next(point for point in self.points if point.point == number)

    def to_dict(self) -> dict[str, Any]:
        values = {"format": FORMAT, **asdict(self)}
        values["against_best_member"]["members"] = values.pop("best_members")
        return values


def compute_results(sweep: StoredSweep, name: str, status: str) -> SweepResults:
    metrics = {t: run_metrics(t.path) for t in sweep if t.is_trained}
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
    members, baseline = _best_members(candidates, split)
    best, others = sweep.best_trial(winner), sweep.other_preprocessing
    joinable = {t: each for t, each in metrics.items() if t is best or t.name not in others}
    return SweepResults(
        name=name,
        status=status,
        loss=sample[split].loss,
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
        against_best_member=_compare(losses(winner), baseline),
        best_members=members,
        ensemble=build_ensemble(best, joinable),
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
    points: list[list[Trial]], split: str
) -> tuple[list[Row], list[dict[str, np.ndarray]]]:
    """For each seed, these points' best member on validation, and its losses on `split`."""
    members, baseline = [], []
    for trials in zip(*points, strict=True):
        bests = []
        for trial in trials:
            scores = member_scores(trial.path, "validation")
            losses = scores.decompose(scores.uniform)[scores.loss].members
            bests.append((float(losses.min()), int(losses.argmin()), trial))
        _, index, trial = min(bests, key=lambda best: best[0])
        scores = member_scores(trial.path, split)
        baseline.append({"loss": scores.example_losses(np.array([index]))})
        if not scores.is_regression:
            baseline[-1]["error"] = scores.errors[index]
        members.append({"trial": trial.name, "member": index})
    return members, baseline


def _sizes(by_split: dict[str, SplitMetrics]) -> dict[str, int]:
    return {split: len(each.losses["loss"]) for split, each in by_split.items()}


def _why_no_winner(sweep: StoredSweep, status: str) -> str:
    failed = next((trial for trial in sweep if trial.status == "failed"), None)
    if status == "failed" and failed is not None:
        return f"No point of this sweep finished. {failed.name} failed: {failed.error}"
    return "No point of this sweep has finished on all its seeds yet."
