"""The folders of stores in the cache, which are whole or absent whatever kills their writer."""

import errno
import os
import re
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from analysis.io.errors import InputError

STORES_DIR = "stores"
_PARTIAL, _LOCK = ".partial", ".lock"
_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextmanager
def locked(folder: Path, waiting: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Lets one process at a time look for a store and make it. The others call `waiting`."""
    lock = _lock(folder)
    with _explained(folder.parent):
        folder.parent.mkdir(parents=True, exist_ok=True)
        while not lock.is_locked:
            with suppress(Timeout):
                lock.acquire(timeout=0.5)
            waiting()
    try:
        yield
    finally:
        lock.release()


@contextmanager
def replacing_folder(folder: Path) -> Iterator[Path]:
    """A folder to fill, which takes that name only once all of it is on disk. Needs `locked`."""
    shutil.rmtree(folder, ignore_errors=True)
    with _partial_folder(folder) as partial:
        yield partial
        for path in partial.iterdir():
            with path.open("rb") as file:
                os.fsync(file.fileno())
        partial.rename(folder)


@contextmanager
def scratch_folder(cache: Path) -> Iterator[Path]:
    """A folder on the cache's disk. If the process is killed, the next to write one removes it."""
    folder = cache.absolute() / STORES_DIR / uuid.uuid4().hex
    try:
        with locked(folder), _partial_folder(folder) as partial:
            yield partial
    finally:
        with suppress(OSError):
            folder.with_suffix(_LOCK).unlink()


@contextmanager
def _partial_folder(folder: Path) -> Iterator[Path]:
    partial = folder.with_suffix(_PARTIAL)
    for abandoned in filter(is_store, folder.parent.glob(f"*{_PARTIAL}")):
        remove_unless_locked(abandoned)
    shutil.rmtree(partial, ignore_errors=True)
    try:
        with _explained(folder.parent):
            partial.mkdir()
            yield partial
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def is_store(path: Path) -> bool:
    """Whether a folder has the name of a store, finished or not."""
    return path.is_dir() and bool(re.fullmatch(r"[0-9a-f]{32}(\.partial)?", path.name))


def remove_unless_locked(folder: Path) -> bool:
    """Removes a store, finished or not, unless a process is writing or checking it."""
    try:
        with _lock(folder).acquire(timeout=0):
            shutil.rmtree(folder, ignore_errors=True)
    except Timeout:
        return False
    return True


def _lock(folder: Path) -> FileLock:
    return FileLock(folder.with_suffix(_LOCK))


@contextmanager
def _explained(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        is_full = error.errno in _FULL
        if not is_full and not str(error.filename).startswith(str(folder.parent)):
            raise
        cause = "its disk is full" if is_full else error.strerror
        raise InputError(
            f"Cannot write the encoded data to {folder}: {cause}. Set data.cache to another folder."
        ) from None
