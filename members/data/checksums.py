"""Notices a changed Dataset, whose inputs are slow to read and may differ in their last bits."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from members.data.datasets import DatasetSplit

# A split is read up to so many examples and numbers, spread evenly, but for at least one block.
_MOST_EXAMPLES, _MOST_VALUES, _BLOCK = 8192, 2**23, 64
_TOLERANCE = 1e-5


class Checksums(NamedTuple):
    """A weighted sum and the norm of each block of the `checked` among so many `examples`."""

    examples: int
    checked: int
    sums: list[float]
    norms: list[float]

    def agree_with(self, other: "Checksums") -> bool:
        if len(self.sums) != len(other.sums):
            return False
        gaps = np.abs(np.subtract([self.sums, self.norms], [other.sums, other.norms]))
        return bool(np.all(gaps <= _TOLERANCE * np.array(other.norms)))


def checksums_of(splits: Iterable[object]) -> Checksums | None:
    """None if no split is a Dataset."""
    datasets = [split for split in splits if isinstance(split, DatasetSplit) and len(split)]
    if not datasets:
        return None
    checked, sums, norms = 0, [], []
    for split in datasets:
        size = max(1, sum(map(math.prod, split.encoder.shapes.values())))
        count = min(len(split), _MOST_EXAMPLES, max(_BLOCK, _MOST_VALUES // size))
        rows = np.linspace(0, len(split) - 1, count).round().astype(np.int64)
        checked += count
        for block in np.split(rows, range(_BLOCK, count, _BLOCK)):
            for tensor in split.stacked(block, None).values():
                values = np.nan_to_num(tensor.cpu().double().numpy().ravel(), posinf=1, neginf=-1)
                sums.append(float(values @ np.cos(np.arange(len(values)))))
                norms.append(float(np.linalg.norm(values)))
    return Checksums(sum(map(len, datasets)), checked, sums, norms)
