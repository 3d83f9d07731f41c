"""Joins a backbone's features with the other columns of their rows."""

import copy
from collections.abc import Sequence
from typing import Self

import numpy as np
import torch
from torch import Tensor

from members.backbones.splits import same_examples
from members.data.arrays import ArraySplit
from members.data.base import Inputs, Split
from members.data.encoder import Encoder
from members.data.multimodal import MultimodalEncoder, MultimodalSplit
from members.data.text import TextEncoder


def join_features(features: Sequence[Tensor], columns: Tensor) -> Tensor:
    """[n, K * D + K + F] from K of [n, D], and the [n, K + F] columns of a MultimodalSplit.

    The features of a missing text or image become 0, which is their mean.
    """
    kept = [part * (1 - columns[:, k, None]) for k, part in enumerate(features)]
    return torch.cat([*kept, columns], dim=1)


def content_encoder(encoder: Encoder) -> Encoder | None:
    """The encoder of what a backbone reads. None for texts, which need none."""
    if isinstance(encoder, MultimodalEncoder):
        return encoder.images
    return None if isinstance(encoder, TextEncoder) else encoder


def contents_of(split: Split) -> list[Split]:
    """The parts of it that a backbone reads."""
    return list(split.contents) if isinstance(split, MultimodalSplit) else [split]


def present_rows(split: Split, content: int) -> np.ndarray:
    """[N] whether each row has that one of its contents."""
    if isinstance(split, MultimodalSplit):
        return np.asarray(split.columns[:, content] == 0)
    return np.ones(len(split), bool)


def with_columns(contents: list[Split], source: Split, are_features: bool) -> Split:
    """What members take of `source`, given what became of its `contents_of`."""
    if not isinstance(source, MultimodalSplit):
        (only,) = contents
        return only
    joined = ColumnsSplit(contents, ArraySplit(source.columns), are_features)
    if all(type(content) is ArraySplit for content in contents):  # Then one lookup serves a batch.
        return same_examples(ArraySplit(np.asarray(joined.inputs(np.arange(len(source))))), source)
    return same_examples(joined, source)


class ColumnsSplit(Split):
    """Serves joined features, or else a tuple of the backbone's inputs and then the columns."""

    def __init__(self, contents: list[Split], columns: Split, are_features: bool) -> None:
        self._contents, self._columns, self._are_features = contents, columns, are_features

    @property
    def is_lazy(self) -> bool:
        return all(content.is_lazy for content in self._contents)

    def inputs(self, indices: np.ndarray, seed: int | None = None) -> Inputs:
        found = [split.inputs(indices, seed) for split in (*self._contents, self._columns)]
        tensors = [part for part in found if isinstance(part, Tensor)]
        return join_features(tensors[:-1], tensors[-1]) if self._are_features else tuple(tensors)

    def to(self, device: torch.device, fraction: float = 1.0) -> Self:
        moved = copy.copy(self)
        moved._contents = [content.to(device, fraction) for content in self._contents]
        moved._columns = self._columns.to(device, fraction)
        return moved
