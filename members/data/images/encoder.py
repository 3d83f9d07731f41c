"""Brings images to one size, and serves them as normalised, augmented batches."""

import math
from typing import Literal, Self

import numpy as np
import torch

from analysis.io.diagnostics import Diagnostics
from analysis.io.errors import InputError
from analysis.io.memory import machine_memory, require_memory
from analysis.io.progress import hidden_progress, progress
from members.data.encoder import EncodedSplit, Encoder, FitOptions, digest_each
from members.data.images import augmentation
from members.data.images.sources import EncodedImages, Images, ImageShape, decode_cached, held_as
from members.data.settings import DataSettings

_LARGEST_DEFAULT_SIDE = 224
_SAMPLE = 2_000
"""Training images that decide the size and the normalisation."""
_SAMPLE_BYTES = 2**27
_WORTH_CACHING = 2_000
_ROUNDING = 1e-5
_BYTES_PER_INPUT = 16
"""The least that a step holds per value of its batch: floats, their copies and a layer's output."""


class ImageEncoder(Encoder):
    kind: Literal["images"] = "images"
    shape: ImageShape
    mean: list[float]
    scale: list[float]
    """Per channel, in the units of the training images."""
    dtype: str | None = None
    """Of the training images' pixels. None, as in format 1, cuts every image down to 8 bits."""
    black: float = 0.0
    """What a crop is padded with."""
    fractions: bool = False
    """Whether the pixels are floats from 0 to 1, which a backbone takes for black and white."""

    @classmethod
    def fit(
        cls,
        images: Images,
        rows: np.ndarray,
        settings: DataSettings,
        diagnostics: Diagnostics,
        options: FitOptions,
    ) -> Self:
        """Chooses the size and the scaling. Legacy rules cut images to 8 bits."""
        described = [images.describe(row) for row in _spread(rows, _SAMPLE // 4)]
        shapes = np.array([shape for shape, _ in described])
        size = np.median(shapes[:, 1:], axis=0)
        if options.backbone_size is not None:  # Small images grow only on their way into it.
            size = np.minimum(size, options.backbone_size)
        elif settings.image_size:
            size = np.broadcast_to(settings.image_size, 2)
        else:
            size *= min(1, _LARGEST_DEFAULT_SIDE / size.max())
        height, width = size.round().clip(1)
        shape = (int(shapes[:, 0].max()), int(height), int(width))
        batch_size = min(options.batch_size, len(rows))
        require_memory(
            batch_size * math.prod(shape) * _BYTES_PER_INPUT,
            f"A batch of {batch_size:,} images of {height:.0f} by {width:.0f}",
            "Lower data.image_size or train.batch_size",
        )
        dtypes = sorted({dtype.name for _, dtype in described})
        dtype = "uint8" if options.legacy else np.result_type(*dtypes).name
        resized = "resized to " * bool(np.any(shapes[:, 1:] != shape[1:]))
        diagnostics.note(
            f"{'Grey' if shape[0] == 1 else 'Colour'} images{f' of {dtype}' * (dtype != 'uint8')}, "
            f"{resized}{shape[1]} high and {shape[2]} wide (data.image_size)."
        )
        if dtypes == ["uint16", "uint8"]:
            diagnostics.warn("Images of 8 and 16 bits are mixed: 255 in one counts as 65,535.")
        white = {"uint8": 255, "uint16": 65_535}.get(dtype, 1)
        encoder = cls(shape=shape, mean=[0] * shape[0], scale=[white] * shape[0])
        encoder.dtype = None if options.legacy else dtype
        count = _SAMPLE_BYTES // (math.prod(shape) * held_as(dtype).itemsize)
        sample = images.decode(_spread(rows, min(_SAMPLE, max(1, count))), shape, encoder.dtype)
        if dtype.startswith("float") and not options.released:
            encoder.fractions = not np.any((sample < 0) | (sample > 1 + _ROUNDING))
        if settings.scaling != "none":
            encoder._standardise(sample.reshape(-1, shape[0]))
        return encoder

    def _standardise(self, pixels: np.ndarray) -> None:
        """Sets the scaling from [n, C] training pixels."""
        if pixels.dtype == np.uint8:
            fractions = np.stack([np.bincount(c, minlength=256) for c in pixels.T]) / len(pixels)
            levels = np.arange(256)
            mean = (fractions * levels).sum(axis=1)
            spread = np.sqrt((fractions * (levels - mean[:, None]) ** 2).sum(axis=1)).clip(1)
        else:
            pixels = pixels[~np.isnan(pixels).any(axis=1)]
            if len(pixels) == 0:
                raise InputError("The training images hold no finite pixel.")
            mean, spread = (f(axis=0, dtype=np.float64) for f in (pixels.mean, pixels.std))
            spread = np.where(np.ptp(pixels, axis=0) > 0, spread, 1)
            self.black = float(pixels.min())  # Zero may lie far outside the range, as in kelvin.
        self.mean, self.scale = mean.tolist(), spread.tolist()

    def input_shape(self) -> list[int]:
        return list(self.shape)

    def encode(
        self, inputs: Images, rows: np.ndarray, settings: DataSettings, diagnostics: Diagnostics
    ) -> "ImageSplit":
        if not isinstance(inputs, Images):
            raise InputError(
                "The model was trained on images: give image files or an array of "
                f"{self.dtype or 'uint8'} pixels."
            )
        split = ImageSplit(self, len(rows), settings)
        size = len(inputs if settings.limit is None else rows) * math.prod(self.shape)
        size *= held_as(self.dtype).itemsize
        room = machine_memory() / 4 if settings.memory_gb is None else settings.memory_gb * 1e9
        if size > room:
            diagnostics.note("The images are decoded batch by batch (data.memory_gb).")
            split.undecoded = (inputs, rows)
        elif (
            isinstance(inputs, EncodedImages)
            and settings.limit is None
            and len(inputs) >= _WORTH_CACHING
        ):
            cache = settings.cache_folder()
            split.pixels = decode_cached(inputs, rows, self.shape, self.dtype, cache)
            split.known_digests = inputs.all_digests()[rows]
        else:
            split.pixels = inputs.decode(rows, self.shape, self.dtype)
            split.known_digests = inputs.digests(rows)
        return split


class ImageSplit(EncodedSplit):
    def __init__(self, encoder: ImageEncoder, count: int, settings: DataSettings) -> None:
        super().__init__(count)
        self.shape, self.dtype, self.black = encoder.shape, encoder.dtype, encoder.black
        self.pixels: np.ndarray | None = None
        self.undecoded: tuple[Images, np.ndarray] | None = None
        self.known_digests: np.ndarray | None = None
        self.padding = settings.crop_padding if "crop" in (settings.augment or ()) else 0
        self.flip = "flip" in (settings.augment or ())
        # Repeated along an image row, so that the arithmetic runs over a long axis.
        self._mean = torch.tensor(encoder.mean * self.shape[2], dtype=torch.float32)
        self._gain = 1 / torch.tensor(encoder.scale * self.shape[2], dtype=torch.float32)

    def to(self, device: torch.device, fraction: float = 1.0) -> Self:
        moved = super().to(device, fraction)
        moved._mean, moved._gain = self._mean.to(device), self._gain.to(device)
        return moved

    @property
    def is_lazy(self) -> bool:
        return self.undecoded is not None

    def inputs(self, indices: np.ndarray, seed: int | None = None) -> torch.Tensor:
        return self._batch(indices, self._moves(len(indices), seed))

    def shard_inputs(self, indices: np.ndarray, seed: int, positions: np.ndarray) -> torch.Tensor:
        moves = self._moves(len(indices), seed)
        return self._batch(indices[positions], None if moves is None else moves[:, positions])

    def _moves(self, count: int, seed: int | None) -> np.ndarray | None:
        if seed is None or not (self.padding or self.flip):
            return None
        return augmentation.draw_moves(count, self.padding, self.flip, seed)

    def _batch(self, indices: np.ndarray, moves: np.ndarray | None) -> torch.Tensor:
        if self._resident is not None:
            batch = self._resident.index_select(0, self._send(np.array(indices, dtype=np.int64)))
        elif moves is not None and self.device.type == "cpu":
            pixels = self._read(indices)
            batch = self._send(augmentation.move_on_host(pixels, moves, self.padding, self.black))
        else:
            batch = self._send(self._read(indices))
        if moves is not None and self.device.type != "cpu":
            batch = augmentation.move_on_device(batch, self._send(moves), self.padding, self.black)
        values = batch.flatten(2).float().sub_(self._mean).mul_(self._gain)
        if batch.is_floating_point():
            values.nan_to_num_()  # A missing pixel counts as the mean.
        return values.view(batch.shape).permute(0, 3, 1, 2)

    def digests(self) -> np.ndarray | None:
        if self.undecoded is None:
            return self.known_digests
        images, rows = self.undecoded
        return images.digests(rows)

    def identities(self) -> np.ndarray:
        step = max(1, _SAMPLE_BYTES // (4 * math.prod(self.shape)))
        blocks = np.split(np.arange(len(self)), range(step, len(self), step))
        found = []
        with progress("Looking for repeated images", len(self), "images") as advance:
            for block in blocks:
                with hidden_progress():
                    found.append(digest_each(self._read(block)))
                advance(len(block))
        return np.concatenate(found)

    def _read(self, indices: np.ndarray) -> np.ndarray:
        if self.pixels is not None:
            return self.pixels.take(indices, axis=0)
        assert self.undecoded is not None
        images, rows = self.undecoded
        return images.decode(rows[indices], self.shape, self.dtype)

    def _bulk(self) -> np.ndarray | None:
        return self.pixels


def _spread(rows: np.ndarray, count: int) -> np.ndarray:
    return rows[np.linspace(0, len(rows) - 1, min(count, len(rows))).astype(np.int64)]
