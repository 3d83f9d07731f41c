"""Turns the user's target columns into class indices or numbers."""

import contextlib
import re
import unicodedata
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from analysis.io.diagnostics import Diagnostics
from analysis.io.errors import InputError
from analysis.io.spelling import spelled
from analysis.io.table import MISSING_LABELS, Table
from analysis.io.text import counted, listed, quoted
from members.data.base import DataInfo, TaskName
from members.data.raw_split import RawSplit
from members.data.tabular.lookalikes import lookalikes, respellings
from members.data.tabular.numbers import check_units, finite_numbers, is_code, unit_of, word_units

MAX_CLASSES = 25_000
_CLASS_COLUMN = re.compile(r"(?i)(^|[_ ])(labels?|class|category|digit)([_ ]?id)?$")
_MANY_VALUES = 30
_Coded = tuple[list[Any], np.ndarray]


@dataclass
class Targets:
    task: TaskName
    names: list[Any]
    values: dict[str, np.ndarray]
    """Per raw split: [N] class indices with -1 for a missing value, or [N, D] numbers with NaN."""
    numbered: bool = False
    """As in DataInfo."""

    def known(self, raw: str) -> np.ndarray:
        values = self.values[raw]
        return values >= 0 if self.task == "classification" else ~np.isnan(values).any(axis=1)

    def strata(self, raw: str) -> np.ndarray:
        values = self.values[raw]
        return values if self.task == "classification" else np.zeros(len(values), np.int64)


def read_targets(
    raw_splits: dict[str, RawSplit],
    task: TaskName | None,
    diagnostics: Diagnostics,
    released: bool = False,
) -> Targets:
    """With `released`, the task is inferred as preprocessing format 2 did."""
    raw_splits = _with_shared_classes(raw_splits)
    first = raw_splits["train"]
    names = list(first.targets.columns)
    if task is None:
        task = _infer_task(first)
        if task == "regression" and len(names) == 1 and not released:
            task = _unless_codes(first.targets, names[0], diagnostics)
    if any(len(raw.targets.columns) != len(names) for raw in raw_splits.values()):
        raise InputError("The splits differ in their number of targets.")
    if task == "regression":
        diagnostics.note(f"Regression of {listed(names)} (data.task).")
        units = [unit_of(first.targets, name) for name in names]
        values = {key: _amounts(raw, units, diagnostics) for key, raw in raw_splits.items()}
        train = values["train"]
        if len(names) > 1 and np.isin(train, (0, 1)).all() and np.all(train.sum(axis=1) == 1):
            diagnostics.warn("The targets look one-hot. To classify, give one column of labels.")
        return Targets(task, names, values)
    if len(names) > 1:
        raise InputError(
            f"Classification takes one column of labels, not {len(names)}. Turn one-hot labels "
            "into class numbers, or set data.task to regression."
        )
    targets = _classes(raw_splits, diagnostics)
    diagnostics.note(
        f"Classification of {quoted(names[0])} into {len(targets.names):,} classes: "
        f"{listed(targets.names, 10)} (data.task)."
    )
    return targets


def match_targets(
    raw: RawSplit, info: DataInfo, diagnostics: Diagnostics
) -> tuple[np.ndarray, np.ndarray, int]:
    """The rows that a trained model can be scored on, their targets, and how many other rows have
    a label that is none of its classes."""
    table, wanted = raw.targets, len(info.names) if info.task == "regression" else 1
    if len(table.columns) != wanted:
        raise InputError(
            f"{table.source} has {counted(len(table.columns), 'target')}, and the model {wanted}."
        )
    if info.task == "regression":
        values = _amounts(raw, [unit_of(table, name) for name in table.columns], diagnostics)
        missing = np.isnan(values).any(axis=1)
        unknown = np.zeros_like(missing)
    else:
        if set(info.names) & set(MISSING_LABELS):
            table.categorical.update(table.columns)
        labels, codes = _labels(replace(raw, classes=_names_of_numbers(raw, info)))
        places = _class_places(labels, info.names)
        values, missing = np.array([*places, -1], np.int64)[codes], codes < 0
        if (unknown := (values < 0) & ~missing).any():
            others = listed(label for label, at in zip(labels, places, strict=True) if at < 0)
            if max(places) < 0:
                raise InputError(
                    f"The labels in {table.source} ({others}) are unlike all the model's classes "
                    f"({listed(info.names)}). Spell them alike."
                )
            diagnostics.warn(
                f"{table.source}: left out {counted(unknown.sum(), 'row')} of a class that the "
                f"model lacks, and so always gets wrong: {others}."
            )
    if missing.all():
        raise InputError(f"Every target in {table.source} is missing.")
    if missing.any():
        diagnostics.warn(
            f"{table.source}: left out {counted(missing.sum(), 'row')} without a target."
        )
    rows = np.flatnonzero(~missing & ~unknown)
    return rows, values[rows], int(unknown.sum())


def amounts_like(raw: RawSplit, train: RawSplit, diagnostics: Diagnostics) -> np.ndarray:
    """[N, D] regression targets of one chunk, in the units of `train`."""
    units = [unit_of(train.targets, name) for name in train.targets.columns]
    return _amounts(replace(raw, classes=raw.classes or train.classes), units, diagnostics)


def _with_shared_classes(raw_splits: dict[str, RawSplit]) -> dict[str, RawSplit]:
    """Where only some splits name their class numbers, the others' numbers mean the same."""
    named = [raw.classes for raw in raw_splits.values() if raw.classes]
    if not named:
        return raw_splits
    return {key: replace(raw, classes=raw.classes or named[0]) for key, raw in raw_splits.items()}


def _names_of_numbers(raw: RawSplit, info: DataInfo) -> list[Any] | None:
    """What new labels that are class numbers stand for, to a trained model."""
    if raw.classes is None:
        return info.names if info.numbered else None
    # A model that was trained without the names knows the classes by their numbers.
    knows_numbers = set(info.names) <= set(range(-1, len(raw.classes)))
    knows_names = min(_class_places(raw.classes, info.names)) >= 0
    return None if knows_numbers and not knows_names else raw.classes


def _class_places(labels: list[Any], names: list[Any]) -> list[int]:
    """Each label's class or -1. Another file may give a class as a number, a boolean or text."""

    def number(label: Any) -> Any:
        with contextlib.suppress(ValueError):
            return float({"false": 0, "true": 1}.get(str(label).lower(), label))

    places: dict[Any, int] = {str(name): place for place, name in enumerate(names)}
    matches = respellings(map(str, labels), places)
    places |= {label: places[name] for label, name in matches.items()}
    numbers = Counter(map(number, names))
    places |= {
        n: at for at, n in enumerate(map(number, names)) if n is not None and numbers[n] == 1
    }
    return [places.get(str(label), places.get(number(label), -1)) for label in labels]


def _amounts(raw: RawSplit, units: list[str], diagnostics: Diagnostics) -> np.ndarray:
    """[N, D] float64 regression targets, given the unit of each in training."""
    table, columns = raw.targets, []
    for name, unit in zip(table.columns, units, strict=True):
        invalid = len(units) == 1 and len(table.invalid_rows(name))
        few = invalid and len(table.text(name).unique()) <= min(len(table) / 2, MAX_CLASSES)
        columns.append(finite_numbers(table, name, "set data.task to classification" * bool(few)))
        check_units(table, name, unit, diagnostics)
    values = np.stack(columns, axis=1)
    return values if raw.classes is None else np.where(values < 0, np.nan, values)


def explain_missing(raw: RawSplit, rows: np.ndarray) -> str:
    """Names the words that counted as missing labels in these rows, and how to keep them."""
    table = raw.targets
    (name,) = table.columns
    words = {
        (word or "").strip()
        for word in table.columns[name].take(rows).cast(pa.string()).unique().to_pylist()
    } - {""}
    if not words or table.missing is not None or not table.is_text(name):
        return ""
    remedy = "name the target in data.categorical" if name in raw.reserved else "set it to []"
    return f" {listed(sorted(words))} counts as missing (data.missing). If it is a class, {remedy}."


def _infer_task(raw: RawSplit) -> TaskName:
    table = raw.targets
    if len(table.columns) > 1:
        return "regression"
    (name,) = table.columns
    if raw.classes is not None or name in table.categorical:
        return "classification"
    values = table.numbers(name)
    distinct = np.unique(values[np.isfinite(values)])
    if len(invalid := table.invalid_rows(name)):
        # A few words among many numbers are slips, which reading them as numbers will name.
        slips = len(distinct) > _MANY_VALUES and len(invalid) < len(table) / 2
        return "regression" if slips or np.any(distinct % 1) else "classification"
    if word_units(table, name) and len(distinct) <= min(_MANY_VALUES, len(table) / 2):
        return "classification"  # Such as 3 months, 6 months.
    if np.any(distinct % 1):
        return "regression"
    from_zero = np.array_equal(distinct, np.arange(len(distinct)))
    repeated = len(distinct) <= len(table) / 2
    if len(distinct) <= 2 or (repeated and (_CLASS_COLUMN.search(name) or is_code(table, name))):
        return "classification"
    if from_zero and repeated and (len(distinct) <= _MANY_VALUES or raw.integer_labels()):
        return "classification"
    if len(distinct) > _MANY_VALUES or not repeated:
        return "regression"
    raise InputError(
        f"The target {quoted(name)} holds {len(distinct)} whole numbers from {distinct[0]:.0f} to "
        f"{distinct[-1]:.0f}, which may be classes or amounts. Set data.task to classification "
        "or regression."
    )


def _unless_codes(table: Table, name: str, diagnostics: Diagnostics) -> TaskName:
    """Regression, unless the numbers are text that may be codes, such as 250.01 and 038.9."""
    if not table.is_text(name):
        return "regression"
    words = table.coded(name)[0].drop_null().unique()
    padded = words.filter(pc.match_substring_regex(words, r"^0\d"))
    repeated = len(words) <= min(len(table) / 2, MAX_CLASSES)
    if len(padded) and repeated:
        return "classification"
    if len(padded):
        raise InputError(
            f"The target {quoted(name)} holds {quoted(padded[0].as_py())}, which may be a code or "
            "an amount. Set data.task to classification or regression."
        )
    if table.lines is None and repeated:  # In a text file, all numbers are text.
        diagnostics.warn(
            f"The target {quoted(name)} holds text such as {listed(words.to_pylist()[:2])}, read "
            "as amounts. If they are codes, set data.task to classification."
        )
    return "regression"


def _classes(raw_splits: dict[str, RawSplit], diagnostics: Diagnostics) -> Targets:
    coded = {key: _labels(raw) for key, raw in raw_splits.items()}
    if len({isinstance(label, str) for labels, _ in coded.values() for label in labels}) > 1:
        coded = {key: (list(map(str, labels)), codes) for key, (labels, codes) in coded.items()}
    coded = _spelled_as_in_train(coded, diagnostics)
    found = {label for labels, _ in coded.values() for label in labels}
    declared = raw_splits["train"].classes or []
    names = list(declared) if found <= set(declared) else sorted(found)
    if len(names) < 2:
        raise InputError(f"Classification needs two classes or more; found {listed(names) or 0}.")
    for key, (labels, _) in coded.items():
        if labels and not set(labels) & set(coded["train"][0]):
            raise InputError(
                f"The {key} labels ({listed(labels, 3)}) are unlike all training labels "
                f"({listed(coded['train'][0], 3)}). Spell them alike."
            )
    if pair := lookalikes(map(str, names)):
        diagnostics.warn(
            f"The labels {quoted(pair[0])} and {quoted(pair[1])} count as two classes."
        )
    index = {name: place for place, name in enumerate(names)}
    values = {
        key: np.array([*(index[label] for label in labels), -1], dtype=np.int64)[codes]
        for key, (labels, codes) in coded.items()
    }
    # Beside a class called 1, the label 1 would be ambiguous.
    numbered = names == declared and not any(str(name).isdecimal() for name in names)
    return Targets("classification", names, values, numbered)


def _spelled_as_in_train(coded: dict[str, _Coded], diagnostics: Diagnostics) -> dict[str, _Coded]:
    known = [label for label in coded["train"][0] if isinstance(label, str)]
    result = {}
    for key, (labels, codes) in coded.items():
        matches = respellings((label for label in labels if isinstance(label, str)), known)
        if matches:
            diagnostics.note(f"The {key} labels {listed(matches)} mean {listed(matches.values())}.")
        result[key] = [matches.get(label, label) for label in labels], codes
    return result


def _labels(raw: RawSplit) -> _Coded:
    """The distinct labels as the user knows them, and each row's place among them or -1."""
    table = raw.targets
    (name,) = table.columns
    column = _typed_labels(table, name)
    coded = column.dictionary_encode()
    if len(coded.dictionary) > MAX_CLASSES:
        raise InputError(
            f"The target {quoted(name)} has {len(coded.dictionary):,} classes; the limit is "
            f"{MAX_CLASSES:,}. For amounts, set data.task to regression."
        )
    labels = coded.dictionary.to_pylist()
    if pa.types.is_floating(column.type) and all(label.is_integer() for label in labels):
        labels = [int(label) for label in labels]
    if raw.classes is not None and all(type(label) is int for label in labels):
        if any(label >= len(raw.classes) for label in labels):
            raise InputError(f"{table.source} has label {max(labels)}, and fewer class names.")
        # Hugging Face data sets mark an unlabelled example with -1.
        known = [label for label in labels if label >= 0]
        codes = pc.index_in(column, pa.array(known, column.type))
        return [raw.classes[label] for label in known], codes.fill_null(-1).to_numpy()
    labels = [unicodedata.normalize("NFC", x) if isinstance(x, str) else x for x in labels]
    return labels, coded.indices.fill_null(-1).to_numpy()


def _typed_labels(table: Table, name: str) -> pa.Array:
    column = table.columns[name]
    if pa.types.is_boolean(column.type) or (pa.types.is_integer(column.type) and not table.missing):
        return column
    text = table.text(name, [""] if name in table.categorical else MISSING_LABELS)
    if table.is_text(name) and table.lines is None:
        return text
    values = table.numbers(name)
    # Codes such as 007, or too long for a float, stay as they were written.
    code = pc.any(pc.match_substring_regex(text, r"^0\d|^\d{16,}$")).as_py()
    if code or word_units(table, name) or np.sum(~np.isfinite(values)) > text.null_count:
        return text
    distinct = np.unique(values[~np.isnan(values)])
    if len(distinct) > max(_MANY_VALUES, len(values) / 2) and np.any(distinct % 1):
        raise InputError(
            f"The target {quoted(name)} holds amounts such as {spelled(distinct[1])}, not "
            "classes. Set data.task to regression."
        )
    return pa.array(values, from_pandas=True)
