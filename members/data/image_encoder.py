"""Brings images to one size, and serves them as normalised, augmented batches."""

import math
from typing import Literal, Self

import numpy as np
import torch

from members.data import augmentation
from members.data.encoder import EncodedSplit, Encoder
from members.data.findings import Findings
from members.data.images import EncodedImages, Images, Shape, decode_cached
from members.data.limits import machine_memory
from members.data.settings import DataSettings
from members.errors import InputError

_LARGEST_DEFAULT_SIDE = 224
_SAMPLE = 2_000
"""Training images that decide the size and the normalisation."""
_SAMPLE_BYTES = 2**27
_WORTH_CACHING = 2_000


class ImageEncoder(Encoder):
    kind: Literal["images"] = "images"
    shape: Shape
    mean: list[float]
    scale: list[float]
    """Per channel, of pixels from 0 to 255."""

    @classmethod
    def fit(
        cls, images: Images, rows: np.ndarray, settings: DataSettings, findings: Findings
    ) -> Self:
        shapes = np.array([images.shape(row) for row in _spread(rows, _SAMPLE // 4)])
        size = np.median(shapes[:, 1:], axis=0)
        size *= min(1, _LARGEST_DEFAULT_SIDE / size.max())
        height, width = np.broadcast_to(settings.image_size or size.round().clip(1), 2)
        shape = (int(shapes[:, 0].max()), int(height), int(width))
        resized = "resized to " * bool(np.any(shapes[:, 1:] != shape[1:]))
        findings.note(
            f"{'Grey' if shape[0] == 1 else 'Colour'} images, {resized}{shape[1]} high and "
            f"{shape[2]} wide (data.image_size)."
        )
        if settings.scaling == "none":
            return cls(shape=shape, mean=[0] * shape[0], scale=[255] * shape[0])
        count = min(_SAMPLE, max(1, _SAMPLE_BYTES // math.prod(shape)))
        pixels = images.decode(_spread(rows, count), shape).reshape(-1, shape[0])
        shares = np.stack([np.bincount(c, minlength=256) for c in pixels.T]) / len(pixels)
        levels = np.arange(256)
        mean = (shares * levels).sum(axis=1)
        spread = np.sqrt((shares * (levels - mean[:, None]) ** 2).sum(axis=1))
        return cls(shape=shape, mean=mean.tolist(), scale=np.maximum(spread, 1).tolist())

    def input_shape(self) -> list[int]:
        return list(self.shape)

    def encode(
        self, inputs: Images, rows: np.ndarray, settings: DataSettings, findings: Findings
    ) -> "ImageSplit":
        if not isinstance(inputs, Images):
            raise InputError("The model was trained on images: give image files or uint8 pixels.")
        split = ImageSplit(self, len(rows), settings)
        size = len(inputs if settings.limit is None else rows) * math.prod(self.shape)
        room = machine_memory() / 4 if settings.memory_gb is None else settings.memory_gb * 1e9
        if size > room:
            findings.note("The images are decoded batch by batch (data.memory_gb).")
            split.undecoded = (inputs, rows)
        elif (
            isinstance(inputs, EncodedImages)
            and settings.limit is None
            and len(inputs) >= _WORTH_CACHING
        ):
            every = inputs.all_digests()
            split.pixels = decode_cached(inputs, rows, self.shape, every, settings.cache_folder())
            split.known_digests = every[rows]
        else:
            split.pixels = inputs.decode(rows, self.shape)
            split.known_digests = inputs.digests(rows)
        return split


class ImageSplit(EncodedSplit):
    def __init__(self, encoder: ImageEncoder, count: int, settings: DataSettings) -> None:
        super().__init__(count)
        self.shape = encoder.shape
        self.pixels: np.ndarray | None = None
        self.undecoded: tuple[Images, np.ndarray] | None = None
        self.known_digests: np.ndarray | None = None
        self.padding = settings.crop_padding if "crop" in (settings.augment or ()) else 0
        self.flip = "flip" in (settings.augment or ())
        # Repeated along an image row, so that the arithmetic runs over a long axis.
        self._mean = torch.tensor(encoder.mean * self.shape[2], dtype=torch.float32)
        self._gain = 1 / torch.tensor(encoder.scale * self.shape[2], dtype=torch.float32)

    def to(self, device: torch.device) -> Self:
        moved = super().to(device)
        moved._mean, moved._gain = self._mean.to(device), self._gain.to(device)
        return moved

    def inputs(self, indices: np.ndarray, seed: int | None = None) -> torch.Tensor:
        moves = None
        if seed is not None and (self.padding or self.flip):
            moves = augmentation.draw_moves(len(indices), self.padding, self.flip, seed)
        if self._resident is not None:
            batch = self._resident.index_select(0, self._send(np.array(indices, dtype=np.int64)))
        elif moves is not None and self.device.type == "cpu":
            batch = self._send(augmentation.move_on_host(self._read(indices), moves, self.padding))
        else:
            batch = self._send(self._read(indices))
        if moves is not None and self.device.type != "cpu":
            batch = augmentation.move_on_device(batch, self._send(moves), self.padding)
        values = batch.flatten(2).float().sub_(self._mean).mul_(self._gain)
        return values.view(batch.shape).permute(0, 3, 1, 2)

    def digests(self) -> np.ndarray | None:
        if self.undecoded is None:
            return self.known_digests
        images, rows = self.undecoded
        return images.digests(rows)

    def _read(self, indices: np.ndarray) -> np.ndarray:
        if self.pixels is not None:
            return self.pixels.take(indices, axis=0)
        assert self.undecoded is not None
        images, rows = self.undecoded
        return images.decode(rows[indices], self.shape)

    def _bulk(self) -> np.ndarray | None:
        return self.pixels


def _spread(rows: np.ndarray, count: int) -> np.ndarray:
    return rows[np.linspace(0, len(rows) - 1, min(count, len(rows))).astype(np.int64)]
