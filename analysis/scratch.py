"""Arrays over the examples. Large ones lie in temporary files, which the kernel can page out."""

import math
import os
import tempfile
from collections.abc import Iterator, Mapping

import numpy as np
from numpy.typing import DTypeLike

from analysis.io.errors import InputError
from analysis.io.memory import require_memory

LARGEST_IN_MEMORY = 8 << 20
# Numbers per chunk: small enough that its float64 temporaries stay near the CPU's cache.
CHUNK_VALUES = 1 << 20
_BYTES_PER_COPY = 1 << 22
# What sorting and the other steps over all examples hold at their peak.
_BYTES_PER_EXAMPLE, _BYTES_PER_FURTHER_LABEL = 80, 24


def require_room_to_analyse(examples: int, labels: int = 1) -> None:
    """`labels` is the number of labels or targets that each example has."""
    what = f"Analysing {examples:,} examples"
    needed = examples * (_BYTES_PER_EXAMPLE + (labels - 1) * _BYTES_PER_FURTHER_LABEL)
    require_memory(needed, what, "Use a sample of them")


def scratch_array(shape: tuple[int, ...], dtype: DTypeLike = np.float64) -> np.ndarray:
    """Like `np.empty`. The file has no name, so it goes with the array, or a killed process."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if size <= LARGEST_IN_MEMORY:
        return np.empty(shape, dtype)
    try:
        with tempfile.TemporaryFile() as file:
            # Reserved now, since a full disk would later end the process without a word.
            if hasattr(os, "posix_fallocate"):
                os.posix_fallocate(file.fileno(), 0, size)
            return np.asarray(np.memmap(file, dtype, "r+", shape=shape))
    except OSError as error:
        raise InputError(
            f"The analysis needs a further {size / 1e6:,.0f} MB in {tempfile.gettempdir()}: "
            f"{error.strerror}. Set TMPDIR to a folder on a disk with more room."
        ) from None


def slices(count: int, step: int) -> Iterator[slice]:
    """Consecutive slices that cover `count` places."""
    for start in range(0, count, step):
        yield slice(start, min(start + step, count))


def take(values: np.ndarray, examples: np.ndarray, axis: int = 0) -> np.ndarray:
    """The values at these positions along an axis; `values` itself if that is all, in order."""
    count = values.shape[axis]
    if len(examples) == count and (examples[1:] > examples[:-1]).all():
        return values
    shape = (*values.shape[:axis], len(examples), *values.shape[axis + 1 :])
    taken = scratch_array(shape, values.dtype)
    step = max(1, _BYTES_PER_COPY * count // max(1, values.nbytes))
    for part in slices(len(examples), step):
        np.moveaxis(taken, axis, 0)[part] = np.moveaxis(values, axis, 0)[examples[part]]
    return taken


class ExampleArrays(dict[str, np.ndarray]):
    """Named arrays with the examples along one axis, filled a part at a time."""

    def __init__(self, examples: int, axis: int = 0) -> None:
        self._examples, self._axis = examples, axis

    def fill(self, part: slice, pieces: Mapping[str, np.ndarray]) -> None:
        before = (slice(None),) * self._axis
        for name, piece in pieces.items():
            if name not in self:
                shape = list(piece.shape)
                shape[self._axis] = self._examples
                self[name] = scratch_array(tuple(shape), piece.dtype)
            elif not np.can_cast(piece.dtype, self[name].dtype):  # As whole numbers, then NaN.
                self[name] = self[name].astype(np.result_type(self[name], piece))
            self[name][*before, part] = piece
