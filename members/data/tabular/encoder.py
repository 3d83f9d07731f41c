"""Turns tables into model inputs."""

from collections import defaultdict
from typing import Any, Literal, Self

import numpy as np
import pyarrow as pa

from analysis.io.diagnostics import Diagnostics
from analysis.io.errors import InputError
from analysis.io.memory import require_memory
from analysis.io.source import Source
from analysis.io.table import Table
from analysis.io.text import counted, listed, quoted
from members.data.arrays import ArraySplit
from members.data.encoder import Encoder, FitOptions
from members.data.settings import TEXT_BACKBONE, DataSettings
from members.data.tabular import inference
from members.data.tabular.columns import CategoryColumn, EmbeddedColumn, NumberColumn
from members.data.tabular.lookalikes import lookalikes
from members.data.text import is_prose

DROPPED = "Dropped: "
"""How the note on unused columns begins."""


class TableEncoder(Encoder):
    kind: Literal["table"] = "table"
    columns: list[inference.Column]
    layout: list[str]
    """Every column of the training table, to match inputs that have no names by position."""
    targets: list[str]
    named: bool
    reading: dict[str, Any]
    """The training file's separator, decimal mark, encoding, and declared missing values."""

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
        columns: list[inference.Column] = []
        dropped: dict[str, inference.Dropped] = {}
        for name in table.columns:
            if name in reserved:
                continue
            found = inference.choose(table, name, rows, declared.get(name), diagnostics, options)
            if isinstance(found, inference.Dropped):
                dropped[name] = found
            elif isinstance(found, NumberColumn):
                columns.append(found.fitted(table, rows, settings.scaling))
            else:
                columns.append(found)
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
        return [sum(column.width for column in self.columns)]

    def feature_columns(self) -> np.ndarray:
        """[features] the number of the input column that each feature comes from."""
        return np.repeat(np.arange(len(self.columns)), [column.width for column in self.columns])

    def embedded(self) -> list[list[int]]:
        """As in DataInfo."""
        columns = (self.columns[number] for number in self.feature_columns())
        return [
            [place, len(c.categories) + 1]
            for place, c in enumerate(columns)
            if isinstance(c, EmbeddedColumn)
        ]

    def encode(
        self, inputs: Table, rows: np.ndarray, settings: DataSettings, diagnostics: Diagnostics
    ) -> ArraySplit:
        if not isinstance(inputs, Table):
            raise InputError("The model was trained on a table, and this is none.")
        if inputs.separator == self.reading["separator"]:
            inputs.usual_decimal = self.reading["decimal"]
        names = self._match(inputs)
        (width,) = self.input_shape()
        require_memory(len(rows) * width * 4, f"Encoding {inputs.source} as {width:,} inputs")
        features = np.zeros((len(rows), width), dtype=np.float32)
        start = 0
        for column, name in zip(self.columns, names, strict=True):
            column.write(features[:, start : start + column.width], inputs, name, rows, diagnostics)
            start += column.width
        return ArraySplit(features)

    def needed(self, source: Source) -> list[str] | None:
        """The columns to read of a source. None for all, as they match by position."""
        names = source.header()
        found = [names.match(column.name) for column in self.columns]
        return None if None in found or not self.named else list(filter(None, found))

    def _match(self, table: Table) -> list[str]:
        """The table's name for each column that the model needs."""
        needed = [column.name for column in self.columns]
        found = [table.match(name) for name in needed]
        if table.named and None not in found:
            return [name for name in found if name is not None]
        # Positions count only where one side has no names, and a named model's file must have them.
        if not self.named or (not table.named and table.lines is None):
            without_targets = [name for name in self.layout if name not in self.targets]
            found_width = len(table.columns)
            for width in range(found_width + table.empty_last_columns, found_width - 1, -1):
                for layout in (self.layout, without_targets, needed):
                    if len(layout) == width:
                        for place in range(found_width, width):
                            table.columns[str(place)] = pa.nulls(len(table), pa.string())
                            table.empty_last_columns -= 1
                        by_position = dict(zip(layout, table.columns, strict=True))
                        return [by_position[name] for name in needed]
            raise InputError(
                f"{table.source} has {counted(len(table.columns), 'column')}. Without names they "
                f"match by position, so it needs the {len(without_targets)} of training, in order."
            )
        absent = [name for name, match in zip(needed, found, strict=True) if match is None]
        raise InputError(
            f"{table.source} lacks the column{'s' * (len(absent) > 1)} {listed(absent, 20)}"
            + ("." if table.named else ": it has no header.")
        )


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


def _describe(columns: list[inference.Column], diagnostics: Diagnostics) -> None:
    numbers = [column for column in columns if isinstance(column, NumberColumn)]
    groups = {
        "Numbers": [
            f"{c.name} in {c.unit}" if c.unit else c.name for c in numbers if c.kind == "number"
        ],
        "Dates": [c.name for c in numbers if c.kind == "date"],
        "Times of day": [c.name for c in numbers if c.kind == "time"],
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
