"""How far an input lies outside what training saw, which the members' outputs may not show."""

from pathlib import Path
from typing import Self

import numpy as np
from pydantic import ValidationError

from analysis.io.atomic import atomic_write
from analysis.io.errors import InputError
from members.data.arrays import ArrayEncoder, ArraySplit
from members.data.base import Split
from members.data.encoder import Stored
from members.data.preprocessing import Preprocessor
from members.data.tabular.columns import NumberColumn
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
        features = train.features.reshape(len(train), -1)
        low, high = features.min(axis=0), features.max(axis=0)
        if isinstance(encoder, ArrayEncoder):
            if len(low) > _MOST_RANGES:
                low, high = low.min(keepdims=True), high.max(keepdims=True)
            return cls(numbers=None, low=low.tolist(), high=high.tolist(), categories=[])
        if not isinstance(encoder, TableEncoder):
            return None
        numbers, categories, start = [], [], 0
        for column in encoder.columns:
            if isinstance(column, NumberColumn):
                numbers.append(start)
            elif _unknown_fraction(features[:, start : start + column.width]) <= _RARE:
                categories.append((start, start + column.width))
            start += column.width
        low, high = low[numbers].tolist(), high[numbers].tolist()
        return cls(numbers=numbers, low=low, high=high, categories=categories)

    def distances(self, split: Split) -> np.ndarray:
        """[N] 0 for ordinary inputs.

        Otherwise by how many ranges the farthest number lies outside, plus the margin for each
        unknown category.
        """
        assert isinstance(split, ArraySplit)
        features = split.features.reshape(len(split), -1)
        low, high = np.array(self.low), np.array(self.high)
        width, found = np.where(high > low, high - low, 1), []
        for block in np.array_split(features, 1 + features.size // _BLOCK_VALUES):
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


def _unknown_fraction(block: np.ndarray) -> float:
    """Of new rows: those unknown in training, and by Good and Turing those seen only once."""
    once = (np.count_nonzero(block, axis=0) == 1).sum()
    return float(((~block.any(axis=1)).sum() + once) / len(block))
