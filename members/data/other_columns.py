"""Reads a table's columns that are no input, such as a date or a dropped one, to segment by."""

from contextlib import suppress

import numpy as np

from analysis.io.columns import Column
from analysis.io.diagnostics import Diagnostics
from analysis.io.errors import InputError
from analysis.io.table import Table
from analysis.io.text import quoted
from members.data.encoder import FitOptions
from members.data.raw_split import RawSplit
from members.data.tabular.column import Cells
from members.data.tabular.dates import DateColumn, TimeColumn
from members.data.tabular.encoder import TableEncoder
from members.data.tabular.inference import Dropped, choose, time_column
from members.data.tabular.numbers import NumberColumn

Decoded = tuple[Column, np.ndarray]
"""A column, and its [N] values."""

# More distinct values than this are names, IDs or free text, which a run should not keep.
_MOST_CATEGORIES, _MOST_COLUMNS = 200, 50


def decode_column(table: Table, name: str) -> Decoded:
    """As numbers or dates where training would read it so, and else as categories."""
    if table.is_opaque(name):
        raise InputError(f"Column {quoted(name)} holds neither numbers nor text.")
    rows = np.arange(len(table))
    found: object = choose(table, name, rows, None, Diagnostics(), FitOptions(True, 1, False))
    if isinstance(found, Dropped) and found.key == "numeric":
        found = time_column(table, name)
    if isinstance(found, NumberColumn | DateColumn | TimeColumn):
        return Column(name, found.kind), found.read(Cells(table, name), Diagnostics())
    text = table.text(name).to_pandas()
    codes, categories = text.factorize(sort=True)
    return Column(name, "category", list(categories)), np.where(codes < 0, np.nan, codes)


def other_columns(raw: RawSplit, rows: np.ndarray, encoder: object) -> list[Decoded]:
    """Those rows of the columns that are no input or target, and that can be cut into segments."""
    table = raw.inputs
    if not isinstance(table, Table):
        return []
    inputs = encoder.columns if isinstance(encoder, TableEncoder) else []
    used = {*raw.targets.columns, *(column.name for column in inputs)}
    names = [name for name in table.columns if name not in used][:_MOST_COLUMNS]
    if not names or not len(rows):
        return []
    part, found = table.select(names).take(rows), []
    for name in names:
        with suppress(InputError):  # Training does not need the column, however it is written.
            found.append(decode_column(part, name))
    most = min(_MOST_CATEGORIES, len(rows) // 2)
    return [each for each in found if len(each[0].categories) <= most]
