"""A file that is read where it lies: on this machine, or in an object store."""

import bz2
import gzip
import lzma
import os
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import PurePath
from typing import Any, NamedTuple

import pyarrow as pa

from analysis.io.errors import InputError
from analysis.io.redaction import redact

OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}


class File(NamedTuple):
    path: PurePath
    filesystem: Any = None
    """One of pyarrow.fs, or None for a local file."""

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def is_packed(self) -> bool:
        return self.path.suffix.lower() in OPENERS

    def stat(self) -> tuple[int, int | None]:
        """Its size in bytes, and when it last changed, in nanoseconds."""
        with self._explained():
            if self.filesystem is None:
                found = os.stat(self.path)
                return found.st_size, found.st_mtime_ns
            info = self.filesystem.get_file_info(self.path.as_posix())
            return info.size, info.mtime_ns

    def open(self) -> Any:
        """A seekable binary file, still packed."""
        with self._explained():
            if self.filesystem is None:
                return pa.OSFile(os.fsencode(self.path))
            return self.filesystem.open_input_file(self.path.as_posix())

    def blocks(self, size: int) -> Iterator[bytes]:
        """The unpacked content, `size` bytes at a time."""
        with self._explained(), self.open() as packed:
            file = OPENERS[self.path.suffix.lower()](packed) if self.is_packed else packed
            while block := file.read(size):
                yield block

    def head(self, size: int) -> bytes:
        return next(self.blocks(size), b"")

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
            number = getattr(error, "errno", None)
            cause = os.strerror(number) if number else redact(str(error)).partition("\n")[0]
            raise InputError(f"Cannot read {self.path}: {cause.rstrip('.')}.") from None
