"""How far an input lies outside what training saw, which the members' outputs may not show."""

import itertools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Self

import numpy as np
from pydantic import ValidationError

from analysis.io.atomic import atomic_write
from analysis.io.errors import InputError
from analysis.io.progress import progress
from members.data.arrays import ArrayEncoder, ArraySplit
from members.data.base import Split
from members.data.encoder import Stored
from members.data.preprocessing import Preprocessor
from members.data.tabular.column import ScaledColumn
from members.data.tabular.encoder import TableEncoder

FILE, FORMAT = "input_range.json", 1
_MARGIN = 0.25
"""A number is far once it lies this fraction of its training range outside it."""
_RARE = 0.02
"""An unknown category counts only where at most this fraction of new rows would have one."""
_MOST_RANGES = 4096
"""An array with more numbers in an example has one range for all."""
_BLOCK_VALUES = 1 << 22


class InputRange(Stored):
    """Over the encoded features of a table or an array."""

    format: int = FORMAT
    numbers: list[int] | None
    """The features that hold numbers, with their `low` and `high` on train. None for all."""
    low: list[float]
    high: list[float]
    categories: list[tuple[int, int]]
    """The start and end of each column's features, which are all 0 for an unknown category."""

    @classmethod
    def fit(cls, preprocessor: Preprocessor, train: Split) -> Self | None:
        """None for images, Datasets, arrays of indices and whatever a backbone takes."""
        if type(preprocessor) is not Preprocessor:
            return None
        encoder = preprocessor.encoder
        if not isinstance(train, ArraySplit) or train.features.dtype.kind != "f":
            return None
        spans = []
        if isinstance(encoder, TableEncoder):
            stops = itertools.accumulate(column.width for column in encoder.columns)
            spans = list(itertools.pairwise([0, *stops]))
        columns = zip(getattr(encoder, "columns", ()), spans, strict=True)
        categories = [span for column, span in columns if not isinstance(column, ScaledColumn)]
        low, high, unknown = _summarise(train, categories)
        if isinstance(encoder, ArrayEncoder):
            if len(low) > _MOST_RANGES:
                low, high = low.min(keepdims=True), high.max(keepdims=True)
            return cls(numbers=None, low=low.tolist(), high=high.tolist(), categories=[])
        if not isinstance(encoder, TableEncoder):
            return None
        numbers = [start for start, _ in sorted(set(spans) - set(categories))]
        return cls(
            numbers=numbers,
            low=low[numbers].tolist(),
            high=high[numbers].tolist(),
            categories=list(itertools.compress(categories, unknown <= _RARE)),
        )

    def distances(self, split: Split, every: int = 1) -> np.ndarray:
        """For every so many rows: 0 for ordinary inputs.

        Otherwise by how many ranges the farthest number lies outside, plus the margin for each
        unknown category.
        """
        assert isinstance(split, ArraySplit)
        low, high = np.array(self.low), np.array(self.high)
        width, found = np.where(high > low, high - low, 1), []
        for block in _blocks(split, every):
            numbers = block if self.numbers is None else block[:, self.numbers]
            far = (np.maximum(low - numbers, numbers - high) / width).max(axis=1, initial=0)
            unknown = sum(~block[:, start:end].any(axis=1) for start, end in self.categories)
            found.append(np.where(far > _MARGIN, far, 0) + _MARGIN * unknown)
        return np.concatenate(found)

    def save(self, folder: Path) -> None:
        atomic_write(folder / FILE, self.model_dump_json().encode())

    @classmethod
    def load(cls, folder: Path) -> Self:
        try:
            found = cls.model_validate_json((folder / FILE).read_bytes())
        except (OSError, ValidationError):
            found = None
        if found is None or found.format > FORMAT:
            raise InputError(f"{folder / FILE} is missing, damaged or from a newer Ensemblage.")
        return found


def _blocks(split: ArraySplit, every: int = 1) -> Iterator[np.ndarray]:
    """[n, features] at a time, since a split may be on disk."""
    width = math.prod(split.features.shape[1:])
    step = every * max(1, _BLOCK_VALUES // width)
    for start in range(0, max(1, len(split)), step):
        yield split.features[start : start + step : every].reshape(-1, width)


def _summarise(
    train: ArraySplit, categories: list[tuple[int, int]]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each feature's least and greatest value, and the unknown fraction of each category column.

    That is, of new rows: those unknown in training, and by Good and Turing those seen only once.
    """
    width = math.prod(train.features.shape[1:])
    low, high = np.full(width, np.inf), np.full(width, -np.inf)
    filled = np.zeros(width, np.int64)
    with progress("Measuring the range of the inputs", len(train)) as advance:
        for block in _blocks(train):
            low, high = np.minimum(low, block.min(axis=0)), np.maximum(high, block.max(axis=0))
            filled += np.count_nonzero(block, axis=0)
            advance(len(block))
    # A row fills at most one of a category's features.
    counts = [filled[start:stop] for start, stop in categories]
    unknown = [len(train) - each.sum() + np.count_nonzero(each == 1) for each in counts]
    return low, high, np.array(unknown) / len(train)
