"""What every kind of column does: read its cells as one number each, and make features of those."""

import json
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa

from analysis.io.diagnostics import Diagnostics
from analysis.io.errors import InputError, TableError
from analysis.io.onnx_graph import Graph, Value
from analysis.io.table import MISSING, MISSING_LABELS, Table
from analysis.io.text import quoted
from analysis.io.values import fraction_matching
from members.data.encoder import Stored

Writer = Callable[[np.ndarray, np.ndarray], None]
"""Takes the [N, columns] values of some columns, and sets their part of [N, features] zeros."""


class Cells(NamedTuple):
    """One column of a table, at some of its rows or at all."""

    table: Table
    name: str
    rows: np.ndarray | None = None

    @property
    def type(self) -> pa.DataType:
        return self.table.columns[self.name].type

    @property
    def about(self) -> str:
        return f"{self.table.source}: column {quoted(self.name)}"

    def chosen(self, values: np.ndarray) -> np.ndarray:
        """Of one value for each row of the table, those of these rows."""
        return values if self.rows is None else values[self.rows]

    def distinct(self) -> tuple[pa.Array, np.ndarray]:
        """The texts in these rows, trimmed and null where missing, and each row's place in them."""
        words, codes = self.table.coded(self.name)
        if self.rows is None:
            return words, codes
        codes = codes[self.rows]
        used = np.bincount(codes, minlength=len(words)) > 0
        return words.filter(used), (np.cumsum(used) - 1)[codes]

    def first(self, wrong: np.ndarray) -> str:
        """Where the first of the `wrong` cells is and what it holds, for a message."""
        row = int(wrong.argmax())
        return self.table.cell(self.name, row if self.rows is None else int(self.rows[row]))

    def refusal(self, wrong: np.ndarray, wanted: str, remedy: str) -> TableError:
        """For cells that are not what is `wanted`, with what training could do about them."""
        table = self.table
        rows = np.flatnonzero(wrong) if self.rows is None else self.rows[wrong]
        remedies = [remedy] if remedy else []
        words = table.text(self.name).take(rows).unique().to_pylist()
        if len(words) <= 10:
            # data.missing replaces the defaults, so the advice repeats those that the table uses.
            known = _missing_in_use(table) if table.missing is None else table.missing
            spellings = json.dumps([*words, *known], ensure_ascii=False)
            remedies.insert(0, f"set data.missing to {spellings}")
        hint = f"Or {', or '.join(remedies)}." if remedies else ""
        return TableError(f"{self.first(wrong)}, which is not {wanted}. Correct it.", hint)


def _missing_in_use(table: Table) -> list[str]:
    table = table if table.whole is None else table.whole
    found = set()
    for name in filter(table.is_text, table.columns):
        words = table.text(name, missing=[""]).unique()
        of_numbers = fraction_matching(words, r"\d") > 0.5
        found |= set(MISSING if of_numbers else MISSING_LABELS) & set(words.to_pylist())
    return sorted(found)


class Compiled(Stored):
    """Keeps what it derives from its fields as cached properties, which are never pickled."""

    def __getstate__(self) -> dict[Any, Any]:
        return super().__getstate__() | {"__dict__": self._fields()}

    def changed(self, **changes: Any) -> Self:
        return type(self).model_construct(**self._fields() | changes)

    def _fields(self) -> dict[str, Any]:
        return {name: self.__dict__[name] for name in type(self).model_fields}


class Column(Compiled):
    """A new kind is a subclass, listed in schema.py and chosen in inference.py."""

    name: str

    @property
    @abstractmethod
    def width(self) -> int:
        """How many features it becomes."""

    @property
    @abstractmethod
    def had_blanks(self) -> bool:
        """Whether it had missing values in training."""

    @property
    def absent_warning(self) -> str | None:
        """What to say of inputs that lack it. None if they are refused."""
        return None

    @abstractmethod
    def read(self, cells: Cells, said: Diagnostics) -> np.ndarray:
        """[N] float64, NaN where missing. A cell's value never depends on the other cells.

        Raises:
            InputError: A cell conflicts with training, or is ambiguous.
        """

    def read_cell(self, cell: Any) -> float | None:
        """What `read` gives for an ordinary Python value. None leaves any other to `read`."""
        return None

    @classmethod
    @abstractmethod
    def writer(cls, columns: Sequence[Self], starts: np.ndarray) -> Writer:
        """For all columns of this kind at once, whose features begin at `starts`."""

    @abstractmethod
    def export(self, graph: Graph, missing: Sequence[str]) -> list[Value]:
        """Adds its ONNX input, and returns its features as [N, k] floats, as `writer` gives them.

        `missing` are the spellings of a missing value.
        """

    @abstractmethod
    def made_up(self, count: int, rng: np.random.Generator) -> tuple[Any, np.ndarray]:
        """Values like training's, some missing or unseen: for `read`, and for the ONNX input."""

    @abstractmethod
    def label(self, value: float) -> Any:
        """A value as the user would write it. None if it is missing or unseen."""

    @abstractmethod
    def tally(self, cells: Cells, so_far: Any) -> Any:
        """Adds a chunk of training rows to what `refitted` takes, which starts as None."""

    @abstractmethod
    def refitted(self, tally: Any) -> Self:
        """With what a sample of the training rows may have lacked."""


class ScaledColumn(Column):
    """Its first feature is (asinh(x / knee) - mean) * gain. A flag for blanks may follow."""

    fill: float = 0.0
    flag_blanks: bool = False
    knee: float | None = None
    """Well above it values are on a log scale. None leaves them as they are."""
    mean: float = 0.0
    gain: float = 1.0

    @property
    def width(self) -> int:
        return 2 if self.flag_blanks else 1

    @property
    def had_blanks(self) -> bool:
        return self.flag_blanks

    def fitted(self, values: np.ndarray, scaling: str) -> Self:
        """To the [N] values of the training rows."""
        known = values[~np.isnan(values)]
        fill = float(np.median(known)) if len(known) else 0.0
        column = self.changed(fill=fill, flag_blanks=len(known) < len(values))
        if scaling == "none" or len(known) == 0:
            return column
        knee = self._knee(known) if scaling == "auto" else None
        known = known if knee is None else np.arcsinh(known / knee)
        with np.errstate(over="ignore"):
            mean, spread = float(known.mean()), float(known.std())
        if not np.isfinite(spread):
            raise InputError(f"Column {quoted(self.name)} is too large to scale.")
        # The model cannot learn what to do with a column that never varies, so it stays 0.
        gain = 1 / spread if known.min() < known.max() and spread > 0 else 0.0
        return column.changed(knee=knee, mean=mean, gain=gain)

    def _knee(self, known: np.ndarray) -> float | None:
        return None

    @classmethod
    def writer(cls, columns: Sequence[Self], starts: np.ndarray) -> Writer:
        fill, mean, gain = np.array([[c.fill, c.mean, c.gain] for c in columns]).T
        compressed = np.flatnonzero([column.knee is not None for column in columns])
        knees = np.array([column.knee for column in columns if column.knee is not None])
        flagged = np.flatnonzero([column.flag_blanks for column in columns])

        def write(values: np.ndarray, out: np.ndarray) -> None:
            missing = np.isnan(values)
            scaled = np.where(missing, fill, values)
            if len(compressed):
                scaled[:, compressed] = np.arcsinh(scaled[:, compressed] / knees)
            scaled -= mean
            scaled *= gain
            huge = np.abs(scaled) > 1e30
            if huge.any():
                row, place = np.argwhere(huge)[0]
                raise InputError(
                    f"Column {quoted(columns[place].name)} holds {values[row, place]:g}, which "
                    "is too large to use."
                )
            out[:, starts] = scaled
            if len(flagged):
                out[:, starts[flagged] + 1] = missing[:, flagged]

        return write

    def export_values(self, values: Value, missing: Value) -> list[Value]:
        """The features of [N, 1] doubles in the column's own unit."""
        values = missing.where(self.fill, values)
        if self.knee is not None:  # ONNX Runtime has no asinh for doubles.
            ratio = values / self.knee
            values = ratio.op("Sign") * (ratio.op("Abs") + (ratio * ratio + 1).op("Sqrt")).op("Log")
        scaled = ((values - self.mean) * self.gain).cast(np.float32)
        return [scaled, missing.cast(np.float32)] if self.flag_blanks else [scaled]

    def made_up_values(self, count: int, rng: np.random.Generator) -> np.ndarray:
        values = rng.normal(self.mean, 1 / (self.gain or 1), count)
        values = values if self.knee is None else np.sinh(values) * self.knee
        return np.where(rng.random(count) < 0.05, np.nan, values)

    def tally(self, cells: Cells, so_far: Any) -> Any:
        """Whether any value is missing, the lowest, and the highest."""
        values = self.read(cells, Diagnostics())
        blanks, low, high = so_far or (False, np.inf, -np.inf)
        low, high = np.fmin.reduce(values, initial=low), np.fmax.reduce(values, initial=high)
        return blanks or bool(np.isnan(values).any()), float(low), float(high)

    def refitted(self, tally: Any) -> Self:
        return self.changed(flag_blanks=tally[0])
