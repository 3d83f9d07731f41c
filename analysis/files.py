"""Writes that leave either the whole new file or the old one."""

import os
import uuid
from pathlib import Path

from analysis.errors import AnalysisError


def partial_path(path: Path) -> Path:
    """A hidden, unique neighbour of `path`, to fill and then rename over it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")


def write_text(path: str | os.PathLike[str], text: str) -> Path:
    path = Path(path)
    try:
        partial = partial_path(path)
        try:
            partial.write_text(text, encoding="utf-8", errors="replace")
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise AnalysisError(f"Cannot write {path}: {cause}.") from error
    return path
