"""Refuses what would not fit in memory, before the kernel would end the process for it."""

import functools
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from analysis.io.errors import InputError

_PROC, _CGROUPS = Path("/proc"), Path("/sys/fs/cgroup")
# Less than this is not worth the time that asking the kernel takes.
_SMALL = 16 << 20


class _Limit(NamedTuple):
    """A control group's limit, and the lines of its memory.stat that cannot be paged out."""

    size: int
    stat: Path
    keys: tuple[str, ...]


def machine_memory() -> int:
    """Bytes of memory in this machine, or in this container or scheduler's job if it has less."""
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return min([physical, *(limit.size for limit in _limits(_PROC, _CGROUPS))])


def free_memory() -> int:
    """Those of the bytes that neither this process nor any other holds now."""
    free = [machine_memory()]
    with suppress(OSError):
        free.append(1024 * _sum_of(_PROC / "meminfo", ("MemAvailable", "SwapFree")))
    for limit in _limits(_PROC, _CGROUPS):
        with suppress(OSError):
            free.append(limit.size - _sum_of(limit.stat, limit.keys))
    return max(0, min(free))


def require_memory(
    size: int, what: str, remedy: str = "Use less data, or a torch Dataset that reads lazily"
) -> None:
    """Refuses data that would take more than half the memory, or more than is still free."""
    needs, half = f"{what} needs at least {size / 1e9:.1f} GB", machine_memory() // 2
    if size > half:
        raise InputError(
            f"{needs}, and the limit is half this machine's memory, {half / 1e9:.1f} GB. {remedy}."
        )
    free = free_memory() if size > _SMALL else size
    if size > free:
        raise InputError(f"{needs}, and only {free / 1e9:.1f} GB of memory is free. {remedy}.")


@functools.cache
def _limits(proc: Path, root: Path) -> list[_Limit]:
    """A container sees its own group as the root; under a scheduler it lies further down."""
    membership, found = "", []
    with suppress(OSError):
        membership = (proc / "self/cgroup").read_text()
    versions = (
        ("0:", root, "memory.max", ("anon", "shmem")),
        (r"\d+:memory", root / "memory", "memory.limit_in_bytes", ("total_rss", "total_shmem")),
    )
    for controller, top, name, keys in versions:
        line = re.search(f"^{controller}:/(.*)$", membership, re.MULTILINE)
        own = Path(line[1] if line else "")
        for group in (top / path for path in (own, *own.parents)):
            with suppress(OSError, ValueError):  # Without a limit, the file says "max".
                found.append(_Limit(int((group / name).read_text()), group / "memory.stat", keys))
    return found


def _sum_of(file: Path, keys: tuple[str, ...]) -> int:
    lines = (line.split() for line in file.read_text().splitlines())
    return sum(int(words[1]) for words in lines if words[0].rstrip(":") in keys)
