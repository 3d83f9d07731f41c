"""A run's tree members: fitted before its networks, and joined with them afterwards."""

import json
import shutil
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from analysis.io.atomic import atomic_write
from analysis.io.memory import machine_memory
from analysis.io.progress import progress
from analysis.io.run_folder import CHECKPOINTS_DIR, MODEL_DIR, predictions_file
from analysis.origins import IMPORTED, Origin
from analysis.posthoc.fitting import fit_weights
from analysis.predictions import MIN_FIT_EXAMPLES
from analysis.scores import scan
from analysis.sources.source import stored_splits
from analysis.sources.union import join_members, member_order
from analysis.storage import PredictionWriter, read_predictions, write_predictions
from members.data.base import SPLITS
from members.data.loading import Data
from members.data.store import memory_for
from members.ensemble import add_members, member_outputs
from members.seeds import derive_seed
from members.specs import TREE_LIBRARIES
from members.trees.boosters import LIBRARIES
from members.trees.examples import TreeData, rows_that_fit
from members.trees.member import TreeJob, TreeMember
from orchestrator.config.schema import Config
from orchestrator.errors import ConfigError
from orchestrator.progress import Reporter
from orchestrator.training.spec import TrainingSpec

FitJobs = Callable[[TreeData, list[TreeJob], float | None], Iterable[TreeMember]]
"""Fits the members in the jobs' order, within so many seconds for all of them."""

_RECORD = "trees.json"
_BLOCK_VALUES = 1 << 22
# Bytes that trees may take even where data.memory_gb is 0, which only means from disk.
_LEAST_MEMORY = 100_000
# Predicting on every split takes most of the rest.
_TIME_FOR_FITTING = 0.65
# No member's weight is 0, so that any group of them can predict alone.
_LEAST_WEIGHT = 1e-9
# Rows of one period share its chance events, so they count as at most so many independent ones.
_WORTH_OF_ONE_PERIOD = 500


@dataclass(frozen=True)
class FittedTrees:
    """One member, whose files await the networks. `rounds` has a number for each booster."""

    entry: dict[str, Any]
    origin: Origin
    rounds: list[int]


def check_trees(config: Config, data: Data) -> None:
    wanted = config.ensemble.trees
    if not wanted:
        return
    if not data.is_table:
        raise ConfigError("ensemble.trees needs a table, or an array of flat examples.")
    if len(data.splits["validation"]) < MIN_FIT_EXAMPLES:
        raise ConfigError(
            f"The weight of ensemble.trees is fitted on at least {MIN_FIT_EXAMPLES} validation "
            "examples. Raise data.validation, or set ensemble.folds or ensemble.trees=[]."
        )
    if "loss" in config.objective.own_functions():
        raise ConfigError("ensemble.trees cannot train on your own objective.loss. Drop either.")
    if data.imported and config.objective.loss == "gaussian":
        raise ConfigError("A file in ensemble.trees has no variance for objective.loss=gaussian.")
    for library in set(wanted) & set(LIBRARIES):
        LIBRARIES[library].require()


def fit_here(data: TreeData, jobs: list[TreeJob], seconds: float | None) -> Iterator[TreeMember]:
    began = time.monotonic()
    for done, job in enumerate(jobs):
        share = None
        if seconds is not None:
            share = (began + seconds - time.monotonic()) / (len(jobs) - done)
        yield TreeMember.fit(data, replace(job, seconds=share))


def fit_trees(
    spec: TrainingSpec,
    config: Config,
    data: Data,
    folder: Path,
    reporter: Reporter,
    fit_jobs: FitJobs = fit_here,
    seconds: float | None = None,
    rounds: Sequence[list[int]] | None = None,
) -> list[FittedTrees]:
    """Each fold's tree members, which a resumed run finds again with their predictions.

    Args:
        seconds: For all of it.
        rounds: Those of an earlier fit's members, to refit. No predictions are then stored.
    """
    waiting = _waiting(folder)
    if not config.ensemble.trees:
        return []
    earlier = _from_an_earlier_attempt(waiting, data, predicted=rounds is None)
    if earlier is not None:
        return earlier
    places = [
        (fold, place)
        for fold in range(config.ensemble.fold_count)
        for place in range(len(config.ensemble.trees))
    ]
    jobs = _jobs(config, places, rounds)
    members: dict[int, TreeMember] = {}
    available = len(data.splits["train"])
    rows = min(available, rows_that_fit(data, _memory(config, data)))
    if jobs:
        examples = TreeData.of(data, spec.task, rows, spec.class_weights)
        budget = None if seconds is None else _TIME_FOR_FITTING * seconds
        with progress("Boosting trees", len(jobs), "members") as advance:
            fitted = fit_jobs(examples, list(jobs.values()), budget)
            for index, member in zip(jobs, fitted, strict=True):
                members[index] = member
                advance(1)
        del examples
    found = []
    for index, (_, place) in enumerate(places):
        number = len(spec.members) + index
        if index in members:
            member = members[index]
            entry = {"name": f"{member.library}-{number}"} | member.save(waiting)
            origin = Origin.trained_on(member.library, rows, available, member.timed_out)
            found.append(FittedTrees(entry, origin, member.rounds))
            if origin.handicap:
                reporter.note(f"{entry['name']} {origin.handicap}.")
        else:
            file = data.imported[_place_among_files(config, place)].member
            entry = {"name": f"{Path(file.file).stem}-{number}"} | file.save(waiting)
            found.append(FittedTrees(entry, Origin(IMPORTED, file=file.file), []))
    if rounds is None:
        _write_predictions(spec, config, data, members, found, waiting)
    atomic_write(waiting / _RECORD, json.dumps([asdict(each) for each in found]).encode())
    return found


def join_trees(
    trees: list[FittedTrees], folds: int, folder: Path, weights: Sequence[float] | None = None
) -> None:
    """Adds the trees to the networks' model and predictions, with weights from validation.

    Given all members' `weights`, as for a refit, it changes only the model.
    """
    if not trees:
        return
    waiting = _waiting(folder)
    if weights is None:
        weights = _join_predictions(trees, folds, folder)
    order = member_order([len(weights) - len(trees), len(trees)], folds)
    add_members(folder / MODEL_DIR, [each.entry for each in trees], waiting, order, weights)
    shutil.rmtree(waiting)


def _waiting(folder: Path) -> Path:
    return folder / CHECKPOINTS_DIR / "trees"


def _from_an_earlier_attempt(
    waiting: Path, data: Data, predicted: bool
) -> list[FittedTrees] | None:
    """None unless every file is there, as an upload that was cut off leaves only some."""
    if not (waiting / _RECORD).is_file():
        return None
    stored = json.loads((waiting / _RECORD).read_bytes())
    trees = [FittedTrees(**each | {"origin": Origin(**each["origin"])}) for each in stored]
    files = [waiting / name for each in trees for name in each.entry["files"]]
    if predicted:
        files += [predictions_file(waiting, name) for name in SPLITS if len(data.splits[name])]
    return trees if all(file.is_file() for file in files) else None


def _memory(config: Config, data: Data) -> float:
    """A table that is in memory has room for its trees, whatever data.memory_gb says."""
    if data.splits["train"].is_on_disk:
        return max(memory_for(config.data), _LEAST_MEMORY)
    return machine_memory() / 2


def _jobs(
    config: Config, places: list[tuple[int, int]], rounds: Sequence[list[int]] | None
) -> dict[int, TreeJob]:
    """By position among `places`, for all but the user's files."""
    wanted, jobs = config.ensemble.trees, {}
    for index, (fold, place) in enumerate(places):
        if wanted[place] in TREE_LIBRARIES:
            variant = wanted[:place].count(wanted[place])
            jobs[index] = TreeJob(
                wanted[place],
                seed=derive_seed(config.seed, "trees", index),
                fold=fold,
                variant=variant,
                # The last level may not last. With a member of each kind, validation decides.
                ignores_trend=variant == 0 and wanted.count(wanted[place]) > 1,
                rounds=None if rounds is None else rounds[index],
            )
    return jobs


def _place_among_files(config: Config, place: int) -> int:
    return sum(each not in TREE_LIBRARIES for each in config.ensemble.trees[:place])


def _write_predictions(
    spec: TrainingSpec,
    config: Config,
    data: Data,
    members: dict[int, TreeMember],
    trees: list[FittedTrees],
    waiting: Path,
) -> None:
    per_fold, task = len(config.ensemble.trees), spec.task
    step = max(1, _BLOCK_VALUES // max(data.info.input_shape[0], len(trees) * task.width))

    def outputs_of(index: int, split: str, rows: np.ndarray) -> np.ndarray:
        if index in members:
            return member_outputs([members[index]], data.splits[split].inputs(rows), task)[0]
        return data.imported[_place_among_files(config, index % per_fold)].outputs[split][rows]

    def out_of_fold(rows: np.ndarray, folds: np.ndarray) -> np.ndarray:
        """As for the networks: each row has its own fold's members, once for every fold."""
        own = np.empty((per_fold, len(rows), task.width))
        for index in range(len(trees)):
            held_out = folds == index // per_fold
            if held_out.any():
                own[index % per_fold, held_out] = outputs_of(index, "validation", rows[held_out])
        return np.tile(own, (len(trees) // per_fold, 1, 1))

    for name in SPLITS:
        split = data.splits[name]
        with PredictionWriter(
            predictions_file(waiting, name),
            kind=task.kind,
            members=[each.entry["name"] for each in trees],
            names=data.info.names,
            split=name,
            origins=[each.origin for each in trees],
        ) as writer:
            stored = range(0, len(split), spec.stored_every(name))
            for start in range(0, len(stored), step):
                rows = np.array(stored[start : start + step])
                if name == "validation" and data.folds is not None:
                    outputs = out_of_fold(rows, data.folds[rows])
                else:
                    outputs = np.stack([outputs_of(each, name, rows) for each in range(len(trees))])
                writer.write(split.rows[rows], split.targets[rows], outputs)


def _join_predictions(trees: list[FittedTrees], folds: int, folder: Path) -> list[float]:
    """Returns each member's weight. They average 1."""
    joined = {}
    for split in stored_splits(folder):
        networks = read_predictions(predictions_file(folder, split))
        others = read_predictions(predictions_file(_waiting(folder), split))
        both = join_members({"networks": networks, "trees": others}, folds)
        joined[split] = replace(
            networks,
            members=[name.partition("/")[2] for name in both.members],
            blocks=both.blocks,
            origins=both.origins,
            weight_norms=None,
        )
    validation = joined["validation"].first_members(joined["validation"].size // folds)
    worth = _WORTH_OF_ONE_PERIOD if validation.ordered else None
    fitted = fit_weights(scan(validation).scores, 0.05, validation.example_weights(), worth)
    weights = np.tile(fitted.clip(_LEAST_WEIGHT) * len(fitted), folds).tolist()
    for split, each in joined.items():
        origins = [replace(each.origin(at), weight=weight) for at, weight in enumerate(weights)]
        write_predictions(predictions_file(folder, split), replace(each, origins=origins))
    return weights
