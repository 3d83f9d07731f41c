"""Cross-validation bagging: training and validation examples as one pool, cut into folds."""

import dataclasses
from typing import Any

import numpy as np
import torch

from analysis.io.errors import InputError
from members.data.arrays import ArraySplit
from members.data.base import Inputs, Split, to_device
from members.data.batches import join_inputs, map_inputs
from members.data.loading import Data
from members.data.stored_split import StoredSplit
from members.seeds import derive_seed


def with_folds(data: Data, count: int, seed: int) -> Data:
    """The same data, with the pool as both its training and its validation split.

    No label decides a fold, so that a fold's members cannot depend on its held-out labels.
    """
    if data.provenance["train"].ordered:
        raise InputError(
            "ensemble.folds would train on later rows than it validates on (data.time)."
        )
    pool = join_splits(data.splits["train"], data.splits["validation"])
    groups = None if pool.groups is None else np.unique(pool.groups)
    units = len(pool if groups is None else groups)
    if units < count:
        what = "examples" if groups is None else "groups"
        raise InputError(f"ensemble.folds={count}, but there are only {units} {what}.")
    folds = np.random.RandomState(derive_seed("folds", seed) % 2**32).permutation(units)
    folds %= count
    if groups is not None and pool.groups is not None:
        folds = folds[np.searchsorted(groups, pool.groups)]
    return dataclasses.replace(
        data,
        splits=data.splits | {"train": pool, "validation": pool},
        provenance=data.provenance
        | {"validation": dataclasses.replace(data.provenance["validation"], input_ids=None)},
        folds=folds,
        notes=[*data.notes, f"{count} folds over the {len(pool):,} train and validation examples."],
    )


class _JoinedSplit(Split):
    def __init__(self, first: Split, second: Split) -> None:
        self._first, self._second = first, second

    @property
    def is_lazy(self) -> bool:
        return self._first.is_lazy

    def inputs(self, indices: np.ndarray, seed: int | None = None) -> Inputs:
        later = indices >= len(self._first)
        parts = [(self._first, indices[~later]), (self._second, indices[later] - len(self._first))]
        joined = join_inputs([split.inputs(rows, seed) for split, rows in parts if len(rows)])
        order = np.argsort(np.argsort(later, kind="stable"))
        return map_inputs(lambda tensor: tensor[to_device(order, tensor.device)], joined)

    def to(self, device: torch.device, fraction: float = 1.0) -> Split:
        moved = _JoinedSplit(self._first.to(device, fraction), self._second.to(device, fraction))
        vars(moved).update(vars(self) | vars(moved))
        return moved


def join_splits(first: Split, second: Split) -> Split:
    """The examples of the first, then those of the second."""
    if not len(second):
        return first
    if isinstance(first, StoredSplit) and first.pool is not None:
        return first.pool
    pool: Split = _JoinedSplit(first, second)
    if type(first) is type(second) is ArraySplit:
        pool = ArraySplit(np.concatenate([first.features, second.features]))
        if first.values is not None and second.values is not None:
            pool.values = np.concatenate([first.values, second.values])

    def both(one: np.ndarray, other: np.ndarray | None, default: Any) -> np.ndarray:
        return np.concatenate([one, np.full(len(second), default) if other is None else other])

    pool.targets = np.concatenate([first.targets, second.targets])
    pool.rows = np.concatenate([first.rows, second.rows])
    if first.weights is not None:
        pool.weights = both(first.weights, second.weights, first.weights.mean())
    if first.groups is not None:
        if second.groups is None:
            raise InputError("With ensemble.folds, the validation examples need data.group too.")
        pool.groups = both(first.groups, second.groups, None)
    return pool
