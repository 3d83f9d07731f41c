"""The targets of regression."""

from dataclasses import replace

import numpy as np

from analysis.io.diagnostics import Diagnostics
from analysis.io.errors import InputError
from analysis.io.text import listed
from members.data.base import DataInfo
from members.data.raw_split import RawSplit
from members.data.settings import DataSettings
from members.data.tabular.numbers import check_units, finite_numbers, unit_of
from members.data.targets.base import MAX_CLASSES, ChunkReader, Targets, TargetType, require_columns


class Amounts(TargetType):
    """[N, D] float64, with NaN for a missing value."""

    task = "regression"

    def read(
        self, raw_splits: dict[str, RawSplit], settings: DataSettings, diagnostics: Diagnostics
    ) -> Targets:
        first = raw_splits["train"].targets
        names = list(first.columns)
        diagnostics.note(f"Regression of {listed(names)} (data.task).")
        units = [unit_of(first, name) for name in names]
        values = {key: _amounts(raw, units, diagnostics) for key, raw in raw_splits.items()}
        train = values["train"]
        are_flags = len(names) > 1 and np.all((train == 0) | (train == 1) | np.isnan(train))
        if are_flags and np.all(train.sum(axis=1) == 1):
            diagnostics.warn(
                "The targets look one-hot. To classify, give one column of labels; or set "
                "data.task to multilabel if a row may have several."
            )
        elif are_flags and settings.task is None:
            diagnostics.warn(
                "Every target is 0 or 1, but they are predicted as amounts. For a probability of "
                "each label, set data.task to multilabel."
            )
        return Targets(self, names, values)

    def match(
        self, raw: RawSplit, info: DataInfo, settings: DataSettings, diagnostics: Diagnostics
    ) -> tuple[np.ndarray, np.ndarray]:
        table = raw.targets
        require_columns(table, info.outputs)
        values = _amounts(raw, [unit_of(table, name) for name in table.columns], diagnostics)
        return values, np.zeros(len(values), bool)

    def known(self, values: np.ndarray) -> np.ndarray:
        return ~np.isnan(values).any(axis=1)

    def chunk_reader(
        self,
        samples: dict[str, RawSplit],
        origin: str,
        targets: Targets,
        settings: DataSettings,
        diagnostics: Diagnostics,
    ) -> ChunkReader:
        train = samples["train"]
        units = [unit_of(train.targets, name) for name in train.targets.columns]

        def read(raw: RawSplit) -> np.ndarray:
            return _amounts(replace(raw, classes=raw.classes or train.classes), units, diagnostics)

        return read

    def describe(self, info: DataInfo, targets: Targets, train: np.ndarray) -> DataInfo:
        with np.errstate(over="ignore"):
            mean, spread = train.mean(axis=0), train.std(axis=0)
        if not np.isfinite(spread).all():
            raise InputError("The targets are too large to scale.")
        scale = np.where((np.ptp(train, axis=0) > 0) & (spread > 0), spread, 1.0)
        return replace(info, target_mean=mean.tolist(), target_scale=scale.tolist())


def _amounts(raw: RawSplit, units: list[str], diagnostics: Diagnostics) -> np.ndarray:
    """[N, D] float64 regression targets, given the unit of each in training."""
    table, columns = raw.targets, []
    for name, unit in zip(table.columns, units, strict=True):
        invalid = len(units) == 1 and len(table.invalid_rows(name))
        few = invalid and len(table.text(name).unique()) <= min(len(table) / 2, MAX_CLASSES)
        columns.append(
            finite_numbers(table, name, "set data.task to classification" if few else "")
        )
        check_units(table, name, unit, diagnostics)
    values = np.stack(columns, axis=1)
    return values if raw.classes is None else np.where(values < 0, np.nan, values)
