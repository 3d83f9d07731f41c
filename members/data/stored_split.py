"""A split whose examples stay on disk, and the order in which they lie there."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from analysis.io.memory import require_memory
from members.data.arrays import ArraySplit
from members.data.store import MappedArray

_SHARD_ROWS, _MOST_SHARDS = 65_536, 1_024


class OneHotLayout:
    """Keeps each one-hot category of a row as one integer, and expands it again in a batch.

    Args:
        spans: The start and stop of each category's features, in order.
    """

    def __init__(self, width: int, spans: Sequence[Sequence[int]]) -> None:
        self.width, self.spans = width, [(start, stop) for start, stop in spans]
        starts = [0, *(stop for _, stop in self.spans)]
        stops = [*(start for start, _ in self.spans), width]
        self._runs: list[tuple[slice, slice]] = []
        """Each run of other features, and its place among the numbers."""
        self.numbers = 0
        for start, stop in zip(starts, stops, strict=True):
            if start < stop:
                place = slice(self.numbers, self.numbers + stop - start)
                self._runs.append((slice(start, stop), place))
                self.numbers = place.stop

    def compact(self, features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """[n, numbers] float32, and [n, categories] the feature that is 1, or -1 for none."""
        numbers = np.empty((len(features), self.numbers), np.float32)
        for run, place in self._runs:
            numbers[:, place] = features[:, run]
        codes: np.ndarray = np.empty((len(features), len(self.spans)), self.code_type)
        for column, (start, stop) in enumerate(self.spans):
            own = features[:, start:stop]
            codes[:, column] = np.where(own.any(axis=1), start + own.argmax(axis=1), -1)
        return numbers, codes

    def expand(self, numbers: np.ndarray, codes: np.ndarray) -> np.ndarray:
        """[n, width] float32."""
        features = np.zeros((len(numbers), self.width), np.float32)
        for run, place in self._runs:
            features[:, run] = numbers[:, place]
        ones = codes + np.arange(0, features.size, self.width)[:, None]
        features.ravel()[ones[codes >= 0]] = 1
        return features

    @property
    def code_type(self) -> type:
        return np.int16 if self.width < 2**15 else np.int32


class StoredFeatures:
    """Stands for an [N, width] float32 array, of which only the rows asked for are ever made."""

    ndim, dtype = 2, np.dtype(np.float32)

    def __init__(self, numbers: MappedArray, codes: MappedArray, layout: OneHotLayout) -> None:
        self.numbers, self.codes, self.layout = numbers, codes, layout
        self.shape = len(numbers), layout.width
        self.size = len(numbers) * layout.width
        self.nbytes = self.size * self.dtype.itemsize

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, rows: np.ndarray | slice) -> np.ndarray:
        return self.layout.expand(np.asarray(self.numbers)[rows], np.asarray(self.codes)[rows])

    def take(self, rows: np.ndarray, axis: int = 0) -> np.ndarray:
        """Like indexing with row numbers, and faster."""
        numbers, codes = np.asarray(self.numbers), np.asarray(self.codes)
        return self.layout.expand(numbers.take(rows, axis), codes.take(rows, axis))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        require_memory(self.nbytes, "Holding all the encoded rows", "Set data.limit")
        return self[:].astype(dtype or self.dtype, copy=False)


class ScaledFeatures:
    """Stands for (features - mean) / scale in the same way."""

    ndim, dtype = 2, np.dtype(np.float32)

    def __init__(self, features: MappedArray, mean: list[float], scale: list[float]) -> None:
        self._features, self.shape = features, features.shape
        self._mean, self._scale = np.array(mean, np.float32), np.array(scale, np.float32)

    def __len__(self) -> int:
        return len(self._features)

    def __getitem__(self, rows: np.ndarray | slice) -> np.ndarray:
        return (np.asarray(self._features)[rows] - self._mean) / self._scale

    def take(self, rows: np.ndarray, axis: int = 0) -> np.ndarray:
        return self[rows]


class StoredSplit(ArraySplit):
    """Its features, and whatever else it has for each example, are mapped from a store.

    Where training rows are shuffled, only the first of them have `values`.
    """

    is_on_disk = True
    pool: "StoredSplit | None" = None
    """In a training split: it and the validation split as one, since they lie side by side."""

    def __init__(self, features: Any, identities: np.ndarray | None = None) -> None:
        # Without the base class's placeholders, which would take memory for every row.
        self.features, self._identities = features, identities
        self.device, self._resident, self._on_cpu = torch.device("cpu"), None, True

    def identities(self) -> np.ndarray:
        return super().identities() if self._identities is None else self._identities

    def _bulk(self) -> None:  # type: ignore[override]
        return None


class Shuffle:
    """Gives rows that arrive in order a random place, without ever holding them all.

    They are dealt to shards like cards, each round from a random shard on, so that a shard
    samples the whole of a sorted file evenly. Then each shard is shuffled in memory.
    """

    def __init__(self, rows: int, seed: int) -> None:
        self._shards = int(np.clip(-(-rows // _SHARD_ROWS), 1, _MOST_SHARDS))
        rounds, left = divmod(rows, self._shards)
        sizes = rounds + (np.arange(self._shards) < left).astype(np.int64)
        self._bounds = np.concatenate([[0], np.cumsum(sizes)])
        self._rng = np.random.RandomState(seed % 2**32)
        # The last round is incomplete, and goes to the first shards.
        self._first_shard = np.append(self._rng.randint(self._shards, size=rounds), 0)

    def places(self, arrivals: np.ndarray) -> np.ndarray:
        """Where to write the rows that are the so-manieth to arrive."""
        turn, seat = np.divmod(arrivals, self._shards)
        return self._bounds[(seat + self._first_shard[turn]) % self._shards] + turn

    def shard_end(self, rows: int) -> int:
        """The end of the first shards that hold so many rows, or of all."""
        return int(self._bounds[min(int(np.searchsorted(self._bounds, rows)), self._shards)])

    def finish(self, arrays: Sequence[np.ndarray], advance: Callable[[int], None]) -> None:
        """Shuffles each shard in place, alike in all the arrays that reach that far."""
        for start, stop in itertools.pairwise(self._bounds.tolist()):
            order = self._rng.permutation(stop - start)
            for array in arrays:
                if stop <= len(array):
                    array[start:stop] = array[start:stop].take(order, axis=0)
            advance(stop - start)
