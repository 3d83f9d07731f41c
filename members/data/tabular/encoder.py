"""Fits a schema to a training table, and turns tables into splits."""

from collections import defaultdict
from typing import Literal, Self

import numpy as np

from analysis.io.diagnostics import Diagnostics
from analysis.io.errors import InputError
from analysis.io.memory import require_memory
from analysis.io.progress import progress
from analysis.io.table import Table
from analysis.io.text import listed, quoted
from members.data.arrays import ArraySplit
from members.data.encoder import Encoder, FitOptions
from members.data.settings import TEXT_BACKBONE, DataSettings
from members.data.tabular import inference
from members.data.tabular.calendar import CYCLES
from members.data.tabular.categories import CategoryColumn, EmbeddedColumn
from members.data.tabular.column import Cells, ScaledColumn
from members.data.tabular.dates import DateColumn
from members.data.tabular.lookalikes import lookalikes
from members.data.tabular.numbers import NumberColumn, check_units
from members.data.tabular.schema import AnyColumn, Schema
from members.data.text import is_prose

DROPPED = "Dropped: "
"""How the note on unused columns begins."""


class TableEncoder(Schema, Encoder):
    kind: Literal["table"] = "table"

    @classmethod
    def fit(
        cls,
        table: Table,
        rows: np.ndarray,
        reserved: list[str],
        targets: list[str],
        settings: DataSettings,
        diagnostics: Diagnostics,
        options: FitOptions,
    ) -> Self:
        """Fits an encoding for each column but the `reserved`, which include the `targets`."""
        declared = _declared_kinds(table, settings, reserved, targets)
        columns: list[AnyColumn] = []
        dropped: dict[str, inference.Dropped] = {}
        time = _time_input(table, reserved, declared, settings, diagnostics, options)
        with progress("Fitting the columns", len(table.columns), "columns") as advance:
            for name in table.read_ahead(list(table.columns)):
                advance(1)
                found: AnyColumn | inference.Dropped
                if time is not None and name == time.name:
                    found = time
                elif name in reserved:
                    continue
                else:
                    kind = declared.get(name)
                    found = inference.choose(table, name, rows, kind, diagnostics, options)
                if isinstance(found, inference.Dropped):
                    dropped[name] = found
                else:
                    cells = Cells(table, name, rows)
                    columns.append(_fitted(found, cells, settings, diagnostics, options))
        if not columns:
            rest = (
                f"but {_explain(dropped)}"
                if dropped
                else "beside the target. Check data.separator."
            )
            if texts := [name for name in dropped if is_prose(table, name)]:
                rest += f" To train on text, set data.text={texts[0]} {TEXT_BACKBONE}"
            raise InputError(f"{table.source} has no input column {rest}")
        _describe(columns, diagnostics)
        if dropped:
            diagnostics.note(DROPPED + _explain(dropped))
        if table.decimal_mark() == ",":
            diagnostics.note(f"{table.source} has decimal commas (data.decimal).")
        return cls(
            columns=columns,
            layout=list(table.columns),
            targets=[name for name in reserved if name in targets],
            named=table.named,
            reading={
                "separator": table.separator,
                "decimal": table.decimal_mark(),
                "encoding": table.encoding,
                "missing": settings.missing,
            },
        )

    def input_shape(self) -> list[int]:
        return [self.width]

    def feature_columns(self) -> np.ndarray:
        """[features] the number of the input column that each feature comes from."""
        return np.repeat(np.arange(len(self.columns)), [column.width for column in self.columns])

    def embedded(self) -> list[list[int]]:
        """As in DataInfo."""
        return [
            [features.start, len(column.categories) + 1]
            for column, features in zip(self.columns, self.slices(), strict=True)
            if isinstance(column, EmbeddedColumn)
        ]

    def encode(
        self, inputs: Table, rows: np.ndarray, settings: DataSettings, diagnostics: Diagnostics
    ) -> ArraySplit:
        if not isinstance(inputs, Table):
            raise InputError("The model was trained on a table, and this is none.")
        size = len(rows) * (self.width * 4 + len(self.columns) * 8)
        require_memory(size, f"Encoding {inputs.source} as {self.width:,} inputs")
        values = self.decode(inputs, diagnostics, rows)
        split = ArraySplit(self.features(values))
        split.values = values
        return split


def _time_input(
    table: Table,
    reserved: list[str],
    declared: dict[str, str],
    settings: DataSettings,
    diagnostics: Diagnostics,
    options: FitOptions,
) -> DateColumn | None:
    """The column of data.time, if it feeds the members too."""
    if settings.time is None or options.released:
        return None
    name = table.find(settings.time, "data.time")
    if name in declared or reserved.count(name) > 1:  # Dropped, or also a target or the weight.
        return None
    found = inference.date_or_time(table, name, diagnostics) if settings.calendar else None
    if isinstance(found, DateColumn):
        return found.changed(is_time=True)
    why = "it holds no dates" if settings.calendar else "data.calendar is false"
    diagnostics.note(f"{quoted(name)} orders the splits (data.time), and is no input: {why}.")
    return None


def _fitted(
    column: AnyColumn,
    cells: Cells,
    settings: DataSettings,
    diagnostics: Diagnostics,
    options: FitOptions,
) -> AnyColumn:
    if not isinstance(column, ScaledColumn):
        return column
    values = column.read(cells, Diagnostics())
    column = column.fitted(values, settings.scaling)
    if isinstance(column, NumberColumn):
        check_units(cells.table, column.name, column.unit, diagnostics)
    if isinstance(column, DateColumn) and not options.released:
        return column.with_calendar(values, settings.calendar)
    return column


def _declared_kinds(
    table: Table, settings: DataSettings, reserved: list[str], targets: list[str]
) -> dict[str, str]:
    kinds: dict[str, str] = {}
    for kind in ("drop", "numeric", "categorical"):
        for key in getattr(settings, kind):
            name = table.find(key, f"data.{kind}")
            if kinds.setdefault(name, kind) != kind:
                raise InputError(f"{quoted(name)} is in both data.{kinds[name]} and data.{kind}.")
            if name in reserved and kind != "drop" and (kind == "numeric" or name not in targets):
                raise InputError(f"data.{kind}: {quoted(name)} is not an input.")
    return kinds


def _explain(dropped: dict[str, inference.Dropped]) -> str:
    """Which columns were dropped and why, and the keys that would keep them."""
    by_reason, by_key = defaultdict(list), defaultdict(list)
    for name, (reason, key) in dropped.items():
        by_reason[reason].append(name)
        by_key[key].append(name)
    reasons = "; ".join(f"{listed(names, 20)} ({why})" for why, names in by_reason.items())
    keys = (f" data.{key} keeps {listed(names, 20)}." for key, names in by_key.items() if key)
    return f"{reasons}.{''.join(keys)}"


def _describe(columns: list[AnyColumn], diagnostics: Diagnostics) -> None:
    numbers = [column for column in columns if isinstance(column, ScaledColumn)]
    dates = [column for column in columns if isinstance(column, DateColumn)]
    groups = {
        "Numbers": [
            f"{c.name} in {c.unit}" if c.unit else c.name for c in columns if c.kind == "number"
        ],
        "Dates": [c.name for c in dates],
        **{
            f"With the cycle of the {cycle} (data.calendar)": [
                c.name for c in dates if cycle in c.cycles
            ]
            for cycle in CYCLES
        },
        "Times of day": [c.name for c in columns if c.kind == "time"],
        "Categories": [c.name for c in columns if c.kind == "category"],
        "Categories with a learned embedding": [c.name for c in columns if c.kind == "embedded"],
        "Long tails compressed (data.scaling)": [c.name for c in numbers if c.knee is not None],
        "Missing values get a flag and the median": [c.name for c in numbers if c.flag_blanks],
    }
    for title, names in groups.items():
        if names:
            diagnostics.note(f"{title}: {listed(names, 12)}.")
    for column in columns:
        if isinstance(column, CategoryColumn) and (
            pair := lookalikes(filter(None, column.categories))
        ):
            diagnostics.warn(
                f"In column {quoted(column.name)}, {quoted(pair[0])} and {quoted(pair[1])} "
                "count as two categories."
            )
