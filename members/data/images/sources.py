"""Images that are decoded on demand: files in folders, bytes from Parquet, or pixel arrays."""

import hashlib
import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
import torch

from analysis.io.array_cache import read_cached, write_cached
from analysis.io.errors import InputError
from analysis.io.progress import progress
from analysis.io.source import Source
from members.data.encoder import digest_each
from members.data.images import pixels
from members.data.source_identity import source_identity
from members.data.store import StoreWriter, cached_store

_FORMATS = ("avif", "bmp", "gif", "jfif", "jpeg", "jpg", "pgm", "png", "ppm", "tif", "tiff", "webp")
SUFFIXES = frozenset(f".{name}" for name in _FORMATS)
ImageShape = tuple[int, int, int]
"""Channels, height and width."""

_WORTH_THREADS = 96 * 96
_IMAGES_AT_ONCE = 256


class Images(ABC):
    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def digests(self, rows: np.ndarray) -> np.ndarray: ...

    @abstractmethod
    def open(self, row: int, full_depth: bool) -> Any:
        """A Pillow image or, with `full_depth` and more than 8 bits, an [H, W, C] array."""

    def name(self, row: int) -> str:
        return f"image {row}"

    def describe(self, row: int) -> tuple[ImageShape, np.dtype]:
        return pixels.describe(self.open(int(row), full_depth=True))

    def decode(self, rows: np.ndarray, shape: ImageShape, dtype: str | None) -> np.ndarray:
        """[n, H, W, C] pixels for a model of `dtype` images: uint8, or float32 if it is deeper."""
        channels, height, width = shape
        decoded = np.empty((len(rows), height, width, channels), held_as(dtype))

        def fill(place: int) -> None:
            decoded[place] = self._converted(int(rows[place]), shape, dtype)

        # Pillow releases the interpreter's lock, which pays for all but small images.
        threads = torch.get_num_threads() if height * width >= _WORTH_THREADS else 1
        with (
            progress("Decoding", len(rows), "images") as advance,
            ThreadPoolExecutor(threads) as pool,
        ):
            each = pool.map if threads > 1 else map
            for _ in each(fill, range(len(rows))):
                advance(1)
        return decoded

    def _converted(self, row: int, shape: ImageShape, dtype: str | None) -> np.ndarray:
        image = self.open(row, full_depth=dtype is not None)
        own = pixels.describe(image)[1].name
        # 8 and 16 bits both span black to white. Other types have units of their own.
        if own == "uint8" and dtype in (None, "uint8"):
            return pixels.as_uint8(image, shape)
        if (own, dtype) == ("uint8", "uint16"):
            return pixels.as_uint8(image, shape) * np.float32(257)
        if (own, dtype) == ("uint16", "uint8"):
            return (pixels.as_float32(image, shape) / 257).round()
        if own == "uint8" or dtype in (None, "uint8"):
            raise InputError(
                f"{self.name(row)} has {own} pixels and the training images {dtype or 'uint8'}, "
                "which have no scale in common. Save all the images with one type of pixel."
            )
        return pixels.as_float32(image, shape)


def held_as(dtype: str | None) -> np.dtype:
    """The type in which decoded images are kept, for a model of `dtype` images."""
    return np.dtype("uint8" if dtype in (None, "uint8") else "float32")


class EncodedImages(Images):
    """Images in a file format such as PNG."""

    _digests: np.ndarray | None = None

    @abstractmethod
    def read(self, row: int) -> bytes: ...

    def all_digests(self) -> np.ndarray:
        if self._digests is None:
            self._digests = self.digests(np.arange(len(self)))
        return self._digests

    def open(self, row: int, full_depth: bool) -> Any:
        from PIL import Image

        content = self.read(row)
        try:
            return (pixels.read_full_depth if full_depth else pixels.read_eight_bit)(content)
        except Image.UnidentifiedImageError:
            cause = "not an image"
            if content.startswith((b"II*", b"MM\0*")):
                cause = "a damaged TIFF, or one with 64 bits, float colour or many bands"
        except (OSError, SyntaxError, ValueError, EOFError, Image.DecompressionBombError) as error:
            cause = str(error)
        raise InputError(f"Cannot read {self.name(row)}: {cause}. Convert or remove it.")

    def digests(self, rows: np.ndarray) -> np.ndarray:
        return digest_each(self.read(row) for row in rows)


class ImageFiles(EncodedImages):
    def __init__(self, files: Sequence[Path]) -> None:
        self.files = [os.path.abspath(file) for file in files]

    def __len__(self) -> int:
        return len(self.files)

    def name(self, row: int) -> str:
        return self.files[row]

    def read(self, row: int) -> bytes:
        return read_file(self.files[row])


def read_file(file: str) -> bytes:
    try:
        return Path(file).read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror}.") from None


def holds_images(column: pa.Field) -> bool:
    if pa.types.is_struct(column.type):
        return bool(column.type.get_field_index("bytes") >= 0)
    binary = pa.types.is_binary(column.type) or pa.types.is_large_binary(column.type)
    return binary and column.name.lower() in ("image", "img")


class ImageBytes(EncodedImages):
    """Held in NumPy arrays, so that the workers on a node share one copy."""

    def __init__(self, offsets: np.ndarray, content: np.ndarray, column: str, source: str) -> None:
        self.offsets, self.content, self.column, self.source = offsets, content, column, source

    @classmethod
    def of(cls, table: pa.Table, column: str, source: str) -> Self:
        values = table[column]
        if pa.types.is_struct(values.type):
            values = values.flatten()[values.type.get_field_index("bytes")]
        cells = values.cast(pa.large_binary()).fill_null(b"").combine_chunks()
        _, offsets, content = cells.buffers()
        own = np.frombuffer(offsets, np.int64)[cells.offset :][: len(cells) + 1]
        return cls(own, np.frombuffer(content, np.uint8), column, source)

    @classmethod
    def stored(cls, source: Source, column: str, cache: Path) -> Self:
        """Mapped from a store, for images that are too many for memory."""

        def fill(writer: StoreWriter) -> dict[str, Any]:
            writer.require(source.nbytes)
            writer.append("offsets", np.zeros(1, np.int64))
            written = 0
            with progress(f"Reading {source.name}", source.rows, "images") as advance:
                for chunk in source.chunks([column], _IMAGES_AT_ONCE):
                    part = cls.of(pa.table(chunk.columns), column, source.name)
                    first, last = part.offsets[[0, -1]]
                    writer.append("content", part.content[first:last])
                    writer.append("offsets", part.offsets[1:] - first + written)
                    written += last - first
                    advance(len(chunk))
            return {}

        identity = ["image bytes", column, source_identity(source)]
        store, _ = cached_store(cache, identity, source.name, fill)
        return cls(store["offsets"], store["content"], column, source.name)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def name(self, row: int) -> str:
        return f"the image in row {row + 1} of {self.source}"

    def read(self, row: int) -> bytes:
        start, stop = self.offsets[row : row + 2]
        if start == stop:
            raise InputError(
                f"Row {row + 1} of {self.source} has no image bytes. With data.use_columns, a "
                "model takes rows without an image."
            )
        return self.content[start:stop].tobytes()

    def cells(self) -> pa.Array:
        """The images as a table's column, empty where missing."""
        buffers = [None, pa.py_buffer(self.offsets), pa.py_buffer(self.content)]
        return pa.Array.from_buffers(pa.large_binary(), len(self), buffers)


class ImagePixels(Images):
    """An array [N, H, W], or with its channels last or first: 1, 3, or 4 with transparency."""

    def __init__(self, array: np.ndarray) -> None:
        if array.ndim == 3:
            array = array[..., None]
        self.pixels = array if array.shape[3] in (1, 3, 4) else array.transpose(0, 2, 3, 1)

    @staticmethod
    def accepts(array: np.ndarray, any_depth: bool = False) -> bool:
        """Whether the array holds images. Without `any_depth`, only uint8 arrays do."""
        counts = {1, 3, 4} if array.dtype in (np.uint8, np.uint16) else {1, 3}
        channels = array.ndim == 4 and {array.shape[1], array.shape[3]} & counts
        typed = array.dtype.kind in "iuf" if any_depth else array.dtype == np.uint8
        return typed and bool(array.ndim == 3 or channels)

    def __len__(self) -> int:
        return len(self.pixels)

    def open(self, row: int, full_depth: bool) -> Any:
        from PIL import Image

        image = self.pixels[row]
        if image.dtype != np.uint8:
            return image
        return Image.fromarray(image[..., 0] if image.shape[2] == 1 else image)

    def describe(self, row: int) -> tuple[ImageShape, np.dtype]:
        return pixels.describe(self.pixels[row])

    def decode(self, rows: np.ndarray, shape: ImageShape, dtype: str | None) -> np.ndarray:
        eight_bit = self.pixels.dtype == held_as(dtype) == np.uint8
        if eight_bit and self.pixels.shape[1:] == (*shape[1:], shape[0]):
            return np.ascontiguousarray(self.pixels[rows])
        return super().decode(rows, shape, dtype)

    def digests(self, rows: np.ndarray) -> np.ndarray:
        return digest_each(self.pixels[row].tobytes() for row in rows)


def decode_cached(
    images: EncodedImages, rows: np.ndarray, shape: ImageShape, dtype: str | None, folder: Path
) -> np.ndarray:
    """Like images.decode, but keeps the pixels of all the images under a hash of their bytes."""
    import PIL

    about = f"{shape} {dtype} {PIL.__version__}".encode()
    key = hashlib.sha256(about + images.all_digests().tobytes()).hexdigest()
    file = folder / "decoded" / f"{key[:32]}.npy"
    decoded = read_cached(file)
    if decoded is None:
        decoded = images.decode(np.arange(len(images)), shape, dtype)
        write_cached(file, decoded)
    return np.asarray(decoded[rows])
