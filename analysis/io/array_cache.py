"""Arrays that are kept only to save time: .npy files that end in a checksum."""

import zlib
from contextlib import suppress
from pathlib import Path

import numpy as np

from analysis.io.atomic import replacing

_CHECKSUM_BYTES = 4


def read_cached(file: Path) -> np.ndarray | None:
    """The array, mapped from its file. None if that is absent or damaged."""
    with suppress(OSError, ValueError, EOFError):
        content = np.memmap(file, np.uint8, "r")
        if _checksum(file, content[:-_CHECKSUM_BYTES]) == content[-_CHECKSUM_BYTES:].tobytes():
            return np.load(file, mmap_mode="r")
    return None


def write_cached(file: Path, array: np.ndarray) -> None:
    # A full or read-only cache only costs time.
    with suppress(OSError), replacing(file) as partial, partial.open("wb") as stream:
        np.save(stream, array)
        stream.flush()
        stream.write(_checksum(file, np.memmap(partial, np.uint8, "r")))


def _checksum(file: Path, content: np.ndarray) -> bytes:
    """Of the name too, which says what the array was computed from."""
    checksum = zlib.crc32(content.data, zlib.crc32(file.name.encode()))
    return checksum.to_bytes(_CHECKSUM_BYTES, "little")
