"""From a sweep folder to its facts. Validation makes every choice; test only judges."""

from collections import defaultdict
from typing import Any

import numpy as np

from analysis.intervals import over_seeds, paired
from analysis.io.errors import InputError
from analysis.sweep.measures import Measured, flat_figures, measure_run, member_scores
from analysis.sweep.stored import (
    ALWAYS_STORED,
    DIVERSITY,
    FORMAT,
    StoredSweep,
    StoredTrial,
    best_point,
    control_of,
    trial_name,
)

Facts = dict[str, Any]
WITH_PREDICTIONS = ("finished", "stopped")


def gather(sweep: StoredSweep) -> Facts:
    measured = {t: measure_run(t.folder) for t in sweep.trials if t.status in WITH_PREDICTIONS}
    by_point: dict[int, list[StoredTrial]] = defaultdict(list)
    for trial in sweep.trials:
        by_point[trial.point].append(trial)
    # Only points that ran to the end on every seed compete.
    complete = {
        point: [measured[trial] for trial in trials]
        for point, trials in by_point.items()
        if [trial.status for trial in trials] == ["finished"] * len(sweep.seeds)
    }
    losses = {
        point: float(np.mean([run["validation"].figures["loss"] for run in runs]))
        for point, runs in complete.items()
    }
    winner = best_point(losses, sweep.points)
    if winner is None:
        raise InputError(_why_no_winner(sweep))
    sample = complete[winner][0]
    split = list(sample)[-1]
    _check_one_split(measured, sample)
    controls = [control_of(settings) for settings in sweep.points]

    def control_for(point: int) -> int | None:
        return next((at for at in complete if sweep.points[at] == controls[point]), None)

    points = []
    for point, trials in by_point.items():
        summary = _summarise(point, sweep, trials, measured, point in complete)
        control = control_for(point) if point in complete else None
        if control is not None and control != point:
            ours, theirs = ([run[split].losses for run in complete[at]] for at in (point, control))
            summary["against_control"] = _compare(ours, theirs)
        points.append(summary)
    family = [point for point in complete if controls[point] == controls[winner]]
    joint = {point: losses[point] for point in family if sweep.points[point][DIVERSITY] != 0}
    control = control_for(winner)
    lead = min(by_point[winner], key=lambda trial: measured[trial]["validation"].figures["loss"])
    pool = [by_point[point] for point in dict.fromkeys([winner, control]) if point is not None]
    return {
        "format": FORMAT,
        "name": sweep.name,
        "status": sweep.status,
        "loss": "cross_entropy" if "error" in sample[split].losses else "squared",
        "keys": sweep.keys,
        "seeds": sweep.seeds,
        "split": split,
        "examples": {name: len(each.losses["loss"]) for name, each in sample.items()},
        "grouped": sample[split].grouped,
        "winner": winner,
        "best_trial": trial_name(lead.point, lead.seed),
        "control": control,
        "best_joint": best_point(joint, sweep.points),
        "family": family,
        "against_best_member": _against_best_member(pool, complete[winner], split),
        "points": points,
        "trials": [trial_row(sweep, trial, measured.get(trial, {})) for trial in sweep.trials],
    }


def point_of(facts: Facts, number: int) -> Facts:
    return next(point for point in facts["points"] if point["point"] == number)


def trial_row(sweep: StoredSweep, trial: StoredTrial, measured: dict[str, Measured]) -> Facts:
    settings = sweep.points[trial.point]
    return {
        "trial": trial_name(trial.point, trial.seed),
        "point": trial.point,
        "seed": trial.seed,
        **{key: settings.get(key) for key in (*sweep.keys, *ALWAYS_STORED)},
        "status": trial.status,
        "error": trial.error,
        "epochs": trial.epochs,
        "seconds": trial.seconds,
        "workers": trial.workers,
        **flat_figures(measured),
    }


def _summarise(
    point: int,
    sweep: StoredSweep,
    trials: list[StoredTrial],
    measured: dict[StoredTrial, dict[str, Measured]],
    is_complete: bool,
) -> Facts:
    statuses = {trial.status for trial in trials}
    flaw = next((each for each in ("failed", "stopped") if each in statuses), "unfinished")
    # A mean never mixes trials that ran to the end with trials that were stopped.
    counted = [trial for trial in trials if trial.status == "finished"]
    counted = counted or [trial for trial in trials if trial in measured]
    rows = [flat_figures(measured[trial]) for trial in counted]
    work = [(trial.seconds or 0) * trial.workers for trial in counted]
    return {
        "point": point,
        "settings": sweep.points[point],
        "status": "finished" if is_complete else flaw,
        "seeds": len(counted),
        "worker_seconds": float(np.mean(work)) if work else None,
        "figures": {name: over_seeds([row[name] for row in rows]) for name in rows[0]}
        if rows
        else {},
        "against_control": None,
    }


def _compare(ours: list[dict[str, np.ndarray]], theirs: list[dict[str, np.ndarray]]) -> Facts:
    return {
        name: paired(
            *(np.stack([each[name] for each in side]) for side in (ours, theirs))
        ).to_dict()
        for name in ours[0]
    }


def _against_best_member(
    pool: list[list[StoredTrial]], winner: list[dict[str, Measured]], split: str
) -> Facts:
    """Per seed, the rival is the member of the winner or its control that validation prefers.

    Jointly trained members can be poor on their own, so they alone would be too easy to beat.
    """
    rivals, chosen = [], []
    for trials in zip(*pool, strict=True):
        bests = []
        for trial in trials:
            scores = member_scores(trial.folder, "validation")
            losses = scores.decompose(scores.uniform)[scores.loss].members
            bests.append((float(losses.min()), int(losses.argmin()), trial))
        _, index, trial = min(bests, key=lambda best: best[0])
        scores = member_scores(trial.folder, split)
        rivals.append({"loss": scores.example_losses(np.array([index]))})
        if scores.loss != "squared":
            rivals[-1]["error"] = scores.errors[index]
        chosen.append({"trial": trial_name(trial.point, trial.seed), "member": index})
    return _compare([run[split].losses for run in winner], rivals) | {"members": chosen}


def _check_one_split(
    measured: dict[StoredTrial, dict[str, Measured]], sample: dict[str, Measured]
) -> None:
    def sizes(run: dict[str, Measured]) -> dict[str, int]:
        return {split: len(each.losses["loss"]) for split, each in run.items()}

    for trial, run in measured.items():
        if sizes(run) != sizes(sample):
            raise InputError(
                f"The predictions of trial {trial.folder.name} are missing, or are not on the "
                "same examples as the others'."
            )


def _why_no_winner(sweep: StoredSweep) -> str:
    failed = next((trial for trial in sweep.trials if trial.status == "failed"), None)
    if sweep.status == "failed" and failed is not None:
        return f"No point of this sweep finished. {failed.folder.name} failed: {failed.error}"
    return "No point of this sweep has finished on all its seeds yet."
