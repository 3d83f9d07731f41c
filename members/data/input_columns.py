"""A model's inputs as the user's columns: their decoded values, and the features of any values."""

from abc import ABC, abstractmethod

import numpy as np

from analysis.io.columns import Column
from members.data.arrays import ArrayEncoder, ArraySplit
from members.data.base import Split
from members.data.preprocessing import Preprocessor
from members.data.tabular.encoder import TableEncoder


class InputColumns(ABC):
    columns: list[Column]
    time: str | None = None
    """The column of data.time, if it is an input."""

    @abstractmethod
    def available(self, split: Split) -> int:
        """How many of the first rows have values. On disk, training keeps those of a sample."""

    @abstractmethod
    def values(self, split: Split, rows: np.ndarray | slice = slice(None)) -> np.ndarray:
        """[n, C] float64, as `Column` describes them."""

    @abstractmethod
    def features(self, values: np.ndarray) -> np.ndarray:
        """[n, F] what the members take for [n, C] values."""


def input_columns(preprocessor: Preprocessor) -> InputColumns | None:
    """None unless the members take a table, or rows of numbers, with no backbone."""
    encoder = preprocessor.encoder
    if type(preprocessor) is not Preprocessor:
        return None
    if isinstance(encoder, TableEncoder):
        return _TableColumns(encoder)
    if isinstance(encoder, ArrayEncoder) and len(encoder.shape) == 1 and not encoder.integers:
        return _ArrayColumns(encoder)
    return None


class _TableColumns(InputColumns):
    def __init__(self, encoder: TableEncoder) -> None:
        self._encoder, self.columns = encoder, []
        for column in encoder.columns:
            if column.kind == "category" or column.kind == "embedded":
                self.columns.append(Column(column.name, "category", list(column.categories)))
            else:
                self.columns.append(Column(column.name, column.kind))
            if column.kind == "date" and column.is_time:
                self.time = column.name

    def available(self, split: Split) -> int:
        values = getattr(split, "values", None)
        return 0 if values is None else len(values)

    def values(self, split: Split, rows: np.ndarray | slice = slice(None)) -> np.ndarray:
        assert isinstance(split, ArraySplit) and split.values is not None
        return np.asarray(split.values)[rows]

    def features(self, values: np.ndarray) -> np.ndarray:
        return self._encoder.features(values)


class _ArrayColumns(InputColumns):
    """The columns are named by their position."""

    def __init__(self, encoder: ArrayEncoder) -> None:
        self._mean, self._scale = np.array(encoder.mean), np.array(encoder.scale)
        self.columns = [Column(str(position)) for position in range(encoder.shape[0])]

    def available(self, split: Split) -> int:
        return len(split)

    def values(self, split: Split, rows: np.ndarray | slice = slice(None)) -> np.ndarray:
        assert isinstance(split, ArraySplit)
        return split.features[rows] * self._scale + self._mean

    def features(self, values: np.ndarray) -> np.ndarray:
        return ((values - self._mean) / self._scale).astype(np.float32)
