"""Reads new examples with their targets, for a model that is already trained."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from analysis.io.diagnostics import Diagnostics
from analysis.io.errors import InputError
from analysis.io.source import Source
from analysis.io.table import Table, from_array, from_columns, from_frame, is_frame
from analysis.io.text import counted, listed, quoted
from members.data import datasets
from members.data.arrays import as_array
from members.data.base import DataInfo
from members.data.chunked import ChunkedInput, prepare_chunk, rows_of
from members.data.files import LabelledImages, NamedArrays
from members.data.multimodal import MultimodalEncoder
from members.data.other_columns import Decoded, decode_column
from members.data.preprocessing import Prepared, Preprocessor
from members.data.raw_split import RawSplit
from members.data.settings import MEMORY, DataSettings
from members.data.sources import TARGET_NAMES, by_split, target_keys
from members.data.tabular.encoder import TableEncoder
from members.data.targets import match_targets
from members.specs import TARGET_FORMS

_APART = "Or give the labels apart, with --labels (labels=)."


@dataclass(frozen=True)
class LabelledInput:
    """Examples, of which those at `rows` have `targets` to score. `chunks` encodes the inputs.

    Attributes:
        count: Of all examples, also those that cannot be scored.
        unknown_labels: How many of those have a label that is no class of the model.
        said: The warnings so far.
        holder: What has the input's columns, if anything.
        weights: Of those at `rows`, where training had data.weight and these have it too.
    """

    preprocessor: Preprocessor
    inputs: ChunkedInput
    count: int
    rows: np.ndarray
    targets: np.ndarray
    unknown_labels: int
    said: Diagnostics
    weights: np.ndarray | None
    holder: NamedArrays | Source | Table | None = None

    def column(self, key: str) -> Decoded:
        """Any column of the input, at `rows`."""
        table = self.holder
        if isinstance(table, NamedArrays):
            flat = {name: values for name, values in table.items() if values.shape == (self.count,)}
            table = from_columns("the arrays", flat, flat.values()) if flat else None
        if table is None:
            raise InputError(f"--by {quoted(key)}: these examples have no such column.")
        name = (table.header() if isinstance(table, Source) else table).find(key, "--by")
        column, values = decode_column(
            table.read([name]) if isinstance(table, Source) else table, name
        )
        return replace(column, name=key), values[self.rows]

    def chunks(self) -> Iterator[tuple[Prepared, range, slice]]:
        """Yields each chunk, its places in the input, and the part of `rows` that lies in it."""
        places = range(0)
        for chunk in self.inputs:
            places = rows_of(chunk)
            if places.stop <= self.count:
                prepared = prepare_chunk(self.preprocessor, self.inputs.examples, chunk, self.said)
                first, last = np.searchsorted(self.rows, [places.start, places.stop]).tolist()
                yield prepared, places, slice(first, last)
        _check_counts(places.stop, self.count)


def open_labelled(
    preprocessor: Preprocessor,
    info: DataInfo,
    settings: DataSettings,
    raw: Any,
    labels: Any,
    size: int,
    keep: Sequence[str] = (),
) -> LabelledInput:
    """Reads the targets as training did. The inputs follow, `size` at a time, as for `predict`.

    Args:
        settings: Those of training, which say where the targets are.
        raw: What `Preprocessor.prepare` takes, or an (X, y) pair.
        labels: The targets, where `raw` holds only inputs.
        keep: Further columns that the chunks must have.
    """
    said = Diagnostics()
    if isinstance(raw, str | os.PathLike):
        raw = preprocessor.open(os.fspath(raw), DataSettings(source=MEMORY), said, stream=True)
    arrays = raw if isinstance(raw, NamedArrays) else None
    if labels is None and isinstance(raw, NamedArrays):
        raw, labels = _take_targets(raw, settings)
    elif labels is None and isinstance(raw, tuple) and len(raw) == 2:
        raw, labels = raw
    inputs = ChunkedInput.open(preprocessor, raw, keep, size, said)
    columns = None if inputs.examples is None else inputs.examples.columns
    if labels is not None:
        found = RawSplit(raw, _as_table(labels, info))
    elif isinstance(raw, Source):
        names = _target_columns(raw, raw.header(), preprocessor, info, settings)
        found = _with_classes(raw, raw.read(names), names)
    elif columns is not None:
        names = _target_columns(raw, columns, preprocessor, info, settings)
        found = _with_classes(raw, columns.select(names), names)
    elif isinstance(preprocessor.encoder, datasets.DatasetEncoder) and (
        isinstance(raw, list) or (datasets.is_dataset(raw) and not is_frame(raw))
    ):
        found = datasets.read_dataset(raw, settings.model_copy(update={"group": None}))
    else:
        raise InputError("These inputs have no labels. Give them with --labels (labels=).")
    count = len(found.targets)
    if inputs.rows is not None:
        _check_counts(inputs.rows, count)
    if settings.missing is not None:
        found.targets.missing = settings.missing
    rows, targets, unknown = match_targets(found, info, settings, said)
    weights, holder = None, arrays or (raw if isinstance(raw, Source) else columns)
    if settings.weight is not None:
        weights = _weights(holder, str(settings.weight), rows, said)
    return LabelledInput(preprocessor, inputs, count, rows, targets, unknown, said, weights, holder)


def _weights(
    holder: NamedArrays | Source | Table | None, key: str, rows: np.ndarray, said: Diagnostics
) -> np.ndarray | None:
    if isinstance(holder, Source):
        name = holder.header().match(key)
        holder = None if name is None else holder.read([name])
    if isinstance(holder, NamedArrays) and key in holder:
        weights = np.asarray(holder[key], float).reshape(-1)[rows]
    elif isinstance(holder, Table) and (name := holder.match(key)) is not None:
        weights = holder.numbers(name)[rows]
    else:
        said.warn(f"These examples lack the column '{key}' (data.weight), so each counts once.")
        return None
    if not (weights.min() >= 0 and 0 < weights.sum() < np.inf):
        said.warn(
            f"'{key}' has missing or negative weights, or only 0, so each example counts once."
        )
        return None
    return weights


def _with_classes(raw: Any, targets: Table, names: list[str]) -> RawSplit:
    classes = targets.classes.get(names[0]) if len(names) == 1 else None
    return RawSplit(raw, targets, classes=classes)


def _check_counts(examples: int, labels: int) -> None:
    if examples != labels:
        raise InputError(
            f"There are {counted(examples, 'example')}, but {counted(labels, 'label')}."
        )


def _take_targets(arrays: NamedArrays, settings: DataSettings) -> tuple[NamedArrays, np.ndarray]:
    arrays, *others = (splits := by_split(arrays)).values()
    if others:
        raise InputError(f"The arrays hold the splits {listed(splits)}. Give one of them.")
    names = [str(key) for key in target_keys(settings) if str(key) in arrays]
    names = names or [name for name in arrays if name.lower() in TARGET_NAMES]
    if len(names) != 1:
        raise InputError(f"Call one of the arrays {listed(arrays)} y. {_APART}")
    unused = (*names, *settings.roles().values())
    return NamedArrays({k: v for k, v in arrays.items() if k not in unused}), arrays[names[0]]


def _target_columns(
    raw: Any, table: Table, preprocessor: Preprocessor, info: DataInfo, settings: DataSettings
) -> list[str]:
    encoder, keys, inputs = preprocessor.encoder, target_keys(settings), []
    if isinstance(encoder, MultimodalEncoder):
        keys, inputs = list(encoder.targets), encoder.layout
    if isinstance(encoder, TableEncoder):
        keys, inputs = list(encoder.targets), encoder.layout
        if keys and not (encoder.named and table.named):
            if len(table.columns) != len(encoder.layout):
                raise InputError(
                    f"{table.source} needs all {len(encoder.layout)} columns of training, with the "
                    f"target. {_APART}"
                )
            by_position = dict(zip(encoder.layout, table.columns, strict=True))
            return [by_position[name] for name in encoder.targets]
    # Columns that are called like tags may be inputs, or unused.
    are_others = settings.tag_separator is not None or (set(inputs) - set(keys)) & set(info.names)
    if table.named and not are_others and _has_named_targets(table, info):
        keys = list(map(str, info.names))
    if not keys or (isinstance(raw, LabelledImages) and list(table.columns) == ["file", "label"]):
        keys = [n for n in table.columns if n.lower() in TARGET_NAMES and n not in inputs]
        if len(keys) != 1:
            raise InputError(f"Call the column of {table.source} with the labels 'label'. {_APART}")
    try:
        return [table.find(key, "The target") for key in keys]
    except InputError as error:
        raise InputError(f"{error} {_APART}") from None


def _has_named_targets(table: Table, info: DataInfo) -> bool:
    """Whether it has a column of targets for each of the model's outputs."""
    if TARGET_FORMS[info.task].has_classes:
        return False
    return all(table.match(str(name)) for name in info.names)


def _as_table(labels: Any, info: DataInfo) -> Table:
    if is_frame(labels):
        table = from_frame(labels, "the labels")
        if _has_named_targets(table, info):
            return table.select([table.find(str(name), "The target") for name in info.names])
        return table
    if hasattr(labels, "to_frame"):  # A Series keeps its missing values and categories that way.
        return from_frame(labels.to_frame(), "the labels")
    values = as_array(labels, "the labels")
    return from_array(values.reshape(len(values), -1), "the labels")
