"""The targets of classification."""

import contextlib
import unicodedata
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from analysis.io.diagnostics import Diagnostics
from analysis.io.errors import InputError
from analysis.io.spelling import spelled
from analysis.io.table import MISSING_LABELS, Table
from analysis.io.text import counted, listed, quoted
from analysis.provenance import Provenance
from members.data.base import DataInfo, Split
from members.data.raw_split import RawSplit
from members.data.settings import DataSettings
from members.data.tabular.lookalikes import lookalikes, respellings
from members.data.tabular.numbers import word_units
from members.data.targets.base import (
    MANY_VALUES,
    MAX_CLASSES,
    ChunkReader,
    Targets,
    TargetType,
    require_columns,
)
from members.data.targets.tags import likely_separator

_Coded = tuple[list[Any], np.ndarray]


class Classes(TargetType):
    """[N] int64 places in the names, with -1 for a missing value."""

    task = "classification"

    def read(
        self, raw_splits: dict[str, RawSplit], settings: DataSettings, diagnostics: Diagnostics
    ) -> Targets:
        columns = list(raw_splits["train"].targets.columns)
        if len(columns) > 1:
            raise InputError(
                f"Classification takes one column of labels, not {len(columns)}. Turn one-hot "
                "labels into class numbers, or set data.task to multilabel or regression."
            )
        targets = Targets(self, *_classes(raw_splits, diagnostics))
        diagnostics.note(
            f"Classification of {quoted(columns[0])} into {len(targets.names):,} classes: "
            f"{listed(targets.names, 10)} (data.task)."
        )
        separator = likely_separator(list(map(str, targets.names)))
        if separator is not None and settings.task is None:
            joined = next(name for name in targets.names if separator in name)
            diagnostics.warn(
                f"Classes such as {quoted(joined)} look like joined tags. To predict each tag, set "
                f"data.task to multilabel and data.tag_separator to {quoted(separator)}."
            )
        return targets

    def match(
        self, raw: RawSplit, info: DataInfo, settings: DataSettings, diagnostics: Diagnostics
    ) -> tuple[np.ndarray, np.ndarray]:
        table = raw.targets
        require_columns(table, 1)
        if set(info.names) & set(MISSING_LABELS):
            table.categorical.update(table.columns)
        labels, codes = _labels(replace(raw, classes=_names_of_numbers(raw, info)))
        places = class_places(labels, info.names)
        values = np.array([*places, -1], np.int64)[codes]
        unknown = (values < 0) & (codes >= 0)
        if unknown.any():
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
        return values, unknown

    def known(self, values: np.ndarray) -> np.ndarray:
        return values >= 0

    def chunk_reader(
        self,
        samples: dict[str, RawSplit],
        origin: str,
        targets: Targets,
        settings: DataSettings,
        diagnostics: Diagnostics,
    ) -> ChunkReader:
        # By the sample's distinct cells, so that no chunk is read by rules of its own.
        ((name, column),) = samples[origin].targets.columns.items()
        labels = column.unique()
        classes = targets.values[origin][pc.index_in(labels, column).to_numpy()]

        def read(raw: RawSplit) -> np.ndarray:
            places = pc.index_in(raw.targets.columns[name], labels)
            if places.null_count:
                cell = raw.targets.cell(name, int(np.argmax(places.is_null())))
                raise InputError(
                    f"{cell}: over {MAX_CLASSES:,} labels, or the file changed meanwhile."
                )
            return classes[np.asarray(places)]

        return read

    def names_in(self, table: Table, settings: DataSettings) -> tuple[np.ndarray, pa.Array] | None:
        name, *others = table.columns
        if others or table.is_opaque(name):
            return None
        return np.arange(len(table)), table.columns[name]

    def strata(self, values: np.ndarray) -> np.ndarray:
        return values

    def describe(self, info: DataInfo, targets: Targets, train: np.ndarray) -> DataInfo:
        return replace(info, numbered=targets.numbered)

    def explain_missing(self, raw: RawSplit, rows: np.ndarray) -> str:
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
        spellings = listed(sorted(words))
        return f" {spellings} counts as missing (data.missing). If it is a class, {remedy}."

    def training_warning(self, train: np.ndarray, info: DataInfo) -> str | None:
        absent = np.flatnonzero(np.bincount(train, minlength=info.outputs) == 0)
        if not len(absent):
            return None
        return f"No training example is of class {listed(info.names[c] for c in absent)}."

    def test_provenance(
        self, provenance: Provenance, splits: Mapping[str, Split], info: DataInfo
    ) -> Provenance:
        known = np.union1d(splits["train"].targets, splits["validation"].targets)
        new = np.setdiff1d(splits["test"].targets, known)
        return replace(provenance, new_classes=tuple(new.tolist()))


def _names_of_numbers(raw: RawSplit, info: DataInfo) -> list[Any] | None:
    """What new labels that are class numbers stand for, to a trained model."""
    if raw.classes is None:
        return info.names if info.numbered else None
    # A model that was trained without the names knows the classes by their numbers.
    knows_numbers = set(info.names) <= set(range(-1, len(raw.classes)))
    knows_names = min(class_places(raw.classes, info.names)) >= 0
    return None if knows_numbers and not knows_names else raw.classes


def class_places(labels: list[Any], names: list[Any]) -> list[int]:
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


def _classes(
    raw_splits: dict[str, RawSplit], diagnostics: Diagnostics
) -> tuple[list[Any], dict[str, np.ndarray], bool]:
    """The fields of Targets after its type."""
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
    return names, values, numbered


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
    if len(distinct) > max(MANY_VALUES, len(values) / 2) and np.any(distinct % 1):
        raise InputError(
            f"The target {quoted(name)} holds amounts such as {spelled(distinct[1])}, not "
            "classes. Set data.task to regression."
        )
    return pa.array(values, from_pandas=True)
