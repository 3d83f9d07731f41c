"""Refuses what would not fit in memory."""

import contextlib
import os
from pathlib import Path

from analysis.io.errors import InputError

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def machine_memory() -> int:
    """Bytes of memory in this machine, or in this container if it has less."""
    found = []
    with contextlib.suppress(AttributeError, ValueError, OSError):
        found.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    for file in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):
            found.append(int(Path(file).read_text()))
    return min(found, default=16 * 2**30)


def require_memory(
    size: int, what: str, remedy: str = "Use less data, or a torch Dataset that reads lazily"
) -> None:
    """Refuses data that would take more than half the memory."""
    limit = machine_memory() // 2
    if size > limit:
        raise InputError(
            f"{what} needs at least {size / 1e9:.1f} GB, and the limit is half this machine's "
            f"memory, {limit / 1e9:.1f} GB. {remedy}."
        )
