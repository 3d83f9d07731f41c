"""Writes that leave either the whole new file or the old one."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from analysis.errors import AnalysisError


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
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: str | os.PathLike[str], text: str) -> Path:
    path = Path(path)
    try:
        with replacing(path) as partial:
            partial.write_text(text, encoding="utf-8", errors="replace")
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise AnalysisError(f"Cannot write {path}: {cause}.") from error
    return path
