"""One table or .npy file per member, with the labels in another."""

import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from analysis.io.diagnostics import Diagnostics
from analysis.io.errors import InputError
from analysis.io.file import OPENERS
from analysis.predictions import Predictions
from analysis.sources.arrays import from_arrays, read_npy
from analysis.sources.member_table import MemberTable, read_member_table

_TEXT = [
    f".{kind}{packing}" for kind in ("csv", "tsv", "txt", "jsonl") for packing in ("", *OPENERS)
]
SUFFIXES = (*_TEXT, ".xlsx", ".feather", ".npy")


def files_in(folder: Path) -> list[Path]:
    """The folder's tables and .npy files, with member_2 before member_10."""
    found = [
        path
        for path in folder.iterdir()
        if path.name.lower().endswith(SUFFIXES) and not path.name.startswith(".")
    ]
    return sorted(found, key=lambda path: re.sub(r"\d+", lambda m: m[0].zfill(20), path.name))


def read_member_files(
    paths: list[Path], labels: Any, kind: str | None
) -> tuple[Predictions, list[str]]:
    """The predictions, and notes on anything that had to be guessed."""
    named = [path for path in paths if _stem(path).lower() == "labels"]
    if labels is None and len(named) == 1:
        labels = named[0]
    if isinstance(labels, Path):
        # A wildcard such as *.csv often catches the labels too.
        paths = [path for path in paths if path.resolve() != labels.resolve()]
    if not paths:
        raise InputError("There are labels, but no file of predictions.")
    said = Diagnostics()
    tables = [_read(path, said) for path in paths]
    truth = _truth(labels, tables, said)
    if len(tables) == 1 and tables[0].values.ndim == 3:
        return from_arrays(
            tables[0].values, _labels_for(truth, tables[0].values), kind
        ), said.warnings

    (truth, *tables), notes = _settle_headers([truth, *tables])
    _check_same_examples([truth, *tables])
    tables = [_in_column_order(table, tables[0]) for table in tables]
    if len({_folded(table.header) for table in tables if len(table.header or ()) > 1}) > 1:
        notes.append("The files name their columns differently, so they were matched by position.")
    if truth.values.ndim == 2 and truth.values.shape[1] > 1:
        truth = _in_column_order(truth, tables[0])
    columns = [table.values.reshape(len(truth.values), -1) for table in tables]
    for table, values in zip(tables, columns, strict=True):
        if values.shape != columns[0].shape:
            raise InputError(
                f"{table.path} has {values.shape[1]} columns, but {paths[0]} has "
                f"{columns[0].shape[1]}."
            )
        if (values.dtype.kind == "U") != (columns[0].dtype.kind == "U"):
            raise InputError(
                f"{table.path} starts with {values.item(0)!r} and {paths[0]} with "
                f"{columns[0].item(0)!r}, but only one of them holds plain numbers throughout."
            )
    stems = [_stem(path) for path in paths]
    members = stems if len(set(stems)) == len(stems) else [str(path) for path in paths]
    classes = tables[0].header if columns[0].shape[1] > 1 else None
    return from_arrays(
        np.stack(columns), truth.values, kind, members, classes
    ), said.warnings + notes


def read_labels(path: Path, outputs: Any) -> np.ndarray:
    """The labels in a file, for `outputs` that hold every member."""
    return _labels_for(_read(path, Diagnostics(), only_labels=True), outputs)


def _labels_for(truth: MemberTable, outputs: Any) -> np.ndarray:
    with suppress(TypeError, LookupError):  # Wrong shapes get their message later.
        if truth.possible_header and len(truth.values) == len(outputs[0]) + 1:
            return truth.values[1:]
    return truth.values


def _truth(labels: Any, tables: list[MemberTable], said: Diagnostics) -> MemberTable:
    if isinstance(labels, Path):
        return _read(labels, said, only_labels=True)
    if labels is not None:
        return MemberTable(Path("labels"), np.atleast_1d(labels))
    for table in tables:
        if table.labels is not None:
            return MemberTable(table.path, table.labels)
    raise InputError("Name the file of true labels with --labels.")


def _stem(path: Path) -> str:
    return Path(path.stem).stem if path.suffix.lower() in OPENERS else path.stem


def _read(path: Path, said: Diagnostics, only_labels: bool = False) -> MemberTable:
    if not path.is_file():
        raise InputError(f"There is no file {path}.")
    if path.suffix.lower() == ".npz" or (path.suffix.lower() == ".parquet" and not only_labels):
        raise InputError(f"{path} holds a whole ensemble with its labels, so give it alone.")
    if path.suffix.lower() != ".npy":
        return read_member_table(path, only_labels, said)
    values = np.atleast_1d(read_npy(path))
    if not values.size:
        raise InputError(f"{path} holds an empty array.")
    return MemberTable(path, values)


def _settle_headers(tables: list[MemberTable]) -> tuple[list[MemberTable], list[str]]:
    """Decides whether first rows such as "0,1,2" are headers, from the other files' lengths."""
    lengths = [len(table.values) for table in tables]
    sure = [len(table.values) for table in tables if table.possible_header is None]
    notes = []
    if sure or len(set(lengths)) > 1:
        examples = min(sure or lengths)
    else:
        headed = any(table.likely_header for table in tables) and lengths[0] > 1
        examples = lengths[0] - headed
        if not headed:
            notes.append(
                "Every file starts with a row that could be a header, and it was read as an "
                "example. If it is a header, give the column a name."
            )
    settled = [
        table.without_first_row() if table.possible_header and length == examples + 1 else table
        for table, length in zip(tables, lengths, strict=True)
    ]
    return settled, notes


def _check_same_examples(tables: list[MemberTable]) -> None:
    truth = tables[0]
    indexed = next((table for table in tables if table.ids is not None), truth)
    for table in tables:
        if len(table.values) != len(truth.values):
            raise InputError(
                f"{table.path} has {len(table.values)} rows, but {truth.path} has "
                f"{len(truth.values)}. Each member's file needs one row per label."
            )
        if table.labels is not None and not _agree(table.labels.ravel(), truth.values.ravel()):
            raise InputError(
                f"The labels in {table.path} differ from those in {truth.path}. Sort both alike."
            )
    for table in tables:
        if table.ids is None or indexed.ids is None or np.array_equal(table.ids, indexed.ids):
            continue
        # Plain row numbers say nothing: pandas writes them for one file and true ids for another.
        if not (_counts_up(table.ids) or _counts_up(indexed.ids)) or set(table.ids) == set(
            indexed.ids
        ):
            raise InputError(
                f"The first columns of {table.path} and {indexed.path} list different examples, "
                "or the same in another order. Sort the files alike."
            )


def _agree(first: np.ndarray, second: np.ndarray) -> bool:
    """Class names beside class indices cannot be compared, and so pass."""
    comparable = (first.dtype.kind in "UO") == (second.dtype.kind in "UO")
    return not comparable or np.array_equal(first, second)


def _counts_up(ids: np.ndarray) -> bool:
    return any(ids.tolist() == [str(i + start) for i in range(len(ids))] for start in (0, 1))


def _in_column_order(table: MemberTable, model: MemberTable) -> MemberTable:
    mine, wanted = _folded(table.header), _folded(model.header)
    if not mine or len(set(mine)) < len(mine) or sorted(mine) != sorted(wanted):
        return table
    order = [mine.index(name) for name in wanted]
    return replace(table, values=table.values[:, order], header=model.header)


def _folded(header: list[str] | None) -> tuple[str, ...]:
    return tuple(name.casefold() for name in header or ())
