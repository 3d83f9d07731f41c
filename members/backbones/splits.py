"""Splits that serve what members on a backbone take: tokens, pixels or features."""

import copy
from collections.abc import Callable, Mapping
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from members.backbones.architecture import require
from members.backbones.backbone import Backbone, on_device
from members.data.base import Inputs, Split
from members.data.encoder import EncodedSplit
from members.data.images.encoder import ImageEncoder
from members.randomness import CPU

_TEXTS_AT_ONCE = 4096
_WHITE = {None: 255, "uint8": 255, "uint16": 65_535}


class TokenSplit(EncodedSplit):
    """Serves [n, L]: each token's id plus 1, padded with 0 to the longest text of the batch."""

    def __init__(self, texts: list[str], backbone: Backbone) -> None:
        super().__init__(len(texts))
        tokenizer = require("tokenizers", "Text").Tokenizer.from_str(backbone.tokenizer)
        self.max_tokens, self.truncated = tokenizer.truncation["max_length"], 0
        ids: list[np.ndarray] = []
        for start in range(0, len(texts), _TEXTS_AT_ONCE):
            encoded = tokenizer.encode_batch_fast(texts[start : start + _TEXTS_AT_ONCE])
            ids += [np.array(each.ids or [0], np.int32) + 1 for each in encoded]
            self.truncated += sum(bool(each.overflowing) for each in encoded)
        self.lengths = np.array([len(each) for each in ids], np.int64)
        self._starts = np.cumsum(self.lengths) - self.lengths
        self._tokens = np.concatenate(ids or [np.zeros(0, np.int32)])

    def inputs(self, indices: np.ndarray, seed: int | None = None) -> Tensor:
        lengths = self.lengths[indices, None]
        positions = np.arange(lengths.max())
        tokens = self._tokens.take(self._starts[indices, None] + positions, mode="clip")
        return self._send(np.where(positions < lengths, tokens, 0).astype(np.int64))

    def digests(self) -> None:
        return None


class _DerivedSplit(Split):
    """The examples of another split, with other inputs."""

    def __init__(self, source: Split) -> None:
        self.source, self.device = source, CPU
        same_examples(self, source)

    def to(self, device: torch.device, fraction: float = 1.0) -> Self:
        moved = copy.copy(self)
        moved.source, moved.device = self.source.to(device, fraction), torch.device(device)
        return moved


class PixelSplit(_DerivedSplit):
    """Images at a backbone's size and in its normalisation, [n, C, H, W]."""

    def __init__(
        self, source: Split, encoder: ImageEncoder, backbone: Backbone, size: tuple[int, int]
    ) -> None:
        super().__init__(source)
        mean, std = backbone.architecture.mean, backbone.architecture.std
        self._size, self._bgr = size, backbone.architecture.bgr
        self._gain = torch.ones(len(mean or encoder.mean), 1, 1)
        self._offset = torch.zeros_like(self._gain)
        # Pixels of other types have no white, and stay standardised as the encoder left them.
        white = 1 if encoder.fractions else _WHITE.get(encoder.dtype)
        if mean and std and white:
            own_mean, own_std, mean_, std_ = (
                torch.tensor(values).view(-1, 1, 1)
                for values in (encoder.mean, encoder.scale, mean, std)
            )
            self._gain, self._offset = own_std / white / std_, (own_mean / white - mean_) / std_

    @property
    def is_lazy(self) -> bool:
        return self.source.is_lazy

    def inputs(self, indices: np.ndarray, seed: int | None = None) -> Tensor:
        images = self.source.inputs(indices, seed)
        assert isinstance(images, Tensor)
        return self.transform(images)

    def transform(self, images: Tensor) -> Tensor:
        """From images as the run's encoder gives them."""
        images = torch.addcmul(self._offset, images, self._gain)
        if self._bgr:
            images = images.flip(1)
        if images.shape[2:] == self._size:
            return images
        return F.interpolate(images, self._size, mode="bicubic", antialias=True)

    def to(self, device: torch.device, fraction: float = 1.0) -> Self:
        moved = super().to(device, fraction)
        moved._gain, moved._offset = self._gain.to(device), self._offset.to(device)
        return moved


class FeatureSplit(_DerivedSplit):
    """A frozen backbone's features, [n, D], computed as they are asked for.

    Attributes:
        unaugmented: The features without augmentation, where they are known.
    """

    def __init__(
        self, source: Split, backbone: Backbone, mean: list[float], scale: list[float]
    ) -> None:
        super().__init__(source)
        self._backbone, self._mean, self._scale = backbone, torch.tensor(mean), torch.tensor(scale)
        self.unaugmented: Split | None = None

    def inputs(self, indices: np.ndarray, seed: int | None = None) -> Inputs:
        if seed is None and self.unaugmented is not None:
            return self.unaugmented.inputs(indices)
        features = compute_features(self._backbone, self.source, indices, self.device, seed)
        return (features - self._mean) / self._scale

    def to(self, device: torch.device, fraction: float = 1.0) -> Self:
        moved = super().to(device, fraction)
        moved._mean, moved._scale = self._mean.to(device), self._scale.to(device)
        if self.unaugmented is not None:
            moved.unaugmented = self.unaugmented.to(device, fraction)
        return moved


class NamedSplits(Split):
    """The inputs of a mixed ensemble: a dict, of which each member takes its own entries."""

    def __init__(self, parts: Mapping[str, Split]) -> None:
        self._parts = parts
        same_examples(self, next(iter(parts.values())))

    @property
    def is_lazy(self) -> bool:
        return all(part.is_lazy for part in self._parts.values())

    def inputs(self, indices: np.ndarray, seed: int | None = None) -> Inputs:
        batch = {}
        for name, part in self._parts.items():
            found = part.inputs(indices, seed)
            if isinstance(found, Tensor):
                batch[name] = found
            elif isinstance(found, tuple):
                batch |= {f"{name}/{place}": tensor for place, tensor in enumerate(found)}
        return batch

    @staticmethod
    def select(batch: Mapping[str, Tensor], name: str) -> tuple[Tensor, ...]:
        """The arguments of the members that take the inputs of that name."""
        return tuple(tensor for key, tensor in batch.items() if key.partition("/")[0] == name)

    def to(self, device: torch.device, fraction: float = 1.0) -> Split:
        return NamedSplits({name: part.to(device, fraction) for name, part in self._parts.items()})


def same_examples(split: Split, source: Split) -> Split:
    """Gives the split the targets, rows, weights and groups of `source`."""
    for name in Split.__annotations__:
        setattr(split, name, getattr(source, name))
    return split


@torch.no_grad()
def compute_features(
    backbone: Backbone,
    split: Split,
    rows: np.ndarray,
    device: torch.device,
    seed: int | None = None,
    done: Callable[[int], None] = lambda _: None,
) -> Tensor:
    """[n, D] on the device, which the split is on too. `done` is told each batch's size."""
    network = on_device(backbone.network(), device)
    if seed is not None:  # Augmentation follows from the whole batch.
        return backbone.features(network, split.inputs(rows, seed)).float()
    # A CPU is fastest while a batch's feature maps stay in its cache.
    order, size = np.arange(len(rows)), 16 if device.type == "cpu" else 128
    if isinstance(split, TokenSplit):
        order, size = np.argsort(split.lengths[rows], kind="stable"), 64
    parts = []
    for start in range(0, len(rows), size):
        inputs = split.inputs(rows[order[start : start + size]])
        # Cloned, as a view of the first token would keep all the others in memory.
        parts.append(backbone.features(network, inputs).float().clone())
        done(len(parts[-1]))
    return torch.cat(parts)[np.argsort(order)]
