"""The batches of a split. Each follows from the seed and the step, on any worker."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from members.data.base import Inputs, Split
from members.seeds import derive_seed


@dataclass(slots=True)
class Batch:
    inputs: Inputs
    """Of the n examples, and then of any unlabelled ones."""
    targets: Tensor
    """[n] class indices, or [n, D] standardised values."""
    rows: np.ndarray
    """[n] positions in the split."""
    weights: Tensor | None = None
    """[m, n] for each member and example, [1, n] if alike for all members, None if equal."""
    step: int | None = None
    """None in evaluation."""


class BatchSampler:
    """Visits every example once an epoch, in an order of that epoch's own."""

    def __init__(self, examples: int, batch_size: int, epochs: int, seed: int) -> None:
        self.examples, self.batch_size, self.seed = examples, batch_size, seed
        # Batch norm cannot train on one row, so a lone last row joins the batch before.
        lone_row = examples % batch_size == 1 and examples > 1
        self.steps_per_epoch = math.ceil(examples / batch_size) - lone_row
        self.total_steps = epochs * self.steps_per_epoch
        self._order: tuple[int, np.ndarray] | None = None

    def rows(self, step: int) -> np.ndarray:
        epoch, position = divmod(step, self.steps_per_epoch)
        if self._order is None or self._order[0] != epoch:
            # RandomState, because NumPy promises its stream across versions.
            shuffler = np.random.RandomState(derive_seed(self.seed, "order", epoch) % 2**32)
            self._order = epoch, shuffler.permutation(self.examples)
        end = None if position == self.steps_per_epoch - 1 else (position + 1) * self.batch_size
        return self._order[1][position * self.batch_size : end]


class BatchLoader:
    """Puts batches on a device. `targets` are [N, ...] and `weights` [m or 1, N], as in Batch."""

    def __init__(
        self,
        split: Split,
        targets: np.ndarray,
        device: torch.device,
        weights: np.ndarray | None = None,
        unlabelled: Split | None = None,
    ) -> None:
        self._split, self._targets, self._weights = split.to(device), targets, weights
        self._unlabelled = None if unlabelled is None else unlabelled.to(device)
        self._device = None if device.type == "cpu" else device

    def training(self, sampler: BatchSampler, start: int, stop: int) -> Iterator[Batch]:
        """The augmented batches of steps start to stop - 1."""
        for step in range(start, stop):
            batch = self._batch(sampler.rows(step), derive_seed(sampler.seed, "augment", step))
            batch.step = step
            if self._unlabelled is not None:
                seed, total = derive_seed(sampler.seed, "unlabelled", step), len(self._unlabelled)
                # With replacement, which costs the same for any number of examples.
                rows = np.random.RandomState(seed % 2**32).randint(
                    total, size=min(total, sampler.batch_size)
                )
                batch.inputs = join_inputs([batch.inputs, self._unlabelled.inputs(rows, seed >> 1)])
            yield batch

    def evaluation(self, rows: np.ndarray, batch_size: int) -> Iterator[Batch]:
        for first in range(0, len(rows), batch_size):
            yield self._batch(rows[first : first + batch_size], None)

    def _batch(self, rows: np.ndarray, seed: int | None) -> Batch:
        weights = None if self._weights is None else self._send(self._weights.take(rows, axis=1))
        targets = self._send(self._targets.take(rows, axis=0))
        return Batch(self._split.inputs(rows, seed), targets, rows, weights)

    def _send(self, array: np.ndarray) -> Tensor:
        tensor = torch.from_numpy(array)
        if self._device is None:
            return tensor
        return tensor.pin_memory().to(self._device, non_blocking=True)


def map_inputs(function: Callable[[Tensor], Tensor], inputs: Inputs) -> Inputs:
    if isinstance(inputs, Tensor):
        return function(inputs)
    if isinstance(inputs, dict):
        return {name: function(part) for name, part in inputs.items()}
    return tuple(function(part) for part in inputs)


def split_inputs(inputs: Inputs, size: int) -> list[Inputs]:
    """Batches of at most `size` examples."""
    if isinstance(inputs, Tensor):
        return list(inputs.split(size))
    if isinstance(inputs, dict):
        parts = zip(*(part.split(size) for part in inputs.values()), strict=True)
        return [dict(zip(inputs, each, strict=True)) for each in parts]
    return list(zip(*(part.split(size) for part in inputs), strict=True))


def join_inputs(batches: Sequence[Any]) -> Inputs:
    """One batch from several of the same structure."""
    first = batches[0]
    if isinstance(first, dict):
        return {name: _join([batch[name] for batch in batches]) for name in first}
    if isinstance(first, tuple):
        return tuple(_join(parts) for parts in zip(*batches, strict=True))
    return _join(batches)


def _join(parts: Sequence[Tensor]) -> Tensor:
    """Pads batches of tokens, [n, L], with zeros to the longest."""
    if parts[0].ndim == 2 and not parts[0].is_floating_point():
        longest = max(part.shape[1] for part in parts)
        parts = [torch.nn.functional.pad(part, (0, longest - part.shape[1])) for part in parts]
    return torch.cat(list(parts))
