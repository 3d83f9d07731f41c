"""One file of a member's predictions, or of labels, as an array."""

import unicodedata
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np

from analysis.io.delimited import ReadOptions
from analysis.io.diagnostics import Diagnostics
from analysis.io.errors import InputError
from analysis.io.formats import read_table
from analysis.io.table import MISSING_LABELS, Table
from analysis.io.text import listed
from analysis.io.values import fraction_matching, is_word

_INDEX_NAMES = ("id", "index", "idx", "row")
_LABEL_NAMES = ("label", "labels", "true_label", "y_true", "truth")


@dataclass(frozen=True, eq=False)
class MemberTable:
    """A file's rows, as numbers where all are numbers and as text otherwise.

    Attributes:
        header: The columns' names, if the file surely has them.
        ids: The index column, if there was one.
        possible_header: The first row's cells if it could be a header, as the "0,1" of pandas is.
        likely_header: Whether that row also looks unlike the rows below it.
        labels: A column of true labels that stood beside the predictions.
    """

    path: Path
    values: np.ndarray
    header: list[str] | None = None
    ids: np.ndarray | None = None
    possible_header: list[str] | None = None
    likely_header: bool = False
    labels: np.ndarray | None = None

    def without_first_row(self) -> Self:
        return type(self)(self.path, self.values[1:], self.possible_header)


def read_member_table(path: Path, only_labels: bool, said: Diagnostics) -> MemberTable:
    """With `only_labels`, a column named like "label" is all that is read of the table."""
    options = ReadOptions(expected=_INDEX_NAMES + _LABEL_NAMES)
    table = read_table(path, options, said)
    names = list(table.columns)
    words = len(names) == 1 and np.isnan(table.numbers(names[0])).all()
    if table.header_line and (not table.named or (words and names[0].lower() not in _LABEL_NAMES)):
        # Such a header may be an example. The lengths of the other files will tell.
        table = read_table(path, replace(options, header=False), said)
    table.source, table.missing = str(path), MISSING_LABELS
    if not table.named:
        return _without_header(table, path)
    index = [name for name in names if _is_index(table, name)]
    if not (kept := [name for name in names if name not in index]):
        raise InputError(f"{path} has only the index column {names[0]!r}.")
    # Of two, the first is the row number that pandas adds.
    ids = np.array([w.removesuffix(".0") for w in _words(table, index[-1])]) if index else None
    truth, labels = [name for name in kept if name.lower() in _LABEL_NAMES][:1], None
    if truth and only_labels:
        kept = truth
    elif truth and len(kept) > 1:
        kept, labels = [name for name in kept if name not in truth], _as_array(table, truth)
    notes = [n for n in kept if np.isnan(table.numbers(n)).all() and len(table.invalid_rows(n))]
    if notes and len(kept) - len(notes) > 1:
        said.warn(f"{path.name}: skipped {listed(notes)}, which holds text beside the numbers.")
        kept = [name for name in kept if name not in notes]
    return MemberTable(path, _as_array(table, kept), kept, ids, labels=labels)


def _is_index(table: Table, name: str) -> bool:
    values = table.numbers(name)
    unnamed = name.startswith("Unnamed: ") and not np.any(values > np.floor(values))
    return unnamed or name.lower() in _INDEX_NAMES


def _without_header(table: Table, path: Path) -> MemberTable:
    names = list(table.columns)
    if table.separator == "," and len(names) == 2:
        whole, digits = map(table.text, names)
        if (
            fraction_matching(whole, r"^[-+]?\d+$") == 1
            and fraction_matching(digits, r"^\d{2,}$") > 0.5
        ):
            raise InputError(
                f"{path}: '{whole[-1]},{digits[-1]}' could be two columns, or one number with a "
                "decimal comma. Save the file with decimal points, or with a header."
            )
    first = [str(table.columns[name][0]).strip() for name in names]
    values = _as_array(table, names)
    if values.dtype.kind == "U":
        possible = likely = not (values[1:] == values[0]).any()
    else:
        possible = first in ([str(i + start) for i in range(len(first))] for start in (0, 1))
        likely = possible and bool((values[1:] % 1 != 0).any())
    return MemberTable(path, values, None, None, first if possible else None, likely)


def _as_array(table: Table, names: list[str]) -> np.ndarray:
    """[N, columns] numbers, or words if there is one column and it holds classes."""
    values = np.stack([table.numbers(name) for name in names], axis=1)
    faults = np.argwhere(np.isnan(values))
    if len(names) == 1:
        classes = any(map(is_word, table.units(names[0]))) and len(np.unique(values)) <= 30
        if (classes or len(faults) >= len(values) / 10) and not table.text(names[0]).null_count:
            words = np.array(_words(table, names[0]))[:, None]
            truth = np.char.lower(words)
            logical = np.isin(truth[:, 0], ("true", "false"))
            return (truth[logical] == "true") * 1.0 if logical[1:].all() and logical[-1] else words
    if len(faults):
        row, place = faults[0]
        text = table.text(names[place])
        row = text.is_null().index(True).as_py() if text.null_count else row
        problem = "a missing value" if text.null_count else "not a number"
        raise InputError(f"{table.cell(names[place], row)}, which is {problem}.")
    return values


def _words(table: Table, name: str) -> list[str]:
    return [unicodedata.normalize("NFC", word or "") for word in table.text(name).to_pylist()]
