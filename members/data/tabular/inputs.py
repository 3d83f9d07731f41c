"""The forms in which new rows may be given in Python."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from analysis.io.errors import InputError
from analysis.io.few_rows import FEW_ROWS, from_cells
from analysis.io.table import Table, from_array, from_columns, from_frame, is_frame
from members.data.arrays import as_array

_NAME = "the input"
_SCALARS = (str, float, int, type(None))


def as_table(raw: Any) -> Table:
    """A DataFrame or one of its rows, a dict of values or of columns, records, or an array."""
    if isinstance(raw, Table):
        return raw
    if is_frame(raw):
        return _from_frame(raw)
    if hasattr(raw, "iloc"):
        raw = raw.to_dict()
    if isinstance(raw, Mapping):
        columns = [[v] if isinstance(v, _SCALARS) or not np.ndim(v) else v for v in raw.values()]
        return _from_columns(raw, columns)
    if isinstance(raw, list) and raw and all(isinstance(row, Mapping) for row in raw):
        names = list(dict.fromkeys(name for row in raw for name in row))
        return _from_columns(names, [[row.get(name) for row in raw] for name in names])
    array = as_array(raw, _NAME)
    if array.ndim > 2:
        raise InputError(f"The model was trained on a table, not on shape {list(array.shape)}.")
    if array.dtype.names:
        return from_array(array, _NAME)
    array = np.atleast_2d(array)
    if len(array) <= FEW_ROWS and array.dtype.kind in "biufOU":
        return from_cells(_NAME, range(array.shape[1]), array.T.tolist())
    return from_array(array, _NAME)


def _from_frame(frame: Any) -> Table:
    if not hasattr(frame, "iloc") or len(frame) > FEW_ROWS:
        return from_frame(frame)
    cells = frame.to_numpy(dtype=object).T.tolist()
    return from_cells("the DataFrame", frame.columns.tolist(), cells, lambda at: frame.iloc[:, at])


def _from_columns(names: Any, columns: list[Any]) -> Table:
    lengths = set(map(len, columns))
    if len(lengths) > 1:
        raise InputError("The input's columns differ in length.")
    if max(lengths, default=0) <= FEW_ROWS and all(type(column) is list for column in columns):
        return from_cells(_NAME, names, columns)
    return from_columns(_NAME, names, columns)
