"""Writes that leave either the whole new file or the old one."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from analysis.io.errors import InputError
from analysis.io.temporary import TemporaryFolder

_COMMITTED = ".saved"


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


@contextmanager
def replacing_together(folder: Path) -> Iterator[Path]:
    """A folder to fill with files, which all take their places in `folder`, or none does.

    One rename commits them. If the process dies while it then moves them, `finish_replacing`
    moves the rest.
    """
    finish_replacing(folder)
    try:
        with TemporaryFolder(folder, ".saving-") as staging:
            yield staging
            for file in staging.iterdir():
                if (folder / file.name).is_dir():
                    raise InputError(f"Cannot write {folder / file.name}: it is a folder.")
            staging.chmod(folder.stat().st_mode)
            staging.rename(folder / _COMMITTED)
        _move_committed(folder)
    except (OSError, InputError) as error:
        cause = error if isinstance(error, OSError) else error.__cause__
        if not isinstance(cause, OSError):
            raise
        raise InputError(f"Cannot write to {folder}: {cause.strerror}.") from cause
    finally:
        finish_replacing(folder)  # As after Ctrl-C.


def finish_replacing(folder: Path) -> None:
    """Completes what a killed `replacing_together` had committed, if anything."""
    with suppress(OSError):
        _move_committed(folder)


def _move_committed(folder: Path) -> None:
    for file in sorted((folder / _COMMITTED).glob("*")):
        with suppress(FileNotFoundError):  # Another process may be doing the same.
            file.replace(folder / file.name)
    with suppress(FileNotFoundError):
        (folder / _COMMITTED).rmdir()


def remove_partials(folder: Path) -> None:
    """Deletes what killed writers left at any depth. Only for a folder that nobody else writes."""
    for path in list(folder.rglob(".*partial")):
        if path.name.endswith(".partial"):
            shutil.rmtree(path, ignore_errors=True)
            with suppress(OSError):
                path.unlink()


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
