"""Images that are decoded on demand: files in folders, bytes from Parquet, or pixel arrays."""

import hashlib
import io
import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from members.data.encoder import digest_each
from members.errors import InputError

SUFFIXES = frozenset(
    f".{suffix}"
    for suffix in (
        "avif",
        "bmp",
        "gif",
        "jfif",
        "jpeg",
        "jpg",
        "pgm",
        "png",
        "ppm",
        "tif",
        "tiff",
        "webp",
    )
)
Shape = tuple[int, int, int]
"""Channels, height and width."""

_GREY_MODES = ("1", "L", "LA", "I", "I;16", "I;16B", "I;16L", "F")
_ORIENTATION = 0x0112
_WORTH_THREADS = 96 * 96


class Images(ABC):
    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def digests(self, rows: np.ndarray) -> np.ndarray: ...

    @abstractmethod
    def open(self, row: int) -> Any:
        """A PIL image."""

    def name(self, row: int) -> str:
        return f"image {row}"

    def shape(self, row: int) -> Shape:
        image = self._upright(row)
        return (1 if image.mode in _GREY_MODES else 3, image.height, image.width)

    def decode(self, rows: np.ndarray, shape: Shape) -> np.ndarray:
        """[n, H, W, C] uint8 pixels."""
        from PIL import Image

        channels, height, width = shape
        pixels = np.empty((len(rows), height, width, channels), dtype=np.uint8)

        def fill(place: int) -> None:
            image = _eight_bit(self._upright(rows[place]), "L" if channels == 1 else "RGB")
            if image.size != (width, height):
                image = image.resize((width, height), Image.Resampling.BILINEAR)
            pixels[place] = np.frombuffer(image.tobytes(), np.uint8).reshape(height, width, -1)

        # Pillow releases the interpreter's lock, which pays for all but small images.
        if height * width >= _WORTH_THREADS and (threads := torch.get_num_threads()) > 1:
            with ThreadPoolExecutor(threads) as pool:
                list(pool.map(fill, range(len(rows))))
        else:
            for place in range(len(rows)):
                fill(place)
        return pixels

    def _upright(self, row: int) -> Any:
        from PIL import Image, ImageOps

        try:
            image = self.open(int(row))
            image.load()
            turned = "exif" in image.info and image.getexif().get(_ORIENTATION, 1) != 1
            return ImageOps.exif_transpose(image) if turned else image
        except InputError:
            raise
        except (OSError, SyntaxError, ValueError, EOFError, Image.DecompressionBombError) as error:
            cause = "not an image" if isinstance(error, Image.UnidentifiedImageError) else error
            raise InputError(f"Cannot read {self.name(row)}: {cause}. Remove it.") from None


def _eight_bit(image: Any, mode: str) -> Any:
    from PIL import Image

    if image.mode.startswith("I"):  # Pillow's own conversion would clip 16 bits to white.
        image = Image.fromarray((np.asarray(image) / 257).round().clip(0, 255).astype(np.uint8))
    elif image.mode == "F":
        values = np.nan_to_num(np.asarray(image))
        values = values * 255 if values.max() <= 1 else values
        image = Image.fromarray(values.round().clip(0, 255).astype(np.uint8))
    elif image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == mode else image.convert(mode)


class EncodedImages(Images):
    """Images in a file format such as PNG."""

    _digests: np.ndarray | None = None

    @abstractmethod
    def read(self, row: int) -> bytes: ...

    def all_digests(self) -> np.ndarray:
        if self._digests is None:
            self._digests = self.digests(np.arange(len(self)))
        return self._digests

    def open(self, row: int) -> Any:
        from PIL import Image

        return Image.open(io.BytesIO(self.read(row)))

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
        try:
            return Path(self.files[row]).read_bytes()
        except OSError as error:
            raise InputError(f"Cannot read {self.files[row]}: {error.strerror}.") from None


class ImageBytes(EncodedImages):
    """Held in NumPy arrays, so that the workers on a node share one copy."""

    def __init__(self, column: pa.ChunkedArray, source: str) -> None:
        if pa.types.is_struct(column.type):
            column = column.flatten()[column.type.get_field_index("bytes")]
        if column.null_count:
            raise InputError(f"{source} has {column.null_count:,} rows without image bytes.")
        cells = column.cast(pa.large_binary()).combine_chunks()
        _, offsets, content = cells.buffers()
        self.offsets = np.frombuffer(offsets, np.int64)[cells.offset :][: len(cells) + 1]
        self.content = np.frombuffer(content, np.uint8)
        self.source = source

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def name(self, row: int) -> str:
        return f"the image in row {row + 1} of {self.source}"

    def read(self, row: int) -> bytes:
        return self.content[self.offsets[row] : self.offsets[row + 1]].tobytes()


class ImagePixels(Images):
    """A uint8 array: [N, H, W], or with 1, 3 or 4 channels last or first."""

    def __init__(self, array: np.ndarray) -> None:
        if array.ndim == 3:
            array = array[..., None]
        self.pixels = array if array.shape[3] in (1, 3, 4) else array.transpose(0, 2, 3, 1)

    @staticmethod
    def accepts(array: np.ndarray) -> bool:
        channels = array.ndim == 4 and {array.shape[1], array.shape[3]} & {1, 3, 4}
        return array.dtype == np.uint8 and bool(array.ndim == 3 or channels)

    def __len__(self) -> int:
        return len(self.pixels)

    def open(self, row: int) -> Any:
        from PIL import Image

        pixels = self.pixels[row]
        return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)

    def shape(self, row: int) -> Shape:
        _, height, width, channels = self.pixels.shape
        return (min(channels, 3), height, width)

    def decode(self, rows: np.ndarray, shape: Shape) -> np.ndarray:
        if self.pixels.shape[1:] == (*shape[1:], shape[0]):
            return np.ascontiguousarray(self.pixels[rows])
        return super().decode(rows, shape)

    def digests(self, rows: np.ndarray) -> np.ndarray:
        return digest_each(self.pixels[row].tobytes() for row in rows)


def decode_cached(
    images: Images, rows: np.ndarray, shape: Shape, digests: np.ndarray, folder: Path
) -> np.ndarray:
    """Like images.decode, but keeps the pixels of all the images under a hash of their bytes."""
    import PIL

    key = hashlib.sha256(f"{shape} {PIL.__version__}".encode() + digests.tobytes()).hexdigest()
    file = folder / "decoded" / f"{key[:32]}.npy"
    try:
        return np.array(np.load(file, mmap_mode="r")[rows])
    except (OSError, ValueError, EOFError):
        pixels = images.decode(np.arange(len(images)), shape)
    partial = file.with_name(f"{file.stem}.{os.getpid()}.partial.npy")
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        np.save(partial, pixels)
        partial.replace(file)
    except OSError:  # A full or read-only cache only costs time.
        if os.path.exists(partial):
            partial.unlink()
    return pixels[rows]
