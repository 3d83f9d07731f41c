"""Works out what the user pointed at, and opens it."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from analysis.explanation.result import Explanation
from analysis.io.columns import Columns, columns_file, read_columns
from analysis.io.errors import InputError
from analysis.io.run_folder import (
    BASELINES_FILE,
    CONFIG_FILE,
    RUN_FILE,
    predictions_file,
    read_history,
    read_record,
)
from analysis.predictions import SPLITS, Predictions
from analysis.provenance import INDEPENDENT_ROWS
from analysis.saved_options import read_saved_options
from analysis.scores import scan
from analysis.sources.arrays import INPUT_KINDS, from_arrays, from_mapping, read_npz
from analysis.sources.equal_outputs import find_repeats
from analysis.sources.member_files import files_in, read_labels, read_member_files
from analysis.sources.overlap import check_overlap
from analysis.storage import read_predictions


@dataclass(frozen=True, eq=False)
class Source:
    """The predictions to analyse, and whatever came with them.

    Attributes:
        validation: Examples to fit decisions on; given only beside test predictions.
        baselines: Simple models' predictions on the same examples, as one member each.
        folds: With over 1, the members are so many groups, and a run's validation predictions
            are those of one group: for each row, the one that held it out.
        history: The lines of a run's history.jsonl.
        run: A run's run.json, and under "config" the text of its config.yaml.
        notes: Warnings from reading.
        columns: The examples' values in the model's input columns, and in `other_columns`.
        runs: For a union of runs, the positions of each one's members.
        explanation: What training found about a table's columns.
    """

    name: str
    predictions: Predictions
    validation: Predictions | None = None
    train: Predictions | None = None
    baselines: Predictions | None = None
    folds: int = 1
    history: list[dict[str, Any]] = field(default_factory=list)
    run: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    runs: dict[str, list[int]] = field(default_factory=dict)
    explanation: Explanation | None = None
    columns: Columns | None = None
    other_columns: Columns | None = None


def is_run_folder(path: Path) -> bool:
    return (path / RUN_FILE).is_file() or bool(stored_splits(path))


def stored_splits(folder: Path) -> list[str]:
    return [split for split in SPLITS if predictions_file(folder, split).is_file()]


def open_source(
    source: Any, split: str, labels: Any = None, kind: str | None = None, validation: Any = None
) -> Source:
    if split not in SPLITS:
        raise InputError(f"--split is {split!r}, but must be one of {', '.join(SPLITS)}.")
    opened = source if isinstance(source, Source) else _open(source, split, labels, kind)
    if opened is not source and "fingerprint" not in opened.run:  # Training did not draw the split.
        assumed = opened.predictions.provenance.assuming(INDEPENDENT_ROWS)
        opened = replace(opened, predictions=replace(opened.predictions, provenance=assumed))
    if opened.predictions.split == "test" and split != "test":
        # The user may declare examples less untouched than their file says, but never more.
        opened = replace(opened, predictions=replace(opened.predictions, split=split))  # type: ignore[arg-type]
    if validation is None:
        return opened
    if opened.predictions.split == "train":
        raise InputError("--validation needs held-out predictions to evaluate on, not train.")
    fit = _open(validation, "validation", None, kind)
    if opened.folds > 1:
        raise InputError("A run with folds has its out-of-fold predictions: drop --validation.")
    _check_companion(fit.predictions, opened.predictions, "validation")
    notes = opened.notes + fit.notes + check_overlap(fit.predictions, opened.predictions)
    return replace(opened, validation=fit.predictions, notes=notes)


def _open(source: Any, split: str, labels: Any, kind: str | None) -> Source:
    labels = _path(labels) if isinstance(labels, str | os.PathLike) else labels
    if isinstance(source, Predictions):
        return Source("predictions", source)
    if isinstance(source, Mapping):
        return Source("predictions", _from_named_arrays(source, labels, kind))
    items = list(source) if isinstance(source, list | tuple) else [source]
    if not items or not all(isinstance(item, str | os.PathLike) for item in items):
        if labels is None:
            raise InputError("An array of predictions needs labels=... beside it.")
        labels = read_labels(labels, source) if isinstance(labels, Path) else labels
        return Source("predictions", from_arrays(source, labels, kind))

    paths = [_path(item) for item in items]
    first, suffix = paths[0], paths[0].suffix.lower()
    if len(paths) == 1 and (is_run_folder(first) or suffix in (".parquet", ".pq")):
        if labels is not None or kind is not None:
            raise InputError(f"{first} has its own labels and kind: drop --labels and --kind.")
        return (
            open_run(first, split)
            if first.is_dir()
            else Source(first.name, read_predictions(first))
        )
    if len(paths) == 1 and suffix == ".npz":
        return Source(first.name, _from_named_arrays(read_npz(first), labels, kind))
    name = first.name if len(paths) == 1 else f"{first.name} and {len(paths) - 1} more"
    if len(paths) == 1 and first.is_dir():
        paths, name = files_in(first), first.resolve().name
        if not paths:
            raise InputError(f"{first} is not a run folder, and holds no CSV or .npy files.")
    predictions, notes = read_member_files(paths, labels, kind)
    return Source(name, predictions, notes=notes)


def _path(location: str | os.PathLike) -> Path:
    path = Path(os.path.expanduser(os.fsdecode(location)))
    if not os.path.exists(path):
        raise InputError(f"There is no file or folder {path}.")
    return path


def _from_named_arrays(arrays: Mapping[str, Any], labels: Any, kind: str | None) -> Predictions:
    """`labels` and `kind`, where given, overrule what the arrays are called."""
    arrays = dict(arrays)
    present = [name for name in INPUT_KINDS if name in arrays]
    if len(present) == 1 and isinstance(labels, Path):
        labels = read_labels(labels, arrays[present[0]])
    if labels is not None:
        arrays["labels"] = labels
    return from_mapping(arrays, kind)


def open_run(folder: Path, split: str) -> Source:
    present = stored_splits(folder)
    if split not in present:
        remedy = f"Use --split {present[-1]}." if present else "Has it finished training?"
        raise InputError(f"This run has no {split} predictions. {remedy}")
    splits: dict[str, Predictions] = {}
    for name in present:
        if name in (split, "train") or split == "test":
            found = read_predictions(predictions_file(folder, name))
            if found.split != name:
                raise InputError(f"predictions/{name}.parquet holds the {found.split} split.")
            splits[name] = found
    for name, other in splits.items():
        _check_companion(other, splits[split], name)
    notes: list[str] = []
    run = read_record(folder, notes)
    saved = read_saved_options(folder)
    if saved is not None:  # Until then, run.json has those of the run that it started from.
        run["options"] = saved
    config = folder / CONFIG_FILE
    run["config"] = config.read_text("utf-8-sig", "replace") if config.is_file() else ""
    # Only training writes a fingerprint. Other models, such as trees, often give equal outputs.
    if split == "test" and splits[split].provenance.input_ids is None and "fingerprint" in run:
        matched = find_repeats(splits, run.get("warnings"))
        splits[split] = replace(splits[split], provenance=matched)
    if split == "test" and "fingerprint" in run and (reason := _kept_rare_classes(splits)):
        unlike = replace(splits[split].provenance, not_held_out=reason)
        splits[split] = replace(splits[split], provenance=unlike)
    folds = run["folds"] if type(run.get("folds")) is int else 1
    if folds < 1 or splits[split].size % folds:
        raise InputError(f"{RUN_FILE} counts {folds} folds for {splits[split].size} members.")
    if folds > 1 and "validation" in splits:  # The file repeats one fold's members.
        splits["validation"] = splits["validation"].first_members(splits[split].size // folds)
    return Source(
        name=str(run.get("name") or folder.resolve().name),
        predictions=splits[split],
        validation=splits.get("validation") if split == "test" else None,
        train=splits.get("train"),
        baselines=_open_baselines(folder, splits[split], notes) if split == "test" else None,
        folds=folds,
        history=read_history(folder, notes),
        run=run,
        notes=notes,
        explanation=Explanation.read(folder, notes),
        columns=_open_columns(folder, split, splits[split], notes),
        other_columns=_open_columns(folder, f"{split}_other", splits[split], notes),
    )


def _kept_rare_classes(splits: Mapping[str, Predictions]) -> str | None:
    """Why the test rows are unlike new ones, if the split kept every class's last row from them.

    Released versions split so. The share of rows that are alone in their class estimates that of
    new rows with an unknown class (Good 1953).
    """
    test, train = splits["test"], splits.get("train")
    provenance = test.provenance
    if train is None or not test.task_class.has_classes:
        return None
    if provenance.why_not_a_sample("test"):
        return None
    # With folds, validation repeats the training rows.
    parts = [
        each
        for each in splits.values()
        if each is train or not np.array_equal(each.rows, train.rows)
    ]
    counts = np.sum([np.bincount(each.labels, minlength=len(test.names)) for each in parts], 0)
    alone = np.count_nonzero(counts == 1)
    if np.any(counts[test.labels] == 1):
        return None
    share = alone / np.sum(counts)
    # A fair split would have tested several of those, and a test file of its own may have none.
    if share * test.examples < 5 or share < 0.01 or np.isin(test.rows, train.rows).any():
        return None
    return (
        f"{alone:,} classes have one example each, and the split kept them all from test, so the "
        "test rows are easier than new ones. Train again."
    )


def _open_columns(folder: Path, name: str, rows: Predictions, notes: list[str]) -> Columns | None:
    try:
        columns = read_columns(folder, name)
        if columns is not None and columns.rows != rows.examples:
            raise InputError(
                f"{columns_file(folder, name)} is not about the {rows.split} examples."
            )
    except InputError as error:
        notes.append(f"The segments are left out. {error}")
        return None
    return columns if columns is not None and columns.columns else None


def _open_baselines(folder: Path, test: Predictions, notes: list[str]) -> Predictions | None:
    """The analysis stands without them, so a faulty file costs a note and no more."""
    if not (file := folder / BASELINES_FILE).is_file():
        return None
    try:
        baselines = read_predictions(file)
        same = np.array_equal(baselines.rows, test.rows) and baselines.names == test.names
        if not (same and np.array_equal(baselines.labels, test.labels)):
            raise InputError(f"{file} is not about the test examples.")
        scan(baselines)
    except InputError as error:
        notes.append(f"The baselines are left out. {error}")
        return None
    return baselines


def _check_companion(other: Predictions, main: Predictions, split: str) -> None:
    def outline(each: Predictions) -> str:
        return each.task_class.outline(each.size, each.names)

    if outline(other) != outline(main):
        raise InputError(
            f"The {split} predictions have {outline(other)}, but the others {outline(main)}."
        )
    # Nothing that is fitted on over two classes depends on their order.
    needs_order = main.is_binary or not main.task_class.has_classes
    names, wanted = list(map(str, other.names)), list(map(str, main.names))
    if needs_order and names != wanted and sorted(names) == sorted(wanted):
        nouns = main.task_class.nouns
        raise InputError(f"The {split} predictions list the {nouns} in another order.")
    if other.members != main.members and sorted(other.members) == sorted(main.members):
        raise InputError(f"The {split} predictions list the members in another order.")
