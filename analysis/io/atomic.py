"""Writes that leave either the whole new file or the old one."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from analysis.io.errors import InputError


def partial_path(path: Path) -> Path:
    """A hidden, unique neighbour of `path`, to fill and then rename over it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A file to fill, which takes the place of `path` if the block succeeds."""
    partial = partial_path(path)
    try:
        yield partial
        with partial.open("rb") as written:  # So that a power cut cannot leave it empty.
            os.fsync(written.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def atomic_write(path: Path, content: bytes) -> None:
    with replacing(path) as partial:
        partial.write_bytes(content)


def write_text(path: str | os.PathLike[str], text: str) -> Path:
    path = Path(path)
    try:
        atomic_write(path, text.encode(errors="replace"))
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"Cannot write {path}: {cause}.") from error
    return path
