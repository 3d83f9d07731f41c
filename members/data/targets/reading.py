"""Reads the targets of a new run, or for a model that is already trained."""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from analysis.io.diagnostics import Diagnostics
from analysis.io.errors import InputError
from analysis.io.table import Table
from analysis.io.text import counted, listed
from members.data.base import DataInfo
from members.data.raw_split import RawSplit
from members.data.settings import DataSettings
from members.data.targets.amounts import Amounts
from members.data.targets.base import Targets, TargetType
from members.data.targets.classes import Classes
from members.data.targets.inference import infer_task
from members.data.targets.labels import Labels
from members.specs import TARGET_FORMS, TaskName

TARGET_TYPES: dict[TaskName, TargetType] = {
    each.task: each for each in (Classes(), Amounts(), Labels())
}


def read_targets(
    raw_splits: dict[str, RawSplit],
    settings: DataSettings,
    diagnostics: Diagnostics,
    released: bool = False,
) -> Targets:
    """With `released`, the task is inferred as preprocessing format 2 did."""
    if settings.tag_separator is not None and settings.task != Labels.task:
        raise InputError("data.tag_separator needs data.task=multilabel.")
    raw_splits = _with_shared_classes(raw_splits)
    task = settings.task or infer_task(raw_splits["train"], diagnostics, released)
    if len({len(raw.targets.columns) for raw in raw_splits.values()}) > 1:
        raise InputError("The splits differ in their number of targets.")
    return TARGET_TYPES[task].read(raw_splits, settings, diagnostics)


def names_in(table: Table, settings: DataSettings) -> tuple[np.ndarray, pa.Array] | None:
    """As in TargetType. Targets of a task that is yet to be inferred may be classes."""
    return TARGET_TYPES[settings.task or Classes.task].names_in(table, settings)


def match_targets(
    raw: RawSplit, info: DataInfo, settings: DataSettings, diagnostics: Diagnostics
) -> tuple[np.ndarray, np.ndarray, int]:
    """The rows that a trained model can be scored on, their targets, and how many other rows have
    a label that is none of its classes."""
    target_type, source = TARGET_TYPES[info.task], raw.targets.source
    values, unknown = target_type.match(raw, info, settings, diagnostics)
    known = target_type.known(values)
    missing = ~known & ~unknown
    if missing.all():
        raise InputError(f"Every target in {source} is missing.")
    if missing.any():
        diagnostics.warn(f"{source}: left out {counted(missing.sum(), 'row')} without a target.")
    rows = np.flatnonzero(known)
    return rows, values[rows], int((unknown & ~known).sum())


def known_targets(raw: dict[str, RawSplit], info: DataInfo, settings: DataSettings) -> Targets:
    """With the classes, in their order, of the model that is to go on training."""
    target_type, values = TARGET_TYPES[info.task], {}
    what = "class" if TARGET_FORMS[info.task].has_classes else "tag"
    for name, split in raw.items():
        source = split.targets.source
        values[name], unknown = target_type.match(split, info, settings, Diagnostics())
        if unknown.any():
            raise InputError(
                f"{source} has {counted(unknown.sum(), 'row')} of a {what} that the earlier "
                f"run lacks; it has {listed(info.names, 10)}. Train without --from."
            )
        if not target_type.known(values[name]).any():
            raise InputError(f"Every target in {source} is missing.")
    return Targets(target_type, info.names, values)


def _with_shared_classes(raw_splits: dict[str, RawSplit]) -> dict[str, RawSplit]:
    """Where only some splits name their class numbers, the others' numbers mean the same."""
    named = [raw.classes for raw in raw_splits.values() if raw.classes]
    if not named:
        return raw_splits
    return {key: replace(raw, classes=raw.classes or named[0]) for key, raw in raw_splits.items()}
