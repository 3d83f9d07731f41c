"""The order of training examples that lie on disk."""

import bisect
import math

import numpy as np

from members.data.base import Split
from members.data.batches import BatchSampler
from members.seeds import derive_seed

BLOCK_ROWS, WINDOW_BLOCKS = 4_096, 64


class BlockSampler(BatchSampler):
    """For examples that lie on disk in random order. Its memory does not grow with them.

    Each epoch shuffles the blocks, and then the rows within each window of blocks, so that
    the steps of any moment read only a small part of the files.
    """

    def __init__(self, examples: int, batch_size: int, epochs: int, seed: int) -> None:
        super().__init__(examples, batch_size, epochs, seed)
        self._block_rows, self._window_blocks = BLOCK_ROWS, WINDOW_BLOCKS
        self._epoch = -1
        self._windows: dict[int, np.ndarray] = {}

    def rows(self, step: int) -> np.ndarray:
        epoch, position = divmod(step, self.steps_per_epoch)
        if epoch != self._epoch:
            self._begin(epoch)
        start = position * self.batch_size
        stop = self.examples if position == self.steps_per_epoch - 1 else start + self.batch_size
        parts = []
        window = bisect.bisect_right(self._starts, start) - 1
        while start < stop:
            first = self._starts[window]
            parts.append(self._window(window)[start - first : stop - first])
            window += 1
            start = self._starts[window]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def _begin(self, epoch: int) -> None:
        self._epoch, self._windows = epoch, {}
        count = math.ceil(self.examples / self._block_rows)
        self._blocks = self._shuffler("blocks").permutation(count)
        sizes = np.minimum(self._block_rows, self.examples - self._blocks * self._block_rows)
        of_windows = np.add.reduceat(sizes, np.arange(0, count, self._window_blocks))
        self._starts = [0, *np.cumsum(of_windows).tolist()]

    def _window(self, number: int) -> np.ndarray:
        if number not in self._windows:
            blocks = self._blocks[number * self._window_blocks :][: self._window_blocks]
            rows = (blocks[:, None] * self._block_rows + np.arange(self._block_rows)).ravel()
            # The one before stays, as a batch may lie in both.
            self._windows = {n: kept for n, kept in self._windows.items() if n == number - 1}
            self._windows[number] = self._shuffler(number).permutation(rows[rows < self.examples])
        return self._windows[number]

    def _shuffler(self, part: int | str) -> np.random.RandomState:
        return np.random.RandomState(derive_seed(self.seed, "order", self._epoch, part) % 2**32)


def sampler_for(split: Split, batch_size: int, epochs: int, seed: int) -> BatchSampler:
    kind = BlockSampler if split.is_shuffled else BatchSampler
    return kind(len(split), batch_size, epochs, seed)
