"""Unlabelled inputs made from the training inputs, for users who have no others."""

import numpy as np
import torch

from analysis.io.errors import InputError
from members.data.base import Split, to_device


class ShuffledSplit(Split):
    """Each cell of an example comes from one of two training examples.

    A cell is a column of a table, whatever its number of features, or a pixel.
    """

    def __init__(self, train: Split, feature_columns: np.ndarray | None) -> None:
        self._train, self.targets, self.rows = train, train.targets, train.rows
        example = train.inputs(np.arange(1))
        if not isinstance(example, torch.Tensor):
            raise InputError("data.unlabelled=shuffled needs examples that are one tensor each.")
        shape = (1, *example.shape[2:]) if example.ndim == 4 else example.shape[1:]
        every = np.arange(np.prod(shape)).reshape(shape)
        self._cells = every if feature_columns is None else feature_columns

    @property
    def is_lazy(self) -> bool:
        return self._train.is_lazy

    def inputs(self, indices: np.ndarray, seed: int | None = None) -> torch.Tensor:
        rng = np.random.RandomState((seed or 0) % 2**32)
        others = rng.randint(len(self), size=len(indices))
        own, other = (self._train.inputs(rows, seed) for rows in (indices, others))
        assert isinstance(own, torch.Tensor) and isinstance(other, torch.Tensor)
        swapped = rng.rand(len(indices), self._cells.max() + 1) < 0.5
        return torch.where(to_device(swapped[:, self._cells], own.device), other, own)

    def shard_inputs(self, indices: np.ndarray, seed: int, positions: np.ndarray) -> torch.Tensor:
        whole = self.inputs(indices, seed)
        return whole[to_device(positions, whole.device)]

    def to(self, device: torch.device, fraction: float = 1.0) -> Split:
        return ShuffledSplit(self._train.to(device, fraction), self._cells)
