"""The user's columns as the schema decoded them, and their file for a held-out split."""

import json
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal, Self

import numpy as np
import pyarrow as pa
from pyarrow import parquet

from analysis.io.atomic import replacing
from analysis.io.errors import InputError
from analysis.io.run_folder import COLUMNS_DIR

FORMAT = 1
MISSING_LABEL, UNSEEN_LABEL = "(missing)", "(rare or unseen)"
UNSEEN = -1

_HEADER = b"ensemblage"


@dataclass(frozen=True)
class Column:
    """Says what a column's values mean. They are float64, and NaN where missing.

    A number is in its own unit, a date in days since 1970, and a time of day in hours. A category
    is its index in `categories`, or UNSEEN.
    """

    name: str
    kind: Literal["number", "date", "time", "category"] = "number"
    categories: list[str | None] = field(default_factory=list)

    @property
    def is_category(self) -> bool:
        return self.kind == "category"

    def label(self, value: float) -> str | float:
        """The value as the user would write it. Numbers and times of day stay numbers."""
        if np.isnan(value):
            return MISSING_LABEL
        if self.kind == "date":
            return str(np.datetime64(round(value * 86400), "s")).removesuffix("T00:00:00")
        if not self.is_category:
            return float(value)
        if value == UNSEEN:
            return UNSEEN_LABEL
        category = self.categories[int(value)]
        return MISSING_LABEL if category is None else category


@dataclass(frozen=True)
class Columns:
    """Columns of so many rows. `values_of(position)` reads one column's [N] values."""

    columns: list[Column]
    rows: int
    values_of: Callable[[int], np.ndarray]

    @classmethod
    def of(cls, columns: list[Column], values: np.ndarray) -> Self:
        """From [N, C] values in memory."""
        return cls(columns, len(values), lambda position: values[:, position])

    @property
    def names(self) -> list[str]:
        return [column.name for column in self.columns]

    def take(self, rows: np.ndarray | slice = slice(None)) -> np.ndarray:
        """[n, C] the values of some rows, read a column at a time."""
        return np.column_stack([self.values_of(place)[rows] for place in range(len(self.columns))])


def columns_file(folder: Path, split: str) -> Path:
    return folder / COLUMNS_DIR / f"{split}.parquet"


def write_columns(file: Path, columns: list[Column], blocks: Iterable[np.ndarray]) -> None:
    """`blocks` are [n, C] values, in the order of the split's predictions."""
    header = json.dumps({"format": FORMAT, "columns": list(map(asdict, columns))})
    schema = pa.schema([(column.name, pa.float64()) for column in columns], {_HEADER: header})
    with replacing(file) as partial, parquet.ParquetWriter(partial, schema) as writer:
        for block in blocks:
            writer.write_table(pa.table(list(block.T.astype(np.float64)), schema=schema))


def read_columns(folder: Path, split: str) -> Columns | None:
    """None if the run stored none: it has no table, or is older than this file."""
    file = columns_file(folder, split)
    if not file.is_file():
        return None
    try:
        opened = parquet.ParquetFile(file)
        header = json.loads(opened.schema_arrow.metadata[_HEADER])
        version = header["format"]
        columns = [Column(**each) for each in header["columns"]] if version <= FORMAT else []
    except (OSError, ValueError, KeyError, TypeError):
        raise InputError(f"{file} is damaged.") from None
    if version > FORMAT:
        raise InputError(f"{file} has format {version}, from a newer Ensemblage. Upgrade.")

    def values_of(position: int) -> np.ndarray:
        name = columns[position].name
        return opened.read([name]).column(name).to_numpy()

    return Columns(columns, opened.metadata.num_rows, values_of)
