"""Turns one Pillow image into an array of pixels, at 8 bits or at its full depth."""

import io
import re
import sys
from typing import Any

import numpy as np

from analysis.io.errors import InputError

_GREY_MODES = ("1", "L", "LA", "I", "I;16", "I;16B", "I;16L", "F")
_ORIENTATION, _BITS_PER_SAMPLE, _SAMPLE_FORMAT = 0x0112, 258, 339
_NO_DATA = 1e30
"""Rasters mark a pixel without a value by NaN, or by a number near the largest float."""


def read_eight_bit(content: bytes) -> Any:
    """The upright Pillow image in a file's bytes, which has at most 8 bits per colour."""
    from PIL import Image

    return _upright(Image.open(io.BytesIO(content)))


def read_full_depth(content: bytes) -> Any:
    """Like read_eight_bit, but an image of more than 8 bits becomes an [H, W, C] array."""
    from PIL import Image

    image = Image.open(io.BytesIO(content))
    tags = getattr(image, "tag_v2", {})
    if image.mode in _GREY_MODES[3:]:
        values = np.asarray(_upright(image))[..., None]
        if image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM"):
            return values.astype(np.uint16)
        unsigned = image.mode == "I" and np.max(tags.get(_SAMPLE_FORMAT, 1)) == 1
        return values.view(np.uint32) if unsigned else values
    layouts = [tile.args if isinstance(tile.args, tuple) else (tile.args,) for tile in image.tile]
    most = layouts[0][-1] if image.format == "PPM" and image.tile[0].codec_name != "raw" else 0
    deep = np.max(tags.get(_BITS_PER_SAMPLE, 8)) > 8 or (isinstance(most, int) and most > 255)
    if not deep and not (image.format == "PNG" and ";16" in layouts[0][0]):
        return _upright(image)
    if not all(re.fullmatch("RGB[AX]?;16[BLN]", str(layout[0])) for layout in layouts):
        raise ValueError("16-bit colour is read only as interleaved RGB or RGBA, in PNG or TIFF")
    # Pillow keeps the high byte of each colour. Told the other byte order, it keeps the low one.
    low = Image.open(io.BytesIO(content))
    other = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
    swapped = [(mode[:-1] + other[mode[-1]], *rest) for mode, *rest in layouts]
    low.tile = [
        tile._replace(args=args if isinstance(tile.args, tuple) else args[0])
        for tile, args in zip(low.tile, swapped, strict=True)
    ]
    return np.asarray(_upright(image), np.uint16) << 8 | np.asarray(_upright(low))


def _upright(image: Any) -> Any:
    from PIL import ImageOps

    image.load()
    turned = "exif" in image.info and image.getexif().get(_ORIENTATION, 1) != 1
    return ImageOps.exif_transpose(image) if turned else image


def describe(image: Any) -> tuple[tuple[int, int, int], np.dtype]:
    """The channels, height and width of a Pillow image or [H, W, C] array, and its pixels' type."""
    if isinstance(image, np.ndarray):
        return (min(image.shape[2], 3), image.shape[0], image.shape[1]), image.dtype
    return (1 if image.mode in _GREY_MODES else 3, image.height, image.width), np.dtype("uint8")


def as_levels(images: np.ndarray, dtype: str) -> np.ndarray:
    """[N, ...] images of any numeric type, for a model that was trained on pixels of `dtype`.

    Where those span black to white, an image holds either their levels or fractions from 0 to 1.
    Each image is judged alone, so that its prediction does not depend on the others.
    """
    spans_to_white = ("uint8", "uint16")
    if dtype not in spans_to_white or images.dtype.name in spans_to_white:
        return images
    if images.dtype.kind not in "iuf" or images.ndim < 3:
        return images
    white, each = np.iinfo(dtype).max, tuple(range(1, images.ndim))
    lowest, highest = images.min(each), images.max(each)
    whole = (images == np.round(images)).all(each)
    fractions = ~whole & (lowest >= 0) & (highest <= 1)
    levels = whole & (lowest >= 0) & (highest <= white)
    if images.dtype.kind == "f":
        levels &= highest != 1  # White on black, or all but black?
    if dtype == "uint16":  # Held as floats, so levels may be interpolated or missing.
        levels |= ~whole & ~fractions
    if not (fractions | levels).all():
        row = int(np.argmin(fractions | levels))
        raise InputError(
            f"Image {row} has {images.dtype} pixels from {lowest[row]:g} to {highest[row]:g}, "
            f"whose scale is unclear. The model was trained on whole numbers from 0 to {white:,}: "
            "give those, or fractions from 0 to 1."
        )
    gain = np.expand_dims(np.where(fractions, white, 1), each)
    scaled = np.round(images * gain) if dtype == "uint8" else images * gain
    return scaled.astype(np.uint8 if dtype == "uint8" else np.float32)


def as_uint8(image: Any, shape: tuple[int, int, int]) -> np.ndarray:
    """[H, W, C] uint8 pixels of a Pillow image."""
    from PIL import Image

    channels, height, width = shape
    # Only models of preprocessing format 1 bring deep images here, and they were trained so.
    if image.mode.startswith("I"):
        image = Image.fromarray((np.asarray(image) / 257).round().clip(0, 255).astype(np.uint8))
    elif image.mode == "F":
        values = np.nan_to_num(np.asarray(image))
        values = values * 255 if values.max() <= 1 else values
        image = Image.fromarray(values.round().clip(0, 255).astype(np.uint8))
    elif image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    mode = "L" if channels == 1 else "RGB"
    image = image if image.mode == mode else image.convert(mode)
    if image.size != (width, height):
        image = image.resize((width, height), Image.Resampling.BILINEAR)
    return np.frombuffer(image.tobytes(), np.uint8).reshape(height, width, -1)


def as_float32(pixels: np.ndarray, shape: tuple[int, int, int]) -> np.ndarray:
    """[H, W, C] float32 of [H, W, 1, 3 or 4] pixels in their own units, NaN where missing."""
    from PIL import Image

    channels, height, width = shape
    values = np.where(np.abs(pixels.astype(np.float64)) < _NO_DATA, pixels, np.nan)
    if values.shape[2] == 4:
        white = np.iinfo(np.uint16).max
        values = white + (values[..., :3] - white) * values[..., 3:] / white
    if values.shape[2] > channels:
        values = values @ [[0.299], [0.587], [0.114]]  # As Pillow makes grey.
    planes = [Image.fromarray(plane) for plane in values.astype(np.float32).transpose(2, 0, 1)]
    resized = [np.asarray(p.resize((width, height), Image.Resampling.BILINEAR)) for p in planes]
    return np.broadcast_to(np.dstack(resized), (height, width, channels))
