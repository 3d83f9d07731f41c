"""Temporary folders that do not outlast a killed process for long, and full disks."""

import errno
import fcntl
import hashlib
import os
import shutil
import socket
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from analysis.io.errors import InputError

FULL_DISK = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_KEPT = ".kept"


class TemporaryFolder:
    """Removed when its block ends, by `remove`, or once it is garbage.

    Its process holds a lock on it, which the system frees however that process ends. Each new
    folder first removes those beside it whose lock is free.
    """

    def __init__(self, parent: Path | None = None, prefix: str = "ensemblage-") -> None:
        parent = parent or Path(tempfile.gettempdir())
        # Another machine's locks may not show on a shared disk.
        prefix += hashlib.sha256(socket.gethostname().encode()).hexdigest()[:6] + "-"
        _remove_abandoned(parent, prefix)
        unlocked = Path(tempfile.mkdtemp(dir=parent, prefix="."))
        self.lock = os.open(unlocked, os.O_RDONLY)
        """A file descriptor. A child process that inherits it keeps the folder too."""
        with suppress(OSError):  # Where folders cannot be locked, none counts as abandoned.
            fcntl.flock(self.lock, fcntl.LOCK_EX)
        self.path = unlocked.rename(parent / (prefix + unlocked.name[1:]))
        self.remove = weakref.finalize(self, _release, self.path, self.lock, os.getpid())

    def lend_to(self, owner: object) -> None:
        """Keeps the folder for as long as `owner` lives."""
        weakref.finalize(owner, self.__exit__)

    def keep(self) -> None:
        """Leaves the folder to the user."""
        self.remove.detach()
        with suppress(OSError):
            (self.path / _KEPT).touch()
            os.close(self.lock)

    def __enter__(self) -> Path:
        return self.path

    def __exit__(self, *_: object) -> None:
        self.remove()


@contextmanager
def explaining_full_folder() -> Iterator[None]:
    """For a block that writes only to temporary folders."""
    try:
        yield
    except OSError as error:
        if error.errno not in FULL_DISK:
            raise
        raise InputError(
            f"There is no room left in {tempfile.gettempdir()}: {os.strerror(error.errno)}. Set "
            "TMPDIR to a folder on a disk with more."
        ) from None


def _release(path: Path, lock: int, owner: int) -> None:
    if os.getpid() == owner:  # And not a forked child.
        shutil.rmtree(path, ignore_errors=True)
    os.close(lock)


def _remove_abandoned(parent: Path, prefix: str) -> None:
    for folder in parent.glob(f"{prefix}*"):
        with suppress(OSError):
            lock = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if os.fstat(lock).st_uid == os.getuid() and not (folder / _KEPT).exists():
                    shutil.rmtree(folder, ignore_errors=True)
            finally:
                os.close(lock)
