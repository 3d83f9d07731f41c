"""Fits simple models to a table, so that the analysis can compare the ensemble with them."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from analysis.io.run_folder import BASELINES_FILE, predictions_file
from analysis.origins import Origin
from analysis.report.task_tables import baseline_name
from analysis.scores import scan
from analysis.storage import PredictionWriter, read_predictions
from members.data.loading import Data
from members.ensemble import member_outputs
from members.task import make_task
from members.trees.boosters import column_fraction
from members.trees.category_means import with_category_means
from members.trees.columns import TreeColumns
from members.trees.examples import TreeData, rows_that_fit, sample_rows
from members.trees.member import TreeJob, TreeMember

# In rows * inputs * outputs. Either takes about a minute of one core; beyond, rows are sampled.
_LINEAR_WORK, _BOOSTING_WORK = 500_000_000, 100_000_000
_SECONDS_OF_THAT_WORK = 60
_MEMORY = 400_000_000
_FEWEST_ROWS = 100
_BLOCK_VALUES = 1 << 22


@dataclass(frozen=True)
class _Baseline:
    origin: Origin
    outputs: Callable[[np.ndarray], np.ndarray]
    """[n, C] log-probabilities or [n, D] values, for positions in the test split."""


def write_baselines(data: Data, folder: Path, seconds: float | None = None) -> list[str]:
    """Stores their predictions on the test split, if there is one. Returns notes for the user.

    They take about `seconds` at most.
    """
    test = data.splits["test"]
    if not (data.is_table and len(test)):
        return []
    each = None if seconds is None else seconds / 2
    found = {
        "constant": _constant(data),
        "linear": _linear(data, each),
        "boosting": _lightgbm_member(data, folder) or _boosting(data, each),
    }
    baselines = {name: baseline for name, baseline in found.items() if baseline is not None}
    with PredictionWriter(
        folder / BASELINES_FILE,
        kind=make_task(data.info).kind,
        members=list(baselines),
        names=data.info.names,
        split="test",
        origins=[baseline.origin for baseline in baselines.values()],
    ) as writer:
        step = max(1, _BLOCK_VALUES // max(data.info.input_shape[0], data.info.outputs))
        for start in range(0, len(test), step):
            rows = np.arange(start, min(start + step, len(test)))
            outputs = np.stack([baseline.outputs(rows) for baseline in baselines.values()])
            writer.write(test.rows[rows], test.targets[rows], outputs)
    missing = [baseline_name(name) for name in found if name not in baselines]
    if missing:
        return [f"The baselines lack {' and '.join(missing)}: too few rows fit, or one class."]
    return []


def _constant(data: Data) -> _Baseline:
    train = data.splits["train"]
    weights = None if train.weights is None else train.weights / train.weights.mean()
    output = make_task(data.info).constant(train.targets, weights)
    return _Baseline(Origin("constant"), lambda rows: np.tile(output, (len(rows), 1)))


def _sample(data: Data, most: float) -> np.ndarray | None:
    """At most so many training rows, or None if nothing could be learnt from those."""
    train = data.splits["train"]
    rows = sample_rows(len(train), int(most))
    if len(rows) < min(_FEWEST_ROWS, len(train)):
        return None
    counted = rows if train.weights is None else rows[train.weights[rows] > 0]
    needed = 2 if make_task(data.info).has_probabilities else 1
    return rows if len(np.unique(train.targets[counted])) >= needed else None


def _share_of_work(seconds: float | None) -> float:
    return 1 if seconds is None else min(1, seconds / _SECONDS_OF_THAT_WORK)


def _linear(data: Data, seconds: float | None) -> _Baseline | None:
    info, train, test = data.info, data.splits["train"], data.splits["test"]
    inputs = info.input_shape[0]
    work = _LINEAR_WORK * _share_of_work(seconds)
    rows = _sample(data, min(work / (inputs * info.outputs), _MEMORY / (8 * inputs)))
    if rows is None:
        return None
    x, y = np.asarray(train.inputs(rows)), train.targets[rows]
    weights = None if train.weights is None else train.weights[rows] / train.weights[rows].mean()
    with warnings.catch_warnings(action="ignore"):  # Of a slow fit, or a rare class.
        outputs = make_task(info).fit_linear(x, y, weights)
    origin = Origin.trained_on("linear", len(rows), len(train))
    return _Baseline(origin, lambda some: outputs(np.asarray(test.inputs(some))))


def _boosting(data: Data, seconds: float | None) -> _Baseline | None:
    """LightGBM, stopped early on validation as the members are."""
    task, train, test = make_task(data.info), data.splits["train"], data.splits["test"]
    columns = TreeColumns.of(data.preprocessor.encoder).width
    work_per_row = max(10, columns * column_fraction(columns)) * data.info.outputs
    work = _BOOSTING_WORK * _share_of_work(seconds)
    rows = _sample(data, min(work / work_per_row, rows_that_fit(data, _MEMORY)))
    if rows is None:
        return None
    examples, widen = with_category_means(TreeData.of(data, task, len(rows)))
    job = TreeJob("lightgbm", seed=0, quick=True, seconds=seconds)
    timed_out = False
    if data.folds is not None:  # One fold finds the number of rounds, for all the rows.
        job = replace(job, seconds=None if seconds is None else seconds / 2)
        first = TreeMember.fit(examples, replace(job, fold=0))
        job, timed_out = replace(job, rounds=first.rounds), first.timed_out
    member = TreeMember.fit(examples, job)
    origin = Origin.trained_on("lightgbm", len(rows), len(train), timed_out or member.timed_out)

    def outputs(some: np.ndarray) -> np.ndarray:
        features = torch.from_numpy(widen(np.asarray(test.inputs(some))))
        return member_outputs([member], features, task)[0]

    return _Baseline(origin, outputs)


def _lightgbm_member(data: Data, folder: Path) -> _Baseline | None:
    """The ensemble's own LightGBM that is best on validation, as it is trained with more care."""
    if not predictions_file(folder, "test").is_file():  # Under a time limit, baselines come first.
        return None
    stored = read_predictions(predictions_file(folder, "test"))
    places = [at for at, origin in enumerate(stored.origins or ()) if origin.kind == "lightgbm"]
    if not places or data.folds is not None:
        return None
    scores = scan(read_predictions(predictions_file(folder, "validation"))).scores
    losses = scores.decompose(scores.uniform)[scores.loss].members
    place = min(places, key=lambda at: losses[at])
    blocks = [block[place, :, : data.info.outputs].copy() for block in stored.blocks()]
    outputs = np.concatenate(blocks)
    return _Baseline(stored.origin(place), lambda rows: outputs[rows])
