"""The batches of a split. Each follows from the seed and the step, on any worker."""

import math
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from members.data.base import Inputs, Split, to_device
from members.data.example_weights import BatchWeights
from members.data.prefetch import Prefetcher
from members.seeds import derive_seed


@dataclass(slots=True)
class Batch:
    inputs: Inputs
    """Of the n examples, and then of any unlabelled ones."""
    targets: Tensor
    """[n] class indices, or [n, D] standardised values."""
    rows: np.ndarray
    """Their positions in the split, without those that only pad a shard."""
    weights: Tensor | None = None
    """[m or 1, n] each example's part of a member's loss on the whole batch. None for 1 / n."""
    step: int | None = None
    """None in evaluation."""
    unlabelled_weights: Tensor | None = None
    """[1, u] the same for the unlabelled examples."""


class Shard(NamedTuple):
    """One worker's part of each batch, where several workers train the same members."""

    rank: int = 0
    of: int = 1

    def size(self, examples: int) -> int:
        """The same for all shards, and enough for batch norm."""
        return examples if self.of == 1 or not examples else max(2, -(-examples // self.of))

    def positions(self, examples: int) -> tuple[np.ndarray, np.ndarray]:
        """Its positions in a batch, and whether each is its own or only pads it."""
        positions = np.arange(size := self.size(examples)) + self.rank * size
        return positions % examples, positions < examples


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
    """Puts batches on a device. `targets` are [N, ...]; `weights` gives those of a batch."""

    def __init__(
        self,
        split: Split,
        targets: np.ndarray,
        device: torch.device,
        weights: BatchWeights | None = None,
        unlabelled: Split | None = None,
        shard: Shard = Shard(),  # noqa: B008
        prefetcher: Prefetcher | None = None,
        device_fraction: float = 1.0,
    ) -> None:
        self._targets, self._weights, self._shard = targets, weights, shard
        self._move = partial(to_device, device=device)
        self._send: Callable[[np.ndarray], Tensor] = (
            torch.from_numpy if device.type == "cpu" else self._move
        )
        self._prefetcher = (prefetcher or Prefetcher()) if split.is_lazy else None
        if not split.is_lazy:  # Otherwise its batches are made on the host.
            split = split.to(device, device_fraction)
            unlabelled = None if unlabelled is None else unlabelled.to(device, device_fraction)
        self._split, self._unlabelled = split, unlabelled
        self._stream: Generator[Inputs, None, None] | None = None
        self._next_step: int | None = None
        self._stream_end = 0

    def training(self, sampler: BatchSampler, start: int, stop: int) -> Iterator[Batch]:
        """The augmented batches of steps start to stop - 1. Loader processes read on from there."""
        if self._stream is None or start != self._next_step or stop > self._stream_end:
            self.close()
            # Under a time limit, training may go on beyond the sampler's epochs.
            self._stream_end = sampler.total_steps if stop <= sampler.total_steps else 2 * stop
            steps = range(start, self._stream_end)
            self._stream = self._read(partial(self._training_inputs, sampler), steps)
        for step in range(start, stop):
            inputs, rows, self._next_step = next(self._stream), sampler.rows(step), step + 1
            weights = None if self._weights is None else self._weights(rows)
            if self._shard.of > 1:
                yield self._sharded(inputs, rows, weights, step, sampler)
            else:
                sent = None if weights is None else self._send(weights)
                yield Batch(inputs, self._send(self._targets.take(rows, axis=0)), rows, sent, step)

    def evaluation(self, rows: np.ndarray, batch_size: int) -> Iterator[Batch]:
        parts = [rows[first : first + batch_size] for first in range(0, len(rows), batch_size)]
        for inputs, part in zip(self._read(self._split.inputs, parts), parts, strict=True):
            yield Batch(inputs, self._send(self._targets.take(part, axis=0)), part)

    def close(self) -> None:
        """Ends the loader processes."""
        if self._stream is not None:
            self._stream.close()
        self._stream = None

    def _read(
        self, read: Callable[[Any], Inputs], tasks: Sequence[Any]
    ) -> Generator[Inputs, None, None]:
        if self._prefetcher is None:
            return (read(task) for task in tasks)
        return (map_inputs(self._move, inputs) for inputs in self._prefetcher.map(read, tasks))

    def _training_inputs(self, sampler: BatchSampler, step: int) -> Inputs:
        seed = derive_seed(sampler.seed, "augment", step)
        inputs = self._own_inputs(self._split, sampler.rows(step), seed)
        if self._unlabelled is None:
            return inputs
        seed, total = derive_seed(sampler.seed, "unlabelled", step), len(self._unlabelled)
        # With replacement, which costs the same for any number of examples.
        stream = np.random.RandomState(seed % 2**32)
        rows = stream.randint(total, size=min(total, sampler.batch_size))
        return join_inputs([inputs, self._own_inputs(self._unlabelled, rows, seed >> 1)])

    def _own_inputs(self, split: Split, rows: np.ndarray, seed: int) -> Inputs:
        if self._shard.of == 1:
            return split.inputs(rows, seed)
        return split.shard_inputs(rows, seed, self._shard.positions(len(rows))[0])

    def _sharded(
        self,
        inputs: Inputs,
        rows: np.ndarray,
        weights: np.ndarray | None,
        step: int,
        sampler: BatchSampler,
    ) -> Batch:
        def own_weights(count: int, whole: np.ndarray | None) -> Tensor:
            positions, is_own = self._shard.positions(count)
            own = is_own[None] / count if whole is None else is_own * whole[:, positions]
            return self._send(own.astype(np.float32))

        positions, is_own = self._shard.positions(len(rows))
        targets = self._send(self._targets.take(rows[positions], axis=0))
        batch = Batch(
            inputs, targets, rows[positions[is_own]], own_weights(len(rows), weights), step
        )
        if self._unlabelled is not None:
            count = min(len(self._unlabelled), sampler.batch_size)
            batch.unlabelled_weights = own_weights(count, None)
        return batch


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
